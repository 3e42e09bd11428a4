"""A graph with everything worked out: communication derived, rewrites made, and orders bound."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property
from itertools import chain

from piper.errors import SelectionError
from piper.ir.nodes import Devices, Edge, Node
from piper.ir.ops import CommOp, KernelOp, Op, RuleOp
from piper.ir.regions import Array
from piper.ir.selectors import Selector, TagIndex, names_tag, no_match, where
from piper.passes.buckets import Bucket
from piper.passes.chunks import chunked
from piper.passes.dataflow import Dataflow
from piper.passes.ordering import Constraints, Order
from piper.passes.rewrites import DeferredRewrite, StreamMove
from piper.passes.rules.after_update import AfterUpdate, after_update_ops
from piper.passes.rules.expansion import AppliedRule, doubts, last_of
from piper.passes.rules.implement import Implementer
from piper.passes.undivided_stacks import stack_warnings
from piper.util.source_info import blame

_COMPUTE = where(KIND="compute")


def bound(selector: Selector) -> Selector:
    """What `selector` means to `order` and `stream`: compute only, unless it names KIND."""
    return selector if names_tag(selector, "KIND") else selector & _COMPUTE


class Dag:
    """The final nodes of a step, with their operations.

    Orders and rewrites are kept as selectors and bound only here, after every edit, so that it does not
    matter whether they were written before or after a `place` or a `split`.
    """

    def __init__(
        self,
        flow: Dataflow,
        orders: Sequence[Order],
        rewrites: Sequence[DeferredRewrite],
        after_updates: Sequence[AfterUpdate] = (),
        omitted: Set[str] = frozenset(),
    ) -> None:
        self.flow = flow
        self.rules: dict[str, AppliedRule] = {}
        """Every application of a user's rule, by its name."""
        self.warnings: list[str] = []
        """For `compile` to give, as a graph may be derived many times on the way there."""
        self._steps: dict[str, list[str]] = {}
        """For each node that has been cut, or replaced by a rule: the ids of those that stand for it."""
        ops = self._substituted(flow.ops, chunked(flow, self.warnings))
        if after_updates:
            ops += list(after_update_ops(after_updates, flow, ops, self.rules))
        self._set(ops)
        views = [(self.index, self.nodes)]
        for number, rewrite in enumerate(rewrites):
            with blame(rewrite.origin):
                self._rewrite(rewrite, number)
            views.append((self.index, self.nodes))

        def find(order: Order, selector: Selector) -> list[Node]:
            """An order selects among the nodes that there were when it was given."""
            seen = _require(bound(selector), *views[order.after_rewrites])
            if not rewrites:
                return seen
            return [
                self.ops[id].node for node in seen for id in self._steps.get(node.id, [node.id])
            ]

        self.constraints = Constraints(orders, find, flow.cohorts)
        if self.constraints.signals:
            self._set([*self.ops.values(), *self.constraints.signals])
        self.warnings += doubts(self.rules)
        if flow.trains:
            self.warnings += stack_warnings(flow.weights, flow.homes)
        if omitted:
            self._omit(omitted)

    def _set(self, ops: Iterable[Op], index: TagIndex | None = None) -> None:
        self.ops = {op.node.id: op for op in ops}
        self.nodes = tuple(op.node for op in self.ops.values())
        self.index = index or TagIndex.of(self.nodes, self._steps)

    def _rewrite(self, rewrite: DeferredRewrite, number: int) -> None:
        selected = _require(rewrite.selector, self.index, self.nodes)
        chosen = {node.id: self.ops[node.id] for node in selected}
        if isinstance(rewrite, StreamMove):  # every node keeps its id and its tags
            moved = {id: rewrite.moved(op) for id, op in chosen.items()}
            self._set((self.ops | moved).values(), self.index)
            return
        implementer = Implementer(rewrite, self.flow, self.rules, self.warnings)
        meant = [op for op in chosen.values() if self._rewrites_before(op) <= number]
        self._set(self._substituted(self.ops, implementer.replacements(meant)))

    def _rewrites_before(self, op: Op) -> int:
        """How many rewrites were given before the `after_update` that has made `op`, if one has."""
        if isinstance(op, RuleOp):
            return self.rules[op.phase.rule].after_rewrites
        return self.rules[op.wire.rule].after_rewrites if isinstance(op, CommOp) and op.wire else 0

    def _substituted(
        self, ops: Mapping[str, Op], replacements: Mapping[str, Sequence[CommOp]]
    ) -> list[Op]:
        """`ops` with others in the place of some. What needed one of those needs the last of its others."""
        if not replacements:
            return list(ops.values())
        steps = {id: [op.node.id for op in new] for id, new in replacements.items()}
        ends = {id: last_of(new) for id, new in replacements.items()}
        self._steps = steps | {
            whole: list(dict.fromkeys(step for id in ids for step in steps.get(id, [id])))
            for whole, ids in self._steps.items()
        }
        substituted: dict[str, Op] = {}
        for id, old in ops.items():
            siblings = set(steps.get(id, ()))
            for op in replacements.get(id, (old,)):
                if not ends.keys().isdisjoint(op.needs):
                    needs = ([n] if n in siblings else ends.get(n, [n]) for n in op.needs)
                    op = replace(op, needs=tuple(chain.from_iterable(needs)))
                substituted[op.node.id] = op
        return list(substituted.values())

    def _omit(self, omitted: Set[str]) -> None:
        self._set(
            replace(op, needs=tuple(id for id in op.needs if id not in omitted))
            for op in self.ops.values()
            if op.node.id not in omitted
        )
        dependencies = self.constraints.control_deps
        dependencies[:] = [dependency.without(omitted) for dependency in dependencies]

    @cached_property
    def buckets(self) -> list[Bucket]:
        """The buckets as the devices hold them.

        A gather that casts or has a rule rounds the weights. It must not overwrite the exact shard, so
        its bucket is not resident.
        """
        phases = (op for op in self.ops.values() if isinstance(op, RuleOp))
        altered = {op.node.weights for op in phases if op.prefetch is not None}
        return [
            replace(bucket, is_resident=False)
            if bucket.flat.cast_itemsize or bucket.weights in altered
            else bucket
            for bucket in self.flow.buckets
        ]

    @cached_property
    def examples(self) -> dict[str, Node]:
        """By id: the first node that does the same work on the same devices, in any microbatch."""
        first: dict[object, Node] = {}
        return {id: first.setdefault(_work(op), op.node) for id, op in self.ops.items()}

    @cached_property
    def periods(self) -> dict[str, int]:
        """For each node of a rule after the update: every how many steps it runs."""
        return {node.id: node.every for node in self.nodes if node.every}

    def rule_states(self, mesh: Devices) -> dict[str, Array]:
        """The tensors of `comm.state` that each device of a mesh or a cohort has, by name."""
        return {
            name: array
            for applied in self.rules.values()
            for own in applied.meshes
            if own == mesh or self.flow.cohorts.is_in(mesh, own)
            for name, array in applied.states(own).items()
        }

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


def _work(op: Op) -> object:
    """Equal for operations that differ only in the values that they are given."""
    node = op.node
    if isinstance(op, KernelOp):  # a signature is of one pass, region, size, mesh and routing
        return id(op.signature), node.stream, node.keeps
    if type(op) is CommOp and op.conversion and not op.wire and not op.chunk:
        return op.conversion, node.stream, node.meshes
    return node.id


def _require(selector: Selector, index: TagIndex, nodes: Sequence[Node]) -> list[Node]:
    positions = index.find(selector, all_nodes=True)
    if not positions:
        raise SelectionError(
            f"{no_match(selector, index)}\n"
            "It did match when it was applied: move it after the directive that changed that."
        )
    return [nodes[position] for position in positions]
