"""Generations, the subfolders of a checkpoint with one save each: who holds one, and when it may go.

A saver writes the manifest in its subfolder, and commits by moving it up. Until then it holds a
lock on that file. A reader holds one on the driver's file. A subfolder goes when nobody holds it
and the folder's manifest does not name it. Its own manifest goes first, after which it can never be
committed, so the folder loads even where locks do not work.
"""

import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from piper.runtime.checkpoint import locks, manifest
from piper.runtime.checkpoint.manifest import Manifest

DRIVER = "driver"
_GENERATION = re.compile(r"step-\d+-[0-9a-f]{12}")


def new_name(step: int) -> str:
    return f"step-{step}-{secrets.token_hex(6)}"


def unfinished(target: Path) -> Path:
    """A new name for a folder that is to become `target`."""
    return target.with_name(f".{target.name}.unfinished-{secrets.token_hex(6)}")


@contextmanager
def reading(folder: Path) -> Iterator[Manifest]:
    """Gives the folder's checkpoint, whose files no save removes before the block ends."""
    saved = manifest.read(folder)
    while True:
        with ExitStack() as held:
            for name in saved.files:
                if Path(name).stem == DRIVER:
                    held.enter_context(locks.holding(folder / name))
            # A save may have replaced it before the lock was taken.
            latest = manifest.read(folder)
            if latest.files == saved.files:
                yield saved
                return
        saved = latest


def sweep(target: Path) -> None:
    """Removes what earlier saves have left in and beside `target`, unless it is in use."""
    for generation in _children(target, _GENERATION):
        with suppress(OSError):
            remove(generation)
    unfinished_name = re.compile(rf"\.{re.escape(target.name)}\.unfinished(-[0-9a-f]{{12}})?")
    for root in _children(target.parent, unfinished_name):
        manifests = [each / manifest.NAME for each in (*_children(root, _GENERATION), root)]
        with suppress(OSError), _try_locking(manifests) as is_unused:
            if is_unused:  # under another name it cannot become the target while it is half removed
                shutil.rmtree(root.rename(unfinished(target)))


def remove(generation: Path) -> None:
    """Removes one subfolder, unless it is in use or holds the checkpoint."""
    if not os.listdir(generation):
        generation.rmdir()  # which fails if a saver has begun to fill it since
        return
    pending_manifest = generation / manifest.NAME
    with _try_locking([pending_manifest, generation / f"{DRIVER}.safetensors"]) as is_unused:
        if is_unused:
            pending_manifest.unlink(missing_ok=True)
            if not _is_committed(generation):
                shutil.rmtree(generation)


def _is_committed(generation: Path) -> bool:
    try:
        return generation.name.encode() in (generation.parent / manifest.NAME).read_bytes()
    except FileNotFoundError:
        return False


@contextmanager
def _try_locking(paths: Iterable[Path]) -> Iterator[bool]:
    """Gives whether it got exclusive locks on all of `paths`, without waiting."""
    with ExitStack() as held:
        yield all(held.enter_context(locks.attempt(path, exclusive=True)) for path in paths)


def _children(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    try:
        return [each for each in folder.iterdir() if pattern.fullmatch(each.name)]
    except OSError:
        return []
