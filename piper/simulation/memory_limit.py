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
    "weights": "Divide them with replicate(..., zero=3), more stages, shard_tensor or shard, "
    "or use offload(..., what='weights').",
    "gradients": "Divide them with replicate(..., zero=2), more stages, shard_tensor or shard.",
    "optimizer": "Divide its state with replicate(..., zero=1), or among more replicas or "
    "stages, or use offload(..., what='optimizer').",
    "activations": "Use recompute(...), offload(...), smaller microbatches, or a schedule that "
    "holds fewer at once.",
    "communication": "Use smaller microbatches or buckets, or rules with less state.",
    "workspace": "Use smaller microbatches, shard_tensor, or if it is the update's, a fused optimizer.",
}


def check_fit(graph: Graph, programs: Sequence[Program], target: Target, limit: float) -> None:
    """Raises if any device would at some time hold more than `limit` bytes."""
    by_mesh = occupancy(graph, programs, target)
    peaks = {mesh: int(memory.held.sum(axis=1).max()) for mesh, memory in by_mesh.items()}
    mesh = max(peaks, key=peaks.__getitem__)
    if peaks[mesh] <= limit:
        return
    held, peak = by_mesh[mesh].held, peaks[mesh]
    change = int(held.sum(axis=1).argmax())
    parts = sorted(zip(held[change].tolist(), CATEGORIES, strict=True), reverse=True)
    rows = [[" ", name, printing.size(n), f"{n / peak:.0%}"] for n, name in parts if n]
    instruction = by_mesh[mesh].during[change]
    if id := getattr(instruction, "node", None):
        tags = graph[id].tags.without("KIND", "PASS", "MB")
        during = f"during {graph[id].name}{f' of {tags}' if tags else ''}"
    else:
        during = f"at '{instruction}'" if change else "from the start"
    others = sum(len(other) for other in peaks if peaks[other] > limit and other != mesh)
    more = f"\nSo would {printing.count(others, 'more device')}." if others else ""
    largest = parts[0][1]
    raise StrategyError(
        f"The plan would exceed memory_limit={printing.size(limit)} on {printing.devices(mesh)}, "
        f"with {printing.size(peak)} {during}:\n{printing.table(rows)}{more}\n"
        f"The largest category is {largest}. {_REPAIRS[largest]}"
    )
