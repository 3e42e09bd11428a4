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
    """What one worker has of one part's weights.

    Attributes:
        division: How the plan divides the weights.
        whole: The names of those that it holds whole.
        pieces: Its shard of each sharded weight that trains, by name.
        owned: Those that it counts in statistics. Each weight, or shard of one, is owned once.
    """

    division: ParamPartition
    whole: tuple[str, ...]
    pieces: Mapping[str, FlatShard]
    owned: tuple[str, ...]


@dataclass(frozen=True)
class OptimizerState:
    """An optimizer's whole state, independent of any strategy.

    Args:
        arrays: The shape and type of each of its arrays, by key.
        read: A function from a key to that array, as a tensor.
        notes: All that is no array, as `Trainer.notes` gives it.
        zeros: The keys of the arrays that a new `Trainer` has already, because they are zero.
    """

    arrays: Mapping[str, Array] = field(default_factory=dict)
    read: Reader = dict[str, torch.Tensor]().__getitem__
    notes: Mapping[str, Any] = field(default_factory=dict)
    zeros: frozenset[str] = frozenset()


class StateDictAdapter:
    """Names one part's weights and optimizer state, makes their first values, and takes them back.

    The base class serves a dict of arrays and an optimizer with no state. Subclass it for more.

    Args:
        model: The user's model.
    """

    def __init__(self, model: Any) -> None:
        self.model = model

    def native(self, tensor: torch.Tensor) -> Any:
        """Converts a tensor to an array of the kind that this framework's users expect.

        Args:
            tensor: A tensor on the host.
        """
        return tensor.numpy()

    # Weights

    def arrays(self) -> Mapping[str, torch.Tensor]:
        """The weights' present values by key. One that has none is on the meta device."""
        return {key: on_host(array) for key, array in self.model.items()}

    def portions(self) -> Mapping[str, ShardMetadata]:
        """Where each weight of the tape lies in the `arrays`, by its name on the tape."""
        return {key: ShardMetadata(key, array_of(array)) for key, array in self.arrays().items()}

    def initialiser(
        self, keys: Sequence[str], function: Callable[..., Any] | None, seed: int
    ) -> Reader:
        """Returns a function from a key to that array's first value, which it makes on its own.

        Args:
            keys: The arrays that have no values yet.
            function: The function that was given to `piper.launch` as `weights`, or None.
            seed: The seed of `piper.capture`.
        """
        raise LaunchError(f"This frontend cannot initialise {printing.some(keys)}.")

    def file_names(self) -> Mapping[str, Sequence[str]]:
        """For each array that belongs in a file of weights, the other names that it may have there."""
        return {shard.key: () for shard in self.portions().values()}

    def export(self, folder: Path) -> None:
        """Writes whatever belongs beside the weights' files, such as a configuration.

        Args:
            folder: Where to write.
        """

    def file_layout(self) -> FileLayout:
        """How the arrays are read from files and exported. By default, as `file_names` and `export` say."""
        arrays = {shard.key: shard.whole for shard in self.portions().values()}
        return FileLayout(arrays, self.file_names(), self.export)

    def write_back(self, read: Reader) -> Any:
        """Returns the user's model with new weights. It is changed in place if it can be.

        Args:
            read: A function from a key to that whole array.
        """
        self.model.update({key: self.native(read(key)) for key in self.model})
        return self.model

    def named(self, values: Any) -> Iterable[tuple[str, Any]]:
        """Takes apart what `Run.set_parameters` is given, into pairs of a key and an array.

        Args:
            values: The user's argument.
        """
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
        """The places in the model where another array could be put for one of the `originals`."""
        return Walk(Rules(), data_only=True).over(self.model).slots

    def has_values(self, array: Any) -> bool:
        """Whether an array has elements, and not only a shape.

        Args:
            array: One of the `originals`.
        """
        return True

    def on_host(self, name: str, array: Any) -> torch.Tensor:
        """One of the user's arrays as a tensor, as `arrays` gives it.

        Args:
            name: Its key.
            array: One of the `originals`.
        """
        return on_host(array)

    def statistics(self, written: Mapping[str, bool]) -> Collection[str]:
        """Which of some changed arrays a plain forward pass has written to, and not the user.

        Args:
            written: For each such array's key, whether it was replaced or torch has a record of the
                write.
        """
        return ()

    def watch_optimizer(self) -> Callable[[], str | None]:
        """A function that names what has been written to in the optimizer since its last call."""
        return lambda: None

    # The optimizer

    def optimizer_state(self, weights: Reader) -> OptimizerState:
        """The optimizer's state as it is before Piper's first step.

        Args:
            weights: A function from a key to that weight's first value.
        """
        return OptimizerState()

    def state_portions(
        self, holding: LocalParams, state: OptimizerState
    ) -> Iterable[ShardMetadata]:
        """The shards of the optimizer's state that one worker needs.

        Args:
            holding: What that worker has of the weights.
            state: The whole state.
        """
        return ()

    def describe(self) -> Any:
        """What the user's process knows of the optimizer, such as its learning rate."""
        return None

    def difference(self, description: Any, state: OptimizerState) -> str | None:
        """Why a saved state does not fit this optimizer, or None if it does.

        Args:
            description: What `describe` returned for the optimizer that was saved.
            state: The saved state.
        """
        return None

    def resume(self, description: Any) -> None:
        """Gives the user's optimizer the settings of a saved one.

        Args:
            description: What `describe` returned for that.
        """

    def restore_optimizer(self, description: Any, state: OptimizerState) -> Any:
        """Returns the optimizer, or its state, for a plain loop to go on with.

        Args:
            description, state: As for `difference`.
        """
        return None


def differing(theirs: Mapping[str, Array], ours: Mapping[str, Array]) -> str | None:
    """The first way in which stored arrays are not the wanted ones, as the end of a sentence."""
    if missing := [key for key in ours if key not in theirs]:
        return f"lacks {printing.some(missing)}"
    if extra := [key for key in theirs if key not in ours]:
        return f"also has {printing.some(extra)}"
    unlike = (key for key in ours if theirs[key] != ours[key])
    return next((f"has {key} as {theirs[key]}, not {ours[key]}" for key in unlike), None)
