"""A save whose files are written while the run goes on.

Each worker writes its snapshot on a thread. A thread in each driver waits for those, and rank 0's then
commits, as in any save. None of them needs the run's lock or its collectives, so the checkpoint is
complete as soon as it can be, whatever the user's process does meanwhile.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from piper.errors import CheckpointError, PiperError
from piper.runtime.checkpoint import in_flight
from piper.runtime.control.pool import START_UP_SECONDS, WorkerPool

_LAST_SECONDS = 10.0
"""How long a save that has been given up gets to remove its files."""

Commit = Callable[[Mapping[int, tuple[int, int]]], None]
"""Makes the save the checkpoint, given the size and the checksum of each device's file."""


class BackgroundSave:
    """A save that goes on while the run does. `run.save(folder, background=True)` returns one.

    Any thread may use it, and under `torchrun` any rank on its own.
    """

    def __init__(
        self,
        workers: WorkerPool,
        folder: Path,
        step_count: int,
        files: Mapping[int, Path],
        commit: Commit,
        held: ExitStack,
    ) -> None:
        """The devices have begun to write their `files`. `held` is closed once the save has ended."""
        self.folder = folder
        """Where the checkpoint is written."""
        self.step_count = step_count
        """That of the run when it was saved."""
        self._workers, self._files, self._commit, self._held = workers, files, commit, held
        self._problem: str | None = None
        self._has_ended, self._has_raised = threading.Event(), False
        in_flight.add(folder, self._finish)
        threading.Thread(target=self._run, name="piper save", daemon=True).start()

    def done(self) -> bool:
        """Whether the save has ended, well or not, so that `wait` would not block.

        Example:
            Going on from the example of `Run`:

            >>> saving = run.save("checkpoint", background=True)
            >>> while not saving.done():
            ...     result = run.step(batch)
            >>> saving
            <BackgroundSave of step 0 to ...checkpoint, done>
        """
        return self._has_ended.is_set()

    def wait(self) -> None:
        """Returns once the folder holds the checkpoint.

        Raises:
            CheckpointError: The save has failed. The run's own methods then do not raise that again.

        Example:
            Going on from the example of `Run`:

            >>> saving = run.save("checkpoint", background=True)
            >>> result = run.step(batch)
            >>> saving.wait()
            >>> piper.load_checkpoint("checkpoint", model).step_count
            0
        """
        seconds = max(self._workers.timeout, START_UP_SECONDS)
        if not self._has_ended.wait(seconds):
            self._problem = (
                f"It has been awaited for {seconds:g} s, and the run has been ended.\n"
                "If it really takes that long, raise launch(..., timeout=)."
            )
            self._workers.ranks.interrupt()
            self._has_ended.wait(_LAST_SECONDS)
            self._has_ended.set()
        if self._problem:
            self._has_raised = True
            in_flight.remove(self._finish)
            raise CheckpointError(
                f"The save of step {self.step_count} to {self.folder} has failed in the background. "
                f"{self._problem}\nAny earlier checkpoint is whole."
            )

    def __repr__(self) -> str:
        status = "under way" if not self.done() else "failed" if self._problem else "done"
        return f"<BackgroundSave of step {self.step_count} to {self.folder}, {status}>"

    def _finish(self) -> None:
        if not self._has_raised:
            self.wait()

    def _run(self) -> None:
        name = next(iter(self._files.values())).parent.name
        try:
            with self._held:
                problem = self._workers.ranks.decide_aside(
                    name, self._local_reports(), self._decide
                )
        except Exception as error:
            problem = _text_of(error)
        self._problem = self._problem or problem
        del self._commit  # and with it the copies of `extra`
        if not self._problem:
            in_flight.remove(self._finish)
        self._has_ended.set()

    def _local_reports(self) -> list[tuple[int, tuple[int, int] | str]]:
        """Waits for this rank's workers. Each gives its file's size and checksum, or what went wrong."""
        processes = self._workers.ranks.processes
        local = [device for device in self._workers.local_devices if device in self._files]
        return [(device, processes.written(device, self._files[device])) for device in local]

    def _decide(self, by_rank: Sequence[Any]) -> str | None:
        """On rank 0: commits unless a device has failed, tidies up, and returns the problem if any."""
        reports = {device: report for own in by_rank for device, report in own}
        try:
            with self._held:
                for report in reports.values():
                    if isinstance(report, str):
                        raise CheckpointError(report)
                self._commit(reports)
        except Exception as error:
            return _text_of(error)
        return None


def _text_of(error: Exception) -> str:
    return str(error) if isinstance(error, PiperError) else f"{type(error).__name__}: {error}"


def finish(save: BackgroundSave | None) -> None:
    """Waits for a save, and raises its failure unless that has been raised before."""
    if save:
        save._finish()


def raise_if_failed(save: BackgroundSave | None) -> None:
    """As `finish`, for a save that has already ended."""
    if save and save.done():
        save._finish()
