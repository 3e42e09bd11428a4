"""Arrays in safetensors files, of which a reader touches only what it needs."""

import math
import os
import zlib
from abc import ABC, abstractmethod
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

_AS_BYTES = (torch.complex32, torch.complex64, torch.complex128)
"""Not every version of the format has these, so they are kept as bytes."""


class StoredTensor(NamedTuple):
    """One tensor of a safetensors file, and the shard of an array that it holds."""

    path: str
    name: str
    shard: ShardMetadata

    def read(self) -> torch.Tensor:
        """A view of the file, which stays mapped for as long as the view lives."""
        with safe_open(self.path, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(self.name)
        dtype = dtype_of(self.shard.whole)
        if dtype in _AS_BYTES and tensor.dtype == torch.uint8:
            tensor = tensor.clone().view(dtype)
        return tensor.reshape(self.shard.shape)


class StoredArray(ABC):
    """An array in files. A worker is sent this, and reads its own shard."""

    @abstractmethod
    def read(self, shard: ShardMetadata) -> torch.Tensor:
        """A copy of the shard's elements, in the type of `shard.whole`."""


@dataclass(frozen=True)
class SafetensorsArray(StoredArray):
    """An array that is one or more tensors of safetensors files."""

    entries: tuple[StoredTensor, ...]

    def read(self, shard: ShardMetadata) -> torch.Tensor:
        dtype = dtype_of(shard.whole)
        overlapping = [entry for entry in self.entries if entry.shard.may_overlap(shard)]
        for entry in overlapping:
            held = entry.shard._replace(key=shard.key)  # an island's arrays are stored under others
            if held == shard:
                return entry.read().to(dtype, copy=True)
            if held == ShardMetadata(shard.key, shard.whole):
                return shard.of(entry.read()).to(dtype, copy=True)  # type: ignore[no-any-return]
        whole = torch.empty(shard.whole.shape, dtype=dtype)  # its untouched pages cost nothing
        for entry in overlapping:
            entry.shard.put(whole, entry.read())
        return shard.of(whole).clone()  # type: ignore[no-any-return]


def missing_from(path: Path, entries: Iterable[StoredTensor]) -> list[str]:
    """The names of those `entries` that the file lacks, or holds in another size."""
    with safe_open(path, "pt") as file:
        sizes = {name: math.prod(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118

    def fits(entry: StoredTensor) -> bool:
        size, array = math.prod(entry.shard.shape), entry.shard.whole
        as_bytes = dtype_of(array) in _AS_BYTES
        return sizes.get(entry.name) == (size * array.itemsize if as_bytes else size)

    return [entry.name for entry in entries if not fits(entry)]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports a failure to write within the block as a CheckpointError about `path`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} cannot be written: {error}") from error


def write(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Writes a safetensors file, and returns once it is on the disk."""
    dense, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().resolve_conj().contiguous()
        if tensor.data_ptr() in seen:  # the library refuses aliases
            tensor = tensor.clone()
        seen.add(tensor.data_ptr())
        dense[name] = tensor.reshape(-1).view(torch.uint8) if tensor.dtype in _AS_BYTES else tensor
    path.touch()
    mode = path.stat().st_mode  # the library's own leaves out the group and everybody else
    save_file(dense, path, {"format": "pt"})
    path.chmod(mode)
    flush(path)


def flush(path: Path) -> None:
    """Waits until a file's contents, or the names in a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def fingerprint(tensor: torch.Tensor) -> tuple[tuple[int, ...], int]:
    """Returns a tensor's shape and the CRC-32 of its bytes."""
    flat = tensor.detach().cpu().resolve_conj().contiguous().as_strided((tensor.numel(),), (1,))
    return tuple(tensor.shape), zlib.crc32(flat.view(torch.uint8).numpy().data)


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            total = zlib.crc32(block, total)
    return total
