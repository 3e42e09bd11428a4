"""A place in the user's code that can also give the text of its line."""

import linecache
import os
from typing import Any, Self


class SourceLine(str):
    """A place as messages show it, such as "model.py:31", which remembers the file's whole path."""

    _filename: str
    _number: int | None

    def __new__(cls, filename: str, number: int | None) -> Self:
        if "ipykernel_" in filename or filename.startswith("<ipython"):
            line = super().__new__(cls, f"line {number} of a notebook cell")
        else:
            line = super().__new__(cls, f"{os.path.basename(filename)}:{number}")
        line._filename, line._number = filename, number
        return line

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceLine, (self._filename, self._number)

    def text(self) -> str:
        """Reads the line from its file or notebook cell, as a traceback does. It is empty if that fails."""
        linecache.checkcache(self._filename)
        return linecache.getline(self._filename, self._number or 0).strip()
