"""A graph with everything worked out: communication derived, rewrites made, and orders bound."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from piper.errors import SelectionError
from piper.ir.nodes import Edge, Node
from piper.ir.ops import Op
from piper.ir.selectors import Selector, TagIndex, names_tag, no_match, where
from piper.passes.dataflow import Dataflow
from piper.passes.ordering import Constraints, Order
from piper.passes.rewrites import DeferredRewrite
from piper.util.source_info import blame


def bound(selector: Selector) -> Selector:
    """What `selector` means to `order` and `stream`: compute only, unless it names KIND."""
    return selector if names_tag(selector, "KIND") else selector & where(KIND="compute")


class Dag:
    """The final nodes of a step, with their operations.

    Orders and rewrites are kept as selectors and bound only here, after every edit, so that it does not
    matter whether they were written before or after a `place` or a `split`.
    """

    def __init__(
        self, flow: Dataflow, orders: Sequence[Order], rewrites: Sequence[DeferredRewrite]
    ) -> None:
        self.flow = flow
        self._set(flow.ops.values())
        for rewrite in rewrites:
            with blame(rewrite.origin):
                self._rewrite(rewrite)
        self.constraints = Constraints(orders, lambda selector: self._require(bound(selector)))
        if self.constraints.signals:
            self._set([*self.ops.values(), *self.constraints.signals])

    def _set(self, ops: Iterable[Op]) -> None:
        self.ops = {op.node.id: op for op in ops}
        self.nodes = tuple(op.node for op in self.ops.values())
        self.__dict__.pop("index", None)

    @cached_property
    def index(self) -> TagIndex:
        return TagIndex.of(self.nodes)

    def _rewrite(self, rewrite: DeferredRewrite) -> None:
        index, selected = self.index, self._require(rewrite.selector)
        changed = {node.id: rewrite.change(self.ops[node.id], self.ops) for node in selected}
        self._set([new for id, op in self.ops.items() for new in changed.get(id, (op,))])
        if len(self.nodes) == len(index.everything):  # then no node's kind has changed either
            self.__dict__["index"] = index

    def _require(self, selector: Selector) -> list[Node]:
        positions = self.index.find(selector, all_nodes=True)
        if not positions:
            raise SelectionError(
                f"{no_match(selector, self.index)}\n"
                "It did match when it was applied: move it after the directive that changed that."
            )
        return [self.nodes[position] for position in positions]

    def edges(self) -> Iterator[Edge]:
        for id, op in self.ops.items():
            yield from (Edge(source, id, "data") for source in op.needs)
        for dependency in self.constraints.control_deps:
            # An edge from the end of one side to the start of the other implies the rest.
            inner = {need for id in dependency.before for need in self.ops[id].needs}
            after = set(dependency.after)
            starts = [id for id in dependency.after if after.isdisjoint(self.ops[id].needs)]
            for source in dependency.before:
                if source not in inner:
                    yield from (Edge(source, target, "order") for target in starts)
