"""The strategies that `search` knows, and the steps from one to its neighbours."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from piper import Directive, Graph, Timeline, chain, recipe, schedules, stream, where
from piper.util.arithmetic import even_split

_PIPELINE_SCHEDULES = (
    "zero_bubble", "zero_bubble_v", "dualpipe_v", "interleaved", "one_f_one_b", "zero_bubble_h2",
    "gpipe", "dualpipe",
)  # fmt: skip
"""The likeliest to win first."""
_MOST_TENSOR_DEGREE = 8
_MOST_EXPERT_DEGREE = 256

StageSizes = Literal["even", "balanced"] | tuple[int, ...]
"""The layers of each stage, or whether to even out their numbers or their predicted times."""


class Point(NamedTuple):
    """One strategy of the search space."""

    pp: int
    dp: int
    tp: int
    ep: int
    microbatches: int
    schedule: str = "one_f_one_b"
    zero: int = 0
    recompute: bool | Literal["matmuls"] = False
    sizes: StageSizes = "balanced"
    bucket_mb: float | None = None
    one_stream: bool = False
    """Whether the replicas' and the experts' collectives share a stream."""

    @property
    def shape(self) -> tuple[int, int]:
        """A key that is equal for the points that one trace of the model serves."""
        return self.dp * self.microbatches, self.tp

    @property
    def stages(self) -> int:
        return _stage_count(self.schedule, self.pp)


@cache
def _stage_count(schedule: str, pp: int) -> int:
    return len(schedules.placement_of(getattr(schedules, schedule)()).stage_ranks(pp))


def _divisors(number: int, most: float = math.inf) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0 and each <= most]


class Space:
    """The strategies for one graph on some number of devices."""

    def __init__(self, graph: Graph, devices: int, over: str) -> None:
        self._devices, self._over, self._layers = devices, over, graph.values(over)
        self._most_stages = max(1, len(self._layers))
        self._has_experts = bool(graph.values("EP"))
        self._seconds: list[float] = []
        """Of each layer, once a simulation has told."""

    def starts(self) -> Iterator[Point]:
        """One point for each way to arrange the devices.

        All with one tensor degree have microbatches of one size, so that one trace serves them.
        """
        for tp in _divisors(self._devices, _MOST_TENSOR_DEGREE):
            for pp in _divisors(self._devices // tp, self._most_stages):
                dp = self._devices // tp // pp
                yield Point(pp, dp, tp, ep=1, microbatches=2 * pp, zero=1 if dp > 1 else 0)

    def neighbours(self, point: Point, fits: bool) -> Iterator[Point]:
        """The points one change away, the likeliest gains first: in time if it fits, else in memory."""
        change = point._replace
        sizes = point.sizes if isinstance(point.sizes, str) else "balanced"
        orders = [change(schedule=name, sizes=sizes) for name in _schedules_for(point)]
        counts = (point.microbatches * 2, point.microbatches // 2)
        splits = [change(microbatches=count) for count in counts if count]
        levels = [change(zero=level) for level in range(4) if point.dp > 1]
        repeats = [change(recompute=False), change(recompute="matmuls"), change(recompute=True)]
        degrees = _divisors(point.dp, _MOST_EXPERT_DEGREE) if self._has_experts else []
        experts = [change(ep=degree) for degree in degrees]
        rest = [change(sizes=other) for other in self._other_sizes(point)]
        if point.dp > 1:
            rest += [change(bucket_mb=size) for size in (None, 2, 32, 256)]
        if point.ep > 1 or (point.dp > 1 and point.zero):
            rest.append(change(one_stream=not point.one_stream))
        if fits:
            moves = [*orders[:3], *experts, *splits, *repeats, *levels, *orders[3:], *rest]
        else:
            moves = [*levels[::-1], *repeats[::-1], *experts, *splits, *orders, *rest]
        return (move for move in moves if move.stages <= self._most_stages)

    def _other_sizes(self, point: Point) -> Iterator[StageSizes]:
        """Balanced, even, and with the first, middle or last boundary moved by one layer."""
        sizes = self._sizes(point)
        if not sizes:
            return
        yield from ("balanced", "even")
        for stage in dict.fromkeys([0, len(sizes) // 2 - 1, len(sizes) - 2]):
            for move in (1, -1):
                left, right = sizes[stage] + move, sizes[stage + 1] - move
                if left and right:
                    yield (*sizes[:stage], left, right, *sizes[stage + 2 :])

    def learn(self, graph: Graph, timeline: Timeline) -> None:
        """Takes each layer's time from the first timeline.

        Work outside the layers counts for its neighbour, as `stages` places it.
        """
        if self._seconds or not self._layers:
            return
        by_region: dict[int, float] = defaultdict(float)
        layers: dict[int, int | str | None] = {}
        for device in {node.meshes[0][0] for node in graph.nodes}:
            for event in timeline.events_on(device):
                node = graph[event.node]
                if node.kind == "compute" and node.region is not None:
                    by_region[node.region] += event.duration
                    layers[node.region] = node.tags.get(self._over)
        seconds, layer = dict.fromkeys(self._layers, 0.0), self._layers[0]
        for region in sorted(by_region):
            tagged = layers[region]
            layer = layer if tagged is None else tagged
            seconds[layer] += by_region[region]
        self._seconds = list(seconds.values())

    def _sizes(self, point: Point) -> tuple[int, ...] | None:
        """The layers of each stage, if there are several."""
        if point.stages == 1:
            return None
        if not isinstance(point.sizes, str):
            return point.sizes
        if point.sizes == "even" or not self._seconds:
            return tuple(even_split(len(self._layers), point.stages))
        return balanced_sizes(self._seconds, point.stages)

    def strategy(self, point: Point) -> Directive:
        is_layered = self._layers and (point.pp > 1 or point.schedule == "layer_major")
        usual = recipe(
            *(point.pp, point.dp, point.ep, point.tp),
            zero=point.zero,
            microbatches=point.microbatches,
            schedule=point.schedule,
            over=self._over if is_layered else None,
            recompute=point.recompute,
            stage_sizes=self._sizes(point),
            bucket_mb=point.bucket_mb,
        )
        if not point.one_stream:
            return usual
        kinds = ["all_gather", "reduce_scatter"] if point.zero else ["all_reduce"]
        if point.ep > 1:
            kinds.append("all_to_all")
        return chain(usual, stream(where(KIND=kinds), "collectives"))

    def name(self, point: Point) -> str:
        degrees = {"PP": point.pp, "DP": point.dp, "TP": point.tp, "EP": point.ep}
        parts = [" ".join(f"{axis}{n}" for axis, n in degrees.items() if n > 1) or "one device"]
        parts.append(
            f"{point.microbatches} microbatches" if point.microbatches > 1 else "1 microbatch"
        )
        if point.pp > 1 or point.schedule != "one_f_one_b":
            parts.append(point.schedule)
        sizes = self._sizes(point)
        if sizes and len(set(sizes)) > 1:
            parts.append(f"layers {'+'.join(map(str, sizes))}")
        if point.zero:
            parts.append(f"ZeRO-{point.zero}")
        if point.recompute:
            parts.append("recomputed" if point.recompute is True else "recomputed but for matmuls")
        if point.bucket_mb:
            parts.append(f"buckets of {point.bucket_mb} MiB")
        if point.one_stream:
            parts.append("one stream")
        return ", ".join(parts)


def _schedules_for(point: Point) -> Sequence[str]:
    if point.pp > 1:
        return _PIPELINE_SCHEDULES
    return ["one_f_one_b", "layer_major"] if point.microbatches > 1 else ["one_f_one_b"]


def balanced_sizes(seconds: Sequence[float], stages: int) -> tuple[int, ...]:
    """The layers of each stage for which the stages' times have the least sum of fourth powers.

    That goes by the slowest stage, and evens out the others too.
    """
    before = [0.0, *accumulate(each / (max(seconds) or 1) + 1e-9 for each in seconds)]
    # By the number of layers in the stages so far: the least sum, and the boundaries that give it.
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, (0,))}
    for _ in range(stages):
        best = {
            end: min(
                (
                    (cost + (before[end] - before[start]) ** 4, (*cuts, end))
                    for start, (cost, cuts) in best.items()
                    if start < end
                ),
                default=(math.inf, ()),
            )
            for end in range(1, len(before))
        }
    return tuple(end - start for start, end in pairwise(best[len(seconds)][1]))
