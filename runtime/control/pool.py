"""One worker for each device, as a driver sees them. They can run one plan after another."""

import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from piper.errors import CheckpointError, LaunchError, WorkerError
from piper.frontends.util.torch_settings import PRIORITY, Settings, changed_since, current
from piper.runtime.control import gpus, rpc
from piper.runtime.control.control_plane import Ranks
from piper.runtime.control.processes import environment
from piper.runtime.devices.base import Membership, ProcessGroupKey
from piper.util.source_info import warn

Request = tuple[str, tuple[Any, ...]]
"""The name of a method of `Worker`, and its arguments."""
START_UP_SECONDS = 300.0


@dataclass(frozen=True)
class LaunchOptions:
    """What `launch` fixes for all the workers of a run."""

    compile_kernels: bool = False
    share_gpus: bool = False
    settings: Settings = field(default_factory=current)

    def warn_of_changes(self) -> None:
        # torch itself reorders the backends of attention, when it first uses one on a GPU.
        if changed := [name for name in changed_since(self.settings) if name != PRIORITY]:
            warn(
                f"torch.{changed[0]} has changed since launch, which does not reach the workers. "
                "Set it before launch."
            )


class WorkerPool:
    """With several `ranks`, this process starts only its own worker. If one fails, or a wait for one
    is interrupted, all end."""

    def __init__(
        self,
        devices: Sequence[int],
        kind: str,
        timeout: float,
        ranks: Ranks | None = None,
        options: LaunchOptions | None = None,
    ) -> None:
        self.options = options = options or LaunchOptions()
        self.devices, self.kind, self.timeout = tuple(devices), kind, timeout
        self.ranks = ranks = ranks or Ranks()
        self.own = self.devices if ranks.size == 1 else (self.devices[ranks.rank],)
        processes, site = ranks.processes, ranks.site
        # Workers of one driver find each other through a file, so nothing but gloo or NCCL listens.
        store = site.store or os.path.join(processes.folder, "store")
        # The driver's own deadline comes first, so that it can say who was late.
        limit = max(timeout, START_UP_SECONDS) + 60
        with ranks.limit(START_UP_SECONDS):
            processes.start(self.own, environment(len(self.own) * site.neighbours, site.interface))
        numbers = {d: gpus.number_for(d, ranks) if kind == "cuda" else 0 for d in self.own}
        self.shares_gpus = kind == "cuda" and self._inspect_gpus(numbers)
        """Whether any two devices are on the same GPU."""
        joining: dict[int, Request] = {}
        for device, number in numbers.items():
            member = Membership(device, self.devices, number, store, limit)
            variables = gpus.variables_for_sharing(device) if self.shares_gpus else {}
            joining[device] = "join", (kind, member, options, variables)
        self.ask(joining, START_UP_SECONDS)

    def _inspect_gpus(self, numbers: Mapping[int, int]) -> bool:
        requests = {device: ("inspect_gpu", (number,)) for device, number in numbers.items()}
        cards = self.ask(requests, START_UP_SECONDS)
        try:
            gpus.warn_if_taken({device: cards[device] for device in self.own})
            return gpus.sharing(cards, self.options.share_gpus)
        except BaseException as error:
            self.ranks.close(error)
            raise

    @property
    def alive(self) -> bool:
        return self.ranks.alive

    def tell(self, requests: Mapping[int, Request], at_least: float = 0.0) -> dict[int, Any]:
        """The answers of this process's own workers. Requests for others are left to their ranks."""
        frames = self._frames(requests)
        with self.ranks.limit(max(self.timeout, at_least)) as deadline:
            return self._exchange(frames, deadline)

    def ask(
        self, requests: Mapping[int, Request], at_least: float = 0.0, everywhere: bool = True
    ) -> dict[int, Any]:
        """Every worker's answer. All ranks call it together."""
        frames, label = self._frames(requests), next(iter(requests.values()), ("step",))[0]
        with self.ranks.limit(max(self.timeout, at_least)) as deadline:
            found = self.ranks.gather(label, self._exchange(frames, deadline), deadline, everywhere)
        answers = {device: answer for each in found for device, answer in each.items()}
        for answer in answers.values():
            if isinstance(answer, CheckpointError):
                raise answer
        return answers

    def together(self, label: str, function: Callable[[], Any], at_least: float = 0.0) -> list[Any]:
        return self.ranks.together(label, function, max(self.timeout, at_least))

    def from_first(self, label: str, function: Callable[[], Any]) -> Any:
        """The result of `function` on rank 0."""
        return self.together(
            label, lambda: None if self.ranks.rank else function(), START_UP_SECONDS
        )[0]

    def connect(self, channels: Sequence[ProcessGroupKey]) -> None:
        self.ask(dict.fromkeys(self.devices, ("connect", (channels,))), START_UP_SECONDS)

    def disconnect(self, channels: Sequence[ProcessGroupKey]) -> None:
        self.ask(dict.fromkeys(self.devices, ("disconnect", (channels,))), START_UP_SECONDS)

    def visit(self, function: Callable[..., Any], *arguments: Any) -> dict[int, Any]:
        """`function(worker, *arguments)` inside each worker, by device. For measurements and tests."""
        return self.ask(dict.fromkeys(self.devices, ("visit", (function, *arguments))))

    def clock_offsets(self) -> dict[int, float]:
        """How far each device's clock is ahead of the first's."""
        with self.ranks.limit(self.timeout) as deadline:
            own = dict.fromkeys(self.own, self.ranks.clock_offset(deadline))
            return {
                d: x
                for each in self.ranks.gather("profile", own, deadline)
                for d, x in each.items()
            }

    def _frames(self, requests: Mapping[int, Request]) -> dict[int, memoryview]:
        try:
            return {
                device: rpc.encode(requests[device]) for device in self.own if device in requests
            }
        except Exception as error:
            raise LaunchError(
                f"Something that the workers need cannot be pickled: {error}\n"
                "Check the optimizer's attributes and param_groups."
            ) from error

    def _exchange(self, frames: Mapping[int, memoryview], deadline: float) -> dict[int, Any]:
        children, answers = self.ranks.processes.children, dict[int, Any]()

        def read(device: int) -> None:
            try:
                succeeded, answers[device] = rpc.receive(children[device].requests)
            except EOFError:
                raise self._cause(5) or WorkerError(
                    f"The worker on device {device} hung up."
                ) from None
            if not succeeded:
                raise self._cause(0.3) or WorkerError(
                    f"The worker on device {device} raised an exception.\n\n{answers[device]}"
                )

        for device, frame in frames.items():
            children[device].requests.settimeout(max(1e-3, deadline - time.monotonic()))
            with suppress(ConnectionError):  # reading tells why
                children[device].requests.sendall(frame)
        # A worker with no request can still die, and others may be waiting for it.
        readers = {child.requests: functools.partial(read, d) for d, child in children.items()}
        self.ranks.wait(lambda: len(answers) == len(frames), deadline, readers)
        return answers

    def _cause(self, patience: float) -> WorkerError | None:
        """One worker's death reaches the others as a broken connection, and they may be heard first."""
        deadline, processes = time.monotonic() + patience, self.ranks.processes
        while not (death := processes.death()) and time.monotonic() < deadline:
            with suppress(TimeoutError):
                self.ranks.wait(lambda: False, time.monotonic() + 0.01)
        return death

    def close(self, error: BaseException | None = None) -> None:
        """`error` is what the other ranks are told."""
        try:
            if self.alive and error is None:
                with suppress(WorkerError, TimeoutError):
                    leave = dict.fromkeys(self.own, rpc.encode(("leave", ())))
                    self._exchange(leave, time.monotonic() + 10)
        finally:
            self.ranks.close(error)
