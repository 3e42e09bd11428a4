"""Images follow their rows: unmodified vision-language models equal the plain step."""

import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import piper
from piper import Microbatches, recipe
from piper.errors import BatchError
from support import plain
from support.vision_language import MODELS, loss

pytestmark = pytest.mark.slow
FOUR = recipe(pp=2, dp=2, microbatches=2, over="LAYER")
TOLERANCE = 1e-5
"""transformers computes norms and the loss in float32."""


def plan_of(kind, model, batch, strategy=FOUR):
    graph = piper.capture(loss, model, batch, optimizer=plain.sgd(model), tags=kind.tags)
    return piper.compile(graph, strategy)


def assert_gradients_equal(run, model, batch, given=None):
    """Those of a key's bias are zero but for rounding, and are left out."""
    wanted = plain.plain_outcome(loss, model, [batch], plain.sgd).gradients
    got = run.gradients(given or batch)
    assert got.keys() == wanted.keys()
    names = [name for name in wanted if wanted[name].norm() > 1e-12]
    sides = ({name: side[name] for name in names} for side in (got, wanted))
    plain.assert_equal(*sides, TOLERANCE, "gradients")


@pytest.mark.parametrize("name", MODELS)
def test_as_many_images_as_rows_need_not_be_one_for_each(pool, name):
    kind = MODELS[name]
    model, batch = kind.model(), kind.batch((2, 0, 1, 1))
    with warnings.catch_warnings(action="error", category=UserWarning):
        run = pool.launch(plan_of(kind, model, batch))
        assert_gradients_equal(run, model, batch)


@pytest.mark.parametrize("name", ["llava", "qwen2_vl"])
def test_later_batches_have_their_images_elsewhere(pool, name):
    kind = MODELS[name]
    model, batch = kind.model(), kind.batch((0, 0, 2, 1, 0))
    run = pool.launch(plan_of(kind, model, kind.batch((1, 1, 1, 1)), recipe(dp=2)))
    assert_gradients_equal(run, model, batch)
    wanted = loss(model.eval(), batch).item()
    assert run.evaluate(batch).loss == pytest.approx(wanted, rel=TOLERANCE)


def test_a_ready_made_microbatch_may_have_no_images(pool):
    kind = MODELS["llava"]
    model, whole = kind.model(), kind.batch((2, 0, 1))
    images = whole["pixel_values"]
    rows = [{name: each[at : at + 1] for name, each in whole.items()} for at in range(3)]
    del rows[1]["pixel_values"]
    rows[0]["pixel_values"], rows[2]["pixel_values"] = images[:2], images[2:]
    step = Microbatches(rows)
    plan = plan_of(kind, model, step)
    assert_gradients_equal(pool.launch(plan), model, whole, step)
    assert pool.check(plan, step)


class Placing(torch.nn.Module):
    """Puts a vector for each image in the place of a token 0."""

    def __init__(self, centres=False):
        super().__init__()
        self.embedding, self.encoder = torch.nn.Embedding(4, 3), torch.nn.Linear(5, 3)
        self.centres = centres

    def forward(self, batch):
        hidden, features = self.embedding(batch["tokens"]), self.encoder(batch["images"])
        hidden[batch["tokens"] == 0] = features - features.mean(0) if self.centres else features
        return hidden.cumsum(1).tanh().mean()


def placed():
    tokens = torch.tensor([[0, 1, 0], [1, 2, 3], [3, 0, 1], [0, 2, 2]])
    return {"tokens": tokens, "images": torch.randn(4, 5, dtype=torch.float64)}


def test_an_assignment_by_mask_places_images_too(pool):
    batches = [placed(), placed() | {"tokens": placed()["tokens"].flip(0)}]
    strategy = recipe(dp=2, microbatches=2)
    plain.assert_trains_like_plain(pool, Placing.forward, Placing().double(), batches, strategy)


def test_images_that_meet_are_refused():
    model = Placing(centres=True).double()
    graph = piper.capture(Placing.forward, model, placed(), optimizer=plain.sgd(model))
    with pytest.raises(BatchError, match=r"which rows own.* of images(.|\n)*piper.Microbatches"):
        piper.compile(graph, recipe(dp=2))


def test_the_example_lies_on_the_curve_of_its_plain_loop():
    example = Path(__file__).parents[2] / "examples/vision_language.py"
    command = [sys.executable, example, "--steps", "3", "--plain"]
    printed = subprocess.check_output(command, text=True)
    differences = list(map(float, re.findall(r"relative difference (\S+)", printed)))
    assert len(differences) == 3 and max(differences) < 1e-4
    first, *_, last = map(float, re.findall(r"plain loss (\S+)", printed))
    assert last < first
