"""The steps that all masked operators are made of: selecting, filling and counting."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from piper.frontends.batch_axis.steps import RowProgram
from piper.frontends.pytorch.capture.functionalize import Recorder, Traced
from piper.frontends.pytorch.capture.masking.values import PickedPositions, Selected, Unmaskable
from piper.frontends.pytorch.ops.calls import Call
from piper.frontends.tape import Operation
from piper.frontends.util import torch_internals
from piper.frontends.util.arrays import dtype_of

aten = torch.ops.aten
Describe = Callable[[Operation, RowProgram], None]

_KEEPING_ORDER = {
    "alias", "clone", "contiguous", "detach", "flatten", "reshape", "squeeze", "to", "unsqueeze",
}  # fmt: skip


class _Fill(NamedTuple):
    """One call of `Masker.fill`."""

    original: Traced
    selection: PickedPositions
    filler: Any
    grad: bool


class Masker:
    """Writes the operators that stand for boolean indexing. Calling it records one operator."""

    def __init__(self, recorder: Recorder, describe: Describe, like: Any) -> None:
        """`describe` tells what an operation does with each axis. `like` is a tensor of the export."""
        self.recorder, self.describe, self._like = recorder, describe, like
        self._fills: dict[int, _Fill] = {}
        """By the values that they have given."""

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        return self.recorder.apply(op, *args, **kwargs)

    def make(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """Records an operator that takes no tensor."""
        kwargs["device"] = kwargs.get("device") or self._like.device
        with self._like.fake_mode:
            result = op(*args, **kwargs)
        return self.recorder.call(op, torch_internals.arguments(op, args, kwargs), result)

    def snapshot(self, value: int) -> Traced:
        """A value of the tape as a tensor of its own, which no later change in place reaches."""
        array = self.recorder.tape.values[value]
        with self._like.fake_mode:
            fake = torch.empty(array.shape, dtype=dtype_of(array), device=self._like.device)
        return self.recorder.root(value, fake)

    def reshape(self, tensor: Traced, shape: Sequence[int]) -> Any:
        is_same = tuple(tensor.fake.shape) == tuple(shape)
        return tensor if is_same else self(aten.reshape.default, tensor, list(shape))

    def expand(self, tensor: Traced, shape: Sequence[int]) -> Any:
        is_same = tuple(tensor.fake.shape) == tuple(shape)
        return tensor if is_same else self(aten.expand.default, tensor, list(shape))

    def cast(self, tensor: Traced, dtype: torch.dtype) -> Any:
        return tensor if tensor.fake.dtype == dtype else self(aten.to.dtype, tensor, dtype)

    def selection(self, mask: Traced) -> PickedPositions:
        """The positions at which `mask` is not zero."""
        value, values = self.recorder.read(self.cast(mask, torch.bool)), self.recorder.tape.values
        while (maker := self._maker(value)) and isinstance(maker.payload, Call) and maker.inputs:
            before, after = values[maker.inputs[0]], values[value]
            if maker.name in ("expand", "expand_as"):
                is_plain = _repeats_last_axes(before.shape, after.shape)
            else:
                is_plain = maker.name in _KEEPING_ORDER
            if not is_plain or before.dtype != "bool":
                break
            value = maker.inputs[0]
        return PickedPositions(self.snapshot(value), tuple(mask.fake.shape))

    def mask(self, selection: PickedPositions, shape: Sequence[int]) -> Any:
        """Whether each position is picked, in this shape."""
        mask = selection.mask
        if selection.repeats > 1:
            column = self(aten.unsqueeze.default, mask, -1)
            mask = self(aten.expand.default, column, [*mask.fake.shape, selection.repeats])
        return self.reshape(mask, shape)

    def count(self, selection: PickedPositions, times: int = 1) -> Any:
        """The number of positions that are picked, so many times."""
        count, factor = self(aten.sum.default, selection.mask), selection.repeats * times
        return count if factor == 1 else self(aten.mul.Tensor, count, factor)

    def picked_first(self, mask: Traced) -> Any:
        """Indices along the last axis: those of the picked positions in order, and then the others."""
        dropped = self.cast(self(aten.logical_not.default, mask), torch.uint8)
        return self(aten.argsort.stable, dropped, stable=True, dim=-1)

    def fill(self, selected: Selected, filler: Any = None) -> Traced:
        """The dense tensor with `filler` where nothing is picked. No gradient passes there, not even NaN.

        The usual filler is one that any operator takes: 1 for a float, and 0 for an index.
        """
        dense, shape = selected.dense, selected.dense.fake.shape
        filler = int(dense.fake.is_floating_point()) if filler is None else filler
        selection, grad = selected.selection, self.recorder.grad
        earlier = self._fills.get(self.recorder.read(dense))
        if earlier and (earlier.selection, earlier.grad) == (selection, grad):
            if earlier.filler == filler:
                return dense
            dense = earlier.original  # one pass does for both
        column = [shape[selected.axis], *[1] * (len(shape) - selected.axis - 1)]
        dropped = self(aten.logical_not.default, self.mask(selection, column))
        filled: Traced = self(aten.masked_fill.Scalar, dense, dropped, filler)
        self._fills[filled.value] = _Fill(self.snapshot(dense.value), selection, filler, grad)
        return filled

    def guarded(self, selected: Selected) -> Selected:
        """The same in new memory, and safe from the gradients of the entries that are not picked."""
        filled = self.fill(selected)
        if filled is selected.dense:
            filled = self(aten.clone.default, filled)
        return replace(selected, dense=filled)

    def are_same(self, first: PickedPositions, second: PickedPositions) -> bool:
        """Whether they pick the same positions, as far as the way that their masks were made tells."""
        if (first.size, first.repeats) != (second.size, second.repeats):
            return False
        pending, seen = [(first.mask.value, second.mask.value)], set[tuple[int, int]]()
        while pending:
            pair = pending.pop()
            if pair[0] == pair[1] or pair in seen:
                continue
            seen.add(pair)
            ours, theirs = map(self._maker, pair)
            if not ours or not theirs or ours.random or repr(ours.payload) != repr(theirs.payload):
                return False
            if ours.outputs.index(pair[0]) != theirs.outputs.index(pair[1]):
                return False
            pending += zip(ours.inputs, theirs.inputs, strict=True)
        return True

    def shared_selection(self, operands: Sequence[Selected], name: str) -> PickedPositions:
        """The positions of all `operands`. Masks that were made in other ways are compared by the host."""
        first, early = operands[0].selection, self.recorder.tape.meta.known_early
        for other in (each.selection for each in operands[1:]):
            if self.are_same(first, other):
                continue
            if first.size != other.size or not {first.mask.value, other.mask.value} <= early:
                raise Unmaskable(
                    f"{name} pairs up entries that different masks have picked",
                    "If the masks are equal, index both tensors with one of them.",
                )
            masks = (self.mask(each, [first.size]) for each in (first, other))
            self.recorder.check(
                self(aten.all.default, self(aten.eq.Tensor, *masks)),
                f"The operands of {name} must be picked by equal masks.",
            )
        return first

    def _maker(self, value: int) -> Operation | None:
        operations = reversed(self.recorder.tape.operations)
        return next((each for each in operations if value in each.outputs), None)


def _repeats_last_axes(before: Sequence[int], after: Sequence[int]) -> bool:
    """Whether `expand` between these shapes puts the copies of each element side by side."""
    padded = (*[1] * (len(after) - len(before)), *before)
    grown = [axis for axis, size in enumerate(after) if size != padded[axis]]
    return not grown or math.prod(padded[grown[0] :]) == 1
