"""Expressions that say how a tensor is made of others, such as a stack of one tensor for each expert.

They are traced from a library's conversion on tensors with no data, and hold only torch's own
functions. So a worker can compute a part of one without that library, and without the rest.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

Shape = tuple[int, ...]


@dataclass(frozen=True)
class NamedTensor:
    """A tensor that is given: one of a file, or one of the model."""

    name: str
    shape: Shape


@dataclass(frozen=True, eq=False)
class TensorCall:
    """The result of a function, whose arguments may be expressions."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    shape: Shape = ()


Expression = NamedTensor | TensorCall


def trace(
    function: Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]],
    inputs: Mapping[str, Expression],
) -> dict[str, Expression]:
    """What `function` makes of the `inputs`, by the names that it gives to its results."""
    tensors = {name: torch.empty(each.shape, device="meta") for name, each in inputs.items()}
    tracer = _Tracer()
    for name, tensor in tensors.items():
        tracer.note(tensor, inputs[name])
    with tracer:
        results = function(tensors)
    return {name: tracer.expression_of(tensor) for name, tensor in results.items()}


class _Tracer(TorchFunctionMode):
    """Records calls, but no copy that only lays the elements out anew: it would read all of them."""

    def __init__(self) -> None:
        super().__init__()
        self._traced: dict[int, tuple[torch.Tensor, Expression]] = {}
        """By id. Each tensor is kept, so that no other gets its id."""

    def note(self, tensor: torch.Tensor, expression: Expression) -> None:
        self._traced.setdefault(id(tensor), (tensor, expression))

    def expression_of(self, value: Any) -> Any:
        return self._traced[id(value)][1] if id(value) in self._traced else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            raise NotImplementedError(f"It changes a tensor in place, with {name}.")
        result = func(*args, **kwargs)
        function = torch.Tensor.reshape if name == "view" else func
        traced_args, traced_kwargs = _mapped(self.expression_of, (args, kwargs))
        if name == "contiguous":
            self.note(result, traced_args[0])
        elif isinstance(result, torch.Tensor):
            self.note(result, TensorCall(function, traced_args, traced_kwargs, tuple(result.shape)))
        elif type(result) in (tuple, list):
            call = TensorCall(function, traced_args, traced_kwargs)
            for position, item in enumerate(result):
                if isinstance(item, torch.Tensor):
                    shape = tuple(item.shape)
                    self.note(item, TensorCall(operator.getitem, (call, position), shape=shape))
        return result


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_mapped(function, item) for item in value)
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)


def inputs_of(expression: Expression) -> list[str]:
    """The names of the tensors that it is made of, in the order of their first use."""
    if isinstance(expression, NamedTensor):
        return [expression.name]
    arguments: list[Any] = []
    _mapped(arguments.append, (expression.args, expression.kwargs))
    operands = (each for each in arguments if isinstance(each, Expression))
    return list(dict.fromkeys(name for operand in operands for name in inputs_of(operand)))


def evaluator(read: Callable[[str], torch.Tensor]) -> Callable[[Expression], torch.Tensor]:
    """A function that computes expressions, and what they share only once."""
    results: dict[Expression, Any] = {}

    def evaluate(value: Any) -> Any:
        if not isinstance(value, Expression):
            return value
        if value not in results:
            if isinstance(value, NamedTensor):
                results[value] = read(value.name)
            else:
                args, kwargs = _mapped(evaluate, (value.args, value.kwargs))
                results[value] = value.function(*args, **kwargs)
        return results[value]

    return evaluate


def blocks_of(expression: Expression) -> Iterator[tuple[Shape, Expression]]:
    """The blocks that it is stacked or concatenated of, each with its offsets along all axes."""
    rank = len(expression.shape)
    if isinstance(expression, NamedTensor) or expression.function not in (torch.cat, torch.stack):
        yield (0,) * rank, expression
        return
    arguments = dict(zip(("tensors", "dim"), expression.args, strict=False), **expression.kwargs)
    axis, start = arguments.get("dim", arguments.get("axis", 0)) % rank, 0  # torch takes both
    for operand in arguments["tensors"]:
        for offsets, block in blocks_of(operand):
            if expression.function is torch.stack:
                shape = (*block.shape[:axis], 1, *block.shape[axis:])
                block = TensorCall(torch.unsqueeze, (block, axis), shape=shape)
                offsets = (*offsets[:axis], 0, *offsets[axis:])
            yield (*offsets[:axis], start + offsets[axis], *offsets[axis + 1 :]), block
        start += 1 if expression.function is torch.stack else operand.shape[axis]
