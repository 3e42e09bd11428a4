"""Memory that a driver shares with its workers, so that large batches need not go through a socket."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

LEAST_BYTES = 2**17
"""A smaller tensor is pickled sooner than it is mapped."""
_FILES = 3
"""For the batch of the step that runs, for the next, and for an evaluation between the two."""


def _mapped(
    descriptor: int, offset: int, like: tuple[tuple[int, ...], torch.dtype]
) -> torch.Tensor:
    """In a worker: a view of the file. It is copied on write, as other workers may read the same."""
    shape, dtype = like
    nbytes = torch.Size(shape).numel() * dtype.itemsize
    memory = mmap.mmap(descriptor, nbytes, access=mmap.ACCESS_COPY, offset=offset)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class _Lease:
    """Keeps a file from being filled anew for as long as it exists."""


class SharedTensor:
    """A tensor that has been copied to shared memory. A worker that unpickles it gets the tensor."""

    def __init__(self, lease: _Lease, descriptor: int, offset: int, tensor: torch.Tensor) -> None:
        self._lease = lease
        self._where = descriptor, offset, (tuple(tensor.shape), tensor.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return _mapped, self._where


class _File:
    """A file with no name, which grows to the largest batch that it has held."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("piper-batch")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        self._bytes = torch.empty(0, dtype=torch.uint8)
        self._lease: weakref.ref[_Lease] | None = None

    @property
    def is_free(self) -> bool:
        return self._lease is None or self._lease() is None

    def fill(self, tensors: Sequence[torch.Tensor]) -> list[SharedTensor]:
        page, offsets = mmap.ALLOCATIONGRANULARITY, [0]
        for tensor in tensors:
            offsets.append(offsets[-1] + (tensor.nbytes + page - 1) // page * page)
        if (size := offsets.pop()) > len(self._bytes):
            os.ftruncate(self.descriptor, size)
            self._bytes = torch.frombuffer(mmap.mmap(self.descriptor, size), dtype=torch.uint8)
        lease, shared = _Lease(), []
        self._lease = weakref.ref(lease)
        for tensor, offset in zip(tensors, offsets, strict=True):
            place = self._bytes[offset : offset + tensor.nbytes]
            place.view(tensor.dtype).view(tensor.shape).copy_(tensor)
            shared.append(SharedTensor(lease, self.descriptor, offset, tensor))
        return shared


class SharedMemory:
    """A few files in memory, which the workers inherit. Nothing is left of them when all have ended."""

    def __init__(self) -> None:
        self._files: list[_File] = []

    def open(self) -> list[int]:
        """Returns the descriptors, which the workers must have under the same numbers."""
        self._files = [_File() for _ in range(_FILES)]
        return [file.descriptor for file in self._files]

    def share(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """Returns what to send in place of each tensor: a `SharedTensor`, or itself if it is small.

        If there is no room, all are sent as they are.
        """
        large = {id(tensor): tensor for tensor in tensors if tensor.nbytes >= LEAST_BYTES}
        if large and (free := next((file for file in self._files if file.is_free), None)):
            with suppress(OSError):
                shared = dict(zip(large, free.fill(list(large.values())), strict=True))
                return [shared.get(id(tensor), tensor) for tensor in tensors]
        return list(tensors)

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop().descriptor)
