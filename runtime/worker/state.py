"""What a worker keeps from step to step, and the update that changes it."""

from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from piper.frontends.protocol import Borrowing
from piper.frontends.state.shard_spec import OPTIMIZER, ShardMetadata
from piper.frontends.util.arrays import as_tensor, cast_like, dtype_of
from piper.frontends.util.norms import squared_norm
from piper.ir.ops import Buffer
from piper.runtime.messages import RULES, Notes, StateSpec
from piper.runtime.worker.host_trainer import SplitTrainer
from piper.runtime.worker.shards import FlatTensor, StoredShard

Tensors = Mapping[str, torch.Tensor]


class Assembled(NamedTuple):
    """The weights that have been put together on this device for one update, and their gradients."""

    weights: Tensors
    gradients: Tensors


class CastWeights(NamedTuple):
    """Copies of whole weights in a narrower type, each in its own framework's memory."""

    views: Mapping[str, Any]


class State:
    """One device's weights, gradients and optimizer state.

    Whole weights belong to the frontends' trainers. Shards are kept here, and lent to them.
    """

    def __init__(self, spec: StateSpec, device: torch.device) -> None:
        self.names, self.owned, self._device = spec.names, spec.owned, device
        self._spec, self.portions = spec, spec.portions
        self._name_of = {portion: name for name, portion in self.portions.items()}
        self.shards = {name: StoredShard(shard, device) for name, shard in spec.shards.items()}
        cut = (shard for shard in spec.shards.values() if shard.is_cut)
        self._cut = {name for shard in cut for name in shard.flat.arrays}
        self._cut -= spec.assembled.keys()
        views = (shard.weights.views for shard in self.shards.values())
        self._stored = {name: view for by_weight in views for name, view in by_weight.items()}
        self._stand_ins = {
            name: torch.zeros((), dtype=dtype_of(array), device=device).expand(array.shape)
            for name, array in spec.assembled.items()
        }
        """For the assembled weights between updates. They have the shape, and take no memory."""
        hosted = (shard for shard in self.shards.values() if shard.on_host)
        self.on_host = {name for shard in hosted for name in shard.weights.views}
        """The weights that the host stores, and updates if they train."""
        on_device = {name: view for name, view in self._stored.items() if name not in self.on_host}
        self.trainers = [
            make(
                device,
                [
                    self.of_part(part, names)
                    for names in spec.whole_gradients
                    if self.names[names[0]][0] == part
                ],
                self._lent(part, on_device | self._stand_ins),
            )
            for part, make in enumerate(spec.trainers)
        ]
        for part, make in spec.host_trainers.items():
            lent = self._lent(part, {name: self._stored[name] for name in self.on_host})
            self.trainers[part] = SplitTrainer(self.trainers[part], make, lent, device)
        trained = {name for names in spec.whole_gradients for name in names}
        self._owned_whole = [name for name in self.owned if name in trained]
        self.squared_norm = torch.zeros(1)
        """Of the gradients that this device owns, at the last update."""
        self.rule_states: dict[str, torch.Tensor] = {}
        """What rules keep from step to step on this one device. They add entries on first use."""

    def of_part(self, part: int, names: Collection[str]) -> tuple[str, ...]:
        """Those of `names` that belong to one part of the model, by their names there."""
        return tuple(self.names[name][1] for name in names if self.names[name][0] == part)

    def _lent(self, part: int, tensors: Tensors) -> Tensors:
        """Those of `tensors` that belong to one part, in the names and shapes that its trainer has."""
        own = ((name, each) for name, each in tensors.items() if self.names[name][0] == part)
        return {self.names[n][1]: each.view(-1) if n in self._cut else each for n, each in own}

    def weight(self, name: str) -> Any:
        """As much of a weight as the device holds."""
        part, own = self.names[name]
        return self._stored[name] if name in self._stored else self.trainers[part].weights[own]

    def allocate(self, buffer: Buffer) -> FlatTensor | CastWeights:
        """Makes one of a step's buffers for weights or gradients."""
        if buffer.role != "cast weights":
            return self.shards[buffer.stored].allocate(buffer)
        like = buffer.holds.type.array
        return CastWeights({name: cast_like(self.weight(name), like) for name in buffer.weights})

    def gradient(self, name: str) -> Any:
        part, own = self.names[name]
        return self.trainers[part].gradient(own)

    def owned_gradients(self, shards: Tensors) -> Tensors:
        whole = {name: as_tensor(self.gradient(name)) for name in self._owned_whole}
        return whole | {name: shards[name] for name in self.owned if name in shards}

    def flat_gradients(self, names: tuple[str, ...]) -> torch.Tensor:
        """These whole gradients as one array, to be reduced in place. It can be had once in a step."""
        part = self.names[names[0]][0]
        return self.trainers[part].bucket(self.of_part(part, names))

    @contextmanager
    def lending(self, assembled: Tensors) -> Iterator[None]:
        """Within the block, the trainers have these whole weights."""

        def lend(weights: Tensors) -> None:
            for part, trainer in enumerate(self.trainers):
                if lent := self._lent(part, weights):
                    assert isinstance(trainer, Borrowing)
                    trainer.lend(lent)

        lend(assembled)
        try:
            yield
        finally:
            lend(self._stand_ins)

    def update(
        self, settings: Sequence[Any], shards: Tensors, assembled: Tensors
    ) -> Generator[Any, Any, bool]:
        """Yields local statistics, and is sent their sums. Returns whether the weights were updated.

        `shards` are the gradients of the stored shards, and `assembled` those that were put together.
        """
        self.squared_norm = torch.zeros(1, dtype=torch.float64, device=self._device)
        for part, trainer in enumerate(self.trainers):
            if names := self.of_part(part, self._owned_whole):
                self.squared_norm += as_tensor(trainer.squared_norm(names))
        counted = [name for name in self.owned if name in shards]
        if on_device := [shards[name] for name in counted if name not in self.on_host]:
            self.squared_norm += squared_norm(on_device)
        if on_host := [shards[name] for name in counted if name in self.on_host]:
            self.squared_norm += squared_norm(on_host).item()
        scale, spec = None, self._spec
        if spec.skip_together and not (yield self.squared_norm.clone())[0].isfinite():
            return False
        if spec.clip_norm is not None or spec.skip_nonfinite:
            norm = (yield self.squared_norm.clone())[0].sqrt()
            if spec.skip_nonfinite and not norm.isfinite():
                return False
            if spec.clip_norm is not None:
                scale = (spec.clip_norm / (norm + spec.clip_epsilon)).clamp(max=1.0)
        for part, (trainer, own) in enumerate(zip(self.trainers, settings, strict=True)):
            yield from trainer.update(own, scale, self._lent(part, {**shards, **assembled}))
        return True

    def contents(
        self, names: Collection[str], optimizer: bool
    ) -> dict[ShardMetadata, torch.Tensor]:
        """Views of these weights and, if wanted, of the optimizer's arrays for them."""
        tensors = {self.portions[name]: as_tensor(self.weight(name)) for name in names}
        for part, trainer in enumerate(self.trainers if optimizer else ()):
            prefix = OPTIMIZER + self._spec.prefixes[part]
            for portion, array in trainer.state(set(self.of_part(part, names))).items():
                tensors[portion.under(prefix)] = as_tensor(array)
        return {
            portion: tensor.detach()
            for portion, tensor in tensors.items()
            if not portion.piece or portion.piece.elements
        }

    def lasting(self) -> dict[str, list[Any]]:
        """The arrays that outlive a step, by category. One that is listed twice counts in the first."""
        split = [trainer for trainer in self.trainers if isinstance(trainer, SplitTrainer)]
        return {
            "host": [
                *(self._stored[name] for name in self.on_host),
                *(array for trainer in split for array in trainer.host_state().values()),
            ],
            "weights": [
                *(self.weight(name) for name in self.names),
                *(shard.whole for shard in self.shards.values()),
            ],
            "gradients": [
                array for trainer in self.trainers for array in trainer.gradients.values()
            ],
            "optimizer": [
                array
                for part, trainer in enumerate(self.trainers)
                for array in trainer.state(set(self.of_part(part, self.names))).values()
            ],
            "communication": list(self.rule_states.values()),
        }

    def notes(self, names: Collection[str]) -> Notes:
        """The optimizers' state for these weights, other than arrays."""
        return {
            prefix: self.trainers[part].notes(set(self.of_part(part, names)))
            for part, prefix in enumerate(self._spec.prefixes)
        }

    def resume(self, notes: Notes) -> None:
        for prefix, trainer in zip(self._spec.prefixes, self.trainers, strict=True):
            trainer.resume(notes[prefix])

    def put(self, portion: ShardMetadata, value: torch.Tensor) -> None:
        """Overwrites a rule's state, an array of an optimizer or a weight, as its key tells."""
        if portion.key.startswith(RULES):
            own_copy = value.reshape(portion.shape).to(self._device, copy=True)
            self.rule_states[portion.key.removeprefix(RULES)] = own_copy
        elif (name := self._name_of.get(portion)) is None:
            key, prefixes = portion.key.removeprefix(OPTIMIZER), self._spec.prefixes
            part = next(at for at, prefix in enumerate(prefixes) if key.startswith(prefix))
            self.trainers[part].put_state(portion._replace(key=key[len(prefixes[part]) :]), value)
        elif name in self._stored:
            self._stored[name].view(-1).copy_(value.reshape(-1))
        else:
            part, own = self.names[name]
            self.trainers[part].put(own, value.reshape(portion.shape))
