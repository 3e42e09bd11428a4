"""Checks, once for each number of microbatches, that splitting a batch leaves its loss the same."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from piper.errors import BatchError
from piper.frontends.batch_axis.pairing import PairedTraces
from piper.frontends.batch_axis.reductions import NO_POOLING, Reduction
from piper.frontends.batch_axis.steps import RowProgram
from piper.frontends.batch_axis.verdict import Combination, Question, Verdict, Weighting, judge
from piper.frontends.captured.batches import Batch, LossWeight
from piper.frontends.captured.describing import program_of
from piper.frontends.captured.specialization import Specialization
from piper.frontends.protocol import Part
from piper.frontends.util.trees import Tree
from piper.util.source_info import warn


class SplitChecker:
    """Compares the trace of a whole batch with a microbatch's, and keeps the verdicts."""

    def __init__(
        self,
        parts: Sequence[Part],
        example: Batch,
        whole: Specialization,
        specialize: Callable[[Tree], Specialization],
        *,
        loss_weight: LossWeight,
        per_microbatch: bool,
        summed: Sequence[bool],
        trains: bool,
    ) -> None:
        """`whole` is the trace of `example`, and `specialize` traces some of its rows."""
        self._parts, self._example, self._whole, self._specialize = (
            parts,
            example,
            whole,
            specialize,
        )
        weighting: Weighting = "function" if callable(loss_weight) else loss_weight
        self._question = Question(
            split=whole.split,
            results=whole.result.leaves,
            labels=list(map(whole.label, range(len(summed)))),
            summed=summed,
            has_loss=whole.has_loss,
            trains=trains,
            weighting=weighting,
            per_microbatch=per_microbatch,
            microbatches=1,
        )
        self.verdicts: dict[int, Verdict] = {}
        self._judged_rows: set[int] = set()

    def verdict(self, microbatches: int) -> Verdict:
        """Raises `BatchError` if so many microbatches would not give the whole batch's loss."""
        if microbatches in self.verdicts:
            return self.verdicts[microbatches]
        if microbatches == 1:
            first: Combination = "weighted" if self._whole.has_loss else Reduction()
            others = (Reduction() for _ in self._question.results[1:])
            verdict = Verdict(NO_POOLING, [first, *others])
        else:
            rows = self._example.cuts(1, microbatches)[0]
            largest = self._specialize(self._example.select(rows))
            verdict = self._judge(largest, rows.stop, microbatches)
        self.verdicts[microbatches] = verdict
        return verdict

    def check_size(self, data: Tree, traced: Specialization, microbatches: int) -> None:
        """Checks a later microbatch, whose number of rows may take the model down another path."""
        example = self._example
        pairs = list(zip(data.leaves, example.tree.leaves, example.split, strict=True))
        rows = next((len(leaf) for leaf, _, is_split in pairs if is_split and leaf.ndim), 0)
        if rows in self._judged_rows or rows in (0, example.rows):
            return
        is_alike = all(
            leaf.shape == ((rows, *like.shape[1:]) if is_split else like.shape)
            for leaf, like, is_split in pairs
        )
        if is_alike and data.structure == example.tree.structure:
            known = self.verdict(microbatches).warnings
            for text in self._judge(traced, rows, microbatches).warnings:
                if text not in known:
                    warn(text)

    @functools.cached_property
    def _whole_program(self) -> RowProgram:
        return program_of(self._whole.traced, self._parts)

    def _judge(self, microbatch: Specialization, rows: int, microbatches: int) -> Verdict:
        program = program_of(microbatch.traced, self._parts)
        traces = PairedTraces(self._whole_program, program, self._example.rows, rows)
        verdict = judge(traces, replace(self._question, microbatches=microbatches))
        self._judged_rows.add(rows)
        shapes = self._whole.result_shapes, microbatch.result_shapes
        results = zip(verdict.combinations, self._question.labels, *shapes, strict=True)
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
