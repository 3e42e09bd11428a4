"""Splits a region's joint graph by reachability into F, BI and BW, and the last two fused."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import fx

from piper.frontends.pytorch.kernels.flop_count import Blocks, effort, fused_norms, held_bytes
from piper.frontends.pytorch.kernels.peephole import tidy
from piper.ir.op_lists import Operator, OpList
from piper.ir.regions import Footprint

aten = torch.ops.aten
Nodes = Sequence[fx.Node]


class Partition:
    """F is what the outputs need, BI the rest of what the input gradients need, and BW the remainder.

    Every kernel takes (its own inputs, the weights, the accumulators if it adds to them) and returns
    (its results, what it keeps for the next). BW gets the few weights that it needs from BI.
    """

    def __init__(
        self,
        joint: fx.GraphModule,
        inputs: int,
        weights: int,
        outputs: int,
        input_gradients: int,
        keeps_matmuls: bool,
    ) -> None:
        self.joint = joint
        _simplify(joint.graph)
        self.nodes = list(joint.graph.nodes)
        given = joint.graph.find_nodes(op="placeholder")
        self.inputs, self.weights = given[:inputs], given[inputs : inputs + weights]
        self.cotangents = given[inputs + weights :]
        results = list(self.nodes[-1].args[0])
        self.outputs = results[:outputs]
        self.input_gradients = results[outputs : outputs + input_gradients]
        self.weight_gradients = results[outputs + input_gradients :]

        # A view of a weight is taken again wherever it is needed, so nothing saved aliases one.
        self.remade = set(self.weights)
        for node in self.nodes:
            is_view = getattr(node.target, "is_view", False) or node.target is operator.getitem
            if node.op == "get_attr" or (is_view and self.remade.issuperset(node.all_input_nodes)):
                self.remade.add(node)
        taken = set(given) | self.remade
        self.body = {"F": self._claim(self.outputs, taken)}
        if keeps_matmuls:
            taken -= {node for node in self.body["F"] if not _worth_keeping(node)}
        self.body["BI"] = self._claim(self.input_gradients, taken)
        self.body["BW"] = self._claim(self.weight_gradients, taken)
        backward = {*self.body["BI"], *self.body["BW"]}
        self.body["B"] = [node for node in self.nodes if node in backward]
        needed = self._needs(self.body["B"], results[outputs:])
        self.saved = [node for node in needed if node not in self.cotangents]
        self.rest = self._needs(self.body["BW"], self.weight_gradients)

    def _claim(self, wanted: Nodes, taken: set[fx.Node]) -> list[fx.Node]:
        """The ancestors of `wanted` that are not yet taken, and the parts of their tuples."""
        found, pending = set(), list(wanted)
        while pending:
            if (node := pending.pop()) not in taken:
                taken.add(node)
                found.add(node)
                pending += node.all_input_nodes
                pending += [user for user in node.users if user.target is operator.getitem]
        return [node for node in self.nodes if node in found]

    def _needs(self, body: Nodes, results: Nodes) -> list[fx.Node]:
        used = {need for node in body for need in node.all_input_nodes}.union(results)
        used -= {*body, *self.remade}
        return [node for node in self.nodes if node in used]

    def _weights_behind(self, nodes: Nodes) -> list[fx.Node]:
        found, pending = set(), [need for node in nodes for need in node.all_input_nodes]
        while pending:
            if (node := pending.pop()) in self.remade:
                found.add(node)
                pending += node.all_input_nodes
        return [weight for weight in self.weights if weight in found or weight in nodes]

    def footprint(self) -> Footprint:
        """A GPU's listing is of the operators as they were traced, as in the runs that `Roofline` fits."""
        forward, inputs, weights = (effort(self.body[name]) for name in ("F", "BI", "BW"))
        held = held_bytes(self.saved), held_bytes(self.rest)
        on_gpu = self._listing(Blocks(fused_norms(self.nodes)), tidied=False)
        listing = replace(self._listing(Blocks({}), tidied=True), on_gpu=on_gpu)
        return Footprint(forward, inputs, weights, *held, listing)

    def _listing(self, blocks: Blocks, tidied: bool) -> OpList:
        def operators(graph: fx.Graph) -> Iterator[Operator]:
            if tidied:
                [output] = graph.find_nodes(op="output")
                traced = [node for nodes in output.args[0] for node in nodes]
                tidy(graph)
                blocks.equate([node for nodes in output.args[0] for node in nodes], traced)
            for node in graph.nodes:
                if product := node.meta.get("product"):
                    matmul = blocks.operator(product)
                    yield matmul._replace(writes=(), moved=matmul.moved + held_bytes([product]))
                elif node.target is aten.add_.Tensor and "val" not in node.meta:
                    term = node.all_input_nodes[1]
                    yield Operator("pointwise", blocks.of([term]), (), 3 * held_bytes([term]))
                elif node.op == "call_function" and "val" in node.meta:
                    if node.meta.get("traced") not in self.remade:
                        yield blocks.operator(node)

        graphs = {name: self._graph(name) for name in self.body}  # which keep their fakes alive
        passes = {name: tuple(operators(graph)) for name, graph in graphs.items()}
        inputs, weights = blocks.of(self.inputs), frozenset(blocks.of(self.remade))
        sides = blocks.of(self.outputs), blocks.of(self.cotangents), blocks.of(self.input_gradients)
        return OpList(tuple(blocks.found), passes, inputs, weights, *sides)

    def kernel(self, name: str) -> fx.GraphModule:
        return fx.GraphModule(self.joint, self._graph(name))

    def _graph(self, name: str) -> fx.Graph:
        """Its nodes have their fakes, but for the accumulators and what is done to them."""
        backward_inputs = [*self.saved, *self.cotangents, *self.weights]
        rest = [*self.rest, *self._weights_behind([*self.body["BW"], *self.weight_gradients])]
        given, results, kept = {
            "F": ([*self.inputs, *self.weights], self.outputs, self.saved),
            "B": (backward_inputs, self.input_gradients, []),
            "BI": (backward_inputs, self.input_gradients, rest),
            "BW": (rest, [], []),
        }[name]
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in given}
        for node, placeholder in copies.items():
            placeholder.meta["val"] = node.meta["val"]
        accumulators: dict[fx.Node, list[fx.Node]] = {}
        for position, gradient in enumerate(self.weight_gradients if name in ("B", "BW") else ()):
            accumulators.setdefault(gradient, []).append(graph.placeholder(f"gradient_{position}"))

        def copy(node: fx.Node) -> fx.Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copy)
                copies[node].meta["traced"] = node
            return copies[node]

        # Each gradient is added as soon as it exists, and a product is added inside its matmul.
        products = {gradient: _product(gradient, self.body[name]) for gradient in accumulators}
        folded = {node for chain in products.values() for node in chain}
        body = set(self.body[name])
        for node in self.nodes:
            if node in body and node not in folded:
                copy(node)
            for accumulator in accumulators.get(node, ()):
                if chain := products[node]:
                    if len(chain) % 2 == 0:
                        accumulator = graph.call_function(aten.t.default, (accumulator,))
                    factors = fx.node.map_arg(chain[-1].args, copy)
                    adding = graph.call_function(aten.addmm_.default, (accumulator, *factors))
                    adding.meta["product"] = chain[-1]
                else:
                    graph.call_function(aten.add_.Tensor, (accumulator, copy(node)))
        graph.output((tuple(map(copy, results)), tuple(map(copy, kept))))
        return graph


def _worth_keeping(node: fx.Node) -> bool:
    """The results of matmuls and their kin, and random numbers, which could not be drawn again."""
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    random = torch.Tag.nondeterministic_seeded in getattr(maker.target, "tags", ())
    return random or effort([maker]).flops > 0


def _product(gradient: fx.Node, body: Iterable[fx.Node]) -> list[fx.Node]:
    """The transposes and the matmul that make `gradient`, if nothing else needs them."""
    chain = [gradient]
    while chain[-1].target is aten.t.default:
        chain.append(chain[-1].all_input_nodes[0])
    results = next(iter(gradient.graph.find_nodes(op="output"))).args[0]
    alone = all(len(node.users) == 1 for node in chain) and results.count(gradient) == 1
    wide = gradient.meta["val"].itemsize > 2  # or else its accumulator has another type
    return (
        chain
        if alone and wide and chain[-1].target is aten.mm.default and chain[-1] in body
        else []
    )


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
