"""Starts the transfers and collectives of one step, on the values that the executor holds."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from piper.frontends.util.arrays import array_of, as_tensor, dtype_of
from piper.ir.instructions import (
    Collective,
    Communication,
    Lane,
    Receive,
    RunRule,
    Send,
    values_read,
    values_written,
)
from piper.ir.mesh import axes_of, coordinate, size_of
from piper.ir.ops import Operand, ValueId
from piper.ir.primitives import (
    AllGather,
    AllReduce,
    AllToAll,
    Assemble,
    EvenAllToAll,
    Primitive,
    ReduceScatter,
    Shift,
)
from piper.ir.regions import Array
from piper.ir.routes import Routes
from piper.ir.traced_rules import RuleBundle
from piper.ir.types import Owned
from piper.runtime.devices.base import Backend, ProcessGroupKey
from piper.runtime.messages import Binding, RuleSpec, StepInput
from piper.runtime.pieces import LocalPieces, piece_of
from piper.runtime.worker.assembly import Assembler
from piper.runtime.worker.many_to_many import exchange_pieces
from piper.runtime.worker.moe.token_dispatcher import Capped, Dropless
from piper.runtime.worker.shards import FlatTensor
from piper.runtime.worker.state import State

_SIGNAL = Array((1,), "uint8", 1)


@dataclass
class Communicator:
    """Runs the primitives of one step. Each is issued to the current lane, and returns at once."""

    device: Backend
    groups: Mapping[str, ProcessGroupKey]
    """By node."""
    state: State
    bindings: Mapping[int, Binding]
    rules: Mapping[str, RuleSpec]
    given: StepInput
    values: dict[str, Any]
    read: Callable[[Operand], Any]
    pieces: LocalPieces
    same_tokens: Mapping[int, frozenset[str]]
    capped: list[Capped] = field(default_factory=list)
    """The routes with a fixed capacity, which may have lost rows."""
    _whole_gradients: dict[tuple[str, ...], torch.Tensor] = field(default_factory=dict)
    _unfinished: dict[tuple[Lane, str], Callable[[], None]] = field(default_factory=dict)
    """For each value that a collective has given: what waits for it, before its lane uses it again."""

    def start(self, instruction: Communication) -> None:
        group = self.groups[instruction.node]
        match instruction:
            case Send(routes=Routes() as routes) | Receive(routes=Routes() as routes):
                self._many_to_many(instruction, routes, group)
            case Send():
                self.device.send(self._sent(instruction), group)
            case Receive():
                self._receive(instruction, group)
            case Collective():
                self._collective(instruction, group)

    def bundle(self, rule: str, like: ValueId | None) -> RuleBundle:
        """An application of a rule, with the shapes that it has in this step."""
        spec, given = self.rules[rule], self.given
        if like is None:
            return spec.bundle
        serial = (given.largest if spec.by_largest else given.bindings)[like.microbatch]
        return self.bindings[serial].bundles.get(rule, spec.bundle)

    def _empty(self, array: Array) -> torch.Tensor:
        return self.device.empty(array.shape, dtype_of(array))

    def _on_lane(self, array: Array) -> torch.Tensor:
        """Memory for a rule's own value, which no kernel reads."""
        return torch.empty(array.shape, dtype=dtype_of(array), device=self.device.where)

    def _sent(self, send: Send, piece: int = 0) -> torch.Tensor:
        if not send.conversion:
            return torch.zeros(_SIGNAL.shape, dtype=dtype_of(_SIGNAL), device=self.device.where)
        return as_tensor(self.read(tuple(piece_of(name, piece) for name in send.reads[0])))

    def _many_to_many(self, end: Send | Receive, routes: Routes, group: ProcessGroupKey) -> None:
        own, like = self.device.index, end.like
        pieces: list[torch.Tensor] = []
        if isinstance(end, Send) and routes.sent_by(own):
            count = routes.pieces // size_of(routes.source.replicas)
            pieces = [self._sent(end, piece) for piece in range(count)]
        arriving = [_SIGNAL] * len(routes.received_by(own))
        if like and arriving:
            numbers = self.pieces.numbers(routes.target.mesh, like.microbatch)
            arriving = [self.bindings[self.given.bindings[n]].values[like.value] for n in numbers]
        arrived = exchange_pieces(self.device, routes, group, pieces, arriving)
        for name in values_written(end):
            self.values.update((piece_of(name, piece), x) for piece, x in enumerate(arrived))

    def _receive(self, receive: Receive, group: ProcessGroupKey) -> None:
        like, wire = receive.like, receive.wire
        if like is None:
            return self.device.receive(self._empty(_SIGNAL), group)
        if wire:
            arriving = self._on_lane(self.bundle(wire.rule, like).rounds[wire.round].call.operand)
        else:
            binding = self.bindings[self.given.bindings[like.microbatch]]
            arriving = self._empty(binding.values[like.value])
        self.device.receive(arriving, group)
        self.values[receive.writes[0]] = arriving

    def _collective(self, collective: Collective, group: ProcessGroupKey) -> None:
        lane, primitive, chunk = collective.lane, collective.conversion.primitive, collective.chunk
        if chunk is None or chunk.is_first:  # the chunks of one value need not wait for each other
            for name in values_read(collective) or collective.changes:
                if (lane, name) in self._unfinished:
                    self._unfinished.pop((lane, name))()
        if isinstance(primitive, AllToAll):
            self._route(collective, primitive, group)
        elif isinstance(primitive, Assemble):
            self._assemble(collective, primitive, group)
        elif collective.writes:
            self.values[collective.writes[0]] = self._out_of_place(collective, group)
        else:
            self._in_place(collective, group)
        for name in collective.writes[:1] or collective.changes:
            self._unfinished[lane, name] = self.device.mark()

    def operand(self, instruction: Collective | RunRule) -> Any:
        """Returns the instruction's input: a tensor, a `FlatTensor`, or another framework's array."""
        if not instruction.reads:
            return self.memory(instruction)
        if (first := instruction.reads[0][0]) in self.state.shards:
            return self.state.shards[first].weights
        return self.read(instruction.reads[0])

    def memory(self, instruction: Collective | RunRule) -> Any:
        """Returns the buffer that the instruction changes in place."""
        if instruction.changes:
            return self.values[instruction.changes[0]]
        if (names := instruction.gradients) not in self._whole_gradients:
            self._whole_gradients[names] = self.state.flat_gradients(names)
        return self._whole_gradients[names]

    def _in_place(self, collective: Collective, group: ProcessGroupKey) -> None:
        into, operand = _tensor(self.memory(collective)), _tensor(self.operand(collective))
        if chunk := collective.chunk:
            columns = slice(chunk.elements.start, chunk.elements.stop)
            into, operand = (
                x.view(-1, chunk.total)[:, columns].squeeze(0) for x in (into, operand)
            )
        self._issue(collective.conversion.primitive, into, operand, group)

    def _out_of_place(self, collective: Collective, group: ProcessGroupKey) -> torch.Tensor:
        """Starts a collective whose result is a new value, and returns that."""
        primitive, operand = collective.conversion.primitive, _tensor(self.operand(collective))
        allocate = self._on_lane if collective.wire else self._empty
        if collective.wire:  # which nothing else uses
            self.device.use([operand])
        else:
            self.device.hold(operand)
            if isinstance(primitive, AllReduce | ReduceScatter) or not operand.is_contiguous():
                operand = self._empty(array_of(operand)).copy_(operand)  # a reduction spends it
        result = operand
        if not isinstance(primitive, AllReduce):
            result = allocate(primitive.describe(array_of(operand)))
        if isinstance(primitive, ReduceScatter):
            result.zero_()
        self._issue(primitive, result.view(-1), operand.view(-1), group)
        return result

    def _issue(
        self,
        primitive: Primitive,
        into: torch.Tensor,
        operand: torch.Tensor,
        group: ProcessGroupKey,
    ) -> None:
        """Starts a collective. What is only moved goes as bytes, so that any dtype can travel."""
        members = len(group.devices)
        match primitive:
            case AllReduce(op=op):
                self.device.all_reduce(into, group, op)
            case AllGather(owned=Owned() as owned) if not owned.is_even(members):
                self.device.gather_from_owners(into, operand, _spans(owned, group), group)
            case ReduceScatter(owned=Owned() as owned) if not owned.is_even(members):
                self.device.reduce_to_owners(into, operand, _spans(owned, group), group)
            case ReduceScatter():
                self.device.reduce_scatter(into, operand, group)
            case AllGather():
                self.device.all_gather(_bytes(into), _bytes(operand), group)
            case EvenAllToAll():
                sizes = [operand.nbytes // members] * members
                self.device.all_to_all(_bytes(into), _bytes(operand), sizes, sizes, group)
            case Shift(by=by):
                own = group.devices.index(self.device.index)
                received, sent = [0] * members, [0] * members
                received[(own - by) % members] = sent[(own + by) % members] = operand.nbytes
                self.device.all_to_all(_bytes(into), _bytes(operand), received, sent, group)
            case _:
                raise NotImplementedError(f"No collective runs {primitive}.")

    def _assemble(
        self, collective: Collective, primitive: Assemble, group: ProcessGroupKey
    ) -> None:
        slices: dict[str, torch.Tensor] = {}
        for name in values_read(collective) if primitive.leg == "in" else collective.changes:
            stored = self.state.shards.get(name)
            slices |= (stored.weights if stored else self.values[name]).views
        assembler = Assembler(self.device, group, primitive.assembly, slices)
        if primitive.leg == "in":
            self.values[collective.writes[0]] = assembler.bring()
        else:
            assembler.give_back(self.read(collective.reads[0]))

    def _route(self, collective: Collective, primitive: AllToAll, group: ProcessGroupKey) -> None:
        rows, guide = map(self.read, collective.reads)  # the rows' counts, or a route to follow
        deliver = functools.partial(self.values.__setitem__, collective.writes[0])
        if primitive.leg != "open":
            follow = guide.to_experts if primitive.leg == "along" else guide.to_tokens
            follow(as_tensor(rows), group, deliver)
            return
        route = (
            self._capped(collective, primitive)
            if primitive.routed.capacity
            else Dropless(self.device)
        )
        route.open(as_tensor(rows), as_tensor(guide), self._most_rows(collective), group, deliver)
        self.values[collective.writes[1]] = route

    def seat(self, instruction: RunRule, primitive: AllToAll) -> tuple[Capped, torch.Tensor]:
        """For a rule in the place of an all-to-all with a capacity: the route, and the rows to exchange."""
        rows, guide = map(self.read, instruction.reads)
        rows = as_tensor(rows)
        if primitive.leg != "open":
            return guide, guide.seat(rows) if primitive.leg == "along" else rows
        route, most = self._capped(instruction, primitive), self._most_rows(instruction)
        return route, route.assign_seats(rows, as_tensor(guide), most, size_of(primitive.axes))

    def _capped(self, instruction: Collective | RunRule, primitive: AllToAll) -> Capped:
        """Of the devices that route the same rows, only the first counts those that find no room."""
        assert instruction.like and instruction.conversion
        route, mesh = Capped(self.device, primitive.routed), instruction.conversion.mesh
        names = self.same_tokens[instruction.like.value]
        copies = tuple(axis for axis in axes_of(mesh) if axis.name in names)
        if coordinate(mesh, self.device.index, copies) == 0:
            self.capped.append(route)
        return route

    def _most_rows(self, instruction: Collective | RunRule) -> int:
        assert instruction.like
        largest = self.given.largest[instruction.like.microbatch]
        return self.bindings[largest].values[instruction.like.value].shape[0]


def _spans(owned: Owned, group: ProcessGroupKey) -> dict[int, slice]:
    return {group.devices[place]: slice(own.start, own.stop) for place, own in owned.parts}


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8)


def _tensor(value: Any) -> torch.Tensor:
    return value.tensor if isinstance(value, FlatTensor) else as_tensor(value)
