"""Checks that JSON has the form that its reader expects, and names the first place where it has not.

A form is a `Rule`, `[form]` for a list of any length, a tuple of forms for a list of that length, a dict
of forms for an object with those keys, `Values(form)` for one with any keys, or `Maybe(form)`.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from piper.util import printing
from piper.util.limits import LARGEST_AMOUNT


class Rule(NamedTuple):
    """The form of a single value: a test, and the words for what passes it."""

    what: str
    holds: Callable[[Any], bool]


class Values(NamedTuple):
    """The form of an object with any keys, whose values all have `form`."""

    form: Any


class Maybe(NamedTuple):
    """A form that also allows null."""

    form: Any


TEXT = Rule("text", lambda value: type(value) is str)
FLAG = Rule("true or false", lambda value: type(value) is bool)
INDEX = Rule("a whole number from 0", lambda value: type(value) is int and 0 <= value < 2**63)
NUMBER = Rule("a number", lambda value: type(value) in (int, float) and abs(value) < LARGEST_AMOUNT)
AMOUNT = Rule("a number from 0", lambda value: NUMBER.holds(value) and value >= 0)


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(map(repr, choices))}", choices.__contains__)


def check(value: Any, form: Any, place: tuple[str | int, ...] = ()) -> None:
    """Raises ValueError unless `value` has the form. A key that is missing counts as null."""
    parts: Iterable[tuple[str | int, Any, Any]]
    match form, value:
        case Maybe(inner), _:
            return None if value is None else check(value, inner, place)
        case Rule(what, holds), _:
            if not holds(value):
                raise _misfit(value, what, place)
            return
        case Values(inner), dict():
            parts = ((key, item, inner) for key, item in value.items())
        case dict(), dict():
            parts = ((key, value.get(key), inner) for key, inner in form.items())
        case Values() | dict(), _:
            raise _misfit(value, "an object", place)
        case list([inner]), list():
            parts = ((position, item, inner) for position, item in enumerate(value))
        case tuple(), list() if len(form) == len(value):
            parts = zip(range(len(form)), value, form, strict=True)
        case _:
            raise _misfit(value, f"a list of {len(form)}" if len(form) > 1 else "a list", place)
    for key, item, inner in parts:
        # Most values are fine and end at a rule, and a large timeline has millions.
        if type(inner) is not Rule or not inner.holds(item):
            check(item, inner, (*place, key))


def _misfit(value: Any, what: str, place: tuple[str | int, ...]) -> ValueError:
    return ValueError(f"{'.'.join(map(str, place))} is {printing.brief(value)}, not {what}")
