"""Tests that need workers of their own."""

import ipaddress
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import nbclient
import nbformat
import psutil
import pytest
import torch
from jupyter_client.manager import start_new_kernel

import piper
from piper.errors import CheckpointError, LaunchError, WorkerError
from piper.runtime.control.pool import WorkerPool
from support.custom_ops import obey
from support.models import Stack, capture_stack, pairs

BATCH = pairs() | {"command": torch.tensor(0.0)}


def obedient(m, b):
    return obey(m(b["x"]), b["command"]).mean()


@pytest.fixture(scope="module")
def plan():
    graph = capture_stack(obedient, batch=BATCH)
    return piper.compile(graph, piper.recipe(pp=2, microbatches=2, over="LAYER"))


@pytest.fixture
def children(tmp_path, monkeypatch):
    """The processes that the test has started. None may be left, nor a temporary file of Piper's."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = set(psutil.Process().children())

    def started():
        return set(psutil.Process().children()) - before

    yield started
    assert not started()
    assert not list(tmp_path.glob("piper-*"))


def test_an_exception_reaches_the_caller_and_only_loopback_ever_listens(plan, children):
    run = piper.launch(plan, device="cpu")
    run.step(BATCH)
    addresses = [each.laddr.ip for child in children() for each in child.net_connections("inet")]
    assert addresses and all(ipaddress.ip_address(each).is_loopback for each in addresses)

    with pytest.raises(WorkerError) as caught:
        run.step(BATCH | {"command": torch.tensor(-1.0)})
    for wanted in (
        "device 1 raised",
        "custom_ops.py",
        "ValueError: told to fail",
        "test_launch.py:",
    ):
        assert wanted in str(caught.value)
    assert not children()
    with pytest.raises(LaunchError, match="closed"):
        run.step(BATCH)
    run.close()


def test_a_worker_that_dies(plan, children):
    with pytest.raises(WorkerError, match="device 1 was ended by SIGKILL"):
        piper.launch(plan, device="cpu").step(BATCH | {"command": torch.tensor(-2.0)})


def test_a_worker_that_stalls(plan, children):
    with pytest.raises(WorkerError, match="no progress for 1 s") as caught:
        piper.launch(plan, device="cpu", timeout=1).step(BATCH | {"command": torch.tensor(600.0)})
    assert re.search(
        r"device 0  waiting for device 1 to \w+ a value of microbatch", str(caught.value)
    )
    assert re.search(r"device 1  running F of microbatch 0 .* test_launch.py:", str(caught.value))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "message"), [(-3.0, "device 1  does not respond"), (-4.0, "can't allocate memory")]
)
def test_a_worker_that_is_stopped_or_runs_out_of_memory(plan, children, command, message):
    with pytest.raises(WorkerError, match=message):
        piper.launch(plan, device="cpu", timeout=3).step(BATCH | {"command": torch.tensor(command)})


@pytest.mark.slow
def test_ctrl_c_during_a_step(plan, children):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    run = piper.launch(plan, device="cpu")
    run.step(BATCH)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        run.step(BATCH | {"command": torch.tensor(600.0)})
    assert "closed" in repr(run)


def test_ctrl_c_while_a_new_shape_is_prepared_leaves_the_run_whole(pool, plan, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    run = pool.launch(plan)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(WorkerPool, "_frames", interrupt)
        run.step(BATCH)
    assert not run.step(BATCH).skipped and run.step_count == 1


def test_refusals_come_before_any_process(plan, children, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(LaunchError) as caught:
        piper.launch(plan)
    assert str(caught.value).startswith("launch(...) at test_launch.py:")
    assert "recipe(...) at test_launch.py:" in str(caught.value)
    assert str(caught.value).endswith(
        "has 1 GPU.\nPass share_gpus=True to let devices take turns on a GPU, or "
        'device="cpu" to run it on CPU workers.'
    )
    monkeypatch.undo()

    with pytest.raises(LaunchError, match="'auto', 'cpu' or 'cuda'"):
        piper.launch(plan, device="gpu")
    with pytest.raises(CheckpointError, match="nowhere does not exist"):
        piper.launch(plan, device="cpu", weights="nowhere")


def test_an_optimizer_that_cannot_be_sent(children):
    model = Stack()
    optimizer = torch.optim.SGD([{"params": model.parameters(), "lock": threading.Lock()}])
    with pytest.raises(LaunchError, match="cannot be pickled"):
        piper.launch(piper.compile(capture_stack(model=model, optimizer=optimizer)), device="cpu")


DEFINITIONS = """
import torch, piper

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            with piper.annotate("LAYER"):
                x = layer(x).tanh()
        return x

class Halved(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad /= 2
        super().step()

model, batch = Net(), torch.randn(4, 4)
graph = piper.capture(
    lambda m, x: m(x).square().mean(), model, batch, optimizer=Halved(model.parameters(), lr=0.1)
)
plan = piper.compile(graph, piper.recipe(pp=2, microbatches=2, over="LAYER"))
"""
ROOT = str(Path(piper.__file__).parents[1])


def test_a_script_with_no_main_guard_whose_workers_do_not_outlive_its_death(tmp_path):
    script = tmp_path / "train.py"
    ending = "run = piper.launch(plan, 'cpu')\nprint(run.step(batch).loss, flush=True)\ninput()"
    script.write_text(f"{DEFINITIONS}\nprint('started')\n{ending}")
    environment = os.environ | {"PYTHONPATH": ROOT, "TMPDIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script], env=environment, **pipes) as driver:
        assert driver.stdout.readline() == "started\n"
        assert float(driver.stdout.readline()) > 0
        workers = psutil.Process(driver.pid).children()
        driver.kill()
        assert driver.stdout.read() == ""  # which ends once the workers have let go of the pipe
    assert len(workers) == 2
    psutil.wait_procs(workers, timeout=2)
    assert all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in workers)
    assert not list(tmp_path.glob("piper-*"))


@pytest.mark.slow
@pytest.mark.parametrize("now", [False, True])
def test_a_restarted_kernel_leaves_nothing(tmp_path, now):
    variables = os.environ | {"PYTHONPATH": ROOT, "TMPDIR": str(tmp_path)}
    kernel, client = start_new_kernel(env=variables)
    try:
        client.execute_interactive(f"{DEFINITIONS}\nrun = piper.launch(plan, 'cpu')", timeout=300)
        workers = psutil.Process(kernel.provisioner.pid).children()
        assert len(workers) == 2 and list(tmp_path.glob("piper-*"))
        kernel.restart_kernel(now=now)
        psutil.wait_procs(workers, timeout=5)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in workers)
    assert not list(tmp_path.glob("piper-*"))


def run_notebook(*cells):
    cells = (f"import sys; sys.path.insert(0, {ROOT!r})", *cells)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, timeout=300).execute()
    return notebook.cells[-1].outputs[-1].data["text/plain"]


def test_a_notebook_with_the_model_and_the_optimizer_in_a_cell():
    assert run_notebook(DEFINITIONS, "piper.check(plan, batch)").startswith("The plan equals")


JAX_DEFINITIONS = """
import jax, jax.numpy as jnp, optax, flax.linen as nn, piper

@jax.custom_vjp
def halve_gradient(x):
    return x

halve_gradient.defvjp(lambda x: (x, None), lambda _, gradient: (gradient / 2,))

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4)(halve_gradient(jnp.tanh(nn.Dense(4)(x))))

batch = jax.random.normal(jax.random.key(0), (4, 4))
graph = piper.capture(
    lambda variables, x: jnp.mean(Net().apply(variables, x) ** 2),
    Net().init(jax.random.key(1), batch),
    batch,
    optimizer=optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(1e-2)),
    tags={"LAYER": "Dense_*"},
)
plan = piper.compile(graph, piper.recipe(pp=2, microbatches=2, over="LAYER"))
"""


def test_a_notebook_with_a_jax_model_in_a_cell():
    assert run_notebook(JAX_DEFINITIONS, "piper.check(plan, batch)").startswith("The plan equals")


def test_the_jax_demo_as_a_script(tmp_path):
    command = [sys.executable, "-m", "piper", "demo", "--framework", "jax", "--steps", "10"]
    printed = subprocess.check_output([*command, "--out", tmp_path], cwd=ROOT, text=True)
    losses = [float(line.split()[-1]) for line in printed.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0] - 1
    assert (tmp_path / "step.pftrace").exists()
