"""Passes values through a transfer's codecs, and holds each codec to what it described."""

from collections.abc import Sequence

import torch

from piper.frontends.util.arrays import array_of, as_tensor, dtype_of
from piper.ir.codecs import Codec, forms
from piper.ir.regions import Array


def encode(value: torch.Tensor, codecs: Sequence[Codec]) -> torch.Tensor:
    for codec, form in zip(codecs, forms(codecs, array_of(value))[1:], strict=True):
        value = as_tensor(codec.encode(value))
        if array_of(value) != form:  # the receiver would wait for ever, or read nonsense
            raise ValueError(
                f"{type(codec).__name__}.encode returned {array_of(value)}, but describe says {form}."
            )
    return value


def decode(wire: torch.Tensor, codecs: Sequence[Codec], array: Array) -> torch.Tensor:
    for codec, form in reversed(list(zip(codecs, forms(codecs, array), strict=False))):
        wire = as_tensor(codec.decode(wire, form)).to(dtype_of(form))
        if tuple(wire.shape) != form.shape:
            raise ValueError(f"{type(codec).__name__}.decode returned {array_of(wire)} for {form}.")
    return wire
