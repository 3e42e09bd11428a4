"""Under `compute_dtype`, weights are cast once a step, and gathered in bfloat16."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import piper
from piper import chain, recipe, where
from piper.errors import BatchError
from piper.graph import ir_of
from piper.ir.instructions import Cast
from piper.plan import programs_of
from piper.strategies import bfloat16_reduce_scatter, optimizer_on_host, quantised_gathers
from support import plain
from support.twins import TWINS, arrays, text

LAYER_BYTES = 2 * 8 * 12 * 4
"""Of a layer's two matrices, in float32."""


@pytest.fixture(params=list(TWINS))
def twin(request):
    return TWINS[request.param]


def in_float32(twin):
    return twin.model({name: each.astype(np.float32) for name, each in arrays().items()})


@functools.cache
def captured(twin, loss="loss"):
    model, batch = in_float32(twin), twin.batch(text(kept=[6] * 8))
    sgd = torch.optim.SGD(model.parameters(), lr=0.5) if twin.name == "torch" else optax.sgd(0.5)
    return piper.capture(getattr(twin, loss), model, batch, optimizer=sgd, compute_dtype="bfloat16")


def casts(plan):
    instructions = (each for program in programs_of(plan) for each in program.instructions)
    return [each for each in instructions if isinstance(each, Cast)]


def outcome(pool, twin, strategy, loss="loss"):
    batches = [twin.batch(text(seed, kept=[6] * 8)) for seed in range(3)]
    run = pool.launch(piper.compile(captured(twin, loss), strategy))
    gradients = twin.named(run.gradients(batches[0]))
    return plain.Outcome(
        [run.step(b).loss for b in batches], gradients, twin.named(run.parameters())
    )


def by_hand(twin, loss, pieces):
    """The plain loop over the same pieces, with the casts that `compute_dtype` stands for."""
    model, losses, first = in_float32(TWINS["torch"]), [], None
    for seed in range(3):
        batch, total = TWINS["torch"].batch(text(seed, kept=[6] * 8)), 0
        for rows in torch.arange(8).chunk(pieces):
            with torch.autocast("cpu", torch.bfloat16):
                value = getattr(twin, loss)(model, {k: v[rows] for k, v in batch.items()}) / pieces
            value.backward()
            total += value.item()
        trained = {name: each for name, each in model.items() if each.grad is not None}
        first = first or {name: each.grad.clone() for name, each in trained.items()}
        losses.append(total)
        for each in trained.values():
            each.data -= 0.5 * each.grad
            each.grad = None
    return plain.Outcome(losses, first, twin.named(model))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


FOUR_PIECES = {
    "microbatches": recipe(microbatches=4),
    "ZeRO-3": recipe(dp=2, zero=3, microbatches=2),
    "ZeRO-1": recipe(dp=2, zero=1, microbatches=2),
    "split backward": recipe(
        pp=2, dp=2, zero=2, microbatches=2, over="LAYER", schedule="zero_bubble"
    ),
    "recomputed": chain(recipe(dp=4, zero=3), piper.recompute(where())),
    "small buckets": chain(recipe(dp=4), piper.replicate(where(), zero=3, bucket_mb=2**-12)),
    "owners": chain(
        recipe(dp=4), piper.replicate(where(), zero=3, owners=lambda name, _, on: on[len(name) % 4])
    ),
    "on the host": chain(recipe(dp=2, zero=3, microbatches=2), optimizer_on_host()),
}


@pytest.mark.parametrize("loss", ["loss", slow("tied")])
@pytest.mark.parametrize("name", ["microbatches", "ZeRO-3", *map(slow, list(FOUR_PIECES)[2:])])
def test_training_equals_autocast(pool, name, loss):
    twin = TWINS["torch"]
    outcome(pool, twin, FOUR_PIECES[name], loss).assert_equals(by_hand(twin, loss, 4), 1e-5)


@pytest.mark.parametrize("name", ["ZeRO-3", *map(slow, ["microbatches", *list(FOUR_PIECES)[2:-1]])])
def test_in_jax_a_cast_for_the_step_equals_one_in_each_pass(pool, name):
    """Weights that the host keeps reach the kernels in float32."""
    twin = TWINS["jax"]
    in_each_pass = chain(recipe(microbatches=4), optimizer_on_host())
    assert not casts(piper.compile(captured(twin), in_each_pass))
    outcome(pool, twin, FOUR_PIECES[name]).assert_equals(outcome(pool, twin, in_each_pass), 1e-5)


def test_each_weight_is_cast_once_however_many_microbatches(twin):
    plan = piper.compile(captured(twin), recipe(microbatches=4))
    names = [name for each in casts(plan) for name in each.buffer.weights]
    assert len(names) == len(set(names)) == 9 and not any("table" in name for name in names)
    assert "= cast " in str(plan) and " to bfloat16" in str(plan)


@pytest.mark.parametrize("on_host", [False, True])
def test_no_microbatch_saves_a_weight(twin, on_host):
    """With two rows, a layer's activations are smaller than one of its matrices in bfloat16."""
    model, batch = in_float32(twin), twin.batch(text(rows=1, length=1))
    graph = twin.plan(None, batch=batch, model=model, compute_dtype="bfloat16").graph
    saved = (optimizer_on_host()(graph) if on_host else graph).types("saved")
    assert 0 < saved["saved.r1.m0"].array.nbytes < LAYER_BYTES / 4


@pytest.mark.parametrize(("in_bfloat16", "wanted"), [(False, 8), (True, 6)])
def test_the_bytes_of_zero_3_for_each_weight_and_microbatch(twin, in_bfloat16, wanted):
    graph = recipe(dp=2, zero=3, microbatches=2)(captured(twin))
    if in_bfloat16:
        graph = bfloat16_reduce_scatter()(graph)
    kinds = ("all_gather", "reduce_scatter")
    nodes = [node for node in graph.select(where(LAYER=1)) if node.kind in kinds]
    assert sum(node.nbytes for node in nodes) == wanted * 2 * LAYER_BYTES // 4


@pytest.mark.slow
@pytest.mark.parametrize("rule", [bfloat16_reduce_scatter, quantised_gathers])
def test_rules_take_the_collectives(pool, twin, rule):
    exact = outcome(pool, twin, FOUR_PIECES["ZeRO-3"])
    rounded = outcome(pool, twin, chain(FOUR_PIECES["ZeRO-3"], rule()))
    rounded.assert_equals(exact, 5e-2)
    assert plain.relative(rounded.gradients["up1"], exact.gradients["up1"]) > 1e-4


@pytest.mark.parametrize("zero", [slow(0), 1, slow(3)])
def test_an_evaluation_that_reads_a_weight_in_float32_gets_it_whole(pool, twin, zero):
    run = pool.launch(piper.compile(captured(twin), recipe(dp=2, zero=zero)))
    batch = twin.batch(text())
    run.step(batch)

    def outputs(w, batch):
        return twin.hidden(w, batch)[:, 0] * 0 + w["up1"][:, 0]

    got = np.asarray(run.evaluate(batch, outputs=outputs).outputs)
    np.testing.assert_array_equal(got[0], twin.named(run.parameters())["up1"][:, 0])


def test_new_values_reach_the_next_step(pool, twin):
    run = pool.launch(piper.compile(captured(twin), recipe(dp=2, zero=1)))
    batch = twin.batch(text())
    first = run.step(batch).loss
    run.set_parameters(twin.named(in_float32(twin)))
    assert run.step(batch).loss == first


def test_a_shape_that_reads_a_cast_weight_in_float32_is_refused(pool):
    def loss(w, x):
        penalty = jnp.sum(w["a"] ** 2) if x.shape[1] > 2 else 0
        return jnp.mean(x @ w["a"]) + penalty

    weights, short, long = {"a": jnp.ones((4, 4))}, np.ones((2, 2, 4), "f"), np.ones((2, 3, 4), "f")
    graph = piper.capture(loss, weights, short, optimizer=optax.sgd(0.1), compute_dtype="bfloat16")
    run = pool.launch(piper.compile(graph))
    with pytest.raises(
        BatchError, match="reads a in float32, but for the example only in bfloat16"
    ):
        run.step(long)
    assert run.step(short).loss == 4


@pytest.mark.slow
@pytest.mark.parametrize("groups", [False, True], ids=["in tiles", "grouped"])
def test_experts_are_given_their_stacks_cast(pool, twin, groups):
    def loss(w, batch):
        def expert(own, rows):
            return twin.xp.tanh(rows @ own["up"]) @ own["down"]

        return (
            piper.experts(expert, dict(w), batch["x"], batch["chosen"], batch["gates"]) ** 2
        ).mean()

    def gradients(strategy):
        plan = piper.compile(graph, strategy)
        return casts(plan), twin.named(pool.launch(plan).gradients(batch))

    def group_experts(worker, on):
        worker.kernels.groups_experts = on

    random = np.random.default_rng(0)
    shapes = {"up": (4, 8, 16), "down": (4, 16, 8), "x": (16, 8), "gates": (16, 2)}
    drawn = {name: random.normal(size=shape).astype("f") / 3 for name, shape in shapes.items()}
    model = twin.model({name: drawn.pop(name) for name in ("up", "down")})
    batch = twin.batch(drawn | {"chosen": random.integers(4, size=(16, 2), dtype=np.int32)})
    graph = twin.plan(None, loss, batch, model, compute_dtype="bfloat16").graph
    pool.workers.visit(group_experts, groups)
    try:
        in_each_pass, wanted = gradients(chain(recipe(dp=2, ep=2), optimizer_on_host()))
        once, got = gradients(recipe(dp=2, ep=2))
    finally:
        pool.workers.visit(group_experts, False)
    assert not in_each_pass and len(once[0].buffer.weights) == 2
    plain.assert_equal(got, wanted, 1e-5, "gradients")
    for region in ir_of(piper.compile(graph).graph).dag.flow.trace.regions:
        assert not region.experts or region.kernels.grouped.footprint(4, 8)
