"""Rewrites an assignment to a slice, such as `x[..., :n] = y`, as operators that name their axes.

On the tape it is a change in place and views by strides, which hold for one shape only.
"""

from typing import Any

import torch

from piper.frontends.pytorch.ops.calls import Call, Layout, ReadView, WriteView
from piper.frontends.pytorch.sharding.writer import Writer
from piper.frontends.tape import Operation, Tape

aten = torch.ops.aten
Window = tuple[int, int, int, int]
"""The axis, the start, the stop and the step of a slice."""


def as_pure(operation: Operation, tape: Tape) -> int | None:
    """Adds those operators and returns their result. None if `operation` is no such assignment."""
    payload = operation.payload
    if isinstance(payload, Call) and operation.name in ("copy_", "fill_", "zero_") and payload.grad:
        return int(_overwritten(Writer(operation, tape)).value)
    if not isinstance(payload, ReadView | WriteView) or not payload.grad:
        return None
    if not (windows := _windows(payload.base, payload.view)):
        return None
    call = Writer(operation, tape)
    nested = [call.value(operation.inputs[0])]
    for window in windows if isinstance(payload, ReadView) else windows[:-1]:
        nested.append(call(aten.slice.Tensor, nested[-1], *window))
    if isinstance(payload, ReadView):
        return int(nested[-1].value)
    result = call.value(operation.inputs[1])
    for outer, window in zip(reversed(nested), reversed(windows), strict=True):
        result = call(aten.slice_scatter.default, outer, result, *window)
    return int(result.value)


def _overwritten(call: Writer) -> Any:
    """What a tensor holds after a copy or a fill, whatever it held before."""
    given = call.given
    source = given.get("src", given.get("value", 0))
    if isinstance(source, int | float):
        return call(aten.full_like.default, given["self"], source)
    shape = list(given["self"].fake.shape)
    return call(aten.expand.default, call(aten.to.dtype, source, call.dtype), shape)


def _windows(base: Layout, view: Layout) -> list[Window] | None:
    """The slices that make `view` of `base`. None if it is some other view."""
    if len(view.size) != len(base.size) or 0 in (*base.stride, *view.stride, *view.size):
        return None
    windows, offset = [], view.offset - base.offset
    wide = (axis for axis, size in enumerate(base.size) if size > 1)
    for axis in sorted(wide, key=lambda axis: -base.stride[axis]):
        size, stride = view.size[axis], base.stride[axis]
        start, offset = divmod(offset, stride)
        step, rest = divmod(view.stride[axis], stride) if size > 1 else (1, 0)
        stop = start + (size - 1) * step + 1
        if rest or start < 0 or stop > base.size[axis]:
            return None
        if size < base.size[axis]:
            windows.append((axis, start, stop, step))
    fits = all(size <= whole for size, whole in zip(view.size, base.size, strict=True))
    return windows if fits and not offset else None
