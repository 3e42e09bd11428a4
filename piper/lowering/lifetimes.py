"""Decides how long each value of a program lives, and when compute waits for communication.

A value can be freed only once compute has waited for all that use it. Waiting at once for a send or a
collective would leave nothing to overlap it with. So each gets an *end*: a later step, by which it has
probably finished, and after which compute waits for it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

from piper.ir.instructions import (
    Allocate,
    Collective,
    Computation,
    Compute,
    RunRule,
    Send,
    SendReceive,
    SendSaved,
)
from piper.ir.ops import Buffer
from piper.lowering.offloading import offload_ends
from piper.lowering.prefetch import WINDOW
from piper.lowering.steps import LaneTrack, ProgramStep
from piper.passes.dag import Dag

_COLLECTIVE_OR_RULE = Collective | RunRule
_EXCHANGES = Collective | RunRule | SendReceive

_Ends = Iterator[tuple[ProgramStep, ProgramStep]]
"""Steps that run beside the kernels, each with its end."""


class Lifetimes:
    """What is waited for, and what is freed, after each of a cohort's `steps`. Its `state` stays."""

    def __init__(self, dag: Dag, steps: Sequence[ProgramStep], state: Collection[str]) -> None:
        self._dag, self._steps, self._state = dag, steps, state
        buffers = dag.flow.buffers
        self._cast_shards = {name for name in buffers if buffers[name].role == "cast shard"}
        phases = (step.main.phase for step in steps if isinstance(step.main, RunRule))
        self._rule_values = {value for phase in phases for value in (*phase.takes, *phase.gives)}
        """The values that only rules use. Their memory is that of the rule's own lane."""

        self.awaited: dict[int, list[ProgramStep]] = defaultdict(list)
        """By position: the steps that compute waits for after that one."""
        self.freed: dict[int, list[str]] = defaultdict(list)
        """By position: the values that compute frees then."""
        self.freed_on_lane: dict[int, list[str]] = defaultdict(list)
        """By position: the values of rules that the step's own lane frees, without a wait."""
        ends = self._ends()
        for launch, end in ends.items():
            self.awaited[end.position].append(launch)
        self._place_frees(ends)

    def _place_frees(self, ends: Mapping[ProgramStep, ProgramStep]) -> None:
        last_kernel = next(s.position for s in reversed(self._steps) if isinstance(s.main, Compute))
        for value, users in self._users().items():
            if value in self._rule_values and not isinstance(users[-1].main, Send):
                self.freed_on_lane[users[-1].position].append(value)
                continue
            # Were a cast shard freed any sooner, compute would wait for a gather.
            last = last_kernel if value in self._cast_shards else 0
            for user in users:
                if (position := ends.get(user, user).position) > last:
                    last = position
            self.freed[last].append(value)
            self.awaited[last] += users

    def _users(self) -> dict[str, list[ProgramStep]]:
        """The steps that use each of the values that are to be freed."""
        users: dict[str, list[ProgramStep]] = defaultdict(list)
        for step in self._steps:
            for value in step.reads + step.writes + step.changes:
                users[value].append(step)
        for value in self._state:
            users.pop(value, None)
        return users

    def _ends(self) -> dict[ProgramStep, ProgramStep]:
        """The end of each step that has one."""
        steps = self._steps
        ends = dict([*self._send_ends(), *self._parameter_ends(), *self._exchange_ends()])
        ends |= self._phase_ends(ends)
        for launch, end in offload_ends(self._dag, [step.main for step in steps]):
            ends[steps[launch]] = steps[end]
        return ends

    def _send_ends(self) -> _Ends:
        """A send ends once its lane has begun to send `WINDOW` more microbatches.

        That of an activation may end sooner: it has surely arrived when its microbatch comes back.
        """
        unfinished: dict[LaneTrack, dict[tuple[object, bool], list[ProgramStep]]]
        unfinished = defaultdict(dict)  # by lane, by microbatch, and by whether they go forward
        for step in self._steps:
            main = step.main
            if isinstance(main, Send) and not isinstance(main, SendSaved):
                node, batches = self._dag.ops[step.event].node, unfinished[step.track]
                batches.setdefault((node.microbatch, node.tags.get("PASS") == "F"), []).append(step)
                if len(batches) > WINDOW:
                    yield from ((send, step) for send in batches.pop(next(iter(batches))))
            elif isinstance(main, Compute) and main.pass_ != "F":
                for batches in unfinished.values():
                    for send in batches.pop((main.microbatch, True), ()):
                        yield send, step
        for batches in unfinished.values():
            yield from ((send, self._steps[-1]) for sends in batches.values() for send in sends)

    def _parameter_ends(self) -> _Ends:
        """A collective of weights or gradients ends with the next kernel, which it overlaps.

        It ends sooner if another buffer like its operand is allocated, or the update comes first.
        """
        buffers = self._dag.flow.buffers
        freed_elsewhere = {*self._state, *self._rule_values, *self._cast_shards}
        unfinished: dict[ProgramStep, Buffer | None] = {}
        for previous, step in pairwise(self._steps):
            main = step.main
            if isinstance(main, _COLLECTIVE_OR_RULE) and not main.like:
                if operands := [value for value in step.reads if value not in freed_elsewhere]:
                    unfinished[step] = buffers.get(operands[0])
            for launch, buffer in list(unfinished.items()) if unfinished else ():
                needs_its_memory = isinstance(main, Allocate) and main.buffer == buffer
                if needs_its_memory or isinstance(main, Computation):
                    del unfinished[launch]
                    yield launch, step if isinstance(main, Compute) else previous

    def _exchange_ends(self) -> _Ends:
        """A collective of activations ends with the first step that reads its result."""
        unfinished: dict[str, ProgramStep] = {}
        for step in self._steps:
            for value in step.reads:
                if value in unfinished:
                    yield unfinished.pop(value), step
            if isinstance(main := step.main, _EXCHANGES) and main.like and main.writes:
                if main.writes[0] not in self._rule_values:
                    unfinished[main.writes[0]] = step

    def _phase_ends(
        self, ends: Mapping[ProgramStep, ProgramStep]
    ) -> dict[ProgramStep, ProgramStep]:
        """The phases of a rule on an activation end when the rule's last step on this mesh does."""
        last_after: dict[str, ProgramStep] = {}  # for each value of a rule: that last step
        phase_ends = {}
        for step in reversed(self._steps) if self._rule_values else ():
            results = step.writes + step.changes
            last = next((last_after[value] for value in results if value in last_after), step)
            last_after |= dict.fromkeys(self._rule_values.intersection(step.reads), last)
            if isinstance(step.main, RunRule) and step.main.like and last in ends:
                phase_ends[step] = ends[last]
        return phase_ends
