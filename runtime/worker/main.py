"""A worker process: it answers the driver's requests until it is ended."""

import gc
import os
import shutil
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch

from piper.errors import CheckpointError
from piper.frontends.state.shard_spec import ShardMetadata
from piper.frontends.util import torch_settings
from piper.runtime.checkpoint import manifest
from piper.runtime.checkpoint.tensors import StoredArray, writing
from piper.runtime.control import rpc
from piper.runtime.control.gpus import GpuInfo
from piper.runtime.control.pool import LaunchOptions
from piper.runtime.control.rendezvous import host_identity
from piper.runtime.devices import open_device
from piper.runtime.devices.base import Membership, ProcessGroupKey
from piper.runtime.messages import Assignment, Binding, StepInput, StepOutput
from piper.runtime.worker.executor import Executor
from piper.runtime.worker.kernels import KernelCache
from piper.runtime.worker.microbenchmarks import hardware, time_handover, time_link
from piper.runtime.worker.state import Notes, State, StateSpec


class Worker:
    def __init__(self) -> None:
        self.executors: dict[int | None, Executor] = {}
        """That of training under None, and those of evaluations by their numbers."""
        self.shelf: dict[ShardMetadata, torch.Tensor] = {}
        """The state that the driver is taking out."""
        self.doing: str | None = None

    @property
    def executor(self) -> Executor:
        return self.executors[None]

    def inspect_gpu(self, number: int) -> GpuInfo:
        return GpuInfo.of(number)

    def join(
        self, kind: str, member: Membership, options: LaunchOptions, variables: Mapping[str, str]
    ) -> None:
        os.environ.update(variables)
        apply = torch_settings.apply_in_gpu_worker if kind == "cuda" else torch_settings.apply
        apply(options.settings)
        self.device = open_device(kind, member)
        self.kernels = KernelCache(self.device.where, options.compile_kernels)

    def connect(self, channels: Sequence[ProcessGroupKey]) -> None:
        self.device.connect(channels)

    def disconnect(self, channels: Sequence[ProcessGroupKey]) -> None:
        self.device.disconnect(channels)

    def empty_cache(self) -> None:
        self.device.empty_cache()

    def vacate(self, needed: Sequence[ProcessGroupKey] = ()) -> None:
        """Drops the state, to make room for a plan that needs these channels.

        What is on the shelf stays, in the host's memory.
        """
        self.shelf = {portion: tensor.cpu() for portion, tensor in self.shelf.items()}
        self.executors.clear()
        self.device.make_room(needed)

    def settle(self, holdings: StateSpec, notes: Notes, assignment: Assignment) -> None:
        state = State(holdings, self.device.where)
        state.resume(notes)
        self.executors[None] = Executor(self.device, assignment, state, self.kernels)

    def put(self, parcel: Sequence[tuple[ShardMetadata, torch.Tensor | StoredArray]]) -> None:
        for portion, value in parcel:
            self.executor.state.put(
                portion, value.read(portion) if isinstance(value, StoredArray) else value
            )

    def add_evaluation(self, number: int, assignment: Assignment, alive: Collection[int]) -> None:
        for old in [n for n in self.executors if n is not None and n not in alive]:
            codes = self.executors.pop(old).codes()
            self.kernels.forget(codes, but=(c for e in self.executors.values() for c in e.codes()))
            self._release()
        self.executors[number] = Executor(
            self.device, assignment, self.executor.state, self.kernels
        )

    def bind(self, new: Mapping[int, Binding], dropped: Sequence[int], number: int | None) -> None:
        self.executors[number].bind(new, dropped)
        if dropped:
            self._release()

    def _release(self) -> None:
        """Frees what the frameworks keep of kernels that have been dropped."""
        for trainer in self.executor.state.trainers:
            if clear_caches := getattr(trainer, "clear_caches", None):
                clear_caches()
        gc.collect()  # a graph is full of cycles

    def step(self, given: StepInput, number: int | None) -> StepOutput:
        return self.executors[number].step(given)

    def shelve(self, optimizer: bool) -> tuple[list[ShardMetadata], Notes]:
        state = self.executor.state
        self.shelf = state.contents(state.owned, optimizer)
        return list(self.shelf), state.notes(state.owned) if optimizer else {}

    def fetch(self, keys: Collection[str]) -> dict[ShardMetadata, torch.Tensor]:
        return {portion: tensor for portion, tensor in self.shelf.items() if portion.key in keys}

    def write(self, path: Path) -> manifest.WrittenFile:
        with writing(path):
            return manifest.write_portions(path, self.shelf)

    def clear_shelf(self) -> None:
        self.shelf = {}

    def snapshot(self) -> None:
        state = self.executor.state
        contents = state.contents(state.names, optimizer=True).items()
        copies = [(portion, tensor.to("cpu", copy=True)) for portion, tensor in contents]
        self._snapshots = [(state.notes(state.names), copies)]

    def restore(self) -> None:
        notes, copies = self._snapshots.pop()
        self.executor.state.resume(notes)
        self.put(copies)

    def time_link(self, *args: Any) -> Any:
        return time_link(self.device, *args)

    def time_handovers(self) -> list[Any]:
        return [time_handover(self.device, each) for each in self.executor.state.trainers]

    def host(self) -> str:
        return host_identity()

    def hardware(self) -> dict[str, Any]:
        return hardware(self.device)

    def visit(self, function: Callable[..., Any], *args: Any) -> Any:
        """For measurements and tests that have to be made inside the process."""
        return function(self, *args)

    def leave(self) -> None:
        self.device.close()
        sys.stdout.flush()

    def status(self) -> str:
        in_step = next(
            filter(None, (each.status() for each in list(self.executors.values()))), None
        )
        return in_step or (f"busy with {self.doing}" if self.doing else "has done its part")


def _leave(folder: str) -> NoReturn:
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _attend(worker: Worker, questions: socket.socket, driver: int, folder: str) -> NoReturn:
    """A driver that is killed cannot end its workers, which may be blocked in a collective."""
    questions.settimeout(0.5)  # a fork of the driver may keep the socket open
    with suppress(EOFError):
        while os.getppid() == driver:
            with suppress(TimeoutError):
                rpc.receive(questions)
                try:
                    rpc.offer(questions, worker.status())
                except Exception as error:
                    rpc.offer(questions, f"cannot tell: {error!r}")
    _leave(folder)


def main(requests: int, questions: int, driver: int, folder: str) -> None:
    gc.freeze()  # looking for garbage among the imports would take a quarter of their time
    gc.enable()
    connection, worker = socket.socket(fileno=requests), Worker()
    attending = (worker, socket.socket(fileno=questions), driver, folder)
    threading.Thread(target=_attend, args=attending, daemon=True).start()
    try:
        while True:
            try:
                worker.doing, arguments = rpc.receive(connection)
                answer = rpc.encode((True, getattr(worker, str(worker.doing))(*arguments)))
                del arguments
            except CheckpointError as error:  # which has changed nothing
                answer = rpc.encode((True, error))
            except Exception as error:
                # It stays alive, or its peers would fail too and might be heard first.
                answer = rpc.encode((False, "".join(traceback.format_exception(error))))
            worker.doing = None
            connection.sendall(answer)
            del answer
    except OSError:  # the driver has gone
        _leave(folder)
