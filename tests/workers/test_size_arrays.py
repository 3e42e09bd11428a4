"""Integer arrays that Python reads count as part of the batch's shape."""

import warnings
from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch

import piper
from piper import Microbatches, recipe
from piper.errors import BatchError
from support import plain
from support.twins import IGNORED, TWINS, VOCABULARY, WIDTH

pytestmark = pytest.mark.slow
FOUR = recipe(pp=2, dp=2, microbatches=2, over="LAYER")


def packed(*lengths, seed=0):
    """Sequences end to end, with a label for each token and one for each sequence."""
    random = np.random.default_rng(seed)
    tokens, labels = random.integers(VOCABULARY, size=(2, sum(lengths)))
    labels[1::3] = IGNORED
    targets = random.normal(size=len(lengths))
    return {"tokens": tokens, "labels": labels, "lengths": np.array(lengths), "targets": targets}


def sequences(twin, w, batch):
    hidden = twin.hidden(w, batch)
    return [hidden[a:b] for a, b in pairwise(accumulate(batch["lengths"].tolist(), initial=0))]


def by_sequence(twin):
    def loss(w, batch):
        pooled = twin.xp.stack([each.mean(0) for each in sequences(twin, w, batch)])
        return (((pooled @ w["head"].T).sum(1) - batch["targets"]) ** 2).mean()

    return loss


def by_token(twin):
    def loss(w, batch):
        centred = twin.xp.concatenate([each - each.mean(0) for each in sequences(twin, w, batch)])
        return twin.cross_entropy((centred @ w["head"].T)[None], batch["labels"][None])

    return loss


def plainly(loss, batches):
    """In PyTorch, as JAX's plain run is jitted, and so could not read the lengths."""
    twin = TWINS["torch"]
    return twin.plain(loss(twin), list(map(twin.batch, batches)))


@pytest.mark.parametrize("loss", [by_sequence, by_token])
def test_other_lengths_in_the_same_shape_get_their_own_trace(pool, twin, loss):
    batches = [packed(2, 2, 2, 2, 2), packed(3, 1, 1, 3, 2, seed=1)]
    with warnings.catch_warnings(action="error", category=UserWarning):
        run = pool.launch(twin.plan(FOUR, loss(twin), batches[0]))
        gradients = twin.named(run.gradients(twin.batch(batches[0])))
        losses = [run.step(twin.batch(each)).loss for each in batches]
    outcome = plain.Outcome(losses, gradients, twin.named(run.parameters()))
    outcome.assert_equals(plainly(loss, batches), 1e-9)


def test_check_gives_the_plain_step_the_values_too(pool, twin):
    batch = packed(3, 1, 2)
    assert pool.check(twin.plan(recipe(dp=2), by_token(twin), batch), twin.batch(batch))


def test_offsets_need_ready_made_microbatches(pool, twin):
    def loss(w, batch):
        return by_token(twin)(w, batch | {"lengths": batch["offsets"][1:] - batch["offsets"][:-1]})

    def collated(batch):
        offsets = np.concatenate([[0], batch["lengths"].cumsum()])
        return twin.batch(
            {"tokens": batch["tokens"], "labels": batch["labels"], "offsets": offsets}
        )

    unlabelled = packed(4, 3) | {"labels": np.full(7, IGNORED)}
    pieces = [packed(2, 5), packed(3, 1, 2, seed=1), unlabelled]
    joined = {name: np.concatenate([each[name] for each in pieces]) for name in unlabelled}
    step, whole, model = Microbatches(map(collated, pieces)), collated(joined), twin.model()
    with pytest.raises(BatchError, match=r"piper\.Microbatches"):
        twin.plan(recipe(dp=2), loss, whole)
    graph = piper.capture(loss, model, step, optimizer=twin.adam(model))
    run = pool.launch(piper.compile(graph, recipe(dp=2, microbatches=2)))
    wanted = plainly(by_token, [joined]).gradients
    plain.assert_equal(twin.named(run.gradients(step)), wanted, 1e-9, "gradients")
    with pytest.raises(BatchError, match=r"cannot be cut(.|\n)*piper\.Microbatches"):
        run.step(whole)


def test_numbers_that_python_takes_from_all_rows_are_warned_of(pool, twin):
    def loss(w, batch):
        longest = max(batch["lengths"].tolist())
        pooled = twin.xp.stack([each.sum(0) / longest for each in sequences(twin, w, batch)])
        return (pooled**2).mean()

    run = pool.launch(twin.plan(recipe(dp=2), loss, packed(2, 2, 2, 2)))
    with pytest.warns(UserWarning, match=r"other numbers or sizes for a row(.|\n)*piper.check"):
        run.step(twin.batch(packed(2, 2, 1, 3)))


def test_positions_that_run_on_through_the_sequences_are_warned_of(twin):
    def loss(w, batch):
        shifted = (batch["tokens"] + twin.xp.arange(len(batch["tokens"]))) % VOCABULARY
        return by_sequence(twin)(w, batch | {"tokens": shifted})

    with pytest.warns(UserWarning, match="other numbers or sizes for a row"):
        twin.plan(recipe(dp=2), loss, packed(2, 1, 3, 2))


def test_sequences_that_meet_are_refused(twin):
    def loss(w, batch):
        hidden = twin.xp.concatenate(sequences(twin, w, batch))
        return ((hidden - hidden.mean(0)) ** 2).mean()

    with pytest.raises(BatchError, match="mixes the batch's rows"):
        twin.plan(recipe(dp=2), loss, packed(2, 1, 3, 2))


def test_values_that_keep_changing_are_warned_of(pool, twin, monkeypatch):
    monkeypatch.setattr("piper.frontends.captured.size_arrays._TRACES_BEFORE_WARNING", 2)
    run = pool.launch(twin.plan(None, by_sequence(twin), packed(1, 3)))
    with pytest.warns(
        UserWarning, match=r"reads the values of lengths in Python(.|\n)*position_ids"
    ):
        run.step(twin.batch(packed(3, 1)))


def in_place(hidden, lengths):
    offsets = torch.zeros(len(lengths) + 1, dtype=torch.long)
    offsets[1:] += lengths
    offsets.cumsum_(0)
    return torch.stack([hidden[a:b].amax(0) for a, b in pairwise(offsets)])


def by_index(hidden, lengths):
    owners = torch.arange(len(lengths)).repeat_interleave(lengths)
    return hidden.new_zeros(len(lengths), WIDTH).index_add(0, owners, hidden) / lengths[:, None]


SPELLINGS = {
    "slices by tensors, made in place": in_place,
    "repeat_interleave": by_index,
    "split by tensors": lambda h, n: torch.stack([each[-1] for each in h.split(list(n))]),
    "arange of a tensor": lambda h, n: torch.stack(
        [torch.arange(k).double() @ each for k, each in zip(n, h.split(n.tolist()), strict=True)]
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_pytorch_reads_sizes_in_many_ways(pool, spelling):
    twin = TWINS["torch"]

    def loss(w, batch):
        pooled = SPELLINGS[spelling](twin.embed(w["table"], batch["tokens"]), batch["lengths"])
        return ((pooled.sum(1) - batch["targets"]) ** 2).mean()

    with warnings.catch_warnings(action="error", category=UserWarning):
        twin.matches(pool, recipe(dp=2), loss, [packed(2, 3, 1, 2), packed(3, 2, 2, 1)])
