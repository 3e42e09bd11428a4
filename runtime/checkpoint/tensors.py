"""Arrays in safetensors files, of which a reader touches only what it needs."""

import math
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from piper.errors import CheckpointError
from piper.frontends.state.shard_spec import ShardMetadata
from piper.frontends.util.arrays import dtype_of

_FOREIGN = (torch.complex32, torch.complex64, torch.complex128)
"""Not every version of the format has these, so they are kept as bytes."""


class StoredTensor(NamedTuple):
    """One tensor of one file, and where it lies in its array."""

    path: str
    name: str
    portion: ShardMetadata

    def read(self) -> torch.Tensor:
        """A view of the file, which stays mapped for as long as the view lives."""
        with safe_open(self.path, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(self.name)
        if (dtype := dtype_of(self.portion.whole)) in _FOREIGN and tensor.dtype == torch.uint8:
            tensor = tensor.clone().view(dtype)
        return tensor.reshape(self.portion.shape)


@dataclass(frozen=True)
class StoredArray:
    """One array. This is what a worker is sent, and it reads its own portion."""

    entries: tuple[StoredTensor, ...]

    def read(self, portion: ShardMetadata) -> torch.Tensor:
        span, dtype = portion.span, dtype_of(portion.whole)
        near = [
            entry
            for entry in self.entries
            if entry.portion.span.start < span.stop and span.start < entry.portion.span.stop
        ]
        for entry in near:
            if entry.portion == portion:
                return entry.read().to(dtype, copy=True)
            if entry.portion == ShardMetadata(portion.key, portion.whole):
                return portion.of(entry.read()).to(dtype, copy=True)  # type: ignore[no-any-return]
        whole = torch.empty(portion.whole.shape, dtype=dtype)  # its untouched pages cost nothing
        for entry in near:
            entry.portion.put(whole, entry.read())
        return portion.of(whole).clone()  # type: ignore[no-any-return]


def absent(path: Path, entries: Iterable[StoredTensor]) -> list[str]:
    """The names of those `entries` that the file lacks, or holds in another size."""
    with safe_open(path, "pt") as file:
        sizes = {name: math.prod(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118

    def fits(entry: StoredTensor) -> bool:
        size, array = math.prod(entry.portion.shape), entry.portion.whole
        as_bytes = dtype_of(array) in _FOREIGN
        return sizes.get(entry.name) == (size * array.itemsize if as_bytes else size)

    return [entry.name for entry in entries if not fits(entry)]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} cannot be written: {error}") from error


def write(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Returns once the file is on the disk."""
    dense, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().resolve_conj().contiguous()
        if tensor.data_ptr() in seen:  # the library refuses aliases
            tensor = tensor.clone()
        seen.add(tensor.data_ptr())
        dense[name] = tensor.reshape(-1).view(torch.uint8) if tensor.dtype in _FOREIGN else tensor
    path.touch()
    mode = path.stat().st_mode  # the library's own leaves out the group and everybody else
    save_file(dense, path, {"format": "pt"})
    path.chmod(mode)
    flush(path)


def flush(path: Path) -> None:
    """A file's contents, or the names in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def fingerprint(tensor: torch.Tensor) -> tuple[tuple[int, ...], int]:
    flat = tensor.detach().cpu().resolve_conj().contiguous().as_strided((tensor.numel(),), (1,))
    return tuple(tensor.shape), zlib.crc32(flat.view(torch.uint8).numpy().data)


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            total = zlib.crc32(block, total)
    return total
