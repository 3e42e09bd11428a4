"""Splits a batch into microbatches, one set for each replica."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from piper.errors import BatchError, CaptureError
from piper.frontends.captured.batches import Batch, Microbatch, Shapes, Tensors, counts_of, mix
from piper.frontends.captured.model import CapturedModel
from piper.frontends.captured.outline import Outline, SplitBatch
from piper.frontends.captured.ready_made import ReadyMadeBatch
from piper.frontends.captured.specialization import Specialization
from piper.frontends.captured.weighing import Weighing, check_proportions
from piper.frontends.util.arrays import array_of
from piper.frontends.util.trees import Tree
from piper.ir.regions import RegionGraph


@dataclass(frozen=True)
class BatchSplitter:
    """Splits batches for a plan that was compiled for the trace `like`.

    A microbatch that counts for nothing, because it has no rows or no weight, is given the data of
    another. Its own loss may well be 0 / 0, which a share of 0 would not cancel.
    """

    model: CapturedModel
    like: RegionGraph
    replicas: int
    microbatches: int
    islands: Sequence[int] = ()
    """The island of each replica, if there are several."""
    sizes: Sequence[int] = ()
    """Of a replica's microbatches, in proportion. By default they are equal."""

    def split(
        self, batch: Batch, weights: Tensors | None = None, seed: int = 0, step: int = 0
    ) -> SplitBatch:
        """All the microbatches of a whole batch. With the host's `weights`, their labels are counted."""
        batch = self.arranged(batch, self.replicas)
        drafts = self.drafts(batch, range(self.replicas))
        if weights is not None:
            drafts = counted(drafts, weights)
        return self.settled(batch, drafts, Outline.of(drafts), seed, step)

    def arranged(self, batch: Batch, replicas: int) -> Batch:
        """Readies the batch of so many replicas for `drafts`, and refuses one that does not fit."""
        model = self.model
        is_ready_made = isinstance(batch, ReadyMadeBatch)
        if isinstance(batch, ReadyMadeBatch):
            if model.options.across_rows == "batch" and len(batch.pieces) > 1:
                raise BatchError(
                    "With across_rows='batch', the model is traced on the whole batch and Piper divides "
                    "it.\nGive one batch in the place of these Microbatches."
                )
            batch.check_fit(replicas, self.microbatches)
        else:
            self._check_arrays(batch.tree)
        for tree in batch.trees:
            named = zip(tree.names, tree.leaves, strict=True)
            if abstract := [name or "The batch" for name, leaf in named if leaf.is_meta]:
                raise BatchError(
                    f"{abstract[0]} has a shape but no values.\nGive a batch of real arrays."
                )
        arranged = model.splitting.arranged(batch, self._count)
        for tree in arranged.trees if is_ready_made else ():
            self._check_arrays(tree)
        if self._count > 1 and replicas == self.replicas:
            model.splitting.warn_of_whole(batch, self._count)
        return arranged

    def _check_arrays(self, tree: Tree) -> None:
        names = self.model.example.tree.names
        if tree.names != names:
            raise BatchError(
                f"This batch holds the arrays {list(tree.names)}, but the model was captured "
                f"with {list(names)}.\nGive batches of the same structure."
            )

    @property
    def _count(self) -> int:
        return self.replicas * self.microbatches

    def drafts(
        self, batch: Batch, replicas: Sequence[int], local: bool = False, own_data: bool = False
    ) -> list[Microbatch]:
        """The microbatches of these replicas, each with its weight in place of a share.

        The batch has been `arranged`. With `local`, it is only the part of these replicas. With
        `own_data`, a microbatch that has rows keeps them even if its weight is 0.
        """
        if self._count == 1:
            return [Microbatch(self._specialize(batch.tree, batch), batch.tree, 1.0)]
        cuts = self.cuts(batch, replicas, local)
        weighings, microbatches = self._weigh(batch, cuts), []
        if not all(0 <= each.weight < math.inf for each in weighings):
            raise _bad_weights([each.weight for each in weighings])
        stand_in = None
        for index, (rows, weighing) in enumerate(zip(cuts, weighings, strict=True)):
            replica = replicas[index // self.microbatches]
            if weighing.weight != 0 or (own_data and weighing.rows > 0):
                data = batch.select(rows)
            else:
                data = stand_in = stand_in or self._heaviest(batch, replicas, local)
            microbatches.append(
                Microbatch(
                    self._specialize(data, batch),
                    data,
                    weighing.weight,
                    weighing.rows,
                    position=replica * self.microbatches + index % self.microbatches,
                    island=self.islands[replica] if self.islands else 0,
                    size=self.sizes[index % self.microbatches] if self.sizes else 1,
                    proportions=weighing.proportions,
                )
            )
        self.model.splitting.check_cuts(batch, cuts)
        return list(map(self._counting_alone, microbatches)) if batch.counts_alone else microbatches

    def _weigh(self, batch: Batch, cuts: Sequence[slice]) -> list[Weighing]:
        splitting = self.model.splitting
        if not splitting.weighs(batch, self._count):
            weights = batch.weights(cuts, self.model.options.loss_weight)
            return list(map(Weighing, weights, map(batch.rows_in, cuts)))
        weighings = []
        for rows in cuts:
            if count := batch.rows_in(rows):
                data = batch.select(rows)
                with _taking(data):
                    weighings.append(splitting.weigh(data, count, self._count))
            else:
                weighings.append(Weighing(0.0, 0))
        return weighings

    def cuts(self, batch: Batch, replicas: Sequence[int], local: bool) -> list[slice]:
        """The rows of each of the `drafts`."""
        sizes = self.sizes or self.microbatches
        if local:
            return batch.cuts(len(replicas), sizes)
        islands, places = self._places
        return batch.cuts(self.replicas, sizes, islands, [places[r] for r in replicas])

    @cached_property
    def _places(self) -> tuple[int, dict[int, int]]:
        """The number of islands, and each replica's place in the batch.

        An island gets neighbouring rows, wherever its replicas are.
        """
        islands = self.islands or [0] * self.replicas
        in_turn = sorted(range(self.replicas), key=islands.__getitem__)
        return len(set(islands)), {replica: place for place, replica in enumerate(in_turn)}

    def _counting_alone(self, microbatch: Microbatch) -> Microbatch:
        """Makes a microbatch divide by its own counts. One that would divide by zero counts for nothing."""
        counts = counts_of(microbatch, self.model.arrays())
        if all(each.all() for own in counts for each in own):
            return replace(microbatch, counts_alone=True)
        return replace(microbatch, share=0.0)

    def _heaviest(self, batch: Batch, replicas: Sequence[int], local: bool) -> Tree:
        """The data of the microbatch with the greatest weight, from the example if all have none."""
        cuts = self.cuts(batch, replicas if local else range(self.replicas), local)
        weights = [each.weight for each in self._weigh(batch, cuts)]
        if not any(weights):
            batch = self.model.splitting.arranged(self.full_example(), self._count)
            cuts = batch.cuts(self.replicas, self.sizes or self.microbatches)
            weights = [each.weight for each in self._weigh(batch, cuts)]
        return batch.select(cuts[weights.index(max(weights))])

    def full_example(self, example: Batch | None = None) -> Batch:
        """The model's example, or one like it, as a batch with work for every microbatch."""
        example = example or self.model.example
        if self._count > 1 and self.model.splitting.takes_example_whole(self._count):
            return ReadyMadeBatch.repeating(example, self._count)
        return example

    def settled(
        self, batch: Batch, drafts: Sequence[Microbatch], outline: Outline, seed: int, step: int
    ) -> SplitBatch:
        """Turns the weights of `drafts` into shares, and gives each its seed.

        `outline` is that of all the step's drafts, of which other processes may have the rest.
        """
        islands = outline.islands
        if not outline.with_rows:
            raise BatchError("This batch has no rows.")
        if not 0 < sum(totals.weight for totals in islands.values()) < math.inf:
            raise _bad_weights([draft.share for draft in drafts])
        if idle := [island for island, totals in islands.items() if not totals.weight]:
            lack = "only rows whose loss_weight is 0" if islands[min(idle)].rows else "no rows"
            raise BatchError(
                f"Island {min(idle)} has {lack} in this batch, and so no loss to train on.\n"
                f"Give each of the {len(islands)} islands a row that counts. Nothing was changed."
            )
        is_sum = self.model.options.loss_weight == "sum"
        microbatches = [
            replace(
                draft,
                weight=draft.share,
                share=draft.share if is_sum else draft.share / islands[draft.island].weight,
                fraction=draft.rows / islands[draft.island].rows,
                seed=mix(seed, step, draft.position),
            )
            for draft in drafts
        ]
        own = {each.shapes: each for each in reversed(microbatches) if each.share}
        in_order = dict.fromkeys(
            s for s, _ in sorted(outline.shapes, key=outline.shapes.__getitem__)
        )
        samples = {shapes: own.get(shapes) or self._sample(batch, shapes) for shapes in in_order}
        check_proportions(outline.proportions, microbatches[0].specialization)
        return SplitBatch(microbatches, outline, samples, is_sum)

    def _sample(self, batch: Batch, shapes: Shapes) -> Microbatch:
        """A microbatch of these shapes, with zeros for rows, and the batch's arrays that are not split.

        The arrays that its trace reads have their values.
        """
        leaves = []
        for leaf, is_split, (shape, name, contents) in zip(
            batch.tree.leaves, batch.split, shapes, strict=True
        ):
            dtype = getattr(torch, name.removeprefix("torch."))
            fits = not is_split and leaf.shape == shape and leaf.dtype == dtype
            if contents:
                leaves.append(torch.frombuffer(bytearray(contents), dtype=dtype).view(shape))
            else:
                leaves.append(leaf if fits else torch.zeros((), dtype=dtype).expand(shape))
        data = batch.tree.holding(leaves)
        return Microbatch(self._specialize(data, self.model.example), data, 0.0)

    def _specialize(self, data: Tree, batch: Batch) -> Specialization:
        with _taking(data):
            specialization = self.model.specialize(data, batch.split, self._count)
            trace = specialization.trace
        if trace is not self.like and trace.wiring != self.like.wiring:
            raise BatchError(
                f"For a microbatch of {_describe(data)} the model takes another path than the "
                "one that the plan was compiled for.\nCapture and compile with such a batch."
            )
        return specialization


@contextmanager
def _taking(data: Tree) -> Iterator[None]:
    """Blames a trace that fails on the microbatch."""
    try:
        yield
    except CaptureError as error:
        raise BatchError(
            f"The model cannot take a microbatch of {_describe(data)}.\n{error}"
        ) from error


def counted(drafts: Sequence[Microbatch], weights: Tensors) -> list[Microbatch]:
    """The drafts with their own values of the counts that they are fed."""
    return [
        replace(draft, counts=counts_of(draft, weights)) if draft.specialization.counts else draft
        for draft in drafts
    ]


def _bad_weights(weights: list[float]) -> BatchError:
    return BatchError(
        f"loss_weight gave {weights} for the pieces of this batch.\n"
        "None may be negative, and one must be positive."
    )


def _describe(data: Tree) -> str:
    named = zip(data.names, data.leaves, strict=True)
    return ", ".join(f"{name} {array_of(leaf)}".strip() for name, leaf in named)
