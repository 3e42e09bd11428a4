"""Checks the types of activations and their gradients, from kernel to kernel.

Each transfer and collective is applied to its operand's type by its primitive's typing rule. Each
kernel must then get the values of its signature.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from piper.ir.instructions import (
    Collective,
    Compute,
    Copy,
    Instruction,
    Load,
    Program,
    Receive,
    ReceiveSaved,
    RunRule,
    Send,
    SendReceive,
    SendSaved,
    Store,
)
from piper.ir.mesh import size_of
from piper.ir.nodes import Devices
from piper.ir.ops import Operand
from piper.ir.primitives import Conversion, ManyToMany, Shift, Transfer, TypeMismatch
from piper.ir.signatures import Declared, shifted
from piper.ir.types import OPAQUE, Partial, Routed, Type, axes_where, lie_alike
from piper.util import printing
from piper.util.speed import cache_by_identity
from piper.verifier.deadlock import Meeting, Stretch
from piper.verifier.refusal import refuse
from piper.verifier.rules import is_first, is_last, whole_of

_Value = tuple[Declared, int]
"""What a value is, and its microbatch."""

Values = dict[str, _Value]
"""By name. It lacks what was made from something wrong, which the next kernel then misses."""


class _Mismatch(NamedTuple):
    program: Program
    instruction: Instruction
    operand: Operand
    wanted: _Value


def check_activations(stretches: Iterable[Stretch]) -> None:
    """Raises `PlanError` if a kernel, or the host, would get something other than it declares."""
    _Checker().check(stretches)


class _Checker:
    """The values of all cohorts. Microbatches share their types, so each rule is applied once to each."""

    def __init__(self) -> None:
        self.values: dict[Devices, Values] = defaultdict(dict)
        self.under_way: dict[tuple[str, Devices], list[_Value | None]] = {}
        """The results of conversions that have begun and not ended, by the cohort that is to get them."""
        self.mismatches: list[_Mismatch] = []
        self.is_as_declared = cache_by_identity(_is_as_declared)
        self.added, self.converted = cache_by_identity(_added), cache_by_identity(_converted)

    def check(self, stretches: Iterable[Stretch]) -> None:
        checks: dict[type, Callable[[Program, Any, Values], None]] = {
            Compute: self.compute,
            Load: self.load,
            Store: self.store,
            Copy: self.copy,
            RunRule: self.convert,
        }
        for program, local, meeting in stretches:
            own = self.values[program.devices]
            for instruction in local:
                if check := checks.get(type(instruction)):
                    check(program, instruction, own)
            if meeting:
                self.communicate(meeting)
        if self.mismatches:  # only now is it known what the other meshes have
            first = self.mismatches[0]
            refuse(first.program, first.instruction, _cause(first, self.values))

    def compute(self, program: Program, kernel: Compute, own: Values) -> None:
        signature, microbatch = kernel.signature, kernel.microbatch
        for name, declared in zip(kernel.writes, signature.gives, strict=True):
            own[name] = declared, microbatch
        for operand, declared in zip(kernel.reads, signature.takes, strict=True):
            if not self.holds(own, operand, wanted := (declared, microbatch)):
                self.mismatches.append(_Mismatch(program, kernel, operand, wanted))

    def load(self, program: Program, load: Load, own: Values) -> None:
        own[load.value] = load.holds, load.slot.microbatch

    def store(self, program: Program, store: Store, own: Values) -> None:
        operand, wanted = (store.value,), (store.holds, store.slot.microbatch)
        if not self.holds(own, operand, wanted):
            self.mismatches.append(_Mismatch(program, store, operand, wanted))

    def holds(self, own: Values, operand: Operand, wanted: _Value) -> bool:
        given = own.get(operand[0]) if len(operand) == 1 else self.sum(own, operand)
        if not given or given[1] != wanted[1]:
            return False
        return given[0] is wanted[0] or self.is_as_declared(given[0], wanted[0])

    def sum(self, own: Values, operand: Operand) -> _Value | None:
        """The sum of an operand's terms. None if one is missing, repeated, or lies unlike the rest."""
        if len(operand) == 1:
            return own.get(operand[0])
        if not operand or not all(map(own.__contains__, operand)):
            return None
        parts, microbatches = zip(*map(own.__getitem__, operand), strict=True)
        total = self.added(*parts)
        return (total, microbatches[0]) if total and len(set(microbatches)) == 1 else None

    def result(self, conversion: Conversion | None, own: Values, operand: Operand) -> _Value | None:
        if conversion and (given := self.sum(own, operand)):
            if result := self.converted(conversion, given[0]):
                return result, given[1]
        return None

    def communicate(self, meeting: Meeting) -> None:
        first = meeting[0][1]
        if isinstance(first, Collective):
            for program, instruction in meeting:
                assert isinstance(instruction, Collective)
                self.convert(program, instruction, self.values[program.devices])
        elif isinstance(first, SendSaved | ReceiveSaved):
            self.send_saved(meeting)
        elif first.wire is None:
            self.transfer(meeting)

    def convert(self, program: Program, instruction: Collective | RunRule, own: Values) -> None:
        """Follows a conversion of activations, for each operand: opening a route takes counts too."""
        if not instruction.like or instruction.wire:
            return
        conversion, cohort = instruction.conversion, program.devices
        if conversion and isinstance(conversion.primitive, Transfer):
            cohort = conversion.primitive.target
        key = whole_of(instruction), cohort
        if is_first(instruction):
            self.under_way[key] = [self.result(conversion, own, each) for each in instruction.reads]
        if is_last(instruction):
            _deliver(self.under_way.pop(key, ()), own, instruction.writes)

    def transfer(self, meeting: Meeting) -> None:
        """Follows a transfer. Several cohorts may send, and all must then send the same."""
        results = [self.sent(each, p.devices) for p, each in meeting if isinstance(each, Send)]
        if results and results.count(results[0]) == len(results):
            for program, instruction in meeting:
                if isinstance(instruction, Receive | SendReceive):
                    _deliver(results[:1], self.values[program.devices], instruction.writes)

    def sent(self, send: Send, cohort: Devices) -> _Value | None:
        """The value that a send delivers. None unless it takes the routes that its primitive names."""
        if not (send.conversion and send.reads):
            return None
        primitive = send.conversion.primitive
        if send.routes != (primitive.routes if isinstance(primitive, ManyToMany) else None):
            return None
        return self.result(send.conversion, self.values[cohort], send.reads[0])

    def copy(self, program: Program, copy: Copy, own: Values) -> None:
        given = self.sum(own, copy.reads[0])
        if given and copy.writes and given[0].type.memory == "device":
            own[copy.writes[0]] = _moved(given, memory="host")
        elif given and copy.changes and given[0].type.memory == "host":
            own[copy.changes[0]] = _moved(given, memory="device")

    def send_saved(self, meeting: Meeting) -> None:
        [(source, send)] = [(p.devices, e) for p, e in meeting if isinstance(e, SendSaved)]
        [(target, receive)] = [(p.devices, e) for p, e in meeting if isinstance(e, ReceiveSaved)]
        if given := self.sum(self.values[source], send.reads[0]):
            [name] = (*receive.writes, *receive.changes)
            self.values[target][name] = _moved(given, mesh=target)


def _is_as_declared(given: Declared, wanted: Declared) -> bool:
    return given.terms == wanted.terms and lie_alike(given.type, wanted.type)


def _added(*parts: Declared) -> Declared | None:
    terms, type_ = [term for part in parts for term in part.terms], parts[0].type
    if len(set(terms)) < len(terms) or not all(lie_alike(part.type, type_) for part in parts):
        return None
    return Declared(frozenset(terms), type_)


def _converted(conversion: Conversion, given: Declared) -> Declared | None:
    if given.type.mesh == conversion.mesh:
        with suppress(TypeMismatch):
            terms, primitive = given.terms, conversion.primitive
            if isinstance(primitive, Shift):
                terms = shifted(terms, primitive.by, size_of(primitive.axes))
            return Declared(terms, conversion.result(given.type))
    return None


def _moved(value: _Value, **place: Any) -> _Value:
    (terms, type_), microbatch = value
    return Declared(terms, type_._replace(**place)), microbatch


def _deliver(results: Iterable[_Value | None], into: Values, names: Sequence[str]) -> None:
    for name, result in zip(names, results, strict=False):
        if result:
            into[name] = result


def _cause(mismatch: _Mismatch, values: dict[Devices, Values]) -> str:
    """Finds a term that did not arrive as it should, and says how far it got."""
    wanted, microbatch = mismatch.wanted
    lacking = set(wanted.terms)
    read = filter(None, map(values[mismatch.program.devices].get, mismatch.operand))
    for given, its_microbatch in read:
        if its_microbatch == microbatch and lie_alike(given.type, wanted.type):
            lacking -= given.terms
    if not lacking:
        return f"{' + '.join(mismatch.operand)} is not what it takes, or does not exist yet"
    term = min(lacking)
    copies = [
        value.type
        for own in values.values()
        for value, its_microbatch in own.values()
        if term in value.terms and its_microbatch == microbatch
    ]
    return f"it needs {term} of microbatch {microbatch}, {_missing_step(wanted.type, copies)}"


def _missing_step(wanted: Type, copies: Sequence[Type]) -> str:
    """Names the first step of the standard rule that none of the value's `copies` has taken."""
    if not copies:
        return "which nothing makes, or no shift brings round its ring"
    routed = axes_where(wanted, Routed)
    if not routed and all(axes_where(copy, Routed) for copy in copies):
        return "but no all-to-all brings its rows back from where they were routed"
    if all(axes_where(copy, Partial) for copy in copies):
        return "but each device has only its own term, as no all-reduce combines them"
    if wanted.array == OPAQUE and not all(lie_alike(copy, wanted) for copy in copies):
        return "but no reload brings it back from where it was offloaded"
    here = [copy for copy in copies if copy.mesh == wanted.mesh]
    if not here:
        return f"but no transfer brings it from {printing.devices(copies[0].mesh)}"
    if all(axes_where(copy, Routed) != routed for copy in here):
        return "but no all-to-all routes its rows"
    return f"as {wanted}, but it reads another value"
