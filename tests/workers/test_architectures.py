"""Unmodified models train as their plain runs do, and the manual's table says under which strategies.

With PIPER_WRITE_GOLDENS=1 each model's test writes its row of the table. Wrong numbers always fail.
"""

import os
import re
import warnings
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import piper
from piper import recipe
from piper.graph import ir_of
from support import jax_styles, plain
from support.architectures import ARCHITECTURES

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs/supported-models.md"
STRATEGIES = {
    "pipeline": recipe(pp=2, microbatches=2, over="LAYER"),
    "ZeRO-3": recipe(dp=2, zero=3),
    "tensor": recipe(tp=2),
    "experts": recipe(dp=2, ep=2),
}
MIXTURE = re.compile(r"experts|moe")


def assert_close(got, wanted, tolerance):
    """Per tensor. One that is zero but for rounding, as a key's bias has for gradient, must stay so."""
    assert got.keys() == wanted.keys()
    got, wanted = ({name: np.asarray(x) for name, x in side.items()} for side in (got, wanted))
    norms = {name: np.linalg.norm(x) for name, x in wanted.items()}
    zero = tolerance / 1000 * max(norms.values())
    errors = {name: np.linalg.norm(got[name] - x) for name, x in wanted.items()}
    wrong = {
        name: (error, norms[name])
        for name, error in errors.items()
        if not error <= (zero if norms[name] < zero else tolerance * norms[name])
    }
    assert not wrong


def share_cut(plan):
    """Of the elements of the matrices in tagged layers."""
    model = ir_of(plan.graph).model
    names = {name for each in model.whole.regions if "LAYER" in each.tags for name in each.weights}
    arrays = {name: model.weights[name].array for name in names if model.weights[name].trainable}
    sizes = {name: x.size for name, x in arrays.items() if sum(n > 1 for n in x.shape) > 1}
    return sum(size for name, size in sizes.items() if model.cuts.cutting(name)) / sum(
        sizes.values()
    )


def cells(pool, graph, batch, wanted, named, tolerance):
    is_mixture = any(map(MIXTURE.search, ir_of(graph).model.weights))
    for column, strategy in STRATEGIES.items():
        if column == "experts" and not is_mixture:
            yield ""
            continue
        try:
            plan = piper.compile(graph, strategy)
        except piper.PiperError as error:
            warnings.warn(str(error), stacklevel=1)
            yield "Refused"
            continue
        run = pool.launch(plan)
        assert_close(named(run.gradients(batch)), wanted.gradients, tolerance)
        assert run.step(batch).loss == pytest.approx(wanted.losses[0], rel=tolerance)
        assert_close(named(run.parameters()), wanted.weights, tolerance)
        yield f"Yes, {share_cut(plan):.0%}" if column == "tensor" else "Yes"


def assert_row(label, row):
    line, page = f"| {' | '.join([label, *row])} |\n", PAGE.read_text()
    [written] = re.findall(rf"^\| {re.escape(label)} \|.*\n", page, re.MULTILINE)
    if os.environ.get("PIPER_WRITE_GOLDENS"):
        PAGE.write_text(page.replace(written, line))
    else:
        assert line == written


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_model_of_transformers(fresh_pair, name):
    """transformers computes norms, rotations and losses in float32."""
    loss, model, batch, tags = ARCHITECTURES[name]()
    wanted = plain.plain_outcome(loss, model, [batch], plain.sgd)
    graph = piper.capture(loss, model, batch, optimizer=plain.sgd(model), tags=tags)
    assert_row(f"`{name}`", list(cells(fresh_pair, graph, batch, wanted, dict, 1e-5)))


@pytest.mark.parametrize("name", jax_styles.STYLES)
def test_a_jax_model(fresh_pair, x64, name):
    loss, model, batch, tags = jax_styles.STYLES[name]()
    value, gradients = jax.jit(jax.value_and_grad(loss))(model, batch)
    gradients, weights = jax_styles.named(gradients), jax_styles.named(model)
    updated = {key: weight - 0.1 * gradients[key] for key, weight in weights.items()}
    wanted = plain.Outcome([float(value)], gradients, updated)
    graph = piper.capture(loss, model, batch, optimizer=optax.sgd(0.1), tags=tags)
    assert_row(name, list(cells(fresh_pair, graph, batch, wanted, jax_styles.named, 1e-9)))


def test_the_table_has_just_these_models_and_most_of_them_work():
    table = re.findall(
        r"^\| (.*?) \| (Yes|Refused) \| \w+ \| (.*?) \|", PAGE.read_text(), re.MULTILINE
    )
    assert {label.strip("`") for label, _, _ in table} == {*ARCHITECTURES, *jax_styles.STYLES}
    for names, least in ((ARCHITECTURES, 50), (jax_styles.STYLES, 6)):
        rows = [row for row in table if row[0].strip("`") in names]
        shares = [int(cut.removeprefix("Yes, ")[:-1]) for *_, cut in rows if cut != "Refused"]
        assert len(rows) >= least
        assert sum(pipeline == "Yes" for _, pipeline, _ in rows) >= 0.95 * len(rows)
        assert sum(share >= 75 for share in shares) >= 0.85 * len(rows)
