"""Saving and reading checkpoints, with all the ranks of a job taking part."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from piper.errors import CheckpointError
from piper.runtime.checkpoint import (
    foreign,
    generations,
    in_flight,
    loading,
    locks,
    manifest,
    saving,
)
from piper.runtime.checkpoint.loading import Progress
from piper.runtime.checkpoint.manifest import Manifest, WrittenFile
from piper.runtime.checkpoint.state_source import StateSource
from piper.runtime.checkpoint.tensors import writing
from piper.runtime.control.control_plane import Ranks
from piper.runtime.control.pool import START_UP_SECONDS
from piper.runtime.control.requests import Request, WorkerInterface
from piper.runtime.driver.background_save import BackgroundSave
from piper.runtime.driver.state_transfer import StateTransfer
from piper.runtime.driver.weight_sources import locations_in

Contents = tuple[StateSource, Progress, Any]
"""A checkpoint's state, and its `extra`."""

T = TypeVar("T")


@contextmanager
def reading(folder: Path, ranks: Ranks, call: str) -> Iterator[Manifest]:
    """As `generations.reading`, with the same checkpoint on every rank. Rank 0 holds it for all."""
    with ExitStack() as held:

        def choose() -> Mapping[str, Any]:
            in_flight.wait_for(folder)
            return held.enter_context(generations.reading(folder)).contents

        yield Manifest(folder, ranks.broadcast(call, choose, START_UP_SECONDS))


@contextmanager
def holding_weights(weights: object, ranks: Ranks) -> Iterator[None]:
    """Keeps the checkpoints and exports that `launch`'s `weights` names as they are."""
    paths = [Path(location).expanduser() for location in locations_in(weights)]
    with ExitStack() as held:

        def choose() -> dict[int, object]:
            checkpoints: dict[int, object] = {}
            for position, path in enumerate(paths):
                in_flight.wait_for(path)
                if not os.path.exists(path / manifest.NAME):
                    held.enter_context(locks.holding(path.parent if os.path.isfile(path) else path))
                elif ranks.rank == 0:
                    checkpoints[position] = held.enter_context(generations.reading(path)).contents
            return checkpoints

        chosen = ranks.all_gather("launch", choose, START_UP_SECONDS)[0]
        with manifest.pinned({path: chosen[i] for i, path in enumerate(paths) if i in chosen}):
            yield


@contextmanager
def opened(state: StateTransfer, folder: Path, seed: int) -> Iterator[Contents]:
    """Gives what the checkpoint in `folder` holds, once its files have been verified."""
    if foreign.is_foreign(folder):
        with _opened_foreign(state, folder, seed) as contents:
            yield contents
        return
    ranks, native = state.workers.ranks, state.model.parts[-1].part.keeper.native
    with reading(folder, ranks, "load") as saved:
        files = saved.files[ranks.rank :: ranks.size]
        state.workers.run_on_all_ranks("load", lambda: saved.verify(files), START_UP_SECONDS)
        source, progress = loading.contents(saved, native)
        yield source, progress, loading.extra_of(saved, native, ranks.rank, ranks.size)


@contextmanager
def _opened_foreign(state: StateTransfer, folder: Path, seed: int) -> Iterator[Contents]:
    """The run keeps its seed, and the arrays that another library's checkpoint leaves out."""
    ranks = state.workers.ranks

    def verified() -> tuple[foreign.ForeignState, None]:
        saved = foreign.read(folder, state.model)
        saved.verify(ranks.rank, ranks.size)
        return saved, None

    saved, _ = state.workers.run_and_gather("load", verified, START_UP_SECONDS)
    is_whole = all(shard.key in saved.arrays for shard in state.model.portions.values())
    with nullcontext() if is_whole else state.staged("load", optimizer=False) as live:
        yield (
            saved.source(live),
            Progress(saved.step_count, seed, {"": saved.description}),
            saved.extra,
        )


def save(state: StateTransfer, folder: Path, progress: Progress, extra: Any) -> None:
    """Writes a checkpoint. Each worker writes the shards that it owns, and rank 0 commits."""
    workers = state.workers
    with _begun(state, folder, progress, extra) as (pending, extras, _):
        with state.staged("save", optimizer=True) as source:
            written = _ask_to_write(WorkerInterface.write_staged, state, pending)
        workers.broadcast(
            "save", lambda: _DriverShare(state, source, progress, extras).commit(pending, written)
        )


def save_in_background(
    state: StateTransfer, folder: Path, progress: Progress, extra: Any
) -> BackgroundSave:
    """As `save`, but it returns once the workers and rank 0 have copies of what they are to write."""
    workers = state.workers
    with _begun(state, folder, progress, extra) as (pending, extras, held):
        with state.staged("save", optimizer=True) as source:
            shards = _ask_to_write(WorkerInterface.write_staged_in_background, state, pending)
        share = workers.run_on_all_ranks(
            "save",
            lambda: None if workers.ranks.rank else _DriverShare(state, source, progress, extras),
            START_UP_SECONDS,
        )

        def commit(reports: Mapping[int, tuple[int, int]]) -> None:
            assert share
            written = {
                device: WrittenFile(*reports[device], manifest.by_tensor_name(own))
                for device, own in shards.items()
            }
            share.commit(pending, written)

        files = {device: pending.root / _file_of(pending, device) for device in shards}
        return BackgroundSave(
            workers, pending.target, progress.step_count, files, commit, held.pop_all()
        )


@contextmanager
def _begun(
    state: StateTransfer, folder: Path, progress: Progress, extra: Any
) -> Iterator[tuple[saving.PendingSave, Sequence[Any], ExitStack]]:
    """Begins a save. Gives it with each rank's `extra`, and the stack on which rank 0 holds it."""
    workers = state.workers

    def checked_extra() -> Any:
        saving.Encoder()(extra, "extra")
        return extra

    extras = workers.all_gather("save", checked_extra)
    try:
        with ExitStack() as held:
            pending = workers.broadcast(
                "save", lambda: held.enter_context(saving.pending_save(folder, progress.step_count))
            )
            yield pending, extras, held
    except CheckpointError as error:
        error.args = (f"{error}\nThe run goes on, and any earlier checkpoint is whole.",)
        raise


def _file_of(pending: saving.PendingSave, device: int) -> str:
    return pending.file(f"device-{device}")


def _ask_to_write(
    method: Callable[[WorkerInterface, Path], T], state: StateTransfer, pending: saving.PendingSave
) -> dict[int, T]:
    requests = {
        device: Request(method, pending.root / _file_of(pending, device))
        for device in state.stagings(optimizer=True)
    }
    return state.workers.ask(requests, START_UP_SECONDS)


class _DriverShare:
    """A copy of what rank 0 writes of a checkpoint: the manifest's fields, and the driver's own file."""

    def __init__(
        self, state: StateTransfer, source: StateSource, progress: Progress, extras: Sequence[Any]
    ) -> None:
        encode = saving.Encoder()
        optimizers = {
            prefix: {"description": saving.storable(description), "notes": source.notes[prefix]}
            for prefix, description in progress.descriptions.items()
        }
        self._manifest = {
            "step_count": progress.step_count,
            "seed": progress.seed,
            "extra": [encode(extra, "extra") for extra in saving.distinct(extras)],
            "optimizers": encode(optimizers, "The optimizer's state"),
            "islands": [encode(notes, "The optimizer's state") for notes in source.island_notes],
        }
        arrays = state.host_buffers() | encode.tensors
        self._arrays = {shard: tensor.detach().clone() for shard, tensor in arrays.items()}

    def commit(self, pending: saving.PendingSave, written: Mapping[int, WrittenFile]) -> None:
        """Writes it, and commits it with the files that the devices have `written`."""
        own = pending.file(generations.DRIVER)
        with writing(pending.target):
            files = {own: manifest.write_shards(pending.root / own, self._arrays)}
        files |= {_file_of(pending, device): file for device, file in written.items()}
        pending.commit(files, self._manifest)
