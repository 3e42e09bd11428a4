"""Which axes of each operator's arguments correspond, for tensor parallelism."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch

from piper.frontends.pytorch.capture.functions import OwnBackward
from piper.frontends.pytorch.ops.calls import Call, Input, ReadView, WriteView
from piper.frontends.pytorch.sharding.strided_views import view_axes
from piper.frontends.tape import Operation
from piper.frontends.tensor_parallel.axes import Axes, Labels, trailing
from piper.ir.regions import Array

RESHAPES = (
    "_unsafe_view",
    "flatten",
    "ravel",
    "reshape",
    "squeeze",
    "unflatten",
    "unsqueeze",
    "view",
)
SHAPED_AS = ("expand_as", "reshape_as", "view_as")
CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
MOMENTS = ("std", "var", "var_mean")
NORMS = ("linalg_vector_norm", "norm")
_ELEMENTWISE = {
    "_to_copy", "alias", "clone", "contiguous", "detach", "dropout", "expand", "gelu", "masked_fill",
    "ones_like", "relu", "silu", "softplus", "to", "where", "zeros_like", "copy", "empty_like", "fill",
    "full_like", "rand_like", "randn_like", "zero",
}  # fmt: skip
_ALONG = ("softmax", "_softmax", "log_softmax", "_log_softmax")


def axes_of(operation: Operation, values: Sequence[Array]) -> Axes | None:
    """An operation's sharding rule, or None if no cut can pass through it."""
    call = operation.payload
    if isinstance(call, ReadView | WriteView):
        return view_axes(call)
    if isinstance(call, OwnBackward):
        return _function(call, [values[value] for value in operation.inputs])
    if not isinstance(call, Call):
        return None
    name, given = operation.name.rstrip("_"), call.arguments
    inputs, outputs = ([values[v] for v in each] for each in (operation.inputs, operation.outputs))
    if not inputs or not outputs:
        return None
    main = given.get("self", given.get("input"))
    same = trailing(inputs[main.position if isinstance(main, Input) else 0])
    rank, result = len(same), trailing(outputs[0])

    def named(**labels: Labels) -> list[Labels | None]:
        """The inputs' labels, from those of some arguments by name. Any other tensor must be whole."""
        by_input: list[Labels | None] = [(None,) * len(array.shape) for array in inputs]
        for key, argument_labels in labels.items():
            if isinstance(given.get(key), Input):
                by_input[given[key].position] = argument_labels
        return by_input

    def shape(key: str) -> tuple[int, ...]:
        return inputs[int(given[key].position)].shape

    def marked(axes: Sequence[int], label: object = None) -> Labels:
        """The main input's labels, with `label` for these axes."""
        return tuple(label if axis in [each % rank for each in axes] else axis for axis in same)

    if name in RESHAPES and inputs[0].dtype == outputs[0].dtype:
        return Axes([same], [result], kind="reshape")
    if name == "type_as":
        return Axes([same, None], [same])
    if name.startswith("new_"):
        return Axes([None], [result])
    if name in SHAPED_AS:
        return Axes([("any",) * len(array.shape) for array in inputs], [], spelled_out=["any"])
    if _is_elementwise(call):
        return Axes.elementwise(inputs, outputs[0]) if len(outputs) == 1 else None
    if not rank and "dim" in given:  # torch lets a call name an axis of a scalar, which has no cut
        return None
    if name in ("t", "numpy_T", "mT", "transpose", "permute"):
        return Axes([same], [_permuted(name, given, rank)])
    if name in ("linear", "addmm", "mm", "bmm", "matmul", "einsum"):
        return _product(name, given, inputs, result)
    if name == "scaled_dot_product_attention":
        heads = (*result[:-2], None, None)
        return Axes([heads[len(heads) - len(array.shape) :] for array in inputs], [heads])
    if name == "embedding" and not given["scale_grad_by_freq"]:
        return Axes([("entries", result[-1]), result[:-1]], [result], "sum", "lookup")
    if name == "gather" and _differ_only_along(given["dim"] % rank, shape("self"), shape("index")):
        indexed = marked([given["dim"]])
        return Axes([marked([given["dim"]], "entries"), indexed], [indexed], "sum", "lookup")
    if name in _ALONG:
        return Axes([same], [same], spelled_out=[given["dim"] % rank])
    is_norm = name in NORMS and norm_order(given) and "complex" not in inputs[0].dtype
    if name in ("sum", "mean", "amax", *MOMENTS) or is_norm:
        gone = [axis % rank for axis in given.get("dim") or same]
        kept = marked(gone) if given.get("keepdim") else tuple(a for a in same if a not in gone)
        if name in ("sum", "amax"):
            return Axes([same], [kept], "max" if name == "amax" else "sum")
        return Axes([same], [kept] * len(outputs), spelled_out=gone)
    if name in ("rms_norm", "layer_norm"):
        over = same[rank - len(given["normalized_shape"]) :]
        return Axes(named(input=same, weight=over, bias=over), [same], spelled_out=over)
    if name in CONVOLUTIONS and shape("weight")[1] == 1 < given["groups"]:  # depthwise
        rest = (None,) * (len(shape("weight")) - 2)
        signal = (*(None,) * (rank - len(rest) - 1), "channels", *rest)
        return Axes(
            named(input=signal, weight=("channels", None, *rest), bias=("channels",)), [signal]
        )
    if name in ("cross_entropy_loss", "nll_loss", "nll_loss_nd") and given["reduction"] == 0:
        has_labels = rank > 1 and len(shape("target")) == rank - 1  # and not probabilities
        if not has_labels or (given.get("label_smoothing") and given["weight"]):
            return None
        classes = named(self=(None, "classes", *(None,) * (rank - 2)))
        return Axes(classes, [(None,) * len(result)], spelled_out=["classes"])
    if name == "cat":  # it skips empty vectors, with which a cache starts
        operands = [None if array.shape == (0,) else result for array in inputs]
        return Axes(operands, [result], joins=[given["dim"] % len(result)])
    if name in ("repeat", "tile"):
        return Axes([trailing(inputs[0], len(result))], [result], joins=result)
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
    if name == "tensor_split" and len(inputs) == 1:
        overlap = sum(array.size for array in outputs) != inputs[0].size
        return None if overlap else _slices(name, given, inputs[0], outputs)
    if name in ("narrow", "glu") and len(inputs) == 1:
        return Axes([same], [same], spelled_out=[given["dim"] % rank])
    return None


def _differ_only_along(axis: int, first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    return first[:axis] == second[:axis] and first[axis + 1 :] == second[axis + 1 :]


def _is_elementwise(call: Call) -> bool:
    op = call.op
    is_listed = op.namespace == "aten" and call.target.split(".")[1].rstrip("_") in _ELEMENTWISE
    return is_listed or torch.Tag.pointwise in op.tags


def _function(payload: OwnBackward, inputs: Sequence[Array]) -> Axes | None:
    """The rule of an `autograd.Function`, if its backward is elementwise. Its forward is on the tape."""
    given_and_made = inputs[: payload.inputs + payload.outputs]
    is_elementwise = all(
        isinstance(step, Call) and _is_elementwise(step) and "size" not in step.arguments
        for step, _ in payload.steps
    )
    if not is_elementwise or len({array.shape for array in given_and_made}) > 1:
        return None
    axes = Axes.elementwise(inputs, inputs[0])
    return replace(axes, outputs=[*axes.outputs] * payload.outputs)


def norm_order(given: dict[str, Any]) -> int | None:
    """The order of a vector norm, if it is 1 or 2."""
    order = given.get("ord", given.get("p"))
    return int(order) if order in (1, 2) else None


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
        if len(inputs[given["weight"].position].shape) < 2:
            return None
        keys, labels = ("input", "weight", "bias"), [rows, (result[-1], "summed"), result[-1:]]
    elif name == "addmm" and given["alpha"] == given["beta"] == 1:
        keys, labels = ("mat1", "mat2", "self"), [rows, ("summed", 1), result]
    elif name != "addmm" and all(len(array.shape) > 1 for array in inputs):
        second = (*result[:-2], "summed", result[-1])
        keys, labels = ("self", "other" if name == "matmul" else "mat2", ""), [rows, second, ()]
    else:
        return None
    by_position: dict[int, Labels] = {}
    for key, operand_labels in zip(keys, labels, strict=True):
        if operand := given.get(key):
            broadcast = len(operand_labels) - len(inputs[operand.position].shape)
            by_position[operand.position] = operand_labels[broadcast:]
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
    return Axes([labels], [labels], parts=[part])
