"""The workers for the plan that `run.switch` is given."""

from piper.errors import LaunchError
from piper.plan import Plan
from piper.runtime.control.pool import WorkerPool
from piper.runtime.control.requests import Request, WorkerInterface
from piper.runtime.driver import consistency, preflight
from piper.util import printing


def workers_for(plan: Plan, old: WorkerPool) -> WorkerPool:
    """Returns `old`, or new workers if the plan needs a device that has none.

    It refuses a plan that cannot run.
    """
    old.run_on_all_ranks("switch", lambda: preflight.check(plan, old.kind, old.ranks, old.options))
    consistency.check_plans(plan, old.ranks)
    if old.ranks.size > 1 and plan.devices != old.devices:
        raise LaunchError(f"Under torchrun the plan must use {printing.devices(old.devices)}.")
    devices = sorted({*plan.devices, *old.devices})
    if len(devices) == len(old.devices):
        return old
    old.ask_all(Request(WorkerInterface.empty_cache))
    return WorkerPool(devices, old.kind, old.timeout, options=old.options)
