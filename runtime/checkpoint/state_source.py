"""`StateSource`: the one form in which state reaches workers, whether at launch, load or switch."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from piper.frontends.captured.model import CapturedModel, of_part
from piper.frontends.state.shard_spec import OPTIMIZER, ShardMetadata
from piper.frontends.state.state_dict import OptimizerState
from piper.ir.regions import Array
from piper.runtime.checkpoint import strategy_state
from piper.runtime.checkpoint.tensors import StoredArray
from piper.runtime.messages import Notes

AT_ONCE_BYTES = 2**23

LazyArray = StoredArray | Callable[[], torch.Tensor]
"""An array that a worker can read itself, or else a function that gives the whole of it here."""
Wanted = Mapping[str, Sequence[ShardMetadata]]
"""By the key of an array: the shards of it that one rank needs."""


@dataclass(frozen=True)
class StateSource:
    """A run's weights and optimizer state by the model's own keys, to be taken a few arrays at a time.

    The values may come from the user's model, an initialiser, files or live workers. Beside them
    may stand the state of a strategy, under the keys of `strategy_state`.
    """

    arrays: Mapping[str, Array]
    take: Callable[[Sequence[str]], Mapping[str, LazyArray]]
    """Gives the arrays with these keys. All ranks call it together, with the same keys."""
    notes: Notes
    zeros: frozenset[str] = frozenset()
    """The keys of arrays that are all zeros, as a new worker has them already."""
    island_notes: Sequence[Notes] = ()
    """As `notes`, for each island but the first."""
    reshard: Callable[[Wanted], Mapping[str, LazyArray]] | None = None
    """Gives arrays that are right only in the wanted shards, if other ranks have to send those."""

    def take_shards(self, keys: Sequence[str], wanted: Wanted) -> Mapping[str, LazyArray]:
        """As `take`, for a rank that needs only some shards of some of the arrays."""
        return self.reshard(wanted) if self.reshard else self.take(keys)

    @property
    def islands(self) -> int:
        return len(self.island_notes) + 1

    def island(self, number: int) -> "StateSource":
        """One island's state by the model's own keys. What it has not of its own is the first's."""
        keys = {key: key for key in self.arrays if not key.startswith(strategy_state.PREFIXES)}
        if number:
            prefix = strategy_state.island_prefix(number)
            keys |= {key: prefix + key for key in of_part(prefix, self.arrays)}

        def take(wanted: Sequence[str]) -> Mapping[str, LazyArray]:
            taken = self.take([keys[key] for key in wanted])
            return {key: taken[keys[key]] for key in wanted}

        def reshard(wanted: Wanted) -> Mapping[str, LazyArray]:
            assert self.reshard
            taken = self.reshard({keys[key]: shards for key, shards in wanted.items()})
            return {key: taken[keys[key]] for key in wanted}

        arrays = {key: self.arrays[stored] for key, stored in keys.items()}
        notes = [self.notes, *self.island_notes][number]
        return StateSource(
            arrays, take, notes, self.zeros, reshard=reshard if self.reshard else None
        )

    @property
    def weights(self) -> dict[str, Array]:
        others = (OPTIMIZER, *strategy_state.PREFIXES)
        return {key: array for key, array in self.arrays.items() if not key.startswith(others)}

    def whole(self, key: str) -> torch.Tensor:
        return shard_of(self.take([key])[key], ShardMetadata(key, self.arrays[key]))

    def read(self, keys: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields whole arrays, taking a few at a time."""
        for group in self.groups(keys):
            for key, array in self.take(group).items():
                yield key, shard_of(array, ShardMetadata(key, self.arrays[key]))

    def read_on_rank_0(self, keys: Iterable[str], rank: int) -> Iterator[tuple[str, torch.Tensor]]:
        """As `read`, but the other ranks get nothing."""
        for group in self.groups(keys):
            wanted = {key: [ShardMetadata(key, self.arrays[key])] for key in group if rank == 0}
            arrays = self.take_shards(group, wanted)
            yield from ((key, shard_of(arrays[key], whole)) for key, (whole,) in wanted.items())

    def optimizer(self, prefix: str) -> OptimizerState:
        """Returns the optimizer state of the part with this prefix."""
        arrays = of_part(OPTIMIZER + prefix, self.arrays)
        return OptimizerState(
            arrays, lambda key: self.whole(OPTIMIZER + prefix + key), self.notes[prefix]
        )

    def groups(self, keys: Iterable[str], limit: int = AT_ONCE_BYTES) -> Iterator[list[str]]:
        """Splits `keys`, in order, into groups of at most `limit` bytes. A larger array is alone."""
        group, nbytes = list[str](), 0
        for key in keys:
            if group and nbytes + self.arrays[key].nbytes > limit:
                yield group
                group, nbytes = [], 0
            group.append(key)
            nbytes += self.arrays[key].nbytes
        if group:
            yield group


def weight_arrays(model: CapturedModel) -> dict[str, Array]:
    """The shapes and types of a model's whole weights and buffers, by key."""
    return {shard.key: shard.whole for shard in model.portions.values()}


def trained_keys(model: CapturedModel) -> set[str]:
    """The keys of the weights that the optimizer updates."""
    return {model.portions[name].key for name, weight in model.weights.items() if weight.trainable}


def changing_keys(model: CapturedModel) -> set[str]:
    """The keys of all that a step changes: the trained weights, and buffers such as statistics."""
    return trained_keys(model) | {model.portions[name].key for name in model.state_names}


def shard_of(array: LazyArray, shard: ShardMetadata) -> torch.Tensor:
    if isinstance(array, StoredArray):
        return array.read(shard)
    return shard.of(array())  # type: ignore[no-any-return]


def in_memory(tensors: Mapping[str, torch.Tensor]) -> dict[str, LazyArray]:
    """Presents tensors that this process already has as lazy arrays."""
    return {key: functools.partial(tensors.__getitem__, key) for key in tensors}
