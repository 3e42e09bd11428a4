"""What binds the passes of a recorded step, by the kernels that ran within them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from piper.costs.base import Bound
from piper.timelines.data import Bounds, KernelEvent, TimelineData
from piper.timelines.tracks import Row

DISPATCH_BOUND = 20e-6
"""A CPU's operator that takes fewer seconds spends most of them on being called."""

_MULTIPLIES = re.compile(
    r"gemm|gemv|matmul|cutlass|nvjet|xmma|cublas|attention|flash|fmha|sdpa|triton_tem_"
    r"|convol|conv\dd|winograd|[dw]grad|fprop"
    r"|(?<![a-z])(?:(?:add|b|baddb|addb)?mm|(?:add)?mv|linear|dot|einsum)(?![a-z])"
)
_STREAMS = re.compile(r"triton_(?:poi|red|per)_|cpp_fused_")
"""Inductor's loops, whose names list the operators that they came from, matmuls included."""
_OPAQUE = re.compile(r"torch-compiled|compiledf|piper::(?:function|experts)")
"""An operator that runs others, which the profiler does not list."""


@lru_cache(maxsize=4096)
def bound_of(kernel: str) -> Bound:
    """What binds a kernel of torch, cuBLAS, cuDNN, Inductor or XLA, by its name."""
    name = kernel.lower()
    if _OPAQUE.search(name):
        return "compute"
    return "matmuls" if _MULTIPLIES.search(name) and not _STREAMS.match(name) else "memory"


def recorded_bounds(data: TimelineData) -> Bounds:
    """The seconds of each row's passes by what binds them. A row with no kernels is left out."""
    on_cpu = data.origin.host_computes
    if data.origin.foreign:  # there each node is a kernel
        return {row.devices[0]: _of_kernels(_compute_spans(row), on_cpu) for row in data.rows}
    by_device: dict[int, list[KernelEvent]] = defaultdict(list)
    for kernel in data.details.kernels:
        by_device[kernel.device].append(kernel)
    return {
        row.devices[0]: _of_passes(row, by_device[row.devices[0]], on_cpu)
        for row in data.rows
        if row.devices[0] in by_device
    }


def _compute_spans(row: Row) -> Iterable[tuple[str, float]]:
    durations = zip(row.nodes, (row.end - row.start).tolist(), strict=True)
    return ((node.label, seconds) for node, seconds in durations if node.kind == "compute")


def _of_kernels(kernels: Iterable[tuple[str, float]], on_cpu: bool) -> dict[Bound, float]:
    bounds: dict[Bound, float] = defaultdict(float)
    for name, seconds in kernels:
        bounds["host" if on_cpu and seconds < DISPATCH_BOUND else bound_of(name)] += seconds
    return bounds


def _of_passes(row: Row, kernels: Sequence[KernelEvent], on_cpu: bool) -> dict[Bound, float]:
    """Within a pass, the time in which no kernel runs is the host's."""
    within: dict[str, list[KernelEvent]] = defaultdict(list)
    for kernel in sorted(kernels, key=lambda kernel: kernel.start):
        within[kernel.node].append(kernel)
    ran: list[tuple[str, float]] = []
    between = unseen = 0.0
    for node, _, reached, end in row.spans:
        if node.kind != "compute":
            continue
        if node.id not in within:
            unseen += end - reached
            continue
        for kernel in within[node.id]:  # of kernels that overlap, each moment counts once
            start, stop = (min(end, max(reached, time)) for time in (kernel.start, kernel.end))
            between += start - reached
            ran.append((kernel.name, stop - start))
            reached = stop
        between += end - reached
    bounds = _of_kernels(ran, on_cpu)
    bounds["host"] += between
    bounds["compute"] += unseen
    return bounds
