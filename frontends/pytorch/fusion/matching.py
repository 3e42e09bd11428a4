"""Reads the calls of a tape, for the patterns beside this file."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from piper.frontends.partition.use_def import UseDef
from piper.frontends.pytorch.ops.calls import Call, Input, nested
from piper.frontends.tape import Operation
from piper.frontends.util.arrays import dtype_of

RESHAPES = (
    "alias",
    "contiguous",
    "flatten",
    "reshape",
    "squeeze",
    "unflatten",
    "unsqueeze",
)
CASTS = ("to", "type_as")


class Fusion(NamedTuple):
    """Another way to compute an operation's result. What only the old way needed is then never run."""

    replaced: Operation
    payload: Any
    inputs: Sequence[int]


class Value(int):
    """A value of the tape among a call's arguments, as opposed to a number."""


def is_call(operation: Operation | None, *names: str) -> bool:
    """Whether it calls one of these operators of torch's own, and autograd sees it."""
    if operation is None or not isinstance(call := operation.payload, Call):
        return False
    return operation.name in names and call.target.startswith("aten.") and call.grad


def arguments(operation: Operation) -> dict[str, Any]:
    """A call's arguments by name, with a `Value` for each tensor."""

    def bind(argument: Any) -> Any:
        if isinstance(argument, Input):
            return Value(operation.inputs[argument.position])
        return argument

    return nested(bind, operation.payload.arguments)  # type: ignore[no-any-return]


def is_number(argument: Any) -> bool:
    return type(argument) in (int, float)


def made_by(flow: UseDef, value: Any, *names: str) -> dict[str, Any]:
    """The arguments of the call that makes `value`, if it is one of these. Otherwise nothing."""
    maker = flow.makers.get(value) if isinstance(value, Value) else None
    return arguments(maker) if maker and is_call(maker, *names) else {}


def factors(flow: UseDef, value: Any) -> list[tuple[Value, Value]]:
    """If `value` is a product of two tensors: those, in both orders."""
    product = made_by(flow, value, "mul")
    if not isinstance(product.get("other"), Value):
        return []
    return [(product["self"], product["other"]), (product["other"], product["self"])]


def dtype(flow: UseDef, value: int) -> torch.dtype:
    return dtype_of(flow.values[value])


def is_last_axis(flow: UseDef, value: int, axis: int) -> bool:
    return axis in (-1, len(flow.values[value].shape) - 1)


def before_widening(flow: UseDef, value: Value) -> Value:
    """`value`, or what it is an exact copy of in the same floating type or a narrower one."""
    source = made_by(flow, value, *CASTS).get("self")
    if source is None or not dtype(flow, source).is_floating_point:
        return value
    given, made = dtype(flow, source), dtype(flow, value)
    is_exact = given == made or (made.is_floating_point and 2 <= given.itemsize < made.itemsize)
    return before_widening(flow, source) if is_exact else value
