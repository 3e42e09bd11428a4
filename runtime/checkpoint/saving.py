"""Writes a checkpoint so that, whenever it is interrupted, the folder holds the old one or the new."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from piper.errors import CheckpointError
from piper.frontends.state.shard_spec import ShardMetadata
from piper.frontends.util.arrays import array_of
from piper.runtime.checkpoint import generations, locks, manifest, tensors, values
from piper.runtime.checkpoint.manifest import WrittenFile
from piper.runtime.checkpoint.tensors import writing

_ATTEMPTS = 3
"""Another save can sweep a pending one away in the moment before it is locked."""


class PendingSave(NamedTuple):
    """A save that is under way, in a subfolder of its own, the `generation`.

    That lies in `root`, which is `target` if that exists. A new folder gets its name only at the
    end, so that a script may take its existence for a checkpoint.
    """

    target: Path
    root: Path
    generation: str

    def file(self, name: str) -> str:
        return f"{self.generation}/{name}.safetensors"

    @property
    def manifest(self) -> Path:
        return self.root / self.generation / manifest.NAME

    def commit(self, files: Mapping[str, WrittenFile], fields: Mapping[str, Any]) -> None:
        """Writes the manifest and moves it into place, which makes this save the checkpoint."""
        with writing(self.target):
            for name, written in files.items():
                path = self.root / name
                if not path.exists() or path.stat().st_size != written.nbytes:
                    raise CheckpointError(
                        f"Rank 0 does not see {path}.\nSave where all hosts share files."
                    )
            # This never creates the file: once a sweep has taken it, the save must fail.
            with self.manifest.open("r+") as file:
                file.write(manifest.text_of(files, **fields))
            for path in (self.manifest, self.manifest.parent, self.root):
                tensors.flush(path)
            os.replace(self.manifest, self.root / manifest.NAME)
            tensors.flush(self.root)
            if self.root != self.target:
                self._take_name()

    def _take_name(self) -> None:
        try:
            os.rename(self.root, self.target)
        except OSError:
            if not self.target.is_dir():
                raise
            # Another save has made the folder meanwhile, so this one replaces its checkpoint.
            os.replace(self.root / manifest.NAME, self.manifest)
            os.rename(self.root / self.generation, self.target / self.generation)
            tensors.flush(self.target)
            os.replace(self._replace(root=self.target).manifest, self.target / manifest.NAME)
            tensors.flush(self.target)
        tensors.flush(self.target.parent)

    def discard(self) -> None:
        """Removes all of it that has not been committed."""
        if self.root != self.target:
            shutil.rmtree(self.root, ignore_errors=True)
        with suppress(OSError):
            generations.remove(self.target / self.generation)


@contextmanager
def pending_save(target: Path, step: int) -> Iterator[PendingSave]:
    """Begins a save, which other saves leave alone. If the block does not commit it, it is removed."""
    target = target.expanduser().absolute()
    with ExitStack() as held:
        for _ in range(_ATTEMPTS):
            root = target if os.path.exists(target) else generations.unfinished(target)
            pending = PendingSave(target, root, generations.new_name(step))
            held.callback(pending.discard)
            with writing(target), suppress(FileNotFoundError):
                pending.manifest.parent.mkdir(parents=True)
                pending.manifest.touch()
            held.enter_context(locks.holding(pending.manifest))
            if pending.manifest.exists():
                break
        yield pending
    generations.sweep(target)


class Encoder:
    """Encodes Python values for the manifest, and collects the tensors inside them."""

    def __init__(self) -> None:
        self.tensors: dict[ShardMetadata, torch.Tensor] = {}

    def __call__(self, value: Any, where: str) -> Any:
        return values.encode(value, where, self._keep)

    def _keep(self, tensor: torch.Tensor) -> str:
        key = f"{manifest.VALUE}{len(self.tensors)}"
        self.tensors[ShardMetadata(key, array_of(tensor))] = tensor
        return key


def distinct(extras: Sequence[Any]) -> Sequence[Any]:
    """Returns each rank's `extra`, or only the first if all are the same."""

    def form(extra: Any) -> Any:
        return values.encode(extra, "extra", lambda tensor: repr(tensors.fingerprint(tensor)))

    first = form(extras[0])
    return extras[:1] if all(form(extra) == first for extra in extras[1:]) else extras


def storable(description: Any) -> Any:
    """Returns an optimizer's settings without those that are code, such as a function in a group."""
    if isinstance(description, list):
        return list(map(storable, description))
    if type(description) is not dict:
        return description
    kept = {}
    for key, value in description.items():
        with suppress(CheckpointError):
            plain = storable(value)
            Encoder()(plain, "")
            kept[key] = plain
    return kept
