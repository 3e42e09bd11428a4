"""Which axes PyTorch's products, layers and loss functions keep apart."""

import re
from collections import Counter
from typing import Any

from piper.frontends.batch_axis.steps import Labels, Map, last
from piper.frontends.pytorch.sharding.operands import Operands

_SPATIAL = re.compile(r"(pool|pad|conv|conv_transpose|upsample_\w+?)(\d)d")
_LAST_AXES = {
    **dict.fromkeys(("tril", "triu", "matrix_power", "matrix_exp", "inverse", "cholesky"), 2),
    **dict.fromkeys(("cholesky_inverse", "cholesky_solve", "det", "logdet", "slogdet"), 2),
    **dict.fromkeys(("pixel_shuffle", "pixel_unshuffle"), 3),
    "view_as_complex": 1,
}
"""The operators that act on their last axes, each with the number of those."""
_BY_EXAMPLE = {
    "affine_grid_generator", "channel_shuffle", "col2im", "convolution", "grid_sampler", "grid_sampler_2d",
    "grid_sampler_3d", "group_norm", "im2col", "instance_norm", "native_group_norm", "prelu", "stft",
    "istft",
}  # fmt: skip
"""The operators that act on all their axes but the first."""
_RECURRENT = {"gru", "lstm", "rnn_relu", "rnn_tanh"}
_VECTOR_LOSSES = {
    "cosine_embedding_loss", "multi_margin_loss", "multilabel_margin_loss", "triplet_margin_loss",
}  # fmt: skip
_PRODUCTS = {
    "matmul": ("self", "other"), "linalg_matmul": ("self", "other"), "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"), "mv": ("self", "vec"), "dot": ("self", "tensor"), "vdot": ("self", "other"),
    "addmm": ("mat1", "mat2"), "baddbmm": ("batch1", "batch2"), "addmv": ("mat", "vec"),
}  # fmt: skip
_SOLVES = {
    "linalg_solve": ("A", "B"), "linalg_solve_triangular": ("self", "B"),
    "cholesky_solve": ("input2", "self"),
}  # fmt: skip
"""The solvers, each with its matrix and the right-hand sides that it solves for one by one."""
_BILINEAR = {"reduces": "sum", "powers": (1, 1)}


def describe(call: Operands) -> bool:
    """Adds the operator's steps, and says whether it is known."""
    if not call.tensors or "::" in call.name:
        return False
    if "reduction" in call.given or call.name == "ctc_loss":
        _loss(call)
        return True
    return _product(call) or _layer(call) or _reshaping(call)


def _product(call: Operands) -> bool:
    """Adds the steps of a product, and says whether the operator is one."""
    name, given, result = call.name, call.given, tuple(range(len(call.result)))
    rank, other = len(call.labels), len(call.shape("other"))
    if name in _PRODUCTS:
        first, second = _PRODUCTS[name]
        rows = ("i",) if len(call.shape(first)) > 1 else ()
        columns = ("j",) if len(call.shape(second)) > 1 else ()
        batch = result[: len(result) - len(rows) - len(columns)]
        out: Labels = (*batch, *rows, *columns)
        labels = {first: (*batch, *rows, "k"), second: (*batch, "k", *columns)}
        _with_bias(call, out, labels, None if first == "self" else "self")
    elif name == "linear":
        features = ("j",) if len(call.shape("weight")) > 1 else ()
        labels = {"input": (*call.labels[:-1], "k"), "weight": (*features, "k")}
        _with_bias(call, (*call.labels[:-1], *features), labels, "bias")
    elif name == "einsum":
        _einsum(call)
    elif name in ("outer", "ger"):
        call.map(self=("i",), vec2=("j",), out=("i", "j"), traits=_BILINEAR)
    elif name in ("inner", "tensordot") and rank and other:
        pairs = zip(given.get("dims_other", [-1]), given.get("dims_self", [-1]), strict=True)
        summed = {theirs % other: ours % rank for theirs, ours in pairs}
        second_labels = tuple(summed.get(axis, ("other", axis)) for axis in range(other))
        out = tuple(each for each in (*call.labels, *second_labels) if each not in summed.values())
        call.map(self=call.labels, other=second_labels, out=out, traits=_BILINEAR)
    elif name in ("cosine_similarity", "pairwise_distance", "linalg_vecdot"):
        keys = [key for key in given if call.has(key) and key != "self"]
        axes = tuple(range(max(len(call.shape(key)) for key in keys)))
        gone = axes[given.get("dim", -1)]
        out = axes if given.get("keepdim") else tuple(axis for axis in axes if axis != gone)
        traits = _BILINEAR if name == "linalg_vecdot" else None
        call.map(out=out, traits=traits, **dict.fromkeys(keys, axes))
    elif name in _SOLVES and len(call.shape(_SOLVES[name][0])) <= len(result):
        matrix, sides = _SOLVES[name]
        out = (*result[:-2], *((None, "side") if given.get("left", True) else ("side", None)))
        call.map(out=out, traits=None, **{matrix: (*result[:-2], None, None), sides: out})
    elif name == "cdist":
        call.map(x1=(*result[:-1], "k"), x2=(*result[:-2], result[-1], "k"), out=result)
    elif name == "bilinear":
        kept = (*result[:-1], None)
        call.map(input1=kept, input2=kept, out=kept)
    else:
        return False
    return True


def _with_bias(call: Operands, out: Labels, labels: dict[str, Labels], bias: str | None) -> None:
    program, inputs = call.program, list(map(call.value, labels))
    lined_up = tuple(last(own, len(call.shape(key))) for key, own in labels.items())
    is_biased = bias is not None and call.has(bias)
    product = program.value(call.result) if is_biased else call.outputs[0]
    program.add(Map(lined_up, (out,), "sum", powers=(1, 1)), inputs, [product], call.settings())
    if bias and is_biased:
        terms = [product, call.value(bias)]
        program.add(program.elementwise(terms, call.outputs, added=(0, 1)), terms, call.outputs)


def _einsum(call: Operands) -> None:
    """Adds the step of an einsum, whose letters are its labels."""
    left, arrow, right = call.given["equation"].replace(" ", "").partition("->")
    if not arrow:
        counts = Counter(filter(str.isalpha, left))
        right = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))

    def labels(term: str, value: int) -> Labels:
        before, _, after = term.partition("...")
        rest = len(call.program.shapes[value]) - len(before) - len(after)
        return (*before, *range(-rest, 0), *after)

    inputs = list(map(labels, left.split(","), call.tensors))
    # A letter that one operand has twice takes a diagonal.
    apart = tuple(tuple(each if own.count(each) == 1 else None for each in own) for own in inputs)
    rule = Map(apart, (labels(right, call.outputs[0]),), "sum", powers=(1,) * len(inputs))
    call.program.add(rule, call.tensors, call.outputs)


def _layer(call: Operands) -> bool:
    """Adds the steps of attention, a norm, a convolution or the like, and says whether it is one."""
    name, given, labels = call.name, call.given, call.labels
    spatial = _SPATIAL.search(name)
    if name == "scaled_dot_product_attention":
        batch = tuple(range(len(call.result) - 2))
        asks, answers = (None, None) if given["is_causal"] else ("queries", "keys")
        queries, keys, mask = (*batch, asks, None), (*batch, answers, None), (*batch, asks, answers)
        call.map(query=queries, key=keys, value=keys, attn_mask=mask, out=queries)
    elif name in ("layer_norm", "native_layer_norm", "rms_norm"):
        over = labels[len(labels) - len(given["normalized_shape"]) :]
        call.map(self=labels, out=labels, traits={"normalises": over})
    elif name == "batch_norm":
        over = (0, *labels[2:]) if given["training"] else ()
        statistics = {"normalises": over, "is_batch_norm": True}
        call.map(self=call.without([1]), out=call.without([1]), traits=statistics)
    elif name == "weight_norm":
        call.map(out=call.without(range(len(labels))))
    elif name in _RECURRENT and "batch_first" in given:
        _recurrent(call)
    elif name.endswith("_cell"):
        rows: Labels = ("rows", None) if len(labels) == 2 else (None,)
        states = 2 if name == "lstm_cell" else 1
        _by_position(call, [rows] * (1 + states), [rows] * len(call.outputs))
    elif spatial and "conv" in name and len(labels) < int(spatial[2]) + 2:  # it has no batch axis
        call.map(out=())
    elif name in _BY_EXAMPLE or (spatial and "conv" in name):
        _by_example(call)
    elif spatial or name in _LAST_AXES or name.startswith("linalg_"):
        _on_last_axes(call, int(spatial[2]) if spatial else _LAST_AXES.get(name, 2))
    else:
        return False
    return True


def _by_position(call: Operands, inputs: list[Labels], outputs: list[Labels]) -> None:
    """Adds a `Map` in which the first tensors have these labels, and the others no rows."""
    shapes = call.program.shapes
    given = [*inputs, *((None,) * len(shapes[value]) for value in call.tensors[len(inputs) :])]
    rule = Map(
        tuple(given), tuple(outputs), verb="recurs along" if call.name in _RECURRENT else "mixes"
    )
    call.program.add(rule, call.tensors, call.outputs, call.settings())


def _recurrent(call: Operands) -> None:
    sequence: Labels = ("rows", None, None) if call.given["batch_first"] else (None, "rows", None)
    states: list[Labels] = [(None, "rows", None)] * (len(call.outputs) - 1)
    # torch 2.11 traces an LSTM's last states with one more axis in front.
    ranks = (len(call.program.shapes[value]) for value in call.outputs[1:])
    last_states: list[Labels] = [(*(None,) * (rank - 2), "rows", None) for rank in ranks]
    _by_position(call, [sequence, *states], [sequence, *last_states])


def _leading(call: Operands, value: int, kept: Labels) -> Labels:
    rank = len(call.program.shapes[value])
    return (*kept, *(None,) * rank)[:rank]


def _by_example(call: Operands) -> None:
    rows = call.tensors[: 2 if call.name.startswith("grid_sampler") else 1]
    inputs, outputs = (
        [_leading(call, v, ("rows",)) for v in side] for side in (rows, call.outputs)
    )
    _by_position(call, inputs, outputs)


def _on_last_axes(call: Operands, count: int) -> None:
    kept = call.labels[: max(0, len(call.labels) - count)]
    shapes = call.program.shapes
    inputs = [
        _leading(
            call, value, kept if shapes[value][: len(kept)] == call.shape()[: len(kept)] else ()
        )
        for value in call.tensors
    ]
    _by_position(call, inputs, [_leading(call, value, kept) for value in call.outputs])


def _reshaping(call: Operands) -> bool:
    """Adds the step of an operator that adds axes or elements, and says whether it is one."""
    name, given, labels = call.name, call.given, call.labels
    if name in ("pad", "constant_pad_nd"):
        widths = given["pad"]
        padded = [len(labels) - 1 - at // 2 for at, width in enumerate(widths) if width]
        call.map(self=call.without(padded), out=call.without(padded), traits={"verb": "pads"})
    elif name in ("one_hot", "view_as_real"):
        call.map(self=labels, out=(*labels, None))
    elif name == "unfold":
        kept = call.without(call.axes("dimension"))
        call.map(self=kept, out=(*kept, None), traits={"verb": "regroups"})
    elif name == "diagonal":
        kept = call.without(call.axes("dim1", "dim2"))
        call.map(self=kept, out=(*(each for each in kept if each is not None), None))
    elif name == "diag_embed" and (given["dim1"], given["dim2"]) == (-2, -1):
        call.map(self=(*labels[:-1], None), out=(*labels[:-1], None, None))
    elif name == "select_scatter":
        kept = call.without(call.axes("dim"))
        call.map(self=kept, src=tuple(each for each in kept if each is not None), out=kept)
    elif name in ("histc", "bincount") and (name == "bincount" or given["min"] != given["max"]):
        call.map(self=labels, weights=labels, out=(None,), traits={"reduces": "sum"})
    elif name in ("bucketize", "isin"):
        call.map(self=labels, out=labels)
    elif name == "searchsorted":
        result = tuple(range(len(call.result)))
        table = (*result[:-1], None) if len(call.shape("sorted_sequence")) > 1 else ()
        call.map(self=result, sorted_sequence=table, out=result, traits={"verb": "selects among"})
    elif name in ("diag", "trace", "pdist", "cov", "corrcoef", "kron", "as_strided", "block_diag"):
        call.map(out=())
    else:
        return False
    return True


def _loss(call: Operands) -> None:
    """Adds the step of a loss function.

    A sum or a mean that skips labels has been spelled out, so only a plain mean is left.
    """
    name, given, labels = call.name, call.given, call.labels
    named: dict[str, Any]
    if name == "ctc_loss":
        targets = ("rows", None) if len(call.shape("targets")) == 2 else ()
        named = {"log_probs": (None, "rows", None), "targets": targets}
        named |= dict.fromkeys(("input_lengths", "target_lengths"), ("rows",))
        out: Labels = ("rows",)
    elif "ignore_index" in given:
        scores = call.without([1 if len(labels) > 1 else 0])
        out = tuple(each for each in scores if each is not None)
        named = {"self": scores, "target": scores if call.shape("target") == call.shape() else out}
    elif name in _VECTOR_LOSSES:
        out, vectors = labels[:-1], (*labels[:-1], None)
        keys = [key for key in given if call.has(key) and key != "weight"]
        named = {key: vectors if len(call.shape(key)) == len(labels) else out for key in keys}
    else:
        out = tuple(range(max(len(call.program.shapes[value]) for value in call.tensors)))
        named = {key: out for key in given if call.has(key)}
    call.map(out=out, traits={"reduces": "mean"}, **named)
