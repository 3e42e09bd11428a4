"""Finds rotary position embeddings, whose backward pass is a rotation the other way.

Autograd would instead pad each half's gradient with zeros, and cast and add up four terms.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from piper.frontends.partition.use_def import UseDef
from piper.frontends.pytorch.fusion.attention import ATTENTION, grouped_operands
from piper.frontends.pytorch.fusion.matching import (
    Fusion,
    Value,
    dtype,
    factors,
    is_call,
    is_last_axis,
    made_by,
)
from piper.frontends.pytorch.ops.casts import CastOperands


@dataclass(frozen=True)
class Rotation:
    """A rotary embedding of (x, cos, sin). The tables are as wide as x, or as each of its halves."""

    dtype: torch.dtype
    """The type of the result. The arithmetic is in the type that the operands promote to."""
    is_for_attention: bool
    """Whether only attention reads the result. It then lies in memory as x does, so no heads are copied."""

    def run(self, inputs: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        x, *tables = inputs
        half = x.shape[-1] // 2
        halves = [
            part
            for table in tables
            for part in ((table, table) if table.shape[-1] == half else table.chunk(2, -1))
        ]
        if any(table.requires_grad for table in tables):
            rotated = _rotated(x, halves, 1, self.dtype)
        else:
            rotated = _Rotate.apply(x, self.dtype, *halves)  # type: ignore[no-untyped-call]
        return [rotated if self.is_for_attention else rotated.contiguous()]


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, kind: torch.dtype, *tables: torch.Tensor) -> Any:
        context.tables, context.kind = tables, x.dtype
        return _rotated(x, tables, 1, kind)

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor) -> Any:
        first_cos, second_cos, first_sin, second_sin = context.tables
        transposed = first_cos, second_cos, second_sin, first_sin
        return _rotated(cotangents[0], transposed, -1, context.kind), *[None] * 5


def _rotated(
    x: torch.Tensor, tables: Sequence[torch.Tensor], sign: int, kind: torch.dtype
) -> torch.Tensor:
    """`x` rotated forwards or backwards, with its axes in the same order in memory."""
    order = [*sorted(range(x.ndim - 1), key=x.stride, reverse=True), x.ndim - 1]
    first, second = x.permute(order).chunk(2, -1)
    first_cos, second_cos, first_sin, second_sin = (
        table[(None,) * (x.ndim - table.ndim)].permute(order) for table in tables
    )
    halves = [
        torch.addcmul(first * first_cos, second, first_sin, value=-sign).to(kind),
        torch.addcmul(second * second_cos, first, second_sin, value=sign).to(kind),
    ]
    return torch.cat(halves, -1).permute([order.index(axis) for axis in range(x.ndim)])


def fuse_rotations(flow: UseDef) -> Iterator[Fusion]:
    """Rotations of the first half of the last axis against the second."""
    attended = _attended(flow)
    for operation in flow.operations:
        if not is_call(operation, "add", "cat"):
            continue
        result = Value(operation.outputs[0])
        for x, cos, sin in (*_as_sum(flow, result), *_as_halves(flow, result)):
            shape, kind = flow.values[result].shape, dtype(flow, result)
            widths = shape[-1:] if operation.name == "add" else (shape[-1] // 2,)
            if (
                flow.values[x].shape == shape
                and flow.values[cos].shape[-1:] == flow.values[sin].shape[-1:] == widths
                and dtype(flow, cos) == dtype(flow, sin) == kind
                and dtype(flow, x).is_floating_point
            ):
                rotation = Rotation(attended.get(result, kind), result in attended)
                yield Fusion(operation, rotation, [x, cos, sin])
                break


def _attended(flow: UseDef) -> dict[int, torch.dtype]:
    """The values whose only use is in attention, with the type that it takes them in."""
    attended: dict[int, torch.dtype] = {}
    for operation in (each for each in flow.operations if is_call(each, ATTENTION)):
        for operand in grouped_operands(flow, operation):
            reader = flow.only_reader(operand)
            while reader and reader is not operation:  # those that repeat its heads
                reader = flow.only_reader(reader.outputs[0])
            casts, kind = operation.payload.casts, dtype(flow, operand)
            if reader:
                is_cast = isinstance(casts, CastOperands) and kind == torch.float32
                attended[operand] = casts.dtype if is_cast else kind
    return attended


def _terms(flow: UseDef, value: Value, name: str) -> list[tuple[Any, Any]]:
    """The operands of a sum, in both orders, or of a difference."""
    given = made_by(flow, value, name)
    if given.get("alpha") != 1:
        return []
    terms = given["self"], given["other"]
    return [terms, terms[::-1]] if name == "add" else [terms]


def _joined(flow: UseDef, value: Value) -> Sequence[Value]:
    """The two tensors that `value` joins along its last axis."""
    given = made_by(flow, value, "cat")
    is_pair = given and len(given["tensors"]) == 2 and is_last_axis(flow, value, given["dim"])
    return given["tensors"] if is_pair else ()


def _whole(flow: UseDef, first: Any, second: Any) -> Value | None:
    """The tensor whose last axis these are the two halves of."""
    split = made_by(flow, first, "chunk", "split", "split_with_sizes")
    slices = [made_by(flow, each, "slice") for each in (first, second)]
    cuts = slices if all(slices) else [split]
    if not cuts[0] or any(cut["self"] != cuts[0]["self"] for cut in cuts):
        return None
    whole: Value = cuts[0]["self"]
    width = flow.values[whole].shape[-1]
    if width % 2 or not all(is_last_axis(flow, whole, cut["dim"]) for cut in cuts):
        return None
    if split:
        is_halved = flow.makers[first].outputs == (first, second)
        return whole if is_halved and flow.values[first] == flow.values[second] else None
    taken = [range(width)[cut["start"] : cut["end"] : cut["step"]] for cut in cuts]
    return whole if taken == [range(width // 2), range(width // 2, width)] else None


def _as_sum(flow: UseDef, value: Value) -> Iterator[tuple[Value, Value, Value]]:
    """`x * cos + cat([-second, first]) * sin`."""
    for straight, crossed in _terms(flow, value, "add"):
        for swapped, sin in factors(flow, crossed):
            if halves := _joined(flow, swapped):
                whole = _whole(flow, halves[1], made_by(flow, halves[0], "neg").get("self"))
                yield from ((x, cos, sin) for x, cos in factors(flow, straight) if x == whole)


def _as_halves(flow: UseDef, value: Value) -> Iterator[tuple[Value, Value, Value]]:
    """`cat([first * cos - second * sin, second * cos + first * sin])`."""
    if not (halves := _joined(flow, value)):
        return
    for straight, crossed in _terms(flow, halves[0], "sub"):
        for first, cos in factors(flow, straight):
            for second, sin in factors(flow, crossed):
                whole = _whole(flow, first, second)
                if whole is not None and any(
                    (second, cos) in factors(flow, one) and (first, sin) in factors(flow, other)
                    for one, other in _terms(flow, halves[1], "add")
                ):
                    yield whole, cos, sin
