"""Graphs with no model behind them."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NoReturn

from piper.errors import StrategyError
from piper.graph import Graph, graph_for, ir_of
from piper.ir.mesh import Axis
from piper.ir.regions import (
    Array,
    Footprint,
    OpCounts,
    OptimizerCost,
    ParamPartition,
    Region,
    RegionGraph,
    Weight,
)
from piper.ir.sharding import Cuts
from piper.ir.tags import Tags
from piper.util.arguments import positive
from piper.util.limits import check_tasks
from piper.util.printing import brief
from piper.util.source_info import blame, origin_of


@dataclass(frozen=True)
class _Kernels:
    key: str
    footprint: Footprint

    def keeping_matmuls(self) -> "_Kernels":
        return self  # a synthetic layer is nothing but matmuls


def _block(nbytes: float) -> Array:
    return Array((int(nbytes),), "uint8", 1)


@dataclass(frozen=True)
class _Model:
    weights: dict[str, Weight]
    saved_bytes: int
    saved_for_bw_bytes: int
    boundary_bytes: int
    cuts = Cuts()
    batch_size = None
    skips_nonfinite = clips = False

    def cut(
        self, axis: Axis, among: object, columns: object, rows: object, origin: str
    ) -> NoReturn:
        raise StrategyError("A synthetic graph has no matmuls to cut.\nCapture a model.")

    def under(self, cuts: Cuts) -> NoReturn:
        raise StrategyError(
            "A synthetic graph has no rows or tokens to divide.\n"
            "Capture a model, such as the built-in transformer."
        )

    def divided(self, pieces: int) -> RegionGraph:
        return self.whole

    def in_proportion(self, replicas: int, sizes: Sequence[int]) -> list[RegionGraph]:
        traces = {size: self._trace(Fraction(size * len(sizes), sum(sizes))) for size in set(sizes)}
        return [traces[size] for size in sizes]

    @cached_property
    def whole(self) -> RegionGraph:
        return self._trace(Fraction(1))

    def _trace(self, size: Fraction) -> RegionGraph:
        """The trace of a microbatch that is `size` times as large as the mean."""
        effort, layers = OpCounts(flops=int(10**10 * size)), len(self.weights)
        saved = int(self.saved_bytes * size), int(self.saved_for_bw_bytes * size)
        kernels = _Kernels(
            "synthetic" if size == 1 else f"synthetic {size}",
            Footprint(effort, effort, effort, *saved),
        )
        # Value 0 is the share of the loss, 1 the batch, and layer i turns value i + 1 into i + 2.
        loss = _block(0)  # so that memory is made of the given sizes alone
        values = (loss, *[_block(int(self.boundary_bytes * size))] * layers, loss)
        regions = tuple(
            Region(
                tags=Tags(LAYER=i),
                source="",
                inputs=(i + 1,),
                outputs=(i + 2,),
                weights=(f"layer{i}",),
                gradient_inputs=(i + 1,) if i else (),
                gradient_outputs=(i + 2,),
                gradient_weights=(f"layer{i}",),
                part=0,
                kernels=kernels,
            )
            for i in range(layers)
        )
        return RegionGraph(values, regions, feeds=(0, 1), reports=(layers + 1,))

    def optimizer_costs(self, on_gpu: bool) -> dict[str, OptimizerCost]:
        return {}

    def whole_weights(self, division: ParamPartition) -> tuple[()]:
        return ()

    def update_rounds(self, division: ParamPartition) -> int:
        return 0


def is_synthetic(graph: Graph) -> bool:
    """Whether a graph comes from `piper.synthetic`, so that its sizes do not depend on the microbatch.

    Args:
        graph: Any graph, before or after directives.

    Example:
        >>> import piper
        >>> piper.is_synthetic(piper.synthetic(2).split(4))
        True
    """
    return isinstance(ir_of(graph).model, _Model)


def synthetic(
    layers: int,
    saved_bytes: int = 0,
    saved_for_bw_bytes: int = 0,
    boundary_bytes: int = 0,
    weight_bytes: int = 0,
) -> Graph:
    """A graph of equal layers with no model behind it, for studying schedules.

    The layers are tagged LAYER. The graph compiles and simulates without loading a framework, but
    cannot be launched. The sizes of activations are those of one layer and one microbatch; microbatches
    of unequal sizes have them on average.

    Args:
        layers: The number of layers.
        saved_bytes: What a layer holds from its forward pass until the gradients of its inputs (BI).
        saved_for_bw_bytes: What it holds from then until the gradients of its weights (BW).
        boundary_bytes: What each layer passes to the next.
        weight_bytes: The size of each layer's weights.

    Example:
        >>> import piper
        >>> plan = piper.compile(piper.synthetic(4), piper.recipe(pp=4, microbatches=8, over="LAYER"))
        >>> piper.simulate(plan, piper.costs.Fixed(F=1, BI=1, BW=1)).step_time
        33.0
    """
    with blame(origin_of("synthetic")):
        layers = positive(layers, "The number of layers")
        check_tasks(layers, 1)
        for size in (saved_bytes, saved_for_bw_bytes, boundary_bytes, weight_bytes):
            if not isinstance(size, int | float) or not 0 <= size < 2**63:
                raise StrategyError(f"A size is a number of bytes, not {brief(size)}.")

    weight = Weight(_block(weight_bytes), trainable=True)
    weights = {f"layer{i}": weight for i in range(layers)}
    return graph_for(_Model(weights, saved_bytes, saved_for_bw_bytes, boundary_bytes))
