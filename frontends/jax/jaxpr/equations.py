"""Jaxprs as one flat list of equations, which can be sliced, hashed and evaluated again."""

import hashlib
import os
import traceback
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np

from piper.frontends.jax import internals, mesh_internals
from piper.frontends.util.source_lines import model_line
from piper.ir.regions import Array
from piper.ir.tags import Tags

_JAX = os.path.join(os.path.dirname(jax.__file__), "")
_SITE = os.path.dirname(os.path.dirname(jax.__file__))
LIBRARIES = tuple(os.path.join(_SITE, name, "") for name in ("jax", "flax", "equinox", "optax"))
RESHAPES = ("copy", "reshape", "squeeze")
"""The primitives that keep their operand's elements, in their order."""


def is_key(like: Any) -> bool:
    return bool(jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key))


def is_inexact(like: Any) -> bool:
    return bool(jax.dtypes.issubdtype(like.dtype, np.inexact))


def plain(value: Any) -> Any:
    """`value`, or its bits if it is a random key, as which it leaves a kernel."""
    return jax.random.key_data(value) if is_key(jax.typeof(value)) else value


def typed(value: Any, like: Any) -> Any:
    """The reverse of `plain`, for a value that should be `like` a key."""
    bits = is_key(like) and not is_key(jax.typeof(value))
    return internals.wrap_key(value, like.dtype) if bits else value


def struct(like: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, like.dtype)


def struct_of(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, jax.numpy.dtype(array.dtype))


def plain_struct(like: Any) -> jax.ShapeDtypeStruct:
    return struct(jax.eval_shape(plain, struct(like)) if is_key(like) else like)


def array_of(like: Any) -> Array:
    return _array(tuple(like.shape), like.dtype)


@lru_cache(maxsize=1024)
def _array(shape: tuple[int, ...], dtype: Any) -> Array:
    like = plain_struct(jax.ShapeDtypeStruct(shape, dtype))
    return Array(tuple(like.shape), like.dtype.name, like.dtype.itemsize)


@dataclass(eq=False)
class Var:
    """A variable of a flat list of equations. `aval` has its shape and type."""

    aval: Any


@dataclass(eq=False)
class Const:
    """A constant operand: a literal, or an array that the function closes over."""

    aval: Any
    value: Any

    @cached_property
    def digest(self) -> str:
        return _digest(self.value)


Atom = Var | Const


@dataclass(eq=False)
class Equation:
    """One application of a primitive, with its tags."""

    traced: Any
    """The jaxpr's own equation, for its primitive and parameters."""
    inputs: list[Atom]
    outputs: list[Var]
    tags: Tags
    site: Any
    """The jaxpr equation whose traceback says where the user's code asked for it."""
    checkpoint: Any = None
    """The opened `jax.checkpoint` that it was in: one object for each call, with a `policy`."""

    @property
    def name(self) -> str:
        return str(self.traced.primitive.name)

    @property
    def params(self) -> dict[str, Any]:
        return self.traced.params  # type: ignore[no-any-return]

    @property
    def variables(self) -> list[Var]:
        return [atom for atom in self.inputs if isinstance(atom, Var)]


def line_of(traced: Any) -> str:
    return model_line(((file, line) for file, line, _ in internals.frames(traced)), LIBRARIES)


def calling_line() -> str:
    """The line of the user's code that is running now."""
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return model_line(frames, LIBRARIES)


def calls_jax_function(traced: Any) -> bool:
    """Whether the function that a call wraps is one of JAX's own."""
    return internals.defined_in(traced).startswith(_JAX)


def slice_ranges(params: Mapping[str, Any]) -> list[range]:
    """What a `slice` with these parameters takes of each axis."""
    strides = params["strides"] or [1] * len(params["start_indices"])
    return list(map(range, params["start_indices"], params["limit_indices"], strides))


def nested_equations(traced: Any) -> Iterator[Any]:
    for jaxpr in internals.inner_jaxprs(traced):
        for inner in jaxpr.eqns:
            yield inner
            yield from nested_equations(inner)


class Inliner:
    """Collects equations, and opens the calls of the primitives in `opened`."""

    def __init__(self, opened: Container[str] = internals.CALLS) -> None:
        self.equations: list[Equation] = []
        self.tags = Tags()
        self.checkpoint: Any = None
        self.site: Any = None
        self._opened = opened
        self._constants: dict[int, Const] = {}

    def call(self, function: Callable[..., Any], *arguments: Atom) -> list[Atom]:
        """Traces `function`, and returns the leaves of its result."""
        with mesh_internals.without_mesh():
            jaxpr = jax.make_jaxpr(function)(*(struct(a.aval) for a in arguments))
        return self.jaxpr(jaxpr, arguments)

    def jaxpr(self, jaxpr: Any, arguments: Sequence[Atom]) -> list[Atom]:
        consts = jaxpr.consts if isinstance(jaxpr, internals.ClosedJaxpr) else ()
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        atoms: dict[Any, Atom] = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, consts, strict=True):
            atoms[var] = self._constants.setdefault(id(value), Const(var.aval, value))

        def read(atom: Any) -> Atom:
            return (
                Const(atom.aval, atom.val) if isinstance(atom, internals.Literal) else atoms[atom]
            )

        for traced in jaxpr.eqns:
            results = self.equation(traced, [read(atom) for atom in traced.invars])
            atoms.update(zip(traced.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def equation(self, traced: Any, operands: list[Atom]) -> Sequence[Atom]:
        if traced.primitive is internals.MARKER:
            return []
        if self.opens(traced):
            # A function of jax.numpy is traced once, and so remembers only its first caller.
            with self.at(traced if calls_jax_function(traced) else None):
                return self.jaxpr(internals.body(traced), operands)
        outputs = [Var(var.aval) for var in traced.outvars]
        site = self.site or traced
        self.equations.append(Equation(traced, operands, outputs, self.tags, site, self.checkpoint))
        return outputs

    def opens(self, traced: Any) -> bool:
        return traced.primitive.name in self._opened

    def variable(self, atom: Atom) -> Var:
        """`atom`, or for a constant a variable that holds it."""
        copy = atom if isinstance(atom, Var) else self.call(jax.numpy.copy, atom)[0]
        assert isinstance(copy, Var)
        return copy

    def unrolled(self, traced: Any, operands: Sequence[Atom]) -> list[Atom]:
        """Collects the turns of a scan one after another, and returns its results."""
        scan = internals.scan(traced)
        first_sliced = scan.constants + scan.carried
        constants, carried = operands[: scan.constants], operands[scan.constants : first_sliced]
        by_turn: dict[int, list[Atom]] = {}
        for turn in sorted(range(scan.length), reverse=scan.reverse):
            slices = self.slices(turn, operands[first_sliced:])
            results = self.jaxpr(internals.body(traced), [*constants, *carried, *slices])
            carried, by_turn[turn] = results[: scan.carried], results[scan.carried :]
        columns = zip(*(by_turn[turn] for turn in range(scan.length)), strict=True)
        stacked = (self.call(lambda *rows: jax.numpy.stack(rows), *column)[0] for column in columns)
        return [*carried, *stacked]

    def slices(self, turn: int, stacks: Sequence[Atom]) -> list[Atom]:
        """What one turn of a scan takes of the arrays that it runs over."""
        return self.call(
            lambda *arrays: [jax.lax.index_in_dim(x, turn, keepdims=False) for x in arrays], *stacks
        )

    @contextmanager
    def at(self, traced: Any) -> Iterator[None]:
        """Attributes the equations that are collected inside the block to `traced`."""
        outside, self.site = self.site, self.site or traced
        yield
        self.site = outside


def written(
    like: Equation, output: Var, function: Callable[..., Any], operands: Sequence[Atom]
) -> list[Equation]:
    """The equations of `output = function(*operands)`, with the tags and the line of `like`."""
    inliner = Inliner()
    inliner.tags, inliner.checkpoint, inliner.site = like.tags, like.checkpoint, like.site
    [result] = inliner.call(function, *operands)
    if len(operands) == 1 and all(each.name in RESHAPES for each in inliner.equations):
        inliner.equations.clear()
        [result] = inliner.call(lambda x: jax.numpy.reshape(x, output.aval.shape), *operands)
    if not inliner.equations or inliner.equations[-1].outputs != [result]:
        inliner.call(jax.numpy.copy, result)
    *first, last = inliner.equations
    return [*first, replace(last, outputs=[output])]


def with_first_readers(
    equations: Iterable[Equation], floating: Container[Equation], results: Sequence[Atom]
) -> list[Equation]:
    """Moves each of the `floating` equations, which have one output, to its first reader and its tags."""
    ordered: list[Equation] = []
    waiting: dict[Atom, Equation] = {}

    def emit(equation: Equation) -> None:
        for atom in equation.inputs:
            if maker := waiting.pop(atom, None):
                maker.tags, maker.checkpoint = equation.tags, equation.checkpoint
                emit(maker)
        ordered.append(equation)

    for equation in equations:
        if equation in floating and equation.outputs[0] not in results:
            waiting[equation.outputs[0]] = equation
        else:
            emit(equation)
    return ordered


def renumbered(equations: list[Equation]) -> list[Equation]:
    """Lets each tag count, from 0, only the scopes that these equations are in."""
    numbers: dict[str, dict[Any, int]] = defaultdict(dict)
    for equation in equations:
        tags = equation.tags.items()
        equation.tags = Tags({t: numbers[t].setdefault(v, len(numbers[t])) for t, v in tags})
    return equations


def value_of(atom: Atom, values: dict[Var, Any]) -> Any:
    return atom.value if isinstance(atom, Const) else typed(values[atom], atom.aval)


def evaluate(equations: Iterable[Equation], values: dict[Var, Any]) -> None:
    """Adds the equations' results to `values`."""
    for equation in equations:
        operands = [value_of(atom, values) for atom in equation.inputs]
        with internals.at_line_of(equation.site):
            results = internals.bind(equation.traced, operands)
        values.update(zip(equation.outputs, results, strict=True))


def fingerprint(
    equations: Sequence[Equation], inputs: Sequence[Atom], outputs: Sequence[Atom]
) -> str:
    """A digest that is equal for lists that compute the same.

    They must not be differentiated again: the rules for that are Python functions, which are left out.
    """
    numbers: dict[Var, int] = {}

    def name(atom: Atom) -> str:
        identity = (
            atom.digest if isinstance(atom, Const) else numbers.setdefault(atom, len(numbers))
        )
        return f"{identity}:{atom.aval.dtype}{atom.aval.shape}"

    def parameter(value: Any) -> str:
        if isinstance(value, internals.Jaxpr | internals.ClosedJaxpr):
            return jaxpr_fingerprint(value)
        if isinstance(value, tuple | list):
            return f"({','.join(map(parameter, value))})"
        if isinstance(value, np.ndarray | jax.Array):
            return _digest(value)
        return (
            "" if " at 0x" in repr(value) or "WrappedFun" in type(value).__name__ else repr(value)
        )

    parts = list(map(name, inputs))
    for equation in equations:
        parts += [equation.name, *(f"{key}={parameter(v)}" for key, v in equation.params.items())]
        parts += map(name, (*equation.inputs, *equation.outputs))
    return hashlib.sha1(" ".join([*parts, *map(name, outputs)]).encode()).hexdigest()


def jaxpr_fingerprint(jaxpr: Any) -> str:
    """The `fingerprint` of a jaxpr, open or closed."""
    inliner, inputs = Inliner(), [Var(var.aval) for var in getattr(jaxpr, "jaxpr", jaxpr).invars]
    results = inliner.jaxpr(jaxpr, inputs)
    return fingerprint(inliner.equations, inputs, results)


def _digest(value: Any) -> str:
    return hashlib.sha1(np.asarray(plain(value)).tobytes()).hexdigest()
