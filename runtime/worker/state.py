"""What a worker keeps from step to step, and the update that changes it."""

from collections.abc import Collection, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from piper.frontends.protocol import MakeTrainer
from piper.frontends.state.shard_spec import OPTIMIZER, ShardMetadata
from piper.frontends.util.arrays import as_tensor
from piper.frontends.util.norms import squared_norm
from piper.runtime.worker.shards import Shard, ShardedBucket

Tensors = Mapping[str, torch.Tensor]
Notes = Mapping[str, Mapping[str, Any]]
"""Each part's optimizer state other than arrays, by the part's prefix."""


@dataclass(frozen=True)
class StateSpec:
    """One device's weights, as the driver describes them."""

    trainers: Sequence[MakeTrainer]
    names: dict[str, tuple[int, str]]
    """Each weight's part, and its name there."""
    portions: Mapping[str, ShardMetadata]
    """Where what it holds of each lies in the model's own arrays."""
    prefixes: Sequence[str]
    """Of the parts."""
    owned: tuple[str, ...]
    """Those that this device speaks for, where several hold them."""
    buckets: Sequence[tuple[str, ...]]
    """Of the gradients that it holds whole."""
    sharded: Mapping[int, ShardedBucket]
    clip_norm: float | None
    clip_epsilon: float
    skip_nonfinite: bool


class State:
    """Whole weights belong to the trainers. Shards are kept here, and lent to them."""

    def __init__(self, holdings: StateSpec, device: torch.device) -> None:
        self.names, self.owned, self._device = holdings.names, holdings.owned, device
        self._holdings, self.portions = holdings, holdings.portions
        self._name_of = {portion: name for name, portion in self.portions.items()}
        self.shards = {number: Shard(each, device) for number, each in holdings.sharded.items()}
        self._cut = {
            n for each in holdings.sharded.values() if each.cut for n in each.layout.arrays
        }
        self._pieces = {n: v for s in self.shards.values() for n, v in s.weights.views.items()}
        self.trainers = [
            make(
                device,
                [own for bucket in holdings.buckets if (own := self.of_part(part, bucket))],
                self._lent(part, self._pieces),
            )
            for part, make in enumerate(holdings.trainers)
        ]
        trained = {name for bucket in holdings.buckets for name in bucket}
        self._owned_whole = [name for name in self.owned if name in trained]
        self.squared_norm = torch.zeros(1)
        """Of the gradients that this device owns, at the last update."""

    def of_part(self, part: int, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(self.names[name][1] for name in names if self.names[name][0] == part)

    def _lent(self, part: int, tensors: Tensors) -> Tensors:
        own = ((name, each) for name, each in tensors.items() if self.names[name][0] == part)
        return {self.names[n][1]: each.view(-1) if n in self._cut else each for n, each in own}

    def weight(self, name: str) -> Any:
        """As much of it as the device holds."""
        part, own = self.names[name]
        return self._pieces[name] if name in self._pieces else self.trainers[part].weights[own]

    def gradient(self, name: str) -> Any:
        part, own = self.names[name]
        return self.trainers[part].gradient(own)

    def owned_gradients(self, pieces: Tensors) -> Tensors:
        whole = {name: as_tensor(self.gradient(name)) for name in self._owned_whole}
        return whole | {name: pieces[name] for name in self.owned if name in pieces}

    def bucket(self, names: tuple[str, ...]) -> torch.Tensor:
        part = self.names[names[0]][0]
        return self.trainers[part].bucket(self.of_part(part, names))

    def update(self, settings: Sequence[Any], pieces: Tensors) -> Generator[Any, Any, bool]:
        """Yields local statistics, and is sent their sums. `pieces` are the shards' gradients.

        Returns whether the weights were updated.
        """
        self.squared_norm = torch.zeros(1, dtype=torch.float64, device=self._device)
        for part, trainer in enumerate(self.trainers):
            if names := self.of_part(part, self._owned_whole):
                self.squared_norm += as_tensor(trainer.squared_norm(names))
        if counted := [pieces[name] for name in self.owned if name in pieces]:
            self.squared_norm += squared_norm(counted)
        scale, holdings = None, self._holdings
        if holdings.clip_norm is not None or holdings.skip_nonfinite:
            norm = (yield self.squared_norm.clone())[0].sqrt()
            if holdings.skip_nonfinite and not norm.isfinite():
                return False
            if holdings.clip_norm is not None:
                scale = (holdings.clip_norm / (norm + holdings.clip_epsilon)).clamp(max=1.0)
        for part, (trainer, own) in enumerate(zip(self.trainers, settings, strict=True)):
            yield from trainer.update(own, scale, self._lent(part, pieces))
        return True

    def contents(
        self, names: Collection[str], optimizer: bool
    ) -> dict[ShardMetadata, torch.Tensor]:
        """Views of these weights and, if wanted, of the optimizer's arrays for them."""
        found = {self.portions[name]: as_tensor(self.weight(name)) for name in names}
        for part, trainer in enumerate(self.trainers if optimizer else ()):
            prefix = OPTIMIZER + self._holdings.prefixes[part]
            own = trainer.state(set(self.of_part(part, list(names)))).items()
            found |= {portion.under(prefix): as_tensor(array) for portion, array in own}
        return {p: each.detach() for p, each in found.items() if not p.piece or p.piece.elements}

    def lasting(self) -> dict[str, list[Any]]:
        """The arrays that outlive a step, by what they are for."""
        own = [
            (t, set(self.of_part(part, list(self.names)))) for part, t in enumerate(self.trainers)
        ]
        return {
            "weights": [self.weight(name) for name in self.names],
            "gradients": [array for trainer, _ in own for array in trainer.gradients.values()],
            "optimizer": [
                array for trainer, names in own for array in trainer.state(names).values()
            ],
        }

    def notes(self, names: Collection[str]) -> Notes:
        return {
            prefix: trainer.notes(set(self.of_part(part, list(names))))
            for part, (prefix, trainer) in enumerate(
                zip(self._holdings.prefixes, self.trainers, strict=True)
            )
        }

    def resume(self, notes: Notes) -> None:
        for prefix, trainer in zip(self._holdings.prefixes, self.trainers, strict=True):
            trainer.resume(notes[prefix])

    def put(self, portion: ShardMetadata, value: torch.Tensor) -> None:
        if (name := self._name_of.get(portion)) is None:
            key, prefixes = portion.key.removeprefix(OPTIMIZER), self._holdings.prefixes
            part = next(at for at, prefix in enumerate(prefixes) if key.startswith(prefix))
            self.trainers[part].put_state(portion._replace(key=key[len(prefixes[part]) :]), value)
        elif name in self._pieces:
            self._pieces[name].view(-1).copy_(value.reshape(-1))
        else:
            part, own = self.names[name]
            self.trainers[part].put(own, value.reshape(portion.shape))
