"""Searches for the cuts of weights by trial and error: each attempt changes the state of the next."""

from collections.abc import Collection, Mapping, Sequence

from piper.frontends.partition.regions import gradient_flows
from piper.frontends.tape import Operation, Tape
from piper.frontends.tensor_parallel.attempt import CutAttempt, CutRequest, SearchState
from piper.frontends.tensor_parallel.axes import RulesByPart
from piper.frontends.tensor_parallel.gathering import Gathering
from piper.frontends.tensor_parallel.propagation import Blocked, CutPropagation, cannot_pass
from piper.frontends.tensor_parallel.resuming import Attempts
from piper.frontends.tensor_parallel.sharded_op import ShardedOp
from piper.frontends.util.slicing import ancestors
from piper.ir.sharding import Cut


def search(
    tape: Tape,
    whole: Sequence[int],
    rules_by_part: RulesByPart,
    ways: int,
    given: Mapping[str, Cut],
    request: CutRequest,
) -> tuple[CutAttempt, SearchState]:
    """Returns the first attempt that no other would improve on, and what those before it have shown."""
    state = CutSearch(given)
    operations = ancestors(tape.operations, whole)
    attempts = Attempts(tape, operations, rules_by_part, ways, request, state)
    changed: Collection[str] | None = None
    while True:
        attempt, remaining = attempts.next(changed)
        try:
            attempt.run(remaining, whole)
            changed = None
            if not state.learn_from_success(attempt):
                # A weight may also be used before the matmul that has settled its cut.
                final = CutPropagation(tape.scratch(), rules_by_part, ways, attempt.weight_cuts)
                final.run(operations, whole)
                _check(final, whole[0])
                return attempt, state
        except Blocked as blocked:
            changed = state.learn_from(blocked, attempt)


def _check(final: CutPropagation, loss: int) -> None:
    """Raises for an axis that does not divide, or a gradient through a maximum across devices."""
    if uneven := final.uneven():
        raise uneven[0]
    maxima = [s for s in final.steps if isinstance(s, ShardedOp) and s.reduces == "max"]
    if not maxima:
        return
    operations = list(map(_operation_of, final.steps))
    [flow] = gradient_flows(final.tape, [operations], final.renamed.get(loss, loss))
    for step in maxima:
        if step.outputs[0] in flow:
            problem = f"{cannot_pass(step.operation)}, which has a gradient"
            raise Blocked(final.origins[step.inputs[0]], problem)


def _operation_of(step: ShardedOp | Gathering | Operation) -> Operation:
    if isinstance(step, Gathering):
        return Operation.copy(*step.inputs, *step.outputs, step.user.tags)
    return step.operation if isinstance(step, ShardedOp) else step


class CutSearch(SearchState):
    """The state of a search, with the rules by which each attempt changes it."""

    def learn_from(self, blocked: Blocked, attempt: CutAttempt) -> frozenset[str]:
        """Changes what the next attempt does so that it gets past this block, or raises.

        Returns the weights that it may treat otherwise.
        """
        new = {name: bounds - self.bounds[name] for name, bounds in blocked.bounds.items()}
        if names := [name for name in new if new[name] and name not in self.given]:
            for name in names:
                self.bounds[name] |= new[name]
                self.early.pop(name, None)
            return frozenset(names)
        # Beyond an axis that does not divide, a cut is no longer what it should be.
        uneven = (each for each in attempt.uneven() if each.weights & blocked.weights)
        blocked = next(uneven, blocked)
        self._give_up(blocked, attempt)
        return blocked.weights

    def _give_up(self, blocked: Blocked, attempt: CutAttempt) -> None:
        """Moves the blocked weights' cuts to their next axes, or else leaves them whole."""
        names = set(blocked.weights).difference(self.given)
        names = names.difference(self.established or ()) or names
        for name in names:
            self._note_reason(name, blocked, attempt)
            self.early.pop(name, None)
            self.bounds.pop(name, None)
        by_columns = (names & attempt.columns or names) - self.not_by_columns
        if movable := set(filter(attempt.has_other_axis, by_columns)):
            self.failed_axes.update(movable)
            return
        if not attempt.finds or not (by_columns or names - self.not_by_rows):
            first = self.reasons.get(min(names, default=""), blocked)
            raise first.refusal("Leave it out of columns=, or name the matrix after it in rows=.")
        if by_columns:
            self.not_by_columns |= by_columns
        else:
            self.not_by_rows |= names
        if self.head in names:
            self.vocabulary = 0
        elif blocked.reduces and names <= attempt.narrowing:
            self.narrow |= names

    def _note_reason(self, name: str, blocked: Blocked, attempt: CutAttempt) -> None:
        """Keeps the block that says most, which is that of the first axis that could be the heads'."""
        if self.bounds[name] and attempt.has_other_axis(name):
            return  # this axis only sets queries, keys and values apart
        is_past_a_norm = self.established is not None and blocked.reduces
        if name not in self.reasons or not (self.failed_axes[name] or is_past_a_norm):
            self.reasons[name] = blocked

    def learn_from_success(self, attempt: CutAttempt) -> bool:
        """Takes in an attempt that was not blocked, and says whether another would go differently."""
        if attempt.finds and not self.head and attempt.last:
            self.head = attempt.last
            self._try_again(self.head)
            self.reasons.pop(self.head, None)
            return True
        if uneven := attempt.uneven():
            seen = set[str]()
            for blocked in uneven:
                if seen.isdisjoint(blocked.weights):
                    self._give_up(blocked, attempt)
                seen |= blocked.weights
            return True
        cuts = self.early | attempt.chosen
        if self.head in attempt.columns and self.head in cuts and not self.vocabulary:
            self.vocabulary = sum(cuts[self.head].sections)
            return True
        late = {name: cuts[name] for name in attempt.used_whole & attempt.chosen.keys()}
        self.early |= late
        return bool(late) or self._try_statistics(attempt)

    def _try_statistics(self, attempt: CutAttempt) -> bool:
        """Lets the cuts that ended in a norm go on through it, and says whether there are any.

        They come second, and may change no other cut. That keeps whole the matrix before a block's own
        norm, as in latent attention, and cuts the queries' matrix before a norm across heads.
        """
        names = {name for name in self.not_by_columns if self.reasons[name].in_statistic}
        names -= {self.head, *attempt.chosen, *self.early}
        if self.established is not None or not names:
            return False
        self.established = {*attempt.chosen, *self.early}
        self.not_by_rows |= {self.head, *attempt.columns} - (self.established - attempt.columns)
        for name in names:
            self._try_again(name)
        return True

    def _try_again(self, name: str) -> None:
        self.not_by_columns.discard(name)
        self.failed_axes.pop(name, None)
