"""The scenarios of support/job.py, on one host and on two."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


def variables(folder):
    return os.environ | {"PYTHONPATH": f"{TESTS.parent}:{TESTS}", "TMPDIR": str(folder)}


def torchrun(scenario, folder, *options, before=()):
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "support.job"]
    return subprocess.Popen([*before, *command, scenario, folder], env=variables(folder))


def finish(folder, ranks, *jobs):
    try:
        assert [job.wait(600) for job in jobs] == [0] * len(jobs)
    finally:
        for job in jobs:
            job.terminate()
    assert len(list(folder.glob("done *"))) == ranks and not list(folder.glob("piper-*"))


@pytest.mark.parametrize(
    ("scenario", "ranks"),
    [("in_torch", 2)]
    + [
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [
            ("in_jax", 4),
            ("in_islands", 4),
            ("results", 4),
            ("switching", 4),
            ("unlike_meshes", 4),
            ("divided_work", 4),
            ("faults", 4),
            ("restarts", 2),
            ("ready_made", 2),
            ("saving_in_the_background", 2),
            ("sixteen", 16),
        ]
    ],
)
def test_on_one_host(tmp_path, scenario, ranks):
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    restarts = f"--max-restarts={int(scenario == 'restarts')}"
    finish(tmp_path, ranks, torchrun(scenario, tmp_path, *options, restarts))


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_without_torchrun_a_driver_that_is_stopped_is_named(tmp_path, victim):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "VICTIM": victim}
    command = [sys.executable, "-m", "support.job", "stopped_drivers", tmp_path]
    ranks = [
        subprocess.Popen(
            command,
            env=variables(tmp_path) | {k: str(v) for k, v in (job | {"RANK": rank}).items()},
        )
        for rank in range(2)
    ]
    try:
        assert ranks[victim].wait(600) == -signal.SIGKILL and ranks[1 - victim].wait(60) == 0
    finally:
        for rank in ranks:
            rank.kill()


@pytest.fixture
def hosts():
    """Two network namespaces, with a cable between them."""
    names = [f"piper-{os.getpid()}-{i}" for i in range(2)]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    if not shutil.which("ip") or subprocess.call(["unshare", "--net", "--time", "true"]):
        pytest.skip("needs iproute2, and the right to make namespaces")
    with ExitStack() as cleanup:
        for name in names:
            ip(f"netns add {name}")
            cleanup.callback(ip, f"netns delete {name}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.77.0.{number}/24 dev cable")
            for link in ("lo", "cable"):
                ip(f"-n {name} link set {link} up")
        yield names, lambda state: ip(f"-n {names[1]} link set cable {state}")


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["hosts", "hosts_that_load"])
def test_two_hosts_with_clocks_an_hour_apart_until_the_link_is_cut(tmp_path, hosts, scenario):
    names, set_link = hosts
    options = ["--nnodes=2", "--master-addr=10.77.0.1"]
    jobs = [
        torchrun(
            scenario, tmp_path, *options, f"--node-rank={i}",
            before=["ip", "netns", "exec", name, "unshare", "--time", f"--monotonic={3600 * i}"],
        )
        for i, name in enumerate(names)
    ]  # fmt: skip

    def until(pattern):
        deadline = time.monotonic() + 300
        while len(list(tmp_path.glob(pattern))) < 2 and time.monotonic() < deadline:
            if any(job.poll() is not None for job in jobs):
                return
            time.sleep(0.2)

    until("trained *")
    set_link("down")
    until("done *")
    noticed = len(list(tmp_path.glob("done *")))
    set_link("up")  # for torchrun's own farewell
    finish(tmp_path, 2, *jobs)
    assert noticed == 2
    first, second = (float((tmp_path / f"trained {rank}").read_text()) for rank in range(2))
    assert second - first == pytest.approx(3600, abs=60)
