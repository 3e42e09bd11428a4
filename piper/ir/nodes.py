"""The nodes and edges of the global DAG."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import groupby, takewhile
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeVar, overload

from piper.ir.recomputation import Kept
from piper.ir.tags import Tags
from piper.util import printing
from piper.util.display import Displayed
from piper.util.speed import quick_constructor

Devices = tuple[int, ...]
"""The numbers of some devices, such as a mesh or one group of a collective."""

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
    number of devices. Groups are the keys of most lookups."""
    is_cheap = len(items) < 16 and all(type(item) is int for item in items)
    return items if is_cheap else _intern(items)


@dataclass(frozen=True, slots=True, repr=False)
class Node:
    """One pass, communication or update in a `Graph`, on all the devices of its mesh at once.

    A node, or any collection of them, goes wherever a selector does.

    Attributes:
        id: Its name in the graph, the plan and every timeline, such as "F.r2.m0". See `docs/plans.md`.
        tags: Its tags, including PASS and KIND.
        meshes: One mesh for compute, the sender's and the receiver's for a transfer, and all that take
            part in a collective.
        stream: The stream that it runs on.
        source: The file and line of the model's code that it comes from.
        region: The number of the region that it belongs to, if it belongs to one.
        microbatch: The number of its microbatch. None for what is done once a step.
        weights: The names of the weights that it uses, communicates or updates.
        nbytes: The bytes that each device communicates. For a gather or a reduce-scatter, the size of
            the whole.
        keeps: Under `piper.recompute`, what its forward pass keeps: "inputs" or "matmuls".
        label: The name of a rule's own compute, or of a kernel in another program's trace.
        experts: For the compute of a layer of experts, how many experts the layer has.
        numbering: Internal. The numbers of regions and microbatches in its graph. Ids mean other work
            once either has changed.
        rule: The name of the rule that has made it, if one has.
        rule_step: Internal. Its place among that rule's nodes for one value, after that of the node
            which it replaces.
        every: If it belongs to `piper.after_update`, it runs in the steps whose number this divides.
        replaces: If a rule has made it, the kind of node that would be there without any rule.
        pieces: How many times each device runs it, each time on a part of its microbatch. That is more
            than 1 on a mesh with fewer replicas than others.
        numbers: If `piper.split` has split only some work, or the tokens: the number of its microbatch,
            unless those are such parts too, and then that of its part in each such split.
        kind: Its tag KIND, such as "compute", "transfer" or "all_reduce".
        communicates: Whether it runs beside the kernels, as communication does, and a rule's own
            compute around that.
    """

    id: str
    tags: Tags
    meshes: tuple[Devices, ...]
    stream: str = COMPUTE_STREAM
    source: str = ""
    region: int | None = None
    microbatch: int | None = None
    weights: tuple[str, ...] = ()
    nbytes: int = 0
    keeps: Kept | None = None
    label: str = ""
    experts: int = field(default=0, compare=False)
    numbering: tuple[int, int] | None = field(default=None, compare=False)
    rule: str = field(default="", compare=False)
    rule_step: tuple[int, ...] = field(default=(), compare=False)
    every: int | None = field(default=None, compare=False)
    replaces: str = field(default="", compare=False)
    pieces: int = field(default=1, compare=False)
    numbers: tuple[int, ...] | None = field(default=None, compare=False)
    kind: str = field(init=False, compare=False)
    communicates: bool = field(init=False, compare=False)

    def __post_init__(self) -> None:
        kind = self.tags.get("KIND")
        object.__setattr__(self, "kind", kind)
        object.__setattr__(self, "communicates", kind not in ("compute", "update"))

    @property
    def number(self) -> str:
        """Which data it works on, as text: "3" for microbatch 3, or "3.1" for a part of it."""
        if self.microbatch is None:
            return ""
        return str(self.microbatch) if self.numbers is None else ".".join(map(str, self.numbers))

    @property
    def activity(self) -> str:
        """Its pass if it is compute, such as "F", and else its kind."""
        return str(self.tags["PASS"]) if self.kind == "compute" else self.kind

    @property
    def devices(self) -> tuple[int, ...]:
        """All the devices that take part in it, each once."""
        return tuple(dict.fromkeys(device for mesh in self.meshes for device in mesh))

    @property
    def name(self) -> str:
        """A short label, such as "F 3", "F 3.1", "send B 3" or "all-reduce"."""
        if self.label:
            return self.label
        if self.microbatch is None:
            return "signal" if self.kind == "transfer" else self.kind.replace("_", "-")
        if self.kind == "compute":
            words = [self.tags["PASS"]]
        elif self.kind == "transfer":
            words = ["send", self.tags["PASS"]]
        elif self.weights:
            words = [self.kind.replace("_", "-")]
        else:
            words = [self.kind.replace("_", "-"), self.tags["PASS"]]
        return " ".join(map(str, [*words, self.number])).rstrip()

    def __repr__(self) -> str:
        return f"<Node {self.id}: {self.tags}>"


new_node = quick_constructor(Node)
"""`Node`, for those of which every microbatch has its own."""


def common_numbers(nodes: Sequence[Node]) -> tuple[int, ...] | None:
    """The `numbers` of a node that serves all of `nodes`: those with which theirs all begin."""
    if nodes[0].numbers is None:
        return None
    columns = zip(*(node.numbers or () for node in nodes), strict=False)
    return tuple(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))


def runs_by_meshes(nodes: Iterable[Node]) -> list[tuple[tuple[Devices, ...], list[Node]]]:
    """The runs of neighbours among `nodes` that are on the same meshes, each with those."""
    return [(meshes, list(run)) for meshes, run in groupby(nodes, attrgetter("meshes"))]


def carries_data(node: Node) -> bool:
    """Whether it has a size: all that runs beside the kernels, but for a rule's own compute."""
    return node.communicates and node.kind != "rule"


class Edge(NamedTuple):
    """A dependency between two nodes of a `Graph`.

    Attributes:
        source: The id of the node that ends first.
        target: The id of the node that starts after it.
        kind: "data" if the target needs the source's result, or "order" if only an order says so.
    """

    source: str
    target: str
    kind: Literal["data", "order"]


class Selection(Sequence[Node], Displayed):
    """A sequence of a graph's nodes, as `Graph.select` returns it.

    It prints as a table, and goes wherever a selector does.

    Args:
        nodes: The nodes.
    """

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


def node_table(nodes: Iterable[Node], needs: Mapping[str, Sequence[str]] | None = None) -> str:
    """A row for each node, with the nodes that it `needs`."""

    def row(node: Node) -> list[str]:
        meshes = (f"[{printing.some(mesh, 8)}]" for mesh in node.meshes)
        on = (" > " if node.kind in ("transfer", "offload", "reload") else " + ").join(meshes)
        traffic = f"{printing.size(node.nbytes)} on {node.stream}" if carries_data(node) else ""
        after = needs.get(node.id) if needs else None
        tags = str(node.tags.without("KIND", "PASS"))
        return [node.id, tags, on, traffic, f"<- {printing.some(after)}" if after else ""]

    return printing.table(map(row, nodes))
