"""Imports run one way, layers meet through named interfaces, and the library uses only public names."""

import ast
import graphlib
import importlib
import subprocess
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = ("frontends", "runtime", "profiling", "viz")
COMPILER_LAYERS = [
    *("errors", "util", "ir", "passes", "graph", "evaluation", "synthetic_model", "directives"),
    *("kernel_model", "costs", "verifier", "simulation", "lowering", "plan", "timelines"),
    *("schedules", "strategy_files", "recipes", "autotune"),
]
ON_TOP = ("strategies", "testing", "cli", "__main__")
PUBLIC = ("piper", "piper.costs", "piper.schedules")


@cache
def modules():
    """By name, as they are imported."""
    trees = {}
    for top in ("piper", *FOLDERS):
        for path in (ROOT / top).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            if top != "piper" or parts[1] not in FOLDERS:
                name = ".".join(parts if top == "piper" else ("piper", *parts))
                trees[name.removesuffix(".__init__")] = ast.parse(path.read_text())
    return trees


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def of(*packages):
    trees = {name: tree for name, tree in modules().items() if within(name, *packages)}
    assert trees
    return trees


def imports(tree):
    """All of them: those within functions, and those for types only, too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def offences(trees, *forbidden):
    return [
        (m, name) for m, tree in trees.items() for name in imports(tree) if within(name, *forbidden)
    ]


def test_the_compiler_imports_no_framework_and_only_the_layers_below():
    layers = [f"piper.{name}" for name in COMPILER_LAYERS]
    above = [f"piper.{name}" for name in (*FOLDERS, *ON_TOP)]
    assert all(within(name, *layers, *above) for name in modules() if name != "piper")
    for position, layer in enumerate(layers):
        assert not offences(of(layer), "torch", "jax", *layers[position + 1 :], *above)


def test_the_other_folders_import_only_what_lies_below_them():
    for folder in ("frontends", "profiling", "viz"):
        others = (f"piper.{name}" for name in FOLDERS if name != folder)
        assert not offences(of(f"piper.{folder}"), *others, *FOLDERS)
    not_below = ("piper.viz", "piper.frontends.pytorch", "piper.frontends.jax", "jax")
    assert not offences(of("piper.runtime"), *not_below, *FOLDERS)


def test_the_driver_and_the_worker_import_nothing_of_each_other():
    assert not offences(of("piper.runtime.driver"), "piper.runtime.worker")
    assert not offences(of("piper.runtime.worker"), "piper.runtime.driver")


def test_no_imports_form_a_circle_among_modules_or_folders():
    needs = defaultdict(set)
    for module, tree in modules().items():
        for name in imports(tree):
            target = name if name in modules() else name.rpartition(".")[0]
            if (
                within(target, "piper")
                and not within(module, target)
                and not within(target, module)
            ):
                own, other = module.split("."), target.split(".")
                shared = next(
                    at
                    for at, pair in enumerate(zip(own, other, strict=False))
                    if pair[0] != pair[1]
                )
                needs[".".join(own[: shared + 1])].add(".".join(other[: shared + 1]))
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) > 100


@pytest.mark.parametrize("folder", ["piper", *FOLDERS])
def test_few_modules_lie_loose(folder):
    assert len([path for path in (ROOT / folder).glob("*.py") if path.stem[0] != "_"]) <= 8


def test_no_class_name_means_two_things():
    homes = defaultdict(list)
    for module, tree in modules().items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(module)
    assert not {name: places for name, places in homes.items() if len(places) > 1}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def own_private_names(tree):
    """The private attributes that the module's own classes have."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
            yield node.attr


def test_no_module_reaches_for_the_private_names_of_another():
    """Those of the frameworks are another matter, which their `internals` see to."""
    defined = {
        module: set(filter(is_private, own_private_names(t))) for module, t in modules().items()
    }
    pipers = set().union(*defined.values()) - {"_make", "_replace"}  # a named tuple's, and public
    reaches = [
        (module, node.attr)
        for module, tree in modules().items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in pipers - defined[module]
        if not module.endswith("internals")
    ]
    reaches += [
        (module, name)
        for module, tree in modules().items()
        for name in imports(tree)
        if within(name, "piper") and is_private(name.rpartition(".")[2])
    ]
    assert not reaches


def test_the_library_imports_only_public_names():
    """Beside itself, and `piper.util`, which knows nothing of graphs."""
    library = of("piper.directives", "piper.schedules", "piper.recipes", "piper.autotune")
    mechanisms = ("piper.directives.base",)
    library = {name: tree for name, tree in library.items() if not within(name, *mechanisms)}
    public = {f"{path}.{name}" for path in PUBLIC for name in importlib.import_module(path).__all__}
    allowed = (*public, *library.keys() - {"piper.directives"}, "piper.util")
    for module, tree in library.items():
        used = [name for name in imports(tree) if name.startswith("piper.")]
        assert not [name for name in used if not within(name, *allowed)], module


@pytest.mark.parametrize(
    "name", ["data_parallel", "expert_parallel", "tensor_parallel", "context_parallel", "codecs"]
)
def test_a_strategy_can_be_copied_out_of_the_library(name):
    source = (ROOT / f"piper/directives/{name}.py").read_text()
    public = [f"piper.{name}" for name in importlib.import_module("piper").__all__]
    used = [name for name in imports(ast.parse(source)) if name.startswith("piper.")]
    assert used and all(within(name, *public) for name in used)


def test_the_published_strategies_are_short_and_public():
    public = [f"{path}.{name}" for path in PUBLIC for name in importlib.import_module(path).__all__]
    for module, tree in of("piper.strategies").items():
        if module != "piper.strategies":
            used = [name for name in imports(tree) if name.startswith("piper.")]
            others = [name.rpartition(".")[2] for name in used if not within(name, *public)]
            assert set(others) <= set(importlib.import_module("piper.strategies").__all__)
        for function in (node for node in tree.body if isinstance(node, ast.FunctionDef)):
            assert function.end_lineno - function.body[0].end_lineno <= 40, function.name


def test_the_examples_of_directives_are_short_and_public():
    public = [f"piper.{name}" for name in importlib.import_module("piper").__all__]
    for path in (ROOT / "examples/v_half.py", ROOT / "examples/bf16_wire.py"):
        assert len(path.read_text().splitlines()) <= 55
        tree = ast.parse(path.read_text())
        assert all(within(name, *public) for name in imports(tree) if name.startswith("piper."))
        assert not [
            n for n in ast.walk(tree) if isinstance(n, ast.Attribute) and is_private(n.attr)
        ]


def test_studying_a_schedule_loads_no_framework():
    script = (
        "import sys, piper\n"
        "plan = piper.compile(piper.synthetic(2), piper.recipe(pp=2, over='LAYER'))\n"
        "piper.simulate(plan, piper.costs.Fixed(1, 1, 1)), piper.viz.to_perfetto\n"
        "with piper.annotate('LAYER'): print({'torch', 'jax'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "set()\n"
