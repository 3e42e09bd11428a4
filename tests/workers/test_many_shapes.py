"""Neither a worker nor the driver keeps anything of the shapes that it has dropped."""

import gc
import linecache

import jax
import numpy as np
import torch

import piper
from piper.frontends.jax import caches
from piper.runtime.driver import step


def held(worker):
    gc.collect()
    kinds = ("GraphModule", "_DispatchCacheKey", "Exported")
    count = sum(type(each).__name__ in kinds for each in gc.get_objects())
    return len(worker.kernels._kernels), len(linecache.cache), count


def test_a_worker_holds_as_much_after_more_shapes(pool, twin, monkeypatch):
    monkeypatch.setattr(step, "MOST_SPECIALIZATIONS", 2)
    model, found = twin.model({"w": np.ones(2)}), []
    example = torch.ones(2, 2, dtype=torch.float64)
    graph = piper.capture(
        lambda w, x: (x @ w["w"]).mean(), model, example, optimizer=twin.adam(model)
    )
    run = pool.launch(piper.compile(graph))
    for rows in range(3, 9):
        run.step(example.new_ones(rows, 2))
        if rows in (5, 8):
            found.append(run._workers.visit(held)[0])
    assert all(after <= before for before, after in zip(*found, strict=True))


def test_clearing_the_caches_of_jax_leaves_what_is_compiled():
    traces = []
    double = jax.jit(lambda x: traces.append(x) or 2 * x)
    double(1.0)
    caches.clear()
    assert double(2.0) == 4 and len(traces) == 1
