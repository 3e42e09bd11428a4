"""`run.set_parameters`."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import piper
from piper import recipe
from support import jax_models, models, twins
from support.nnx_models import Normed
from support.plain import assert_equal, sgd
from support.strategies import STRATEGIES
from support.twins import TWINS, text

CASES = {
    "ZeRO-3": STRATEGIES["ZeRO-3"],
    "TP2 with ZeRO-1": recipe(tp=2, dp=2, zero=1),
    "ZeRO-2": recipe(dp=2, zero=2),
    "both ways": STRATEGIES["both ways"],
}
QUICK = [("torch", "TP2 with ZeRO-1")]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        case if case in QUICK else pytest.param(*case, marks=pytest.mark.slow)
        for case in ((name, strategy) for name in TWINS for strategy in CASES)
    ],
)
def test_some_weights_are_set_and_the_optimizer_goes_on(pool, tmp_path, name, strategy):
    twin, new = TWINS[name], {key: twins.arrays(1)[key] for key in ("table", "up1", "down2")}
    trainable, batch = ["table", "head", "up*"], twin.batch(text())
    run = pool.launch(twin.plan(CASES[strategy], trainable=trainable))
    run.step(batch)
    wanted = twin.named(run.parameters()) | new
    run.save(tmp_path / "before")
    run.set_parameters(new)
    run.save(tmp_path / "after")
    assert_equal(twin.named(run.parameters()), wanted, 0, "weights")
    loss = twin.loss(twin.model({key: np.asarray(each) for key, each in wanted.items()}), batch)
    assert run.step(batch).loss == pytest.approx(loss.item(), rel=1e-9)

    def moments(folder):
        model = twin.model()
        state = piper.load_checkpoint(folder, model, twin.adam(model)).optimizer
        leaves = jax.tree.leaves(state.state_dict()["state"] if name == "torch" else state)
        return {at: np.asarray(leaf).copy() for at, leaf in enumerate(leaves)}

    assert_equal(moments(tmp_path / "after"), moments(tmp_path / "before"), 0, "state")


def test_nothing_changes_if_one_value_is_refused(pool):
    model = torch.nn.Linear(2, 2)
    graph = piper.capture(lambda m, x: m(x).mean(), model, torch.ones(2, 2), optimizer=sgd(model))
    run, good = pool.launch(piper.compile(graph)), {"bias": torch.zeros(2)}
    for bad, message in [
        (good | {"absent": torch.ones(1)}, "no weight or buffer 'absent'"),
        (good | {"weight": torch.ones(4)}, r"weight has the shape \[2, 2\], not \[4\]"),
        (good | {"weight": model.weight.to("meta")}, "has no values"),
        (good | {"weight": model.weight * 1j}, "cannot hold"),
        (good | {"weight": "zeros"}, "is given str"),
        (model, "a dict by the weights' names"),
    ]:
        with pytest.raises(piper.PiperError, match=message):
            run.set_parameters(bad)
    assert_equal(run.parameters(), model.state_dict(), 0, "weights")


@pytest.mark.slow
def test_experts(pool):
    def loss(model, batch):
        return model(batch["tokens"]).square().mean()

    shape, batch = replace(models.SHAPE, layers=1, experts=4), models.text_batch()
    model, other = (models.transformer.Transformer(shape).double() for _ in range(2))
    graph = piper.capture(loss, model, batch, optimizer=sgd(model))
    run = pool.launch(piper.compile(graph, recipe(dp=2, ep=2)))
    run.set_parameters(other.state_dict())
    assert run.step(batch).loss == pytest.approx(loss(other, batch).item(), rel=1e-9)


@pytest.mark.usefixtures("x64")
def test_a_stack_a_module_and_buffers_in_the_parts_of_a_composition(pool):
    batch, head = jax_models.pairs(), torch.nn.Linear(4, 4).double()

    def stack(w, batch):
        def layer(x, row):
            with piper.annotate("LAYER"):
                return jnp.tanh(x @ row), None

        return jax.lax.scan(layer, batch["x"], w["rows"])[0]

    parts = {
        "stack": piper.part(stack, {"rows": jnp.ones((2, 4, 4))}, optimizer=optax.sgd(0.1)),
        "normed": piper.part(lambda m, _, x: m(x), Normed(nnx.Rngs(0)), optimizer=optax.sgd(0.1)),
        "head": piper.part(lambda m, _, x: m(x).square().mean(), head, optimizer=sgd(head)),
    }
    run = pool.launch(piper.compile(piper.compose(parts, batch), recipe(pp=2, over="LAYER")))
    first, buffers = run.parameters(), run.buffers()
    losses = [run.step(batch).loss for _ in range(2)]
    run.set_parameters(buffers)
    assert_equal(run.buffers(), buffers, 0, "buffers")
    run.set_parameters(first)
    assert run.step(batch).loss == losses[0] != losses[1]
    run.set_parameters({"stack.rows": np.arange(32).reshape(2, 4, 4)})
    assert (run.parameters()["stack"]["rows"].ravel() == np.arange(32)).all()
