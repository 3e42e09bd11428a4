"""The usual chain of directives, in one call."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Any, Literal

import piper
from piper import (
    Configured,
    Directive,
    Selectable,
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

Offloaded = Literal["activations", "optimizer", "weights"]


def recipe(
    pp: int = 1,
    dp: int = 1,
    ep: int = 1,
    tp: int = 1,
    *,
    cp: int = 1,
    attention: Literal["ring", "ulysses", "gather"] | Callable[..., Any] | None = None,
    sequence_parallel: bool = False,
    zero: int = 0,
    microbatches: int | Sequence[int] = 1,
    sequence_splits: int | Sequence[int] = 1,
    schedule: str | Directive = "one_f_one_b",
    over: str | None = None,
    chunks: int | None = None,
    recompute: bool | Literal["matmuls"] | Selectable = False,
    layout: Sequence[str] = ("pp", "dp", "tp"),
    stage_sizes: Sequence[int] | None = None,
    balance: "piper.costs.Costs | None" = None,
    bucket_mb: float | None = None,
    offload: Offloaded | Sequence[Offloaded] = (),
) -> Directive:
    """The usual strategy in one call: pipeline, data, expert, tensor and context parallelism.

    It uses `pp * dp * cp * tp` devices. The result is a `piper.chain` of ordinary directives, which
    prints as it could be written, so you can copy it and change it.

    Args:
        pp: The pipeline's degree: the number of pipeline ranks, each a mesh of `dp * cp * tp` devices.
        dp: The number of data-parallel replicas.
        ep: Among how many neighbouring replicas the experts are divided. If it does not divide `dp`, it
            counts devices, those of `cp` and `tp` included.
        tp: The degree of tensor parallelism.
        cp: The degree of context parallelism.
        attention: With `cp`, as for `piper.shard_context`. By default "ring".
        sequence_parallel: With `tp`, as for `piper.shard_tensor`.
        zero: The ZeRO level, from 0 to 3.
        microbatches: The number of each replica's microbatches, or their sizes in proportion.
        sequence_splits: The number of runs of tokens, tagged SEQ, into which each microbatch is split,
            or their sizes. The schedule "one_f_one_b" then becomes `piper.schedules.seq1f1b`.
        schedule: A name from `piper.schedules.NAMES`, or a directive. The stages are placed as the
            schedule asks, even if it is inside a chain.
        over: The tag of the layers to group into stages. Without it, the model's own PP tags are
            grouped.
        chunks: The number of stages on each pipeline rank. By default 2 if the schedule needs several,
            and else 1.
        recompute: True recomputes everything, and "matmuls" everything but the matmuls. A selector, or
            nodes of the graph that the recipe is for, says what to recompute.
        layout: The order in which the devices are numbered, outermost axis first. By default the
            devices of one replica are neighbours. If it leaves out "cp", that comes just before "tp".
        stage_sizes: The number of layers in each stage. By default they are shared evenly.
        balance: A cost model by which to choose the stages' sizes, so that the ranks take equally long.
        bucket_mb: As for `piper.replicate`.
        offload: What to keep in the host's memory, for the whole model: "activations", "optimizer",
            "weights", or a list of them. See `piper.offload`.

    Example:
        >>> import piper
        >>> piper.recipe(pp=2, dp=2, microbatches=4, over="LAYER")
        chain(
            stages(2, over='LAYER'),
            place(where(PP=0), on=[0, 1]),
            place(where(PP=1), on=[2, 3]),
            replicate(where(), zero=0),
            split(4),
            one_f_one_b(),
        )
    """
    with blame(origin_of("recipe")):
        check_printable([schedule, layout, stage_sizes])
        pp, dp = positive(pp, "pp"), positive(dp, "dp")
        check_devices(pp * dp * positive(cp, "cp") * positive(tp, "tp"))
        if dp * cp * tp % positive(ep, "ep"):
            devices = f"dp={dp}" if cp * tp == 1 else f"dp * cp * tp = {dp * cp * tp}"
            raise StrategyError(
                f"ep={ep} must divide {devices}: experts are divided among a stage's devices."
            )
        _check_options(tp, sequence_parallel, cp, attention)
        count = _count(microbatches, "microbatches")
        has_runs = _count(sequence_splits, "sequence_splits") > 1
        ordering = _named(schedule) if isinstance(schedule, str) else schedule
        if schedule == "layer_major" and over and (pp, chunks or 1) == (1, 1):
            ordering = schedules.layer_major(over)  # with one stage, it goes layer by layer
        if schedule == "one_f_one_b" and has_runs:
            ordering = schedules.seq1f1b()
        placement = schedules.placement_of(ordering)
        chunks = placement.chunks if chunks is None else positive(chunks, "chunks")
        check_tasks(pp * chunks, count)
        _check_chunks(ordering, placement, chunks)
        ranks = placement.stage_ranks(pp, chunks)
        meshes = _device_lists({"pp": pp, "dp": dp, "cp": cp, "tp": tp}, layout)

        directives: list[Directive] = []
        if tp > 1:
            option: dict[str, Any] = {"sequence_parallel": True} if sequence_parallel else {}
            directives.append(piper.shard_tensor(where(), tp, **option))
        if cp > 1:
            directives.append(piper.shard_context(where(), cp, attention or "ring"))
        if bucket_mb is not None:
            directives.append(replicate(where(), zero=zero, bucket_mb=bucket_mb))
        elif dp > 1 or zero:
            directives.append(replicate(where(), zero=zero))
        if ep > 1:
            directives.append(shard(where("EP"), ways=ep))
        directives.append(split(microbatches))
        if has_runs:
            directives.append(split(sequence_splits, "SEQ", axis=1))
        turned = []
        if placement.bidirectional and count > 1 and pp > 1:
            later = range((count + 1) // 2, count)
            for stage, rank in enumerate(ranks):
                turned.append(place(where(PP=stage, MB=later), on=meshes[pp - 1 - rank]))
        if balance is None:
            staging = _placed([meshes[rank] for rank in ranks], over, stage_sizes)
            directives = _with_recomputation([*staging, *directives, *turned], recompute)
        else:  # the stages come last, so that the costs are those of the layers as they will run
            staging = _balanced(meshes, ranks, over, stage_sizes, balance)
            directives = [place(where(), on=meshes[0]), *directives]
            if isinstance(recompute, Selector) and "PP" in recompute.tags:
                directives = _with_recomputation([*directives, *staging, *turned], recompute)
            else:
                directives = [*_with_recomputation(directives, recompute), *staging, *turned]
        return chain(*directives, *_offloads(offload), ordering)


def _count(number_or_sizes: int | Sequence[int], argument: str) -> int:
    is_sizes = isinstance(number_or_sizes, Sequence) and not isinstance(number_or_sizes, str)
    return positive(len(listed(number_or_sizes)) if is_sizes else number_or_sizes, argument)  # type: ignore[arg-type]


def _check_options(tp: int, sequence_parallel: object, cp: int, attention: object) -> None:
    if sequence_parallel not in (False, True):
        raise StrategyError(f"sequence_parallel is False or True, not {sequence_parallel!r}.")
    if sequence_parallel and tp == 1:
        raise StrategyError(
            "sequence_parallel=True has no effect with tp=1.\nLeave it out, or give tp."
        )
    if attention is not None and cp == 1:
        raise StrategyError("attention= has no effect with cp=1.\nLeave it out, or give cp.")


def _named(schedule: str) -> Directive:
    if schedule not in schedules.NAMES:
        known = ", ".join(schedules.NAMES)
        raise StrategyError(f"There is no schedule {schedule!r}.\nChoose one of {known}.")
    ordering: Directive = getattr(schedules, schedule)()
    return ordering


def _check_chunks(ordering: Directive, placement: schedules.StagePlacement, chunks: int) -> None:
    if chunks == placement.chunks or placement.any_chunks:
        return
    name = "The schedule"
    if isinstance(ordering, Configured) and ordering.function is not chain:
        name = ordering.function.__name__
    raise StrategyError(
        f"{name} needs chunks={placement.chunks} (the stages on each device), not chunks={chunks}.\n"
        "Leave chunks out, or use the schedule 'interleaved'."
    )


def _device_lists(degrees: dict[str, int], layout: Sequence[str]) -> list[list[int]]:
    """The devices of each pipeline rank, numbered along the axes of `layout`."""
    axes = listed(layout) if isinstance(layout, Iterable) else []
    if degrees["tp"] == 1 and "tp" not in axes:
        axes.append("tp")
    if "cp" not in axes and "tp" in axes:
        axes.insert(axes.index("tp"), "cp")
    if sorted(axes, key=str) != sorted(degrees):
        raise StrategyError(
            f"layout={layout!r} must name 'pp', 'dp' and 'tp' once each, and may name 'cp'."
        )

    def offsets(axis: str) -> range:
        stride = math.prod(degrees[inner] for inner in axes[axes.index(axis) + 1 :])
        return range(0, degrees[axis] * stride, stride)

    within_rank = [sum(each) for each in product(*map(offsets, ("dp", "cp", "tp")))]
    return [[first + offset for offset in within_rank] for first in offsets("pp")]


def _placed(
    meshes: Sequence[list[int]], over: str | None, sizes: Sequence[int] | None
) -> list[Directive]:
    """The directives that make one stage for each of `meshes`, and put it there."""
    if sizes is None:
        if len(meshes) == 1 and over is None:
            return [place(where(), on=meshes[0])]
    elif not isinstance(sizes, Sequence) or len(listed(sizes)) != len(meshes):
        raise StrategyError(f"stage_sizes={sizes!r} must have {len(meshes)} sizes, one a stage.")
    return [stages(sizes or len(meshes), over=over or "PP"), *_places(meshes)]


def _places(meshes: Sequence[list[int]]) -> list[Directive]:
    return [place(where(PP=stage), on=mesh) for stage, mesh in enumerate(meshes)]


def _balanced(
    meshes: Sequence[list[int]],
    ranks: Sequence[int],
    over: str | None,
    sizes: Sequence[int] | None,
    costs: "piper.costs.Costs",
) -> list[Directive]:
    """As `_placed`, for stages on these `ranks` whose sizes follow from `costs`."""
    if sizes is not None:
        raise StrategyError("balance= chooses the stages' sizes.\nLeave it out, or stage_sizes.")
    if len(ranks) == 1:
        raise StrategyError("balance= has no effect with one stage.\nLeave it out, or give pp.")
    shared = {"ranks": ranks} if len(ranks) > len(meshes) else {}
    places = _places([meshes[rank] for rank in ranks])
    return [stages(len(ranks), over=over or "PP", balance=costs, **shared), *places]


def _offloads(offload: Any) -> list[Directive]:
    kinds: Any = [offload] if isinstance(offload, str) else offload
    if not isinstance(offload, Sequence):
        raise StrategyError(
            f"offload is 'activations', 'optimizer', 'weights' or a list of them, not {offload!r}."
        )
    return [piper.offload(where(), kind) for kind in kinds]


def _with_recomputation(directives: list[Directive], recompute: Any) -> list[Directive]:
    """`directives`, with what the argument `recompute` asks for.

    A selector may name stages and microbatches, so it goes last. Nodes are of the graph as it was
    before those were made, so they go first.
    """
    if isinstance(recompute, Selector):
        return [*directives, piper.recompute(recompute)]
    if not isinstance(recompute, int | str | None):
        return [piper.recompute(recompute), *directives]
    if not recompute:
        return directives
    keep: Any = None if recompute is True else recompute
    return [*directives, piper.recompute(where(), keep=keep)]
