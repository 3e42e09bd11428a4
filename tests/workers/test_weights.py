"""Models with no values yet, files of weights, and the way back into the user's model."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from safetensors.torch import load_file, save_file
from torch import nn

import piper
from piper import recipe
from piper.errors import CaptureError, CheckpointError, LaunchError
from piper.runtime.checkpoint import weight_files
from support import jax_models, models, twins
from support.jax_models import by_name
from support.plain import adam, assert_equal, piper_outcome, plain_outcome, sgd
from support.strategies import STRATEGIES

ZERO_3 = STRATEGIES["ZeRO-3"]


def abstract(twin):
    return twin.model().to("meta") if twin.name == "torch" else jax.eval_shape(twin.model)


def test_files_are_read_into_any_shards_and_written_back_the_same(
    pool, twin, tmp_path, monkeypatch
):
    values = {name: torch.tensor(each).float() for name, each in twins.arrays(1).items()}
    save_file(values, tmp_path / "first.safetensors")
    monkeypatch.setattr(weight_files, "file_bytes", lambda total: total // 2)
    source = tmp_path / "first.safetensors"
    for strategy in (ZERO_3, recipe(tp=2, dp=2, zero=1), recipe()):
        run = pool.launch(twin.plan(strategy, model=abstract(twin)), weights=source)
        assert_equal(twin.named(run.parameters()), values, 0, "weights")
        run.export(source := tmp_path / "exported")
    assert len(list(source.iterdir())) == 3
    assert_equal(twin.named(run.write_back()), values, 0, "the model")
    monkeypatch.undo()
    with monkeypatch.context() as patch, pytest.raises(CheckpointError):
        patch.setattr(weight_files.os, "replace", lambda *paths: open(tmp_path / "no" / "room"))  # noqa: SIM115
        run.export(source)
    assert len(list(source.rglob("*.safetensors"))) == 3
    with pytest.raises(CheckpointError, match="was interrupted"):
        pool.launch(run.plan, source)
    run.export(source)
    assert [path.name for path in source.iterdir()] == ["model.safetensors"]
    assert_equal(load_file(source / "model.safetensors"), values, 0, "the file")


def test_files_that_do_not_fit_are_refused_by_name(pool, twin, tmp_path):
    values, path = (
        {name: torch.tensor(each) for name, each in twins.arrays().items()},
        tmp_path / "model.safetensors",
    )
    plan = twin.plan(None, model=abstract(twin))
    save_file(values | {"up1": torch.ones(3)}, path)
    with pytest.raises(CheckpointError, match=r"has up1 as floats of shape \[3\]"):
        pool.launch(plan, tmp_path)
    del values["head"]
    save_file(values, path)
    with pytest.raises(LaunchError, match="lacks head, for which the model has no values"):
        pool.launch(plan, tmp_path)
    with pytest.warns(UserWarning, match="lacks head, so the model's own values are used"):
        pool.launch(twin.plan(None), tmp_path)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(CheckpointError, match=r"model.safetensors cannot be read"):
        pool.launch(plan, tmp_path)


@pytest.mark.parametrize("make", [models.llama, models.gpt2])
def test_a_pretrained_model_goes_from_meta_through_training_to_from_pretrained(
    pool, tmp_path, make
):
    loss, model, make_batch, tags = make()
    model.save_pretrained(tmp_path / "base")
    batches = [make_batch() for _ in range(2)]
    with torch.device("meta"):
        empty = type(model)(model.config)
    empty.config.dtype = torch.bfloat16  # as after from_pretrained(...).float()
    graph = piper.capture(loss, empty, batches[0], optimizer=sgd(empty), tags=tags)
    run = pool.launch(piper.compile(graph, ZERO_3), weights=tmp_path / "base")
    wanted = plain_outcome(loss, model, batches, sgd)
    piper_outcome(run, batches).assert_equals(wanted, 1e-5)
    assert all(each.is_meta for each in empty.parameters())

    run.export(tmp_path / "exported")
    run.write_back().save_pretrained(tmp_path / "saved")
    for folder in ("exported", "saved"):
        loaded = type(model).from_pretrained(tmp_path / folder)
        assert_equal(dict(loaded.state_dict()), empty.state_dict(), 0, folder)
        assert_equal(dict(loaded.named_parameters()), run.parameters(), 0, folder)


def test_one_seed_gives_the_same_first_weights_under_any_strategy(pool):
    def first_weights(strategy, seed=0, **options):
        with torch.device("meta"):
            loss, model, _, _ = models.built_in()
        graph = piper.capture(loss, model, models.text_batch(), optimizer=adam(model), seed=seed)
        state = torch.get_rng_state()
        run = pool.launch(piper.compile(graph, strategy), **options)
        assert torch.equal(torch.get_rng_state(), state)
        return run

    weights = first_weights(ZERO_3).parameters()
    run = first_weights(recipe(tp=2))
    assert_equal(run.parameters(), weights, 0, "weights")
    assert not torch.equal(weights["blocks.0.up.weight"], weights["blocks.1.up.weight"])
    assert weights["embedding.weight"].std() == pytest.approx(1, abs=0.1)
    loss, real, _, _ = models.built_in()
    real.load_state_dict(weights)
    batch = models.text_batch()
    assert run.step(batch).loss == pytest.approx(loss(real, batch).item(), rel=1e-5)

    other = first_weights(recipe(), seed=1, weights=lambda model: nn.init.zeros_(model.head.weight))
    assert not other.parameters()["head.weight"].any()
    assert not torch.equal(other.parameters()["embedding.weight"], weights["embedding.weight"])


class Positional(models.Stack):
    def forward(self, x):
        steps = torch.arange(4, device=x.device) * torch.tensor([1.0, 2, 3, 4], device=x.device)
        return super().forward(x * steps * self.scale)


def test_what_a_meta_model_lacks_is_rebuilt_or_named(pool):
    with torch.device("meta"):
        model = Positional()
    model.register_buffer("scale", torch.linspace(0, 1, 4), persistent=False)
    batch = models.pairs()
    run = pool.launch(piper.compile(models.capture_stack(model=model), ZERO_3))
    real = Positional()
    real.scale = model.scale
    real.load_state_dict(run.parameters())
    assert run.step(batch).loss == pytest.approx(models.squared_error(real, batch).item(), rel=1e-9)

    for missing in (model.scale, torch.arange(4)):
        model.scale = missing.to("meta")
        with pytest.raises(
            LaunchError, match=r"scale is on the meta device(.|\n)*Positional.reset_p"
        ):
            pool.launch(piper.compile(models.capture_stack(model=model)))
    plain = copy.deepcopy(model)
    del plain.scale
    plain.scale = torch.ones(4, device="meta")
    with pytest.raises(CaptureError, match="scale is on the meta device"):
        models.capture_stack(model=plain)


def test_a_tensor_on_meta_within_a_container_is_refused_by_its_path():
    model = nn.Linear(4, 4, device="meta")
    model.tables = {"rows": torch.arange(4, device="meta")}

    def loss(model, batch):
        return (model(batch) * model.tables["rows"].to(batch.device)).mean()

    with pytest.raises(CaptureError, match=r"tables\['rows'\] is on the meta device"):
        piper.capture(loss, model, torch.ones(2, 4), optimizer=torch.optim.SGD(model.parameters()))


@pytest.mark.usefixtures("x64")
def test_jax_weights_and_optimizer_state_are_made_by_the_models_own_function(pool):
    @jax.jit
    def init():
        first, second = jax.random.split(jax.random.key(3))
        return {
            "w": jax.random.normal(first, (4, 4, 4)) / 2,
            "b": jax.random.uniform(second, (4, 4)),
        }

    optimizer = optax.contrib.schedule_free_sgd(0.1)  # whose state starts as the weights
    batches = [jax_models.pairs(i) for i in range(3)]
    graph = piper.capture(jax_models.scanned, jax.eval_shape(init), batches[0], optimizer=optimizer)
    wanted = jax_models.plain_outcome(jax_models.scanned, init(), batches, optimizer)
    for strategy in (ZERO_3, recipe()):
        run = pool.launch(plan := piper.compile(graph, strategy), weights=init)
        jax_models.piper_outcome(run, batches).assert_equals(wanted, 1e-9)
    with pytest.raises(LaunchError, match="only a shape"):
        pool.launch(plan)
    with pytest.raises(LaunchError, match="makes lacks b"):
        pool.launch(plan, weights=lambda: {"w": init()["w"]})


def test_an_nnx_model_from_eval_shape_is_filled_in_place(pool):
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    model, batch = nnx.eval_shape(build), jax_models.pairs()
    graph = piper.capture(lambda m, b: jnp.mean(m(b["x"])), model, batch, optimizer=optax.sgd(0.1))
    run = pool.launch(piper.compile(graph, recipe(dp=2, zero=3)), weights=build)
    assert run.write_back() is model
    assert_equal(by_name(nnx.state(model)), by_name(nnx.state(build())), 0, "weights")
    assert np.isfinite(model(batch["x"])).all()
