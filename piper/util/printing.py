"""Deterministic text for counts, sizes, times and tables."""

import reprlib
import textwrap
from collections.abc import Iterable, Sequence


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} GiB"


def duration(seconds: float) -> str:
    if seconds == 0 or abs(seconds) >= 1:
        return f"{seconds:.4g} s"
    if abs(seconds) * 1e6 >= 999.5:  # three digits of microseconds would round up to 1e+03
        return f"{seconds * 1e3:.4g} ms"
    return f"{seconds * 1e6:.3g} us"


def some(names: Sequence[object], most: int = 4) -> str:
    """The first few of `names`."""
    shown = ", ".join(map(str, names[:most]))
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")


def brief(value: object) -> str:
    """A `repr` that is short however deep or long the value is."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "a huge number"


def devices(mesh: Sequence[int]) -> str:
    return f"device {mesh[0]}" if len(mesh) == 1 else f"devices {some(mesh, 8)}"


def device_group(group: Sequence[int]) -> str:
    """A short name for devices that do the same, however many they are."""
    first, last = min(group), max(group)
    if len(group) <= 2:
        return devices(sorted(group))
    if last - first + 1 == len(group):
        return f"devices {first}..{last}"
    return f"device {first} and {len(group) - 1} others"


def wrapped(text: str) -> list[str]:
    """The lines of a paragraph, for a terminal of 100 columns."""
    return textwrap.wrap(text, 96, break_long_words=False, break_on_hyphens=False)


def table(rows: Iterable[Sequence[str]]) -> str:
    cells = list(rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
