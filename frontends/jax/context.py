"""What a JAX loss can ask of Piper. A pure function has no other way to its key and its state."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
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


def current() -> LossContext | None:
    return _current.get()


@contextmanager
def running(microbatch: LossContext | None) -> Iterator[None]:
    token = _current.set(microbatch)
    try:
        yield
    finally:
        _current.reset(token)


def differentiating() -> AbstractContextManager[None]:
    """The context for differentiating a traced loss, which Piper does only to train.

    JAX calls the rules of `custom_jvp` and `custom_vjp` only then, after the loss has returned.
    """
    return running(LossContext(None, lambda tree: None, trains=True))


def rng() -> Any:
    """This microbatch's random key, inside a JAX loss. Split it for several uses.

    It differs by seed, step, replica and microbatch, and not by schedule. It raises a `PiperError` if
    you call the loss yourself.

    Example:
        >>> import jax, jax.numpy as jnp, optax, piper
        >>> def loss(weights, x):
        ...     kept = jax.random.bernoulli(piper.rng(), 0.9, x.shape)  # dropout
        ...     return jnp.mean((x * kept / 0.9) @ weights)
        >>> piper.capture(loss, jnp.ones(8), jnp.ones((4, 8)), optimizer=optax.sgd(0.1))
        <Graph: 1 region, 1 microbatch, 1 device; tags none>
    """
    microbatch = _current.get()
    if microbatch is not None and microbatch.key is None:
        raise PiperError(
            "piper.rng() has no value inside the rule of a custom_jvp or custom_vjp.\n"
            "Call it in the loss, and pass the key to the function as an argument."
        )
    if microbatch is None:
        raise PiperError(
            "piper.rng() has a value only inside a JAX loss that Piper runs.\n"
            "To call the loss yourself, let it take its key as an argument."
        )
    return microbatch.key


def training() -> bool:
    """Whether Piper is running this JAX loss to train.

    It is False under `Run.evaluate`, and when you call the loss yourself.

    Example:
        >>> import jax, jax.numpy as jnp, piper
        >>> def loss(weights, x):
        ...     if piper.training():
        ...         x = x + jax.random.normal(piper.rng(), x.shape)
        ...     return jnp.mean(x @ weights)
        >>> float(loss(jnp.ones(8), jnp.ones((4, 8))))
        8.0
    """
    microbatch = _current.get()
    return microbatch is not None and microbatch.trains


def update_state(tree: Any) -> None:
    """Inside a JAX loss, gives leaves of the model new values, such as batch statistics.

    Those leaves are not trained. They end each step as after a plain loop over the microbatches. Call
    it from the loss itself, and not from inside `jit` or `scan`. Outside Piper it does nothing.

    Args:
        tree: The new values, in the model's structure or any part of it from the root, as in
            `{"batch_stats": ...}`.

    Example:
        >>> import jax.numpy as jnp, optax, piper
        >>> def loss(model, x):
        ...     piper.update_state({"mean": 0.9 * model["mean"] + 0.1 * x.mean(0)})
        ...     return jnp.mean(x @ model["w"])
        >>> model = {"w": jnp.ones(8), "mean": jnp.zeros(8)}
        >>> graph = piper.capture(loss, model, jnp.ones((4, 8)), optimizer=optax.sgd(0.1))
        >>> list(graph.types("gradients"))
        ['w']
    """
    if microbatch := _current.get():
        microbatch.update(tree)
