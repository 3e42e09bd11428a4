"""Adds calls of PyTorch's operators to a tape that has already been captured."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from piper.frontends.pytorch.capture.functionalize import Recorder, Traced
from piper.frontends.pytorch.ops.calls import Input, nested
from piper.frontends.pytorch.retracing.internals import FakeMaker
from piper.frontends.pytorch.retracing.operator_log import OperatorLog, Precedents
from piper.frontends.tape import Operation, Tape
from piper.frontends.util import torch_internals
from piper.frontends.util.arrays import dtype_of


class _Fakes(threading.local):
    """One fake mode for all that a thread writes, with the calls that have been worked out in it."""

    def __init__(self) -> None:
        self.maker = FakeMaker(torch_internals.fake_mode())
        self.precedents = Precedents()


_FAKES = _Fakes()


class _Remembering(Recorder):
    """Works out a call once, where the rewrite of each identical layer makes it again."""

    def evaluate(self, op: Any, arguments: dict[str, Any], like: Any) -> Any:
        log, evaluate = OperatorLog(_FAKES.maker, _FAKES.precedents), super().evaluate

        def first() -> Any:
            log.add(op, (), arguments, result := evaluate(op, arguments, like))
            return result

        return log.once((op, self.autocast, torch.get_default_dtype()), arguments, first)


class Writer:
    """Adds calls to a tape in the place of one operation."""

    def __init__(self, like: Operation, tape: Tape, grad: bool | None = None) -> None:
        self._tape = tape
        self._recorder = recorder = _Remembering(tape, ())
        recorder.tags, recorder.source = like.tags, like.source
        recorder.grad = like.payload.grad if grad is None else grad
        self._like, self.dtype = like, dtype_of(tape.values[like.outputs[0]])

    @property
    def given(self) -> dict[str, Any]:
        """The arguments of the operation that is replaced, by name."""

        def bind(argument: Any) -> Any:
            if isinstance(argument, Input):
                return self.value(self._like.inputs[argument.position])
            return argument

        return nested(bind, self._like.payload.arguments)  # type: ignore[no-any-return]

    def value(self, value: int) -> Traced:
        array = self._tape.values[value]
        return self._recorder.root(value, _FAKES.maker.empty(array.shape, dtype_of(array)))

    def __call__(self, op: Any, *args: Any, casting: bool = False, **kwargs: Any) -> Any:
        """Adds a call. With `casting`, it runs under the autocast of the operation that is replaced."""
        casts = self._like.payload.casts if casting else None
        self._recorder.autocast = casts.dtype if casts else None
        return self._recorder.call(op, torch_internals.arguments(op, args, kwargs))

    def as_outputs(self, results: Sequence[Traced]) -> list[int]:
        """The values of `results`, cast to the types of the outputs of the operation that is replaced."""
        values = []
        for result, output in zip(results, self._like.outputs, strict=True):
            dtype = dtype_of(self._tape.values[output])
            if result.fake.dtype != dtype:
                result = self(torch.ops.aten.to.dtype, result, dtype)
            values.append(result.value)
        return values
