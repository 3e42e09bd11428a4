"""Runs the code on a page of the manual, and holds the page to what that prints.

A page's `python` blocks are one program, `train.py`. A `text` block that directly follows a block of code
is its output: what it prints, its warnings, and the `PiperError` that it raises. An `sh` block runs only if
it has an output. In an output, `...` stands for any text, and decimals may differ by rounding.

An output that depends on the machine has a comment before it, with the phrases that it must contain:

    <!-- varies, but has: predicted | actual -->

`PYTHONPATH=tests python -m support.pages docs/PAGE.md` rewrites the outputs that differ or vary.
"""

import io
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(
    r"^```(?P<language>python|sh)\n(?P<code>.*?)^```\n"
    r"(?:\n(?:<!-- varies, but has: (?P<phrases>[^\n]*) -->\n)?```text\n(?P<output>.*?)^```\n)?",
    re.DOTALL | re.MULTILINE,
)
DECIMAL = r"\d+\.\d+"
SCRIPT, OUTPUTS = "train.py", "outputs.json"


@dataclass(frozen=True)
class Example:
    """A block of code, with the output that the page shows for it."""

    language: str
    code: str
    shown: str
    phrases: tuple[str, ...]
    """If the output varies: what it must contain."""
    span: tuple[int, int] | None
    """Where the output lies in the page's text, if there is one."""

    def agrees_with(self, printed):
        if self.phrases:
            return all(phrase in self.shown and phrase in printed for phrase in self.phrases)
        return matches(self.shown, printed)


def examples(page):
    return [
        Example(
            block["language"],
            block["code"],
            block["output"] or "",
            tuple(block["phrases"].split(" | ")) if block["phrases"] else (),
            None if block["output"] is None else block.span("output"),
        )
        for block in BLOCK.finditer(page.read_text())
        if block["language"] == "python" or block["output"] is not None
    ]


def matches(shown, printed):
    """Whether the texts are equal, but for white space, `...` and rounding."""
    shown, printed = " ".join(shown.split()), " ".join(printed.split())
    literals = [re.split(DECIMAL, part) for part in shown.split("...")]
    pattern = ".*?".join(f"({DECIMAL})".join(map(re.escape, part)) for part in literals)
    match = re.fullmatch(pattern, printed)
    return bool(match) and all(map(is_close, re.findall(DECIMAL, shown), match.groups()))


def is_close(shown, printed):
    """From the fourth decimal on, the last digit of a loss depends on the processor."""
    decimals = len(shown.partition(".")[2])
    allowed = 0 if decimals < 4 else 1.5 * 10**-decimals
    return abs(float(shown) - float(printed)) <= allowed


def run(page, folder):
    """What each example prints when the page runs in a fresh process, in `folder`."""
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "COLUMNS": "100",
    }
    program = f"from support.pages import execute; execute({str(page.resolve())!r})"
    (folder / "examples").symlink_to(ROOT / "examples")
    subprocess.run([sys.executable, "-c", program], cwd=folder, env=variables, check=True)
    outputs = json.loads((folder / OUTPUTS).read_text())
    for name in ("examples", SCRIPT, OUTPUTS):
        (folder / name).unlink()
    return outputs


def execute(page):
    """Runs the page in this process and folder, and leaves the outputs in a file."""
    from piper import PiperError

    on_page = examples(Path(page))
    Path(SCRIPT).write_text("".join(each.code for each in on_page if each.language == "python"))
    warnings.showwarning = show_warning
    warnings.filterwarnings("ignore", "The machine was busy")
    names, lines_before, outputs = {"__name__": "__main__"}, 0, []
    for example in on_page:
        if example.language == "sh":
            outputs.append(subprocess.check_output(["bash", "-ec", example.code], text=True))
            continue
        with redirect_stdout(io.StringIO()) as printed:
            try:
                exec(compile("\n" * lines_before + example.code, SCRIPT, "exec"), names)
            except PiperError as error:
                print(f"{type(error).__name__}: {error}")
                if f"{type(error).__name__}: " not in example.shown:
                    raise
        lines_before += example.code.count("\n")
        outputs.append(printed.getvalue())
    Path(OUTPUTS).write_text(json.dumps(outputs))


def show_warning(message, category, filename, lineno, file=None, line=None):
    """Piper's warnings point at the user's line. Those within other libraries are no part of a page."""
    if filename == SCRIPT:
        print(f"{category.__name__}: {message}")


def refresh(page):
    with tempfile.TemporaryDirectory() as folder:
        outputs = run(page, Path(folder))
    text = page.read_text()
    for example, printed in reversed(list(zip(examples(page), outputs, strict=True))):
        if example.span and (example.phrases or not example.agrees_with(printed)):
            start, end = example.span
            lines = "".join(f"{line.rstrip()}\n" for line in printed.splitlines())
            text = text[:start] + lines + text[end:]
        elif not example.agrees_with(printed):
            print(f"{page}: add a text block for the output of\n{example.code}")
    page.write_text(text)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        refresh(Path(name))
