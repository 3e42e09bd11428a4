"""The script for one GPU goes on after an item that fails, hangs or crashes."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "benchmarks/one_gpu"
TESTS = """
import os, time, pytest
def test_fails(): assert 1 + 1 == 3
def test_hangs(): time.sleep(600)
def test_crashes(): os._exit(1)
def test_skips(): pytest.skip("for a reason")
def test_measures(record_property): record_property("free", "3 GB")
"""


@pytest.fixture
def items(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(SCRIPT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.chdir(tmp_path)
    Path("test_some.py").write_text(TESTS)
    import items

    return items


@pytest.mark.slow
def test_every_item_gets_its_turn(items):
    outcomes = list(items.run_tests(["test_some.py"], "", 8, time.monotonic() + 300))
    verdicts = [each.verdict for each in outcomes]
    assert verdicts == ["failed", "timed out", "crashed", "skipped", "passed"]
    assert "assert (1 + 1) == 3" in outcomes[0].details
    assert [each.note for each in outcomes[3:]] == ["Skipped: for a reason", "free 3 GB"]


@pytest.mark.slow
def test_a_part_ends_in_time_and_says_what_it_left(items):
    outcomes = list(items.run_tests(["test_some.py"], "", 600, time.monotonic() + 8))
    assert [each.verdict for each in outcomes] == ["failed", *["not reached"] * 4]


def test_tests_that_cannot_be_imported_are_reported(items):
    Path("test_some.py").write_text("import no_such_package")
    [outcome] = items.run_tests(["test_some.py"], "", 60, time.monotonic() + 60)
    assert outcome.verdict == "crashed" and "no_such_package" in outcome.details


@pytest.mark.slow
def test_both_parts_write_one_report_without_perfetto_or_graphviz(tmp_path):
    for name in ("perfetto", "graphviz"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not installed')")
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    for part, only in (("2", "bare_message[transfer]"), ("1", "cupti_finds_the_kernels")):
        command = [sys.executable, SCRIPT, part, "--device", "cpu", "--only", only]
        subprocess.run(command, cwd=tmp_path, env=variables, check=True)
    resumed = subprocess.check_output(
        [*command, "--resume"], cwd=tmp_path, env=variables, text=True
    )
    assert "::test_" not in resumed
    report = (tmp_path / "one-gpu/report.md").read_text()
    assert report.count("| passed |") == 3 and report.count("This is a rehearsal") == 2
    assert report.index("# Part 1") < report.index("# Part 2")
    assert (tmp_path / "one-gpu/kernels-jax.json.gz").exists()
