"""The global DAG of one training step, and the edits that directives are written with."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from piper.errors import SelectionError, StrategyError
from piper.ir import arguments
from piper.ir.codecs import Codec, forms
from piper.ir.nodes import COMPUTE_STREAM, Edge, Node, Selection
from piper.ir.ops import Op
from piper.ir.regions import Model
from piper.ir.selectors import Selector, TagIndex, check_selector, no_match, where
from piper.ir.strategy import DEFAULT_PLACEMENT, Placement, RegionInstance, StrategySpec
from piper.ir.streams import StreamConfig
from piper.ir.tags import RESERVED, Tags, TagValue, check_tag
from piper.passes.dag import DeferredRewrite, bound
from piper.passes.graph_ir import GraphIR
from piper.passes.ordering import Order, Together, together
from piper.util import limits, printing
from piper.util.arguments import positive
from piper.util.display import Displayed
from piper.util.source_info import blame, origin_of

_EVERYTHING = where()


@dataclass(frozen=True, eq=False, repr=False)
class Graph(Displayed):
    """One training step, as an immutable DAG of compute and communication.

    `capture` and `synthetic` make graphs, and every edit returns a new one. Edits record where work
    runs and in what order; transfers, collectives and updates follow from that.
    """

    _ir: GraphIR

    # Inspection

    @property
    def nodes(self) -> Selection:
        """Every node, derived ones included."""
        return Selection(self._ir.dag.nodes)

    @cached_property
    def edges(self) -> tuple[Edge, ...]:
        """Every dependency between nodes, by id."""
        return tuple(self._ir.dag.edges())

    def __getitem__(self, id: str) -> Node:
        """The node with this id."""
        return self._ir.dag.actions[id].node

    def select(self, selector: Selector = _EVERYTHING) -> Selection:
        """The nodes that `selector` matches, each microbatch's in the order of their data.

        With KIND="compute" this is cheap, as no communication has to be derived.
        """
        if check_selector(selector)._only_compute() and not self._ir.rewrites:
            work = self._ir.strategy
            nodes = [
                work.node(position, pass_)
                for position, passes in work.find(selector).items()
                for pass_ in work.passes(work.tasks[position])
                if pass_ in passes
            ]
            return Selection(sorted(nodes, key=_in_order_of_data))
        return Selection(
            [self._ir.dag.nodes[at] for at in sorted(selector._find(self._ir.dag.index))]
        )

    def values(self, tag: str, selector: Selector = _EVERYTHING) -> tuple[TagValue, ...]:
        """The values that `tag` takes among the selected nodes, in ascending order."""
        if not isinstance(tag, str):
            raise SelectionError(f"A tag is a string such as 'LAYER', not {printing.brief(tag)}.")
        if tag in RESERVED:
            return TagIndex([node.tags for node in self.select(selector)]).values(tag)
        tasks = self._ir.strategy.tasks
        found = {tasks[position].tags.get(tag) for position in self._ir.strategy.find(selector)}
        return tuple(value for value in self._ir.strategy.index.values(tag) if value in found)

    def devices(self, selector: Selector = _EVERYTHING) -> tuple[int, ...]:
        """The devices that compute the selected work, each once, as `place` listed them."""
        meshes = (
            self._ir.strategy.placed[position][0].mesh
            for position in self._ir.strategy.find(selector)
        )
        return tuple(dict.fromkeys(device for mesh in dict.fromkeys(meshes) for device in mesh))

    # Edits

    def tag(self, selector: Selector, /, **tags: TagValue | None) -> "Graph":
        """Sets tags on the selected work, in all of its passes. None removes a tag."""
        with blame(origin_of("graph.tag")):
            for tag, value in tags.items():
                check_tag(tag, StrategyError)
                if not isinstance(value, int | str | None):
                    raise StrategyError(
                        f"{tag}={value!r}: a tag's value is an integer or a string."
                    )
            return self._retag(dict.fromkeys(self._ir.strategy.require_whole(selector), tags))

    def spread_tag(self, tag: str) -> "Graph":
        """Gives work that lacks `tag` the value of its neighbour in trace order."""
        with blame(origin_of("graph.spread_tag")):
            self._ir.strategy.require(where(tag))
            values = self._ir.strategy.from_neighbours(lambda task: task.tags.get(tag))
            return self._retag({at: {tag: value} for at, value in enumerate(values)})

    def place(
        self, selector: Selector, on: int | Iterable[int], stream: str | None = None
    ) -> "Graph":
        """The edit behind the directive `place`."""
        origin = origin_of("graph.place")
        with blame(origin):
            placement = Placement(
                arguments.mesh(on), arguments.stream_name(stream, DEFAULT_PLACEMENT.stream), origin
            )
            work = self._ir.strategy.edit(
                self._ir.strategy.require_whole(selector), placement=placement
            )
        return self._with(strategy=work)

    def replicate(self, selector: Selector, zero: int = 0, **options: Any) -> "Graph":
        """The edit behind the directive `replicate`, with the same options."""
        origin = origin_of("graph.replicate")
        with blame(origin):
            earlier = (
                task.replication.serial for task in self._ir.strategy.tasks if task.replication
            )
            replication = replace(
                arguments.replication(zero, **options),
                serial=max(earlier, default=0) + 1,
                origin=origin,
            )
            work = self._ir.strategy.edit(
                self._ir.strategy.require_whole(selector), replication=replication
            )
        blamed = self._ir.split_by if work.microbatches > 1 else origin
        return self._with(strategy=work, split_by=blamed)

    def shard(self, selector: Selector, ways: int | None = None, **options: Any) -> "Graph":
        """The edit behind the directive `shard`, with the same options."""
        origin = origin_of("graph.shard")
        with blame(origin):
            sharding, work = arguments.sharding(origin, ways, **options), self._ir.strategy
            has_experts = any(region.experts for region in work.regions)
            found = work.require_whole(selector) if has_experts else []
            if not (chosen := [at for at in found if work.regions[work.tasks[at].region].experts]):
                raise SelectionError(
                    f"{selector!r} matches no experts.\nSelect them with where('EP')."
                    if has_experts
                    else "The model has no experts to shard.\nWrite its layers of experts with "
                    "piper.experts; those of transformers' models are found as they are."
                )
        return self._with(strategy=work.edit(chosen, sharding=sharding))

    def shard_tensor(
        self,
        selector: Selector,
        ways: int,
        columns: Any = None,
        rows: Any = None,
        stream: str | None = None,
    ) -> "Graph":
        """The edit behind the directive `shard_tensor`."""
        origin = origin_of("graph.shard_tensor")
        with blame(origin):
            ways, work, before = (
                positive(ways, "ways"),
                self._ir.strategy,
                self._ir.model.cuts,
            )
            if before.ways not in (1, ways):
                raise StrategyError(
                    f"ways={ways} differs from the {before.ways} of {before.origin}.\n"
                    "The same devices share all the work on a replica's rows, so give one number."
                )
            positions = work.require_whole(selector)
            work = work.edit(positions, tensor_stream=arguments.stream_name(stream, "tensor"))
            if ways == 1:
                return self
            among = {
                name for at in positions for name in work.regions[work.tasks[at].region].weights
            }
            model = self._ir.model.cut(ways, among, columns, rows, origin)
            limits.check_tasks(len(model.whole.regions), work.microbatches)
        return self._with(model=model, strategy=work.refined(model.whole.regions, ways))

    def split(self, count: int, tag: str = "MB") -> "Graph":
        """The edit behind the directive `split`."""
        origin = origin_of("graph.split")
        with blame(origin):
            count = positive(count, "The number of microbatches")
            limits.check_tasks(
                len(self._ir.strategy.regions), self._ir.strategy.microbatches * count
            )
            check_tag(tag, StrategyError)
            if self.values(tag):
                raise StrategyError(
                    f"The graph already has the tag {tag}.\n"
                    "Split once, or name the new microbatches with tag=."
                )
        tasks = (
            replace(task, microbatch=task.microbatch * count + i, tags=Tags(task.tags, **{tag: i}))
            for task in self._ir.strategy.tasks
            for i in range(count)
        )
        work = StrategySpec(
            self._ir.strategy.regions,
            sorted(tasks, key=lambda task: task.microbatch),
            self._ir.strategy.tensor,
        )
        blamed = origin if count > 1 else self._ir.split_by
        return self._with(strategy=work, split_by=blamed)

    def split_backward(self, selector: Selector) -> "Graph":
        """Replaces B by BI and then BW in the selected work."""
        with blame(origin_of("graph.split_backward")):
            work = self._ir.strategy.edit(self._ir.strategy.require(selector), split_backward=True)
        return self._with(strategy=work)

    def order(self, *steps: Selector | Together) -> "Graph":
        """The edit behind the directive `order`."""
        origin = origin_of("graph.order")
        with blame(origin):
            groups = tuple(step if isinstance(step, Together) else together(step) for step in steps)
            if not groups:
                raise StrategyError("An order needs at least one selector.")
            graph = self._naming([selector for group in groups for selector in group.members])
        return graph._with(orders=(*self._ir.orders, Order(groups, origin)))

    def recompute(self, selector: Selector, keep: str | None = None) -> "Graph":
        """The edit behind the directive `recompute`."""
        with blame(origin_of("graph.recompute")):
            if keep not in (None, "matmuls"):
                raise StrategyError(f"keep is None or 'matmuls', not {keep!r}.")
            work = self._ir.strategy.edit(
                self._ir.strategy.require_whole(selector), keeps=keep or "inputs"
            )
        return self._with(strategy=work)

    def stream(
        self, selector: Selector, name: str, priority: int | None = None, sms: int | None = None
    ) -> "Graph":
        """The edit behind the directive `stream`."""
        origin = origin_of("graph.stream")

        def move(action: Op) -> Op:
            if action.node.communicates:
                arguments.stream_name(name, default="")
            return replace(action, node=replace(action.node, stream=name))

        with blame(origin):
            if name != COMPUTE_STREAM:
                arguments.stream_name(name, default="")
            budget = arguments.budget(self._ir.streams.get(name, StreamConfig()), priority, sms)
            graph = self._naming([check_selector(selector)])
        amendment = DeferredRewrite(bound(selector), move, origin)
        budgets = {n: each for n, each in {**self._ir.streams, name: budget}.items() if any(each)}
        return graph._with(rewrites=(*self._ir.rewrites, amendment), streams=budgets)

    def wrap(self, selector: Selector, codec: Codec) -> "Graph":
        """Passes the selected transfers' values through `codec`: encoded to leave, decoded on arrival."""
        origin = origin_of("graph.wrap")
        with blame(origin):
            if isinstance(codec, type) or not isinstance(codec, Codec):
                raise StrategyError(
                    f"A codec is an object with the methods describe, encode and decode, not {codec!r}."
                )
            if not self.select(transfers := check_selector(selector) & where(KIND="transfer")):
                raise SelectionError(
                    f"{selector!r} matches no transfer.\n"
                    "Place the work on several lists of devices first, and select what leaves one."
                )

        def encode(action: Op) -> Op:
            assert action.array
            codecs = (*action.codecs, codec)
            node = replace(action.node, nbytes=forms(codecs, action.array)[-1].nbytes)
            return replace(action, node=node, codecs=codecs)

        return self._with(rewrites=(*self._ir.rewrites, DeferredRewrite(transfers, encode, origin)))

    def _naming(self, selectors: Sequence[Selector]) -> "Graph":
        """Splits each backward of which a selector names a half, and requires that all then match."""
        halves = [
            position
            for selector in selectors
            for position, passes in self._ir.strategy.find(selector).items()
            if 0 < len(passes - {"F"}) < 3
        ]
        graph = (
            self._with(strategy=self._ir.strategy.edit(halves, split_backward=True))
            if halves
            else self
        )
        for selector in selectors:
            if not selector._names("KIND"):
                graph._ir.strategy.require(selector)
            elif not graph.select(selector):
                raise no_match(selector, graph._ir.dag.index)
        return graph

    def _retag(self, changes: dict[int, dict[str, TagValue | None]]) -> "Graph":
        tasks = list(self._ir.strategy.tasks)
        changed: set[str] = set()
        for position, tags in changes.items():
            old = tasks[position].tags
            changed.update(tag for tag in tags if old.get(tag) != tags[tag])
            new = Tags({tag: value for tag, value in {**old, **tags}.items() if value is not None})
            tasks[position] = replace(tasks[position], tags=new)
        if not changed:
            return self
        users = [(amendment.selector, amendment.origin) for amendment in self._ir.rewrites]
        for order in self._ir.orders:
            users += [(member, order.origin) for step in order.steps for member in step.members]
        for selector, origin in users:
            if named := sorted(tag for tag in changed if selector._names(tag)):
                raise StrategyError(
                    f"This changes the tag {named[0]}, which {origin} has already selected by.\n"
                    "Put this directive before that one."
                )
        return self._with(
            strategy=StrategySpec(self._ir.strategy.regions, tasks, self._ir.strategy.tensor)
        )

    def _with(self, **changes: Any) -> "Graph":
        return Graph(replace(self._ir, **changes))

    def __repr__(self) -> str:
        work = self._ir.strategy
        tags = [tag for tag in work.index.positions if tag not in RESERVED]
        parts = [
            printing.count(len(work.regions), "region"),
            printing.count(work.microbatches, "microbatch", "microbatches"),
            printing.count(len(self.devices()), "device"),
        ]
        return f"<Graph: {', '.join(parts)}; tags {', '.join(tags) or 'none'}>"

    def __str__(self) -> str:
        needs: dict[str, list[str]] = {}
        for edge in self.edges:
            mark = "" if edge.kind == "data" else " (order)"
            needs.setdefault(edge.target, []).append(edge.source + mark)
        return f"{repr(self)[1:-1]}\n{printing.node_table(self.nodes, needs)}"


def graph_for(model: Model) -> Graph:
    """The graph of `model` on one device, before any directive."""
    regions = model.whole.regions
    instances = (RegionInstance(index, 0, region.tags) for index, region in enumerate(regions))
    return Graph(GraphIR(model, StrategySpec(regions, instances)))


def ir_of(graph: Graph) -> GraphIR:
    """The inside of `graph`. It is for Piper's own layers, and not public."""
    return graph._ir


def _in_order_of_data(node: Node) -> tuple[int | None, bool, int]:
    backward = node.tags["PASS"] != "F"
    return node.microbatch, backward, (node.region or 0) * (-1 if backward else 1)
