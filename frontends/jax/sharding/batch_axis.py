"""Describes JAX's equations as the steps through which the batch's axis is followed."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from piper.frontends.batch_axis.steps import (
    Body,
    Branches,
    Cotangent,
    CustomBackward,
    Grouped,
    Loop,
    RowProgram,
)
from piper.frontends.experts import ExpertLayer
from piper.frontends.jax import context, internals
from piper.frontends.jax.jaxpr.equations import (
    Atom,
    Const,
    Equation,
    Inliner,
    Var,
    is_inexact,
    is_key,
    line_of,
)
from piper.frontends.jax.sharding import primitives
from piper.frontends.tape import Operation


def describe(operation: Operation, program: RowProgram) -> None:
    """Adds an operation's steps to `program`."""
    equation = operation.payload
    if isinstance(equation, ExpertLayer):
        program.add(Grouped(), operation.inputs, operation.outputs)
        return
    values = dict(zip(equation.variables, operation.inputs, strict=True))
    values |= dict(zip(equation.outputs, operation.outputs, strict=True))
    # The tape has a key by its bits, which take an axis more.
    program.shapes.update({value: tuple(var.aval.shape) for var, value in values.items()})
    _Writer(program, values).equation(equation)


class _Writer:
    """Writes equations as steps, opening those that hold others."""

    def __init__(self, program: RowProgram, values: dict[Var, int]) -> None:
        self._program, self._values = program, values

    def _value(self, atom: Atom) -> int:
        if isinstance(atom, Const):
            if is_key(atom.aval):
                bits = np.asarray(jax.random.key_data(atom.value))
                return self._program.literal(bits.astype(np.uint64).sum(-1) + 1)
            return self._program.literal(np.asarray(atom.value, atom.aval.dtype))
        if atom not in self._values:
            self._values[atom] = self._program.value(atom.aval.shape)
        return self._values[atom]

    def equation(self, equation: Equation) -> None:
        program, name = self._program, equation.name
        if name in internals.CHECKPOINTS or internals.library_function(equation.traced):
            self._inline(equation, list(map(self._value, equation.outputs)))
            return
        if name in internals.CUSTOM_RULES:
            self._custom(equation)
            return
        inputs, outputs = (
            list(map(self._value, atoms)) for atoms in (equation.inputs, equation.outputs)
        )
        if name == "scan":
            scan = internals.scan(equation.traced)
            body = self._body(internals.body(equation.traced))
            program.add(Loop(body, scan.constants, scan.carried), inputs, outputs, scan.length)
        elif equation.traced.primitive is internals.GROUPS:
            program.add(Grouped(), inputs, outputs)
        elif name == "while":
            program.add(self._while(equation), inputs, outputs)
        elif name == "cond":
            bodies = tuple(map(self._body, internals.branches(equation.traced)))
            program.add(Branches(bodies), inputs, outputs)
        else:
            primitives.describe(equation, inputs, outputs, program)

    def _write(self, inliner: Inliner, results: Sequence[Atom], outputs: Sequence[int]) -> None:
        """Adds the inliner's equations, and copies of their `results`."""
        program = self._program
        outside, program.operation = (program.name, program.source, program.operation), None
        for inner in inliner.equations:
            program.name, program.source = inner.name, line_of(inner.site)
            self.equation(inner)
        program.name, program.source, _ = outside
        for result, output in zip(results, outputs, strict=True):
            program.copy(self._value(result), output)
        program.operation = outside[2]

    def _inline(self, wrapper: Equation, outputs: Sequence[int]) -> None:
        inliner = Inliner()
        with inliner.at(wrapper.site if wrapper.name in internals.CUSTOM_RULES else None):
            results = inliner.jaxpr(internals.body(wrapper.traced), wrapper.inputs)
        self._write(inliner, results, outputs)

    def _body(self, jaxpr: Any, given: Sequence[Var] | None = None) -> Body:
        given = [Var(var.aval) for var in jaxpr.jaxpr.invars] if given is None else given
        inliner = Inliner()
        results = inliner.jaxpr(jaxpr, given)
        outputs = [self._program.value(each.aval.shape) for each in results]
        with self._program.nested() as steps:
            self._write(inliner, results, outputs)
        return Body(steps, list(map(self._value, given)), outputs)

    def _while(self, loop: Equation) -> Loop:
        """The rule for a while loop, whose body and condition both take all of its inputs."""
        body, skipped = internals.while_body(loop.traced)
        given = [Var(atom.aval) for atom in loop.inputs]
        constants, every = len(given) - len(loop.outputs), list(map(self._value, given))
        turn = self._body(body, given[skipped:])
        test = self._body(loop.params["cond_jaxpr"], [*given[:skipped], *given[constants:]])
        turn, test = (Body(each.steps, every, each.outputs) for each in (turn, test))
        return Loop(turn, constants, len(loop.outputs), test)

    def _custom(self, wrapper: Equation) -> None:
        """Adds a function with a derivative of the user's own, and its backward pass."""
        program = self._program
        results = [Var(var.aval) for var in wrapper.outputs]
        self._inline(wrapper, list(map(self._value, results)))
        differentiable = [var for var in results if is_inexact(var.aval)]
        cotangents = [Var(var.aval) for var in differentiable]
        for result, cotangent in zip(differentiable, cotangents, strict=True):
            program.add(Cotangent(), [self._value(result)], [self._value(cotangent)])
        first = wrapper.params.get("num_consts", 0)
        varied = [
            position
            for position, atom in enumerate(wrapper.inputs)
            if position >= first
            and isinstance(atom, Var)
            and is_inexact(atom.aval)
            and self._is_learned(atom)
        ]

        def backward(*arrays: Any) -> Any:
            given = dict(enumerate(arrays[: len(wrapper.inputs)]))

            def forward(*varying: Any) -> Any:
                operands = (given | dict(zip(varied, varying, strict=True))).values()
                return [x for x in internals.bind(wrapper.traced, list(operands)) if is_inexact(x)]

            with context.differentiating():
                return jax.vjp(forward, *(given[at] for at in varied))[1](
                    list(arrays[len(given) :])
                )

        inliner = Inliner((*internals.CALLS, *internals.CUSTOM_RULES))
        with inliner.at(wrapper.site):
            gradient_atoms = inliner.call(backward, *wrapper.inputs, *cotangents) if varied else []
        gradients = [program.value(each.aval.shape) for each in gradient_atoms]
        self._write(inliner, gradient_atoms, gradients)
        given = [self._value(wrapper.inputs[at]) for at in varied]
        inputs = [*given, *gradients, *map(self._value, results)]
        program.add(CustomBackward(len(given)), inputs, map(self._value, wrapper.outputs))

    def _is_learned(self, var: Var) -> bool:
        """Whether `var` may depend on a trained weight. Inside another function, any value may."""
        return self._values.get(var, -1) < 0 or self._values[var] in self._program.learned
