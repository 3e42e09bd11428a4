"""The tutorials print what they show, and what they say of it is true."""

import re
import signal
import subprocess
import sys
import typing

import psutil
import pytest
import torch

import piper
from piper import chain, offload, place, recipe, replicate, strategies, where
from piper.ir.instructions import Instruction
from piper.plan import programs_of
from support import pages

DOCS = pages.ROOT / "docs"


def shown_by(page):
    return [example.shown for example in pages.examples(DOCS / page) if example.shown]


def losses_in(text):
    return re.findall(r"\d+\.\d{4}", text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "files"),
    [
        ("getting-started.md", {"step.pftrace", "checkpoint"}),
        ("concepts.md", set()),
        ("inventing.md", set()),
        ("plans.md", set()),
        ("troubleshooting.md", set()),
        ("training-script.md", {"unbroken", "broken"}),
        ("from-trainer.md", {"base", "checkpoint", "trained"}),
        ("from-fsdp.md", {"step-2"}),
        ("from-flax.md", {"checkpoints", "piper-checkpoint"}),
    ],
)
def test_a_page_prints_what_it_shows(page, files, tmp_path):
    outputs = pages.run(DOCS / page, tmp_path)
    for example, printed in zip(pages.examples(DOCS / page), outputs, strict=True):
        assert example.agrees_with(printed), f"{example.code}\nprints\n\n{printed}"
    assert {path.name for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize(
    ("shown", "printed", "agree"),
    [
        ("loss  1.2345\n", "loss 1.2346\n", True),
        ("loss 1.2345", "loss 1.2347", False),
        ("27.3%", "27.4%", False),
        ("33 s", "30 s", False),
        ("a 0.5\n...\nd 1.5", "a 0.5\nb 9.9\nc\nd 1.5", True),
        ("a\n...\nd", "a\nb\nc", False),
        ("", "a warning", False),
    ],
)
def test_outputs_may_differ_only_by_rounding_and_where_they_are_abridged(shown, printed, agree):
    assert pages.matches(shown, printed) == agree


def test_the_pages_for_newcomers_from_other_trainers_show_equal_losses():
    theirs, ours = map(losses_in, shown_by("from-trainer.md"))
    assert ours == theirs and len(ours) == 4
    theirs, resumed = map(losses_in, shown_by("from-fsdp.md"))
    assert resumed == theirs[2:] and len(resumed) == 2
    theirs, ours, resumed, _ = map(losses_in, shown_by("from-flax.md"))
    assert ours == theirs and resumed == theirs[3:] and len(resumed) == 3


def test_the_readme_trains_under_the_strategy_that_it_describes():
    [example] = pages.examples(pages.ROOT / "README.md")
    names = {}
    exec(example.code, names)
    assert names["losses"] == sorted(set(names["losses"]), reverse=True)
    nodes, odd = names["run"].plan.graph.nodes, {1, 3, 5, 7}
    lent = {(node.tags["MB"], node.devices) for node in nodes if node.kind == "offload"}
    assert lent == {(microbatch, (0, 3)) for microbatch in odd}
    recomputed = {(node.tags["PP"], node.tags["MB"]) for node in nodes if node.keeps}
    assert recomputed == {(1, microbatch) for microbatch in odd}
    sent = {(node.tags["PASS"], node.nbytes) for node in nodes if node.kind == "transfer"}
    assert sent == {("F", 4 * 64 * 4), ("B", 4 * 64 * 2)}


def test_the_training_script_is_shown_whole():
    shown = re.findall(r"```py\n(.*?)```", (DOCS / "training-script.md").read_text(), re.DOTALL)
    _, _, code = (pages.ROOT / "examples/train.py").read_text().partition('"""\n\n')
    assert "\n\n".join(shown) == code


@pytest.mark.slow
def test_the_training_script_resumes_under_torchrun_as_if_unbroken(tmp_path):
    def train(folder, *options, launcher=()):
        script = [pages.ROOT / "examples/train.py", "--out", tmp_path / folder, "--device=cpu"]
        settings = ["--pp=1", "--dp=2", "--zero=3", "--steps=4", "--log-every=1", *options]
        printed = subprocess.check_output(
            [sys.executable, *launcher, *script, *settings], text=True
        )
        return re.findall(r"step +\d+  loss .*", printed)

    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    before = train("broken", "--stop-at=2")
    after = train("broken", launcher=[*torchrun, "--nproc-per-node=2"])
    assert len(after) == 2 and before + after == train("unbroken")
    broken, unbroken = sorted(tmp_path.glob("*/weights/model.safetensors"))
    assert broken.read_bytes() == unbroken.read_bytes()


def two_layers(**options):
    """The model of the page on plans."""
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))
    return piper.capture(
        lambda model, x: model(x).square().mean(),
        model,
        torch.ones(8, 16),
        optimizer=torch.optim.AdamW(model.parameters()),
        tags={"LAYER": "*"},
        **options,
    )


def with_subclasses(kinds):
    """Their names. A dataclass with slots replaces its class, and the first lives on until collected."""
    return {
        name for kind in kinds for name in (kind.__name__, *with_subclasses(kind.__subclasses__()))
    }


def test_the_key_to_plans_has_a_real_example_of_every_kind_of_instruction():
    graph, pipeline = two_layers(), recipe(pp=2, over="LAYER")
    replicas = recipe(pp=2, dp=2, over="LAYER")
    overlapping = chain(
        place(where(), [0, 1]), place(where(LAYER=0), 0), replicate(~where(LAYER=0))
    )
    plans = [
        piper.compile(graph, chain(pipeline, offload(where(PP=0), to=1))),
        piper.compile(graph, recipe(dp=2, zero=3, offload="activations")),
        piper.compile(graph, replicas),
        piper.compile(graph, chain(replicas, strategies.bfloat16_all_reduce())),
        piper.compile(graph, overlapping),
        piper.compile(two_layers(compute_dtype="bfloat16")),
    ]
    kinds = {}
    for program in (program for plan in plans for program in programs_of(plan)):
        kinds |= {
            str(instruction): type(instruction).__name__ for instruction in program.instructions
        }

    page = (DOCS / "plans.md").read_text()
    table = page.partition("## Instructions")[2].partition("An instruction may say more")[0]
    examples = re.findall(r"^\| `(.*?)` \|", table.replace("…", "all_reduce.0.weight"), re.M)
    assert not set(examples) - set(kinds), "\n".join(kinds)
    assert {kinds[example] for example in examples} == with_subclasses(typing.get_args(Instruction))


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_troubleshooting_shows_the_errors_of_a_dead_and_of_a_stalled_worker(fault):
    text, names = (DOCS / "troubleshooting.md").read_text(), {}
    exec(pages.examples(DOCS / "troubleshooting.md")[0].code, names)
    others = set(psutil.Process().children())
    with piper.launch(names["plan"], device="cpu", timeout=3) as run:
        run.step(names["batch"])
        workers = set(psutil.Process().children()) - others
        max(workers, key=lambda worker: worker.pid).send_signal(fault)
        with pytest.raises(piper.errors.WorkerError) as raised:
            run.step(names["batch"])
    assert f"```text\nWorkerError: {raised.value}\n```" in text
