"""`GraphIR`: the inside of a `Graph`, through which all of Piper's other layers read it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest

from piper.errors import StrategyError
from piper.ir.model import Model
from piper.ir.nodes import Node
from piper.ir.regions import OptimizerCost, Region, RegionGraph
from piper.ir.selectors import Selector
from piper.ir.strategy import StrategySpec
from piper.ir.streams import StreamConfig
from piper.passes.dag import Dag
from piper.passes.dataflow import Dataflow
from piper.passes.ordering import Order
from piper.passes.rewrites import DeferredRewrite, StreamMove
from piper.passes.rules.after_update import AfterUpdate
from piper.util.source_info import blame


@dataclass(frozen=True, eq=False, repr=False)
class GraphIR:
    """What the directives have said of a model, and what follows from that.

    The fields are what was said. The properties are derived when they are first read, so no directive
    has to undo the work of another.
    """

    model: Model
    strategy: StrategySpec
    orders: tuple[Order, ...] = ()
    rewrites: tuple[DeferredRewrite, ...] = ()
    after_updates: tuple[AfterUpdate, ...] = ()
    streams: Mapping[str, StreamConfig] = field(default_factory=dict)
    """By name: those with a priority or a limit on their SMs."""
    split_by: str | None = None
    """The edit to blame if the batch cannot be cut into that many microbatches."""
    training: Dataflow | None = None
    """For an evaluation: the training step whose weights it reads."""
    omitted: frozenset[str] = frozenset()
    """For one step of a plan: the nodes that are not due in it."""
    stands_for: int = 1
    """For costing only: each microbatch has the size of one of so many."""

    @cached_property
    def placed_model(self) -> Model:
        """The model, which has to know its replicas if they share a trace of the whole batch."""
        if not self.strategy.shares_batch or self.strategy.batch_ways == 1:
            return self.model
        replicas = self.strategy.batch_ways
        placed = self.model.under(replace(self.model.cuts, replicas=replicas))
        for ours, theirs in zip_longest(self.model.whole.regions, placed.whole.regions):
            if not (ours and theirs and _outline(ours) == _outline(theirs)):
                raise StrategyError(
                    f"With across_rows='batch', the work at {(theirs or ours).source} is divided in "
                    f"another way on {replicas} replicas than on one.\n"
                    "Capture with more rows, leave out any cut of its tokens, or use one replica."
                )
        return placed

    @cached_property
    def traces(self) -> Sequence[RegionGraph]:
        """The model's regions for each microbatch of one replica. Only shapes and kernels differ."""
        strategy = self.strategy
        with blame(self.split_by):
            if max(strategy.sizes) == 1:
                trace = self.placed_model.divided(strategy.pieces * self.stands_for)
                return (trace,) * strategy.microbatches
            return self.placed_model.in_proportion(strategy.replicas, strategy.sizes)

    @property
    def trace(self) -> RegionGraph:
        """The trace of the first microbatch."""
        return self.traces[0]

    @cached_property
    def dag(self) -> Dag:
        """Every node, with its communication derived and its orders bound."""
        apart = [each.weights for each in self.after_updates]
        flow = Dataflow(self.model, self.traces, self.strategy, self.training, apart)
        return Dag(flow, self.orders, self.rewrites, self.after_updates, self.omitted)

    def compute_nodes(self, selector: Selector) -> list[Node]:
        """The selected compute in the order of its data. It derives no communication, and so is cheap."""
        strategy = self.strategy
        moves = [
            (strategy.find(each.selector), each.stream)
            for each in self.rewrites
            if isinstance(each, StreamMove)
        ]
        nodes = []
        for position, passes in strategy.find(selector).items():
            for pass_ in strategy.passes(strategy.instances[position]):
                if pass_ in passes:
                    streams = [name for moved, name in moves if pass_ in moved.get(position, ())]
                    node = strategy.node(position, pass_)
                    nodes.append(replace(node, stream=streams[-1]) if streams else node)
        return sorted(nodes, key=_in_order_of_data)

    def optimizer_costs(self, on_gpu: bool) -> Mapping[str, OptimizerCost]:
        """The memory and traffic of the optimizer, for each weight that trains."""
        if on_gpu not in self._optimizer_costs:  # finding out takes a trial of the optimizer
            self._optimizer_costs[on_gpu] = self.model.optimizer_costs(on_gpu)
        return self._optimizer_costs[on_gpu]

    @cached_property
    def _optimizer_costs(self) -> dict[bool, Mapping[str, OptimizerCost]]:
        return {}


def _in_order_of_data(node: Node) -> tuple[int | None, bool, int]:
    """Forward passes go through the regions upwards, and backward passes downwards."""
    assert node.region is not None
    is_backward = node.tags["PASS"] != "F"
    return node.microbatch, is_backward, -node.region if is_backward else node.region


def _outline(region: Region) -> object:
    """What the directives have relied on."""
    exchanges = [(each.kind, each.axis) for each in region.exchanges]
    return region.tags, set(region.weights), region.has_backward, region.shared, exchanges
