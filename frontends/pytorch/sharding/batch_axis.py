"""Describes PyTorch's operators as the steps through which the batch's axis is followed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from piper.frontends.batch_axis.steps import (
    Arange,
    Cotangent,
    CustomBackward,
    Fill,
    Grouped,
    Join,
    Map,
    Opaque,
    Reshape,
    RowProgram,
    Slice,
    Sort,
    Strided,
)
from piper.frontends.experts import ExpertLayer
from piper.frontends.pytorch.capture.functions import OwnBackward
from piper.frontends.pytorch.ops.calls import Call, Constant, ReadView, WriteView
from piper.frontends.pytorch.sharding import lookups, maps
from piper.frontends.pytorch.sharding.operands import Operands
from piper.frontends.tape import Operation

_RESHAPES = {
    "atleast_1d", "atleast_2d", "atleast_3d", "flatten", "ravel", "reshape", "reshape_as", "squeeze",
    "unflatten", "unsafe_view", "unsqueeze", "view", "view_as", "view_copy",
}  # fmt: skip
_SPLITS = {"chunk", "split", "split_with_sizes", "tensor_split", "unsafe_chunk", "unsafe_split"}
_JOINS = {"cat": None, "concat": None, "concatenate": None, "hstack": 1, "vstack": 0}
"""The operators that join, each with its axis where no argument gives it."""


def describe(operation: Operation, program: RowProgram) -> None:
    """Adds an operation's steps to `program`."""
    inputs, outputs = operation.inputs, operation.outputs
    payload = operation.payload
    match payload:
        case Constant():
            program.copy(program.literal(_as_numpy(payload.tensor)), outputs[0])
        case ReadView() | WriteView():
            base, view = payload.base, payload.view
            rule = Strided(base.stride, view.size, view.stride, view.offset - base.offset)
            program.add(rule, inputs, outputs)
        case ExpertLayer():
            program.add(Grouped(), inputs, outputs)
        case OwnBackward():
            given, results = inputs[: payload.inputs], inputs[payload.inputs :][: payload.outputs]
            program.add(CustomBackward(len(given)), [*given, *payload.on_tape, *results], outputs)
        case Call():
            call = Operands(operation, program)
            if not (_moves(call) or lookups.describe(call) or maps.describe(call)):
                program.add(Opaque(), operation.read, outputs)
        case _:
            program.add(Opaque(), inputs, outputs)


def _as_numpy(tensor: torch.Tensor) -> Any:
    is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
    return np.asarray((tensor.float() if is_narrow else tensor).resolve_conj().numpy())


def _moves(call: Operands) -> bool:
    """Adds the steps of an operator that only makes or moves elements, and says whether it is one."""
    name, program, outputs = call.name, call.program, call.outputs
    if name == "cotangent":
        program.add(Cotangent(), call.tensors, outputs)
    elif name in _RESHAPES and math.prod(call.shape()) == math.prod(call.result):
        if "dtype" in call.given:  # a view as another type
            call.map(self=call.labels, out=call.labels)
        else:
            call.add(Reshape(), "self")
    elif name in ("slice", "narrow", "select", "unbind", *_SPLITS):
        _slices(call)
    elif name in _JOINS or name == "stack":
        return _joins(call)
    elif name in ("repeat", "tile"):
        program.repeat(call.value("self"), outputs[0], interleaved=False)
    elif name == "repeat_interleave" and isinstance(call.given.get("repeats"), int):
        source = call.value("self")
        if call.given["dim"] is None:
            flat = program.value([math.prod(call.shape())])
            program.add(Reshape(), [source], [flat])
            source = flat
        program.repeat(source, outputs[0], interleaved=True)
    elif name in ("broadcast_tensors", "meshgrid"):
        _broadcasts(call)
    elif name == "arange":
        _arange(call)
    elif name in ("sort", "argsort") and len(call.shape()) == 1:
        counted = program.value(call.shape())
        program.add(Arange(), [], [counted])
        results = outputs if name == "sort" else [program.value(call.shape()), *outputs]
        program.add(Sort(0), [call.value("self"), counted], results)
    elif name == "masked_scatter" and _has_first_axis(call.shape("mask"), call.result):
        call.add(Fill(), "self", "mask", "source")
    elif name in ("grouped_mm", "_grouped_mm") and call.has("offs") and len(call.shape()) == 2:
        call.add(Grouped(), "self", "offs", "mat2")
    else:
        return False
    return True


def _has_first_axis(shape: Sequence[int], result: Sequence[int]) -> bool:
    return len(shape) == len(result) > 0 and shape[0] == result[0] > 0


def _slices(call: Operands) -> None:
    """Adds the step of an operator that takes parts of one axis."""
    shape, given = call.shape(), call.given
    axis = given["dim"] % len(shape)
    size, spans = shape[axis], list[range | int]()
    if call.name == "slice":
        spans = [range(size)[given["start"] : given["end"] : given["step"]]]
    elif call.name == "narrow":
        spans = [range(size)[given["start"] :][: given["length"]]]
    elif call.name == "select":
        spans = [given["index"] % size]
    elif call.name == "unbind":
        spans = list(range(size))
    else:
        ends = accumulate((call.program.shapes[each][axis] for each in call.outputs), initial=0)
        spans = [range(*pair) for pair in pairwise(ends)]
    whole: Sequence[range | int] = list(map(range, shape))
    rule = Slice(tuple((*whole[:axis], span, *whole[axis + 1 :]) for span in spans))
    starts = tuple(span if isinstance(span, int) else (span.start, span.step) for span in spans)
    call.program.add(rule, [call.value("self")], call.outputs, starts[:1])


def _joins(call: Operands) -> bool:
    program, rank = call.program, len(call.result)
    if call.name == "stack":
        program.add(Join(call.given["dim"] % rank, stacks=True), call.tensors, call.outputs)
        return True
    axis = call.given["dim"] % rank if _JOINS[call.name] is None else _JOINS[call.name]
    # It skips empty vectors, with which a cache starts.
    joined = [value for value in call.tensors if program.shapes[value] != (0,)] or call.tensors
    if any(len(program.shapes[value]) != rank for value in joined):
        return False
    program.add(Join(min(axis or 0, rank - 1)), joined, call.outputs)
    return True


def _broadcasts(call: Operands) -> None:
    program, axes = call.program, list(range(len(call.result)))
    if call.given.get("indexing") == "xy":
        axes[:2] = axes[1::-1]
    for position, (value, output) in enumerate(zip(call.tensors, call.outputs, strict=True)):
        rule = program.elementwise([value], [output], added=(0,))
        if call.name == "meshgrid":
            rule = replace(rule, inputs=((axes[position],) * len(program.shapes[value]),))
        program.add(rule, [value], [output])


def _arange(call: Operands) -> None:
    program, [output] = call.program, call.outputs
    start, step = call.given.get("start", 0), call.given.get("step", 1)
    if (start, step) == (0, 1):
        program.add(Arange(), [], [output])
        return
    counted = program.value(call.result)
    program.add(Arange(), [], [counted])
    inputs = [counted, program.literal(start), program.literal(step)]
    rule: Map = program.elementwise(inputs, [output], on_integers=_affine)
    program.add(rule, inputs, [output])


def _affine(positions: Any, start: Any, step: Any) -> Any:
    return start + step * positions
