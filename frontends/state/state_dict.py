"""How one part's weights and optimizer state are named, first made, and taken back."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from piper.errors import LaunchError, PiperError
from piper.frontends.state.file_layout import FileLayout
from piper.frontends.state.shard_spec import FlatShard, ShardMetadata
from piper.frontends.util.arrays import array_of, on_host
from piper.frontends.watching.slots import Slots
from piper.frontends.watching.walk import Rules, Walk
from piper.ir.regions import Array, ParamPartition
from piper.util import printing

Reader = Callable[[str], torch.Tensor]
"""Gives one whole array, by its key."""


class LocalParams(NamedTuple):
    """What one worker has of one part's weights."""

    division: ParamPartition
    whole: tuple[str, ...]
    pieces: Mapping[str, FlatShard]
    """Its shard of each sharded weight that trains."""
    owned: tuple[str, ...]
    """Those that it counts in statistics. Each weight, or piece of one, is owned once."""


@dataclass(frozen=True)
class OptimizerState:
    """An optimizer's state under no strategy."""

    arrays: Mapping[str, Array] = field(default_factory=dict)
    read: Reader = dict[str, torch.Tensor]().__getitem__
    notes: Mapping[str, Any] = field(default_factory=dict)
    """All that is no array, as `Trainer.notes` gives it."""
    zeros: frozenset[str] = frozenset()
    """The arrays that a new `Trainer` has already, because they are zero."""


class StateDictAdapter:
    """Names one part's weights and optimizer state, makes their first values, and takes them back.

    The base class serves a dict of arrays and an optimizer with no state. Subclass it for more.
    """

    def __init__(self, model: Any) -> None:
        self.model = model

    def native(self, tensor: torch.Tensor) -> Any:
        """An array of the kind that this framework's users expect."""
        return tensor.numpy()

    # Weights

    def arrays(self) -> Mapping[str, torch.Tensor]:
        """The weights' present values by key. One that has none is on the meta device."""
        return {key: on_host(array) for key, array in self.model.items()}

    def portions(self) -> Mapping[str, ShardMetadata]:
        """Where each weight of the tape lies in those arrays."""
        return {key: ShardMetadata(key, array_of(array)) for key, array in self.arrays().items()}

    def initialiser(
        self, keys: Sequence[str], function: Callable[..., Any] | None, seed: int
    ) -> Reader:
        """Makes the arrays `keys`, each on its own. `function` is `launch`'s `weights`."""
        raise LaunchError(f"This frontend cannot initialise {printing.some(keys)}.")

    def file_names(self) -> Mapping[str, Sequence[str]]:
        """For each array that belongs in a file of weights, the other names that it may have there."""
        return {shard.key: () for shard in self.portions().values()}

    def export(self, folder: Path) -> None:
        """Writes whatever belongs beside the weights' files."""

    def file_layout(self) -> FileLayout:
        """How the arrays are read from files and exported. By default, as the two above say."""
        arrays = {shard.key: shard.whole for shard in self.portions().values()}
        return FileLayout(arrays, self.file_names(), self.export)

    def write_back(self, read: Reader) -> Any:
        """The user's model with these weights. It is changed in place if it can be."""
        self.model.update({key: self.native(read(key)) for key in self.model})
        return self.model

    def named(self, values: Any) -> Iterable[tuple[str, Any]]:
        """What `run.set_parameters` is given, by key."""
        if not isinstance(values, Mapping):
            raise PiperError(
                f"The values are a dict by the weights' names, not {type(values).__name__}."
            )
        return values.items()

    # What the user changes while workers train

    def originals(self) -> Mapping[str, Any]:
        """The user's own arrays by key, as far as they are to be watched."""
        is_plain = type(self).arrays is StateDictAdapter.arrays
        return dict(self.model.items()) if is_plain else {}

    def slots(self) -> Slots:
        """The places where another array could be put for one of those."""
        return Walk(Rules(), data_only=True).over(self.model).slots

    def has_values(self, array: Any) -> bool:
        """Whether one of `originals` has elements, and not only a shape."""
        return True

    def on_host(self, name: str, array: Any) -> torch.Tensor:
        """One of `originals`, as `arrays` gives it."""
        return on_host(array)

    def statistics(self, written: Mapping[str, bool]) -> Collection[str]:
        """Those of these arrays that a plain forward pass has written to, and not the user.

        `written` tells for each whether it was replaced, or torch has a record of the write.
        """
        return ()

    def watch_optimizer(self) -> Callable[[], str | None]:
        """A function that names what has been written to in the optimizer since its last call."""
        return lambda: None

    # The optimizer

    def optimizer_state(self, weights: Reader) -> OptimizerState:
        """The optimizer's state as it is before Piper's first step on these weights."""
        return OptimizerState()

    def state_portions(
        self, holding: LocalParams, state: OptimizerState
    ) -> Iterable[ShardMetadata]:
        """What a worker needs of `state`."""
        return ()

    def describe(self) -> Any:
        """What the user's process knows of the optimizer, such as its learning rate."""
        return None

    def difference(self, description: Any, state: OptimizerState) -> str | None:
        """Why the state of the optimizer that was described does not fit this one."""
        return None

    def resume(self, description: Any) -> None:
        """Takes over the settings in `description`."""

    def restore_optimizer(self, description: Any, state: OptimizerState) -> Any:
        """The optimizer, or its state, for a plain loop to go on with."""
        return None


def differing(theirs: Mapping[str, Array], ours: Mapping[str, Array]) -> str | None:
    """The first way in which stored arrays are not the wanted ones, as the end of a sentence."""
    if missing := [key for key in ours if key not in theirs]:
        return f"lacks {printing.some(missing)}"
    if extra := [key for key in theirs if key not in ours]:
        return f"also has {printing.some(extra)}"
    unlike = (key for key in ours if theirs[key] != ours[key])
    return next((f"has {key} as {theirs[key]}, not {ours[key]}" for key in unlike), None)
