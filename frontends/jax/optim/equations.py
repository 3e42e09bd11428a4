"""An optimizer's jaxpr as flat equations, with each layer of a stacked weight apart where it can be."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from piper.frontends.jax import internals
from piper.frontends.jax.jaxpr.equations import Atom, Var
from piper.frontends.jax.jaxpr.stacks import row_shape
from piper.frontends.jax.jaxpr.unstacking import Restacking, RowwiseInliner, Unstacked
from piper.frontends.util.slicing import ancestors
from piper.ir.regions import WholeWeights


class WeightChange(NamedTuple):
    """The variables of one weight in the optimizer's equations."""

    before: Var
    gradient: Var
    after: Atom


class StateChange(NamedTuple):
    """The variables of one array of state in the optimizer's equations."""

    place: tuple[int, int | None, int]
    """A leaf of the whole state, a row of it, and the axis of its rows."""
    before: Var
    after: Atom


class _Layers(NamedTuple):
    """Where the layers lie in one of the optimizer's arrays."""

    leaves: frozenset[int] = frozenset()
    """The stacks in whose rows it is cut. With none, it is in one piece."""
    axis: int = 0


class _Opener(RowwiseInliner):
    """An inliner that also opens conditionals and inner products, to keep the weights apart."""

    def argument(self, aval: Any, layers: _Layers) -> tuple[list[Var], Any]:
        """New variables with the layers' axis first, and the array that the optimizer sees of them."""
        axis, shape = layers.axis, aval.shape
        if not layers.leaves and not axis:
            var = Var(aval)
            return [var], var
        row = row_shape(shape, axis)
        if not layers.leaves:
            var = Var(jax.ShapeDtypeStruct((shape[axis], *row[1:]), aval.dtype))
            return [var], self.call(lambda whole: jnp.moveaxis(whole, 0, axis), var)[0]
        rows = [Var(jax.ShapeDtypeStruct(row, aval.dtype)) for _ in range(shape[axis])]
        in_place = (*shape[:axis], 1, *shape[axis + 1 :])
        return rows, Unstacked(aval, self._reshaped(rows, in_place), layers.leaves, axis)

    def result(self, value: Any, layers: _Layers) -> list[Atom]:
        """The reverse of `argument`."""
        if isinstance(value, Unstacked):
            return self._reshaped(value.rows, row_shape(value.aval.shape, layers.axis))
        if layers.axis:
            return self.call(lambda whole: jnp.moveaxis(whole, layers.axis, 0), value)
        return [value]

    def _reshaped(self, rows: Sequence[Atom], shape: tuple[int, ...]) -> list[Atom]:
        if rows[0].aval.shape == shape:
            return list(rows)
        return self.call(lambda *all_: [jnp.reshape(row, shape) for row in all_], *rows)

    def equation(self, traced: Any, operands: list[Any]) -> Sequence[Any]:
        if _is_inner_product(traced) and not any(isinstance(each, Unstacked) for each in operands):
            dtype = traced.outvars[0].aval.dtype
            with self.at(traced):
                return self.call(lambda a, b: jnp.sum(a.astype(dtype) * b.astype(dtype)), *operands)
        if traced.primitive.name != "cond":
            return super().equation(traced, operands)
        # A branch over all weights becomes a choice for each of them.
        which, *given = operands
        branches = [self.jaxpr(branch, given) for branch in internals.branches(traced)]
        by_result = zip(*branches, strict=True)
        return [self.call(jax.lax.select_n, which, *cases)[0] for cases in by_result]


def _is_inner_product(traced: Any) -> bool:
    if traced.primitive.name != "dot_general" or traced.outvars[0].aval.shape:
        return False
    left, right = traced.params["dimension_numbers"][0]
    return bool(left == right)


def culprit(site: Any) -> str:
    """The name of the user's or optax's function that made an equation."""
    frames = internals.frames(site) if site else []
    functions = [
        function for file, _, function in frames if "/jax/" not in file and "/piper/" not in file
    ]
    outer = [each.split(".<locals>")[0] for each in functions if "<locals>" in each]
    return str((outer or functions or ["it"])[0])


class OptimizerEquations:
    """The equations of an update, on its units.

    A unit is a leaf, or one layer of a stacked leaf. A stack whose layers the optimizer does not keep
    apart is a single unit, which one device must have all of. A unit's variables have the layers' axis
    first.
    """

    def __init__(
        self, jaxpr: Any, rows: Mapping[str, Sequence[str]], axes: Mapping[str, int]
    ) -> None:
        """`jaxpr` is (weights, gradients, state) -> (weights, state).

        `rows` names each leaf's rows, and `axes` has the axis along which those of a stack lie.
        """
        self._jaxpr, self._count, names = jaxpr, len(rows), list(rows)
        self._axes = [axes.get(name, 0) for name in names]
        stacks = {leaf for leaf, name in enumerate(names) if len(rows[name]) > 1}
        self.joined: dict[str, WholeWeights] = {}
        """The stacks that are single units."""
        while joins := self._trace(stacks):
            for join in joins:
                for leaf in sorted(join.leaves & stacks):
                    name = names[leaf]
                    self.joined[name] = WholeWeights(tuple(rows[name]), _reason(join, name))
                    stacks.remove(leaf)
        self.units: dict[str, tuple[str, ...]] = {}
        """Each with the weights that it is made of."""
        for name, own in rows.items():
            self.units |= {name: tuple(own)} if name in self.joined else {r: (r,) for r in own}
        self.weights = dict(zip(self.units, self._weight_changes, strict=True))

    def _trace(self, stacks: set[int]) -> list[Restacking]:
        """Makes the equations with these leaves in rows. Returns the places where that fails."""
        count, avals = self._count, list(self._jaxpr.in_avals)
        of_weights = [
            _Layers(frozenset({leaf} & stacks), self._axes[leaf]) for leaf in range(count)
        ]
        # State starts in one piece, and takes after its new value until it settles.
        of_state = [_Layers()] * (len(avals) - 2 * count)
        while True:
            inliner = _Opener((*internals.CALLS, *internals.CUSTOM_RULES))
            arguments = list(map(inliner.argument, avals, of_weights * 2 + of_state))
            given: list[Any] = [array for _, array in arguments]
            results: list[Any] = inliner.jaxpr(self._jaxpr, given)
            settled = list(map(_following, of_state, results[count:]))
            if settled == of_state:
                break
            of_state = settled
        before = [variables for variables, _ in arguments]
        after = [
            inliner.result(inliner.like(new, old), layers)
            for new, old, layers in zip(results, given[count:], of_weights + of_state, strict=True)
        ]

        weights, gradients = (
            [var for unit in before[start : start + count] for var in unit] for start in (0, count)
        )
        new_weights = [atom for unit in after[:count] for atom in unit]
        self._weight_changes = list(map(WeightChange, weights, gradients, new_weights))
        self.state = [
            StateChange((position, row if layers.leaves else None, layers.axis), old, new)
            for position, layers in enumerate(of_state)
            for row, (old, new) in enumerate(
                zip(before[2 * count + position], after[count + position], strict=True)
            )
        ]
        self.equations = ancestors(
            inliner.equations, [*new_weights, *(s.after for s in self.state)]
        )
        needed = {var for equation in self.equations for var in equation.outputs}
        return [join for join in inliner.joins if join.whole in needed]


def _reason(join: Restacking, stack: str) -> str:
    if join.is_known_to_mix:
        return f"{culprit(join.site)} mixes the layers of {stack}, with {join.primitive}"
    return (
        f"{culprit(join.site)} gives all layers of {stack} to {join.primitive}, in which Piper "
        "cannot tell them apart"
    )


def _following(layers: _Layers, new: Any) -> _Layers:
    """Where the layers lie in an array of state, given its new value."""
    if not (isinstance(new, Unstacked) and new.is_stack):
        return layers
    return _Layers(layers.leaves | new.leaves, layers.axis if layers.leaves else new.axis)
