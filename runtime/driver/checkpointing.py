"""Saving, exporting and reading checkpoints, with all the ranks of a job taking part."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from piper.errors import CheckpointError
from piper.runtime.checkpoint import generations, locks, manifest, saving, weight_files
from piper.runtime.checkpoint.loading import Progress
from piper.runtime.checkpoint.manifest import Manifest
from piper.runtime.checkpoint.tensors import writing
from piper.runtime.control.control_plane import Ranks
from piper.runtime.control.pool import START_UP_SECONDS
from piper.runtime.control.requests import Request, WorkerInterface
from piper.runtime.driver.state_transfer import StateTransfer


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
    given = weights.values() if isinstance(weights, Mapping) else [weights]
    paths = [Path(path).expanduser() for path in given if isinstance(path, str | os.PathLike)]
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


def export(state: StateTransfer, folder: Path) -> None:
    """Gathers the weights on rank 0, which writes them one file at a time."""
    workers, parts = state.workers, state.model.parts

    def on_rank_0(write: Callable[..., None], *arguments: Any) -> None:
        def attempt() -> None:
            with writing(folder):
                write(*arguments)

        workers.broadcast("export", attempt)

    def lock_folder() -> None:
        # Files are replaced one by one, so other exports and launches from here must wait.
        folder.mkdir(parents=True, exist_ok=True)
        held.enter_context(locks.holding(folder, exclusive=True))

    def write_extra_files(staging: Path) -> None:
        if not parts[0].prefix:  # a composed model has no one configuration
            parts[0].part.keeper.export(staging)

    with state.staged("export", optimizer=False) as source, ExitStack() as held:
        on_rank_0(lock_folder)
        keys = [named.prefix + key for named in parts for key in named.part.keeper.file_names()]
        total_bytes = sum(source.arrays[key].nbytes for key in keys)
        keys_by_file = list(source.groups(keys, weight_files.file_bytes(total_bytes)))
        files = weight_files.Export(folder, keys_by_file)
        try:
            on_rank_0(files.begin)
            for position, file_keys in enumerate(keys_by_file):
                arrays = dict(source.read_on_rank_0(file_keys, workers.ranks.rank))
                on_rank_0(files.write, position, arrays)
                del arrays
            on_rank_0(files.finish, total_bytes, write_extra_files)
        finally:
            if workers.ranks.rank == 0:
                files.discard()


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
