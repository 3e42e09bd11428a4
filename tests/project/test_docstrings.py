"""Every public name says what it is, describes its arguments, and has examples that run."""

import ast
import dataclasses
import doctest
import inspect
import itertools
import re

import pytest

import piper
from support.public import documented, is_class

PUBLIC = dict(documented())
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
STARTS_WORKERS = re.compile(r"\bpiper\.(launch|check)\(")
OF_A_RUN = [
    name
    for name, code in PUBLIC.items()
    if name.startswith(("piper.Run.", "piper.BackgroundSave.")) and inspect.isfunction(code)
]
"""The methods whose examples go on from that of `Run`."""


def entries(docstring, *headings):
    """The names that these sections describe. One entry may describe several: `a, b: Both.`"""
    names = []
    for heading in headings:
        if section := re.search(rf"^{heading}:\n((?: +.*\n?|\n)+)", docstring, re.MULTILINE):
            for entry in re.findall(r"^ {4}([\w*][\w*, ]*): +\S", section[1], re.MULTILINE):
                names += [name.strip("* ") for name in entry.split(",")]
    return names


def arguments(function):
    parameters = inspect.signature(function).parameters
    return [name for name in parameters if name != "self" and name[0] != "_"]


def fields(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls) if field.name[0] != "_"]
    return list(getattr(cls, "_fields", []))


def fields_with_docstrings(cls):
    for base in filter(is_class, cls.__mro__):
        [definition] = ast.parse(inspect.getsource(base)).body
        for field, text in itertools.pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                yield field.target.id


def own_docstring(code):
    """A class's is neither its base's, nor the signature that a dataclass makes up."""
    if not inspect.isclass(code):
        return inspect.getdoc(code) or ""
    [definition] = ast.parse(inspect.getsource(code)).body
    return ast.get_docstring(definition) or ""


def faults(code, needs_example):
    docstring = own_docstring(code)
    if not docstring:
        return ["it has no docstring"]
    described = entries(docstring, "Args")
    if inspect.isclass(code):
        expected = fields(code) or (arguments(code) if described else [])
        allowed = expected + (arguments(code) if described else [])
        described += set(expected) & {
            *entries(docstring, "Attributes"),
            *fields_with_docstrings(code),
        }
    elif callable(code):
        expected = allowed = arguments(code)
    else:
        expected = allowed = []
    if mirrored := re.search(r"takes the arguments of `piper\.(\w+)`", " ".join(docstring.split())):
        theirs = entries(inspect.getdoc(getattr(piper, mirrored[1])), "Args")
        renamed = dict(re.findall(r"`(\w+)`\s+for\s+`(\w+)`", docstring))
        described = [name for name in expected if renamed.get(name, name) in [*theirs, "options"]]
    found = [f"{name} is not described" for name in expected if name not in described]
    found += [f"{name} is no argument" for name in described if name not in allowed]
    if needs_example and not doctest.DocTestParser().get_examples(docstring):
        found.append("it has no example")
    return found


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_is_whole(name):
    code = PUBLIC[name]
    is_function = inspect.isfunction(code) and "." not in code.__qualname__
    assert faults(code, needs_example=is_function or name in OF_A_RUN) == []


def test_faults_are_found():
    def bare(count): ...

    def misnamed(count, *rest):
        """Counts.

        Args:
            number: How many,
                rest: included.
        """

    assert {"piper.split", "piper.Run.step", "piper.Timeline.events"} <= set(PUBLIC)
    assert faults(bare, needs_example=False) == ["it has no docstring"]
    assert faults(misnamed, needs_example=True) == [
        *("count is not described", "rest is not described"),
        *("number is no argument", "it has no example"),
    ]


def with_examples():
    for name, code in PUBLIC.items():
        docstring = code.__doc__ or ""
        if ">>>" in docstring and name not in ("piper.Run", *OF_A_RUN):
            marks = [pytest.mark.slow] if STARTS_WORKERS.search(docstring) else []
            yield pytest.param(name, marks=marks)


def names_after_example(name, names):
    """Runs an example on a copy of `names`, and checks what it prints."""
    names, report = {**names, "__name__": "__main__"}, []
    examples = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    outcome = doctest.DocTestRunner(verbose=False, optionflags=FLAGS).run(
        examples, out=report.append, clear_globs=False
    )
    assert outcome.attempted and not outcome.failed, "".join(report)
    return examples.globs


@pytest.mark.parametrize("name", list(with_examples()))
def test_the_example_prints_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names_after_example(name, {}).clear()


@pytest.mark.slow
def test_the_examples_of_a_run_print_what_they_show(tmp_path, monkeypatch):
    """They share one launch. Before each, the run and the model are put back as they began."""
    assert {"piper.Run.step", "piper.BackgroundSave.wait"} <= set(OF_A_RUN)
    names, start = names_after_example("piper.Run", {}), tmp_path / "start"
    with names["run"] as run:
        plan = run.plan
        run.save(start)
        for name in sorted(OF_A_RUN, key=lambda name: name == "piper.Run.close"):
            run.load(start)
            run.switch(plan)
            run.write_back()
            (tmp_path / name).mkdir()
            monkeypatch.chdir(tmp_path / name)
            names_after_example(name, names)
