"""The user's optimizer, made again in each worker for the weights that live there."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from piper.errors import CaptureError
from piper.frontends.pytorch.optim.combined import (
    AnyOptimizer,
    CombinedOptimizer,
    as_one,
    members_of,
    parameters_of,
)
from piper.frontends.state.shard_spec import FlatShard
from piper.frontends.util import torch_internals
from piper.frontends.util.trees import Tree

Settings = list[dict[str, Any]]


def settings_of(optimizer: AnyOptimizer) -> Settings:
    return [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]


def own_attributes(optimizer: AnyOptimizer) -> dict[str, Any]:
    """The attributes that its class added.

    An LR scheduler also adds `step`, which is left out, as it is tied to the original optimizer.
    """
    if isinstance(optimizer, CombinedOptimizer):
        return _numbered([own_attributes(member) for member in optimizer.members])
    inherited = vars(Optimizer([torch.zeros(1)], {}))
    return {k: v for k, v in vars(optimizer).items() if k not in inherited and k != "step"}


def _numbered(attributes: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The attributes of each optimizer in one mapping. Of several, each name follows a position."""
    if len(attributes) == 1:
        return dict(attributes[0])
    return {f"{at}/{name}": each for at, own in enumerate(attributes) for name, each in own.items()}


def check_optimizer(optimizer: Optimizer, names: Mapping[int, str]) -> None:
    """Refuses an optimizer that workers could not run. `names` are the model's parameters', by id."""
    kind = type(optimizer).__name__
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise CaptureError(
            f"{kind} needs more than one dense gradient a step.\nUse another optimizer, such as AdamW."
        )
    if torch_internals.has_step_hooks(optimizer):
        raise CaptureError(f"The step hooks of {kind} would not run in the workers.\nRemove them.")
    for leaf in parameters_of(optimizer):
        if id(leaf) not in names:
            raise CaptureError(
                f"The optimizer holds a tensor of shape {list(leaf.shape)} that is no parameter of "
                "this model.\nMake the optimizer from model.parameters(), once the model is complete."
            )
    for name, value in own_attributes(optimizer).items():
        if isinstance(value, Optimizer) or any(id(leaf) in names for leaf in Tree.of(value).leaves):
            raise CaptureError(
                f"{kind} keeps parameters or another optimizer in its attribute {name}, so it cannot "
                "be divided among workers.\nUse an optimizer that needs only its param_groups, or "
                "give the inner ones themselves: optimizer=[first, second]."
            )


class _Member(NamedTuple):
    """One optimizer, without its groups and its state."""

    kind: type[Optimizer]
    defaults: dict[str, Any]
    attributes: dict[str, Any]
    group_count: int

    def build(self, groups: list[dict[str, Any]]) -> Optimizer:
        """Makes the optimizer without its constructor, whose arguments are unknown, from its attributes."""
        optimizer = self.kind.__new__(self.kind)
        Optimizer.__init__(optimizer, groups, dict(self.defaults))
        vars(optimizer).update(copy.deepcopy(self.attributes))
        return optimizer


@dataclass(frozen=True)
class OptimizerSpec:
    """An optimizer, or several, without the parameters."""

    members: tuple[_Member, ...]
    settings: Settings
    groups: list[list[str]]
    state: dict[str, Any]

    @staticmethod
    def of(
        optimizer: AnyOptimizer, names: Mapping[int, str], held: Iterable[str]
    ) -> "OptimizerSpec":
        wanted = set(held)
        groups = [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]
        return OptimizerSpec(
            tuple(
                _Member(type(each), each.defaults, own_attributes(each), len(each.param_groups))
                for each in members_of(optimizer)
            ),
            settings_of(optimizer),
            [[name for name in group if name in wanted] for group in groups],
            {names[id(p)]: state for p, state in optimizer.state.items() if names[id(p)] in wanted},
        )

    @property
    def attributes(self) -> dict[str, Any]:
        """As `own_attributes` gives them."""
        return _numbered([member.attributes for member in self.members])

    def build(self, parameters: Mapping[str, torch.Tensor]) -> AnyOptimizer:
        """Makes the optimizer for these parameters."""
        groups = (
            {**copy.deepcopy(settings), "params": [parameters[name] for name in names]}
            for settings, names in zip(self.settings, self.groups, strict=True)
        )
        optimizer = as_one([m.build(list(islice(groups, m.group_count))) for m in self.members])
        give_state(optimizer, parameters, copy.deepcopy(self.state))
        return optimizer

    def in_pieces(
        self, pieces: Mapping[str, FlatShard], arrays: Mapping[str, Any]
    ) -> "OptimizerSpec":
        """The same with each weight's state cut like its shard. `arrays` has the whole weights."""
        state = dict(self.state)
        for name, piece in pieces.items():
            if name in state and len(piece.elements) < arrays[name].numel():
                tree = Tree.of(state[name])
                state[name] = tree.build(piece.of(x) if x.ndim else x for x in tree.leaves)
        return replace(self, state=state)


def give_state(
    optimizer: AnyOptimizer, parameters: Mapping[str, torch.Tensor], state: Mapping[str, Any]
) -> None:
    """Sets parameters' state. `load_state_dict` would round it to a 16-bit parameter's type."""
    groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    for name, of_parameter in state.items():
        parameter, tree = parameters[name], Tree.of(of_parameter)
        group = groups[id(parameter)]
        on_host = () if group.get("fused") or group.get("capturable") else ("step",)
        optimizer.state[parameter] = tree.build(
            leaf if key in on_host else torch.as_tensor(leaf, device=parameter.device)
            for key, leaf in zip(tree.names, tree.leaves, strict=True)
        )


def fields_of(name: str, state: Any) -> dict[str, torch.Tensor]:
    """The tensors in one parameter's state, by their keys."""
    tree = Tree.of(state)
    named = zip(tree.names, tree.leaves, strict=True)
    return {f"{name}/{path}": torch.as_tensor(leaf) for path, leaf in named}


def has_values(state: Any) -> bool:
    """Whether a parameter's state has elements. What was made on meta is made again at the first step."""
    return not any(torch.as_tensor(leaf).is_meta for leaf in Tree.of(state).leaves)


def hollow(state: Any) -> Any:
    """A parameter's state with an empty tensor in the place of each."""
    tree = Tree.of(state)
    return tree.build(torch.empty(0) for _ in tree.leaves)


def take_notes(optimizer: AnyOptimizer, notes: Mapping[str, Any], skip_idle: bool = False) -> None:
    """Sets what an optimizer keeps outside its `state`, such as a counter in a group.

    `skip_idle` leaves out any that has no parameters.
    """
    members = members_of(optimizer)
    groups = [(member, group) for member in members for group in member.param_groups]
    for key, value in notes.items():
        kind, _, name = key.partition("/")
        if kind == "attribute":
            position, _, name = name.rpartition("/")
            member = members[int(position or 0)]
            entries = vars(member)
        elif kind == "group":
            position, _, name = name.partition("/")
            member, entries = groups[int(position)]
        else:
            continue
        if not skip_idle or parameters_of(member):
            entries[name] = copy.deepcopy(value)
