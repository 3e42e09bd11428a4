"""Adds calls of PyTorch's operators to a tape that has already been captured."""

from typing import Any

import torch

from piper.frontends.pytorch.capture.functionalize import Recorder, Traced
from piper.frontends.pytorch.ops.calls import Input, nested
from piper.frontends.tape import Operation, Tape
from piper.frontends.util import torch_internals
from piper.frontends.util.arrays import dtype_of


class Writer:
    """Adds calls to a tape in the place of one operation."""

    def __init__(self, like: Operation, tape: Tape, grad: bool | None = None) -> None:
        self._tape, self._fakes = tape, torch_internals.fake_mode()
        self._recorder = recorder = Recorder(tape, ())
        recorder.tags, recorder.source = like.tags, like.source
        recorder.grad = like.payload.grad if grad is None else grad
        self._like, self.dtype = like, dtype_of(tape.values[like.outputs[0]])

    @property
    def given(self) -> dict[str, Any]:
        def bind(argument: Any) -> Any:
            return (
                self.value(self._like.inputs[argument.position])
                if isinstance(argument, Input)
                else argument
            )

        return nested(bind, self._like.payload.arguments)  # type: ignore[no-any-return]

    def value(self, value: int) -> Traced:
        array = self._tape.values[value]
        with self._fakes:
            return self._recorder.root(value, torch.empty(array.shape, dtype=dtype_of(array)))

    def __call__(self, op: Any, *args: Any, casting: bool = False, **kwargs: Any) -> Any:
        casts = self._like.payload.casts if casting else None
        self._recorder.autocast = casts.dtype if casts else None
        return self._recorder.call(op, torch_internals.arguments(op, args, kwargs))
