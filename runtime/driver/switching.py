"""What `run.switch` has to settle before it moves any state."""

from piper.errors import LaunchError
from piper.plan import Plan
from piper.runtime.control.pool import WorkerPool
from piper.runtime.driver import consistency, preflight
from piper.util import printing


def workers_for(plan: Plan, old: WorkerPool) -> WorkerPool:
    """`old`, or new workers if the plan needs a device that has none. It refuses a plan that cannot run."""
    old.together("switch", lambda: preflight.check(plan, old.kind, old.ranks, old.options))
    consistency.check_plans(plan, old.ranks)
    if old.ranks.size > 1 and plan.devices != old.devices:
        raise LaunchError(f"Under torchrun the plan must use {printing.devices(old.devices)}.")
    devices = sorted({*plan.devices, *old.devices})
    if len(devices) == len(old.devices):
        return old
    old.ask(dict.fromkeys(old.devices, ("empty_cache", ())))
    return WorkerPool(devices, old.kind, old.timeout, options=old.options)
