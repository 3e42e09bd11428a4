"""Tests are sorted by what they need: compiler/ and frontends/ no process, workers/ CPU workers, and
gpu/ a real GPU or the null one."""

import gc
import os
import re
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite("support")

from support.pool import Pool  # noqa: E402

# The models are tiny, so XLA's time goes into compiling them, in this process and in the workers.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # idle threads spin, and the cores are all in use
torch.set_num_threads(1)
gc.set_threshold(100_000, 50, 100)  # tracing makes objects by the million
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Workers compile the same kernels as each other, and as earlier plans."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.mktemp("xla")))
        yield


@pytest.fixture(scope="session")
def pool():
    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture(scope="module")
def fresh_pair():
    """Two workers whose heaps no other test has touched."""
    pool = Pool(2)
    yield pool
    pool.close()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    lines = Path(__file__).with_name("slow.txt").read_text().splitlines()
    patterns = [line for line in lines if line and not line.startswith("#")]
    for item in items:
        if any(re.search(pattern, item.nodeid) for pattern in patterns):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def x64():
    import jax

    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["torch", "jax"])
def twin(request, x64):
    from support.twins import TWINS

    return TWINS[request.param]
