"""Timelines that travel: Piper's own, and other programs' traces in the shape that Kineto writes."""

import gzip
import json
from pathlib import Path

import pytest

import piper
from piper import Timeline
from piper.costs import Cluster, Roofline
from piper.viz import chart, to_perfetto
from support.perfetto import read
from support.timelines import odd_plan, plan_of, recorded


@pytest.mark.parametrize("name", ["step.json", "step.json.gz"])
def test_a_saved_timeline_tells_all_that_it_did(tmp_path, name):
    paired = plan_of(schedule="dualpipe_v", dp=16, microbatches=6)
    for timeline in (recorded(odd_plan()), piper.simulate(paired, Roofline(Cluster.h100()))):
        loaded = Timeline.load(timeline.save(tmp_path / name))
        for part in (
            "events",
            "kernels",
            "idle",
            "critical_path",
            "communication",
            "mfu",
            "peak_memory",
        ):
            assert getattr(loaded, part) == getattr(timeline, part)
        assert chart(loaded)._repr_html_() == chart(timeline)._repr_html_()  # the trace is in it
        replayed = piper.compare(timeline, loaded).replay()
        assert replayed.step_time == piper.compare(timeline, timeline).replay().step_time


def test_version_1_opens():
    timeline = Timeline.load(Path(__file__).with_name("timeline_v1.json"))
    assert (timeline.step_time, timeline.devices, len(timeline.kernels)) == (9, (0, 1), 4)
    assert timeline.idle == {"other devices": 4, "transfer": 1} and timeline.critical_path
    assert {(event.held, event.held_behind) for event in timeline.events} == {(0, None)}


def test_version_1_is_saved_again_as_version_2_with_nothing_lost(tmp_path):
    path = Path(__file__).with_name("timeline_v1.json")
    old = json.loads(path.read_text())
    new = json.loads(Timeline.load(path).save(tmp_path / "step.json").read_text())
    assert (old["version"], new["version"]) == (1, 2)
    gaps = [[*gap, "", None] for gap in old["gaps"]]
    assert new == old | {"version": 2, "holds": [], "bounds": [], "gaps": gaps}


def test_a_damaged_timeline_is_refused(tmp_path):
    text = (path := recorded(plan_of()).save(tmp_path / "step.json")).read_text()
    for damaged, message in [
        (text[:999], "cut short"),
        (text.replace('"version":2', '"version":3'), "format version 3"),
        (text.replace('"start":[0.0', '"start":[NaN'), "damaged.*runs from nan"),
        (text.replace('"path":[', '"path":[[0,"absent"],'), "damaged"),
        (text.replace('"lanes":[0', '"lanes":[99'), "damaged"),
        (text.replace('"KIND":"transfer"', '"KIND":"post"'), "no kind of work"),
        ("[]", "not in the format"),
        ('{"traceEvents": []}', "from_trace"),
    ]:
        path.write_text(damaged)
        with pytest.raises(piper.PiperError, match=message):
            Timeline.load(path)


def span(cat, name, ts, dur, tid=1, **args):
    return {
        "ph": "X",
        "cat": cat,
        "name": name,
        "ts": ts,
        "dur": dur,
        "pid": 0,
        "tid": tid,
        "args": args,
    }


def a_step(number, at):
    """In microseconds: compute for 0..30, 40..80 and 100..110, and an all-to-all for 20..45."""
    work = [
        ("kernel", "gemm", 1, 0, 30, 7),
        ("kernel", "beside it", 2, 10, 10, 8),
        ("kernel", "ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t", 4, 20, 25, 9),
        ("kernel", "gemm backward", 6, 40, 40, 7),
        ("kernel", "ncclDevKernel_AllReduce_Sum_f32", 8, 80, 10, 9),
        ("gpu_memcpy", "Memcpy DtoH (Device -> Pageable)", 9, 90, 4, 7),
        ("kernel", "adam", 11, 100, 10, 7),
    ]
    events = [
        span("user_annotation", f"ProfilerStep#{number}", at - 100, 50),  # the GPU runs far behind
        span("user_annotation", "nccl:all_to_all", at - 96.5, 1),
        span("cpu_op", "autograd::engine::evaluate_function: MmBackward0", at - 94.5, 1, tid=2),
        span("user_annotation", "Optimizer.step#Adam.step", at - 89.5, 1),
        {"ph": "M", "name": "process_name"},
    ]
    for cat, name, launch, start, duration, stream in work:
        ids = {"correlation": at + launch}
        events.append(span("cuda_runtime", "cudaLaunchKernel", at - 100 + launch, 0.1, **ids))
        events.append(span(cat, name, at + start, duration, stream, stream=stream, device=0, **ids))
    return events


def write(path, rank=0, events=None, base=0):
    events = [*a_step(3, 1000), *a_step(4, 2000)] if events is None else events
    trace = {"distributedInfo": {"rank": rank}, "baseTimeNanoseconds": base, "traceEvents": events}
    path.write_bytes((gzip.compress if path.suffix == ".gz" else bytes)(json.dumps(trace).encode()))
    return path


def test_a_trace_gives_idle_and_overlap_figures(tmp_path):
    timeline = Timeline.from_trace(write(tmp_path / "rank.json"))
    assert "step 4" in repr(timeline) and timeline.step_time == pytest.approx(110e-6)
    assert timeline.bubble == pytest.approx(1 - 70 / 110)
    wanted = {"all_to_all": 10e-6, "all_reduce": 10e-6, "copy": 4e-6, "overhead": 6e-6}
    assert timeline.idle == pytest.approx(wanted)
    assert timeline.communication["all_to_all"] == pytest.approx((10e-6, 15e-6))
    passes = {e.name: e.tags.get("PASS", e.tags["KIND"]) for e in timeline.events}
    assert (passes["gemm"], passes["gemm backward"], passes["adam"]) == ("F", "B", "update")
    assert Timeline.load(timeline.save(tmp_path / "own.json")).events == timeline.events
    with pytest.raises(piper.PiperError, match="does not know its plan"):
        _ = timeline.critical_path


def test_ranks_share_a_clock_and_stand_beside_a_prediction(tmp_path):
    (
        write(tmp_path / "a.json.gz", rank=5, base=10**18 + 7000),
        write(tmp_path / "b.json", 2, base=10**18),
    )
    theirs = Timeline.from_trace(tmp_path, step=3)
    starts = {e.device: e.start for e in theirs.events if e.name == "gemm"}
    assert starts == pytest.approx({2: 0, 5: 7e-6})
    both = piper.compare(piper.simulate(plan_of(), Roofline(Cluster.a100())), theirs)
    assert both.exposed["all_reduce"].actual == pytest.approx(10e-6) and not both.by_node
    assert "all_to_all" in str(both) and "device 5" in both._repr_html_()
    slices = read(to_perfetto(both, tmp_path / "both.pftrace").read_bytes()).of("node")
    assert sum(each.track == "stream 7, actual" for each in slices) == 8
    with pytest.raises(piper.PiperError, match="no plan to simulate"):
        both.replay()


def test_a_profiler_that_repeats_and_ends_in_a_stub(tmp_path):
    stub = [span("user_annotation", "ProfilerStep#8", 5000, 9), span("kernel", "last", 5001, 1)]
    for rank in (0, 1):
        write(tmp_path / f"{rank}.a.json", rank)
        write(tmp_path / f"{rank}.b.json", rank, [*a_step(7, 4000), *stub])
    for step, wanted in [(None, "step 7: 110 us on 2"), (3, "step 3: 110 us on 2"), (8, "1 us")]:
        assert wanted in repr(Timeline.from_trace(tmp_path, step))


def test_a_trace_without_a_gpu_has_the_outermost_operators(tmp_path):
    events = [
        span("cpu_op", "aten::linear", 0, 10),
        span("cpu_op", "aten::mm", 1, 8),
        span("cpu_op", "c10d::allreduce_", 10, 1),
        span("user_annotation", "gloo:all_reduce", 11, 9, tid=2),
    ]
    timeline = Timeline.from_trace([write(tmp_path / "cpu.json", events=events)])
    assert [each.name for each in timeline.events] == ["aten::linear", "gloo:all_reduce"]
    assert timeline.idle == pytest.approx({"all_reduce": 9e-6, "overhead": 1e-6})


def test_what_is_no_trace_is_refused(tmp_path):
    good, bad = write(tmp_path / "good.json.gz"), tmp_path / "bad.json"
    for data, message in [
        (good.read_bytes()[:200], "cut short"),
        (gzip.decompress(good.read_bytes())[:200], "cut short"),
        (b"", "empty"),
        (b"\x89PNG\r\n", "not JSON"),
        (b'{"cells": []}', "no traceEvents"),
        (b'{"traceEvents": [{"ph": "X", "name": "paint", "ts": 0, "dur": 1}]}', "another profiler"),
        (b'{"traceEvents": [{"ph": "X", "cat": "kernel", "name": "k", "ts": 0}]}', "damaged.*dur"),
        (b'{"traceEvents": [1]}', "damaged"),
        (b'{"format": "piper timeline"}', "Timeline.load"),
    ]:
        bad.write_bytes(data)
        with pytest.raises(piper.PiperError, match=f"(?s)bad.json.*{message}"):
            Timeline.from_trace([good, bad])
    for paths, step, message in [
        ([good, good], None, "both of rank 0"),
        (good, 9, "no step 9.*3, 4"),
        ([good, write(tmp_path / "c.json", 1, a_step(8, 0))], None, "no step in common"),
        ([good, write(tmp_path / "d.json", 1, base=10**12)], None, "different runs"),
        ([], None, "no file"),
        (tmp_path / "absent.json", None, "No such file"),
        (3, None, "takes paths"),
    ]:
        with pytest.raises(piper.PiperError, match=message):
            Timeline.from_trace(paths, step)
