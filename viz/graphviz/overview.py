"""Folds a graph into an overview: a column for each part of the model, with all microbatches in one.

The forward pass runs to the right along one row, and the backward pass back along another. Gathers lie
above their column, and reductions and updates below it.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

from piper.graph import Graph
from piper.ir.nodes import Devices, Node
from piper.ir.offloading import OFFLOAD_KINDS
from piper.ir.tags import Tags, TagValue
from piper.viz.graphviz.folding import plain_kind, step_of_rule
from piper.viz.passes import model_tags

MOST_COLUMNS = 10
"""About as many boxes as can be read side by side in a notebook."""


class Band(IntEnum):
    """The horizontal parts of an overview, from the top down. Each has as many rows as it needs."""

    BEFORE_FORWARD = 0
    FORWARD = 1
    BEFORE_BACKWARD = 2
    BACKWARD = 3
    AFTER_BACKWARD = 4
    UPDATE = 5


_BAND_OF_PASS: dict[object, Band] = {
    "F": Band.FORWARD,
    "B": Band.BACKWARD,
    "BI": Band.BACKWARD,
    "BW": Band.AFTER_BACKWARD,
}
_BAND_BEFORE_PASS: dict[object, Band] = {
    "F": Band.BEFORE_FORWARD,
    "B": Band.BEFORE_BACKWARD,
    "BI": Band.BEFORE_BACKWARD,
}


class GridPlace(NamedTuple):
    """Where a node lies in an overview. Nodes with the same place share a box."""

    band: Band
    what: Hashable
    """Boxes of one band that do the same kind of thing share a row."""
    column: float
    """It ends in a half for what lies between two columns."""
    stage: Hashable = None
    """Boxes of one stage share a frame. What passes between stages has none."""

    @property
    def row(self) -> Hashable:
        return self.band, self.what


class _Stage(NamedTuple):
    tag: TagValue | None
    meshes: tuple[Devices, ...]


_MIDDLE = _Stage("between", ())


class _Work(NamedTuple):
    """A region on one stage, in all of its passes and microbatches."""

    region: int
    stage: _Stage


class _Column(NamedTuple):
    stage: _Stage
    number: int = 0


def places(graph: Graph, nodes: Sequence[Node]) -> dict[str, GridPlace]:
    """Returns the place of each of `nodes`, by id."""
    surroundings = _Surroundings(graph)
    served = {node.id: surroundings.served(node) for node in nodes}
    shown = {work for works in served.values() for work in works}
    computing = sorted((node for node in graph.nodes if node.kind == "compute"), key=_region)
    tags = {_work(node): model_tags(node) for node in computing}
    placer = _Placer(_columns({work: tags[work] for work in tags if work in shown}), surroundings)
    return {node.id: placer.place(node, served[node.id]) for node in nodes}


class _Placer:
    """Finds the place of a node, once the model's work has its columns."""

    def __init__(self, columns: Mapping[_Work, _Column], surroundings: "_Surroundings") -> None:
        self._columns, self._surroundings = columns, surroundings
        self._positions = {column: at for at, column in enumerate(dict.fromkeys(columns.values()))}
        self._columns_on: dict[tuple[Devices, ...], list[_Column]] = defaultdict(list)
        for work, column in columns.items():
            if column not in self._columns_on[work.stage.meshes]:
                self._columns_on[work.stage.meshes].append(column)

    def place(self, node: Node, served: Sequence[_Work]) -> GridPlace:
        kind = plain_kind(node)
        what = (kind, step_of_rule(node), bool(node.weights))
        if not served:
            return self._in_update(node, (what, self._surroundings.updates_before[node.id]))
        column = self._columns[served[0]]
        position, target = self._positions[column], self._positions[self._columns[served[-1]]]
        band = _BAND_OF_PASS.get(node.tags.get("PASS"), Band.AFTER_BACKWARD)
        if kind == "transfer" and target != position:
            goes_right = target > position
            is_in_line = goes_right == (band == Band.FORWARD) and not node.rule
            row = "pass" if is_in_line else (what, goes_right)
            return GridPlace(band, row, self._gap_beside(position, goes_right))
        if kind == "compute" or not (node.weights or kind in OFFLOAD_KINDS):
            return GridPlace(band, "pass", position, column.stage)
        band = _BAND_BEFORE_PASS.get(self._surroundings.next_pass(node), Band.AFTER_BACKWARD)
        if len(node.meshes) > 1 and kind not in OFFLOAD_KINDS:
            return GridPlace(band, what, self._gap_beside(position))
        return GridPlace(band, what, position, column.stage)

    def _in_update(self, node: Node, what: Hashable) -> GridPlace:
        """Places what serves no one column: below a stage of its mesh, or else between stages."""
        if node.meshes not in self._columns_on:
            if len(node.meshes) == 1:  # only updates are drawn, so there are no columns
                self._columns_on[node.meshes] = [_Column(_Stage(None, node.meshes))]
                self._positions[self._columns_on[node.meshes][0]] = len(self._positions)
            else:
                return GridPlace(
                    Band.UPDATE, what, self._gap_beside((len(self._positions) - 1) // 2)
                )
        columns = self._columns_on[node.meshes]
        stage = next((column.stage for column in columns if column.stage != _MIDDLE), _MIDDLE)
        own = [self._positions[column] for column in columns if column.stage == stage]
        return GridPlace(Band.UPDATE, what, own[(len(own) - 1) // 2], stage)

    def _gap_beside(self, position: int, on_right: bool = True) -> float:
        """Returns the nearest gap between the frames of two stages, on that side if there is one."""
        stages = [column.stage for column in self._positions]
        gaps = [at - 0.5 for at in range(1, len(stages)) if stages[at] != stages[at - 1]]
        gaps = [gap for gap in gaps if (gap > position) == on_right] or gaps
        return min(gaps, key=lambda gap: abs(gap - position), default=len(stages) - 0.5)


def _region(node: Node) -> int:
    return node.region or 0


def _work(node: Node) -> _Work:
    return _Work(_region(node), _Stage(node.tags.get("PP"), node.meshes))


class _Surroundings:
    """Finds the compute before and after each node, along the edges of data."""

    def __init__(self, graph: Graph) -> None:
        sources, targets = defaultdict(list), defaultdict(list)
        for source, target, kind in graph.edges:
            if kind == "data":
                sources[target].append(source)
                targets[source].append(target)
        self._before = _nearest_compute(graph.nodes, sources)
        self._after = _nearest_compute(reversed(graph.nodes), targets)
        self._users: dict[tuple[str, Devices], Node] = {}
        self.updates_before: dict[str, int] = {}
        """The most parts of the update on a path to each node. Unequal ones would close a cycle."""
        updates_by_end: dict[str, int] = defaultdict(int)
        for node in graph.nodes:
            count = max((updates_by_end[id] for id in sources[node.id]), default=0)
            self.updates_before[node.id] = count
            updates_by_end[node.id] = count + (node.kind == "update")
            if node.kind == "compute":
                for weight in node.weights:
                    self._users.setdefault((weight, node.meshes[0]), node)

    def served(self, node: Node) -> list[_Work]:
        """Returns the work that a node belongs to: both ends for a transfer, and none for an update."""
        if node.kind == "compute":
            return [_work(node)]
        if node.kind == "update" or self.updates_before[node.id]:
            return []
        if node.weights:
            found = [self._users.get((node.weights[0], node.meshes[0]))]
        elif node.microbatch is None:
            found = []
        else:
            found = [self._before.get(node.id), self._after.get(node.id)]
        return [_work(compute) for compute in found if compute]

    def next_pass(self, node: Node) -> TagValue | None:
        """Returns the pass that needs a node, if one does."""
        return self._after[node.id].tags["PASS"] if node.id in self._after else None


def _nearest_compute(nodes: Iterable[Node], earlier: Mapping[str, list[str]]) -> dict[str, Node]:
    """Hands each compute node on to the other nodes that follow it."""
    nearest: dict[str, Node] = {}
    for node in nodes:
        if node.kind == "compute":
            nearest[node.id] = node
        elif reached := [nearest[id] for id in earlier[node.id] if id in nearest]:
            nearest[node.id] = reached[0]
    return nearest


def _columns(tags: Mapping[_Work, Tags]) -> dict[_Work, _Column]:
    """Divides work, given in the model's order, into the most columns that there is room for."""
    by_stage: dict[_Stage, list[_Work]] = defaultdict(list)
    for work in tags:
        by_stage[work.stage].append(work)
    transfers = len(by_stage) - 1
    for number in (_each_run, _repeats_together):
        columns = {
            work: _Column(stage, position)
            for stage, works in by_stage.items()
            for work, position in zip(works, number([tags[work] for work in works]), strict=True)
        }
        if len(set(columns.values())) + transfers <= MOST_COLUMNS:
            return columns
    if not transfers:
        return columns
    middle = set(list(by_stage)[2:-2]) if len(by_stage) + transfers > MOST_COLUMNS else set()
    return {work: _Column(_MIDDLE if work.stage in middle else work.stage) for work in columns}


def _each_run(tags: Sequence[Tags]) -> list[int]:
    """Numbers the runs of regions with equal tags."""
    return [number for number, (_, run) in enumerate(groupby(tags)) for _ in run]


def _repeats_together(tags: Sequence[Tags]) -> list[int]:
    """Numbers the runs too, but gives one number to all layers after the first of their kind.

    A region repeats an earlier one if it has the same tags with other values.
    """
    numbers = _each_run(tags)
    first_with: dict[frozenset[str], Tags] = {}
    start = None
    for position, region_tags in enumerate(tags):
        names = frozenset(region_tags)
        if names not in first_with:
            first_with[names], start = region_tags, None
        elif region_tags != first_with[names]:
            start = position if start is None else start
            numbers[start : position + 1] = [numbers[start]] * (position + 1 - start)
    return numbers
