"""Tells instructions apart, and collectives by their primitives."""

from piper.ir.instructions import Collective


def kind_of(instruction):
    is_collective = isinstance(instruction, Collective)
    return type(instruction.conversion.primitive if is_collective else instruction)


def is_a(instruction, kind):
    """As `isinstance`, but `kind` may be a primitive too."""
    return isinstance(instruction, kind) or issubclass(kind_of(instruction), kind)
