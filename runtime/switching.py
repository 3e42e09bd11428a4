"""What `run.switch` has to settle before it moves any state."""

from piper import printing
from piper.errors import LaunchError
from piper.plan import Plan
from piper.runtime import agreement, readiness
from piper.runtime.workers import Workers


def workers_for(plan: Plan, old: Workers) -> Workers:
    """`old`, or new workers if the plan needs a device that has none. It refuses a plan that cannot run."""
    old.together("switch", lambda: readiness.check(plan, old.kind, old.ranks, old.options))
    agreement.check_plans(plan, old.ranks)
    if old.ranks.size > 1 and plan.devices != old.devices:
        raise LaunchError(f"Under torchrun the plan must use {printing.devices(old.devices)}.")
    devices = sorted({*plan.devices, *old.devices})
    if len(devices) == len(old.devices):
        return old
    old.ask(dict.fromkeys(old.devices, ("empty_cache", ())))
    return Workers(devices, old.kind, old.timeout, options=old.options)
