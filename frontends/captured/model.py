"""A captured model: what stands behind a graph that can be launched."""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch

from piper.errors import BatchError, CaptureError, PiperError, StrategyError
from piper.frontends.batch_axis.reductions import NO_POOLING, Pooling
from piper.frontends.batch_axis.verdict import Combination
from piper.frontends.captured.batches import Batch, LossWeight, unmatched
from piper.frontends.captured.outline import SplitBatch
from piper.frontends.captured.ready_made import Microbatches, ReadyMadeBatch
from piper.frontends.captured.results import PartialResults, results
from piper.frontends.captured.rows import RowFinder
from piper.frontends.captured.specialization import NamedPart, Specialization
from piper.frontends.captured.splitting import SplitChecker
from piper.frontends.captured.tokens import count_tokens
from piper.frontends.captured.traces import Division, Traces
from piper.frontends.protocol import Part, Rounding
from piper.frontends.state.shard_spec import ShardMetadata
from piper.frontends.tensor_parallel.attempt import CutRequest
from piper.frontends.util.data_checks import warn_of_left_out
from piper.frontends.util.patterns import as_list, within
from piper.frontends.util.trees import Tree
from piper.ir.mesh import Axis
from piper.ir.regions import OptimizerCost, ParamPartition, RegionGraph, Weight, WholeWeights
from piper.ir.sharding import Cuts, WeightCuts
from piper.util import printing
from piper.util.source_info import warn


@dataclass(frozen=True)
class CaptureOptions:
    """The arguments of `capture` that apply to all parts of a model."""

    clip_norm: float | None
    seed: int
    loss_weight: LossWeight
    unsplit: tuple[str, ...]
    summed: tuple[str, ...]
    skip_nonfinite: bool
    across_rows: Literal["microbatch", "batch"] | None


class CapturedModel:
    """A model's parts with their traces, for the compiler and for the runtime."""

    def __init__(
        self,
        parts: Sequence[NamedPart],
        batch: Any,
        options: CaptureOptions,
        training: "CapturedModel | None" = None,
        has_loss: bool = True,
    ) -> None:
        """Traces the parts. With `training`, this is an evaluation on that model's weights."""
        self.parts, self.options = tuple(parts), options
        self.clip_epsilon = max(named.part.clip_epsilon for named in parts)
        self._division, self._uncut = Division(Cuts()), self
        self.given_example = given = self.read(batch)
        self.example = given.largest if isinstance(given, ReadyMadeBatch) else given
        """The batch that is traced: the given one, or the largest of its microbatches."""
        missing = unmatched(options.unsplit, self.example.tree.names)
        if missing and not training:
            raise CaptureError(
                f"unsplit={missing[0]!r} names nothing in the batch.\n"
                f"Its arrays are {printing.some(self.example.tree.names, 8)}."
            )
        self._traces: Traces = Traces(
            self.parts,
            self.arrays,
            has_loss,
            training.state_names if training else None,
            training._traces.dtypes if training else {},
        )
        self.whole_specialization = self._traces.of_example(self.example.tree, self.example.split)
        self.all_weights: Mapping[str, Weight] = (
            training.all_weights if training else self.whole_specialization.weights
        )
        self.rows = RowFinder(
            [named.part for named in parts],
            self.example,
            self.whole_specialization,
            self.specialize_unpooled,
            self.arrays,
        )
        self.splitting = SplitChecker(
            given,
            self.rows,
            loss_weight=options.loss_weight,
            per_microbatch=options.across_rows == "microbatch",
            summed=self._find_summed(strict=not training),
            trains=not training,
        )
        _ = self.whole  # what cannot be cut into regions is refused at capture
        warn_of_left_out(self.whole_specialization.traced.meta.checks)
        self.state_names: tuple[str, ...] = (training and training.state_names) or tuple(
            self.whole_specialization.changes
        )
        self.weights: Mapping[str, Weight] = {
            name: weight
            for name, weight in self.all_weights.items()
            if name not in self.state_names
        }

    @staticmethod
    def of(parts: Sequence[NamedPart], batch: Any, options: CaptureOptions) -> "CapturedModel":
        """Traces the parts. For the whole batch's result, the regions end wherever rows meet."""
        model = CapturedModel(parts, batch, options)
        return model.under(Cuts(replicas=1)) if options.across_rows == "batch" else model

    def _find_summed(self, strict: bool) -> list[bool]:
        """For each of the results: whether `summed=` names it."""
        has_loss, patterns = self.whole_specialization.has_loss, self.options.summed
        names = [name[2:] if has_loss else name for name in self.whole_specialization.result.names]
        missing = unmatched(patterns, names[1:])
        if missing and strict:
            has = f"Its arrays are {printing.some(names[1:], 8)}" if names[1:] else "It has none"
            raise CaptureError(f"summed={missing[0]!r} names nothing in aux.\n{has}.")
        summed = [any(within(pattern, name) for pattern in patterns) for name in names]
        if has_loss:
            summed[0] = False
        return summed

    # For the compiler

    @property
    def batch_size(self) -> int | None:
        if isinstance(self.given_example, ReadyMadeBatch):
            return None
        return 1 if self.rows.has_one_row(self.example) else self.rows.arranged_example.rows

    @property
    def cuts(self) -> Cuts:
        return self._division.cuts

    @cached_property
    def whole_specialization(self) -> Specialization:
        """The trace of the example. Under cuts it is made when first read, as more cuts may follow."""
        return self._specialize(self.example.tree, self.example.split)

    @property
    def whole(self) -> RegionGraph:
        return self.whole_specialization.trace

    def divided(self, pieces: int) -> RegionGraph:
        """The regions of the largest microbatch, when the example batch is split into so many."""
        example = self._example_to_cut(pieces)
        if example is None:
            return self._piece(self.example.tree, pieces)
        cuts = example.cuts(1, pieces)
        candidates = map(example.select, cuts if example.starts else cuts[:1])
        return self._piece(max(candidates, key=_elements), pieces)

    def in_proportion(self, replicas: int, sizes: Sequence[int]) -> list[RegionGraph]:
        """The regions of each microbatch of the first replica, whose rows are cut to these `sizes`."""
        pieces = replicas * len(sizes)
        example = self._example_to_cut(pieces)
        if example is None:
            return [self.divided(pieces)] * len(sizes)
        by_rows: dict[int, RegionGraph] = {}
        traces = []
        for size, rows in zip(sizes, example.cuts(replicas, sizes, of=[0]), strict=True):
            count = rows.stop - rows.start
            if count not in by_rows:
                by_rows[count] = self._piece(example.select(rows), pieces)
            traces.append(by_rows[count])
            if traces[-1].wiring != traces[0].wiring:
                raise BatchError(
                    f"For the {printing.count(count, 'row')} of a microbatch of size {size}, the model "
                    f"takes another path than for the first one's {next(iter(by_rows))}.\n"
                    "Capture with more rows, or give sizes that are closer together."
                )
        return traces

    def tokens(self, pieces: int) -> int | None:
        """The tokens of a step on the example batch in so many pieces, if they can be told."""
        count = self._uncut._example_tokens
        is_one_piece = pieces > 1 and self.splitting.takes_example_whole(pieces)
        return count * pieces if count and is_one_piece else count

    @cached_property
    def _example_tokens(self) -> int | None:
        return count_tokens(self.rows.traced(self.example.tree))

    def _example_to_cut(self, pieces: int) -> Batch | None:
        """The example with its rows found, or None if all of it stands for one of so many pieces."""
        if pieces == 1 or self.splitting.takes_example_whole(pieces):
            return None
        example = self.rows.arranged_example
        if example.rows < pieces:
            raise BatchError(
                f"A batch of {printing.count(example.rows, 'row')} is too small to split into {pieces} "
                f"pieces.\nCapture with at least {pieces} rows, or use fewer microbatches or replicas. "
                "If it is one microbatch, give capture and step piper.Microbatches([...])."
            )
        return example

    def _piece(self, data: Tree, pieces: int) -> RegionGraph:
        """The regions for some of the example's rows, or all, as one of so many pieces."""
        hint = "" if data is self.example.tree else self.example.unsplit_hint()
        try:
            specialization = self._checked_piece(data, pieces)
            doubts = self.splitting.verdict(pieces).warnings
        except (BatchError, CaptureError) as error:
            error.args = (f"{error}{hint}",)
            raise
        for text in (*(doubt + hint for doubt in doubts), *specialization.warnings):
            warn(text)
        return specialization.trace

    def _checked_piece(self, data: Tree, pieces: int) -> Specialization:
        specialization = self._uncut.specialize_unpooled(data)
        if pieces > 1 and specialization.reads_state:
            raise BatchError(
                f"The forward pass both changes and uses {printing.some(self.state_names)}, so each "
                f"of the batch's {pieces} pieces would have to wait for the one before.\n"
                "Train without microbatches or replicas, or keep what is used from changing."
            )
        specialization = self.specialize(data, self.example.split, pieces)
        if _outline(specialization.trace) != _outline(self.whole):
            raise BatchError(
                f"The model has other regions for 1/{pieces} of the batch than for all of it.\n"
                "Its tags, and the weights that each uses, must not depend on the size of the batch."
            )
        return specialization

    def cut(
        self, axis: Axis, among: Collection[str], columns: object, rows: object, origin: str
    ) -> "CapturedModel":
        """The same model under tensor parallelism, with more of the weights `among` these cut."""
        names = [name for name in self.weights if name in among]
        if names and not any(self.parts[self.weights[name].part].sharding_rules for name in names):
            raise StrategyError(
                f"The frontend of {printing.some(names)} has no tensor parallelism, as its Part has no "
                "sharding_rules.\nLeave shard_tensor out, or select other work."
            )
        named = [
            _matching(patterns, names, what)
            for what, patterns in (("columns", columns), ("rows", rows))
        ]
        request = CutRequest(set(names), *(named if any(named) else (None, None)))
        earlier = self.cuts.along(axis.name) or WeightCuts(axis.size or 1, axis=axis.name)
        before = replace(earlier, origin=origin)
        cuts, left_whole = self._traces.choose_cuts(
            self._uncut.whole_specialization, before, request
        )
        for text in left_whole:
            warnings.warn(f"{origin}: {text}", stacklevel=1)
        if cuts == before:
            why = left_whole[0] if left_whole else "Select more of it."
            raise StrategyError(f"The selected work has no matmul that could be cut.\n{why}")
        return self.under(self.cuts.with_matrices(cuts))

    def under(self, cuts: Cuts) -> "CapturedModel":
        """The same model, with its regions divided by `cuts` in the place of its own."""
        if not cuts:
            return self._uncut
        model = copy.copy(self._uncut)
        model._division = Division(cuts)
        del model.whole_specialization
        return model

    @property
    def skips_nonfinite(self) -> bool:
        return self.options.skip_nonfinite

    @property
    def clips(self) -> bool:
        return self.options.clip_norm is not None

    def whole_weights(self, division: ParamPartition) -> list[WholeWeights]:
        """What the optimizers could not update in the pieces, or on the stages, of `division`."""
        return [
            unit._replace(names=tuple(named.prefix + name for name in unit.names))
            for position, named in enumerate(self.parts)
            for unit in named.whole_weights(self.division_of(position, division))
        ]

    def update_rounds(self, division: ParamPartition) -> int:
        """How many times the update needs statistics summed over all weights."""
        rounds = sum(
            named.part.update_rounds(self.division_of(position, division))
            for position, named in enumerate(self.parts)
        )
        needs_norm = self.options.clip_norm is not None or self.options.skip_nonfinite
        return rounds + 1 if needs_norm else rounds

    def optimizer_costs(self, on_gpu: bool) -> dict[str, OptimizerCost]:
        """What the optimizers need for each weight that trains, as far as their frontends tell."""
        return {
            named.prefix + name: cost
            for named in self.parts
            for name, cost in named.optimizer_costs(on_gpu).items()
        }

    def division_of(self, part: int, division: ParamPartition) -> ParamPartition:
        """The share of `division` that concerns one part's optimizer, by the part's own names."""
        trained = {
            name: ways for name, ways in division.ways.items() if self.weights[name].trainable
        }
        return ParamPartition(division.spread, of_part(self.parts[part].prefix, trained))

    # For the runtime

    def take_apart(self, batch: Any) -> Tree:
        """A user's batch as a tree of its arrays, which stay as they are."""

        def unpack(node: Any) -> Any:
            return next(filter(None, (named.part.unpack(node) for named in self.parts)), None)

        return Tree.of(batch, unpack)

    def read(self, batch: Any) -> Batch:
        """A user's batch, with its arrays on the host."""
        given = self.take_apart(batch)
        if isinstance(batch, Microbatches):
            return ReadyMadeBatch(given, list(map(self.read, batch)))
        return Batch(given, self.options.unsplit)

    def specialize(self, data: Tree, split: Sequence[bool], microbatches: int) -> Specialization:
        """The trace for a microbatch like `data`, which is one of so many."""
        pooling = self.splitting.verdict(microbatches).pooling
        if microbatches > 1:
            self.splitting.check_size(data, microbatches)
        return self._specialize(data, split, pooling)

    def specialize_unpooled(self, data: Tree) -> Specialization:
        """The trace for some of the example's rows, with no count pooled over the batch."""
        return self._specialize(data, self.example.split)

    def specialize_whole(self, batch: Batch) -> Specialization:
        """The trace for all of a batch, for the host alone."""
        return self._uncut._specialize(batch.tree, batch.split)

    @property
    def combinations(self) -> Mapping[int, Sequence[Combination]]:
        """How each result is put together, for each number of microbatches that was compiled for."""
        return {
            microbatches: each.combinations
            for microbatches, each in self.splitting.verdicts.items()
        }

    def result(self, split: SplitBatch, partial: PartialResults, microbatches: int) -> Any:
        """What the function would return for the whole batch, which was split into so many."""
        native = self.parts[-1].part.keeper.native
        combined = results(split, partial, self.combinations[microbatches])
        return next(iter(split.samples.values())).specialization.result.build(
            native(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in combined
        )

    def tokens_in(self, split: SplitBatch) -> int | None:
        """The tokens of one step's batch, if they can be told from what this process knows of it."""
        numbers = Counter(each.shapes for each in split.microbatches if not each.empty)
        if numbers.total() < split.outline.with_rows:  # other processes feed the rest
            shapes = [shapes for shapes, has_rows in split.outline.shapes if has_rows]
            if len(shapes) > 1:
                return None
            numbers = Counter({shapes[0]: split.outline.with_rows})
        total = 0
        for shape, number in numbers.items():
            count = count_tokens(self.rows.traced(split.samples[shape].data))
            if count is None:
                return None
            total += number * count
        return total

    @cached_property
    def portions(self) -> dict[str, ShardMetadata]:
        """Where each weight lies in the arrays that go by the model's own names."""
        return {
            named.prefix + name: shard.under(named.prefix)
            for named in self.parts
            for name, shard in named.part.keeper.portions().items()
        }

    @cached_property
    def on_host(self) -> list[str]:
        """The weights that the host computes with: changing state, and small constants."""
        small = (n for n, w in self.weights.items() if len(w.array.shape) <= 1 and not w.trainable)
        return [*self.state_names, *small]

    def arrays(self) -> dict[str, torch.Tensor]:
        """The present values of the user's model."""
        return {
            named.prefix + key: array
            for named in self.parts
            for key, array in named.part.keeper.arrays().items()
        }

    def by_part(self, function: Callable[[NamedPart], Any]) -> Any:
        """The one part's answer, or those of several by their names."""
        answers = {named.prefix.rstrip("."): function(named) for named in self.parts}
        return answers.get("", answers)

    def present(self, form: str, arrays: Mapping[str, torch.Tensor]) -> Any:
        """`arrays` as `Part.parameters` or `Part.gradients` gives them; by part, if there are several."""
        return self.by_part(lambda each: getattr(each.part, form)(of_part(each.prefix, arrays)))

    def evaluation(self, batch: Batch, outputs: Callable[..., Any] | None) -> "CapturedModel":
        """The same parts in their mode for evaluation. `outputs` takes the last one's place."""
        parts = [
            NamedPart(
                named.prefix, named.part.evaluating(outputs if named is self.parts[-1] else None)
            )
            for named in self.parts
        ]
        options = replace(self.options, loss_weight=None) if outputs else self.options
        model = CapturedModel(parts, batch.build(), options, self, has_loss=not outputs)
        return model.under(replace(self.cuts, pieces=()))  # with no backward pass, they gain little

    def traces_alike(self, parts: Sequence[NamedPart]) -> bool:
        """Whether these parts compute on the example batch what the model's own did at capture."""
        try:
            again = self._traces.trace_parts(parts, self.example.tree, self.example.split)
        except PiperError:
            return False
        return again.outline() == self._uncut.whole_specialization.outline()

    def without_dropout(self) -> "CapturedModel":
        return self._with_parts(lambda part: part.without_dropout())

    def in_full_precision(self) -> "CapturedModel":
        """The same model with no TF32 in its kernels, as far as that is fixed at capture."""
        return self._with_parts(lambda p: p.in_full_precision() if isinstance(p, Rounding) else p)

    def _with_parts(self, change: Callable[[Part], Part]) -> "CapturedModel":
        parts = [NamedPart(named.prefix, change(named.part)) for named in self.parts]
        if all(new.part is old.part for new, old in zip(parts, self.parts, strict=True)):
            return self
        model = CapturedModel(parts, self.given_example.given.build(), self.options)
        return model.under(self.cuts)

    def _specialize(
        self, data: Tree, split: Sequence[bool], pooling: Pooling = NO_POOLING
    ) -> Specialization:
        return self._traces.divided(data, split, pooling, self._division)


def _elements(data: Tree) -> int:
    return sum(leaf.numel() for leaf in data.leaves)


def of_part(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of one part, by the part's own names."""
    return {name[len(prefix) :]: each for name, each in named.items() if name.startswith(prefix)}


def _matching(patterns: object, names: Sequence[str], what: str) -> set[str]:
    """The names that `patterns` match. A pattern may name a module, and a stack's rows go by its name."""
    matched: set[str] = set()
    for pattern in () if patterns is None else as_list(patterns, what):
        hits = {name for name in names if within(pattern, name.partition("[")[0])}
        if not hits:
            raise StrategyError(
                f"{what}={pattern!r} matches no weight of the selected work.\n"
                f"It has, for example, {printing.some(names)}."
            )
        matched |= hits
    return matched


def _outline(trace: RegionGraph) -> object:
    return [(region.tags, set(region.weights), region.has_backward) for region in trace.regions]
