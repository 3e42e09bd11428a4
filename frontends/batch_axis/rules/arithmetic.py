"""The rule for a `Map`: rows stay rows or are pooled, and pooled values stay linear or are bent."""

import math
from collections.abc import Sequence
from dataclasses import replace

from piper.frontends.batch_axis.kinds import (
    Cause,
    Fragment,
    Kind,
    Mixed,
    Pooled,
    Rows,
    Shared,
    Terms,
    Trail,
    is_zero,
)
from piper.frontends.batch_axis.rules import fragments
from piper.frontends.batch_axis.rules.visit import Visit
from piper.frontends.batch_axis.steps import Map, ReduceOp, Step


def follow_map(visit: Visit, rule: Map) -> list[Kind]:
    """The kinds of a `Map`'s outputs, by the kinds of its inputs."""
    visit.kinds = kinds = [visit.as_value(kind) for kind in visit.kinds]
    if any(isinstance(kind, Mixed) for kind in kinds):
        visit.absorb()
        return visit.all(Mixed(_terms_beside_mixed(visit, rule)))
    if any(isinstance(kind, Rows | Fragment) for kind in kinds):
        return _on_rows(visit, rule)
    if any(isinstance(kind, Pooled) for kind in kinds):
        return visit.all(_on_pooled(visit, rule))
    growth = growth_of(kinds, rule)
    if growth is None:
        return visit.uses_length()
    return visit.all(Shared(growth, _gives_zero(kinds, rule)))


def growth_of(kinds: Sequence[Kind], rule: Map) -> float | None:
    """The growth of a step's result. None if a factor of the batch's length does not pass through it."""
    growths = [0 if isinstance(k, Pooled) else getattr(k, "growth", 0) for k in kinds]
    if rule.powers:
        return sum(power * growth for power, growth in zip(rule.powers, growths, strict=True))
    if any(growth for at, growth in enumerate(growths) if at not in rule.added):
        return None
    added = {growths[at] for at in rule.added if not is_zero(kinds[at])}
    return None if len(added) > 1 else next(iter(added), 0)


def _gives_zero(kinds: Sequence[Kind], rule: Map) -> bool:
    return bool(rule.added) and all(is_zero(kinds[at]) for at in rule.added)


def _on_rows(visit: Visit, rule: Map) -> list[Kind]:
    """The outputs' kinds where an input has rows."""
    kinds = visit.kinds
    labels = {
        axes[kind.axis]
        for kind, axes in zip(kinds, rule.inputs, strict=True)
        if isinstance(kind, Rows | Fragment) and kind.axis is not None
    }
    cut = next((kind for kind in kinds if isinstance(kind, Fragment)), None)
    if cut and (len(labels) > 1 or None in labels):
        return visit.mixes("slices", cut.origin)
    if None in labels:
        return visit.mixes(rule.verb)
    if len(labels) > 1:
        return visit.give_up(Cause.PAIRS, "pairs every row with the others, in {}")
    label = next(iter(labels), None)
    for kind, axes, shape in zip(kinds, rule.inputs, visit.shapes, strict=True):
        if isinstance(kind, Shared) and labels and label in axes and shape[axes.index(label)] > 1:
            return visit.give_up(Cause.LENGTH, "treats each row by its position, in {}")
        if isinstance(kind, Pooled):
            note_reuse(visit, kind)
    growth = growth_of(kinds, rule)
    if growth is None:
        return visit.uses_length()
    if cut:
        return fragments.follow_map(visit, rule, label, growth)

    held = [kind for kind in kinds if isinstance(kind, Rows)]
    first = next((kind for kind in held if not kind.blank), held[0])
    if any(not k.blank and (k.blocks, k.order) != (first.blocks, first.order) for k in held):
        sort = next((kind.order for kind in held if kind.order), None)
        return visit.mixes("sorts", sort) if sort else visit.mixes("regroups")
    if label in rule.normalises:
        cause = Cause.BATCH_NORM if rule.is_batch_norm else Cause.STATISTIC
        visit.note(cause, "normalises over the batch's rows, with {}")
    rows = replace(first, growth=growth, zero=_gives_zero(kinds, rule))
    return [
        replace(rows, axis=axes.index(label))
        if label in axes
        else pool(visit, rule.reduces, growth, shape)
        for axes, shape in zip(rule.outputs, visit.output_shapes, strict=True)
    ]


def note_reuse(visit: Visit, statistic: Pooled) -> None:
    cause = Cause.BATCH_NORM if statistic.tracked else Cause.REUSES
    visit.note(cause, "applies {} to the rows and a number pooled over the batch")


def pool(visit: Visit, reduces: ReduceOp, growth: float, shape: Sequence[int]) -> Pooled:
    """The result of a reduction over rows."""
    wide, step, tracked = math.prod(shape) > 1, visit.step, visit.updates_state
    if reduces in ("sum", "mean"):
        terms = ((growth + 1 if reduces == "sum" else growth, step),)
        return Pooled("sum", terms, wide=wide, tracked=tracked)
    layers = Trail.of(visit.trails).layers if wide else 0
    bend = visit.objection(
        Cause.POOLS, "takes {} over the batch, which is not a mean", layers=layers
    )
    combine = reduces if reduces in ("max", "min") and not growth else None
    return Pooled(combine, ((0, step),), frozenset([bend]), wide, tracked)


def _on_pooled(visit: Visit, rule: Map) -> Pooled:
    """The result's kind where all inputs are pooled or shared."""
    kinds, step = visit.kinds, visit.step
    pooled = {at: kind for at, kind in enumerate(kinds) if isinstance(kind, Pooled)}
    computed = [kind for at, kind in pooled.items() if visit.trails[at].late] or [*pooled.values()]
    result = Pooled(
        None,
        (),
        frozenset().union(*(kind.bends for kind in pooled.values())),
        all(kind.wide for kind in computed),
        all(kind.tracked for kind in pooled.values()),
        any(kind.has_length for kind in pooled.values()),
    )
    terms = _linear_terms(visit, rule)
    is_sum = terms and len(terms) == 1 and all(kind.combine == "sum" for kind in pooled.values())
    if not is_sum and any(isinstance(kind, Shared) and kind.growth for kind in kinds):
        result = replace(result, has_length=True)
    if terms:
        return replace(result, combine="sum" if is_sum else None, terms=terms)

    growths = [getattr(kind, "growth", 0) for kind in kinds]
    growth = max(growths[at] for at in rule.added or pooled)  # as in `maximum(count, 1)`
    if rule.powers:
        growth = sum(power * each for power, each in zip(rule.powers, growths, strict=True))
    text = "applies {} to a number pooled over the batch"
    late = (at for at in pooled if rule.powers and visit.trails[at].late)
    if any(rule.powers[at] < 0 < growths[at] for at in late):
        text += " (a count must follow from the batch alone, not from weights or random numbers)"
    bend = visit.objection(
        Cause.POOLS, text, layers=Trail.of(visit.trails).layers if result.wide else 0
    )
    return replace(result, terms=((growth, step),), bends=result.bends | {bend})


def _linear_terms(visit: Visit, rule: Map) -> Terms | None:
    """The result's terms, if the step is linear in the inputs that are not shared."""
    kinds = visit.kinds
    varying = [at for at, kind in enumerate(kinds) if not isinstance(kind, Shared)]
    if rule.reduces not in ("sum", "mean") and _reduces(rule):
        return None
    if rule.powers and len(varying) == 1 and rule.powers[varying[0]] == 1:
        factor = growth_of([k if isinstance(k, Shared) else Shared() for k in kinds], rule) or 0
        return tuple((g + factor, step) for g, step in getattr(kinds[varying[0]], "terms", ()))
    others = (kind for at, kind in enumerate(kinds) if at not in rule.added)
    if not set(varying) <= set(rule.added) or any(getattr(kind, "growth", 0) for kind in others):
        return None
    by_growth: dict[float, Step] = {}
    for kind in (kinds[at] for at in rule.added):
        if isinstance(kind, Pooled | Mixed):
            by_growth = dict(kind.terms) | by_growth
        elif isinstance(kind, Shared) and not kind.zero:
            by_growth.setdefault(kind.growth, visit.step)
    return tuple(sorted(by_growth.items()))


def _reduces(rule: Map) -> bool:
    return any(label not in rule.outputs[0] for labels in rule.inputs for label in labels)


def _terms_beside_mixed(visit: Visit, rule: Map) -> Terms:
    """The terms of a mixed scalar. They show a sum, even if a contrastive loss is added to it."""
    is_scalar = all(math.prod(shape) == 1 for shape in visit.shapes)
    has_pooled = any(getattr(kind, "terms", ()) for kind in visit.kinds)
    return (_linear_terms(visit, rule) or ()) if is_scalar and has_pooled else ()
