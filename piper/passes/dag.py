"""A graph with everything worked out: communication derived, streams named, orders bound."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from piper.errors import SelectionError
from piper.ir.nodes import Edge, Node
from piper.ir.ops import Op
from piper.ir.selectors import Selector, TagIndex, no_match, where
from piper.passes.insert_comms import Dataflow
from piper.passes.ordering import Constraints, Order
from piper.util.source_info import blame


@dataclass(frozen=True)
class DeferredRewrite:
    """A change to nodes that may be derived, and so cannot be made until all others have been."""

    selector: Selector
    change: Callable[[Op], Op]
    origin: str


def bound(selector: Selector) -> Selector:
    """What `selector` means to `order` and `stream`: compute only, unless it names KIND."""
    return selector if selector._names("KIND") else selector & where(KIND="compute")


class Dag:
    """Orders and amendments are kept as selectors and bound only here, after every edit, so that it
    does not matter whether they were written before or after a `place` or a `split`."""

    def __init__(
        self, flow: Dataflow, orders: Sequence[Order], amendments: Sequence[DeferredRewrite]
    ) -> None:
        self.flow = flow
        self._ids = list(flow.actions)
        self.actions: dict[str, Op] = dict(flow.actions)
        self._index = TagIndex([action.node.tags for action in flow.actions.values()])
        for amendment in amendments:
            with blame(amendment.origin):
                for node in self._require(amendment.selector):
                    self.actions[node.id] = amendment.change(self.actions[node.id])
        self.constraints = Constraints(orders, lambda selector: self._require(bound(selector)))
        self.actions.update({signal.node.id: signal for signal in self.constraints.signals})
        self.nodes = tuple(action.node for action in self.actions.values())

    def _require(self, selector: Selector) -> list[Node]:
        found = sorted(selector._find(self._index))
        if not found:
            raise SelectionError(
                f"{no_match(selector, self._index)}\n"
                "It did match when it was applied: move it after the directive that changed that."
            )
        return [self.actions[self._ids[position]].node for position in found]

    @cached_property
    def index(self) -> TagIndex:
        signals = self.constraints.signals
        return TagIndex([node.tags for node in self.nodes]) if signals else self._index

    def edges(self) -> Iterator[Edge]:
        for id, action in self.actions.items():
            yield from (Edge(source, id, "data") for source in action.needs)
        for gate in self.constraints.gates:
            # An edge from the end of one side to the start of the other implies the rest.
            inner = {need for id in gate.before for need in self.actions[id].needs}
            after = set(gate.after)
            starts = [id for id in gate.after if after.isdisjoint(self.actions[id].needs)]
            for source in gate.before:
                if source not in inner:
                    yield from (Edge(source, target, "order") for target in starts)
