"""A leaf that stacks several layers' weights becomes one weight for each, so that stages can part.

Such a weight is a *row* of the stack. Whichever axis the layers lie along, it has the shape `[1, *others]`.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from piper.frontends.jax import internals
from piper.frontends.jax.jaxpr.equations import (
    RESHAPES,
    Atom,
    Equation,
    Var,
    line_of,
    with_first_readers,
    written,
)
from piper.frontends.jax.jaxpr.views import SLICES, Indexed, WeightViews, indexed
from piper.frontends.util.slicing import ancestors
from piper.ir.regions import Undivided
from piper.ir.tags import Tags

_LONGEST_OPENED = 64


def row_name(name: str, row: int) -> str:
    return f"{name}[{row}]"


def row_shape(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    return (1, *shape[:axis], *shape[axis + 1 :])


def stack_of(rows: Sequence[Any], axis: int) -> Any:
    """The leaf that has these rows along `axis`."""
    return jnp.moveaxis(jnp.concatenate(rows), 0, axis)


class _Use(NamedTuple):
    """An equation that computes with a leaf, or with the part of it that has these indices."""

    indices: Mapping[int, int]
    equation: Equation | None
    """None if the function returns it."""

    @property
    def tags(self) -> Tags:
        return self.equation.tags if self.equation else Tags()


class Stacks:
    """Finds the leaves that are used only one row at a time, and rewrites those uses."""

    def __init__(
        self, equations: Sequence[Equation], results: Sequence[Var], leaves: Collection[Var]
    ) -> None:
        self._equations, self._results = equations, results
        self._views = views = WeightViews(equations, leaves)
        self._uses: dict[Atom, list[_Use]] = {leaf: [] for leaf in leaves}
        computing = (each for each in equations if not all(map(views.is_view, each.outputs)))
        for equation, variables in [
            *((each, each.variables) for each in computing),
            (None, results),
        ]:
            for var in filter(views.of_weights.__contains__, variables):
                for source in views.sources(Indexed(var)):
                    self._uses.get(source.atom, []).append(_Use(source.indices, equation))
        found = ((leaf, _layer_axis(self._uses[leaf], len(leaf.aval.shape))) for leaf in leaves)
        self.axes = {leaf: axis for leaf, axis in found if axis is not None}
        """The stacks, each with the axis of its layers."""

    def wrappers(self) -> Iterator[tuple[Any, Atom]]:
        """The scans and checkpoints that may hide which row they take, each with the leaf."""
        for leaf, uses in self._uses.items():
            if leaf not in self.axes and len({use.tags for use in uses}) > 1:
                for equation in filter(None, (use.equation for use in uses)):
                    is_short = (
                        equation.name == "scan" and equation.params["length"] <= _LONGEST_OPENED
                    )
                    if is_short or equation.name in internals.CHECKPOINTS:
                        yield equation.traced, leaf

    def split(self, axes: Mapping[Var, int]) -> tuple[list[Equation], dict[Var, list[Var]]]:
        """The equations, with these leaves' rows in their place, and those rows.

        What reads one of them whole, as a function for evaluation may, gets its rows joined.
        """
        rows = {
            leaf: [
                Var(jax.ShapeDtypeStruct(row_shape(leaf.aval.shape, axis), leaf.aval.dtype))
                for _ in range(leaf.aval.shape[axis])
            ]
            for leaf, axis in axes.items()
        }

        def locate(source: Indexed) -> Indexed:
            """The same elements, in a row if they lie in one."""
            leaf, indices = source.atom, source.indices
            if isinstance(leaf, Var) and leaf in axes and axes[leaf] in indices:
                row = rows[leaf][indices.pop(axes[leaf])]
                return Indexed.of(
                    row, {0: 0} | {a + (a < axes[leaf]): at for a, at in indices.items()}
                )
            return source

        def read(atom: Atom) -> set[Atom]:
            return {locate(source).atom for source in self._views.sources(Indexed(atom))}

        equations: list[Equation] = []
        of_rows: dict[Atom, Equation] = {}
        for equation in self._equations:
            is_slice = equation.name in SLICES and all(map(self._views.is_view, equation.outputs))
            if is_slice and any(read(var) != read(equation.inputs[0]) for var in equation.outputs):
                for var in equation.outputs:
                    new = self._from_rows(equation, var, locate)
                    of_rows.update({each.outputs[0]: each for each in new})
                    equations += new
            else:
                if equation.name in RESHAPES and equation.inputs[0] in of_rows:
                    of_rows[equation.outputs[0]] = equation
                equations.append(equation)
        # A layer may be taken out of its stack long before it is used.
        live = ancestors(equations, self._results)
        equations = with_first_readers(live, set(of_rows.values()), self._results)
        read_whole = {*self._results, *(var for each in equations for var in each.variables)}
        for leaf in filter(read_whole.__contains__, axes):
            first = next((at for at, each in enumerate(equations) if leaf in each.inputs), -1)
            equations[first:first] = written(
                equations[first],
                leaf,
                lambda *all_, leaf=leaf: stack_of(all_, axes[leaf]),
                rows[leaf],
            )
        return equations, rows

    def _from_rows(
        self, like: Equation, output: Var, locate: Callable[[Indexed], Indexed]
    ) -> list[Equation]:
        """Equations that compute a slice's `output` from only the rows that it needs."""
        sources = self._views.sources(Indexed(output))
        located = list(map(locate, sources))

        def function(*arrays: Any) -> Any:
            parts = (indexed(x, each.indices) for x, each in zip(arrays, located, strict=True))
            return self._views.compute(Indexed(output), dict(zip(sources, parts, strict=True)))

        return written(like, output, function, [each.atom for each in located])


def _layer_axis(uses: Sequence[_Use], rank: int) -> int | None:
    """The axis along which each use takes one row, and which best keeps different tags apart."""

    def most_sharing(axis: int) -> int:
        by_row = defaultdict(set)
        for use in uses:
            by_row[use.indices[axis]].add(use.tags)
        return max(map(len, by_row.values()))

    axes = [
        axis
        for axis in range(rank)
        if all(axis in use.indices for use in uses) and len({use.indices[axis] for use in uses}) > 1
    ]
    best = min(axes, key=most_sharing, default=None)
    # Within one layer, the parts of a fused matrix are better left together.
    if best and most_sharing(best) == len({use.tags for use in uses}):
        return None
    return best


class _Path(NamedTuple):
    """How a value follows from one weight."""

    weight: Var
    slices: tuple[Hashable, ...] = ()
    """Where each slice on the way starts, or its equation if that depends on data."""
    obstacle: Equation | None = None
    """The first equation before any slice through which no index can be followed."""


def undivided(equations: Sequence[Equation], weights: Collection[Var]) -> dict[Var, Undivided]:
    """The weights of which different tags take different slices, each with why it is whole."""
    views = WeightViews(equations, weights)
    paths: dict[Var, set[_Path]] = {weight: {_Path(weight)} for weight in weights}
    ends: dict[Var, list[tuple[_Path, Equation]]] = defaultdict(list)
    for equation in equations:
        arriving = {path for var in equation.variables for path in paths.get(var, ())}
        if equation.name == "dynamic_slice" and not all(map(views.is_view, equation.outputs)):
            taken = paths.get(equation.variables[0], ()) if equation.variables else ()
            paths[equation.outputs[0]] = {path._replace(slices=(equation,)) for path in taken}
        elif views.of_weights.issuperset(equation.outputs):
            for var in equation.outputs:
                paths[var] = {_extended(path, equation, var, views) for path in arriving}
        elif equation.name in RESHAPES:
            paths[equation.outputs[0]] = arriving
        else:
            for path in arriving:
                ends[path.weight].append((path, equation))
    return {weight: _reason(own) for weight, own in ends.items() if _is_taken_apart(own)}


def _extended(path: _Path, equation: Equation, output: Var, views: WeightViews) -> _Path:
    if equation.name in SLICES and (ranges := views.ranges(equation, output)):
        is_all = tuple(map(len, ranges)) == equation.inputs[0].aval.shape
        starts = tuple(each.start for each in ranges)
        return path if is_all else path._replace(slices=(*path.slices, starts))
    if path.slices or path.obstacle or views.is_view(output):
        return path
    return path._replace(obstacle=equation)


def _is_taken_apart(ends: Sequence[tuple[_Path, Equation]]) -> bool:
    by_tags = defaultdict(set)
    for path, equation in ends:
        if path.slices:
            by_tags[equation.tags].add(path.slices)
    return len(set(map(frozenset, by_tags.values()))) > 1


def _reason(ends: Sequence[tuple[_Path, Equation]]) -> Undivided:
    def at(equation: Equation) -> str:
        return f"at {line_of(equation.site) or 'an unknown line'}"

    for path, equation in ends:
        if path.obstacle and path.slices:
            reason = f"all layers go together through {path.obstacle.name} {at(path.obstacle)}"
            return Undivided(reason, is_on_one_stage=True)
        if path.slices and isinstance(taking := path.slices[0], Equation):
            return Undivided(
                f"the index {at(taking)} depends on data", taking.tags != equation.tags
            )
    for path, equation in ends:
        if not path.slices:
            return Undivided(
                f"the loss also reads all layers at once {at(path.obstacle or equation)}"
            )
    return Undivided("a layer is not one index along one axis")
