"""Settles which weights are cut, and along which axes.

Megatron's pattern needs no names. A matmul of whole rows is cut by its weight's columns, and the next
one, which meets that cut, by its weight's rows. A cut that cannot get that far is taken back.
"""

import warnings
from collections.abc import Sequence

from piper.errors import StrategyError
from piper.frontends.tape import Tape
from piper.frontends.tensor_parallel.axes import RulesByPart
from piper.frontends.tensor_parallel.propagation import Blocked, CutPropagation
from piper.frontends.tensor_parallel.search import (
    CutAttempt,
    CutRequest,
    SearchState,
    is_matrix,
    refusal,
)
from piper.frontends.util.slicing import ancestors
from piper.ir.sharding import Cut, Cuts
from piper.util import printing


def choose(
    tape: Tape, whole: Sequence[int], dividers: RulesByPart, before: Cuts, request: CutRequest
) -> dict[str, Cut]:
    """The cuts of `before`, and those that `request` adds. `whole` are values that must stay so."""
    lessons = SearchState(dict(before.weights))
    operations = ancestors(tape.operations, whole)
    while True:
        trial = CutAttempt(tape.scratch(), dividers, before.ways, request, lessons)
        try:
            trial.run(operations, whole)
        except Blocked as failure:
            lessons.learn_from(failure, trial)
            continue
        if not lessons.learn_from_success(trial):
            break
    if trial.uneven:
        raise indivisible(trial.uneven[0], before.ways)
    cuts = lessons.settled | trial.chosen
    try:  # a weight may also be used before the matmul that settled its cut
        CutPropagation(tape.scratch(), dividers, before.ways, cuts).run(operations, whole)
    except Blocked as failure:
        raise refusal(failure, ".\nSelect other work, or name other weights.") from None
    if trial.finds:
        _account_for(trial.multiplied.difference(cuts), request, lessons, before)
    named = sorted({*(request.columns or ()), *(request.rows or ())})
    if missed := [
        name for name in named if name not in cuts and is_matrix(tape.meta.weights[name].array)
    ]:
        raise StrategyError(
            f"{printing.some(missed)} cannot be cut as asked.\nA matrix in columns= multiplies whole "
            "rows. One in rows= multiplies what comes from those, or is a table of embeddings."
        )
    if cuts.keys() == before.weights.keys():
        raise StrategyError(
            "The selected work has no matmul that could be cut.\nSelect more of it."
        )
    return cuts


def _account_for(left: set[str], request: CutRequest, lessons: SearchState, before: Cuts) -> None:
    """No matrix stays whole unnoticed, unless it is a router's, an adapter's or the like."""
    for name, blocked in lessons.left_whole.items():
        if name in left and name in lessons.of_blocks - lessons.narrow:
            heads = f"\nIt takes {before.ways} heads or more." if blocked.in_attention else ""
            raise refusal(
                blocked,
                f".{heads}\nName the weights to cut with columns= and rows=, or select less.",
            )
    left = left.intersection(request.candidates) - lessons.narrow
    if left:
        blocked = next(
            (each for name, each in lessons.left_whole.items() if name in left),
            Blocked(frozenset(), ""),
        )
        reason = (
            str(refusal(blocked, "."))
            if blocked.weights
            else "Only a weight that goes straight into a matmul is cut, and in a scan only if the "
            "scan's body holds a tag."
        )
        warnings.warn(
            f"{before.origin}: every device keeps all of {printing.some(sorted(left))}. {reason}",
            stacklevel=1,
        )


def indivisible(blocked: Blocked, ways: int) -> StrategyError:
    return refusal(
        blocked,
        f", which does not divide among {ways} devices.\nChoose a number of ways that divides the "
        "heads, those of keys and values too, and the MLP's width.",
    )
