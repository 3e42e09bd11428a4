"""Custom `autograd.Function`s, of which torch.export would keep only the forward.

While a model is exported, both methods are called in line, the backward on stand-ins for its cotangents.
One operator then ties them together, and becomes an operation with that backward as its own.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from piper.errors import CaptureError
from piper.frontends.pytorch.capture.autograd_internals import (
    FunctionContext,
    Methods,
    intercepting_functions,
    run_forward,
)
from piper.frontends.pytorch.capture.functionalize import Recorder, Traced
from piper.frontends.tape import Tape, at_line, descendants, free_values
from piper.frontends.util.slicing import ancestors


@torch.library.custom_op("piper::cotangent", mutates_args=())
def cotangent(output: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError("It only marks a place in an export.")


@torch.library.custom_op("piper::function", mutates_args=())
def tie(
    inputs: list[torch.Tensor],
    outputs: list[torch.Tensor],
    cotangents: list[torch.Tensor],
    gradients: list[torch.Tensor],
) -> list[torch.Tensor]:
    """Marks in an export that `gradients` are those of `inputs`, given the `cotangents` of `outputs`."""
    raise NotImplementedError("It only marks a place in an export.")


cotangent.register_fake(lambda output: output.new_empty(output.shape))
tie.register_fake(lambda _, outputs, __, ___: [each.new_empty(each.shape) for each in outputs])
tie.register_autograd(lambda context, cotangents: None)  # so that autograd reaches the inputs


def keeping_backwards() -> AbstractContextManager[None]:
    return intercepting_functions(_inline)


def _inline(function: Methods, arguments: Sequence[Any]) -> Any:
    """Calls a Function's forward and its backward in line, and ties them together."""
    needs = [isinstance(each, torch.Tensor) and each.requires_grad for each in arguments]
    context = FunctionContext(needs)
    with torch.no_grad():
        returned = run_forward(function, context, arguments)
    if context.changes_inputs:
        raise CaptureError(
            f"The autograd.Function {function.name} changes an input in place.\n"
            "Let it return a new tensor."
        )
    results = list(returned) if isinstance(returned, tuple) else [returned]
    varied = [
        position
        for position, tensor in enumerate(results)
        if _is_inexact(tensor) and not context.is_constant(tensor)
    ]
    with torch.no_grad():
        results = [each.detach() if isinstance(each, torch.Tensor) else each for each in results]
        stand_ins = {position: cotangent(results[position]) for position in varied}
        gradients = _backward(function, context, results, stand_ins) if varied else ()
    if len(gradients) < len(arguments) and varied:
        raise CaptureError(
            f"{function.name}.backward returns {len(gradients)} gradients for "
            f"{len(arguments)} inputs."
        )
    given = zip(arguments, gradients, needs, strict=False)
    if pairs := [
        (tensor, gradient) for tensor, gradient, need in given if need and gradient is not None
    ]:
        inputs, gradients = map(list, zip(*pairs, strict=True))
        tied = tie(inputs, [results[at] for at in varied], list(stand_ins.values()), gradients)
        for position, tensor in zip(varied, tied, strict=True):
            results[position] = tensor
    return tuple(results) if isinstance(returned, tuple) else results[0]


def _is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _backward(
    function: Methods,
    context: FunctionContext,
    results: Sequence[Any],
    stand_ins: dict[int, torch.Tensor],
) -> Sequence[Any]:
    """Calls a Function's backward on stand-ins for its cotangents."""

    def given(position: int) -> Any:
        if position in stand_ins:
            return stand_ins[position].clone()
        is_tensor = isinstance(results[position], torch.Tensor)
        return torch.zeros_like(results[position]) if is_tensor and context.materializes else None

    device = next(iter(stand_ins.values())).device.type
    with torch.autocast(device, enabled=False):  # autograd calls it outside the block
        gradients = function.backward(context, *map(given, range(len(results))))
    return gradients if isinstance(gradients, tuple) else (gradients,)


@dataclass(frozen=True)
class OwnBackward:
    """The payload of a custom `autograd.Function`.

    It takes (the Function's inputs, its outputs, what its backward reads), and gives the outputs. Within
    it, values are numbered: those operands, the cotangents, then each step's results.
    """

    inputs: int
    outputs: int
    steps: Sequence[tuple[Any, Sequence[int]]]
    gradients: Sequence[int]
    on_tape: Sequence[int] = field(repr=False)
    """The same gradients by the tape's numbers, where the backward's operations stand unused."""

    def run(self, operands: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        function, fixed = self, [each.detach() for each in operands]

        class Applied(torch.autograd.Function):
            @staticmethod
            def forward(context: Any, *inputs: torch.Tensor) -> Any:
                return tuple(
                    each.clone()
                    for each in fixed[function.inputs : function.inputs + function.outputs]
                )

            @staticmethod
            def backward(context: Any, *cotangents: torch.Tensor) -> Any:
                values = [*fixed, *cotangents]
                for payload, inputs in function.steps:
                    values += payload.run([values[position] for position in inputs], device)
                return tuple(values[position] for position in function.gradients)

        apply: Any = Applied.apply
        return list(apply(*operands[: self.inputs]))


def record_function(
    recorder: Recorder, op: Any, arguments: dict[str, Any], result: Any
) -> list[Traced]:
    """Records a `tie` as one operation with its own backward."""
    tape = recorder.tape
    inputs, outputs, cotangents, gradients = (
        list(map(recorder.read, arguments[name]))
        for name in ("inputs", "outputs", "cotangents", "gradients")
    )
    start = next(
        position
        for position in reversed(range(len(tape.operations)))
        if cotangents[0] in tape.operations[position].outputs
    )
    later = descendants(tape.operations[start:], cotangents)
    steps = [
        operation
        for operation in ancestors(tape.operations[start:], gradients, cotangents)
        if later.issuperset(operation.outputs)
    ]
    if random := next((each for each in steps if each.random), None):
        recorder.source = random.source
        recorder.refuse(
            "A custom backward draws random numbers by its cotangent",
            "Draw them with torch.rand_like, and compute the gradient from those.",
        )
    read = dict.fromkeys(v for v in (*free_values(steps), *gradients) if v not in later)
    operands = [*inputs, *outputs, *read]
    order = [*operands, *cotangents, *(value for each in steps for value in each.outputs)]
    number = {value: position for position, value in enumerate(order)}
    payload = OwnBackward(
        len(inputs),
        len(outputs),
        [(each.payload, [number[value] for value in each.inputs]) for each in steps],
        [number[value] for value in gradients],
        gradients,
    )
    values = recorder.emit(
        "autograd.Function",
        payload,
        operands,
        result,
        fixed=tuple(range(len(inputs), len(operands))),
    )
    return [recorder.root(value, fake) for value, fake in zip(values, result, strict=True)]


def check_no_cotangent_escapes(tape: Tape, results: Sequence[int]) -> None:
    """Refuses a custom backward whose effects reach the results or the buffers."""
    for operation in ancestors(tape.operations, results):
        if operation.name == "cotangent":
            raise CaptureError(
                f"The backward of the autograd.Function{at_line(operation)} changes a tensor that "
                "outlives it.\nLet it only return gradients."
            )
