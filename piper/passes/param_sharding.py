"""Where each weight is needed, and how the strategy divides it there."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from piper.errors import StrategyError
from piper.ir.nodes import Devices
from piper.ir.regions import Region
from piper.ir.sharding import Cut, Cuts
from piper.ir.strategy import Replication, Sharding, StrategySpec
from piper.util import printing
from piper.util.source_info import blame


@dataclass
class Use:
    """Where one weight is needed."""

    meshes: set[Devices] = field(default_factory=set)
    regions: set[int] = field(default_factory=set)
    stages: set[object] = field(default_factory=set)
    replication: Replication = Replication()  # noqa: RUF009
    slices: int = 1
    """Among how many devices its experts are divided."""
    origin: str | None = None
    """Of the `shard` that divides them."""
    cut: Cut | None = None
    tensor: int = 1
    """How many neighbours do not sum its gradient: each has its own part of it, or all of it."""

    @property
    def parts(self) -> int:
        return self.slices * (self.tensor if self.cut else 1)


def uses_of(work: StrategySpec, cuts: Cuts) -> dict[str, Use]:
    """A weight that several `replicate`s reach takes the last of them."""
    uses: dict[str, Use] = defaultdict(Use)
    reached: dict[str, int] = {}
    tasks = zip(work.tasks, work.placed, strict=True)
    for region, stage, mesh, replication, sharding in dict.fromkeys(
        (task.region, task.tags.get("PP"), placement.mesh, replication, task.sharding)
        for task, (placement, replication) in tasks
    ):
        if len(mesh) % cuts.ways:
            with blame(cuts.origin):
                raise StrategyError(
                    f"Groups of {cuts.ways} do not fill {printing.devices(mesh)}.\n"
                    f"Place all the work on lists of {cuts.ways} devices, or of a multiple of that."
                )
        slices = _slices(sharding, work.regions[region], mesh[:: cuts.ways]) if sharding else 1
        for name in work.regions[region].weights:
            use = uses[name]
            use.origin = sharding.origin if sharding else use.origin
            if use.regions and use.slices != slices:
                users = (work.regions[at] for at in (*use.regions, region))
                with blame(use.origin):
                    if whole := next((each for each in users if not each.experts), None):
                        raise StrategyError(
                            f"{name} is also used whole, in the region that starts at {whole.source}, "
                            "so it cannot be divided.\nUse it in its experts alone, or use weight decay."
                        )
                    raise StrategyError(
                        f"{name} would be divided {use.slices} ways for some work and {slices} for "
                        "other.\nShard all the work that uses it alike, in every microbatch."
                    )
            use.slices, use.cut = slices, cuts.weights.get(name)
            if use.cut:
                use.origin, use.tensor = cuts.origin, cuts.ways
            elif name in work.regions[region].gradient_weights:
                # A whole weight in shared work, such as a bias, gets a term from every device.
                tensor = 1 if work.regions[region].shared else cuts.ways
                if reached.setdefault(name, tensor) != tensor:
                    with blame(cuts.origin):
                        raise StrategyError(
                            f"{name} is used both on values that are cut and on whole ones.\n"
                            "Leave whole the matrices before it."
                        )
                use.tensor = tensor
            elif name not in reached:
                use.tensor = cuts.ways
            use.meshes.add(mesh)
            use.regions.add(region)
            use.stages.add(stage)
            if replication and replication.serial > use.replication.serial:
                use.replication = replication
    return dict(uses)


def _slices(sharding: Sharding, region: Region, mesh: Devices) -> int:
    ways = sharding.ways or len(mesh)
    with blame(sharding.origin):
        if len(mesh) % ways:
            raise StrategyError(
                f"ways={ways} does not divide the {printing.count(len(mesh), 'replica')} on "
                f"{printing.devices(mesh)}.\nChoose a divisor of {len(mesh)}, or place the experts "
                "on more devices."
            )
        if region.experts % ways:
            module = region.weights[0].rpartition(".")[0] or region.weights[0]
            raise StrategyError(
                f"The {region.experts} experts of {module} do not divide among {ways} devices.\n"
                f"Give ways={math.gcd(region.experts, len(mesh))}, or another common divisor of "
                f"{region.experts} and {len(mesh)}."
            )
    return ways
