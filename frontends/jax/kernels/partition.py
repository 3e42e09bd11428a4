"""Splits a region's joint equations by reachability into F, BI and BW, and the last two fused."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from piper.frontends.jax import internals
from piper.frontends.jax.jaxpr.equations import (
    Atom,
    Equation,
    Var,
    array_of,
    evaluate,
    needed,
    plain,
    struct_of,
    value_of,
)
from piper.frontends.jax.jaxpr.export import Shipped
from piper.ir.op_lists import Allocation, Kind, Operator, OpList
from piper.ir.regions import Footprint, OpCounts

_FREE = ("broadcast_in_dim", "copy", "iota", "reshape", "squeeze", "transpose")
"""These do no arithmetic, and are made again wherever they are needed rather than kept."""
_COSTLY = (
    "cos", "div", "erf", "erf_inv", "expm1", "log", "log1p", "logistic", "pow", "rsqrt", "sin",
    "sqrt", "tanh",
)  # fmt: skip
_UNFUSED = ("cond", "cumsum", "scan", "scatter", "scatter-add", "sort", "top_k", "while")


@dataclass(frozen=True)
class Kernel:
    """The function takes (given, accumulators) and returns (new arrays, accumulators).

    `results` and `kept` pick from given + new arrays: what passes through XLA unchanged is copied.
    """

    function: Shipped
    given: int
    accumulators: int
    results: tuple[int, ...]
    kept: tuple[int, ...]

    def jitted(self) -> Any:
        """Accumulators are donated, so sums are in place."""
        donated = tuple(range(self.given, self.given + self.accumulators))
        return jax.jit(self.function.call, donate_argnums=donated)


@dataclass
class Partition:
    equations: list[Equation]
    inputs: list[Var]
    weights: list[Var]
    cotangents: list[Var]
    outputs: list[Atom]
    input_gradients: list[Atom]
    weight_gradients: list[Atom]
    keeps_matmuls: bool = False

    def __post_init__(self) -> None:
        self.remade: dict[Atom, Equation] = {}
        of_weights: set[Var] = set(self.weights)
        for equation in self.equations:
            cast = equation.name == "convert_element_type" and of_weights.issuperset(
                equation.variables
            )
            if cast or equation.name in _FREE:
                self.remade[equation.outputs[0]] = equation
                if of_weights.issuperset(equation.variables):
                    of_weights.add(equation.outputs[0])

        self.body: dict[str, list[Equation]] = {}
        made: set[Atom] = set()
        wanted = {"F": self.outputs, "BI": self.input_gradients, "BW": self.weight_gradients}
        for name, results in wanted.items():
            self.body[name] = needed(self.equations, results, made)
            sparing = name == "F" and self.keeps_matmuls
            kept = (each for each in self.body[name] if not sparing or _flops(each.traced))
            made.update(var for each in kept for var in each.outputs if var not in self.remade)
        backward = {*self.body["BI"], *self.body["BW"]}
        self.body["B"] = [equation for equation in self.equations if equation in backward]
        needs = self._needs(self.body["B"], self.input_gradients + self.weight_gradients)
        self.saved = [var for var in needs if var not in self.cotangents]
        self.rest = self._needs(self.body["BW"], self.weight_gradients)

    def _needs(self, body: Sequence[Equation], results: Sequence[Atom]) -> list[Var]:
        at_hand = {var for equation in body for var in equation.outputs}.union(self.weights)
        used = dict.fromkeys([*(atom for equation in body for atom in equation.inputs), *results])
        return [atom for atom in used if isinstance(atom, Var) and atom not in at_hand]

    def footprint(self) -> Footprint:
        forward, inputs, weights = (effort(self.body[name]) for name in ("F", "BI", "BW"))
        held = _bytes(self.saved), _bytes(self.rest)
        return Footprint(forward, inputs, weights, *held, self._listing())

    def _listing(self) -> OpList:
        numbers: dict[Atom, int] = {}
        blocks: list[Allocation] = []

        def of(atoms: Iterable[Atom]) -> tuple[int, ...]:
            for atom in (atoms := list(atoms)):
                if numbers.setdefault(atom, len(blocks)) == len(blocks):
                    array = array_of(atom.aval)
                    blocks.append(Allocation(array.size, array.itemsize))
            return tuple(numbers[atom] for atom in atoms)

        views = {each for each in self.equations if _kind(each) == "view"}
        for equation in filter(views.__contains__, self.equations):
            [numbers[equation.outputs[0]]] = of(equation.inputs[:1])

        def operators(name: str) -> Iterator[Operator]:
            added = self.weight_gradients if name in ("B", "BW") else []
            for each in self.body[name]:
                reads = of(each.variables)
                if each in views:
                    yield Operator("view", reads, ())
                else:
                    yield _operator(each, reads, of(each.outputs))
                for gradient in (var for var in each.outputs if var in added):
                    yield Operator("pointwise", of([gradient]), (), 3 * _bytes([gradient]))

        passes = {name: tuple(operators(name)) for name in self.body}
        constants = (a for each in views for a in each.inputs if not isinstance(a, Var))
        inputs, weights = of(self.inputs), frozenset(of([*self.weights, *constants]))
        sides = of(self.outputs), of(self.cotangents), of(self.input_gradients)
        return OpList(tuple(blocks), passes, inputs, weights, *sides, compiled=True)

    def kernel(self, name: str) -> Kernel:
        backward = [*self.saved, *self.cotangents]
        read = {*self.weight_gradients, *(atom for each in self.body["BW"] for atom in each.inputs)}
        rest = [*self.rest, *(weight for weight in self.weights if weight in read)]
        given, results, kept = {
            "F": (self.inputs, self.outputs, self.saved),
            "B": (backward, self.input_gradients, []),
            "BI": (backward, self.input_gradients, rest),
            "BW": (rest, [], []),
        }[name]
        gradients = self.weight_gradients if name in ("B", "BW") else []
        variables = [*given, *(self.weights if name != "BW" else ())]
        # A weight is copied if it is a result, as its memory will be used again.
        new = [atom for atom in results if atom not in given]
        new = list(dict.fromkeys([*new, *(atom for atom in kept if atom not in variables)]))

        def function(*arrays: Any) -> list[Any]:
            values = dict(zip(variables, arrays, strict=False))
            evaluate(self.body[name], values)
            totals = zip(arrays[len(variables) :], gradients, strict=True)
            return [
                *(jnp.asarray(plain(value_of(atom, values))) for atom in new),
                *(total + value_of(gradient, values) for total, gradient in totals),
            ]

        positions = {atom: position for position, atom in enumerate([*variables, *new])}
        return Kernel(
            Shipped(function, [*(each.aval for each in variables), *map(_accumulator, gradients)]),
            len(variables),
            len(gradients),
            tuple(positions[atom] for atom in results),
            tuple(positions[atom] for atom in kept),
        )


def _accumulator(gradient: Atom) -> Any:
    return struct_of(array_of(gradient.aval).accumulator)


def _bytes(atoms: Iterable[Atom]) -> int:
    return sum(array_of(atom.aval).nbytes for atom in atoms)


def effort(equations: Iterable[Equation]) -> OpCounts:
    total = OpCounts()
    for equation in equations:
        if equation.name not in _FREE:
            moved = _bytes([*equation.inputs, *equation.outputs])
            # XLA fuses most other operations with their neighbours.
            flops = _flops(equation.traced)
            total += OpCounts(flops, moved if flops else moved // 4, 1)
    return total


def _flops(traced: Any) -> int:
    name = traced.primitive.name
    size = math.prod(traced.outvars[0].aval.shape) if traced.outvars else 0
    if name == "dot_general":
        (contracted, _), _ = traced.params["dimension_numbers"]
        return int(2 * size * math.prod(traced.invars[0].aval.shape[axis] for axis in contracted))
    if name == "conv_general_dilated":
        kernel = traced.invars[1].aval.shape
        features = kernel[traced.params["dimension_numbers"].rhs_spec[0]]
        return int(2 * size * math.prod(kernel) // features)
    inner = sum(_flops(each) for jaxpr in internals.inner_jaxprs(traced) for each in jaxpr.eqns)
    return inner * (internals.scan(traced).length if name == "scan" else 1)


def _kind(equation: Equation) -> Kind:
    name = equation.name
    if name in ("copy", "reshape", "squeeze", "stop_gradient"):
        return "view"
    if name == "transpose" and len(equation.params["permutation"]) == 2:
        return "view"  # a matmul takes either order
    if name in ("dot_general", "conv_general_dilated"):
        return "matmul"
    if name.startswith(("reduce", "arg")):
        return "reduction"
    if name in _UNFUSED or _flops(equation.traced):
        return "other"
    return "softmax" if name == "exp" else "costly" if name in _COSTLY else "pointwise"


def _operator(equation: Equation, reads: tuple[int, ...], writes: tuple[int, ...]) -> Operator:
    kind, moved = _kind(equation), _bytes({*equation.variables, *equation.outputs})
    if equation.name == "gather":  # it reads only what it returns
        kind, moved = "other", 2 * _bytes(equation.outputs)
    if not (flops := _flops(equation.traced)):
        return Operator(kind, reads, writes, moved)
    arrays = [array_of(atom.aval) for atom in equation.inputs]
    dtype, shape = max(arrays, key=lambda array: array.size).dtype, None
    if dtype == "float32" and "HIGHEST" not in str(equation.params.get("precision")):
        dtype = "tfloat32"  # XLA's default on a GPU
    if equation.name == "dot_general":
        (contracted, _), (batch, _) = equation.params["dimension_numbers"]
        matrices, depth = (
            math.prod(arrays[0].shape[a] for a in own) for own in (batch, contracted)
        )
        rows, columns = (array.size // max(1, matrices * depth) for array in arrays)
        shape = matrices, rows, columns
    return Operator(kind, reads, writes, moved, flops, dtype, shape)
