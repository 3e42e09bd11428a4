"""Puts each device's communication in the order in which it can start.

NCCL starts no launch of a device before all earlier ones have started, on whichever stream. So one
that is not ready, because its data is not made or its lane is busy, holds up all that follow it. The
programs are therefore simulated without that rule, and their launches sorted by when they then start.
That is one order for all devices, which is NCCL's condition for progress.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from piper.costs.base import Platform, Pricing
from piper.costs.symmetry import Sites
from piper.graph import Graph, ir_of
from piper.ir.instructions import (
    Compute,
    Instruction,
    Lane,
    Program,
    Receive,
    Record,
    Update,
    Wait,
)
from piper.passes.dag import Dag
from piper.simulation.event_graph import EventGraph, Vertex
from piper.simulation.event_loop import schedule

Starts = Mapping[str, tuple[float, int]]
"""By node: when it starts, and a number that breaks ties in the order of the programs."""


def order_launches(
    graph: Graph, programs: Sequence[Program], sites: Sites, platform: Platform, price: Pricing
) -> tuple[Program, ...]:
    """The same programs, with each launch after those that can start before it."""
    dag = ir_of(graph).dag
    if not dag.flow.cohorts.are_alike:
        sites = sites.in_lockstep()
    events = EventGraph(
        graph,
        programs,
        sites,
        host_computes=False,
        stops_host=platform.stops_host,
        launch_order=False,
    )
    starts, ends = schedule(events.vertices, price)
    if platform.is_rough:
        starts = _spaced(events.vertices, starts, ends)
    by_node = _by_node(events, starts)
    return tuple(_rearranged(program, _launch_order(dag, program, by_node)) for program in programs)


def _spaced(
    vertices: Sequence[Vertex], starts: Sequence[float], ends: Sequence[float]
) -> list[float]:
    """The starts, with each transfer that queues behind another put off by half the time it can spare.

    Such a transfer, as the second of two rotary tables, is ready only when the peer has come to the
    first. Launched at once, it would stall whichever of the two devices is ahead of its estimate.
    """
    due = [math.inf] * len(vertices)  # when each has to end, so as to delay no other node
    for at, vertex in reversed(list(enumerate(vertices))):
        begins = starts[at] if vertex.role == "run" else due[at] - (ends[at] - starts[at])
        for need in vertex.needs:
            due[need] = min(due[need], begins)

    def is_transfer(at: int) -> bool:
        _, role, node, _ = vertices[at]
        return role == "run" and node is not None and node.kind == "transfer"

    spaced = list(starts)
    for at in filter(is_transfer, range(len(vertices))):
        queues = any(is_transfer(need) and ends[need] == starts[at] for need in vertices[at].needs)
        if queues and ends[at] < due[at] < math.inf:
            spaced[at] += (due[at] - ends[at]) / 2
    return spaced


def _by_node(events: EventGraph, starts: Sequence[float]) -> Starts:
    """When each node starts on its slowest replica, since one order has to serve them all."""
    latest: dict[str, tuple[float, int]] = {}
    for shown in events.shown:
        for showing in shown:
            id, start = showing.node.id, (starts[showing.first], showing.first)
            if id not in latest or start > latest[id]:
                latest[id] = start
    return latest


def _launch_order(dag: Dag, program: Program, starts: Starts) -> list[int]:
    """The positions of the program's launches, in the order that they are to have.

    A receive needs no data, so it is ready as soon as the one before it on its lane has ended. That
    is certain, whatever the real costs, once a kernel has used what that one brought. From then on
    it stays ahead of the mesh's own collectives, so that its sender need not wait for it.
    """
    launches = program.launches
    received = {each.node for each in launches.values() if isinstance(each, Receive)}
    first_use: dict[str, float] = {}
    for kernel in [each for each in program.instructions if type(each) is Compute]:
        for need in received.intersection(dag.ops[kernel.node].needs):
            first_use.setdefault(need, starts[kernel.node][0])

    def is_own_and_later(position: int, receive: int, ready: float) -> bool:
        node = dag.ops[launches[position].node].node
        is_own = node.meshes == (program.devices,)
        return is_own and position > receive and starts[node.id][0] > ready

    order: list[int] = []
    surely_free: dict[Lane, float] = {}
    for position in sorted(launches, key=lambda position: starts[launches[position].node]):
        launch, place = launches[position], len(order)
        if isinstance(launch, Receive):
            ready = surely_free.get(launch.lane, -math.inf)
            surely_free[launch.lane] = first_use.get(launch.node, math.inf)
            while place and is_own_and_later(order[place - 1], position, ready):
                place -= 1
        order.insert(place, position)
    return order


def _rearranged(program: Program, launches: Sequence[int]) -> Program:
    """Puts off each launch, and what depends on it, until those before it in `launches` are made.

    Instructions keep their order within a lane, among kernels, and around an event.
    """
    if all(first < second for first, second in pairwise(launches)):
        return program
    instructions, after = program.instructions, _predecessors(program.instructions, launches)
    issued: dict[int, Instruction] = {}
    held: dict[Lane, deque[int]] = {}
    """For each lane that is held up: its instructions since."""

    def can_issue(position: int) -> bool:
        return position not in after or after[position] in issued

    for position, instruction in enumerate(instructions):
        if instruction.lane in held or not can_issue(position):
            held.setdefault(instruction.lane, deque()).append(position)
            continue
        issued[position] = instruction
        while held and (ready := [queue[0] for queue in held.values() if can_issue(queue[0])]):
            first = min(ready)
            lane = issued.setdefault(first, instructions[first]).lane
            held[lane].popleft()
            if not held[lane]:
                del held[lane]
    assert not held, "a launch starts before something that it needs"
    return replace(program, instructions=tuple(issued.values()))


def _predecessors(instructions: Sequence[Instruction], launches: Sequence[int]) -> dict[int, int]:
    """For each launch, kernel and wait: the launch, kernel or record that has to come before it."""
    kernels = [at for at, each in enumerate(instructions) if type(each) in (Compute, Update)]
    records = {each.event: at for at, each in enumerate(instructions) if type(each) is Record}
    waits = {at: records[each.event] for at, each in enumerate(instructions) if type(each) is Wait}
    return waits | {second: first for first, second in (*pairwise(launches), *pairwise(kernels))}
