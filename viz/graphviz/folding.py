"""Folds a graph's nodes into few enough boxes to lay out in seconds."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from piper.graph import Graph
from piper.ir.nodes import Node

UNFOLDED, FOLDED = 48, 300
"""The most boxes with one node in each, and the most before the next step of folding."""

Box = list[Node]
Key = Callable[[Node], Hashable]
Arrows = dict[tuple[int, int], str]
T = TypeVar("T", bound=Hashable)


def is_within_a_pass(node: Node) -> bool:
    return node.kind in ("all_to_all", "all_reduce") and node.microbatch is not None


def boxes(nodes: Iterable[Node], key: Key) -> list[Box]:
    found: dict[Hashable, Box] = defaultdict(list)
    for node in nodes:
        found[key(node)].append(node)
    return list(found.values())


def by_tags(tags: Sequence[str]) -> Key:
    """Nodes that differ in nothing else share a box."""

    def key(node: Node) -> Hashable:
        own = node.tags.without(*tags)
        return (own, node.meshes, bool(node.weights) and node.communicates) if tags else node.id

    return key


def automatic(nodes: Sequence[Node]) -> Key:
    """First the layers of each stage, then the middle microbatches, then the middle stages."""
    if len(nodes) <= UNFOLDED:
        return by_tags(())
    passes = [box[0] for box in boxes(nodes, _staged(nodes, None, None))]
    for microbatches, stages in [(None, None), (4, None), (2, None), (1, None), (1, 4), (0, 2)]:
        key = _staged(nodes, microbatches, stages)
        if len(set(map(key, passes))) <= FOLDED:
            break
    return key


def _ends(values: Iterable[T], kept: int | None) -> Callable[[T], object]:
    """Tells apart only the first and the last few."""
    if kept is None:
        return lambda value: value
    ordered = list(dict.fromkeys(values))
    ends = {*ordered[:kept], *ordered[len(ordered) - (kept + 1) // 2 :]}
    return lambda value: value if value in ends or value is None else "between"


def _staged(nodes: Sequence[Node], microbatches: int | None, stages: int | None) -> Key:
    computing = [node for node in nodes if node.kind == "compute"] or nodes
    piece = _ends(sorted({node.microbatch or 0 for node in computing}), microbatches)
    stage = _ends((node.tags.get("PP") for node in computing), stages)
    mesh = _ends((node.meshes[0] for node in computing), stages)

    def key(node: Node) -> Hashable:
        if microbatches is None and (node.kind == "update" or node.name == "signal"):
            return node.id
        # The collectives within a pass share its box, as one of their own would close a cycle.
        kind = "compute" if is_within_a_pass(node) else node.kind
        return (
            kind,
            node.tags.get("PASS") if kind in ("compute", "transfer", "all_gather") else None,
            None if node.microbatch is None else piece(node.microbatch),
            tuple(map(mesh, node.meshes)),
            stage(node.tags.get("PP")),
            node.id if kind == "update" and stages is None else None,
        )

    return key


def arrows(graph: Graph, found: Sequence[Box]) -> Arrows:
    """Leaves out the arrows into an update or a collective that other arrows imply."""
    box_of = {node.id: at for at, box in enumerate(found) for node in box}
    drawn: Arrows = {}
    sources: dict[int, set[int]] = defaultdict(set)
    for edge in graph.edges:
        source, target = box_of.get(edge.source), box_of.get(edge.target)
        if source is not None and target is not None and source != target:
            drawn.setdefault((source, target), edge.kind)
            sources[target].add(source)
    earlier: dict[int, set[int]] = {}
    try:
        for target in TopologicalSorter(sources).static_order():
            implied = set().union(*(earlier[source] for source in sources[target]))
            earlier[target] = implied | sources[target]
            if found[target][0].microbatch is None:
                for source in sources[target] & implied:
                    del drawn[source, target]
    except CycleError:
        pass  # an order with a cycle is worth seeing in full
    return drawn
