"""The checks of a plan against this machine and job, before any process starts."""

from collections import Counter

from piper.errors import LaunchError
from piper.frontends.captured.model import CapturedModel
from piper.frontends.protocol import Compilable
from piper.graph import ir_of
from piper.ir.expert_kernels import ExpertKernels
from piper.plan import Plan, check_plan, programs_of
from piper.runtime.control import gpus
from piper.runtime.control.control_plane import Ranks
from piper.runtime.control.requests import LaunchOptions
from piper.runtime.driver.worker_spec import process_groups
from piper.util import printing
from piper.util.source_info import warn

MOST_STREAMS = 32
"""torch's pool has so many of each priority, and a GPU so many queues."""


def check(plan: Plan, kind: str, ranks: Ranks, options: LaunchOptions) -> None:
    """Refuses a plan that cannot run on "cpu" or "cuda" workers here, and warns of what has no effect."""
    model = ir_of(check_plan(plan).graph).model
    if not isinstance(model, CapturedModel):
        raise LaunchError("A synthetic graph has no kernels.\nSimulate it, or capture a model.")
    if ranks.size not in (1, len(plan.devices)):
        raise LaunchError(
            f"The plan uses {printing.count(len(plan.devices), 'device')}, but the job has {ranks.size} "
            "ranks.\nStart one rank for each device."
        )
    if kind == "cuda":
        _check_gpus(plan, ranks, options.share_gpus)
        _check_streams(plan)
    _check_stream_configs(plan, model, kind)
    if options.compile_kernels:
        _check_compilable(plan)


def _check_compilable(plan: Plan) -> None:
    for region in ir_of(plan.graph).trace.regions:
        kernels = region.kernels
        for code in kernels.tiles.values() if isinstance(kernels, ExpertKernels) else [kernels]:
            if not isinstance(code, Compilable):
                raise LaunchError(
                    f"compile_kernels=True, but {type(code).__name__} has no load_compiled.\n"
                    "Leave it out for this frontend."
                )


def _check_gpus(plan: Plan, ranks: Ranks, may_share: bool) -> None:
    count = gpus.count()
    if count and may_share:
        return
    sharing = "share_gpus=True to let devices take turns on a GPU, or " if count else ""
    if ranks.size > 1 and count != 1 and ranks.location.local_rank >= count:
        raise LaunchError(
            f"This host has {printing.count(count, 'GPU')}, so its rank number {ranks.location.local_rank} "
            f'has none.\nStart one rank for each GPU, or pass {sharing}device="cpu".'
        )
    last = plan.devices[-1]
    if ranks.size == 1 and last >= count:
        placed = next(p.location for p in ir_of(plan.graph).strategy.placed if last in p.mesh)
        raise LaunchError(
            f"{placed.origin or 'The plan'} uses device {last}, but this machine has "
            f'{printing.count(count, "GPU")}.\nPass {sharing}device="cpu" to run it on CPU workers.'
        )


def _check_streams(plan: Plan) -> None:
    """Warns if a device needs too many CUDA streams: one for each lane and each process group."""
    groups = Counter(device for group in process_groups(plan) for device in group.devices)
    for program in programs_of(plan):
        lanes = {each.lane for each in program.instructions if hasattr(each, "lane")}
        device = max(program.devices, key=groups.__getitem__)
        streams = len(lanes) + groups[device]
        if streams > MOST_STREAMS:
            warn(
                f"Device {device} needs {streams} CUDA streams, but a GPU runs only {MOST_STREAMS} side "
                "by side. Some work that the plan overlaps will take turns; values do not change.",
            )
            return


def _check_stream_configs(plan: Plan, model: CapturedModel, kind: str) -> None:
    """Says where a stream's priority or SMs cannot take effect."""
    graph, ir = plan.graph, ir_of(plan.graph)
    for name, config in ir.streams.items():
        nodes = [node for node in graph.nodes if node.stream == name and not node.communicates]
        parts = {ir.trace.regions[node.region].part for node in nodes if node.region is not None}
        has_own_stream = any(model.parts[part].has_own_stream for part in parts)
        if kind == "cpu" or has_own_stream:
            reason = "CPUs have neither" if kind == "cpu" else "XLA computes on a stream of its own"
            what = "" if kind == "cpu" else " on its compute"
            warn(
                f"The priority and SMs of the stream {name!r} have no effect{what}: {reason}.",
            )
        elif nodes and config.priority and config.sms:
            raise LaunchError(
                f"The stream {name!r} computes, and CUDA gives such a stream a priority or a budget "
                "of SMs, but not both.\nLeave one out."
            )
