"""A module's parameters and buffers, by name."""

import copy
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain

import torch
from torch import nn

from piper.frontends.util import torch_internals


def named_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters and buffers. Tied weights appear under each of their names."""
    return chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    )


def first_names(model: nn.Module) -> dict[str, str]:
    """For each name, the first that the same tensor has."""
    keys = keys_by_id(model)
    return {name: keys[id(each)] for name, each in named_tensors(model)}


def tensor_at(model: nn.Module, name: str) -> torch.Tensor:
    tensor: torch.Tensor = operator.attrgetter(name)(model)
    return tensor


def like(old: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`data`, as a parameter if `old` is one."""
    return nn.Parameter(data, old.requires_grad) if isinstance(old, nn.Parameter) else data


def set_tensor(model: nn.Module, old: torch.Tensor, data: torch.Tensor) -> None:
    """Puts `data` in the place of `old`, under all of its names."""
    _replace(model, {id(old): like(old, data)})


def _replace(model: nn.Module, new: Mapping[int, torch.Tensor]) -> None:
    for module in model.modules():
        for table in torch_internals.tensor_tables(module):
            table.update({name: new[id(old)] for name, old in table.items() if id(old) in new})


@contextmanager
def replacing(model: nn.Module, new: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """Within the block, the model has these tensors in place of its own, which are given by their ids.

    `torch.func.functional_call` does not give a module its own back if it is registered under two names.
    """
    saved = {
        module: [*map(dict, torch_internals.tensor_tables(module))] for module in model.modules()
    }
    try:
        _replace(model, new)
        yield
    finally:
        for module, tables in saved.items():
            for table, before in zip(torch_internals.tensor_tables(module), tables, strict=True):
                table.update(before)


def keys_by_id(model: nn.Module) -> dict[int, str]:
    """The first name of each tensor, by the tensor's id."""
    keys: dict[int, str] = {}
    for name, tensor in named_tensors(model):
        keys.setdefault(id(tensor), name)
    return keys


def saved_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers that `state_dict` has, by their names there."""
    by_name, by_id = dict(named_tensors(model)), keys_by_id(model)
    state = model.state_dict(keep_vars=True)  # whose hooks may rename a tensor, or copy it
    tensors = {name: x if id(x) in by_id else by_name.get(name) for name, x in state.items()}
    return {name: x for name, x in tensors.items() if x is not None}


def twin_of(model: nn.Module, values: Mapping[str, torch.Tensor]) -> nn.Module:
    """A copy of the model that holds these values, with all its other tensors on `meta`."""
    twins = {id(each): like(each, each.detach().to("meta")) for _, each in named_tensors(model)}
    for name, value in values.items():
        twins[id(tensor_at(model, name))] = like(tensor_at(model, name), value)
    return copy.deepcopy(model, twins)
