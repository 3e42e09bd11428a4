"""Partitions a model's regions along an axis, for `graph.partition`. The frontend follows the cuts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from piper.errors import StrategyError
from piper.ir.mesh import REPLICA_AXIS, Axis
from piper.ir.types import Shard
from piper.passes.graph_ir import GraphIR
from piper.util import limits, printing
from piper.util.arguments import positive

_SEEDS = (Shard("columns"), Shard("rows"))


def partitioned(
    ir: GraphIR, positions: Sequence[int], axis: Any, seeds: Any, origin: str
) -> GraphIR | None:
    """`ir` with the weights of those region instances cut. None if the axis has only one device."""
    if not isinstance(axis, Axis) or axis.of or axis.name == REPLICA_AXIS:
        raise StrategyError(
            "Work is partitioned along an axis of its own, with a size, such as Axis('tp', 2); not "
            f"along {printing.brief(axis)}."
        )
    size = positive(axis.size, axis.argument)
    seeds = {} if seeds is None else seeds
    if not isinstance(seeds, Mapping) or any(cut not in _SEEDS for cut in seeds):
        raise StrategyError(
            "seeds is a dict from Shard('columns') and Shard('rows') to patterns of weights, not "
            f"{printing.brief(seeds)}."
        )
    strategy, before = ir.strategy, ir.strategy.partitioned
    if before and before.size != size:
        raise StrategyError(
            f"{axis.argument}={size} differs from the {before.size} of {ir.model.cuts.origin}.\n"
            "The same devices share all the work on a replica's rows, so give one number."
        )
    if before and before.name != axis.name:
        raise StrategyError(
            f"{ir.model.cuts.origin} has partitioned along {before.name!r}, and a graph has one such "
            f"axis.\nName it in place of {axis.name!r}."
        )
    if size == 1:
        return None
    regions = (strategy.regions[strategy.instances[position].region] for position in positions)
    weights = {name for region in regions for name in region.weights}
    columns, rows = map(seeds.get, _SEEDS)
    model = ir.model.cut(size, weights, columns, rows, origin)
    limits.check_tasks(len(model.whole.regions), strategy.microbatches)
    return replace(ir, model=model, strategy=strategy.refined(model.whole.regions, axis))
