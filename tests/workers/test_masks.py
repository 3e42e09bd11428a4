"""Boolean indexing, `vmap` and assertions train as in the plain loop."""

import pytest
import torch
import torch.nn.functional as F

import piper
from piper import chain, place, replicate, split, where
from piper.errors import BatchError, CaptureError
from support.masked_losses import ACROSS_ROWS, BY_ROWS, Tagger, as_loss, squares, tagged_batch
from support.plain import assert_equal, assert_trains_like_plain, sgd

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning")]
PIECES = chain(place(where(), on=[0, 1]), replicate(where()), split(2))


def total(functions):
    return lambda model, batch: sum(as_loss(each)(model, batch) for each in functions)


@pytest.mark.parametrize("group", range(3))
def test_pieces_give_the_whole_batchs_result_also_if_some_pick_nothing(pool, group):
    functions = [each for name, each in BY_ROWS.items() if name != "ends_of_rows"][group::3]
    batches = [tagged_batch(0, empty_rows=1), tagged_batch(1, empty_rows=3)]
    assert_trains_like_plain(pool, total(functions), Tagger(), batches, PIECES)


def test_the_last_picked_entry_of_each_row_needs_as_many_in_all(pool):
    loss = as_loss(BY_ROWS["ends_of_rows"])
    run = assert_trains_like_plain(pool, loss, Tagger(), [tagged_batch(0)], PIECES)
    with pytest.raises(BatchError, match=r"masked_losses.py:\d+(.|\n)*as many entries in each"):
        run.step(tagged_batch(0, empty_rows=1))


def test_masks_that_are_taken_for_equal_are_compared_at_each_step(pool):
    loss, batch = as_loss(BY_ROWS["equal masks"]), tagged_batch(0)
    run = assert_trains_like_plain(pool, loss, Tagger(), [batch], chain())
    with pytest.raises(BatchError, match="must be picked by equal masks"):
        run.step(batch | {"mask": batch["mask"].flip(1)})


def test_work_across_the_picked_entries(pool):
    batches = [tagged_batch(0), tagged_batch(1)]
    assert_trains_like_plain(pool, total(ACROSS_ROWS.values()), Tagger(), batches, chain())


def test_the_whole_batch_is_seen_across_rows(pool):
    loss, batches = total([ACROSS_ROWS["whitened"], BY_ROWS["mean"]]), [tagged_batch(0, 1)]
    assert_trains_like_plain(pool, loss, Tagger(), batches, PIECES, across_rows="batch")


@pytest.mark.parametrize("strategy", [chain(), PIECES], ids=["whole", "pieces"])
def test_an_empty_mask_gives_the_plain_gradients(pool, strategy):
    names = ("mean", "not finite outside", "cross-entropy", "numel", "assigns_vector")
    loss, model, batch = total([BY_ROWS[name] for name in names]), Tagger(), tagged_batch(0, 4)
    graph = piper.capture(loss, model, tagged_batch(0), optimizer=sgd(model))
    run = pool.launch(piper.compile(graph, strategy))
    plain = loss(model, batch)
    plain.backward()
    wanted = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert_equal(run.gradients(batch), wanted, 1e-9, "gradients")
    assert plain.isnan() and torch.tensor(run.step(batch).loss).isnan()


def test_a_failed_assertion_changes_nothing_and_the_run_goes_on(pool):
    def function(model, hidden, mask, batch):
        if batch["labels"].max() > 4:
            raise ValueError("There are five classes.")
        return squares(hidden)

    run = assert_trains_like_plain(pool, as_loss(function), Tagger(), [tagged_batch(0)], PIECES)
    before, bad = run.parameters(), tagged_batch(0)
    bad["labels"][3, 0] = 5
    for call in (run.step, run.evaluate):
        with pytest.raises(BatchError, match=r"check at test_masks.py:\d+(.|\n)*labels.*max"):
            call(bad)
    assert_equal(run.parameters(), before, 0, "weights")
    assert not run.step(tagged_batch(1)).skipped


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_dropout_and_mixed_precision_reach_picked_entries(dtype):
    def function(model, hidden, mask, batch):
        picked = F.dropout(hidden[mask], 0.5, training=not dtype)
        under_vmap = torch.vmap(model.head)(hidden)
        return F.cross_entropy(model.head(picked), batch["labels"][mask]) + under_vmap[mask].mean()

    model, batch = Tagger().float(), tagged_batch(0)
    batch["x"] = batch["x"].float()
    graph = piper.capture(
        as_loss(function), model, batch, optimizer=sgd(model), compute_dtype=dtype
    )
    assert len(piper.compile(graph, split(2)).graph.select(where(PASS="F"))) == 2


def writes_a_slice(m, h, mask, b):
    h[:, : (h > 0).sum()].zero_()
    return h.mean()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, h, mask, b: h[mask].median(), "median works across(.|\n)*torch.where"),
        (lambda m, h, mask, b: (h[h > 0] * h[h < 0]).mean(), "different masks(.|\n)*one of them"),
        (lambda m, h, mask, b: (h[h > 0][1:]).mean(), "slice works across"),
        (lambda m, h, mask, b: h[h > 0].sum() / len(h[h > 0]), r"write mask.sum\(\)"),
        (lambda m, h, mask, b: (h.mean(), h[h > 0]), "return all positions"),
        (lambda m, h, mask, b: h.detach().unique().mean() * h.mean(), "depends on the data"),
        (writes_a_slice, "depends on a number from the data"),
    ],
)
def test_what_no_mask_can_replace_is_refused_with_a_repair(function, message):
    model, batch = Tagger(), tagged_batch(0)
    batch["mask"] = batch["mask"].double()
    loss = as_loss(lambda m, h, mask, b: function(m, h, mask > 0, b))
    with pytest.raises(CaptureError, match=message):
        piper.capture(loss, model, batch, optimizer=sgd(model))
