"""Rewrites PyTorch operations for a share of the rows or the tokens."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from piper.frontends.partition.division_rules import FusedAttention
from piper.frontends.partition.use_def import UseDef
from piper.frontends.pytorch.fusion.attention import grouped_operands
from piper.frontends.pytorch.fusion.matching import arguments
from piper.frontends.pytorch.ops.calls import Call, Constant, Input
from piper.frontends.pytorch.sharding.assignments import as_pure
from piper.frontends.pytorch.sharding.axes import MOMENTS, RESHAPES
from piper.frontends.pytorch.sharding.decompositions import centred_of, moments
from piper.frontends.pytorch.sharding.writer import Writer
from piper.frontends.tape import Operation, Tape
from piper.frontends.util import torch_internals
from piper.frontends.util.arrays import dtype_of
from piper.ir.regions import Array

aten = torch.ops.aten
_RESHAPES = (*RESHAPES, "reshape_as", "view_as")
_EXPANDS = ("broadcast_to", "expand", "expand_as")
_MEAN = 1  # torch's number for that reduction of a loss


class TorchArrays:
    """The `Arrays` of PyTorch."""

    def __init__(self, like: Operation, tape: Tape) -> None:
        self._like, self._tape, self._writer = like, tape, Writer(like, tape, grad=True)

    def _call(self, op: Any, value: int, *args: Any, **kwargs: Any) -> int:
        return int(self._writer(op, self._writer.value(value), *args, **kwargs).value)

    def _tensor(self, value: int) -> Any:
        return self._writer.value(value)

    def zeros(self, array: Array) -> int:
        zero, like = self._tape.value(replace(array, shape=())), self._like
        payload = Constant(torch.zeros((), dtype=dtype_of(array)))
        self._tape.add(Operation("constant", (), (zero,), payload, like.tags, like.source))
        return self._call(aten.expand.default, zero, list(array.shape))

    def reshape(self, value: int, shape: Sequence[int]) -> int:
        return self._call(aten.reshape.default, value, list(shape))

    def transpose(self, value: int, order: Sequence[int]) -> int:
        return self._call(aten.permute.default, value, list(order))

    def cast(self, value: int, dtype: str) -> int:
        return self._call(aten.to.dtype, value, getattr(torch, dtype))

    def slice(self, value: int, axis: int, part: range) -> int:
        return self._call(aten.slice.Tensor, value, axis, part.start, part.stop)

    def concatenate(self, values: Sequence[int], axis: int) -> int:
        return int(self._writer(aten.cat.default, list(map(self._tensor, values)), axis).value)

    def take(self, value: int, axis: int, indices: int) -> int:
        return self._call(aten.index_select.default, value, axis, self._tensor(indices))

    def put(self, value: int, axis: int, indices: int, size: int) -> int:
        shape = list(self._tape.values[value].shape)
        shape[axis] = size
        zeros = self._call(aten.new_zeros.default, value, shape)
        return self._call(
            aten.index_add.default, zeros, axis, self._tensor(indices), self._tensor(value)
        )

    def add(self, first: int, second: int) -> int:
        return self._call(aten.add.Tensor, first, self._tensor(second))

    def scale(self, value: int, factor: float) -> int:
        return self._call(aten.mul.Tensor, value, factor)

    def keep(self, value: int, flags: int) -> int:
        dropped = self._call(aten.eq.Scalar, flags, 0)
        return self._call(aten.masked_fill.Scalar, value, self._tensor(dropped), 0)

    def scale_gradient(self, value: int, factor: float) -> int:
        fixed = self._call(aten.detach.default, value)
        return self.add(
            fixed, self.scale(self._call(aten.sub.Tensor, value, self._tensor(fixed)), factor)
        )

    def sort_rows(self, tokens: int, chosen: int, experts: int) -> tuple[int, int, int]:
        values = self._tape.values
        keys = self.cast(chosen, "int16" if experts <= 2**15 else "int32")
        order = self._call(aten.argsort.stable, keys, stable=True)
        ones = self._tensor(self._call(aten.new_ones.default, chosen, [experts]))
        numbers = self._writer(aten.sub.Tensor, self._writer(aten.cumsum.default, ones, 0), 1)
        is_chosen = self._call(
            aten.eq.Tensor, self._call(aten.unsqueeze.default, chosen, 1), numbers
        )
        counts = self._call(aten.sum.dim_IntList, is_chosen, [0])
        choices = values[chosen].shape[0] // values[tokens].shape[0]
        rows = self.take(tokens, 0, self._call(aten.floor_divide.default, order, choices))
        return rows, counts, order

    def unsort_rows(self, rows: int, order: int) -> int:
        empty = self._call(aten.empty_like.default, rows)
        return self._call(
            aten.index_copy.default, empty, 0, self._tensor(order), self._tensor(rows)
        )


class TorchDivisionRules:
    """The `DivisionRules` of PyTorch's operators."""

    arrays = TorchArrays

    def resize(self, operation: Operation, tape: Tape) -> Sequence[int] | None:
        call, name = operation.payload, operation.name
        if not isinstance(call, Call):
            return None
        inputs, outputs = (
            tuple(tape.values[v] for v in side) for side in (operation.inputs, operation.outputs)
        )
        shape, given = list(outputs[0].shape), dict(call.arguments)
        if name in _RESHAPES and "dtype" not in given:
            call = replace(call, target="aten.reshape.default")
            given = {"self": Input(0), "shape": shape}
        elif name in _EXPANDS:
            call = replace(call, target="aten.expand.default")
            given = {"self": Input(0), "size": shape, "implicit": False}
        elif name in ("repeat", "tile"):
            before = (1,) * (len(shape) - len(inputs[0].shape)) + inputs[0].shape
            call = replace(call, target="aten.repeat.default")
            repeats = [new // max(old, 1) for old, new in zip(before, shape, strict=True)]
            given = {"self": Input(0), "repeats": repeats}
        elif name == "repeat_interleave":
            given["output_size"] = None
        elif isinstance(given.get("size"), list):
            given["size"] = shape
        call = replace(call, arguments=given)
        if not _gives(_ByText(call), inputs, outputs):
            return None
        tape.add(operation.with_fields(payload=call))
        return operation.outputs

    def simplify(self, operation: Operation, tape: Tape) -> Sequence[int] | None:
        """Writes statistics as means, of which parts can be put together, and assignments as slices."""
        if (result := as_pure(operation, tape)) is not None:
            return [result]
        if not isinstance(operation.payload, Call):
            return None
        call = Writer(operation, tape)
        given = call.given
        if operation.name == "batch_norm" and given["training"]:
            results = [_batch_norm(call, given)]
        elif operation.name in MOMENTS:
            results = moments(call, operation.name, given)
        elif given.get("reduction") == _MEAN and operation.name != "ctc_loss":
            losses = call(operation.payload.op, **given | {"reduction": 0}, casting=True)
            results = [call(aten.mean.default, losses)]
        else:
            return None
        return call.as_outputs(results)

    def attention(self, operation: Operation, flow: UseDef) -> FusedAttention | None:
        if operation.role != "attention" or not isinstance(operation.payload, Call):
            return None
        given, operands = arguments(operation), grouped_operands(flow, operation)
        shapes = [flow.values[value].shape for value in operands]
        if any(len(shape) != 4 or shape[0] != shapes[0][0] for shape in shapes):
            return None
        if shapes[1][1] != shapes[2][1] or shapes[0][1] % shapes[1][1]:
            return None
        scale = shapes[0][-1] ** -0.5 if given["scale"] is None else given["scale"]
        mask = None if given["attn_mask"] is None else int(given["attn_mask"])
        queries, keys, values = map(int, operands)
        return FusedAttention(
            queries, keys, values, mask, given["is_causal"], scale, given["dropout_p"]
        )


class _ByText(str):
    """A call as the key of a cache."""

    call: Call

    def __new__(cls, call: Call) -> "_ByText":
        key = super().__new__(cls, repr(call))
        key.call = call
        return key


@functools.lru_cache(maxsize=4096)
def _gives(key: _ByText, inputs: tuple[Array, ...], outputs: tuple[Array, ...]) -> bool:
    """Whether the call has results of these shapes. It has not if its arguments hold an old size."""
    try:
        with torch_internals.fake_mode():
            fakes = [torch.empty(array.shape, dtype=dtype_of(array)) for array in inputs]
            results = key.call.run(fakes, torch.device("cpu"))
    except (RuntimeError, IndexError, ValueError):
        return False
    return [tuple(result.shape) for result in results] == [array.shape for array in outputs]


def _batch_norm(call: Writer, given: dict[str, Any]) -> Any:
    rank = given["input"].fake.ndim
    centred, mean, variance = centred_of(call, given["input"], [0, *range(2, rank)])
    factor = call(aten.rsqrt.default, call(aten.add.Tensor, variance, given["eps"]))
    result = call(aten.mul.Tensor, centred, factor)
    for op, name in ((aten.mul.Tensor, "weight"), (aten.add.Tensor, "bias")):
        if given[name] is not None:
            result = call(
                op, result, call(aten.reshape.default, given[name], list(mean.fake.shape))
            )
    return result
