"""Layers that are stacked on any axis, and read in any way, are divided among the stages."""

import json
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from jax import lax
from safetensors.torch import load_file

import piper
from piper import annotate, recipe, where
from piper.frontends.state.shard_spec import FlatShard, ShardMetadata, joined
from piper.graph import ir_of
from piper.ir.regions import Array
from piper.runtime.driver.resharding import overlaps
from support import jax_styles
from support.jax_models import (
    ADAM,
    assert_trains_like_plain,
    by_name,
    error,
    layer,
    looped,
    normal,
    pairs,
    plain_outcome,
    scanned,
    stacked,
)
from support.plain import assert_equal

pytestmark = pytest.mark.usefixtures("x64")
STAGES = recipe(pp=2, microbatches=2, over="LAYER")


def last_axis():
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), stacked())


def second_axis():
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, 1), stacked())


def each(function, model):
    return jax.tree.map(function, model)


def scan_on_second_axis(model, batch):
    return scanned(each(lambda leaf: jnp.moveaxis(leaf, 1, 0), model), batch)


def python_loop(model, batch):
    return looped([each(lambda leaf, i=i: leaf[..., i], model) for i in range(4)], batch)


def fori_loop(model, batch):
    def body(i, x):
        return layer({"w": model["w"][:, i], "b": jnp.take(model["b"], i, axis=1)}, x)

    return error(lax.fori_loop(0, 4, body, batch["x"]), batch)


def scan_over_indices(model, batch):
    def body(x, i):
        with annotate("LAYER"):
            checkpointed = jax.checkpoint(lambda m, x: jnp.tanh(x @ m["w"][..., i] + m["b"][:, i]))
            return checkpointed(model, x), None

    return error(lax.scan(body, batch["x"], jnp.arange(4)[::-1])[0], batch)


def in_groups(model):
    return each(lambda leaf: jnp.moveaxis(leaf, 1, 0).reshape(2, 2, *leaf[:, 0].shape), model)


def scan_of_scans(model, batch):
    @jax.checkpoint
    def group(x, weights):
        return lax.scan(lambda x, p: (layer(p, x), None), x, weights)

    return error(lax.scan(group, batch["x"], in_groups(model))[0], batch)


def tagged_groups(model, batch):
    def group(x, weights):
        with annotate("LAYER"):
            return lax.scan(lambda x, p: (jnp.tanh(x @ p["w"] + p["b"]), None), x, weights)

    return error(lax.scan(group, batch["x"], in_groups(model))[0], batch)


def interleaved_scans(model, batch):
    x = batch["x"]
    for part in (each(lambda leaf: leaf[::2], model), each(lambda leaf: leaf[::-2], model)):
        x, _ = lax.scan(lambda x, p: (layer(p, x), None), x, part)
    return error(x, batch)


def adapted():
    return stacked() | {
        "down": normal(20, 4, 4, 2),
        "up": normal(21, 4, 2, 4),
        "gain": normal(22, 4),
    }


def merged_and_iterated(model, batch):
    update = jnp.einsum("lir,lro->lio", model["down"], model["up"]) * model["gain"][:, None, None]
    rows = zip(model["w"] + update, jnp.unstack(model["b"] * jnp.arange(4.0)[:, None]), strict=True)
    return looped([{"w": w, "b": b} for w, b in rows], batch)


READINGS = {
    scan_on_second_axis: second_axis,
    python_loop: last_axis,
    fori_loop: second_axis,
    scan_over_indices: last_axis,
    scan_of_scans: second_axis,
    tagged_groups: second_axis,
    interleaved_scans: stacked,
    merged_and_iterated: adapted,
}


def compiled_quietly(graph, strategy=STAGES):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return piper.compile(graph, strategy)


def shares(plan):
    """The part of all the weights' elements that each device holds."""
    weights, held = ir_of(plan.graph).model.weights, {}
    for node in plan.graph.select(where(KIND="compute")):
        held.setdefault(node.devices, set()).update(node.weights)
    total = sum(weight.array.size for weight in weights.values())
    return [sum(weights[name].array.size for name in names) / total for names in held.values()]


@pytest.mark.slow
@pytest.mark.parametrize("loss", READINGS)
def test_each_stage_holds_only_its_layers_and_trains_like_the_plain_run(pool, loss):
    run = assert_trains_like_plain(pool, loss, READINGS[loss](), STAGES)
    assert shares(run.plan) == [0.5, 0.5]
    compiled_quietly(run.plan.graph, None)


@pytest.mark.slow
def test_layers_that_the_loss_itself_stacks_stay_on_their_stages():
    def loss(model, batch):
        return scanned(jax.tree.map(lambda *rows: jnp.stack(rows), *model), batch)

    model = [each(lambda leaf, i=i: leaf[i], stacked()) for i in range(4)]
    assert shares(compiled_quietly(piper.capture(loss, model, pairs(), optimizer=ADAM))) == [
        0.5,
        0.5,
    ]


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return jnp.tanh(nn.Dense(4, param_dtype=float)(x)), None


def scanning(module, length, axis):
    return nn.scan(
        module, variable_axes={"params": axis}, split_rngs={"params": True}, length=length
    )


@pytest.mark.slow
def test_the_scans_of_linen_and_nnx(pool):
    module = nn.Sequential([lambda x: (x, None), scanning(nn.remat(Block), 4, 1)()])
    variables = module.init(jax.random.key(0), pairs()["x"])

    def linen_loss(variables, batch):
        return error(module.apply(variables, batch["x"])[0], batch)

    run = assert_trains_like_plain(pool, linen_loss, variables, STAGES, tags={"LAYER": "layers_1"})
    assert shares(run.plan) == [0.5, 0.5]

    def nnx_loss(model, batch):
        @nnx.scan(in_axes=(nnx.StateAxes({nnx.Param: 1}), nnx.Carry), out_axes=nnx.Carry)
        def step(linear, x):
            with annotate("LAYER"):
                return jnp.tanh(linear(x))

        return error(step(model, batch["x"]), batch)

    model, weights = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), second_axis()
    model.kernel, model.bias = nnx.Param(weights["w"]), nnx.Param(weights["b"])
    run = pool.launch(compiled_quietly(piper.capture(nnx_loss, model, pairs(), optimizer=ADAM)))
    wanted = by_name(nnx.grad(nnx_loss)(model, pairs()))
    assert_equal(by_name(run.gradients(pairs())), wanted, 1e-9, "gradients")
    assert shares(run.plan) == [0.5, 0.5]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "strategy"),
    [
        (optax.lamb(1e-2), recipe(pp=2, dp=2, zero=2, over="LAYER")),
        (ADAM, recipe(dp=2)),
        # It factors the first and the last axis, so the layers lie along another axis of its state.
        (optax.adafactor(0.1, min_dim_size_to_factor=5), STAGES),
        (optax.scale_by_factored_rms(min_dim_size_to_factor=2), recipe(dp=2, zero=1)),
    ],
    ids=["norms over all layers", "on one list", "factored", "mixing the layers"],
)
def test_optimizers_see_the_users_layout(pool, optimizer, strategy):
    def loss(model, batch):
        x = jnp.tile(batch["x"], 2)
        for i in range(4):
            with annotate("LAYER"):
                x = jnp.tanh(jnp.tile(x, 2)[:, :9] @ model["w"][:, i] + model["b"][:, i])
        return error(x[:, :4], batch)

    model = {"w": normal(0, 9, 4, 8), "b": normal(1, 8, 4)}
    assert_trains_like_plain(pool, loss, model, strategy, optimizer)


@pytest.mark.slow
def test_files_and_state_keep_the_users_layout_under_any_strategy(pool, tmp_path):
    def loss(model, batch):
        x = batch["x"]
        for i in range(2):
            with annotate("LAYER"):
                x = jnp.tanh(x @ model["up"][:, i]) @ model["down"][..., i]
        return error(x, batch)

    model = {"up": normal(0, 4, 2, 6), "down": normal(1, 6, 4, 2)}
    batches = [pairs(seed) for seed in range(3)]
    wanted = plain_outcome(loss, model, batches, ADAM)
    graph = piper.capture(loss, model, batches[0], optimizer=ADAM)
    run = pool.launch(compiled_quietly(graph, recipe(pp=2, dp=2, zero=3, over="LAYER")))
    run.step(batches[0])
    run.save(tmp_path / "saved")
    run.export(tmp_path / "exported")
    pieces = json.loads((tmp_path / "saved/checkpoint.json").read_text())["arrays"]
    assert {p["row_axis"] for p in pieces["down"]["pieces"]} == {2}

    first = jax_styles.named(run.parameters())
    assert_equal(load_file(tmp_path / "exported/model.safetensors"), first, 0, "exported")
    loaded = piper.load_checkpoint(tmp_path / "saved", model, ADAM)
    assert_equal(jax_styles.named(loaded.model), first, 0, "loaded")
    moments = {name: gradient / 10 for name, gradient in wanted.gradients.items()}
    assert_equal(by_name(loaded.optimizer[0].mu), moments, 1e-9, "moments")

    run = pool.launch(piper.compile(graph, recipe(pp=2, tp=2, over="LAYER")), tmp_path / "exported")
    assert_equal(jax_styles.named(run.parameters()), first, 0, "weights=")
    run.load(tmp_path / "saved")
    run.step(batches[1])
    run.save(tmp_path / "saved")
    run.load(tmp_path / "saved")
    run.switch(piper.compile(graph, recipe(dp=2, zero=1)))
    run.step(batches[2])
    assert_equal(by_name(run.parameters()), wanted.weights, 1e-9, "weights")


@pytest.mark.slow
def test_evaluation_may_read_a_divided_stack_whole(pool):
    model = second_axis()
    run = pool.launch(piper.compile(piper.capture(fori_loop, model, pairs(), optimizer=ADAM)))
    outputs = run.evaluate(pairs(), lambda m, batch: jnp.tensordot(batch["x"], m["w"], 1)).outputs
    np.testing.assert_allclose(outputs, jnp.tensordot(pairs()["x"], model["w"], 1), rtol=1e-9)


def penalised(model, batch):
    return scanned(model, batch) + jnp.sum(model["w"] ** 2)


def accumulated(model, batch):
    return scanned(model | {"w": jnp.cumsum(model["w"], 0)}, batch)


def shuffled(model, batch):
    order = jnp.argsort(jax.random.uniform(piper.rng(), (4,)))
    return looped([{"w": model["w"][order[i]], "b": model["b"][i]} for i in range(4)], batch)


def side_by_side(model, batch):
    wide = model["w"].reshape(16, 4)
    return looped([{"w": wide[4 * i : 4 * i + 4], "b": model["b"][i]} for i in range(4)], batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (
            penalised,
            r"Several stages each hold all layers of w, .* at once at test_jax_stacks.py:\d+",
        ),
        (
            accumulated,
            r"One stage holds all layers of w, .* through cumsum at test_jax_stacks.py:\d+",
        ),
        (shuffled, r"all layers of w, .* index at test_jax_stacks.py:\d+ depends on data"),
        (side_by_side, "all layers of w, .* not one index along one axis"),
    ],
)
def test_a_stack_that_stays_whole_is_named(loss, message):
    graph = piper.capture(loss, stacked(), pairs(), optimizer=ADAM)
    with pytest.warns(UserWarning, match=message):
        piper.compile(graph, recipe(pp=2, over="LAYER"))
    compiled_quietly(graph, None)


@pytest.mark.slow
def test_a_leaf_with_two_axes_of_layers_is_divided_by_its_groups():
    def loss(model, batch):
        return scan_of_scans(
            each(lambda leaf: jnp.moveaxis(leaf.reshape(4, *leaf.shape[2:]), 0, 1), model), batch
        )

    graph = piper.capture(loss, in_groups(second_axis()), pairs(), optimizer=ADAM)
    assert shares(compiled_quietly(graph)) == [0.5, 0.5]
    with pytest.warns(UserWarning, match=r"all layers of b\[0\], b\[1\], w\[0\], w\[1\]"):
        piper.compile(graph, recipe(pp=4, over="LAYER"))


@pytest.mark.slow
def test_shared_weights_and_fused_matrices_are_no_stacks():
    def loss(model, batch):
        return looped([{"w": model[:, 0] * model[:, 1], "b": model[0, 2]}] * 4, batch)

    graph = piper.capture(loss, normal(0, 4, 3, 4), pairs(), optimizer=ADAM)
    assert list(ir_of(compiled_quietly(graph).graph).model.weights) == [""]


def test_shards_along_any_axis_are_moved_to_any_others():
    whole = torch.arange(24.0).reshape(2, 3, 4)
    array = ShardMetadata("w", Array((2, 3, 4), "float32", 4))

    def halves(axis):
        rows = [array._replace(row=row, row_axis=axis) for row in range(whole.shape[axis])]
        size = 12 // len(rows)
        return [
            row.cut(FlatShard(i, range(i * size, (i + 1) * size))) for row in rows for i in (0, 1)
        ]

    for held in map(halves, range(3)):
        for wanted in (shard for axis in range(3) for shard in halves(axis)):
            sent = [piece for each in held for piece in overlaps(each, each.of(whole), [wanted])]
            assert torch.equal(wanted.of(joined(sent)["w"]), wanted.of(whole))
    assert array._replace(row=2, row_axis=1).of(whole).tolist() == [whole[:, 2].tolist()]
