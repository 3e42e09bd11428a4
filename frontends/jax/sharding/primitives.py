"""Which axes each of JAX's primitives keeps apart, and in what it is linear."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np

from piper.frontends.batch_axis.steps import (
    Arange,
    Grouped,
    Join,
    Labels,
    Lookup,
    Map,
    Opaque,
    ReduceOp,
    Reshape,
    RowProgram,
    Rule,
    Shape,
    Slice,
    Sort,
)
from piper.frontends.jax.jaxpr.equations import Const, Equation, slice_ranges
from piper.frontends.jax.jaxpr.unstacking import ELEMENTWISE

_MORE_ELEMENTWISE = {
    "acos", "acosh", "asin", "asinh", "atan", "atanh", "bessel_i0e", "bessel_i1e", "cbrt", "clz", "complex",
    "cosh", "digamma", "eq_to", "erf_inv", "erfc", "igamma", "igamma_grad_a", "igammac", "le_to", "lgamma",
    "lt_to", "name", "nextafter", "polygamma", "population_count", "random_gamma", "random_seed",
    "regularized_incomplete_beta", "shift_left", "shift_right_arithmetic", "shift_right_logical", "sinh",
    "threefry2x32", "zeta", "random_clone", "log2", "one_minus_square",
}  # fmt: skip
_LINEAR = {"add", "add_any", "conj", "copy", "imag", "name", "neg", "real", "stop_gradient", "sub"}
_POWERS = {"mul": (1, 1), "div": (1, -1), "sqrt": (0.5,), "rsqrt": (-0.5,), "square": (2,)}
_ON_INTEGERS: dict[str, Any] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "rem": np.fmod,
    "div": lambda a, b: np.trunc(a / b).astype(int), "sign": np.sign, "lt": np.less, "ne": np.not_equal,
    "and": np.logical_and, "max": np.maximum, "min": np.minimum,
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
}  # fmt: skip
_REDUCTIONS: dict[str, ReduceOp] = {
    "reduce_sum": "sum", "reduce_max": "max", "reduce_or": "max", "reduce_min": "min", "reduce_and": "min",
    "reduce_prod": "other", "reduce_xor": "other", "argmax": "other", "argmin": "other", "reduce": "other",
}  # fmt: skip
_MATRICES = {"cholesky", "eig", "eigh", "geqrf", "householder_product", "lu", "qr", "svd"}


def describe(
    equation: Equation, inputs: Sequence[int], outputs: Sequence[int], program: RowProgram
) -> None:
    """Adds the steps of a primitive that holds no other equations."""
    name, params = equation.name, equation.params
    shapes = [program.shapes[value] for value in inputs]
    results = [program.shapes[value] for value in outputs]
    if name == "tile":
        program.repeat(inputs[0], outputs[0], interleaved=False)
    elif name == "optimization_barrier" or _changes_nothing(equation):
        for value, output in zip(inputs, outputs, strict=True):
            program.copy(value, output)
    elif name in ELEMENTWISE or name in _MORE_ELEMENTWISE:
        rule = program.elementwise(inputs, outputs, **_traits(equation))
        program.add(rule, inputs, outputs, params.get("y"))
    elif name.startswith("ragged_dot") and [len(shape) for shape in shapes[:3]] == [2, 3, 1]:
        program.add(Grouped(), [inputs[0], inputs[2], inputs[1]], outputs)
    else:
        finders = (_moves, _computes, _windows, _indexes)
        known_rule = next(
            filter(None, (each(name, params, shapes, results) for each in finders)), None
        )
        settings = [params.get(key) for key in ("start_indices", "strides", "padding_config")]
        program.add(known_rule or Opaque(), inputs, outputs, repr(settings))


def _changes_nothing(equation: Equation) -> bool:
    is_cast = equation.name == "convert_element_type"
    return is_cast and equation.inputs[0].aval.dtype == equation.outputs[0].aval.dtype


def _traits(equation: Equation) -> dict[str, Any]:
    """The fields of an elementwise primitive's `Map`."""
    name, count = equation.name, len(equation.inputs)
    before, after = equation.inputs[-1].aval.dtype, equation.outputs[0].aval.dtype
    is_integer = jnp.issubdtype(after, jnp.integer) or after == np.bool_
    traits: dict[str, Any] = {}
    rounds = after == np.bool_ or (is_integer and jnp.issubdtype(before, jnp.inexact))
    if name in _LINEAR or (name == "convert_element_type" and not rounds):
        traits["added"] = tuple(range(count))
        traits["is_addition"] = name in ("add", "add_any")
    if name == "select_n":
        traits["added"] = tuple(range(1, count))
    if name in _POWERS and not (name == "div" and is_integer):
        traits["powers"] = _POWERS[name]
    if name == "integer_pow":
        traits["powers"] = (equation.params["y"],)
    if name == "pow" and isinstance(equation.inputs[1], Const):
        exponent = equation.inputs[1].value
        traits["powers"] = (float(exponent), 0) if np.ndim(exponent) == 0 else ()
    if name in _ON_INTEGERS and (is_integer or name == "max"):
        traits["on_integers"] = _ON_INTEGERS[name]
    return traits


def _numbered(shape: Shape, acted: Iterable[int] = ()) -> Labels:
    """A label for each axis, with None for those that the primitive acts along."""
    along = set(acted)
    return tuple(None if axis in along else axis for axis in range(len(shape)))


def _moves(name: str, params: Any, shapes: list[Shape], results: list[Shape]) -> Rule | None:
    """The rule of a primitive that only makes or moves elements, or else None."""
    if name == "iota":
        return Arange(params["dimension"])
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return Reshape()
    if name == "empty":
        return Map((), (_numbered(results[0]),))
    if name == "transpose":
        return Map((_numbered(shapes[0]),), (tuple(params["permutation"]),), added=(0,))
    if name == "broadcast_in_dim":
        return Map((tuple(params["broadcast_dimensions"]),), (_numbered(results[0]),), added=(0,))
    if name in ("concatenate", "stack"):
        return Join(params.get("dimension", params.get("axis")), stacks=name == "stack")
    if name == "slice":
        return Slice((tuple(slice_ranges(params)),))
    if name in ("split", "unstack"):
        axis, whole = params["axis"], tuple(map(range, shapes[0]))
        ends = accumulate(map(int, params.get("sizes", ())), initial=0)
        spans = [range(*pair) for pair in pairwise(ends)] or whole[axis]
        return Slice(tuple((*whole[:axis], span, *whole[axis + 1 :]) for span in spans))
    if name in ("pad", "rev"):
        widths = enumerate(params.get("padding_config", ()))
        labels = _numbered(
            shapes[0], params.get("dimensions") or [at for at, w in widths if any(w)]
        )
        verb, count = "pads" if name == "pad" else "reorders", len(shapes)
        return Map((labels, ())[:count], (labels,), "sum", (0, 1)[:count], verb=verb)
    return None


def _computes(name: str, params: Any, shapes: list[Shape], results: list[Shape]) -> Rule | None:
    """The rule of a reduction, a product or another primitive that computes along axes, or else None."""
    if name in _REDUCTIONS:
        gone, labels = params.get("axes", params.get("dimensions")), _numbered(shapes[0])
        kept = (tuple(axis for axis in labels if axis not in gone),) * len(results)
        given = tuple(labels if shape else () for shape in shapes)
        return Map(given, kept, _REDUCTIONS[name], (0,) if name == "reduce_sum" else ())
    if name == "dot_general":
        return product_rule(params["dimension_numbers"], shapes)
    if name == "sort":
        return Sort(params["dimension"])
    if name.startswith("cum") or name in ("top_k", "approx_top_k"):
        axis = params.get("axis", params.get("reduction_dimension", -1)) % len(shapes[0])
        labels = _numbered(shapes[0], [axis])
        verb = "selects among" if "top" in name else "accumulates along"
        return Map((labels,), (labels,) * len(results), verb=verb)
    if name in ("random_bits", "random_split", "random_fold_in"):
        labels = _numbered(results[0])
        return Map(tuple(labels[: len(shape)] for shape in shapes), (labels,), draws=True)
    if name in ("random_wrap", "random_unwrap", "bitcast_convert_type"):
        return _on_last_axes(min(len(shapes[0]), len(results[0])), shapes, results)
    if name == "fft":
        return _on_last_axes(len(shapes[0]) - len(params["fft_lengths"]), shapes, results)
    if name == "triangular_solve":  # for each right-hand side separately
        rank = len(shapes[0])
        sides = _numbered(shapes[1], [rank - 2 if params["left_side"] else rank - 1])
        return Map((_numbered(shapes[0], [rank - 2, rank - 1]), sides), (sides,))
    if name in _MATRICES:
        return _on_last_axes(len(shapes[0]) - 2, shapes, results)
    if name == "lu_pivots_to_permutation":
        return _on_last_axes(len(shapes[0]) - 1, shapes, results)
    if name.startswith("dot_product_attention"):  # cuDNN's, with the batch's axis first
        return _on_last_axes(1, shapes, results)
    return None


def _on_last_axes(kept: int, shapes: list[Shape], results: list[Shape]) -> Map:
    given, made = (
        tuple(_numbered(shape, range(kept, len(shape))) for shape in side)
        for side in (shapes, results)
    )
    return Map(given, made)


def product_rule(numbers: Any, shapes: Sequence[Shape]) -> Map:
    """The labels of a `dot_general` with these dimension numbers."""
    summed, batched = numbers
    given, free = [], []
    for side, shape in enumerate(shapes):
        labels: dict[int, Hashable] = {axis: ("summed", at) for at, axis in enumerate(summed[side])}
        labels |= {axis: ("batch", at) for at, axis in enumerate(batched[side])}
        free += [(side, axis) for axis in range(len(shape)) if axis not in labels]
        given.append(tuple(labels.get(axis, (side, axis)) for axis in range(len(shape))))
    batch = [("batch", at) for at in range(len(batched[0]))]
    return Map(tuple(given), ((*batch, *free),), "sum", powers=(1, 1))


def _windows(name: str, params: Any, shapes: list[Shape], results: list[Shape]) -> Rule | None:
    if name == "conv_general_dilated":
        return _convolution(params, shapes, results[0])
    if name.startswith(("reduce_window", "select_and_")):
        settings = zip(
            params["window_dimensions"], params["window_strides"], params["padding"], strict=True
        )
        acted = [
            axis for axis, (size, step, pads) in enumerate(settings) if size * step > 1 or any(pads)
        ]
        labels = _numbered(shapes[0], acted)
        return Map(tuple(labels if shape else () for shape in shapes), (labels,) * len(results))
    return None


def _convolution(params: Any, shapes: list[Shape], result: Shape) -> Map:
    """A convolution's rule.

    The gradient of a kernel has the rows where the forward pass has features, and sums over them.
    """
    is_plain = params["batch_group_count"] == 1
    is_summed = params["feature_group_count"] == 1
    names = (
        ("rows" if is_plain else None, "summed" if is_summed else None),
        ("features" if is_plain and is_summed else None, "summed" if is_summed else None),
        ("rows" if is_plain else None, "features" if is_plain and is_summed else None),
    )
    labels = [
        tuple(dict(zip(spec, leading, strict=False)).get(axis) for axis in range(len(shape)))
        for spec, leading, shape in zip(
            params["dimension_numbers"], names, (*shapes, result), strict=True
        )
    ]
    return Map((labels[0], labels[1]), (labels[2],), "sum", powers=(1, 1))


def _indexes(name: str, params: Any, shapes: list[Shape], results: list[Shape]) -> Rule | None:
    """The rule of a gather, a scatter or a dynamic slice, or else None."""
    if name in ("dynamic_slice", "dynamic_update_slice"):
        part = results[0] if name == "dynamic_slice" else shapes[1]
        labels = _numbered(shapes[0], [at for at, size in enumerate(part) if size != shapes[0][at]])
        given = tuple(labels if shape else () for shape in shapes)
        added: tuple[int, ...] = (0,) if name == "dynamic_slice" else (0, 1)
        return Map(given, (labels,), "sum", added, verb="slices")
    if name == "gather":
        n = params["dimension_numbers"]
        dropped = n.collapsed_slice_dims
        batched = n.operand_batching_dims, n.start_indices_batching_dims
        table, indices, window = _lookup(shapes, results[0], n.offset_dims, dropped, batched)
        rule = Map((table, indices), (window,), "sum", (0,), verb="selects among")
        return Lookup(rule, _columns(n.start_index_map))
    if name.startswith("scatter"):
        n = params["dimension_numbers"]
        dropped = n.inserted_window_dims
        batched = n.operand_batching_dims, n.scatter_indices_batching_dims
        table, indices, window = _lookup(shapes, shapes[2], n.update_window_dims, dropped, batched)
        adds = name in ("scatter-add", "scatter_add")
        added = (0, 2) if adds or name == "scatter" else ()
        rule = Map(
            (table, indices, window),
            (table,),
            "sum" if adds else "other",
            added,
            verb="selects among",
        )
        return Lookup(rule, _columns(n.scatter_dims_to_operand_dims), "add" if adds else "set")
    return None


def _columns(axes: Sequence[int]) -> tuple[tuple[int, int, int], ...]:
    return tuple((axis, 1, column) for column, axis in enumerate(axes))


def _lookup(
    shapes: list[Shape],
    window: Shape,
    offsets: Sequence[int],
    dropped: Sequence[int],
    batched: tuple[Sequence[int], Sequence[int]],
) -> tuple[Labels, Labels, Labels]:
    """The labels of a gather's or a scatter's table, of its indices, and of what it reads or writes."""
    table = shapes[0]
    picked = [axis for axis in range(len(window)) if axis not in offsets]
    kept = [axis for axis in range(len(table)) if axis not in (*dropped, *batched[0])]
    labels = {
        axis: window_axis
        for axis, window_axis in zip(kept, offsets, strict=True)
        if window[window_axis] == table[axis]
    }
    labels |= {axis: picked[window_axis] for axis, window_axis in zip(*batched, strict=True)}
    whole = [*labels.values(), *picked]
    return (
        tuple(labels.get(axis) for axis in range(len(table))),
        (*picked, None),
        tuple(axis if axis in whole else None for axis in range(len(window))),
    )
