"""Runs a function and its recording on the same values, each forward and backward."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from piper.frontends.pytorch.capture.attributes import restoring
from piper.frontends.pytorch.capture.recordings import RecordedCall
from piper.frontends.pytorch.capture.seeds import UNSEEDED, default_generator
from piper.frontends.pytorch.ops.calls import Constant
from piper.frontends.pytorch.ops.default_dtype import default_dtype
from piper.frontends.pytorch.trace_check.resizing import Resizing
from piper.frontends.tape import Operation
from piper.frontends.util import torch_internals, torch_settings

GRADIENT = "the gradient of"
Outcome = dict[str, torch.Tensor]
"""The results, the buffers that change and the gradients, each by what a message calls it."""


@dataclass(frozen=True)
class Trial:
    """The values on which a function and its recording are both run. Each run takes copies."""

    recording: RecordedCall
    inputs: Sequence[torch.Tensor]
    weights: Mapping[str, torch.Tensor]
    device: torch.device
    has_loss: bool
    """Whether the first result is a loss, and so the only one that is differentiated."""
    resizing: Resizing | None
    """How to change the recording's sizes, if the inputs have fewer rows than it was recorded for."""

    def of_code(self) -> Outcome:
        """The user's own function, under autograd."""
        recording, step = self.recording, self.recording.step
        inputs, weights = self._copies(torch.preserve_format)
        tensors = {f"model.{name}": tensor for name, tensor in weights.items()}
        with self._isolated(), restoring(step.model):
            arguments = tuple(each.clone() for each in inputs)
            results = torch.func.functional_call(step, tensors, arguments)
            changed = {name: tensors[f"model.{name}"] for name in recording.changes}
            return self._outcome(results, changed, inputs, weights)

    def of_recording(self, notify: Callable[[Operation], None] | None = None) -> Outcome:
        """The recorded operations, one by one. `notify` is told of each before it runs."""
        recording = self.recording
        inputs, weights = self._copies(torch.contiguous_format)
        known = dict(zip(recording.inputs, inputs, strict=True))
        known |= {value: weights[name] for name, value in recording.weights.items()}
        with self._isolated():
            for operation in recording.needed:
                if notify:
                    notify(operation)
                made = self._run(operation, [known[value] for value in operation.inputs])
                known.update(zip(operation.outputs, made, strict=True))
            changed = {name: known[value] for name, value in recording.changes.items()}
            results = [known[value] for value in recording.results]
            return self._outcome(results, changed, inputs, weights)

    def nudged(self, by: float) -> "Trial":
        """The same trial with every float off by up to this fraction, as if rounded otherwise."""
        generator = torch.Generator().manual_seed(0)

        def nudge(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point():
                return tensor
            factors = torch.empty(tensor.shape, dtype=torch.float64, device="cpu")
            factors.uniform_(1 - by, 1 + by, generator=generator)
            moved = torch.empty_like(tensor).copy_(tensor.detach() * factors.to(tensor.device))
            is_exact = tensor == tensor.round()  # as in a mask, where a change is no rounding
            return moved.copy_(torch.where(is_exact, tensor.detach(), moved))

        inputs = [nudge(each).requires_grad_(each.requires_grad) for each in self.inputs]
        weights = {name: nudge(each) for name, each in self.weights.items()}
        return replace(self, inputs=inputs, weights=weights)

    def _run(self, operation: Operation, operands: list[torch.Tensor]) -> list[torch.Tensor]:
        payload, values = operation.payload, self.recording.tape.values
        if isinstance(payload, Constant):
            return [payload.tensor.to(self.device)]
        if self.resizing:
            recorded = values[operation.inputs[0]].shape if operands else ()
            actual, result = operands[0].shape if operands else (), values[operation.outputs[0]]
            payload = self.resizing.payload(operation, recorded, actual, result.shape)
        made: list[torch.Tensor] = payload.run(operands, self.device)
        return made

    def _copies(self, form: Any) -> tuple[list[torch.Tensor], dict[str, torch.Tensor]]:
        def copy(tensor: torch.Tensor, varies: bool) -> torch.Tensor:
            return (
                tensor.detach()
                .to(self.device, copy=True, memory_format=form)
                .requires_grad_(varies)
            )

        trained = set(self.recording.trained)
        with torch.inference_mode(False):
            weights = {name: copy(each, name in trained) for name, each in self.weights.items()}
            return [copy(each, each.requires_grad) for each in self.inputs], weights

    def _outcome(
        self,
        results: Sequence[torch.Tensor],
        changed: Mapping[str, torch.Tensor],
        inputs: Sequence[torch.Tensor],
        weights: Mapping[str, torch.Tensor],
    ) -> Outcome:
        varied = {f"{GRADIENT} {name}": weights[name] for name in self.recording.trained}
        varied |= {
            f"{GRADIENT} input {position}": tensor
            for position, tensor in enumerate(inputs)
            if tensor.requires_grad
        }
        outputs = [each for each in results if each.requires_grad]
        if self.has_loss:
            outputs = outputs[:1] if results[0].requires_grad else []
        gradients: Sequence[torch.Tensor | None] = [None] * len(varied)
        if outputs and varied:
            seeds = list(map(_cotangent, outputs))
            gradients = torch.autograd.grad(outputs, [*varied.values()], seeds, allow_unused=True)
        outcome = {self._label(position): each for position, each in enumerate(results)}
        outcome |= {f"the buffer {name}": each for name, each in changed.items()}
        for (label, leaf), gradient in zip(varied.items(), gradients, strict=True):
            outcome[label] = torch.zeros_like(leaf) if gradient is None else gradient.to_dense()
        return outcome

    def _label(self, position: int) -> str:
        if not self.has_loss:
            return f"result {position}"
        return f"array {position - 1} of aux" if position else "the loss"

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """Isolates a run: it gives no warnings, and leaves torch's settings and generators as they were."""
        operations, generator = self.recording.operations, default_generator(self.device)
        may_draw = any(each.random or "::" in each.name for each in operations)
        with (
            torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []),
            torch.inference_mode(False),
            torch.enable_grad(),
            default_dtype(torch.get_default_dtype()),
            torch_settings.temporarily(torch_settings.current()),
            torch_settings.full_precision() if self.device.type == "cuda" else nullcontext(),
            torch_internals.unvalidated_distributions(),
            warnings.catch_warnings(action="ignore"),
            torch_internals.intercepting_operators(self._drawing_alike)
            if may_draw
            else nullcontext(),
        ):
            generator.manual_seed(UNSEEDED)
            yield

    def _drawing_alike(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Makes random numbers depend on their shape alone, and not on order or strides."""
        if torch.Tag.nondeterministic_seeded not in op.tags and not torch_internals.is_foreign(op):
            return op(*args, **kwargs)
        default = default_generator(self.device)
        generator = kwargs.get("generator") or default
        if self.recording.is_seeded and generator.initial_seed() != UNSEEDED:
            return op(*args, **kwargs)
        before = default.get_state()
        default.manual_seed(UNSEEDED)
        try:
            if torch_internals.is_foreign(op) or "attention" in torch_internals.name(op):
                return op(*args, **kwargs)
            given = [each.contiguous() if torch.is_tensor(each) else each for each in args]
            unseeded = kwargs | {"generator": None} if "generator" in kwargs else kwargs
            drawn = op(*given, **unseeded)
            return args[0].copy_(drawn) if torch_internals.written(op) == ["self"] else drawn
        finally:
            default.set_state(before)


def _cotangent(output: torch.Tensor) -> torch.Tensor:
    """1 for a loss. Elsewhere it varies, as a norm or a softmax would cancel ones."""
    positions = torch.arange(output.numel(), device=output.device, dtype=torch.float32)
    return positions.cos().reshape(output.shape).to(output.dtype)
