"""What is installed works outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of its own with the working tree's sources, links included."""
    copy = tmp_path_factory.mktemp("checkout")
    for name in ("piper", "frontends", "runtime", "profiling", "viz"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Sources")):
        run("git", *command, cwd=copy)
    return copy


def install(source, target):
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--target", target)
    run(sys.executable, "-m", "pip", "install", *options, source)
    return {path.relative_to(target) for path in (target / "piper").rglob("*.py")}


def test_the_wheel_and_a_git_url_hold_the_same_files_and_run_the_demo(checkout, tmp_path):
    from_git = install(f"git+{checkout.as_uri()}", tmp_path / "git")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", checkout)
    [wheel] = (tmp_path / "dist").glob("piper_train-*.whl")
    assert install(wheel, tmp_path / "wheel") == from_git
    assert Path("piper/runtime/devices/cuda.py") in from_git
    assert not (tmp_path / "wheel" / "runtime").exists()

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "wheel")}}
    location = run(sys.executable, "-c", "import piper.runtime as r; print(r.__file__)", **options)
    assert location.startswith(str(tmp_path / "wheel"))
    printed = run(tmp_path / "wheel" / "bin" / "piper", "demo", "--steps", "10", **options)
    losses = [float(each) for each in re.findall(r"loss (\d\.\d+)", printed)]
    assert losses[-1] < losses[0] - 1
    assert re.search(r"Predicted step time +[\d.]+ m?s\nMeasured step time +[\d.]+ m?s", printed)
    for path in re.findall(r"(?:Trace|Picture) +(\S+)", printed):
        assert (tmp_path / path).stat().st_size > 1000


def test_a_checkout_without_links_builds_every_module_and_says_why_it_cannot_be_imported(
    checkout, tmp_path
):
    run("git", "clone", "-c", "core.symlinks=false", checkout, clone := tmp_path / "clone")
    folders = ("frontends", "runtime", "profiling", "viz")
    modules = {path.relative_to(clone) for path in (clone / "piper").rglob("*.py")}
    modules |= {
        "piper" / path.relative_to(clone) for f in folders for path in (clone / f).rglob("*.py")
    }
    assert install(clone, tmp_path / "installed") == modules, "pyproject.toml lists the packages"
    command = [sys.executable, "-c", "import piper"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=clone)
    assert "a checkout without symbolic links" in done.stderr


def test_the_demo_refuses_bad_text(tmp_path):
    (tmp_path / "short.txt").write_text("too short")
    for name, message in [("short.txt", "has 9 bytes"), ("missing.txt", "No such file")]:
        command = [sys.executable, "-m", "piper", "demo", "--text", tmp_path / name]
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
        assert done.returncode == 1
        assert message in done.stderr and "Traceback" not in done.stderr
