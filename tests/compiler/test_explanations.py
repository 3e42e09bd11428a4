"""Why a step takes as long as it does, and what would change that."""

import math
import pickle
from itertools import pairwise

import pytest

import piper
from piper import recipe, where
from piper.costs import Cluster, Fixed, Replay, Roofline
from piper.timelines.data import TimelineData
from piper.timelines.timeline import Timeline, data_of
from piper.timelines.tracks import Span

COSTS = Fixed(1, 1, 1, latency=0.25)


def pipeline(stages=2, microbatches=1, costs=COSTS, **options):
    strategy = recipe(stages, microbatches=microbatches, over="LAYER", **options)
    graph = piper.synthetic(2 * stages, boundary_bytes=2**24, weight_bytes=2**26)
    return piper.compile(graph, strategy, costs)


def as_recorded(timeline, stretch=lambda seconds: seconds):
    """As workers report it: device by device, and with no plan."""
    rows = []
    for row in data_of(timeline).rows:
        spans = list(map(Span, row.nodes, row.lanes, stretch(row.start), stretch(row.end)))
        rows += [
            ([d], [replica], spans) for d, replica in zip(row.devices, row.replicas, strict=True)
        ]
    return Timeline(TimelineData("actual", rows))


def test_one_microbatch_goes_there_and_back():
    timeline = piper.simulate(pipeline(), COSTS)
    path = [(event.name, event.device) for event in timeline.critical_path]
    there = [("F 0", 0)] * 2 + [("recv F 0", 1)] + [("F 0", 1)] * 2
    assert path == there + [("B 0", 1)] * 2 + [("recv B 0", 0)] + [("B 0", 0)] * 2 + [("update", 0)]
    assert timeline.idle == pytest.approx({"other devices": 6, "transfer": 0.5})
    assert timeline.communication["transfer"] == pytest.approx((0.25, 0))
    assert timeline.mfu is None


@pytest.mark.parametrize("costs", [COSTS, Roofline(Cluster.a100(device_speeds={3: 0.5}))])
@pytest.mark.parametrize(
    "options", [{"schedule": "dualpipe_v", "zero": 3}, {"schedule": "zero_bubble"}, {"zero": 1}]
)
def test_the_parts_add_up_and_a_replay_is_exact(costs, options):
    plan = pipeline(2, 5, costs, dp=2, **options)
    predicted = piper.simulate(plan, costs)
    comparison = piper.compare(predicted, as_recorded(predicted))
    with pytest.raises(piper.PiperError, match="Swap them"):
        piper.compare(comparison.actual, predicted)
    for timeline in (predicted, comparison.actual):
        path = timeline.critical_path
        assert (path[0].start, path[-1].end) == (0, timeline.step_time)
        assert all(b.start == pytest.approx(a.end) for a, b in pairwise(path))
        assert sum(timeline.idle.values()) == pytest.approx(comparison.by_kind["idle"].actual)
        assert "overhead" not in timeline.idle
    assert sum(each.actual for each in comparison.critical.values()) == pytest.approx(path[-1].end)
    assert comparison.replay().step_time == pytest.approx(predicted.step_time)
    assert comparison.actual.mfu == pytest.approx(predicted.mfu)


def test_time_that_lies_in_no_node_is_overhead_and_a_replay_lacks_it():
    predicted = piper.simulate(pipeline(), COSTS)
    comparison = piper.compare(predicted, as_recorded(predicted, lambda seconds: seconds + 3))
    assert comparison.idle["overhead"] == comparison.critical["overhead"] == (0, 3)
    assert comparison.replay().step_time == pytest.approx(comparison.actual.step_time - 3)
    for title in ("idle, waiting for", "on the critical path", "exposed", "slowest device"):
        assert title in str(comparison)


def test_what_if():
    plan = pipeline(4, 8)
    predicted = piper.simulate(plan, COSTS)
    comparison = piper.compare(predicted, as_recorded(predicted))
    for selector, times, same in [
        (where(KIND="transfer"), 2, Fixed(1, 1, 1, latency=0.125)),
        (where(KIND="transfer"), math.inf, Fixed(1, 1, 1)),
        (where(KIND="compute", PASS="F"), 0.5, Fixed(2, 1, 1, latency=0.25)),
    ]:
        wanted = pytest.approx(piper.simulate(plan, same).step_time)
        assert piper.simulate(plan, COSTS.faster(selector, times)).step_time == wanted
        assert comparison.what_if(selector, times).step_time == wanted != predicted.step_time


def test_a_timeline_travels_without_its_plan():
    timeline = piper.simulate(pipeline(dp=16), Roofline(Cluster.h100()))
    twin = pickle.loads(pickle.dumps(timeline))
    assert (twin.mfu, twin.peak_memory) == (timeline.mfu, timeline.peak_memory)
    assert piper.compare(timeline, twin).actual.critical_path == timeline.critical_path


def test_refused():
    timeline = piper.simulate(plan := pipeline(), COSTS)
    for make, message in [
        (lambda: COSTS.faster(where(), 0), "is no speed"),
        (lambda: COSTS.faster("all_to_all", 2), "Expected a selector"),
        (
            lambda: piper.simulate(plan, COSTS.faster(where(KIND="all_to_all"), 2)),
            "matches nothing",
        ),
        (lambda: piper.simulate(pipeline(2, 2), Replay(timeline)), "another plan"),
        (lambda: Replay(plan), "takes a timeline"),
        (lambda: as_recorded(timeline).critical_path, "does not know its plan"),
    ]:
        with pytest.raises(piper.PiperError, match=message):
            make()
