"""This process's saves in the background, for which its readers of the same folder wait."""

import atexit
import os
from collections.abc import Callable
from pathlib import Path

Finish = Callable[[], None]
"""Waits for a save, and raises its failure unless that has been raised before."""

_folders: dict[Finish, str] = {}
"""It is the process's, because `load_checkpoint` and `launch` know of no run."""


def add(folder: Path, finish: Finish) -> None:
    """Notes a save, for which the process also waits before it exits."""
    _folders[finish] = os.path.realpath(folder)
    atexit.register(finish)


def remove(finish: Finish) -> None:
    """Forgets a save that has succeeded, or whose failure has been raised."""
    _folders.pop(finish, None)
    atexit.unregister(finish)


def wait_for(folder: Path) -> None:
    """Finishes the saves to `folder`."""
    for finish, target in list(_folders.items()):
        if target == os.path.realpath(folder):
            finish()
