"""Orders as they are written, and as they bind the nodes of a finished graph."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from piper.errors import CycleError, SelectionError
from piper.ir.cohorts import Cohorts
from piper.ir.mesh import Mesh
from piper.ir.nodes import Devices, Node, runs_by_meshes
from piper.ir.ops import CommOp, ControlDep
from piper.ir.routes import Routes
from piper.ir.selectors import Selectable, Selector, check_selector
from piper.ir.tags import Tags, common
from piper.util.source_info import blame


@dataclass(frozen=True, repr=False)
class Together:
    """One step of a `piper.order` whose members take turns. `piper.together` makes it.

    Attributes:
        members: A selector for each member.
    """

    members: tuple[Selector, ...]

    def __repr__(self) -> str:
        members = ", ".join(map(repr, self.members))
        return f"together({members})" if len(self.members) > 1 else members


def together(*members: Selectable) -> Together:
    """Makes one step of a `piper.order` out of several, which then take turns on their device.

    The members alternate region by region. One that has all-to-alls, or tensor parallelism's
    all-reduces, runs from one of those to the next, so that another member computes while it waits.
    This is how DualPipe overlaps a forward with a backward pass. Collectives that are free under the
    costs given to `piper.compile` do not count.

    Args:
        *members: Selectors or nodes, one for each member.

    Example:
        >>> import piper
        >>> from piper import where
        >>> forward, backward = where(MB=1, PASS="F"), where(MB=0, PASS="B")
        >>> pair = piper.together(forward, backward)
        >>> overlapped = piper.order(where(MB=0, PASS="F"), pair, where(MB=1, PASS="B"))
        >>> plan = piper.compile(piper.synthetic(2), piper.chain(piper.split(2), overlapped))
        >>> [event.name for event in piper.simulate(plan, piper.costs.Fixed(1, 1, 1)).events]
        ['F 0', 'F 0', 'F 1', 'B 0', 'F 1', 'B 0', 'B 1', 'B 1', 'update']
    """
    if not members:
        raise SelectionError("together() needs at least one selector.")
    return Together(tuple(map(check_selector, members)))


@dataclass(frozen=True)
class Order:
    """What one `order` said."""

    steps: tuple[Together, ...]
    origin: str
    after_rewrites: int
    """How many rewrites the graph had then."""


class Constraints:
    """What the orders mean for one set of nodes.

    A device cannot see what another has finished, so an order between meshes adds a signal: a
    transfer that carries no value.
    """

    def __init__(
        self,
        orders: Iterable[Order],
        find: Callable[[Order, Selector], Sequence[Node]],
        cohorts: Cohorts,
    ) -> None:
        self._cohorts = cohorts
        self.control_deps: list[ControlDep] = []
        self.signals: list[CommOp] = []
        self.interleaved: list[list[Sequence[Node]]] = []
        """For each `together` of several members: the nodes of each."""
        self.pairs: dict[str, str] = {}
        """For those nodes: the first node of their `together`."""
        for number, order in enumerate(orders):
            with blame(order.origin):
                steps = [self._step(step, partial(find, order)) for step in order.steps]
                for index, (before, after) in enumerate(pairwise(steps)):
                    if not before.keys().isdisjoint(after):
                        shared = [id for id in before if id in after]
                        first, second = order.steps[index : index + 2]
                        raise CycleError(
                            f"{first!r} and {second!r} both match {shared[0]}, which cannot finish "
                            "before it starts.\nNarrow one of them, or subtract it from the other."
                        )
                    self._join(before.values(), after.values(), f"{number}.{index}", order.origin)

    def _step(self, step: Together, find: Callable[[Selector], Sequence[Node]]) -> dict[str, Node]:
        members = [find(member) for member in step.members]
        if len(members) > 1:
            self.interleaved.append(members)
            for nodes in members:
                self.pairs.update(dict.fromkeys((node.id for node in nodes), members[0][0].id))
        return {node.id: node for nodes in members for node in nodes}

    def _join(self, before: Iterable[Node], after: Iterable[Node], label: str, origin: str) -> None:
        before_on = runs_by_meshes(before)
        waiting: dict[Devices, list[str]] = defaultdict(list)
        for meshes, nodes in runs_by_meshes(after):
            waiting[meshes[0]] += [node.id for node in nodes]
        for mesh, ids in waiting.items():
            elsewhere: dict[Devices, list[Node]] = defaultdict(list)
            for meshes, nodes in before_on:
                elsewhere[mesh if self._takes_part(mesh, meshes) else meshes[-1]] += nodes
            here = [node.id for node in elsewhere.pop(mesh, [])]
            for source, nodes in elsewhere.items():
                signal = self._signal(label, source, mesh, nodes)
                self.control_deps.append(
                    ControlDep(tuple(n.id for n in nodes), (signal.id,), source, origin)
                )
                here.append(signal.id)
            self.control_deps.append(ControlDep(tuple(here), tuple(ids), mesh, origin))

    def _takes_part(self, mesh: Devices, meshes: tuple[Devices, ...]) -> bool:
        """Whether all devices of `mesh` take part in a node on `meshes`, and so see it end."""
        if mesh in meshes or self._cohorts.are_alike:
            return mesh in meshes
        return set(self._cohorts.of([mesh])) <= set(self._cohorts.of(meshes))

    def _signal(self, label: str, source: Devices, target: Devices, after: Sequence[Node]) -> Node:
        assert isinstance(source, Mesh) and isinstance(target, Mesh)
        cohorts, tags = self._cohorts, Tags(common(node.tags for node in after), KIND="transfer")
        id = f"signal.{label}:{cohorts.name(source)}>{cohorts.name(target)}"
        node = Node(id, tags, (source, target), "signal", numbering=after[0].numbering)
        routes = None if cohorts.are_paired(source, target) else Routes.of_signal(source, target)
        self.signals.append(CommOp(node=node, conversion=None, routes=routes))
        return node
