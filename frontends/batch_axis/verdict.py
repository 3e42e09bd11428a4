"""Whether a batch may be cut into microbatches, and how their results are then put together."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from piper.errors import BatchError
from piper.frontends.batch_axis import messages
from piper.frontends.batch_axis.divisors import Averaging, sites_of
from piper.frontends.batch_axis.kinds import (
    Cause,
    CountUse,
    Fact,
    Fragment,
    Mixed,
    Objection,
    Pooled,
    Rows,
    Shared,
    Terms,
)
from piper.frontends.batch_axis.pairing import PairedTraces
from piper.frontends.batch_axis.propagation import Amend, RowPropagation
from piper.frontends.batch_axis.reductions import (
    NO_POOLING,
    GlobalCount,
    InputSite,
    InputSites,
    Pooling,
    Reduction,
    Sources,
)
from piper.frontends.batch_axis.rules.visit import Visit
from piper.frontends.batch_axis.steps import Step, behind, flattened
from piper.frontends.tape import Operation
from piper.frontends.util.slicing import ancestors

Weighting = Literal["mean", "sum", "function"] | None
"""What `loss_weight` is."""

Combination = Literal["weighted", "joined", "computed"] | Reduction
"""How one of the results is put together: as the loss is, along its rows, by the host from its sources in
`Pooling.metrics`, or by a reduction."""

_WARNED = (Cause.PAIRS, Cause.STATISTIC, Cause.UNKNOWN)
_NEVER_MEANT = (Cause.SAME_NOISE, Cause.MADE_UP_GRADIENT)


class RowsError(BatchError):
    """A batch cannot be cut into its rows, though microbatches that come ready-made might do."""


@dataclass(frozen=True)
class Question:
    """What `judge` is asked: the split arrays, the results, and what the user has declared."""

    split: Collection[int]
    results: Sequence[int]
    labels: Sequence[str]
    """The names of the results, for messages."""
    summed: Sequence[bool]
    has_loss: bool
    trains: bool
    weighting: Weighting
    per_microbatch: bool
    """The user has said that work across rows is meant to see one microbatch."""
    microbatches: int


@dataclass(frozen=True)
class Verdict:
    """How a batch's microbatches are put together, and what the user is warned of."""

    pooling: Pooling
    combinations: Sequence[Combination]
    warnings: Sequence[str] = ()
    departs: bool = False
    """The loss is known to differ from the whole batch's, other than by BatchNorm."""
    has_batch_norm: bool = False
    averaging: Averaging | None = field(default_factory=Averaging)
    """None if the rows could not be followed, so that a microbatch is weighed by its own terms."""


def judge(traces: PairedTraces, question: Question, amend: Amend | None = None) -> Verdict:
    """The verdict on a split. Raises `BatchError` if it changes the loss, beyond what is only warned of."""
    return _Judge(traces, question, amend).verdict()


def _is_counted(fact: Fact) -> bool:
    """Whether a fed count scales the value."""
    return any(use.power for use in fact.trail.uses)


class _Judge:
    """Works out one verdict from the facts of the loss and of the other results."""

    def __init__(self, traces: PairedTraces, question: Question, amend: Amend | None) -> None:
        self._traces, self._question, self._tape = traces, question, traces.whole.tape
        self._amend = amend
        self._places = InputSites(self._tape)
        self._order = {step: index for index, step in enumerate(flattened(traces.whole.steps))}
        self._makers = {value: each for each in self._tape.operations for value in each.outputs}
        loss = question.results[:1] if question.has_loss else ()
        self._in_loss = set(ancestors(self._tape.operations, loss))
        self._own_counts: set[tuple[Step, int]] = set()
        self._propagation = self._follow()

    def _follow(self) -> RowPropagation:
        """Walks the steps, and again whenever an objection to the loss has spoiled a fed count.

        A count is the whole batch's only where nothing after it is taken per microbatch.
        """
        question = self._question
        while True:
            propagation = RowPropagation(
                self._traces, question.split, self._may_feed, question.trains, self._amend
            )
            loss = (
                self._objections(propagation.facts[question.results[0]])
                if question.has_loss
                else ()
            )
            spoiled = {(use.step, use.value) for each in loss for use in each.spoils}
            if spoiled <= self._own_counts:
                return propagation
            self._own_counts |= spoiled

    def _may_feed(self, use: CountUse, facts: Mapping[int, Fact]) -> bool:
        operation = use.step.operation
        if operation not in self._in_loss or (use.step, use.value) in self._own_counts:
            return False
        if (
            self._question.weighting in ("mean", "function")
            and use.value not in self._tape.meta.pooled_counts
        ):
            return False
        is_at_hand = use.value in operation.inputs and use.value in self._tape.meta.known_early
        return is_at_hand and self._count(use, facts) is not None

    def _count(self, use: CountUse, facts: Mapping[int, Fact]) -> list[GlobalCount] | None:
        operation, counts = use.step.operation, []
        assert operation is not None
        for position in (at for at, value in enumerate(operation.inputs) if value == use.value):
            sources = self._sources(operation, [position], facts, on_host=True)
            if sources is None:
                return None
            place = self._places.of(operation, position)
            counts.append(GlobalCount(place, use.growth, sources, use.power))
        return counts

    def _sources(
        self,
        operation: Operation,
        positions: Sequence[int],
        facts: Mapping[int, Fact],
        on_host: bool,
    ) -> Sources | None:
        """The reductions from which some of an operation's inputs follow, or None if there are others.

        With `on_host`, the host has all that is shared.
        """
        sources: dict[InputSite, Reduction] = {}
        pending, seen = [(operation, position) for position in positions], set[Operation]()
        while pending:
            reader, position = pending.pop()
            fact, maker = facts[reader.inputs[position]], self._makers.get(reader.inputs[position])
            if on_host and isinstance(fact.kind, Shared) and not fact.kind.growth:
                continue
            if reduction := self._reduction(fact):
                sources[self._places.of(reader, position)] = reduction
            elif (
                not isinstance(fact.kind, Pooled)
                or fact.kind.has_length
                or maker is None
                or maker.random
            ):
                return None
            elif maker not in seen:
                seen.add(maker)
                pending += [(maker, at) for at in range(len(maker.inputs))]
        return tuple(sources.items())

    def _reduction(self, fact: Fact) -> Reduction | None:
        is_counted = _is_counted(fact)
        by_loss = self._question.weighting == "function" and bool(fact.trail.uses)
        if isinstance(fact.kind, Shared):
            return Reduction("sum", fact.kind.growth, by_loss, is_counted)
        if isinstance(fact.kind, Pooled) and fact.kind.combine:
            return Reduction(fact.kind.combine, fact.kind.growth, by_loss, is_counted)
        return None

    def _objections(self, fact: Fact, with_bends: bool = True) -> list[Objection]:
        """What is wrong with a result, in the order of the trace.

        What often only follows from another fault comes last: a division by a count that cannot be fed,
        and uses of the length.
        """
        kind, objections = fact.kind, set(fact.trail.objections)
        if isinstance(kind, Pooled) and with_bends:
            objections |= kind.bends
        elif not isinstance(kind, Shared | Rows | Pooled | Mixed):
            visit = Visit(
                self._traces.whole.steps[-1], 0, [kind], [fact.trail], [], [], [()], False
            )
            if isinstance(kind, Fragment):
                visit.absorb()
            else:
                visit.as_value(kind)
            objections.update(visit.objections)
        if any(each.cause is Cause.PAIRS for each in objections):  # its labels are positions
            objections = {each for each in objections if each.cause is not Cause.LENGTH}
        unfed = {step for step, _ in self._own_counts}
        return sorted(
            objections,
            key=lambda f: (f.cause is Cause.LENGTH, f.step in unfed, self._order[f.step], f.text),
        )

    def verdict(self) -> Verdict:
        question, facts = self._question, self._propagation.facts
        verdict, known = Verdict(Pooling(), ()), list[Objection]()
        if question.has_loss:
            known = self._objections(facts[question.results[0]])
            verdict = self._of_loss(facts[question.results[0]], known)
        combinations, metrics, warnings = list(verdict.combinations), [], list(verdict.warnings)
        for position in range(len(combinations), len(question.results)):
            combination, sources, objections = self._of_result(position)
            combinations.append(combination)
            if sources:
                metrics.append((position, sources))
            new = [f for f in objections if f not in known and f.cause is not Cause.BATCH_NORM]
            if new and not question.per_microbatch and not question.summed[position]:
                warnings.append(messages.result_warning(question.labels[position], new[0]))
        pooling = replace(verdict.pooling, metrics=tuple(metrics))
        return replace(
            verdict,
            pooling=pooling,
            combinations=combinations,
            warnings=warnings,
            averaging=self._averaging(),
        )

    def _averaging(self) -> Averaging:
        sites, facts = sites_of(self._traces.whole), self._propagation.facts
        pooled = [s for s in sites if any(isinstance(facts[v].kind, Pooled) for v in s.outputs)]
        by_length = self._propagation.by_length.intersection(pooled)
        counted = (step for step in pooled if _is_counted(facts[step.outputs[0]]))
        return Averaging(
            *(frozenset(map(sites.__getitem__, s)) for s in (pooled, by_length, counted))
        )

    def _tolerated(self, objections: list[Objection], steps: Collection[Step]) -> list[Objection]:
        """The objections to the loss that bring a warning. It raises for one that is refused."""
        question, warned = self._question, []
        for objection in objections:
            if objection.cause in _NEVER_MEANT:
                raise BatchError(messages.refusal(objection, question.microbatches))
            if question.per_microbatch or objection.cause is Cause.BATCH_NORM:
                continue
            if objection.cause in _WARNED or self._is_balance(objection, steps):
                warned.append(objection)
            elif objection.cause in (Cause.MIXES, Cause.LENGTH):
                raise RowsError(messages.refusal(objection, question.microbatches))
            elif question.weighting not in ("mean", "function"):
                raise BatchError(messages.refusal(objection, question.microbatches))
        return warned

    def _of_loss(self, loss: Fact, objections: list[Objection]) -> Verdict:
        """The verdict on the loss alone. It may add to `objections`."""
        question = self._question
        steps = behind(self._traces.whole.steps, question.results[:1])
        if step := self._traces.unpaired(steps):
            text = f"runs {step.name}{step.at} for only some sizes of batch"
            objections.append(Objection(Cause.UNKNOWN, step, text))
        warned = self._tolerated(objections, steps)
        bends = {each.step for each in objections if each.cause is Cause.POOLS}
        growths = [(growth, step) for growth, step in self._terms(loss) if step not in bends]
        wrong = [step for growth, step in growths if growth != 0]
        if question.weighting is None and wrong:
            raise BatchError(messages.not_a_mean(wrong[0], question.microbatches))
        if question.weighting == "sum":
            if wrong := [step for growth, step in self._terms(loss) if growth != 1]:
                if any(growth for growth, _ in self._terms(loss)):
                    raise BatchError(messages.not_a_sum(wrong[0], question.microbatches))
                # All is a mean, as in a loop that accumulates `loss / microbatches`.
                warning = messages.added_means(wrong[0], question.microbatches)
                said = [] if question.per_microbatch else [warning]
                return Verdict(NO_POOLING, ["weighted"], said, departs=True)

        uses = sorted(loss.trail.uses, key=lambda use: (self._order[use.step], use.value))
        counts = (
            count for use in uses for count in self._count(use, self._propagation.facts) or ()
        )
        return Verdict(
            Pooling(
                tuple(counts),
                by_loss=question.weighting == "function",
                has_uncounted_terms=any(map(self._joins_uncounted_term, steps)),
            ),
            ["weighted"],
            [messages.loss_warning(each) for each in warned[:1]],
            departs=bool(warned) or (question.weighting == "mean" and any(g for g, _ in growths)),
            has_batch_norm=any(each.cause is Cause.BATCH_NORM for each in objections),
        )

    def _joins_uncounted_term(self, step: Step) -> bool:
        """Whether it joins a term that a fed count scales with one that none does."""
        facts = self._propagation.facts
        inputs = (facts[value] for value in step.inputs if value in facts)
        terms = (fact for fact in inputs if isinstance(fact.kind, Pooled) and fact.trail.late)
        return len(set(map(_is_counted, terms))) > 1

    def _terms(self, loss: Fact) -> Terms:
        if isinstance(loss.kind, Shared):
            return ((loss.kind.growth, self._traces.whole.steps[-1]),)
        return loss.kind.terms if isinstance(loss.kind, Pooled | Mixed) else ()

    def _is_balance(self, objection: Objection, steps: Collection[Step]) -> bool:
        """Whether it works on an inner layer's statistics: another term has all its layers, and more."""
        behind_it, pools = objection.layers, self._propagation.pools
        others = (layers for step, layers in pools.items() if step in steps)
        return bool(behind_it) and any(
            behind_it != layers and behind_it & layers == behind_it for layers in others
        )

    def _of_result(self, position: int) -> tuple[Combination, Sources | None, list[Objection]]:
        value = self._question.results[position]
        fact, maker = self._propagation.facts[value], self._makers.get(value)
        kind = fact.kind
        if isinstance(kind, Rows):
            objections = self._objections(fact)
            if len(kind.blocks) > 1 or kind.order or kind.growth:
                step = next(s for s in self._order if value in s.outputs)
                text = f"has rows that {step.name}{step.at} has regrouped or scaled by their number"
                objections.append(Objection(Cause.MIXES, step, text))
            return "joined", None, objections
        if self._question.summed[position]:
            return Reduction(growth=1), None, []
        if reduction := self._reduction(fact):
            return reduction, None, self._objections(fact, with_bends=False)
        if isinstance(kind, Pooled) and not kind.has_length and maker and not maker.random:
            inputs = range(len(maker.inputs))
            if sources := self._sources(maker, inputs, self._propagation.facts, on_host=False):
                return "computed", sources, self._objections(fact, with_bends=False)
        objections = self._objections(fact)
        if isinstance(kind, Pooled) and not objections:
            step = kind.terms[0][1]
            objections = [
                Objection(Cause.POOLS, step, f"adds a sum and a mean, as from {step.name}{step.at}")
            ]
        return Reduction(), None, objections
