"""The verdict on microbatches whose rows cannot be followed, such as packed sequences with their lengths.

Only the last reductions of each result are looked at. A microbatch counts for what those divide by.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress

from piper.errors import BatchError
from piper.frontends.batch_axis import messages
from piper.frontends.batch_axis.divisors import Divisors, LossTerm, NoTerms
from piper.frontends.batch_axis.kinds import Cause, Objection
from piper.frontends.batch_axis.lineage import Lineage
from piper.frontends.batch_axis.reductions import NO_POOLING, Reduction
from piper.frontends.batch_axis.steps import RowProgram, Step
from piper.frontends.batch_axis.verdict import Combination, Question, RowsError, Verdict


class Terms:
    """The terms of the results of one trace. `lengths` are sizes of the batch that a mean may divide by."""

    def __init__(
        self, program: RowProgram, split: Collection[int], lengths: Collection[int]
    ) -> None:
        self.program, self.divisors, self.lengths = program, Divisors(program), lengths
        self.own = set(split)
        """The values that differ among microbatches."""
        for step in program.steps:
            if not self.own.isdisjoint(step.inputs):
                self.own.update(step.outputs)

    def of(self, value: int) -> list[LossTerm]:
        return self.divisors.terms(value, self.own, self.lengths)

    def of_mean(self, value: int, microbatches: int) -> list[LossTerm]:
        """The terms of a loss that has no `loss_weight`, which must all be means."""
        try:
            terms = self.of(value)
        except NoTerms as error:
            raise BatchError(messages.refusal(_bend(error.step), microbatches)) from None
        if sums := [term.reduction for term in terms if not term.is_mean]:
            raise BatchError(messages.not_a_mean(sums[0], microbatches))
        return terms


def _bend(step: Step) -> Objection:
    text = f"applies {step.name}{step.at} to a number pooled over the batch"
    return Objection(Cause.POOLS, step, text)


def judge_by_terms(terms: Terms, question: Question, owners: Mapping[int, Lineage]) -> Verdict:
    """The verdict on a split. `owners` are the rows behind each value, unless it comes ready-made."""
    combinations: list[Combination] = []
    warnings = []
    for position, value in enumerate(question.results):
        if question.has_loss and not position:
            combinations.append("weighted")
            warnings += _of_loss(terms, question, owners)
            continue
        combination, objection = _of_result(terms, value, owners)
        if question.summed[position]:
            combination, objection = Reduction(growth=1), None
        combinations.append(combination)
        if objection and not question.per_microbatch:
            warnings.append(messages.result_warning(question.labels[position], objection))
    return Verdict(NO_POOLING, combinations, warnings, averaging=None)


def _of_loss(terms: Terms, question: Question, owners: Mapping[int, Lineage]) -> list[str]:
    """Refuses a loss that its microbatches would not give, and returns what to warn of."""
    loss, count = question.results[0], question.microbatches
    if question.per_microbatch:
        return []
    own: list[LossTerm] = []
    if question.weighting is None:
        own = terms.of_mean(loss, count)
    else:
        with suppress(NoTerms):  # the user has said how its microbatches combine
            own = terms.of(loss)
    if objection := _mixing(terms.program, own, owners):
        raise RowsError(messages.refusal(objection, count))
    means = [term.reduction for term in own if term.is_mean]
    if question.weighting == "sum" and means:
        if len(means) < len(own):
            raise BatchError(messages.not_a_sum(means[0], count))
        return [messages.added_means(means[0], count)]
    return []


def _of_result(
    terms: Terms, value: int, owners: Mapping[int, Lineage]
) -> tuple[Combination, Objection | None]:
    """How a result other than the loss is put together, and why that may not be the whole batch's."""
    mean, shape = Reduction(by_loss=True), terms.program.shapes[value]
    if value not in terms.own:
        return mean, None
    if shape:
        step = next(s for s in reversed(terms.program.steps) if value in (*s.outputs, *s.inputs))
        if shape[0] in terms.lengths and not (value in owners and owners[value].is_mixed):
            return "joined", None
        return mean, Objection(
            Cause.MIXES, step, f"has no axis for the rows, after {step.name}{step.at}"
        )
    try:
        own = terms.of(value)
    except NoTerms as error:
        return mean, _bend(error.step)
    objection = _mixing(terms.program, own, owners)
    if not any(term.is_mean for term in own):
        return Reduction(growth=1), objection
    if sums := [term.reduction for term in own if not term.is_mean]:
        objection = Objection(Cause.POOLS, sums[0], f"adds a sum{sums[0].at} and a mean")
    return mean, objection


def _mixing(
    program: RowProgram, terms: list[LossTerm], owners: Mapping[int, Lineage]
) -> Objection | None:
    """The step at which rows have met before one of the terms reduces them, if there is one."""

    def mixed(step: Step) -> list[int]:
        return [value for value in step.inputs if value in owners and owners[value].is_mixed]

    makers = {value: step for step in program.steps for value in step.outputs}
    for step in (term.reduction for term in terms if mixed(term.reduction)):
        while mixed(step):
            step = makers[mixed(step)[0]]
        return Objection(Cause.MIXES, step, f"mixes the batch's rows, with {step.name}{step.at}")
    return None
