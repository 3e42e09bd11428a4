"""Plain pieces of HTML. All text that they are given is escaped, and takes the page's colour."""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import islice

from piper.util import printing
from piper.viz.wording import printable

MOST_LINES = 200
BORDER = "1px solid #8886"


def safe(text: object) -> str:
    return "\n".join(escape(printable(line, 2000)) for line in str(text).split("\n"))


def title(thing: object) -> str:
    return f'<div style="font-weight:bold">{safe(repr(thing)[1:-1])}</div>'


def note(text: object) -> str:
    return f'<div style="margin:2px 0;white-space:pre-line">{safe(text)}</div>'


def rest(count: int, noun: str) -> str:
    """Says how many things a view has left out, if any."""
    return note(f"and {printing.count(count, f'more {noun}')}") if count > 0 else ""


def listing(lines: Iterable[str]) -> str:
    first = list(islice(lines, MOST_LINES + 1))
    if len(first) > MOST_LINES:
        first[-1] = "... print() lists it all"
    text = "\n".join(first)
    style = "margin:4px 0;padding:6px;background:#8881;color:inherit;overflow:auto;max-height:360px"
    return f'<pre style="{style};white-space:pre;font-family:monospace">{safe(text)}</pre>'


def folded(summary: str, content: str) -> str:
    return f'<details><summary style="cursor:pointer">{safe(summary)}</summary>{content}</details>'


def table(rows: Sequence[Sequence[str]], hints: Sequence[str] = ()) -> str:
    """Makes a table of a header and at most `MOST_LINES` rows. `hints` are those rows' tooltips."""

    def line(position: int, row: Sequence[str]) -> str:
        tag = "th" if position == 0 else "td"
        hint = safe(hints[position - 1]) if position > 0 and hints else ""
        style = f"text-align:left;white-space:pre;padding:1px 12px 1px 0;border-bottom:{BORDER}"
        cells = "".join(f'<{tag} style="{style}">{safe(cell)}</{tag}>' for cell in row)
        return f'<tr title="{hint}" style="background:none">{cells}</tr>'

    body = "".join(line(position, row) for position, row in enumerate(rows[: MOST_LINES + 1]))
    whole = f'<table style="border-collapse:collapse;margin:4px 0;color:inherit">{body}</table>'
    left_out = rest(len(rows) - 1 - MOST_LINES, "row")
    return f'<div style="max-height:420px;overflow:auto">{whole}</div>{left_out}'
