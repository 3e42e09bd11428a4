"""Operators written as simpler ones, through which a cut passes."""

from collections.abc import Sequence
from typing import Any

import torch

from piper.frontends.pytorch.capture.functionalize import Traced
from piper.frontends.pytorch.sharding.axes import MOMENTS, NORMS, SHAPED_AS, norm_order
from piper.frontends.pytorch.sharding.writer import Writer
from piper.frontends.tape import Operation, Tape

aten = torch.ops.aten


def decompose(operation: Operation, tape: Tape) -> Sequence[int]:
    """Adds the simpler operations for one whose rule has `spelled_out`, and returns their results."""
    call, name = Writer(operation, tape), operation.name.strip("_")
    if name in MOMENTS:
        return call.as_outputs(moments(call, name, call.given))
    shape = tape.values[operation.outputs[0]].shape
    return call.as_outputs([_only_result(call, name, call.given, shape)])


def _only_result(call: Writer, name: str, given: dict[str, Any], shape: Sequence[int]) -> Any:
    if name == "linear":
        product = call(aten.linear.default, given["input"], given["weight"], casting=True)
        return call(aten.add.Tensor, product, given["bias"])
    if name == "addmm":
        product = call(aten.mm.default, given["mat1"], given["mat2"], casting=True)
        return call(aten.add.Tensor, product, given["self"])
    if name in SHAPED_AS:
        op = aten.expand.default if name == "expand_as" else aten.reshape.default
        return call(op, given["self"], list(shape))
    if name == "narrow":
        start = given["start"] % given["self"].fake.shape[given["dim"]]
        return call(aten.slice.Tensor, given["self"], given["dim"], start, start + given["length"])
    if name == "glu":
        values, gates = call(aten.chunk.default, given["self"], 2, given["dim"])
        return call(aten.mul.Tensor, values, call(aten.sigmoid.default, gates))
    if name == "mean":
        x = _widened(call, given["self"])
        total = call(aten.sum.dim_IntList, x, given.get("dim"), given.get("keepdim", False))
        return call(aten.div.Scalar, total, x.fake.numel() // total.fake.numel())
    if name in NORMS:
        return _norm(call, given)
    if name in ("layer_norm", "rms_norm"):
        return _normalised(call, given, centres=name == "layer_norm")
    if name.endswith("softmax"):
        logs = _log_softmax(call, given["self"], given["dim"])
        return logs if name == "log_softmax" else call(aten.exp.default, logs)
    return _likelihood(call, given, normalised=name != "cross_entropy_loss")


def _norm(call: Writer, given: dict[str, Any]) -> Any:
    """The L1 or the L2 norm."""
    x, options = _widened(call, given["self"]), (given.get("dim"), given.get("keepdim", False))
    if norm_order(given) == 1:
        return call(aten.sum.dim_IntList, call(aten.abs.default, x), *options)
    return _root(call, call(aten.sum.dim_IntList, call(aten.square.default, x), *options))


def _root(call: Writer, x: Traced) -> Any:
    """A square root whose gradient at zero is zero, as those of torch's `norm` and `std` are."""
    is_zero = call(aten.eq.Scalar, x, 0)
    root = call(aten.sqrt.default, call(aten.masked_fill.Scalar, x, is_zero, 1))
    return call(aten.masked_fill.Scalar, root, is_zero, 0)


def _normalised(call: Writer, given: dict[str, Any], centres: bool) -> Any:
    """LayerNorm, or RMSNorm if it does not centre."""
    x, axes = _widened(call, given["input"]), list(range(-len(given["normalized_shape"]), 0))
    if centres:
        x, _, mean_square = centred_of(call, x, axes)
    else:
        mean_square = call(aten.mean.dim, call(aten.square.default, x), axes, True)
    eps = torch.finfo(x.fake.dtype).eps if given["eps"] is None else given["eps"]
    x = call(aten.mul.Tensor, x, call(aten.rsqrt.default, call(aten.add.Tensor, mean_square, eps)))
    for op, name in ((aten.mul.Tensor, "weight"), (aten.add.Tensor, "bias")):
        if given.get(name) is not None:
            x = call(op, x, given[name])
    return x


def _widened(call: Writer, x: Traced) -> Any:
    wide = torch.promote_types(torch.promote_types(x.fake.dtype, call.dtype), torch.float32)
    return x if wide == x.fake.dtype else call(aten.to.dtype, x, wide)


def _log_softmax(call: Writer, x: Traced, axis: int) -> Any:
    x = _widened(call, x)
    shifted = call(
        aten.sub.Tensor, x, call(aten.amax.default, call(aten.detach.default, x), [axis], True)
    )
    total = call(aten.sum.dim_IntList, call(aten.exp.default, shifted), [axis], True)
    return call(aten.sub.Tensor, shifted, call(aten.log.default, total))


def _likelihood(call: Writer, given: dict[str, Any], normalised: bool) -> Any:
    """The negative log-likelihood of each label, with the classes along the second axis."""
    logs = given["self"] if normalised else _log_softmax(call, given["self"], 1)
    ignored = call(aten.eq.Scalar, given["target"], given["ignore_index"])
    labels = call(aten.masked_fill.Scalar, given["target"], ignored, 0)
    picked = call(aten.gather.default, logs, 1, call(aten.unsqueeze.default, labels, 1))
    result = call(aten.squeeze.dim, picked, 1)
    if smoothing := given.get("label_smoothing"):
        result = call(aten.lerp.Scalar, result, call(aten.mean.dim, logs, [1]), smoothing)
    if given["weight"] is not None:
        result = call(aten.mul.Tensor, result, call(aten.take.default, given["weight"], labels))
    return call(aten.masked_fill.Scalar, call(aten.neg.default, result), ignored, 0)


def centred_of(call: Writer, x: Any, axes: list[int]) -> tuple[Any, Any, Any]:
    """`x` less its mean, that mean, and the variance, all in at least float32."""
    wide = torch.promote_types(x.fake.dtype, torch.float32)
    x = x if wide == x.fake.dtype else call(aten.to.dtype, x, wide)
    mean = call(aten.mean.dim, x, axes, True)
    centred = call(aten.sub.Tensor, x, mean)
    return centred, mean, call(aten.mean.dim, call(aten.square.default, centred), axes, True)


def moments(call: Writer, name: str, given: dict[str, Any]) -> list[Any]:
    """The results of `std`, `var` or `var_mean`, from means."""
    x = given["self"]
    axes = list(given.get("dim") or range(x.fake.ndim))
    _, mean, variance = centred_of(call, x, axes)
    correction = int(given["unbiased"]) if "unbiased" in given else given["correction"]
    count = x.fake.numel() // mean.fake.numel()
    free = count - (1 if correction is None else correction)
    variance = call(aten.mul.Tensor, variance, count / free if free > 0 else torch.nan)
    results = [_root(call, variance) if name == "std" else variance]
    if name == "var_mean":
        results.append(mean)
    return [
        each if given.get("keepdim") else call(aten.squeeze.dims, each, axes) for each in results
    ]
