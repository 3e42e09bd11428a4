"""What `wrap` puts around a transfer."""

from typing import Any, Protocol, runtime_checkable

from piper.ir.regions import Array


@runtime_checkable
class Codec(Protocol):
    """The protocol of an object that changes how a value travels. `piper.wrap` has an example.

    It is pickled to the workers, and is given torch tensors whatever the model's framework. It must not
    change them in place.
    """

    def describe(self, array: Array) -> Array:
        """The shape and type on the wire. The graph, the simulator and the receiver go by it.

        Args:
            array: The shape and type of the value.
        """

    def encode(self, value: Any) -> Any:
        """The tensor to send, which is checked against `describe`.

        Args:
            value: The tensor on the sender.
        """

    def decode(self, wire: Any, array: Array) -> Any:
        """The value again, on the receiver. Piper casts it to the value's type.

        Args:
            wire: The tensor that `encode` returned.
            array: The shape that the result must have, and its type.
        """
