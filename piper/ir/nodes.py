"""The nodes and edges of the global DAG."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, TypeVar, overload

from piper.ir.recomputation import Kept
from piper.ir.tags import Tags
from piper.util.display import Displayed
from piper.util.printing import node_table

Devices = tuple[int, ...]
"""Devices that do the same work, each on its own replica's data."""

COMPUTE_STREAM = "compute"

T = TypeVar("T")


class _Interned(tuple[Any, ...]):
    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return interned, (tuple(self),)

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()


_intern = lru_cache(maxsize=4096)(_Interned)


def interned(items: tuple[T, ...]) -> tuple[T, ...]:
    """An equal tuple that hashes, and compares with its like, in a time that is the same for any
    number of devices. Meshes and groups are the keys of most lookups."""
    return items if len(items) < 16 and all(type(each) is int for each in items) else _intern(items)


@dataclass(frozen=True, slots=True, repr=False)
class Node:
    """One piece of compute or communication, on all the devices of its mesh at once."""

    id: str
    """Stable: the same work has the same id in the graph, the plan and every timeline."""
    tags: Tags
    meshes: tuple[Devices, ...]
    """One for compute; sender and receiver for a transfer; all that take part in a collective."""
    stream: str = COMPUTE_STREAM
    source: str = ""
    region: int | None = None
    microbatch: int | None = None
    weights: tuple[str, ...] = ()
    nbytes: int = 0
    """What each device communicates. For a gather or a reduce-scatter, the size of the whole."""
    keeps: Kept | None = None
    """Under `recompute`: what is kept from the forward pass for the backward pass."""
    label: str = ""
    """For a kernel in another program's trace: its name."""

    @property
    def kind(self) -> str:
        return str(self.tags["KIND"])

    @property
    def activity(self) -> str:
        """For compute its pass, and for all else its kind."""
        return str(self.tags["PASS" if self.kind == "compute" else "KIND"])

    @property
    def communicates(self) -> bool:
        return self.tags["KIND"] not in ("compute", "update")

    @property
    def devices(self) -> tuple[int, ...]:
        return tuple(device for mesh in self.meshes for device in mesh)

    @property
    def name(self) -> str:
        """A short label, such as "F 3", "send B 3" or "all-reduce"."""
        if self.label:
            return self.label
        if self.kind not in ("compute", "transfer"):
            label = self.kind.replace("_", "-")
            label += (
                f" {self.tags['PASS']}" if self.microbatch is not None and not self.weights else ""
            )
            return label if self.microbatch is None else f"{label} {self.microbatch}"
        if self.microbatch is None:
            return "signal"
        work = f"{self.tags['PASS']} {self.microbatch}"
        return f"send {work}" if self.kind == "transfer" else work

    def __repr__(self) -> str:
        return f"<Node {self.id}: {self.tags}>"


class Edge(NamedTuple):
    """`target` starts after `source` ends, because it needs its data or because an order says so."""

    source: str
    target: str
    kind: Literal["data", "order"]


class Selection(Sequence[Node], Displayed):
    """The nodes that a selector finds in one graph."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = tuple(nodes)

    @overload
    def __getitem__(self, index: int) -> Node: ...
    @overload
    def __getitem__(self, index: slice) -> "Selection": ...
    def __getitem__(self, index: int | slice) -> "Node | Selection":
        return Selection(self._nodes[index]) if isinstance(index, slice) else self._nodes[index]

    def __len__(self) -> int:
        return len(self._nodes)

    def __iter__(self) -> Iterator[Node]:
        return iter(self._nodes)

    def __repr__(self) -> str:
        shown = ", ".join(node.id for node in self._nodes[:4]) + (", ..." if len(self) > 4 else "")
        return f"<Selection of {len(self)} nodes{': ' if shown else ''}{shown}>"

    def __str__(self) -> str:
        return node_table(self._nodes)
