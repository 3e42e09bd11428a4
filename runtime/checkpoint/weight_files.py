"""Weights as the Hugging Face hub keeps them: safetensors files, with an index if there are several."""

import json
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from piper.errors import CheckpointError
from piper.frontends.state.shard_spec import OPTIMIZER, ShardMetadata
from piper.frontends.state.state_dict import StateDictAdapter
from piper.frontends.util.arrays import is_float
from piper.ir.regions import Array
from piper.runtime.checkpoint import manifest, strategy_state, tensors, unread
from piper.runtime.checkpoint.tensors import SafetensorsArray, StoredArray, StoredTensor
from piper.util import printing

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
_MOVING = ".piper-exported"
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")
_KINDS = {"F": "floats", "C": "complex numbers"}
"""By the first letter of a type's name in a file, or the second of BF16."""


def _files(path: Path) -> list[Path]:
    """Lists the safetensors files that `path` stands for."""
    if path.is_file():
        return [path]
    if (path / _MOVING).exists():
        raise CheckpointError(
            f"An export to {path} was interrupted.\nMove the files in {_MOVING} up."
        )
    if (path / SINGLE).exists():
        return [path / SINGLE]
    if (path / INDEX).exists():
        try:
            names = set(json.loads((path / INDEX).read_text())["weight_map"].values())
            return [path / name for name in sorted(names)]
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise CheckpointError(f"{path / INDEX} is damaged: {error!r}.") from error
    if files := sorted(path.glob("*.safetensors")):
        return files
    problem = "holds no safetensors file" if path.exists() else "does not exist"
    raise CheckpointError(
        f"{path} {problem}.\nFor a model on the hub, give huggingface_hub.snapshot_download(name)."
    )


class _FileTensor(NamedTuple):
    """One tensor of the files."""

    file: Path
    shape: tuple[int, ...]
    kind: str
    """Integers, floats or complex numbers, as messages say it."""
    narrow: bool
    """Whether an element has a byte or less, as the codes of quantised weights do."""
    stored: StoredArray | None = None
    """Present in a checkpoint, where it may lie in several files."""


class FoundWeights(NamedTuple):
    """The weights of one part that some files hold, and what to tell the user about the files."""

    weights: dict[str, StoredArray]
    """By the part's own keys."""
    warnings: list[str]


def _kind(array: Array) -> str:
    if array.dtype.startswith("complex"):
        return "complex numbers"
    return "floats" if is_float(array) else "integers"


def _in_safetensors(path: Path) -> dict[str, _FileTensor]:
    sources: dict[str, _FileTensor] = {}
    for file_path in _files(path):
        try:
            with safe_open(file_path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    if name in sources:
                        raise CheckpointError(
                            f"{name} is both in {sources[name].file} and in {file_path}."
                        )
                    view = file.get_slice(name)
                    dtype, shape = view.get_dtype(), tuple(view.get_shape())
                    kind = _KINDS.get(dtype.removeprefix("B")[0], "integers")
                    narrow = dtype.startswith(("F8", "F6_", "F4", "I8", "U8"))
                    sources[name] = _FileTensor(file_path.absolute(), shape, kind, narrow)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{file_path} cannot be read as safetensors: {error}") from error
    return sources


def _in_checkpoint(path: Path) -> tuple[dict[str, _FileTensor], list[str]]:
    """The checkpoint's weights, and warnings of a strategy's state that it has beside them."""
    if (path / SINGLE).exists() or (path / INDEX).exists():
        raise CheckpointError(
            f"{path} holds both a checkpoint and exported weights, which may be of different steps."
            "\nKeep them in folders of their own, or use run.load for the checkpoint."
        )
    saved = manifest.read(path)
    saved.verify(saved.files)
    weights = {
        name: _FileTensor(path, array.shape, _kind(array), False, saved.stored[name])
        for name, array in saved.arrays.items()
        if not name.startswith((OPTIMIZER, manifest.VALUE, *strategy_state.PREFIXES))
    }
    what = f"The checkpoint in {path}"
    return weights, strategy_state.left_by_plain_reader(what, saved.arrays, saved.islands)


def find(
    path: Any, adapter: StateDictAdapter, prefixes: Sequence[str], prefix: str
) -> FoundWeights:
    """The part's weights that are in the files or the checkpoint at `path`.

    Their names there start with one of `prefixes`.
    """
    path = Path(path).expanduser()
    is_checkpoint = (path / manifest.NAME).exists()
    sources, warnings = _in_checkpoint(path) if is_checkpoint else (_in_safetensors(path), [])
    arrays = {shard.key: shard.whole for shard in adapter.portions().values()}
    aliases = adapter.file_names()
    names = {
        key: [key, *(other for other in aliases.get(key, ()) if other not in arrays)]
        for key in arrays
    }
    wanted = arrays if is_checkpoint else aliases
    weights, matched, used_prefixes = dict[str, StoredArray](), dict[str, Array](), set[str]()
    for key in wanted:
        for file_prefix in prefixes:
            candidates = dict.fromkeys(file_prefix + name for name in names[key])
            if present := {name: sources[name] for name in candidates if name in sources}:
                weights[key] = _one_weight(present, key, ShardMetadata(prefix + key, arrays[key]))
                matched |= dict.fromkeys(present, arrays[key])
                used_prefixes.add(file_prefix)
                break
    if not weights:
        return FoundWeights({}, [])

    extra = unread.unread_tensors(
        path,
        [name for name in sources if name.startswith(tuple(used_prefixes))],
        known={
            file_prefix + name
            for file_prefix in used_prefixes
            for key in arrays
            for name in names[key]
        },
        read={
            file_prefix + name
            for file_prefix in used_prefixes
            for key in weights
            for name in names[key]
        },
        ignored=getattr(adapter.model, "_keys_to_ignore_on_load_unexpected", None) or (),
    )
    if extra:
        warnings.append(f"{path} also has {printing.some(extra)}, which the model lacks.")
    if not is_checkpoint:
        warnings += _check_plain(path, sources, matched, extra)
    return FoundWeights(weights, warnings)


def _one_weight(sources: Mapping[str, _FileTensor], key: str, whole: ShardMetadata) -> StoredArray:
    """The weight that the files hold under all of these names."""
    stored = {}
    for name, source in sources.items():
        if (source.shape, source.kind) != (whole.shape, _kind(whole.whole)):
            raise CheckpointError(
                f"{source.file} has {key} as {source.kind} of shape {list(source.shape)}, "
                f"not as {whole.whole}."
            )
        stored[name] = source.stored or SafetensorsArray(
            (StoredTensor(str(source.file), name, whole),)
        )
    first, *others = stored
    for other in others:
        if not torch.equal(stored[first].read(whole), stored[other].read(whole)):
            raise CheckpointError(
                f"{first} and {other} are one weight in the model, but differ in "
                f"{sources[other].file}.\nUntie them, as tie_word_embeddings=False does in "
                "transformers, or save the files with only the one that you mean."
            )
    return stored[first]


def _check_plain(
    path: Path,
    sources: Mapping[str, _FileTensor],
    matched: Mapping[str, Array],
    extra: Sequence[str],
) -> list[str]:
    """Refuses files that are quantised or need an adapter merged, and returns warnings if they may be."""
    codes = [name for name in matched if sources[name].narrow]
    widened = [name for name in codes if is_float(matched[name]) and matched[name].itemsize > 1]
    if widened and extra:
        raise CheckpointError(
            f"{path} has {printing.some(widened)} in 8 bits or fewer, and also "
            f"{printing.some(extra)}, which the model lacks and which may be their scales.\n"
            f"{unread.DEQUANTISE}"
        )
    if path.is_dir():
        unread.check_no_adapter(path, {source.file for source in sources.values()})
    model_decodes = (
        not widened and not extra and any(len(matched[name].shape) > 1 for name in codes)
    )
    if not model_decodes and (path.is_dir() or path.name == SINGLE):
        unread.check_not_quantised(path if path.is_dir() else path.parent)
    if not widened:
        return []
    return [f"{path} has {printing.some(widened)} in 8 bits or fewer, and no scales are applied."]


def file_bytes(total: int) -> int:
    """Returns the most bytes for one file of an export.

    A file is put together in memory, so it is never a large share of a large model.
    """
    return min(2**31, max(2**26, total // 8))


class Export:
    """An export that is under way. `groups` are the keys of each file's arrays.

    It writes into a folder of its own, so that a failure leaves an earlier export as it was.
    """

    def __init__(self, folder: Path, groups: Sequence[Sequence[str]]) -> None:
        self._folder, self._staging, self._groups = folder, folder / ".piper-export", groups
        numbered = (f"model-{n + 1:05}-of-{len(groups):05}.safetensors" for n in range(len(groups)))
        self._names = list(numbered) if len(groups) > 1 else [SINGLE]

    def begin(self) -> None:
        self.discard()
        self._staging.mkdir(parents=True)

    def write(self, position: int, arrays: Mapping[str, torch.Tensor]) -> None:
        tensors.write(self._staging / self._names[position], arrays)

    def finish(self, total_bytes: int, write_extra_files: Callable[[Path], None]) -> None:
        """Writes the index and the model's other files, and replaces the earlier export."""
        if len(self._groups) > 1:
            named = zip(self._names, self._groups, strict=True)
            where = {key: name for name, keys in named for key in keys}
            index = {"metadata": {"total_size": total_bytes}, "weight_map": where}
            (self._staging / INDEX).write_text(json.dumps(index, indent=2))
        write_extra_files(self._staging)
        # Under this name they are complete, and are kept if the move is interrupted.
        moving = self._folder / _MOVING
        shutil.rmtree(moving, ignore_errors=True)
        self._staging.rename(moving)
        # The index goes last, when the files that it names are there.
        fresh = sorted((each.name for each in moving.iterdir()), key=lambda name: name == INDEX)
        for name in fresh:
            os.replace(moving / name, self._folder / name)
        for old in self._folder.iterdir():
            if old.name not in fresh and (
                old.name in (SINGLE, INDEX) or _SHARD.fullmatch(old.name)
            ):
                old.unlink()
        moving.rmdir()

    def discard(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
