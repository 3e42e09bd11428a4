"""Finds the weights of a model of transformers in files, as `from_pretrained` would."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from piper.errors import CheckpointError
from piper.frontends.pytorch.state.pretrained import library_internals
from piper.frontends.pytorch.state.pretrained.wrappers import is_pretrained
from piper.frontends.state import expressions
from piper.frontends.state.expressions import NamedTensor
from piper.frontends.state.file_layout import Matches
from piper.frontends.util.torch_tensors import saved_tensors
from piper.util import printing

_OPTIONAL = r"(^|\.)(pooler\..*|masked_spec_embed|mask_token|num_batches_tracked)$"
"""Parts of a backbone that only some tasks use, and that the files of other tasks lack."""


def with_either_prefix(model: nn.Module, keys: Mapping[str, str]) -> dict[str, str]:
    """Adds the names that files have if they were saved with a head, or without this one."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    others = {name.removeprefix(prefix): key for name, key in keys.items()}
    return {prefix + name: key for name, key in keys.items()} | others | dict(keys)


def match_pretrained(
    model: nn.Module, tensors: Mapping[str, NamedTensor], key_of: Mapping[int, str]
) -> Matches:
    """Matches tensors by transformers' conversions. `key_of` is by the ids of the model's tensors."""
    state = saved_tensors(model)
    keys = {name: key_of[id(tensor)] for name, tensor in state.items()}
    matches = Matches(keys=with_either_prefix(model, keys))
    matches.ignored += library_internals.may_be_unexpected(model)
    renamed, converters = library_internals.conversions(model, tensors, state)
    for name, target in renamed.items():
        if target in keys:
            matches.weights.setdefault(keys[target], {})[name] = tensors[name]
        else:
            matches.renamed[tensors[name].name] = target
    for first, converter in converters.items():
        inputs = {name: tensors[name] for name in converter.patterns}
        try:
            results = expressions.trace(functools.partial(converter.convert, model, first), inputs)
        except Exception as error:
            raise CheckpointError(
                f"transformers cannot make {first} of {printing.some(list(inputs))}: {error}\n"
                "Use the files of this model, in a plain type such as bfloat16."
            ) from error
        for target in results.keys() & keys.keys():
            matches.weights.setdefault(keys[target], {})[target] = results[target]
    return matches


def backbone_of(model: Any) -> set[int]:
    """The ids of the tensors without which a model of transformers is not a pretrained one."""
    towers = [each for each in model.modules() if is_pretrained(each) and each.base_model is each]
    required = {
        id(tensor) for tower in towers or [model] for tensor in saved_tensors(tower).values()
    }
    state = saved_tensors(model).items()
    return {id(x) for name, x in state if id(x) in required and not is_optional(model, name)}


def is_optional(model: nn.Module, name: str) -> bool:
    """Whether a model of transformers is itself even without the tensor of this name."""
    return any(
        re.search(each, name) for each in (_OPTIONAL, *library_internals.may_be_missing(model))
    )
