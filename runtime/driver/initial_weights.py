"""Where a run's first weights come from: the model, files, or an initialisation."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from piper.errors import LaunchError
from piper.frontends.captured.model import CapturedModel
from piper.frontends.captured.specialization import NamedPart
from piper.frontends.state.shard_spec import OPTIMIZER, ShardMetadata
from piper.frontends.util.arrays import array_of
from piper.runtime.checkpoint.foreign import ImportsOptaxState
from piper.runtime.checkpoint.state_source import LazyArray, StateSource, in_memory, shard_of
from piper.runtime.control.pool import WorkerPool
from piper.runtime.driver.weight_sources import WeightSources
from piper.util import printing


class InitialWeights:
    """The state that a run starts with, given `launch`'s arguments. Its arrays are read later.

    Making one refuses all that can be refused before an array is read.
    """

    def __init__(
        self, model: CapturedModel, weights: Any = None, optimizer_state: Any = None
    ) -> None:
        self._arrays = {key: array_of(each) for key, each in model.arrays().items()}
        self._values: dict[str, LazyArray] = {}
        self._in_memory: set[str] = set()
        """The keys of the arrays that this process has, which may differ between ranks."""
        self._notes: dict[str, Mapping[str, Any]] = {}
        self._zeros: set[str] = set()
        self._sources: list[WeightSources] = []
        names = [named.prefix.rstrip(".") for named in model.parts]
        by_part = isinstance(weights, Mapping) and names != [""] and set(weights) <= set(names)
        states = (
            {"": optimizer_state} if names == [""] or optimizer_state is None else optimizer_state
        )
        if not (isinstance(states, Mapping) and set(states) <= {"", *names}):
            raise LaunchError(
                "For a composed model, optimizer_state is a dict by the names of its parts: "
                f"{printing.some(names)}."
            )
        for name, named in zip(names, model.parts, strict=True):
            if by_part:  # files of one part alone may leave out its prefix
                self._add_weights(named, weights.get(name), [named.prefix, ""], model.options.seed)
            else:
                self._add_weights(named, weights, [named.prefix], model.options.seed)
            self._add_optimizer(named, states.get(name))

    def _add_weights(self, named: NamedPart, given: Any, prefixes: list[str], seed: int) -> None:
        """Adds one part's weights. `given` says which files to read, or is an initialiser or None."""
        adapter, function = named.part.keeper, given if callable(given) else None
        arrays = adapter.arrays()
        on_meta = {key for key, array in arrays.items() if array.is_meta}
        sources = WeightSources(adapter.file_layout(), on_meta, named.prefix, prefixes)
        self._sources.append(sources)
        if given is not None and not function:
            sources.read(given)
        empty = [key for key in arrays if key in on_meta and key not in sources.values]
        if function and not empty:
            raise LaunchError("weights= is a function, but every weight has its values already.")
        values = in_memory(arrays) | sources.values
        if empty:
            make = adapter.initialiser(empty, function, seed)
            values |= {key: functools.partial(make, key) for key in empty}

        def read(key: str) -> torch.Tensor:
            return shard_of(values[key], ShardMetadata(key, array_of(arrays[key])))

        adapted: dict[str, LazyArray] = {}
        for each in sources.layout.adapters().values():
            adapted |= each.first_values(sources.values, sources.restored, read, function, seed)
        own = {key for key in arrays if key not in sources.values and key not in on_meta}
        self._in_memory.update(named.prefix + key for key in (*own, *adapted))
        self._values |= {named.prefix + key: value for key, value in (values | adapted).items()}

    @property
    def base_name(self) -> str | None:
        """The folder or the name of the pretrained model that the weights are read from."""
        return self._sources[0].base_name

    def _whole(self, key: str) -> torch.Tensor:
        return shard_of(self._values[key], ShardMetadata(key, self._arrays[key]))

    def _add_optimizer(self, named: NamedPart, given: Any) -> None:
        """Adds the state of one part's optimizer: the `given` one, or else its present one."""
        adapter = named.part.keeper
        if given is None:
            state = adapter.optimizer_state(lambda key: self._whole(named.prefix + key))
        elif isinstance(adapter, ImportsOptaxState):
            state = adapter.given_optimizer(given)
        else:
            raise LaunchError(
                "optimizer_state is for optax, whose optimizers hold no state.\n"
                "In PyTorch, call optimizer.load_state_dict before launch."
            )
        prefix = OPTIMIZER + named.prefix
        self._notes[named.prefix] = state.notes
        self._zeros.update(prefix + key for key in state.zeros)
        for key, array in state.arrays.items():
            self._arrays[prefix + key] = array
            self._values[prefix + key] = functools.partial(state.read, key)
            self._in_memory.add(prefix + key)

    @property
    def digest(self) -> str:
        """A hash that is equal on ranks that will take the same arrays in the same way."""
        return hashlib.sha1(
            repr([(k, k in self._in_memory) for k in self._arrays]).encode()
        ).hexdigest()

    def source(self, workers: WorkerPool) -> StateSource:
        def take(keys: Sequence[str]) -> Mapping[str, LazyArray]:
            values = {key: self._values[key] for key in keys}
            # Ranks that seeded differently, or not at all, must still start from one model.
            shared = [key for key in keys if key in self._in_memory]
            if workers.ranks.size > 1 and shared:
                values |= in_memory(
                    workers.broadcast("launch", lambda: {key: self._whole(key) for key in shared})
                )
            return values

        return StateSource(self._arrays, take, self._notes, frozenset(self._zeros))
