"""Checks, once for each number of microbatches, that splitting a batch leaves its loss the same."""

from collections.abc import Sequence
from dataclasses import replace

from piper.errors import BatchError, CaptureError
from piper.frontends.batch_axis import messages
from piper.frontends.batch_axis.by_terms import judge_by_terms
from piper.frontends.batch_axis.irregular import Contents, IrregularRows, computed_otherwise
from piper.frontends.batch_axis.pairing import PairedTraces
from piper.frontends.batch_axis.propagation import Amend
from piper.frontends.batch_axis.reductions import NO_POOLING, Reduction
from piper.frontends.batch_axis.verdict import (
    Combination,
    Question,
    RowsError,
    Verdict,
    Weighting,
    judge,
)
from piper.frontends.captured.batches import Batch, LossWeight
from piper.frontends.captured.ragged import TracedBatch
from piper.frontends.captured.ready_made import ReadyMadeBatch
from piper.frontends.captured.rows import RowFinder
from piper.frontends.captured.weighing import Weighing, terms_of, weigh
from piper.frontends.util.trees import Tree
from piper.util.source_info import warn


class SplitChecker:
    """Compares the trace of a whole batch with a microbatch's, and keeps the verdicts.

    An example that is itself a microbatch is compared with two of it, one after the other.
    """

    def __init__(
        self,
        given: Batch,
        rows: RowFinder,
        *,
        loss_weight: LossWeight,
        per_microbatch: bool,
        summed: Sequence[bool],
        trains: bool,
    ) -> None:
        """`given` is the batch of `capture`, of which `rows` has the example."""
        self._given, self._rows, self._trains = given, rows, trains
        self._weighting: Weighting = "function" if callable(loss_weight) else loss_weight
        self._per_microbatch, self._summed = per_microbatch, summed
        self.verdicts: dict[int, Verdict] = {}
        self._judged_rows: set[int] = set()
        self._uncuttable: str | None = None
        """Why only ready-made microbatches will do, if that is so."""

    def takes_example_whole(self, microbatches: int) -> bool:
        """Whether the example stands for one of so many microbatches, and not for all of them."""
        if isinstance(self._given, ReadyMadeBatch) or self._rows.has_one_row(self._rows.example):
            return True
        return not self._trains and self._rows.arranged_example.rows < microbatches

    def arranged(self, batch: Batch, microbatches: int) -> Batch:
        """`batch`, ready to be split into so many."""
        if microbatches == 1:
            return batch
        self.verdict(microbatches)
        is_cut = not isinstance(batch, ReadyMadeBatch) and not self._rows.has_one_row(batch)
        if is_cut and self._uncuttable:
            raise BatchError(
                "This model was captured on a microbatch, and its batches cannot be cut into those. "
                f"Give it piper.Microbatches([...]).\n{self._uncuttable}"
            )
        return self._rows.arranged(batch)

    def verdict(self, microbatches: int) -> Verdict:
        """Raises `BatchError` if so many microbatches would not give the whole batch's loss."""
        if microbatches in self.verdicts:
            return self.verdicts[microbatches]
        if microbatches == 1:
            example = self._rows.whole
            first: Combination = "weighted" if example.has_loss else Reduction()
            verdict = Verdict(NO_POOLING, [first, *(Reduction() for _ in self._summed[1:])])
        elif self.takes_example_whole(microbatches):
            verdict = self._of_example_twice(microbatches)
        else:
            verdict = self._of_cuts(self._rows.arranged_example, microbatches, microbatches)
        self.verdicts[microbatches] = verdict
        return verdict

    def _of_example_twice(self, microbatches: int) -> Verdict:
        example = self._rows.example
        try:
            return self._of_cuts(self._rows.example_twice, 2, microbatches)
        except (CaptureError, RowsError) as error:
            pieces = self._given.pieces if isinstance(self._given, ReadyMadeBatch) else [example]
            traced = self._rows.traced(example.tree)
            is_even = all(len(set(piece.lengths.values())) == 1 for piece in pieces)
            if is_even and not traced.is_irregular and example.rows > 1:
                raise
            self._uncuttable = str(error).partition("\n")[0]
        question = self._question(traced, microbatches)
        return judge_by_terms(terms_of(traced, example.tree), question, {})

    def _of_cuts(self, batch: Batch, pieces: int, microbatches: int) -> Verdict:
        """The verdict that one of so many `pieces` of a batch gives."""
        whole, rows = self._rows.traced(batch.tree), batch.cuts(1, pieces)[0]
        if not whole.is_irregular:
            return self._judge(
                batch, self._rows.traced(batch.select(rows)), rows.stop, microbatches
            )
        # Only a later piece shows what depends on the rows before it.
        ends = (slice(start, batch.rows) for start in range(batch.rows - rows.stop, 0, -1))
        rows = next((each for each in ends if not batch.has_spare(each)), rows)
        data = batch.select(rows)
        piece, owners = self._rows.traced(data), whole.owners(batch)

        def contents(ours: int, theirs: int) -> tuple[Contents, Contents]:
            return whole.compute(ours, batch.tree), piece.compute(theirs, data)

        count = rows.stop - rows.start
        names = {v: batch.tree.names[at] for v, at in whole.inputs.items() if at in batch.starts}
        traces = PairedTraces(whole.program, piece.program, batch.rows, count)
        irregular = IrregularRows(traces, owners, names, whole.is_weightless, contents)
        question = self._question(whole, microbatches)
        if irregular.values.isdisjoint(question.results[: 1 if question.has_loss else None]):
            verdict = self._judge(batch, piece, count, microbatches, irregular.amend)
        else:
            verdict = judge_by_terms(terms_of(whole, batch.tree), question, owners)
        doubted = irregular.given_other_values() if rows.start else iter(())
        if not self._per_microbatch and (step := next(doubted, None)):
            return replace(verdict, warnings=[*verdict.warnings, messages.other_numbers(step)])
        return verdict

    def check_size(self, data: Tree, microbatches: int) -> None:
        """Checks a later microbatch, whose number of rows may take the model down another path."""
        known = self.verdict(microbatches)
        if self._uncuttable or self._rows.is_irregular:
            return
        is_twice = self.takes_example_whole(microbatches)
        example = self._rows.example_twice if is_twice else self._rows.example
        pairs = list(zip(data.leaves, example.tree.leaves, example.split, strict=True))
        rows = next((len(leaf) for leaf, _, is_split in pairs if is_split and leaf.ndim), 0)
        if rows in self._judged_rows or rows in (0, example.rows):
            return
        is_alike = all(
            leaf.shape == ((rows, *like.shape[1:]) if is_split else like.shape)
            for leaf, like, is_split in pairs
        )
        if is_alike and data.structure == example.tree.structure:
            for text in self._judge(example, self._rows.traced(data), rows, microbatches).warnings:
                if text not in known.warnings:
                    warn(text)

    def check_cuts(self, batch: Batch, cuts: Sequence[slice]) -> None:
        """Warns if a model that reads sizes computes some rows otherwise alone than in their batch."""
        if self._per_microbatch or isinstance(batch, ReadyMadeBatch) or not self._rows.reads_sizes:
            return
        is_part = [0 < rows.stop - rows.start < batch.rows for rows in cuts]
        cuts = [r for r, part in zip(cuts, is_part, strict=True) if part and not batch.has_spare(r)]
        if not cuts:
            return
        whole = self._rows.traced(batch.tree)
        unchecked = [rows for rows in cuts if (rows.start, rows.stop) not in whole.checked]
        owners = whole.owners(batch) if unchecked else {}
        for rows in unchecked:
            data = batch.select(rows)
            piece = self._rows.traced(data)
            totals = zip(whole.totals(data), whole.totals(batch.tree), strict=True)
            shares = [own / total for own, total in totals if total]
            split = [value for value, leaf in piece.inputs.items() if whole.has_rows(leaf, batch)]
            if step := computed_otherwise(
                whole.program, owners, piece.program, split, rows, shares
            ):
                warn(messages.other_numbers(step))
            whole.checked.add((rows.start, rows.stop))

    def warn_of_whole(self, batch: Batch, microbatches: int) -> None:
        """Warns of a step's whole batch that would not train as the user expects."""
        if not self._trains:
            return
        self._rows.check_entries(batch)
        is_one_piece = not isinstance(batch, ReadyMadeBatch) and self._rows.has_one_row(batch)
        if is_one_piece and self.takes_example_whole(microbatches):
            warn(
                f"This batch has one row, so only one of the plan's {microbatches} microbatches has "
                "work.\nGive a step one packed row for each, as piper.Microbatches([...])."
            )

    def weighs(self, batch: Batch, microbatches: int) -> bool:
        """Whether a microbatch of `batch` counts for what `weigh` says, and not `Batch.weights`."""
        may_differ = isinstance(batch, ReadyMadeBatch) or self._rows.reads_sizes
        return not self._weighting and (may_differ or self.verdict(microbatches).averaging is None)

    def weigh(self, data: Tree, rows: int, microbatches: int) -> Weighing:
        """What a microbatch with so many rows counts for."""
        traced = self._rows.traced(data)
        question = self._question(traced, microbatches)
        return weigh(traced, data, rows, self.verdict(microbatches), question)

    def _question(self, traced: TracedBatch, microbatches: int) -> Question:
        specialization = traced.specialization
        return Question(
            split=specialization.split,
            results=specialization.result.leaves,
            labels=list(map(specialization.label, range(len(self._summed)))),
            summed=self._summed,
            has_loss=specialization.has_loss,
            trains=self._trains,
            weighting=self._weighting,
            per_microbatch=self._per_microbatch,
            microbatches=microbatches,
        )

    def _judge(
        self,
        batch: Batch,
        microbatch: TracedBatch,
        rows: int,
        microbatches: int,
        amend: Amend | None = None,
    ) -> Verdict:
        whole = self._rows.traced(batch.tree)
        traces = PairedTraces(whole.program, microbatch.program, batch.rows, rows)
        question = self._question(whole, microbatches)
        verdict = judge(traces, question, amend)
        self._judged_rows.add(rows)
        shapes = whole.specialization.result_shapes, microbatch.specialization.result_shapes
        results = zip(verdict.combinations, question.labels, *shapes, strict=True)
        return replace(verdict, combinations=[_fitting(*result) for result in results])


def _fitting(
    how: Combination, label: str, whole: tuple[int, ...], microbatch: tuple[int, ...]
) -> Combination:
    """How a result with these shapes is combined: it is joined if its first axis follows the batch's."""
    if whole[1:] != microbatch[1:] or len(whole) != len(microbatch):
        raise BatchError(
            f"The result {label} has the shape {list(whole)} for the batch and {list(microbatch)} for a "
            "piece, so pieces can neither be joined nor averaged.\n"
            "Put the batch's axis first, or reduce it."
        )
    return how if whole == microbatch else "joined"
