"""The rules for work on some of the rows, as in a Python loop or a loss that is computed in chunks.

It is right once the same computation has been done on all rows, and its results are joined or added up.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from piper.frontends.batch_axis.kinds import Filling, Fragment, Kind, Pooled, Rows, Shared, is_zero
from piper.frontends.batch_axis.rules.visit import Visit
from piper.frontends.batch_axis.steps import Join, Map, Strided

Addends = tuple[tuple[Hashable, range], ...]


def follow_map(visit: Visit, rule: Map, label: Hashable, growth: float) -> list[Kind]:
    """The outputs' kinds where an input is a fragment. `label` is that of their axis, if they have one."""
    cuts = {at: kind for at, kind in enumerate(visit.kinds) if isinstance(kind, Fragment)}
    first = replace(next(iter(cuts.values())), growth=growth, addends=())
    others = [kind for at, kind in enumerate(visit.kinds) if at not in cuts]
    has_all_rows = any(isinstance(kind, Rows) and not kind.blank for kind in others)
    if has_all_rows or any(kind.blocks != first.blocks for kind in cuts.values()):
        return visit.mixes("slices", first.origin)

    is_together = all(
        kind.span == first.span and (kind.axis is None) == (first.axis is None)
        for kind in cuts.values()
    )
    if label is None and rule.is_addition and all(map(is_zero, others)):
        addends = tuple(each for at, kind in cuts.items() for each in _addends(visit, at, kind))
        span = first.span if is_together else None
        return visit.all(_completed(visit, replace(first, span=span, addends=addends)))
    if first.span is None and len(cuts) == 1 and _is_linear(rule, next(iter(cuts)), others):
        rest = tuple(form for at, form in enumerate(visit.forms) if at not in cuts)
        [cut] = cuts.values()
        addends = tuple(((visit.step.name, rest, form), span) for form, span in cut.addends)
        return visit.all(replace(first, addends=addends))
    if first.span is None or not is_together or label in rule.normalises:
        return visit.mixes("slices", first.origin)

    outputs: list[Kind] = []
    for labels in rule.outputs:
        if label is None or label in labels:
            outputs.append(replace(first, axis=None if label is None else labels.index(label)))
        elif rule.reduces == "sum":
            form = visit.step.name, rule, *visit.forms
            outputs.append(replace(first, axis=None, span=None, addends=((form, first.span),)))
        else:
            return visit.mixes("slices", first.origin)
    return outputs


def _is_linear(rule: Map, position: int, others: Sequence[Kind]) -> bool:
    is_factor = bool(rule.powers) and rule.powers[position] == 1
    is_copy = rule.added == (position,)
    return (is_factor or is_copy) and all(isinstance(kind, Shared) for kind in others)


def _addends(visit: Visit, position: int, kind: Fragment) -> Addends:
    return kind.addends or ((visit.forms[position], kind.span or range(0)),)


def _completed(visit: Visit, total: Fragment) -> Kind:
    """`total` as a sum over the batch, if each computation in it has covered all rows equally often."""
    edges: Counter[tuple[Hashable, int]] = Counter()
    for form, span in total.addends:
        edges[form, span.start] += 1
        edges[form, span.stop] -= 1
    ends = 0, visit.rows * sum(total.blocks)
    if any(count and position not in ends for (_, position), count in edges.items()):
        return total
    return Pooled("sum", ((total.growth + 1, visit.step),))


def follow_join(visit: Visit, rule: Join) -> list[Kind] | None:
    """The result's kind where fragments from different positions are joined, or else None."""
    cuts = [kind for kind in visit.kinds if isinstance(kind, Fragment)]
    first = cuts[0]
    if len(cuts) < len(visit.kinds) or all(k.span and k.span == first.span for k in cuts):
        return None
    spans = [kind.span or (kind.addends[0][1] if len(kind.addends) == 1 else None) for kind in cuts]
    is_alike = len({*visit.forms}) == len({(k.axis, k.blocks, k.growth) for k in cuts}) == 1
    positions = [position for span in spans for position in span or [-1]]
    if is_alike and positions == list(range(visit.rows * sum(first.blocks))):
        if first.span and first.axis is None:
            per_position = 1 if rule.stacks else visit.shapes[0][rule.axis]
            return [
                Rows(rule.axis, tuple(block * per_position for block in first.blocks), first.growth)
            ]
        if first.span and first.axis == rule.axis and not rule.stacks:
            return [Rows(rule.axis, first.blocks, first.growth)]
    return visit.mixes("slices", first.origin)


def follow_row_view(visit: Visit, rule: Strided, base: Filling) -> list[Kind]:
    """The result's kind for a view that does not take the same of every row, as `out[i] = ...` makes."""
    rows, stride = base.rows, rule.strides[base.rows.axis]
    row, offset = divmod(rule.offset, stride or 1)
    steps = zip(rule.view_shape, rule.view_strides, strict=True)
    reach = offset + sum((size - 1) * step for size, step in steps)
    if rows.order or rows.blocks != (1,) or reach >= stride or row < base.filled:
        return visit.mixes("slices")
    span = range(row, row + 1)
    if len(visit.kinds) == 1:
        return [Fragment(None, rows.blocks, visit.step, span, (), rows.growth)]
    value, written = visit.kinds[1], (visit.forms[1], replace(rule, offset=offset))
    is_own = isinstance(value, Fragment | Shared) and getattr(value, "span", span) == span
    is_next = row == base.filled and (not row or written == base.written)
    if not (is_own and is_next and getattr(value, "growth", 0) == rows.growth):
        return visit.mixes("slices")
    if row + 1 == visit.rows:
        return [replace(rows, blank=False, zero=False)]
    return [replace(base, written=written, filled=row + 1)]
