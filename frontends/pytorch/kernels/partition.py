"""PyTorch's side of the split into passes: what is rematerialised and saved, and each pass as a graph."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import fx

from piper.frontends.partition.passes import JointGraph, split_passes
from piper.frontends.partition.weight_casts import find_weight_casts
from piper.frontends.pytorch.kernels.accumulation import term_of
from piper.frontends.pytorch.kernels.flop_count import Allocations, count_ops, held_bytes
from piper.frontends.pytorch.kernels.fused_norms import fused_norms
from piper.frontends.pytorch.kernels.peephole import tidy
from piper.frontends.pytorch.kernels.weight_casts import (
    is_cast,
    is_view,
    keeps_elements,
    narrows_to,
)
from piper.frontends.pytorch.ops import marks
from piper.frontends.pytorch.ops.grouped_matmul import GROUPED_MATMULS
from piper.ir.op_lists import Operator, OpList
from piper.ir.regions import Array, Footprint, OpCounts

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten._unsafe_view.default, aten.index_select.default)


@dataclass(frozen=True, eq=False)
class _Statement:
    """A call, together with the nodes that take its tuple apart. No pass hands on a tuple."""

    node: fx.Node
    inputs: Sequence[fx.Node]
    outputs: Sequence[fx.Node]


class TorchPasses:
    """A region's passes as fx graphs.

    Each takes (the arguments of its signature, the accumulators if it adds to them), and returns
    (its results, what it keeps for the next pass).
    """

    def __init__(
        self,
        graph: fx.Graph,
        constants: fx.GraphModule,
        *,
        inputs: int,
        weights: int,
        outputs: int,
        input_gradients: int,
        keeps_matmuls: bool,
        mixes_types: bool,
        regathered: Sequence[int],
    ) -> None:
        """Splits the joint `graph`, which it rewrites. The numbers count its values of each kind.

        With `mixes_types`, 16-bit gradients are added to their accumulators without being widened first.
        """
        self._constants, self._mixes_types = constants, mixes_types
        _simplify(graph)
        self._nodes = list(graph.nodes)
        arguments = graph.find_nodes(op="placeholder")
        results = list(self._nodes[-1].args[0])
        self._repeated = _repeated(self._nodes)
        joint = JointGraph(
            _statements(self._nodes),
            inputs=arguments[:inputs],
            weights=arguments[inputs : inputs + weights],
            cotangents=arguments[inputs + weights :],
            outputs=results[:outputs],
            input_gradients=results[outputs : outputs + input_gradients],
            weight_gradients=results[outputs + input_gradients :],
            early=[node for node in self._nodes if marks.mark_of(node) == marks.EARLY],
            repeated=self._repeated,
        )
        if regathered:
            joint = joint.regathering(regathered, lambda each: _only_moves(each.node))
        self._of_weights = _weights_and_views(self._nodes, joint.weights)
        # Views and casts of weights are made again wherever they are needed, and so are never saved.
        remade = _weights_and_views(self._nodes, joint.weights, casts=True)
        statements = {each for each in joint.statements if each.node in remade}
        passes = split_passes(
            joint, statements, lambda each: not keeps_matmuls or _worth_keeping(each.node)
        )
        self._passes = replace(  # in the order of the trace
            passes, saved=sorted(passes.saved), saved_for_bw=sorted(passes.saved_for_bw)
        )

    def _computed(self, body: Sequence[_Statement]) -> set[fx.Node]:
        """The nodes of a pass, without the views of weights."""
        return {node for statement in body for node in statement.outputs} - self._of_weights

    def weight_casts(self) -> dict[int, Array]:
        """By position: the weights that are read only after a cast, each with an element of that."""
        return find_weight_casts(
            self._passes.joint,
            lambda statement: keeps_elements(statement.node),
            lambda statement: narrows_to(statement.node),
        )

    def footprint(self, trace_for_gpu: Callable[[], OpList]) -> Footprint:
        def count(body: Sequence[_Statement]) -> OpCounts:
            return count_ops(self._computed(body))

        op_list = replace(self._op_list(Allocations({}), tidied=True), trace_for_gpu=trace_for_gpu)
        return self._passes.footprint(count, held_bytes, op_list)

    def gpu_op_list(self) -> OpList:
        """The operators on a GPU. They are not tidied, like those of the runs that `Roofline` fits."""
        return self._op_list(Allocations(fused_norms(self._nodes)), tidied=False)

    def _op_list(self, allocations: Allocations, tidied: bool) -> OpList:
        def operators(graph: fx.Graph) -> Iterator[Operator]:
            if tidied:
                [output] = graph.find_nodes(op="output")
                traced = [node for nodes in output.args[0] for node in nodes]
                tidy(graph)
                allocations.equate([node for nodes in output.args[0] for node in nodes], traced)
            for node in graph.nodes:
                if product := node.meta.get("product"):
                    matmul = allocations.operator(product)
                    moved = (
                        matmul.moved - held_bytes([product]) + 2 * node.meta["accumulator bytes"]
                    )
                    yield matmul._replace(writes=(), moved=moved)
                elif node.target is aten.add_.Tensor and "val" not in node.meta:
                    term = node.all_input_nodes[1]
                    moved = held_bytes([term]) + 2 * node.meta["accumulator bytes"]
                    yield Operator("pointwise", allocations.of([term]), (), moved)
                elif node.op == "call_function" and "val" in node.meta:
                    if node.meta.get("traced") not in self._of_weights:
                        yield allocations.operator(node)

        joint = self._passes.joint
        graphs = {  # all at once, to keep their fakes alive
            name: self._graph(name, mixes_types=not tidied) for name in self._passes.bodies
        }
        passes = {name: tuple(operators(graph)) for name, graph in graphs.items()}
        inputs, weights = allocations.of(joint.inputs), frozenset(allocations.of(self._of_weights))
        outputs, cotangents, gradients = map(
            allocations.of, (joint.outputs, joint.cotangents, joint.input_gradients)
        )
        return OpList(
            tuple(allocations.all), passes, inputs, weights, outputs, cotangents, gradients
        )

    def kernel(self, pass_: str) -> fx.GraphModule:
        return fx.GraphModule(self._constants, self._graph(pass_, self._mixes_types))

    def _graph(self, pass_: str, mixes_types: bool) -> fx.Graph:
        """One pass. Its nodes have their fakes, but for the accumulators and what is done to them."""
        signature = self._passes.signature(pass_)
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in signature.arguments}
        for node, placeholder in copies.items():
            placeholder.meta["val"] = node.meta["val"]
        accumulators: dict[fx.Node, list[fx.Node]] = {}
        for position, gradient in enumerate(signature.accumulated):
            accumulators.setdefault(gradient, []).append(graph.placeholder(f"gradient_{position}"))

        def copy(node: fx.Node) -> fx.Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copy)
                copies[node].meta["traced"] = node
            return copies[node]

        # Each gradient is added as soon as it exists, by the operator that makes it if that can.
        body = self._computed(self._passes.bodies[pass_])
        terms = {gradient: term_of(gradient, body, mixes_types) for gradient in accumulators}
        folded = {node for term in terms.values() for node in term.folded}
        for node in self._nodes:
            # What is computed again waits for its first use, or all layers' would be held at once.
            if node in body and node not in folded and node not in self._repeated:
                copy(node)
            for accumulator in accumulators.get(node, ()):
                terms[node].add_to(accumulator, copy)
        graph.output((tuple(map(copy, signature.results)), tuple(map(copy, signature.kept))))
        return graph


def _statements(nodes: Iterable[fx.Node]) -> list[_Statement]:
    return [
        _Statement(node, node.all_input_nodes, _with_items(node))
        for node in nodes
        if node.op not in ("placeholder", "output") and node.target is not operator.getitem
    ]


def _with_items(node: fx.Node) -> list[fx.Node]:
    """`node` and, if it makes a tuple, the nodes that take its items."""
    items = (user for user in node.users if user.target is operator.getitem)
    return [node, *(nested for item in items for nested in _with_items(item))]


def _weights_and_views(
    nodes: Iterable[fx.Node], weights: Iterable[fx.Node], casts: bool = False
) -> set[fx.Node]:
    """The weights, the graph's own constants, and the views of either. With `casts`, those too."""
    of_weights = set(weights)
    for node in nodes:
        follows = is_view(node) or (casts and is_cast(node))
        if node.op == "get_attr" or (follows and of_weights.issuperset(node.all_input_nodes)):
            of_weights.add(node)
    return of_weights


def _repeated(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes that are marked to be computed again, and their views."""
    repeated: set[fx.Node] = set()
    for node in nodes:
        views = getattr(node.target, "is_view", False) and node.all_input_nodes[0] in repeated
        if views or marks.mark_of(node) == marks.REPEATED:
            repeated.add(node)
    return repeated


def _only_moves(node: fx.Node) -> bool:
    return is_view(node) or is_cast(node) or node.target in _COPIES


def _worth_keeping(node: fx.Node) -> bool:
    """The results of matmuls and their kin, and random numbers, which could not be drawn again."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_random or node.target in GROUPED_MATMULS or count_ops([node]).flops > 0


def _simplify(graph: fx.Graph) -> None:
    """Drops what only autograd needed, and copies that only guarded against changes in place."""
    for node in list(graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default, aten.clone.default):
            source = node.all_input_nodes[0]
            before, after = source.meta.get("val"), node.meta["val"]
            same = before is not None and before.stride() == after.stride()
            whole = same and before.untyped_storage().nbytes() <= after.untyped_storage().nbytes()
            if node.target is not aten.clone.default or (whole and not _lazy(before)):
                node.replace_all_uses_with(source)
                graph.erase_node(node)
    for node in reversed(list(graph.nodes)):
        if node.op in ("call_function", "get_attr") and not node.users:
            graph.erase_node(node)


def _lazy(tensor: torch.Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()
