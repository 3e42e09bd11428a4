"""What kernels and updates declare of the values that they take and give.

Declarations come from the model and its placement, and say nothing of communication. The verifier
works out what the communication really delivers, and holds it to them.
"""

from typing import NamedTuple

from piper.ir.nodes import Devices


class Partial(NamedTuple):
    """A value of which each device of a tensor-parallel group has only its own term."""

    how: str
    """How the terms combine: "sum" or "max"."""
    groups: tuple[Devices, ...]


class Type(NamedTuple):
    """What an activation or its gradient is, and how it lies on its mesh."""

    terms: frozenset[str]
    """What it is the sum of. A gradient has a term from each region that read the value."""
    partial: Partial | None = None
    routed: tuple[Devices, ...] = ()
    """If its rows are with their experts, and not with their tokens: within which groups."""


class Signature(NamedTuple):
    """The types of a kernel's operands and of its results."""

    takes: tuple[Type, ...]
    gives: tuple[Type, ...]


class Accumulator(NamedTuple):
    """Memory in which a device adds up terms: a value, or else the whole gradient of a weight."""

    name: str
    is_weight: bool = False


class Total(NamedTuple):
    """A sum over devices that an update needs."""

    accumulator: Accumulator
    description: str
    groups: tuple[Devices, ...]
    """Each device needs the terms of its whole group."""


def activation(value: int) -> str:
    """The one term of a value of the forward pass."""
    return f"v{value}"
