"""Refuses placements that the directives allow one by one but that together make no plan."""

from piper.errors import StrategyError
from piper.ir.nodes import Devices
from piper.ir.strategy import StrategySpec
from piper.util import printing
from piper.util.limits import check_devices
from piper.util.source_info import blame


def check_placement(work: StrategySpec) -> None:
    origins: dict[Devices, str | None] = {}
    for task, (placement, replication) in zip(work.tasks, work.placed, strict=True):
        origins.setdefault(placement.mesh, placement.origin)
        if len(placement.mesh) > work.tensor and replication is None and task.sharding is None:
            what = f"the work tagged {task.tags}" if task.tags else "untagged work"
            with blame(placement.origin):
                raise StrategyError(
                    f"This puts {what} on {printing.devices(placement.mesh)}, but nothing says how "
                    "they share it.\nAdd replicate(where()) to give each its own part of the batch."
                )

    check_devices(sum(map(len, origins)))
    owners: dict[int, Devices] = {}
    first = next(iter(origins))
    for mesh, origin in origins.items():
        with blame(origin):
            if len(mesh) != len(first):
                raise StrategyError(
                    f"{list(mesh)} and {list(first)}, from {origins[first] or 'the default'}, differ "
                    "in length.\nEvery list needs one device for each replica."
                )
            for device in mesh:
                if (other := owners.setdefault(device, mesh)) != mesh:
                    raise StrategyError(
                        f"Device {device} is in {list(mesh)} and also in {list(other)}, from "
                        f"{origins[other] or 'the default'}.\n"
                        "Two lists must be the same, in the same order, or share no device."
                    )
