"""Operators that are recorded as others, because they would be wrong or slow in a region."""

from collections.abc import Callable
from typing import Any

import torch

from piper.frontends.pytorch.capture.functionalize import Recorder, Traced
from piper.frontends.pytorch.capture.masks import is_causal
from piper.frontends.util import torch_internals

aten = torch.ops.aten
_NONE, _MEAN, _SUM = 0, 1, 2  # torch's numbers for the reductions of a loss
Arguments = dict[str, Any]


def record(recorder: Recorder, op: Any, arguments: Arguments, result: Any) -> Any:
    """Records one call, or the calls that stand for it."""
    name = torch_internals.name(op)
    if op is aten.view.default:
        # Strides may differ once a value has crossed a boundary.
        op = aten.reshape.default
        arguments = {"self": arguments["self"], "shape": arguments["size"]}
    elif torch.Tag.inplace_view in op.tags and hasattr(aten, name.rstrip("_")):
        op = getattr(getattr(aten, name.rstrip("_")), str(op).split(".")[-1], op)
    if name == "scaled_dot_product_attention" and (mask := arguments["attn_mask"]):
        lengths = (arguments[each].fake.shape[-2] for each in ("query", "key"))
        if is_causal(recorder.tape, recorder.read(mask), *lengths):
            arguments = arguments | {"attn_mask": None, "is_causal": True}
    if name in ("batch_norm", "instance_norm") and arguments["running_mean"] is not None:
        if arguments.get("training") or arguments.get("use_input_stats"):
            return _normalise(recorder, op, arguments, result)
    if op is aten.nanmean.default:
        return _mean_of_numbers(recorder, arguments)
    if op.namespace == "aten" and arguments.get("reduction") in (_MEAN, _SUM):
        ignores = "ignore_index" in arguments and not arguments["target"].fake.is_floating_point()
        if isinstance(result, torch.Tensor) and (ignores or arguments["reduction"] == _SUM):
            return _reduce(recorder, op, arguments, result.dtype)
    return recorder.call(op, arguments, result)


def _caller(recorder: Recorder) -> Callable[..., Any]:
    def call(op: Any, *args: Any, **kwargs: Any) -> Any:
        return recorder.call(op, torch_internals.arguments(op, args, kwargs))

    return call


def _normalise(recorder: Recorder, op: Any, arguments: Arguments, result: Any) -> Traced:
    """Records a norm and, apart from it, the change to its running statistics that it does not declare."""
    call, x = _caller(recorder), arguments["input"]
    output = recorder.call(op, arguments | {"running_mean": None, "running_var": None}, result)
    outside, recorder.grad, recorder.autocast = (recorder.grad, recorder.autocast), False, None
    per_example = "use_input_stats" in arguments
    axes = [*([] if per_example else [0]), *range(2, x.fake.ndim)]
    x = call(aten.to.dtype, x, arguments["running_mean"].fake.dtype)
    variance, mean = call(aten.var_mean.correction, x, axes, correction=1)
    for name, observed in (("running_mean", mean), ("running_var", variance)):
        observed = call(aten.mean.dim, observed, [0]) if per_example else observed
        call(aten.lerp_.Scalar, arguments[name], observed, arguments["momentum"])
    recorder.grad, recorder.autocast = outside
    return output  # type: ignore[no-any-return]


def _mean_of_numbers(recorder: Recorder, arguments: Arguments) -> Any:
    """`nanmean` as a sum over a count, each of which can be put together from pieces."""
    call, x = _caller(recorder), arguments["self"]
    is_number = call(aten.logical_not.default, call(aten.isnan.default, x))
    count = call(aten.sum.dim_IntList, is_number, arguments["dim"], arguments["keepdim"])
    return call(aten.div.Tensor, recorder.call(aten.nansum.default, arguments), count)


def _reduce(recorder: Recorder, op: Any, arguments: Arguments, dtype: torch.dtype) -> Traced:
    """Spells out a loss's reduction. A mean that skips labels divides by the whole batch's count."""
    call = _caller(recorder)
    outside, recorder.autocast = recorder.autocast, None
    if outside:  # autocast computes losses in float32
        dtype = torch.promote_types(dtype, torch.float32)
        floats = [
            k for k, a in arguments.items() if isinstance(a, Traced) and a.fake.is_floating_point()
        ]
        arguments = arguments | {key: call(aten.to.dtype, arguments[key], dtype) for key in floats}
    wide = torch.promote_types(dtype, torch.float32)
    total = call(aten.sum.default, recorder.call(op, arguments | {"reduction": _NONE}), dtype=wide)
    if arguments["reduction"] == _MEAN:
        counted = call(aten.ne.Scalar, arguments["target"], arguments["ignore_index"])
        if arguments["weight"] is not None:
            classes = call(aten.mul.Tensor, arguments["target"], counted)
            weights = call(aten.take.default, arguments["weight"], classes)
            counted = call(aten.mul.Tensor, weights, counted)
        count = call(aten.sum.default, counted, dtype=wide)
        recorder.tape.pooled(recorder.read(count))
        total = call(aten.div.Tensor, total, count)
    total = total if wide == dtype else call(aten.to.dtype, total, dtype)
    recorder.autocast = outside
    return total  # type: ignore[no-any-return]
