"""`run.calibrate`: has the workers time their kernels and links."""

import functools
from collections import defaultdict
from collections.abc import Callable

from piper.costs import Measured
from piper.costs.measured import WITHIN_HOST, LinearFit
from piper.frontends.captured.batches import Batch
from piper.graph import ir_of
from piper.ir.offloading import OFFLOAD_KINDS
from piper.plan import Plan
from piper.profiling.calibration import Links, MessageTimes, fit_line, measured_costs
from piper.runtime.control.pool import START_UP_SECONDS, WorkerPool
from piper.runtime.control.requests import Request, WorkerInterface
from piper.runtime.devices.base import ProcessGroupKey
from piper.runtime.driver.step import splitter_of
from piper.timelines.timeline import Timeline
from piper.util.progress import announced, working

_WARM_UP_STEPS = 2


@announced("calibrating")
def calibrate(
    plan: Plan, workers: WorkerPool, example: Batch, step: Callable[[Batch], Timeline], steps: int
) -> Measured:
    """Fits costs to so many profiled steps on `example`, and then restores the workers' state."""
    if workers.ranks.size > 1:
        example = example.holding(workers.broadcast("calibrate", lambda: example.tree.leaves))
    example = splitter_of(ir_of(plan.graph)).full_example(example)
    workers.ask(dict.fromkeys(plan.devices, Request(WorkerInterface.snapshot)), START_UP_SECONDS)
    timelines, total = [], _WARM_UP_STEPS + steps
    try:
        for number in range(1, total + 1):
            with working(f"step {number} of {total}"):
                timelines.append(step(example))
    finally:
        if workers.alive:
            restore = Request(WorkerInterface.restore)
            workers.ask_local(dict.fromkeys(plan.devices, restore), START_UP_SECONDS)
    first = plan.devices[0]
    hardware = workers.ask({first: Request(WorkerInterface.hardware)})[first]
    handovers = workers.ask(dict.fromkeys(plan.devices, Request(WorkerInterface.time_handovers)))
    links = _time_links(workers)
    return measured_costs(plan, hardware, timelines[_WARM_UP_STEPS:], links, handovers[first])


@announced("timing the links")
def _time_links(workers: WorkerPool) -> Links:
    """Times one pair of workers on the same host, and one pair on different hosts."""
    by_host = defaultdict(list)
    for device, host in sorted(workers.ask_all(Request(WorkerInterface.host)).items()):
        by_host[host].append(device)
    hosts = tuple(map(tuple, by_host.values()))
    between = _time_pair(workers, (hosts[0][0], hosts[1][0])) if len(hosts) > 1 else {}
    neighbours = next((devices[:2] for devices in hosts if len(devices) > 1), None)
    within = _time_pair(workers, neighbours) if neighbours else between
    return Links(within, between, hosts, _time_host_copies(workers, hosts[0][0]))


def _time_host_copies(workers: WorkerPool, device: int) -> dict[str, LinearFit]:
    """Fits latency and bandwidth to copies from one device to its host, back, and within the host."""

    def time(kind: str, elements: int, repeats: int, together: bool) -> MessageTimes:
        request = Request(WorkerInterface.time_host_copy, kind, elements, repeats)
        return workers.ask({device: request})[device]

    kinds = (*OFFLOAD_KINDS, WITHIN_HOST)
    return {kind: fit_line(functools.partial(time, kind), directed=False) for kind in kinds}


def _time_pair(workers: WorkerPool, pair: tuple[int, ...]) -> dict[str, LinearFit]:
    """Fits latency and bandwidth to each kind of communication between two devices."""
    directions = [ProcessGroupKey("calibration", ends, True) for ends in (pair, pair[::-1])]
    collective = ProcessGroupKey("calibration", pair, False)

    def time(kind: str, elements: int, repeats: int, together: bool) -> MessageTimes:
        groups = directions if kind == "transfer" else [collective]
        request = Request(WorkerInterface.time_link, groups, kind, elements, repeats, together)
        return workers.ask(dict.fromkeys(pair, request))[pair[0]]

    workers.connect([*directions, collective])
    fits = {
        kind: fit_line(functools.partial(time, kind), directed=kind == "transfer")
        for kind in ("transfer", "all_reduce", "all_gather", "reduce_scatter", "all_to_all")
    }
    workers.disconnect([*directions, collective])
    return fits
