"""Walks a set of programs as the strictest reading of NCCL would run them.

Nothing is buffered, and a device has one operation under way at a time. The k-th operation on a
channel meets the k-th of every other member, whatever it carries.
"""

from collections import deque
from collections.abc import Iterator, Sequence

from piper.errors import PlanError
from piper.ir.instructions import Collective, Communication, Instruction, Program, Send
from piper.ir.nodes import Devices
from piper.util import printing

Meeting = list[tuple[Program, Communication]]
"""The instructions that make up one communication."""

Stretch = tuple[Program, Sequence[Instruction], Meeting]
"""A program's instructions up to its next communication, and then that, if all its members have now
come to it. If not, the meeting is empty."""


def _channel(mesh: Devices, instruction: Communication) -> tuple[object, int]:
    """What identifies the channel, and how many devices have to turn up on it."""
    lane = instruction.lane
    if isinstance(instruction, Collective):
        groups = instruction.conversion.groups
        return (lane.stream, groups), len(groups) * len(groups[0])
    if routes := instruction.routes:
        meshes = routes.source.mesh, routes.target.mesh
        return (lane.stream, meshes, routes.groups), sum(map(len, routes.groups))
    ends = (mesh, lane.peer) if isinstance(instruction, Send) else (lane.peer, mesh)
    return (lane.stream, *ends), len(mesh) + len(lane.peer)


def _stretches(program: Program) -> Iterator[tuple[Sequence[Instruction], Communication | None]]:
    """Each communication, after the instructions since the one before. The last has none."""
    instructions, start = program.instructions, 0
    for position, instruction in program.launches.items():
        yield instructions[start:position], instruction
        start = position + 1
    yield instructions[start:], None


def walk(programs: Sequence[Program]) -> Iterator[Stretch]:
    """Every instruction, in an order that keeps each program's. Raises if there is none."""
    remaining = {id(program): _stretches(program) for program in programs}
    runnable = deque(programs)
    waiting: dict[object, Meeting] = {}
    while runnable:
        program = runnable.popleft()
        local, instruction = next(remaining[id(program)])
        if instruction is None:
            yield program, local, []
            continue
        channel, members = _channel(program.devices, instruction)
        if members == len(program.devices):  # it waits for no other cohort
            yield program, local, [(program, instruction)]
            runnable.append(program)
            continue
        meeting = waiting.setdefault(channel, [])
        meeting.append((program, instruction))
        if sum([len(each.devices) for each, _ in meeting]) == members:
            yield program, local, waiting.pop(channel)
            runnable += [each for each, _ in meeting]
        else:
            yield program, local, []
    if waiting:
        stuck = [
            f"  {printing.devices(program.devices)}: {instruction} ({instruction.lane.label()})"
            for meeting in waiting.values()
            for program, instruction in meeting
        ]
        raise PlanError(
            "\n".join(
                ["The plan would hang. Each of these waits for a partner that never comes:", *stuck]
            )
        )


def check_payloads(meeting: Meeting) -> None:
    """Raises `PlanError` unless all the instructions that meet mean the same message."""
    if len({_payload(launch) for _, launch in meeting}) > 1:
        ends = (f"{launch} on {printing.devices(program.devices)}" for program, launch in meeting)
        raise PlanError(f"These would be matched, but carry different data: {'; '.join(ends)}.")


def _payload(launch: Communication) -> object:
    if isinstance(launch, Collective):
        return launch.node, launch.changes, launch.gradients, launch.conversion
    return launch.node, launch.like, launch.conversion, launch.routes
