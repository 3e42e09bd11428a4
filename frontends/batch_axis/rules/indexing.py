"""The rules for indices along the batch's axis: positions, sorts, and the lookups that use them.

A lookup is right if every row reads or writes only itself, as in `x[arange(len(x)), last]`. So is a sort of
all tokens that is undone again, as around a layer of experts.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from piper.frontends.batch_axis.kinds import Columns, Index, Kind, Pooled, Rows, Shared, Trail
from piper.frontends.batch_axis.rules import layouts
from piper.frontends.batch_axis.rules.arithmetic import follow_map
from piper.frontends.batch_axis.rules.visit import Visit
from piper.frontends.batch_axis.steps import Labels, Lookup, Map, Sort, Step, apart_from

_MOST_POSITIONS = 2**16
"""How many positions are followed at each end of an axis."""


def positions(axis: int, size: int, origin: Step) -> Index:
    """What `arange` gives for an axis with rows."""
    ends = np.arange(min(size, _MOST_POSITIONS)), np.arange(max(0, size - _MOST_POSITIONS), size)
    followed = ends[0] if size <= _MOST_POSITIONS else np.concatenate(ends)
    return Index(axis, size, followed, followed, origin)


def follow_arithmetic(visit: Visit, rule: Map, numbers: list[Any]) -> list[Kind] | None:
    """The result's kind for arithmetic on indices, or None if it cannot be followed.

    At least one input is an `Index`. `numbers` has None for each input that is no single number.
    """
    indices = {at: kind for at, kind in enumerate(visit.kinds) if isinstance(kind, Index)}
    first = next(iter(indices.values()))
    labels = {rule.inputs[at][kind.axis] for at, kind in indices.items()}
    label = labels.pop()
    is_one = len({(kind.blocks and kind.origin, kind.inverse) for kind in indices.values()}) == 1
    if labels or not is_one or label is None or label not in rule.outputs[0]:
        return None
    moved = replace(first, axis=rule.outputs[0].index(label))
    if rule.on_integers is None:
        is_copy = len(visit.kinds) == 1 and rule.added and set(rule.inputs[0]) <= {*rule.outputs[0]}
        return [moved] if is_copy else None
    operands = [indices[at].values if at in indices else each for at, each in enumerate(numbers)]
    if any(each is None for each in operands):
        return None
    with np.errstate(all="ignore"):
        return [replace(moved, values=rule.on_integers(*operands))]


def _is_plain(index: Index) -> bool:
    return np.array_equal(index.values, index.positions)


def follow_sort(visit: Visit, rule: Sort) -> list[Kind]:
    """The outputs' kinds for a `Sort`. One along the rows is remembered, as it may be undone."""
    keys, rank = visit.kinds[0], len(visit.shapes[0])
    if rank == 1 and isinstance(keys, Rows) and not keys.order:
        return [_sorted(visit, kind, keys) for kind in visit.kinds]
    if rank == 1 and isinstance(keys, Index) and keys.blocks and _is_plain(keys):
        counted = visit.kinds[-1]
        if len(visit.kinds) == 2 and isinstance(counted, Index):
            if not counted.blocks and _is_plain(counted):
                return [counted, replace(keys, inverse=not keys.inverse)]
    labels = (apart_from(rule.axis, rank),) * len(visit.kinds)
    return follow_map(visit, Map(labels, labels, verb="sorts"))


def _sorted(visit: Visit, kind: Kind, keys: Rows) -> Kind:
    if isinstance(kind, Rows) and (kind.blocks, kind.order) == (keys.blocks, None):
        return replace(kind, order=visit.step, blank=False)
    if isinstance(kind, Index) and not kind.blocks:
        return replace(kind, origin=visit.step, blocks=keys.blocks)
    return visit.mixes("sorts")[0]


def follow_grouped(visit: Visit) -> list[Kind]:
    """Rows that were sorted by group, with the groups' sizes, each get their own group's weights."""
    rows, sizes, *weights = visit.kinds
    is_sorted = isinstance(rows, Rows) and rows.axis == 0 and rows.order and not rows.growth
    if is_sorted and isinstance(sizes, Pooled) and all(each == Shared() for each in weights):
        return [rows]
    labels = tuple((None,) * len(shape) for shape in visit.shapes)
    return follow_map(visit, Map(labels, ((None, None),), verb="regroups"))


def follow_lookup(visit: Visit, rule: Lookup) -> list[Kind]:
    """The result's kind for a `Lookup`, which must keep each row to itself."""
    table, labels = visit.kinds[0], rule.labels
    given = list(visit.kinds)
    for axis, position, column in rule.indices:
        index = given[position]
        columns = list(index.columns) if isinstance(index, Columns) else [index]
        picker = columns[column if isinstance(index, Columns) else 0]
        if not isinstance(table, Rows) or table.axis != axis:
            continue
        if not isinstance(picker, Index):
            return visit.mixes("selects among")
        picked_rows = _own_rows(visit, table, picker)
        if picked_rows is None:
            return visit.mixes("selects among")
        label = labels.inputs[position][picker.axis]
        rest = [visit.as_value(kind) for kind in columns if kind is not picker]
        if any(_clashes(kind, picked_rows, picker.axis) for kind in rest):
            return visit.mixes("selects among")
        beside = next(
            (kind for kind in rest if isinstance(kind, Rows) and not kind.blank), picked_rows
        )
        visit.kinds[position] = replace(beside, axis=picker.axis, growth=0, zero=False)
        visit.kinds[0] = replace(picked_rows, axis=axis)
        labels = replace(labels, inputs=(_with(labels.inputs[0], axis, label), *labels.inputs[1:]))
        if rule.writes:
            labels = replace(labels, outputs=(_with(labels.outputs[0], axis, label),))
            return _written(visit, labels, table, picker)
    if rule.writes == "add" and not isinstance(table, Rows):
        return _histogram(visit, labels)
    return follow_map(visit, labels)


def _clashes(kind: Kind, rows: Rows, axis: int) -> bool:
    """Whether another column of indices is out of step with the one that picks the rows."""
    if isinstance(kind, Rows):
        is_in_step = (
            kind.blank or rows.blank or (kind.blocks, kind.order) == (rows.blocks, rows.order)
        )
        return kind.axis != axis or not is_in_step or bool(kind.growth)
    return not isinstance(kind, Shared)


def _with(labels: Labels, axis: int, label: object) -> Labels:
    return (*labels[:axis], label, *labels[axis + 1 :])


def _own_rows(visit: Visit, table: Rows, index: Index) -> Rows | None:
    """The table's rows in the index's arrangement, if each position picks from its own row."""
    size = visit.shapes[0][table.axis]
    if index.inverse:
        is_undone = table.order is index.origin and _is_plain(index)
        return replace(table, order=None) if is_undone else None
    if not index.blocks and index.size == size and _is_plain(index):
        return table
    blocks = index.blocks or (index.size // visit.rows,)
    if table.order or index.values.min() < 0 or index.values.max() >= size:
        return None
    picked = layouts.row_of(table.blocks, visit.rows, index.values)
    if not np.array_equal(picked, layouts.row_of(blocks, visit.rows, index.positions)):
        return None
    return replace(table, blocks=blocks, order=index.origin if index.blocks else None, blank=False)


def _written(visit: Visit, labels: Map, table: Rows, index: Index) -> list[Kind]:
    if index.inverse:
        return visit.mixes("sorts", index.origin)
    [result] = follow_map(visit, labels)
    if isinstance(result, Rows) and (index.blocks or index.size != visit.shapes[0][table.axis]):
        result = replace(result, blocks=table.blocks, order=None)
    return [result]


def _histogram(visit: Visit, labels: Map) -> list[Kind]:
    """Adds rows to a table that has none: the table, plus a sum over the rows."""
    table, visit.kinds[0] = visit.kinds[0], Shared(zero=True)
    [total] = follow_map(visit, replace(labels, reduces="sum"))
    axes = tuple(range(len(visit.shapes[0])))
    adding = replace(
        visit,
        kinds=[table, total],
        trails=[visit.trails[0], Trail.of(visit.trails[1:])],
        shapes=[visit.shapes[0]] * 2,
    )
    return follow_map(adding, Map((axes, axes), (axes,), added=(0, 1)))
