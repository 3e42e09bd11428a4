"""Python numbers that were taken from tensors, as by `item()` or `x[mask].numel()`, as 0-d tensors."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from piper.frontends.pytorch.capture import export_internals
from piper.frontends.pytorch.capture.arguments import Arguments
from piper.frontends.pytorch.capture.functionalize import Traced
from piper.frontends.pytorch.capture.masking.masker import Masker
from piper.frontends.pytorch.capture.masking.values import DataNumber, Selected, Unmaskable
from piper.frontends.util import torch_internals

aten = torch.ops.aten

_ARITHMETIC = {
    operator.add: aten.add.Tensor, operator.sub: aten.sub.Tensor, operator.mul: aten.mul.Tensor,
    operator.truediv: aten.div.Tensor, operator.floordiv: aten.floor_divide.default,
    operator.mod: aten.remainder.Tensor, operator.pow: aten.pow.Tensor_Tensor,
    operator.neg: aten.neg.default, operator.abs: aten.abs.default, operator.eq: aten.eq.Tensor,
    operator.ne: aten.ne.Tensor, operator.lt: aten.lt.Tensor, operator.le: aten.le.Tensor,
    operator.gt: aten.gt.Tensor, operator.ge: aten.ge.Tensor, operator.and_: aten.bitwise_and.Tensor,
    operator.or_: aten.bitwise_or.Tensor, torch.sym_not: aten.logical_not.default,
    torch.sym_max: aten.maximum.default, torch.sym_min: aten.minimum.default,
    torch.sym_float: aten.alias.default, torch.sym_ite: aten.where.self, math.floor: aten.floor.default,
    math.ceil: aten.ceil.default, math.trunc: aten.trunc.default,
}  # fmt: skip
_TYPES: dict[type, torch.dtype] = {
    **dict.fromkeys((bool, torch.SymBool), torch.bool),
    **dict.fromkeys((int, torch.SymInt), torch.int64),
    **dict.fromkeys((float, torch.SymFloat), torch.float64),
}


def taken_from(masker: Masker, tensor: Traced, result: Any) -> DataNumber:
    """`tensor.item()`."""
    now = masker.snapshot(masker.recorder.read(tensor))

    def record() -> Any:
        scalar = masker.reshape(masker(aten.detach.default, now), ())
        return masker.cast(scalar, _TYPES[type(result)])

    return DataNumber(record)


def size_of(masker: Masker, selected: Selected, axis: int | None) -> DataNumber | int:
    """The size of one axis or, with None, the number of elements."""
    shape, selection = selected.dense.fake.shape, selected.selection
    if axis is not None and axis % len(shape) != selected.axis:
        return int(shape[axis])
    times = math.prod(shape) // selection.size if axis is None else 1
    return DataNumber(lambda: masker.count(selection, times), selection if times == 1 else None)


def computed(masker: Masker, function: Any, operands: Sequence[Any], result: Any) -> DataNumber:
    """Python's arithmetic on such numbers."""
    if function not in _ARITHMETIC or type(result) not in _TYPES:
        raise Unmaskable(
            f"Python computes {function.__name__} of a number that depends on the data",
            "Keep the number in a tensor, and use torch's own function.",
        )
    dtype = _TYPES[type(result)]

    def tensor(operand: Any) -> Any:
        if not isinstance(operand, DataNumber):
            return masker.make(aten.scalar_tensor.default, operand, dtype=_TYPES[type(operand)])
        return masker.cast(operand.tensor(), dtype) if dtype.is_floating_point else operand.tensor()

    return DataNumber(
        lambda: masker.cast(masker(_ARITHMETIC[function], *map(tensor, operands)), dtype)
    )


def with_tensors(
    masker: Masker, op: Any, arguments: Arguments, result: Any
) -> tuple[Any, Arguments]:
    """A call that takes such numbers as values, rewritten to take 0-d tensors."""
    name = torch_internals.name(op)
    given: Arguments = {
        k: v.tensor() if isinstance(v, DataNumber) else v for k, v in arguments.items()
    }
    numbers = {key for key, each in arguments.items() if isinstance(each, DataNumber)}
    if name in ("scalar_tensor", "full", "full_like", "new_full") and numbers & {"s", "fill_value"}:
        filler = masker.cast(given[numbers.pop()], result.dtype)
        return aten.repeat.default, {"self": filler, "repeats": list(result.shape)}
    if name == "select" and numbers == {"index"}:
        axis = given["dim"] % given["self"].fake.ndim if isinstance(given["self"], Traced) else 0
        return aten.index.Tensor, {
            "self": given["self"],
            "indices": [*[None] * axis, given["index"]],
        }
    if name == "rsub" and numbers == {"other"}:
        return aten.sub.Tensor, given | {"self": given["other"], "other": given["self"]}
    for overload in ("Tensor", "Tensor_Tensor", "Tensor_mode", "self") if numbers else ():
        twin = getattr(op.overloadpacket, overload, None)
        takes = export_internals.tensor_arguments(twin) if twin else ()
        if twin and numbers <= {*takes} and {*torch_internals.argument_names(twin)} == {*given}:
            for key in (key for key in takes if type(given[key]) in _TYPES):
                dtype = _TYPES[type(given[key])]
                given[key] = masker.make(aten.scalar_tensor.default, given[key], dtype=dtype)
            return twin, given
    raise Unmaskable(f"The result of {name or op}, or its shape, depends on a number from the data")
