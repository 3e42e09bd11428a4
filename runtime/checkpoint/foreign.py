"""The checkpoints of other libraries, as the state of a run."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch

from piper.errors import CheckpointError
from piper.frontends.captured.model import CapturedModel
from piper.frontends.state.file_layout import FileLayout
from piper.frontends.state.shard_spec import OPTIMIZER
from piper.frontends.state.state_dict import OptimizerState, StateDictAdapter
from piper.frontends.util.arrays import dtype_of
from piper.ir.regions import Array
from piper.runtime.checkpoint import manifest, matching, orbax_folders, torch_dcp
from piper.runtime.checkpoint.file_tensors import FileTensors
from piper.runtime.checkpoint.state_source import LazyArray, StateSource, trained_keys
from piper.util import printing
from piper.util.source_info import warn

_STEP_COUNT = re.compile(r"(^|\.)(global_)?step(_count)?(\.value)?$")


@dataclass(frozen=True)
class ForeignState:
    """What such a checkpoint holds of a model that has no parts."""

    arrays: Mapping[str, Array]
    """The weights, and after `OPTIMIZER` the optimizer's arrays, in the types that the run takes."""
    values: Mapping[str, LazyArray]
    notes: Mapping[str, Any]
    description: Any
    """The optimizer's settings, as `StateDictAdapter.describe` gives them."""
    step_count: int
    extra: Any
    verify: Callable[[int, int], None]
    """Refuses damaged files. Each rank calls it with its number and the number of ranks."""

    def source(self, live: StateSource | None) -> StateSource:
        """The state, with the weights that it lacks from the `live` run."""

        def take(keys: Sequence[str]) -> Mapping[str, LazyArray]:
            lacking = [key for key in keys if key not in self.values]
            kept = live.take(lacking) if live and lacking else {}
            return {key: self.values[key] for key in keys if key in self.values} | dict(kept)

        return StateSource({**(live.arrays if live else {}), **self.arrays}, take, {"": self.notes})


@runtime_checkable
class ImportsTorchOptimizer(Protocol):
    """A `StateDictAdapter` that takes the state dicts of torch's optimizers."""

    def import_optimizer(
        self, saved: Sequence[Mapping[str, Any]]
    ) -> tuple[Any, Mapping[str, Any], Mapping[str, torch.Tensor]]:
        """Returns a description, notes, and by key which of the saved tensors each array is.

        The state dicts are flat, with keys joined by dots. The tensors of their state are on `meta`.
        """


@runtime_checkable
class ImportsOptaxState(Protocol):
    """A `StateDictAdapter` that takes the states of optax. Both methods refuse one that does not fit."""

    def find_optimizer(
        self, saved: Mapping[str, Array], what: str
    ) -> Mapping[str, tuple[str, Array]]:
        """For each array of the optimizer's state: its name among the `saved`, and its type in the run.

        `what` names the saved state in an error.
        """

    def given_optimizer(self, state: Any) -> OptimizerState:
        """The optimizer's state from one in memory."""


def is_foreign(folder: Path) -> bool:
    is_known = torch_dcp.is_checkpoint(folder) or orbax_folders.is_checkpoint(folder)
    return is_known and not (folder / manifest.NAME).exists()


def read(folder: Path, model: CapturedModel) -> ForeignState:
    """Opens a folder for which `is_foreign` holds, and refuses one that does not fit `model`."""
    if model.parts[0].prefix:
        raise CheckpointError(
            f"{folder} is the checkpoint of another library, and so of no composed model.\n"
            "Give it to one part, with launch(weights={part: folder})."
        )
    reader = _read_dcp if torch_dcp.is_checkpoint(folder) else _read_orbax
    return reader(folder, model.parts[0].part.keeper, trained_keys(model))


def _no_optimizer(folder: Path) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint in {folder} has no state for the run's optimizer.\n"
        "Give it to launch(weights=), which takes the weights alone."
    )


def _weights_in(files: FileTensors, layout: FileLayout, trained: set[str]) -> dict[str, LazyArray]:
    """The weights that the files hold. They must have all that train, and no others."""
    found = matching.find(files, layout)
    problems = [*found.misfits.values()]
    if lacking := [key for key in layout.names if key in trained and key not in found.weights]:
        problems.append(f"The checkpoint in {files.path} lacks {printing.some(lacking)}.")
    if problems := problems + found.warnings:
        raise CheckpointError(f"{problems[0]}\nNothing was changed.")
    return dict(found.weights)


def _warn_of_absent(folder: Path, layout: FileLayout, stored: Mapping[str, LazyArray]) -> None:
    if absent := [key for key in layout.names if key not in stored]:
        warn(
            f"The checkpoint in {folder} lacks {printing.some(absent)}, so the run's own are kept."
        )


def _read_orbax(folder: Path, adapter: StateDictAdapter, trained: set[str]) -> ForeignState:
    saved, layout = orbax_folders.OrbaxCheckpoint(folder), adapter.file_layout()
    if not isinstance(adapter, ImportsOptaxState):
        raise _no_optimizer(folder)
    stored = _weights_in(FileTensors(folder, saved), layout, trained)
    arrays = {key: layout.arrays[key] for key in stored}
    of_weights = set(map(id, stored.values()))
    others = {name: each.array for name, each in saved.stored.items() if id(each) not in of_weights}
    try:
        found = adapter.find_optimizer(others, f"The optimizer's state in {folder}")
    except CheckpointError:
        if not any(array.shape for array in others.values()):
            raise _no_optimizer(folder) from None
        raise
    for key, (name, array) in found.items():
        arrays[OPTIMIZER + key], stored[OPTIMIZER + key] = array, saved.stored[name]

    of_optimizer = {name for name, _ in found.values()}
    read = [name for name in saved.stored if name not in others or name in of_optimizer]
    scalars = {name: saved.whole(name) for name, array in others.items() if not array.shape}
    counts = [
        int(scalars[name]) for key, (name, _) in found.items() if key.split(".")[-1] == "count"
    ]
    numbered = int(folder.name) if folder.name.isdecimal() else 0
    _warn_of_absent(folder, layout, stored)
    if saved.unreadable:
        warn(
            f"The checkpoint in {folder} also has {printing.some(saved.unreadable)}, which is not read."
        )
    return ForeignState(
        arrays,
        stored,
        {},
        adapter.describe(),
        _step_count(scalars) or max(counts, default=numbered),
        saved.rest(set(read)),
        lambda rank, ranks: saved.verify(read[rank::ranks]),
    )


def _read_dcp(folder: Path, adapter: StateDictAdapter, trained: set[str]) -> ForeignState:
    saved, layout = torch_dcp.DcpCheckpoint(folder), adapter.file_layout()
    if not saved.optimizers or not isinstance(adapter, ImportsTorchOptimizer):
        raise _no_optimizer(folder)
    stored = _weights_in(FileTensors(folder, saved), layout, trained)
    arrays = {key: layout.arrays[key] for key in stored}

    of_optimizer = list(filter(saved.is_of_optimizer, saved.keys))
    in_place = {
        key: torch.empty(array.shape, dtype=dtype_of(array), device="meta")
        for key, array in saved.arrays.items()
        if key.startswith(tuple(f"{root}state." for root in saved.optimizers))
    }
    small = [key for key in of_optimizer if key not in in_place or key.endswith(".step")]
    values = saved.values(small)
    entries = values | in_place
    description, notes, tensors = adapter.import_optimizer(
        [
            {key.removeprefix(root): entries[key] for key in of_optimizer if key.startswith(root)}
            for root in saved.optimizers
        ]
    )
    key_of, weights = {id(tensor): key for key, tensor in in_place.items()}, saved.weights()
    for key, tensor in tensors.items():
        array, weight = saved.arrays[key_of[id(tensor)]], layout.arrays[key.rpartition("/")[0]]
        if not key.endswith("/step") and array.dtype.startswith(("float", "bfloat")):
            array = replace(weight, shape=array.shape)  # as `load_state_dict` converts it
        arrays[OPTIMIZER + key], stored[OPTIMIZER + key] = array, saved.stored(key_of[id(tensor)])

    others = set(saved.keys) - set(of_optimizer) - set(weights.values())
    rest = saved.values([key for key in saved.keys if key in others])
    _warn_of_absent(folder, layout, stored)
    read = [*weights.values(), *in_place]
    return ForeignState(
        arrays,
        stored,
        notes,
        description,
        _step_count(rest) or _step_count(values),
        saved.nested(rest) or None,
        lambda rank, ranks: saved.verify(read[rank::ranks]),
    )


def _step_count(values: Mapping[str, Any]) -> int:
    """The largest number that is called a step."""
    counts = (value for key, value in values.items() if _STEP_COUNT.search(key))
    numbers = (x.item() if isinstance(x, torch.Tensor) and x.numel() == 1 else x for x in counts)
    return max((int(x) for x in numbers if isinstance(x, int | float)), default=0)
