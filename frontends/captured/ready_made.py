"""Batches that come in microbatches: `piper.Microbatches`, and its form on the host."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from piper.errors import BatchError
from piper.frontends.captured.batches import Batch, LossWeight, weight_of
from piper.frontends.util.trees import Tree
from piper.util import printing


class Microbatches(list[Any]):
    """One step's batch as a list of ready-made microbatches, which may differ in size and length.

    It goes wherever a batch does, and the result is that of all of them together: a mean over tokens is
    over the tokens of all. See `docs/batches.md`.

    Args:
        microbatches: They go to the replicas in order. There may be fewer than the plan's replicas
            times its microbatches, as at the end of an epoch, but not more.

    Example:
        >>> import torch, piper
        >>> batch = piper.Microbatches([torch.ones(2, 16, 8), torch.ones(3, 10, 8)])
        >>> model = torch.nn.Linear(8, 1)
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> graph = piper.capture(lambda model, x: model(x).mean(), model, batch, optimizer=optimizer)
        >>> piper.compile(graph, piper.recipe(microbatches=2))
        <Plan: 6 nodes on device 0>
    """

    def __init__(self, microbatches: Iterable[Any]) -> None:
        is_one_batch = isinstance(microbatches, Mapping) or hasattr(microbatches, "shape")
        if is_one_batch or not isinstance(microbatches, Iterable):
            raise BatchError(
                f"Microbatches takes a list of batches, not {type(microbatches).__name__}.\n"
                "Write piper.Microbatches([first, second])."
            )
        super().__init__(microbatches)

    def __repr__(self) -> str:
        return f"<Microbatches: {len(self)}>"


class ReadyMadeBatch(Batch):
    """`Microbatches` on the host. Each counts as one row, so that they are dealt out as rows are.

    `tree` and `split` are those of the largest.
    """

    def __init__(self, given: Tree, pieces: Sequence[Batch]) -> None:
        if not pieces:
            raise BatchError("These Microbatches are empty.\nGive at least one.")
        self.pieces = pieces
        self.largest = max(pieces, key=_size)
        self.given, self.tree, self.split = given, self.largest.tree, self.largest.split
        self.counts_alone, self.ragged = False, None

    @staticmethod
    def repeating(piece: Batch, count: int) -> "ReadyMadeBatch":
        return ReadyMadeBatch(Tree.of(Microbatches([piece.tree.build()] * count)), [piece] * count)

    @property
    def rows(self) -> int:
        return len(self.pieces)

    @property
    def trees(self) -> list[Tree]:
        return [piece.tree for piece in self.pieces]

    def build(self) -> Microbatches:
        return Microbatches(piece.build() for piece in self.pieces)

    def cuts(
        self,
        replicas: int,
        microbatches: int | Sequence[int],
        islands: int = 1,
        of: Iterable[int] | None = None,
    ) -> list[slice]:
        count = microbatches if isinstance(microbatches, int) else len(microbatches)
        return super().cuts(replicas, count, islands, of)

    def select(self, rows: slice) -> Tree:
        """The one microbatch that `rows` stands for."""
        [piece] = self.pieces[rows]
        return piece.tree

    def rows_in(self, rows: slice) -> int:
        return sum(piece.own_rows for piece in self.pieces[rows])

    def weights(self, cuts: Sequence[slice], loss_weight: LossWeight) -> list[float]:
        def weight(piece: Batch) -> float:
            return weight_of(piece.given.build, piece.own_rows, loss_weight)

        return [sum(map(weight, self.pieces[rows]), 0.0) for rows in cuts]

    def check_fit(self, replicas: int, microbatches: int) -> None:
        """Refuses more microbatches than these replicas of a plan run in one step."""
        count = len(self.pieces)
        if count > replicas * microbatches:
            raise BatchError(
                f"These are {count} Microbatches, but a step of the plan has room for "
                f"{replicas * microbatches}: {microbatches} on each of "
                f"{printing.count(replicas, 'replica')}.\nCompile with recipe(microbatches="
                f"{-(-count // replicas)}), or split of that number, or give fewer to each step."
            )

    def with_pieces(self, change: Callable[[Batch], Batch]) -> "ReadyMadeBatch":
        batch = ReadyMadeBatch(self.given, list(map(change, self.pieces)))
        batch.counts_alone = self.counts_alone
        return batch

    def joined(self, rows: slice) -> Tree | None:
        """Some of the microbatches as one batch, if they differ only in their rows."""
        first, *others = trees = self.trees[rows]
        if any(tree.structure != first.structure for tree in others):
            return None
        leaves = []
        by_array = zip(*(tree.leaves for tree in trees), strict=True)
        for arrays, is_split in zip(by_array, self.pieces[rows][0].split, strict=True):
            if is_split and len({each.shape[1:] for each in arrays}) == 1:
                leaves.append(torch.cat(arrays))
            elif not is_split and all(torch.equal(each, arrays[0]) for each in arrays):
                leaves.append(arrays[0])
            else:
                return None
        return first.holding(leaves)


def _size(piece: Batch) -> tuple[int, int]:
    """Orders microbatches by how many arrays with entries they have, and then by their elements."""
    sizes = [leaf.numel() for leaf in piece.tree.leaves]
    return sum(map(bool, sizes)), sum(sizes)
