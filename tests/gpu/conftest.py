"""These tests run on real GPUs, on the null GPU, or as a rehearsal on CPUs. null/ needs the null GPU."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import nullgpu
from support.pool import Pool

REHEARSES_ON_CPUS = os.environ.get("PIPER_TEST_DEVICE") == "cpu"
collect_ignore = [] if nullgpu.is_active() else ["null"]


@dataclass(frozen=True)
class Machine:
    device: str
    is_real: bool
    """Whether kernels run on a GPU. Only then is there cuDNN, CUPTI or NVML, or XLA on CUDA."""

    @property
    def jax_device(self):
        return "cuda" if self.is_real else "cpu"


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.gpu)
            if not REHEARSES_ON_CPUS and not torch.cuda.is_available():
                item.add_marker(pytest.mark.skip("needs a GPU, or make test-cuda"))
            # Four workers may well share one GPU here.
            item.add_marker(pytest.mark.filterwarnings("ignore:Several devices share a GPU"))


@pytest.fixture(scope="session")
def machine():
    import jax

    jax.config.update("jax_platforms", "cpu")  # any GPU is for the workers
    if REHEARSES_ON_CPUS:
        return Machine("cpu", is_real=False)
    return Machine("cuda", is_real=not nullgpu.is_active())


def _pools(count, machine):
    """By framework. XLA does not run on the null GPU, so there JAX gets CPU workers."""
    by_device = {device: Pool(count, device) for device in (machine.device, machine.jax_device)}
    yield {"torch": by_device[machine.device], "jax": by_device[machine.jax_device]}
    for pool in by_device.values():
        pool.close()


@pytest.fixture(scope="session")
def one_worker(machine):
    yield from _pools(1, machine)


@pytest.fixture(scope="session")
def four_workers(machine):
    """On four GPUs, or sharing those that there are."""
    yield from _pools(4, machine)


@pytest.fixture
def keepsakes(tmp_path):
    """A folder for what is worth a look after a run on a real GPU, such as traces."""
    return Path(os.environ.get("PIPER_TEST_OUT", tmp_path))
