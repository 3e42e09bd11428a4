"""Slices a fused matrix's result before its heads are set apart, where those do not divide together.

In `qkv.view(..., heads + 2, width).split([heads, 1, 1], -2)` no device can have half of the keys' one
head. It can have half of that head's columns.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from piper.frontends.tape import Operation, Tape
from piper.frontends.tensor_parallel.axes import Axes
from piper.frontends.tensor_parallel.general_rules import GeneralRules
from piper.frontends.tensor_parallel.sharded_op import ShardedOp


def slice_first(
    operation: Operation,
    axes: Axes,
    makers: Mapping[int, ShardedOp],
    rules: GeneralRules,
    tape: Tape,
) -> list[int] | None:
    """Adds a slice of the heads as one of the columns and the steps since, and returns its results.

    None if the heads come from no such reshape. `makers` has the step that makes each cut value.
    """
    steps = _since_reshape(operation.inputs[0], makers, tape)
    if not steps or any(part.step > 1 for part in axes.parts):
        return None
    reshape, results = steps[0], []
    width = sum(reshape.cut.sections) // sum(reshape.results[0].sections)
    for part in axes.parts:
        columns = range(part.start * width, part.stop * width)
        value = rules.arrays(operation, tape).slice(reshape.inputs[0], reshape.cut.axis, columns)
        for step in steps:
            shape = list(tape.values[step.outputs[0]].shape)
            shape[step.results[0].axis] = len(part)
            output = tape.value(replace(tape.values[step.outputs[0]], shape=tuple(shape)))
            again = replace(step.operation, inputs=(value,), outputs=(output,), tags=operation.tags)
            if not (made := rules.resize(again, tape)):
                return None
            [value] = made
        results.append(value)
    return results


def _since_reshape(value: int, makers: Mapping[int, ShardedOp], tape: Tape) -> list[ShardedOp]:
    """The reshape that has split the cut axis into heads, and the views from there to `value`."""
    steps: list[ShardedOp] = []
    while (step := makers.get(value)) and len(step.inputs) == len(step.outputs) == 1:
        steps.insert(0, step)
        [value], before, after = step.inputs, step.cut, step.results[0]
        if step.axes.kind == "reshape" and sum(before.sections) > sum(after.sections):
            old, new = (tape.values[each].shape for each in (value, step.outputs[0]))
            is_split = math.prod(old[: before.axis]) == math.prod(new[: after.axis])
            return steps if is_split and sum(before.sections) % sum(after.sections) == 0 else []
        if not step.operation.rearranges or before.sections != after.sections:
            break
    return []
