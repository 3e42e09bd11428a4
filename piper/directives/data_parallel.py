"""Data parallelism, and its ZeRO levels (Rajbhandari et al., arXiv 1910.02054).

Every replica computes on its own part of the batch. ZeRO then stores the optimizer's state, the
gradients and the weights in shards, one after another. The gathers and reductions follow from that.
"""

from collections.abc import Callable
from typing import Any, Literal

from piper import Axis, Graph, Selectable, Shard, Varying, directive
from piper.errors import StrategyError

REPLICAS = ("dp", "ep")
"""The axes of replicas. A mesh may name as "ep" those among which experts are divided."""


@directive
def replicate(
    graph: Graph,
    sel: Selectable,
    zero: int = 0,
    *,
    islands: int = 1,
    shard_ways: int | None = None,
    bucket_mb: float | None = None,
    prefetch: int | None = None,
    keep_weights: bool | Literal["pass"] = False,
    keep_gradients: bool = False,
    reduce_stream: str | None = None,
    gather_stream: str | None = None,
    owners: Callable[[str, tuple[int, ...], tuple[int, ...]], Any] | None = None,
) -> Graph:
    """Data parallelism: each of the placed devices takes its own share of the batch.

    With `zero`, the replicas also shard the model's state, as in ZeRO (Rajbhandari et al., arXiv
    1910.02054) and FSDP. See `docs/memory.md`.

        before:  F 0 -> B 0 -> update
        zero=0:  F 0 -> B 0 -> all_reduce -> update
        zero=1:  all_gather -> F 0 -> B 0 -> reduce_scatter -> update
        zero=2:  all_gather -> F 0 -> B 0 -> reduce_scatter 0 -> update
        zero=3:  all_gather 0 -> F 0 -> all_gather 0 -> B 0 -> reduce_scatter 0 -> update

    A number marks what is done for each microbatch; the rest is done once a step.

    Args:
        sel: The work. If several calls select the users of one weight, the last holds for it.
        zero: The ZeRO level. 1 shards the optimizer's state, 2 the gradients too, and 3 the weights
            too.
        islands: Makes this many groups of neighbouring replicas, each of which trains a copy of the
            model alone, on its own samples. Gradients are summed, and state is sharded, within an
            island. See `docs/islands.md`.
        shard_ways: Shards within groups of this many neighbours, and replicates between the groups, as
            HSDP does. By default all replicas are one group.
        bucket_mb: The most MiB that one collective of gradients carries; larger weights are sent in
            chunks. By default no weight is, and a bucket has 8 MiB, or from `zero=2` on one region's
            weights.
        prefetch: With `zero=3`, how many regions ahead a gather starts. By default 1.
        keep_weights: With `zero=3`, True gathers once for all microbatches, and "pass" once for all
            their forward passes and once for all their backward passes.
        keep_gradients: From `zero=2` on, True reduces once for all microbatches.
        reduce_stream: The stream of the gradients' collectives. By default "reduce".
        gather_stream: The stream of the weights' all-gathers. By default "gather".
        owners: Replaces even, flat shards. `owners(name, shape, devices)` returns the device that owns
            a weight, a dict from devices to ranges of its first axis, or None to leave it to Piper.

    Example:
        >>> import piper
        >>> from piper import where
        >>> graph = piper.place(where(), on=[0, 1])(piper.synthetic(1, weight_bytes=1024))
        >>> for zero in (0, 3):
        ...     print([node.activity for node in piper.replicate(where(), zero)(graph).nodes])
        ['F', 'B', 'all_reduce', 'update']
        ['all_gather', 'all_gather', 'F', 'B', 'reduce_scatter', 'update']
    """
    if islands is None:
        raise StrategyError("islands must be a whole number of at least 1, not None.")
    _check(
        zero,
        shard_ways=shard_ways,
        gather_stream=gather_stream,
        owners=owners,
        keep_gradients=keep_gradients,
        keep_weights=keep_weights,
        prefetch=prefetch,
    )
    shards = {Axis("shard", shard_ways, of=REPLICAS, argument="shard_ways"): Shard("flat")}
    gradients: dict[str, Any] = {"stored": {}, "bucket_mb": bucket_mb, "stream": reduce_stream}
    weights: dict[str, Any] = {"stored": {}, "stream": gather_stream}
    if zero >= 2:  # whole gradients exist only until they are reduced
        gradients |= {"stored": shards, "per": [] if keep_gradients else ["microbatch"]}
    if zero == 3:  # whole weights exist only while they are used
        per = {False: ["PASS", "microbatch"], "pass": ["PASS"], True: []}[keep_weights]
        weights |= {"stored": shards, "per": per, "prefetch": prefetch}
    apart = Axis("island", islands, of=REPLICAS, argument="islands", outer=True)
    if apart.size != 1:
        weights["stored"] = {apart: Varying(), **weights["stored"]}

    graph = graph.lay_out(sel, "batch", used={REPLICAS: Shard(0)})
    graph = graph.lay_out(sel, "optimizer", stored=shards if zero >= 1 else {}, owners=owners)
    graph = graph.lay_out(sel, "gradients", **gradients)
    return graph.lay_out(sel, "weights", **weights)


_LEAST_LEVEL = {
    "shard_ways": 1,
    "gather_stream": 1,
    "owners": 1,
    "keep_gradients": 2,
    "keep_weights": 3,
    "prefetch": 3,
}


def _check(zero: Any, **options: Any) -> None:
    """Refuses what `lay_out` does not see: the level itself, and options that it makes meaningless."""
    if isinstance(zero, bool | float) or zero not in (0, 1, 2, 3):
        raise StrategyError(f"zero={zero!r} is no ZeRO level.\nChoose 0, 1, 2 or 3.")
    if options["keep_weights"] not in (False, True, "pass"):
        raise StrategyError(
            f"keep_weights is False, True or 'pass', not {options['keep_weights']!r}."
        )
    if options["keep_gradients"] not in (False, True):
        raise StrategyError(f"keep_gradients is False or True, not {options['keep_gradients']!r}.")
    for option, value in options.items():
        least = _LEAST_LEVEL[option]
        if value is not None and value is not False and zero < least:
            levels = "zero=3" if least == 3 else f"zero={least} or more"
            given = option if callable(value) else f"{option}={value!r}"
            raise StrategyError(
                f"{given} has no effect with zero={zero}.\nLeave it out, or use {levels}."
            )
