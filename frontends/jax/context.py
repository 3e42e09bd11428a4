"""What a JAX loss can ask of Piper. A pure function has no other way to its key and its state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from piper.errors import PiperError


@dataclass
class LossContext:
    """What `rng`, `training` and `update_state` refer to while Piper runs a loss."""

    key: Any
    update: Callable[[Any], None]
    trains: bool


_current: ContextVar[LossContext | None] = ContextVar("piper microbatch", default=None)


@contextmanager
def running(microbatch: LossContext) -> Iterator[None]:
    token = _current.set(microbatch)
    try:
        yield
    finally:
        _current.reset(token)


def rng() -> Any:
    """This microbatch's random key, inside a JAX loss. Split it for several uses.

    It differs by seed, step, replica and microbatch, and not by schedule.
    """
    microbatch = _current.get()
    if microbatch is None:
        raise PiperError(
            "piper.rng() has a value only inside a JAX loss that Piper runs.\n"
            "To call the loss yourself, let it take its key as an argument."
        )
    return microbatch.key


def training() -> bool:
    """Whether Piper is running this JAX loss to train.

    False under `run.evaluate`, and when you call the loss yourself.
    """
    microbatch = _current.get()
    return microbatch is not None and microbatch.trains


def update_state(tree: Any) -> None:
    """Gives leaves of the model new values after this microbatch, such as batch statistics.

    `tree` has the model's structure, or any part of it from the root, as in
    `{"batch_stats": ...}`. Those leaves are not trained. Outside Piper this does nothing.
    """
    if microbatch := _current.get():
        microbatch.update(tree)
