"""A leaf that stacks several layers' weights becomes one weight for each, so that stages can part."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import jax

from piper.frontends.jax.jaxpr.equations import Atom, Const, Equation, Var


def row_name(name: str, row: int) -> str:
    return f"{name}[{row}]"


def _row_of(equation: Equation) -> int | None:
    """Which row of its first operand the equation takes, if that is all it does."""
    if equation.name not in ("slice", "dynamic_slice"):
        return None
    stack, *starts = equation.inputs
    if equation.outputs[0].aval.shape != (1, *stack.aval.shape[1:]):
        return None
    if equation.name == "slice":
        return int(equation.params["start_indices"][0])
    if isinstance(starts[0], Const) and 0 <= int(starts[0].value) < stack.aval.shape[0]:
        return int(starts[0].value)
    return None


class Stacks:
    """Finds the leaves that are used only one row at a time, and rewrites those uses."""

    def __init__(self, equations: Sequence[Equation], results: Sequence[Atom]) -> None:
        self.equations, self._results = list(equations), set(results)
        self._users: dict[Atom, list[Equation]] = defaultdict(list)
        for equation in equations:
            for atom in equation.inputs:
                self._users[atom].append(equation)

    def _takers(self, stack: Var) -> list[tuple[Equation, list[Equation]]] | None:
        """Each use of `stack`, with the casts on the way; None unless all of them take one row."""
        takers: list[tuple[Equation, list[Equation]]] = []
        for user in self._users[stack]:
            if user.inputs[0] is stack and _row_of(user) is not None:
                takers.append((user, []))
            elif user.name == "convert_element_type" and (inner := self._takers(user.outputs[0])):
                takers += [(taker, [user, *casts]) for taker, casts in inner]
            else:
                return None
        return None if stack in self._results else takers

    def is_stack(self, leaf: Var) -> bool:
        takers = self._takers(leaf) or []
        return len({_row_of(taker) for taker, _ in takers}) > 1

    def split(self, leaf: Var) -> list[Var] | None:
        """Rewrites the uses of `leaf` as uses of its rows, each of which keeps an axis of size 1."""
        takers = self._takers(leaf)
        if takers is None:
            return None
        shape = (1, *leaf.aval.shape[1:])
        rows = [
            Var(jax.ShapeDtypeStruct(shape, leaf.aval.dtype)) for _ in range(leaf.aval.shape[0])
        ]
        for taker, casts in takers:
            row = rows[_row_of(taker) or 0]
            position = self.equations.index(taker)
            replacement = []
            for cast in casts:
                output = Var(jax.ShapeDtypeStruct(shape, cast.outputs[0].aval.dtype))
                replacement.append(
                    replace(taker, traced=cast.traced, inputs=[row], outputs=[output])
                )
                row = output
            [copy] = jax.make_jaxpr(jax.numpy.copy)(
                jax.ShapeDtypeStruct(shape, row.aval.dtype)
            ).eqns
            replacement.append(replace(taker, traced=copy, inputs=[row]))
            self.equations[position : position + 1] = replacement
        return rows
