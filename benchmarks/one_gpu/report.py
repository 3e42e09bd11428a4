"""The report: one Markdown file with a section for each part, written again after every item."""

import re
import textwrap
from collections import Counter

MOST_LINES = 60
"""Of one failure's output."""


class Report:
    def __init__(self, path, title, machine, is_rehearsal):
        self.path, self.outcomes = path, []
        caution = " This is a rehearsal: it shows nothing of a real GPU." if is_rehearsal else ""
        self._heading = f"# {title}\n\n{machine}.{caution}\n"
        earlier = re.split(r"^(?=# )", path.read_text(), flags=re.M) if path.exists() else []
        self._others = [each for each in earlier if not each.startswith(f"# {title}\n")]
        print(self._heading, flush=True)

    def add(self, outcome):
        self.outcomes.append(outcome)
        print(
            f"{outcome.verdict:<11} {outcome.seconds:4.0f} s  {outcome.name}  {outcome.note}".rstrip()
        )
        print(_tail(outcome.details), end="", flush=True)
        self.path.write_text("".join(sorted([*self._others, self._section()])))

    def summary(self):
        counts = Counter(each.verdict for each in self.outcomes)
        text = ", ".join(f"{count} {verdict}" for verdict, count in counts.items()) + "."
        if counts["not reached"]:
            text += " Time ran out: run the rest with --only, or allow more --minutes."
        return text

    def _section(self):
        lines = [
            self._heading,
            self.summary(),
            "",
            "| Item | Result | Seconds | |",
            "|---|---|---|---|",
        ]
        for each in self.outcomes:
            lines.append(f"| {each.name} | {each.verdict} | {each.seconds:.0f} | {each.note} |")
        for each in self.outcomes:
            if each.details:
                lines += ["", f"## {each.name}", "", _tail(each.details)]
        return "\n".join(lines) + "\n\n"


def _tail(text):
    last = text.strip().splitlines()[-MOST_LINES:]
    return textwrap.indent("".join(f"{line}\n" for line in last), "    ")
