"""Has the workers time their kernels and links."""

from collections.abc import Callable
from typing import Any

from piper.costs import Measured
from piper.costs.measured import Line
from piper.plan import Plan
from piper.profiling.calibration import fit_line, measured_costs
from piper.progress import announced, working
from piper.runtime.devices.base import Channel
from piper.runtime.workers import START_UP_SECONDS, Workers
from piper.timeline import Timeline


@announced("calibrating")
def calibrate(plan: Plan, workers: Workers, step: Callable[[], Timeline], steps: int) -> Measured:
    workers.ask(dict.fromkeys(plan.devices, ("snapshot", ())), START_UP_SECONDS)
    timelines = []
    try:
        for number in range(1, steps + 3):
            with working(f"step {number} of {steps + 2}"):
                timelines.append(step())
    finally:
        if workers.alive:
            workers.tell(dict.fromkeys(plan.devices, ("restore", ())), START_UP_SECONDS)
    first = plan.devices[0]
    hardware = workers.ask({first: ("hardware", ())})[first]
    handovers = workers.ask(dict.fromkeys(plan.devices, ("time_handovers", ())))[first]
    return measured_costs(plan, hardware, timelines[2:], lines(workers), handovers)


@announced("timing the links")
def lines(workers: Workers) -> dict[str, Line]:
    """Between the first two workers."""
    if len(pair := workers.devices[:2]) < 2:
        return {}
    there, back = (Channel("calibration", ends, True) for ends in (pair, pair[::-1]))
    found = {}
    for kind in ("transfer", "all_reduce", "all_gather", "reduce_scatter", "all_to_all"):
        used = [there, back] if kind == "transfer" else [Channel("calibration", pair, False)]
        workers.connect(used)

        def time(*size: Any, what: Any = (used, kind)) -> Any:
            return workers.ask(dict.fromkeys(pair, ("time_link", (*what, *size))))[pair[0]]

        found[kind] = fit_line(time, directed=kind == "transfer")
    return found
