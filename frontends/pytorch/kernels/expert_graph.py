"""Turns the operators of one expert on one row into those of all experts on all their rows.

It is `vmap` twice over. What is computed from weights alone is mapped over the experts, and what is
computed from the row over the rows. Where the two meet, a matmul becomes a grouped one, and any other
operator is given each row's own copy of the weight, as for a bias or a norm's scale.
"""

import operator
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, fx

from piper.frontends.pytorch.ops.calls import tensors_in
from piper.frontends.pytorch.ops.grouped_matmul import Product, grouped_matmul, of_owners
from piper.frontends.util import torch_internals

aten = torch.ops.aten
Axis = Literal["rows", "experts"]


class CannotGroupError(Exception):
    """The expert has to run tile by tile."""


class ExpertGraph:
    """One expert's forward pass on one row, as aten operators."""

    def __init__(self, module: fx.GraphModule, weights: int) -> None:
        """`module` takes the row, so many weights, and then constants."""
        module.graph.eliminate_dead_code()
        self._module = module
        row, *others = module.graph.find_nodes(op="placeholder")
        self._axes: dict[fx.Node, Axis] = {row: "rows"}
        """For each value but the constant ones: what the new first axis counts."""
        self._axes |= dict.fromkeys(others[:weights], "experts")
        for node in module.graph.nodes:
            if axes := {self._axes[each] for each in node.all_input_nodes if each in self._axes}:
                self._axes[node] = "rows" if "rows" in axes else "experts"

    @property
    def matrices(self) -> list[Tensor]:
        """Fakes of one expert's operands in the grouped matmuls."""
        factors = filter(None, map(self._factors, self._module.graph.nodes))
        return [f.meta["val"] for pair in factors for f in pair if self._axes[f] == "experts"]

    def _factors(self, node: fx.Node) -> Sequence[Any]:
        """The two factors, if `node` is one product of a weight and something made from the row."""
        is_single = node.target is aten.bmm.default and len(node.meta["val"]) == 1
        if is_single or node.target in (aten.mm.default, aten.addmm.default):
            factors: Sequence[Any] = node.args[-2:]
            if set(map(self._axes.get, factors)) == {"rows", "experts"} and not node.kwargs:
                return factors
        return ()

    def run(
        self, rows: Tensor, others: Sequence[Tensor], ends: Tensor, owners: Tensor, product: Product
    ) -> Tensor:
        """The answers to `rows`. `others` are the stacked weights and the constants."""
        graph = self._module.graph
        given = [rows.unsqueeze(1), *others]
        values: dict[fx.Node, Any] = dict(
            zip(graph.find_nodes(op="placeholder"), given, strict=True)
        )

        def by_row(node: fx.Node, reader: fx.Node) -> Any:
            if self._axes.get(node) != "experts":
                return values[node]
            beside = [n for n in (reader, *reader.all_input_nodes) if self._axes.get(n) == "rows"]
            if _size(node) > max(map(_size, beside)):
                raise CannotGroupError(f"Each row would need its own copy of {node}.")
            return of_owners(values[node], owners)

        def multiplied(node: fx.Node) -> Tensor:
            left, right = self._factors(node)
            if self._axes[left] == "rows":
                result = _times(values[left], values[right], ends, product)
            else:
                result = _times(values[right].mT, values[left].mT, ends, product).mT
            if node.target is not aten.addmm.default:
                return result
            term: Any = node.args[0]
            axes = 0, 0 if term in self._axes else None
            return torch.vmap(torch.add, axes)(result, by_row(term, node))

        for node in graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(self._module)
            elif node.target is operator.getitem:
                values[node] = values[node.args[0]][node.args[1]]
            elif self._factors(node):
                values[node] = multiplied(node)
            elif node.op == "call_function":
                is_by_row = self._axes.get(node) == "rows"
                operands = [
                    by_row(n, node) if is_by_row else values[n] for n in node.all_input_nodes
                ]
                values[node] = self._mapped(node, operands)
        [answer] = graph.find_nodes(op="output")[0].all_input_nodes
        if self._axes.get(answer) != "rows":
            raise CannotGroupError("The answer does not depend on the row.")
        return values[answer].squeeze(1)  # type: ignore[no-any-return]

    def _mapped(self, node: fx.Node, operands: Sequence[Any]) -> Any:
        """The result of `node`, over the first axis of all its operands but the constant ones."""

        def call(*given: Any) -> Any:
            by_node = dict(zip(node.all_input_nodes, given, strict=True))
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), by_node.__getitem__)
            result = node.target(*args, **kwargs)  # type: ignore[operator]
            made, traced = (tensors_in(each) for each in (result, node.meta["val"]))
            if [(t.shape, t.dtype) for t in made] != [(t.shape, t.dtype) for t in traced]:
                raise CannotGroupError(f"vmap changes the type of {node}.")
            return result

        if node not in self._axes:
            return call(*operands)
        axes = tuple(0 if each in self._axes else None for each in node.all_input_nodes)
        with torch_internals.vmap_without_loops():
            return torch.vmap(call, axes)(*operands)


def _size(node: fx.Node) -> int:
    return max(int(tensor.numel()) for tensor in tensors_in(node.meta["val"]))


def _times(left: Tensor, stack: Tensor, ends: Tensor, product: Product) -> Tensor:
    """`[rows, ..., m, k]` times `[experts, ..., k, n]`, where any other axis has a length of 1."""
    height = left.shape[-2]  # a row may have become several, as if it were cut into heads
    matrices = stack.squeeze(1) if stack.ndim == 4 else stack
    result = grouped_matmul(
        left.flatten(0, -2), matrices, ends if height == 1 else ends * height, product
    )
    return result.unflatten(0, left.shape[:-1])  # type: ignore[no-any-return]
