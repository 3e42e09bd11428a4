"""One device's part in a many-to-many transfer: an all-to-all of bytes, with a size for each peer."""

from collections.abc import Sequence

import torch

from piper.frontends.util.arrays import dtype_of
from piper.ir.regions import Array
from piper.ir.routes import Routes
from piper.runtime.devices.base import Backend, ProcessGroupKey
from piper.runtime.worker.bundles import ALIGNMENT


def exchange_pieces(
    device: Backend,
    routes: Routes,
    group: ProcessGroupKey,
    pieces: Sequence[torch.Tensor],
    arriving: Sequence[Array],
) -> list[torch.Tensor]:
    """Sends the device's `pieces` where they are needed. Returns the memory of those that it gets.

    Each piece starts at an aligned address, as kernels expect of their inputs.
    """
    own, results = device.index, {}
    outgoing = {peer: list[torch.Tensor]() for peer in group.devices}
    for delivery in routes.sent_by(own):
        piece = pieces[delivery.sent]
        if delivery.receiver == own:
            results[delivery.received] = device.empty(tuple(piece.shape), piece.dtype).copy_(piece)
        else:
            outgoing[delivery.receiver].append(piece)
    device.hold(pieces)
    incoming = {peer: list[int]() for peer in group.devices}
    for delivery in routes.received_by(own):
        if delivery.sender != own:
            incoming[delivery.sender].append(delivery.received)

    if len(group.devices) > 1:
        sizes = [_padded(array.nbytes) for array in arriving]
        sent = [sum(_padded(piece.nbytes) for piece in to_peer) for to_peer in outgoing.values()]
        received = [sum(sizes[number] for number in numbers) for numbers in incoming.values()]
        packed = _packed(device, [piece for to_peer in outgoing.values() for piece in to_peer])
        memory = device.empty((sum(received),), torch.uint8)
        device.all_to_all(memory, packed, received, sent, group)
        order = [number for numbers in incoming.values() for number in numbers]
        blocks = memory.split([sizes[number] for number in order]) if order else ()
        for number, block in zip(order, blocks, strict=True):
            array = arriving[number]
            results[number] = _viewed(block, array.nbytes, dtype_of(array), array.shape)
    return [results[number] for number in range(len(arriving))]


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def _viewed(
    block: torch.Tensor, nbytes: int, dtype: torch.dtype, shape: Sequence[int]
) -> torch.Tensor:
    return block[:nbytes].view(dtype).view(tuple(shape))


def _packed(device: Backend, pieces: Sequence[torch.Tensor]) -> torch.Tensor:
    """The bytes of all pieces, one after another. A single piece is sent from where it is."""
    sizes = [_padded(piece.nbytes) for piece in pieces]
    if len(pieces) == 1 and pieces[0].is_contiguous() and 0 < sizes[0] == pieces[0].nbytes:
        return pieces[0].view(-1).view(torch.uint8)
    packed = torch.empty(sum(sizes), dtype=torch.uint8, device=device.where)
    for piece, block in zip(pieces, packed.split(sizes) if pieces else (), strict=True):
        _viewed(block, piece.nbytes, piece.dtype, piece.shape).copy_(piece)
    return packed
