"""Takes over an optimizer's state in the layouts of `torch.distributed.checkpoint.state_dict`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from piper.errors import CheckpointError
from piper.frontends.pytorch.optim.combined import AnyOptimizer, members_of
from piper.frontends.pytorch.optim.optimizers import OptimizerSpec, Settings, fields_of, hollow
from piper.frontends.pytorch.state.pretrained.wrappers import without_torch_wrappers
from piper.frontends.util.torch_tensors import first_names, tensor_at
from piper.util import printing

_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
"""How a step is computed, which the run's own optimizer goes on to say."""
_OF_NEWER_RELEASES = ("maximize", "decoupled_weight_decay")
_NAMES = ("params", "param_names")

Entries = Mapping[str, Any]
"""One optimizer's state dict, with the keys of its nested dicts and lists joined by dots."""


class _Saved(NamedTuple):
    """The saved settings and state of each parameter, by its name in the model where that is known."""

    settings: dict[str, dict[str, Any]]
    state: dict[str, dict[str, Any]]


def import_optimizer(
    model: nn.Module, optimizer: AnyOptimizer, saved: Sequence[Entries]
) -> tuple[Settings, dict[str, Any], dict[str, torch.Tensor]]:
    """Returns the groups' settings, the notes of the state, and which saved tensor each array is."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    spec = OptimizerSpec.of(optimizer, names, names.values())
    by_name = _by_parameter(saved, spec.groups, first_names(model))
    held = [name for group in spec.groups for name in group]
    trained = [name for name in held if tensor_at(model, name).requires_grad]
    if lacking := [name for name in trained if name not in by_name.settings]:
        raise _misfit(f"lacks {printing.some(lacking)}")
    if extra := sorted(by_name.state.keys() - set(held)):
        raise _misfit(f"also has {printing.some(extra)}")
    owners = [member for member in members_of(optimizer) for _ in member.param_groups]
    settings = [
        _settings(owner, own, {n: by_name.settings[n] for n in group if n in by_name.settings})
        for owner, own, group in zip(owners, spec.settings, spec.groups, strict=True)
    ]
    _check_fields(model, replace(spec, settings=settings, state={}), by_name.state)
    notes = {f"state/{name}": hollow(state) for name, state in by_name.state.items()}
    tensors = {
        k: x for name, state in by_name.state.items() for k, x in fields_of(name, state).items()
    }
    return settings, notes, tensors


def _misfit(problem: str) -> CheckpointError:
    return CheckpointError(
        f"The optimizer's state in the checkpoint {problem}.\nNothing was changed."
    )


def _below(prefix: str, entries: Entries) -> dict[str, dict[str, Any]]:
    """The entries `prefix` + owner + "." + field, by owner and field."""
    owners: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in entries.items():
        if key.startswith(prefix):
            owner, _, field = key.removeprefix(prefix).rpartition(".")
            owners[owner][field] = value
    return owners


def _by_parameter(
    saved: Sequence[Entries], own_groups: Sequence[Sequence[str]], aliases: Mapping[str, str]
) -> _Saved:
    """Undoes the layout: nested or flattened, by names or, as `state_dict()` has it, by positions."""
    keys = {without_torch_wrappers(alias): key for alias, key in aliases.items()}
    result, remaining = _Saved({}, {}), list(own_groups)
    for entries in saved:
        groups, by_position = _below("param_groups.", entries), dict[str, str]()
        is_nested = all("params" in group for group in groups.values())
        for owner in sorted(groups, key=int) if is_nested else groups:
            members = groups[owner]["params"] if is_nested else [owner]
            own = remaining.pop(0) if is_nested and remaining else []
            if members and isinstance(members[0], int):
                if len(members) != len(own):
                    raise _misfit(f"has {len(members)} parameters in group {owner}, not {len(own)}")
                by_position |= dict(zip(map(str, members), own, strict=True))
                members = own
            settings = {name: value for name, value in groups[owner].items() if name not in _NAMES}
            result.settings.update(
                {keys.get(without_torch_wrappers(n), n): settings for n in members}
            )
        for owner, state in _below("state.", entries).items():
            name = by_position.get(owner) or keys.get(without_torch_wrappers(owner), owner)
            result.state[name] = state
    return result


def _settings(
    optimizer: torch.optim.Optimizer, own: dict[str, Any], saved: Mapping[str, dict[str, Any]]
) -> dict[str, Any]:
    """One group's settings, from those that were saved for each of its parameters."""
    if not saved:
        return own
    (first, settings), kind = next(iter(saved.items())), type(optimizer).__name__
    for name, other in saved.items():
        if repr(other) != repr(settings):
            raise _misfit(f"has {first} and {name} in different parameter groups")
    needed = optimizer.defaults.keys() - {*_IMPLEMENTATION, *_OF_NEWER_RELEASES}
    if lacking := sorted(needed - settings.keys()):
        raise _misfit(f"is not of {kind}, as it lacks the setting {printing.some(lacking)}")
    decay = "decoupled_weight_decay"
    if decay in own and settings.get(decay, own[decay]) != own[decay]:
        raise _misfit(f"is not of {kind}, as it has {decay}={settings[decay]}")
    return own | {name: value for name, value in settings.items() if name not in _IMPLEMENTATION}


def _check_fields(model: nn.Module, spec: OptimizerSpec, saved: Mapping[str, Any]) -> None:
    """Refuses state that is not what a step of the optimizer makes, which is tried on tiny weights."""
    trials = {}
    for name in (name for group in spec.groups for name in group):
        trials[name] = nn.Parameter(torch.ones([2] * tensor_at(model, name).ndim, device="cpu"))
        trials[name].grad = torch.ones_like(trials[name])
    settings = [
        group | dict.fromkeys(group.keys() & _IMPLEMENTATION, False) for group in spec.settings
    ]
    optimizer = replace(spec, settings=settings).build(trials)
    optimizer.step()
    for name, state in saved.items():
        wanted, shape = optimizer.state.get(trials[name], {}), tensor_at(model, name).shape
        if differing := sorted(wanted.keys() ^ state.keys()):
            verb = "lacks" if differing[0] in wanted else "also has"
            raise _misfit(f"is of another optimizer, as it {verb} {differing[0]} for {name}")
        for field, trial in wanted.items():
            if isinstance(trial, torch.Tensor) and shape and trial.shape == trials[name].shape:
                if getattr(state[field], "shape", None) != shape:
                    raise _misfit(f"has {field} for {name} in another shape than {list(shape)}")
