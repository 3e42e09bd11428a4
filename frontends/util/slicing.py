"""Backward and forward slices of straight-line code, such as a tape or a jaxpr's equations."""

from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Protocol, TypeVar


class Statement(Protocol):
    """One line of straight-line code. No other line makes the same outputs."""

    @property
    def inputs(self) -> Sequence[Hashable]: ...

    @property
    def outputs(self) -> Sequence[Hashable]: ...


S = TypeVar("S", bound=Statement)


def ancestors(
    statements: Sequence[S], values: Iterable[Hashable], given: Container[Hashable] = ()
) -> list[S]:
    """The statements that computing `values` takes, in order, if those in `given` are at hand."""
    needed = {value for value in values if value not in given}
    backwards = []
    for statement in reversed(statements):
        if not needed.isdisjoint(statement.outputs):
            backwards.append(statement)
            needed.update(value for value in statement.inputs if value not in given)
    return backwards[::-1]
