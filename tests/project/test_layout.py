"""Imports run one way, and the public names are what they claim to be."""

import ast
import subprocess
import sys
from pathlib import Path

import piper

ROOT = Path(__file__).parents[2]
FOLDERS = ("frontends", "runtime", "profiling", "viz")
ON_TOP = ("__init__.py", "__main__.py", "testing.py")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def offences(paths, *forbidden):
    paths = list(paths)
    assert paths
    prefixes = tuple(f"{name}." for name in forbidden)
    return [(p.name, name) for p in paths for name in imports(p) if f"{name}.".startswith(prefixes)]


def sources(folder):
    base = ROOT / folder
    return [path for path in base.rglob("*.py") if path.relative_to(base).parts[0] not in FOLDERS]


def test_the_compiler_imports_no_framework_and_none_of_the_other_folders():
    compiler = [p for p in sources("piper") if p.parent.name != "piper" or p.name not in ON_TOP]
    compiler = [p for p in compiler if p.parent.name != "cli"]
    assert not offences(compiler, "torch", "jax", *(f"piper.{name}" for name in FOLDERS))


def test_the_other_folders_import_only_what_lies_below_them():
    for folder in ("frontends", "profiling", "viz"):
        assert not offences(
            sources(folder), *(f"piper.{n}" for n in FOLDERS if n != folder), *FOLDERS
        )
    below_runtime = ("piper.viz", "piper.frontends.pytorch", "piper.frontends.jax", "jax")
    assert not offences(sources("runtime"), *below_runtime, *FOLDERS)


def test_directives_and_schedules_use_no_private_name():
    written = [ROOT / "piper/directives/basic.py", ROOT / "piper/recipes.py"]
    examples = [ROOT / "examples/v_half.py", ROOT / "examples/bf16_wire.py"]
    assert all(len(path.read_text().splitlines()) <= 55 for path in examples)
    for path in (*written, *examples, *sources("piper/schedules"), *sources("piper/autotune")):
        used = [
            n.attr
            for n in ast.walk(ast.parse(path.read_text()))
            if isinstance(n, ast.Attribute) and getattr(n.value, "id", None) != "self"
        ]
        private = {name for name in used if name.startswith("_") and not name.endswith("__")}
        assert private <= {"_replace"}  # a named tuple's, and public
    for name in (n for path in (*examples, *sources("piper/schedules")) for n in imports(path)):
        if name.startswith("piper."):
            assert name.split(".")[1] in (*piper.__all__, "util")


def test_studying_a_schedule_loads_no_framework():
    script = (
        "import sys, piper\n"
        "plan = piper.compile(piper.synthetic(2), piper.recipe(pp=2, over='LAYER'))\n"
        "piper.simulate(plan, piper.costs.Fixed(1, 1, 1)), piper.viz.to_perfetto\n"
        "with piper.annotate('LAYER'): print({'torch', 'jax'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "set()\n"
