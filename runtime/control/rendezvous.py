"""Finds the other ranks of a job that `torchrun`, or the user's own process group, has started."""

import fcntl
import functools
import json
import os
import secrets
import socket
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from piper.errors import LaunchError
from piper.runtime.control.collectives import Collectives
from piper.runtime.control.control_plane import RankLocation, Ranks
from piper.runtime.control.peers import Peers
from piper.runtime.control.processes import LOOPBACK
from piper.util import printing

_LAUNCH = "piper/launch"
_LOCAL = "127.0.0.1"
_POLL_SECONDS = 0.05
_SIOCGIFADDR = 0x8915


class Job(NamedTuple):
    """This process's rank, and the number of ranks."""

    rank: int
    size: int


class _Hello(NamedTuple):
    """What a rank tells the others. The identities are equal where ranks share a host or a clock."""

    nonce: str
    host: str
    clock: str
    address: str
    """One under which other hosts may know its own."""


class _Welcome(NamedTuple):
    """Rank 0's answer once all have come: their hellos, and where it serves the run's own store."""

    hellos: Sequence[_Hello]
    address: str
    port: int


def current_job() -> Job | None:
    """Returns the job of several ranks that this process belongs to, if any."""
    if dist.is_initialized():
        current = Job(dist.get_rank(), dist.get_world_size())
    elif {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= set(os.environ):
        current = Job(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    else:
        return None
    return current if current.size > 1 else None


def _store(seconds: float) -> Any:
    """Returns the job's c10d store."""
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store()
    return _rendezvous(seconds)


@functools.cache  # rank 0 may be serving it
def _rendezvous(seconds: float) -> Any:
    return next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))[0]


def _identity(namespace: str) -> str:
    """Returns a name that is equal for processes in the same Linux namespace of one running system."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{socket.gethostname()} {boot} {os.readlink(f'/proc/self/ns/{namespace}')}"
    except OSError:
        return socket.gethostname()


def host_identity() -> str:
    """Returns a name that is equal for processes that reach each other without a network."""
    return _identity("net")


def _interface(address: str) -> str | None:
    """Finds the network interface that has this IPv4 address."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def _outward_address(destinations: Iterable[str]) -> str:
    """Returns this host's address on the first route to one of these that is not the loopback."""
    for destination in filter(None, destinations):
        with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((destination, 9))  # this sends nothing, and only picks a route
            if not (address := probe.getsockname()[0]).startswith("127."):
                return str(address)
    return socket.gethostname()


def join(job: Job, seconds: float, silence: float, store: Any = None) -> Ranks:
    """Connects this rank with the others of its job, within `seconds`. `silence` is as for `Ranks`.

    They meet in `store`, which by default is the job's. Rank 0 then serves a store for this run
    alone, in which the drivers make their process group, and the workers theirs.
    """
    store, deadline = store or _store(seconds), time.monotonic() + seconds
    address = _outward_address([os.environ.get("MASTER_ADDR", ""), socket.gethostname()])
    hello = _Hello(secrets.token_hex(8), host_identity(), _identity("time"), address)
    timeout = timedelta(seconds=seconds + 60)  # Piper's own deadlines come first
    if job.rank == 0:
        welcome, run_store = _welcome_ranks(job, store, hello, deadline, timeout)
    elif answer := _greet(job, store, hello, deadline):
        welcome, run_store = answer, None
    else:
        raise LaunchError(
            f"Rank 0 could not be reached within {seconds:g} s.\nEvery rank must call launch."
        )
    location = _location(job.rank, welcome)
    assert location.store
    link = None
    try:
        if not run_store:
            run_store, link = _connect(location.store, timeout)
        run_store = dist.PrefixStore("drivers", run_store)
        with _gloo_on(location.interface), _calm_threads():
            group = dist.ProcessGroupGloo(run_store, job.rank, job.size, timeout)
    except RuntimeError as error:
        raise LaunchError(
            f"The ranks could not connect to each other: {error}\n"
            "Name an interface on which all hosts are reached in GLOO_SOCKET_IFNAME."
        ) from error
    peers = Peers(run_store, link, Collectives(group))
    return Ranks(job.rank, job.size, peers, location, silence)


def _connect(address: tuple[str, int], timeout: timedelta) -> tuple[Any, socket.socket | None]:
    """Returns a client of a store, and a handle on its connection.

    A `TCPStore` cannot end a call that is stuck on a cut link, but shutting that handle down does.
    """
    before = set(os.listdir("/dev/fd"))
    store = dist.TCPStore(*address, timeout=timeout)
    for descriptor in sorted(map(int, os.listdir("/dev/fd")), key=lambda fd: str(fd) in before):
        with (
            suppress(OSError),
            socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM) as link,
        ):
            if link.getpeername()[1:2] == address[1:]:
                return store, link.dup()
    return store, None


def _greet(job: Job, store: Any, hello: _Hello, deadline: float) -> _Welcome | None:
    """Answers rank 0's call, and waits to be welcomed.

    What a rank finds in the job's store may be from an earlier run or attempt. So it answers each
    call that it sees, until a welcome has its own nonce.
    """
    answered = None
    while time.monotonic() < deadline:
        launch = store.get(_LAUNCH).decode() if store.check([_LAUNCH]) else None
        if launch != answered:
            store.set(f"{launch}/{job.rank}", json.dumps(hello))
            answered = launch
        if launch and store.check([f"{launch}/welcome"]):
            hellos, address, port = json.loads(store.get(f"{launch}/welcome"))
            if list(hello) in hellos:
                if not port:
                    raise LaunchError("Rank 0 gave up before all ranks had joined.")
                return _Welcome([_Hello(*each) for each in hellos], address, port)
        time.sleep(_POLL_SECONDS)
    return None


def _welcome_ranks(
    job: Job, store: Any, hello: _Hello, deadline: float, timeout: timedelta
) -> tuple[_Welcome, Any]:
    """Rank 0's side of `_greet`. It also returns the run's store, which is on loopback if it can be."""
    launch = f"piper/{hello.nonce}"
    keys = [f"{launch}/{rank}" for rank in range(job.size)]
    store.set(keys[0], json.dumps(hello))
    store.set(_LAUNCH, launch)
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    present = [store.check([key]) for key in keys]
    hellos = [
        _Hello(*json.loads(store.get(k))) for k, came in zip(keys, present, strict=True) if came
    ]
    if late := [rank for rank, came in enumerate(present) if not came]:
        store.set(f"{launch}/welcome", json.dumps(_Welcome(hellos, "", 0)))
        raise LaunchError(
            f"No word came from rank {printing.some(late, 8)}.\nEvery rank must call launch."
        )
    remote = [each.address for each in hellos if each.host != hello.host]
    listener = socket.create_server(("" if remote else _LOCAL, 0), backlog=job.size)
    port = listener.getsockname()[1]
    run_store = dist.TCPStore(
        _LOCAL,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    welcome = _Welcome(
        hellos, _outward_address([*remote, hello.address]) if remote else _LOCAL, port
    )
    store.set(f"{launch}/welcome", json.dumps(welcome))
    return welcome, run_store


def _location(rank: int, welcome: _Welcome) -> RankLocation:
    hellos = welcome.hellos
    on_host = [other for other, hello in enumerate(hellos) if hello.host == hellos[rank].host]
    is_one_host = len(on_host) == len(hellos)
    clocks = [hello.clock for hello in hellos]
    return RankLocation(
        local_rank=int(os.environ.get("LOCAL_RANK", on_host.index(rank))),
        ranks_on_host=len(on_host),
        interface=LOOPBACK if is_one_host else _interface(_outward_address([welcome.address])),
        store=(_LOCAL if 0 in on_host else welcome.address, welcome.port),
        clocks=tuple(map(clocks.index, clocks)),
    )


@contextmanager
def _gloo_on(interface: str | None) -> Iterator[None]:
    """A gloo group that is made inside the block listens on the same interface as the workers."""
    name = "GLOO_SOCKET_IFNAME"
    chosen = os.environ.get(name)
    if interface and (interface == LOOPBACK or chosen is None):
        os.environ[name] = interface
    try:
        yield
    finally:
        if chosen is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = chosen


@contextmanager
def _calm_threads() -> Iterator[None]:
    """Threads that start inside the block do not preempt others when they wake.

    gloo's socket thread would preempt the one that is about to feed it, and spin on its lock.
    """
    can_set = False
    with suppress(AttributeError, OSError):  # only Linux has the policy
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            can_set = True
    try:
        yield
    finally:
        if can_set:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
