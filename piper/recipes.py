"""The usual chain of directives, in one call."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

import piper
from piper import (
    Directive,
    Selector,
    chain,
    place,
    replicate,
    schedules,
    shard,
    split,
    stages,
    where,
)
from piper.errors import StrategyError
from piper.util.arguments import positive
from piper.util.limits import check_devices, check_printable, check_tasks, listed
from piper.util.source_info import blame, origin_of

_IN_A_V = ("zero_bubble_v", "dualpipe_v")
_IN_TURN = ("interleaved", "layer_major")


def recipe(
    pp: int = 1,
    dp: int = 1,
    ep: int = 1,
    tp: int = 1,
    *,
    zero: int = 0,
    microbatches: int = 1,
    schedule: str | Directive = "one_f_one_b",
    over: str | None = None,
    chunks: int | None = None,
    recompute: bool | Literal["matmuls"] | Selector = False,
    layout: Sequence[str] = ("pp", "dp", "tp"),
    stage_sizes: Sequence[int] | None = None,
    bucket_mb: float | None = None,
) -> Directive:
    """A pipeline over `pp` lists of `dp * tp` devices, as a chain that prints as it could be written.

    Args:
        pp: The number of device lists.
        dp: The number of replicas.
        ep: Among how many neighbouring replicas the experts are divided. It divides `dp`.
        tp: The devices that make one replica of a stage, by tensor parallelism.
        zero: The ZeRO level.
        microbatches: For each replica.
        schedule: The name of one in `piper.schedules`, which is given the placement it needs, or a
            directive.
        over: The tag of the layers to group into stages. Without it, the model's own PP tags are.
        chunks: The stages on each device list: by default 2 where the schedule needs several.
        recompute: True for everything, "matmuls" to keep their results, or a selector.
        layout: Numbers the devices, outermost axis first. By default a replica's devices are neighbours.
        stage_sizes: The layers of each stage. By default they are shared out evenly.
        bucket_mb: As for `replicate`.
    """
    with blame(origin_of("recipe")):
        check_printable([schedule, layout, stage_sizes])
        pp, dp = positive(pp, "pp"), positive(dp, "dp")
        check_devices(pp * dp * positive(tp, "tp"))
        if dp % positive(ep, "ep"):
            raise StrategyError(f"ep={ep} must divide dp={dp}: experts are divided among replicas.")
        microbatches = positive(microbatches, "microbatches")
        if isinstance(schedule, str) and schedule not in schedules.NAMES:
            known = ", ".join(schedules.NAMES)
            raise StrategyError(f"There is no schedule {schedule!r}.\nChoose one of {known}.")
        ordering = getattr(schedules, schedule)() if isinstance(schedule, str) else schedule
        if schedule == "layer_major" and over and (pp, chunks or 1) == (1, 1):
            ordering = schedules.layer_major(over)
        name = repr(ordering).partition("(")[0]
        check_tasks(pp * positive(1 if chunks is None else chunks, "chunks"), microbatches)
        homes = _homes(name, pp, chunks)
        lists = _device_lists({"pp": pp, "dp": dp, "tp": tp}, layout)

        staged = len(homes) > 1 or over is not None
        if stage_sizes is not None and (
            not isinstance(stage_sizes, Sequence) or len(listed(stage_sizes)) != len(homes)
        ):
            raise StrategyError(
                f"stage_sizes={stage_sizes!r} must have {len(homes)} sizes, one a stage."
            )
        staged = staged or stage_sizes is not None
        directives = [stages(stage_sizes or len(homes), over=over or "PP")] if staged else []
        for stage, home in enumerate(homes):
            directives.append(place(where(PP=stage) if staged else where(), on=lists[home]))
        if tp > 1:
            directives.append(piper.shard_tensor(where(), tp))
        if bucket_mb is not None:
            directives.append(replicate(where(), zero=zero, bucket_mb=bucket_mb))
        elif dp > 1 or zero:
            directives.append(replicate(where(), zero=zero))
        if ep > 1:
            directives.append(shard(where("EP"), ways=ep))
        directives.append(split(microbatches))
        if name == "dualpipe" and microbatches > 1 and pp > 1:
            later = range((microbatches + 1) // 2, microbatches)
            directives += [place(where(PP=s, MB=later), on=lists[-1 - s]) for s in range(pp)]
        if isinstance(recompute, Selector):
            directives.append(piper.recompute(recompute))
        elif recompute:
            directives.append(
                piper.recompute(where(), keep=None if recompute is True else recompute)
            )
        return chain(*directives, ordering)


def _homes(schedule: str, pp: int, chunks: int | None) -> list[int]:
    """Each stage's device list."""
    usual = 2 if schedule in (*_IN_A_V, "interleaved") else 1
    chunks = usual if chunks is None else positive(chunks, "chunks")
    if chunks != usual and schedule in schedules.NAMES and schedule not in _IN_TURN:
        raise StrategyError(
            f"{schedule} has {usual} of the stages on each device, not chunks={chunks}.\n"
            "Leave chunks out, or use the schedule 'interleaved'."
        )
    return [*range(pp), *reversed(range(pp))] if schedule in _IN_A_V else [*range(pp)] * chunks


def _device_lists(sizes: dict[str, int], layout: Sequence[str]) -> list[list[int]]:
    axes = listed(layout) if isinstance(layout, Iterable) else []
    if sizes["tp"] == 1 and "tp" not in axes:
        axes.append("tp")
    if sorted(axes, key=str) != sorted(sizes):
        raise StrategyError(f"layout={layout!r} must name 'pp', 'dp' and 'tp' once each.")
    strides = {axis: math.prod(sizes[x] for x in axes[at + 1 :]) for at, axis in enumerate(axes)}
    pp, dp, tp = (range(0, sizes[axis] * strides[axis], strides[axis]) for axis in sizes)
    return [[stage + replica + rank for replica in dp for rank in tp] for stage in pp]
