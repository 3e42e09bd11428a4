"""Lays out a model of transformers so that `from_pretrained` gives it back, or refuses to."""

import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from piper.errors import CheckpointError
from piper.frontends.pytorch.state.pretrained import library_internals
from piper.frontends.pytorch.state.pretrained.reading import is_optional, match_pretrained
from piper.frontends.pytorch.state.pretrained.wrappers import is_pretrained
from piper.frontends.state import expressions
from piper.frontends.state.expressions import Expression, NamedTensor, TensorCall
from piper.frontends.state.file_layout import CONFIGURATIONS, ExportContents
from piper.frontends.util.torch_tensors import keys_by_id, named_tensors, saved_tensors, twin_of
from piper.util import printing
from piper.util.source_info import warn


def state_dict_export(model: nn.Module, key_of: Mapping[int, str]) -> ExportContents:
    """The export of any model, by the names that `load_state_dict` takes."""
    first_names: dict[str, tuple[str, torch.Tensor]] = {}
    for name, tensor in saved_tensors(model).items():
        first_names.setdefault(key_of[id(tensor)], (name, tensor))
    tensors = {name: NamedTensor(key, tuple(x.shape)) for key, (name, x) in first_names.items()}
    if any(map(is_pretrained, model.modules())):  # whose configuration is not that of the whole
        return ExportContents(tensors, lambda folder: None, CONFIGURATIONS)
    return ExportContents(tensors, functools.partial(write_configurations, model))


def pretrained_export(model: Any, key_of: Mapping[int, str]) -> ExportContents:
    """The export of a model with no wrappers. `key_of` is by the ids of its tensors."""
    rebuilt = _rebuilt(model)
    wanted = saved_tensors(rebuilt)
    state = _without_own_parametrisations(model, key_of, wanted)
    _check_architecture(rebuilt, state)
    for name, source in getattr(rebuilt, "all_tied_weights_keys", {}).items():
        if name != source and name in state and state[name] == state.get(source):
            del state[name]
    published = expressions.trace(functools.partial(library_internals.as_published, model), state)
    for tensors in (published, state):
        if _loads_back(rebuilt, tensors, state):
            write = functools.partial(write_configurations, model)
            return ExportContents(tensors, write, CONFIGURATIONS)
    raise CheckpointError(
        f"transformers would not load the weights of {type(model).__name__} back from either of its "
        "layouts.\nUse run.save, or run.write_back()."
    )


def _class_of(model: nn.Module) -> Any:
    return parametrize.type_before_parametrizations(model)


def _rebuilt(model: Any) -> Any:
    """The model that `from_pretrained` would build of the configuration, on `meta`."""
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return _class_of(model)(copy.deepcopy(model.config))
    except TypeError:  # a subclass with arguments of its own, which only the user knows
        return model


def _without_own_parametrisations(
    model: nn.Module, key_of: Mapping[int, str], wanted: Mapping[str, torch.Tensor]
) -> dict[str, Expression]:
    """The model's state, with the results of any parametrisation that its class does not make."""

    def named(tensor: torch.Tensor) -> NamedTensor:
        return NamedTensor(key_of[id(tensor)], tuple(tensor.shape))

    state: dict[str, Expression] = {name: named(x) for name, x in saved_tensors(model).items()}
    for path, module in model.named_modules(remove_duplicate=False):
        name = f".{path}".replace(".parametrizations.", ".")[1:]
        if isinstance(module, parametrize.ParametrizationList) and name in wanted:
            inputs = {inner: named(tensor) for inner, tensor in named_tensors(module)}
            state = {other: x for other, x in state.items() if not other.startswith(f"{path}.")}
            state[name] = TensorCall(
                _parametrised, (module, inputs), shape=tuple(wanted[name].shape)
            )
    return state


def _parametrised(parametrisations: nn.Module, values: Mapping[str, torch.Tensor]) -> Any:
    with torch.no_grad():
        return twin_of(parametrisations, values).eval()()


def _check_architecture(rebuilt: nn.Module, state: Mapping[str, Expression]) -> None:
    """Refuses a model that has been changed in ways that its configuration does not record."""
    wanted, modules = saved_tensors(rebuilt), dict(rebuilt.named_modules(remove_duplicate=False))
    extra = [name for name in state if name not in wanted]
    problems = {
        "lacks": [name for name in wanted if name not in state and not is_optional(rebuilt, name)],
        "has another shape of": [
            name for name in wanted if name in state and state[name].shape != wanted[name].shape
        ],
        "also has": [name for name in extra if "." in name and name.partition(".")[0] in modules],
    }
    kind = type(rebuilt).__name__
    for problem, names in problems.items():
        if names:
            raise CheckpointError(
                f"The model {problem} {printing.some(names)}, unlike the {kind} that its config "
                "describes, so from_pretrained would not give it back.\nSet the config to match, or "
                "use run.save or run.write_back()."
            )
    if extra:
        warn(f"The export has {printing.some(extra)}, which {kind}.from_pretrained leaves out.")


def _loads_back(
    rebuilt: nn.Module, tensors: Mapping[str, Expression], state: Mapping[str, Expression]
) -> bool:
    """Whether `from_pretrained` would make each tensor of the files that were made of it."""
    files = {name: NamedTensor(name, each.shape) for name, each in tensors.items()}
    key_of = keys_by_id(rebuilt)
    try:
        matches = match_pretrained(rebuilt, files, key_of)
    except CheckpointError:
        return False

    def restores(loaded: Expression, original: Expression) -> bool:
        read = (tensors[name] for name in expressions.inputs_of(loaded))
        sources = {key for each in read for key in expressions.inputs_of(each)}
        return loaded.shape == original.shape and sources >= set(expressions.inputs_of(original))

    return all(
        any(restores(x, state[name]) for x in matches.weights.get(key_of[id(tensor)], {}).values())
        for name, tensor in saved_tensors(rebuilt).items()
        if name in state
    )


def write_configurations(model: Any, folder: Path) -> None:
    """Writes what `from_pretrained` needs beside the weights, as far as the model has it."""
    if hasattr(getattr(model, "config", None), "save_pretrained"):
        config = copy.deepcopy(model.config)
        _set_dtype(config, _dtype_of(model))  # it still has the type that the model was loaded in
        config.architectures = [_class_of(model).__name__]
        vars(config).pop("transformers_weights", None)  # the name of the file that it came from
        if getattr(model, "is_remote_code", lambda: False)():
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
    if hasattr(getattr(model, "generation_config", None), "save_pretrained"):
        model.generation_config.save_pretrained(folder)


def _dtype_of(model: nn.Module) -> torch.dtype:
    """The narrowest type in which `from_pretrained` would round no weight."""
    floats = {name: p.dtype for name, p in model.named_parameters() if p.is_floating_point()}
    kept = library_internals.kept_in_float32(model)
    chosen = [dtype for name, dtype in floats.items() if not any(each in name for each in kept)]
    return max(chosen or floats.values(), key=lambda dtype: dtype.itemsize)


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for name in getattr(config, "sub_configs", ()):
        if (inner := getattr(config, name, None)) is not None:
            _set_dtype(inner, dtype)
