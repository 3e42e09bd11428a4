"""Lists the tensors in files of weights, whatever their format, without reading them."""

import functools
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from piper.errors import CheckpointError
from piper.frontends.state.expressions import NamedTensor
from piper.frontends.state.file_layout import FileKind
from piper.frontends.state.shard_spec import OPTIMIZER, ShardMetadata
from piper.frontends.util.arrays import array_of, is_float
from piper.ir.regions import Array
from piper.runtime.checkpoint import (
    manifest,
    orbax_folders,
    strategy_state,
    tensors,
    torch_dcp,
    weight_files,
)
from piper.runtime.checkpoint.boxes import ConvertedArray
from piper.runtime.checkpoint.orbax_folders import OrbaxCheckpoint
from piper.runtime.checkpoint.tensors import SafetensorsArray, StoredArray, StoredTensor
from piper.runtime.checkpoint.torch_dcp import DcpCheckpoint

_KINDS = {"F": "floats", "C": "complex numbers"}
"""By the first letter of a type's name in a safetensors file, or the second of BF16."""
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth")


def kind_of(array: Array) -> str:
    if array.dtype.startswith("complex"):
        return "complex numbers"
    return "floats" if is_float(array) else "integers"


class FileTensor(NamedTuple):
    """One tensor of the files."""

    file: Path
    shape: tuple[int, ...]
    kind: str
    """Integers, floats or complex numbers, as messages say it."""
    narrow: bool
    """Whether an element has a byte or less, as the codes of quantised weights do."""
    open: Callable[[], torch.Tensor]
    """Gives all of it, as a view of its file where the format allows. A worker can call it."""
    stored: StoredArray | None
    """None in a safetensors file, where reading it takes the type that the model has for it."""

    def as_array(self, name: str, whole: ShardMetadata) -> StoredArray:
        return self.stored or SafetensorsArray((StoredTensor(str(self.file), name, whole),))


class FileTensors:
    """The tensors of a file, a folder of files or a checkpoint. Keep it until they have been read."""

    def __init__(self, path: Path, opened: DcpCheckpoint | OrbaxCheckpoint | None = None) -> None:
        """`opened` is the checkpoint at `path`, if it is of another library and has been opened already."""
        self.path, self.tensors, self.warnings = path, dict[str, FileTensor](), list[str]()
        self.kind: FileKind = "state dict"
        self._copies: list[tempfile.TemporaryDirectory[str]] = []
        """Files converted to safetensors. They are removed with this object."""
        if (path / manifest.NAME).exists():
            self._add_checkpoint()
        elif isinstance(saved := opened or _foreign_checkpoint(path), DcpCheckpoint):
            for name, key in saved.weights().items():
                self.tensors[name] = _stored(path, saved.arrays[key], saved.stored(key))
        elif saved:
            self.kind = "pytree"
            self.tensors = {name: _stored(path, x.array, x) for name, x in saved.stored.items()}
        else:
            self._add_files()

    def _add_checkpoint(self) -> None:
        path = self.path
        if (path / weight_files.SINGLE).exists() or (path / weight_files.INDEX).exists():
            raise CheckpointError(
                f"{path} holds both a checkpoint and exported weights, which may be of different "
                "steps.\nKeep them in folders of their own, or use run.load for the checkpoint."
            )
        saved, self.kind = manifest.read(path), "checkpoint"
        saved.verify(saved.files)
        for name, array in saved.arrays.items():
            if not name.startswith((OPTIMIZER, manifest.VALUE, *strategy_state.PREFIXES)):
                self.tensors[name] = _stored(path, array, saved.stored[name])._replace(narrow=False)
        what = f"The checkpoint in {path}"
        self.warnings += strategy_state.left_by_plain_reader(what, saved.arrays, saved.islands)

    def _add_files(self) -> None:
        files = weight_files.files_in(self.path)
        if not files:
            raise CheckpointError(
                f"{self.path} holds no safetensors file, no {weight_files.PICKLED[0]} and no checkpoint."
            )
        folder = files[0].parent
        is_usual = self.path.is_dir() or self.path.name in weight_files.entry_names(folder)
        if is_usual and (folder / weight_files.CONFIG).exists():
            self.kind = "pretrained"
        for file in map(Path.absolute, files):
            listing = self._in_pickle if file.suffix in _PICKLE_SUFFIXES else _in_safetensors
            for name, tensor in listing(file):
                if name in self.tensors:
                    raise CheckpointError(
                        f"{name} is both in {self.tensors[name].file} and in {file}."
                    )
                self.tensors[name] = tensor

    def _in_pickle(self, file: Path) -> Iterator[tuple[str, FileTensor]]:
        can_be_mapped = zipfile.is_zipfile(file)
        try:
            state = torch.load(file, "cpu", weights_only=True, mmap=can_be_mapped)
        except Exception as error:  # a damaged pickle can raise anything
            reason = str(error).partition("\n")[0]
            raise CheckpointError(f"{file} cannot be read as a state dict: {reason}") from error
        if not isinstance(state, Mapping):
            raise CheckpointError(f"{file} holds {type(state).__name__}, not a state dict.")
        state = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        if not can_be_mapped:
            # This is torch's format before 1.6, which each worker would have to read whole.
            self._copies.append(folder := tempfile.TemporaryDirectory(prefix="piper-"))
            copy = Path(folder.name) / weight_files.SINGLE
            with tensors.writing(copy):
                tensors.write(copy, {name: value.clone() for name, value in state.items()})
            yield from _in_safetensors(copy)
            return
        for name, value in state.items():
            array, view = array_of(value), functools.partial(_pickled_view, file, name)
            stored = ConvertedArray(NamedTensor(name, array.shape), {name: view})
            yield name, _stored(file, array, stored)._replace(open=view)


def _foreign_checkpoint(path: Path) -> DcpCheckpoint | OrbaxCheckpoint | None:
    """That of another library, unless files of weights lie beside it."""
    if weight_files.files_in(path):
        return None
    if torch_dcp.is_checkpoint(path):
        return DcpCheckpoint(path)
    return OrbaxCheckpoint(path) if orbax_folders.is_checkpoint(path) else None


def _stored(file: Path, array: Array, stored: StoredArray) -> FileTensor:
    narrow = array.itemsize == 1 and array.dtype != "bool"
    whole = functools.partial(stored.read, ShardMetadata("", array))
    return FileTensor(file, array.shape, kind_of(array), narrow, whole, stored)


def _in_safetensors(path: Path) -> Iterator[tuple[str, FileTensor]]:
    try:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                view = file.get_slice(name)
                dtype, shape = view.get_dtype(), tuple(view.get_shape())
                kind = _KINDS.get(dtype.removeprefix("B")[0], "integers")
                narrow = dtype.startswith(("F8", "F6_", "F4", "I8", "U8"))
                mapped = functools.partial(_safetensors_view, path, name)
                yield name, FileTensor(path, shape, kind, narrow, mapped, None)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} cannot be read as safetensors: {error}") from error


def _safetensors_view(path: Path, name: str) -> torch.Tensor:
    with safe_open(path, "pt") as file:
        tensor: torch.Tensor = file.get_tensor(name)
    return tensor


def _pickled_view(path: Path, name: str) -> torch.Tensor:
    tensor: torch.Tensor = torch.load(path, "cpu", weights_only=True, mmap=True)[name]
    return tensor.detach()
