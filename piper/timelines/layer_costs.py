"""`layer_costs`: what each layer takes of a device's time and memory, with no plan made."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from piper.costs.base import Cost, Costs, check_costs, platform_of, pricing_of
from piper.costs.symmetry import Site
from piper.errors import StrategyError
from piper.graph import Graph, ir_of
from piper.ir.nodes import Node
from piper.ir.offloading import is_host_copy
from piper.ir.ops import Op
from piper.ir.tags import TagValue
from piper.kernel_model.liveness import liveness_of
from piper.kernel_model.regions import RegionOpLists
from piper.lowering.validate import check_placement
from piper.passes.graph_ir import GraphIR
from piper.util import printing
from piper.util.arguments import positive
from piper.util.display import Displayed
from piper.util.limits import bulk

_ON_DEVICE = ("forward", "backward", "forward waits", "backward waits")
_SECONDS = (*_ON_DEVICE, "launches", "exchanges", "gathers", "reductions", "offloads", "update")
_BYTES = (
    "saved", "saved by one", "inputs", "workspace", "weights", "experts", "used weights", "gradients",
    "optimizer",
)  # fmt: skip

Column = NDArray[np.float64]


@dataclass(frozen=True, repr=False, eq=False)
class LayerCosts(Displayed):
    """What `piper.layer_costs` returns: one device's time and memory for each layer and one microbatch.

    It prints as a table. Each value of `seconds` and of `nbytes` is an array with an entry for each
    layer.

    Attributes:
        layers: The values of the layers' tag. A model without that tag is the one layer None.
        seconds: "forward" and "backward" are the kernels. "exchanges" are the collectives of
            activations, of which the kernels wait for "forward waits" and "backward waits". The others
            are the host's "launches", the weights' "gathers", the gradients' "reductions", the
            "offloads" to and from the host, and the "update".
        nbytes: "saved" is kept for the backward pass, "saved by one" is the most that one region keeps,
            and "inputs" is what would be kept under `piper.recompute`. "workspace" is the most that one
            kernel needs. "weights", "gradients" and "optimizer" are as the device stores them, and
            "experts" is the experts' share of the weights. "used weights" are the copies that are
            gathered or cast for the kernels.
    """

    layers: tuple[TagValue | None, ...]
    seconds: Mapping[str, Column]
    nbytes: Mapping[str, Column]

    @property
    def compute(self) -> Column:
        """The seconds for which each layer's passes occupy its device."""
        on_device = sum(self.seconds[name] for name in _ON_DEVICE)
        return np.maximum(on_device, self.seconds["launches"])

    def __repr__(self) -> str:
        total = printing.duration(self.compute.sum())
        return f"<LayerCosts: {printing.count(len(self.layers), 'layer')}, {total} a microbatch>"

    def __str__(self) -> str:
        return printing.table(layer_table(self))


def layer_table(costs: LayerCosts) -> list[Sequence[str]]:
    """The cells of a table with a row for each layer. It has no column of zeros."""
    columns = {"layer": [str(layer) for layer in costs.layers]}
    for values, write in ((costs.seconds, printing.duration), (costs.nbytes, printing.size)):
        columns |= {name: list(map(write, each)) for name, each in values.items() if each.any()}
    return [list(columns), *zip(*columns.values(), strict=True)]


@bulk
def layer_costs(
    graph: Graph, costs: Costs, over: str = "LAYER", microbatches: int = 1
) -> LayerCosts:
    """Prices the time and the memory of each layer, for one microbatch. It is far faster than a simulation.

    It goes by the directives that the graph has had, except for orders and rules. Each node is priced
    as if it had the hardware to itself. Work outside the layers, such as the embedding and the head,
    counts for its neighbour, as `piper.stages` places it.

    Args:
        graph: As captured, or with directives applied.
        costs: The cost model.
        over: The tag that numbers the layers.
        microbatches: Stands for a `piper.split` into this many, and is faster than that.

    Example:
        >>> import piper
        >>> graph, costs = piper.synthetic(3, saved_bytes=100), piper.costs.Fixed(F=1, BI=1, BW=1)
        >>> layers = piper.layer_costs(graph, costs)
        >>> layers.compute.tolist(), layers.nbytes["saved"].tolist()
        ([3.0, 3.0, 3.0], [100.0, 100.0, 100.0])
    """
    if not isinstance(graph, Graph):
        raise StrategyError(f"Expected a Graph, as capture returns, not {type(graph).__name__}.")
    layers = graph.values(over)
    if not layers and over != "LAYER":
        raise StrategyError(f"No node has the tag {over}; the graph is {graph!r}.")
    first = _first_microbatch(ir_of(graph), positive(microbatches, "microbatches"))
    check_placement(first)
    return _Tally(Graph(first), check_costs(costs), over, layers or (None,)).costs()


def _first_microbatch(ir: GraphIR, microbatches: int) -> GraphIR:
    strategy = ir.strategy
    first = replace(strategy, instances=strategy.instances[: len(strategy.regions)], sizes=(1,))
    return GraphIR(
        ir.model, first, split_by=ir.split_by, stands_for=strategy.microbatches * microbatches
    )


class _Tally:
    """Adds up the nodes and the weights of a graph with one microbatch, layer by layer."""

    def __init__(
        self, graph: Graph, costs: Costs, over: str, layers: Sequence[TagValue | None]
    ) -> None:
        self._ir, self._layers = ir_of(graph), tuple(layers)
        self._price, self._platform = pricing_of(costs, graph), platform_of(costs)
        self._op_lists = RegionOpLists(graph, self._platform.target)
        self._site = cache(Site.alone)
        self._seconds = {name: np.zeros(len(layers)) for name in _SECONDS}
        self._nbytes = {name: np.zeros(len(layers)) for name in _BYTES}
        positions = {layer: position for position, layer in enumerate(layers)}
        tagged = self._ir.strategy.from_neighbours(lambda instance: instance.tags.get(over))
        self._layer_of_region = [positions[layer] for layer in tagged]
        self._layer_of_weight = {
            name: self._layer_of_region[index]
            for index, region in reversed(list(enumerate(self._ir.trace.regions)))
            for name in region.weights
        }

    def costs(self) -> LayerCosts:
        self._add_weights()
        self._add_activations()
        self._add_times()
        return LayerCosts(self._layers, self._seconds, self._nbytes)

    def _cost(self, op: Op) -> Cost:
        """On the faster of its first and its last group, so that one slow device does not count."""
        groups = op.groups or list(zip(*(_ends(mesh) for mesh in op.node.meshes), strict=True))
        priced = (self._price(op.node, self._site(group)) for group in (groups[0], groups[-1]))
        return min(priced, key=lambda cost: cost.busy)

    def _add_times(self) -> None:
        """Runs the kernels and their exchanges in the order of their data, each stream in turn."""
        ends: dict[str, float] = {}
        free: dict[str, float] = defaultdict(float)
        layer = 0
        for op in self._ir.dag.ops.values():
            node, cost = op.node, self._cost(op)
            if node.kind == "update":
                state = self._nbytes["gradients"]
                self._seconds["update"] += cost.busy * state / (state.sum() or 1)
                continue
            if node.kind == "compute" and node.region is not None:
                layer = self._layer_of_region[node.region]
            elif node.kind == "transfer" or is_host_copy(node) or node.weights:
                self._add_beside(node, cost, layer)
                continue
            ready = max((ends.get(id, 0.0) for id in op.needs), default=0.0)
            wait = max(0.0, ready - free[node.stream])
            ends[node.id] = free[node.stream] = free[node.stream] + wait + cost.busy
            self._seconds["launches"][layer] += cost.launch
            if node.communicates:
                self._seconds["exchanges"][layer] += cost.busy
            else:
                direction = "forward" if node.tags["PASS"] == "F" else "backward"
                self._seconds[direction][layer] += cost.busy
                self._seconds[f"{direction} waits"][layer] += wait

    def _add_beside(self, node: Node, cost: Cost, layer: int) -> None:
        """Communication that the kernels need not wait for."""
        if node.weights:
            layer = self._layer_of_weight.get(node.weights[0], layer)
        if is_host_copy(node):
            self._seconds["offloads"][layer] += cost.busy
        elif node.weights:
            name = "gathers" if node.kind == "all_gather" else "reductions"
            self._seconds[name][layer] += cost.busy

    def _add_activations(self) -> None:
        """A value that several regions save, as all layers may a mask, counts for the first."""
        trace, liveness = self._ir.trace, cache(liveness_of)
        counted: dict[str, set[int]] = {"saved": set(), "inputs": set()}
        for node in self._forward_nodes():
            assert node.region is not None
            region, op_list = trace.regions[node.region], self._op_lists.of(node)
            layer = self._layer_of_region[node.region]
            passes = ("F", "B") if region.has_backward else ("F",)
            workspace = max(liveness(op_list, pass_).workspace for pass_ in passes)
            self._nbytes["workspace"][layer] = max(self._nbytes["workspace"][layer], workspace)
            if not region.has_backward:
                continue
            # An output may be a view of an input, and is then the same block.
            value_of = dict(zip(op_list.outputs, region.outputs, strict=False))
            value_of |= zip(op_list.inputs, region.inputs, strict=False)
            kept, by_one = op_list.kept("F"), self._nbytes["saved by one"]
            by_one[layer] = max(by_one[layer], op_list.nbytes(kept) * node.pieces)
            for name, blocks in (("saved", kept), ("inputs", set(op_list.inputs))):
                known = {*region.regathered} | counted[name]
                new = [block for block in blocks if value_of.get(block) not in known]
                self._nbytes[name][layer] += op_list.nbytes(new) * node.pieces
                counted[name].update(value_of[block] for block in new if block in value_of)

    def _forward_nodes(self) -> Iterator[Node]:
        return (node for node in self._ir.dag.nodes if node.activity == "F")

    def _add_weights(self) -> None:
        ir, nbytes = self._ir, self._nbytes
        optimizer = ir.optimizer_costs(on_gpu=self._platform.target != "traced")
        casts = {name: cast for own in ir.dag.flow.casts.values() for name, cast in own.items()}
        experts = {name for region in ir.trace.regions if region.experts for name in region.weights}
        in_buckets = {name for bucket in ir.dag.buckets for name in bucket.weights}
        for name, layer in self._layer_of_weight.items():
            if name not in in_buckets:
                nbytes["weights"][layer] += ir.model.weights[name].array.nbytes
        for bucket in ir.dag.buckets:
            shares = bucket.updated_shares(bucket.meshes[0][0])
            is_on_device = bucket.layout.on_host is None
            for name, array in bucket.flat.arrays.items():
                layer, shard = self._layer_of_weight.get(name, 0), 1 / bucket.flat.ways
                stored = array.nbytes * (1 if bucket.is_resident else shard * is_on_device)
                nbytes["weights"][layer] += stored
                nbytes["experts"][layer] += stored if name in experts else 0
                if name in casts or not bucket.is_resident:
                    nbytes["used weights"][layer] += array.size * casts.get(name, array).itemsize
                if bucket.trained:
                    is_sharded = bool(bucket.layout.storage.gradients.axes)
                    gradient = array.accumulator.nbytes * (shard if is_sharded else 1)
                    nbytes["gradients"][layer] += gradient
                    if is_on_device and name in optimizer:
                        nbytes["optimizer"][layer] += optimizer[name].state * float(shares[name])


def _ends(devices: Sequence[int]) -> tuple[int, int]:
    return devices[0], devices[-1]
