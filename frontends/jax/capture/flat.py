"""A traced loss as flat equations, with its results and the leaves that it really changes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from piper.frontends.jax.capture.forward import Forward
from piper.frontends.jax.jaxpr.equations import Atom, Equation, Var
from piper.frontends.util.slicing import ancestors


@dataclass(frozen=True)
class FlatLoss:
    """A loss as one list of equations, with its results and the leaves that it changes."""

    equations: list[Equation]
    results: list[Var]
    changes: dict[str, Var]
    tags: set[str]
    """Those that the loss enters, with or without work inside."""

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

    def attempt(opened_by: Sequence[Var]) -> FlatLoss:
        forward = Forward(weights, opened_by)
        atoms = forward.jaxpr(jaxpr, inputs)
        count = len(atoms) - len(written)
        results, changes = list(map(forward.variable, atoms[:count])), {}
        for name, atom in zip(written, atoms[count:], strict=True):
            if atom is not weights.get(name):
                check(name, atom, forward.equations)
                if name in weights:
                    changes[name] = forward.variable(atom)
        equations = forward.finish([*results, *changes.values()])
        return FlatLoss(equations, results, changes, forward.entered)

    flat = attempt(())
    state = [weights[name] for name in flat.changes]
    if not flat.reads(state):
        return flat
    # Kept whole, a scan or a checkpoint makes all its results depend on all its operands. Unrolling
    # costs time to compile, so it is kept only if it frees the loss from the state.
    opened = attempt(state)
    return flat if opened.reads(state) else opened
