"""Finds the first operation at which a function and its recording part ways."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from piper.frontends.pytorch.capture.annotating import current_line
from piper.frontends.pytorch.capture.arguments import leaves_of
from piper.frontends.pytorch.trace_check.trials import Outcome, Trial
from piper.frontends.tape import Operation
from piper.frontends.util import torch_internals


@dataclass(eq=False)
class _Made:
    """A tensor that an operator returned."""

    order: int
    operation: str
    is_backward: bool
    summary: tuple[float, ...]
    operands: list["_Made"]


class _Log:
    """Every operator of one run below autograd, the backward pass included."""

    def __init__(self) -> None:
        self.made: list[_Made] = []
        self._recorded: Operation | None = None
        self._by_memory: dict[int, _Made] = {}
        self._alive: list[torch.Tensor] = []
        self._by_node: dict[int, str] = {}

    def run(self, function: Callable[[], Outcome], label: str) -> _Made | None:
        """Logs a run, and returns what made the array of its outcome with this `label`."""
        with torch_internals.intercepting_operators(self._note):
            outcome = function()
        return self._by_memory.get(torch_internals.storage(outcome[label]))

    def enter(self, operation: Operation) -> None:
        """Attributes the operators that follow to this operation of the tape."""
        self._recorded = operation

    def _note(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if op.is_view or "empty" in torch_internals.name(op):
            return result
        makers = (
            self._by_memory.get(torch_internals.storage(operand))
            for operand in _tensors((args, kwargs))
        )
        operands, operation = [each for each in makers if each], self._describe(op)
        is_backward = torch_internals.running_backward_node() is not None
        for tensor in _tensors(result):
            made = _Made(len(self.made), operation, is_backward, _summary(tensor), operands)
            self.made.append(made)
            self._by_memory[torch_internals.storage(tensor)] = made
            self._alive.append(tensor)
        return result

    def _describe(self, op: Any) -> str:
        node = torch_internals.running_backward_node()
        if node is not None:
            return f"the backward pass of {self._by_node.get(node, op)}"
        if self._recorded:
            name, source = self._recorded.name, self._recorded.source
        else:
            name = torch_internals.name(op) or op.name()
            source = current_line()
        described = f"{name} at {source}" if source else name
        self._by_node.setdefault(torch_internals.latest_backward_node(), described)
        return described


def first_difference(trial: Trial, label: str, tolerance: float) -> str:
    """A sentence on where the array of the outcome with this `label` starts to differ."""
    code, trace = _Log(), _Log()
    last_in_code = code.run(trial.of_code, label)
    last_in_trace = trace.run(lambda: trial.of_recording(trace.enter), label)
    in_code = _first_unmatched(last_in_code, trace.made, tolerance)
    in_trace = _first_unmatched(last_in_trace, code.made, tolerance)
    if in_code and in_trace and in_code != in_trace:
        return f"The first operation that differs is {in_code}; in the trace it is {in_trace}."
    if first := in_code or in_trace:
        return f"The first operation that differs is {first}."
    if last_in_code:
        return f"The first operation that differs is the last, {last_in_code.operation}."
    return ""


def _first_unmatched(last: _Made | None, others: list[_Made], tolerance: float) -> str | None:
    """The earliest operation behind `last` whose numbers the other run does not have.

    It goes back only for as long as they differ. So a difference that is gone again later, as between two
    ways to make a mask, is not blamed.
    """
    by_size: dict[float, list[_Made]] = {}
    for other in others:
        by_size.setdefault(other.summary[0], []).append(other)

    def is_matched(made: _Made) -> bool:
        size, scale, *_ = made.summary
        return any(
            all(
                math.isclose(a, b, abs_tol=tolerance * scale)
                for a, b in zip(made.summary, other.summary, strict=True)
            )
            for other in by_size.get(size, ())
            if other.is_backward == made.is_backward
        )

    seen, unmatched, pending = set[_Made](), list[_Made](), [last] if last else []
    while pending:
        made = pending.pop()
        if made not in seen:
            seen.add(made)
            if not is_matched(made):
                unmatched.append(made)
                pending += made.operands
    return min(unmatched, key=lambda made: made.order).operation if unmatched else None


def _summary(tensor: torch.Tensor) -> tuple[float, ...]:
    """Its size, its norm, and two sums with weights that go by position."""
    numbers = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    numbers = numbers.double().nan_to_num(0.0, 0.0, 0.0).flatten()
    some = numbers[:: 1 + len(numbers) // 4096]
    positions = torch.arange(len(some), dtype=torch.float64, device=numbers.device)
    sums = numbers.norm(), some @ positions.cos(), some @ positions.sqrt().sin()
    return len(numbers), *(each.item() for each in sums)


def _tensors(nest: Any) -> list[torch.Tensor]:
    return [tensor for tensor in leaves_of(nest, torch.Tensor) if tensor.layout == torch.strided]
