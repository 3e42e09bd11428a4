"""Weights as the Hugging Face hub keeps them: which files hold them, and how an export writes them."""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from piper.errors import CheckpointError
from piper.frontends.state.file_layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from piper.runtime.checkpoint import tensors

CONFIG = "config.json"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin")
_MOVING = ".piper-exported"
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def check_complete(folder: Path) -> None:
    if (folder / _MOVING).exists():
        raise CheckpointError(
            f"An export to {folder} was interrupted.\nMove the files in {_MOVING} up."
        )


def entry_names(folder: Path) -> list[str]:
    """The files that `from_pretrained` looks for, in its order: one with all weights, or an index."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        return [Path(json.loads((folder / CONFIG).read_text())["transformers_weights"]).name]
    return [SINGLE, INDEX, *PICKLED]


def files_named_by(entry: Path) -> list[Path]:
    if entry.suffix != ".json":
        return [entry]
    try:
        names = set(json.loads(entry.read_text())["weight_map"].values())
        return [entry.parent / name for name in sorted(names)]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{entry} is damaged: {error!r}.") from error


def files_in(path: Path) -> list[Path]:
    """Lists the files of weights that `path` stands for. A saved adapter is not among them."""
    if path.is_file():
        return files_named_by(path)
    check_complete(path)
    for name in entry_names(path):
        if (path / name).exists():
            return files_named_by(path / name)
    adapter = ADAPTER_FILES if (path / ADAPTER_CONFIG).exists() else ()
    return sorted(file for file in path.glob("*.safetensors") if file.name not in adapter)


def file_bytes(total: int) -> int:
    """Returns the most bytes for one file of an export.

    A file is put together in memory, so it is never a large share of a large model.
    """
    return min(2**31, max(2**26, total // 8))


class Export:
    """An export that is under way. `groups` are the names of each file's tensors.

    It writes into a folder of its own, so that a failure leaves an earlier export as it was.
    """

    def __init__(self, folder: Path, groups: Sequence[Sequence[str]]) -> None:
        self._folder, self._staging, self._groups = folder, folder / ".piper-export", groups
        numbered = (f"model-{n + 1:05}-of-{len(groups):05}.safetensors" for n in range(len(groups)))
        self._names = list(numbered) if len(groups) > 1 else [SINGLE]
        self._total_bytes = 0

    def begin(self) -> None:
        self.discard()
        self._staging.mkdir(parents=True)

    def write(self, position: int, arrays: Mapping[str, torch.Tensor]) -> None:
        tensors.write(self._staging / self._names[position], arrays)
        self._total_bytes += sum(array.nbytes for array in arrays.values())

    def finish(self, write_extra_files: Callable[[Path], None], outdated: Collection[str]) -> None:
        """Writes the index and the model's other files, and replaces the earlier export.

        That is the `outdated` files, an adapter, and, with `SINGLE` among those, all of a model's.
        """
        if len(self._groups) > 1:
            named = zip(self._names, self._groups, strict=True)
            where = {key: name for name, keys in named for key in keys}
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": where}
            (self._staging / INDEX).write_text(json.dumps(index, indent=2))
        write_extra_files(self._staging)
        # Under this name they are complete, and are kept if the move is interrupted.
        moving = self._folder / _MOVING
        shutil.rmtree(moving, ignore_errors=True)
        self._staging.rename(moving)
        fresh = [each.relative_to(moving) for each in moving.rglob("*") if each.is_file()]
        # The index goes last, when the files that it names are there.
        for name in sorted(fresh, key=lambda name: name.name == INDEX):
            (self._folder / name).parent.mkdir(exist_ok=True)
            os.replace(moving / name, self._folder / name)
        for old in self._folder.iterdir():
            kind = SINGLE if old.name == INDEX or _SHARD.fullmatch(old.name) else old.name
            if Path(old.name) not in fresh and kind in (*outdated, *ADAPTER_FILES):
                old.unlink()
        shutil.rmtree(moving)

    def discard(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
