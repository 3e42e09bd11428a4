"""The driver's handle on the workers, one for each device. They can run one plan after another."""

import functools
import operator
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from piper.errors import CheckpointError, LaunchError, WorkerError
from piper.runtime.control import gpus, rpc
from piper.runtime.control.control_plane import Merge, Ranks
from piper.runtime.control.processes import environment
from piper.runtime.control.requests import LaunchOptions, Request, WorkerInterface
from piper.runtime.devices.base import Membership, ProcessGroupKey

T = TypeVar("T")
Shared = TypeVar("Shared")

START_UP_SECONDS = 300.0
"""The least time allowed for what is slower than a step: starting, compiling, moving state."""


class WorkerPool:
    """The worker processes of a run, and the ways to send them requests.

    With several `ranks`, this process starts only its own worker. If a worker fails, or a wait for
    one is interrupted, all end. A wait lasts for `timeout` seconds, or `at_least` if that is longer.
    """

    def __init__(
        self,
        devices: Sequence[int],
        kind: str,
        timeout: float,
        ranks: Ranks | None = None,
        options: LaunchOptions | None = None,
    ) -> None:
        self.devices, self.kind, self.timeout = tuple(devices), kind, timeout
        self.options = options or LaunchOptions()
        self.ranks = ranks = ranks or Ranks()
        self.local_devices = self.devices if ranks.size == 1 else (self.devices[ranks.rank],)
        """The devices whose workers this process has started."""
        processes, location = ranks.processes, ranks.location
        with ranks.limit(START_UP_SECONDS):
            workers_on_host = len(self.local_devices) * location.ranks_on_host
            processes.start(self.local_devices, environment(workers_on_host, location.interface))

        gpu_numbers = dict.fromkeys(self.local_devices, 0)
        self.shares_gpus = False
        """Whether any two devices are on the same GPU."""
        if kind == "cuda":
            gpu_numbers = {device: gpus.number_for(device, ranks) for device in self.local_devices}
            self.shares_gpus = self._inspect_gpus(gpu_numbers)

        # Workers of one driver find each other through a file, so nothing but gloo or NCCL listens.
        store = location.store or os.path.join(processes.folder, "store")
        # The driver's own deadline comes first, so that it can say who was late.
        limit = max(timeout, START_UP_SECONDS) + 60
        requests = {}
        for device, number in gpu_numbers.items():
            member = Membership(device, self.devices, number, store, limit)
            variables = gpus.variables_for_sharing(device) if self.shares_gpus else {}
            requests[device] = Request(WorkerInterface.join, kind, member, self.options, variables)
        self.ask(requests, START_UP_SECONDS)

    def _inspect_gpus(self, gpu_numbers: Mapping[int, int]) -> bool:
        """Returns whether devices share a GPU, and refuses that unless it is allowed."""
        requests = {d: Request(WorkerInterface.inspect_gpu, n) for d, n in gpu_numbers.items()}
        infos = self.ask(requests, START_UP_SECONDS)
        try:
            gpus.warn_if_taken({device: infos[device] for device in self.local_devices})
            return gpus.check_sharing(infos, self.options.share_gpus)
        except BaseException as error:
            self.ranks.close(error)
            raise

    @property
    def alive(self) -> bool:
        return self.ranks.alive

    # Requests to the workers

    def ask_local(
        self,
        requests: Mapping[int, Request[T]],
        at_least: float = 0.0,
        meanwhile: Callable[[], None] | None = None,
    ) -> dict[int, T]:
        """Returns the answers of this process's workers. Other requests are left to their ranks.

        `meanwhile` is called once the requests have been sent.
        """
        frames = self._frames(requests)
        with self.ranks.limit(max(self.timeout, at_least)) as deadline:
            # The other ranks do not hear of a refusal here, so it ends the run.
            return _unless_refused(self._exchange(frames, deadline, meanwhile))

    def ask(self, requests: Mapping[int, Request[T]], at_least: float = 0.0) -> dict[int, T]:
        """Returns the answers of all ranks' workers, by device. All ranks call it together.

        If a worker refuses with a `CheckpointError`, all ranks raise that, and the run goes on.
        """
        frames, label = self._frames(requests), next(iter(requests.values())).name
        with self.ranks.limit(max(self.timeout, at_least)) as deadline:
            local_answers = self._exchange(frames, deadline)
            answers = self.ranks.all_reduce(label, local_answers, operator.or_, deadline)
        return _unless_refused(answers)

    def ask_all(self, request: Request[T], at_least: float = 0.0) -> dict[int, T]:
        """As `ask`, with the same request for every worker."""
        return self.ask(dict.fromkeys(self.devices, request), at_least)

    def connect(self, groups: Sequence[ProcessGroupKey]) -> None:
        self.ask_all(Request(WorkerInterface.connect, groups), START_UP_SECONDS)

    def disconnect(self, groups: Sequence[ProcessGroupKey]) -> None:
        self.ask_all(Request(WorkerInterface.disconnect, groups), START_UP_SECONDS)

    def visit(self, function: Callable[..., T], *arguments: Any) -> dict[int, T]:
        """Calls `function(worker, *arguments)` inside each worker. For measurements and tests."""
        return self.ask_all(Request(WorkerInterface.visit, function, *arguments))

    # Work in the drivers. All ranks call these together, and if `function` raises on one, all raise.

    def run_and_reduce(
        self,
        label: str,
        function: Callable[[], tuple[T, Shared]],
        merge: Merge[Shared],
        at_least: float = 0.0,
    ) -> tuple[T, Shared]:
        """Returns the first of this rank's two results, and the second of all ranks merged."""
        return self.ranks.run_and_reduce(label, function, merge, max(self.timeout, at_least))

    def run_and_gather(
        self, label: str, function: Callable[[], tuple[T, Shared]], at_least: float = 0.0
    ) -> tuple[T, list[Shared]]:
        """Returns the first of this rank's two results, and the second of every rank's."""
        return self.ranks.run_and_gather(label, function, max(self.timeout, at_least))

    def run_on_all_ranks(self, label: str, function: Callable[[], T], at_least: float = 0.0) -> T:
        """Returns this rank's result, which is sent nowhere."""
        result, _ = self.run_and_reduce(label, lambda: (function(), 0), max, at_least)
        return result

    def all_to_all(self, label: str, outgoing: Mapping[int, T]) -> list[T]:
        """Sends values straight to the ranks that they are for, and returns those for this one."""
        with self.ranks.limit(max(self.timeout, START_UP_SECONDS)) as deadline:
            return self.ranks.all_to_all(label, outgoing, deadline)

    def all_gather(self, label: str, function: Callable[[], T], at_least: float = 0.0) -> list[T]:
        """Returns every rank's result."""
        return self.ranks.all_gather(label, function, max(self.timeout, at_least))

    def broadcast(self, label: str, function: Callable[[], T], rank: int = 0) -> T:
        """Calls `function` on one rank only, and returns its result on all."""
        return self.ranks.broadcast(label, function, max(self.timeout, START_UP_SECONDS), rank)

    def barrier(self, label: str, at_least: float = 0.0) -> None:
        self.run_on_all_ranks(label, lambda: None, at_least)

    def clock_offsets(self) -> dict[int, float]:
        """Measures how far each device's clock is ahead of the first's."""
        with self.ranks.limit(self.timeout) as deadline:
            offsets = dict.fromkeys(self.local_devices, self.ranks.clock_offset(deadline))
            return self.ranks.all_reduce("profile", offsets, operator.or_, deadline)

    def _frames(self, requests: Mapping[int, Request[T]]) -> dict[int, memoryview]:
        """Encodes the requests for the local workers, before any is sent."""
        try:
            return {
                device: rpc.encode(requests[device])
                for device in self.local_devices
                if device in requests
            }
        except Exception as error:
            raise LaunchError(
                f"Something that the workers need cannot be pickled: {error}\n"
                "Check the optimizer's attributes and param_groups."
            ) from error

    def _exchange(
        self,
        frames: Mapping[int, memoryview],
        deadline: float,
        meanwhile: Callable[[], None] | None = None,
    ) -> dict[int, Any]:
        """Sends the encoded requests, and waits for all their answers."""
        children = self.ranks.processes.children
        answers: dict[int, Any] = {}

        def read(device: int) -> None:
            try:
                succeeded, answers[device] = rpc.receive(children[device].requests)
            except EOFError:
                raise self._death_within(5) or WorkerError(
                    f"The worker on device {device} hung up."
                ) from None
            if not succeeded:
                raise self._death_within(0.3) or WorkerError(
                    f"The worker on device {device} raised an exception.\n\n{answers[device]}"
                )

        for device, frame in frames.items():
            children[device].requests.settimeout(max(1e-3, deadline - time.monotonic()))
            with suppress(ConnectionError):  # reading tells why
                children[device].requests.sendall(frame)
        if meanwhile:
            start = time.monotonic()
            meanwhile()
            deadline += time.monotonic() - start  # a worker may have been waiting to be read
        # A worker with no request can still die, and others may be waiting for it.
        readers = {child.requests: functools.partial(read, d) for d, child in children.items()}
        self.ranks.wait(lambda: len(answers) == len(frames), deadline, readers)
        return answers

    def _death_within(self, seconds: float) -> WorkerError | None:
        """Waits a little for a worker to turn out dead, and returns the error that says so.

        One worker's death reaches the others as a broken connection, and they may be heard first.
        """
        deadline = time.monotonic() + seconds
        while True:
            death = self.ranks.processes.death()
            if death or time.monotonic() >= deadline:
                return death
            with suppress(TimeoutError):
                self.ranks.wait(lambda: False, time.monotonic() + 0.01)

    def close(self, error: BaseException | None = None) -> None:
        """Ends the workers. The other ranks are told of `error`."""
        try:
            if self.alive and error is None:
                with suppress(WorkerError, TimeoutError):
                    leave = dict.fromkeys(
                        self.local_devices, rpc.encode(Request(WorkerInterface.leave))
                    )
                    self._exchange(leave, time.monotonic() + 10)
        finally:
            self.ranks.close(error)


def _unless_refused(answers: dict[int, T]) -> dict[int, T]:
    """Returns the answers, or raises the first that is a worker's `CheckpointError`."""
    for answer in answers.values():
        if isinstance(answer, CheckpointError):
            raise answer
    return answers
