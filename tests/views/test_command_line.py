import http.client
import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

import piper
from piper.viz.perfetto import handover
from support.perfetto import read
from support.timelines import plan_of, recorded

MODEL = """
import torch, piper

def graph():
    print("this is no JSON")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loss = lambda model, x: model(x).square().mean()
    return piper.capture(loss, model, torch.ones(4, 4), optimizer=optimizer, tags={"LAYER": "*"})

def with_batches():
    return graph(), [torch.ones(4, 4), torch.ones(6, 4), torch.full((4, 4), torch.nan)]

def nothing():
    pass
"""


@pytest.fixture(autouse=True)
def model_file(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)


@pytest.fixture
def pooled(pool, monkeypatch):
    """Whether each launch was asked to compile its kernels."""
    asked = []

    def launch(plan, device, compile_kernels, share_gpus):
        asked.append(compile_kernels)
        return pool.launch(plan)

    monkeypatch.setattr(piper, "launch", launch, raising=False)
    return asked


@pytest.mark.slow
def test_cuts_of_the_sequence(piper_):
    options = "--tp 2 --sequence-parallel --cp 2 --attention gather --instructions"
    printed = piper_(f"plan tiny --layers 1 {options}")
    assert "devices 0, 1, 2, 3" in printed and "reduce-scatter" in printed
    assert "shift" not in printed
    runs = "simulate tiny --layers 2 --pp 2 --microbatches 2 --costs 1,1,1 --json"
    assert piper_(runs)["step_time"] == pytest.approx(9)
    assert piper_(f"{runs} --sequence-splits 2")["step_time"] == pytest.approx(7.5)
    assert "has no effect with cp=1" in piper_("plan synthetic --attention ring", code=1)


def test_plan_and_simulate(piper_):
    recipe = "synthetic --layers 4 --pp 4 --microbatches 8"
    report = piper_(f"plan {recipe} --dp 2 --instructions --out dag.dot --json")
    assert [each["devices"] for each in report["programs"]] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert "one_f_one_b()" in report["strategy"] and "send F 0..7" in Path("dag.dot").read_text()
    assert all(len(each["listing"]) == each["instructions"] for each in report["programs"])
    assert "33 s, bubble 27.3%" in piper_(f"simulate {recipe}")
    outputs = "--out a.pftrace --out a.svg --out a.json.gz"
    report = piper_(f"simulate {recipe} --schedule zero_bubble --costs 2,2,2 {outputs} --json")
    assert report["step_time"] == piper.Timeline.load("a.json.gz").step_time == 54
    assert read(Path("a.pftrace").read_bytes()).of("step")[0].end == 54e9


def test_a_strategy_from_a_file(piper_):
    places = [{"op": "place", "filter": {"PP": stage}, "devices": [1 - stage]} for stage in (0, 1)]
    Path("two.json").write_text(json.dumps(places))
    line = "simulate synthetic --layers 2 --strategy two.json --stages 2 --microbatches 2"
    assert piper_(f"{line} --schedule gpipe --json")["step_time"] == 9


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_built_in_model_on_gpus_that_are_not_there(piper_, framework):
    line = f"simulate tiny --layers 2 --framework {framework} --pp 2 --dp 8 --costs a100 --json"
    report = piper_(line)
    assert 0 < report["mfu"] < 1 and len(report["peak_memory"]) == 16


def test_search_and_auto(piper_):
    report = piper_(
        "search model.py:graph --devices 2 --seconds 0.01 --out best.py --out a.svg --json"
    )
    assert report["candidates"][0]["python"] == Path("best.py").read_text().strip()
    assert not report["finished"] and "Fastest: DP2" in Path("a.svg").read_text()
    line = "simulate synthetic --layers 4 --pp 4 --microbatches 8 --schedule auto --json"
    assert piper_(line)["step_time"] == 27
    assert max(piper_(f"{line} --memory-limit 0.005")["peak_memory"].values()) <= 0.005 * 2**30


def test_run_and_profile(piper_, pooled):
    steps = piper_("run model.py:with_batches --pp 2 --save saved --json")["steps"]
    assert steps[1]["loss"] < steps[0]["loss"] and (steps[2]["loss"], steps[2]["skipped"]) == (
        None,
        True,
    )
    assert Path("saved").is_dir()
    assert piper_("run model.py:graph --steps 2 --compile-kernels").count("loss") == 2
    outputs = "--out both.pftrace --out actual.json --save-costs costs.json"
    report = piper_(f"profile model.py:graph --pp 2 --steps 1 --kernels {outputs} --json")
    assert pooled == [False, True, False]
    predicted, actual = (report[side]["step_time"] for side in ("predicted", "actual"))
    assert report["error"] == pytest.approx(predicted / actual - 1)
    trace = read(Path("both.pftrace").read_bytes())
    assert trace.of("kernel") and "model.py" in str([each.arguments for each in trace.of("node")])
    assert (
        piper_("simulate model.py:graph --pp 2 --costs costs.json --json")["step_time"] == predicted
    )


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("plan gpt", 2, "no model 'gpt'"),
        ("plan synthetic --pp 0", 2, "--pp"),
        ("plan synthetic --schedule fast", 2, "zero_bubble"),
        ("plan synthetic --strategy a.json --dp 2", 2, "takes the place"),
        ("plan synthetic --stages 2", 2, "goes with --strategy"),
        ("plan model.py:graph --rows 4", 2, "built-in"),
        ("simulate synthetic --out a.jpg", 2, "must end in"),
        ("simulate synthetic --costs v100", 2, "neither"),
        ("plan synthetic --pp 2 --chunks 2", 1, "error: recipe(...): one_f_one_b needs"),
        ("plan absent.py:graph", 1, "no file absent.py"),
        ("plan model.py:other", 1, "It defines graph, with_batches, nothing"),
        ("plan model.py:nothing", 1, "returned NoneType"),
        ("plan synthetic --strategy absent.json", 1, "absent.json"),
        ("plan synthetic --memory-limit 0.001", 1, "would exceed"),
        ("run synthetic --device cpu", 1, "synthetic"),
        ("open absent.pftrace", 1, "No such file"),
        ("open pyproject.json", 1, "cut short"),
        ("open notes.txt", 1, "is no trace"),
    ],
)
def test_refusals_have_their_exit_codes(piper_, line, code, message):
    Path("pyproject.json").write_text("{"), Path("notes.txt").write_text("words")
    assert message in piper_(line, code)


def test_an_error_as_json(piper_):
    assert piper_("plan synthetic --pp 99 --json", 1)["error"] == "StrategyError"


def test_open_serves_one_file_on_loopback(tmp_path):
    timeline = recorded(plan_of())
    (tmp_path / "secret.txt").write_text("not for the browser")
    command = [sys.executable, "-m", "piper", "open", timeline.save(tmp_path / "a b.json")]
    options = {"stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
    with subprocess.Popen([*command, "--no-browser", "--port", "0"], **options) as server:
        try:
            site, _, address = (
                [server.stdout.readline() for _ in "ab"][1].strip().partition("?url=")
            )
            url = urlsplit(address.replace("%25", "%"))

            def get(path):
                connection = http.client.HTTPConnection(url.netloc, timeout=30)
                connection.request("GET", path)
                return connection.getresponse()

            [listening] = psutil.Process(server.pid).net_connections()
            assert listening.laddr.ip == "127.0.0.1" and site.startswith(handover.ORIGIN)
            for other in ("/", "/a%20b.json", "/secret.txt", f"{url.path}/../secret.txt"):
                assert get(other).status == 404
            with pytest.raises(piper.PiperError, match="Cannot listen"):
                handover.serving(b"", "a", url.port).__enter__()
            answer = get(url.path)
            assert answer.getheader("Access-Control-Allow-Origin") == handover.ORIGIN
            assert len(read(answer.read()).of("node")) == len(timeline.events)
            assert server.wait(30) == 0
        finally:
            server.kill()


def test_findings_are_printed_and_in_the_json(piper_):
    line = "simulate synthetic --pp 4 --microbatches 4"
    assert "1. Pipeline bubble: 36 s, 42.9% of the step" in piper_(line)
    report = piper_(f"{line} --json")
    assert report["findings"][0].items() >= {"cause": "pipeline bubble", "seconds": 36}.items()
    assert report["breakdown"] == {"compute": 48, "pipeline bubble": 36}


@pytest.mark.slow
def test_run_reports_aux_and_batches_that_run_out(piper_, monkeypatch):
    Path("own.py").write_text(
        "import torch, piper\n"
        "def graph():\n"
        "    model, x = torch.nn.Linear(4, 4), torch.ones(2, 4)\n"
        "    def loss(model, x):\n"
        "        return model(x).mean(), {'mean': x.mean(), 'sums': [x.sum(1)]}\n"
        "    sgd = torch.optim.SGD(model.parameters(), lr=0.1)\n"
        "    return piper.capture(loss, model, x, optimizer=sgd), [x, x]\n"
    )
    said = []
    monkeypatch.setattr("typer.echo", lambda text, err: said.append(text))
    steps = piper_("run own.py:graph --steps 4 --device cpu --json")["steps"]
    assert [step["aux"] for step in steps] == [{"mean": 1, "sums": [[4, 4]]}] * 2
    assert said == ["The model's batches ran out after 2 steps of 4."]


def test_a_csv_schedule_goes_with_a_recipes_flags(piper_):
    Path("1f1b.csv").write_text("0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n")
    line = "simulate synthetic --strategy 1f1b.csv"
    alone, replicated = (piper_(f"{line} {flags} --json") for flags in ("", "--dp 2 --zero 3"))
    assert alone["step_time"] == replicated["step_time"] == 3 * 24
    assert (len(alone["peak_memory"]), len(replicated["peak_memory"])) == (2, 4)
    assert "but pp is 4" in piper_(f"{line} --pp 4", code=1)
    assert "the CSV file says that" in piper_(f"{line} --schedule gpipe", code=2)


def test_a_warning_names_no_line_of_the_commands_own(tmp_path):
    (tmp_path / "s.csv").write_text("0UNSHARD,0F0,0B0\n")
    command = [sys.executable, "-m", "piper", "simulate", "synthetic", "--strategy", "s.csv"]
    [said] = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True
    ).stderr.splitlines()
    assert said.startswith("warning: s.csv: the order of the passes is followed")
