"""Follows one program with vector clocks, for races, broken orders, use after free and leaks."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NoReturn

from piper.ir.instructions import (
    COMPUTE,
    Cast,
    Clear,
    Collective,
    Compute,
    Free,
    Instruction,
    Lane,
    NodeInstruction,
    Program,
    Record,
    RunRule,
    Synchronisation,
    Update,
    lane_of,
    values_changed,
    values_read,
    values_written,
)
from piper.ir.primitives import Assemble
from piper.util import printing
from piper.verifier.refusal import refuse

_WITH_GRADIENTS = Clear | Compute | Collective | RunRule


def check_races(program: Program) -> None:
    """Raises `PlanError` if the events leave open an order that matters, or memory is not freed."""
    _Checker(program).check()


def _returns_weights(instruction: Instruction) -> bool:
    """Whether it stores new slices. It reads what the update has changed, and so comes after that."""
    primitive = instruction.conversion.primitive if isinstance(instruction, Collective) else None
    return isinstance(primitive, Assemble) and primitive.leg == "back"


@dataclass
class _Accesses:
    """The latest positions at which each lane changed, and used, one piece of memory."""

    changed: dict[Lane, int] = field(default_factory=dict)
    used: dict[Lane, int] = field(default_factory=dict)


class _Checker:
    """Follows one program with vector clocks: how far each lane knows every other to have got."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.position = 0
        self.clocks: dict[Lane, dict[Lane, int]] = defaultdict(dict)
        self.events: dict[str, dict[Lane, int]] = {}
        self.values: dict[str, _Accesses] = {}
        self.gradients: dict[str, _Accesses] = {}
        self.updated = False
        self.weights = _Accesses()
        """By the update, and by the rules that come after it."""
        self.after_update = False
        self.launched: dict[Lane, int] = {}
        self.positions: dict[str, int] = {}
        """Of the nodes so far."""
        self.dependencies: dict[str, list[int]] = defaultdict(list)
        """By node: the numbers of the control dependencies that it waits for."""
        for number, dependency in enumerate(program.control_deps):
            for node in dependency.after:
                self.dependencies[node].append(number)
        self.dependency_clocks: dict[int, dict[Lane, int]] = {}

    def check(self) -> None:
        for position, instruction in enumerate(self.program.instructions):
            self.position, lane = position, lane_of(instruction)
            self.clocks[lane][lane] = self.position
            if isinstance(instruction, Synchronisation):
                self.synchronise(instruction, lane)
                continue
            if isinstance(instruction, NodeInstruction):
                self.launch(instruction.node, lane)
            self.use_values(instruction, lane)
            self.use_gradients(instruction, lane)
            self.change_weights(instruction, lane)
        if self.values:
            self.fail(f"the step ends, and {printing.some(list(self.values))} is never freed")
        for lane, position in self.launched.items():
            if self.clocks[COMPUTE].get(lane, -1) < position:
                self.fail(f"the step ends without waiting for the stream {lane.label()}")

    def fail(self, problem: str) -> NoReturn:
        refuse(self.program, self.program.instructions[self.position], problem)

    def synchronise(self, instruction: Synchronisation, lane: Lane) -> None:
        clock = self.clocks[lane]
        if isinstance(instruction, Record):
            self.events[instruction.event] = dict(clock)
            return
        if instruction.event not in self.events:
            self.fail("no earlier instruction records that event")
        for other, position in self.events[instruction.event].items():
            if clock.get(other, -1) < position:
                clock[other] = position

    def launch(self, node: str, lane: Lane) -> None:
        self.launched[lane] = self.positions[node] = self.position
        for number in self.dependencies.get(node, ()):
            self.check_dependency(number, lane)

    def check_dependency(self, number: int, lane: Lane) -> None:
        """Checks that `lane` has waited for all that one of the user's orders puts first."""
        dependency, instructions = self.program.control_deps[number], self.program.instructions
        if number not in self.dependency_clocks:
            if absent := [node for node in dependency.before if node not in self.positions]:
                self.fail(
                    f"{dependency.origin} puts it after {absent[0]}, which has not been issued"
                )
            positions = sorted(self.positions[node] for node in dependency.before)
            self.dependency_clocks[number] = {lane_of(instructions[at]): at for at in positions}
        for other, position in self.dependency_clocks[number].items():
            if self.clocks[lane].get(other, -1) < position:
                earlier = instructions[position]
                self.fail(
                    f"{dependency.origin} puts it after '{earlier}', but no event orders the two"
                )

    def access(self, name: str, accesses: _Accesses, lane: Lane, changes: bool) -> None:
        for other, position in (accesses.used if changes else accesses.changed).items():
            if self.clocks[lane].get(other, -1) < position:
                earlier = self.program.instructions[position]
                self.fail(f"it races for {name} with '{earlier}', as no event orders the two")
        accesses.used[lane] = self.position
        if changes:
            accesses.changed = {lane: self.position}

    def use_values(self, instruction: Instruction, lane: Lane) -> None:
        freed = instruction.values if isinstance(instruction, Free) else ()
        changed = (*values_changed(instruction), *freed)
        for value in (*values_read(instruction), *changed):
            if value in self.program.state:
                if not _returns_weights(instruction):
                    self.read_weights()
                continue
            if value not in self.values:
                self.fail(f"{value} does not exist yet, or has been freed")
            self.access(value, self.values[value], lane, changes=value in changed)
            if freed:
                del self.values[value]
        for value in values_written(instruction):
            if value in self.values:
                self.fail(f"it overwrites {value}")
            self.values[value] = _Accesses({lane: self.position}, {lane: self.position})

    def read_weights(self) -> None:
        if self.updated:
            self.fail("it reads weights after their update has begun")

    def use_gradients(self, instruction: Instruction, lane: Lane) -> None:
        if isinstance(instruction, Clear):
            self.gradients = {name: _Accesses() for name in instruction.gradients}
        if isinstance(instruction, Cast) or (
            isinstance(instruction, Compute) and instruction.weights
        ):
            self.read_weights()
        if isinstance(instruction, _WITH_GRADIENTS):
            lent = isinstance(instruction, Compute) and instruction.changes
            for name in instruction.gradients:
                if name not in self.gradients:
                    if lent:
                        continue
                    self.fail(f"the gradient of {name} was never cleared")
                if self.updated:
                    self.fail(f"the gradient of {name} has already been applied")
                self.access(f"the gradient of {name}", self.gradients[name], lane, changes=True)
        if (
            self.updated
            and isinstance(instruction, Collective | RunRule)
            and instruction.accumulates
        ):
            self.fail(f"{instruction.changes[0]} has already been applied")
        if isinstance(instruction, Update):
            self.updated = True
            for name, accesses in self.gradients.items():
                self.access(f"the gradient of {name}", accesses, lane, changes=True)

    def change_weights(self, instruction: Instruction, lane: Lane) -> None:
        if isinstance(instruction, Update):
            if self.after_update:
                self.fail("a rule that is to follow the update has begun already")
            self.access("the weights", self.weights, lane, changes=True)
        elif isinstance(instruction, RunRule) and not instruction.conversion:
            self.after_update = True
            self.access("the weights", self.weights, lane, changes=False)
