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
    rank: int
    size: int


def job() -> Job | None:
    if dist.is_initialized():
        found = Job(dist.get_rank(), dist.get_world_size())
    elif {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= set(os.environ):
        found = Job(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    else:
        return None
    return found if found.size > 1 else None


def _store(seconds: float) -> Any:
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store()
    return _rendezvous(seconds)


@functools.cache  # rank 0 may be serving it
def _rendezvous(seconds: float) -> Any:
    return next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))[0]


def _identity(namespace: str) -> str:
    """Equal for processes that share that namespace of one running system."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{socket.gethostname()} {boot} {os.readlink(f'/proc/self/ns/{namespace}')}"
    except OSError:
        return socket.gethostname()


def host_identity() -> str:
    """Equal for processes that reach each other without a network."""
    return _identity("net")


def _interface(address: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def _addresses() -> list[str]:
    """Those under which other hosts may know this one."""
    found = [os.environ.get("MASTER_ADDR", ""), socket.gethostname()]
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((found[0], 9))  # this sends nothing, and only picks a route
        found.insert(0, probe.getsockname()[0])
    return list(dict.fromkeys(filter(None, found)))


def join(job: Job, seconds: float) -> Ranks:
    """Rank 0 leaves its address and two secrets in the job's store, by which both sides know each other.

    What a rank finds there may be from an earlier run or attempt, so it looks again until it is let in.
    """
    store, deadline = _store(seconds), time.monotonic() + seconds
    hello = job.rank, host_identity(), _identity("time")
    if job.rank == 0:
        return _host(job, store, hello, deadline)
    while time.monotonic() < deadline:
        if store.check([_KEY]) and (link := _call(json.loads(store.get(_KEY)))):
            try:
                link.settimeout(max(1.0, deadline - time.monotonic()))
                link.sendall(rpc.encode(hello))
                site, outward = rpc.receive(link)
            except (OSError, EOFError) as error:
                link.close()
                raise LaunchError("Rank 0 gave up before all ranks had joined.") from error
            if outward is None:
                outward = link.getsockname()[0]
            site = _settled(site, outward, link.getpeername()[0])
            return Ranks(job.rank, job.size, {0: link}, site)
        time.sleep(0.05)
    raise LaunchError(
        f"Rank 0 could not be reached within {seconds:g} s.\nEvery rank must call launch."
    )


def _settled(site: RankLocation, outward: str, first: str) -> RankLocation:
    assert site.store
    return site._replace(
        local_rank=int(os.environ.get("LOCAL_RANK", site.local_rank)),
        interface=LOOPBACK if outward == _LOCAL else _interface(outward),
        store=(first, site.store[1]),
    )


def _call(notice: dict[str, Any]) -> socket.socket | None:
    for address in [_LOCAL] if notice["host"] == host_identity() else notice["addresses"]:
        with suppress(OSError, EOFError), ExitStack() as cleanup:
            link = cleanup.enter_context(socket.create_connection((address, notice["port"]), 5))
            if hmac.compare_digest(rpc.read(link, _TOKEN_BYTES), bytes.fromhex(notice["greeting"])):
                link.sendall(bytes.fromhex(notice["reply"]))
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                cleanup.pop_all()
                return link
    return None


def _host(job: Job, store: Any, hello: tuple[int, str, str], deadline: float) -> Ranks:
    alone = os.environ.get("LOCAL_WORLD_SIZE") == str(job.size) or _addresses()[0] == _LOCAL
    greeting, reply = (secrets.token_bytes(_TOKEN_BYTES) for _ in range(2))
    links: dict[int, socket.socket] = {}
    hellos = {0: hello}
    bound = _LOCAL if alone else ""
    with socket.create_server((bound, 0), backlog=job.size) as listener, ExitStack() as cleanup:
        notice = {"host": hello[1], "addresses": _addresses(), "port": listener.getsockname()[1]}
        store.set(_KEY, json.dumps(notice | {"greeting": greeting.hex(), "reply": reply.hex()}))
        while len(hellos) < job.size:
            if (left := deadline - time.monotonic()) <= 0:
                late = [rank for rank in range(job.size) if rank not in hellos]
                raise LaunchError(
                    f"No word came from rank {printing.some(late, 8)}.\nEvery rank must call launch."
                )
            listener.settimeout(left)
            with suppress(OSError, EOFError):
                link = cleanup.enter_context(listener.accept()[0])
                link.settimeout(5)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                link.sendall(greeting)
                if hmac.compare_digest(rpc.read(link, _TOKEN_BYTES), reply):
                    theirs = rpc.receive(link)
                    links[theirs[0]], hellos[theirs[0]] = link, theirs
                else:
                    link.close()
        cleanup.pop_all()
    afar = [link for rank, link in links.items() if hellos[rank][1] != hello[1]]
    outward = afar[0].getsockname()[0] if afar else _LOCAL
    serving = socket.create_server(("" if afar else _LOCAL, 0), backlog=job.size)
    port = serving.getsockname()[1]
    served = dist.TCPStore(
        _LOCAL, port, is_master=True, wait_for_workers=False, master_listen_fd=serving.detach()
    )

    def site(rank: int) -> RankLocation:
        near = [other for other in sorted(hellos) if hellos[other][1] == hellos[rank][1]]
        return RankLocation(
            near.index(rank), len(near), None, ("", port), hellos[rank][2] == hello[2]
        )

    for rank, link in links.items():
        rpc.offer(link, (site(rank), None if link in afar else outward))
    return Ranks(0, job.size, links, _settled(site(0), outward, _LOCAL), served)
