"""The manual's programs and doctests run, and its links lead somewhere. Tutorials have their own file."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = ("piper", "frontends", "runtime", "profiling", "viz", "tests")
QUICK_DOCTESTS = (
    *("architecture", "islands", "layouts", "meshes"),
    *("offload", "optimizers", "rules", "sequences"),
)


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run(program, folder):
    path = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
    return subprocess.check_output([sys.executable, "-c", path + program], cwd=folder, text=True)


def run_program(page, folder):
    program = next(block for block in blocks(page) if block.startswith("import "))
    return [float(line) for line in run(program, folder).splitlines()]


def test_jax(tmp_path):
    losses = run_program("docs/jax.md", tmp_path)
    assert losses == sorted(losses, reverse=True) and len(losses) == 5


@pytest.mark.slow
def test_dpo_lies_on_its_plain_loops_curve():
    command = [sys.executable, ROOT / "examples/dpo.py", "--steps", "4", "--plain"]
    printed = subprocess.check_output(command, text=True)
    differences = list(map(float, re.findall(r"relative difference (\S+)", printed)))
    margins = list(map(float, re.findall(r"margin (\S+)", printed)))
    assert len(differences) == 4 and max(differences) < 1e-5
    assert margins[0] == 0 < margins[-1]


def test_a_schedule_with_the_helpers(tmp_path):
    assert run("".join(blocks("docs/schedules.md")), tmp_path).split() == ["54.0", "51.0"]


def test_a_cost_model_of_ones_own(tmp_path):
    within, across, roofline = map(float, run("".join(blocks("docs/costs.md")), tmp_path).split())
    assert (within, across) == (15.5, 25.0) and roofline > 0


def pages_with_doctests():
    for page in sorted((ROOT / "docs").glob("*.md")):
        if re.search(r"^\s*>>> ", page.read_text(), re.MULTILINE):
            marks = () if page.stem in QUICK_DOCTESTS else pytest.mark.slow
            yield pytest.param(page.name, marks=marks)


@pytest.mark.parametrize("page", list(pages_with_doctests()))
def test_examples_print_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    outcome = doctest.testfile(str(ROOT / "docs" / page), module_relative=False, optionflags=flags)
    assert outcome.attempted and not outcome.failed


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    paths = [f"/{path.relative_to(ROOT)}" for top in FOLDERS for path in (ROOT / top).rglob("*.py")]
    assert named and not [name for name in named if not any(f"/{name}" in path for path in paths)]


def test_links():
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"
