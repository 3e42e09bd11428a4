"""What `search` returns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import overload

import piper
from piper import Configured, Directive, Selector, Timeline, Together, together, where
from piper.autotune.space import Point
from piper.util import printing
from piper.util.display import Displayed

_NOTABLE_SAVING = 0.95
"""A slower strategy with the same degrees is listed if it needs less than this share of the memory."""


@dataclass(frozen=True, repr=False, eq=False)
class Candidate(Displayed):
    """One strategy that `piper.search` simulated. It prints as Python that makes the strategy.

    Attributes:
        name: A short description.
        strategy: The directive, for `piper.compile`.
        timeline: Its predicted `Timeline`.
        step_time: The predicted seconds of a step.
        peak_memory: The predicted bytes on the fullest device.
    """

    name: str
    strategy: Directive
    timeline: Timeline
    step_time: float
    peak_memory: int
    _point: Point | None = None
    """Where it lies in the search's space. A user's own strategy has none."""

    def _summary(self) -> str:
        figures = f"{printing.duration(self.step_time)}, peak {printing.size(self.peak_memory)}"
        if (left := self.timeline.memory_left) is not None and left < 0:
            figures += f", which does not fit in {printing.size(self.peak_memory + left)}"
        if on_host := self.timeline.peak_host_memory:
            figures += f", and {printing.size(on_host)} on the host for each device"
        return f"{self.name}: {figures}"

    def __repr__(self) -> str:
        return f"<Candidate {self._summary()}>"

    def __str__(self) -> str:
        written = getattr(self.strategy, "__name__", None) or repr(self.strategy)
        called = list(_functions_in(self.strategy))
        imports = []
        for module in (piper, piper.schedules):
            names = {
                function.__name__
                for function in called
                if getattr(module, function.__name__, None) is function
            }
            if names:
                imports.append(f"from {module.__name__} import {', '.join(sorted(names))}")
        return "\n".join([*imports, "", f"# {self._summary()}", f"strategy = {written}"]).lstrip()


def _functions_in(value: object) -> Iterator[Callable[..., object]]:
    """The functions that it takes to write a directive, or one of its arguments, in Python."""
    if isinstance(value, Configured):
        yield value.function
        yield from _functions_in(list(value.arguments.values()))
    elif isinstance(value, Selector):
        yield where
    elif isinstance(value, Together):
        yield from (together, where)
    elif isinstance(value, dict):
        yield from _functions_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _functions_in(item)


@dataclass(frozen=True, repr=False, eq=False)
class Candidates(Sequence[Candidate], Displayed):
    """What `piper.search` returns: a sequence of the strategies that fit, the fastest first.

    It prints as a table, and `piper.viz.plot` draws time against memory.

    Attributes:
        fitting: Each `Candidate` that fits, as the sequence itself has them.
        too_large: Those over the memory limit, the smallest first.
        refused: The name of each strategy that did not compile, with the reason.
        memory_limit: The bytes that each device was allowed, or None if there was no limit.
        finished: Whether the search ran out of things to try, and not out of time.
        ruled_out: How many more were not simulated, as a bound showed them to be too slow or too large.
    """

    fitting: Sequence[Candidate]
    too_large: Sequence[Candidate]
    refused: Sequence[tuple[str, str]]
    memory_limit: float | None
    finished: bool
    ruled_out: int = 0

    @overload
    def __getitem__(self, index: int) -> Candidate: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Candidate]: ...
    def __getitem__(self, index: int | slice) -> Candidate | Sequence[Candidate]:
        return self.fitting[index]

    def __len__(self) -> int:
        return len(self.fitting)

    def _counts(self) -> str:
        within = f" in {printing.size(self.memory_limit)}" if self.memory_limit else ""
        counts = {
            f"fit{within}": len(self.fitting),
            "too large": len(self.too_large),
            "refused": len(self.refused),
            "ruled out by bounds": self.ruled_out,
        }
        told = ", ".join(f"{number:,} {what}" for what, number in counts.items() if number)
        return told if self.finished else f"{told}; time ran out"

    def __repr__(self) -> str:
        return f"<Candidates: {self._counts()}>"

    def __str__(self) -> str:
        return f"Candidates: {self._counts()}\n{printing.table(ranking_table(self))}"


def ranking_table(candidates: Candidates) -> list[list[str]]:
    """The cells of a table of the ten fastest, without those that add nothing to a faster one."""
    shown: list[Candidate] = []
    for candidate in candidates:
        if len(shown) < 10 and not any(_supersedes(faster, candidate) for faster in shown):
            shown.append(candidate)
    rows = list(map(_cells, shown))
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    return [headings, *([row[heading] for heading in headings] for row in rows)]


def _supersedes(faster: Candidate, slower: Candidate) -> bool:
    """Whether `slower` is a mere variation of it, or has its degrees and saves no memory."""
    if not (faster._point and slower._point):
        return False
    has_same_degrees = faster._point.arrangement.degrees == slower._point.arrangement.degrees
    saves_memory = slower.peak_memory < _NOTABLE_SAVING * faster.peak_memory
    return faster._point.family == slower._point.family or (has_same_degrees and not saves_memory)


def _cells(candidate: Candidate) -> dict[str, str]:
    timeline = candidate.timeline
    speed, mfu, left = timeline.tokens_per_second, timeline.mfu, timeline.memory_left
    # The timeline is that of a step in which every periodic rule is due.
    to_mean = timeline.step_time / candidate.step_time if candidate.step_time else 1.0
    return {
        "step": printing.duration(candidate.step_time),
        "tokens/s": "" if speed is None else f"{speed * to_mean:,.0f}",
        "MFU": "" if mfu is None else f"{mfu * to_mean:.1%}",
        "peak": printing.size(candidate.peak_memory),
        "left": "" if left is None else printing.size(left) if left >= 0 else "does not fit",
        "bubble": f"{timeline.bubble:.1%}",
        "strategy": candidate.name,
    }
