"""Divides an optimizer's equations among stages and shards, exactly or not at all.

Running an optimizer on each stage alone is silently wrong as soon as it takes a global norm. So each
value gets an owner: the one weight that it depends on, or none. Where an equation joins scalars of
different owners, each owner publishes its scalar in a round of statistics, and all stages go on from
the totals. A value whose owner is sharded exists only in pieces, so its sum or its maximum is
published in the same way. A weight of which any other equation needs all is not updated in pieces.
Anything else that joins owners is refused.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import jax.numpy as jnp

from piper.errors import StrategyError
from piper.frontends.jax.jaxpr.equations import Atom, Equation, Var
from piper.frontends.jax.optim.equations import (
    OptimizerEquations,
    StateChange,
    WeightChange,
    culprit,
)
from piper.frontends.jax.optim.flat_shards import (
    SUM,
    ShardReduction,
    keeps_elements,
    reduction_of,
    size,
)
from piper.ir.regions import WholeWeights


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
    """A model that is a single array has the empty name."""
    round: int = 0
    """How many rounds of statistics come before it."""


def _refuse(site: Any, problem: str, shards: bool = False) -> NoReturn:
    repair = (
        "zero=0 for such weights"
        if shards
        else "keep the model on one list of devices, with zero=0"
    )
    raise StrategyError(
        f"The optimizer cannot be divided among {'shards' if shards else 'stages'}: {culprit(site)} "
        f"{problem}.\nUse another optimizer, or {repair}."
    )


class OptimizerPartition:
    """An optimizer's equations, each with the unit that owns it, and the statistics between them."""

    def __init__(self, update: OptimizerEquations, ways: Mapping[str, int]) -> None:
        self.units, self.weights, self.state = update.units, update.weights, update.state
        self._whole, self._divided = update.equations, ways.keys()
        self.ways = {name: n for name, n in ways.items() if n > 1 and name in self.units}
        """The weights that are updated in pieces, with the number of those."""
        self.needed_whole = dict(update.joined)
        """The units that cannot be, which Piper then gives to one device each."""
        self._settle()
        while not self.ways.keys().isdisjoint(self.needed_whole):
            self.ways = {name: n for name, n in self.ways.items() if name not in self.needed_whole}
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
                each.before: owner
                for each in changes
                if (owner := self.owner(each.after)) is not None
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
            owned = [atom for atom in equation.inputs if self.owner(atom) is not None]
            small = all(size(atom) == 1 for atom in owned)
            several = len(set(map(self.owner, owned))) > 1
            # A sum over many weights is a chain of additions, and all its terms go in one round.
            extends_total = small and any(each.round and each.owner is None for each in standings)
            cut = [atom for atom in owned if self.owner(atom) in self.ways]
            if several and not small:
                problem = f"joins whole arrays of different weights, with {equation.name}"
                is_sharded = any(self.owner(atom) in self._divided for atom in owned)
                _refuse(equation.site, problem, shards=is_sharded)
            if cut and (reduction := reduction_of(equation)):
                self._publish(cut[0], reduction, equation.outputs[0])
                continue
            needs_all = not all(keeps_elements(equation, atom) for atom in cut)
            if needs_all and not small:
                self._need_whole(cut[0], equation)
            elif (
                several or needs_all or (extends_total and equation.name not in ("div", "select_n"))
            ):
                equation = replace(equation, inputs=list(map(self._shared, equation.inputs)))
                standings = [self._of(atom) for atom in equation.inputs]
            owner = next((each.owner for each in standings if each.owner is not None), None)
            standing = _Standing(owner, max((each.round for each in standings), default=0))
            self._standing.update(dict.fromkeys(equation.outputs, standing))
            self.equations.append(equation)

    def _need_whole(self, atom: Atom, equation: Equation) -> None:
        if (name := self.owner(atom)) is not None and name not in self.needed_whole:
            reason = f"{culprit(equation.site)} needs all of it at once, for {equation.name}"
            self.needed_whole[name] = WholeWeights((name,), reason)

    def _shared(self, scalar: Atom) -> Atom:
        """`scalar`, as all stages can have it."""
        if self.owner(scalar) is not None and scalar not in self._totals:
            self._totals[scalar] = Var(scalar.aval)
            self._publish(scalar, SUM, self._totals[scalar])
        return self._totals.get(scalar, scalar)

    def _publish(self, atom: Atom, reduction: ShardReduction, total: Var) -> None:
        standing = self._of(atom)
        if jnp.issubdtype(atom.aval.dtype, jnp.complexfloating):
            _refuse(None, "joins complex numbers of different weights")
        if standing.round == len(self.published):
            self.published.append([])
        slots = 1 if standing.owner is None else self.ways.get(standing.owner, 1)
        self.published[standing.round].append(Statistic(atom, reduction, slots, total))
        self._standing[total] = _Standing(None, standing.round + 1)
