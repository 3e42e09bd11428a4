"""Derives the communication that a placement needs, and what every node reads and writes.

There is one rule: where a value is not laid out as its consumer needs, a node makes it so. Another
mesh gives a transfer, a partial sum an all-reduce, and rows bound for sharded experts an all-to-all.
`replication.py` applies the rule to weights and their gradients.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from piper.ir.nodes import Devices, Node, interned
from piper.ir.ops import Leg, Op, Operand, Routing, ValueId
from piper.ir.regions import Model, ParamPartition, RegionGraph
from piper.ir.strategy import Replication, StrategySpec, neighbours
from piper.ir.tags import Tags, common
from piper.passes.buckets import Bucket, fill_buckets
from piper.passes.data_parallel import Collectives
from piper.passes.param_sharding import uses_of
from piper.util.source_info import blame


class Dataflow:
    """All the nodes of one step, each after those it needs."""

    def __init__(
        self, model: Model, trace: RegionGraph, work: StrategySpec, state: "Dataflow | None" = None
    ) -> None:
        """With `state`, the step only reads the weights, which lie as that flow laid them out."""
        self._model, self._trace, self._work = model, trace, work
        self.trains = state is None
        self.homes: dict[str, tuple[Devices, ...]]
        self.buckets: list[Bucket]
        if state:
            self.homes, self.buckets = state.homes, state.buckets
        else:
            uses = uses_of(work, model.cuts)
            self.homes = {
                name: tuple(sorted(uses[name].meshes)) if name in uses else work.meshes[:1]
                for name in model.weights
            }
            self.buckets = fill_buckets(work, model.weights, uses)
        ways = {name: b.pieces for b in self.buckets if b.pieces > 1 for name in b.weights}
        self.division = ParamPartition(len(work.meshes) > 1, ways)
        devices = tuple(sorted(device for mesh in work.meshes for device in mesh))
        self.witnesses = interned((devices,) if ways else tuple(zip(*work.meshes, strict=False)))
        """Sets of devices that each hold every gradient between them, and so can sum statistics."""

        self.actions: dict[str, Op] = {}
        self.feeds: dict[str, ValueId] = {}
        self.reports: dict[str, ValueId] = {}
        self._writers: dict[str, Node] = {}
        self._leaves_on: dict[str, str] = {}
        """The stream on which each value would leave for another mesh."""
        self._collectives = Collectives(self.buckets)
        self.buffers = self._collectives.buffers
        for microbatch in range(work.microbatches):
            for into, values in ((self.feeds, trace.feeds), (self.reports, trace.reports)):
                into.update({str(ValueId(v, microbatch)): ValueId(v, microbatch) for v in values})
            self._forward(microbatch)
            self._backward(microbatch)
        self.actions = {each.node.id: each for each in self._collectives.gathers()} | self.actions
        if self.trains:
            self.actions |= {each.node.id: each for each in self._collectives.reductions()}
            self._update()

    def _position(self, region: int, microbatch: int) -> int:
        return microbatch * len(self._trace.regions) + region

    def _compute(
        self,
        node: Node,
        reads: Sequence[Operand],
        writes: Sequence[str],
        gradients: tuple[str, ...] = (),
    ) -> None:
        needs = self._needs(name for operand in reads for name in operand)
        action = Op(node, needs, tuple(reads), tuple(writes), gradients=gradients)
        self._add(self._collectives.lend(action))

    def _run(
        self,
        position: int,
        node: Node,
        reads: Sequence[Operand],
        writes: Sequence[str],
        gradients: tuple[str, ...] = (),
    ) -> None:
        """A pass that takes and gives values. For sharded experts, rows go to them and come back."""
        self._leaves_on.update(dict.fromkeys(writes, self._work.placed[position][0].stream))
        sharding = self._work.tasks[position].sharding
        if not sharding or len(sharding.among(node.meshes[0], self._work.tensor)[0]) == 1:
            return self._compute(node, reads, writes, gradients)
        assert node.region is not None and node.microbatch is not None
        region, forward = self._trace.regions[node.region], node.tags["PASS"] == "F"
        taken, given = region.inputs[0], region.outputs[0]
        suffix = f"r{node.region}.m{node.microbatch}"
        route, there = f"route.{suffix}", f"{'rows' if forward else 'cotangents'}.{suffix}"

        def exchange(
            leg: Leg, like: int, reads: Sequence[Operand], writes: tuple[str, ...]
        ) -> None:
            assert sharding and node.microbatch is not None
            exchanged = Node(
                id=f"all_to_all.{node.id}:{'out' if leg == 'to tokens' else 'in'}",
                tags=Tags(node.tags, KIND="all_to_all"),
                meshes=node.meshes,
                stream=sharding.stream,
                source=node.source,
                microbatch=node.microbatch,
                nbytes=round(self._trace.values[like].nbytes * (sharding.capacity or 1)),
            )
            needs = self._needs(name for operand in reads for name in operand)
            routing = Routing(leg, sharding.capacity, sharding.drop)
            groups = sharding.among(node.meshes[0], self._work.tensor)
            slot = ValueId(like, node.microbatch)
            self._add(
                Op(
                    exchanged,
                    needs,
                    tuple(reads),
                    writes,
                    like=slot,
                    groups=groups,
                    routing=routing,
                )
            )

        if forward:
            exchange("open", taken, reads, (there, route))
            reads = [(there,), (route,)]
        else:
            exchange("to experts", given, [reads[1], (route,)], (there,))
            reads = [reads[0], (there,)]
        if not forward and not region.gradient_inputs:
            return self._compute(node, reads, writes, gradients)
        self._compute(node, reads, [answers := f"{writes[0]}'", *writes[1:]], gradients)
        exchange("to tokens", given if forward else taken, [(answers,), (route,)], (writes[0],))

    def _needs(self, values: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._writers[v].id for v in values if v not in self.feeds))

    def _add(self, action: Op) -> None:
        self.actions[action.node.id] = action
        for name in action.writes:
            self._writers[name] = action.node

    @property
    def counts_faults(self) -> bool:
        """Whether a capacity can overflow, which the update counts in a round of its own."""
        return any(action.routing and action.routing.capacity for action in self.actions.values())

    def _bring(self, terms: Sequence[str], label: str, like: ValueId, mesh: Devices) -> Operand:
        """The sum of `terms` on `mesh`. Terms that are together elsewhere travel as one."""
        by_mesh: dict[Devices, list[str]] = defaultdict(list)
        for term in terms:
            by_mesh[mesh if term in self.feeds else self._writers[term].meshes[0]].append(term)
        here = by_mesh.pop(mesh, [])
        for source, parts in by_mesh.items():
            arrived = f"{label}:{source[0]}>{mesh[0]}"
            here.append(arrived)
            if arrived in self._writers:
                continue
            producer = self._writers[parts[-1]]
            array = self._trace.values[like.value]
            node = Node(
                id=f"send.{arrived}",
                tags=Tags(producer.tags, KIND="transfer"),
                meshes=(source, mesh),
                stream=self._leaves_on[parts[-1]],
                source=producer.source,
                microbatch=like.microbatch,
                nbytes=array.nbytes,
            )
            needs, reads = self._needs(parts), (tuple(parts),)
            self._add(Op(node, needs, reads, (arrived,), like=like, array=array))
        return tuple(here)

    def _combine(self, terms: Sequence[str], result: str, like: ValueId, how: str = "sum") -> str:
        """Adds up `terms`, which are on one mesh, within each of its tensor-parallel groups."""
        producer, work = self._writers[terms[-1]], self._work
        assert producer.region is not None
        node = Node(
            id=f"all_reduce.{result}",
            tags=Tags(producer.tags, KIND="all_reduce"),
            meshes=producer.meshes,
            stream=work.tasks[self._position(producer.region, like.microbatch)].tensor_stream,
            source=producer.source,
            microbatch=like.microbatch,
            nbytes=self._trace.values[like.value].nbytes,
        )
        groups, reads = neighbours(producer.meshes[0], work.tensor), (tuple(terms),)
        self._add(Op(node, self._needs(terms), reads, (result,), like=like, groups=groups, how=how))
        self._leaves_on[result] = self._leaves_on[terms[-1]]
        return result

    def _forward(self, microbatch: int) -> None:
        for index, region in enumerate(self._trace.regions):
            node = self._work.node(position := self._position(index, microbatch), "F")
            slots = [ValueId(value, microbatch) for value in region.inputs]
            reads = [self._bring([str(slot)], str(slot), slot, node.meshes[0]) for slot in slots]
            combined = dict(region.combined)
            writes = [str(ValueId(v, microbatch)) + "'" * (v in combined) for v in region.outputs]
            if region.has_backward:
                writes.append(f"saved.r{index}.m{microbatch}")
            self._run(position, node, reads, writes)
            for value, how in region.combined:
                slot = ValueId(value, microbatch)
                self._combine([f"{slot}'"], str(slot), slot, how)

    def _backward(self, microbatch: int) -> None:
        terms: dict[int, list[str]] = defaultdict(list)
        partial: dict[int, dict[Devices, list[str]]] = defaultdict(lambda: defaultdict(list))
        terms[self._trace.reports[0]].append(str(ValueId(self._trace.feeds[0], microbatch)))
        for index, region in reversed(list(enumerate(self._trace.regions))):
            if not region.has_backward:
                continue
            position = self._position(index, microbatch)
            split = self._work.tasks[position].split_backward
            node = self._work.node(position, "BI" if split else "B")
            suffix = f"r{index}.m{microbatch}"
            reads: list[Operand] = [(f"saved.{suffix}",)]
            for value in region.gradient_outputs:
                label, like = f"d{value}.m{microbatch}", ValueId(value, microbatch)
                for mesh, own in partial[value].items():
                    terms[value].append(self._combine(own, f"{label}:{mesh[0]}", like))
                reads.append(self._bring(terms[value], label, like, node.meshes[0]))
            writes = [f"d{value}.{suffix}" for value in region.gradient_inputs]
            for value, name in zip(region.gradient_inputs, writes, strict=True):
                whole = value not in region.partial_gradients
                (terms[value] if whole else partial[value][node.meshes[0]]).append(name)
            if split:
                self._run(position, node, reads, [*writes, rest := f"rest.{suffix}"])
                self._compute(
                    self._work.node(position, "BW"), [(rest,)], [], region.gradient_weights
                )
            else:
                self._run(position, node, reads, writes, region.gradient_weights)

    def _update(self) -> None:
        """Local statistics and their sum over the meshes, as often as needed; then the change."""
        meshes = self._work.meshes
        with blame(next((b.origin for b in self.buckets if b.pieces > 1), None)):
            rounds = self._model.update_rounds(self.division)
        rounds += self.counts_faults
        homes = self.homes.items()
        held = {mesh: tuple(name for name, at in homes if mesh in at) for mesh in meshes}
        needs: dict[Devices, list[str]] = {mesh: [] for mesh in meshes}
        tags: dict[Devices, list[Tags]] = {mesh: [] for mesh in meshes}
        for action in self.actions.values():
            if action.node.kind == "compute":
                tags[action.node.meshes[0]].append(action.node.tags.without("PASS"))
            if action.node.weights:
                for mesh in action.node.meshes:
                    needs[mesh].append(action.node.id)
        shared = {mesh: Tags(common(tags[mesh]), KIND="update") for mesh in meshes}
        reads: tuple[Operand, ...] = ()
        for round_ in range(rounds + 1):
            writes = (f"statistics.{round_}",) if round_ < rounds else ()
            for mesh in meshes:
                id = f"update.{round_}:{mesh[0]}"
                node = Node(id, shared[mesh], (mesh,), weights=held[mesh])
                shards = self._collectives.shards(mesh)
                self._add(Op(node, tuple(needs[mesh]), reads, writes, shards, round=round_))
                needs[mesh] = [id]
            reads = (writes,)
            if writes and len(self.witnesses[0]) > 1:
                id = f"all_reduce:{writes[0]}"
                stream = Replication().reduce_stream
                node = Node(id, Tags(KIND="all_reduce"), meshes, stream, nbytes=8)
                local = tuple(ids[0] for ids in needs.values())
                self._add(Op(node, local, changes=writes, groups=self.witnesses))
                needs = {mesh: [id] for mesh in meshes}
