"""CUPTI's records in the shape that torch.profiler writes them, and NVML against a stand-in."""

import os
import sys
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pynvml
import pytest

from piper.ir.instructions import COMPUTE
from piper.profiling import kineto, load, nvml, xla
from piper.profiling.calibration import MessageTimes, _alone, fit_line
from piper.profiling.recording import Stamp
from piper.runtime.worker.profiler import Profiler, _tightened


def span(cat, name, ts, dur, tid=1, **args):
    return {"ph": "X", "cat": cat, "name": name, "ts": ts, "dur": dur, "tid": tid, "args": args}


TRACE = [
    span("user_annotation", "piper:F", 0, 100),
    span("user_annotation", "piper:held", 60, 10),
    span("user_annotation", "piper:sum", 100.5, 50),
    span("user_annotation", "nccl:all_reduce", 110, 20),
    span("gpu_user_annotation", "piper:F", 0, 900),
    span("cuda_runtime", "cudaLaunchKernel", 10, 2, correlation=1),
    span("cuda_runtime", "cudaLaunchKernel", 62, 2, correlation=2),
    span("cuda_driver", "cuLaunchKernel", 80, 2, tid=2, correlation=3),
    span("cuda_runtime", "cudaLaunchKernelExC", 115, 2, correlation=4),
    span("cuda_runtime", "cudaMemcpyAsync", 200, 2, correlation=5),
    span("kernel", "gemm", 120, 300, correlation=1),  # which runs while the host is in another node
    span("kernel", "all-to-all", 130, 10, correlation=2),
    span("kernel", "on another thread", 420, 80, correlation=3),
    span("kernel", "ncclDevKernel", 500, 50, correlation=4),
    span("gpu_memcpy", "outside any node", 600, 5, correlation=5),
    span("kernel", "with no launch", 700, 5, correlation=6),
    {"ph": "M", "name": "process_name"},
]


def test_a_kernel_belongs_to_the_node_that_launched_it():
    records = kineto.attribute_by_time(kineto.attribute(TRACE, "piper:", on_gpu=True), [])
    assert [(record.name, record.node) for record in records] == [
        ("gemm", "F"),
        ("all-to-all", "held"),
        ("on another thread", "F"),
        ("ncclDevKernel", "sum"),
    ]
    events = [Stamp("F", COMPUTE, 0.0, 1.0), Stamp("no kernel", COMPUTE, 1.0, 2.0)]
    assert _tightened(events, records) == [Stamp("F", COMPUTE, 120e-6, 500e-6), events[1]]


def test_a_kernel_of_a_cuda_graph_belongs_to_the_pass_that_the_gpu_was_running():
    records = kineto.attribute(TRACE, "piper:", on_gpu=True)
    passes = [
        Stamp("F", COMPUTE, 100e-6, 600e-6),
        Stamp("B", COMPUTE, 650e-6, 710e-6),
        Stamp("queued behind it", COMPUTE._replace(stream="weights"), 660e-6, 900e-6),
    ]
    nodes = {record.name: record.node for record in kineto.attribute_by_time(records, passes)}
    assert (nodes["with no launch"], nodes["all-to-all"]) == ("B", "held")


@pytest.mark.parametrize(
    ("kind", "uses_xla", "wanted"),
    [("cpu", True, [kineto, xla]), ("cpu", False, [kineto]), ("cuda", True, [kineto])],
)
def test_jaxs_profiler_runs_only_where_it_cannot_take_cupti(monkeypatch, kind, uses_xla, wanted):
    started = []
    for module in (kineto, xla):
        monkeypatch.setattr(
            module, "recording", lambda *_, m=module: nullcontext(started.append(m))
        )
    monkeypatch.setattr("piper.runtime.worker.profiler.MemoryTracker", lambda *_: None)
    device = SimpleNamespace(uuid=None, where=SimpleNamespace(type=kind))
    state = SimpleNamespace(trainers=[SimpleNamespace(uses_xla=uses_xla)])
    with Profiler(device, state).step({}, (), kernels=True):
        assert started == wanted


def test_workers_that_share_a_core_are_timed_as_if_they_did_not():
    events = [SimpleNamespace(start=start, end=end) for start, end in ((0, 4), (0, 2), (5, 6))]
    assert _alone(events, room=1) == pytest.approx([3, 1, 1])
    assert _alone(events, room=2) == pytest.approx([4, 2, 1])


def test_counters_are_read_from_the_gpu_with_that_uuid(monkeypatch):
    def unsupported(gpu):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    driver = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": {"GPU-abc": 7}.__getitem__,
        "nvmlDeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=gpu * 10),
        "nvmlDeviceGetMemoryInfo": unsupported,
        "nvmlDeviceGetPowerUsage": lambda gpu: 350_000,
        "nvmlDeviceGetClockInfo": lambda gpu, kind: 1980 if kind == pynvml.NVML_CLOCK_SM else 2619,
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    with nvml.Counters("abc").sampling() as samples:
        pass
    assert all(len(each) >= 2 for each in samples.values())
    assert {name: each[0][1] for name, each in samples.items()} == {
        "utilisation (%)": 70,
        "power (W)": 350,
        "SM clock (MHz)": 1980,
        "memory clock (MHz)": 2619,
    }


def test_with_no_such_gpu_or_no_driver_there_are_no_counters():
    with nvml.Counters("of no GPU").sampling() as samples:
        pass
    assert not samples


@pytest.mark.parametrize(("latency", "noise"), [(1e-4, 0.0), (1e-2, -2e-3)])
def test_a_links_bandwidth_is_not_lost_in_the_noise_of_its_latency(latency, noise):
    def time(elements, repeats, together):
        seconds = latency + 4 * elements * 4e-10 + noise * (elements > 2)
        return MessageTimes(seconds, seconds, 0.0)

    line = fit_line(time, directed=True)
    assert line.latency == pytest.approx(latency, rel=1e-3)
    assert line.seconds_per_byte == pytest.approx(4e-10, rel=0.2)


@pytest.mark.parametrize(("processes", "percent"), [(1, 0), (2, 70)])
def test_a_gpus_utilisation_is_another_programs_only_if_one_is_on_it(
    monkeypatch, processes, percent
):
    monkeypatch.setattr(nvml, "WINDOW_SECONDS", 0)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: 7)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda gpu: [0] * processes)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda _: SimpleNamespace(gpu=70))
    assert nvml.Counters("abc").others_utilisation() == percent


@pytest.mark.parametrize(
    ("cores", "own", "others", "gpus", "said"),
    [
        (4, 4, 0, {}, []),
        (4, 2, 2, {}, ["2.0 of 4 cores"]),
        (4, 3.5, 0.5, {}, []),
        (64, 4, 50, {0: 3}, []),
        (64, 4, 0, {0: 0, 1: 95}, ["95% of device 1's GPU"]),
    ],
    ids=["only workers", "crowded", "a little", "room to spare", "GPU"],
)
def test_a_machine_is_busy_if_others_take_what_the_workers_need(cores, own, others, gpus, said):
    """Two workers of two threads, with their one driver, take `own` cores for ten seconds."""

    def at(clock):
        by_core = dict.fromkeys(range(cores), clock * (own + others) / cores)
        return {
            device: load.CoreTimes(clock, by_core, dict.fromkeys((device, 9), clock * own / 3), 2)
            for device in (0, 1)
        }

    assert list(load.others_load([(0, 1)], at(5), at(15), gpus)) == said


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_workers_own_time_is_counted_as_its_own():
    before, start = load.core_times(1), time.process_time()
    while time.process_time() < start + 0.2:
        pass
    after, spent = load.core_times(1), time.process_time() - start
    own = after.by_process[os.getpid()] - before.by_process[os.getpid()]
    assert own == pytest.approx(spent, abs=0.03)
    assert sum(after.by_core.values()) - sum(before.by_core.values()) > own / 2
