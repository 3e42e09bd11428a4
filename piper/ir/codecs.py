"""What `graph.wrap` puts around a transfer."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from piper.errors import StrategyError
from piper.ir.regions import Array


@runtime_checkable
class Codec(Protocol):
    """Changes how a value travels. It is pickled to the workers, and is given torch tensors whatever
    the model's framework. It must not change them in place."""

    def describe(self, array: Array) -> Array:
        """The shape and type on the wire, of a value with those of `array`."""

    def encode(self, value: Any) -> Any:
        """The tensor to send."""

    def decode(self, wire: Any, array: Array) -> Any:
        """The value again, in the shape of `array`. Piper casts it to `array`'s type."""


def forms(codecs: Sequence[Codec], array: Array) -> list[Array]:
    """`array`, and what it is after each of `codecs`."""
    found = [array]
    for codec in codecs:
        found.append(codec.describe(found[-1]))
        if not isinstance(found[-1], Array):
            raise StrategyError(
                f"{type(codec).__name__}.describe returned {found[-1]!r}.\n"
                "Return a piper.Array: the shape and type on the wire."
            )
    return found
