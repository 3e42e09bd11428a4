"""The editable part of a graph: each region's work on each microbatch, and what was said of it."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from itertools import repeat
from typing import Any, NamedTuple, TypeVar

from piper.errors import SelectionError, StrategyError
from piper.ir.cohorts import Cohorts, cohorts_of
from piper.ir.degrees import Degrees, PlacedList, meshes_of
from piper.ir.layouts import UNSAID, Layouts, LayoutSpec
from piper.ir.mesh import REPLICA_AXIS, Mesh, SubAxes, axes_of, mesh_of, size_of, without
from piper.ir.nodes import Devices, Node, new_node
from piper.ir.offloading import Offloads
from piper.ir.recomputation import Kept
from piper.ir.regions import Region
from piper.ir.selectors import Selector, TagIndex, can_match_compute, no_match, positions_of
from piper.ir.tags import PASSES, Tags
from piper.ir.types import Routed
from piper.util import printing
from piper.util.source_info import blame
from piper.util.speed import cache_by_identity

T = TypeVar("T")


class Location(NamedTuple):
    """What one `place` said."""

    devices: Devices | Mesh = (0,)
    stream: str = "transfer"
    """Carries the values that leave this work for other devices."""
    origin: str | None = None


class RegionInstance(NamedTuple):
    """One region's forward and backward pass over one microbatch."""

    region: int
    microbatch: int
    tags: Tags
    location: Location | None = None
    layouts: Layouts = Layouts()
    streams: Tags = Tags()
    """By axis: the stream for the collectives between the devices that share its work."""
    degrees: Tags = Tags()
    """By axis: the label of the degree for which it was selected."""
    split_backward: bool = False
    keeps: Kept | None = None
    offloads: Offloads = Offloads()


class Placed(NamedTuple):
    """Where a region instance runs, once work that was never placed has joined its neighbour."""

    mesh: Mesh
    location: Location
    layouts: Layouts


class Routing(NamedTuple):
    """How the rows of a layer of experts reach the devices that hold the experts."""

    axes: SubAxes
    routed: Routed


@dataclass(frozen=True, eq=False, repr=False)
class StrategySpec:
    """The region instances of one step, microbatch by microbatch and within each in trace order."""

    regions: tuple[Region, ...]
    instances: tuple[RegionInstance, ...]
    degrees: Degrees = field(default_factory=dict)
    """The axes along which the devices of one replica share its work, with their sizes."""
    shares_batch: bool = False
    """Whether the regions are those of the whole batch, of whose rows each replica has a share."""
    serial: int = 0
    """How many layouts have been given."""
    sizes: tuple[int, ...] = (1,)
    """Of each microbatch, in proportion and in lowest terms."""
    training_meshes: tuple[Mesh, ...] = ()
    """For an evaluation: those of the training step, which settle its cohorts and its pieces too."""

    @property
    def microbatches(self) -> int:
        return len(self.instances) // len(self.regions)

    def position(self, region: int, microbatch: int) -> int:
        return microbatch * len(self.regions) + region

    def passes(self, instance: RegionInstance) -> tuple[str, ...]:
        if not self.regions[instance.region].has_backward:
            return ("F",)
        return ("F", "BI", "BW") if instance.split_backward else ("F", "B")

    def node(self, position: int, pass_: str) -> Node:
        instance = self.instances[position]
        region, mesh = self.regions[instance.region], self.placed[position].mesh
        return new_node(
            id=f"{pass_}.r{instance.region}.m{instance.microbatch}",
            tags=Tags(instance.tags, PASS=pass_, KIND="compute"),
            meshes=(mesh,),
            source=region.source,
            region=instance.region,
            microbatch=instance.microbatch,
            weights=region.weights,
            keeps=instance.keeps if region.has_backward else None,
            experts=region.experts,
            numbering=self.numbering,
            pieces=self.pieces_on(mesh),
            numbers=self.numbers(instance),
        )

    def numbers(self, instance: RegionInstance) -> tuple[int, ...] | None:
        """The `Node.numbers` of its nodes."""
        if not self._piece_tags:
            return None
        pieces = tuple(map(int, self.regions[instance.region].piece.values()))
        are_microbatches = self.microbatches == 1 and "MB" in self._piece_tags
        return pieces if are_microbatches else (instance.microbatch, *pieces)

    @cached_property
    def _piece_tags(self) -> set[str]:
        return {tag for region in self.regions for tag in region.piece}

    @cached_property
    def numbering(self) -> tuple[int, int]:
        return len(self.regions), self.microbatches

    # Selection

    @cached_property
    def _slots(self) -> tuple[list[tuple[int, str]], TagIndex]:
        """Every pass that an instance has or could have, so that a selector may name BI before it is."""
        slots: list[tuple[int, str]] = []
        tagged: list[tuple[Tags, Iterable[int]]] = []
        for position, instance in enumerate(self.instances):
            passes = PASSES if self.regions[instance.region].has_backward else ("F",)
            tagged.append((instance.tags, [*range(len(slots), len(slots) + len(passes))]))
            slots += zip(repeat(position), passes)
        # Tags are listed as the nodes have them, so those of the first instance come before PASS.
        tagged.insert(1, (Tags(PASS="F", KIND="compute"), ()))
        for pass_ in PASSES:
            if own := [slot for slot, (_, its) in enumerate(slots) if its == pass_]:
                tagged.append((Tags(PASS=pass_, KIND="compute"), own))
        keys = partial(_keys, self.instances, slots)
        return slots, TagIndex(len(slots), positions_of(tagged), keys, self.numbering)

    @property
    def index(self) -> TagIndex:
        return self._slots[1]

    def find(self, selector: Selector, by_instance: bool = False) -> dict[int, set[str]]:
        """The passes that `selector` matches, by position of the instance."""
        slots, index = self._slots
        passes: dict[int, set[str]] = {}
        for slot in (index.by_instance() if by_instance else index).find(selector):
            position, pass_ = slots[slot]
            if position in passes:
                passes[position].add(pass_)
            else:
                passes[position] = {pass_}
        return passes

    def require(self, selector: Selector, by_instance: bool = False) -> dict[int, set[str]]:
        """As `find`, but raises if that is nothing."""
        if passes := self.find(selector, by_instance):
            return passes
        if not can_match_compute(selector):
            raise SelectionError(
                f"{selector!r} matches no compute, and this applies to compute alone.\n"
                "Updates and communication follow the compute that they serve: select that."
            )
        raise no_match(selector, self.index)

    def require_whole(self, selector: Selector) -> list[int]:
        """The instances that `selector` matches, for an edit that cannot tell their passes apart.

        A node stands for all the passes of its instance.
        """
        matched = self.require(selector, by_instance=True)
        for position, passes in matched.items():
            has_backward = self.regions[self.instances[position].region].has_backward
            if has_backward and len(passes) < len(PASSES):
                raise SelectionError(
                    f"{selector!r} matches only some passes of a region, but this applies to its "
                    "forward and backward alike.\nLeave PASS out of the selector."
                )
        return list(matched)

    # Edits

    def edit(self, positions: Iterable[int], **changes: Any) -> "StrategySpec":
        """Changes anything but the tags of some instances."""
        return self._changed(positions, lambda instance: instance._replace(**changes), self.serial)

    def lay_out(self, positions: Iterable[int], **specs: Any) -> "StrategySpec":
        """Changes these fields of some instances' `Layouts`."""

        @cache
        def changed(layouts: Layouts) -> Layouts:
            return layouts._replace(**specs)

        return self._changed(
            positions, lambda each: each._replace(layouts=changed(each.layouts)), self.serial + 1
        )

    def _changed(
        self,
        positions: Iterable[int],
        change: Callable[[RegionInstance], RegionInstance],
        serial: int,
    ) -> "StrategySpec":
        instances = list(self.instances)
        for position in positions:
            instances[position] = change(instances[position])
        changed = replace(self, instances=tuple(instances), serial=serial)
        changed.__dict__["_slots"] = self._slots  # the tags are the same
        return changed

    def split(self, sizes: Sequence[int], tag: str) -> "StrategySpec":
        """The strategy with each microbatch split into several of these `sizes`, numbered by `tag`."""
        count, common = len(sizes), math.gcd(*sizes)
        instances = [
            old._replace(microbatch=microbatch * count + part, tags=Tags(old.tags, **{tag: part}))
            for microbatch in range(self.microbatches)
            for part in range(count)
            for old in self.instances[
                self.position(0, microbatch) : self.position(0, microbatch + 1)
            ]
        ]
        return replace(
            self,
            instances=tuple(instances),
            sizes=tuple(outer * inner // common for outer in self.sizes for inner in sizes),
        )

    def refined(self, regions: tuple[Region, ...]) -> "StrategySpec":
        """The strategy for `regions` that divide the present ones, each of which follows its parent."""
        by_origin: dict[object, list[int]] = defaultdict(list)
        for index, old in enumerate(self.regions):
            by_origin[old.origin].append(index)

        def likeness(region: Region, index: int) -> int:
            piece = self.regions[index].piece
            return len(piece) if piece.items() <= region.piece.items() else -1

        parents = [0]
        for region in regions:
            parents.append(
                max(by_origin[region.origin] or parents[-1:], key=partial(likeness, region))
            )

        def child(index: int, parent: int, microbatch: int) -> RegionInstance:
            instance = self.instances[self.position(parent, microbatch)]
            tags = instance.tags.without(*self.regions[parent].piece)
            return instance._replace(region=index, tags=Tags(tags, **regions[index].piece))

        instances = tuple(
            child(index, parent, microbatch)
            for microbatch in range(self.microbatches)
            for index, parent in enumerate(parents[1:])
        )
        return replace(self, regions=regions, instances=instances)

    def from_neighbours(self, read: Callable[[RegionInstance], T | None]) -> list[T | None]:
        """`read` of each instance, or failing that of the one before it in its microbatch.

        Instances at the start of a microbatch take the first value there is.
        """
        values = []
        for start in range(0, len(self.instances), len(self.regions)):
            row = list(map(read, self.instances[start : start + len(self.regions)]))
            latest = next((value for value in row if value is not None), None)
            for value in row:
                latest = latest if value is None else value
                values.append(latest)
        return values

    # Meshes

    @cached_property
    def placed(self) -> tuple[Placed, ...]:
        """Where each instance runs, by its position."""
        hosts = self.from_neighbours(lambda instance: instance if instance.location else None)
        pairs = [(own, host or own) for own, host in zip(self.instances, hosts, strict=True)]
        meshes = meshes_of(self._lists(pairs), self.degrees) if self.degrees else {}

        @cache_by_identity
        @cache
        def placed(location: Location, own: Layouts, of_host: Layouts) -> Placed:
            devices = location.devices
            if not isinstance(devices, Mesh):
                devices = meshes.get(devices) or mesh_of(devices, ((REPLICA_AXIS, len(devices)),))
            return Placed(devices, location, own.beside(of_host))

        nowhere = Location()
        return tuple(
            placed(host.location or nowhere, own.layouts, host.layouts) for own, host in pairs
        )

    @cached_property
    def distinct(self) -> list[tuple[RegionInstance, Placed]]:
        """The instances with their places, but for those that repeat one of an earlier microbatch."""
        first: dict[object, tuple[RegionInstance, Placed]] = {}
        for instance, placed in zip(self.instances, self.placed, strict=True):
            # Equal places are one object, and so are the degrees of all microbatches.
            key = instance.region, id(placed), id(instance.degrees), instance.tags.get("PP")
            if key not in first:
                first[key] = instance, placed
        return list(first.values())

    def _lists(
        self, pairs: Iterable[tuple[RegionInstance, RegionInstance]]
    ) -> dict[Devices, PlacedList]:
        """The plain lists, from each instance and the one whose devices it has."""
        lists: dict[Devices, PlacedList] = defaultdict(PlacedList)
        said = ((own.region, own.degrees, own.layouts, host.location) for own, host in pairs)
        must_be_alike = self.shares_batch
        for index, labels, layouts, location in dict.fromkeys(said):
            has_islands = bool(layouts.weights_stored and layouts.weights_stored.varying)
            must_be_alike |= has_islands
            if not isinstance(devices := (location or Location()).devices, Mesh):
                placed, region = lists[devices], self.regions[index]
                placed.shared.update(region.shared)
                placed.selected.update(map(str, labels.values()))
                placed.weights.update(region.weights)
                placed.is_free |= bool(layouts.batch_used)
        for placed in lists.values() if must_be_alike else ():
            placed.is_free = False
        return lists

    @cached_property
    def meshes(self) -> tuple[Mesh, ...]:
        return tuple(sorted({placed.mesh for _, placed in self.distinct}))

    @cached_property
    def cohorts(self) -> Cohorts:
        return cohorts_of(self.training_meshes or self.meshes)

    def axis_name(self, label: str) -> str:
        """The name on a mesh of an axis that a trace names."""
        return self.degrees[label].axis.name if label in self.degrees else label

    def label_on(self, mesh: Mesh, name: str) -> str:
        """The label by which a trace names an axis of `mesh`."""
        wanted = name, mesh.axes[name]
        labels = (k for k, own in self.degrees.items() if (own.axis.name, own.size) == wanted)
        return next(labels, name)

    def partition_axes(self, mesh: Mesh) -> SubAxes:
        """The axes along which the devices of `mesh` have the same rows of the batch."""
        names = {degree.axis.name for degree in self.degrees.values()}
        return tuple(axis for axis in axes_of(mesh) if axis.name in names)

    def shared_axes(self, mesh: Mesh, labels: Collection[str]) -> SubAxes:
        """What the axes that a region or a value names are on `mesh`. "dp" is all of the replicas'."""
        names = set(map(self.axis_name, labels))
        replicas = self.batch_axes(mesh) if REPLICA_AXIS in names else ()
        return tuple(axis for axis in axes_of(mesh) if axis.name in names or axis in replicas)

    def varying_axes(self, mesh: Mesh, names: Collection[str]) -> SubAxes:
        """The `shared_axes` of these names, and the axes along which each device is fed other rows."""
        return self.shared_axes(mesh, names if self.shares_batch else {*names, REPLICA_AXIS})

    def batch_axes(self, mesh: Mesh) -> SubAxes:
        """The axes of the replicas, along which the devices of `mesh` have other rows of the batch."""
        return without(axes_of(mesh), self.partition_axes(mesh))

    def island_axes(self, mesh: Mesh) -> SubAxes:
        """The part of `batch_axes` along which each device trains other weights. Empty without islands."""
        names: dict[SubAxes, str] = {}
        for spec, name in self._storage_of_trained.items():
            with blame(spec.origin):
                axes = spec.varying_on(mesh)
                if others := without(axes, self.batch_axes(mesh)):
                    raise StrategyError(
                        f"The devices along {others[0].name!r} share the work on the same rows, so "
                        "they cannot be islands.\nName an axis along which the batch is divided."
                    )
                names.setdefault(axes, name)
                if len(names) > 1:
                    raise _unequal_islands(names)
        return next(iter(names), ())

    @cached_property
    def _storage_of_trained(self) -> dict[LayoutSpec, str]:
        """The layouts that hold for trained weights, oldest first, each with one of its weights."""
        uses = dict.fromkeys(
            (placed.layouts.weights_stored or UNSAID.weights_stored, instance.region)
            for instance, placed in self.distinct
        )
        latest = {
            name: spec
            for spec, region in sorted(uses, key=lambda use: use[0].serial if use[0] else 0)
            for name in self.regions[region].weights
        }
        trained = {name for region in self.regions for name in region.gradient_weights}
        examples = {spec: name for name, spec in latest.items() if spec and name in trained}
        return dict(sorted(examples.items(), key=lambda entry: entry[0].serial))

    @cached_property
    def _replica_counts(self) -> dict[Mesh, int]:
        meshes = self.training_meshes or self.meshes
        return {mesh: size_of(self.batch_axes(mesh)) for mesh in meshes}

    @cached_property
    def batch_ways(self) -> int:
        """Into how many pieces each microbatch is cut: the fewest that every mesh's replicas can share."""
        return math.lcm(*self._replica_counts.values())

    def pieces_on(self, mesh: Mesh) -> int:
        """How many pieces of a microbatch each device of `mesh` has."""
        return 1 if self.shares_batch else self.batch_ways // self._replica_counts[mesh]

    @property
    def replicas(self) -> int:
        """How many replicas the host feeds. Those that share a trace of the whole batch count as one."""
        return 1 if self.shares_batch else self.batch_ways

    @property
    def pieces(self) -> int:
        """Into how many microbatches the batch is cut, over all replicas."""
        return self.replicas * self.microbatches

    def routing(self, position: int) -> Routing | None:
        """How an instance's rows are routed. None unless it is a layer of experts on several devices."""
        mesh, _, layouts = self.placed[position]
        return _routing(layouts.activations_used, mesh) if layouts.activations_used else None


@lru_cache(maxsize=1024)
def _routing(spec: LayoutSpec, mesh: Mesh) -> Routing | None:
    with blame(spec.origin):
        axes = spec.on(mesh)
    return Routing(axes, spec.placement) if axes and isinstance(spec.placement, Routed) else None


def _unequal_islands(names: dict[SubAxes, str]) -> StrategyError:
    (first_axes, first), (second_axes, second) = names.items()
    other = " along other axes" if size_of(first_axes) == size_of(second_axes) else ""
    return StrategyError(
        f"{second} would train in {printing.count(size_of(second_axes), 'island')}{other}, but "
        f"{first} in {size_of(first_axes)}.\nAn island is a whole copy of the model: give every "
        "replicate of trained weights the same islands."
    )


def _keys(
    instances: Sequence[RegionInstance], slots: Sequence[tuple[int, str]]
) -> Iterator[Hashable]:
    return ((instances[at].region, instances[at].microbatch, pass_) for at, pass_ in slots)
