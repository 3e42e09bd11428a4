"""The state of a PyTorch model and its optimizer, by the names of `named_parameters`."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn

from piper.errors import PiperError, StrategyError
from piper.frontends.pytorch.optim.combined import AnyOptimizer, combine, members_of
from piper.frontends.pytorch.optim.optimizers import (
    fields_of,
    give_state,
    has_values,
    hollow,
    settings_of,
    take_notes,
)
from piper.frontends.pytorch.state.initialising import Initialiser
from piper.frontends.pytorch.state.optimizer_import import import_optimizer
from piper.frontends.pytorch.state.pretrained.layout import TorchFileLayout
from piper.frontends.pytorch.state.watching import RULES, OptimizerWatch
from piper.frontends.state.file_layout import FileLayout
from piper.frontends.state.shard_spec import ShardMetadata
from piper.frontends.state.state_dict import LocalParams, OptimizerState, Reader, StateDictAdapter
from piper.frontends.util.arrays import array_of, on_host
from piper.frontends.util.torch_tensors import first_names, like, named_tensors, tensor_at
from piper.frontends.util.trees import Tree
from piper.frontends.watching.slots import Slots
from piper.util import printing

_COUNT = "num_batches_tracked"


class TorchStateDict(StateDictAdapter):
    """The `StateDictAdapter` for a PyTorch module and optimizer."""

    model: nn.Module

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        """`optimizer` is as the user gave it: one, a list of them, or None for the weights alone."""
        super().__init__(model)
        self._given, self.names = optimizer, first_names(model)
        self.likes = {name: array_of(tensor_at(model, name)) for name in self.names.values()}

    @cached_property
    def optimizer(self) -> AnyOptimizer:
        return combine(self._given, self._parameter_names())

    def native(self, tensor: torch.Tensor) -> Any:
        return tensor

    def tensors(self) -> dict[str, torch.Tensor]:
        tensors = dict(self.originals())
        for name, array in self.likes.items():
            if name not in tensors or array_of(tensors[name]) != array:
                raise PiperError(
                    f"{name} was {array} at capture, but is no longer.\nCapture again."
                )
        return tensors

    def arrays(self) -> Mapping[str, torch.Tensor]:
        return {name: on_host(each) for name, each in self.tensors().items()}

    def portions(self) -> Mapping[str, ShardMetadata]:
        return {name: ShardMetadata(name, array) for name, array in self.likes.items()}

    def initialiser(
        self, keys: Sequence[str], function: Callable[..., Any] | None, seed: int
    ) -> Reader:
        return Initialiser(self.model, function, seed)

    def file_layout(self) -> FileLayout:
        return TorchFileLayout(self.model)

    def write_back(self, read: Reader) -> Any:
        with torch.no_grad():
            for name, tensor in self.tensors().items():
                if tensor.is_meta:  # the optimizer holds the object, so that must stay
                    torch.utils.swap_tensors(tensor, like(tensor, read(name).clone()))
                else:
                    tensor.copy_(read(name))
        return self.model

    def named(self, values: Any) -> Iterable[tuple[str, Any]]:
        return [(self.names.get(name, name), value) for name, value in super().named(values)]

    def originals(self) -> Mapping[str, Any]:
        return {name: each for name, each in named_tensors(self.model) if name in self.likes}

    def slots(self) -> Slots:
        slots = Slots()
        for module in self.model.modules():
            for name in RULES.tables:
                slots.add_entries(vars(module)[name])
        return slots

    def has_values(self, array: Any) -> bool:
        return not array.is_meta

    def statistics(self, written: Mapping[str, bool]) -> Collection[str]:
        """The written buffers that are a norm's statistics.

        A norm's kernel leaves no record of its writes, and its module counts the batch.
        """
        keys = []
        for name in written:
            if name.endswith(_COUNT):
                running = [
                    name.removesuffix(_COUNT) + each for each in ("running_mean", "running_var")
                ]
                is_changed = any(key in written for key in running)
                if is_changed and not any(written.get(key) for key in running):
                    keys += [name, *running]
        return keys

    def watch_optimizer(self) -> Callable[[], str | None]:
        members, names = members_of(self.optimizer), self._parameter_names()
        watches = [
            OptimizerWatch(member, names, f"optimizer[{at}]" if len(members) > 1 else "optimizer")
            for at, member in enumerate(members)
        ]
        return lambda: next(filter(None, [written() for written in watches]), None)

    def _parameter_names(self) -> dict[int, str]:
        return {id(each): name for name, each in self.model.named_parameters()}

    def optimizer_state(self, weights: Reader) -> OptimizerState:
        names, tensors, notes = self._parameter_names(), dict[str, torch.Tensor](), {}
        for parameter, state in self.optimizer.state.items():
            name = names[id(parameter)]
            if state and has_values(state):
                tensors |= fields_of(name, state)
                notes[f"state/{name}"] = hollow(state)
        arrays = {key: array_of(each) for key, each in tensors.items()}
        return OptimizerState(arrays, lambda key: on_host(tensors[key]), notes)

    def state_portions(
        self, holding: LocalParams, state: OptimizerState
    ) -> Iterable[ShardMetadata]:
        optimized = {name for group in self._groups() for name in group}
        for name in optimized.intersection((*holding.whole, *holding.pieces)):
            weight = ShardMetadata(name, self.likes[name]).cut(holding.pieces.get(name))
            if weight.piece and not weight.piece.elements:
                continue
            for key in fields_of(name, state.notes.get(f"state/{name}", {})):
                array = state.arrays[key]
                if weight.piece and array.shape not in ((), weight.whole.shape):
                    raise StrategyError(
                        f"{self._kind()} has state for {name} that is not shaped like it, and so "
                        "cannot be sharded.\nGive that weight to one device, with "
                        "replicate(..., owners=), or use zero=0 for it."
                    )
                yield ShardMetadata(key, array, None, weight.piece if array.shape else None)

    def _kind(self) -> str:
        return " + ".join(type(member).__name__ for member in members_of(self.optimizer))

    def _groups(self) -> list[list[str]]:
        names = self._parameter_names()
        return [[names[id(p)] for p in group["params"]] for group in self.optimizer.param_groups]

    def describe(self) -> Any:
        settings = settings_of(self.optimizer)
        return {"class": self._kind(), "groups": self._groups(), "settings": settings}

    def difference(self, description: Any, state: OptimizerState) -> str | None:
        ours = self.describe()
        if description.get("class") != ours["class"]:
            return f"is of {description.get('class')}, not {ours['class']}"
        if len(description["groups"]) != len(ours["groups"]):
            groups = printing.count(len(description["groups"]), "parameter group")
            return f"has {groups}, not {len(ours['groups'])}"
        for position, (theirs, group) in enumerate(
            zip(description["groups"], ours["groups"], strict=True)
        ):
            if moved := sorted(set(theirs) ^ set(group)):
                return f"differs in whether {printing.some(moved)} is in parameter group {position}"
        return None

    def import_optimizer(
        self, saved: Sequence[Mapping[str, Any]]
    ) -> tuple[Any, Mapping[str, Any], Mapping[str, torch.Tensor]]:
        settings, notes, tensors = import_optimizer(self.model, self.optimizer, saved)
        return self.describe() | {"settings": settings}, notes, tensors

    def resume(self, description: Any) -> None:
        pairs = zip(self.optimizer.param_groups, description["settings"], strict=True)
        for group, settings in pairs:
            group.update(settings)

    def restore_optimizer(self, description: Any, state: OptimizerState) -> Any:
        parameters, filled = dict(self.model.named_parameters()), {}
        for name in parameters:
            if structure := state.notes.get(f"state/{name}"):
                filled[name] = Tree.of(structure).build(map(state.read, fields_of(name, structure)))
        self.resume(description)
        self.optimizer.state.clear()
        give_state(self.optimizer, parameters, filled)
        take_notes(self.optimizer, state.notes)
        return self._given
