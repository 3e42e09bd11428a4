"""The gallery's entries: what `entries.toml` says of each, and what follows from the code."""

import ast
import builtins
import inspect
import io
import pkgutil
import tokenize
import tomllib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import piper
from examples.gallery import meshes, models, pieces, pipelines

Function = Callable[..., Any]


@dataclass(frozen=True)
class Entry:
    """One strategy. Its calls, graph and costs are Python, so the page shows just what was drawn."""

    name: str
    """Of its picture's file."""
    title: str
    group: str
    idea: str
    oracle: str
    """What a correct version must equal or reach."""
    source: str = ""
    obstacle: str = ""
    """Why it cannot be written, if it cannot."""
    functions: list[str] = field(default_factory=list)
    """Their full names, or their names within this folder."""
    calls: dict[str, str] = field(default_factory=dict)
    """The strategy, in each of its forms, by its label in the picture."""
    against: dict[str, str] = field(default_factory=dict)
    """What the picture has above it, for comparison."""
    graph: str = ""
    costs: str = ""
    memory: bool = False
    """Whether the chart shows it."""
    dag: str = ""
    """A selector, if the picture is of those nodes and not a chart."""

    def plan(self, label: str) -> piper.Plan:
        """The plan of one of the calls, or of what they are compared with."""
        strategy = evaluate((self.against | self.calls)[label])
        costs = evaluate(self.costs) if self.costs else None
        return piper.compile(evaluate(self.graph), strategy, costs)

    def timeline(self, label: str) -> piper.Timeline:
        return piper.simulate(self.plan(label), evaluate(self.costs))


def entries() -> dict[str, Entry]:
    tables = tomllib.loads(Path(__file__).with_name("entries.toml").read_text(encoding="utf-8"))
    return {name: Entry(name, **table) for name, table in tables.items()}


def evaluate(expression: str) -> Any:
    """The value of an entry's Python, which sees Piper's public names and this folder's."""
    names = {
        name: value
        for own in (meshes, models, pieces, pipelines)
        for name, value in vars(own).items()
    }
    for module in (piper, piper.costs):
        names |= {name: getattr(module, name) for name in module.__all__}
    return eval(expression, names)


def imports(*expressions: str) -> list[str]:
    """The statements that import the names in these expressions, from where `evaluate` finds them."""
    nodes = (node for expression in expressions for node in ast.walk(ast.parse(expression)))
    names = {node.id for node in nodes if isinstance(node, ast.Name)} - set(dir(builtins))
    by_module = defaultdict(list)
    for name in sorted(names):
        public = [module.__name__ for module in (piper.costs, piper) if name in module.__all__]
        by_module[public[0] if public else evaluate(name).__module__].append(name)
    return [f"from {module} import {', '.join(by_module[module])}" for module in sorted(by_module)]


def function_named(name: str) -> Function:
    """The function as it is written, without its decorator."""
    full_name = name if name.startswith("piper.") else f"{__package__}.{name}"
    return inspect.unwrap(pkgutil.resolve_name(full_name))


def length(*functions: Function) -> int:
    """The lines of code in these functions, and in those of their own files that they use."""
    counted, waiting = set(), list(functions)
    while waiting:
        function = waiting.pop()
        if function not in counted:
            counted.add(function)
            waiting += _helpers(function)
    return sum(map(_lines, counted))


def _helpers(function: Function) -> list[Function]:
    tree = ast.parse(inspect.getsource(function))
    names = (node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
    used = filter(inspect.isfunction, map(function.__globals__.get, names))
    return [inspect.unwrap(helper) for helper in used if helper.__module__ == function.__module__]


def _lines(function: Function) -> int:
    """From `def` on, without docstrings, comments and blank lines."""
    source = inspect.getsource(function)
    [definition] = ast.parse(source).body
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    lines = {t.start[0] for t in tokens if t.string.strip() and t.type != tokenize.COMMENT}
    for node in ast.walk(definition):
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
            lines.discard(node.body[0].lineno)
    return sum(line >= definition.lineno for line in lines)
