"""Numbers from `random` and NumPy would be drawn once for a whole run, so they are refused."""

import random
import warnings

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import piper
from piper.errors import CaptureError

SHARED = np.random.default_rng(0)


class Sampler:
    def __init__(self, generator):
        self.generators = {"mix": generator}

    def draw(self):
        return self.generators["mix"].random()


@pytest.fixture(params=["torch", "jax"])
def capture_scaled(request):
    """Captures a loss that is scaled by what a function returns."""

    def capture(scale):
        if request.param == "jax":
            model, batch, optimizer = jnp.eye(2), jnp.ones((2, 2)), optax.sgd(0.1)
            return piper.capture(
                lambda w, x: (x @ w * scale()).mean(), model, batch, optimizer=optimizer
            )
        model, batch = torch.nn.Linear(2, 2), torch.ones(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return piper.capture(
            lambda m, x: (m(x) * scale()).mean(), model, batch, optimizer=optimizer
        )

    return capture


def states():
    return repr((random.getstate(), np.random.get_state()[1:3], SHARED.bit_generator.state))


DRAWS = [
    ("numpy.random", lambda: float(np.random.beta(1, 1))),
    ("random", lambda: random.gauss(0, 1)),
    ("random", lambda: 0.5 if random.random() < 1e-4 else 1.0),
    ("numpy.random", lambda: 0.5 if np.random.uniform() > 0.9999 else 1.0),
    ("a numpy.random.Generator", lambda: SHARED.random()),
    ("a numpy.random.RandomState", Sampler(np.random.RandomState(0)).draw),
    ("a random.Random", Sampler(random.Random(0)).draw),
    ("a generator with a new seed", lambda: np.random.default_rng().random()),
]


@pytest.mark.parametrize(("name", "draw"), DRAWS)
def test_a_draw_is_refused_with_its_line_and_undone(capture_scaled, name, draw):
    before, line = states(), draw.__code__.co_firstlineno + (draw.__name__ == "draw")
    with pytest.raises(CaptureError, match=f"from {name} at test_frozen_draws.py:{line}\\."):
        capture_scaled(draw)
    assert states() == before


def seeded():
    np.random.seed(0)
    return np.random.uniform()


@pytest.mark.parametrize(
    "scale",
    [
        lambda: 0.5 if np.random.random() < 0.0 else 1.0,
        lambda: 1.0 if random.uniform(0, 1) > 0.0 else 0.5,
        lambda: np.random.default_rng(0).random(),
        seeded,
    ],
)
def test_a_draw_that_cannot_matter_is_taken_and_undone(capture_scaled, scale):
    before = states()
    with warnings.catch_warnings(action="error"):
        capture_scaled(scale)
    assert states() == before


def test_a_rare_branch_on_a_generator_that_cannot_be_steered_is_warned_of(capture_scaled):
    with pytest.warns(UserWarning, match="random numbers from a numpy.random.Generator at test_"):
        capture_scaled(lambda: 0.5 if SHARED.random() < 1e-9 else 1.0)
