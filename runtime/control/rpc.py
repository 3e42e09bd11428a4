"""Pickled messages between the processes of a run, which trust each other."""

import io
import pickle
import socket
import struct
import sys
from contextlib import suppress
from types import FunctionType
from typing import Any

import cloudpickle
import torch


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Rebuilds a pickled tensor in torch's own memory, which is aligned as other frameworks need."""
    if not len(data):
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(data, dtype=dtype).view(shape).clone()


def reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Pickles a tensor as its own bytes: torch would pickle all of the storage behind a slice."""
    dense = tensor
    if dense.requires_grad or dense.is_conj() or dense.is_neg() or not dense.is_cpu:
        dense = dense.detach().cpu().resolve_conj().resolve_neg()
    flat = dense.contiguous().as_strided((dense.numel(),), (1,))
    data = pickle.PickleBuffer(flat.view(torch.uint8).numpy().data)
    return _tensor, (data, tensor.dtype, tuple(tensor.shape))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler for messages. Classes and functions from a script or a notebook travel by value."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType):
            is_ours = str(obj.__module__).startswith("piper.")
            if is_ours and getattr(sys.modules.get(obj.__module__), obj.__qualname__, None) is obj:
                return NotImplemented  # as cloudpickle would find, at many times the cost
            return super().reducer_override(obj)
        return reduce_tensor(obj) if isinstance(obj, torch.Tensor) else NotImplemented


def encode(message: Any) -> memoryview:
    """Returns the frame of a message: its length in 8 bytes, and then its pickle."""
    stream = io.BytesIO()
    stream.write(bytes(8))
    _Pickler(stream, protocol=5).dump(message)
    frame = stream.getbuffer()
    struct.pack_into("<Q", frame, 0, len(frame) - 8)
    return frame


def try_send(connection: socket.socket, message: Any) -> None:
    """Sends a short message, unless the other side has gone or is not listening."""
    with suppress(OSError):
        connection.settimeout(min(connection.gettimeout() or 1.0, 1.0))
        connection.sendall(encode(message))


def receive(connection: socket.socket) -> Any:
    """Returns the next message. Raises EOFError if the other side has gone."""
    (length,) = struct.unpack("<Q", _read_exactly(connection, 8))
    return pickle.loads(_read_exactly(connection, length))


def _read_exactly(connection: socket.socket, length: int) -> bytearray:
    data = bytearray(length)
    missing = memoryview(data)
    while missing:
        try:
            count = connection.recv_into(missing)
        except ConnectionError:
            count = 0
        if not count:
            raise EOFError
        missing = missing[count:]
    return data
