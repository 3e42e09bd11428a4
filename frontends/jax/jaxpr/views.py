"""Follows an index back from a value to the weights that it is made of.

`scan` over an axis other than the first, a reshape for a scan of scans, or a cast of a whole stack
all stand between a weight and the slice that takes one layer of it. That layer can be computed from
the weight's own layer alone.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from piper.frontends.jax import internals
from piper.frontends.jax.jaxpr.equations import (
    Atom,
    Const,
    Equation,
    Var,
    evaluate,
    slice_ranges,
    value_of,
)
from piper.frontends.jax.jaxpr.unstacking import ELEMENTWISE

SLICES = ("slice", "dynamic_slice", "gather", "split", "unstack")


class Indexed(NamedTuple):
    """An array with one index fixed along some of its axes, which it then lacks."""

    atom: Atom
    pairs: tuple[tuple[int, int], ...] = ()
    """Each of those axes with its index, in order."""

    @staticmethod
    def of(atom: Atom, indices: Mapping[int, int]) -> "Indexed":
        return Indexed(atom, tuple(sorted(indices.items())))

    @property
    def indices(self) -> dict[int, int]:
        return dict(self.pairs)

    @property
    def shape(self) -> tuple[int, ...]:
        return _without(self.atom.aval.shape, self.indices)


class _Step(NamedTuple):
    """How an indexed result follows from indexed operands, up to axes of size 1."""

    operands: list[Indexed]
    function: Callable[..., Any] = lambda array: array
    left: Mapping[int, int] = {}
    """The indices that could not be passed on, and are yet to be taken of the function's result."""


def indexed(array: Any, indices: Mapping[int, int]) -> Any:
    """`array` at these indices, without their axes."""
    ranges = [range(size) for size in array.shape]
    for axis, index in indices.items():
        ranges[axis] = range(index, index + 1)
    return jnp.reshape(_sliced(array, ranges), _without(array.shape, indices))


def _without(items: Sequence[Any], axes: Mapping[int, int]) -> tuple[Any, ...]:
    return tuple(item for axis, item in enumerate(items) if axis not in axes)


def _sliced(array: Any, ranges: Sequence[range]) -> Any:
    if tuple(map(len, ranges)) == array.shape:
        return array
    starts, stops, steps = zip(
        *((each.start, each.stop, each.step) for each in ranges), strict=True
    )
    return lax.slice(array, starts, stops, steps if max(steps) > 1 else None)


def _position(axis: int, removed: Mapping[int, int]) -> int:
    """Where an axis lies once others have been removed."""
    return axis - sum(other < axis for other in removed)


class WeightViews:
    """The values that follow from weights and constants alone, and how each is made."""

    def __init__(self, equations: Sequence[Equation], weights: Iterable[Var]) -> None:
        self.of_weights = set(weights)
        self.constants: set[Var] = set()
        self.makers: dict[Var, Equation] = {}
        self._values: dict[Var, Any] = {}
        self._sources: dict[Indexed, tuple[Indexed, ...]] = {}
        for equation in equations:
            variables = [var for var in equation.variables if var not in self.constants]
            if self.of_weights.issuperset(variables):
                (self.of_weights if variables else self.constants).update(equation.outputs)
                self.makers.update(dict.fromkeys(equation.outputs, equation))
                for var in equation.outputs if variables else ():
                    self.sources(Indexed(var))  # now, so that a long chain is no deep recursion

    def is_view(self, var: Var) -> bool:
        """Whether an index can be followed back through the equation that makes it."""
        return self._step(Indexed(var)) is not None

    def sources(self, wanted: Indexed) -> tuple[Indexed, ...]:
        """The parts of weights, of constants and of other values that are no views, which it needs."""
        if wanted not in self._sources:
            step = self._step(wanted)
            found = (s for each in step.operands for s in self.sources(each)) if step else [wanted]
            self._sources[wanted] = tuple(dict.fromkeys(found))
        return self._sources[wanted]

    def compute(self, wanted: Indexed, arrays: dict[Indexed, Any]) -> Any:
        """`wanted`, within a trace. `arrays` has its sources, and gains what lies between."""
        if wanted not in arrays:
            step = self._step(wanted)
            assert step
            result = step.function(*(self.compute(each, arrays) for each in step.operands))
            passed = {axis: at for axis, at in wanted.pairs if axis not in step.left}
            result = jnp.reshape(result, _without(wanted.atom.aval.shape, passed))
            arrays[wanted] = indexed(
                result, {_position(a, passed): at for a, at in step.left.items()}
            )
        return arrays[wanted]

    def value(self, atom: Atom) -> Any:
        """The value of a constant, such as the counter of an unrolled loop. None for anything else."""
        if isinstance(atom, Var) and atom not in self.constants:
            return None
        pending = [atom] if isinstance(atom, Var) else []
        while pending:
            maker = self.makers[pending[-1]]
            if missing := [var for var in maker.variables if var not in self._values]:
                pending += missing
            elif pending.pop() not in self._values:
                evaluate([maker], self._values)
        return value_of(atom, self._values)

    def ranges(self, equation: Equation, output: Var) -> list[range] | None:
        """What one of the `SLICES` takes along each axis of its operand, if that is known."""
        name, params = equation.name, equation.params
        shape = equation.inputs[0].aval.shape
        ranges = [range(size) for size in shape]
        if name == "slice":
            return slice_ranges(params)
        if name in ("split", "unstack"):
            sizes = params.get("sizes", [1] * len(equation.outputs))
            ends = list(accumulate(map(int, sizes), initial=0))
            number = equation.outputs.index(output)
            ranges[params["axis"]] = range(ends[number], ends[number + 1])
            return ranges
        starts = self._starts(equation)
        for axis, size in enumerate(params["slice_sizes"]):
            if size < shape[axis]:
                if starts is None or not 0 <= starts.get(axis, 0) <= shape[axis] - size:
                    return None
                ranges[axis] = range(starts.get(axis, 0), starts.get(axis, 0) + size)
        return None if starts is None else ranges

    def _starts(self, equation: Equation) -> dict[int, int] | None:
        """Where a dynamic slice starts, or a gather of a single slice."""
        _, *indices = equation.inputs
        if equation.name == "gather" and len(indices[0].aval.shape) != 1:
            return None
        values = list(map(self.value, indices))
        if any(value is None for value in values):
            return None
        if equation.name == "dynamic_slice":
            return dict(enumerate(map(int, values)))
        axes = equation.params["dimension_numbers"].start_index_map
        return dict(zip(axes, np.asarray(values[0]).tolist(), strict=True))

    def _step(self, wanted: Indexed) -> _Step | None:
        var, indices = wanted.atom, wanted.indices
        if isinstance(var, Const) or var not in self.makers:
            return None
        equation = self.makers[var]
        name, params = equation.name, equation.params
        if name == "broadcast_in_dim":
            return _broadcast(equation, indices)
        if var in self.constants:
            return None
        if name in SLICES:
            ranges = self.ranges(equation, var)
            return None if ranges is None else _slice(equation, ranges, indices)
        if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
            return _reshape(equation, indices)
        if name in ELEMENTWISE or name == "name":
            return _elementwise(equation, indices)
        if name == "dot_general" and params["dimension_numbers"][1][0]:
            return _batched_product(equation, indices)
        rules = {"transpose": _transpose, "rev": _reverse, "concatenate": _join, "stack": _join}
        return rules[name](equation, indices) if name in rules else None


def _slice(equation: Equation, ranges: Sequence[range], indices: Mapping[int, int]) -> _Step:
    operand, dropped = equation.inputs[0], ()
    if equation.name == "gather":
        dropped = equation.params["dimension_numbers"].collapsed_slice_dims
    elif equation.name == "unstack":
        dropped = (equation.params["axis"],)  # type: ignore[assignment]
    kept = [axis for axis in range(len(ranges)) if axis not in dropped]
    fixed = {axis: taken[0] for axis, taken in enumerate(ranges) if len(taken) == 1}
    fixed |= {kept[axis]: ranges[kept[axis]][at] for axis, at in indices.items()}
    return _Step([Indexed.of(operand, fixed)], lambda x: _sliced(x, _without(ranges, fixed)))


def _transpose(equation: Equation, indices: Mapping[int, int]) -> _Step:
    order, [operand] = equation.params["permutation"], equation.inputs
    fixed = {order[axis]: at for axis, at in indices.items()}
    kept = _without(order, indices)
    long = [axis for axis in kept if operand.aval.shape[axis] > 1]
    if long == sorted(long):
        return _Step([Indexed.of(operand, fixed)])
    moved = [_position(axis, fixed) for axis in kept]
    return _Step([Indexed.of(operand, fixed)], lambda x: lax.transpose(x, moved))


def _reverse(equation: Equation, indices: Mapping[int, int]) -> _Step:
    axes, [operand] = equation.params["dimensions"], equation.inputs
    fixed = {a: operand.aval.shape[a] - 1 - at if a in axes else at for a, at in indices.items()}
    others = [_position(axis, fixed) for axis in axes if axis not in fixed]
    return _Step([Indexed.of(operand, fixed)], lambda x: lax.rev(x, others) if others else x)


def _reshape(equation: Equation, indices: Mapping[int, int]) -> _Step:
    """Indices pass where they fix all the axes that a group of the operand's has become."""
    [operand], [result] = equation.inputs, equation.outputs
    old, new = operand.aval.shape, result.aval.shape
    fixed, left = dict[int, int](), {axis: at for axis, at in indices.items() if new[axis] > 1}
    for before, after in _groups(old, new):
        if all(axis in left for axis in after):
            flat = np.ravel_multi_index([left.pop(a) for a in after], [new[a] for a in after])
            fixed.update(
                zip(before, map(int, np.unravel_index(flat, [old[a] for a in before])), strict=True)
            )
    return _Step([Indexed.of(operand, fixed)], left=left)


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes of two shapes that have the same elements, without axes of size 1."""
    before, after = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (old, new))
    while before and after and 0 not in old:
        ours, theirs = [before.pop(0)], [after.pop(0)]
        while gap := math.prod(old[a] for a in ours) - math.prod(new[a] for a in theirs):
            (ours if gap < 0 else theirs).append((before if gap < 0 else after).pop(0))
        yield ours, theirs


def _spread(operand: Atom, axes: Sequence[int], indices: Mapping[int, int]) -> Indexed:
    """An operand whose axes lie along these of the result's, and are repeated if their size is 1."""
    sizes = operand.aval.shape
    fixed = {
        own: min(indices[axis], sizes[own] - 1) for own, axis in enumerate(axes) if axis in indices
    }
    return Indexed.of(operand, fixed)


def _broadcast(equation: Equation, indices: Mapping[int, int]) -> _Step:
    axes = equation.params["broadcast_dimensions"]
    shape = _without(equation.params["shape"], indices)
    operand = _spread(equation.inputs[0], axes, indices)
    moved = [_position(axis, indices) for axis in axes if axis not in indices]
    if math.prod(shape) == math.prod(operand.shape) and moved == sorted(moved):
        return _Step([operand])
    return _Step([operand], lambda x: lax.broadcast_in_dim(x, shape, moved))


def _elementwise(equation: Equation, indices: Mapping[int, int]) -> _Step:
    operands = [_spread(atom, range(len(atom.aval.shape)), indices) for atom in equation.inputs]
    return _Step(operands, lambda *arrays: internals.bind(equation.traced, arrays)[0])


def _join(equation: Equation, indices: Mapping[int, int]) -> _Step:
    """For `concatenate` and `stack`. An index along their axis picks one operand."""
    is_new = equation.name == "stack"
    along = equation.params["axis" if is_new else "dimension"]
    fixed = {a - (is_new and a > along): at for a, at in indices.items() if a != along}
    if along not in indices:
        join: Any = jnp.stack if is_new else jnp.concatenate
        operands = [Indexed.of(atom, fixed) for atom in equation.inputs]
        return _Step(operands, lambda *arrays: join(arrays, _position(along, indices)))
    if is_new:
        return _Step([Indexed.of(equation.inputs[indices[along]], fixed)])
    starts = list(accumulate((atom.aval.shape[along] for atom in equation.inputs), initial=0))
    number = int(np.searchsorted(starts, indices[along], "right")) - 1
    fixed[along] = indices[along] - starts[number]
    return _Step([Indexed.of(equation.inputs[number], fixed)])


def _batched_product(equation: Equation, indices: Mapping[int, int]) -> _Step:
    """Indices pass along the batch axes, as where each layer's adapter is merged into its matrix."""
    summed, batch = equation.params["dimension_numbers"]
    fixed = [{axes[a]: at for a, at in indices.items() if a < len(axes)} for axes in batch]
    numbers = tuple(
        tuple(
            tuple(_position(axis, own) for axis in axes if axis not in own)
            for axes, own in zip(kind, fixed, strict=True)
        )
        for kind in (summed, batch)
    )
    product = internals.with_params(
        equation.traced, equation.params | {"dimension_numbers": numbers}
    )
    return _Step(
        list(map(Indexed.of, equation.inputs, fixed)),
        lambda *arrays: internals.bind(product, arrays)[0],
        {axis: at for axis, at in indices.items() if axis >= len(batch[0])},
    )
