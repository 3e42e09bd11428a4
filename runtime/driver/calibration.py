"""Has the workers time their kernels and links."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from piper.costs import Measured
from piper.costs.measured import LinearFit
from piper.frontends.captured.batches import Batch
from piper.plan import Plan
from piper.profiling.calibration import Links, fit_line, measured_costs
from piper.runtime.control.pool import START_UP_SECONDS, WorkerPool
from piper.runtime.devices.base import ProcessGroupKey
from piper.timelines.timeline import Timeline
from piper.util.progress import announced, working


@announced("calibrating")
def calibrate(
    plan: Plan, workers: WorkerPool, example: Batch, step: Callable[[Batch], Timeline], steps: int
) -> Measured:
    if workers.ranks.size > 1:
        example = example.holding(workers.from_first("calibrate", lambda: example.tree.leaves))
    workers.ask(dict.fromkeys(plan.devices, ("snapshot", ())), START_UP_SECONDS)
    timelines = []
    try:
        for number in range(1, steps + 3):
            with working(f"step {number} of {steps + 2}"):
                timelines.append(step(example))
    finally:
        if workers.alive:
            workers.tell(dict.fromkeys(plan.devices, ("restore", ())), START_UP_SECONDS)
    first = plan.devices[0]
    hardware = workers.ask({first: ("hardware", ())})[first]
    handovers = workers.ask(dict.fromkeys(plan.devices, ("time_handovers", ())))[first]
    return measured_costs(plan, hardware, timelines[2:], _links(workers), handovers)


@announced("timing the links")
def _links(workers: WorkerPool) -> Links:
    """Times one pair of workers on the same host, and one pair on different hosts."""
    by_host = defaultdict(list)
    for device, host in sorted(workers.ask(dict.fromkeys(workers.devices, ("host", ()))).items()):
        by_host[host].append(device)
    hosts = tuple(map(tuple, by_host.values()))
    between = _lines(workers, (hosts[0][0], hosts[1][0])) if len(hosts) > 1 else {}
    neighbours = next((devices[:2] for devices in hosts if len(devices) > 1), None)
    return Links(_lines(workers, neighbours) if neighbours else between, between, hosts)


def _lines(workers: WorkerPool, pair: tuple[int, ...]) -> dict[str, LinearFit]:
    there, back = (ProcessGroupKey("calibration", ends, True) for ends in (pair, pair[::-1]))
    together = ProcessGroupKey("calibration", pair, False)
    workers.connect([there, back, together])
    found = {}
    for kind in ("transfer", "all_reduce", "all_gather", "reduce_scatter", "all_to_all"):
        used = [there, back] if kind == "transfer" else [together]

        def time(*size: Any, what: Any = (used, kind)) -> Any:
            return workers.ask(dict.fromkeys(pair, ("time_link", (*what, *size))))[pair[0]]

        found[kind] = fit_line(time, directed=kind == "transfer")
    workers.disconnect([there, back, together])
    return found
