"""Walks the whole batch's steps, and works out each value's kind."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace

from piper.frontends.batch_axis.kinds import (
    Cause,
    CountUse,
    Fact,
    Filling,
    Fragment,
    Index,
    Kind,
    Pooled,
    Rows,
    Shared,
    Trail,
    is_zero,
)
from piper.frontends.batch_axis.pairing import PairedTraces
from piper.frontends.batch_axis.rules import indexing, moving, nesting, sizes
from piper.frontends.batch_axis.rules.arithmetic import follow_map
from piper.frontends.batch_axis.rules.visit import Visit
from piper.frontends.batch_axis.steps import (
    Arange,
    Body,
    Branches,
    Cotangent,
    CustomBackward,
    Grouped,
    Join,
    Lookup,
    Loop,
    Map,
    Opaque,
    Reshape,
    Slice,
    Sort,
    Step,
    Strided,
    behind,
)
from piper.frontends.tape import Tape, descendants

MayFeed = Callable[[CountUse, Mapping[int, Fact]], bool]
"""Whether the host may feed the whole batch's count there, given the facts so far."""
Amend = Callable[[int, Mapping[int, Fact]], Fact]
"""Gives the fact to go on with for a value, whose own is the latest of the facts so far."""


class RowPropagation:
    """Follows the batch's axis through all steps, and has a `Fact` for each value.

    `split` are the batch's arrays that are cut into microbatches.
    """

    def __init__(
        self,
        traces: PairedTraces,
        split: Collection[int],
        may_feed: MayFeed,
        trains: bool,
        amend: Amend | None = None,
    ) -> None:
        self._trains, self._amend = trains, amend
        self._traces, self._program, self._may_feed = traces, traces.whole, may_feed
        tape = traces.whole.tape
        self._in_state = behind(self._program.steps, _running_statistics(tape))
        self._numbers = sizes.Numbers(traces)
        self.facts: dict[int, Fact] = {}
        self.pools: dict[Step, int] = {}
        """The reductions over rows, each with the layers behind it."""
        self.by_length: set[Step] = set()
        """The means over rows, and the steps that apply the batch's length."""
        for value in tape.meta.batch_leaves:
            self._note(value, Fact(Rows(0, (1,)) if value in split else Shared(), Trail(), value))
        for value in tape.meta.key_parts:
            self.facts[value] = Fact(Shared(), Trail(late=True, fresh=True), value)
        for bit, (value, name) in enumerate(tape.meta.weight_names.items()):
            array, trainable = tape.values[value], tape.meta.weights[name].trainable
            # A temperature or fixed weights of classes make no layer.
            is_layer = len(array.shape) > 1 or (trainable and array.size > 1)
            trail = Trail(
                layers=1 << bit if is_layer else 0, late=value not in tape.meta.known_early
            )
            self.facts[value] = Fact(Shared(), trail, value)
        self._follow(self._program.steps)

    def _follow(self, steps: Sequence[Step]) -> None:
        for step in steps:
            for value, fact in zip(step.outputs, self._results(step), strict=True):
                self._note(value, fact)

    def _note(self, value: int, fact: Fact) -> None:
        self.facts[value] = fact
        if self._amend:
            self.facts[value] = self._amend(value, self.facts)

    def _run(self, body: Body, given: Sequence[Fact]) -> list[Fact]:
        self.facts.update(zip(body.inputs, given, strict=True))
        self._follow(body.steps)
        return [self.facts[value] for value in body.outputs]

    def _visit(self, step: Step) -> Visit:
        program = self._program
        visit = Visit(
            step,
            self._traces.rows,
            [],
            [],
            [],
            [program.shapes[value] for value in step.inputs],
            [program.shapes[value] for value in step.outputs],
            step in self._in_state,
        )
        for position, value in enumerate(step.inputs):
            literal = program.literals.get(value)
            if literal is None:
                kind, trail, form = self.facts[value]
            else:
                kind, trail = sizes.of_literal(visit, self._traces, position), Trail()
                form = literal.tobytes() if literal.size <= 2**10 else value
            visit.kinds.append(kind)
            visit.trails.append(trail)
            visit.forms.append(form)
        return visit

    def _results(self, step: Step) -> list[Fact]:
        visit = self._visit(step)
        if isinstance(step.rule, Loop | Branches):
            return self._nested(visit, step.rule)
        if isinstance(step.rule, CustomBackward) and not self._trains:
            return [self.facts[value] for value in step.inputs[2 * step.rule.inputs :]]
        if isinstance(step.rule, Map):
            self._feed_counts(visit, step.rule)
        given = list(visit.kinds)
        is_rowwise = any(isinstance(kind, Rows) for kind in given)
        folded = self._numbers.fold(step)
        kinds = folded if folded and not is_rowwise else self._apply(visit)
        if self._traces.has_other_settings(step) and not _cuts_rows(step, given):
            kinds = visit.uses_length()
        kinds = [sizes.resized(visit, self._traces, at, kind) for at, kind in enumerate(kinds)]

        trail = Trail.of([*visit.trails, Trail(frozenset(visit.objections))])
        if step.operation is not None and step.operation.random:
            trail = trail._replace(late=True)
        if is_rowwise and any(isinstance(kind, Pooled) for kind in kinds):
            self.pools[step] = trail.layers
        if _goes_by_length(step, given, visit.trails):
            self.by_length.add(step)
        if isinstance(kinds[0] if kinds else None, Rows) and _applies_weights(given, visit.trails):
            trail = _within_a_layer(trail)
        return [Fact(kind, trail, _form(visit, given, at, kind)) for at, kind in enumerate(kinds)]

    def _nested(self, visit: Visit, rule: Loop | Branches) -> list[Fact]:
        if isinstance(rule, Loop):
            facts = nesting.follow_loop(visit, rule, self._run)
        else:
            facts = nesting.follow_branches(visit, rule, self._run)
        over_rows = any(isinstance(k, Rows) and k.axis == 0 for k in _sliced(visit, rule))
        if self._traces.has_other_settings(visit.step) and not over_rows:
            visit.uses_length()
        of_step, form = Trail(frozenset(visit.objections)), hash((visit.step.source, *visit.forms))
        return [
            Fact(f.kind, Trail.of([f.trail, of_step]), (form, at)) for at, f in enumerate(facts)
        ]

    def _apply(self, visit: Visit) -> list[Kind]:
        rule = visit.step.rule
        match rule:
            case Map():
                return self._on_indices(visit, rule) or follow_map(visit, rule)
            case Reshape():
                return sizes.blank_reshape(visit, self._traces) or moving.follow_reshape(visit)
            case Slice():
                return moving.follow_slice(visit, rule)
            case Join():
                return moving.follow_join(visit, rule)
            case Strided():
                return moving.follow_strided(visit, rule)
            case Arange():
                return [Shared()]
            case Lookup():
                return indexing.follow_lookup(visit, rule)
            case Sort():
                return indexing.follow_sort(visit, rule)
            case Grouped():
                return indexing.follow_grouped(visit)
            case Cotangent():
                return [nesting.cotangent_of(visit.kinds[0], visit.step)]
            case CustomBackward():
                return nesting.follow_custom_backward(visit, rule)
            case Opaque():
                return sizes.follow_opaque(visit, self._traces, rule)
        raise AssertionError(rule)

    def _on_indices(self, visit: Visit, rule: Map) -> list[Kind] | None:
        if not any(isinstance(kind, Index) for kind in visit.kinds):
            return None
        if rule.draws and any(trail.fresh for trail in visit.trails):
            # Positions that are folded into Piper's key only make the rows' keys differ.
            visit.kinds = [
                Rows(k.axis, (k.size // visit.rows,), blank=True) if isinstance(k, Index) else k
                for k in visit.kinds
            ]
            return None
        if rule.draws:
            return visit.give_up(
                Cause.SAME_NOISE, "makes the rows' keys from a key of its own, with {}"
            )
        pairs = zip(visit.kinds, self._numbers.of_inputs(visit.step), strict=True)
        numbers = [0 if is_zero(kind) else pair and pair[0] for kind, pair in pairs]
        return indexing.follow_arithmetic(visit, rule, numbers)

    def _feed_counts(self, visit: Visit, rule: Map) -> None:
        """Turns counts among the inputs into shared values, if the host can feed the whole batch's."""
        kinds = list(visit.kinds)
        early = [
            position
            for position, kind in enumerate(kinds)
            if isinstance(kind, Pooled) and not visit.trails[position].late and not kind.has_length
        ]
        others = [k for at, k in enumerate(kinds) if at not in early and not isinstance(k, Shared)]
        has_rows = any(isinstance(kind, Rows | Fragment) for kind in others)
        # A choice between two tables, as of longrope's factors by the greatest position, is the batch's.
        chooses = rule.added and all(isinstance(kinds[at], Shared) for at in rule.added)
        chooses_table = chooses and math.prod(visit.output_shapes[0]) > 1
        for position in early if others or chooses_table else ():
            count, value = kinds[position], visit.step.inputs[position]
            assert isinstance(count, Pooled)
            is_guard = rule.added and position not in rule.added
            if count.tracked or not (rule.powers or is_guard or not (has_rows or count.combine)):
                continue
            if has_rows and math.prod(visit.shapes[position]) > 1 and not count.growth:
                continue  # a statistic of each feature, as BatchNorm takes
            growth, power = (count.growth, rule.powers[position]) if rule.powers else (0, 0)
            use = CountUse(visit.step, value, growth, power)
            if self._may_feed(use, self.facts):
                visit.kinds[position] = Shared(use.growth)
                visit.trails[position] = visit.trails[position]._replace(
                    uses=frozenset([use]), late=True
                )


def _running_statistics(tape: Tape) -> list[int]:
    """The new values of the state that builds on its old ones. Other state is only overwritten."""
    changes = tape.meta.changes
    old = (value for value, name in tape.meta.weight_names.items() if name in changes)
    stateful = descendants(tape.operations, old)
    return [value for value in changes.values() if value in stateful]


def _sliced(visit: Visit, rule: Loop | Branches) -> Sequence[Kind]:
    return visit.kinds[rule.constants + rule.carried :] if isinstance(rule, Loop) else ()


def _cuts_rows(step: Step, given: Sequence[Kind]) -> bool:
    """Whether it is a slice along the batch's axis, whose bounds are judged by their effect."""
    kind = given[0] if given else None
    if not isinstance(step.rule, Slice) or not isinstance(kind, Rows | Fragment | Filling):
        return False
    axis = kind.rows.axis if isinstance(kind, Filling) else kind.axis
    spans = [] if axis is None else [each[axis] for each in step.rule.outputs]
    return any(not isinstance(span, range) or span.start for span in spans)


def _goes_by_length(step: Step, given: Sequence[Kind], trails: Sequence[Trail]) -> bool:
    if any(isinstance(kind, Rows) for kind in given):
        return isinstance(step.rule, Map) and step.rule.reduces == "mean"
    pairs = zip(given, trails, strict=True)
    return any(isinstance(kind, Shared) and kind.growth and not t.uses for kind, t in pairs)


def _applies_weights(given: Sequence[Kind], trails: Sequence[Trail]) -> bool:
    return any(isinstance(k, Shared) and t.layers for k, t in zip(given, trails, strict=True))


def _within_a_layer(trail: Trail) -> Trail:
    """Statistics that a layer goes on to use are part of the model, and not of the loss."""
    reused = {each for each in trail.objections if each.cause is Cause.REUSES}
    within = {replace(each, cause=Cause.STATISTIC) for each in reused}
    return trail._replace(objections=trail.objections - reused | within) if reused else trail


def _form(visit: Visit, given: Sequence[Kind], output: int, kind: Kind) -> Hashable:
    """A digest of how an output is computed, which leaves out which rows a fragment has."""
    step, rule, source = visit.step, visit.step.rule, given[0] if given else None
    if isinstance(kind, Fragment) and isinstance(source, Rows | Filling):
        axis = source.axis if isinstance(source, Rows) else source.rows.axis
        before = visit.forms[0] if isinstance(source, Rows) else source.form
        if isinstance(rule, Slice):
            return hash((before, rule.outputs[output][:axis], rule.outputs[output][axis + 1 :]))
        if isinstance(rule, Strided):
            return hash((before, replace(rule, offset=rule.offset % rule.strides[axis])))
    if isinstance(rule, Reshape) and visit.shapes == visit.output_shapes:
        return visit.forms[0]
    varying = kind.axis if isinstance(kind, Fragment) else None
    shape = tuple(size for at, size in enumerate(visit.output_shapes[output]) if at != varying)
    described = None if isinstance(rule, Slice) else rule
    return hash((step.name, described, step.settings, shape, output, *visit.forms))
