"""A worker process: it answers the driver's requests until it is ended."""

import gc
import hashlib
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

from piper.costs.measured import Handover
from piper.errors import CheckpointError
from piper.frontends.state.shard_spec import ShardMetadata
from piper.frontends.util import torch_settings
from piper.frontends.util.arrays import array_of
from piper.profiling.calibration import MessageTimes
from piper.profiling.load import CoreTimes, core_times
from piper.profiling.nvml import Counters
from piper.runtime.checkpoint import manifest
from piper.runtime.checkpoint.tensors import StoredArray, writing
from piper.runtime.control import rpc
from piper.runtime.control.gpus import GpuInfo
from piper.runtime.control.rendezvous import host_identity
from piper.runtime.control.requests import LaunchOptions, Request, ShardValues, WorkerInterface
from piper.runtime.devices import open_device
from piper.runtime.devices.base import Membership, ProcessGroupKey
from piper.runtime.messages import (
    RULES,
    Assignment,
    Binding,
    Notes,
    Staging,
    StateSpec,
    StepInput,
    StepOutput,
)
from piper.runtime.worker.background_writer import BackgroundWriter
from piper.runtime.worker.executor import Executor
from piper.runtime.worker.kernels import KernelCache
from piper.runtime.worker.microbenchmarks import hardware, time_handover, time_host_copy, time_link
from piper.runtime.worker.state import State


class Worker(WorkerInterface):
    """One device's state, and an executor for each plan that runs on it."""

    def __init__(self, writer: BackgroundWriter) -> None:
        self._writer = writer
        self.executors: dict[int | None, Executor] = {}
        """That of training under None, and those of evaluations by their numbers."""
        self.current_request: str | None = None
        self._staged: dict[ShardMetadata, torch.Tensor] = {}
        self._snapshot: tuple[Notes, ShardValues] | None = None

    @property
    def executor(self) -> Executor:
        """The executor of the training plan."""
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

    def connect(self, groups: Sequence[ProcessGroupKey]) -> None:
        self.device.connect(groups)

    def disconnect(self, groups: Sequence[ProcessGroupKey]) -> None:
        self.device.disconnect(groups)

    def empty_cache(self) -> None:
        self.device.empty_cache()

    def leave(self) -> None:
        self.device.close()
        sys.stdout.flush()

    def add_evaluation(
        self, evaluation: int, assignment: Assignment, keep: Collection[int | None]
    ) -> None:
        for old in [n for n in self.executors if n is not None and n not in keep]:
            codes = self.executors.pop(old).codes()
            in_use = (code for executor in self.executors.values() for code in executor.codes())
            self.kernels.forget(codes, but=in_use)
            self._free_dropped_kernels()
        self.executors[evaluation] = Executor(
            self.device, assignment, self.executor.state, self.kernels
        )

    def bind(
        self, new: Mapping[int, Binding], dropped: Sequence[int], evaluation: int | None
    ) -> None:
        self.executors[evaluation].bind(new, dropped)
        if dropped:
            self._free_dropped_kernels()

    def _free_dropped_kernels(self) -> None:
        """Frees what the frameworks keep of kernels that have been dropped."""
        for trainer in self.executor.state.trainers:
            if hasattr(trainer, "clear_caches"):
                trainer.clear_caches()
        gc.collect()  # a graph is full of cycles

    def step(self, step_input: StepInput, evaluation: int | None) -> StepOutput:
        return self.executors[evaluation].step(step_input)

    def release_state(self, needed: Sequence[ProcessGroupKey] = ()) -> None:
        self._staged = {shard: tensor.cpu() for shard, tensor in self._staged.items()}
        self.executors.clear()
        self.device.make_room(needed)

    def init_state(self, spec: StateSpec, notes: Notes, assignment: Assignment) -> None:
        state = State(spec, self.device.where)
        state.resume(notes)
        self.executors[None] = Executor(self.device, assignment, state, self.kernels)

    def put(self, values: ShardValues) -> None:
        for shard, value in values:
            self.executor.state.put(
                shard, value.read(shard) if isinstance(value, StoredArray) else value
            )

    def restart_rules(self, keys: Collection[str]) -> None:
        portions = self.executor.state.portions
        self.executor.restart_rules({name for name, own in portions.items() if own.key in keys})

    def stage_state(self, staging: Staging) -> tuple[list[ShardMetadata], Notes]:
        state, staged = self.executor.state, {}
        notes: Notes = {}
        if staging.prefix is not None:
            names = state.owned if staging.only is None else state.names
            for shard, tensor in state.contents(names, staging.optimizer).items():
                stored = shard.under(staging.prefix)
                is_asked_for = staging.only is None or stored in staging.only
                if is_asked_for and shard.key not in staging.omitted:
                    staged[stored] = tensor
            notes = state.notes(state.owned) if staging.optimizer else {}
        if staging.rule_keys is not None:
            for name, tensor in state.rule_states.items():
                staged[ShardMetadata(staging.rule_keys[name], array_of(tensor))] = tensor.detach()
        self._staged = staged
        return list(staged), notes

    def digest_of_shards(self) -> str:
        state = self.executor.state
        shards = sorted(map(repr, state.contents(state.names, optimizer=True)))
        return hashlib.sha1(repr(shards).encode()).hexdigest()

    def fetch_staged(self, keys: Collection[str]) -> dict[ShardMetadata, torch.Tensor]:
        return {shard: tensor for shard, tensor in self._staged.items() if shard.key in keys}

    def write_staged(self, path: Path) -> manifest.WrittenFile:
        with writing(path):
            return manifest.write_shards(path, self._staged)

    def write_staged_in_background(self, path: Path) -> list[ShardMetadata]:
        self._writer.start(path, self._staged)
        return list(self._staged)

    def clear_staged(self) -> None:
        self._staged = {}

    def snapshot(self) -> None:
        state = self.executor.state
        contents = state.contents(state.names, optimizer=True)
        contents |= {ShardMetadata(RULES + n, array_of(x)): x for n, x in state.rule_states.items()}
        copies = [(shard, tensor.to("cpu", copy=True)) for shard, tensor in contents.items()]
        self._snapshot = state.notes(state.names), copies

    def restore(self) -> None:
        assert self._snapshot
        notes, copies = self._snapshot
        self._snapshot = None
        self.executor.state.resume(notes)
        self.executor.state.rule_states.clear()
        self.put(copies)

    def time_link(
        self,
        groups: Sequence[ProcessGroupKey],
        kind: str,
        elements: int,
        repeats: int,
        together: bool,
    ) -> MessageTimes:
        return time_link(self.device, groups, kind, elements, repeats, together)

    def time_host_copy(self, kind: str, elements: int, repeats: int) -> MessageTimes:
        return time_host_copy(self.device, kind, elements, repeats)

    def time_handovers(self) -> list[Handover]:
        return [time_handover(self.device, trainer) for trainer in self.executor.state.trainers]

    def host(self) -> str:
        return host_identity()

    def hardware(self) -> dict[str, Any]:
        return hardware(self.device)

    def core_times(self) -> CoreTimes:
        # Beside the thread that launches a GPU's kernels, NCCL has one that polls.
        return core_times(2 if self.device.where.type == "cuda" else torch.get_num_threads())

    def others_on_gpu(self) -> float:
        return Counters(self.device.uuid).others_utilisation()

    def visit(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self, *args)

    def status(self) -> str:
        """Says what the main thread is doing. It is called from another thread."""
        for executor in list(self.executors.values()):
            if in_step := executor.status():
                return in_step
        return f"busy with {self.current_request}" if self.current_request else "has done its part"


def _exit(folder: str) -> NoReturn:
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _watch_driver(worker: Worker, status: socket.socket, driver_pid: int, folder: str) -> NoReturn:
    """Answers the driver's questions about the worker's status, and exits once the driver has gone.

    A driver that is killed cannot end its workers, which may be blocked in a collective.
    """
    status.settimeout(0.5)  # a fork of the driver may keep the socket open
    with suppress(EOFError):
        while os.getppid() == driver_pid:
            with suppress(TimeoutError):
                rpc.receive(status)
                try:
                    rpc.try_send(status, worker.status())
                except Exception as error:
                    rpc.try_send(status, f"cannot tell: {error!r}")
    _exit(folder)


def main(requests: int, status: int, saves: int, driver_pid: int, folder: str) -> None:
    """Serves requests forever. The first three numbers are the descriptors of inherited sockets.

    Each answer is a pair: whether the run can go on, and the result or the traceback.
    """
    gc.freeze()  # looking for garbage among the imports would take a quarter of their time
    gc.enable()
    connection = socket.socket(fileno=requests)
    worker = Worker(BackgroundWriter(socket.socket(fileno=saves)))
    arguments = (worker, socket.socket(fileno=status), driver_pid, folder)
    threading.Thread(target=_watch_driver, args=arguments, daemon=True).start()
    try:
        while True:
            try:
                request: Request[Any] = rpc.receive(connection)
                worker.current_request = request.name
                answer = rpc.encode((True, request.run_on(worker)))
                del request  # its tensors need not wait for the next one
            except CheckpointError as error:  # the driver raises it, and may go on
                answer = rpc.encode((True, error))
            except Exception as error:
                # It stays alive, or its peers would fail too and might be heard first.
                answer = rpc.encode((False, "".join(traceback.format_exception(error))))
            worker.current_request = None
            connection.sendall(answer)
            del answer
    except OSError:  # the driver has gone
        _exit(folder)
