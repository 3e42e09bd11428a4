"""Where a run's first weights come from: the model, files, or an initialisation."""

import functools
import hashlib
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from piper.errors import LaunchError
from piper.frontends.captured.model import CapturedModel
from piper.frontends.captured.specialization import NamedPart
from piper.frontends.state.shard_spec import OPTIMIZER, ShardMetadata
from piper.frontends.util.arrays import array_of
from piper.runtime.checkpoint import weight_files
from piper.runtime.checkpoint.state_source import StateSource, Value, at_hand, portion_of
from piper.runtime.control.pool import WorkerPool
from piper.util import printing


class InitialWeights:
    """Making one refuses all that can be refused before an array is read."""

    def __init__(self, model: CapturedModel, weights: Any = None) -> None:
        self._arrays = {key: array_of(each) for key, each in model.arrays().items()}
        self._values: dict[str, Value] = {}
        self._in_memory: set[str] = set()
        self._notes: dict[str, Mapping[str, Any]] = {}
        self._zeros: set[str] = set()
        names = [named.prefix.rstrip(".") for named in model.parts]
        by_part = isinstance(weights, Mapping) and names != [""] and set(weights) <= set(names)
        for name, named in zip(names, model.parts, strict=True):
            own = weights.get(name) if by_part else weights
            self._add_weights(named, own, [named.prefix, *[""] * by_part], model.options.seed)
            self._add_optimizer(named)

    def _add_weights(self, named: NamedPart, given: Any, prefixes: list[str], seed: int) -> None:
        keeper, function, found = named.part.keeper, None, dict[str, Value]()
        arrays = keeper.arrays()
        if isinstance(given, str | os.PathLike):
            in_files = weight_files.find(given, keeper, prefixes, named.prefix)
            found |= in_files.weights
            if not found:
                raise LaunchError(
                    f"{given} has none of the model's weights, such as {named.prefix}{next(iter(arrays))}."
                    "\nUse the files of this model."
                )
            absent = [key for key in keeper.file_names() if key not in found]
            if empty := [key for key in absent if arrays[key].is_meta]:
                raise LaunchError(
                    f"{given} lacks {printing.some(empty)}, for which the model has no values either."
                    "\nGive those real tensors before capture, or use the files of this model."
                )
            if absent:
                message = (
                    f"{given} lacks {printing.some(absent)}, so the model's own values are used."
                )
                warnings.warn(message, stacklevel=7)
            for message in in_files.warnings:
                warnings.warn(message, stacklevel=7)
        elif callable(given):
            function = given
        elif given is not None:
            raise LaunchError(
                f"weights is a path to safetensors files or a function, not {type(given).__name__}.\n"
                "For compose, it may also be a dict of those by the parts' names."
            )
        if empty := [key for key, each in arrays.items() if each.is_meta and key not in found]:
            make = keeper.initialiser(empty, function, seed)
            found |= {key: functools.partial(make, key) for key in empty}
        elif function:
            raise LaunchError("weights= is a function, but every weight has its values already.")
        self._in_memory.update(named.prefix + key for key in arrays if key not in found)
        self._values |= {named.prefix + key: v for key, v in (at_hand(arrays) | found).items()}

    def _whole(self, key: str) -> torch.Tensor:
        return portion_of(self._values[key], ShardMetadata(key, self._arrays[key]))

    def _add_optimizer(self, named: NamedPart) -> None:
        state = named.part.keeper.optimizer_state(lambda key: self._whole(named.prefix + key))
        prefix = OPTIMIZER + named.prefix
        self._notes[named.prefix] = state.notes
        self._zeros.update(prefix + key for key in state.zeros)
        for key, array in state.arrays.items():
            self._arrays[prefix + key] = array
            self._values[prefix + key] = functools.partial(state.read, key)
            self._in_memory.add(prefix + key)

    @property
    def summary(self) -> str:
        """Equal on ranks that will take the same arrays in the same way."""
        return hashlib.sha1(
            repr([(k, k in self._in_memory) for k in self._arrays]).encode()
        ).hexdigest()

    def stock(self, workers: WorkerPool) -> StateSource:
        def take(keys: Sequence[str]) -> Mapping[str, Value]:
            values = {key: self._values[key] for key in keys}
            # Ranks that seeded differently, or not at all, must still start from one model.
            if workers.ranks.size > 1 and (own := [key for key in keys if key in self._in_memory]):
                first = workers.from_first("launch", lambda: {key: self._whole(key) for key in own})
                values |= at_hand(first)
            return values

        return StateSource(self._arrays, take, self._notes, frozenset(self._zeros))
