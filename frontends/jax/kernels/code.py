"""A region's kernels: differentiated and exported in the driver, compiled by XLA in the worker."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import jax
import torch

from piper.errors import CaptureError
from piper.frontends.jax import context, internals
from piper.frontends.jax.jaxpr import dlpack
from piper.frontends.jax.jaxpr.equations import (
    Atom,
    Equation,
    Inliner,
    Var,
    evaluate,
    fingerprint,
    plain,
    struct_of,
)
from piper.frontends.jax.jaxpr.shardings import single_device
from piper.frontends.jax.kernels.partition import ExportedKernel, JaxPasses
from piper.frontends.jax.kernels.weight_casts import taking_cast, weight_casts
from piper.frontends.partition.passes import JointGraph
from piper.frontends.partition.variants import PLAIN, Variant, WithVariants
from piper.frontends.protocol import Arrays, Segment
from piper.frontends.util.slicing import ancestors
from piper.ir.regions import Array, Footprint

_MOVING = (
    "broadcast_in_dim", "convert_element_type", "copy", "gather", "reshape", "slice", "squeeze",
    "transpose",
)  # fmt: skip


def _var(array: Array) -> Var:
    return Var(struct_of(array))


def _rewired(segment: Segment, variables: dict[int, Var]) -> list[Equation]:
    """The segment's equations on `variables`, which gains their results."""
    equations = []
    for operation in segment.operations:
        equation, inputs = operation.payload, iter(operation.inputs)
        operands = []
        for atom in equation.inputs:
            if isinstance(atom, Var):
                variable = variables[next(inputs)]
                variable.aval, atom = atom.aval, variable  # the tape knows a key only by its bits
            operands.append(atom)
        outputs = [Var(var.aval) for var in equation.outputs]
        variables.update(zip(operation.outputs, outputs, strict=True))
        equations.append(replace(equation, inputs=operands, outputs=outputs))
    return equations


def _evaluate_checkpointed(equations: Sequence[Equation], values: dict[Var, Any]) -> None:
    """Closes again the checkpoints that were opened to find tags, so that they still save memory."""
    for checkpoint, group in groupby(equations, lambda equation: equation.checkpoint):
        run = list(group)
        if checkpoint is None:
            evaluate(run, values)
            continue
        outputs = [var for equation in run for var in equation.outputs]
        inputs = list(
            dict.fromkeys(v for equation in run for v in equation.variables if v in values)
        )

        def inside(
            *arrays: Any, run: Any = run, inputs: Any = inputs, outputs: Any = outputs
        ) -> Any:
            inner_values = dict(zip(inputs, arrays, strict=True))
            evaluate(run, inner_values)
            return [inner_values[var] for var in outputs]

        results = jax.checkpoint(inside, policy=checkpoint.policy)(*(values[v] for v in inputs))
        values.update(zip(outputs, results, strict=True))


def forward_of(segment: Segment) -> Callable[..., list[Any]]:
    """The segment as a function from its inputs and weights to its outputs."""
    given = [*segment.inputs, *segment.weights]
    variables = {value: _var(segment.values[value]) for value in given}
    equations = _rewired(segment, variables)

    def forward(*arrays: Any) -> list[Any]:
        values = {variables[value]: array for value, array in zip(given, arrays, strict=True)}
        _evaluate_checkpointed(equations, values)
        return [values[variables[value]] for value in segment.outputs]

    return forward


def joint_of(segment: Segment, function: Callable[..., list[Any]]) -> JointGraph[Equation, Atom]:
    """Differentiates `function`, which takes and gives the segment's values."""
    given = [*segment.inputs, *segment.weights]
    arguments = [_var(segment.values[value]) for value in given]
    cotangents = [_var(segment.values[value]) for value in segment.gradient_outputs]
    varied = [*segment.gradient_inputs, *segment.gradient_weights]

    def joint(*arrays: Any) -> Any:
        fixed = dict(zip(given, arrays, strict=False))

        def forward(*varying: Any) -> Any:
            known = fixed | dict(zip(varied, varying, strict=True))
            outputs = function(*(known[value] for value in given))
            by_value = dict(zip(segment.outputs, outputs, strict=True))
            differentiated = [by_value[value] for value in segment.gradient_outputs]
            return differentiated, list(map(plain, outputs))

        _, pull_back, outputs = jax.vjp(forward, *(fixed[value] for value in varied), has_aux=True)
        return outputs, pull_back(list(arrays[len(given) :]))

    inliner = Inliner(internals.OPENED)
    with context.differentiating():
        results = inliner.call(joint, *arguments, *cotangents)
    outputs, gradients = results[: len(segment.outputs)], results[len(segment.outputs) :]
    inputs, varied_inputs = len(segment.inputs), len(segment.gradient_inputs)
    return JointGraph(
        ancestors(inliner.equations, results),
        arguments[:inputs],
        arguments[inputs:],
        cotangents,
        outputs,
        gradients[:varied_inputs],
        gradients[varied_inputs:],
    )


def passes_of(joint: JointGraph[Equation, Atom], variant: Variant) -> JaxPasses:
    """Cuts `joint` into the passes of one variant."""
    joint = taking_cast(joint, dict(variant.casts)) if variant.casts else joint
    if variant.regathered:
        joint = joint.regathering(variant.regathered, lambda equation: equation.name in _MOVING)
    return JaxPasses(joint, variant.keeps_matmuls)


class JaxCode(WithVariants):
    """A region's `Code` in the driver. It is pickled as an `ExportedCode`."""

    def __init__(
        self, joint: JointGraph[Equation, Atom], plain_key: str, x64: bool, variant: Variant = PLAIN
    ) -> None:
        self._joint, self._plain_key, self._x64, self.variant = joint, plain_key, x64, variant
        self._passes, self.key = passes_of(joint, variant), variant.key_of(plain_key)

    @staticmethod
    def of(segment: Segment, x64: bool) -> "JaxCode":
        try:
            joint = joint_of(segment, forward_of(segment))
        except Exception as error:
            source = next((op.source for op in segment.operations if op.source), "an unknown line")
            raise CaptureError(
                f"The backward pass of the region that starts at {source} cannot be traced: "
                f"{type(error).__name__}: {error}\nCheck that jax.grad takes the loss."
            ) from error
        groups = joint.inputs, joint.weights, joint.outputs, joint.input_gradients
        key = f"{list(map(len, groups))}" + fingerprint(
            joint.statements,
            [*joint.inputs, *joint.weights, *joint.cotangents],
            [*joint.outputs, *joint.input_gradients, *joint.weight_gradients],
        )
        return JaxCode(joint, key, x64)

    @cached_property
    def footprint(self) -> Footprint:
        return self._passes.footprint()

    @cached_property
    def weight_casts(self) -> Mapping[int, Array]:
        return weight_casts(self._joint)

    def _make_variant(self, variant: Variant) -> "JaxCode":
        return JaxCode(self._joint, self._plain_key, self._x64, variant)

    @cached_property
    def exported(self) -> "ExportedCode":
        with single_device(self._x64):
            return ExportedCode(self.key, self.footprint, self._passes.kernels())

    def load(self, device: torch.device) -> "JaxKernels":
        """Kernels for the few operations that run in the driver."""
        return _HostKernels(self.exported.kernels)

    load_compiled = load

    def __reduce__(self) -> tuple[Any, ...]:
        return ExportedCode, (self.key, self.footprint, self.exported.kernels)


@dataclass(frozen=True)
class ExportedCode:
    """What a worker gets of a `JaxCode`."""

    key: str
    footprint: Footprint
    kernels: dict[str, ExportedKernel]

    def load(self, device: torch.device) -> "JaxKernels":
        return JaxKernels(self.kernels)

    load_compiled = load


class JaxKernels:
    """A region's `Kernels` on a worker. XLA compiles each at its first call."""

    def __init__(self, kernels: dict[str, ExportedKernel]) -> None:
        self._kernels = kernels
        self._compiled = {name: kernel.jitted() for name, kernel in kernels.items()}

    def forward(self, inputs: Arrays, weights: Arrays, seed: int) -> tuple[Arrays, Any]:
        return self._run("F", [*inputs, *weights], ())[:2]

    def backward(
        self, saved: Any, cotangents: Arrays, weights: Arrays, gradients: Arrays
    ) -> tuple[Arrays, Arrays]:
        results, _, totals = self._run("B", [*saved, *cotangents, *weights], gradients)
        return results, totals

    def backward_inputs(
        self, saved: Any, cotangents: Arrays, weights: Arrays
    ) -> tuple[Arrays, Any]:
        return self._run("BI", [*saved, *cotangents, *weights], ())[:2]

    def backward_weights(self, rest: Any, gradients: Arrays) -> Arrays:
        return self._run("BW", rest, gradients)[2]

    def _run(self, name: str, given: Arrays, gradients: Arrays) -> tuple[Arrays, Arrays, Arrays]:
        kernel = self._kernels[name]
        arrays = [*given, *dlpack.call(self._compiled[name], *given, *gradients)]
        results, kept = ([arrays[at] for at in picks] for picks in (kernel.results, kernel.kept))
        return results, kept, arrays[len(arrays) - kernel.accumulators :]


class _HostKernels(JaxKernels):
    """Kernels that run in the driver, with 64-bit types on as in a worker."""

    def forward(self, inputs: Arrays, weights: Arrays, seed: int) -> tuple[Arrays, Any]:
        with single_device(x64=True):
            return super().forward(inputs, weights, seed)
