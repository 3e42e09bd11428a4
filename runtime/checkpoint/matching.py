"""Finds a part's weights among the tensors of files, and refuses files that would change their meaning."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from piper.errors import CheckpointError
from piper.frontends.state.expressions import Expression, NamedTensor, inputs_of
from piper.frontends.state.file_layout import FileLayout, Matches
from piper.frontends.state.shard_spec import ShardMetadata
from piper.frontends.util.arrays import is_float
from piper.ir.regions import Array
from piper.runtime.checkpoint import unread, weight_files
from piper.runtime.checkpoint.boxes import ConvertedArray
from piper.runtime.checkpoint.file_tensors import FileTensors, kind_of
from piper.runtime.checkpoint.tensors import StoredArray
from piper.util import printing


class FoundWeights(NamedTuple):
    """The weights of one part that some files hold, and what to tell the user about the files."""

    weights: dict[str, StoredArray]
    """By the part's own keys."""
    misfits: dict[str, str]
    """For each weight that the files hold in a form that the model cannot take, why."""
    warnings: list[str]


def find(
    files: FileTensors, layout: FileLayout, file_prefixes: Sequence[str] = ("",), prefix: str = ""
) -> FoundWeights:
    """The weights of the part `prefix`, whose names in the files start with one of `file_prefixes`."""
    wanted = layout.arrays if files.kind == "checkpoint" else layout.names
    for file_prefix in file_prefixes:
        tensors = {
            name.removeprefix(file_prefix): NamedTensor(name, tensor.shape)
            for name, tensor in files.tensors.items()
            if name.startswith(file_prefix)
        }
        matches = layout.match(tensors, files.kind)
        if keys := [key for key in wanted if key in matches.weights]:
            break
    else:
        return FoundWeights({}, {}, [])

    matched = {
        name: layout.arrays[key]
        for key in keys
        for expression in matches.weights[key].values()
        for name in inputs_of(expression)
    }
    warnings, extra = list(files.warnings), _extra(files, matches, matched, file_prefix)
    if extra:
        warnings.append(f"{files.path} also has {printing.some(extra)}, which the model lacks.")
    if files.kind != "checkpoint":
        warnings += _check_plain(files, matched, extra)
    weights, misfits = {}, {}
    for key in keys:
        whole = ShardMetadata(prefix + key, layout.arrays[key])
        try:
            weights[key] = _one_weight(files, matches.weights[key], key, whole)
        except CheckpointError as error:
            misfits[key] = str(error)
    return FoundWeights(weights, misfits, warnings)


def _extra(
    files: FileTensors, matches: Matches, matched: Collection[str], prefix: str
) -> list[str]:
    """The unread tensors that deserve a warning, judged by their own names and by the model's."""
    known = {*matched, *(prefix + name for name in matches.keys)}
    read = {
        *matched,
        *(prefix + name for name, key in matches.keys.items() if key in matches.weights),
    }
    names = [name for name in files.tensors if name.startswith(prefix)]
    names = unread.unread_tensors(files.path, names, known, read, matches.ignored)
    renamed = {
        prefix + matches.renamed.get(name, name.removeprefix(prefix)): name for name in names
    }
    return [
        renamed[n] for n in unread.unread_tensors(files.path, renamed, known, read, matches.ignored)
    ]


def _one_weight(
    files: FileTensors, expressions: Mapping[str, Expression], key: str, whole: ShardMetadata
) -> StoredArray:
    """The weight that the files hold under all of these names."""
    stored: dict[str, StoredArray] = {}
    for name, expression in expressions.items():
        inputs = {each: files.tensors[each] for each in inputs_of(expression)}
        source = next(iter(inputs.values()))
        if (expression.shape, source.kind) != (whole.shape, kind_of(whole.whole)):
            raise CheckpointError(
                f"{source.file} has {key} as {source.kind} of shape {list(expression.shape)}, "
                f"not as {whole.whole}."
            )
        if isinstance(expression, NamedTensor):
            stored[name] = source.as_array(expression.name, whole)
        else:
            stored[name] = ConvertedArray(expression, {n: each.open for n, each in inputs.items()})
    first, *others = stored
    for other in others:
        if not torch.equal(stored[first].read(whole), stored[other].read(whole)):
            raise CheckpointError(
                f"{first} and {other} are one weight in the model, but differ in "
                f"{files.path}.\nUntie them before capture, as in `model.lm_head.weight = "
                "copy.deepcopy(model.lm_head.weight)`, or save the files with only the one that you mean."
            )
    return stored[first]


def _check_plain(
    files: FileTensors, matched: Mapping[str, Array], extra: Sequence[str]
) -> list[str]:
    """Refuses files that are quantised, and returns warnings if they may be."""
    path = files.path
    codes = [name for name in matched if files.tensors[name].narrow]
    widened = [name for name in codes if is_float(matched[name]) and matched[name].itemsize > 1]
    if widened and extra:
        raise CheckpointError(
            f"{path} has {printing.some(widened)} in 8 bits or fewer, and also "
            f"{printing.some(extra)}, which the model lacks and which may be their scales.\n"
            f"{unread.DEQUANTISE}"
        )
    model_decodes = (
        not widened and not extra and any(len(matched[name].shape) > 1 for name in codes)
    )
    if not model_decodes and (path.is_dir() or path.name in weight_files.entry_names(path.parent)):
        unread.check_not_quantised(path if path.is_dir() else path.parent)
    if not widened:
        return []
    return [f"{path} has {printing.some(widened)} in 8 bits or fewer, and no scales are applied."]
