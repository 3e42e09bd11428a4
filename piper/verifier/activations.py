"""Follows what each activation and its gradient is, from kernel to kernel.

A transfer keeps a value's type, an all-reduce completes a partial one, and an all-to-all moves its
rows. Each kernel must get the types of its signature.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from piper.ir.instructions import (
    AllToAll,
    Combine,
    Compute,
    Instruction,
    Load,
    Program,
    Receive,
    Send,
    Store,
)
from piper.ir.nodes import Devices
from piper.ir.ops import Operand, ValueId
from piper.ir.signatures import Partial, Type, activation
from piper.util import printing
from piper.verifier.deadlock import Meeting
from piper.verifier.refusal import refuse


class _Value(NamedTuple):
    type: Type
    microbatch: int


Values = dict[str, _Value]
"""By name. It lacks what was made from something wrong, which the next kernel then misses."""


class _Mismatch(NamedTuple):
    program: Program
    instruction: Instruction
    operand: Operand
    wanted: _Value


def check_activations(meetings: Iterable[Meeting]) -> None:
    """Raises `PlanError` if a kernel, or the host, would get something other than it declares."""
    values: dict[Devices, Values] = defaultdict(dict)
    mismatches: list[_Mismatch] = []
    for meeting in meetings:
        program, instruction = meeting[0]
        own = values[program.devices]
        match instruction:
            case Compute(signature=signature, microbatch=microbatch):
                for operand, type_ in zip(instruction.reads, signature.takes, strict=True):
                    if _sum(own, operand) != (wanted := _Value(type_, microbatch)):
                        mismatches.append(_Mismatch(program, instruction, operand, wanted))
                for name, type_ in zip(instruction.writes, signature.gives, strict=True):
                    own[name] = _Value(type_, microbatch)
            case Load(slot=slot):
                own[str(slot)] = _whole(slot)
            case Store(slot=slot) if own.get(str(slot)) != _whole(slot):
                mismatches.append(_Mismatch(program, instruction, (str(slot),), _whole(slot)))
            case Combine():
                _combine(own, instruction)
            case AllToAll():
                _route(own, instruction)
            case Send() | Receive():
                _transfer(values, meeting)
    if mismatches:  # only now is it known what the other meshes have
        first = mismatches[0]
        refuse(first.program, first.instruction, _cause(first, values))


def _whole(slot: ValueId) -> _Value:
    return _Value(Type(frozenset([activation(slot.value)])), slot.microbatch)


def _sum(own: Values, operand: Operand) -> _Value | None:
    """None if a term is missing, is there twice, or lies otherwise than the rest."""
    if len(operand) == 1:
        return own.get(operand[0])
    if not operand or any(name not in own for name in operand):
        return None
    parts = [own[name] for name in operand]
    terms = [term for part in parts for term in part.type.terms]
    layouts = {(part.type.partial, part.type.routed, part.microbatch) for part in parts}
    if len(layouts) > 1 or len(set(terms)) < len(terms):
        return None
    partial, routed, microbatch = layouts.pop()
    return _Value(Type(frozenset(terms), partial, routed), microbatch)


def _combine(own: Values, combine: Combine) -> None:
    value = _sum(own, combine.reads[0])
    if value and value.type.partial == Partial(combine.how, combine.groups):
        own[combine.writes[0]] = _Value(value.type._replace(partial=None), value.microbatch)


def _route(own: Values, exchange: AllToAll) -> None:
    """The all-to-all that opens a route takes the counts along with the rows."""
    is_return = exchange.routing.leg == "to tokens"
    before, after = (exchange.groups, ()) if is_return else ((), exchange.groups)
    for operand, name in zip(exchange.reads, exchange.writes, strict=False):
        value = _sum(own, operand)
        if value and value.type.routed == before:
            own[name] = _Value(value.type._replace(routed=after), value.microbatch)


def _transfer(values: dict[Devices, Values], meeting: Meeting) -> None:
    [(source, send)] = [(p.devices, each) for p, each in meeting if isinstance(each, Send)]
    [(target, receive)] = [(p.devices, each) for p, each in meeting if isinstance(each, Receive)]
    for operand, name in zip(send.reads, receive.writes, strict=False):
        if value := _sum(values[source], operand):
            values[target][name] = value


def _cause(mismatch: _Mismatch, values: dict[Devices, Values]) -> str:
    """Finds a term that did not arrive as it should, and says how far it got."""
    mesh, (wanted, microbatch) = mismatch.program.devices, mismatch.wanted
    lacking = set(wanted.terms)
    for name in mismatch.operand:
        given = values[mesh].get(name)
        if given and given == _Value(wanted._replace(terms=given.type.terms), microbatch):
            lacking -= given.type.terms
    if not lacking:
        return f"{' + '.join(mismatch.operand)} is not what it takes, or does not exist yet"
    term = min(lacking)
    copies = [
        (place, value.type)
        for place, own in values.items()
        for value in own.values()
        if term in value.type.terms and value.microbatch == microbatch
    ]
    return f"it needs {term} of microbatch {microbatch}, {_missing_step(mesh, wanted, copies)}"


def _missing_step(mesh: Devices, wanted: Type, copies: Sequence[tuple[Devices, Type]]) -> str:
    """A value returns from the experts, is completed, is transferred and is routed, in that order."""
    if not copies:
        return "which nothing makes"
    if not wanted.routed and all(type_.routed for _, type_ in copies):
        return "but no all-to-all brings its rows back from the experts"
    if all(type_.partial for _, type_ in copies):
        return "but each device has only its own term, as no all-reduce combines them"
    here = [type_ for place, type_ in copies if place == mesh]
    if not here:
        return f"but no transfer brings it from {printing.devices(copies[0][0])}"
    if all(type_.routed != wanted.routed for type_ in here):
        return "but no all-to-all takes its rows to the experts"
    return "but it reads another value"
