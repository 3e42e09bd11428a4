"""A traced loss as flat equations, with its results and the leaves that it really changes."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from piper.frontends.jax.capture.forward import Forward
from piper.frontends.jax.jaxpr.equations import Atom, Equation, Var
from piper.frontends.jax.jaxpr.stacks import Stacks
from piper.frontends.util.slicing import ancestors


@dataclass(frozen=True)
class FlatLoss:
    """A loss as one list of equations, with its results and the leaves that it changes."""

    equations: list[Equation]
    results: list[Var]
    changes: dict[str, Var]
    tags: set[str]
    """Those that the loss enters, with or without work inside."""
    leaves: Collection[Var]
    """The model's leaves that it does not change."""

    @cached_property
    def stacks(self) -> Stacks:
        return Stacks(self.equations, self.outputs, self.leaves)

    @property
    def outputs(self) -> list[Var]:
        return [*self.results, *self.changes.values()]

    def reads(self, variables: Sequence[Var]) -> bool:
        """Whether the results depend on any of `variables`."""
        used = (atom for each in ancestors(self.equations, self.results) for atom in each.inputs)
        return not {*self.results, *used}.isdisjoint(variables)


def flatten(
    jaxpr: Any,
    inputs: Sequence[Var],
    weights: Mapping[str, Var],
    written: Sequence[str],
    check: Callable[[str, Atom, Sequence[Equation]], None],
) -> FlatLoss:
    """Flattens a loss's jaxpr.

    The jaxpr's last results are the leaves in `written`, which a transform may only have handed back.
    `check` sees each of the others.
    """

    def attempt(state: Sequence[Var], wrappers: Iterable[Any] = ()) -> FlatLoss:
        forward = Forward(weights, state, wrappers)
        atoms = forward.jaxpr(jaxpr, inputs)
        count = len(atoms) - len(written)
        results, changes = list(map(forward.variable, atoms[:count])), {}
        for name, atom in zip(written, atoms[count:], strict=True):
            if atom is not weights.get(name):
                check(name, atom, forward.equations)
                if name in weights:
                    changes[name] = forward.variable(atom)
        equations = forward.finish([*results, *changes.values()])
        leaves = [var for name, var in weights.items() if name not in changes]
        return FlatLoss(equations, results, changes, forward.entered, leaves)

    flat = attempt(())
    state = [weights[name] for name in flat.changes]
    # Kept whole, a scan or a checkpoint makes all its results depend on all its operands. Unrolling
    # costs time to compile, so it is kept only if it frees the loss from the state.
    if flat.reads(state) and not (opened := attempt(state)).reads(state):
        return _with_most_stacks(opened, partial(attempt, state))
    return _with_most_stacks(flat, partial(attempt, ()))


def _with_most_stacks(flat: FlatLoss, opening: Callable[[Iterable[Any]], FlatLoss]) -> FlatLoss:
    """`flat`, with those scans and checkpoints opened that hide how a stack's layers are read."""
    tried: set[tuple[Any, Atom]] = set()
    opened = flat
    while not tried.issuperset(opened.stacks.wrappers()):
        tried.update(opened.stacks.wrappers())
        opened = opening(wrapper for wrapper, _ in tried)
    useful = {wrapper for wrapper, leaf in tried if leaf in opened.stacks.axes}
    if useful == {wrapper for wrapper, _ in tried}:
        return opened
    return opening(useful) if useful else flat
