"""The report: one Markdown file with a section for each part, written again after every item."""

import json
import textwrap
from collections import Counter
from dataclasses import asdict

from items import Outcome

MOST_LINES = 60
"""Of one failure's output."""


class Report:
    """An item that runs again replaces its earlier outcome, unless that was on another machine."""

    def __init__(self, folder, part, machine):
        self.path, self._stored = folder / "report.md", folder / "report.json"
        self._parts = json.loads(self._stored.read_text()) if self._stored.exists() else {}
        title = f"Part {part}"
        if self._parts.get(title, {}).get("machine") != machine:
            self._parts[title] = {"machine": machine, "outcomes": {}}
        self._outcomes = self._parts[title]["outcomes"]
        print(f"{title}: {machine}\n", flush=True)

    def passed(self):
        return {name for name, each in self._outcomes.items() if each["verdict"] in Outcome.GOOD}

    def all_passed(self):
        return len(self.passed()) == len(self._outcomes)

    def summary(self):
        return _summary(self._outcomes.values())

    def add(self, outcome):
        line = f"{outcome.verdict:<11} {outcome.seconds:4.0f} s  {outcome.name}  {outcome.note}"
        print(line.rstrip(), _tail(outcome.details), sep="\n", end="", flush=True)
        self._outcomes[outcome.name] = asdict(outcome)
        self._stored.write_text(json.dumps(self._parts))
        sections = (_section(title, **part) for title, part in sorted(self._parts.items()))
        self.path.write_text("\n".join(sections))


def _summary(outcomes):
    counts = Counter(each["verdict"] for each in outcomes)
    text = ", ".join(f"{count} {verdict}" for verdict, count in counts.items()) or "No item ran"
    if counts["not reached"]:
        text += ". Time ran out: go on with --resume"
    return f"{text}."


def _section(title, machine, outcomes):
    lines = [f"# {title}", "", machine, "", _summary(outcomes.values()), ""]
    lines += ["| Item | Result | Seconds | |", "|---|---|---|---|"]
    lines += map("| {name} | {verdict} | {seconds:.0f} | {note} |".format_map, outcomes.values())
    for name, outcome in outcomes.items():
        if outcome["details"]:
            lines += ["", f"## {name}", "", _tail(outcome["details"])]
    return "\n".join(lines) + "\n"


def _tail(text):
    last = text.strip().splitlines()[-MOST_LINES:]
    return textwrap.indent("".join(f"{line}\n" for line in last), "    ")
