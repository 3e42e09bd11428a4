"""What Perfetto reads from a trace equals the timeline."""

import json
import re
from collections import Counter, defaultdict
from itertools import combinations, pairwise
from pathlib import Path

import pytest

import piper
from piper import chain, order, split, strategies, stream, where
from piper.costs import Cluster, Connection, Fixed, Roofline
from piper.ir.instructions import COMPUTE
from piper.timelines.tracks import Span
from piper.viz import palette, to_perfetto
from piper.viz.labelled import headline
from piper.viz.passes import DeviceStages
from piper.viz.perfetto import colours
from piper.viz.perfetto.grouping import across_lanes, in_passes
from support.perfetto import first_view, hue_and_lightness, query, read
from support.timelines import ODD, SIZES, odd_plan, plan_of, recorded, with_untagged_ends

PLAN = plan_of()
# With this latency the receives of one stream overlap.
BOTH = {"predicted": piper.simulate(PLAN, Fixed(1, 1, 1, 9)), "actual": recorded(PLAN)}


def ns(seconds):
    return round(seconds * 1e9)


def name_of(event):
    return f"L{event.tags['LAYER']}" if event.tags["KIND"] == "compute" else event.name


def simulated(*directives, layers=8, costs=Fixed(1, 1, 1, 0.25), **options):  # noqa: B008
    if options:
        directives = (piper.recipe(over="LAYER", **{"microbatches": 4} | options), *directives)
    return piper.simulate(
        piper.compile(piper.synthetic(layers, **SIZES), chain(*directives)), costs
    )


def on(trace, track, category):
    return [s for s in trace.of(category) if s.track == track]


@pytest.fixture
def traced(tmp_path):
    return lambda shown: read(to_perfetto(shown, tmp_path / "new" / "step.pftrace").read_bytes())


@pytest.fixture
def trace(traced):
    return traced(piper.compare(*BOTH.values()))


def test_slices_and_their_arguments(trace):
    nodes = trace.of("node")
    assert Counter(
        (s.group, s.track, s.name, s.arguments["node"], s.start, s.end) for s in nodes
    ) == Counter(
        (f"device {e.device}", f"{e.stream}, {label}", name_of(e), e.node, ns(e.start), ns(e.end))
        for label, timeline in BOTH.items()
        for e in timeline.events
    )
    at = trace.tracks.index("device 0")
    assert trace.tracks[at + 1 : at + 4] == [
        "compute, predicted",
        "compute, actual",
        "idle, predicted",
    ]
    forward = next(s for s in nodes if s.name == "L5" and s.parent.name == "F1").arguments
    assert forward.items() >= {"PP": 1, "MB": 1, "error": -0.5, "device": 2}.items()
    assert forward["shapes"] == "(uint8[2048]) -> (uint8[2048])"
    receive = next(s for s in nodes if s.name == "recv F 0" and "actual" in s.track).arguments
    assert receive.items() >= {"bytes": 2048, "shapes": "uint8[2048]", "waited": 0.25}.items()


def test_it_opens_on_each_stage_predicted_beside_actual(trace):
    assert first_view(trace) == [
        "step, predicted",
        "step, actual",
        "stage 0 on device 0, predicted",
        "stage 0 on device 0, actual",
        "stage 1 on device 2, predicted",
        "stage 1 on device 2, actual",
        "critical path",
        *(f"device {n}" for n in range(4)),
    ]
    passes = on(trace, "stage 1 on device 2, actual", "stage")
    assert [s.name for s in passes] == [f"{p}{n}" for p in "FB" for n in range(4)]
    assert [(s.start, s.end) for s in passes[:2]] == [(ns(8.5), ns(16.5)), (ns(16.5), ns(24.5))]


def test_the_steps_of_several_comparisons_share_their_tracks(traced, trace):
    both = piper.compare(*BOTH.values())
    assert first_view(traced([both, both])) == first_view(trace)
    labels = [name.split(", ")[1] for name in first_view(traced({"a": both, "b": both}))[:12]]
    assert labels == ["a predicted", "a actual"] * 3 + ["b predicted", "b actual"] * 3


SLOW_LINKS = Roofline(Cluster.h100(within=Connection(1e6, 1e-3)))
STRATEGIES = {
    "no pipeline": lambda: simulated(dp=2),
    "zero bubble": lambda: simulated(pp=2, schedule="zero_bubble"),
    "interleaved": lambda: simulated(pp=2, schedule="interleaved"),
    "a V": lambda: simulated(pp=2, schedule="zero_bubble_v"),
    "pairs": lambda: simulated(pp=2, schedule="dualpipe_v"),
    "ZeRO-3": lambda: simulated(pp=2, dp=2, zero=3, costs=SLOW_LINKS),
    "gathers between regions": lambda: simulated(
        stream(where(KIND=["all_gather", "compute"]), "one"), dp=2, zero=3, costs=SLOW_LINKS
    ),
    "offload": lambda: simulated(strategies.pipe_offload(), pp=2, costs=Roofline(Cluster.h100())),
    "two streams": lambda: simulated(stream(where(LAYER=[1, 2, 5], KIND="compute"), "side"), pp=2),
    "a stream for BW": lambda: simulated(
        stream(where(PASS="BW"), "side", sms=32),
        stream(where(PASS=["F", "BI"]), "main", sms=100),
        pp=2,
        schedule="zero_bubble",
    ),
}


@pytest.mark.parametrize("name", STRATEGIES)
def test_regions_lie_in_their_pass_and_the_figures_agree(traced, name):
    timeline = STRATEGIES[name]()
    trace = traced(timeline)
    devices = {s.arguments["device"] for s in trace.of("node")}
    assert Counter(
        (s.arguments["device"], s.arguments["node"], s.start, s.end) for s in trace.of("node")
    ) == Counter(
        (d, e.node, ns(e.start), ns(e.end)) for d in devices for e in timeline.events_on(d)
    )
    regions = defaultdict(list)
    for region in (s for s in trace.of("node") if s.arguments["KIND"] == "compute"):
        tags = region.arguments
        regions[tags["device"], tags.get("PP"), f"{tags['PASS']}{tags['MB']}"].append(region)
    stages = [s for s in trace.of("stage") if s.name != "update"]
    assert len(stages) == len(regions)
    for each in stages:
        members = regions[each.arguments["device"], each.arguments.get("PP"), each.name]
        assert (each.start, each.end) == (members[0].start, members[-1].end)
        assert {s.parent.name for s in members} == {each.name}
        assert len({id(s.parent) for s in members}) == len({s.track for s in members})
        assert {s.colour for s in members} == {each.colour}
        busy = sum(s.end - s.start for s in members) / 1e9
        assert each.arguments["computing (s)"] == pytest.approx(busy, abs=1e-8)
    [step] = trace.of("step")
    uses = {key: value for key, value in step.arguments.items() if key.startswith("mean device")}
    assert sum(uses.values()) == pytest.approx(timeline.step_time)
    for category in ("wait", "idle"):
        mean = sum(s.end - s.start for s in trace.of(category)) / len(devices) / 1e9
        assert mean == pytest.approx(sum(timeline.idle.values()), abs=1e-7)


def test_the_passes_of_a_pair_overlap_and_a_second_stage_is_darker(traced):
    passes = on(traced(STRATEGIES["pairs"]()), "stages 1, 2 on device 1, predicted", "stage")
    overlapping = [{a.name[0], b.name[0]} for a, b in pairwise(passes) if b.start < a.end]
    assert overlapping and all(pair == {"F", "B"} for pair in overlapping)
    forward = {s.arguments["PP"]: hue_and_lightness(s.colour) for s in passes if s.name == "F0"}
    assert forward[1][1] > forward[2][1] + 8


def test_a_pass_ends_where_its_stream_turns_to_another(traced):
    forward = [where(PASS="F", LAYER=layer, MB=n) for layer in range(2) for n in range(2)]
    by_layer = order(*forward, where(PASS="B"))
    trace = traced(simulated(split(2), by_layer, layers=2))
    for category in ("stage", "pass"):
        assert [(s.name, s.end) for s in trace.of(category)[:4]] == [
            (f"F{n % 2}", ns(n + 1)) for n in range(4)
        ]


def test_a_pass_does_not_hide_a_long_wait(traced):
    trace = traced(simulated(dp=2, zero=3, microbatches=1, costs=SLOW_LINKS))
    regions = [s for s in trace.of("node") if s.parent and s.parent.name == "F0"]
    stalls = [(s.name, s.start, s.end) for s in trace.of("stall") if s.parent.name == "F0"]
    assert len(stalls) == 7
    assert stalls == [("all-gather", one.end, other.start) for one, other in pairwise(regions)]


def test_the_update_does_not_span_a_long_wait():
    update = PLAN.graph.select(where(KIND="update"))[0]
    spans = [Span(update, COMPUTE, start, start + 1) for start in (0, 1.5, 9)]
    runs = in_passes(spans, DeviceStages([update]), {}, longest_pause=1)
    assert [(run.start, run.end) for run in across_lanes(runs, 1)] == [(0, 2.5), (9, 10)]


def test_communication_on_a_stream_that_computes_lies_in_the_pass(traced):
    trace = traced(STRATEGIES["gathers between regions"]())
    gathers = [s for s in trace.of("node") if s.arguments["KIND"] == "all_gather"]
    assert any(s.parent for s in gathers) and trace.tracks.count("one, predicted") == 1


def test_one_wait_is_one_slice(traced):
    """Stage 0 waits for three passes each way, and for the six transfers around them."""
    trace = traced(simulated(layers=4, pp=4, microbatches=1))
    [wait] = [s for s in trace.of("wait") if s.group == "device 0"]
    assert (wait.name, wait.start, wait.end) == ("other devices + transfer", ns(1), ns(11.5))
    seconds = {"waiting for other devices (s)": 9, "waiting for transfer (s)": 1.5}
    assert wait.arguments.items() >= seconds.items()


def test_passes_have_the_hues_of_the_chart(traced):
    trace = traced([STRATEGIES["zero bubble"](), STRATEGIES["no pipeline"]()])
    ids = {s.arguments["PASS"]: s.colour for s in trace.of("stage")}
    hues = {name: hue_and_lightness(ids[name])[0] for name in ("F", "B", "BI", "BW")}
    for name, hue in hues.items():
        assert hue == pytest.approx(colours.hue_and_lightness(palette.ACTIVITIES[name])[0], abs=5)
    assert all(abs(one - other) > 25 for one, other in combinations(hues.values(), 2))
    assert not re.search(r"\d", "".join(ids.values()))


def test_colours_are_worked_out_as_perfetto_does():
    """The first is what Perfetto's own `hash` returns, and the second is HSLuv's red."""
    assert [hue_and_lightness(name) for name in ("F", "colour oko")] == [(65, 76), (242, 78)]
    assert colours.hue_and_lightness("#ff0000") == pytest.approx((12.18, 53.24), abs=0.05)


def test_regions_are_named_by_their_tags(traced):
    graph = piper.synthetic(4).tag(where(LAYER=3), HEAD=0)
    graph = graph.tag(where(LAYER=1), EP=0).tag(where(LAYER=2), EP=1)

    def names(graph):
        trace = traced(piper.simulate(piper.compile(graph), Fixed(1, 1, 1)))
        return [s.name for s in trace.of("node")[:4]]

    assert names(graph) == ["L0", "L1 EP0", "L2 EP1", "L3 HEAD 0"]
    alike = graph.tag(where(LAYER=0), LOSS=0).tag(where(LAYER=1), LOSS=1)
    assert names(alike)[0] == "LAYER 0 LOSS 0"


def test_another_programs_kernels_are_grouped_until_they_pause_and_may_overlap(traced, tmp_path):
    times = [(0, 100), (100, 100), (190, 60), (251, 49), (900, 100)]
    kernel = {"ph": "X", "cat": "kernel", "name": "gemm", "tid": 7}
    events = [kernel | {"ts": start, "dur": duration} for start, duration in times]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    trace = traced(piper.Timeline.from_trace(tmp_path / "trace.json"))
    assert first_view(trace) == ["step, trace", "device 0, trace", "device 0"]
    for category in ("stage", "pass"):
        assert [(s.name, s.start, s.end) for s in trace.of(category)] == [
            ("F", 0, 300_000),
            ("F", 900_000, 1_000_000),
        ]
    kernels = trace.of("node")
    assert [(s.start / 1e3, (s.end - s.start) / 1e3) for s in kernels] == times
    assert [s.parent is not None for s in kernels] == [True, True, False, True, True]
    assert trace.of("stage")[0].arguments["computing (s)"] == pytest.approx(299e-6)


def test_the_manuals_queries(trace):
    page = (Path(__file__).parents[2] / "docs/perfetto.md").read_text()
    waits, passes, layers, kernels, counters = (
        query(trace, sql) for sql in re.findall(r"```sql\n(.*?)```", page, re.DOTALL)
    )
    actual = BOTH["actual"]
    waited = sum(ms for timeline, _, _, ms in waits if timeline == "actual")
    assert waited / 4e3 == pytest.approx(sum(actual.idle.values()))
    assert {("predicted", 1, "F", 4e3), ("actual", 1, "F", 8e3)} <= set(passes)
    assert (5, "F", 2e3, -0.5) in layers
    assert kernels[0] == ("gemm", 16, 16e3)
    assert ("device 3", "memory, actual", actual.peak_memory[3]) in counters


def test_an_arrow_leads_from_each_send_to_its_arrival(trace):
    assert len(trace.flows) == 2 * 2 * len(PLAN.graph.select(where(KIND="transfer")))
    for send, arrival in trace.flows.values():
        receive = arrival.parent
        assert receive.arguments["node"] == send.arguments["node"] and arrival.start == receive.end
        assert receive.arguments["timeline"] == send.arguments["timeline"]
        assert abs(send.arguments["device"] - receive.arguments["device"]) == 2


def test_kernels_lie_within_their_nodes(trace):
    kernels = trace.of("kernel")
    assert len(kernels) == len(BOTH["actual"].kernels)
    for each in kernels:
        region = each.parent
        assert region.start <= each.start < each.end <= region.end
        assert (region.category, region.parent.name) == ("node", "F0")
        assert each.end - each.start == {"gemm": ns(1), ODD: ns(0.5)}[each.name]


def test_counters(trace):
    assert trace.counters["device 3", "power (W), actual"] == [(0, 90), (ns(1), 303.5), (ns(2), 95)]
    for label, timeline in BOTH.items():
        for device, memory in timeline.memory.items():
            samples = trace.counters[f"device {device}", f"memory, {label}"]
            assert max(value for _, value in samples) == memory.peak
            for time, total in dict(zip(memory.times, memory.total, strict=True)).items():
                assert [value for at, value in samples if at <= ns(time)][-1] == total
    assert ("memory by category", "activations, actual") in trace.counters


@pytest.mark.parametrize("label", BOTH)
def test_the_critical_path_and_the_waits(trace, label):
    timeline = BOTH[label]
    path = [s for s in trace.of("critical") if s.track == f"critical path, {label}"]
    assert Counter((s.arguments["node"], s.start, s.end) for s in path) == Counter(
        (e.node, ns(e.start), ns(e.end)) for e in timeline.critical_path
    )
    idle = Counter()
    for each in (s for s in trace.of("idle") if s.track == f"cause, {label}"):
        idle[each.name.removeprefix("waiting for ").replace("-", "_")] += (
            each.end - each.start
        ) / 4e9
    assert idle == pytest.approx(timeline.idle)
    [step] = [s for s in trace.of("step") if s.track == f"step, {label}"]
    assert (step.name, step.end) == (headline(timeline), ns(timeline.step_time))
    first = timeline.findings[0]
    assert step.arguments["overview"] == timeline.findings.overview
    assert f"{step.arguments['finding 1']} {step.arguments['finding 1, to try']}" == str(first)
    assert step.arguments[f"mean device: {first.title} (s)"] == first.seconds


def test_identical_replicas_fold_and_a_slow_one_does_not(traced):
    plan = plan_of(dp=512)
    trace = traced(piper.simulate(plan, Fixed(1, 1, 1, 0.5)))
    assert {s.group for s in trace.of("node")} == {"devices 0..511", "devices 512..1023"}
    assert len(trace.flows) == 8 and len({s.track for s in trace.of("stage")}) == 2
    trace = traced(piper.simulate(plan, Roofline(Cluster.h100(device_speeds={700: 0.5}))))
    assert "device 700" in trace.tracks and len(trace.tracks) < 200
    assert first_view(trace)[1:3] == [
        "stage 0 on device 188, predicted",
        "stage 1 on device 700, predicted",
    ]
    routes = {(send.group, arrival.group) for send, arrival in trace.flows.values()}
    assert {("device 188", "device 700"), ("device 700", "device 188")} <= routes


def test_strategies_lie_side_by_side_and_steps_follow_one_another(traced):
    first, other = BOTH["actual"], piper.simulate(plan_of(pp=4, dp=1), Fixed(1, 1, 1))
    trace = traced({"two steps": [first, first], "PP4": other})
    steps = [(s.track, s.start, s.end) for s in trace.of("step")]
    assert first_view(trace)[:8] == [
        "step, two steps",
        "stage 0 on device 0, two steps",
        "stage 1 on device 2, two steps",
        "step, PP4",
        *(f"stage {n} on device {n}, PP4" for n in range(4)),
    ]
    once = ns(first.step_time)
    assert sorted(steps) == [
        ("step, PP4", 0, ns(other.step_time)),
        ("step, two steps", 0, once),
        ("step, two steps", once, 2 * once),
    ]
    assert len(trace.of("node")) == 2 * len(first.events) + len(other.events)
    assert all(len(ends) == 2 for ends in trace.flows.values())


def test_odd_names_stay_text(traced):
    trace = traced({ODD: piper.simulate(odd_plan(), Fixed(1, 1, 1))})
    assert f"compute, {ODD}" in trace.tracks and trace.of("node")[0].arguments[ODD] == ODD


def test_refusals(tmp_path):
    (tmp_path / "file").touch()
    for shown, name, message in [
        (PLAN, "a.pftrace", "Expected a timeline.*not Plan"),
        ({"a": []}, "a.pftrace", "an empty list"),
        (BOTH, "file/a.pftrace", "Cannot write"),
    ]:
        with pytest.raises(piper.PiperError, match=message):
            to_perfetto(shown, tmp_path / name)


def test_work_without_a_stage_is_part_of_the_nearest_stages_pass(traced):
    trace = traced(with_untagged_ends())
    for stage in (0, 1):
        passes = on(trace, f"stage {stage} on device {stage}, predicted", "stage")
        assert sorted(s.name for s in passes) == ["B0", "B1", "F0", "F1"]
        assert {s.arguments["PP"] for s in passes} == {stage}
