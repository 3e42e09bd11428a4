"""The rules for steps that hold others: loops, branches, and functions with a backward of their own."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from piper.frontends.batch_axis.kinds import (
    Cause,
    Fact,
    Fragment,
    Kind,
    Mixed,
    Pooled,
    Rows,
    Shared,
    Trail,
    is_zero,
)
from piper.frontends.batch_axis.rules.arithmetic import follow_map
from piper.frontends.batch_axis.rules.visit import Visit
from piper.frontends.batch_axis.steps import Body, Branches, CustomBackward, Loop, Map, Shape, Step

_MOST_TURNS = 8
_EARLIER, _OWN = range(1, 2), range(3, 4)
"""In a scan over the rows, they stand for the positions of the earlier rows, and for that of the present
one. Being apart, they never add up to all rows."""


Run = Callable[[Body, Sequence[Fact]], list[Fact]]


def _facts(visit: Visit) -> list[Fact]:
    return list(map(Fact, map(visit.as_value, visit.kinds), visit.trails, visit.forms))


def _either(visit: Visit, facts: Sequence[Fact], shape: Shape, adds: bool = False) -> Fact:
    """A value that is one of `facts`, or their sum."""
    labels, (kinds, trails, forms) = tuple(range(len(shape))), map(list, zip(*facts, strict=True))
    choosing = Visit(
        visit.step, visit.rows, kinds, trails, forms, [shape] * len(facts), [shape], False
    )
    if not adds and any(isinstance(kind, Rows) for kind in kinds):
        choosing.shapes = [shape if isinstance(k, Rows) else (1,) * len(shape) for k in kinds]
    [kind] = follow_map(
        choosing, Map((labels,) * len(facts), (labels,), added=tuple(range(len(facts))))
    )
    return Fact(kind, Trail.of([*trails, Trail(frozenset(choosing.objections))]), forms[0])


def follow_branches(visit: Visit, rule: Branches, run: Run) -> list[Fact]:
    """The facts of a conditional's results, merged over its branches."""
    choice, *given = _facts(visit)
    if choice.kind not in (Shared(), Shared(zero=True)):
        cause = Cause.POOLS if isinstance(choice.kind, Pooled) else Cause.MIXES
        visit.note(cause, "branches on the batch as a whole, with {}")
    results = zip(*(run(body, given) for body in rule.bodies), strict=True)
    merged = map(_either, [visit] * len(visit.output_shapes), results, visit.output_shapes)
    return [fact._replace(trail=Trail.of([fact.trail, choice.trail])) for fact in merged]


def follow_loop(visit: Visit, rule: Loop, run: Run) -> list[Fact]:
    """The facts of a loop's results, from running its body until what it carries settles."""
    facts, first_sliced = _facts(visit), rule.constants + rule.carried
    constants, carried = facts[: rule.constants], facts[rule.constants : first_sliced]
    sliced = facts[first_sliced:]
    if any(isinstance(fact.kind, Rows) and fact.kind.axis == 0 for fact in sliced):
        return _over_rows(visit, rule, run, constants, carried, sliced)
    sliced = [_moved(fact, -1) for fact in sliced]
    for _ in range(_MOST_TURNS):
        results = run(rule.body, [*constants, *carried, *sliced])
        pairs = zip(carried, results, visit.output_shapes, strict=False)
        before, carried = carried, [_either(visit, [a, b], shape) for a, b, shape in pairs]
        if carried == before:
            break
    else:
        visit.uses_length()
    if rule.condition:
        [goes_on] = run(rule.condition, [*constants, *carried])
        visit.objections += goes_on.trail.objections
        if not isinstance(goes_on.kind, Shared | Rows) or goes_on.kind.growth:
            visit.note(Cause.MIXES, "loops on the batch as a whole, with {}")
    return [*carried, *(_moved(fact, 1) for fact in results[rule.carried :])]


def _moved(fact: Fact, by: int) -> Fact:
    """The same fact with an axis added before the others, or the first one removed."""
    kind = fact.kind
    if isinstance(kind, Rows | Fragment) and kind.axis is not None:
        return fact._replace(kind=replace(kind, axis=kind.axis + by))
    return fact


def _over_rows(
    visit: Visit,
    rule: Loop,
    run: Run,
    constants: list[Fact],
    carried: list[Fact],
    sliced: list[Fact],
) -> list[Fact]:
    """A scan over the rows may map them, and add to what it carries."""
    kinds = [fact.kind for fact in sliced]
    first = next(kind for kind in kinds if isinstance(kind, Rows) and kind.axis == 0)
    if any(
        not isinstance(k, Rows) or replace(k, growth=0) != replace(first, growth=0) for k in kinds
    ):
        return [Fact(kind, Trail.of(visit.trails), None) for kind in visit.mixes("recurs along")]

    def fragment(span: range, growth: float = 0) -> Fragment:
        return Fragment(None, (5,), visit.step, span, (), growth)

    earlier = [Fact(fragment(_EARLIER), Trail(), ("carried", at)) for at in range(len(carried))]
    this_row = [
        each._replace(kind=fragment(_OWN, getattr(each.kind, "growth", 0))) for each in sliced
    ]
    of_one_turn, results = run(rule.body, [*constants, *earlier, *this_row]), []
    for position, (kind, trail, form) in enumerate(of_one_turn):
        if position >= rule.carried and isinstance(kind, Fragment) and kind.span == _OWN:
            kind = replace(first, growth=kind.growth, zero=False)
        elif (
            position < rule.carried and isinstance(kind, Fragment) and _accumulates(kind, position)
        ):
            total = Fact(Pooled("sum", ((kind.growth + 1, visit.step),)), trail, form)
            kind, trail, _ = _either(
                visit, [carried[position], total], visit.output_shapes[position], adds=True
            )
        else:
            objection = visit.objection(Cause.MIXES, "recurs along the batch's rows, with {}")
            kind, trail = Mixed(), trail._replace(objections=frozenset([objection]))
        results.append(Fact(kind, trail, form))
    return results


def _accumulates(result: Fragment, position: int) -> bool:
    """Whether it is what the loop carried at this position, plus terms from the present row."""
    other_addends = [(form, span) for form, span in result.addends if span != _OWN]
    return other_addends == [(("carried", position), _EARLIER)]


def cotangent_of(kind: Kind, step: Step) -> Kind:
    """The kind of a value's gradient, where each microbatch's loss counts for its share."""
    match kind:
        case Rows():
            return replace(kind, growth=-kind.growth, zero=False)
        case Fragment(span=None):
            return Shared(-kind.growth)
        case Fragment():
            return replace(kind, growth=-kind.growth, addends=())
        case Pooled():
            return Shared(1 - kind.growth)
        case Shared():
            return Pooled("sum", ((1 - kind.growth, step),))
    return Mixed()


def follow_custom_backward(visit: Visit, rule: CustomBackward) -> list[Kind]:
    """Each gradient must be of the kind that autograd would give."""
    kinds = [visit.as_value(kind) for kind in visit.kinds]
    for given, gradient in zip(kinds[: rule.inputs], kinds[rule.inputs :], strict=False):
        wanted = cotangent_of(given, visit.step)
        if is_zero(gradient) or isinstance(wanted, Mixed) or isinstance(gradient, Mixed):
            continue
        if isinstance(gradient, Pooled) and gradient.bends:
            visit.note(Cause.MIXES, "has a backward that bends a sum over the batch, in {}")
        elif isinstance(wanted, Rows | Fragment):
            if _arrangement(gradient) not in (_arrangement(wanted), None):
                visit.note(
                    Cause.MIXES, "has a backward that moves rows or uses their number, in {}"
                )
        elif type(gradient) is not type(wanted) or _growths(gradient) != _growths(wanted):
            visit.note(Cause.MADE_UP_GRADIENT, "has a custom backward, {}")
    return kinds[2 * rule.inputs :]


def _arrangement(kind: Kind) -> object:
    if isinstance(kind, Rows) and not kind.blank:
        return kind.axis, kind.blocks, kind.order, kind.growth
    if isinstance(kind, Fragment):
        return kind.axis, kind.span, kind.growth
    return getattr(kind, "growth", 0) or None


def _growths(kind: Kind) -> list[float]:
    if isinstance(kind, Pooled):
        return [growth for growth, _ in kind.terms]
    return [getattr(kind, "growth", 0)]
