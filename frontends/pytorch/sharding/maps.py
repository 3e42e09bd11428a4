"""Which axes each of PyTorch's computing operators keeps apart, and in what it is linear."""

from typing import Any

import numpy as np
import torch

from piper.frontends.batch_axis.steps import Labels, Map, ReduceOp
from piper.frontends.pytorch.ops.calls import Input
from piper.frontends.pytorch.sharding import layers
from piper.frontends.pytorch.sharding.operands import Operands

_COPIES = {
    "alias", "alias_copy", "broadcast_to", "clone", "conj", "contiguous", "detach", "detach_copy",
    "expand", "expand_as", "expand_copy", "lift_fresh", "lift_fresh_copy", "neg", "negative", "positive",
    "real", "imag", "resolve_conj", "resolve_neg",
}  # fmt: skip
_CASTS = {"to", "to_copy", "type_as", "autocast_to_full_precision", "autocast_to_reduced_precision"}
_ELEMENTWISE = {
    "alpha_dropout", "and", "bernoulli", "binomial", "celu", "clip", "complex", "dropout", "elu",
    "fake_quantize_per_tensor_affine", "feature_alpha_dropout", "feature_dropout", "floor_divide", "gelu",
    "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "heaviside", "iand", "invert", "ior", "isclose",
    "isfinite", "isreal", "ixor", "leaky_relu", "log_sigmoid", "lshift", "mish", "native_dropout", "normal",
    "or", "poisson", "polar", "relu", "relu6", "rrelu", "rshift", "selu", "silu", "softplus", "softshrink",
    "square", "standard_gamma", "threshold", "xlogy", "xor", "absolute", "arccos", "arcsin", "arctan",
    "arctan2", "arcsinh", "arctanh", "arccosh", "fix", "greater", "greater_equal", "less", "less_equal",
    "not_equal", "logaddexp", "logaddexp2", "fmax", "fmin", "ldexp", "float_power", "hypot",
}  # fmt: skip
_FILLS = {
    "zeros": 0, "zeros_like": 0, "new_zeros": 0, "zero": 0, "empty": 0, "empty_like": 0, "new_empty": 0,
    "empty_strided": 0, "new_empty_strided": 0, "ones": 1, "ones_like": 1, "new_ones": 1,
    "full": "fill_value", "full_like": "fill_value", "new_full": "fill_value", "fill": "value",
    "scalar_tensor": "s", "copy": "src",
}  # fmt: skip
"""The operators that fill a tensor, each with its filling: a number, or the name of an argument."""
_DRAWS = {
    "cauchy", "exponential", "geometric", "log_normal", "rand", "rand_like", "randint", "randint_like",
    "randn", "randn_like", "random", "uniform",
}  # fmt: skip
_BY_POSITION = {"eye", "linspace", "logspace", "randperm", "tril_indices", "triu_indices"}
_SUMS = {
    "add": ("self", "other"), "sub": ("self", "other"), "subtract": ("self", "other"),
    "rsub": ("self", "other"), "where": ("self", "other"), "masked_fill": ("self", "value"),
    "lerp": ("self", "end"),
}  # fmt: skip
_POWERS = {
    "mul": (1, 1), "multiply": (1, 1), "div": (1, -1), "divide": (1, -1), "true_divide": (1, -1),
    "reciprocal": (-1,), "sqrt": (0.5,), "rsqrt": (-0.5,), "square": (2,),
}  # fmt: skip
_ON_INTEGERS: dict[str, Any] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "floor_divide": np.floor_divide,
    "remainder": np.remainder,
}  # fmt: skip
_REDUCTIONS: dict[str, ReduceOp] = {
    "sum": "sum", "nansum": "sum", "count_nonzero": "sum", "mean": "mean",
    "amax": "max", "max": "max", "any": "max", "amin": "min", "min": "min", "all": "min",
    **dict.fromkeys(
        ("aminmax", "argmax", "argmin", "frobenius_norm", "kthvalue", "linalg_matrix_norm", "linalg_norm",
         "linalg_vector_norm", "logsumexp", "median", "mode", "nanmedian", "norm", "prod", "std",
         "std_mean", "var", "var_mean", "special_logsumexp", "quantile", "nanquantile"),
        "other",
    ),
}  # fmt: skip
_ALONG = {
    **dict.fromkeys(("sort", "argsort", "msort"), "sorts"),
    **dict.fromkeys(("topk", "multinomial"), "selects among"),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"), "accumulates along"),
    **dict.fromkeys(("flip", "roll", "rot90", "flipud", "fliplr"), "reorders"),
    **dict.fromkeys(("diff", "glu", "renorm", "slice_scatter", "cross", "linalg_cross"), "mixes"),
}
_NORMALISING = {"softmax", "log_softmax", "safe_softmax", "special_softmax", "special_log_softmax"}


def describe(call: Operands) -> bool:
    """Adds the operator's steps, and says whether it is known."""
    name = call.name
    is_binary = name in ("max", "min") and call.has("other")
    if name in _FILLS or name in _DRAWS or name in _BY_POSITION or _fills_at_random(call):
        _makes(call)
    elif name in _COPIES or name in _CASTS:
        _copies(call)
    elif name in _REDUCTIONS and not is_binary:
        _reduces(call)
    elif is_binary or _is_elementwise(call):
        _elementwise(call)
    elif name in _NORMALISING:
        call.map(self=call.labels, out=call.labels, traits={"normalises": tuple(call.axes("dim"))})
    elif name in _ALONG or name.startswith("fft_"):
        return _along(call)
    else:
        return _permutes(call) or layers.describe(call)
    return True


def _is_elementwise(call: Operands) -> bool:
    known = call.name in _ELEMENTWISE or call.name in _SUMS or call.name in _POWERS
    return (
        known
        or (call.name.startswith("special_") and "softmax" not in call.name)
        or torch.Tag.pointwise in call.op.tags
    )


def _fills_at_random(call: Operands) -> bool:
    if call.name == "normal":
        return not call.has("mean") and not call.has("std")
    return call.name == "bernoulli" and isinstance(call.given.get("p"), float)


def _makes(call: Operands) -> None:
    """Adds the step of an operator that takes no more than a shape from its first tensor."""
    program, labels = call.program, tuple(range(len(call.result)))
    if call.name in _FILLS:
        fill = _FILLS[call.name]
        program.copy(
            call.value(fill) if isinstance(fill, str) else program.literal(fill), call.outputs[0]
        )
    else:
        output_labels: Labels = (None,) * len(labels) if call.name in _BY_POSITION else labels
        program.add(Map((), (output_labels,)), [], call.outputs, call.settings())


def _copies(call: Operands) -> None:
    values, source = call.program.tape.values, call.value("self")
    before, after = (values[value].dtype for value in (source, call.outputs[0]))
    rounds = after == "bool" or ("int" in after and "float" in before)
    traits: dict[str, Any] = {} if rounds and before != after else {"added": (0,)}
    if call.name in ("neg", "negative"):
        traits["on_integers"] = np.negative
    call.program.add(
        call.program.elementwise([source], call.outputs, **traits), [source], call.outputs
    )


def _elementwise(call: Operands) -> None:
    """Adds the step of an elementwise operator, with what is known of its linearity."""
    name, given = call.name, call.given
    operands = ("self", "other", "value", "end")
    numbers = [key for key in operands if isinstance(given.get(key), int | float | complex)]
    tensors = {given[key].position: key for key in reversed(given) if isinstance(given[key], Input)}
    keys = [key for key in given if key in numbers or key in tensors.values()]
    inputs, traits = list(map(call.value, keys)), dict[str, Any]()
    if name in _SUMS:
        traits["added"] = tuple(map(keys.index, _SUMS[name]))
        traits["is_addition"] = name == "add"
    if name in _POWERS and not given.get("rounding_mode"):
        traits["powers"] = _POWERS[name]
    if name == "pow" and isinstance(given.get("exponent"), int | float):
        traits["powers"] = (given["exponent"],)
    if name in _ON_INTEGERS and given.get("alpha", 1) == 1:
        traits["on_integers"] = _ON_INTEGERS[name]
    if name == "div" and given.get("rounding_mode"):
        traits["on_integers"] = np.floor_divide
    rule = call.program.elementwise(inputs, call.outputs, **traits)
    call.program.add(rule, inputs, call.outputs, call.settings(keys))


def _reduces(call: Operands) -> None:
    gone, reduces = call.axes("dim"), _REDUCTIONS[call.name]
    is_kept = len(call.result) == len(call.labels)
    kept = tuple(("one", axis) if axis in gone else axis for axis in call.labels)
    result = kept if is_kept else tuple(axis for axis in call.labels if axis not in gone)
    if len(call.outputs) > 1:  # with the places of the maxima
        _reduces_with_places(call, result, reduces)
        return
    if "norm" in call.name and call.given.get("ord", call.given.get("p")) in (0, 1):
        is_vector = call.name in ("norm", "linalg_vector_norm") or len(gone) == 1
        reduces = "sum" if is_vector else reduces
    traits = {"reduces": reduces, "added": (0,) if call.name in ("sum", "mean") else ()}
    call.map(self=call.labels, out=result, traits=traits)


def _reduces_with_places(call: Operands, result: Labels, reduces: ReduceOp) -> None:
    for output, how in zip(call.outputs, (reduces, "other"), strict=True):
        rule = Map((call.labels,), (result,), how)
        call.program.add(rule, [call.value("self")], [output], call.settings())


def _along(call: Operands) -> bool:
    """Adds the step of an operator that acts along some axes, and says whether it could."""
    fixed = {"msort": [0], "flipud": [0], "fliplr": [1], "multinomial": [len(call.labels) - 1]}
    axes = fixed.get(call.name) or call.axes("dim", "dims")
    if call.name == "renorm":  # its `dim` is the one that it keeps apart
        axes = [axis for axis in range(len(call.labels)) if axis not in axes]
    if "cross" in call.name and call.given.get("dim") is None:
        axes = call.given["dim"] = [call.shape().index(3)]  # a setting, which 3 rows change
    if call.name.startswith("fft_") and call.given.get("dim") is None and call.given.get("s"):
        axes = axes[-len(call.given["s"]) :]
    if not call.tensors or len(call.result) != len(call.labels):
        return False
    labels = call.without(axes)
    named = {key: labels for key in call.given if call.has(key)}
    traits: dict[str, Any] = {"verb": _ALONG.get(call.name, "mixes")}
    if call.name in ("flip", "roll", "cumsum"):
        traits |= {"added": (0,), "reduces": "sum"}
    call.map(out=labels, traits=traits, **named)
    return True


def _permutes(call: Operands) -> bool:
    """Adds the step of a transpose, and says whether the operator is one."""
    name, given, order = call.name, call.given, list(call.labels)
    if name == "permute":
        order = [order[axis] for axis in given["dims"]]
    elif name in ("t", "numpy_T", "matrix_H"):
        order.reverse()
    elif name in ("transpose", "swapaxes", "swapdims", "mT", "mH", "adjoint") and order:
        first = given.get("dim0", given.get("axis0", -1))
        second = given.get("dim1", given.get("axis1", -2))
        order[first], order[second] = order[second], order[first]
    elif name in ("movedim", "moveaxis"):
        moved = dict(zip(call.axes("destination"), call.axes("source"), strict=True))
        others = iter(axis for axis in order if axis not in moved.values())
        order = [moved[axis] if axis in moved else next(others) for axis in range(len(order))]
    else:
        return False
    call.map(self=call.labels, out=tuple(order), traits={"added": (0,)})
    return True
