"""Runs the local functions of a rule, and holds each to the array that was described for it."""

from collections.abc import Sequence

import torch

from piper.frontends.util.arrays import array_of, as_tensor, dtype_of
from piper.ir.primitives import Local, formed
from piper.ir.regions import Array


def apply_locals(functions: Sequence[Local], value: torch.Tensor, origin: Array) -> torch.Tensor:
    """`value` after each of `functions`, whose forms start from `origin`."""
    for local in functions:
        wanted = formed(local.form, origin)
        if local.restores:
            value = as_tensor(local.function(value, wanted)).to(dtype_of(wanted))
        else:
            value = as_tensor(local.function(value))
        if array_of(value) != wanted:  # a peer would wait for ever, or read nonsense
            source = "it was asked for" if local.restores else "describe says"
            raise ValueError(f"{local.name} returned {array_of(value)}, but {source} {wanted}.")
    return value
