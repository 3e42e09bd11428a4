"""Folds a graph's nodes into few enough boxes to lay out in seconds."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate, groupby
from typing import TypeVar

from piper.graph import Graph
from piper.ir.nodes import Node
from piper.ir.offloading import OFFLOAD_KINDS

UNFOLDED, FOLDED = 48, 300
"""The most boxes with one node in each, and the most before the next step of folding."""

Box = list[Node]
Key = Callable[[Node], Hashable]
"""Nodes with the same key share a box."""
Arrows = dict[tuple[int, int], str]
"""The kind of edge from one box to another, by their positions."""
T = TypeVar("T", bound=Hashable)

_BY_PASS = ("compute", "transfer", "all_gather", "reload")


def is_within_a_pass(node: Node) -> bool:
    """Whether a node is a collective in the midst of a pass, as for experts or tensor parallelism."""
    return plain_kind(node) in ("all_to_all", "all_reduce") and node.microbatch is not None


def plain_kind(node: Node) -> str:
    """The kind of a node, or of the one that a rule has replaced by it."""
    return node.replaces or node.kind


def step_of_rule(node: Node) -> Hashable:
    """Tells apart the steps of a rule, which in one box would close a cycle."""
    return node.rule, node.rule_step, node.replaces, node.every


def boxes(nodes: Iterable[Node], key: Key) -> list[Box]:
    by_key: dict[Hashable, Box] = defaultdict(list)
    for node in nodes:
        by_key[key(node)].append(node)
    return list(by_key.values())


def positions(folded: Sequence[Box]) -> dict[str, int]:
    """Returns the position of each node's box, by the node's id."""
    return {node.id: position for position, box in enumerate(folded) for node in box}


def by_tags(tags: Sequence[str]) -> Key:
    """Returns the key by which nodes that differ only in `tags` share a box."""

    def key(node: Node) -> Hashable:
        if not tags:
            return node.id
        moves_weights = bool(node.weights) and node.communicates
        return node.tags.without(*tags), node.meshes, moves_weights, step_of_rule(node)

    return key


def automatic(nodes: Sequence[Node]) -> Key:
    """Returns the key that folds just enough.

    It folds first the layers of each stage, then the pieces of each microbatch, then the middle
    microbatches, then the middle stages.
    """
    if len(nodes) <= UNFOLDED:
        return by_tags(())
    by_pass = _staged(nodes, None, None)
    if any(node.numbers for node in nodes):
        key = _with_pieces_apart(nodes, by_pass)
        if len(set(map(key, nodes))) <= FOLDED:
            return key
    passes = [box[0] for box in boxes(nodes, by_pass)]
    for microbatches, stages in [(None, None), (4, None), (2, None), (1, None), (1, 4), (0, 2)]:
        key = _staged(nodes, microbatches, stages)
        if len(set(map(key, passes))) <= FOLDED:
            break
    return key


def _with_pieces_apart(nodes: Sequence[Node], key: Key) -> Key:
    """Returns `key`, with a box for each piece of a microbatch.

    Whole work before some pieces and after them gets two boxes, as one would close a cycle.
    """
    depths = {node.region: len(node.numbers or ()) for node in nodes if node.region is not None}
    runs = groupby(sorted(depths), key=depths.__getitem__)
    run_of = {region: number for number, (_, run) in enumerate(runs) for region in run}
    run_at, latest = {}, 0
    for node in nodes:  # a collective within a pass follows the compute that it serves
        latest = latest if node.region is None else run_of[node.region]
        run_at[node.id] = latest if node.kind == "compute" or is_within_a_pass(node) else None
    return lambda node: (key(node), node.number, run_at.get(node.id))


def _ends(values: Iterable[T], kept: int | None) -> Callable[[T], object]:
    """Returns a function that tells apart only the first `kept` values, and half as many last ones."""
    if kept is None:
        return lambda value: value
    ordered = list(dict.fromkeys(values))
    ends = {*ordered[:kept], *ordered[len(ordered) - (kept + 1) // 2 :]}
    return lambda value: value if value in ends or value is None else "between"


def _staged(nodes: Sequence[Node], microbatches: int | None, stages: int | None) -> Key:
    """Returns the key with a box for each pass of a stage. The counts are as `_ends` keeps them."""
    computing = [node for node in nodes if node.kind == "compute"] or nodes
    microbatch = _ends(sorted({node.microbatch or 0 for node in computing}), microbatches)
    stage = _ends((node.tags.get("PP") for node in computing), stages)
    mesh = _ends((node.meshes[0] for node in computing), stages)

    # In one box, collectives from before and after a part of the update would close a cycle.
    counts = accumulate(node.kind == "update" for node in nodes)
    updates_before = {node.id: count for node, count in zip(nodes, counts, strict=True)}

    def key(node: Node) -> Hashable:
        if microbatches is None and (node.kind == "update" or node.name == "signal"):
            return node.id
        # The collectives within a pass share its box, as one of their own would close a cycle.
        kind = "compute" if is_within_a_pass(node) else plain_kind(node)
        return (
            kind,
            step_of_rule(node) if node.rule and kind != "compute" else None,
            node.tags.get("PASS") if kind in _BY_PASS else None,
            kind in OFFLOAD_KINDS and bool(node.weights),
            None if node.microbatch is None else microbatch(node.microbatch),
            tuple(map(mesh, node.meshes)),
            stage(node.tags.get("PP")),
            node.id if kind == "update" and stages is None else None,
            updates_before[node.id] if kind in ("all_to_all", "all_reduce") else None,
        )

    return key


def links(graph: Graph, folded: Sequence[Box]) -> Arrows:
    """Returns all dependencies between boxes. Where there are both kinds, data counts."""
    box_of = positions(folded)
    found: Arrows = {}
    for edge in graph.edges:
        source, target = box_of.get(edge.source), box_of.get(edge.target)
        if source is not None and target is not None and source != target:
            found.setdefault((source, target), edge.kind)
    return found


def arrows(graph: Graph, folded: Sequence[Box]) -> Arrows:
    """Returns the arrows between boxes, less those of updates and collectives that others imply."""
    return without_implied(links(graph, folded), folded)


def without_implied(linked: Arrows, folded: Sequence[Box]) -> Arrows:
    """Leaves out the arrows that a longer path implies, if one end is of no microbatch.

    A gather for the whole step, or an update, would else have an arrow for every pass.
    """
    drawn, sources = dict(linked), _sources(linked)
    earlier: dict[int, set[int]] = {}
    try:
        for target in TopologicalSorter(sources).static_order():
            implied = set().union(*(earlier[source] for source in sources[target]))
            earlier[target] = implied | sources[target]
            for source in sources[target] & implied:
                if None in (folded[source][0].microbatch, folded[target][0].microbatch):
                    del drawn[source, target]
    except CycleError:
        pass  # an order with a cycle is worth seeing in full
    return drawn


def longest_path(linked: Arrows) -> int:
    """Counts the boxes on the longest path, which is how many lie side by side.

    If there is a cycle, all of them may.
    """
    sources, lengths = _sources(linked), dict[int, int]()
    try:
        for target in TopologicalSorter(sources).static_order():
            lengths[target] = 1 + max((lengths[source] for source in sources[target]), default=0)
    except CycleError:
        return len(sources)
    return max(lengths.values(), default=0)


def _sources(linked: Arrows) -> dict[int, set[int]]:
    sources: dict[int, set[int]] = defaultdict(set)
    for source, target in linked:
        sources[target].add(source)
    return sources
