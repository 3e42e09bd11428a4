"""Starts worker processes on this machine, and makes sure that they end."""

import os
import secrets
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, cast

from piper.errors import WorkerError
from piper.runtime.control import rpc
from piper.runtime.control.shared_memory import SharedMemory

ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
"""Keeps glibc from returning activations to the system, and faulting them in again, every step."""
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"

# A fresh interpreter, not a fork or multiprocessing's spawn: it never runs the user's script.
_BOOT = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[6:]; "
    "from piper.runtime.worker.main import main; main(*map(int, sys.argv[1:5]), sys.argv[5])"
)


def cores() -> int:
    """Counts the CPU cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def environment(workers: int, interface: str | None = LOOPBACK) -> dict[str, str]:
    """Returns the environment variables for one of so many workers on this host.

    `interface` is where the other hosts are reached. The user's own variables override the
    defaults, but not those that Piper requires.
    """
    defaults = {
        **ALLOCATOR,
        "OMP_NUM_THREADS": str(max(1, cores() // workers)),
        "CUDA_DEVICE_MAX_CONNECTIONS": "32",
        "KINETO_LOG_LEVEL": "6",  # or it prints two lines for every step whose kernels are recorded
        # It warns that a group runs its transfers one at a time, which is why each has its own.
        "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "false",
        # gloo would go by the host's name, which often stands for a loopback address.
        **({"GLOO_SOCKET_IFNAME": interface} if interface else {}),
    }
    required = {
        # The verifier's proof holds only if NCCL starts kernels in the order they were launched.
        "NCCL_LAUNCH_ORDER_IMPLICIT": "1",
        "TORCH_NCCL_BLOCKING_WAIT": "0",
    }
    if interface == LOOPBACK:
        required |= {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    return {**defaults, **os.environ, **required}


class Child(NamedTuple):
    """A worker's process, and the driver's ends of its sockets."""

    process: "subprocess.Popen[bytes]"
    requests: socket.socket
    status: socket.socket
    """A thread of the worker answers on this one, whatever its main thread is stuck in."""
    saves: socket.socket
    """On this one it reports on each file that it has written in the background."""


class Processes:
    """The worker processes of one driver, by device. They end with it, or when `end` is called.

    Each is reached only through sockets and shared memory that it inherits.
    """

    def __init__(self) -> None:
        self.children: dict[int, Child] = {}
        self.folder = os.path.join(tempfile.gettempdir(), f"piper-{secrets.token_hex(8)}")
        self.shared_memory = SharedMemory()
        self.end = weakref.finalize(
            self, _end, os.getpid(), self.children, self.folder, self.shared_memory
        )
        self._asking_statuses = threading.Lock()

    def start(self, devices: Sequence[int], variables: Mapping[str, str]) -> None:
        # Only now is there someone to remove it if the driver is killed.
        os.mkdir(self.folder, 0o700)
        shared_files = self.shared_memory.open()
        for device in devices:
            requests, their_requests = socket.socketpair()
            status, their_status = socket.socketpair()
            saves, their_saves = socket.socketpair()
            with their_requests, their_status, their_saves:
                inherited = [their_requests.fileno(), their_status.fileno(), their_saves.fileno()]
                arguments = [*inherited, os.getpid(), self.folder, *sys.path]
                process = subprocess.Popen(
                    [sys.executable, "-c", _BOOT, *map(str, arguments)],
                    pass_fds=[*inherited, *shared_files],
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C is for the driver to handle
                )
                self.children[device] = Child(process, requests, status, saves)

    def statuses(self) -> dict[int, str]:
        """Asks what each worker is doing. Any thread may call it."""
        with self._asking_statuses:
            return self._statuses() if self.end.alive else {}

    def _statuses(self) -> dict[int, str]:
        statuses, deadline = {}, time.monotonic() + 1
        for child in self.children.values():
            rpc.try_send(child.status, None)
        for device, child in self.children.items():
            statuses[device] = "does not respond: its process is stopped, or held in native code"
            poller = select.poll()
            poller.register(child.status, select.POLLIN)
            if poller.poll(max(0.0, deadline - time.monotonic()) * 1e3):
                try:
                    statuses[device] = rpc.receive(child.status)
                except EOFError:
                    statuses[device] = "has ended"
        return statuses

    def written(self, device: int, path: Path) -> tuple[int, int] | str:
        """Waits for a file that a worker writes in the background, on any thread.

        Returns its size and checksum, or else what has gone wrong.
        """
        try:
            with self.children[device].saves.dup() as saves:  # `end` closes the original
                while True:
                    reported, report = rpc.receive(saves)
                    if reported == path:  # any other is of a save that was given up
                        return cast(tuple[int, int] | str, report)
        except (EOFError, OSError):
            return f"The worker on device {device} ended before it had written its file."

    def death(self) -> WorkerError | None:
        """Returns an error that tells of a worker whose process has ended, if there is one."""
        for device, child in self.children.items():
            code = child.process.poll()
            if code is None:
                continue
            if code >= 0:
                return WorkerError(f"The worker on device {device} exited with {code}.")
            message = f"The worker on device {device} was ended by {signal.Signals(-code).name}."
            if code == -signal.SIGKILL:
                message += " That is how a system out of memory ends it."
            return WorkerError(message)
        return None


def _end(owner: int, children: Mapping[int, Child], folder: str, shared: SharedMemory) -> None:
    if os.getpid() != owner:  # a fork, such as a DataLoader's, leaves its parent's workers alone
        return
    for child in children.values():
        child.process.kill()
    for process, *connections in children.values():
        process.wait()
        for connection in connections:
            connection.close()
    shared.close()
    shutil.rmtree(folder, ignore_errors=True)
