"""All that can be refused of a plan before a process starts."""

import warnings
from collections import Counter

from piper.errors import LaunchError
from piper.frontends.captured.model import CapturedModel
from piper.frontends.protocol import Compilable
from piper.graph import ir_of
from piper.ir.expert_kernels import ExpertKernels
from piper.plan import Plan, check_plan, programs_of
from piper.runtime.control import gpus
from piper.runtime.control.control_plane import Ranks
from piper.runtime.control.pool import LaunchOptions
from piper.runtime.driver.worker_spec import channels
from piper.util import printing

MOST_STREAMS = 32
"""torch's pool has so many of each priority, and a GPU so many queues."""


def check(plan: Plan, kind: str, ranks: Ranks, options: LaunchOptions) -> None:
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
    _check_budgets(plan, model, kind)
    for region in ir_of(plan.graph).trace.regions if options.compile_kernels else ():
        own = region.kernels
        for code in own.tiles.values() if isinstance(own, ExpertKernels) else [own]:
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
    if ranks.size > 1 and count != 1 and ranks.site.local_rank >= count:
        raise LaunchError(
            f"This host has {printing.count(count, 'GPU')}, so its rank number {ranks.site.local_rank} "
            f'has none.\nStart one rank for each GPU, or pass {sharing}device="cpu".'
        )
    if ranks.size == 1 and (last := plan.devices[-1]) >= count:
        placed = next(p for p, _ in ir_of(plan.graph).strategy.placed if last in p.mesh)
        raise LaunchError(
            f"{placed.origin or 'The plan'} uses device {last}, but this machine has "
            f'{printing.count(count, "GPU")}.\nPass {sharing}device="cpu" to run it on CPU workers.'
        )


def _check_streams(plan: Plan) -> None:
    """Each lane takes a CUDA stream, and each process group another."""
    groups = Counter(device for channel in channels(plan) for device in channel.devices)
    for program in programs_of(plan):
        lanes = {each.lane for each in program.instructions if hasattr(each, "lane")}
        device = max(program.devices, key=groups.__getitem__)
        if (streams := len(lanes) + groups[device]) > MOST_STREAMS:
            warnings.warn(
                f"Device {device} needs {streams} CUDA streams, but a GPU runs only {MOST_STREAMS} side "
                "by side. Some work that the plan overlaps will take turns; values do not change.",
                stacklevel=7,
            )
            return


def _check_budgets(plan: Plan, model: CapturedModel, kind: str) -> None:
    """Says where a stream's priority or SMs cannot take effect."""
    graph = plan.graph
    for name, budget in ir_of(graph).streams.items():
        nodes = [node for node in graph.nodes if node.stream == name and not node.communicates]
        parts = {
            ir_of(graph).trace.regions[node.region].part
            for node in nodes
            if node.region is not None
        }
        foreign = any(getattr(model.parts[at].part, "has_own_stream", False) for at in parts)
        if kind == "cpu" or foreign:
            reason = "CPUs have neither" if kind == "cpu" else "XLA computes on a stream of its own"
            what = "" if kind == "cpu" else " on its compute"
            warnings.warn(
                f"The priority and SMs of the stream {name!r} have no effect{what}: {reason}.",
                stacklevel=7,
            )
        elif nodes and budget.priority and budget.sms:
            raise LaunchError(
                f"The stream {name!r} computes, and CUDA gives such a stream a priority or a budget "
                "of SMs, but not both.\nLeave one out."
            )
