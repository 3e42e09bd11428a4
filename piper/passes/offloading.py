"""Inserts the nodes that take values out of a device's memory, and those that bring them back.

Saved activations leave after their forward pass, and return before their backward pass. Weights whose
optimizer is on the host come from there in each step, and their gradients go there.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from piper.errors import StrategyError
from piper.ir.mesh import Mesh
from piper.ir.nodes import Devices, Node, common_numbers
from piper.ir.offloading import OffloadSpec
from piper.ir.ops import KernelOp, OffloadOp, Op
from piper.ir.recomputation import kernels_of
from piper.ir.regions import RegionGraph
from piper.ir.strategy import StrategySpec
from piper.ir.tags import Tags, common
from piper.util import printing
from piper.util.source_info import blame


class OnHost(NamedTuple):
    """How a weight is kept on the host, where it is also updated."""

    stays_on_device: bool
    """Whether the device keeps a copy between uses, so that only the optimizer has left it."""
    spec: OffloadSpec


def offloaded(
    strategy: StrategySpec, positions: Sequence[int], what: str, spec: OffloadSpec
) -> StrategySpec:
    """`strategy`, in which these region instances offload `what`."""
    regions = [strategy.regions[strategy.instances[at].region] for at in positions]
    if what == "activations" and not any(region.has_backward for region in regions):
        raise StrategyError(
            "The selected work has no backward pass, and so saves nothing.\nSelect other work."
        )
    if what == "optimizer" and not any(region.gradient_weights for region in regions):
        raise StrategyError(
            "The selected work trains no weight, and so has no optimizer state.\n"
            "Select other work, or offload frozen weights with what='weights'."
        )
    if what == "weights" and not any(region.weights for region in regions):
        raise StrategyError("The selected work uses no weights.\nSelect other work.")
    for earlier in {strategy.instances[at].offloads for at in positions}:
        alike = [at for at in positions if strategy.instances[at].offloads == earlier]
        strategy = strategy.edit(alike, offloads=earlier._replace(**{what: spec}))
    return strategy


def weights_on_host(strategy: StrategySpec) -> dict[str, OnHost]:
    """The weights that the host keeps, by name.

    One that several calls reach leaves the device if any says so, and takes the largest `prefetch` of
    those.
    """
    said: dict[str, list[OnHost]] = {}
    for index, offloads in dict.fromkeys((e.region, e.offloads) for e in strategy.instances):
        region = strategy.regions[index]
        if offloads.optimizer:
            for name in region.gradient_weights:
                said.setdefault(name, []).append(OnHost(True, offloads.optimizer))
        if offloads.weights:
            for name in region.weights:
                said.setdefault(name, []).append(OnHost(False, offloads.weights))
    return {
        name: max(calls, key=lambda call: (not call.stays_on_device, call.spec.prefetch))
        for name, calls in said.items()
    }


def offload_node(
    kind: str, value: str, meshes: tuple[Devices, ...], served: Sequence[Node], nbytes: int
) -> Node:
    """The node of this `kind` that moves `value` for the nodes that it has `served`."""
    microbatches = {node.microbatch for node in served}
    return Node(
        id=f"{kind}.{value}",
        tags=Tags(common(node.tags for node in served), KIND=kind),
        meshes=meshes,
        stream=kind,
        source=served[0].source,
        microbatch=microbatches.pop() if len(microbatches) == 1 else None,
        nbytes=nbytes,
        numbering=served[0].numbering,
        numbers=common_numbers(served),
    )


def with_offloaded_activations(
    ops: Iterable[Op], traces: Sequence[RegionGraph], strategy: StrategySpec
) -> Iterator[Op]:
    """`ops`, with an offload after each forward pass that has one, and a reload before its backward."""
    if not any(instance.offloads.activations for instance in strategy.instances):
        yield from ops
        return
    offloads: dict[str, OffloadOp] = {}
    for op in ops:
        if not isinstance(op, KernelOp):
            yield op
        elif op.node.activity == "F":
            yield op
            if offload := _offload(op, traces[op.node.microbatch or 0], strategy):
                offloads[op.writes[-1]] = offload
                yield offload
        elif offload := offloads.get(op.reads[0][0]):
            reload = _reload(offload, op)
            yield reload
            yield replace(
                op, needs=(*op.needs, reload.node.id), reads=(reload.changes, *op.reads[1:])
            )
        else:
            yield op


def _offload(forward: KernelOp, trace: RegionGraph, strategy: StrategySpec) -> OffloadOp | None:
    node = forward.node
    assert node.region is not None and node.microbatch is not None
    position = strategy.position(node.region, node.microbatch)
    spec = strategy.instances[position].offloads.activations
    if not spec or not trace.regions[node.region].has_backward:
        return None
    own, saved = strategy.placed[position].mesh, forward.writes[-1]
    with blame(spec.origin):
        meshes = (own, _holder(spec.to, own, strategy)) if spec.to else (own,)
    nbytes = kernels_of(trace, node.region, node.keeps).footprint.saved_bytes * node.pieces
    return OffloadOp(
        node=offload_node("offload", saved, meshes, [node], nbytes),
        needs=(node.id,),
        reads=((saved,),),
        writes=(f"{saved}:away",),
        overlap=spec.prefetch,
        saved_by=node,
    )


def _reload(offload: OffloadOp, backward: KernelOp) -> OffloadOp:
    [(saved,)], out = offload.reads, offload.node
    return replace(
        offload,
        node=offload_node("reload", saved, out.meshes[::-1], [backward.node], out.nbytes),
        needs=(out.id,),
        reads=(offload.writes,),
        writes=(),
        changes=(f"{saved}:back",),
    )


def _holder(devices: Devices, own: Mesh, strategy: StrategySpec) -> Mesh:
    """The mesh of `devices`, which is to hold what the mesh `own` saves."""
    holder = next((mesh for mesh in strategy.meshes if tuple(mesh) == devices), None)
    if holder == own:
        raise StrategyError(
            f"Some of the selected work runs on {printing.devices(own)}, so its activations are "
            "there already.\nLeave that work out of the selection."
        )
    if holder is None:
        others = [list(mesh) for mesh in strategy.meshes if mesh != own]
        repair = f"Give one of {printing.some(others)}, or 'host'." if others else "Give 'host'."
        raise StrategyError(
            f"No work is placed on to={list(devices)}, so those devices run no program that could "
            f"hold activations.\n{repair}"
        )
    if not strategy.cohorts.are_paired(own, holder):
        raise StrategyError(
            f"Each device's activations wait on the device in its place, but {own!r} and {holder!r} "
            "differ in their axes, or overlap other meshes in part.\nGive 'host'."
        )
    return holder
