"""Divides an optimizer's equations among stages and shards, exactly or not at all.

Running an optimizer on each stage alone is silently wrong as soon as it takes a global norm. So each
value gets an owner: the one weight that it depends on, or none. Where an equation joins scalars of
different owners, each owner publishes its scalar in a round of statistics, and all stages go on from
the totals. A value whose owner is sharded exists only in pieces, so its sum or its maximum is
published in the same way. Anything else that joins owners or pieces is refused.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp

from piper.errors import StrategyError
from piper.frontends.jax import internals
from piper.frontends.jax.jaxpr.equations import Atom, Equation, Var
from piper.frontends.jax.jaxpr.unstacking import RowwiseInliner, Unstacked, Unsupported
from piper.frontends.jax.optim.flat_shards import (
    SUM,
    ShardReduction,
    keeps_elements,
    reduction_of,
    size,
)
from piper.frontends.util.slicing import ancestors


class WeightChange(NamedTuple):
    """The variables of one weight in the optimizer's equations."""

    before: Var
    gradient: Var
    after: Atom


class StateChange(NamedTuple):
    """The variables of one array of state in the optimizer's equations."""

    place: tuple[int, int | None]
    """A leaf of the whole state, and a row of it."""
    before: Var
    after: Atom


class Statistic(NamedTuple):
    """A scalar that all stages need.

    Each holder of a shard of `atom` fills one slot, and all reduce them to `total`.
    """

    atom: Atom
    reduction: ShardReduction
    slots: int
    total: Var


@dataclass(frozen=True)
class _Standing:
    """The weight that a value belongs to, if any, and the round in which it is known."""

    owner: str | None = None
    round: int = 0
    """How many rounds of statistics come before it."""


class _Opener(RowwiseInliner):
    """An inliner that also opens conditionals and inner products, to keep the weights apart."""

    def equation(self, traced: Any, operands: list[Any]) -> Sequence[Any]:
        if _is_inner_product(traced) and not any(isinstance(each, Unstacked) for each in operands):
            dtype = traced.outvars[0].aval.dtype
            with self.at(traced):
                return self.call(lambda a, b: jnp.sum(a.astype(dtype) * b.astype(dtype)), *operands)
        if traced.primitive.name != "cond":
            return super().equation(traced, operands)
        # A branch over all weights becomes a choice for each of them.
        which, *given = operands
        branches = [self.jaxpr(branch, given) for branch in traced.params["branches"]]
        return [self.call(_choose, which, *cases)[0] for cases in zip(*branches, strict=True)]


def _is_inner_product(traced: Any) -> bool:
    if traced.primitive.name != "dot_general" or traced.outvars[0].aval.shape:
        return False
    left, right = traced.params["dimension_numbers"][0]
    return bool(left == right)


def _choose(which: Any, *cases: Any) -> Any:
    return jax.lax.select_n(which, *cases)


def _refuse(traced: Any, problem: str, shards: bool = False) -> NoReturn:
    frames = internals.frames(traced) if traced else []
    functions = [
        function for file, _, function in frames if "/jax/" not in file and "/piper/" not in file
    ]
    named = (
        [each.split(".<locals>")[0] for each in functions if "<locals>" in each]
        or functions
        or ["it"]
    )
    repair = (
        "zero=0 for such weights"
        if shards
        else "keep the model on one list of devices, with zero=0"
    )
    raise StrategyError(
        f"The optimizer cannot be divided among {'shards' if shards else 'stages'}: {named[0]} "
        f"{problem}.\nUse another optimizer, or {repair}."
    )


class OptimizerPartition:
    """An optimizer's equations, each with the weight that owns it, and the statistics between them."""

    def __init__(self, jaxpr: Any, rows: Sequence[Sequence[str]], ways: Mapping[str, int]) -> None:
        """`jaxpr` is (weights, gradients, state) -> (weights, state); `rows` names each leaf's rows."""
        self._ways = ways
        count, avals = len(rows), list(jaxpr.in_avals)
        # State starts with no owner and in one piece, and takes after its new value until it settles.
        lengths = [len(each) for each in rows] * 2 + [1] * (len(avals) - 2 * count)
        while True:
            inliner = _Opener((*internals.CALLS, *internals.CUSTOM_RULES))
            given = [
                Unstacked.of(aval, n) if n > 1 else Var(aval)
                for aval, n in zip(avals, lengths, strict=True)
            ]
            try:
                results: list[Any] = inliner.jaxpr(jaxpr, given)  # type: ignore[arg-type]
            except Unsupported as error:
                name, site = error.args
                _refuse(site, f"mixes the layers of a stacked weight, with {name}")
            new = lengths[: 2 * count] + [len(_each(result)) for result in results[count:]]
            if all(after <= before for after, before in zip(new, lengths, strict=True)):
                break
            lengths = list(map(max, new, lengths))
        results = [inliner.like(r, g) for r, g in zip(results, given[count:], strict=True)]

        names = [name for each in rows for name in each]
        weights, gradients = (
            [v for g in given[start : start + count] for v in _each(g)] for start in (0, count)
        )
        new_weights = [atom for result in results[:count] for atom in _each(result)]
        self.weights = dict(
            zip(names, map(WeightChange, weights, gradients, new_weights), strict=True)
        )
        self.state = [
            StateChange((position, row if isinstance(old, Unstacked) else None), before, after)
            for position, (old, result) in enumerate(
                zip(given[2 * count :], results[count:], strict=True)
            )
            for row, (before, after) in enumerate(zip(_each(old), _each(result), strict=True))
        ]
        self._whole = ancestors(inliner.equations, [*new_weights, *(s.after for s in self.state)])
        self._settle()

    @property
    def rounds(self) -> int:
        return len(self.published)

    def owner(self, atom: Atom) -> str | None:
        return self._of(atom).owner

    def _of(self, atom: Atom) -> _Standing:
        return self._standing.get(atom, _Standing())

    def _settle(self) -> None:
        """Gives each array of state the owner of its new value, until nothing changes."""
        owners: dict[Atom, str] = {v: name for name, (*own, _) in self.weights.items() for v in own}
        changes: list[WeightChange | StateChange] = [*self.state, *self.weights.values()]
        while True:
            self._assign(owners)
            inherited = {
                each.before: owner for each in changes if (owner := self.owner(each.after))
            }
            if any(owners.get(before, owner) != owner for before, owner in inherited.items()):
                _refuse(None, "moves state from one weight to another")
            if inherited.keys() <= owners.keys():
                return
            owners.update(inherited.items())

    def _assign(self, owners: dict[Atom, str]) -> None:
        """Follows `owners` through the equations, and publishes the scalars where they meet."""
        self._standing = {atom: _Standing(owner) for atom, owner in owners.items()}
        self._totals: dict[Atom, Var] = {}
        self.published: list[list[Statistic]] = []
        """The statistics of each round."""
        self.equations: list[Equation] = []
        for equation in self._whole:
            standings = [self._of(atom) for atom in equation.inputs]
            owned = [atom for atom in equation.inputs if self.owner(atom)]
            small = all(size(atom) == 1 for atom in owned)
            several = len(set(map(self.owner, owned))) > 1
            # A sum over many weights is a chain of additions, and all its terms go in one round.
            extends_total = small and any(each.round and not each.owner for each in standings)
            cut = [atom for atom in owned if self.owner(atom) in self._ways]
            if several and not small:
                problem = f"joins whole arrays of different weights, with {equation.name}"
                _refuse(equation.site, problem, shards=bool(cut))
            if cut and (reduction := reduction_of(equation)):
                self._publish(cut[0], reduction, equation.outputs[0])
                continue
            needs_all = not all(keeps_elements(equation, atom) for atom in cut)
            if needs_all and not small:
                problem = f"needs all of {self.owner(cut[0])} at once, for {equation.name}"
                _refuse(equation.site, problem, shards=True)
            if several or needs_all or (extends_total and equation.name not in ("div", "select_n")):
                equation = replace(equation, inputs=list(map(self._shared, equation.inputs)))
                standings = [self._of(atom) for atom in equation.inputs]
            owner = next((each.owner for each in standings if each.owner), None)
            standing = _Standing(owner, max((each.round for each in standings), default=0))
            self._standing.update(dict.fromkeys(equation.outputs, standing))
            self.equations.append(equation)

    def _shared(self, scalar: Atom) -> Atom:
        """`scalar`, as all stages can have it."""
        if self.owner(scalar) and scalar not in self._totals:
            self._totals[scalar] = Var(scalar.aval)
            self._publish(scalar, SUM, self._totals[scalar])
        return self._totals.get(scalar, scalar)

    def _publish(self, atom: Atom, reduction: ShardReduction, total: Var) -> None:
        standing = self._of(atom)
        if jnp.issubdtype(atom.aval.dtype, jnp.complexfloating):
            _refuse(None, "joins complex numbers of different weights")
        if standing.round == len(self.published):
            self.published.append([])
        slots = self._ways.get(standing.owner or "", 1)
        self.published[standing.round].append(Statistic(atom, reduction, slots, total))
        self._standing[total] = _Standing(None, standing.round + 1)


def _each(value: Any) -> list[Any]:
    return value.rows if isinstance(value, Unstacked) else [value]
