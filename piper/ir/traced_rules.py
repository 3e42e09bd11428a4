"""What the compiler knows of a user's rule once it has been traced, and how a bucket's calls are merged.

A traced rule is a list of calls on `comm`, with a segment of local compute before each and one after the
last. The values of a bucket go through the rule together: their calls are merged into rounds, each of
which is one collective, and the segments that come before a round are one phase.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from piper.ir.mesh import SubAxes
from piper.ir.op_lists import Operator
from piper.ir.primitives import Primitive, Transfer
from piper.ir.regions import Array

Rule = Callable[[Any, Any], Any]
"""`rule(x, comm) -> y`: torch code on one value."""


class RuleContext(NamedTuple):
    """Where a rule is applied."""

    axes: SubAxes
    """Those that its `comm` spans."""
    replaced: Primitive | None
    """None after the update."""


class CommCall(NamedTuple):
    """One call on `comm`, or several that travel as one."""

    primitive: Primitive
    operand: Array


class RuleSegment(NamedTuple):
    """A rule's local compute between two calls on `comm`."""

    operators: tuple[Operator, ...]
    uses_operand: bool
    """Whether it, or a later segment, reads the memory of `x`."""
    peak_bytes: int
    """The most that the rule's own tensors take while it runs."""
    carried_bytes: int
    """What they still take at its end."""


@dataclass(frozen=True, eq=False)
class TracedRule:
    """One rule on one array."""

    operand: Array
    calls: tuple[CommCall, ...]
    segments: tuple[RuleSegment, ...]
    """One before each call, and one after the last. For a transfer, that one is the receiver's."""
    states: Mapping[str, Array]
    receivers_states: frozenset[str]
    """For a transfer: those that the receiver has. The sender has the others."""
    key: str
    """Equal for those that do the same work."""
    elementwise_key: str | None
    """If it treats every element alike: equal for those that do the same to each, whatever the shape."""
    doubt: str | None
    """What the user is to be warned of."""
    code: Any
    """What a worker runs, of which the compiler knows nothing."""

    @cached_property
    def result_shapes(self) -> list[tuple[int, ...]]:
        """The shape of each call's result."""
        return [primitive.describe(operand).shape for primitive, operand in self.calls]


class Tracer(Protocol):
    """A user's rule, with the traces that have been made of it."""

    @property
    def name(self) -> str: ...

    def trace(self, context: RuleContext, operand: Array, name: str) -> TracedRule:
        """Raises `StrategyError`, with the rule's own line, if it cannot run on the value `name`."""


class Member(NamedTuple):
    """One of the values that go through a rule together."""

    name: str
    traced: TracedRule
    state_prefix: str
    """What goes before the name of each of its states, among all that a device has."""


class Round(NamedTuple):
    """Calls of several members that travel as one."""

    call: CommCall
    parts: tuple[tuple[int, int], ...]
    """The position of each member that takes part, and the number of its call."""


@dataclass(frozen=True, eq=False)
class RuleBundle:
    """A rule on all the values that one node carried, or on the weights of one bucket."""

    members: tuple[Member, ...]
    by_weight: bool
    """Whether each member is one weight, or its gradient. If not, there is one, for the whole value."""

    @cached_property
    def rounds(self) -> tuple[Round, ...]:
        """The merged calls. A round has the next call of the member with the most left, and its like."""
        made, rounds = [0] * len(self.members), []
        while pending := {
            position: member.traced.calls[made[position] :]
            for position, member in enumerate(self.members)
            if member.traced.calls[made[position] :]
        }:
            leader = max(pending.values(), key=len)[0]
            alike = {
                at: calls[0] for at, calls in pending.items() if _travel_alike(calls[0], leader)
            }
            if len(alike) > 1:
                size = sum(call.operand.size for call in alike.values())
                leader = leader._replace(operand=replace(leader.operand, shape=(size,)))
            rounds.append(Round(leader, tuple((at, made[at]) for at in alike)))
            for position in alike:
                made[position] += 1
        return tuple(rounds)

    def parts(self, phase: int) -> Sequence[tuple[int, int]]:
        """The segments of one phase: the position of each member, and the number of its segment."""
        if phase < len(self.rounds):
            return self.rounds[phase].parts
        return [(at, len(member.traced.calls)) for at, member in enumerate(self.members)]

    def segments(self, phase: int) -> Iterator[RuleSegment]:
        return (self.members[at].traced.segments[number] for at, number in self.parts(phase))

    @cached_property
    def round_of(self) -> dict[tuple[int, int], int]:
        """The round of each call, by its member's position and its own number."""
        return {part: number for number, round_ in enumerate(self.rounds) for part in round_.parts}

    @property
    def is_transfer(self) -> bool:
        return bool(self.rounds) and isinstance(self.rounds[0].call.primitive, Transfer)

    def results_taken(self, phase: int) -> Sequence[int]:
        """The rounds whose results one phase is given."""
        if self.is_transfer:
            return range(len(self.rounds)) if phase == len(self.rounds) else ()
        return sorted({self.round_of[at, number - 1] for at, number in self.parts(phase) if number})

    @cached_property
    def operand_phases(self) -> int:
        """How many of the first phases need the operand."""
        phases = range(len(self.rounds) + 1)
        using = [p for p in phases if any(segment.uses_operand for segment in self.segments(p))]
        return max(using, default=0) + 1

    def carried_bytes(self, phase: int) -> int:
        """What the members' own tensors take after a phase."""
        latest = {at: number for earlier in range(phase + 1) for at, number in self.parts(earlier)}
        members = self.members
        return sum(members[at].traced.segments[n].carried_bytes for at, n in latest.items())

    def workspace_bytes(self, phase: int) -> int:
        """The most that a phase needs beyond that."""
        return max(segment.peak_bytes - segment.carried_bytes for segment in self.segments(phase))

    def states(self, on_receiver: bool = False) -> dict[str, Array]:
        """The members' states on the sender or the receiver, by their names among a device's."""
        return {
            member.state_prefix + name: array
            for member in self.members
            for name, array in member.traced.states.items()
            if (name in member.traced.receivers_states) == on_receiver
        }

    @property
    def structure(self) -> Hashable:
        """Equal for bundles that the same instructions can run, on the same state."""
        primitives = tuple(round_.call.primitive for round_ in self.rounds)
        states = tuple(self.states().items()), tuple(self.states(on_receiver=True).items())
        return primitives, self.operand_phases, states


def _travel_alike(first: CommCall, second: CommCall) -> bool:
    return first.primitive == second.primitive and first.operand.dtype == second.operand.dtype


class Phase(NamedTuple):
    """The local compute of a rule before one of its rounds, or after the last."""

    rule: str
    """The rule's application, as `Dag.rules` names it."""
    number: int
    """How many rounds come before it."""
    takes: tuple[str, ...]
    """The rule's own values that it reads: the results of rounds, and what the phase before carried."""
    sends: str | None
    """The operand of the next round. The last phase has none."""
    primitive: Primitive | None
    """Of that round."""
    carries: str | None
    """The tensors that the next phase on the same device goes on with."""

    @property
    def gives(self) -> tuple[str, ...]:
        return tuple(name for name in (self.sends, self.carries) if name)

    @property
    def is_last(self) -> bool:
        return self.sends is None


def result_name(rule: str, round_: int) -> str:
    """The name of what one round of a rule gives."""
    return f"{rule}/got.{round_}"


def carried_name(rule: str, phase: int) -> str:
    return f"{rule}/kept.{phase}"


def phase_of(rule: str, bundle: RuleBundle, number: int) -> Phase:
    """One phase of the application `rule`, with the names of its values."""
    rounds = len(bundle.rounds)
    # A transfer's last phase is on the receiver, and so starts with nothing.
    on_one_device = range(rounds if bundle.is_transfer else rounds + 1)
    takes = [result_name(rule, round_) for round_ in bundle.results_taken(number)]
    if number in on_one_device[1:]:
        takes.append(carried_name(rule, number - 1))
    carries = carried_name(rule, number) if number in on_one_device[:-1] else None
    if number == rounds:
        return Phase(rule, number, tuple(takes), None, None, carries)
    primitive = bundle.rounds[number].call.primitive
    return Phase(rule, number, tuple(takes), f"{rule}/sent.{number}", primitive, carries)
