"""Scopes as equations of a jaxpr, and which of them count.

Transforms rebuild an Equinox module from its leaves, and `jit` shares one trace among like modules.
So a marker may take a module's leaves, and count only where they stem from certain weights.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from piper.frontends.jax import internals

Origin = str | None
"""The name of the weight that a value stems from, as by a cast or a slice."""

Wanted = tuple[frozenset[Origin], ...] | None
"""For each leaf of a rebuilt module, the origins that make it a tagged one. None for other scopes."""


@contextmanager
def marked(tag: str, *leaves: Any, wanted: Wanted = None) -> Iterator[None]:
    internals.MARKER.bind(*leaves, tag=tag, wanted=wanted)
    yield
    internals.MARKER.bind(tag=None, wanted=None)


def origin_of_results(operands: Iterable[Origin]) -> Origin:
    return next((origin for origin in operands if origin is not None), None)


def opens(marker: Any, origins: Sequence[Origin], inside: Container[str] = ()) -> bool:
    """`inside` are the tags that are open. Of a module and its child, only the outer one is tagged."""
    tag, wanted = marker.params["tag"], marker.params["wanted"]
    if wanted is None:
        return tag is not None
    matching = (origin in names for origin, names in zip(origins, wanted, strict=True))
    return tag not in inside and (not wanted or any(matching))


def opened_within(traced: Any, origins: Sequence[Origin]) -> Iterator[Any]:
    """The markers that open a scope anywhere inside the equation, whose operands have `origins`."""
    for jaxpr in internals.inner_jaxprs(traced):
        # The operands that a branch or a loop's body does not take come first.
        origin_of = dict(zip(reversed(jaxpr.invars), reversed(origins), strict=False))
        for inner in jaxpr.eqns:
            of_operands = [
                None if isinstance(a, internals.Literal) else origin_of.get(a) for a in inner.invars
            ]
            if inner.primitive is internals.MARKER and opens(inner, of_operands):
                yield inner
            yield from opened_within(inner, of_operands)
            origin_of.update(dict.fromkeys(inner.outvars, origin_of_results(of_operands)))
