"""The few largest causes of a step's time, as a user sees them."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

from piper.timelines.data import TimelineData
from piper.timelines.findings.advice import wording
from piper.timelines.findings.breakdown import BINDERS, Breakdown, Category, Expense, break_down
from piper.timelines.findings.usage import StrategyUsage
from piper.util import printing
from piper.util.display import Displayed

MOST = 5
LEAST = 0.02
"""The share of the step below which a cause is not worth a finding."""
NOTABLE = 0.1
"""Where some other cause has this share of the step, the model's own work is no finding."""

_OWN_WORK = ("matmuls", "compute")


@dataclass(frozen=True)
class Finding:
    """One cause of a step's time, with its cost and something to try."""

    cause: Category
    """Such as "pipeline bubble", "uneven stages", "exposed communication", "held launch", "matmuls",
    "memory" or "host"."""
    title: str
    """The cause with its particulars, such as "exposed all-reduce of gradients". It is the finding's
    key in `Findings.breakdown`."""
    seconds: float
    """What the mean device spends on it."""
    share: float
    """`seconds` over the step time."""
    summary: str
    """What happens, in a sentence or two."""
    advice: str
    """What to try, with code between backticks."""

    @property
    def heading(self) -> str:
        """The title and the cost, as in "Pipeline bubble: 9 s, 42.9% of the step"."""
        cost = f"{printing.duration(self.seconds)}, {self.share:.1%} of the step"
        return f"{self.title.capitalize()}: {cost}"

    def __str__(self) -> str:
        return f"{self.heading}. {self.summary} {self.advice}"


@dataclass(frozen=True, repr=False)
class Findings(Sequence[Finding], Displayed):
    """What `Timeline.findings` returns: a sequence of `Finding`s, the costliest first."""

    overview: str
    """A few sentences on whether the step fits in memory, and on how much of it is computing."""
    breakdown: dict[str, float]
    """The mean device's seconds by every cause, however small. They add up to the step time."""
    _ranked: tuple[Finding, ...]

    @overload
    def __getitem__(self, index: int) -> Finding: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Finding, ...]: ...
    def __getitem__(self, index: int | slice) -> Finding | tuple[Finding, ...]:
        return self._ranked[index]

    def __len__(self) -> int:
        return len(self._ranked)

    def __repr__(self) -> str:
        return (
            f"<Findings: {', '.join(f'{each.title} {each.share:.1%}' for each in self) or 'none'}>"
        )

    def __str__(self) -> str:
        lines = printing.wrapped(self.overview)
        for rank, finding in enumerate(self, 1):
            lines.append(f"{rank}. {finding.heading}")
            for text in (finding.summary, finding.advice):
                lines += (textwrap.indent(line, "   ") for line in printing.wrapped(text))
        return "\n".join(lines)


def findings_of(data: TimelineData, shortage: str) -> Findings:
    """Ranks the causes of a step's time. `shortage` is a sentence if the step does not fit in memory."""
    breakdown, step, usage = break_down(data), data.step_time, StrategyUsage(data)
    totals = breakdown.seconds()
    listed = [expense for expense, seconds in totals.items() if seconds >= LEAST * step]
    losses = [expense for expense in listed if expense.category not in _OWN_WORK]
    overview = f"{shortage} {_overview(breakdown, step)}".lstrip()
    if losses and totals[losses[0]] >= NOTABLE * step:
        if Expense("matmuls") in listed:
            share = totals[Expense("matmuls")] / step
            overview += f" The model's own work, its matmuls, takes {share:.1%} of the step."
        listed = losses

    def finding(expense: Expense) -> Finding:
        cost = totals[expense], totals[expense] / step
        words = wording(expense, data, breakdown, usage)
        return Finding(expense.category, expense.title, *cost, *words)

    return Findings(
        overview,
        {expense.title: seconds for expense, seconds in totals.items()},
        tuple(map(finding, listed[:MOST])),
    )


def _overview(breakdown: Breakdown, step: float) -> str:
    if not step:
        return "The step takes no time."
    computing, updating = sum(breakdown.passes.values()) / step, breakdown.update / step
    text = f"The mean device spends {computing:.1%} of the step in forward and backward passes"
    if breakdown.knows_kernels:
        seconds = {
            binder: sum(breakdown.passes.get(Expense(name), 0.0) for name in names)
            for binder, names in BINDERS.items()
        }
        text += f", which are bound mostly by {max(seconds, key=seconds.__getitem__)}"
    updating = round(updating, 3)  # so that the printed parts add up
    idle = round(1 - computing, 3) - updating
    parts = [
        f"{share:.1%} {name}"
        for name, share in (("in the update", updating), ("idle", idle))
        if share >= 0.0005
    ]
    return f"{text}. The rest counts as bubble: {' and '.join(parts)}." if parts else f"{text}."
