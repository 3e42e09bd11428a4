"""Refuses a plan that will not fit, and says what fills the memory."""

from collections.abc import Sequence

from piper.errors import StrategyError
from piper.graph import Graph
from piper.ir.instructions import Program
from piper.kernel_model.regions import Target
from piper.simulation.memory import CATEGORIES
from piper.simulation.memory_model import occupancy
from piper.util import printing

_REPAIRS = {
    "weights": "Divide them with replicate(..., zero=3), more stages, shard_tensor or shard.",
    "gradients": "Divide them with replicate(..., zero=2), more stages, shard_tensor or shard.",
    "optimizer": "Divide its state with replicate(..., zero=1), or among more replicas or stages.",
    "activations": "Use recompute(...), smaller microbatches, or a schedule that holds fewer at once.",
    "communication": "Use smaller microbatches or buckets.",
    "workspace": "Use smaller microbatches, shard_tensor, or if it is the update's, a fused optimizer.",
}


def check_fit(graph: Graph, programs: Sequence[Program], target: Target, limit: float) -> None:
    found = occupancy(graph, programs, target)
    peaks = {mesh: int(each.held.sum(axis=1).max()) for mesh, each in found.items()}
    mesh = max(peaks, key=peaks.__getitem__)
    if peaks[mesh] <= limit:
        return
    at = int(found[mesh].held.sum(axis=1).argmax())
    parts = sorted(zip(found[mesh].held[at].tolist(), CATEGORIES, strict=True), reverse=True)
    rows = [[" ", name, printing.size(n), f"{n / peaks[mesh]:.0%}"] for n, name in parts if n]
    instruction = found[mesh].during[at]
    if id := getattr(instruction, "node", None):
        tags = graph[id].tags.without("KIND", "PASS", "MB")
        during = f"during {graph[id].name}{f' of {tags}' if tags else ''}"
    else:
        during = f"at '{instruction}'" if at else "from the start"
    others = sum(len(each) for each, peak in peaks.items() if peak > limit and each != mesh)
    more = f"\nSo would {printing.count(others, 'more device')}." * bool(others)
    raise StrategyError(
        f"The plan would exceed memory_limit={printing.size(limit)} on {printing.devices(mesh)}, "
        f"with {printing.size(peaks[mesh])} {during}:\n{printing.table(rows)}{more}\n"
        f"The most is {parts[0][1]}. {_REPAIRS[parts[0][1]]}"
    )
