"""Checks the types of weights, gradients and statistics, from a device's state up to the update.

Each collective is applied to its operand's type by its primitive's typing rule. Kernels and updates
must then find the types that they declare. A gradient is also linear: it is converted exactly once,
so that no term is lost or counted twice.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from piper.ir.instructions import (
    Allocate,
    Cast,
    Collective,
    Compute,
    Copy,
    Free,
    Instruction,
    Program,
    RunRule,
    Update,
)
from piper.ir.mesh import SubAxes, groups
from piper.ir.ops import WEIGHT_ROLES
from piper.ir.primitives import AllReduce, Assemble, Transfer, TypeMismatch
from piper.ir.signatures import Declared, assembled, gradient_of
from piper.ir.types import Partial, Type, axes_where, lie_alike
from piper.util import printing
from piper.verifier.refusal import refuse
from piper.verifier.rules import is_first, is_last, whole_of


def check_parameters(program: Program) -> None:
    """Raises `PlanError` if a gather or a reduction is missing, repeated or out of place."""
    _Checker(program).check()


class _Checker:
    """The values of one cohort."""

    instruction: Instruction

    def __init__(self, program: Program) -> None:
        self.program = program
        self.values: dict[str, Declared] = dict(program.state)
        """The values that hold something, which a buffer does from being filled until it is spent."""
        self.unconverted: dict[str, None] = {}
        """The values with terms of a gradient that a collective has yet to pass on."""
        self.under_way: dict[str, list[Declared]] = {}
        """The results of the conversions that have begun and not ended."""
        self.allocated: dict[str, Declared] = {}
        """What each buffer is to hold, whether or not it does yet."""
        self.unfilled_shards: set[str] = set()
        self.in_state = {held.terms: name for name, held in program.state.items()}
        """The names of the device's state, by their terms."""
        self.assembled: set[str] = set()
        """The values whose slices have gone to their owners, and so must not change here."""
        self.unreturned: set[str] = set()
        """The assembled weights that an update has changed, and whose slices have yet to go back."""

    def fail(self, problem: str) -> NoReturn:
        refuse(self.program, self.instruction, problem)

    def check(self) -> None:
        checks: dict[type, Callable[[Any], None]] = {
            Allocate: self.allocate,
            Cast: self.cast,
            Compute: self.compute,
            Collective: self.convert,
            RunRule: self.convert,
            Copy: self.copy,
            Update: self.update,
            Free: self.free,
        }
        for instruction in self.program.instructions:
            if check := checks.get(type(instruction)):
                self.instruction = instruction
                check(instruction)

    def allocate(self, allocate: Allocate) -> None:
        name, buffer = allocate.value, allocate.buffer
        self.allocated[name] = buffer.holds
        if buffer.role not in WEIGHT_ROLES:  # zeros are of any type
            self.values[name] = buffer.holds
        if buffer.role == "weight shard":
            self.unfilled_shards.add(name)
        if buffer.role == "gradients":
            self.unconverted[name] = None

    def cast(self, cast: Cast) -> None:
        self.values[cast.value] = self.allocated[cast.value] = cast.buffer.holds

    def free(self, free: Free) -> None:
        for name in free.values:
            if name in self.unconverted:
                self.fail(f"{name} is freed before it has served, as no reduce-scatter sums it")
            if name in self.unreturned:
                self.fail(f"{name} is freed, and no all-to-all has returned its new slices")

    def add_to(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.assembled:
                self.fail(f"{name} gets another term after it has gone to its owners")

    def convert(self, instruction: Collective | RunRule) -> None:
        if instruction.accumulates:
            self.add_to(instruction.changes)
        if not (conversion := instruction.conversion):
            return
        if isinstance(conversion.primitive, Assemble) and isinstance(instruction, Collective):
            self.assemble(instruction)
        elif instruction.like is None and instruction.wire is None:
            if is_first(instruction):
                self.under_way[whole_of(instruction)] = self.begin(instruction)
            if is_last(instruction):
                self.end(instruction)

    def lent(self, names: Iterable[str]) -> dict[frozenset[str], str]:
        """The names of these buffers, by what they are for."""
        return {self.allocated[name].terms: name for name in names if name in self.allocated}

    def copy(self, copy: Copy) -> None:
        """Follows weights from the host, and gradients to it. Activations have a check of their own."""
        source = copy.reads[0][0]
        if source not in self.allocated and source not in self.program.state:
            return
        if source not in self.values:
            self.fail(f"{source} has been offloaded already, or does not exist yet")
        terms, type_ = self.values[source]
        if copy.changes:
            self.unfilled_shards.difference_update(copy.changes)
            self.deliver(copy.changes, [Declared(terms, type_._replace(memory="device"))])
        else:
            del self.values[source]
            moved = Declared(terms, type_._replace(memory="host"))
            self.values[copy.writes[0]] = self.allocated[copy.writes[0]] = moved

    def lacks_only_a_reload(self, wanted: Declared) -> bool:
        """Whether the host has these weights as a kernel takes them."""
        stored = self.program.state.get(self.in_state.get(wanted.terms, ""))
        return bool(stored and lie_alike(stored.type, wanted.type._replace(memory="host")))

    def compute(self, kernel: Compute) -> None:
        self.add_to(kernel.changes)
        borrowed = self.lent(kernel.borrows) if kernel.borrows else {}
        for wanted in kernel.signature.uses:
            name = (
                borrowed.get(wanted.terms) or self.in_state.get(wanted.terms) or min(wanted.terms)
            )
            if name not in self.values or not lie_alike(self.values[name].type, wanted.type):
                if self.lacks_only_a_reload(wanted):
                    self.fail(f"{name} is still on the host, as no reload fills it")
                self.fail(f"{name} has not been gathered, as no all-gather fills it")
            if (given := self.values[name].type.array.dtype) != wanted.type.array.dtype:
                self.fail(f"{name} is {given}, where the kernel takes {wanted.type.array.dtype}")
        changed = self.lent(kernel.changes) if kernel.changes else {}
        for term in kernel.signature.adds_to:
            name = changed.get(term.terms) or min(term.terms)
            if name not in self.values or not lie_alike(self.values[name].type, term.type):
                self.fail(f"{name} has already been reduced, or does not exist yet")

    def begin(self, collective: Collective | RunRule) -> list[Declared]:
        """Takes the operands of a conversion, and returns its results."""
        sources = collective.reads[0] if collective.reads else _memory(collective)
        for name in sources:
            if name in self.unfilled_shards:
                self.fail(f"{name} is still on the host, as no reload fills it")
            if name not in self.values:
                self.fail(f"{name} is reduced twice, or does not exist yet")
            if self.values[name].type.memory == "host":
                self.fail(f"{name} is on the host, where no collective can reach it")
        operands = [self.values[name] for name in sources]
        results = [self.result(collective, operand) for operand in operands]
        is_gradient = any(axes_where(operand.type, Partial) for operand in operands) or any(
            name in self.unconverted for name in sources
        )
        for name in sources if is_gradient else ():
            del self.values[name]
            self.unconverted.pop(name, None)
        return results

    def end(self, collective: Collective | RunRule) -> None:
        """Puts the results of a conversion into the memory that it changes."""
        if whole_of(collective) not in self.under_way:
            self.fail("nothing has begun what it ends")
        memory, results = _memory(collective), self.under_way.pop(whole_of(collective))
        if collective.accumulates:
            [name], [result] = memory, results
            if name not in self.values or not lie_alike(self.values[name].type, result.type):
                self.fail(f"{name} has already been reduced, or does not exist yet")
        else:
            self.deliver(memory, results)

    def assemble(self, collective: Collective) -> None:
        sources = [name for [name] in collective.reads]
        for name in sources:
            if name not in self.values:
                self.fail(f"{name} does not exist yet")
        results = [self.result(collective, self.values[name]) for name in sources]
        for name, result in zip(sources, results, strict=True):
            if axes_where(result.type, Partial):
                self.fail(f"{name} {self.wrong_terms(result.type, ())}")
        if collective.writes:
            [name] = collective.writes
            self.values[name] = self.allocated[name] = Declared(assembled(results), results[0].type)
            self.assembled.update(sources)
            return
        stored = filter(None, map(self.program.state.get, collective.changes))
        if [result.terms for result in results] != [assembled(stored)]:
            self.fail(f"{printing.some(sources)} would not return to where it came from")
        if not self.unreturned.issuperset(sources):
            self.fail(f"{printing.some(sources)} returns before its update")
        self.unreturned.difference_update(sources)

    def deliver(self, memory: Sequence[str], results: Sequence[Declared]) -> None:
        """Fills `memory`. The whole gradients of a bucket are one value each."""
        terms = frozenset(term for result in results for term in result.terms)
        for name in memory:
            if name in self.values:
                self.fail(f"{name} has been filled already")
            own = self.allocated[name].terms if name in self.allocated else frozenset([name])
            if not own <= terms:
                self.fail(f"{name} would be filled with {min(terms)}")
            self.values[name] = Declared(own, results[0].type)

    def result(self, collective: Collective | RunRule, operand: Declared) -> Declared:
        conversion, name = collective.conversion, min(operand.terms)
        assert conversion
        primitive = conversion.primitive
        assert not isinstance(primitive, Transfer)
        is_whole_mesh = conversion.mesh == operand.type.mesh
        is_within = all(axis.extent <= len(conversion.mesh) for axis in primitive.axes)
        if not (is_whole_mesh or (is_within and conversion.mesh in self.program.meshes)):
            self.fail(f"{name} does not lie on {printing.devices(conversion.mesh)}")
        try:
            return Declared(operand.terms, conversion.result(operand.type))
        except TypeMismatch as mismatch:
            if isinstance(primitive, AllReduce):
                self.fail(f"{name} {self.wrong_terms(operand.type, primitive.axes)}")
            self.fail(str(mismatch))

    def update(self, update: Update) -> None:
        if self.unconverted:
            self.fail(f"no reduce-scatter has summed {printing.some(list(self.unconverted))}")
        if self.under_way:
            self.fail(f"{printing.some(list(self.under_way))} has begun, but nothing has ended it")
        borrowed, signature = self.lent(update.borrows + update.changes), update.signature
        for wanted in (*signature.takes, *signature.uses):
            name = borrowed.get(wanted.terms, min(wanted.terms))
            if name not in self.values and wanted.type.memory == "host":
                self.fail(f"no offload takes {name} to the host")
            if name not in self.values:
                self.fail(f"{name} does not exist yet")
            if not lie_alike(given := self.values[name].type, wanted.type):
                self.fail(f"{min(wanted.terms)} {self.wrong_terms(given, ())}")
        self.unreturned.update(update.changes)
        self.values.update(zip(update.writes, signature.gives, strict=True))

    def wrong_terms(self, given: Type, summed: SubAxes) -> str:
        """What is wrong with a sum of `given` along `summed`, in terms of one device."""
        if not (partial := axes_where(given, Partial)):
            return "is reduced twice" if summed else f"is {given}, which its update does not take"
        device = self.program.devices[0]
        wanted, added = (_group_of(device, given, axes) for axes in (partial, summed))
        if lacking := sorted(wanted - added):
            return (
                f"on device {device} lacks the terms of {printing.devices(lacking)}, as no "
                "all-reduce adds them"
            )
        foreign = printing.devices(sorted(added - wanted))
        return f"on device {device} has terms of {foreign}, which do not belong to it"


def _memory(collective: Collective | RunRule) -> list[str]:
    """The values that it changes in place."""
    return [*collective.changes, *map(gradient_of, collective.gradients)]


def _group_of(device: int, type_: Type, axes: SubAxes) -> set[int]:
    return set(next(group for group in groups(type_.mesh, axes) if device in group))
