"""What a microbatch counts for in a mean, where that is not told by its rows alone."""

import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from piper.errors import BatchError
from piper.frontends.batch_axis.by_terms import Terms
from piper.frontends.batch_axis.divisors import Divisors, LossTerm, NoTerms
from piper.frontends.batch_axis.verdict import Question, Verdict
from piper.frontends.captured.batches import Proportions
from piper.frontends.captured.ragged import TracedBatch
from piper.frontends.captured.specialization import Specialization
from piper.frontends.util.trees import Tree
from piper.util.source_info import warn


class Weighing(NamedTuple):
    """What one microbatch counts for."""

    weight: float
    """In the loss."""
    rows: float
    """In the means over rows."""
    proportions: Proportions = ()


def terms_of(traced: TracedBatch, data: Tree) -> Terms:
    """The terms of a trace's results, with the sizes of its batch that their means may divide by."""
    between_offsets = (len(data.leaves[leaf]) - 1 for leaf in traced.sizes)
    return Terms(traced.program, traced.inputs, {*traced.totals(data), *between_offsets})


def weigh(
    traced: TracedBatch, data: Tree, rows: int, verdict: Verdict, question: Question
) -> Weighing:
    """Weighs a microbatch by what the loss divides by, for a loss with no `loss_weight`."""
    results = traced.specialization.result.leaves
    if verdict.averaging is None:
        by_result = _by_terms(traced, data, verdict, question)
    else:
        divisors = Divisors(traced.program)
        by_result = [
            divisors.over_rows(value, verdict.averaging, rows, question.has_loss and not position)
            for position, value in enumerate(results)
        ]
    # Fed counts make a loss right under any weights, which then serve the other results.
    pooling = verdict.pooling
    is_free = not question.has_loss or (bool(pooling.counts) and not pooling.has_uncounted_terms)
    deciding = by_result if is_free else by_result[:1]
    weight = next((own[0] for own in deciding if own), float(rows))
    if not weight:
        if question.has_loss and any(by_result[0]):
            raise _unlike_terms()
        return Weighing(0.0, rows)
    proportions = tuple(tuple(each / weight for each in own) for own in by_result)
    return Weighing(weight, rows if verdict.averaging is None else weight, proportions)


def _by_terms(
    traced: TracedBatch, data: Tree, verdict: Verdict, question: Question
) -> list[list[float]]:
    """For each result: what its means divide by."""
    terms = terms_of(traced, data)

    def number(value: int) -> float:
        contents = traced.compute(value, data)
        return 1.0 if contents is None else float(contents.sum())

    def divisor(term: LossTerm) -> float:
        divisor = term.divisor
        for count, power in term.counts:
            sums = terms.divisors.sums_behind(count)
            if sums and not any(map(number, sums)):  # whatever guards the division
                return 0.0
            divisor *= abs(number(count)) ** power
        return divisor

    by_result = []
    for how, value in zip(verdict.combinations, traced.specialization.result.leaves, strict=True):
        own: list[LossTerm] = []
        if how == "weighted" and not question.per_microbatch:
            own = terms.of_mean(value, question.microbatches)
        elif how != "joined":
            with suppress(NoTerms):
                own = terms.of(value)
        means = {(term.reduction.source, divisor(term)): None for term in own if term.is_mean}
        by_result.append([each for _, each in means])
    return by_result


def check_proportions(proportions: Collection[Proportions], specialization: Specialization) -> None:
    """Refuses a loss, and warns of another result, whose means one weight a microbatch cannot serve."""
    for position, by_microbatch in enumerate(zip(*filter(None, proportions), strict=True)):
        if _are_alike(by_microbatch):
            continue
        if specialization.has_loss and not position:
            raise _unlike_terms()
        warn(
            f"The result {specialization.label(position)} is a mean over other things than the loss "
            "is, and these microbatches differ in how many they have. It is weighted as the loss is, "
            "and so differs from the whole batch's.\nReturn a sum and a count, and divide them yourself."
        )


def _are_alike(proportions: Iterable[Sequence[float]]) -> bool:
    first, *others = proportions
    return all(
        len(own) == len(first)
        and all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(own, first, strict=True))
        for own in others
    )


def _unlike_terms() -> BatchError:
    return BatchError(
        "The loss adds up means over different things, such as tokens and rows, and these "
        "microbatches have them in different proportions. No weights for them give the whole batch's "
        "loss. Nothing was changed.\nDivide each sum by a count from the batch, as in "
        "(losses * mask).sum() / mask.sum(), or tell capture how they combine with loss_weight."
    )
