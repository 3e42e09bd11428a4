"""Saving and reading checkpoints, with all the ranks of a job taking part."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from piper.errors import CheckpointError
from piper.runtime.checkpoint import foreign, generations, loading, locks, manifest, saving
from piper.runtime.checkpoint.loading import Progress
from piper.runtime.checkpoint.manifest import Manifest
from piper.runtime.checkpoint.state_source import StateSource
from piper.runtime.checkpoint.tensors import writing
from piper.runtime.control.control_plane import Ranks
from piper.runtime.control.pool import START_UP_SECONDS
from piper.runtime.control.requests import Request, WorkerInterface
from piper.runtime.driver.state_transfer import StateTransfer
from piper.runtime.driver.weight_sources import locations_in

Contents = tuple[StateSource, Progress, Any]
"""A checkpoint's state, and its `extra`."""


@contextmanager
def reading(folder: Path, ranks: Ranks, call: str) -> Iterator[Manifest]:
    """As `generations.reading`, with the same checkpoint on every rank. Rank 0 holds it for all."""
    with ExitStack() as held:

        def choose() -> Mapping[str, Any]:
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

    def checked_extra() -> Any:
        saving.Encoder()(extra, "extra")
        return extra

    extras = workers.all_gather("save", checked_extra)
    try:
        with ExitStack() as held:
            pending = workers.broadcast(
                "save", lambda: held.enter_context(saving.pending_save(folder, progress.step_count))
            )
            _write(state, pending, progress, extras)
    except CheckpointError as error:
        error.args = (f"{error}\nThe run goes on, and any earlier checkpoint is whole.",)
        raise


def _write(
    state: StateTransfer, pending: saving.PendingSave, progress: Progress, extras: Sequence[Any]
) -> None:
    with state.staged("save", optimizer=True) as source:
        names = {
            device: pending.file(f"device-{device}") for device in state.stagings(optimizer=True)
        }
        requests = {
            device: Request(WorkerInterface.write_staged, pending.root / name)
            for device, name in names.items()
        }
        written = state.workers.ask(requests, START_UP_SECONDS)

    def commit() -> None:
        encode, driver_file = saving.Encoder(), pending.file(generations.DRIVER)
        optimizers = {
            prefix: {"description": saving.storable(description), "notes": source.notes[prefix]}
            for prefix, description in progress.descriptions.items()
        }
        fields = {
            "step_count": progress.step_count,
            "seed": progress.seed,
            "extra": [encode(extra, "extra") for extra in saving.distinct(extras)],
            "optimizers": encode(optimizers, "The optimizer's state"),
            "islands": [encode(notes, "The optimizer's state") for notes in source.island_notes],
        }
        with writing(pending.target):
            contents = state.host_buffers() | encode.tensors
            files = {driver_file: manifest.write_shards(pending.root / driver_file, contents)}
        pending.commit(files | {names[device]: file for device, file in written.items()}, fields)

    state.workers.broadcast("save", commit)
