"""What the driver tells each worker of a plan before the first step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

from piper.frontends.captured.model import CapturedModel
from piper.frontends.protocol import Code
from piper.frontends.state.shard_spec import FlatShard
from piper.frontends.state.state_dict import LocalParams
from piper.graph import ir_of
from piper.ir.instructions import Communication, Compute, Program
from piper.ir.recomputation import kernels_of
from piper.ir.regions import RegionGraph
from piper.passes.buckets import Bucket, ShardCoord
from piper.plan import Plan, programs_of
from piper.runtime.devices.base import ProcessGroupKey
from piper.runtime.messages import Assignment, Binding
from piper.runtime.worker.communication import channel_of
from piper.runtime.worker.shards import ShardedBucket
from piper.runtime.worker.state import StateSpec


def channels(plan: Plan) -> list[ProcessGroupKey]:
    """Every process group that the plan uses, in the one order in which all workers make them."""
    found = {
        channel_of(instruction, program, device, ir_of(plan.graph).streams)
        for program in programs_of(plan)
        for instruction in program.instructions
        if isinstance(instruction, Communication)
        for device in program.devices
    }
    return sorted(found)


def assignment(plan: Plan, program: Program) -> Assignment:
    return Assignment(program, ir_of(plan.graph).streams, ir_of(plan.graph).dag.flow.counts_faults)


@dataclass(frozen=True)
class WorkerSpec:
    """What one worker is to hold."""

    model: CapturedModel
    by_part: Sequence[LocalParams]
    bare: StateSpec
    """With no trainers yet."""

    @cached_property
    def holdings(self) -> StateSpec:
        parts = zip(self.model.parts, self.by_part, strict=True)
        return replace(self.bare, trainers=[named.part.trainer(each) for named, each in parts])


def allotments(plan: Plan, model: CapturedModel, devices: Sequence[int]) -> dict[int, WorkerSpec]:
    """For those of `devices` that the plan uses. Replicas get the same, unless they hold shards."""
    found = {}
    for program in programs_of(plan):
        made: dict[int, WorkerSpec] = {}
        for device in set(devices).intersection(program.devices):
            replica = (
                program.devices.index(device) if ir_of(plan.graph).dag.flow.division.ways else 0
            )
            if replica not in made:
                made[replica] = _allotment(plan, model, program, replica)
            found[device] = made[replica]
    return found


def _allotment(plan: Plan, model: CapturedModel, program: Program, replica: int) -> WorkerSpec:
    flow, mesh = ir_of(plan.graph).dag.flow, program.devices
    ways = flow.division.ways
    held = [name for name, homes in flow.homes.items() if mesh in homes]
    owned = [n for n in held if n not in ways and flow.homes[n][0] == mesh and replica == 0]
    names = {}
    for name in held:
        part = model.weights[name].part
        names[name] = part, name.removeprefix(model.parts[part].prefix)

    whole, sharded, portions = [], {}, {name: model.portions[name] for name in held}
    pieces: dict[str, FlatShard] = {}
    for number, bucket in enumerate(flow.buckets):
        if mesh in bucket.meshes and bucket.pieces == 1:
            whole.append(bucket.weights)
        elif mesh in bucket.meshes:
            seat = bucket.seats[mesh[replica]]
            own = {n: _piece(bucket, n, seat, model.weights[n].array.shape) for n in bucket.weights}
            owned += bucket.weights if seat.copy == 0 else ()
            portions |= {name: portions[name].cut(piece) for name, piece in own.items()}
            resident = bucket.replication.zero < 3
            sharded[number] = ShardedBucket(bucket.layout, seat.shard, resident, bool(bucket.cuts))
            pieces |= own if bucket.trained else {}

    def of_part(part: int, some: Sequence[str]) -> tuple[str, ...]:
        return tuple(names[name][1] for name in some if names[name][0] == part)

    by_part = [
        LocalParams(
            model.division_of(part, flow.division),
            of_part(part, [name for name in held if name not in ways]),
            {names[name][1]: piece for name, piece in pieces.items() if names[name][0] == part},
            of_part(part, owned),
        )
        for part in range(len(model.parts))
    ]
    holdings = StateSpec(
        (),
        names,
        portions,
        [named.prefix for named in model.parts],
        tuple(owned),
        whole,
        sharded,
        model.options.clip_norm,
        model.clip_epsilon,
        model.options.skip_nonfinite,
    )
    return WorkerSpec(model, by_part, holdings)


def _piece(bucket: Bucket, name: str, seat: ShardCoord, shape: Sequence[int]) -> FlatShard:
    layout = bucket.layout
    within, before = layout.elements(name, seat.shard), seat.slice * layout.arrays[name].size
    number = seat.slice * layout.ways + seat.shard
    if cut := bucket.cuts.get(name):
        return FlatShard(
            number, within, (tuple(shape), cut.axis, tuple(cut.held(seat.slice, bucket.tensor)))
        )
    return FlatShard(number, range(before + within.start, before + within.stop))


def binding(trace: RegionGraph, program: Program) -> Binding:
    """What `program` needs of `trace`."""
    wanted = {
        (each.region, each.keeps) for each in program.instructions if isinstance(each, Compute)
    }
    codes = {key: cast(Code, kernels_of(trace, *key)) for key in wanted}
    regions = {index: replace(trace.regions[index], kernels=None) for index, _ in wanted}  # type: ignore[arg-type]
    return Binding(trace.values, regions, codes)
