"""Reductions and losses over the picked positions, in which the others hold a neutral value."""

import math
from dataclasses import replace
from typing import Any

import torch

from piper.frontends.pytorch.capture.arguments import Arguments
from piper.frontends.pytorch.capture.functionalize import Traced
from piper.frontends.pytorch.capture.masking.masker import Masker
from piper.frontends.pytorch.capture.masking.rowwise import at_all_positions
from piper.frontends.pytorch.capture.masking.values import Selected, Unmaskable
from piper.frontends.pytorch.capture.rewrites import MEAN, NONE, record
from piper.frontends.util import torch_internals

aten = torch.ops.aten

_NEUTRAL = {
    **dict.fromkeys(("any", "count_nonzero", "cumsum", "_is_any_true", "nansum", "sum"), 0),
    **dict.fromkeys(("linalg_norm", "linalg_vector_norm", "norm"), 0),
    **dict.fromkeys(("all", "cumprod", "_is_all_true", "prod"), 1),
    **dict.fromkeys(("amax", "log_softmax", "logsumexp", "max", "softmax"), -math.inf),
    **dict.fromkeys(("amin", "min"), math.inf),
    "nanmean": math.nan,
}
_SCANS = ("cumprod", "cumsum", "log_softmax", "softmax")
"""They keep the axis that they work along."""
_AVERAGES = ("mean", "std", "var")


def is_reduction(op: Any, arguments: Arguments) -> bool:
    """Whether it is one that a mask can stand in, and works along the positions."""
    name, x = torch_internals.name(op), arguments.get("self")
    is_known = (name in _NEUTRAL or name in _AVERAGES) and "other" not in arguments
    return is_known and isinstance(x, Selected) and x.axis in _axes(x, arguments)


def _axes(x: Selected, arguments: Arguments) -> list[int]:
    given, rank = arguments.get("dim"), x.dense.fake.ndim
    return [axis % rank for axis in ([given] if isinstance(given, int) else given or range(rank))]


def reduced(masker: Masker, op: Any, arguments: Arguments, result: Any) -> Any:
    name, x = torch_internals.name(op), arguments["self"]
    if name in _AVERAGES:
        return masker.cast(_average(masker, name, arguments), result.dtype)
    order = arguments.get("ord", arguments.get("p")) or 2
    if not isinstance(result, torch.Tensor) or isinstance(order, str) or order < 0:
        raise Unmaskable(
            f"This form of {name} takes entries that a mask has picked, whose number depends on the data",
            "Use amax or amin for the values alone, or fill the other entries with torch.where.",
        )
    neutral, dtype = _NEUTRAL[name], x.dense.fake.dtype
    if math.isinf(neutral) and not dtype.is_floating_point:
        limits = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        neutral = limits[neutral > 0]
    made = record(masker.recorder, op, arguments | {"self": masker.fill(x, neutral)}, None)
    return masker.guarded(Selected(made, x.axis, x.selection)) if name in _SCANS else made


def _average(masker: Masker, name: str, arguments: Arguments) -> Any:
    """A mean, a variance or a deviation, as a sum over a count. Each can be put together from pieces."""
    x: Selected = arguments["self"]
    axes, shape = _axes(x, arguments), x.dense.fake.shape
    wide = torch.promote_types(arguments.get("dtype") or x.dense.fake.dtype, torch.float32)
    count = masker.count(x.selection, math.prod(shape[axis] for axis in axes if axis != x.axis))

    def total(terms: Selected, keepdim: bool = arguments.get("keepdim", False)) -> Any:
        return masker(aten.sum.dim_IntList, masker.fill(terms, 0), axes, keepdim, dtype=wide)

    if name == "mean":
        return masker(aten.div.Tensor, total(x), count)
    mean = masker(aten.div.Tensor, total(x, keepdim=True), count)
    deviations = replace(x, dense=masker(aten.sub.Tensor, masker.fill(x, 0), mean))
    squares = replace(x, dense=masker(aten.square.default, masker.fill(deviations, 0)))
    correction = arguments.get("correction", int(arguments.get("unbiased", True)))
    freedom = masker(
        aten.sub.Tensor, masker.cast(count, wide), 1 if correction is None else correction
    )
    variance = masker(aten.div.Tensor, total(squares), masker(aten.clamp_min.default, freedom, 0))
    return variance if name == "var" else masker(aten.sqrt.default, variance)


def loss(masker: Masker, op: Any, arguments: Arguments, result: torch.Tensor) -> Any:
    """A loss function that takes the mean or the sum over picked positions."""
    scores, target = arguments.get("self"), arguments.get("target")
    if (
        "ignore_index" in arguments
        and isinstance(scores, Selected)
        and isinstance(target, Selected)
    ):
        if not target.dense.fake.is_floating_point() and scores.axis == target.axis == 0:
            masker.shared_selection([scores, target], torch_internals.name(op))
            labels = replace(target, dense=masker.cast(target.dense, torch.int64))
            ignoring = masker.fill(labels, arguments["ignore_index"])
            dense = {"self": masker.fill(scores), "target": ignoring}
            return record(masker.recorder, op, arguments | dense, result)
    terms = at_all_positions(masker, op, arguments | {"reduction": NONE})
    if arguments["reduction"] == MEAN:
        return masker.cast(_average(masker, "mean", {"self": terms}), result.dtype)
    return masker(aten.sum.default, masker.fill(terms, 0))


def ctc_loss(masker: Masker, op: Any, arguments: Arguments, result: torch.Tensor) -> Any:
    """The CTC loss of `labels[mask]`, which lists each sample's labels end to end."""
    targets, lengths = arguments["targets"], arguments["target_lengths"]
    others = (arguments["log_probs"], arguments["input_lengths"], lengths)
    samples = len(result)
    if (
        not all(isinstance(each, Traced) for each in others)
        or targets.selection.shape[0] != samples
    ):
        raise Unmaskable(
            "ctc_loss takes entries that a mask has picked, whose number depends on the data",
            "Give it all samples, with padded targets of shape [samples, length].",
        )
    mask = masker.mask(targets.selection, [samples, targets.selection.size // samples])
    agree = masker(aten.eq.Tensor, masker(aten.sum.dim_IntList, mask, [1]), lengths)
    masker.recorder.check(
        masker(aten.all.default, agree), "target_lengths must count the labels that the mask picks."
    )
    padded = masker.reshape(masker.fill(targets), mask.fake.shape)
    padded = masker(aten.gather.default, padded, 1, masker.picked_first(mask))
    return masker.recorder.call(op, arguments | {"targets": padded}, result)
