"""All that Piper uses of transformers and PEFT beyond their documented interfaces."""

import copy
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch


class Converter(NamedTuple):
    """One of transformers' conversions, with the tensors of the files that it takes."""

    transform: Any
    patterns: dict[str, str]
    """For each tensor's name, in order, the pattern that it matches."""

    def convert(
        self, model: Any, target: str, tensors: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """The model's tensors by name, of which `target` is the first."""
        transform = copy.deepcopy(self.transform)
        for name, pattern in self.patterns.items():
            transform.add_tensor(target, name, pattern, tensors[name])
        results = transform.convert(target, model=model, config=model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}


def conversions(
    model: Any, names: Iterable[str], state: Mapping[str, torch.Tensor]
) -> tuple[dict[str, str], dict[str, Converter]]:
    """What `from_pretrained` would do with tensors of these names, for a model with this `state`.

    Returns the new names of those that it takes as they are, and converters by their first result.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import (
        WeightConverter,
        WeightRenaming,
        dot_natural_key,
        rename_source_key,
    )

    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    changing = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in changing for pattern in each.source_patterns}
    context = (model.base_model_prefix, dict(state))
    renamed, converters = dict[str, str](), dict[str, Converter]()
    for name in sorted(names, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, changing, *context)
        if target not in state and name in state:
            target, pattern = rename_source_key(name, [], [], *context)
        if pattern is None or target not in state:
            renamed[name] = target
        else:
            converter = converters.setdefault(target, Converter(by_pattern[pattern], {}))
            converter.patterns[name] = pattern
    return renamed, converters


def as_published(model: Any, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors that `save_pretrained` would make of `state`."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, state))


def may_be_unexpected(model: Any) -> Collection[str]:
    """Regular expressions of the tensors in files that the model does without."""
    return getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()


def may_be_missing(model: Any) -> Collection[str]:
    """Regular expressions of the model's tensors that files need not have."""
    return model._keys_to_ignore_on_load_missing or ()


def kept_in_float32(model: Any) -> Collection[str]:
    """Parts of the names of weights that `from_pretrained` never narrows."""
    return getattr(model, "_keep_in_fp32_modules_strict", None) or ()


def was_read_from_files(adapter_config: Any) -> bool:
    """Whether PEFT has read this configuration from a saved adapter."""
    return hasattr(adapter_config, "_peft_version_missing")
