"""Finds a head whose logits only go into a cross-entropy, and that only into a scalar."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from piper.frontends.partition import chunked_loss
from piper.frontends.partition.use_def import UseDef
from piper.frontends.pytorch.fusion.chunks import ChunkedCrossEntropy, ReductionStep, TokenSlice
from piper.frontends.pytorch.fusion.matching import (
    CASTS,
    RESHAPES,
    Fusion,
    Value,
    arguments,
    dtype,
    is_call,
    is_last_axis,
    is_number,
)
from piper.frontends.tape import Operation

_HEADS = {"linear": ("input", "weight"), "matmul": ("self", "other"), "mm": ("self", "mat2")}
_LOSSES = ("cross_entropy_loss", "nll_loss_nd", "nll_loss")
_LINEAR = (*RESHAPES, *CASTS, "div", "masked_fill", "mean", "neg", "slice", "sum", "transpose")
"""The operators that are linear in their first operand, but for a constant."""
_TYPES = (torch.bfloat16, torch.float32, torch.float64)
"""The types of logits that are chunked. In float16, gradients could overflow before they are scaled."""


@dataclass(frozen=True)
class LossCalls:
    """The calls from a head to the scalar that its loss ends in."""

    head: Operation
    rows: Sequence[TokenSlice]
    """What selects among the tokens' logits."""
    scaling: Sequence[Operation]
    """What changes each logit on its own."""
    loss: Operation
    reduction: Sequence[tuple[Operation, int]]
    """What leads from the tokens' losses to the scalar, each with the position of that operand."""

    @property
    def total(self) -> Operation:
        return self.reduction[-1][0]


def find_losses(flow: UseDef) -> Iterator[LossCalls]:
    for operation in flow.operations:
        if is_call(operation, *_HEADS) and (calls := _from_head(flow, operation)):
            yield calls


def fuse_losses(flow: UseDef) -> Iterator[Fusion]:
    """Heads and their losses, where those have enough tokens to be computed in chunks."""
    for calls in find_losses(flow):
        if fusion := _chunked(flow, calls):
            yield fusion


def _chunked(flow: UseDef, calls: LossCalls) -> Fusion | None:
    """One call in the place of `calls`, unless they have too few tokens to gain from chunks."""
    head, loss = arguments(calls.head), arguments(calls.loss)
    x, matrix = (head[name] for name in _HEADS[calls.head.name])
    tokens = flow.values[loss["target"]].size
    if not chunked_loss.is_worth_chunking(tokens, flow.values[x].shape[-1]):
        return None
    inputs: list[int] = [x, matrix, loss["target"]]

    def add_input(value: int | None) -> int | None:
        """Makes `value` one more input, if there is one, and returns its position."""
        if value is None:
            return None
        inputs.append(value)
        return len(inputs) - 1

    reduction = []
    for step, reduced in calls.reduction:
        others = [None if at == reduced else value for at, value in enumerate(step.inputs)]
        reduction.append(ReductionStep(step.payload, list(map(add_input, others))))
    payload = ChunkedCrossEntropy(
        chunk=chunked_loss.chunk_size(tokens),
        dtype=dtype(flow, calls.head.outputs[0]),
        is_transposed=calls.head.name != "linear",
        bias=add_input(head.get("bias")),
        rows=calls.rows,
        scaling=[operation.payload for operation in calls.scaling],
        class_weights=add_input(loss["weight"]),
        ignore_index=loss["ignore_index"],
        smoothing=loss.get("label_smoothing", 0.0),
        loss_dtype=dtype(flow, calls.loss.outputs[0]),
        reduction=reduction,
    )
    return Fusion(calls.total, payload, inputs)


def _from_head(flow: UseDef, head: Operation) -> LossCalls | None:
    """Follows a matmul's result to a loss and on to a scalar. None if any other call reads it."""
    given, value = arguments(head), head.outputs[0]
    x, matrix = (flow.values[given[name]] for name in _HEADS[head.name])
    if len(matrix.shape) != 2 or len(x.shape) < 2 or dtype(flow, value) not in _TYPES:
        return None
    classes = flow.values[value].shape[-1]
    if classes < chunked_loss.FEWEST_CLASSES:
        return None
    if given.get("bias") is not None and flow.values[given["bias"]].shape != (classes,):
        return None

    rows: list[TokenSlice] = []
    scaling: list[Operation] = []
    is_normalised, classes_are_second = False, False
    while (reader := flow.only_reader(value)) and not is_call(reader, *_LOSSES):
        if reader.inputs != (value,) or classes_are_second:
            return None
        [result, *_] = reader.outputs
        shape = flow.values[value].shape
        if is_call(reader, *RESHAPES) and flow.values[result].shape[-1:] == (classes,):
            pass
        elif is_call(reader, "slice") and not is_last_axis(flow, value, arguments(reader)["dim"]):
            rows.append(TokenSlice(shape[:-1], reader.payload))
        elif _moves_classes_second(reader, len(shape)):
            classes_are_second = True
        elif is_call(reader, "to") and dtype(flow, result) == dtype(flow, value):
            pass
        elif is_normalised:
            return None
        elif is_call(reader, "log_softmax") and is_last_axis(flow, value, arguments(reader)["dim"]):
            if flow.values[result].itemsize > max(4, flow.values[value].itemsize):
                return None
            is_normalised = True
        elif _changes_each_logit(reader) and dtype(flow, result) in _TYPES:
            scaling.append(reader)
        else:
            return None
        value = result
    if reader is None or (len(flow.values[value].shape) != 2 and not classes_are_second):
        return None
    if not _is_supported(flow, reader, value, is_normalised):
        return None
    if scaling and scaling[-1].name == "to":
        [before], [after] = scaling[-1].inputs, scaling[-1].outputs
        if flow.values[before].itemsize < flow.values[after].itemsize <= 4:
            scaling.pop()  # the softmax is taken in the loss's type in any case
    reduction = _reduction(flow, reader.outputs[0])
    return LossCalls(head, rows, scaling, reader, reduction) if reduction else None


def _moves_classes_second(operation: Operation, axes: int) -> bool:
    """Whether it turns [rows, tokens, classes] into what `cross_entropy` takes."""
    if axes != 3 or not is_call(operation, "transpose", "permute"):
        return False
    given = arguments(operation)
    if operation.name == "permute":
        return [axis % 3 for axis in given["dims"]] == [0, 2, 1]
    return {given["dim0"] % 3, given["dim1"] % 3} == {1, 2}


def _changes_each_logit(operation: Operation) -> bool:
    """Casts, and the steps of a temperature or a soft cap."""
    if is_call(operation, "mul", "div"):
        given = arguments(operation)
        return is_number(given["other"]) and not given.get("rounding_mode")
    return is_call(operation, "to", "tanh")


def _is_supported(flow: UseDef, loss: Operation, logits: int, is_normalised: bool) -> bool:
    given: dict[str, Any] = arguments(loss)
    return (
        given["self"] == logits
        and is_normalised == (loss.name != "cross_entropy_loss")
        and given["reduction"] == 0  # capture has spelled out any other
        and dtype(flow, given["target"]) == torch.int64
        and not (given.get("label_smoothing") and given["weight"] is not None)
    )


def _reduction(flow: UseDef, value: int) -> list[tuple[Operation, int]]:
    """The calls that lead from `value` to a scalar, if that is linear in it."""
    steps = []
    while flow.values[value].shape:
        reader = flow.only_reader(value)
        if reader is None or not _is_linear(reader, Value(value)):
            return []
        steps.append((reader, reader.inputs.index(value)))
        value = reader.outputs[0]
        if not dtype(flow, value).is_floating_point:
            return []
    return steps


def _is_linear(operation: Operation, value: Value) -> bool:
    if is_call(operation, "mul", "where"):
        return True
    if not is_call(operation, *_LINEAR):
        return False
    given = arguments(operation)
    return given["self"] == value and not given.get("rounding_mode")
