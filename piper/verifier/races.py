"""Follows one program with vector clocks, for races, broken orders, use after free and leaks."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NoReturn

from piper.ir.instructions import (
    COMPUTE,
    Cast,
    Clear,
    Collective,
    Compute,
    Free,
    Instruction,
    NodeInstruction,
    Program,
    Record,
    RunRule,
    Update,
    Wait,
    values_changed,
    values_read,
    values_written,
)
from piper.ir.primitives import Assemble
from piper.util import printing
from piper.util.speed import classes_in
from piper.verifier.refusal import refuse

_NODES = classes_in(NodeInstruction)


def check_races(program: Program) -> None:
    """Raises `PlanError` if the events leave open an order that matters, or memory is not freed."""
    _Checker(program).check()


def _returns_weights(instruction: Instruction) -> bool:
    """Whether it stores new slices. It reads what the update has changed, and so comes after that."""
    primitive = instruction.conversion.primitive if isinstance(instruction, Collective) else None
    return isinstance(primitive, Assemble) and primitive.leg == "back"


class _Checker:
    """Follows one program with vector clocks: how far each lane knows every other to have got.

    Lanes are known by their numbers, and instructions by their positions.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.numbers = numbers = {COMPUTE: 0}
        self.lanes = [numbers.setdefault(each.lane, len(numbers)) for each in program.instructions]
        """The lane of each instruction."""
        self.clocks = [[-1] * len(numbers) for _ in numbers]
        self.position, self.clock = 0, self.clocks[0]
        """The instruction that is being checked, and the clock of its lane."""
        self.events: dict[str, list[int]] = {}
        self.values: dict[str, list[int]] = {}
        """For each live value: the instruction that last changed it, and those that have read it since."""
        self.gradients: dict[str, int] = {}
        """For each gradient that has been cleared: the instruction that last changed it."""
        self.weight_readers: dict[int, int] = {}
        """By lane: the last instruction that has read weights."""
        self.update: int | None = None
        """The latest round of the update."""
        self.after_update = False
        """Whether a rule that follows the update has begun."""
        self.positions: dict[str, int] = {}
        """By id: the position of each node so far."""
        self.launched = [-1] * len(numbers)
        """By lane: the position of its latest node."""
        self.dependencies: dict[str, list[int]] = defaultdict(list)
        """By node: the numbers of the control dependencies that it waits for."""
        for number, dependency in enumerate(program.control_deps):
            for node in dependency.after:
                self.dependencies[node].append(number)
        self.awaited: dict[int, list[int]] = {}
        """By control dependency: the last on each lane of the instructions that it puts first."""

    def check(self) -> None:
        for position, instruction in enumerate(self.program.instructions):
            lane = self.lanes[position]
            self.position, self.clock = position, self.clocks[lane]
            self.clock[lane] = position
            if type(instruction) is Record:
                self.events[instruction.event] = self.clock.copy()
            elif type(instruction) is Wait:
                self.wait(instruction.event)
            elif type(instruction) is Free:
                self.free(instruction.values)
            else:
                if type(instruction) in _NODES:
                    self.launch(instruction.node, lane)  # type: ignore[union-attr]
                self.use_values(instruction)
                self.use_weights(instruction)
        if self.values:
            self.fail(f"the step ends, and {printing.some(list(self.values))} is never freed")
        for stream, lane in self.numbers.items():
            if self.clocks[0][lane] < self.launched[lane]:
                self.fail(f"the step ends without waiting for the stream {stream.label()}")

    def fail(self, problem: str) -> NoReturn:
        refuse(self.program, self.program.instructions[self.position], problem)

    def wait(self, event: str) -> None:
        if event not in self.events:
            self.fail("no earlier instruction records that event")
        clock = self.clock
        for lane, position in enumerate(self.events[event]):
            if clock[lane] < position:
                clock[lane] = position

    def launch(self, node: str, lane: int) -> None:
        """Checks that its lane has waited for all that the user's orders put first."""
        self.launched[lane] = self.positions[node] = self.position
        for number in self.dependencies.get(node, ()):
            for position in self.awaited.get(number) or self.put_first(number):
                if self.clock[self.lanes[position]] < position:
                    origin = self.program.control_deps[number].origin
                    earlier = self.program.instructions[position]
                    self.fail(f"{origin} puts it after '{earlier}', but no event orders the two")

    def put_first(self, number: int) -> list[int]:
        """Works out the entry of `awaited` for a control dependency."""
        dependency = self.program.control_deps[number]
        if absent := [node for node in dependency.before if node not in self.positions]:
            self.fail(f"{dependency.origin} puts it after {absent[0]}, which has not been issued")
        positions = sorted(map(self.positions.__getitem__, dependency.before))
        self.awaited[number] = list({self.lanes[at]: at for at in positions}.values())
        return self.awaited[number]

    def come_after(self, position: int | None, memory: str) -> None:
        """Checks that an event puts this instruction after an earlier one that used the same memory."""
        if position is not None and self.clock[self.lanes[position]] < position:
            earlier = self.program.instructions[position]
            self.fail(f"it races for {memory} with '{earlier}', as no event orders the two")

    def use_values(self, instruction: Instruction) -> None:
        values, position = self.values, self.position
        for value in values_read(instruction):
            if accesses := values.get(value):
                self.come_after(accesses[0], value)
                accesses.append(position)
            else:
                self.use_state(value)
        for value in values_changed(instruction):
            if accesses := values.get(value):
                for earlier in accesses:
                    self.come_after(earlier, value)
                values[value] = [position]
            else:
                self.use_state(value)
        for value in values_written(instruction):
            if value in values or value in self.program.state:
                self.fail(f"it overwrites {value}")
            values[value] = [position]

    def free(self, values: Iterable[str]) -> None:
        for value in values:
            if accesses := self.values.pop(value, None):
                for earlier in accesses:
                    self.come_after(earlier, value)
            elif value in self.program.state:
                self.fail(f"{value} has to last from step to step")
            else:
                self.fail(f"{value} does not exist yet, or has been freed")

    def use_state(self, value: str) -> None:
        """Checks the use of a value that no instruction has made."""
        if value not in self.program.state:
            self.fail(f"{value} does not exist yet, or has been freed")
        if not _returns_weights(self.program.instructions[self.position]):
            self.read_weights()

    def read_weights(self) -> None:
        if self.update is not None:
            self.fail("it reads weights after their update has begun")
        self.weight_readers[self.lanes[self.position]] = self.position

    def use_weights(self, instruction: Instruction) -> None:
        """Checks the uses of weights and gradients that the device holds whole."""
        match instruction:
            case Compute():
                if instruction.weights:
                    self.read_weights()
                self.change_gradients(instruction.gradients, are_lent=bool(instruction.changes))
            case Collective() | RunRule():
                self.change_gradients(instruction.gradients)
                if self.update is not None and instruction.accumulates:
                    self.fail(f"{instruction.changes[0]} has already been applied")
                if not instruction.conversion:
                    self.after_update = True
                    self.come_after(self.update, "the weights")
            case Cast():
                self.read_weights()
            case Clear():
                self.gradients = dict.fromkeys(instruction.gradients, self.position)
                self.change_gradients(instruction.gradients)
            case Update():
                for name, position in self.gradients.items():
                    self.come_after(position, f"the gradient of {name}")
                if self.after_update:
                    self.fail("a rule that is to follow the update has begun already")
                for earlier in (*self.weight_readers.values(), self.update):
                    self.come_after(earlier, "the weights")
                self.update = self.position

    def change_gradients(self, names: Iterable[str], are_lent: bool = False) -> None:
        """Checks a change to these weights' gradients. If they `are_lent`, they may lie in a buffer."""
        for name in names:
            if name in self.gradients:
                if self.update is not None:
                    self.fail(f"the gradient of {name} has already been applied")
                self.come_after(self.gradients[name], f"the gradient of {name}")
                self.gradients[name] = self.position
            elif not are_lent:
                self.fail(f"the gradient of {name} was never cleared")
