"""Ready-made microbatches give the result of the whole batch, whatever their rows and lengths."""

import numpy as np
import pytest
import torch

import piper
from piper import Microbatches, recipe
from piper.errors import BatchError
from support import plain
from support.architectures import ARCHITECTURES
from support.twins import IGNORED, TWINS, text

FOUR = recipe(pp=2, dp=2, microbatches=2, over="LAYER")


def pieces(*shapes, seed=0):
    return [text(seed + at, rows, length) for at, (rows, length) in enumerate(shapes)]


def padded(pieces):
    """The same tokens as one batch. The twins treat each token on its own."""
    longest = max(each["tokens"].shape[1] for each in pieces)

    def joined(name, fill):
        widths = [((0, 0), (0, longest - each[name].shape[1])) for each in pieces]
        pairs = zip(pieces, widths, strict=True)
        return np.concatenate([np.pad(p[name], w, constant_values=fill) for p, w in pairs])

    return {"tokens": joined("tokens", 0), "labels": joined("labels", IGNORED)}


def flat(pieces):
    """The same tokens as one row."""
    return {name: np.concatenate([p[name].ravel() for p in pieces])[None] for name in pieces[0]}


def given(twin, pieces):
    return Microbatches(map(twin.batch, pieces))


def assert_trains_like(twin, run, steps, wholes, loss=None):
    gradients = twin.named(run.gradients(given(twin, steps[0])))
    losses = [result.loss for result in run.steps(given(twin, each) for each in steps)]
    wanted = twin.plain(loss or twin.loss, list(map(twin.batch, wholes)))
    plain.Outcome(losses, gradients, twin.named(run.parameters())).assert_equals(wanted, 1e-9)


def capture(twin, batch, loss=None, **options):
    model = twin.model()
    return piper.capture(loss or twin.loss, model, batch, optimizer=twin.adam(model), **options)


def test_one_batch_is_no_list_of_microbatches():
    with pytest.raises(BatchError, match=r"list of batches, not dict.\nWrite piper.Microbatches"):
        Microbatches(text())
    assert repr(Microbatches(text(seed) for seed in range(3))) == "<Microbatches: 3>"


@pytest.mark.slow
@pytest.mark.parametrize("example", ["ready-made", "whole", "one row"])
def test_microbatches_of_any_shapes_train_as_one_batch(pool, twin, example):
    full = pieces((1, 6), (2, 3), (3, 6), (1, 3))
    unlabelled = text(9, rows=2, length=3, kept=[0, 0])
    steps = [full, [*pieces((2, 3), (1, 6), seed=5), unlabelled], full[:1]]
    examples = {"whole": twin.batch(text()), "one row": twin.batch(full[0])}
    graph = capture(twin, examples.get(example) or given(twin, full))
    run = pool.launch(piper.compile(graph, FOUR))
    assert_trains_like(twin, run, steps, map(padded, steps))
    whole = run.evaluate(twin.batch(padded(full))).loss
    assert run.evaluate(given(twin, full)).loss == pytest.approx(whole, rel=1e-9)
    with pytest.raises(BatchError, match=r"5 Microbatches.*room for 4(.|\n)*microbatches=3"):
        run.step(given(twin, [*full, full[0]]))
    with pytest.raises(BatchError, match="empty"):
        run.step(Microbatches([]))
    with pytest.raises(BatchError, match="For one batch, call step"):
        run.steps(given(twin, full))
    assert run.step_count == 3


@pytest.mark.slow
def test_a_plain_mean_weighs_microbatches_by_their_tokens(pool, twin):
    def loss(w, batch):
        return (twin.hidden(w, batch) ** 2).mean()

    def with_aux(w, batch):
        return loss(w, batch), ((batch["tokens"] * 1.0).mean(), batch["tokens"].sum())

    step = pieces((1, 6), (2, 3), (3, 6), (1, 3))
    run = pool.launch(piper.compile(capture(twin, given(twin, step), with_aux), FOUR))
    tokens = flat(step)["tokens"]
    assert run.evaluate(given(twin, step)).aux == pytest.approx((tokens.mean(), tokens.sum()))
    assert_trains_like(twin, run, [step], [flat(step)], loss)


@pytest.mark.slow
def test_a_mean_over_rows_weighs_them_by_their_rows(pool, twin):
    def loss(w, batch):
        by_token = (twin.hidden(w, batch) ** 2).sum(-1) * (batch["labels"] != IGNORED)
        return by_token.sum() / len(by_token) + twin.loss(w, batch)

    step = pieces((1, 6), (3, 3))
    run = pool.launch(piper.compile(capture(twin, given(twin, step), loss), recipe(dp=2)))
    assert_trains_like(twin, run, [step], [padded(step)], loss)


@pytest.mark.slow
def test_means_that_no_weights_serve_are_refused(pool, twin):
    def loss(w, batch):
        hidden = twin.hidden(w, batch)
        return (hidden**2).mean() + hidden[:, 0, 0].mean()

    alike, unlike = pieces((1, 3), (2, 3)), pieces((1, 6), (2, 3))
    run = pool.launch(piper.compile(capture(twin, given(twin, unlike), loss), recipe(dp=2)))
    with pytest.raises(BatchError, match=r"means over different things(.|\n)*loss_weight"):
        run.step(given(twin, unlike))
    assert_trains_like(twin, run, [alike], [padded(alike)], loss)


@pytest.mark.slow
def test_loss_weight_is_asked_of_each_microbatch(pool, twin):
    def loss(w, batch):
        counted = batch["labels"] != IGNORED
        return (twin.hidden(w, batch)[..., 0] * counted).sum() / counted.sum()

    step = pieces((1, 6), (2, 3))
    graph = capture(twin, given(twin, step), loss, loss_weight=lambda b: (b["labels"] >= 0).sum())
    run = pool.launch(piper.compile(graph, recipe(microbatches=3)))
    assert_trains_like(twin, run, [step], [padded(step)], loss)


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [[(1, 6), (2, 3), (1, 3)], [(1, 6), (2, 6), (1, 6)]])
def test_check_compares_with_the_whole_batch(pool, twin, shapes):
    step = given(twin, pieces(*shapes))
    check = pool.check(piper.compile(capture(twin, step), FOUR), step)
    assert check.ok and "equals the plain step" in repr(check)


@pytest.mark.slow
def test_a_loss_that_pairs_rows_is_still_warned_of(twin):
    def loss(w, batch):
        rows = twin.hidden(w, batch)[:, 0]
        return twin.xp.tanh(rows @ rows.T).mean()

    with pytest.warns(UserWarning, match="pairs every row"):
        piper.compile(capture(twin, given(twin, pieces((2, 3), (3, 3))), loss), recipe(dp=2))


@pytest.mark.slow
def test_packed_rows_train_as_their_sequences_do(pool):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)
    model = transformers.LlamaForCausalLM(config).double()
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    texts = [{"input_ids": torch.randint(64, (n,)).tolist()} for n in (4, 6, 9, 3, 5, 2)]
    step = Microbatches(collate(texts[start:end]) for start, end in ((0, 2), (2, 3), (3, 6)))

    def loss(model, batch):
        return model(**batch, use_cache=False).loss

    wanted = plain.plain_outcome(loss, model, [collate(texts)], plain.sgd)
    tags = {"LAYER": "model.layers.*"}
    graph = piper.capture(loss, model, step[0], optimizer=plain.sgd(model), tags=tags)
    run = pool.launch(piper.compile(graph, FOUR))
    plain.piper_outcome(run, [step]).assert_equals(wanted, 1e-5)  # its loss is float32
    with pytest.warns(UserWarning, match=r"one row, so only one(.|\n)*piper.Microbatches"):
        run.step(step[0])


@pytest.mark.slow
def test_islands_and_calibration_take_microbatches(pool):
    twin = TWINS["torch"]
    step = given(twin, pieces((1, 6), (2, 3), (1, 3)))
    graph = capture(twin, step)
    islands = piper.chain(
        piper.place(piper.where(), [0, 1]),
        piper.replicate(piper.where(), islands=2),
        piper.split(2),
    )
    assert pool.check(piper.compile(graph, islands), step)
    plan = piper.compile(graph, recipe(microbatches=4))
    assert piper.simulate(plan, pool.launch(plan).calibrate(1)).step_time > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy",
    [
        recipe(tp=2, cp=2, sequence_parallel=True, microbatches=3),
        recipe(dp=2, ep=2, microbatches=2),
    ],
    ids=["sequences", "experts"],
)
def test_with_divided_sequences_and_experts(pool, strategy):
    loss, model, _, tags = ARCHITECTURES["qwen3_moe"]()
    texts = [torch.randint(3, 32, shape) for shape in ((1, 16), (2, 8), (1, 8))]
    batch = Microbatches({"input_ids": ids, "labels": ids} for ids in texts)
    counts = [ids[:, 1:].numel() for ids in texts]

    def accumulated(model, batch):
        return sum(loss(model, x) * n for x, n in zip(batch, counts, strict=True)) / sum(counts)

    wanted = plain.plain_outcome(accumulated, model, [batch], plain.sgd)
    graph = piper.capture(loss, model, batch, optimizer=plain.sgd(model), tags=tags)
    run = pool.launch(piper.compile(graph, strategy))
    plain.piper_outcome(run, [batch]).assert_equals(wanted, 1e-5)
