"""Converts the values of a JSON entry, however they were typed.

Each `as_` function returns its kind of value, or raises an error that says what it expected.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from piper.errors import StrategyError
from piper.ir.selectors import Selector, where
from piper.ir.streams import stream_name
from piper.ir.tags import PASSES, TagValue
from piper.passes.ordering import together
from piper.util.arguments import positive

_NUMBER = re.compile(r"[+-]?[0-9]{1,18}(\.[0-9]*)?([eE][+-]?[0-9]{1,2})?")


class Object(dict[str, Any]):
    """A JSON object that remembers a key that was given twice, of which `json` keeps only the last."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        counts = Counter(key for key, _ in pairs)
        self.repeated = next((key for key in self if counts[key] > 1), None)


def shown(value: Any) -> str:
    """Returns a value as JSON for a message, cut short if it is long."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."


@contextmanager
def within(place: str) -> Iterator[None]:
    """Prefixes errors in the block with the place in the entry that it reads."""
    try:
        yield
    except StrategyError as error:
        raise StrategyError(f"In {place}: {error}") from None


def as_object(value: Any, what: str) -> Object:
    if not isinstance(value, Object):
        raise StrategyError(f"{what} is an object in braces, not {shown(value)}.")
    if value.repeated is not None:
        raise StrategyError(f"The key {shown(value.repeated)} is given twice.\nKeep one.")
    return value


def as_number(value: Any) -> Any:
    """Takes a number out of its quotes, and a whole one out of its float. Leaves all else."""
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def as_count(value: Any) -> int:
    return positive(as_number(value), "it")


def as_counts(value: Any) -> int | list[int]:
    """Returns a number of equal pieces, or the sizes of unequal ones."""
    return list(map(as_count, value)) if isinstance(value, list) and value else as_count(value)


def as_patterns(value: Any) -> list[str]:
    return list(map(as_text, value if isinstance(value, list) and value else [value]))


def as_size(value: Any) -> Any:
    size = as_number(value)
    if type(size) not in (int, float) or not 0 < size < 2**40:
        raise StrategyError(f"it must be a positive number of MiB, not {shown(value)}.")
    return size


def as_flag(value: Any) -> bool:
    text = value.strip().lower() if isinstance(value, str) else json.dumps(value)
    if text not in ("true", "false"):
        raise StrategyError(f"it must be true or false, not {shown(value)}.")
    return text == "true"


def as_text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise StrategyError(f"it must be a name in quotes, not {shown(value)}.")
    return value.strip()


def as_stream(value: Any) -> str:
    return stream_name(as_text(value), default="")


def as_devices(value: Any) -> list[int]:
    devices = list(map(as_number, value if isinstance(value, list) else [value]))
    are_numbers = all(type(device) is int and device >= 0 for device in devices)
    if not devices or not are_numbers or len(set(devices)) < len(devices):
        raise StrategyError(f"give distinct numbers from 0, as in [0, 1], not {shown(value)}.")
    return devices


def as_filter(value: Any) -> Selector:
    """Returns the selector for a filter, in which "*" is any value of a tag and "-" its absence."""
    present: list[str] = []
    absent: list[str] = []
    values: dict[str, TagValue] = {}
    for written, wanted in as_object(value, "a filter").items():
        tag = "PASS" if written.strip().upper() == "PASS" else written.strip()
        wanted = as_number(wanted.strip() if isinstance(wanted, str) else wanted)
        if tag in (*present, *absent, *values):
            raise StrategyError(f'The key "{tag}" is given twice.\nKeep one.')
        if wanted == "*":
            present.append(tag)
        elif wanted == "-":
            absent.append(tag)
        elif tag == "PASS":
            if str(wanted).upper() not in PASSES:
                raise StrategyError(f"PASS is one of {', '.join(PASSES)}, not {shown(wanted)}.")
            values[tag] = wanted.upper()
        elif type(wanted) is int and wanted >= 0:
            values[tag] = wanted
        else:
            raise StrategyError(f'{tag} must be an index from 0, "*" or "-", not {shown(wanted)}.')
    selector = where(*present, **values)
    for tag in absent:
        selector -= where(tag)
    return selector


def as_groups(value: Any) -> list[Any]:
    """Returns the steps of an `order`: a selector for a group of one filter, and else a `together`."""
    if not isinstance(value, list) or not value:
        raise StrategyError(f"give a list of groups, each a list of filters, not {shown(value)}.")
    steps: list[Any] = []
    for number, group in enumerate(value, 1):
        with within(f"group {number}"):
            if not isinstance(group, list) or not group:
                raise StrategyError(f"a group is a list of filters, not {shown(group)}.")
            members = list(map(as_filter, group))
            steps.append(together(*members) if len(members) > 1 else members[0])
    return steps
