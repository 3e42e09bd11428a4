"""Asks, once for each number of pieces, whether a model's batch may be cut into them."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from piper.errors import BatchError
from piper.frontends.batch_axis.pairing import PairedTraces
from piper.frontends.batch_axis.reductions import NO_POOLING, Reduction
from piper.frontends.batch_axis.steps import RowProgram
from piper.frontends.batch_axis.verdict import Combination, Question, Verdict, Weighting, judge
from piper.frontends.captured.describing import program_of
from piper.frontends.captured.specialization import Specialization
from piper.frontends.util.trees import Tree
from piper.util.source_info import warn

if TYPE_CHECKING:
    from piper.frontends.captured.model import CapturedModel


class SplitChecker:
    """`summed` says of each result whether the user has asked for it to be added up."""

    def __init__(self, model: "CapturedModel", summed: Sequence[bool], trains: bool) -> None:
        self._model, self._summed, self._trains = model, summed, trains
        self.verdicts: dict[int, Verdict] = {}
        self._parts = [named.part for named in model.parts]
        self._judged_rows: set[int] = set()

    def verdict(self, pieces: int) -> Verdict:
        """Raises `BatchError` if so many pieces would not give the whole batch's loss."""
        if pieces not in self.verdicts:
            example, has_loss = self._model.example, self._model.whole_variant.has_loss
            if pieces == 1:
                first: Combination = "weighted" if has_loss else Reduction()
                self.verdicts[1] = Verdict(
                    NO_POOLING, [first, *(Reduction() for _ in self._summed[1:])]
                )
            else:
                rows = example.cuts(1, pieces)[0]
                piece = self._model.variant_as_traced(example.piece(rows))
                self.verdicts[pieces] = self._judge(piece, rows.stop, pieces)
        return self.verdicts[pieces]

    def check_size(self, data: Tree, piece: Specialization, pieces: int) -> None:
        """For a later microbatch, whose number of rows may take the model down another path."""
        example = self._model.example
        pairs = list(zip(data.leaves, example.tree.leaves, example.split, strict=True))
        rows = next((len(leaf) for leaf, _, is_split in pairs if is_split and leaf.ndim), 0)
        if rows in self._judged_rows or rows in (0, example.rows):
            return
        is_alike = all(
            leaf.shape == ((rows, *like.shape[1:]) if is_split else like.shape)
            for leaf, like, is_split in pairs
        )
        if is_alike and data.structure == example.tree.structure:
            known = self.verdict(pieces).warnings
            for text in self._judge(piece, rows, pieces).warnings:
                if text not in known:
                    warn(text)

    @functools.cached_property
    def _whole(self) -> RowProgram:
        return program_of(self._model.whole_variant.traced, self._parts)

    def _judge(self, piece: Specialization, rows: int, pieces: int) -> Verdict:
        model, whole, given = (
            self._model,
            self._model.whole_variant,
            self._model.options.loss_weight,
        )
        weighting: Weighting = "function" if callable(given) else given
        question = Question(
            whole.split,
            whole.result.leaves,
            list(map(whole.label, range(len(self._summed)))),
            self._summed,
            whole.has_loss,
            self._trains,
            weighting,
            model.options.across_rows == "microbatch",
            pieces,
        )
        twins = PairedTraces(
            self._whole, program_of(piece.traced, self._parts), model.example.rows, rows
        )
        verdict = judge(twins, question)
        self._judged_rows.add(rows)
        shapes = zip(whole.result_shapes, piece.result_shapes, strict=True)
        combinations = [
            _fitting(how, label, *both)
            for how, label, both in zip(verdict.combinations, question.labels, shapes, strict=True)
        ]
        return replace(verdict, combinations=combinations)


def _fitting(
    how: Combination, label: str, whole: tuple[int, ...], piece: tuple[int, ...]
) -> Combination:
    """A result that has been warned of is joined if its first axis follows the batch's."""
    if whole[1:] != piece[1:] or len(whole) != len(piece):
        raise BatchError(
            f"The result {label} has the shape {list(whole)} for the batch and {list(piece)} for a "
            "piece, so pieces can neither be joined nor averaged.\n"
            "Put the batch's axis first, or reduce it."
        )
    return how if whole == piece else "joined"
