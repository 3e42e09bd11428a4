"""Starts the communication of one step, on the values that the executor holds."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from piper.frontends.util.arrays import as_tensor, dtype_of
from piper.ir.codecs import forms
from piper.ir.instructions import (
    AllGather,
    AllReduce,
    AllToAll,
    Collective,
    Combine,
    Communication,
    Program,
    Receive,
    ReduceScatter,
    Send,
)
from piper.ir.ops import Operand
from piper.ir.regions import Array
from piper.ir.streams import StreamConfig
from piper.runtime.devices.base import Backend, ProcessGroupKey
from piper.runtime.messages import Binding, StepInput
from piper.runtime.worker import wire
from piper.runtime.worker.moe.token_dispatcher import Capped, Dropless, Route
from piper.runtime.worker.shards import FlatTensor
from piper.runtime.worker.state import State

_SIGNAL = Array((1,), "uint8", 1)


def channel_of(
    instruction: Communication, program: Program, device: int, budgets: Mapping[str, StreamConfig]
) -> ProcessGroupKey:
    stream = instruction.lane.stream
    if isinstance(instruction, Collective):
        members = next(group for group in instruction.groups if device in group)
    else:
        peer = instruction.lane.peer[program.devices.index(device)]
        members = (device, peer) if isinstance(instruction, Send) else (peer, device)
    directed = not isinstance(instruction, Collective)
    return ProcessGroupKey(stream, members, directed, budgets.get(stream, StreamConfig()))


@dataclass
class Communicator:
    device: Backend
    program: Program
    budgets: Mapping[str, StreamConfig]
    state: State
    bindings: Mapping[int, Binding]
    given: StepInput
    values: dict[str, Any]
    read: Callable[[Operand], Any]
    buckets: dict[str, int] = field(default_factory=dict)
    """The bucket that each buffer is laid out like."""
    faults: list[tuple[torch.Tensor, bool]] = field(default_factory=list)
    """Those of each route with a fixed capacity, and whether it may drop."""

    def start(self, instruction: Communication) -> None:
        device, values = self.device, self.values
        channel = channel_of(instruction, self.program, device.index, self.budgets)
        match instruction:
            case Send():
                sent = self.read(instruction.reads[0]) if instruction.reads else self._signal()
                device.send(wire.encode(as_tensor(sent), instruction.codecs), channel)
            case Receive():
                values.update(
                    dict.fromkeys(instruction.writes, self._receive(instruction, channel))
                )
            case Combine(writes=[name]):
                terms = as_tensor(self.read(instruction.reads[0]))
                values[name] = device.empty(tuple(terms.shape), terms.dtype).copy_(terms)
                device.hold(terms)
                device.all_reduce(values[name], channel, instruction.how)
            case AllToAll():
                self._route(instruction, channel)
            case AllReduce(changes=()):
                device.all_reduce(self.state.bucket(instruction.gradients), channel)
            case AllReduce(changes=[name]):
                value = values[name]
                device.all_reduce(value.tensor if isinstance(value, FlatTensor) else value, channel)
            case AllGather(changes=[name]):
                shard = self.state.shards[self.buckets[name]].weights
                device.all_gather(values[name].tensor, shard.tensor, channel)
            case ReduceScatter(changes=[name], reads=[[whole]]):
                device.reduce_scatter(values[name].tensor, values[whole].tensor, channel)

    def _route(self, instruction: AllToAll, channel: ProcessGroupKey) -> None:
        first, second = map(self.read, instruction.reads)
        rows, (leg, capacity, drop) = as_tensor(first), instruction.routing
        deliver = functools.partial(self.values.__setitem__, instruction.writes[0])
        if leg == "open":
            route: Route = Capped(self.device, capacity) if capacity else Dropless(self.device)
            most = self.bindings[self.given.largest].values[instruction.like.value].shape[0]
            route.open(rows, as_tensor(second), most, channel, deliver)
            self.values[instruction.writes[1]] = route
            self.faults += [(route.faults, drop)] if isinstance(route, Capped) else []
        else:
            (second.to_experts if leg == "to experts" else second.to_tokens)(rows, channel, deliver)

    def _receive(self, instruction: Receive, channel: ProcessGroupKey) -> torch.Tensor:
        like, codecs = instruction.like, instruction.codecs
        array = (
            self.bindings[self.given.variants[like.microbatch]].values[like.value]
            if like
            else _SIGNAL
        )
        form = forms(codecs, array)[-1]
        arriving = self.device.empty(form.shape, dtype_of(form))
        self.device.receive(arriving, channel)
        if not codecs:
            return arriving
        value = self.device.empty(array.shape, dtype_of(array))
        self.device.then(lambda: value.copy_(wire.decode(arriving, codecs, array)))
        return value

    def _signal(self) -> torch.Tensor:
        return torch.zeros(_SIGNAL.shape, dtype=dtype_of(_SIGNAL), device=self.device.where)
