"""Operators that are recorded as others, because they would be wrong or slow in a region."""

from dataclasses import replace
from typing import Any

import torch

from piper.frontends.pytorch.capture.arguments import Arguments
from piper.frontends.pytorch.capture.functionalize import Recorder, Traced
from piper.frontends.pytorch.capture.masks import is_causal
from piper.frontends.util import torch_internals

aten = torch.ops.aten
NONE, MEAN, SUM = 0, 1, 2  # torch's numbers for the reductions of a loss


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
        lengths = (arguments[operand].fake.shape[-2] for operand in ("query", "key"))
        key = recorder.read(mask), *lengths
        if key not in recorder.causal:  # all layers have the same mask
            recorder.causal[key] = is_causal(recorder.tape, *key)
        if recorder.causal[key]:
            arguments = arguments | {"attn_mask": None, "is_causal": True}
    if name in ("batch_norm", "instance_norm") and arguments["running_mean"] is not None:
        if arguments.get("training") or arguments.get("use_input_stats"):
            return _normalise(recorder, op, arguments, result)
    if name in ("copy_", "fill_", "zero_") and _is_untouched_buffer(recorder, arguments["self"]):
        source = arguments.get("src", arguments.get("value", 0))
        return _overwrite(recorder, arguments["self"], source)
    if op is aten.nanmean.default:
        return _mean_of_numbers(recorder, arguments)
    if op.namespace == "aten" and arguments.get("reduction") in (MEAN, SUM):
        ignores = "ignore_index" in arguments and not arguments["target"].fake.is_floating_point()
        if isinstance(result, torch.Tensor) and (ignores or arguments["reduction"] == SUM):
            return _reduce(recorder, op, arguments, result.dtype)
    return recorder.call(op, arguments, result)


def _is_untouched_buffer(recorder: Recorder, tensor: Traced) -> bool:
    """Whether it is all of a buffer, as the step before has left it."""
    base, view = recorder.layouts(tensor)
    return base == view and tensor.aliases.base in recorder.tape.meta.weight_names


def _overwrite(recorder: Recorder, buffer: Traced, source: Any) -> Traced:
    """Records a copy to all of a buffer without its old value, so that no microbatch waits for another."""
    call, fake = recorder.apply, buffer.fake
    if isinstance(source, Traced):
        new = call(aten.expand.default, call(aten.to.dtype, source, fake.dtype), list(fake.shape))
        new = call(aten.clone.default, new)
    else:
        with fake.fake_mode:  # type: ignore[attr-defined]
            result = torch.empty_like(fake)
        full = torch_internals.arguments(aten.full.default, [list(fake.shape), source], {})
        new = recorder.call(
            aten.full.default, full | {"dtype": fake.dtype, "device": fake.device}, result
        )
    # There is no earlier history for autograd to keep.
    with recorder.under(grad=True, autocast=recorder.autocast):
        recorder.write(replace(buffer, grad=True), new.value)
    return buffer


def _normalise(recorder: Recorder, op: Any, arguments: Arguments, result: Any) -> Traced:
    """Records a norm and, apart from it, the change to its running statistics that it does not declare."""
    call, x = recorder.apply, arguments["input"]
    output = recorder.call(op, arguments | {"running_mean": None, "running_var": None}, result)
    per_example = "use_input_stats" in arguments
    axes = [*([] if per_example else [0]), *range(2, x.fake.ndim)]
    with recorder.under(grad=False, autocast=None):
        x = call(aten.to.dtype, x, arguments["running_mean"].fake.dtype)
        variance, mean = call(aten.var_mean.correction, x, axes, correction=1)
        for name, observed in (("running_mean", mean), ("running_var", variance)):
            observed = call(aten.mean.dim, observed, [0]) if per_example else observed
            call(aten.lerp_.Scalar, arguments[name], observed, arguments["momentum"])
    return output  # type: ignore[no-any-return]


def _mean_of_numbers(recorder: Recorder, arguments: Arguments) -> Any:
    """`nanmean` as a sum over a count, each of which can be put together from pieces."""
    call, x = recorder.apply, arguments["self"]
    is_number = call(aten.logical_not.default, call(aten.isnan.default, x))
    count = call(aten.sum.dim_IntList, is_number, arguments["dim"], arguments["keepdim"])
    return call(aten.div.Tensor, recorder.call(aten.nansum.default, arguments), count)


def _reduce(recorder: Recorder, op: Any, arguments: Arguments, dtype: torch.dtype) -> Any:
    """Spells out a loss's reduction. A mean that skips labels divides by the whole batch's count."""
    call, is_autocast = recorder.apply, recorder.autocast is not None
    with recorder.under(grad=recorder.grad, autocast=None):
        if is_autocast:  # which computes losses in float32
            dtype = torch.promote_types(dtype, torch.float32)
            arguments = arguments | {
                name: call(aten.to.dtype, operand, dtype)
                for name, operand in arguments.items()
                if isinstance(operand, Traced) and operand.fake.is_floating_point()
            }
        wide = torch.promote_types(dtype, torch.float32)
        terms = recorder.call(op, arguments | {"reduction": NONE})
        total = call(aten.sum.default, terms, dtype=wide)
        if arguments["reduction"] == MEAN:
            total = call(aten.div.Tensor, total, _count_of_labels(recorder, arguments, wide))
        return total if wide == dtype else call(aten.to.dtype, total, dtype)


def _count_of_labels(recorder: Recorder, arguments: Arguments, dtype: torch.dtype) -> Any:
    """How many of the whole batch's labels are not ignored, or the sum of their classes' weights."""
    call = recorder.apply
    counted = call(aten.ne.Scalar, arguments["target"], arguments["ignore_index"])
    if arguments["weight"] is not None:
        classes = call(aten.mul.Tensor, arguments["target"], counted)
        weights = call(aten.take.default, arguments["weight"], classes)
        counted = call(aten.mul.Tensor, weights, counted)
    count = call(aten.sum.default, counted, dtype=dtype)
    recorder.tape.pooled(recorder.read(count))
    return count
