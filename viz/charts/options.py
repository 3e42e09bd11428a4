"""The options of a chart, checked and with their defaults filled in."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from piper.errors import PiperError
from piper.ir.nodes import Node
from piper.timelines.timeline import Timeline, data_of
from piper.util import printing
from piper.util.limits import listed
from piper.viz import palette
from piper.viz.fonts import Typeface, pictures_module
from piper.viz.wording import printable, spoken

IDLE, PAIR, CRITICAL_PATH = "idle", "overlapped pair", "critical path"
OTHER_DEVICES, CAPACITY = "other devices", "capacity"
LABELS, EXPOSED = "labels", "exposed"

COLOURS = {
    **{spoken(activity): colour for activity, colour in palette.ACTIVITIES.items()},
    IDLE: palette.IDLE,
    PAIR: palette.INK,
    CRITICAL_PATH: palette.INK,
    **palette.MEMORY,
    OTHER_DEVICES: "#808080",  # it lies on the pale categories, and on a light or a dark page
    CAPACITY: palette.ACCENT,
}
"""What a chart can draw, by its name in `colors=` and `legend=`, in the order of a legend."""
ENTRIES = (*COLOURS, LABELS, EXPOSED)
"""The last two are notes in the legend, which have no colour."""


@dataclass(frozen=True)
class ChartOptions:
    """How to draw a chart. `chart` describes the fields."""

    devices: Sequence[int] | None
    start: float
    end: float
    tags: Sequence[str] | None
    """Those that label the cells. None stands for the names of kernels."""
    communication: str | None
    asks_for_strips: bool
    """Whether the user did. Text has none otherwise."""
    memory: bool
    critical_path: bool
    summary: bool
    width: float
    font: Typeface
    has_font_size: bool
    """Whether the user gave one, which all text then has."""
    colours: Mapping[str, str]
    """Only those that the user gave."""
    legend: Mapping[str, str] | None
    """The text of each entry to list, or None for the usual ones."""

    def colour(self, entry: str) -> str:
        return self.colours.get(entry, COLOURS[entry])

    def label(self, node: Node) -> str:
        """The text in the cell of `node`."""
        if self.tags is None:
            return printable(node.label, 40)
        values = [_value(node, tag) for tag in self.tags]
        if not any(values):
            return ""
        return printable("/".join(value or "-" for value in values), 40)

    @property
    def label_note(self) -> str:
        """What the legend says of the labels."""
        names = ["microbatch" if tag == "MB" else tag for tag in self.tags or ["kernel"]]
        return f"labels: {'/'.join(names)}"


def _value(node: Node, tag: str) -> str:
    return node.number if tag == "MB" else str(node.tags.get(tag, ""))


def checked_devices(devices: object, timelines: Sequence[Timeline]) -> list[int] | None:
    if devices is None:
        return None
    wanted: list[Any] = listed(devices, PiperError) if isinstance(devices, Iterable) else [devices]
    known = sorted({device for timeline in timelines for device in timeline.devices})
    if missing := [device for device in wanted if device not in known]:
        raise PiperError(
            f"There is no device {printing.brief(missing[0])}, only {printing.devices(known)}."
        )
    return wanted


def checked_window(window: Any, timelines: Sequence[Timeline]) -> tuple[float, float]:
    longest = max(timeline.step_time for timeline in timelines) or 1.0
    if window is None:
        return 0.0, longest
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    if not is_pair or not all(each is None or isinstance(each, Real) for each in window):
        raise PiperError(
            f"window is a start and an end in seconds, such as (0.1, 0.25), "
            f"not {printing.brief(window)}."
        )
    start, end = window[0] or 0.0, longest if window[1] is None else window[1]
    if not (0 <= start < longest and start + longest * 1e-9 < end < math.inf):
        raise PiperError(
            f"window={printing.brief(window)} is no part of the step, which lasts from 0 to "
            f"{longest:.4g} seconds.\nGive a start within it, and a later end."
        )
    return float(start), float(end)


def checked_tags(label: object, timelines: Sequence[Timeline]) -> list[str] | None:
    """Returns the tags that label the cells, or None for the names of kernels."""
    if label is False:
        return []
    nodes = [
        node
        for timeline in timelines
        for row in data_of(timeline).rows
        for node in row.nodes
        if not node.communicates
    ]
    if label is None:
        return _telling_tags([node for node in nodes if node.kind == "compute"])
    tags = [label] if isinstance(label, str) else label
    if not isinstance(tags, list | tuple):
        raise PiperError(
            f"label is a tag such as 'LAYER', a list of tags or False, not {printing.brief(label)}."
        )
    known = list(dict.fromkeys(tag for node in nodes for tag in node.tags))
    if "MB" not in known and any(node.number for node in nodes):
        known.append("MB")
    if missing := [tag for tag in tags if tag not in known]:
        raise PiperError(
            f"label: no pass or update has the tag {printing.brief(missing[0])}.\n"
            f"Tags present: {printing.some(known, 20)}."
        )
    return list(tags)


def _telling_tags(nodes: Sequence[Node]) -> list[str] | None:
    """Chooses what tells cells apart: the microbatch, or if there is only one, another tag."""
    if len({node.number for node in nodes} - {""}) > 1:
        return ["MB"]
    tags = dict.fromkeys(tag for node in nodes for tag in node.tags.without("PASS", "KIND", "PP"))
    for tag in ("LAYER", *tags, "PP"):
        if len({_value(node, tag) for node in nodes} - {""}) > 1:
            return [tag]
    return None if any(node.label for node in nodes) else []


def checked_communication(communication: object) -> str | None:
    if isinstance(communication, bool | None):
        return None if communication is False else "kind"
    if communication not in ("kind", "stream"):
        raise PiperError(
            f"communication is 'kind', 'stream' or False, not {printing.brief(communication)}."
        )
    return str(communication)


def checked_colours(colors: object) -> dict[str, str]:
    if colors is None:
        return {}
    if not isinstance(colors, Mapping):
        raise PiperError(
            f"colors is a dict such as {{'F': '#1f77b4'}}, not {printing.brief(colors)}."
        )
    return {_entry(name, COLOURS, "colors"): _hex(name, value) for name, value in colors.items()}


def _hex(name: str, colour: object) -> str:
    if isinstance(colour, str) and re.fullmatch("#[0-9a-fA-F]{6}", colour):
        return colour.lower()
    given = f"The colour {printing.brief(colour)} for {name!r}"
    colors = pictures_module("matplotlib.colors", f"{given} is not '#rrggbb', and so")
    if not colors.is_color_like(colour) or colors.to_rgba(colour)[3] < 1:
        raise PiperError(
            f"{given} is unknown or not opaque.\n"
            "Give '#rrggbb', or another of matplotlib's forms, such as 'teal' or (0, 0.5, 0.5)."
        )
    return str(colors.to_hex(colour))


def checked_legend(legend: object) -> dict[str, str] | None:
    """Returns the text of each chosen entry, which is empty where it is the usual one."""
    if isinstance(legend, bool | None):
        return None if legend else {}
    if isinstance(legend, list | tuple):
        return {_entry(name, ENTRIES, "legend"): "" for name in legend}
    if not isinstance(legend, Mapping) or not all(isinstance(v, str) for v in legend.values()):
        raise PiperError(
            "legend is True, False, a list of entries such as ['F', 'B'], or a dict from each entry "
            f"to its text, not {printing.brief(legend)}."
        )
    return {_entry(name, ENTRIES, "legend"): text for name, text in legend.items()}


def _entry(name: object, known: Iterable[str], option: str) -> str:
    """Returns an entry's name. A kind of communication may also be spelt as in its tag KIND."""
    if not isinstance(name, str) or spoken(name) not in known:
        raise PiperError(
            f"{option}: there is no entry {printing.brief(name)}.\nThe entries: {', '.join(known)}."
        )
    return spoken(name)
