"""All of a run's arrays by the model's own names, of which only a few are ever at hand."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from piper.frontends.captured.model import of_part
from piper.frontends.state.shard_spec import OPTIMIZER, ShardMetadata
from piper.frontends.state.state_dict import OptimizerState
from piper.ir.regions import Array
from piper.runtime.checkpoint.tensors import StoredArray
from piper.runtime.worker.state import Notes

AT_ONCE_BYTES = 2**23

Value = StoredArray | Callable[[], torch.Tensor]
"""An array that a worker can read itself, or else a function that gives the whole of it here."""


@dataclass(frozen=True)
class StateSource:
    arrays: Mapping[str, Array]
    take: Callable[[Sequence[str]], Mapping[str, Value]]
    """All ranks call it together, with the same keys."""
    notes: Notes
    zeros: frozenset[str] = frozenset()
    """The keys that need not be taken for a new worker."""

    @property
    def weights(self) -> dict[str, Array]:
        return {key: array for key, array in self.arrays.items() if not key.startswith(OPTIMIZER)}

    def whole(self, key: str) -> torch.Tensor:
        return portion_of(self.take([key])[key], ShardMetadata(key, self.arrays[key]))

    def optimizer(self, prefix: str) -> OptimizerState:
        """One part's."""
        arrays = of_part(OPTIMIZER + prefix, self.arrays)
        return OptimizerState(
            arrays, lambda key: self.whole(OPTIMIZER + prefix + key), self.notes[prefix]
        )

    def groups(self, keys: Iterable[str], limit: int = AT_ONCE_BYTES) -> Iterator[list[str]]:
        """Runs of `keys` within so many bytes. A larger array is alone."""
        group, held = list[str](), 0
        for key in keys:
            if group and held + self.arrays[key].nbytes > limit:
                yield group
                group, held = [], 0
            group.append(key)
            held += self.arrays[key].nbytes
        yield from [group] if group else ()


def portion_of(value: Value, portion: ShardMetadata) -> torch.Tensor:
    if isinstance(value, StoredArray):
        return value.read(portion)
    return portion.of(value())  # type: ignore[no-any-return]


def at_hand(tensors: Mapping[str, torch.Tensor]) -> dict[str, Value]:
    return {key: functools.partial(tensors.__getitem__, key) for key in tensors}
