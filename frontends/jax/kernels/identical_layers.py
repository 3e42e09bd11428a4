"""Differentiates identical layers once."""

from collections.abc import Hashable, Sequence
from typing import Any

from cachetools import LRUCache

from piper.errors import CaptureError
from piper.frontends.jax import internals
from piper.frontends.jax.jaxpr.equations import Const
from piper.frontends.jax.kernels.chunked_loss import with_chunked_losses
from piper.frontends.jax.kernels.code import JaxCode
from piper.frontends.protocol import Segment
from piper.frontends.tape import Operation
from piper.frontends.util.arrays import is_float

MOST_CODES = 16


class CodeCache:
    """The latest codes of one model, by the forward equations that they were made from."""

    def __init__(self, x64: bool) -> None:
        self._x64 = x64
        self._codes: LRUCache[Hashable, JaxCode] = LRUCache(MOST_CODES)

    def code(self, segment: Segment) -> JaxCode:
        key = self._key(segment)
        if (code := self._codes.get(key)) is None:
            code = self._codes[key] = JaxCode.of(with_chunked_losses(segment), self._x64)
        return code

    def _key(self, segment: Segment) -> Hashable:
        """A value that is equal only for segments with the same results and the same derivatives."""
        numbers: dict[Any, int] = {}

        def numbered(values: Sequence[Any]) -> tuple[int, ...]:
            return tuple(numbers.setdefault(value, len(numbers)) for value in values)

        given = [*segment.inputs, *segment.weights]
        key: list[Hashable] = [numbered(segment.inputs), numbered(segment.weights)]
        key += (segment.values[value] for value in given)
        for operation in segment.operations:
            equation = operation.payload
            key += [self._function(operation, segment), numbered(operation.inputs)]
            key += ((x.aval, isinstance(x, Const) and x.digest) for x in equation.inputs)
            key += [numbered(operation.outputs), *(each.aval for each in equation.outputs)]
            if checkpoint := equation.checkpoint:
                key += [numbered([("checkpoint", id(checkpoint))]), checkpoint.policy]
        ends = segment.gradient_inputs, segment.gradient_weights, segment.gradient_outputs
        return (*key, *map(numbered, (segment.outputs, *ends)))

    def _function(self, operation: Operation, segment: Segment) -> Hashable:
        """What an equation computes.

        A custom rule is a new function at each call, and so goes by the derivative that it gives.
        """
        equation = operation.payload
        if equation.name not in internals.CUSTOM_RULES:
            return internals.identity_of(equation.traced)

        def floats(values: Sequence[int]) -> tuple[int, ...]:
            return tuple(value for value in values if is_float(segment.values[value]))

        inputs, outputs = tuple(dict.fromkeys(operation.inputs)), operation.outputs
        alone = Segment(
            segment.values, [operation], inputs, (), outputs, floats(inputs), (), floats(outputs)
        )
        try:
            return JaxCode.of(alone, self._x64).key
        except CaptureError:  # the model may ask for no derivative of it
            return object()
