"""Derives the nodes of one step: its kernels, and the communication between them.

Every kernel declares the types that it takes and gives. Wherever a value's type is not the one that is
needed, `standard_rule` says which primitive converts it, and that becomes a node.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from piper.ir.mesh import Mesh
from piper.ir.nodes import Node
from piper.ir.ops import CommOp, KernelOp, Op, Operand, ValueId
from piper.ir.regions import RegionGraph
from piper.ir.standard_rule import standard_rule
from piper.ir.strategy import StrategySpec
from piper.ir.tags import Tags
from piper.ir.types import Type
from piper.passes.kernel_types import KernelTypes
from piper.passes.param_comms import ParamComms


class _Value(NamedTuple):
    """An activation or a gradient that an operation has written."""

    type: Type
    writer: Node
    position: int
    """Of the region instance that it comes from."""


class _Site(NamedTuple):
    """What a conversion's node is called, and what it takes after."""

    label: str
    parent: Node
    stream: str


class StepBuilder:
    """The forward and backward passes of every microbatch, each operation after those that it needs."""

    def __init__(
        self, trace: RegionGraph, strategy: StrategySpec, types: KernelTypes, params: ParamComms
    ) -> None:
        self._trace, self._strategy, self._types, self._params = trace, strategy, types, params
        self.ops: dict[str, Op] = {}
        self.values: dict[str, _Value] = {}
        """All but those that come from the host, which every mesh loads for itself."""
        for microbatch in range(strategy.microbatches):
            self._forward(microbatch)
            self._backward(microbatch)

    def _forward(self, microbatch: int) -> None:
        for index, region in enumerate(self._trace.regions):
            position = self._strategy.position(index, microbatch)
            mesh = self._strategy.placed[position].mesh
            inputs = [ValueId(value, microbatch) for value in region.inputs]
            reads = [self._bring([str(value)], str(value), value, mesh) for value in inputs]
            combined = dict(region.combined)
            outputs = {value: str(ValueId(value, microbatch)) for value in region.outputs}
            writes = [
                _early(name) if value in combined else name for value, name in outputs.items()
            ]
            if region.has_backward:
                writes.append(f"saved.r{index}.m{microbatch}")
            self._run(position, "F", reads, writes)
            for value in combined:
                self._complete([_early(outputs[value])], outputs[value], ValueId(value, microbatch))

    def _backward(self, microbatch: int) -> None:
        terms: dict[int, list[str]] = defaultdict(list)
        partial: dict[int, dict[Mesh, list[str]]] = defaultdict(lambda: defaultdict(list))
        terms[self._trace.reports[0]].append(str(ValueId(self._trace.feeds[0], microbatch)))
        for index, region in reversed(list(enumerate(self._trace.regions))):
            if not region.has_backward:
                continue
            position = self._strategy.position(index, microbatch)
            mesh, suffix = self._strategy.placed[position].mesh, f"r{index}.m{microbatch}"
            reads: list[Operand] = [(f"saved.{suffix}",)]
            for value in region.gradient_outputs:
                label, like = f"d{value}.m{microbatch}", ValueId(value, microbatch)
                for source, names in partial[value].items():
                    terms[value].append(self._complete(names, f"{label}:{source[0]}", like))
                reads.append(self._bring(terms[value], label, like, mesh))
            writes = [f"d{value}.{suffix}" for value in region.gradient_inputs]
            for value, name in zip(region.gradient_inputs, writes, strict=True):
                if value in region.partial_gradients:
                    partial[value][mesh].append(name)
                else:
                    terms[value].append(name)
            if self._strategy.instances[position].split_backward:
                self._run(position, "BI", reads, [*writes, f"rest.{suffix}"])
                self._kernel(
                    position, self._strategy.node(position, "BW"), [(f"rest.{suffix}",)], []
                )
            else:
                self._run(position, "B", reads, writes)

    # Kernels

    def _kernel(
        self, position: int, node: Node, reads: Sequence[Operand], writes: Sequence[str]
    ) -> None:
        pass_, mesh = node.activity, self._strategy.placed[position].mesh
        region = self._trace.regions[self._strategy.instances[position].region]
        signature = self._types.signature(position, pass_)
        borrows, gathers = ((), ()) if pass_ == "BW" else self._params.borrow(node, mesh)
        gradients = region.gradient_weights if pass_ in ("B", "BW") else ()
        self.ops[node.id] = KernelOp(
            node=node,
            needs=self._writers(reads) + gathers,
            reads=tuple(reads),
            writes=tuple(writes),
            borrows=borrows,
            changes=self._params.accumulate(node, gradients),
            gradients=gradients,
            signature=signature,
            partitioned=self._strategy.partition_axes(mesh) if region.shared else (),
        )
        for name, declared in zip(writes, signature.gives, strict=True):
            self.values[name] = _Value(declared.type, node, position)

    def _run(
        self, position: int, pass_: str, reads: Sequence[Operand], writes: Sequence[str]
    ) -> None:
        """A kernel that takes and gives values. If its rows are routed, they go there and come back."""
        node = self._strategy.node(position, pass_)
        if not self._strategy.routing(position):
            return self._kernel(position, node, reads, writes)
        instance = self._strategy.instances[position]
        mesh, _, layouts = self._strategy.placed[position]
        region = self._trace.regions[instance.region]
        signature = self._types.signature(position, pass_)
        assert layouts.activations_used and layouts.activations_used.stream
        going = _Site(f"{node.id}:in", node, layouts.activations_used.stream)
        suffix = f"r{instance.region}.m{instance.microbatch}"
        route = f"route.{suffix}"
        taken = ValueId(region.inputs[0], instance.microbatch)
        given = ValueId(region.outputs[0], instance.microbatch)
        if pass_ == "F":  # it reads the rows and their counts
            rows = f"rows.{suffix}"
            self._convert(going, reads, (rows, route), taken, mesh, signature.takes[0].type)
            reads, returning = [(rows,), (route,)], given
        else:  # it reads the saved activations and the rows' cotangents
            rows, operands = f"cotangents.{suffix}", [reads[1], (route,)]
            self._convert(going, operands, (rows,), given, mesh, signature.takes[1].type)
            reads, returning = [reads[0], (rows,)], taken
            if not region.gradient_inputs:
                return self._kernel(position, node, reads, writes)
        result, *others = writes
        self._kernel(position, node, reads, [_early(result), *others])
        coming = going._replace(label=f"{node.id}:out")
        self._convert(coming, [(_early(result),), (route,)], (result,), returning, mesh)

    # Conversions

    def _bring(self, terms: Sequence[str], label: str, like: ValueId, mesh: Mesh) -> Operand:
        """The sum of `terms` on `mesh`. Terms that are together elsewhere travel as one."""
        by_mesh: dict[Mesh, list[str]] = defaultdict(list)
        for term in terms:
            by_mesh[self.values[term].type.mesh if term in self.values else mesh].append(term)
        here = by_mesh.pop(mesh, [])
        for source, names in by_mesh.items():
            arrived, last = f"{label}:{source[0]}>{mesh[0]}", self.values[names[-1]]
            here.append(arrived)
            if arrived not in self.values:
                stream = self._strategy.placed[last.position].location.stream
                site = _Site(arrived, last.writer, stream)
                self._convert(site, [tuple(names)], (arrived,), like, mesh)
        return tuple(here)

    def _complete(self, terms: Sequence[str], result: str, like: ValueId) -> str:
        """Combines partial `terms`, which are on one mesh, into the value `result`."""
        last = self.values[terms[-1]]
        site = _Site(result, last.writer, self._strategy.instances[last.position].partition_stream)
        self._convert(site, [tuple(terms)], (result,), like, last.type.mesh)
        return result

    def _convert(
        self,
        site: _Site,
        reads: Sequence[Operand],
        writes: tuple[str, ...],
        like: ValueId,
        mesh: Mesh,
        wanted: Type | None = None,
    ) -> None:
        """Converts the first of `reads` to `wanted`, by default to its type between kernels on `mesh`."""
        usual = self._types.between_kernels(like.value, mesh)
        source = self.values.get(reads[0][-1])
        given, wanted = source.type if source else usual, wanted or usual
        conversion = standard_rule(given, wanted, has_route=len(writes) == 1)
        kind, parent = conversion.primitive.kind, site.parent
        node = Node(
            id=f"{'send' if kind == 'transfer' else kind}.{site.label}",
            tags=Tags(parent.tags, KIND=kind),
            meshes=(given.mesh, mesh) if kind == "transfer" else (mesh,),
            stream=site.stream,
            source=parent.source,
            microbatch=like.microbatch,
            nbytes=conversion.nbytes,
            numbering=parent.numbering,
        )
        self.ops[node.id] = CommOp(
            node=node,
            needs=self._writers(reads),
            reads=tuple(reads),
            writes=writes,
            conversion=conversion,
            like=like,
        )
        for name in writes:
            self.values[name] = _Value(wanted, node, source.position if source else 0)

    def _writers(self, reads: Iterable[Operand]) -> tuple[str, ...]:
        """The ids of the nodes that wrote these operands, each once."""
        values = self.values
        ids = [values[name].writer.id for operand in reads for name in operand if name in values]
        return tuple(dict.fromkeys(ids))


def _early(name: str) -> str:
    """The name of a value as its kernel gives it, before the conversion that follows at once."""
    return f"{name}'"
