"""Runs one device's instructions. It knows no strategy and no framework."""

import functools
import operator
import time
from collections.abc import Generator, Hashable, Mapping, Sequence, Set
from contextlib import nullcontext
from typing import Any

import torch

from piper.frontends.protocol import Code, Kernels
from piper.frontends.util.arrays import as_tensor, wait_for
from piper.ir.instructions import (
    COMPUTE,
    Allocate,
    Clear,
    Collective,
    Communication,
    Compute,
    Copy,
    Free,
    Instruction,
    Lane,
    Load,
    Receive,
    ReceiveSaved,
    Record,
    Reserve,
    RunRule,
    Send,
    SendSaved,
    Store,
    Update,
    Wait,
    routes_of,
)
from piper.ir.mesh import coordinate
from piper.ir.ops import Operand
from piper.ir.primitives import AllToAll
from piper.ir.recomputation import Kept
from piper.runtime.devices.base import Backend
from piper.runtime.messages import Assignment, Binding, StepInput, StepOutput, process_group_of
from piper.runtime.pieces import Unrolled
from piper.runtime.worker.assembly import WholeTensors
from piper.runtime.worker.bundles import refilled, vacated
from piper.runtime.worker.communication import Communicator
from piper.runtime.worker.kernels import KernelCache
from piper.runtime.worker.offloading import Offloader
from piper.runtime.worker.profiler import Profiler
from piper.runtime.worker.rules.runner import RuleRunner, restart_states
from piper.runtime.worker.state import Assembled, State
from piper.runtime.worker.update import updating
from piper.util import printing


def _routing_lanes(instructions: Sequence[Instruction]) -> set[Lane]:
    """The lanes of the all-to-alls that take tokens to their experts and back."""
    return {
        each.lane
        for each in instructions
        if isinstance(each, Collective) and isinstance(each.conversion.primitive, AllToAll)
    }


def _enqueueing_lanes(instructions: Sequence[Instruction], has_rules: bool) -> set[Lane]:
    """The lanes whose communication goes through `Backend.enqueue`: all that have any, or none.

    Rules need that, as they compute between their collectives. So does an all-to-all that shares its
    lane with another collective, which gloo would let it overtake.
    """
    routing = _routing_lanes(instructions)
    shares_lane = any(
        each.lane in routing and not isinstance(each.conversion.primitive, AllToAll)
        for each in instructions
        if isinstance(each, Collective)
    )
    if not (has_rules or shares_lane):
        return set()
    return {
        each.lane
        for each in instructions
        if isinstance(each, Communication | RunRule)
        and not isinstance(each, SendSaved | ReceiveSaved)
    }


class Executor:
    """Runs one program, a step at a time, on a device's state."""

    def __init__(
        self, device: Backend, assignment: Assignment, state: State, cache: KernelCache
    ) -> None:
        self.device, self.program, self.state = device, assignment.program, state
        self._assignment, self._cache = assignment, cache
        self._bindings: dict[int, Binding] = {}
        self._kernels: dict[int, dict[tuple[int, Kept | None], Kernels]] = {}
        instructions = self.program.instructions
        self._computing = {each.lane for each in instructions if isinstance(each, Compute | Update)}
        # Memory whose size only the devices know comes from the lane that it arrives on.
        routing = _routing_lanes(instructions)
        self._several_streams = len(routing) > 1 or self._computing != {COMPUTE}
        self._enqueueing = _enqueueing_lanes(instructions, has_rules=bool(assignment.rules))
        self._unrolled = Unrolled(self.program, assignment.pieces)
        self._without = functools.cache(self.program.without)
        self._groups = {
            each.node: process_group_of(each, self.program, device.index, assignment.streams)
            for each in instructions
            if isinstance(each, Communication)
        }
        self._profiler = Profiler(device, state)
        self._offloader = Offloader(device, self._groups, state)
        self._running: Instruction | None = None
        self._update: Generator[Any, Any, None] | None = None

    def bind(self, new: Mapping[int, Binding], dropped: Sequence[int]) -> None:
        """Makes the kernels for new shapes of microbatch, and forgets those of old ones."""
        for serial, binding in new.items():
            self._bindings[serial] = binding
            self._kernels[serial] = {k: self._cache.load(c) for k, c in binding.codes.items()}
        for serial in dropped:
            codes = self._bindings.pop(serial).codes.values()
            del self._kernels[serial]
            self._cache.forget(codes, but=self.codes())
            self._profiler.forget()
            self._offloader.forget(serial)

    def restart_rules(self, weights: Set[str]) -> None:
        restart_states(self.device, self._assignment.rules.values(), self.state, weights)

    def codes(self) -> list[Code]:
        return [code for binding in self._bindings.values() for code in binding.codes.values()]

    def step(self, given: StepInput) -> StepOutput:
        self._given, self._output = given, StepOutput()
        self._values: dict[str, Any] = {}
        self._communicator = Communicator(
            self.device,
            self._groups,
            self.state,
            self._bindings,
            self._assignment.rules,
            given,
            self._values,
            self._read,
            self._assignment.pieces,
            self._assignment.same_tokens,
        )
        may_skip = given.settings is None or self._assignment.can_skip
        self._rules = RuleRunner(
            self.device,
            self._assignment.rules,
            self.state,
            self._communicator,
            self._output,
            may_skip,
        )
        program = self._without(given.omitted) if given.omitted else self.program
        shapes = tuple(given.bindings), given.omitted
        self.device.limit(self._assignment.streams, self._computing)
        with (
            self._profiler.step(self._values, shapes, given.profile == "kernels")
            if given.profile
            else nullcontext()
        ):
            self.device.begin(bool(given.profile))
            start = time.perf_counter()
            if self._assignment.rules:
                with self.device.on(COMPUTE):
                    self._rules.begin_step()
            for instruction in program.instructions:
                self._run(instruction)
            stamps = self.device.finish()
        if not self._output.updated:
            self._rules.journal.undo()
        self._running = None
        self._output.squared_norm = self.state.squared_norm.item()
        if given.profile:
            repeats = self._output.updated and self._binding(0).has_static_shapes
            self._output.recording = self._profiler.recording(start, stamps, repeats)
        output = self._output
        del self._given, self._output, self._communicator, self._rules
        self._update = None
        return output

    def _run(self, instruction: Instruction) -> None:
        self._running = instruction
        try:
            if self._given.profile:
                self._profiler.run(instruction, self._execute, self._kind(instruction))
            else:
                self._execute(instruction)
        except Exception as error:
            self._note(error, instruction)
            raise

    def _note(self, error: Exception, instruction: Instruction) -> None:
        """Adds the instruction to the error's notes, unless a lane's thread has added its own."""
        running = f"Device {self.device.index} was running"
        if not any(note.startswith(running) for note in getattr(error, "__notes__", ())):
            error.add_note(f"{running}: {self._describe(instruction)}")

    def _kind(self, instruction: Instruction) -> Hashable:
        """A key that is equal for instructions that run the same kernel on the same shapes."""
        if not isinstance(instruction, Compute):
            return getattr(instruction, "node", None)
        bindings = (self._binding(copy.microbatch) for copy in self._unrolled.copies(instruction))
        keys = (each.codes[instruction.region, instruction.keeps].key for each in bindings)
        return *keys, instruction.pass_

    def status(self) -> str | None:
        """Describes what the step is doing or waiting for. Another thread calls it."""
        if (running := self._running) is None:
            return None
        by_node = {getattr(each, "node", None): each for each in self.program.instructions}
        behind = [by_node[event] for event in self.device.unfinished() if event in by_node]
        if not behind and isinstance(running, Wait) and running.event in by_node:
            behind = [by_node[running.event]]
        return "; ".join(map(self._activity, behind or [running]))

    def _activity(self, instruction: Instruction) -> str:
        if routes := routes_of(instruction):
            assert isinstance(instruction, Send | Receive)
            among = printing.devices(routes.group_of(self.device.index))
            return f"waiting for {instruction.node} among {among}"
        if isinstance(instruction, Send | Receive):
            peer = instruction.lane.peer[self.program.devices.index(self.device.index)]
            if isinstance(instruction, SendSaved | ReceiveSaved):
                what = f"the activations of microbatch {instruction.saved_by.microbatch}"
            elif instruction.like:
                what = f"a value of microbatch {instruction.like.microbatch}"
            else:
                what = "a signal"
            verb = "take" if isinstance(instruction, Send) else "send"
            return f"waiting for device {peer} to {verb} {what} ({instruction.node})"
        if isinstance(instruction, Collective):
            group = next(each for each in instruction.groups if self.device.index in each)
            return f"waiting for {instruction.node} among {printing.devices(group)}"
        return f"running {self._describe(instruction)}"

    def _execute(self, instruction: Instruction) -> None:
        device, values, copies = self.device, self._values, self._unrolled.copies(instruction)
        match instruction:
            case Compute():
                with device.computing(instruction.lane, instruction.node):
                    for copy in copies:
                        values.update(zip(copy.writes, self._compute(copy), strict=True))
                        if self._given.profile or copy.borrows:  # which will soon be freed
                            self._await_kernel(copy)
            case Free(on_its_lane=True):
                with device.on(instruction.lane):  # a rule's values, once its lane has used them
                    device.enqueue(lambda: [values.pop(value) for value in instruction.values])
            case Free():
                self._offloader.release(names := self._unrolled.values(instruction.values))
                freed = [values.pop(value) for value in names]
                if self._several_streams:
                    with device.on(instruction.lane):
                        device.hold(freed)
            case Record():
                device.record(instruction.event, instruction.lane)
            case Wait():
                device.wait(instruction.event, instruction.lane)
            case Copy() | SendSaved() | ReceiveSaved():
                with device.on(instruction.lane, instruction.node):
                    if instruction.lane in self._enqueueing:  # its process group keeps one order
                        device.mark()()
                    for copy in copies:
                        self._offloader.start(copy, values, self._given.bindings)
            case Reserve():
                with device.on(instruction.lane):
                    for copy in copies:
                        self._offloader.reserve(copy, values)
            case Send() | Receive() | Collective() | RunRule() if self._enqueueing:
                self._enqueue(instruction, copies)
            case Send() | Receive() | Collective():
                with device.on(instruction.lane, instruction.node):
                    self._communicator.start(copies[0])
                    for copy in copies[1:]:
                        with device.on(instruction.lane):  # once all of the one before is issued
                            self._communicator.start(copy)
            case Allocate(lane, value, buffer):
                with device.on(lane):
                    values[value] = self.state.allocate(buffer)
            case Load(lane):
                with device.on(lane):
                    for copy in copies:
                        values[copy.value] = device.load(self._given.feeds[copy.slot])
            case Store(lane):
                with device.on(lane):
                    device.mark()()  # a collective may have made it
                    for copy in copies:
                        stored = device.store(as_tensor(values[copy.value]))
                        self._output.reports[copy.slot] = stored
            case Clear(gradients) if gradients:
                with device.on(COMPUTE):
                    for trainer in self.state.trainers:
                        trainer.clear()
            case Update():
                with device.computing(instruction.lane, instruction.node):
                    self._advance_update(instruction)

    def _enqueue(
        self, instruction: Communication | RunRule, copies: Sequence[Communication | RunRule]
    ) -> None:
        """Queues it behind the lane's earlier operations, without holding up the host."""
        communicator, rules = self._communicator, self._rules

        def start(copy: Communication | RunRule) -> None:
            try:
                if isinstance(copy, RunRule):
                    rules.run(copy)
                else:
                    communicator.start(copy)
            except Exception as error:
                self._note(error, instruction)
                raise

        with self.device.on(instruction.lane, instruction.node):
            if isinstance(instruction, Collective | RunRule) and instruction.gradients:
                communicator.memory(instruction)  # now, as the kernels go on using the trainer
            self.device.enqueue(functools.partial(start, copies[0]))
            for copy in copies[1:]:
                with self.device.on(instruction.lane):
                    self.device.enqueue(functools.partial(start, copy))
        if self._given.times_rules:
            self.device.mark()()

    def _read(self, operand: Operand) -> Any:
        terms = [self._values[name] for name in operand]
        if len(set(map(type, terms))) > 1:
            terms = list(map(as_tensor, terms))
        return functools.reduce(operator.add, terms)

    def _views(self, buffers: Sequence[str]) -> dict[str, torch.Tensor]:
        return {name: view for each in buffers for name, view in self._values[each].views.items()}

    def _binding(self, microbatch: int) -> Binding:
        return self._bindings[self._given.bindings[microbatch]]

    def _compute(self, instruction: Compute) -> Sequence[Any]:
        """Runs one pass of a region, and returns the values that the instruction writes."""
        serial, pass_ = self._given.bindings[instruction.microbatch], instruction.pass_
        region = self._bindings[serial].regions[instruction.region]
        kernels = self._kernels[serial][instruction.region, instruction.keeps]
        inputs = [self._read(operand) for operand in instruction.reads]
        gathered = self._views(instruction.borrows)
        weights = [
            gathered[name] if name in gathered else self.state.weight(name)
            for name in (instruction.weights if pass_ != "BW" else ())
        ]
        if pass_ == "F":
            outputs, saved = kernels.forward(inputs, weights, self._seed(instruction))
            if region.regathered:
                saved = vacated(saved, [inputs[region.inputs.index(v)] for v in region.regathered])
            return [*outputs, saved] if region.has_backward else outputs
        saved, *cotangents = inputs
        if region.regathered and pass_ != "BW":  # these come last, after the cotangents
            count = len(region.regathered)
            saved, cotangents = refilled(saved, cotangents[-count:]), cotangents[:-count]
        if pass_ == "BI":
            outputs, rest = kernels.backward_inputs(saved, cotangents, weights)
            return [*outputs, rest]

        # A gradient is summed in a buffer of the plan, or else in the trainer, by its name in the part.
        lent, held = self._views(instruction.changes), self.state.trainers[region.part].gradients
        names = [(name, self.state.names[name][1]) for name in instruction.gradients]
        sums: Sequence[Any] = [lent[name] if name in lent else held[key] for name, key in names]
        if pass_ == "B":
            outputs, sums = kernels.backward(saved, cotangents, weights, sums)
        else:
            outputs, sums = [], kernels.backward_weights(saved, sums)
        for (name, key), total in zip(names, sums, strict=True):
            if name not in lent:
                held[key] = total
            elif total is not lent[name]:
                lent[name].copy_(as_tensor(total))
        return outputs

    def _seed(self, instruction: Compute) -> int:
        """Devices draw the same numbers for the work that they repeat, and others for their own."""
        parts = [self._given.seeds[instruction.microbatch], instruction.region]
        if instruction.partitioned:
            mesh = instruction.signature.first.mesh
            parts.append(coordinate(mesh, self.device.index, instruction.partitioned))
        return hash(tuple(parts)) % 2**63

    def _await_kernel(self, instruction: Compute) -> None:
        """Waits for a kernel of a frontend that returns before its work is on the lane."""
        if instruction.gradients and not instruction.changes:
            wait_for(self.state.gradient(instruction.gradients[0]))
            return
        # What BI leaves for BW may be its operands, unchanged.
        results = instruction.writes[:-1] if instruction.pass_ == "BI" else instruction.writes
        if results:
            wait_for(self._values[results[0]])

    def _advance_update(self, instruction: Update) -> None:
        """Runs one round of the update. The first reads nothing, and the others the last one's sums."""
        if not instruction.reads:
            if self.state.on_host:  # the host is about to read gradients and to change weights
                self.device.fence()()
            capped = self._communicator.capped if self._assignment.can_overflow else None
            whole = [n for n in instruction.borrows if isinstance(self._values[n], WholeTensors)]
            shards = self._views([name for name in instruction.borrows if name not in whole])
            assembled = Assembled(self._views(instruction.changes), self._views(whole))
            self._update = updating(
                self.device, self.state, shards, assembled, capped, self._given, self._output
            )
        assert self._update
        try:
            local = self._update.send(
                self._read(instruction.reads[0]) if instruction.reads else None
            )
            if not instruction.writes:
                raise RuntimeError("The optimizer needs more rounds than its frontend declared.")
        except StopIteration:
            local = torch.zeros(1, device=self.device.where)  # no mesh updates, but all still meet
        for name in instruction.writes:
            self._values[name] = as_tensor(local).to(torch.float64, copy=True)

    def _describe(self, instruction: Instruction) -> str:
        if not isinstance(instruction, Compute):
            return str(instruction)
        region = self._binding(instruction.microbatch).regions[instruction.region]
        return (
            f"{instruction.pass_} of microbatch {instruction.microbatch} in the region "
            f"{region.tags or 'with no tags'}, which starts at {region.source}"
        )
