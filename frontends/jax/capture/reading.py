"""Gives a loss that is being traced the values of its integer arrays, where Python needs them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from piper.frontends.tape import ValueReads
from piper.frontends.util.trees import Tree

T = TypeVar("T")


def reading(trace: Callable[[Mapping[int, Any]], T], batch: Tree, reads: ValueReads | None) -> T:
    """The result of `trace`, given NumPy arrays for as few of the batch's arrays as it needs.

    JAX does not say which argument's value it lacked. So the loss gets all that it may read, and then
    each is taken away again if the loss traces without it.
    """

    def given(leaves: frozenset[int]) -> T:
        return trace({leaf: batch.leaves[leaf].numpy().copy() for leaf in leaves})

    if reads is None:
        return given(frozenset())
    leaves = reads.allowed
    try:
        result = given(leaves)
    except Exception:
        leaves = reads.readable
        result = given(leaves)
        for leaf in sorted(leaves - reads.allowed, key=lambda at: -batch.leaves[at].numel()):
            with suppress(Exception):
                result = given(leaves - {leaf})
                leaves -= {leaf}
    reads.grants(leaves, at_once=True)
    return result
