"""Finds the results of a transform that are its operands, unchanged.

Flax passes every variable of a module out of `remat`, `scan` and the like, changed or not.
"""

from typing import Any

from piper.frontends.jax import internals

Positions = list[int | None]


def forwarded(traced: Any) -> Positions:
    """For each result of the equation, the position of the operand that it is, if it is one."""
    name = traced.primitive.name
    if name in (*internals.CALLS, *internals.CHECKPOINTS):
        return _through(internals.body(traced))
    if name == "scan":
        scan, found = internals.scan(traced), _through(internals.body(traced))
        sliced = range(scan.constants + scan.carried, len(traced.invars))
        stacked = [at if at in sliced else None for at in found[scan.carried :]]
        return _kept(found[: scan.carried], scan.constants) + stacked
    if name == "while":
        body, constants = internals.while_body(traced)
        found = [None if at is None else at + constants for at in _through(body)]
        return _kept(found, len(traced.invars) - len(found))
    if name == "cond":  # its first operand picks the branch
        results = zip(*map(_through, internals.inner_jaxprs(traced)), strict=True)
        return [
            at + 1 if at is not None and set(others) <= {at} else None for at, *others in results
        ]
    return [None] * len(traced.outvars)


def _kept(carried: Positions, first: int) -> Positions:
    """A loop forwards what it carries only if each turn leaves that in its own place."""
    return [at if at == own else None for own, at in enumerate(carried, first)]


def _through(function: Any) -> Positions:
    jaxpr = getattr(function, "jaxpr", function)
    found: dict[Any, int | None] = {var: at for at, var in enumerate(jaxpr.invars)}

    def position(atom: Any) -> int | None:
        return None if isinstance(atom, internals.Literal) else found.get(atom)

    for traced in jaxpr.eqns:
        for var, at in zip(traced.outvars, forwarded(traced), strict=True):
            if at is not None:
                found[var] = position(traced.invars[at])
    return list(map(position, jaxpr.outvars))
