"""The words of a finding: what happens in this step, and what to try."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from piper.ir.nodes import Node
from piper.timelines.critical_path import HELD
from piper.timelines.data import TimelineData
from piper.timelines.findings.breakdown import Breakdown, Expense, busy, stages_of
from piper.timelines.tracks import Row
from piper.util import printing


class Wording(NamedTuple):
    summary: str
    advice: str


def wording(expense: Expense, data: TimelineData, breakdown: Breakdown) -> Wording:
    """Another program's trace gets advice in words, as Piper's directives are of no use there."""
    match expense.category:
        case "pipeline bubble":
            return _bubble(data)
        case "uneven stages":
            return _uneven_stages(data)
        case "uneven replicas":
            return _uneven_replicas(data)
        case "exposed communication":
            return _exposed(expense, data)
        case "held launch":
            return _held(expense, data, breakdown)
        case "host":
            return _host(data, breakdown)
        case "update":
            return _update(data)
        case "compute":
            return _compute(data)
        case category:
            summary, advice, for_others = _KERNELS[category]
            return Wording(summary, for_others if data.origin.foreign else advice)


_KERNELS = {
    "matmuls": (
        "Matmuls and attention are the model's own work, and little is lost beside them.",
        "Use more devices, as with `replicate(where())`, or a narrower `compute_dtype` in `capture`.",
        "Use more devices, or a narrower dtype.",
    ),
    "small matmuls": (
        "Matmuls are too small to fill the device, and take this much longer than large ones would.",
        "Make microbatches larger with a smaller `split(n)`, or lower the degree of any `shard_tensor`.",
        "",
    ),
    "wide matmuls": (
        "Matmuls run in a wider dtype than bfloat16, and take this much longer for it.",
        'Give `capture` the argument `compute_dtype="bfloat16"`.',
        "",
    ),
    "memory": (
        "Norms, activation functions, casts and other such kernels are bound by memory bandwidth.",
        "Fuse a PyTorch model's with `launch(plan, compile_kernels=True)`. If they run in float32, "
        'give `capture` the argument `compute_dtype="bfloat16"`.',
        "Fuse them with a compiler, or use a narrower dtype.",
    ),
    "contention": (
        "Passes run slower because communication, or another worker, takes part of their device.",
        "On GPUs, give the communication fewer SMs with `stream(sel, name, sms=8)`. On CPUs, use no "
        "more workers than there are cores.",
        "",
    ),
    "recomputation": (
        "Forward passes run a second time, to save the memory of their activations.",
        'If there is memory left, use `recompute(sel, keep="matmuls")`, or select fewer layers.',
        "",
    ),
}
"""By category: the summary, the advice, and the advice for another program, if it can occur there."""


def _nodes(data: TimelineData) -> Iterator[Node]:
    return (node for row in data.rows for node in row.nodes)


def _microbatches(data: TimelineData) -> int:
    return len({node.microbatch for node in _nodes(data) if node.kind == "compute"})


def _who(rows: Sequence[Row]) -> str:
    """Names the devices of some rows, and their stages."""
    devices = printing.device_group([device for row in rows for device in row.devices])
    passes = (node for node in rows[0].nodes if node.kind == "compute")
    stages = dict.fromkeys(node.tags["PP"] for node in passes if "PP" in node.tags)
    return f"{devices} (PP={printing.some(list(stages))})" if stages else devices


def _bubble(data: TimelineData) -> Wording:
    depth, microbatches = len(stages_of(data)), _microbatches(data)
    summary = (
        f"Devices wait for each other's passes, in a pipeline of depth {depth} with "
        f"{printing.count(microbatches, 'microbatch', 'microbatches')}."
    )
    if any(node.activity == "BW" for node in _nodes(data)):
        schedule = "let `schedules.auto(costs)` find a better order"
    else:
        schedule = "fill the gaps with `schedules.zero_bubble()` or `schedules.interleaved()`"
    more = max(4 * depth, 2 * microbatches)
    return Wording(summary, f"Use more microbatches, as with `split({more})`, or {schedule}.")


def _uneven_stages(data: TimelineData) -> Wording:
    stages = sorted(stages_of(data), key=lambda rows: max(map(busy, rows)))
    least, most = (printing.duration(max(map(busy, stages[at]))) for at in (0, -1))
    count = len({node.tags["PP"] for node in _nodes(data) if "PP" in node.tags}) or len(stages)
    return Wording(
        f"The work takes {most} on {_who(stages[-1])}, and only {least} on {_who(stages[0])}.",
        f"Even out the stages with `stages({count}, balance=costs)`, or `recipe(..., balance=costs)`.",
    )


def _uneven_replicas(data: TimelineData) -> Wording:
    rows = max(stages_of(data), key=lambda rows: max(map(busy, rows)) - min(map(busy, rows)))
    slow, fast = max(rows, key=busy), min(rows, key=busy)
    return Wording(
        f"Replicas wait for each other. The same passes take {printing.duration(busy(slow))} on "
        f"{_who([slow])}, and {printing.duration(busy(fast))} on {_who([fast])}.",
        "See whether the first is throttled, runs something else, or is sent more tokens. Leave it "
        "out of `place`, or give it a smaller share of the batch with `split([2, 1])` and `place`.",
    )


_OVERLAP = "overlap two microbatches with `order(together(a, b))`, as `schedules.dualpipe_v()` does"
_OF_ACTIVATIONS = (
    f"Keep `shard_tensor` and `shard_context` within a node, lower their degree, or {_OVERLAP}."
)
_EXPOSED = {
    ("all_reduce", True): (
        "Start it earlier with `schedules.layer_major()` and `replicate(where(), bucket_mb=32)`, or "
        "halve its bytes with `strategies.bfloat16_all_reduce()`."
    ),
    ("reduce_scatter", True): (
        "Halve its bytes with `strategies.bfloat16_reduce_scatter()`. From ZeRO-2 on, reduce once a "
        "step with `replicate(..., keep_gradients=True)`."
    ),
    ("all_gather", True): (
        "Under ZeRO-3, gather once a step with `replicate(..., keep_weights=True)`, or earlier with "
        "`prefetch=2`. At any level, `shard_ways=8` keeps the gathers within a node."
    ),
    ("all_reduce", False): _OF_ACTIVATIONS,
    ("reduce_scatter", False): _OF_ACTIVATIONS,
    ("all_gather", False): _OF_ACTIVATIONS,
    ("all_to_all", None): f"Keep it within a node with `shard(sel, ways=8)`, or {_OVERLAP}.",
    ("transfer", None): (
        "Let `schedules.auto(costs)` find an order that leaves time for it, or shrink the values "
        'with `wrap(where(KIND="transfer"), codec)`.'
    ),
    ("shift", None): (
        "Lower the degree of `shard_context`, so that each block of attention outlasts the next shift."
    ),
    ("offload", None): "Select less for `offload`, or use `recompute` for a part of it.",
    (
        "reload",
        None,
    ): "Start it earlier with `offload(..., prefetch=2)`, or select less for `offload`.",
    (
        "rule",
        None,
    ): "Make the rule's own compute cheaper, or give it fewer values with its selector.",
}


def _exposed(expense: Expense, data: TimelineData) -> Wording:
    summary = "Devices wait for it, with no pass that could run meanwhile."
    if data.origin.foreign:
        summary += " In another program's trace, that includes waiting for a peer to get there."
    general = "Overlap it with compute, send fewer bytes, or keep it on faster links."
    advice = _EXPOSED.get((expense.kind, expense.of_weights), general)
    return Wording(summary, general if data.origin.foreign else advice)


def _held(expense: Expense, data: TimelineData, breakdown: Breakdown) -> Wording:
    holders: dict[str, float] = defaultdict(float)
    for gap in data.analysis.gaps:
        if gap.cause == HELD + expense.kind:
            holders[gap.behind] += (gap.end - gap.start) * data.share(data.row_of[gap.device])
    summary = (
        "Communication is ready, but NCCL starts it only after an earlier launch that is not. "
        f"The worst is {max(holders, key=holders.__getitem__)}."
    )
    knock_on = breakdown.idle[expense] - sum(holders.values())
    if knock_on > breakdown.idle[expense] / 1000:
        summary += (
            f" Of this time, {printing.duration(knock_on)} is other devices' wait for the delay."
        )
    return Wording(
        summary,
        "Let the compiler order the launches by real times, with "
        "`compile(graph, strategy, run.calibrate())`.",
    )


def _host(data: TimelineData, breakdown: Breakdown) -> Wording:
    within, between = (
        part.get(Expense("host"), 0.0) for part in (breakdown.passes, breakdown.idle)
    )
    if data.origin.foreign:
        return Wording(
            "The devices wait for their hosts, which launch kernels or do something else.",
            "Use larger microbatches, a compiler or CUDA graphs, and load data ahead of the step.",
        )
    summary = "The time goes into launching kernels and communication, and not into running them"
    if min(within, between) > (within + between) / 10:
        summary += f": {printing.duration(within)} within the passes, and the rest between them"
    summary += "."
    if data.details.kernels:
        summary += " Recording each kernel adds to it."
    if data.label == "predicted":
        summary += " The cost of a launch differs much among hosts, so confirm this by a recording."
    larger = "a smaller `split(n)`" if _microbatches(data) > 1 else "a larger batch"
    return Wording(
        summary,
        f"Give each launch more work with {larger}, or fuse a PyTorch model's kernels with "
        "`launch(plan, compile_kernels=True)`.",
    )


def _update(data: TimelineData) -> Wording:
    summary = "The optimizer's step takes this long, whatever the size of the batch."
    if data.origin.foreign:
        return Wording(summary, "Use a larger batch, a fused optimizer, or ZeRO.")
    if any(node.kind == "all_reduce" and node.weights for node in _nodes(data)):
        return Wording(summary, "Divide it among the replicas with `replicate(where(), zero=1)`.")
    return Wording(
        summary, "Spread it over more samples with a larger batch and a larger `split(n)`."
    )


def _compute(data: TimelineData) -> Wording:
    summary = "This timeline does not say whether matmuls, memory or the host binds these passes."
    if data.details.kernels or data.origin.foreign:
        return Wording(
            summary, "Their operators hide their kernels. Record them uncompiled to see."
        )
    return Wording(
        summary,
        'To find out, record with `run.step(batch, profile="kernels")`, or simulate with '
        "`costs.Roofline(cluster)`.",
    )
