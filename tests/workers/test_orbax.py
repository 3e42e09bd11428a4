"""A run goes on from an optax state, in memory or in a checkpoint of orbax."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx
from flax.training.train_state import TrainState

import piper
from piper import recipe
from piper.errors import CheckpointError, LaunchError
from piper.frontends.state.shard_spec import FlatShard, ShardMetadata
from piper.ir.regions import Array
from piper.runtime.checkpoint.boxes import BoxedArray
from support.jax_models import error, normal, pairs
from support.jax_styles import named
from support.plain import assert_equal

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]
OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(0.5), optax.adamw(optax.linear_schedule(0.01, 0.1, 10))
)


def loss(model, batch):
    x = batch["x"]
    for i in range(2):
        with piper.annotate("LAYER"):
            x = jnp.tanh(x @ model["up"][:, i]) @ model["down"][i]
    return error(x, batch)


@functools.cache
def history():
    """The weights and the optimizer's state before each of three plain steps, and after the last."""

    @jax.jit
    def step(model, state, batch):
        updates, state = OPTIMIZER.update(jax.grad(loss)(model, batch), state, model)
        return optax.apply_updates(model, updates), state

    model = {"up": normal(0, 4, 2, 6), "down": normal(1, 2, 6, 4)}
    states = [(model, OPTIMIZER.init(model))]
    for seed in range(3):
        states.append(step(*states[-1], pairs(seed)))
    return states


@functools.cache
def graph():
    return piper.capture(loss, history()[0][0], pairs(), optimizer=OPTIMIZER)


def saved(folder, tree, **options):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(folder, tree)
    return folder


def assert_goes_on(run):
    run.step(pairs(2))
    assert_equal(named(run.parameters()), named(history()[3][0]), 1e-9, "weights")


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        (recipe(pp=2, dp=2, zero=3, over="LAYER"), {}),
        (recipe(dp=2, tp=2, zero=1), {"use_zarr3": True, "use_ocdbt": False}),
    ],
    ids=["stages", "cuts"],
)
def test_moments_and_counts_are_taken_up(pool, tmp_path, strategy, options):
    model, state = history()[2]
    rest = {"ema": history()[1][0], "data": {"epoch": 3, "files": ["a", "b"]}}
    folder = saved(tmp_path / "saved", {"params": model, "opt_state": state} | rest, **options)
    plan = piper.compile(graph(), strategy)
    run = pool.launch(plan)
    extra = run.load(folder)
    assert run.step_count == 2 and extra.keys() == rest.keys() and extra["data"] == rest["data"]
    assert_equal(extra["ema"], named(rest["ema"]), 0, "extra")
    assert_goes_on(run)
    assert_goes_on(pool.launch(plan, weights=folder, optimizer_state=state))


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x):
        initialiser = nn.with_partitioning(nn.initializers.normal(1.0), (None, "model"))
        x = nn.Dense(4, use_bias=False, kernel_init=initialiser, param_dtype=float, name="value")(x)
        return x + self.variable("shifts", "shift", jnp.zeros, 4).value


class Shifted(TrainState):
    shifts: dict


def test_a_train_state_of_linen_in_a_managers_step(pool, tmp_path):
    module = Normed()
    variables = module.init(jax.random.key(0), pairs()["x"])

    def linen_loss(variables, batch):
        return error(module.apply(variables, batch["x"]), batch)

    @jax.jit
    def step(state):
        gradients = jax.grad(linen_loss)({"params": state.params, "shifts": state.shifts}, pairs())
        return state.apply_gradients(grads=gradients["params"])

    unboxed, shifts = nn.unbox(variables["params"]), {"shift": normal(0, 4)}
    state = step(Shifted.create(apply_fn=None, params=unboxed, tx=OPTIMIZER, shifts=shifts))
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(7, args=ocp.args.StandardSave(state.replace(step=7)))
    run = pool.launch(
        piper.compile(piper.capture(linen_loss, variables, pairs(), optimizer=OPTIMIZER))
    )
    with pytest.raises(
        CheckpointError, match=r"steps of an orbax CheckpointManager.\n.*latest, .*7"
    ):
        run.load(tmp_path)
    assert run.load(tmp_path / "7") == {"step": 7} and run.step_count == 7
    run.step(pairs())
    wanted = {"params": step(state).params, "shifts": shifts}
    assert_equal(named(nn.unbox(run.parameters())), named(wanted), 1e-9, "weights")


def test_the_objects_of_nnx_as_items_and_in_memory(pool, tmp_path):
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Linear(4, 4, param_dtype=float, rngs=rngs), nnx.Dropout(0.0, rngs=rngs)
        )

    def nnx_loss(model, batch):
        return error(model(batch["x"]), batch)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(nnx_loss)(model, pairs()))

    model = make()
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    step(model, optimizer)
    items = {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
    items = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.Composite(**items, notes=ocp.args.JsonSave({"epoch": 2})))
    plan = piper.compile(
        piper.capture(nnx_loss, nnx.eval_shape(make), pairs(), optimizer=OPTIMIZER)
    )
    run = pool.launch(plan, weights=tmp_path / "1", optimizer_state=optimizer)
    step(model, optimizer)
    for _ in range(2):
        run.step(pairs())
        got, wanted = (named(nnx.state(each, nnx.Param)) for each in (run.parameters(), model))
        assert_equal(got, wanted, 1e-9, "weights")
        assert run.load(tmp_path / "1")["notes"] == {"epoch": 2} and run.step_count == 1


def test_what_does_not_fit_is_refused_and_changes_nothing(pool, tmp_path):
    (model, state), other = history()[2], optax.sgd(0.1, momentum=0.9)
    plan = piper.compile(graph(), recipe(pp=2, over="LAYER"))
    run = pool.launch(plan, saved(tmp_path / "bare", model), state)
    turned = model | {"up": model["up"].swapaxes(0, 1)}
    longer = optax.chain(OPTIMIZER, optax.ema(0.9)).init(model)
    for number, (tree, message) in enumerate(
        [
            (
                {"params": model},
                r"no state for the run's optimizer.\nGive it to launch\(weights=\)",
            ),
            ({"params": {"up": model["up"]}, "opt_state": state}, "lacks down"),
            ({"opt_state": state}, "lacks down, up"),
            (
                {"params": model | {"gain": jnp.ones(2)}, "opt_state": state},
                "params.gain, which the model",
            ),
            ({"params": turned, "opt_state": state}, r"has up as floats of shape \[2, 4, 6\]"),
            ({"params": model, "opt_state": other.init(model)}, "lacks 1.0.count, 1.0.mu.down"),
            (
                {"params": model, "opt_state": OPTIMIZER.init(turned)},
                r"has 1.0.mu.up as float64\[2, 4, 6\]",
            ),
            ({"params": model, "opt_state": longer}, "also has opt_state.1.count"),
            (
                {"student": model, "teacher": model, "opt_state": state},
                "several places: student, teacher",
            ),
        ]
    ):
        with pytest.raises(CheckpointError, match=message):
            run.load(saved(tmp_path / str(number), tree))
    damaged = saved(tmp_path / "damaged", {"params": model, "opt_state": state}, use_ocdbt=False)
    (damaged / "opt_state.1.0.nu.up/0.0.0").write_bytes(b"")
    with pytest.raises(CheckpointError, match=r"orbax cannot read opt_state.1.0.nu.up"):
        run.load(damaged)
    assert run.step_count == 0
    assert_goes_on(run)

    with pytest.raises(CheckpointError, match=r"optimizer_state lacks 1.0.count"):
        pool.launch(plan, optimizer_state=other.init(model))
    with pytest.raises(LaunchError, match="optimizer_state has function"):
        pool.launch(plan, optimizer_state=OPTIMIZER)
    linear = torch.nn.Linear(2, 2)
    sgd = torch.optim.SGD(linear.parameters())
    of_torch = piper.capture(lambda m, x: m(x).sum(), linear, torch.ones(2, 2), optimizer=sgd)
    with pytest.raises(LaunchError, match="load_state_dict before launch"):
        pool.launch(piper.compile(of_torch), optimizer_state=state)


def test_the_parts_of_a_composed_model_each_take_a_state(pool, tmp_path):
    def encode(model, batch):
        return batch["x"] * model["gain"]

    def decode(model, batch, x):
        return loss(model, batch | {"x": x})

    parts = {
        "first": piper.part(encode, {"gain": jnp.ones(())}, optimizer=optax.sgd(0.0)),
        "second": piper.part(decode, history()[0][0], optimizer=OPTIMIZER),
    }
    plan, (model, state) = piper.compile(piper.compose(parts, pairs())), history()[2]
    with pytest.raises(LaunchError, match="a dict by the names of its parts: first, second"):
        pool.launch(plan, optimizer_state=state)
    run = pool.launch(
        plan, {"second": saved(tmp_path / "saved", {"params": model})}, {"second": state}
    )
    run.step(pairs(2))
    assert_equal(named(run.parameters()["second"]), named(history()[3][0]), 1e-9, "weights")


@pytest.mark.parametrize("axis", range(3))
def test_a_worker_reads_little_more_than_its_shard_of_a_stack(axis):
    whole, read = torch.arange(512.0).reshape(8, 8, 8), []

    class Counting(BoxedArray):
        def fill(self, box, out):
            read.append(out.numel())
            out.copy_(whole[np.ix_(*box)])

    row = ShardMetadata("w", Array((8, 8, 8), "float32", 4), row=5, row_axis=axis)
    for piece in (
        None,
        FlatShard(0, range(10, 30)),
        FlatShard(0, range(4, 20), ((1, 8, 8), 2, (0, 1, 4, 5))),
    ):
        shard = row.cut(piece)
        read.clear()
        assert torch.equal(Counting().read(shard), shard.of(whole))
        assert sum(read) <= np.prod(shard.shape) + 8
