"""The manual's whole programs run, and its links lead somewhere."""

import doctest
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import piper

ROOT = Path(__file__).parents[2]
FOLDERS = ("piper", "frontends", "runtime", "profiling", "viz", "tests")


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run(program, folder):
    path = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
    return subprocess.check_output([sys.executable, "-c", path + program], cwd=folder, text=True)


def run_program(page, folder):
    program = next(block for block in blocks(page) if block.startswith("import "))
    return [float(line) for line in run(program, folder).splitlines()]


def test_the_readme(tmp_path):
    losses = run_program("README.md", tmp_path)
    assert losses == sorted(losses, reverse=True) and len(losses) == 5
    assert {path.name for path in tmp_path.iterdir()} == {"step.pftrace", "step.svg"}


def test_jax(tmp_path):
    losses = run_program("docs/jax.md", tmp_path)
    assert losses == sorted(losses, reverse=True) and len(losses) == 5


@pytest.mark.slow
def test_from_flax(tmp_path):
    printed = run("".join(blocks("docs/from-flax.md")), tmp_path)
    losses = list(map(float, printed.split()))
    assert len(losses) == 6 + 6 + 3 and losses[5] < losses[0]
    assert losses[6:12] == pytest.approx(losses[:6], rel=1e-5)
    assert losses[12:] == pytest.approx(losses[3:6], rel=1e-5)


@pytest.mark.slow
def test_from_trainer(tmp_path):
    losses = list(map(float, run("".join(blocks("docs/from-trainer.md")), tmp_path).split()))
    assert len(losses) == 4 + 4 and losses[3] < losses[0]
    assert losses[4:] == pytest.approx(losses[:4], rel=1e-5)


@pytest.mark.slow
def test_from_fsdp(tmp_path):
    losses = list(map(float, run("".join(blocks("docs/from-fsdp.md")), tmp_path).split()))
    assert len(losses) == 4 + 2 and losses[3] < losses[0]
    assert losses[4:] == pytest.approx(losses[2:4], rel=1e-5)


@pytest.mark.slow
def test_dpo_lies_on_its_plain_loops_curve():
    command = [sys.executable, ROOT / "examples/dpo.py", "--steps", "4", "--plain"]
    printed = subprocess.check_output(command, text=True)
    differences = list(map(float, re.findall(r"relative difference (\S+)", printed)))
    margins = list(map(float, re.findall(r"margin (\S+)", printed)))
    assert len(differences) == 4 and max(differences) < 1e-5
    assert margins[0] == 0 < margins[-1]


def test_a_schedule_of_ones_own(tmp_path):
    assert run_program("docs/inventing.md", tmp_path) == [33, 30]


def test_a_schedule_with_the_helpers(tmp_path):
    assert run("".join(blocks("docs/schedules.md")), tmp_path).split() == ["54.0", "51.0"]


def test_a_cost_model_of_ones_own(tmp_path):
    within, across, roofline = map(float, run("".join(blocks("docs/costs.md")), tmp_path).split())
    assert (within, across) == (15.5, 25.0) and roofline > 0


@pytest.mark.parametrize(
    "page",
    [
        "layouts.md",
        "architecture.md",
        "islands.md",
        "meshes.md",
        "rules.md",
        "optimizers.md",
        "offload.md",
        "sequences.md",
        pytest.param("experts.md", marks=pytest.mark.slow),
    ],
)
def test_examples_print_what_the_page_shows(page):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    outcome = doctest.testfile(str(ROOT / "docs" / page), module_relative=False, optionflags=flags)
    assert outcome.attempted and not outcome.failed


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    paths = [f"/{path.relative_to(ROOT)}" for top in FOLDERS for path in (ROOT / top).rglob("*.py")]
    assert named and not [name for name in named if not any(f"/{name}" in path for path in paths)]


def test_getting_started(tmp_path):
    printed = run("".join(blocks("docs/getting-started.md")), tmp_path)
    losses = list(map(float, re.findall(r"^\d\.\d+$", printed, re.MULTILINE)))
    assert losses == sorted(losses, reverse=True) and len(losses) == 4
    assert {path.name for path in tmp_path.iterdir()} == {"step.pftrace", "checkpoint"}


@pytest.mark.parametrize(
    "module", [piper, piper.costs, piper.schedules, piper.strategies, piper.viz]
)
def test_the_api_page_has_every_public_name_with_its_arguments(module):
    page = (ROOT / "docs/api.md").read_text()
    written = dict(re.findall(r"`(?:piper\.)?(\w+)(\(.*?\))?`", page)[::-1])
    for name in module.__all__:
        assert name in written
        if inspect.isfunction(function := getattr(module, name)):
            own = inspect.signature(function)
            bare = [each.replace(annotation=each.empty) for each in own.parameters.values()]
            real = str(inspect.Signature(bare)).replace("'", '"')
            assert real.startswith(written[name].removesuffix(", ...)") or "?"), name


def test_links():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"
