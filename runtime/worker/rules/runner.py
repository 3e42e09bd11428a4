"""Runs the phases of rules, on the values that the executor holds."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from piper.frontends.rules.steps import Communicating, RuleCode
from piper.frontends.util.arrays import as_tensor, dtype_of
from piper.frontends.util.torch_internals import storage
from piper.ir.instructions import RunRule
from piper.ir.primitives import AllToAll
from piper.ir.traced_rules import RuleBundle, carried_name, result_name
from piper.runtime.devices.base import Backend
from piper.runtime.messages import RuleSpec, StepOutput
from piper.runtime.worker.communication import Communicator
from piper.runtime.worker.moe.token_dispatcher import Capped
from piper.runtime.worker.rules import wires
from piper.runtime.worker.rules.states import OnDevice, StateJournal
from piper.runtime.worker.shards import FlatTensor
from piper.runtime.worker.state import State

Receiver = Callable[[torch.Tensor], object]
"""Copies a rule's result to where it belongs."""


@dataclass
class _Carried:
    """What one phase of a rule leaves for the next. The lists go by the members' positions."""

    tensors: list[dict[int, torch.Tensor]]
    operands: Sequence[torch.Tensor] = ()
    route: Capped | None = None
    """In the place of an all-to-all to experts or back: the rows' seats."""


class _InPhase(OnDevice, Communicating):
    """One member while a phase runs its segment."""

    sending: torch.Tensor
    results: Callable[[int], torch.Tensor]
    receiver: Receiver

    def send(self, call: int, operand: torch.Tensor) -> None:
        rows = self.sending
        if rows.is_contiguous():
            rows.view_as(operand).copy_(operand)
        else:
            rows.copy_(operand.reshape(rows.shape))

    def received(self, call: int) -> torch.Tensor:
        return self.results(call).reshape(self._member.traced.result_shapes[call])

    def deliver(self, result: torch.Tensor) -> None:
        # A view of `x`, such as its transpose, cannot be copied over `x` as it is.
        is_view = self._x is not None and storage(result) == storage(self._x)
        self.receiver(result.clone() if is_view else result)


@dataclass
class RuleRunner:
    """Runs the rules of one step. Each phase is issued to the current lane."""

    device: Backend
    specs: Mapping[str, RuleSpec]
    state: State
    communicator: Communicator
    output: StepOutput
    may_skip: bool
    """Whether the step may turn out not to count."""
    journal: StateJournal = field(init=False)

    def __post_init__(self) -> None:
        self.journal = StateJournal(self.state.rule_states)

    def begin_step(self) -> None:
        """Gives their first states to the rules that follow the update, from the weights as they are."""
        for spec in self.specs.values():
            if spec.follows_update and not self.state.rule_states.keys() >= spec.states:
                self._prepare(spec, spec.bundle, _weights_of(spec, self.state), may_be_undone=False)

    def run(self, instruction: RunRule) -> None:
        phase, values = instruction.phase, self.communicator.values
        spec = self.specs[phase.rule]
        bundle = self.communicator.bundle(phase.rule, instruction.like)
        carried = self._carried(instruction, spec, bundle)
        results = {}
        for round_ in bundle.results_taken(phase.number):
            wire = values[result_name(phase.rule, round_)]
            self.device.use([wire])
            results[round_] = wires.result_views(bundle, round_, wire)
        sending: Mapping[int, torch.Tensor] = {}
        receivers: Sequence[Receiver] = ()
        if phase.sends:
            array = bundle.rounds[phase.number].call.operand
            wire = torch.empty(array.shape, dtype=dtype_of(array), device=self.device.where)
            values[phase.sends], sending = wire, wires.operand_views(bundle, phase.number, wire)
        else:
            receivers = self._receivers(instruction, spec, bundle, carried)

        # The meshes that share a tied weight must draw the same numbers for it, but microbatches not.
        occasion = "" if spec.follows_update or bundle.by_weight else phase.rule
        for position, number in bundle.parts(phase.number):
            member = bundle.members[position]
            x = carried.operands[position] if carried.operands else None
            around = _InPhase(self.device, spec, member, x, self.state.rule_states)
            around.seed = f"{self.communicator.given.seed} {occasion} {member.state_prefix}"
            around.results = partial(_result, bundle, results, position)
            if phase.sends:
                around.sending = sending[position]
            else:
                around.receiver = receivers[position]
            code: RuleCode = member.traced.code
            self.device.use(carried.tensors[position].values())
            code.functions[number](carried.tensors[position], around)

        if phase.number + 1 >= bundle.operand_phases:
            carried.operands = ()
        if phase.carries:
            values[phase.carries] = carried
        elif carried.route and phase.is_last:
            values.update(dict.fromkeys(instruction.writes[1:], carried.route))

    def _carried(self, instruction: RunRule, spec: RuleSpec, bundle: RuleBundle) -> _Carried:
        """What the phase goes on with. The first on a device takes the operand, and readies the states."""
        phase = instruction.phase
        if (before := carried_name(phase.rule, phase.number - 1)) in phase.takes:
            carried: _Carried = self.communicator.values[before]
            return carried
        carried = _Carried([{} for _ in bundle.members])
        primitive = instruction.conversion and instruction.conversion.primitive
        if spec.follows_update:
            carried.operands = _weights_of(spec, self.state)
        elif isinstance(primitive, AllToAll):
            carried.route, seated = self.communicator.seat(instruction, primitive)
            carried.operands = [seated]
        elif phase.number == 0:
            carried.operands = _members(bundle, self.communicator.operand(instruction))
        may_be_undone = not self.output.updated if spec.follows_update else self.may_skip
        self._prepare(spec, bundle, carried.operands, may_be_undone)
        return carried

    def _prepare(
        self,
        spec: RuleSpec,
        bundle: RuleBundle,
        operands: Sequence[torch.Tensor],
        may_be_undone: bool,
    ) -> None:
        for position, member in enumerate(bundle.members):
            x = operands[position] if operands else None
            around = OnDevice(self.device, spec, member, x, self.state.rule_states)
            for name in member.traced.states:
                if around.key(name) in spec.states:  # a transfer's other end has the rest
                    self.journal.prepare(around, name, may_be_undone)

    def _receivers(
        self, instruction: RunRule, spec: RuleSpec, bundle: RuleBundle, carried: _Carried
    ) -> Sequence[Receiver]:
        """For each member: what takes its result."""
        if spec.follows_update:
            return list(self._weight_setters(spec))
        if instruction.writes:
            return [partial(self._write, instruction, carried.route)]
        memory = _members(bundle, self.communicator.memory(instruction))
        return [each.add_ if instruction.accumulates else each.copy_ for each in memory]

    def _write(self, instruction: RunRule, route: Capped | None, result: torch.Tensor) -> None:
        assert instruction.conversion
        primitive = instruction.conversion.primitive
        if route and isinstance(primitive, AllToAll) and primitive.leg == "back":
            result = route.unseat(result)
        value = self.device.empty(tuple(result.shape), result.dtype).copy_(result)
        self.communicator.values[instruction.writes[0]] = value

    def _weight_setters(self, spec: RuleSpec) -> Iterator[Receiver]:
        for member in spec.bundle.members:
            if not self.output.updated:  # the others are waiting, so the rule runs all the same
                yield lambda result: None
            elif spec.stored:
                yield partial(_fill, self.state.shards[spec.stored].weights.tensor)
            else:
                yield partial(self.state.put, self.state.portions[member.name])


def restart_states(
    device: Backend, specs: Iterable[RuleSpec], state: State, weights: Set[str]
) -> None:
    """Makes again the states that rules after the update have made from these weights, which have been
    given new values. An outer optimizer would otherwise go on from the old ones."""
    for spec in (spec for spec in specs if spec.follows_update):
        for member, x in zip(spec.bundle.members, _weights_of(spec, state), strict=True):
            around, code = OnDevice(device, spec, member, x, state.rule_states), member.traced.code
            for name in code.from_operand:
                if (old := state.rule_states.get(around.key(name))) is None:
                    continue
                if spec.stored:
                    shard = state.shards[spec.stored].weights
                    stale = replace(shard, tensor=old)
                    fresh = replace(shard, tensor=around.first_value(name))
                    for weight in weights & stale.views.keys():
                        stale.views[weight].copy_(fresh.views[weight])
                elif member.name in weights:
                    old.copy_(around.first_value(name))


def _weights_of(spec: RuleSpec, state: State) -> list[torch.Tensor]:
    """The operands of a rule that follows the update."""
    if spec.stored:
        shard = state.shards[spec.stored].weights.tensor
        # Owners have shards of different sizes, and the rule is traced on the largest.
        padding = spec.bundle.members[0].traced.operand.size - len(shard)
        return [torch.nn.functional.pad(shard, (0, padding)) if padding > 0 else shard]
    members = spec.bundle.members
    return [as_tensor(state.weight(m.name)).detach().view(m.traced.operand.shape) for m in members]


def _fill(shard: torch.Tensor, padded: torch.Tensor) -> None:
    shard.copy_(padded[: len(shard)])


def _members(bundle: RuleBundle, value: Any) -> list[torch.Tensor]:
    """Each member's part of a value, in the shape that its rule was traced on."""
    if not bundle.by_weight:
        return [value.tensor if isinstance(value, FlatTensor) else as_tensor(value)]
    arrays = [member.traced.operand for member in bundle.members]
    if isinstance(value, FlatTensor):
        parts = [value.views[member.name] for member in bundle.members]
    else:
        parts = value.split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def _result(
    bundle: RuleBundle, results: Mapping[int, Mapping[int, torch.Tensor]], position: int, call: int
) -> torch.Tensor:
    return results[bundle.round_of[position, call]][position]
