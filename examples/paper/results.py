"""What every script here writes: figures labelled by where they come from, a plot and a trace."""

import csv
import fcntl
import os
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.patches import Patch

import piper
from piper.util import printing

COLOURS = {"published": "#8c8c8c", "simulated": "#3b75af", "measured": "#e08a1e"}


class Row(NamedTuple):
    quantity: str
    case: str
    source: str
    value: float
    setting: str


class Results:
    """They go to the folder that the command line names, by default paper-results."""

    def __init__(self, title, claim=None):
        """`claim` is a published result that comes with no figure."""
        self.title, self.claim, self.rows, self.timelines = title, claim, [], {}
        folder = Path(sys.argv[1] if sys.argv[1:] else "paper-results")
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / Path(sys.argv[0]).stem
        self._lock = os.open(folder, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    def take_the_machine(self):
        """Scripts with one folder may simulate side by side. From here on, this one runs alone."""
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def add(self, quantity, source, values, setting):
        """`values` are by case. `setting` is the citation, or all that was assumed."""
        self.rows += [Row(quantity, case, source, v, setting) for case, v in values.items()]

    def write(self):
        with open(f"{self.path}.csv", "w", newline="") as file:
            csv.writer(file).writerows([Row._fields, *self.rows])
        self._figure().savefig(f"{self.path}.png", dpi=130)
        piper.viz.to_perfetto(self.timelines, f"{self.path}.pftrace")
        print(f"\n== {self.title}")
        for quantity, cases in self._tables().items():
            rows = [
                [case, *(_number(own[each]) if each in own else "" for each in COLOURS)]
                for case, own in cases.items()
            ]
            print(f"\n{printing.table([[quantity, *COLOURS], *rows])}")
        print("", *self._notes(), f"Wrote {self.path}.csv, .png and .pftrace", sep="\n")

    def _tables(self):
        tables = {}
        for row in self.rows:
            tables.setdefault(row.quantity, {}).setdefault(row.case, {})[row.source] = row.value
        return tables

    def _notes(self):
        notes = [f"Published: {self.claim}."] * bool(self.claim)
        notes += dict.fromkeys(f"{row.source.capitalize()}: {row.setting}." for row in self.rows)
        return [line for note in notes for line in textwrap.wrap(note, 130, subsequent_indent="  ")]

    def _figure(self):
        tables, notes = self._tables(), self._notes()
        heights = [
            0.75 + sum(0.16 * len(own) + 0.08 for own in t.values()) for t in tables.values()
        ]
        heights.append(0.45 + 0.14 * len(notes))
        figure = Figure(figsize=(8.5, 0.4 + sum(heights)), layout="constrained")
        figure.suptitle(self.title, fontweight="bold")
        *panels, foot = figure.subfigures(len(heights), height_ratios=heights)
        for panel, (quantity, cases) in zip(panels, tables.items(), strict=True):
            _bars(panel.subplots(), quantity, cases)
        shown = {row.source for row in self.rows}
        keys = [Patch(color=COLOURS[source], label=source) for source in COLOURS if source in shown]
        foot.legend(handles=keys, loc="upper center", ncols=3, frameon=False, fontsize=9)
        foot.text(0.02, 0.03, "\n".join(notes), fontsize=7.5, va="bottom")
        return figure


def _bars(axes, quantity, cases):
    middles, top = [], 0.0
    for own in cases.values():
        for at, source in enumerate(each for each in COLOURS if each in own):
            bar = axes.barh(top + at, own[source], 0.95, color=COLOURS[source])
            axes.bar_label(bar, [_number(own[source])], padding=3, fontsize=8)
        middles.append(top + (len(own) - 1) / 2)
        top += len(own) + 0.5
    axes.set_yticks(middles, list(cases), fontsize=9)
    axes.set_ylim(top - 0.75, -0.75)
    axes.margins(x=0.1)
    axes.set_title(quantity, fontsize=10, loc="left")
    axes.spines[["top", "right"]].set_visible(False)


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
