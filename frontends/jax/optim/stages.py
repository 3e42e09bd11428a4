"""One worker's share of a divided optimizer, as functions to export."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from piper.frontends.jax.jaxpr.equations import (
    Atom,
    Var,
    array_of,
    evaluate,
    is_key,
    plain,
    value_of,
)
from piper.frontends.jax.jaxpr.export import ExportedFunction, UpdateStep
from piper.frontends.jax.optim.equations import StateChange, WeightChange
from piper.frontends.jax.optim.flat_shards import evaluate_piece
from piper.frontends.jax.optim.partition import OptimizerPartition
from piper.frontends.state.shard_spec import FlatShard, ShardMetadata
from piper.frontends.state.state_dict import LocalParams
from piper.frontends.util.slicing import ancestors

MOST_STEPS = 16
LEAST_STEP_BYTES = 2**20


class LocalUpdate:
    """One worker's share of a partitioned optimizer."""

    def __init__(self, partition: OptimizerPartition, holding: LocalParams) -> None:
        def units(names: Iterable[str]) -> list[str]:
            return [by_first[name] for name in names if name in by_first]

        by_first = {names[0]: unit for unit, names in partition.units.items()}
        self._partition, self._owned = partition, set(units(holding.owned))
        self._whole = dict.fromkeys(units(holding.whole))
        self._pieces = {n: piece for n, piece in holding.pieces.items() if n in partition.ways}
        self._lent = units(n for n, p in holding.pieces.items() if p.elements or n in self._pieces)
        """The units in torch's memory: those in pieces, and those that this worker owns all of."""
        held = {None, *self._whole, *self._lent}
        self._state = [each for each in partition.state if partition.owner(each.before) in held]

    def shards(self, wholes: Sequence[ShardMetadata]) -> list[tuple[ShardMetadata, str | None]]:
        """This worker's shards of `wholes`, the leaves of the optimizer's state, each with its weight.

        The state of a stack whose layers the optimizer mixes goes with the first layer.
        """
        first_of: dict[str | None, str] = {
            u: names[0] for u, names in self._partition.units.items()
        }
        return [
            (
                wholes[leaf]._replace(row=row, row_axis=axis, piece=self._piece(before)),
                first_of.get(self._partition.owner(before)),
            )
            for (leaf, row, axis), before, _ in self._state
        ]

    def steps(self) -> tuple[tuple[UpdateStep, ...], tuple[UpdateStep, ...]]:
        """The rounds of statistics, and then the changes."""
        with jax.enable_x64(True):  # statistics travel in float64, which holds any scalar exactly
            rounds = tuple(map(self._round, range(self._partition.rounds)))
            steps = [self._step(names, set(names)) for names in self._groups()]
            # The last also changes the state that belongs to no weight, which the others read.
            steps.append(self._step(list(self._whole), {None, *self._whole}))
        return rounds, tuple(steps)

    def _groups(self) -> list[list[str]]:
        """The sharded weights in groups to update together.

        XLA cannot write to lent memory, and a few shards at a time keep its copies of them small.
        """
        likes = {
            unit: self._local_aval(self._partition.weights[unit].before) for unit in self._lent
        }
        sizes = {unit: array_of(like).nbytes for unit, like in likes.items() if like.size}
        limit, held = max(LEAST_STEP_BYTES, sum(sizes.values()) // MOST_STEPS), 0
        groups: list[list[str]] = []
        for name, nbytes in sizes.items():
            if not groups or held >= limit:
                groups.append([])
                held = 0
            groups[-1].append(name)
            held += nbytes
        return groups

    def _piece(self, atom: Atom) -> FlatShard | None:
        owner = self._partition.owner(atom)
        return None if owner is None else self._pieces.get(owner)

    def _local_aval(self, var: Var) -> Any:
        piece = self._piece(var)
        return jax.ShapeDtypeStruct((len(piece.elements),), var.aval.dtype) if piece else var.aval

    def _names(self, units: Iterable[str]) -> tuple[str, ...]:
        return tuple(name for unit in units for name in self._partition.units[unit])

    def _given_as(self, unit: str) -> list[Any]:
        """The arrays in which the trainer has a unit, or its gradient. Lent ones are flat."""
        like = self._local_aval(self._partition.weights[unit].before)
        count, shape = len(self._partition.units[unit]), like.shape
        if unit not in self._whole:
            shape = (like.size // count,)
        elif count > 1:
            shape = (1, *shape[1:])
        return [jax.ShapeDtypeStruct(shape, like.dtype)] * count

    def _positions(self, owners: Container[str | None]) -> tuple[int, ...]:
        owner = self._partition.owner
        return tuple(at for at, each in enumerate(self._state) if owner(each.before) in owners)

    def _export(
        self, function: Any, names: Sequence[str], state: Sequence[int], rounds: int
    ) -> ExportedFunction:
        """Exports `function`, which gets the values of the weights, gradients, state and totals."""
        partition = self._partition
        variables = [
            *(partition.weights[name].before for name in names),
            *(partition.weights[name].gradient for name in names),
            *(self._state[at].before for at in state),
        ]
        forms = [*map(self._given_as, names)] * 2
        forms += [[self._local_aval(var)] for var in variables[len(forms) :]]
        likes = [like for form in forms for like in form]
        for published in partition.published[:rounds]:
            slots = sum(statistic.slots for statistic in published)
            likes.append(jax.ShapeDtypeStruct((slots,), jnp.float64))

        def flat(*arrays: Any) -> Any:
            remaining = iter(arrays)
            values = {
                var: _joined([next(remaining) for _ in form], self._local_aval(var))
                for var, form in zip(variables, forms, strict=True)
            }
            for published, totals in zip(partition.published, remaining, strict=False):
                start = 0
                for _, reduction, slots, total in published:
                    value = reduction(totals[start : start + slots])
                    values[total] = value.astype(total.aval.dtype).reshape(total.aval.shape)
                    start += slots
            return function(values)

        return ExportedFunction(flat, likes)

    def _compute(self, atoms: Sequence[Atom], values: dict[Var, Any]) -> list[Any]:
        for equation in ancestors(self._partition.equations, atoms):
            if piece := self._piece(equation.outputs[0]):
                cut = [atom for atom in equation.inputs if self._piece(atom)]
                evaluate_piece(equation, values, cut, piece)
            else:
                evaluate([equation], values)
        return [jnp.asarray(plain(value_of(atom, values))) for atom in atoms]

    def _round(self, number: int) -> UpdateStep:
        published = self._partition.published[number]
        ours = [each.atom for each in published if self._partition.owner(each.atom) in self._owned]

        def statistics(values: dict[Var, Any]) -> list[Any]:
            computed: Mapping[Atom, Any] = dict(zip(ours, self._compute(ours, values), strict=True))
            numbers = []
            for atom, reduction, slots, _ in published:
                by_slot = [jnp.zeros((), jnp.float64)] * slots
                if atom in computed:
                    piece = self._piece(atom)
                    by_slot[piece.shard if piece else 0] = reduction(computed[atom])
                numbers += by_slot
            return [jnp.stack(numbers)]

        units, state = (*self._whole, *self._lent), tuple(range(len(self._state)))
        function = self._export(statistics, units, state, number)
        return UpdateStep(function, self._names(units), (), state)

    def _step(self, names: Sequence[str], owners: set[str | None]) -> UpdateStep:
        changed, read = self._positions(owners), self._positions({None} - owners)
        changes: list[WeightChange | StateChange] = [
            *(self._partition.weights[name] for name in names),
            *(self._state[at] for at in changed),
        ]

        def results(values: dict[Var, Any]) -> list[Any]:
            new_values = self._compute([each.after for each in changes], values)
            for position, change in enumerate(changes):
                piece = self._piece(change.before)
                if piece and not self._piece(change.after):  # the new value was computed whole
                    new_values[position] = piece.of(new_values[position])
            weights = map(_parted, new_values, map(self._given_as, names))
            return [*(part for parts in weights for part in parts), *new_values[len(names) :]]

        function = self._export(results, names, (*changed, *read), self._partition.rounds)
        return UpdateStep(function, self._names(names), changed, read)


def _joined(parts: Sequence[Any], like: Any) -> Any:
    if len(parts) == 1 and (is_key(like) or parts[0].shape == like.shape):
        return parts[0]
    return jnp.concatenate(parts).reshape(like.shape)


def _parted(value: Any, likes: Sequence[Any]) -> list[Any]:
    """The reverse of `_joined`."""
    if len(likes) == 1:
        return [value.reshape(likes[0].shape)]
    return list(value.reshape(len(likes), *likes[0].shape))
