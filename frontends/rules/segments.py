"""Cuts a traced rule into the segments between its calls on `comm`, and counts their work and memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from piper.errors import StrategyError
from piper.frontends.rules.dependence import Marks, needed, spread, with_frees
from piper.frontends.rules.recorder import RuleTape
from piper.frontends.rules.steps import (
    Deliver,
    RuleStep,
    RunOperator,
    RunUntraced,
    SendOperand,
    TakeOperand,
    TakeResult,
    TakeState,
    operator_named,
)
from piper.frontends.util.arrays import array_of
from piper.frontends.util.torch_formulas import needs_formula
from piper.ir.op_lists import Operator, Unpriced
from piper.ir.traced_rules import RuleSegment

Steps = tuple[RuleStep, ...]
_SENDER, _RECEIVER = frozenset(["sender"]), frozenset(["receiver"])
_MATMULS = ("aten.mm.", "aten.bmm.", "aten.addmm", "aten.baddbmm")


def on_one_device(tape: RuleTape) -> list[Steps]:
    """The segments of a rule whose devices all run the whole of it."""
    live = needed(tape, tape.steps, tape.states.values())
    return _cut(with_frees(_copying_if_changed(tape, live)))


def on_two_devices(tape: RuleTape) -> tuple[list[Steps], frozenset[str]]:
    """The segments of a transfer's rule, of which the last is the receiver's; and the receiver's states.

    Work on `x` is the sender's, and work on what has been sent the receiver's. Either does the rest.
    """

    def side(step: RuleStep, given: Marks) -> Marks:
        if isinstance(step.action, TakeOperand | SendOperand):
            return given | _SENDER
        return given | _RECEIVER if isinstance(step.action, TakeResult | Deliver) else given

    live = set(map(id, needed(tape, tape.steps, tape.states.values())))
    sides = [
        pair for pair in zip(tape.steps, spread(tape, side), strict=True) if id(pair[0]) in live
    ]
    for step, marks in sides:
        if marks == _SENDER | _RECEIVER:
            raise StrategyError(
                f"At {step.line}, it mixes what the sender has with what the receiver has.\n"
                "Pass all that the result needs of x through comm.send, and only once."
            )
    receivers = [step for step, marks in sides if marks != _SENDER]
    states = frozenset(_states_in(needed(tape, receivers))) | {
        name
        for name, number in tape.states.items()
        for step, marks in sides
        if marks == _RECEIVER and tape.memory(number) in map(tape.memory, step.changes)
    }
    senders = [step for step, marks in sides if marks != _RECEIVER]
    senders = needed(tape, senders, (tape.states[n] for n in tape.states.keys() - states))
    if shared := states.intersection(_states_in(senders)):
        raise StrategyError(
            f"Both the sender and the receiver use the state {min(shared)!r}, but they share no "
            "memory.\nGive each a state of its own."
        )
    receivers = needed(tape, receivers, (tape.states[name] for name in states))
    *sending, last, rest = _cut(with_frees(_copying_if_changed(tape, senders)))
    return [*sending, last + rest, with_frees(receivers)], states


def _states_in(steps: Sequence[RuleStep]) -> Iterator[str]:
    return (step.action.name for step in steps if isinstance(step.action, TakeState))


def initial_steps(tape: RuleTape, name: str) -> Steps:
    """The steps that deliver the first value of a state."""
    before, delivery = tape.initial[name]
    earlier = [
        step
        for step in tape.steps[:before]
        if not (isinstance(step.action, SendOperand) or step.is_check)
    ]
    steps = needed(tape, [*earlier, delivery])
    states = set(map(tape.memory, tape.states.values()))
    for step in steps:
        if isinstance(step.action, TakeResult) or states.intersection(
            map(tape.memory, step.changes)
        ):
            raise StrategyError(
                f"The first value of the state {name!r} depends on communication, or on a change to "
                f"another state, at {step.line}.\nMake it from x, or with torch.zeros_like."
            )
    return with_frees(_copying_if_changed(tape, steps))


def _copying_if_changed(tape: RuleTape, steps: Sequence[RuleStep]) -> list[RuleStep]:
    """`steps`, which take a copy of `x` if they change it in place: others may share its memory."""
    changed = {tape.memory(number) for step in steps for number in step.changes}
    return [
        replace(step, action=TakeOperand(copies=tape.memory(step.writes[0]) in changed))
        if isinstance(step.action, TakeOperand)
        else step
        for step in steps
    ]


def _cut(steps: Steps) -> list[Steps]:
    ends = [at + 1 for at, step in enumerate(steps) if isinstance(step.action, SendOperand)]
    return [steps[start:end] for start, end in zip([0, *ends], [*ends, len(steps)], strict=True)]


def described(tape: RuleTape, segments: Sequence[Steps]) -> tuple[RuleSegment, ...]:
    """What each segment computes and holds."""
    operand = tape.memory(0)
    not_its_own = set(map(tape.memory, tape.states.values()))
    if TakeOperand(copies=True) not in (step.action for steps in segments for step in steps):
        not_its_own.add(operand)
    live: set[int] = set()

    def held(but: set[int]) -> int:
        sizes = {tape.memory(n): tape.tensors[n].untyped_storage().nbytes() for n in live}
        return sum(nbytes for memory, nbytes in sizes.items() if memory not in but)

    results = []
    for steps in segments:
        # The plan counts the result of a call until the segment that is given it has ended.
        arrived = {tape.memory(s.writes[0]) for s in steps if isinstance(s.action, TakeResult)}
        peak = held(not_its_own)
        for step in steps:
            live.update(step.writes)
            peak = max(peak, held(not_its_own | arrived))
            live.difference_update(step.frees)
        carried = held(not_its_own)
        memory = {tape.memory(number) for step in steps for number in step.reads + step.writes}
        takes_operand = any(isinstance(step.action, TakeOperand) for step in steps)
        uses_operand = takes_operand or operand in memory & not_its_own
        operators = tuple(filter(None, (_operator(tape, step) for step in steps)))
        results.append(RuleSegment(operators, uses_operand, max(peak, carried), carried))
    return tuple(results)


def _operator(tape: RuleTape, step: RuleStep) -> Operator | None:
    """The work of one step. None if it does none."""
    action = step.action
    inputs = [tape.tensors[number] for number in step.reads]
    outputs = [tape.tensors[number] for number in step.writes]
    if isinstance(action, SendOperand | Deliver) or action == TakeOperand(copies=True):
        return Operator("pointwise", (), (), 2 * (inputs or outputs)[0].nbytes)
    if not isinstance(action, RunOperator | RunUntraced):
        return None
    is_view = set(map(tape.memory, step.writes)) <= set(map(tape.memory, step.reads))
    target = action.target if isinstance(action, RunOperator) else ""
    if (is_view and not step.changes) or target.startswith("aten.empty"):
        return None
    operands = inputs[1:] if target == "aten.copy_.default" else inputs
    moved = sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in (*operands, *outputs))
    if target.startswith(_MATMULS):
        result = outputs[0]
        flops = 2 * result.numel() * inputs[-1].shape[-2]
        shape = result.shape[:-2].numel(), result.shape[-2], result.shape[-1]
        return Operator("matmul", (), (), moved, flops, array_of(result).dtype, shape)
    if isinstance(action, RunUntraced):
        return Operator("other", (), (), moved, unpriced=Unpriced(action.name))
    if not target.startswith("aten.") or needs_formula(target.split(".")[1]):
        return Operator("other", (), (), moved, unpriced=Unpriced(target.rpartition(".")[0]))
    is_pointwise = target.count(".") == 2 and torch.Tag.pointwise in operator_named(target).tags
    return Operator("pointwise" if is_pointwise else "other", (), (), moved)
