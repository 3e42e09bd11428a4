"""Work that treats each picked position on its own, and so can be done at all positions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from piper.frontends.batch_axis.steps import Join, Lookup, Map, Reshape, RowProgram, Slice, Step
from piper.frontends.pytorch.capture.arguments import Arguments, leaves_of
from piper.frontends.pytorch.capture.functionalize import Traced
from piper.frontends.pytorch.capture.masking.masker import Masker
from piper.frontends.pytorch.capture.masking.values import (
    PickedPositions,
    Selected,
    SelectedBySample,
    Unmaskable,
    varying_axes,
)
from piper.frontends.pytorch.capture.rewrites import record
from piper.frontends.pytorch.ops.calls import nested
from piper.frontends.util import torch_internals

aten = torch.ops.aten

RESHAPES = {
    "flatten", "ravel", "reshape", "reshape_as", "squeeze", "unflatten", "unsqueeze", "view", "view_as",
}  # fmt: skip
_OVERWRITING = {"copy", "fill", "zero"}
_DIVISIONS = {"div", "floor_divide", "fmod", "remainder"}


def at_all_positions(masker: Masker, op: Any, arguments: Arguments) -> Any:
    """Records a call on dense tensors, if that keeps the positions apart.

    A weight's gradient is a sum over all positions, to which the others must add exactly 0. So where such
    an operand joins in, they are given finite values, and their cotangents are stopped.
    """
    recorder, name = masker.recorder, torch_internals.name(op)
    operands: list[Selected] = leaves_of(arguments, Selected)
    selection = masker.shared_selection(operands, name)
    has_weights = any(each.fake.is_floating_point() for each in leaves_of(arguments, Traced))
    takes_anything = op.is_view or torch.Tag.pointwise in op.tags
    axes: dict[int, int] = {}

    def dense(argument: Any) -> Any:
        if not isinstance(argument, Selected):
            return argument
        if name in _DIVISIONS and not argument.coordinates and argument is not operands[0]:
            tensor = masker.fill(argument, 1)
        elif takes_anything and (op.is_view or not has_weights):
            tensor = argument.dense
        else:
            tensor = masker.fill(argument)
        axes[recorder.read(tensor)] = argument.axis
        return tensor

    given = nested(dense, arguments)
    start = len(recorder.tape.operations)
    try:
        results = record(recorder, op, given, None)
    except (RuntimeError, ValueError) as error:  # its other operands do not fit all positions
        raise _mixing(name) from error
    _follow(masker, start, axes, name)

    def selected(result: Traced | None) -> Selected | None:
        if result is None:
            return None
        if result.value not in axes:
            raise _mixing(name)
        made = Selected(result, axes[result.value], selection)
        if has_weights and not op.is_view and result.fake.is_floating_point():
            return masker.guarded(made)
        return made

    if any(each.random for each in recorder.tape.operations[start:]):
        recorder.draws_otherwise = True  # for all positions
    return nested(selected, results)


def _mixing(name: str) -> Unmaskable:
    return Unmaskable(
        f"{name} works across the entries that a mask has picked, whose number depends on the data"
    )


def _follow(masker: Masker, start: int, axes: dict[int, int], name: str) -> None:
    """Adds to `axes` where the positions lie in the results of the operations from `start` on."""
    tape = masker.recorder.tape
    program = RowProgram(tape)
    for operation in tape.operations[start:]:
        masker.describe(operation, program)
        if (name.endswith("_like") or name in _OVERWRITING) and operation.inputs[0] in axes:
            axes[operation.outputs[0]] = axes[operation.inputs[0]]  # it takes only the shape
    for step in program.steps:
        if not axes.keys().isdisjoint(step.inputs):
            found = _axes_after(step, axes, program.shapes)
            if found is None:
                raise _mixing(name)
            axes.update(zip(step.outputs, found, strict=True))


def _axes_after(
    step: Step, axes: Mapping[int, int], shapes: Mapping[int, Sequence[int]]
) -> list[int] | None:
    """The axis of the positions in each of a step's results, or None if it does not keep them apart."""
    rule = step.rule.labels if isinstance(step.rule, Lookup) else step.rule
    first = next(value for value in step.inputs if value in axes)
    axis, shape = axes[first], shapes[first]
    match rule:
        case Map():
            label = rule.inputs[step.inputs.index(first)][axis]
            for value, labels in zip(step.inputs, rule.inputs, strict=True):
                if value in axes and labels[axes[value]] != label:
                    return None
                if value not in axes and label in labels and shapes[value][labels.index(label)] > 1:
                    return None
            if label is None or label in rule.normalises:
                return None
            kept = [labels.index(label) for labels in rule.outputs if label in labels]
            return kept if len(kept) == len(rule.outputs) else None
        case Slice() if all(spans[axis] == range(shape[axis]) for spans in rule.outputs):
            return [sum(isinstance(each, range) for each in spans[:axis]) for spans in rule.outputs]
        case Join() if all(axes.get(value) == axis for value in step.inputs):
            if rule.stacks or rule.axis != axis:
                return [axis + (rule.stacks and rule.axis <= axis)]
        case Reshape():
            after, before = shapes[step.outputs[0]], math.prod(shape[:axis])
            fits = (at for at, size in enumerate(after) if size == shape[axis])
            return [at for at in fits if math.prod(after[:at]) == before][:1] or None
    return None


def reshaped(masker: Masker, x: Selected, result: torch.Tensor) -> Selected | SelectedBySample:
    """A reshape, which may merge the positions with the axes after them, or undo that."""
    shape, selection, varying = x.dense.fake.shape, x.selection, varying_axes(result)
    if len(varying) == 1:
        [axis] = varying
        before, after = list(result.shape[:axis]), list(result.shape[axis + 1 :])
        size, rest = divmod(math.prod(shape[x.axis :]), math.prod(after))
        if math.prod(before) == math.prod(shape[: x.axis]):
            if not rest and size % selection.mask.fake.numel() == 0:
                dense = masker.reshape(x.dense, [*before, size, *after])
                if size == selection.size:
                    return replace(x, dense=dense, axis=axis)
                return Selected(dense, axis, PickedPositions(selection.mask, (size,)))
        elif (x.axis, before, after) == (0, [selection.shape[0]], list(shape[1:])):
            return SelectedBySample(x)
    raise Unmaskable(
        "A reshape regroups the entries that a mask has picked, whose number depends on the data"
    )


def joined(masker: Masker, tensors: Sequence[Selected | Traced], axis: int) -> Selected:
    """`cat` along the positions, which joins the masks too."""
    parts, masks = [], []
    for each in tensors:
        if isinstance(each, Traced):
            parts.append(each)
            masks.append(masker.make(aten.ones.default, [each.fake.shape[axis]], dtype=torch.bool))
        elif each.axis == axis:
            parts.append(each.dense)
            masks.append(masker.mask(each.selection, [each.selection.size]))
        else:
            raise _mixing("cat")
    selection = masker.selection(masker(aten.cat.default, masks))
    return Selected(masker(aten.cat.default, parts, axis), axis, selection)


def end_of_each_sample(masker: Masker, x: Selected, last: bool) -> Any:
    """`x.view(samples, -1, ...)[:, -1]`, as a classifier takes the last EOS token, or `[:, 0]`."""
    samples, rest = x.selection.shape[0], x.dense.fake.shape[1:]
    length = x.selection.size // samples
    mask = masker.mask(x.selection, [samples, length])
    counts = masker(aten.sum.dim_IntList, mask, [1])
    fewest, most = masker(aten.min.default, counts), masker(aten.max.default, counts)
    is_even = masker(aten.eq.Tensor, masker(aten.clamp_min.default, most, 1), fewest)
    masker.recorder.check(is_even, "The mask must pick as many entries in each sample, and some.")
    ranks = masker(aten.cumsum.default, mask, 1)
    wanted = masker(aten.unsqueeze.default, counts, 1) if last else 1
    places = masker(
        aten.sum.dim_IntList, masker(aten.lt.Tensor if last else aten.lt.Scalar, ranks, wanted), [1]
    )
    places = masker(aten.clamp_max.default, places, length - 1)
    table = masker.reshape(x.dense, [samples, length, *rest])
    return masker(aten.index.Tensor, table, [masker.make(aten.arange.default, samples), places])
