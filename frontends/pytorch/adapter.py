"""A PyTorch model, as Piper sees it from the user's process."""

import copy
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from cachetools import LRUCache
from torch import nn

from piper.errors import CaptureError, PiperError
from piper.frontends.partition.chunked_loss import keep_loss_with_head
from piper.frontends.protocol import MakeTrainer, Segment
from piper.frontends.pytorch import caches
from piper.frontends.pytorch.capture.convert import convert
from piper.frontends.pytorch.capture.dropout import NoDropout
from piper.frontends.pytorch.capture.export import Exported, export
from piper.frontends.pytorch.capture.export_cache import ExportCache
from piper.frontends.pytorch.capture.fake_run import as_if_on_cpu
from piper.frontends.pytorch.capture.layer_drop import LayerDrop
from piper.frontends.pytorch.capture.reading import reading
from piper.frontends.pytorch.capture.recordings import keeping_recordings
from piper.frontends.pytorch.capture.spec_augment import drawing_spans
from piper.frontends.pytorch.capture.unsupported import check_no_torchscript
from piper.frontends.pytorch.fusion.cross_entropy import find_losses
from piper.frontends.pytorch.kernels.code import KnownFusions, TorchCode
from piper.frontends.pytorch.optim.combined import combine, members_of, parameters_of
from piper.frontends.pytorch.optim.optimizer_cost import optimizer_costs
from piper.frontends.pytorch.optim.optimizers import OptimizerSpec, check_optimizer, settings_of
from piper.frontends.pytorch.optim.separability import check_separable, needed_whole
from piper.frontends.pytorch.optim.trainer import TorchTrainer
from piper.frontends.pytorch.reference import TorchReference
from piper.frontends.pytorch.sharding import batch_axis
from piper.frontends.pytorch.sharding.dividing import TorchDivisionRules
from piper.frontends.pytorch.sharding.tensor_parallel import TorchShardingRules
from piper.frontends.pytorch.state.pretrained.fresh_adapters import number_prompt_tokens
from piper.frontends.pytorch.state.state_dict import TorchStateDict
from piper.frontends.pytorch.state.watching import RULES
from piper.frontends.state.state_dict import LocalParams
from piper.frontends.tape import Tape
from piper.frontends.util import torch_internals
from piper.frontends.util.arrays import array_of, dtype_of, is_float
from piper.frontends.util.garbage import rare_collections
from piper.frontends.util.patterns import Patterns, match_tags, match_weights
from piper.frontends.util.slicing import ancestors
from piper.frontends.util.trees import Tree, Unpacked
from piper.frontends.watching.snapshots import TRACING, Watch
from piper.frontends.watching.walk import Walk
from piper.ir.regions import OptimizerCost, ParamPartition, Weight, WholeWeights

SHAPES_BETWEEN_CLEARINGS = 16
MOST_KNOWN_FUSIONS = 16


class TorchPart:
    """The `Part` for a PyTorch function, module and optimizer."""

    clip_epsilon = 1e-6
    sharding_rules = TorchShardingRules()
    division_rules = TorchDivisionRules()
    describe_rows = staticmethod(batch_axis.describe)

    def __init__(
        self,
        function: Callable[..., Any],
        model: nn.Module,
        optimizer: Any,
        tags: Mapping[str, Patterns],
        trainable: Patterns | None,
    ) -> None:
        check_no_torchscript(model)
        self.function, self.model = function, model
        self.parameter_names = {id(p): name for name, p in model.named_parameters()}
        self.optimizer = combine(optimizer, self.parameter_names)
        for member in members_of(self.optimizer):
            check_optimizer(member, self.parameter_names)
        for name, parameter in model.named_parameters():
            if torch_internals.has_gradient_hooks(parameter):
                raise CaptureError(
                    f"The gradient hook on {name} would be dropped by torch.export.\nRemove it."
                )
            if nn.parameter.is_lazy(parameter):
                raise CaptureError(f"{name} has no shape yet.\nCall the model once before capture.")
        _check_memory_is_apart(model)
        number_prompt_tokens(model)
        self.tagged = match_tags(
            tags, (path for path, _ in model.named_modules(remove_duplicate=False))
        )
        self.modes = {module: module.training for module in model.modules()}
        self.trains, self.compute_dtype = True, None
        self._group_count = len(self.optimizer.param_groups)
        self.wanted_gradients = [(n, p, p.requires_grad) for n, p in model.named_parameters()]

        optimized = set(map(id, parameters_of(self.optimizer)))
        if trainable is not None:
            named = dict(model.named_parameters(remove_duplicate=False))
            optimized &= {id(named[name]) for name in match_weights(trainable, list(named))}
        self.keeper, self.watch = TorchStateDict(model, optimizer), Watch()
        self._traces, self._generated_before = 0, caches.generated_functions()
        self._exports = ExportCache()
        self._fusions: KnownFusions = LRUCache(MOST_KNOWN_FUSIONS)
        self._layer_drops: set[str] = set()
        """The places of the LayerDrop draws that have been verified."""
        self.weights = {
            name: Weight(array_of(tensor), tensor.requires_grad and id(tensor) in optimized)
            for name, tensor in self.keeper.tensors().items()
        }

    @property
    def device(self) -> torch.device:
        device = next(self.model.parameters()).device
        return torch.device("cpu") if device.type == "meta" else device

    def call(self, *arguments: Any) -> Any:
        with self.watch.calling(self, self.model):
            if not self.compute_dtype:
                return self.function(*arguments)
            with torch.autocast(self.device.type, self.compute_dtype):
                return self.function(*arguments)

    def walk(self, model: Any, ignored: Collection[str]) -> Walk:
        return Walk(RULES, ignored).over(model, self.function)

    def as_it_is_now(self) -> "TorchPart":
        part = copy.copy(self)
        part.watch = Watch()
        return part

    @contextmanager
    def as_captured(self) -> Iterator[None]:
        """Puts the modules' modes and `requires_grad` back as they were at capture, for a later trace."""
        self.keeper.tensors()  # raises if one has changed its shape or type
        flags = [(module, "training", mode) for module, mode in self.modes.items()] + [
            (parameter, "requires_grad", self.weights[name].trainable)
            for name, parameter in self.model.named_parameters()
        ]
        now = [getattr(owner, flag) for owner, flag, _ in flags]
        try:
            for owner, flag, value in flags:
                setattr(owner, flag, value)
            yield
        finally:
            for (owner, flag, _), value in zip(flags, now, strict=True):
                setattr(owner, flag, value)

    def unpack(self, node: Any) -> Unpacked | None:
        return torch_internals.unpack(node)

    def trace(self, tape: Tape, batch: Tree, carried: Tree | None) -> Tree:
        inputs = [tape.batch(at, array_of(leaf)) for at, leaf in enumerate(batch.leaves)]
        real = (
            torch.zeros((), dtype=x.dtype, device=self.device).expand(x.shape) if x.is_meta else x
            for x in batch.leaves
        )
        trees = [batch.holding(leaf.to(self.device) for leaf in real)]
        if carried is not None:
            inputs += carried.leaves
            arrays = (tape.values[value] for value in carried.leaves)
            trees.append(
                carried.holding(
                    torch.zeros(
                        a.shape, dtype=dtype_of(a), device=self.device, requires_grad=is_float(a)
                    )
                    for a in arrays
                )
            )
        reads = tape.meta.reads
        call = reading(self.call, batch, reads) if reads else self.call
        self._traces += 1
        if self._traces % SHAPES_BETWEEN_CLEARINGS == 0:
            caches.clear(since=self._generated_before)
        with TRACING, rare_collections():  # the next export may change this one's program
            with self.watch.tracing(self, self.model), self.as_captured(), as_if_on_cpu(self.model):
                exported = self._export(call, trees, tape, inputs)
            values = convert(
                exported,
                tape,
                inputs,
                self.keeper.names,
                self.weights,
                self.describe_rows,
                self._exports,
            )
        return exported.result.holding(keep_loss_with_head(tape, values, find_losses))

    def _export(
        self, call: Callable[..., Any], trees: Sequence[Tree], tape: Tape, inputs: Sequence[int]
    ) -> Exported:
        """Exports `call`, with LayerDrop and SpecAugment in forms that draw anew at each step."""

        def outline() -> Hashable:
            """What the loss computes, in a form that `LayerDrop.verify` can compare."""
            scratch, untagged = tape.scratch(), export(call, self.model, trees, {})
            model = self.keeper.names, self.weights, self.describe_rows
            results = convert(untagged, scratch, inputs, *model, ExportCache())
            outputs = (*results, *scratch.meta.changes.values())
            live = ancestors(scratch.operations[len(tape.operations) :], outputs)
            given = (*inputs, *scratch.meta.weight_names)
            code = TorchCode(Segment(scratch.values, live, given, (), outputs))
            return untagged.result.structure, code.key

        with drawing_spans(self.model) as spans:
            with LayerDrop(self.model).answering() as layer_drop:
                exported = self._exports.export(
                    call, self.model, trees, self.tagged, all_tags=self.trains
                )
            if layer_drop.place and layer_drop.place not in self._layer_drops:
                with keeping_recordings():
                    layer_drop.verify(outline)
                self._layer_drops.add(layer_drop.place)
        return replace(exported, draws_otherwise=bool(spans or layer_drop.place))

    def code(self, segment: Segment) -> TorchCode:
        return TorchCode(segment, self._fusions)

    def whole_weights(self, division: ParamPartition) -> list[WholeWeights]:
        return [
            WholeWeights((name,), f"{type(member).__name__} needs all of it at once")
            for member in members_of(self.optimizer)
            for name in needed_whole(member, self.parameter_names, division.ways)
        ]

    def update_rounds(self, division: ParamPartition) -> int:
        if division.spread or division.ways:
            for member in members_of(self.optimizer):
                check_separable(member, self.parameter_names)
        return 0

    def optimizer_costs(self, on_gpu: bool) -> dict[str, OptimizerCost]:
        costs: dict[str, OptimizerCost] = {}
        for member in members_of(self.optimizer):
            costs |= optimizer_costs(member, self.parameter_names, self.weights, on_gpu)
        return costs

    def model_arrays(self) -> list[tuple[str, Any, bool]]:
        return [(name, parameter, True) for name, parameter in self.model.named_parameters()]

    def trainer(self, holding: LocalParams) -> MakeTrainer:
        pieces = {name: piece for name, piece in holding.pieces.items() if piece.elements}
        trained = [*(name for name in holding.whole if self.weights[name].trainable), *pieces]
        spec = replace(OptimizerSpec.of(self.optimizer, self.parameter_names, trained), state={})
        whole, shards = {n: self.weights[n].array for n in holding.whole}, self.keeper.portions()
        updated = {name: shards[name].cut(pieces.get(name)) for name in trained}
        return functools.partial(TorchTrainer, whole, updated, spec)

    def settings(self) -> Any:
        if len(self.optimizer.param_groups) != self._group_count:
            raise PiperError(
                "The optimizer has gained a parameter group since capture.\nCapture again."
            )
        for name, parameter, wanted in self.wanted_gradients:
            if parameter.requires_grad != wanted:
                raise PiperError(
                    f"{name} has been {'frozen' if wanted else 'unfrozen'} since capture, which "
                    "settled what trains.\nCapture again."
                )
        for member in members_of(self.optimizer):
            torch_internals.mark_stepped(member)
        return settings_of(self.optimizer)

    def parameters(self, arrays: Mapping[str, torch.Tensor]) -> Any:
        return {name: arrays[name] for name in self.parameter_names.values() if name in arrays}

    gradients = parameters

    def without_dropout(self) -> "TorchPart":
        def function(*args: Any) -> Any:
            with NoDropout():
                return self.function(*args)

        part = self.as_it_is_now()
        part.function = function
        return part

    def narrowed(self, dtype: str) -> "TorchPart":
        part = self.as_it_is_now()
        part.compute_dtype = getattr(torch, dtype)
        return part

    def evaluating(self, function: Callable[..., Any] | None) -> "TorchPart":
        part = self.as_it_is_now()
        part.function, part.trains = function or self.function, False
        with TRACING, self.as_captured():
            self.model.eval()
            part.modes = {module: module.training for module in self.modes}
        return part

    def plain(self) -> TorchReference:
        return TorchReference(self)


def _check_memory_is_apart(model: nn.Module) -> None:
    """Refuses two parameters on the same memory, which would drift apart.

    Tied weights are one parameter.
    """
    spans = []
    for name, parameter in model.named_parameters():
        if parameter.numel() and not parameter.is_meta:
            last = sum(
                (n - 1) * step for n, step in zip(parameter.shape, parameter.stride(), strict=True)
            )
            spans.append(
                (parameter.data_ptr(), parameter.data_ptr() + last * parameter.itemsize, name)
            )
    for (_, end, first), (start, _, second) in pairwise(sorted(spans)):
        if start <= end:
            raise CaptureError(
                f"The parameters {first} and {second} share memory, but would train as two.\n"
                "To tie them, assign the same Parameter to both. Otherwise clone one."
            )
