"""Piper on a JAX model beside a whole-step jax.jit on one device, and beside shard_map on two.

python benchmarks/jax_step_time.py [dense] [tiny] [--rounds 40] [--device cuda]
"""

import functools
from contextlib import ExitStack, closing

import jax
import jax.numpy as jnp
import optax
from rounds import DEVICE, Peers, main, race, report
from workloads import MICROBATCHES, SHAPES, batch_of

import piper
from piper.frontends.jax import transformer

OPTIMIZER = optax.adamw(1e-3)
STRATEGIES = {
    "Piper, one device": piper.recipe(microbatches=MICROBATCHES),
    "Piper DP": piper.recipe(dp=2, microbatches=MICROBATCHES // 2),
}
PAIRS = [
    ("Piper, one device", "jit, microbatches"),
    ("Piper, one device", "jit, whole batch"),
    ("Piper DP", "shard_map, microbatches"),
    ("Piper DP", "shard_map, whole batch"),
    ("jit, microbatches", "jit, whole batch"),
    ("shard_map again", "shard_map, microbatches"),
]


def problem(workload):
    shape = SHAPES[workload]
    batch = {name: rows.int().numpy() for name, rows in batch_of(workload).items()}
    return functools.partial(transformer.loss, shape=shape), transformer.init(shape), batch


def trainer(workload, microbatches, devices):
    """One jitted step with donated state, over so many devices."""
    loss, model, batch = problem(workload)
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ["data"])

    def gradients(model, batch):
        if microbatches == 1:
            return jax.value_and_grad(loss)(model, batch)

        def add(total, piece):
            return jax.tree.map(jnp.add, total, jax.value_and_grad(loss)(model, piece)), None

        pieces = jax.tree.map(lambda rows: rows.reshape(microbatches, -1, rows.shape[1]), batch)
        total, _ = jax.lax.scan(add, (0.0, jax.tree.map(jnp.zeros_like, model)), pieces)
        return jax.tree.map(lambda each: each / microbatches, total)

    # Without the check of varying axes, gradients are reduced once a step and only here.
    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P(), check_vma=False)
    def reduced(model, batch):
        return jax.lax.pmean(gradients(model, batch), "data")

    @functools.partial(jax.jit, donate_argnums=0)
    def train(state, batch):
        model, moments = state
        value, found = (reduced if mesh.size > 1 else gradients)(model, batch)
        updates, moments = OPTIMIZER.update(found, moments, model)
        return (optax.apply_updates(model, updates), moments), value

    state = jax.device_put((model, OPTIMIZER.init(model)), jax.NamedSharding(mesh, jax.P()))
    batch = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data")))

    def step():
        nonlocal state
        state, value = jax.block_until_ready(train(state, batch))
        return float(value)

    return step


def one_device(rank, folder, workload):
    counts = {"jit, microbatches": MICROBATCHES, "jit, whole batch": 1}
    return {name: trainer(workload, count, 1) for name, count in counts.items()}


def two_devices(rank, folder, workload):
    each = MICROBATCHES // 2
    counts = {"shard_map, microbatches": each, "shard_map again": each, "shard_map, whole batch": 1}
    return {name: trainer(workload, count, 2) for name, count in counts.items()}


def measure(workload, rounds, device):
    graph = piper.capture(*problem(workload), optimizer=OPTIMIZER)
    batch, contestants = problem(workload)[2], {}
    with ExitStack() as stack:
        for build, prefix, cores in ((one_device, "jit", "1"), (two_devices, "shard_map", "2")):
            settings = {"JAX_PLATFORMS": device, "JAX_NUM_CPU_DEVICES": cores, "PJRT_NPROC": cores}
            settings |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
            peers = stack.enter_context(closing(Peers(build, workload, processes=1, **settings)))
            names = {name for pair in PAIRS for name in pair if name.startswith(prefix)}
            contestants |= {name: functools.partial(peers.step, name) for name in sorted(names)}
        for name, strategy in STRATEGIES.items():
            run = stack.enter_context(piper.launch(piper.compile(graph, strategy), device))
            contestants[name] = lambda run=run: run.step(batch).loss
        report(*race(contestants, rounds), PAIRS)


if __name__ == "__main__":
    main(measure, __doc__, ["dense"], device=DEVICE)
