"""The generators of random numbers in the user's process that a loss can reach."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from piper.frontends.watching.reach import objects_within

_WORDS = 624


@dataclass(frozen=True)
class Generator:
    """A generator of `random` or NumPy, whose state can be read and set."""

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], object]

    def is_at(self, state: Any) -> bool:
        return _same(self.get(), state)

    def lean(self, high: bool) -> bool:
        """Makes the next few hundred uniform numbers nearly 1, or nearly 0, if its kind allows."""
        state = self.get()
        if isinstance(state, tuple):
            self.set((state[0], (*_words(high), 0), None))
        elif state["bit_generator"] == "MT19937":
            self.set(state | {"state": {"key": np.array(_words(high), np.uint32), "pos": 0}})
        else:
            return False
        return True


def reachable(*roots: Any) -> tuple[list[Generator], list[torch.Generator]]:
    """The global generators, and those in the attributes, closures and globals of `roots`."""
    legacy = functools.partial(np.random.get_state, legacy=False)
    generators = [
        Generator("random", random.getstate, random.setstate),
        Generator("numpy.random", legacy, np.random.set_state),
    ]
    of_torch = []
    for node in objects_within(*roots):
        kind = type(node)
        if issubclass(kind, torch.Generator):
            of_torch.append(node)
        elif issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
            if node is not getattr(random.random, "__self__", None):
                generators.append(Generator("a random.Random", node.getstate, node.setstate))
        elif issubclass(kind, np.random.RandomState):
            if node is not getattr(np.random.random, "__self__", None):
                get = functools.partial(node.get_state, legacy=False)
                generators.append(Generator("a numpy.random.RandomState", get, node.set_state))
        elif issubclass(kind, np.random.Generator):
            state = node.bit_generator, "state"
            get, set_ = functools.partial(getattr, *state), functools.partial(setattr, *state)
            generators.append(Generator("a numpy.random.Generator", get, set_))
    return generators, of_torch


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(_same(first[key], second[key]) for key in first)
    return bool(np.array_equal(first, second) if isinstance(first, np.ndarray) else first == second)


@functools.cache
def _words(high: bool) -> tuple[int, ...]:
    """A state of the Mersenne Twister whose outputs are all within a millionth of one end."""
    source = random.Random(0)
    outputs = (source.randrange(64, 4096) for _ in range(_WORDS))
    return tuple(_untempered(2**32 - each if high else each) for each in outputs)


def _untempered(output: int) -> int:
    """The word of the state for which the twister gives `output`."""
    for shift, mask in ((-18, 2**32 - 1), (15, 0xEFC60000), (7, 0x9D2C5680), (-11, 2**32 - 1)):
        word = output
        for _ in range(5):
            word = output ^ ((word << shift if shift > 0 else word >> -shift) & mask)
        output = word
    return output
