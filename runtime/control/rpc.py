"""Pickled messages between the processes of a run, which trust each other."""

import io
import pickle
import socket
import struct
from contextlib import suppress
from typing import Any

import cloudpickle
import torch


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Rebuilds a pickled tensor in torch's own memory, which is aligned as other frameworks need."""
    tensor = torch.empty(shape, dtype=dtype)
    if tensor.numel():
        tensor.view(-1).view(torch.uint8).copy_(torch.frombuffer(data, dtype=torch.uint8))
    return tensor


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler for messages.

    Classes and functions from a script or a notebook travel by value.

    Tensors travel as their own bytes: torch would pickle all of the storage behind a slice.
    """

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            dense = obj.detach().cpu().resolve_conj().resolve_neg().contiguous()
            flat = dense.as_strided((dense.numel(),), (1,))
            data = pickle.PickleBuffer(flat.view(torch.uint8).numpy().data)
            return _tensor, (data, obj.dtype, tuple(obj.shape))
        return super().reducer_override(obj)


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
