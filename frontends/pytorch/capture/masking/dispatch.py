"""Chooses the rewrite for each call that takes or makes something whose shape depends on the data."""

import math
from dataclasses import replace
from typing import Any, NoReturn

import torch

from piper.frontends.pytorch.capture import export_internals
from piper.frontends.pytorch.capture.arguments import Arguments, leaves_of
from piper.frontends.pytorch.capture.functionalize import Recorder, Traced
from piper.frontends.pytorch.capture.masking import (
    coordinates,
    indexing,
    numbers,
    reductions,
    rowwise,
)
from piper.frontends.pytorch.capture.masking.masker import Masker
from piper.frontends.pytorch.capture.masking.values import (
    DataDependent,
    DataNumber,
    Selected,
    SelectedBySample,
    Unknown,
    Unmaskable,
    dense_of,
    varying_axes,
)
from piper.frontends.pytorch.capture.rewrites import MEAN, SUM, record
from piper.frontends.pytorch.ops.calls import nested, tensors_in
from piper.frontends.util import torch_internals

aten = torch.ops.aten

_FILLED = ("empty", "full", "new_empty", "new_full", "new_ones", "new_zeros", "ones", "zeros")


def has_fixed_shapes(op: Any, arguments: Arguments, result: Any) -> bool:
    """Whether a call on ordinary tensors can be recorded as it is."""
    name = torch_internals.name(op)
    indices = arguments.get("indices", ()) if name in ("index", "index_put", "index_put_") else ()
    if name == "masked_select" or any(map(indexing.is_mask, indices)):
        return False
    results = tensors_in(result)
    return all(isinstance(each, torch.Tensor) and not varying_axes(each) for each in results)


def refuse(recorder: Recorder, value: Any) -> NoReturn:
    """Refuses a value that is needed, but is no tensor of a fixed shape."""
    if isinstance(value, Unknown):
        recorder.source, recorder.caller = value.place, ""
        recorder.refuse(value.problem, value.repair)
    recorder.refuse(
        "The shape of a result depends on the data, as a mask has picked its entries",
        "Reduce it, or return all positions together with the mask.",
    )


def record_masked(masker: Masker, op: Any, arguments: Arguments, result: Any) -> Any:
    """Records a call that involves such shapes or numbers. What cannot be recorded gives an `Unknown`."""
    recorder = masker.recorder
    is_operator = isinstance(op, torch_internals.OpOverload)
    changed = torch_internals.written(op) if is_operator else []
    try:
        if unknowns := leaves_of(arguments, Unknown):
            made = unknowns[0]
        elif not is_operator:
            made = numbers.computed(masker, op, arguments["operands"], result)
        elif changed:
            made = _in_place(masker, op, arguments, result)
        else:
            made = _rewritten_or_packed(masker, op, arguments, result)
    except Unmaskable as error:
        made = Unknown(*error.args, recorder.place)  # type: ignore[call-arg]
    if changed and isinstance(made, Unknown):
        refuse(recorder, made)
    if selected := leaves_of(made, Selected):
        for each, exported in zip(selected, tensors_in(result), strict=True):
            each.length = export_internals.settled(exported.shape[each.axis])
    return made


def _rewritten_or_packed(masker: Masker, op: Any, arguments: Arguments, result: Any) -> Any:
    """Rewrites a call with masks, or failing that gives it the picked entries themselves.

    That is possible if the model has fixed their number, as `view(4, 3)` does.
    """
    name = torch_internals.name(op)
    try:
        return _rewritten(masker, op, arguments, result)
    except Unmaskable:
        operands = leaves_of(arguments, DataDependent)
        if not operands or not all(isinstance(each, Selected) and each.length for each in operands):
            raise

    def packed(x: Any) -> Any:
        if not isinstance(x, Selected):
            return x
        assert x.length
        samples, *others = x.selection.shape
        is_by_sample = others and not x.axis and x.length % samples == 0
        regroups = name in rowwise.RESHAPES and _settled_shape(result)[:1] == [samples]
        return indexing.packed(masker, x, samples if is_by_sample and regroups else 1)

    return record(masker.recorder, op, nested(packed, arguments), None)


def _settled_shape(result: torch.Tensor) -> list[int | None]:
    return list(map(export_internals.settled, result.shape))


def _in_place(masker: Masker, op: Any, arguments: Arguments, result: Any) -> Any:
    """Records a call in place as its pure form, and writes the result to its target."""
    name = torch_internals.name(op)
    target: Any = arguments.get("self")
    pure_name = f"__{name[3:]}" if name.startswith("__i") else name.rstrip("_")
    pure = getattr(getattr(aten, pure_name, None), str(op).split(".")[-1], None)
    if pure is None or torch_internals.written(op) != ["self"] or torch.Tag.inplace_view in op.tags:
        raise Unmaskable(f"{name or op} changes in place something that depends on the data")
    new = _rewritten(masker, pure, arguments, result)
    if isinstance(new, Selected) != isinstance(target, Selected):
        raise Unmaskable(
            f"{name} pairs entries that a mask has picked with a fixed number of others"
        )
    old, new = dense_of(target), dense_of(new)
    masker.recorder.write(old, masker.recorder.read(masker.cast(new, old.fake.dtype)))
    if isinstance(target, Selected):
        target.coordinates, target.counts_up = (), False
    return target


def _rewritten(masker: Masker, op: Any, arguments: Arguments, result: Any) -> Any:
    """Records a pure call on dense tensors and masks, or raises `Unmaskable`."""
    name, x = torch_internals.name(op), arguments.get("self")
    if name in ("item", "_local_scalar_dense") and isinstance(x, Traced):
        return numbers.taken_from(masker, x, result)
    if name in ("sym_size", "sym_numel") and isinstance(x, Selected):
        return numbers.size_of(masker, x, arguments.get("dim"))
    if leaves_of(arguments, SelectedBySample):
        return _by_sample(masker, name, arguments)
    if name in rowwise.RESHAPES and isinstance(x, Selected):
        return rowwise.reshaped(masker, x, result)
    if leaves_of(arguments, DataNumber):
        if isinstance(result, torch.Tensor) and (sized := _sized(masker, op, arguments, result)):
            return sized
        op, arguments = numbers.with_tensors(masker, op, arguments, result)
        if leaves_of(arguments, DataDependent):
            return _rewritten(masker, op, arguments, result)
        # Unlike a number, a 0-d tensor may widen the type.
        return masker.cast(record(masker.recorder, op, arguments, None), result.dtype)
    if (indexed := _indexed(masker, name, arguments)) is not None:
        return indexed
    if not leaves_of(arguments, Selected):
        is_settled = isinstance(result, torch.Tensor) and None not in _settled_shape(result)
        if is_settled and torch.Tag.dynamic_output_shape not in op.tags:
            return masker.recorder.call(op, arguments)  # it follows entries that were packed
        raise Unmaskable(f"The result of {name or op}, or its shape, depends on the data")
    return _on_selected(masker, op, arguments, result)


def _indexed(masker: Masker, name: str, arguments: Arguments) -> Any:
    """The result of an operator that picks positions, or reads or writes at them. None for any other."""
    x: Any = arguments.get("self", arguments.get("condition"))
    if name == "nonzero" and isinstance(x, Traced):
        return coordinates.nonzero(masker, x)
    if name in ("nonzero_numpy", "where") and len(arguments) == 1 and isinstance(x, Traced):
        return coordinates.columns(masker, masker.selection(x))
    if name == "masked_select":
        return indexing.masked_select(masker, x, arguments["mask"])
    if name == "masked_scatter" and len(leaves_of([x, arguments["mask"]], Traced)) == 2:
        return indexing.masked_scatter(masker, x, arguments["mask"], arguments["source"])
    if name == "gather" and (column := coordinates.gathered_at(masker, arguments)):
        return indexing.read(masker, x, [*[None] * column.axis, replace(column, axis=0)])
    if name in ("index", "index_put"):
        indices = arguments["indices"]
    elif name in ("index_add", "index_copy", "index_select"):
        rank = dense_of(x).fake.ndim
        indices = [*[None] * (arguments["dim"] % rank), arguments["index"]]
    else:
        return None
    if not leaves_of(indices, Selected) and not any(map(indexing.is_mask, indices)):
        return None
    if name in ("index", "index_select"):
        return indexing.read(masker, x, indices)
    values = arguments.get("values") or arguments["source"]
    if arguments.get("alpha", 1) != 1:
        product = {"self": values, "other": arguments["alpha"]}
        values = _rewritten(masker, aten.mul.Tensor, product, None)
    adds = arguments.get("accumulate", name == "index_add")
    if isinstance(x, Traced):
        return indexing.written(masker, x, indices, values, adds)
    return Selected(indexing.written(masker, x, indices, values, adds), x.axis, x.selection)


def _on_selected(masker: Masker, op: Any, arguments: Arguments, result: Any) -> Any:
    """Records a call that computes with picked entries."""
    name = torch_internals.name(op)
    x: Any = arguments.get("self")
    if op.namespace != "aten":
        if name == "ctc_loss":
            return reductions.ctc_loss(masker, op, arguments, result)
        raise Unmaskable(
            "An operator or an autograd.Function that Piper cannot see into takes entries that a mask "
            "has picked, whose number depends on the data"
        )
    if reductions.is_reduction(op, arguments):
        return reductions.reduced(masker, op, arguments, result)
    if arguments.get("reduction") in (MEAN, SUM):
        return reductions.loss(masker, op, arguments, result)
    if name == "cat" and [axis := arguments["dim"] % result.ndim] == varying_axes(result):
        return rowwise.joined(masker, arguments["tensors"], axis)
    if name == "select" and arguments["index"] in (0, -1) and not varying_axes(result):
        if math.prod(x.dense.fake.shape[: x.axis]) == 1:  # all positions count as one sample
            dense = masker.reshape(x.dense, x.dense.fake.shape[x.axis :])
            sample = Selected(dense, 0, replace(x.selection, shape=(1, x.selection.size)))
            end = rowwise.end_of_each_sample(masker, sample, last=bool(arguments["index"]))
            return masker.reshape(end, result.shape)
    if name.startswith("new_") and isinstance(x, Selected):
        return masker.recorder.call(op, arguments | {"self": x.dense}, result)
    if name == "type_as" and isinstance(arguments["other"], Selected):
        cast = torch_internals.arguments(aten.to.dtype, [x, result.dtype], {})
        return _rewritten(masker, aten.to.dtype, cast, result)
    if name == "expand_as":
        both = {"tensors": [x, arguments["other"]]}
        return rowwise.at_all_positions(masker, aten.broadcast_tensors.default, both)[0]
    if torch.Tag.pointwise in op.tags:
        like = leaves_of(arguments, Selected)[0]
        arguments = nested(lambda each: indexing.spread_like(masker, each, like), arguments)
    made = rowwise.at_all_positions(masker, op, arguments)
    if isinstance(x, Selected):
        return coordinates.kept_track_of(masker, name, arguments, made)
    return made


def _sized(masker: Masker, op: Any, arguments: Arguments, result: torch.Tensor) -> Selected | None:
    """A new or broadcast tensor with an entry for each picked position, as `torch.ones(x[mask].shape)`."""
    name, x = torch_internals.name(op), arguments.get("self")
    [count, *others] = leaves_of(arguments, DataNumber)
    if others or not count.count_of or len(varying_axes(result)) != 1:
        return None
    selection, [axis] = count.count_of, varying_axes(result)
    if op is aten.arange.default:
        ranks = masker(aten.cumsum.default, masker.mask(selection, [selection.size]), 0)
        dense = masker.cast(masker(aten.sub.Tensor, ranks, 1), result.dtype)
        return Selected(dense, 0, selection, counts_up=True)
    if name not in (*_FILLED, "expand") or count not in arguments["size"]:
        return None
    if isinstance(x, Selected) and name == "expand":
        masker.shared_selection([x, Selected(x.dense, x.axis, selection)], name)
    sizes = [selection.size if each is count else each for each in arguments["size"]]
    given = nested(dense_of, arguments)
    given["size"] = sizes
    dense = masker.recorder.call(op, given) if x else masker.make(op, **given)
    made = Selected(dense, axis, selection)
    if name == "expand" and isinstance(x, Selected) and len(x.coordinates) == 1:
        made.coordinates = x.coordinates
    return masker.guarded(made) if name == "expand" and isinstance(x, Traced) else made


def _by_sample(masker: Masker, name: str, arguments: Arguments) -> Any:
    """Records the one use of a `SelectedBySample` that is known: each sample's first or last entry."""
    x = arguments.get("self")
    if isinstance(x, SelectedBySample) and name == "select" and arguments["index"] in (0, -1):
        if arguments["dim"] % (x.selected.dense.fake.ndim + 1) == 1:
            return rowwise.end_of_each_sample(masker, x.selected, last=bool(arguments["index"]))
    raise Unmaskable(
        f"{name} takes entries that a mask has picked and a reshape has regrouped by sample",
        "Put the picked positions into the batch as indices of shape [samples, count], and gather those.",
    )
