"""Follows sharded weights, and whose terms each gradient holds, up to the update.

A kernel adds its own device's term. A reduction gives each device the terms of its whole group. An
update must find in each accumulator the terms of exactly the devices that it declares.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Literal, NamedTuple

from piper.ir.instructions import (
    AllGather,
    Allocate,
    AllReduce,
    Compute,
    Free,
    Instruction,
    Program,
    ReduceScatter,
    Update,
    values_read,
)
from piper.ir.nodes import Devices
from piper.ir.signatures import Accumulator, Total
from piper.util import printing
from piper.verifier.deadlock import Meeting
from piper.verifier.refusal import refuse


class _Reduced(NamedTuple):
    """The sum, within each of `groups`, of what some meshes held."""

    groups: tuple[Devices, ...]
    parts: tuple[tuple[Devices, "Contents"], ...]


Contents = Literal["zeros", "own term"] | _Reduced
"""What an accumulator holds on the devices of one mesh."""


class _Terms(NamedTuple):
    """Whose terms one device holds."""

    devices: frozenset[int]
    repeats: bool = False
    """Whether one of them is counted more than once."""


class _Need(NamedTuple):
    program: Program
    update: Update
    total: Total
    contents: Contents


def check_gradients(meetings: Iterable[Meeting]) -> None:
    """Raises `PlanError` if a gather or a reduction is missing, repeated or out of place."""
    checker = _Checker()
    for meeting in meetings:
        checker.follow(meeting)
    checker.check_totals()


class _Checker:
    def __init__(self) -> None:
        self.contents: dict[Devices, dict[Accumulator, Contents]] = defaultdict(dict)
        self.adders: dict[Accumulator, set[Devices]] = defaultdict(set)
        self.ungathered: dict[Devices, set[str]] = defaultdict(set)
        self.unscattered: dict[Devices, set[str]] = defaultdict(set)
        """The buffers of whole gradients that still await their reduce-scatter."""
        self.shards: set[str] = set()
        self.needs: list[_Need] = []

    def follow(self, meeting: Meeting) -> None:
        program, instruction = meeting[0]
        mesh = program.devices
        match instruction:
            case Allocate(value=value, buffer=buffer):
                if buffer.role == "weights":
                    self.ungathered[mesh].add(value)
                elif buffer.role == "gradients":
                    self.unscattered[mesh].add(value)
                else:
                    self.shards.add(value)
            case AllGather(changes=[value]):
                if value not in self.ungathered[mesh]:
                    refuse(program, instruction, f"{value} has been gathered already")
                self.ungathered[mesh].remove(value)
            case Compute():
                self.compute(program, instruction)
            case ReduceScatter():
                self.reduce_scatter(program, instruction)
            case AllReduce():
                self.all_reduce(meeting, instruction)
            case Update():
                self.update(program, instruction)
            case Free(values=values):
                for value in self.unscattered[mesh].intersection(values):
                    problem = f"{value} is freed before it has served, as no reduce-scatter sums it"
                    refuse(program, instruction, problem)

    def compute(self, program: Program, kernel: Compute) -> None:
        mesh = program.devices
        for value in self.ungathered[mesh].intersection(kernel.borrows):
            refuse(program, kernel, f"{value} has not been gathered, as no all-gather fills it")
        for value in kernel.changes:
            if value in self.shards:  # the device has its slice to itself, and so no other buffer
                self.add(program, kernel, Accumulator(value), "own term")
            elif value not in self.unscattered[mesh]:
                refuse(program, kernel, f"{value} has already been reduced")
        for name in kernel.gradients:
            self.add(program, kernel, Accumulator(name, is_weight=True), "own term")

    def add(
        self, program: Program, adder: Instruction, accumulator: Accumulator, term: Contents
    ) -> None:
        """Adds one microbatch's term to the like terms of the others."""
        if self.contents[program.devices].setdefault(accumulator, term) != term:
            refuse(program, adder, f"{_named(accumulator)} has already been reduced")
        self.adders[accumulator].add(program.devices)

    def reduce_scatter(self, program: Program, reduction: ReduceScatter) -> None:
        mesh = program.devices
        for value in values_read(reduction):
            if value not in self.unscattered[mesh]:
                refuse(program, reduction, f"{value} is reduced twice")
            self.unscattered[mesh].remove(value)
        term = _Reduced(reduction.groups, ((mesh, "own term"),))
        self.add(program, reduction, Accumulator(reduction.changes[0]), term)

    def all_reduce(self, meeting: Meeting, reduction: AllReduce) -> None:
        meshes = sorted(program.devices for program, _ in meeting)
        accumulators = [Accumulator(name, is_weight=True) for name in reduction.gradients]
        for accumulator in (*accumulators, *map(Accumulator, reduction.changes)):
            parts = tuple((mesh, self.contents[mesh].get(accumulator, "zeros")) for mesh in meshes)
            for mesh in meshes:
                self.contents[mesh][accumulator] = _Reduced(reduction.groups, parts)

    def update(self, program: Program, update: Update) -> None:
        mesh = program.devices
        if unscattered := sorted(self.unscattered[mesh]):
            refuse(program, update, f"no reduce-scatter has summed {printing.some(unscattered)}")
        for total in update.totals:
            contents = self.contents[mesh].get(total.accumulator, "zeros")
            self.needs.append(_Need(program, update, total, contents))
        for statistics in update.writes:
            self.add(program, update, Accumulator(statistics), "own term")

    def check_totals(self) -> None:
        """Only at the end is it known which meshes have added terms. Buckets that are laid out alike
        share the work, which alone grows with the number of devices."""
        known: dict[_Reduced, dict[int, _Terms]] = {}

        @cache
        def fault(
            mesh: Devices,
            contents: Contents,
            groups: tuple[Devices, ...],
            adders: frozenset[Devices],
        ) -> str | None:
            return _fault(_terms(mesh, contents, known), groups, adders)

        for program, update, total, contents in self.needs:
            adders = frozenset(self.adders[total.accumulator])
            if problem := fault(program.devices, contents, total.groups, adders):
                refuse(program, update, f"{total.description} {problem}")


def _named(accumulator: Accumulator) -> str:
    return f"the gradient of {accumulator.name}" if accumulator.is_weight else accumulator.name


def _fault(
    held: dict[int, _Terms], groups: tuple[Devices, ...], adders: frozenset[Devices]
) -> str | None:
    """How `held` differs from the sum of the terms that `adders` have in each of `groups`."""
    adding = {device for adder in adders for device in adder}
    for group in groups:
        wanted = adding.intersection(group)
        for terms, device in {held[device]: device for device in group if device in held}.items():
            if terms.repeats:
                return f"is reduced twice on device {device}"
            if lacking := sorted(wanted - terms.devices):
                return (
                    f"on device {device} lacks the terms of {printing.devices(lacking)}, as no "
                    "all-reduce adds them"
                )
            if foreign := sorted(terms.devices - wanted):
                return (
                    f"on device {device} has terms of {printing.devices(foreign)}, which do not "
                    "belong to it"
                )
    return None


def _terms(
    mesh: Devices, contents: Contents, known: dict[_Reduced, dict[int, _Terms]]
) -> dict[int, _Terms]:
    """By device of `mesh`. `known` keeps each reduction's result, which several meshes may share."""
    if not isinstance(contents, _Reduced):
        return {d: _Terms(frozenset([d] if contents == "own term" else [])) for d in mesh}
    if contents not in known:
        held = {d: terms for part in contents.parts for d, terms in _terms(*part, known).items()}
        added = cache(_added)  # the groups of a bucket's shards all add up the same devices
        for group in contents.groups:
            held.update(dict.fromkeys(group, added(tuple(held[device] for device in group))))
        known[contents] = held
    held = known[contents]
    return {device: held[device] for device in mesh}


def _added(parts: tuple[_Terms, ...]) -> _Terms:
    devices = frozenset(device for part in parts for device in part.devices)
    overlap = len(devices) < sum(len(part.devices) for part in parts)
    return _Terms(devices, overlap or any(part.repeats for part in parts))
