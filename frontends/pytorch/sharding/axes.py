"""Which axes of each operator's arguments correspond, for tensor parallelism."""

import functools
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch

from piper.frontends.pytorch.ops.calls import Call, Input
from piper.frontends.tape import Operation
from piper.frontends.tensor_parallel.axes import Axes, Labels, trailing
from piper.ir.regions import Array

RESHAPES = ("_unsafe_view", "flatten", "reshape", "squeeze", "unflatten", "unsqueeze", "view")
_ELEMENTWISE = {
    "_to_copy", "alias", "clone", "contiguous", "detach", "dropout", "expand", "gelu", "masked_fill",
    "ones_like", "relu", "silu", "softplus", "to", "where", "zeros_like",
}  # fmt: skip
_ALONG = ("softmax", "_softmax", "log_softmax", "_log_softmax")


def axes_of(operation: Operation, values: Sequence[Array]) -> Axes | None:
    """An operation's sharding rule, or None if no cut can pass through it."""
    call = operation.payload
    if not isinstance(call, Call):
        return None
    name, given = operation.name.rstrip("_"), call.arguments
    inputs, outputs = ([values[v] for v in each] for each in (operation.inputs, operation.outputs))
    if not inputs or not outputs:
        return None
    op: Any = functools.reduce(getattr, call.target.split("."), torch.ops)
    main = given.get("self", given.get("input"))
    same = trailing(inputs[main.position if isinstance(main, Input) else 0])
    rank, result = len(same), trailing(outputs[0])

    def named(**labels: Labels) -> list[Labels | None]:
        """Any other tensor must be whole."""
        by_input: list[Labels | None] = [(None,) * len(array.shape) for array in inputs]
        for key, argument_labels in labels.items():
            if isinstance(given.get(key), Input):
                by_input[given[key].position] = argument_labels
        return by_input

    def shape(key: str) -> tuple[int, ...]:
        return inputs[int(given[key].position)].shape

    def marked(axes: Sequence[int], label: object = None) -> Labels:
        return tuple(label if axis in [each % rank for each in axes] else axis for axis in same)

    if name in RESHAPES and inputs[0].dtype == outputs[0].dtype:
        return Axes([same], [result], kind="reshape")
    if name == "type_as":
        return Axes([same, None], [same])
    if name in _ELEMENTWISE or torch.Tag.pointwise in op.tags:
        return Axes.elementwise(inputs, outputs[0]) if len(outputs) == 1 else None
    if name in ("t", "numpy_T", "mT", "transpose", "permute"):
        return Axes([same], [_permuted(name, given, rank)])
    if name in ("linear", "addmm", "mm", "bmm", "matmul", "einsum"):
        return _product(name, given, inputs, result)
    if name == "scaled_dot_product_attention":
        heads = (*result[:-2], None, None)
        return Axes([heads[len(heads) - len(array.shape) :] for array in inputs], [heads])
    if name == "embedding" and not given["scale_grad_by_freq"]:
        return Axes([("entries", result[-1]), result[:-1]], [result], "sum", "lookup")
    if name == "gather" and all(
        a == b
        for axis, (a, b) in enumerate(zip(shape("self"), shape("index"), strict=True))
        if axis != given["dim"] % rank
    ):
        indexed = marked([given["dim"]])
        return Axes([marked([given["dim"]], "entries"), indexed], [indexed], "sum", "lookup")
    if name in _ALONG:
        return Axes([same], [same], spelled_out=[given["dim"] % rank])
    if name in ("sum", "mean", "amax"):
        gone = [axis % rank for axis in given.get("dim") or same]
        kept = marked(gone) if given.get("keepdim") else tuple(a for a in same if a not in gone)
        spelled_out = gone if name == "mean" else []
        return Axes([same], [kept], "max" if name == "amax" else "sum", spelled_out=spelled_out)
    if name in ("rms_norm", "layer_norm"):
        labels = marked(range(rank - len(given["normalized_shape"]), rank))
        return Axes(named(input=labels), [labels])
    if name in ("cross_entropy_loss", "nll_loss", "nll_loss_nd") and given["reduction"] == 0:
        hard = len(shape("target")) == rank - 1 and not (
            given.get("label_smoothing") and given["weight"]
        )
        classes = named(self=(None, "classes", *(None,) * (rank - 2)))
        return (
            Axes(classes, [(None,) * len(result)], spelled_out=["classes"])
            if hard and rank > 1
            else None
        )
    if name == "cat":  # it skips empty vectors, with which a cache starts
        joined = tuple(None if axis == given["dim"] % len(result) else axis for axis in result)
        return Axes([None if array.shape == (0,) else joined for array in inputs], [joined])
    if name == "stack":
        axis = given["dim"] % (rank + 1)
        return Axes([same] * len(inputs), [(*same[:axis], None, *same[axis:])])
    if (
        name == "repeat_interleave"
        and isinstance(given.get("repeats"), int)
        and given["dim"] is not None
    ):
        return Axes([same], [same])
    if name in ("slice", "select", "split", "split_with_sizes", "chunk", "unbind"):
        return _slices(name, given, inputs[0], outputs)
    return None


def _permuted(name: str, given: dict[str, Any], rank: int) -> Labels:
    order = list(range(rank))
    if name == "permute":
        return tuple(axis % rank for axis in given["dims"])
    if name in ("t", "numpy_T"):
        return tuple(reversed(order))
    first, second = given.get("dim0", -1), given.get("dim1", -2)
    order[first], order[second] = order[second], order[first]
    return tuple(order)


def _product(
    name: str, given: dict[str, Any], inputs: Sequence[Array], result: Labels
) -> Axes | None:
    """The rule of a matmul, a linear layer or an einsum."""
    if name == "einsum":
        left, arrow, right = given["equation"].replace(" ", "").partition("->")
        terms = [tuple(term) for term in left.split(",")]
        if not arrow or "." in left or any(len(set(term)) < len(term) for term in terms):
            return None
        return Axes(terms, [tuple(right)], "sum", "product")
    rows = (*result[:-1], "summed")
    if name == "linear":
        keys, labels = ("input", "weight", "bias"), [rows, (result[-1], "summed"), result[-1:]]
    elif name == "addmm" and given["alpha"] == given["beta"] == 1:
        keys, labels = ("mat1", "mat2", "self"), [rows, ("summed", 1), result]
    elif name != "addmm" and all(len(array.shape) > 1 for array in inputs):
        second = (*result[:-2], "summed", result[-1])
        keys, labels = ("self", "other" if name == "matmul" else "mat2", ""), [rows, second, ()]
    else:
        return None
    by_position = {
        given[key].position: operand_labels[
            len(operand_labels) - len(inputs[given[key].position].shape) :
        ]
        for key, operand_labels in zip(keys, labels, strict=True)
        if given.get(key)
    }
    # Each device would add the bias to its own part of the sum.
    biased = ["summed"] if len(by_position) == 3 else []
    return Axes(
        [by_position[at] for at in sorted(by_position)],
        [result],
        "sum",
        "product",
        spelled_out=biased,
    )


def _slices(name: str, given: dict[str, Any], whole: Array, outputs: Sequence[Array]) -> Axes:
    """The rule of an operator that takes parts of one axis."""
    axis = given["dim"] % len(whole.shape)
    size = whole.shape[axis]
    labels: Labels = tuple("sliced" if each == axis else each for each in trailing(whole))
    if name in ("select", "unbind"):
        parts = [range(at, at + 1) for at in range(size)]
        return Axes([labels], [labels[:axis] + labels[axis + 1 :]] * len(outputs), parts=parts)
    if name != "slice":
        ends = accumulate((array.shape[axis] for array in outputs), initial=0)
        return Axes(
            [labels], [labels] * len(outputs), parts=[range(*pair) for pair in pairwise(ends)]
        )
    part = range(size)[given["start"] : given["end"] : given["step"]]
    if part.step > 1:
        labels = (*labels[:axis], None, *labels[axis + 1 :])
    return Axes([labels], [labels], parts=[part])
