"""`Dataflow`: every operation of one step, derived from a model and a strategy by a list of passes."""

from collections import defaultdict
from collections.abc import Sequence, Set
from functools import cached_property

from piper.ir.casts import Casts, taking_cast
from piper.ir.mesh import Mesh, SubAxes, groups, stacked
from piper.ir.model import Model
from piper.ir.nodes import Devices, Node
from piper.ir.ops import CommOp, KernelOp, Op, ValueId
from piper.ir.primitives import AllToAll
from piper.ir.regions import ParamPartition, RegionGraph
from piper.ir.signatures import Declared, activation
from piper.ir.strategy import StrategySpec
from piper.ir.types import Type
from piper.passes.assemblies import with_assemblies
from piper.passes.buckets import Bucket, fill_buckets
from piper.passes.kernel_types import KernelTypes
from piper.passes.mesh_fit import check_degrees
from piper.passes.microbatches import StepPasses
from piper.passes.offloading import with_offloaded_activations
from piper.passes.ownership import assign_owners
from piper.passes.param_comms import ParamComms
from piper.passes.param_layouts import param_layouts
from piper.passes.update import statistics_axes, statistics_type, update_ops
from piper.passes.weight_casts import CastCopies, casts_by_region, for_evaluation, with_casts
from piper.util.source_info import blame


class Dataflow:
    """The operations of one step by their ids, each after those that it needs, and the values' types."""

    homes: dict[str, tuple[Mesh, ...]]
    """The meshes that hold each weight."""
    holders: dict[str, tuple[Mesh, ...]]
    """The cohorts that make up those."""
    buckets: list[Bucket]
    islands: SubAxes
    """The axes along which the weights differ. They are the same on every mesh."""
    casts: dict[int, Casts]
    """By region: the weights that its kernels are given already cast."""
    traces: list[RegionGraph]
    """Of each microbatch, with the kernels that take those."""
    trace: RegionGraph
    """The first of them."""

    def __init__(
        self,
        model: Model,
        traces: Sequence[RegionGraph],
        strategy: StrategySpec,
        training: "Dataflow | None" = None,
        apart: Sequence[Set[str]] = (),
    ) -> None:
        """With `training`, the step only reads the weights, which lie as that step laid them out.

        `apart` are sets of weights that share no shard with others.
        """
        self.weights, self._model, trace = model.weights, model, traces[0]
        self.trains = training is None
        self.cohorts, self._meshes = strategy.cohorts, strategy.meshes
        check_degrees(trace, strategy)
        if training:
            self.homes, self.buckets = training.homes, for_evaluation(training.buckets, trace)
            self.islands = training.islands
        else:
            layouts = assign_owners(param_layouts(strategy, model), model, strategy.meshes)
            layouts = with_casts(layouts, trace)
            self.homes = dict.fromkeys(model.weights, strategy.meshes[:1])
            self.homes |= {name: layout.meshes for name, layout in layouts.items()}
            self.buckets = fill_buckets(strategy.regions, model.weights, layouts, apart)
            self.islands = strategy.island_axes(strategy.meshes[0])
        self.holders = {name: self.cohorts.of(meshes) for name, meshes in self.homes.items()}
        self.casts = casts_by_region(trace, self.buckets)
        distinct = {id(each): each for each in traces}
        cast = {key: taking_cast(each, self.casts) for key, each in distinct.items()}
        self.traces = [cast[id(each)] for each in traces]
        self.trace = trace = self.traces[0]
        self.division = _division(self.buckets, strategy.meshes)

        types = {key: KernelTypes(each, strategy, self.buckets) for key, each in cast.items()}
        self._types = [types[id(each)] for each in traces]
        copies = CastCopies(self.casts, self.buckets, model.weights)
        params = ParamComms(self.buckets, self._types[0], copies, self.trains)
        step = StepPasses(trace, strategy, self._types, params)
        self.ops: dict[str, Op] = {op.node.id: op for op in params.gathers()}
        passes = with_offloaded_activations(step.ops, self.traces, strategy)
        self.ops |= {op.node.id: op for op in passes}
        if self.trains:
            self.ops |= {op.node.id: op for op in params.reductions()}
            self.ops |= {op.node.id: op for op in self._update(params)}

        self.buffers = params.buffers
        self.activations = step.types
        microbatches = range(strategy.microbatches)
        reports = (ValueId(v, microbatch) for microbatch in microbatches for v in trace.reports)
        self.feeds = step.feeds
        self.reports = {str(value): value for value in reports}

    def _update(self, params: ParamComms) -> list[Op]:
        """The operations of the optimizer's step, which follow all those so far."""
        divided_by = (bucket.layout.origin for bucket in self.buckets if bucket.is_flat)
        with blame(next(divided_by, None)):
            rounds = self._rounds(self._model)
        earlier = list(self.ops.values())
        updates = update_ops(earlier, self.holders, self.cohorts, self.buckets, params, rounds)
        return with_assemblies(updates, earlier, self.buckets, self.weights)

    def _rounds(self, model: Model) -> list[Type]:
        """The statistics of the update. Those that settle whether the step counts come first."""
        common, own = (
            statistics_type(self.cohorts, self.buckets, self.islands, is_common)
            for is_common in (True, False)
        )
        rounds = [own] * model.update_rounds(self.division)
        if self.islands and model.skips_nonfinite:
            rounds = [common, *rounds] if model.clips else [common, *rounds[1:]]
        return [common, *rounds] if self.can_overflow else rounds

    @cached_property
    def bucket_of(self) -> dict[str, Bucket]:
        """The bucket of each weight that is in one."""
        return {name: bucket for bucket in self.buckets for name in bucket.weights}

    @cached_property
    def users(self) -> dict[str, list[Node]]:
        """By weight: the kernels that compute with it."""
        users = defaultdict(list)
        for op in self.ops.values():
            for name in op.node.weights if isinstance(op, KernelOp) else ():
                users[name].append(op.node)
        return users

    @property
    def can_skip(self) -> bool:
        """Whether the update may find that the step is not to count."""
        return self._model.skips_nonfinite or self.can_overflow

    @cached_property
    def can_overflow(self) -> bool:
        """Whether rows are routed with a fixed capacity. The update's first round counts those lost."""
        comms = (op.conversion for op in self.ops.values() if isinstance(op, CommOp))
        primitives = (conversion.primitive for conversion in comms if conversion)
        return any(isinstance(each, AllToAll) and each.routed.capacity for each in primitives)

    @cached_property
    def witnesses(self) -> tuple[Devices, ...]:
        """For each island: some devices that hold its every weight and gradient between them."""
        everything = stacked(tuple(self.cohorts.meshes))
        candidates = groups(everything, statistics_axes(self.cohorts, self.buckets, self.islands))
        group_of = {group[0]: group for group in candidates}
        # An evaluation may leave some devices idle.
        busy = {device for mesh in self._meshes for device in mesh}
        by_island = (group_of[first] for first in groups(everything, self.islands)[0])
        return tuple(tuple(filter(busy.__contains__, group)) for group in by_island)

    def on_host(self, value: ValueId, mesh: Devices) -> Declared:
        """A feed as `mesh` loads it, or a report as it must store it."""
        assert isinstance(mesh, Mesh)
        type_ = self._types[value.microbatch].between_kernels(value.value, mesh)
        return Declared.of(activation(value.value), type_)

    def state(self, mesh: Mesh) -> dict[str, Declared]:
        """The values that the cohort `mesh` has when a step starts: its shards, and its whole gradients."""
        state = {}
        for bucket in self.buckets:
            if mesh in bucket.cohorts and bucket.is_flat:
                state[bucket.stored_name] = bucket.weights_as(bucket.where_updated(bucket.stored))
            elif mesh in bucket.cohorts and self.trains:
                state |= {min(each.terms): each for each in bucket.gradients_as(bucket.term)}
        return state


def _division(buckets: Sequence[Bucket], meshes: Sequence[Mesh]) -> ParamPartition:
    """How these buckets divide the weights, as far as the optimizer could tell."""
    flat = [bucket for bucket in buckets if bucket.is_flat]
    ways = {
        name: 1 if bucket.is_updated_whole(name) else bucket.pieces
        for bucket in flat
        for name in bucket.weights
    }
    on_host = any(bucket.trained and bucket.layout.on_host for bucket in flat)
    return ParamPartition(len(meshes) > 1 or on_host, ways)
