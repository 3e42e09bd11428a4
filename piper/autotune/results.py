"""What `search` returns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import overload

import piper
from piper import Configured, Directive, Selector, Timeline, Together, together, where
from piper.util import printing
from piper.util.display import Displayed


@dataclass(frozen=True, repr=False, eq=False)
class Candidate(Displayed):
    """A strategy, and its prediction. It prints as Python that makes the strategy."""

    name: str
    strategy: Directive
    timeline: Timeline
    step_time: float
    peak_memory: int
    """On the fullest device."""

    def _summary(self) -> str:
        figures = f"{printing.duration(self.step_time)}, peak {printing.size(self.peak_memory)}"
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
    """The result of `search`: the strategies that fit, the fastest first. They print as a table."""

    fitting: Sequence[Candidate]
    too_large: Sequence[Candidate]
    """Those over the limit, the smallest first."""
    refused: Sequence[tuple[str, str]]
    """The names of those that did not compile, and why."""
    memory_limit: float | None
    finished: bool
    """Whether the search ran out of things to try, and not out of time."""

    @overload
    def __getitem__(self, index: int) -> Candidate: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Candidate]: ...
    def __getitem__(self, index: int | slice) -> Candidate | Sequence[Candidate]:
        return self.fitting[index]

    def __len__(self) -> int:
        return len(self.fitting)

    def _counts(self) -> str:
        counts = {"fit": self.fitting, "too large": self.too_large, "refused": self.refused}
        told = ", ".join(f"{len(members)} {what}" for what, members in counts.items() if members)
        return told if self.finished else f"{told}; time ran out"

    def __repr__(self) -> str:
        return f"<Candidates: {self._counts()}>"

    def __str__(self) -> str:
        return f"Candidates: {self._counts()}\n{printing.table(ranking_table(self))}"


def ranking_table(candidates: Candidates) -> list[list[str]]:
    """The cells of a table of the ten fastest."""
    return [["step", "peak", "bubble", "strategy"]] + [
        [
            printing.duration(candidate.step_time),
            printing.size(candidate.peak_memory),
            f"{candidate.timeline.bubble:.1%}",
            candidate.name,
        ]
        for candidate in candidates[:10]
    ]
