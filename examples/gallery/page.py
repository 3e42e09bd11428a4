"""The gallery's page in the manual, and its pictures."""

import inspect
import re
from itertools import groupby
from pathlib import Path

from examples.gallery.catalogue import Entry, entries, evaluate, function_named, imports, length
from piper import viz

ROOT = Path(__file__).resolve().parents[2]
PATH = ROOT / "docs/gallery.md"
MARK = "<!-- `make images` writes all that follows, from examples/gallery/entries.toml. -->"


def draw(entry: Entry) -> Path:
    """Saves the entry's picture, without the tooltips that would be most of the file."""
    path = PATH.parent / _picture(entry)
    if entry.dag:
        [label] = entry.calls
        viz.dag(entry.plan(label).graph, evaluate(entry.dag)).save(path)
    else:
        timelines = {label: entry.timeline(label) for label in entry.against | entry.calls}
        viz.chart(timelines, memory=entry.memory, width=800).save(path)
    # The page shows it as an image, which has no tooltips and no zoom.
    unused = r'<title>.*?</title>|<!--.*?-->\n| (?:pointer-events|data-\w+)="[^"]*"'
    svg = re.sub(unused, "", path.read_text("utf-8"), flags=re.DOTALL)
    svg = re.sub(r'\b((?:x|width)="\d+\.\d\d)\d+', r"\1", svg)
    path.write_text(svg.replace("></rect>", "/>"), encoding="utf-8")
    return path


def text() -> str:
    """The page: its introduction as it is, the table, and a section for each entry."""
    introduction, _ = PATH.read_text(encoding="utf-8").split(MARK)
    listed = entries().values()
    header = ["| Strategy | Function | Lines | Where |", "|---|---|---|---|"]
    blocks = [MARK, "\n".join([*header, *map(_row, listed)])]
    for group, members in groupby(listed, key=lambda entry: entry.group):
        blocks += [f"## {group}", *(block for entry in members for block in _section(entry))]
    return introduction + "\n\n".join(blocks) + "\n"


def _picture(entry: Entry) -> str:
    return f"images/gallery/{entry.name}.svg"


def _row(entry: Entry) -> str:
    anchor = re.sub(r"[^\w -]", "", entry.title.lower()).replace(" ", "-")
    if entry.obstacle:
        return f"| [{entry.title}](#{anchor}) | Not possible yet | | |"
    functions = list(map(function_named, entry.functions))
    files = [Path(inspect.getfile(function)).resolve().relative_to(ROOT) for function in functions]
    links = [
        f"[`{function.__name__}`](../{file.as_posix()})"
        for function, file in zip(functions, files, strict=True)
    ]
    lines = [str(length(function)) for function in functions]
    home = {"gallery": "Examples", "directives": "Built in"}.get(files[0].parent.name, "Library")
    return f"| [{entry.title}](#{anchor}) | {', '.join(links)} | {', '.join(lines)} | {home} |"


def _section(entry: Entry) -> list[str]:
    blocks = [
        f"### {entry.title}",
        f"{entry.idea} ({entry.source})" if entry.source else entry.idea,
    ]
    if entry.obstacle:
        return [*blocks, f"**Not possible yet.** {entry.obstacle}", entry.oracle]
    shown = "; ".join(entry.against | entry.calls)
    picture = f"![{shown}]({_picture(entry)})"
    return [*blocks, f"```py\n{program(entry)}\n```", picture, f"**Result.** {entry.oracle}"]


def program(entry: Entry) -> str:
    """Python that runs as it stands, and prints the entry's prediction or its graph."""
    lines = ["import piper", *imports(entry.graph, entry.costs, *entry.calls.values()), ""]
    lines.append(f"graph = {entry.graph}")
    if entry.costs:
        lines.append(f"costs = {entry.costs}")
        shown = "piper.simulate(piper.compile(graph, strategy, costs), costs)"
    else:
        shown = "piper.compile(graph, strategy).graph"
    for label, call in entry.calls.items():
        if len(entry.calls) > 1:
            lines += ["", f"# {label}"]
        lines += [f"strategy = {call}", f"print({shown})"]
    return "\n".join(lines)
