"""Finds the layers of experts that a model writes with `jax.lax.ragged_dot`.

A layer is a product of sorted rows with a stacked weight, together with as many earlier products as
lead to it through work on single rows. It becomes what `piper.experts` would have written. Where other
work stands between two products, each is a layer of its own, which is as exact but sends the rows twice.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax

from piper.frontends.jax import internals
from piper.frontends.jax.experts import of_sorted_rows
from piper.frontends.jax.jaxpr.equations import Atom, Equation, Var, renumbered, written
from piper.frontends.jax.jaxpr.unstacking import ELEMENTWISE
from piper.frontends.jax.jaxpr.views import Indexed, WeightViews, indexed
from piper.frontends.jax.sharding.tensor_parallel import own_rule
from piper.frontends.util.slicing import ancestors
from piper.ir.tags import Tags

_ACTIVATIONS = ("cosh", "erfc", "name", "sinh")
_ALONG = {
    "concatenate": "dimension", "reduce_max": "axes", "reduce_sum": "axes", "split": "axis",
    "squeeze": "dimensions", "stack": "axis", "unstack": "axis",
}  # fmt: skip
"""Primitives that name no sizes, with the parameter that has the axes along which they act."""


def with_experts(
    equations: list[Equation], weights: Collection[Var], results: Sequence[Var], narrow: str | None
) -> list[Equation]:
    """The equations with layers of experts in the place of their ragged products.

    `narrow` is the model's `compute_dtype`.
    """
    if not any(internals.ragged_contraction(each.traced) for each in equations):
        return equations
    finder = _Finder(equations, weights, results)
    rewritten: list[Equation] = []
    absorbed: set[Equation] = set()
    for equation in reversed(equations):
        if equation not in absorbed and (layer := finder.layer_ending_in(equation)):
            absorbed.update(layer.equations)
            rewritten += reversed(layer.rewritten(narrow, number=-len(absorbed)))
        else:
            rewritten.append(equation)
    return renumbered(ancestors(rewritten[::-1], results))


@dataclass(frozen=True)
class _Layer:
    """The equations from some sorted `rows` to their experts' answers."""

    rows: Atom
    equations: Sequence[Equation]
    views: WeightViews
    weights: Mapping[Var, int]
    """Each with its axis that counts the experts. Any before that have a size of 1."""

    def rewritten(self, narrow: str | None, number: int) -> list[Equation]:
        """`number` tells its tag EP from that of the other layers, if it is not within one."""
        last = self.equations[-1]
        constants = {
            source.atom: self.views.value(source.atom)
            for equation in self.equations
            for wanted in self._besides_rows(equation).values()
            for source in self.views.sources(wanted)
            if source.atom not in self.weights
        }
        expert = functools.partial(self._expert, constants)

        def function(rows: Any, sizes: Any, *weights: Any) -> Any:
            axes = self.weights.values()
            stacks = [w.reshape(w.shape[axis:]) for w, axis in zip(weights, axes, strict=True)]
            return of_sorted_rows(expert, rows, sizes, stacks, last.outputs[0].aval, narrow)

        equations = written(
            last, last.outputs[0], function, [self.rows, last.inputs[2], *self.weights]
        )
        for equation in equations:
            if equation.traced.primitive is internals.EXPERTS and "EP" not in equation.tags:
                equation.tags = Tags(equation.tags, EP=number)
        return equations

    def _besides_rows(self, equation: Equation) -> dict[int, Indexed]:
        """By position: the first expert's matrix, or a constant, of which one row stands for all."""
        if internals.ragged_contraction(equation.traced):
            return {1: Indexed.of(equation.inputs[1], {0: 0})}
        return {
            position: Indexed.of(atom, {0: 0} if _has_rows(atom, equation) else {})
            for position, atom in enumerate(equation.inputs)
            if _is_constant(atom, self.views)
        }

    def _expert(self, constants: Mapping[Atom, Any], rows: Any, *of_expert: Any) -> Any:
        """One expert on any number of rows."""
        own = dict(zip(self.weights, of_expert, strict=True))

        def source_array(source: Indexed) -> Any:
            if isinstance(source.atom, Var) and source.atom in own:
                first = self.weights[source.atom] + 1
                return indexed(
                    own[source.atom], {a - first: at for a, at in source.pairs if a >= first}
                )
            constant = constants[source.atom]
            return indexed(jnp.asarray(constant), source.indices) if source.indices else constant

        values = {self.rows: rows}
        for equation in self.equations:
            operands = [values.get(atom) for atom in equation.inputs]
            is_product = internals.ragged_contraction(equation.traced)
            for position, wanted in self._besides_rows(equation).items():
                array = self.views.compute(
                    wanted, {s: source_array(s) for s in self.views.sources(wanted)}
                )
                is_row = wanted.indices and not is_product
                operands[position] = lax.broadcast(array, [len(rows)]) if is_row else array
            function = _for_any_rows(equation)
            assert function
            values.update(zip(equation.outputs, function(len(rows), *operands), strict=True))
        return values[self.equations[-1].outputs[0]]


class _Finder:
    """Follows a ragged product's rows back to where its layer starts."""

    def __init__(
        self, equations: Sequence[Equation], weights: Collection[Var], results: Sequence[Var]
    ) -> None:
        self._views, self._weights = WeightViews(equations, weights), set(weights)
        self._positions = {equation: position for position, equation in enumerate(equations)}
        self._makers: dict[Atom, Equation] = {v: each for each in equations for v in each.outputs}
        self._readers: dict[Atom, set[Equation | None]] = defaultdict(
            set, {v: {None} for v in results}
        )
        for equation in equations:
            for var in equation.variables:
                self._readers[var].add(equation)

    def layer_ending_in(self, last: Equation) -> _Layer | None:
        """The longest one that starts from a single matrix of rows."""
        weights = self._stacked_weights(last)
        if weights is None:
            return None
        members, pending = [last], {last.inputs[0]}
        layer, has_new_product = _Layer(last.inputs[0], [last], self._views, weights), False
        while makers := [self._makers[atom] for atom in pending if atom in self._makers]:
            maker = max(makers, key=self._positions.__getitem__)
            is_private = all(self._readers[var].issubset(members) for var in maker.outputs)
            if not is_private or maker.tags.without("EP") != last.tags.without("EP"):
                break
            more = self._stacked_weights(maker)
            if more is not None and self._sizes(maker) is self._sizes(last):
                weights, operands, has_new_product = more | weights, maker.inputs[:1], True
            elif self._is_rowwise(maker):
                operands = [atom for atom in maker.inputs if not _is_constant(atom, self._views)]
            else:
                break
            members.insert(0, maker)
            pending = pending.difference(maker.outputs).union(operands)
            if has_new_product and [len(atom.aval.shape) for atom in pending] == [2]:
                [rows] = pending
                layer, has_new_product = _Layer(rows, list(members), self._views, weights), False
        return layer

    def _sizes(self, product: Equation) -> Atom:
        """Its groups' sizes, before any cast."""
        sizes = product.inputs[2]
        while (maker := self._makers.get(sizes)) and maker.name in ("convert_element_type", "copy"):
            sizes = maker.inputs[0]
        return sizes

    def _stacked_weights(self, equation: Equation) -> dict[Var, int] | None:
        """The weights of a ragged product, if each matrix follows from its own expert's part of them."""
        if not internals.ragged_contraction(equation.traced):
            return None
        matrices = equation.inputs[1]
        count, weights = matrices.aval.shape[0], dict[Var, int]()
        if count < 2 or equation.inputs[0] in self._views.of_weights:
            return None
        first, *others = (self._views.sources(Indexed.of(matrices, {0: e})) for e in range(count))
        for source in first:
            atom = source.atom
            axis = next((axis for axis, size in enumerate(atom.aval.shape) if size > 1), 0)
            if isinstance(atom, Var) and atom in self._weights:
                if source.indices.get(axis) != 0 or atom.aval.shape[axis] != count:
                    return None
                weights[atom] = axis
            elif not _is_constant(atom, self._views):
                return None

        def of_expert(source: Indexed, expert: int) -> Indexed:
            atom = source.atom
            own = {weights[atom]: expert} if isinstance(atom, Var) and atom in weights else {}
            return Indexed.of(atom, source.indices | own)

        alike = (own == tuple(of_expert(s, e) for s in first) for e, own in enumerate(others, 1))
        return weights if weights and all(alike) else None

    def _is_rowwise(self, equation: Equation) -> bool:
        """Whether it treats each row on its own, and all alike."""
        views = self._views

        def is_alike(atom: Atom) -> bool:
            if not _is_constant(atom, views):
                return _has_rows(atom, equation) and atom not in views.of_weights
            if not _has_rows(atom, equation):
                return True
            ends = (Indexed.of(atom, {0: row}) for row in (0, atom.aval.shape[0] - 1))
            return len(set(map(views.sources, ends))) == 1

        is_product = internals.ragged_contraction(equation.traced)
        return (
            not is_product and bool(_for_any_rows(equation)) and all(map(is_alike, equation.inputs))
        )


def _is_constant(atom: Atom, views: WeightViews) -> bool:
    return not isinstance(atom, Var) or atom in views.constants


def _has_rows(atom: Atom, equation: Equation) -> bool:
    """Whether an operand's first axis is as long as that of the result."""
    return bool(atom.aval.shape and atom.aval.shape[:1] == equation.outputs[0].aval.shape[:1])


def _for_any_rows(equation: Equation) -> Callable[..., Sequence[Any]] | None:
    """The equation as a function of (a number of rows, *operands), if it leaves the first axis alone."""
    name, params = equation.name, equation.params
    shape = equation.outputs[0].aval.shape

    def binding(sizes: str | None = None) -> Callable[..., Sequence[Any]]:
        def bind(count: int, *operands: Any) -> Sequence[Any]:
            resized = {sizes: (count, *params[sizes][1:])} if sizes else {}
            return internals.bind(
                internals.with_params(equation.traced, params | resized), operands
            )

        return bind

    if axis := internals.ragged_contraction(equation.traced):
        options = {key: params[key] for key in ("precision", "preferred_element_type")}
        numbers = ((1,), (axis - 1,)), ((), ())
        return lambda _, rows, matrix, sizes: [lax.dot_general(rows, matrix, numbers, **options)]
    if function := own_rule(equation):
        return lambda _, *operands: [function(*operands)]
    if name in ELEMENTWISE or name in _ACTIVATIONS:
        return binding()
    if name in _ALONG:
        along = params[_ALONG[name]]
        return None if 0 in (along if isinstance(along, Sequence) else [along]) else binding()
    if name == "slice" and shape[:1] == equation.inputs[0].aval.shape[:1]:
        return binding("limit_indices")
    if name == "reshape" and params["dimensions"] is None:
        return binding("new_sizes")
    if name == "broadcast_in_dim" and params["broadcast_dimensions"][:1] == (0,):
        return binding("shape")
    return None
