"""Records what an export has under `torch.vmap` as ordinary operators on whole arrays.

The export holds each operator as one sample sees it. Run again under `vmap`, on fake tensors, it reaches
torch's own batching rule, and the operators that the rule calls are recorded.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from piper.frontends.pytorch.capture import export_internals
from piper.frontends.pytorch.capture.functionalize import Recorder, Traced
from piper.frontends.pytorch.ops.calls import nested, tensors_in
from piper.frontends.util import torch_internals


class Vmaps:
    """The calls of `torch.vmap` that are open, while an export is recorded."""

    def __init__(
        self, recorder: Recorder, record: Callable[[Any, dict[str, Any], Any], Any], like: Any
    ) -> None:
        """`record` takes an operator, its arguments and its result. `like` is a tensor of the export."""
        self._recorder, self._record, self._like = recorder, record, like
        self._traced: dict[torch.Tensor, Traced] = {}
        self.depth = 0

    @contextmanager
    def closing(self) -> Iterator[None]:
        """Leaves torch outside `vmap`, also if the model is refused inside."""
        try:
            yield
        finally:
            for _ in range(self.depth):
                export_internals.leave_vmap()

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls a node's function. What is batched stays torch's own wrapper, and all else is `Traced`."""
        step = export_internals.vmap_step(function)
        if step in ("enter", "leave", "prepare"):
            result = function(*args)
            self.depth += (step == "enter") - (step == "leave")
            return result
        recorder, dtype = self._recorder, self._recorder.autocast
        with (
            recorder.under(grad=recorder.grad, autocast=None),  # its casts are among the operators
            self._like.fake_mode,
            torch.autocast(self._like.device.type, dtype, bool(dtype), cache_enabled=False),
            torch.no_grad(),
            torch_internals.intercepting_operators(self._below_vmap),
        ):
            result = function(*nested(self._fake, args), **nested(self._fake, kwargs))
        return nested(self._unless_batched, result)

    def _below_vmap(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if fakes := [each for each in tensors_in(result) if isinstance(each, torch.Tensor)]:
            arguments = nested(self._unless_batched, torch_internals.arguments(op, args, kwargs))
            recorded = self._record(op, arguments, result)
            self._traced.update(zip(fakes, tensors_in(recorded), strict=True))
        return result

    def _fake(self, argument: Any) -> Any:
        if not isinstance(argument, Traced):
            return argument
        self._traced[argument.fake] = argument
        return argument.fake

    def _unless_batched(self, value: Any) -> Any:
        is_plain = isinstance(value, torch.Tensor) and not export_internals.is_batched(value)
        return self._traced[value] if is_plain else value
