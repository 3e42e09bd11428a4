"""The strategies that `search` knows, and the steps from one to its neighbours."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from piper import Directive, Graph, Timeline, chain, recipe, stream, where

_CHUNKS = {"interleaved": 2, "zero_bubble_v": 2, "dualpipe_v": 2}
_PIPELINES = (
    "zero_bubble", "zero_bubble_v", "dualpipe_v", "interleaved", "one_f_one_b", "zero_bubble_h2",
    "gpipe", "dualpipe",
)  # fmt: skip
_MOST_TENSOR_WAYS = 8


class Point(NamedTuple):
    pp: int
    dp: int
    tp: int
    ep: int
    microbatches: int
    schedule: str = "one_f_one_b"
    zero: int = 0
    recompute: bool | Literal["matmuls"] = False
    cuts: Literal["even", "balanced"] | tuple[int, ...] = "balanced"
    bucket_mb: float | None = None
    one_stream: bool = False
    """Whether the replicas' and the experts' collectives share a stream."""

    @property
    def shape(self) -> tuple[int, int]:
        """Equal for those that one trace of the model serves."""
        return self.dp * self.microbatches, self.tp

    @property
    def stages(self) -> int:
        return self.pp * _CHUNKS.get(self.schedule, 1)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


class Space:
    def __init__(self, graph: Graph, devices: int, over: str) -> None:
        self._devices, self._over, self._layers = devices, over, graph.values(over)
        self._has_experts = bool(graph.values("EP"))
        self._seconds: list[float] = []
        """Of each layer, once a simulation has told."""

    def starts(self) -> Iterator[Point]:
        """One for each way to arrange the devices. The pipelines cut the batch into as many pieces, so
        that one trace of the model serves them all."""
        for tp in (ways for ways in _divisors(self._devices) if ways <= _MOST_TENSOR_WAYS):
            for pp in _divisors(self._devices // tp):
                if pp <= max(1, len(self._layers)):
                    dp = self._devices // tp // pp
                    yield Point(pp, dp, tp, 1, 2 * pp, zero=int(dp > 1))

    def around(self, point: Point, fits: bool) -> Iterator[Point]:
        """The likeliest gains first: in time or, if it does not fit, in memory."""
        change = point._replace
        names = _PIPELINES if point.pp > 1 else ("one_f_one_b", "layer_major")[: point.microbatches]
        cuts = point.cuts if isinstance(point.cuts, str) else "balanced"
        schedules = [change(schedule=name, cuts=cuts) for name in names]
        pieces = [
            change(microbatches=m) for m in (point.microbatches * 2, point.microbatches // 2) if m
        ]
        levels = [change(zero=z) for z in range(4) if point.dp > 1]
        repeats = [change(recompute=False), change(recompute="matmuls"), change(recompute=True)]
        experts = [
            change(ep=ways) for ways in _divisors(point.dp) if self._has_experts and ways <= 256
        ]
        rest = [change(cuts=each) for each in self._other_cuts(point)]
        if point.dp > 1:
            rest += [change(bucket_mb=size) for size in (None, 2, 32, 256)]
        if point.ep > 1 or (point.dp > 1 and point.zero):
            rest.append(change(one_stream=not point.one_stream))
        if fits:
            moves = [*schedules[:3], *experts, *pieces, *repeats, *levels, *schedules[3:], *rest]
        else:
            moves = [*levels[::-1], *repeats[::-1], *experts, *pieces, *schedules, *rest]
        return (each for each in moves if each.stages <= max(1, len(self._layers)))

    def _other_cuts(self, point: Point) -> Iterator[Literal["even", "balanced"] | tuple[int, ...]]:
        if sizes := self._sizes(point):
            yield from ("balanced", "even")
            for at in dict.fromkeys([0, len(sizes) // 2 - 1, len(sizes) - 2]):
                for move in (1, -1):
                    pair = sizes[at] + move, sizes[at + 1] - move
                    yield from [(*sizes[:at], *pair, *sizes[at + 2 :])] * all(pair)

    def learn(self, graph: Graph, timeline: Timeline) -> None:
        """Work outside the layers counts for its neighbour, as `stages` places it."""
        if self._seconds or not self._layers:
            return
        by_region: dict[int, float] = defaultdict(float)
        layers: dict[int, int | str | None] = {}
        for device in {node.meshes[0][0] for node in graph.nodes}:
            for event in timeline.events_on(device):
                if (node := graph[event.node]).kind == "compute" and node.region is not None:
                    by_region[node.region] += event.duration
                    layers[node.region] = node.tags.get(self._over)
        seconds, layer = dict.fromkeys(self._layers, 0.0), self._layers[0]
        for region in sorted(by_region):
            layer = layer if (own := layers[region]) is None else own
            seconds[layer] += by_region[region]
        self._seconds = list(seconds.values())

    def _sizes(self, point: Point) -> tuple[int, ...] | None:
        count, stages = len(self._layers), point.stages
        if stages == 1:
            return None
        if not isinstance(point.cuts, str):
            return point.cuts
        if point.cuts == "even" or not self._seconds:
            return tuple(count // stages + (at < count % stages) for at in range(stages))
        return _balanced(self._seconds, stages)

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
        kinds += ["all_to_all"] * (point.ep > 1)
        return chain(usual, stream(where(KIND=kinds), "collectives"))

    def name(self, point: Point) -> str:
        degrees = {"PP": point.pp, "DP": point.dp, "TP": point.tp, "EP": point.ep}
        parts = [" ".join(f"{axis}{n}" for axis, n in degrees.items() if n > 1) or "one device"]
        parts.append(f"{point.microbatches} microbatch{'es' * (point.microbatches > 1)}")
        parts += [point.schedule] * (point.pp > 1 or point.schedule != "one_f_one_b")
        if (sizes := self._sizes(point)) and len(set(sizes)) > 1:
            parts.append(f"layers {'+'.join(map(str, sizes))}")
        parts += [f"ZeRO-{point.zero}"] * bool(point.zero)
        if point.recompute:
            parts.append("recomputed" + " but for matmuls" * (point.recompute == "matmuls"))
        parts += [f"buckets of {point.bucket_mb} MiB"] * bool(point.bucket_mb)
        return ", ".join(parts + ["one stream"] * point.one_stream)


def _balanced(seconds: Sequence[float], stages: int) -> tuple[int, ...]:
    """The sizes for which the stages' times have the least sum of fourth powers. That goes by the
    slowest stage, and evens out the others too."""
    before = [0.0, *accumulate(each / (max(seconds) or 1) + 1e-9 for each in seconds)]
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
