"""Memory that follows from a plan alone, against the papers' counts."""

import numpy as np
import pytest

import piper
from piper import Memory, recipe
from piper.costs import Fixed
from piper.timelines.data import TimelineData
from piper.timelines.timeline import Timeline, data_of

COSTS = Fixed(1, 1, 1)


def predict(graph, **options):
    return piper.simulate(piper.compile(graph, recipe(over="LAYER", **options), COSTS), COSTS)


@pytest.mark.parametrize(
    ("schedule", "chunks", "held"),
    [
        ("gpipe", 1, 12),
        ("one_f_one_b", 1, 4),
        ("zero_bubble", 1, 4),
        ("zero_bubble_h2", 1, 2 * 4 - 1),
        ("interleaved", 2, 2 * 4 + 3),
        ("zero_bubble_v", 2, 2 * 4),
        ("dualpipe_v", 2, 2 * 4 + 1),
    ],
)
def test_activations_in_flight(schedule, chunks, held):
    graph = piper.synthetic(4 * chunks, saved_bytes=1000)
    memory = predict(graph, pp=4, microbatches=12, schedule=schedule).memory
    assert max(each.peak for each in memory.values()) // 1000 == held
    assert all(each.total[-1] == 0 for each in memory.values())


def test_memory_over_time():
    graph = piper.synthetic(2, saved_bytes=1000, boundary_bytes=100, weight_bytes=64)
    memory = predict(graph, pp=2, microbatches=2).memory[1]

    def at(seconds):
        index = np.searchsorted(memory.times, seconds, side="right") - 1
        return {
            name: int(each[index]) // 10 for name, each in memory.categories.items() if each[index]
        }

    state = {"weights": 6, "gradients": 6}
    assert at(0.5) == state | {"communication": 20}  # both receives are posted early
    assert at(1.5)["activations"] == 110
    assert at(100) == state


@pytest.mark.parametrize(
    ("zero", "weights", "gradients"), [(0, 16, 16), (1, 16, 16), (2, 16, 4 + 2), (3, 4 + 2, 4 + 2)]
)
def test_zero_holds_shards_and_a_few_whole_layers(zero, weights, gradients):
    graph = piper.synthetic(16, weight_bytes=2**23)
    memory = predict(graph, dp=4, zero=zero, microbatches=2).memory[0]
    assert memory.categories["weights"].max() / 2**23 == weights
    assert gradients <= memory.categories["gradients"].max() / 2**23 <= gradients + (zero == 1)


def test_the_limit_is_the_predicted_peak():
    graph = piper.synthetic(4, saved_bytes=2**20, weight_bytes=2**18)
    strategy = recipe(pp=4, microbatches=8, over="LAYER")
    peak = piper.simulate(piper.compile(graph, strategy), COSTS).peak_memory[0]
    piper.compile(graph, strategy, memory_limit=peak)
    with pytest.raises(piper.errors.StrategyError) as caught:
        piper.compile(graph, strategy, memory_limit=peak - 1)
    for part in ("on device 0, with 4.5 MiB", "activations  4 MiB", "89%", "recompute"):
        assert part in str(caught.value)
    with pytest.raises(piper.PiperError, match="So would 2 more devices"):
        piper.compile(graph, strategy, memory_limit=2**21)
    with pytest.raises(piper.PiperError, match=r"memory_limit.*'80GB'"):
        piper.compile(graph, strategy, memory_limit="80GB")


def test_a_measured_series_stands_beside_the_predicted():
    predicted = predict(piper.synthetic(1, saved_bytes=910))
    [row] = data_of(predicted).rows
    rows = [
        (
            [0],
            [0],
            list(map(piper.timelines.timeline.Span, row.nodes, row.lanes, row.start, row.end)),
        )
    ]
    assert Timeline(TimelineData("actual", rows)).peak_memory == {}
    memory = Memory([0, 1, 2], {"weights": [10, 10, 10], "other": [0, 990, 5]})
    assert (memory.peak_time, memory.at_peak) == (1, {"weights": 10, "other": 990})
    comparison = piper.compare(
        predicted, Timeline(TimelineData("actual", rows, memory={0: memory}))
    )
    assert comparison.peak_memory[0].error == pytest.approx(-0.09, abs=0.005)
    assert "peak memory" in str(comparison)
    for times, categories in [([1, 0], {"other": [1, 1]}), ([0], {"other": []}), ([0], {"x": [1]})]:
        with pytest.raises(piper.PiperError):
            Memory(times, categories)
