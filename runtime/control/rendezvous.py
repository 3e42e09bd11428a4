"""Finds the other ranks of a job that `torchrun`, or the user's own process group, has started."""

import fcntl
import functools
import hmac
import json
import os
import secrets
import socket
import struct
import time
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from piper.errors import LaunchError
from piper.runtime.control import rpc
from piper.runtime.control.control_plane import RankLocation, Ranks
from piper.runtime.control.processes import LOOPBACK
from piper.util import printing

_KEY = "piper/first rank"
_LOCAL = "127.0.0.1"
_TOKEN_BYTES = 16
_SIOCGIFADDR = 0x8915


class Job(NamedTuple):
    """This process's rank, and the number of ranks."""

    rank: int
    size: int


class _Hello(NamedTuple):
    """A rank's first message to rank 0. The identities are equal where ranks share a host or a clock."""

    rank: int
    host: str
    clock: str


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


def _addresses() -> list[str]:
    """Lists the addresses under which other hosts may know this one."""
    addresses = [os.environ.get("MASTER_ADDR", ""), socket.gethostname()]
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((addresses[0], 9))  # this sends nothing, and only picks a route
        addresses.insert(0, probe.getsockname()[0])
    return list(dict.fromkeys(filter(None, addresses)))


def join(job: Job, seconds: float) -> Ranks:
    """Links this rank with the others of its job.

    Rank 0 leaves a notice in the job's store: its address, and two secrets by which both sides know
    each other. What a rank finds there may be from an earlier run or attempt, so it looks again
    until it is let in.
    """
    store, deadline = _store(seconds), time.monotonic() + seconds
    hello = _Hello(job.rank, host_identity(), _identity("time"))
    if job.rank == 0:
        return _accept_ranks(job, store, hello, deadline)
    while time.monotonic() < deadline:
        link = _connect(json.loads(store.get(_KEY))) if store.check([_KEY]) else None
        if link:
            try:
                link.settimeout(max(1.0, deadline - time.monotonic()))
                link.sendall(rpc.encode(hello))
                location, outward = rpc.receive(link)
            except (OSError, EOFError) as error:
                link.close()
                raise LaunchError("Rank 0 gave up before all ranks had joined.") from error
            if outward is None:
                outward = link.getsockname()[0]
            location = _completed(location, outward, link.getpeername()[0])
            return Ranks(job.rank, job.size, {0: link}, location)
        time.sleep(0.05)
    raise LaunchError(
        f"Rank 0 could not be reached within {seconds:g} s.\nEvery rank must call launch."
    )


def _completed(location: RankLocation, outward: str, rank_0_address: str) -> RankLocation:
    """Adds to a location what only its own rank can tell. `outward` is that rank's address."""
    assert location.store
    return location._replace(
        local_rank=int(os.environ.get("LOCAL_RANK", location.local_rank)),
        interface=LOOPBACK if outward == _LOCAL else _interface(outward),
        store=(rank_0_address, location.store[1]),
    )


def _connect(notice: dict[str, Any]) -> socket.socket | None:
    """Returns a link to rank 0, or None if nobody there knows the notice's secrets."""
    for address in [_LOCAL] if notice["host"] == host_identity() else notice["addresses"]:
        with suppress(OSError, EOFError), ExitStack() as cleanup:
            link = cleanup.enter_context(socket.create_connection((address, notice["port"]), 5))
            if hmac.compare_digest(
                rpc.read_exactly(link, _TOKEN_BYTES), bytes.fromhex(notice["greeting"])
            ):
                link.sendall(bytes.fromhex(notice["reply"]))
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                cleanup.pop_all()
                return link
    return None


def _accept_ranks(job: Job, store: Any, hello: _Hello, deadline: float) -> Ranks:
    """Rank 0's side of `join`. It also starts the store in which the workers meet."""
    on_one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(job.size) or _addresses()[0] == _LOCAL
    greeting, reply = (secrets.token_bytes(_TOKEN_BYTES) for _ in range(2))
    links: dict[int, socket.socket] = {}
    hellos = {0: hello}
    bound = _LOCAL if on_one_host else ""
    with socket.create_server((bound, 0), backlog=job.size) as listener, ExitStack() as cleanup:
        notice = {"host": hello.host, "addresses": _addresses(), "port": listener.getsockname()[1]}
        store.set(_KEY, json.dumps(notice | {"greeting": greeting.hex(), "reply": reply.hex()}))
        while len(hellos) < job.size:
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                late = [rank for rank in range(job.size) if rank not in hellos]
                raise LaunchError(
                    f"No word came from rank {printing.some(late, 8)}.\nEvery rank must call launch."
                )
            listener.settimeout(seconds_left)
            with suppress(OSError, EOFError):
                link = cleanup.enter_context(listener.accept()[0])
                link.settimeout(5)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                link.sendall(greeting)
                if hmac.compare_digest(rpc.read_exactly(link, _TOKEN_BYTES), reply):
                    peer = rpc.receive(link)
                    links[peer.rank], hellos[peer.rank] = link, peer
                else:
                    link.close()
        cleanup.pop_all()
    remote_links = [link for rank, link in links.items() if hellos[rank].host != hello.host]
    outward = remote_links[0].getsockname()[0] if remote_links else _LOCAL
    store_socket = socket.create_server(("" if remote_links else _LOCAL, 0), backlog=job.size)
    port = store_socket.getsockname()[1]
    worker_store = dist.TCPStore(
        _LOCAL, port, is_master=True, wait_for_workers=False, master_listen_fd=store_socket.detach()
    )

    def location(rank: int) -> RankLocation:
        on_host = [other for other in sorted(hellos) if hellos[other].host == hellos[rank].host]
        shares_clock = hellos[rank].clock == hello.clock
        return RankLocation(on_host.index(rank), len(on_host), None, ("", port), shares_clock)

    for rank, link in links.items():
        rpc.try_send(link, (location(rank), None if link in remote_links else outward))
    return Ranks(0, job.size, links, _completed(location(0), outward, _LOCAL), worker_store)
