"""What `wrap` puts around a transfer."""

from typing import Any, Protocol, runtime_checkable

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
