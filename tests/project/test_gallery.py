"""The gallery's page is what its code gives, and that code needs only public names."""

import ast
import inspect
import re

import pytest

import piper
from examples.gallery import page
from examples.gallery.catalogue import entries, evaluate, function_named, length

ENTRIES = entries()
POSSIBLE = {name: entry for name, entry in ENTRIES.items() if not entry.obstacle}
PUBLIC = {
    f"{module.__name__}.{name}"
    for module in (piper, piper.costs, piper.schedules, piper.strategies)
    for name in module.__all__
}


def test_the_page_is_up_to_date():
    assert page.PATH.read_text(encoding="utf-8") == page.text(), "Run `make images`."
    pictures = list((page.PATH.parent / "images/gallery").iterdir())
    assert {picture.stem for picture in pictures} == POSSIBLE.keys()
    assert max(picture.stat().st_size for picture in pictures) < 80_000


def test_all_but_two_of_25_strategies_can_be_written():
    assert len(ENTRIES) == 25
    assert ENTRIES.keys() - POSSIBLE.keys() == {"pipedream_2bw", "redundant_experts"}


@pytest.mark.parametrize("name", POSSIBLE)
def test_an_entry_calls_a_short_public_function(name):
    entry = ENTRIES[name]
    assert all(callable(evaluate(call)) for call in (entry.against | entry.calls).values())
    called = re.findall(r"(\w+)\(", " ".join(entry.calls.values()))
    assert {each.rpartition(".")[2] for each in entry.functions} & set(called)
    for each in entry.functions:
        assert each in PUBLIC or not each.startswith("piper.")
        assert length(function_named(each)) <= 70


def test_the_examples_use_only_public_names():
    files = {
        inspect.getmodule(function_named(name))
        for entry in POSSIBLE.values()
        for name in entry.functions
        if not name.startswith("piper.")
    }
    assert len(files) == 3
    for file in files:
        for node in ast.walk(ast.parse(inspect.getsource(file))):
            assert not isinstance(node, ast.Import)
            assert not (isinstance(node, ast.Attribute) and node.attr.startswith("_"))
            if isinstance(node, ast.ImportFrom) and node.module.startswith("piper"):
                assert {f"{node.module}.{alias.name}" for alias in node.names} <= PUBLIC


def helper():
    return helper


@piper.directive
def measured(graph):
    """Neither this,

    nor the decorator,
    """
    # nor this.

    return helper()  # but this does


def test_a_length_counts_code_and_helpers():
    assert length(inspect.unwrap(measured)) == 4


@pytest.mark.parametrize(
    "name",
    [
        name if "synthetic" in entry.graph else pytest.param(name, marks=pytest.mark.slow)
        for name, entry in POSSIBLE.items()
    ],
)
def test_an_entrys_program_runs_as_it_stands(name, capsys):
    entry = ENTRIES[name]
    exec(page.program(entry), {})
    assert capsys.readouterr().out.count("predicted" if entry.costs else "Graph") >= len(
        entry.calls
    )


def test_the_pages_program(capsys):
    [program] = re.findall(r"```python\n(import .*?)```", page.text(), re.DOTALL)
    exec(program, {})
    assert capsys.readouterr().out == "0.25\n"
