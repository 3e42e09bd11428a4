"""A timeline says when a launch was held behind another, and behind which."""

import json
import pickle
from dataclasses import replace

import pytest

import piper
from piper import Timeline
from piper.costs import Fixed
from piper.ir.instructions import Receive
from piper.plan import programs_of
from piper.profiling.recording import Stamp, StepRecording, timeline_of
from piper.timelines.timeline import data_of
from piper.viz import to_pandas, to_perfetto
from support.perfetto import read

COSTS = Fixed(1, 1, 1)
LATE, FIRST_GATHER = "send.v3.m2:0>2", "all_gather.w1.F.m0:2"


@pytest.fixture(scope="module")
def plan():
    """Two stages of two layers under ZeRO-3, of which the second posts all its receives at once.

    Stage 0 sends at 2, 4 and 6 s. So the third receive has its lane at 4 s, and no gather of stage 1
    starts before that, although the first could at once.
    """
    strategy = piper.recipe(2, 2, zero=3, microbatches=3, over="LAYER", schedule="gpipe")
    plan = piper.compile(piper.synthetic(4, boundary_bytes=8, weight_bytes=1024), strategy, COSTS)
    first, second = programs_of(plan)
    lane = next(each.lane for each in second.instructions if isinstance(each, Receive))
    early = sorted(second.instructions, key=lambda each: getattr(each, "lane", None) != lane)
    return replace(plan, _programs=(first, replace(second, instructions=tuple(early))))


@pytest.fixture(scope="module")
def timeline(plan):
    return piper.simulate(plan, COSTS)


def holds(timeline, device):
    return {e.node: (e.held, e.held_behind) for e in timeline.events_on(device) if e.held}


def test_the_event_names_the_launch_that_held_it(timeline):
    for device in (2, 3):
        assert holds(timeline, device) == {FIRST_GATHER: (4, LATE)}
    assert all(each.held_behind is None for each in timeline.events_on(0))
    frame = to_pandas(timeline)
    assert set(frame[frame.held > 0].held_behind) == {LATE}


def test_idle_time_goes_to_the_hold(plan, timeline):
    """Stage 1 waits 4 s for the gather. Stage 0 waits for its gradients only after that."""
    assert timeline.idle["held behind transfer"] == 4 / 2
    assert "held behind transfer" in timeline._repr_html_()
    mended = piper.simulate(piper.compile(plan.graph, costs=COSTS), COSTS)
    assert mended.step_time == timeline.step_time - 2
    assert list(to_pandas([timeline, mended])["held behind transfer"]) == [2, 0]


def test_perfetto_shows_it_on_the_node_and_on_the_wait(timeline, tmp_path):
    trace = read(to_perfetto(timeline, tmp_path / "step.pftrace").read_bytes())
    [gather] = [each for each in trace.of("node") if "held" in each.arguments]
    assert (
        gather.arguments.items() >= {"node": FIRST_GATHER, "held": 4, "held_behind": LATE}.items()
    )
    [wait] = [each for each in trace.of("idle") if each.name == "held behind transfer"]
    assert (wait.start, wait.end, wait.arguments["held_behind"]) == (0, 4e9, LATE)


def test_it_survives_a_file_and_a_pickle(timeline, tmp_path):
    path = timeline.save(tmp_path / "step.json")
    for twin in (Timeline.load(path), pickle.loads(pickle.dumps(timeline))):
        assert (twin.events, twin.idle) == (timeline.events, timeline.idle)
    contents = json.loads(path.read_text())
    contents["holds"][0][-1] = "absent"
    path.write_text(json.dumps(contents))
    with pytest.raises(piper.PiperError, match=r"damaged.*held behind 'absent'"):
        Timeline.load(path)


def recorded(plan, timeline, kind, gather_end=4.0):
    """As workers would report `timeline`: the gather and the receives are issued at once."""

    def stamp(span):
        if span.node.id == FIRST_GATHER:
            return Stamp(span.node.id, span.lane, 0.0, gather_end)
        issued = 0.0 if span.lane.direction == "from" else span.start
        return Stamp(span.node.id, span.lane, issued, span.end)

    rows = {device: data_of(timeline).row_of[device] for device in plan.devices}
    recordings = {d: StepRecording(0.0, list(map(stamp, row.spans))) for d, row in rows.items()}
    return timeline_of(plan, recordings, dict.fromkeys(plan.devices, 0.0), kind)


def test_a_recording_from_gpus_tells_the_same(plan, timeline):
    actual = recorded(plan, timeline, "cuda")
    assert holds(actual, 3) == {FIRST_GATHER: (4, LATE)}
    gather = next(each for each in actual.events_on(3) if each.node == FIRST_GATHER)
    assert (gather.start, gather.duration, gather.waited) == (4, 0, 4)
    assert actual.idle["held behind transfer"] == 2


def test_a_recording_blames_no_launch_order_where_there_was_none(plan, timeline):
    assert not holds(recorded(plan, timeline, "cpu"), 3)
    assert not holds(recorded(plan, timeline, "cuda", gather_end=1.0), 3)
