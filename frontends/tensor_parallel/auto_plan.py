"""Settles which weights are cut, and along which axes.

Megatron's pattern needs no names. A matmul of whole rows is cut by its weight's columns, and the next
one, which meets that cut, by its weight's rows. A cut that cannot get that far is taken back.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from piper.errors import StrategyError
from piper.frontends.tape import Tape
from piper.frontends.tensor_parallel.attempt import CutAttempt, CutRequest, SearchState, is_matrix
from piper.frontends.tensor_parallel.axes import RulesByPart
from piper.frontends.tensor_parallel.search import search
from piper.ir.sharding import WeightCuts
from piper.util import printing


class Choice(NamedTuple):
    """The cuts that were chosen, and a warning for each group of matrices that stays whole."""

    cuts: WeightCuts
    warnings: Sequence[str]


def choose(
    tape: Tape,
    whole: Sequence[int],
    rules_by_part: RulesByPart,
    before: WeightCuts,
    request: CutRequest,
) -> Choice:
    """The cuts of `before`, and those that `request` adds. `whole` are values that must stay so."""
    attempt, state = search(tape, whole, rules_by_part, before.ways, before.weights, request)
    cuts = attempt.weight_cuts
    not_cut = sorted(request.named - cuts.keys())
    if missed := [name for name in not_cut if is_matrix(tape.meta.weights[name].array)]:
        raise StrategyError(
            f"{printing.some(missed)} cannot be cut as asked.\nA matrix in columns= multiplies whole "
            "rows. One in rows= multiplies what comes from those, or is a table of embeddings."
        )
    uncut = attempt.multiplied.intersection(request.candidates) - cuts.keys()
    warnings = list(_warnings(uncut, attempt, state, before.ways)) if attempt.finds else []
    return Choice(replace(before, weights=cuts), warnings)


def _warnings(whole: set[str], attempt: CutAttempt, state: SearchState, ways: int) -> Iterator[str]:
    """The warnings for the matrices in `whole`, except those that are meant to stay whole."""
    whole = whole - state.narrow - attempt.shared_by_heads()
    for names in filter(None, (whole & attempt.in_layers, whole - attempt.in_layers)):
        blocked = next((each for name, each in state.reasons.items() if name in names), None)
        if blocked is None:
            why = (
                "Only a weight that goes straight into a matmul is cut, and in a scan only if the "
                "scan's body holds a tag."
            )
        elif blocked.lacks_heads:
            why = f"{blocked.reason} It takes {ways} heads or more."
        else:
            why = blocked.reason
        yield f"every device keeps all of {printing.some(sorted(names))}. {why}"
