"""Renders docstrings that are written for `help()`, and so have no markup but backticks.

- An indented block after a paragraph is shown as it is, as in Markdown.
- A public name in backticks, such as `piper.split` or `Run.step`, leads to its entry in the reference.
- A path such as `docs/memory.md` leads to that page, and is a warning if there is none.
"""

import inspect
import re
from typing import Any

from sphinx.application import Sphinx

import piper

_MODULES = (piper, piper.costs, piper.schedules, piper.viz, piper.errors, piper.frontends)
_BLOCK = re.compile(r"^(\S.*)(?<!::)\n\n(?= +(?!>>>)\S)", re.MULTILINE)
_RESULT = re.compile(r"^((?:Returns|Yields):\n +)", re.MULTILINE)
_NAME = re.compile(r"(?<![`:])`((?:piper\.|[A-Z][a-z])[\w.]*)`(?!`)")
_PLURAL = re.compile(r"(`[\w.]+`)(?=s\b)")
_PAGE = re.compile(r"`(docs/[\w/-]+)\.md`")


def before_napoleon(app: Sphinx, kind: str, name: str, _: Any, __: Any, lines: list[str]) -> None:
    text = _BLOCK.sub(r"\1\n\n::\n\n", "\n".join(lines))
    # Napoleon takes all before the first colon of a result or an attribute for its type.
    text = _RESULT.sub(r"\1: ", text)
    if text and kind in ("attribute", "data", "property"):
        text = f": {text}"
    lines[:] = text.split("\n")


def _link_to_name(match: re.Match[str]) -> str:
    name = match[1]
    if name.startswith("piper."):
        return f":py:obj:`{name}`"
    for module in _MODULES:
        if hasattr(module, name.partition(".")[0]):
            return f":py:obj:`{name} <{module.__name__}.{name}>`"
    return match[0]


def after_napoleon(app: Sphinx, kind: str, name: str, _: Any, __: Any, lines: list[str]) -> None:
    for number, line in enumerate(lines):
        if not line.lstrip().startswith((">>>", "...")):
            line = _PLURAL.sub(r"\1\\ ", line)  # reStructuredText wants a space after markup
            lines[number] = _PAGE.sub(r":doc:`/\1`", _NAME.sub(_link_to_name, line))


def signature_as_called(
    app: Sphinx, kind: str, name: str, code: Any, _: Any, arguments: str, result: str
) -> tuple[str, str] | None:
    if kind == "class" and arguments and "Args:" not in (code.__doc__ or ""):
        return "", result  # only Piper constructs it
    if kind == "function" and inspect.signature(code).return_annotation == "Directive":
        return arguments, "Directive"  # autodoc sees the result of the function under `directive`
    return None


def skip_noise(app: Sphinx, kind: str, name: str, member: Any, _: Any, __: Any) -> bool | None:
    """Skips members whose docstrings are not Piper's own."""
    is_field = str(getattr(member, "__doc__", "")).startswith("Alias for field number")
    is_private_alias = inspect.isroutine(member) and getattr(member, "__name__", "").startswith("_")
    return is_field or is_private_alias or None


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", before_napoleon, priority=400)
    app.connect("autodoc-process-docstring", after_napoleon, priority=600)
    app.connect("autodoc-process-signature", signature_as_called)
    app.connect("autodoc-skip-member", skip_noise)
