"""The rules for steps that only move elements: reshapes, slices, joins and strided views."""

from dataclasses import replace

from piper.frontends.batch_axis.kinds import Columns, Filling, Fragment, Index, Kind, Rows, is_zero
from piper.frontends.batch_axis.rules import fragments, layouts
from piper.frontends.batch_axis.rules.arithmetic import follow_map
from piper.frontends.batch_axis.rules.visit import Visit
from piper.frontends.batch_axis.steps import Join, Labels, Map, Slice, Strided, apart_from


def follow_reshape(visit: Visit) -> list[Kind]:
    """The result's kind for a `Reshape`."""
    [kind], [old], [new] = visit.kinds, visit.shapes, visit.output_shapes
    match kind:
        case Rows(order=None):
            if layout := layouts.reshaped(kind.axis, kind.blocks, old, new):
                return [replace(kind, axis=layout[0], blocks=layout[1])]
        case Rows(axis=int(axis)) | Index(axis=axis) | Fragment(axis=int(axis)):
            same = layouts.same_axis(axis, old, new)
            if same is not None:
                return [replace(kind, axis=same)]
            if isinstance(kind, Fragment) and kind.span and axis == 0 and new[0] % old[0] == 0:
                return [_flattened(kind, new[0] // old[0])]
        case _:
            return [visit.as_value(kind)]
    if isinstance(kind, Index):
        return [visit.as_value(kind)]
    return (
        visit.mixes("slices", kind.origin)
        if isinstance(kind, Fragment)
        else visit.mixes("regroups")
    )


def _flattened(kind: Fragment, factor: int) -> Fragment:
    assert kind.span is not None
    span = range(kind.span.start * factor, kind.span.stop * factor)
    return replace(kind, blocks=tuple(block * factor for block in kind.blocks), span=span)


def follow_slice(visit: Visit, rule: Slice) -> list[Kind]:
    return [_sliced(visit, visit.kinds[0], spans) for spans in rule.outputs]


def _sliced(visit: Visit, kind: Kind, spans: tuple[range | int, ...]) -> Kind:
    """The kind of one output of a `Slice`."""
    if isinstance(kind, Filling):
        row = spans[kind.rows.axis]
        kind = kind.rows if isinstance(row, int) and row >= kind.filled else kind
    if not isinstance(kind, Rows | Index | Fragment) or kind.axis is None:
        return visit.as_value(kind)
    taken, size = spans[kind.axis], visit.shapes[0][kind.axis]
    axis = sum(isinstance(each, range) for each in spans[: kind.axis])
    if taken == range(size):
        return replace(kind, axis=axis)
    if isinstance(kind, Index):
        return visit.as_value(kind)
    if isinstance(kind, Fragment) or kind.order:
        return visit.mixes("slices")[0]
    span = taken if isinstance(taken, range) else range(taken, taken + 1)
    if blocks := layouts.sliced(kind.blocks, visit.rows, span):
        return replace(kind, axis=axis, blocks=blocks)
    if span.step != 1:
        return visit.mixes("slices")[0]
    return Fragment(axis if len(span) > 1 else None, kind.blocks, visit.step, span, (), kind.growth)


def follow_join(visit: Visit, rule: Join) -> list[Kind]:
    """The result's kind for a `Join`."""
    kinds, rank = visit.kinds, len(visit.output_shapes[0])
    if any(isinstance(kind, Fragment) for kind in kinds):
        if joined := fragments.follow_join(visit, rule):
            return joined
    is_last = rule.axis == rank - 1 and (rule.stacks or {s[-1] for s in visit.shapes} == {1})
    if is_last and any(isinstance(kind, Index) for kind in kinds):
        return [Columns(tuple(kinds))]
    along = [k for k in kinds if isinstance(k, Rows) and k.axis == rule.axis and not rule.stacks]
    if len(along) == len(kinds) and not any(kind.order for kind in along):
        growths = {kind.growth for kind in along if not kind.zero}
        if len(growths) > 1:
            return visit.uses_length()
        blocks = tuple(block for kind in along for block in kind.blocks)
        return [Rows(rule.axis, blocks, next(iter(growths), 0), zero=all(map(is_zero, along)))]
    labels = apart_from(rule.axis, rank)
    given = tuple(each for each in labels if each is not None) if rule.stacks else labels
    added = tuple(range(len(kinds)))
    return follow_map(visit, Map((given,) * len(kinds), (labels,), "sum", added, verb="adds to"))


def follow_strided(visit: Visit, rule: Strided) -> list[Kind]:
    """The result's kind for a `Strided` view, read or written."""
    base, writes = visit.kinds[0], len(visit.kinds) == 2
    if isinstance(base, Filling):
        return fragments.follow_row_view(visit, rule, base)
    base = visit.as_value(base)
    of_base: Labels = (None,) * len(visit.shapes[0])
    viewed: Labels = (None,) * len(rule.view_shape)
    if isinstance(base, Rows):
        layout = None if base.order else layouts.strided(base.axis, base.blocks, visit.rows, rule)
        if layout is None:
            return fragments.follow_row_view(visit, rule, Filling(base, visit.step, visit.forms[0]))
        if not writes:
            return [replace(base, axis=layout[0], blocks=layout[1])]
        value = visit.kinds[1]
        if isinstance(value, Rows) and (value.blocks == layout[1] or value.blank):
            visit.kinds[1] = replace(value, blocks=base.blocks)
        of_base, viewed = _marked(of_base, base.axis), _marked(viewed, layout[0])
    elif isinstance(base, Fragment) and base.axis is not None:
        return visit.mixes("slices", base.origin)
    elif not writes:
        return [base]
    visit.kinds[0] = base
    return follow_map(visit, Map((of_base, viewed), (of_base,), "sum", (0, 1), verb="regroups"))


def _marked(labels: Labels, axis: int) -> Labels:
    return (*labels[:axis], "rows", *labels[axis + 1 :])
