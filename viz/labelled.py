"""What traces and charts are made from: timelines, each with a label and a place in time."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from piper.errors import PiperError
from piper.timelines.comparison import Comparison
from piper.timelines.timeline import Timeline, data_of, overflow
from piper.timelines.tracks import Row
from piper.util import printing
from piper.util.limits import check_printable

Timelines = Timeline | Comparison | Mapping[str, "Timelines"] | Sequence["Timelines"]


class LabelledTimeline(NamedTuple):
    """A timeline as a view shows it: under a label, and starting at `offset` seconds."""

    label: str
    timeline: Timeline
    offset: float = 0.0
    comparison: Comparison | None = None
    """That of a prediction with its recording, if this is one of the two."""

    @property
    def end(self) -> float:
        return self.offset + self.timeline.step_time


def flattened(given: object) -> list[LabelledTimeline]:
    """Lists the timelines in a nest of `Timelines`.

    The values of a mapping lie side by side, and the items of a list one after another.
    """
    check_printable(given, PiperError)
    return _flattened(given, "")


def _flattened(given: object, name: str) -> list[LabelledTimeline]:
    if isinstance(given, Timeline):
        return [LabelledTimeline(name or data_of(given).label, given)]
    if isinstance(given, Comparison):
        labels, errors = (given.names, None) if given.names else (("predicted", "actual"), given)
        both = dict(zip(labels, (given.predicted, given.actual), strict=True))
        return [
            LabelledTimeline(f"{name} {label}".strip(), each, 0.0, errors)
            for label, each in both.items()
        ]
    if isinstance(given, Mapping) and given:
        named = ((f"{name} {key}".strip(), value) for key, value in given.items())
        return [each for label, value in named for each in _flattened(value, label)]
    if isinstance(given, list | tuple) and given:
        steps: list[LabelledTimeline] = []
        start = 0.0
        for step in given:
            shifted = [each._replace(offset=each.offset + start) for each in _flattened(step, name)]
            steps += shifted
            start = max(each.end for each in shifted)
        return steps
    what = type(given).__name__
    if isinstance(given, Mapping | list | tuple):
        what = f"an empty {what}"
    raise PiperError(
        f"Expected a timeline, a comparison, or a dict or list of them, not {what}.\n"
        "They come from simulate, run.step(batch, profile=True).timeline and compare."
    )


def numbered(shown: Sequence[LabelledTimeline]) -> list[LabelledTimeline]:
    """Numbers the labels that repeat, for views in which the steps of a list do not share a track."""
    totals, seen = Counter(labelled.label for labelled in shown), Counter[str]()
    renamed = []
    for labelled in shown:
        label = labelled.label
        if totals[label] > 1:
            labelled = labelled._replace(label=f"{label} {seen[label]}")
        seen[label] += 1
        renamed.append(labelled)
    return renamed


def alike(timelines: Sequence[Timeline]) -> list[list[int]]:
    """Groups the devices that do the same at the same times, in all of these timelines."""
    groups: dict[tuple[Row | None, ...], list[int]] = defaultdict(list)
    for device in sorted({device for timeline in timelines for device in data_of(timeline).row_of}):
        groups[tuple(data_of(timeline).row_of.get(device) for timeline in timelines)].append(device)
    return list(groups.values())


def headline(timeline: Timeline) -> str:
    """Gives a timeline's main figures in one line."""
    parts = [printing.duration(timeline.step_time), f"bubble {timeline.bubble:.1%}"]
    if timeline.mfu is not None:
        parts.append(f"MFU {timeline.mfu:.1%}")
    if timeline.tokens_per_second is not None:
        parts.append(f"{timeline.tokens_per_second:,.0f} tokens/s")
    peak = max(timeline.peak_memory.values(), default=0)
    if peak:
        parts.append(f"peak {printing.size(peak)}")
    if timeline.memory_left is not None:
        parts.append(overflow(timeline) or f"{printing.size(timeline.memory_left)} left")
    if on_host := max((int(each.host.max()) for each in set(timeline.memory.values())), default=0):
        parts.append(f"{printing.size(on_host)} on the host")
    return ", ".join(parts)
