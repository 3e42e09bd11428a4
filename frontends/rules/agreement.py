"""Checks that a rule gives its result the layout of the collective that it replaces.

Every member's `x` must be able to reach every other. After an all-reduce or an all-gather, all members
must also have the same `y`, or replicas would drift apart with no sign of it.
"""

import math
from collections.abc import Sequence

import torch

from piper.errors import StrategyError
from piper.frontends.rules.dependence import Marks, spread
from piper.frontends.rules.recorder import RuleTape
from piper.frontends.rules.steps import (
    Communicating,
    RuleCode,
    RuleStep,
    RunUntraced,
    SendOperand,
    StepFunction,
    TakeOperand,
    TakeRank,
    TakeResult,
)
from piper.frontends.util.arrays import dtype_of
from piper.ir.mesh import SubAxes, SubAxis, cut_at, size_of
from piper.ir.primitives import AllGather, AllReduce, Primitive, ReduceScatter, Shift, Transfer
from piper.ir.traced_rules import RuleContext

MOST_TRIAL_BYTES = 2**28
"""A rule is not tried if the operands of all members together are larger."""
_DOUBT = (
    "may give the devices different results, and {}. Replicas would then drift apart. There is no such "
    "doubt where the result is made only of what comm.all_reduce or comm.all_gather returns."
)


def check_agreement(tape: RuleTape, code: RuleCode, context: RuleContext) -> str | None:
    """Raises if the rule leaves out devices, or lets them disagree. Returns a warning if in doubt."""
    replaced = context.replaced
    assert replaced
    used = [axis for call in tape.calls for axis in _axes_of(call.primitive)]
    parts = [part for axis in context.axes for part in cut_at(axis, used)]

    def parts_of(axes: SubAxes) -> Marks:
        return frozenset(part for part in parts if any(axis.contains(part) for axis in axes))

    sent: dict[int, Marks] = {}

    def varying(step: RuleStep, given: Marks) -> Marks:
        """The parts of the group's axes along which the step's results may differ."""
        match step.action:
            case TakeOperand() | RunUntraced():
                return frozenset(parts)
            case TakeRank(axes=axes):
                return frozenset(p for p in parts if any(_overlap(axis, p) for axis in axes))
            case SendOperand(call=call):
                sent[call] = given
            case TakeResult(call=call):
                primitive = tape.primitive(call)
                along = parts_of(_axes_of(primitive))
                if isinstance(primitive, Shift):
                    return sent[call] | along if sent[call] & along else sent[call]
                evens_out = isinstance(primitive, AllReduce | AllGather)
                return sent[call] - along if evens_out else sent[call] | along
        return given

    if unreached := set(parts) - parts_of(tuple(used)):
        reached = size_of(context.axes) // size_of(tuple(unreached))
        raise StrategyError(
            f"Its collectives bring together only {reached} of the {size_of(context.axes)} devices of "
            f"the {replaced.kind} that it replaces, so the others' terms would be lost.\nCommunicate "
            "among all of comm, or let replicas train apart with replicate(..., islands=)."
        )
    if not isinstance(replaced, AllReduce | AllGather):
        return None
    if not spread(tape, varying)[-1]:
        return None
    # It may still be the same, as after a ring of shifts. Only running it can tell.
    if size_of(context.axes) * tape.operand.nbytes > MOST_TRIAL_BYTES:
        return _DOUBT.format("is too large to try")
    try:
        agrees = _agrees_in_a_trial(tape, code, context.axes)
    except Exception as error:  # random numbers need not be what it was written for
        return _DOUBT.format(f"a trial of it has raised {type(error).__name__}")
    if not agrees:
        raise StrategyError(
            f"It gives the devices different results, but the {replaced.kind} that it replaces gives "
            "all the same, so replicas would drift apart.\nMake the result of what comm.all_reduce or "
            "comm.all_gather returns, or let replicas train apart with replicate(..., islands=)."
        )
    return (
        _DOUBT.format("has state, so that a trial of two steps cannot tell")
        if tape.states
        else None
    )


def _axes_of(primitive: Primitive) -> SubAxes:
    return () if isinstance(primitive, Transfer) else primitive.axes


def _overlap(first: SubAxis, second: SubAxis) -> bool:
    return first.stride < second.extent and second.stride < first.extent


class _Member(Communicating):
    """One device of a trial, all of which run in this process."""

    device, seed = torch.device("cpu"), "trial"

    def __init__(self, position: int) -> None:
        self.position = position
        """In the mesh, as the axes' strides count."""
        self.tensors: dict[int, torch.Tensor] = {}
        self.states: dict[str, torch.Tensor] = {}
        self.x = self.sent = self.got = self.y = torch.empty(0)

    def operand(self) -> torch.Tensor:
        return self.x

    def rank(self, axes: SubAxes) -> int:
        place = 0
        for axis in axes:
            place = place * axis.size + self.position // axis.stride % axis.size
        return place

    def state(self, name: str) -> torch.Tensor:
        return self.states[name]

    def send(self, call: int, operand: torch.Tensor) -> None:
        self.sent = operand.clone()

    def received(self, call: int) -> torch.Tensor:
        return self.got.clone()

    def deliver(self, result: torch.Tensor) -> None:
        self.y = result.clone(memory_format=torch.contiguous_format)


def _agrees_in_a_trial(tape: RuleTape, code: RuleCode, axes: SubAxes) -> bool:
    """Runs two steps on random operands. Sums may differ by the order of their terms."""
    members = [_Member(position) for position in _positions(0, axes)]
    array, generator = tape.operand, torch.Generator().manual_seed(0)
    dtype = dtype_of(array)
    is_exact = not (dtype.is_floating_point or dtype.is_complex)
    tolerance = 0.0 if is_exact else 4 * math.sqrt(len(members)) * torch.finfo(dtype).eps
    for _ in range(2):
        for position, member in enumerate(members):
            noise = torch.randn(array.shape, generator=generator) * (2 + position % 3)
            member.x = (noise if dtype.is_signed else noise.abs()).to(dtype)
            for name in (name for name in code.initial if name not in member.states):
                StepFunction(code.initial[name])({}, member)
                member.states[name] = member.y
        for number, segment in enumerate(map(StepFunction, code.segments)):
            for member in members:
                segment(member.tensors, member)
            if number < len(tape.calls):
                _communicate(tape.primitive(number), members)
        first = members[0].y
        slack = tolerance * first.abs().nan_to_num(0, 0).max().item() if first.numel() else 0.0
        if not all(torch.allclose(m.y, first, rtol=0, atol=slack, equal_nan=True) for m in members):
            return False
    return True


def _positions(start: int, axes: SubAxes) -> list[int]:
    """The mesh positions of the group that begins at `start`, in the order of their ranks."""
    positions = [start]
    for axis in axes:
        positions = [
            first + place * axis.stride for first in positions for place in range(axis.size)
        ]
    return positions


def _communicate(primitive: Primitive, members: Sequence[_Member]) -> None:
    axes, by_position = _axes_of(primitive), {member.position: member for member in members}
    for first in (member for member in members if member.rank(axes) == 0):
        group = [by_position[position] for position in _positions(first.position, axes)]
        sent, size = torch.stack([member.sent for member in group]), len(group)
        match primitive:
            case AllReduce(op=op):
                results = [sent.sum(0, dtype=sent.dtype) if op == "sum" else sent.amax(0)] * size
            case AllGather():
                results = [sent.flatten(0, 1)] * size
            case ReduceScatter():
                results = list(sent.sum(0, dtype=sent.dtype).tensor_split(size))
            case Shift(by=by):
                results = list(sent.roll(by, 0))
            case _:
                results = [part.flatten(0, 1) for part in sent.tensor_split(size, dim=1)]
        for member, result in zip(group, results, strict=True):
            member.got = result
