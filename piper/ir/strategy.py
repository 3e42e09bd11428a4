"""The editable part of a graph: each region's work on each microbatch, and what was said of it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal, TypeVar

from piper.errors import SelectionError
from piper.ir.nodes import Devices, Node, interned
from piper.ir.recomputation import Kept
from piper.ir.regions import Region
from piper.ir.selectors import Selector, TagIndex, check_selector, no_match
from piper.ir.tags import PASSES, Tags

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Placement:
    mesh: Devices
    stream: str
    """Carries the values that leave this work for other devices."""
    origin: str | None


@dataclass(frozen=True, slots=True)
class Replication:
    """What one `replicate` said."""

    zero: int = 0
    shard_ways: int | None = None
    bucket_bytes: int | None = None
    prefetch: int = 1
    keep_weights: bool | Literal["pass"] = False
    keep_gradients: bool = False
    reduce_stream: str = "reduce"
    gather_stream: str = "gather"
    serial: int = 0
    """Higher for one that was applied later."""
    origin: str | None = None

    @property
    def joinable(self) -> "Replication":
        """Equal for replications whose weights can share a bucket."""
        return replace(self, serial=0, origin=None)


@dataclass(frozen=True, slots=True)
class Sharding:
    """What one `shard` said."""

    ways: int | None
    stream: str
    capacity: float | None
    drop: bool
    origin: str | None

    def among(self, mesh: Devices, tensor: int) -> tuple[Devices, ...]:
        """Neighbouring replicas that hold all the experts between them."""
        return _among(mesh, tensor, self.ways)


@lru_cache(maxsize=1024)
def _among(mesh: Devices, tensor: int, ways: int | None) -> tuple[Devices, ...]:
    lists = across_replicas(mesh, tensor)
    return interned(tuple(group for own in lists for group in neighbours(own, ways or len(own))))


def across_replicas(mesh: Devices, tensor: int) -> list[Devices]:
    """For each place in a tensor-parallel group of `tensor` devices, those that have that place."""
    return [mesh[rank::tensor] for rank in range(tensor)]


@lru_cache(maxsize=1024)
def neighbours(devices: Devices, ways: int) -> tuple[Devices, ...]:
    """Groups of `ways`, each ascending, because a process group numbers its members so."""
    starts = range(0, len(devices), ways)
    return interned(tuple(tuple(sorted(devices[at : at + ways])) for at in starts))


@dataclass(frozen=True, slots=True)
class RegionInstance:
    """One region's forward and backward pass over one microbatch."""

    region: int
    microbatch: int
    tags: Tags
    placement: Placement | None = None
    replication: Replication | None = None
    sharding: Sharding | None = None
    tensor_stream: str = "tensor"
    split_backward: bool = False
    keeps: Kept | None = None


DEFAULT_PLACEMENT = Placement((0,), "transfer", None)


class StrategySpec:
    """The tasks of one step, microbatch by microbatch and within each in trace order."""

    def __init__(
        self, regions: tuple[Region, ...], tasks: Iterable[RegionInstance], tensor: int = 1
    ) -> None:
        self.tensor = tensor
        """How many neighbours in each list of devices make one replica."""
        self.regions = regions
        self.tasks = tuple(tasks)

    @property
    def microbatches(self) -> int:
        return len(self.tasks) // len(self.regions)

    def passes(self, task: RegionInstance) -> tuple[str, ...]:
        if not self.regions[task.region].has_backward:
            return ("F",)
        return ("F", "BI", "BW") if task.split_backward else ("F", "B")

    @cached_property
    def _slots(self) -> tuple[list[tuple[int, str]], TagIndex]:
        """Every pass that a task has or could have, so that a selector may name BI before it is."""
        slots = [
            (position, pass_)
            for position, task in enumerate(self.tasks)
            for pass_ in (PASSES if self.regions[task.region].has_backward else ("F",))
        ]
        tags = [{**self.tasks[at].tags, "PASS": pass_, "KIND": "compute"} for at, pass_ in slots]
        return slots, TagIndex(tags)

    @property
    def index(self) -> TagIndex:
        return self._slots[1]

    def find(self, selector: Selector) -> dict[int, set[str]]:
        """The passes that `selector` matches, by position of the task."""
        slots, index = self._slots
        found: dict[int, set[str]] = {}
        for slot in sorted(check_selector(selector)._find(index)):
            position, pass_ = slots[slot]
            found.setdefault(position, set()).add(pass_)
        return found

    def require(self, selector: Selector) -> dict[int, set[str]]:
        found = self.find(selector)
        if not found:
            raise no_match(selector, self.index)
        return found

    def require_whole(self, selector: Selector) -> list[int]:
        """The tasks that `selector` matches, for an edit that cannot tell their passes apart."""
        found = self.require(selector)
        for position, passes in found.items():
            if len(passes) < len(PASSES) and self.regions[self.tasks[position].region].has_backward:
                raise SelectionError(
                    f"{selector!r} matches only some passes of a region, but this applies to its "
                    "forward and backward alike.\nLeave PASS out of the selector."
                )
        return list(found)

    def edit(self, positions: Iterable[int], **changes: object) -> "StrategySpec":
        """Changes anything but tags, so that the index carries over."""
        tasks = list(self.tasks)
        for position in positions:
            tasks[position] = replace(tasks[position], **changes)  # type: ignore[arg-type]
        edited = StrategySpec(self.regions, tasks, self.tensor)
        edited.__dict__["_slots"] = self._slots
        return edited

    def refined(self, regions: tuple[Region, ...], tensor: int) -> "StrategySpec":
        """For `regions` that divide the present ones. Each takes over what was said of its own."""
        parents, at = [], 0
        for region in regions:
            kind = region.part, region.tags, region.experts
            while (old := self.regions[at]) and (old.part, old.tags, old.experts) != kind:
                at += 1
            parents.append(at)
        tasks = (
            replace(self.tasks[start + parent], region=index)
            for start in range(0, len(self.tasks), len(self.regions))
            for index, parent in enumerate(parents)
        )
        return StrategySpec(regions, tasks, tensor)

    def from_neighbours(self, read: Callable[[RegionInstance], T | None]) -> list[T | None]:
        """`read` of each task, or failing that of the one before it in its microbatch.

        Tasks at the start of a microbatch take the first value there is.
        """
        values = []
        for start in range(0, len(self.tasks), len(self.regions)):
            row = list(map(read, self.tasks[start : start + len(self.regions)]))
            latest = next((value for value in row if value is not None), None)
            for value in row:
                latest = latest if value is None else value
                values.append(latest)
        return values

    @cached_property
    def placed(self) -> tuple[tuple[Placement, Replication | None], ...]:
        """Where each task runs. One that was never placed joins its neighbour."""
        hosts = self.from_neighbours(lambda task: task if task.placement else None)
        return tuple(
            (host.placement, task.replication or host.replication)
            if host and host.placement
            else (DEFAULT_PLACEMENT, task.replication)
            for task, host in zip(self.tasks, hosts, strict=True)
        )

    @cached_property
    def meshes(self) -> tuple[Devices, ...]:
        return tuple(sorted({placement.mesh for placement, _ in self.placed}))

    @property
    def replicas(self) -> int:
        return max(1, max(map(len, self.meshes)) // self.tensor)

    @property
    def pieces(self) -> int:
        """Into how many the batch is cut."""
        return self.replicas * self.microbatches

    def node(self, position: int, pass_: str) -> Node:
        task = self.tasks[position]
        region = self.regions[task.region]
        return Node(
            id=f"{pass_}.r{task.region}.m{task.microbatch}",
            tags=Tags(task.tags, PASS=pass_, KIND="compute"),
            meshes=(self.placed[position][0].mesh,),
            source=region.source,
            region=task.region,
            microbatch=task.microbatch,
            weights=region.weights,
            keeps=task.keeps if region.has_backward else None,
        )
