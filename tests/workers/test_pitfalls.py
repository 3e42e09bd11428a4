"""Faults that users report of other pipeline and ZeRO libraries, most of them silent, in both frontends.

Those of state are in test_weights.py, test_evaluation.py and test_checkpoints.py.
"""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import piper
from piper import annotate, chain, place, recipe, split, where
from piper.errors import BatchError, CaptureError
from piper.frontends.util.arrays import as_tensor
from support.plain import assert_equal, relative
from support.strategies import STRATEGIES
from support.twins import IGNORED, arrays, text

SPLIT_ZERO_3, PP2_DP2, PP4 = (STRATEGIES[name] for name in ("ZeRO-3", "PP2xDP2", "PP4"))


def held(run, name):
    def look(worker):
        state = worker.executor.state if worker.executors else None
        return as_tensor(state.weight(name)).clone() if state and name in state.names else None

    return {d: each for d, each in run._workers.visit(look).items() if each is not None}


# The model is not a chain of float tensors


@pytest.mark.parametrize("schedule", ["one_f_one_b", "zero_bubble_v"])
@pytest.mark.parametrize("zero", range(4))
def test_an_embedding_tied_to_the_head(pool, twin, zero, schedule):
    strategy = recipe(pp=2, dp=2, zero=zero, microbatches=2, over="LAYER", schedule=schedule)
    run = twin.matches(pool, strategy, twin.tied, clip_norm=0.1)
    copies = held(run, "table")
    assert len(copies) == (4 if schedule == "one_f_one_b" else 2)
    first, last = run.plan.graph.devices(where(LAYER=0)), run.plan.graph.devices(where(LAYER=3))
    assert all(torch.equal(copies[a], copies[b]) for a, b in zip(first, last, strict=True))


def test_a_value_goes_straight_to_each_stage_that_uses_it(pool, twin):
    def loss(w, batch):
        first = twin.layer(w, 0, twin.embed(w["table"], batch["tokens"]))
        x = twin.layer(w, 3, twin.layer(w, 2, twin.layer(w, 1, first))) * first
        return twin.cross_entropy(x @ w["head"].T, batch["labels"])

    sent = twin.matches(pool, PP4, loss).plan.graph.select(where(KIND="transfer", PASS="F", MB=0))
    assert sorted(node.devices for node in sent) == [(0, 1), (0, 3), (1, 2), (2, 3)]


def test_integers_booleans_numbers_none_and_odd_strides_cross_a_boundary(pool, twin):
    def loss(w, batch):
        x = twin.layer(w, 1, twin.layer(w, 0, twin.embed(w["table"], batch["tokens"])))
        turned, positive, index, number, nothing = x.mT, x > 0, x.argmax(-1), 2.5, None
        with annotate("LAYER"):
            x = turned.mT * positive + index[..., None] * number / 64 if nothing is None else x
        return twin.cross_entropy(twin.layer(w, 3, x) @ w["head"].T, batch["labels"])

    batches = [text(seed) for seed in range(3)]
    graph = twin.matches(pool, STRATEGIES["split backward"], loss, batches).plan.graph
    sent = [len(graph.select(where(KIND="transfer", PASS=p, MB=0))) for p in ("F", "BI")]
    assert sent == [3, 1]


def test_an_ignored_input_and_an_unused_parameter_under_weight_decay(pool, twin):
    def loss(w, batch):
        x = twin.embed(w["table"], batch["tokens"])
        x = twin.layer(w, 1, twin.layer(w, 0, x))
        with annotate("LAYER"):
            x = x * 2
        return twin.cross_entropy(twin.layer(w, 3, x) @ w["head"].T, batch["labels"])

    batches = [text(seed) | {"ignored": np.ones((8, 2))} for seed in range(3)]
    unused = twin.named(twin.matches(pool, SPLIT_ZERO_3, loss, batches).parameters())["up2"]
    assert np.array_equal(unused, arrays()["up2"]) == (twin.name == "torch")  # optax decays it


def test_a_stage_and_a_half_are_frozen(pool, twin):
    trained = ["up3", "down3", "head"]
    run = pool.launch(
        twin.plan(recipe(pp=2, dp=2, microbatches=2, over="LAYER"), trainable=trained)
    )
    batch = twin.batch(text())
    wanted = twin.plain(twin.loss, [batch])
    assert_equal(
        twin.named(run.gradients(batch)), {n: wanted.gradients[n] for n in trained}, 1e-9, ""
    )
    run.step(batch)
    for name, value in twin.named(run.parameters()).items():
        assert np.array_equal(value, arrays()[name]) == (name not in trained)

    def memory(worker):
        state = worker.executor.state
        keys = [portion.key for portion in state.contents(state.names, optimizer=True)]
        optimized = {n for n in state.names if sum(n in key for key in keys) > 1}
        return optimized, {name for bucket in state._spec.whole_gradients for name in bucket}

    first = run.plan.graph.devices(where(PP=0))
    for device, (optimized, gradients) in pool.workers.visit(memory).items():
        assert optimized == gradients == (set() if device in first else set(trained))


@pytest.mark.parametrize(
    "schedule",
    ["gpipe", "one_f_one_b", "interleaved", "zero_bubble", "zero_bubble_v", "dualpipe_v"],
)
def test_every_stage_adds_to_the_loss_with_untagged_work_all_around(pool, twin, schedule):
    def loss(w, batch):
        x, total = twin.embed(w["table"], batch["tokens"]) * 1.5, 0
        for i in range(4):
            x = twin.xp.sin(twin.layer(w, i, x))
            total = total + (x**2).mean() * (i + 1)
        return total + twin.cross_entropy(x @ w["head"].T, batch["labels"])

    twin.matches(pool, recipe(pp=2, microbatches=4, over="LAYER", schedule=schedule), loss)


def test_two_towers_run_at_once(pool, twin):
    def loss(w, batch):
        towers = []
        for i, table in ((0, "table"), (2, "head")):
            with annotate("TOWER"):
                x = twin.embed(w[table], batch["tokens"])
                towers.append(twin.layer(w, i + 1, twin.layer(w, i, x)))
        return ((towers[0] - towers[1]) ** 2).mean()

    run = twin.matches(pool, chain(*(place(where(TOWER=i), on=i) for i in (0, 1)), split(2)), loss)
    events = piper.simulate(run.plan, piper.costs.Fixed(1, 1, 1)).events
    for pass_ in "FB":
        starts = [
            min(e.start for e in events if e.name == f"{pass_} 0" and e.device == d and e.duration)
            for d in (0, 1)
        ]
        assert starts[0] == starts[1]


# The scale of the gradient


@pytest.mark.parametrize(
    "strategy", [recipe(microbatches=4), PP2_DP2], ids=["one device", "PP2xDP2"]
)
def test_microbatches_with_1_7_0_and_16_labels(pool, twin, strategy):
    batches = [text(seed, length=8, kept=[1, 0, 3, 4, 0, 0, 8, 8]) for seed in range(3)]
    twin.matches(pool, strategy, batches=batches)


def test_a_mean_under_any_mask_needs_no_argument(pool, twin):
    def loss(w, batch):
        weights = (batch["labels"] != IGNORED) * batch["importance"]
        total = ((twin.hidden(w, batch) ** 2).mean(-1) * weights).sum()
        return total / (weights.sum() + 0.5)

    importance = {"importance": np.linspace(0, 3, 8)[:, None]}
    twin.matches(pool, PP2_DP2, loss, [text(seed) | importance for seed in range(3)])


def test_the_gradient_is_the_same_however_the_batch_is_cut(pool, twin):
    batch = twin.batch(text(rows=16))
    wanted, graph = twin.plain(twin.loss, [batch]).gradients, twin.plan(None, batch=batch).graph
    for dp, microbatches in [(1, 1), (1, 2), (1, 8), (2, 1), (2, 2), (2, 8)]:
        run = pool.launch(piper.compile(graph, recipe(dp=dp, microbatches=microbatches)))
        assert_equal(twin.named(run.gradients(batch)), wanted, 1e-9, (dp, microbatches))


def with_experts(twin):
    def loss(w, batch):
        x = twin.layer(w, 0, twin.embed(w["table"], batch["tokens"]))
        scores = twin.xp.tanh(x @ w["router"])
        chosen = scores.argsort(-1)[..., :2]
        gates = (scores[..., None, :] * (chosen[..., None] == twin.xp.arange(4))).sum(-1)
        x = x + piper.experts(
            lambda own, rows: twin.xp.tanh(rows @ own), w["stack"], x, chosen, gates
        )
        return twin.cross_entropy(twin.layer(w, 1, x) @ w["table"].T, batch["labels"])

    random = np.random.default_rng(1)
    values = {"router": random.normal(size=(8, 4)), "stack": random.normal(size=(4, 8, 8)) / 3}
    values |= {name: each for name, each in arrays().items() if name[-1] in "e01"}
    return loss, values


def test_experts_on_1_2_or_4_devices_get_the_same_gradient_and_norm(pool, twin, monkeypatch):
    loss, values = with_experts(twin)
    monkeypatch.setattr("support.twins.arrays", lambda: values)
    for ep, zero in ((1, 0), (2, 3), (4, 1)):
        twin.matches(pool, recipe(dp=4, ep=ep, zero=zero), loss, [text(0), text(1)], clip_norm=0.1)


@pytest.mark.parametrize("zero", [0, 3])
def test_stage_norms_of_3_and_4_are_clipped_by_a_fifth(pool, twin, zero):
    def loss(w, batch):
        total = 0
        for name, norm in (("a", 3), ("b", 4)):
            with annotate("LAYER"):
                total = total + (batch["x"] * w[name]).sum(-1) * norm / 2
        return total.mean()

    model = twin.model({"a": np.zeros(4), "b": np.zeros(4)})
    sgd = torch.optim.SGD(model.parameters(), lr=1) if twin.name == "torch" else optax.sgd(1)
    batch, strategy = {"x": np.ones((4, 4))}, recipe(pp=2, dp=2, zero=zero, over="LAYER")
    run = pool.launch(twin.plan(strategy, loss, batch, model, sgd, clip_norm=1))
    assert run.step(batch).grad_norm == pytest.approx(5, rel=1e-12)
    wanted = {"a": np.full(4, -0.2 * 1.5), "b": np.full(4, -0.2 * 2)}
    assert_equal(twin.named(run.parameters()), wanted, 1e-6, "torch adds 1e-6 to the norm")


def test_replicas_stay_equal_under_a_split_backward(pool, twin):
    run = twin.matches(pool, STRATEGIES["split backward"])
    for name in ("table", "up1", "down3"):
        assert torch.equal(*held(run, name).values())


@pytest.mark.parametrize("weights", ["float32", "bfloat16"])
def test_in_bfloat16_the_error_does_not_grow_with_the_microbatches(pool, twin, weights):
    batch = twin.batch(text(rows=128, kept=[6] * 128))
    wanted = twin.plain(twin.loss, [batch]).gradients
    model = twin.model()
    if twin.name == "torch":
        model = model.to(getattr(torch, weights))
    else:
        model = {name: each.astype(getattr(jnp, weights)) for name, each in model.items()}
    options = {"compute_dtype": "bfloat16"} if weights == "float32" else {}
    graph, errors = twin.plan(None, batch=batch, model=model, **options).graph, []
    for strategy in (recipe(), recipe(microbatches=64), recipe(dp=2, zero=2, microbatches=64)):
        run = pool.launch(piper.compile(graph, strategy))
        got = run.gradients(batch)["up1"]
        assert weights in str(got.dtype) and np.isfinite(run.step(batch).loss)
        errors.append(relative(as_tensor(got), wanted["up1"]))
    assert 1e-4 < errors[0] < 5e-2
    assert max(errors[1:]) < 1.5 * errors[0]


def test_compute_dtype_is_refused_where_it_could_not_hold(twin):
    with pytest.raises(CaptureError, match="float16, small gradients vanish"):
        twin.plan(None, compute_dtype=torch.float16)
    with pytest.raises(CaptureError, match=r"master weights in float32, but .* is float64"):
        twin.plan(None, compute_dtype=torch.bfloat16)


@pytest.mark.parametrize("strategy", [PP4, SPLIT_ZERO_3], ids=["PP4", "ZeRO-3"])
def test_an_overflow_on_one_stage_skips_the_step_on_all(pool, twin, strategy):
    def loss(w, batch):  # at 0, the root is finite and its gradient is not
        return twin.loss(w, batch) + twin.xp.sqrt(w["down3"] ** 2 * batch["scale"]).mean()

    good, bad = (
        [twin.batch(text(i) | {"scale": np.array(x)}) for i in range(2)] for x in (1.0, 0.0)
    )
    run = pool.launch(twin.plan(strategy, loss, good[0]))
    results = [run.step(batch) for batch in (good[0], bad[0], good[1])]
    assert [result.skipped for result in results] == [False, True, False]
    assert np.isfinite(results[1].loss) and not np.isfinite(results[1].grad_norm)
    assert_equal(twin.named(run.parameters()), twin.plain(loss, good).weights, 1e-9, "weights")

    run = pool.launch(twin.plan(strategy, loss, good[0], skip_nonfinite=False))
    assert not run.step(bad[0]).skipped
    assert np.isnan(np.asarray(run.parameters()["down3"])).all()


# Shapes


def test_uneven_microbatches_and_last_batches_with_fewer_rows_than_pieces(pool, twin):
    batches = [text(0, rows=8), text(1, rows=5), text(2, rows=1)]
    twin.matches(pool, recipe(pp=2, dp=2, zero=3, microbatches=3, over="LAYER"), batches=batches)


def test_lengths_of_16_24_and_8(pool, twin):
    twin.matches(pool, PP2_DP2, batches=[text(n, length=n) for n in (16, 24, 8)])


def test_a_shared_square_mask_and_scalars_that_change(pool, twin):
    def loss(w, batch):
        x = batch["mask"] @ twin.hidden(w, batch) * batch["array"] * batch["number"]
        return twin.cross_entropy(x @ w["head"].T, batch["labels"])

    def batch(i):
        shared = {"mask": np.tri(8) / 8, "array": np.array(1.0 + i), "number": 0.5 + i % 2}
        return text(i, length=8) | shared

    twin.matches(pool, PP2_DP2, loss, [batch(i) for i in range(3)], unsplit="mask")
    with pytest.raises(piper.PiperError):
        twin.plan(PP2_DP2, loss, batch(0))


def test_metrics_are_those_of_the_whole_batch(pool, twin):
    def loss(w, batch):
        logits = twin.hidden(w, batch) @ w["head"].T
        mean, counts = twin.cross_entropy(logits, batch["labels"]), batch["labels"] != IGNORED
        right = ((logits.argmax(-1) == batch["labels"]) * twin.xp.ones_like(logits[..., 0])).sum()
        return mean, {
            "perplexity": twin.xp.exp(mean),
            "accuracy": right / counts.sum(),
            "precision": right / (right + (logits.argmax(-1) > 3).sum() + 1e-8),
            "percent": 100 * (2 * right) / (logits.argmax(-1) > 3).sum(),
            "spread": twin.xp.sqrt((logits**2).mean(0).sum()),
            "tokens": counts.sum(),
            "by position": counts.sum(0),
            "best": logits.argmax(-1),
        }

    run = pool.launch(twin.plan(PP2_DP2, loss, summed=["tokens", "by position"]))
    for batch in map(twin.batch, (text(5, kept=[1, 0, 3, 4, 0, 0, 6, 6]), text(6, rows=3))):
        weights = {name: np.asarray(each) for name, each in run.parameters().items()}
        wanted = twin.named(loss(twin.model(weights), batch)[1])
        assert_equal(
            {k: np.asarray(v) for k, v in run.step(batch).aux.items()}, wanted, 1e-9, "aux"
        )
    with pytest.raises(CaptureError, match="summed='token' names nothing in aux"):
        twin.plan(None, loss, summed="token")


def test_rows_of_aux_are_their_own_even_where_they_count_for_nothing(pool, twin):
    def loss(w, batch):
        return twin.loss(w, batch), batch["tokens"] + 0

    batch = twin.batch(text(kept=[1, 0, 3, 4, 0, 0, 6, 6]))
    plan = twin.plan(PP2_DP2, loss, loss_weight=lambda b: (b["labels"] != IGNORED).sum())
    assert np.array_equal(pool.launch(plan).step(batch).aux, batch["tokens"])


def test_results_that_cannot_be_joined_are_refused_before_the_step(pool, twin):
    def loss(w, batch):
        return twin.loss(w, batch), batch["tokens"].sum(1).squeeze()

    run = pool.launch(twin.plan(recipe(microbatches=2), loss))
    with pytest.raises(BatchError, match=r"aux has the shape \[8\] for the batch and \[\] for"):
        run.step(twin.batch(text(rows=3)))
    assert_equal(twin.named(run.parameters()), arrays(), 0, "weights")


@pytest.mark.parametrize("case", range(2))
def test_a_ratio_that_is_not_of_two_sums_over_the_batch_is_refused(twin, case):
    def loss(w, batch):
        total, used = twin.embed(w["table"], batch["tokens"]).sum(), batch["labels"] > 0
        if case == 0:
            return total / (twin.xp.amax(batch["labels"], 0) > 0).sum()
        return (total + 1) / (used.sum() + 1)

    with pytest.raises(BatchError, match="not a mean"):
        twin.plan(recipe(microbatches=2), loss)
