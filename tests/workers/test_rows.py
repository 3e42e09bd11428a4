"""The pieces of a batch give the whole batch's loss, gradients and metrics, and `check` judges by those."""

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers import MixtralConfig, MixtralForCausalLM

import piper
from piper.errors import BatchError
from support.plain import assert_equal, relative
from support.row_losses import OVER_A_COUNT, SEPARATE, InJax, InTorch, make_batch, masked

pytestmark = pytest.mark.usefixtures("x64")
FOUR_PIECES = piper.recipe(dp=2, microbatches=2)
QUICK = ("clipped", "weights first", "by position", "all but padding", "two counts")


def assert_equals_the_whole_batch(pool, case, strategy, sizes):
    run = pool.launch(piper.compile(case.graph, strategy))
    for batch in map(make_batch, sizes):
        loss, gradient, aux = case.plain(batch)
        result = run.step(batch)
        assert result.loss == pytest.approx(loss, rel=1e-9)
        assert relative(case.first(run.gradients(batch)), gradient) < 1e-9
        if aux:
            got, wanted = (
                {k: np.array(v.tolist() if hasattr(v, "tolist") else v) for k, v in each.items()}
                for each in (result.aux, aux)
            )
            assert_equal(got, wanted, 1e-9, "aux")
            assert got["shared"].dtype == wanted["shared"].dtype


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n.endswith(QUICK) else pytest.mark.slow) for n in OVER_A_COUNT],
)
def test_a_sum_over_a_count_is_that_of_the_whole_batch(pool, name):
    framework, loss = OVER_A_COUNT[name]
    assert_equals_the_whole_batch(pool, framework(loss), FOUR_PIECES, (6, 3))


@pytest.mark.slow
@pytest.mark.parametrize("name", SEPARATE)
def test_a_loss_that_treats_rows_separately_is_that_of_the_whole_batch(pool, name):
    framework, loss = SEPARATE[name]
    assert_equals_the_whole_batch(pool, framework(loss), FOUR_PIECES, (6, 3))


def metrics(z, b, xp):
    return {
        "tokens": b["m"].sum(),
        "by position": b["m"].sum(0),
        "largest": z.max(),
        "least of each": xp.amin(z, 0),
        "any": (z > 2).any(),
        "range": z.max() - z.min(),
        "mean": z.mean(),
        "sum and mean": z.sum() + z.mean(),
        "masked": masked(z, b).sum() / b["m"].sum(),
        "of the positive": xp.nanmean(xp.where(z > 0, z, xp.nan)),
        "frequencies": (z > 0).sum(0) * b["n"] / (z > -9).sum(),
        "rows": z[:, 0],
        "shared": xp.arange(3),
    }


@pytest.mark.parametrize("framework", [InTorch, InJax])
@pytest.mark.parametrize(
    "weighting", [None, "sum", lambda b: b["m"].sum()], ids=["mean", "sum", "own"]
)
def test_sums_and_maxima_in_aux_are_those_of_the_whole_batch(pool, framework, weighting):
    def loss(z, b, w, xp):
        total = masked(z, b).sum()
        return total if weighting == "sum" else total / b["m"].sum(), metrics(z, b, xp)

    case = framework(loss, loss_weight=weighting)
    assert_equals_the_whole_batch(pool, case, FOUR_PIECES, (6, 3))


def test_where_pieces_are_meant_a_count_inside_a_function_is_the_pieces_own(pool):
    case = InTorch(
        lambda z, b, w, xp: functional.cross_entropy(z, b["y"]).exp(), across_rows="microbatch"
    )
    batch = make_batch()
    pieces = [{k: v[at : at + 2] if v.ndim else v for k, v in batch.items()} for at in (0, 2, 4)]
    wanted = np.mean([case.plain(piece)[0] for piece in pieces])
    run = pool.launch(piper.compile(case.graph, piper.split(3)))
    assert run.step(batch).loss == pytest.approx(wanted, rel=1e-9)


def test_a_bad_batch_is_refused_and_the_run_goes_on(pool):
    def loss(z, b, w, xp):
        picked = z if len(z) != 5 else z.flip(0) * b["x"]
        return functional.cross_entropy(picked, b["y"], torch.ones(3).double())

    case, batch = InTorch(loss), make_batch()
    run = pool.launch(piper.compile(case.graph, piper.split(2)))
    for bad, message in [
        (
            batch | {"x": batch["x"].astype(np.float32)},
            "'x' is float32, but was float64 at capture",
        ),
        (batch | {"y": batch["y"].astype(np.int32)}, "'y' is int32, but was int64"),
        (
            batch | {"y": batch["y"] + 9},
            r"labels of the loss at test_rows.py:\d+ cannot be counted",
        ),
        (batch | {"x": torch.empty(6, 3, device="meta")}, "x has a shape but no values"),
    ]:
        for call in (run.step, run.evaluate):
            with pytest.raises(BatchError, match=message):
                call(bad)
    with pytest.warns(UserWarning, match="for only some sizes of batch"):
        run.gradients(make_batch(10))
    assert run.step(batch).loss == pytest.approx(case.plain(batch)[0], rel=1e-9)


def mixtral(balance, **options):
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = MixtralConfig(**sizes, **heads, output_router_logits=balance, router_aux_loss_coef=0.5)
    model, ids = MixtralForCausalLM(config).train(), torch.randint(16, (8, 6))
    mask = torch.arange(6) < torch.tensor([6, 6, 5, 2, 1, 1, 3, 4])[:, None]
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~mask, -100)}
    if options.get("loss_weight") == "sum":
        batch["num_items_in_batch"] = mask[:, 1:].sum()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    graph = piper.capture(
        lambda m, b: m(**b, use_cache=False).loss, model, batch, optimizer=optimizer, **options
    )
    return graph, batch


def test_check_passes_experts_with_padded_labels(pool):
    graph, batch = mixtral(balance=False)
    report = pool.check(piper.compile(graph, piper.split(4)), batch)
    assert report.ok and "equals the plain step" in repr(report), report


def test_check_fails_a_balance_loss_per_microbatch_unless_that_is_meant(pool):
    graph, batch = mixtral(balance=True)
    with pytest.warns(UserWarning, match="modeling_mixtral.py.*per microbatch"):
        plan = piper.compile(graph, piper.split(4))
    assert not pool.check(plan, batch).ok
    graph, batch = mixtral(balance=True, across_rows="microbatch")
    report = pool.check(piper.compile(graph, piper.split(4)), batch)
    assert report.ok and "loop over its microbatches" in repr(report), report


def test_a_balance_loss_is_not_added_up_over_microbatches():
    graph, _ = mixtral(balance=True, loss_weight="sum")
    with pytest.raises(BatchError, match=r"not a sum(.|\n)*leave out num_items_in_batch"):
        piper.compile(graph, piper.split(4))


def test_check_passes_noise_with_padded_labels(pool):
    def loss(z, b, w, xp):
        return masked(z + jax.random.normal(piper.rng(), z.shape), b).sum() / b["m"].sum()

    report = pool.check(piper.compile(InJax(loss).graph, FOUR_PIECES), make_batch())
    assert report.ok, report
