"""A worker's PyTorch weights, gradient accumulators and optimizer."""

import copy
from collections.abc import Collection, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
import torch

from piper.frontends.pytorch import caches
from piper.frontends.pytorch.optim import fusing
from piper.frontends.pytorch.optim.combined import members_of, parameters_of
from piper.frontends.pytorch.optim.optimizers import (
    OptimizerSpec,
    Settings,
    fields_of,
    give_state,
    hollow,
    own_attributes,
    settings_of,
    take_notes,
)
from piper.frontends.state.shard_spec import ShardMetadata
from piper.frontends.util.arrays import array_of, dtype_of
from piper.frontends.util.norms import squared_norm
from piper.frontends.util.trees import Tree
from piper.ir.regions import Array

Tensors = Mapping[str, torch.Tensor]


class TorchTrainer:
    """The `Trainer` for PyTorch.

    Gradients are views of one flat buffer for each bucket, which collectives use as it is.
    """

    def __init__(
        self,
        arrays: Mapping[str, Array],
        shards: Mapping[str, ShardMetadata],
        spec: OptimizerSpec,
        device: torch.device,
        buckets: Sequence[tuple[str, ...]],
        pieces: Tensors,
    ) -> None:
        """`arrays` are the weights that it holds whole, and `shards` those that it updates."""
        self.weights: dict[str, Any] = {
            name: torch.zeros(array.shape, dtype=dtype_of(array), device=device)
            for name, array in arrays.items()
        }
        self.gradients: dict[str, Any] = {}
        self._buckets: dict[tuple[str, ...], torch.Tensor] = {}
        for names in buckets:
            sizes = [self.weights[name].numel() for name in names]
            dtype = dtype_of(arrays[names[0]].accumulator)
            flat = self._buckets[names] = torch.zeros(sum(sizes), dtype=dtype, device=device)
            for name, view in zip(names, flat.split(sizes), strict=True):
                self.gradients[name] = view.view_as(self.weights[name])
        self._memory = {**self.weights, **pieces}
        self._parameters = {
            name: torch.nn.Parameter(self._memory[name]) for group in spec.groups for name in group
        }
        self._shards, self._spec, self._settings = shards, spec, spec.settings

    clear_caches = staticmethod(caches.clear)

    def clear(self) -> None:
        for flat in self._buckets.values():
            flat.zero_()

    def bucket(self, names: tuple[str, ...]) -> torch.Tensor:
        return self._buckets[names]

    def gradient(self, name: str) -> Any:
        return self.gradients[name]

    def squared_norm(self, names: Sequence[str]) -> Any:
        wanted = set(names)  # a bucket's weights are all owned by the same device
        return squared_norm([flat for held, flat in self._buckets.items() if held[0] in wanted])

    def update(
        self, settings: Settings, scale: torch.Tensor | None, pieces: Tensors
    ) -> Generator[Any, Any, None]:
        yield from ()  # torch's optimizers need no statistics from other devices
        # Only what the user changed is taken over: an optimizer may keep counters in its groups.
        for group, new, old in zip(
            self._optimizer.param_groups, settings, self._settings, strict=True
        ):
            group.update({key: value for key, value in new.items() if _differ(value, old.get(key))})
        self._settings = copy.deepcopy(settings)
        gradients = {**self.gradients, **pieces}
        if scale is not None and any(p.itemsize < 4 for p in self._parameters.values()):
            for gradient in (*self._buckets.values(), *pieces.values()):
                gradient.mul_(scale)  # before it is rounded to its weight's type
            scale = None
        for name, parameter in self._parameters.items():
            parameter.grad = gradients[name].to(parameter.dtype) if name in gradients else None
        for member in filter(parameters_of, members_of(self._optimizer)):
            fusing.step(member, scale)
        for name, parameter in self._parameters.items():
            parameter.grad = None
            if parameter.data_ptr() != self._memory[name].data_ptr():  # it assigned `data`
                parameter.data = self._memory[name].copy_(parameter.detach())

    def lend(self, pieces: Tensors) -> None:
        self._memory.update(pieces)
        for name in pieces.keys() & self._parameters.keys():
            self._parameters[name].data = pieces[name]

    def put(self, name: str, value: torch.Tensor) -> None:
        self.weights[name].copy_(value)

    def _states(self, names: Collection[str]) -> dict[str, Any]:
        states = (
            (n, self._optimizer.state.get(p)) for n, p in self._parameters.items() if n in names
        )
        return {name: state for name, state in states if state}

    def state(self, names: Collection[str]) -> Mapping[ShardMetadata, Any]:
        shards = {}
        for name, state in self._states(names).items():
            weight = self._shards[name]
            for key, tensor in fields_of(name, state).items():
                shard = ShardMetadata(key, array_of(tensor))
                if weight.piece and tensor.ndim:
                    if tensor.shape != self._parameters[name].shape:
                        raise ValueError(f"The optimizer's {key} is not shaped like its weight.")
                    whole = replace(shard.whole, shape=weight.whole.shape)
                    shard = ShardMetadata(key, whole, None, weight.piece)
                shards[shard] = tensor
        return shards

    def notes(self, names: Collection[str]) -> Mapping[str, Any]:
        notes = {f"state/{name}": hollow(state) for name, state in self._states(names).items()}
        kinds = {"attribute": (own_attributes(self._optimizer), self._spec.attributes)}
        groups = zip(settings_of(self._optimizer), self._settings, strict=True)
        kinds |= {f"group/{position}": pair for position, pair in enumerate(groups)}
        for kind, (now, given) in kinds.items():
            notes |= {f"{kind}/{k}": v for k, v in now.items() if _differ(v, given.get(k))}
        return copy.deepcopy(notes)

    def resume(self, notes: Mapping[str, Any]) -> None:
        state = {n: notes[f"state/{n}"] for n in self._parameters if f"state/{n}" in notes}
        spec = replace(self._spec, settings=self._settings, state=state)
        self._optimizer = spec.build(self._parameters)
        # One with no weights here never steps, and would later report these counters as current.
        take_notes(self._optimizer, notes, skip_idle=True)
        self._owners = {key: name for name, own in state.items() for key in fields_of(name, own)}

    def lend_state(self, portion: ShardMetadata, memory: torch.Tensor) -> None:
        self._owners.setdefault(portion.key, portion.key.rpartition("/")[0])
        self.put_state(portion, memory)

    def put_state(self, portion: ShardMetadata, value: torch.Tensor) -> None:
        if name := self._owners.get(portion.key):  # the optimizer may hold a weight that is frozen
            parameter = self._parameters[name]
            state = self._optimizer.state[parameter]
            shape = parameter.shape if portion.piece else portion.shape
            fields = fields_of(name, state) | {portion.key: value.reshape(shape)}
            give_state(
                self._optimizer, {name: parameter}, {name: Tree.of(state).build(fields.values())}
            )


def _differ(new: Any, old: Any) -> bool:
    if isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor):
        return not torch.equal(new.cpu(), old.cpu())
    try:
        if new == old:
            return False
    except (RuntimeError, ValueError):  # it holds arrays of several elements
        pass
    return bool(cloudpickle.dumps(new) != cloudpickle.dumps(old))  # a copy may not equal its source
