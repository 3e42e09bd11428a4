"""The integer arrays of a batch whose values a trace reads in Python, such as `image_grid_thw`.

They count as part of the batch's shape, so another value means another trace.
"""

from collections.abc import Callable, Collection, Hashable
from typing import TypeVar

from piper.errors import CaptureError
from piper.frontends.tape import ValueReads
from piper.frontends.util.trees import Tree
from piper.util import printing
from piper.util.source_info import warn

T = TypeVar("T")

_TRACES_BEFORE_WARNING = 24


def values_of(data: Tree, leaves: Collection[int]) -> tuple[bytes, ...]:
    """For each array: its contents if it is one of these `leaves`, and else nothing."""
    return tuple(
        leaf.numpy().tobytes() if position in leaves and not leaf.is_meta else b""
        for position, leaf in enumerate(data.leaves)
    )


def _read_later(reads: ValueReads) -> bool:
    """Whether a trace was refused values that it went on to read, and would be given from now on."""
    return any(leaves <= reads.allowed | reads.read for leaves in reads.refused)


class SizeArrays:
    """Finds the arrays that one model's traces must read, and remembers them for later traces."""

    def __init__(self) -> None:
        self._leaves: set[int] | None = None
        """Their positions among the batch's arrays. None while the model traces with no values."""
        self._seen: set[int] = set()

    def key(self, data: Tree) -> Hashable:
        """Equal for microbatches of one shape that one trace serves."""
        return values_of(data, self._leaves or ())

    def traced(self, trace: Callable[[ValueReads | None], T], data: Tree) -> T:
        """The result of `trace`, which is given values only as far as it fails without them."""
        readable = frozenset(
            position
            for position, leaf in enumerate(data.leaves)
            if not (leaf.is_floating_point() or leaf.is_complex() or leaf.is_meta)
        )
        if self._leaves is None:
            try:
                return trace(None)
            except CaptureError:
                if not readable:
                    raise
        allowed = readable.intersection(self._leaves or ())
        while True:
            reads = ValueReads(readable, allowed)
            try:
                result = trace(reads)
                if not _read_later(reads):
                    break
            except CaptureError:
                if not reads.refused:
                    raise
                if not _read_later(reads):
                    allowed |= reads.refused[-1]
            allowed |= reads.read
        self._leaves = reads.read.union(self._leaves or ())
        self._note(data)
        return result

    def _note(self, data: Tree) -> None:
        """Warns once if the values keep changing."""
        if not self._leaves or len(self._seen) >= _TRACES_BEFORE_WARNING:
            return
        self._seen.add(hash(self.key(data)))
        if len(self._seen) == _TRACES_BEFORE_WARNING:
            names = [data.names[leaf] or "the batch" for leaf in sorted(self._leaves)]
            warn(
                f"The model reads the values of {printing.some(names)} in Python, so each new value "
                f"takes a new trace. There have been {len(self._seen)}.\n"
                "Keep sizes to a few values. Work out in the collator what follows from tokens or "
                "masks, such as position_ids, and pass that in the batch."
            )
