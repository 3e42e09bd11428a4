"""Traces of torch.profiler that are old, incomplete or of other accelerators. Nothing goes unsaid."""

import json

import pytest

import piper
from piper import Timeline

pytestmark = pytest.mark.filterwarnings("error:.*json.*")


def span(cat, name, ts, dur, tid=1, pid=500, **args):
    return {"ph": "X", "cat": cat, "name": name, "ts": ts, "dur": dur, "pid": pid, "tid": tid} | {
        "args": args
    }


def launched(name, launch, start, cat="kernel", runtime="cuda_runtime", device=0):
    """A launch, and its kernel of 10 microseconds."""
    return [
        span(runtime, "cudaLaunchKernel", launch, 1, correlation=launch),
        span(cat, name, start, 10, 7, device, correlation=launch, device=device, stream=7),
    ]


def step(number, at):
    return [
        span("user_annotation", f"ProfilerStep#{number}", at, 100),
        span("cpu_op", "aten::mm", at + 1, 5),
        *launched(f"gemm {number}", at + 2, at + 150),
    ]


@pytest.fixture
def write(tmp_path):
    def write(events, name="trace.json", rank=None):
        ranked = {} if rank is None else {"distributedInfo": {"rank": rank}}
        (tmp_path / name).write_text(json.dumps({"traceEvents": events} | ranked))
        return tmp_path / name

    return write


def activities(timeline):
    return {e.name: e.tags.get("PASS", e.tags["KIND"]) for e in timeline.events}


@pytest.mark.parametrize("categories", ["Operator Kernel Runtime", "cpu_op kernel cuda_runtime"])
def test_backward_kernels_of_an_engine_that_left_no_event(write, categories):
    operator, *on_gpu = categories.split()
    on_host = [
        ("ForwardBackward", 1, 0, 90, {}),
        ("aten::mm", 1, 1, 8, {"Fwd thread id": 0, "Sequence number": 3}),
        ("MmBackward", 2, 10, 8, {}),
        ("aten::add_", 2, 20, 8, {}),
        ("torch::autograd::AccumulateGrad", 2, 30, 8, {}),
        ("MyFunction", 3, 40, 8, {"Fwd thread id": 1, "Sequence number": 2}),
        ("aten::relu", 1, 50, 8, {}),
        ("Optimizer.step#SGD.step", 1, 100, 8, {}),
    ]
    events = [span(operator, name, ts, dur, tid, **args) for name, tid, ts, dur, args in on_host]
    for name, _, ts, _, _ in on_host[1:]:
        events += launched(name, ts + 1, ts + 500, *on_gpu)
    passes = activities(Timeline.from_trace(write(events)))
    assert list(passes.values()) == ["F", "B", "B", "B", "B", "F", "update"]


def test_a_real_trace_has_its_passes_with_or_without_the_engines_events(tmp_path, write):
    import torch

    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
    profile.export_chrome_trace(str(tmp_path / "new.json"))
    assert set(activities(Timeline.from_trace(tmp_path / "new.json")).values()) == {
        "F",
        "B",
        "update",
    }
    events = json.loads((tmp_path / "new.json").read_text())["traceEvents"]
    old = activities(Timeline.from_trace(write([e for e in events if "engine" not in e["name"]])))
    assert (old["aten::linear"], old["AddmmBackward0"], old["aten::add_"]) == ("F", "B", "update")


def test_other_accelerators_name_their_launches_and_copies_alike(write):
    events = [
        *step(1, 0),
        *launched("Memcpy H2D", 10, 170, "mlu_memcpy", "mlu_runtime"),
        *launched("allreduce", 20, 190, "collective_comm", "xpu_runtime"),
        span("mlu_user_annotation", "forward", 150, 50, 7, 0),
    ]
    wanted = {"gemm 1": "F", "Memcpy H2D": "copy", "allreduce": "all_reduce"}
    assert activities(Timeline.from_trace(write(events))) == wanted


def test_an_unknown_category_is_the_devices_work_unless_there_are_kernels(write):
    events = [span("cpu_op", "aten::mm", 0, 9), *launched("pe", 2, 20, "new_events", "new_runtime")]
    with pytest.warns(match=r"\(1 event\): the category new_events is unknown, and is read as"):
        assert activities(Timeline.from_trace(write(events))) == {"pe": "F"}
    with pytest.warns(match="the category new_events is unknown, and is left out"):
        timeline = Timeline.from_trace(write([*events, *launched("gemm", 4, 40)]))
    assert activities(timeline) == {"gemm": "F"}


def test_a_kernel_without_a_launch_follows_the_one_before_it(write):
    lone = [span("kernel", name, ts, 5, 7, 0) for name, ts in [("earlier", 50), ("lone", 165)]]
    path = write([*step(1, 0), *step(2, 100), *lone])
    with pytest.warns(match=r"\(1 event\): some kernels have no record of their launch"):
        assert list(activities(Timeline.from_trace(path, 1))) == ["gemm 1", "lone"]
    assert list(activities(Timeline.from_trace(path, 2))) == ["gemm 2"]


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (launched("lost", 9, 170)[:1], "some launches have no kernel"),
        (launched("after the mark", 120, 170), "launched in no step"),
        (launched("before the mark", -5, 0, device=3), "device 3 has no work in step 1"),
        ([launched("k", 9, 0)[0], span("kernel", "k", 0, 0, correlation=9)], "could not time"),
        ([span("kernel", "k", 170, 0) | {"ph": "B"}], "have no duration"),
        ([span("hpu_op", "launch", 3, 1)], "category hpu_op is unknown"),
    ],
)
def test_what_is_missing_or_left_out_is_warned_of(write, more, said):
    with pytest.warns(match=f"trace.json.*{said}"):
        assert list(activities(Timeline.from_trace(write([*step(1, 0), *more])))) == ["gemm 1"]


def test_a_trace_of_only_the_host_or_only_the_gpu_says_so(write):
    with pytest.warns(match="shows the host's operators and not the device"):
        assert list(activities(Timeline.from_trace(write(step(1, 0)[:-1])))) == ["aten::mm"]
    with pytest.warns(match="all compute is F"):
        Timeline.from_trace(write(launched("gemm", 0, 5)))


def test_several_gpus_in_one_file(write):
    two = [*step(1, 0), *launched("a", 9, 150, device=3), *launched("b", 11, 160, device=3)]
    assert Timeline.from_trace(write(two, rank=5)).devices == (0, 3)
    assert Timeline.from_trace([write(two), write(two, "b.json")]).devices == (0, 1, 2, 3)
    ranks = [write(two, f"{rank}.json", rank) for rank in (4, 5)]
    with pytest.warns(match=r"\(2 events\): its work on GPU 0 is left out") as said:
        timeline = Timeline.from_trace(ranks)
    assert (
        len(said) == 1 and timeline.devices == (4, 5) and list(activities(timeline)) == ["a", "b"]
    )


def test_a_folder_of_iterations_gives_the_last(write, tmp_path):
    for number in (90, 100):
        (tmp_path / f"iteration_{number}").mkdir()
        write(step(number, 0), f"iteration_{number}/rank0_trace.json")
    with pytest.warns(match="only the last is read: iteration_100"):
        assert "step 100" in repr(Timeline.from_trace(tmp_path))


def test_no_file_and_no_process_is_merged_or_dropped(write):
    marked, unmarked = write(step(1, 0)), write(step(1, 0)[1:], "unmarked.json")
    for paths, message in [
        ([marked, unmarked], r"no step in common.*\[\] of .*unmarked.json"),
        ([marked, marked], "given twice"),
        (write([*step(1, 0), span("cpu_op", "mm", 0, 1, pid=9)], "merged.json"), "2 processes"),
    ]:
        with pytest.raises(piper.PiperError, match=message):
            Timeline.from_trace(paths)


def test_operators_from_before_the_clocks_zero_are_kept(write):
    events = [span("cpu_op", "aten::mm", -30, 10), span("cpu_op", "aten::add", 5, 10)]
    assert list(activities(Timeline.from_trace(write(events)))) == ["aten::mm", "aten::add"]
