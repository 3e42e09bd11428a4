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
        scan, of_body = internals.scan(traced), _through(internals.body(traced))
        sliced = range(scan.constants + scan.carried, len(traced.invars))
        stacked = [at if at in sliced else None for at in of_body[scan.carried :]]
        return _kept(of_body[: scan.carried], scan.constants) + stacked
    if name == "while":
        body, constants = internals.while_body(traced)
        of_body = [None if at is None else at + constants for at in _through(body)]
        return _kept(of_body, len(traced.invars) - len(of_body))
    if name == "cond":  # its first operand picks the branch
        results = zip(*map(_through, internals.inner_jaxprs(traced)), strict=True)
        return [
            operand + 1 if operand is not None and set(others) <= {operand} else None
            for operand, *others in results
        ]
    return [None] * len(traced.outvars)


def _kept(carried: Positions, first: int) -> Positions:
    """A loop forwards what it carries only if each turn leaves that in its own place."""
    return [at if at == own else None for own, at in enumerate(carried, first)]


def _through(function: Any) -> Positions:
    jaxpr = getattr(function, "jaxpr", function)
    positions: dict[Any, int | None] = {var: at for at, var in enumerate(jaxpr.invars)}

    def position(atom: Any) -> int | None:
        return None if isinstance(atom, internals.Literal) else positions.get(atom)

    for traced in jaxpr.eqns:
        for var, operand in zip(traced.outvars, forwarded(traced), strict=True):
            if operand is not None:
                positions[var] = position(traced.invars[operand])
    return list(map(position, jaxpr.outvars))
