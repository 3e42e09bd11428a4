"""The global DAG of one training step, and the edits that directives are written with."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

import piper
from piper.errors import SelectionError, StrategyError
from piper.ir.codecs import Codec
from piper.ir.layouts import Layout, layout_spec
from piper.ir.mesh import Axis, Mesh, device_list
from piper.ir.model import Model
from piper.ir.nodes import COMPUTE_STREAM, Edge, Node, Selection, node_table
from piper.ir.offloading import offload_spec
from piper.ir.owners import OwnersFunction
from piper.ir.selectors import (
    Selectable,
    Selector,
    TagIndex,
    check_selector,
    is_only_compute,
    names_tag,
    no_match,
    where,
)
from piper.ir.strategy import Location, RegionInstance, StrategySpec
from piper.ir.streams import StreamConfig, reconfigured, stream_name
from piper.ir.tags import RESERVED, Tags, TagValue, check_tag
from piper.ir.traced_rules import Rule, Tracer
from piper.ir.types import Shard, Type
from piper.passes.dag import bound
from piper.passes.folding import with_folds
from piper.passes.graph_ir import GraphIR
from piper.passes.offloading import offloaded
from piper.passes.ordering import Order, Together, together
from piper.passes.partition import partitioned
from piper.passes.rewrites import Implementation, StreamMove
from piper.passes.rules.after_update import AfterUpdate
from piper.passes.splitting import split_graph
from piper.passes.value_types import value_types
from piper.util import printing
from piper.util.arguments import positive
from piper.util.display import Displayed, above
from piper.util.source_info import blame, origin_of

P = ParamSpec("P")
T = TypeVar("T")

_EVERYTHING = where()
_WHOLE_PASSES = ({"F"}, {"B", "BI", "BW"}, {"F", "B", "BI", "BW"})
_AS_IN_DIRECTIVES = {"sel": "selector", "n": "count"}
"""The directives' names for arguments, which the methods take too."""


def _method(method: Callable[Concatenate["Graph", P], T]) -> Callable[Concatenate["Graph", P], T]:
    """Attributes what the method records, and what it raises, to the line that calls it."""

    @functools.wraps(method)
    def call(graph: "Graph", /, *args: P.args, **kwargs: P.kwargs) -> T:
        for theirs, ours in _AS_IN_DIRECTIVES.items():
            if theirs in kwargs and ours not in kwargs and method.__name__ != "tag":
                kwargs[ours] = kwargs.pop(theirs)
        with blame(origin_of(f"graph.{method.__name__}")):
            return method(graph, *args, **kwargs)

    return call


@dataclass(frozen=True, eq=False, repr=False)
class Graph(Displayed):
    """One training step on all devices, as an immutable DAG of compute and communication.

    `piper.capture` and `piper.synthetic` make graphs, and every edit returns a new one. Edits record
    where work runs, how its values are laid out and in what order it goes. Piper derives the transfers,
    collectives and updates from that. `print(graph)` lists the nodes, and `graph[id]` is the `Node`
    with that id. See `docs/inventing.md`.

    Example:
        >>> import piper
        >>> from piper import where
        >>> graph = piper.synthetic(2).place(where(LAYER=0), on=0).place(where(LAYER=1), on=1).split(4)
        >>> graph
        <Graph: 2 regions, 4 microbatches, 2 devices; tags LAYER, MB>
        >>> graph["F.r1.m3"].devices
        (1,)
    """

    _ir: GraphIR

    # Inspection

    @property
    def nodes(self) -> Selection:
        """Every node, including the communication and the updates that Piper derives."""
        return Selection(self._ir.dag.nodes)

    @cached_property
    def edges(self) -> tuple[Edge, ...]:
        """Every dependency between two nodes."""
        return tuple(self._ir.dag.edges())

    @property
    def batch_size(self) -> int | None:
        """The number of samples in the captured batch. None for a synthetic graph or `Microbatches`."""
        return self._ir.model.batch_size

    def __getitem__(self, id: str) -> Node:
        """The node with this id."""
        return self._ir.dag.ops[id].node

    @_method
    def select(self, selector: Selectable = _EVERYTHING) -> Selection:
        """The nodes that a selector matches, each microbatch's in the order of their data.

        Args:
            selector: By default everything. One with `KIND="compute"` is fast, as no communication has
                to be derived.

        Example:
            >>> import piper
            >>> piper.synthetic(2).select(piper.where(PASS="B"))
            <Selection of 2 nodes: B.r1.m0, B.r0.m0>
        """
        ir, selector = self._ir, check_selector(selector)
        if is_only_compute(selector):
            return Selection(ir.compute_nodes(selector))
        return Selection([ir.dag.nodes[position] for position in ir.dag.index.find(selector)])

    @_method
    def values(self, tag: str, selector: Selectable = _EVERYTHING) -> tuple[TagValue, ...]:
        """The values that a tag takes among the selected nodes, in ascending order.

        Args:
            tag: The tag's name. If no selected node has it, the result is empty.
            selector: By default everything.

        Example:
            >>> import piper
            >>> piper.synthetic(3).values("LAYER")
            (0, 1, 2)
        """
        if not isinstance(tag, str):
            raise SelectionError(f"A tag is a string such as 'LAYER', not {printing.brief(tag)}.")
        strategy, selector = self._ir.strategy, check_selector(selector)
        if tag in RESERVED or (names_tag(selector, "KIND") and not is_only_compute(selector)):
            return TagIndex.of(self.select(selector)).values(tag)
        if selector == _EVERYTHING:
            return strategy.index.values(tag)
        taken = {strategy.instances[position].tags.get(tag) for position in strategy.find(selector)}
        return tuple(value for value in strategy.index.values(tag) if value in taken)

    @_method
    def devices(self, selector: Selectable = _EVERYTHING) -> tuple[int, ...]:
        """The devices that compute the selected work, each once, in the order given to `piper.place`.

        Args:
            selector: By default everything.

        Example:
            >>> import piper
            >>> piper.recipe(pp=2, dp=2, over="LAYER")(piper.synthetic(2)).devices(piper.where(PP=1))
            (2, 3)
        """
        strategy = self._ir.strategy
        positions = strategy.find(check_selector(selector))
        meshes = dict.fromkeys(strategy.placed[position].mesh for position in positions)
        return tuple(dict.fromkeys(chain.from_iterable(meshes)))

    @_method
    def types(self, what: str) -> dict[str, Type]:
        """How each value of one kind lies on its devices, as a `Type` by the value's name.

        Args:
            what: "weights", "gradients" or "optimizer" gives those as they are stored, by the weights'
                names. "activations" or "saved" gives those by their names in the plan.

        Example:
            >>> import piper
            >>> graph = piper.recipe(dp=4, zero=3)(piper.synthetic(1, weight_bytes=1024))
            >>> graph.types("weights")["layer0"].layout
            {'dp': Shard('flat')}
        """
        return value_types(self._ir, what)

    # Tags and microbatches

    @_method
    def tag(self, selector: Selectable, /, **tags: TagValue | None) -> "Graph":
        """Returns a graph in which the selected work has these tags, in all of its passes.

        Args:
            selector: The work.
            **tags: Each tag's value: an integer, a string, or None to remove the tag.

        Example:
            >>> import piper
            >>> graph = piper.synthetic(4).tag(piper.where(LAYER=[0, 1]), PP=0)
            >>> graph.values("LAYER", piper.where(PP=0))
            (0, 1)
        """
        for tag, value in tags.items():
            check_tag(tag, StrategyError)
            if not isinstance(value, str | None) and not hasattr(value, "__index__"):
                raise StrategyError(f"{tag}={value!r}: a tag's value is an integer or a string.")
            if not isinstance(value, int | str | None):
                tags[tag] = operator.index(value)
        return self._retag(dict.fromkeys(self._instances(selector), tags))

    @_method
    def spread_tag(self, tag: str) -> "Graph":
        """Returns a graph in which work that lacks a tag has the value of its neighbour in trace order.

        Args:
            tag: The tag's name. Some work must have it.

        Example:
            >>> import piper
            >>> graph = piper.synthetic(3).tag(piper.where(LAYER=1), PP=0).spread_tag("PP")
            >>> graph.values("LAYER", piper.where(PP=0))
            (0, 1, 2)
        """
        strategy, having = self._ir.strategy, where(tag)
        if tag not in strategy.index.positions:
            raise no_match(having, strategy.index)
        instances = strategy.instances
        values = enumerate(strategy.from_neighbours(lambda instance: instance.tags.get(tag)))
        return self._retag(
            {at: {tag: value} for at, value in values if tag not in instances[at].tags}
        )

    @_method
    def split(
        self,
        count: int | Sequence[int],
        tag: str = "MB",
        selector: Selectable = _EVERYTHING,
        axis: int = 0,
    ) -> "Graph":
        """Returns a graph whose batch is split into microbatches.

        It takes the arguments of `piper.split`, with `count` for `n` and `selector` for `sel`.
        """
        check_tag(tag, StrategyError)
        if self.values(tag):
            raise StrategyError(
                f"The graph already has the tag {tag}.\n"
                "Split once, or name the new microbatches with tag=."
            )
        positions, origin = self._instances(selector), origin_of("graph.split")
        return Graph(split_graph(self._ir, positions, count, tag, axis, origin))

    # Where work runs, and how its values lie there

    @_method
    def place(
        self, selector: Selectable, on: int | Iterable[int] | Mesh, stream: str | None = None
    ) -> "Graph":
        """Returns a graph with the selected work on the given devices.

        It takes the arguments of `piper.place`, with `selector` for `sel`.
        """
        devices = on if isinstance(on, Mesh) else device_list(on, "on")
        location = Location(devices, stream_name(stream, "transfer"), origin_of("graph.place"))
        return Graph(with_folds(self._edit(self._instances(selector), location=location)._ir))

    @_method
    def lay_out(
        self,
        selector: Selectable,
        what: str,
        *,
        stored: Layout | None = None,
        used: Layout | None = None,
        per: Sequence[str] | None = None,
        prefetch: int | None = None,
        bucket_mb: float | None = None,
        stream: str | None = None,
        owners: OwnersFunction | None = None,
        beyond: str | tuple[str, ...] | None = None,
    ) -> "Graph":
        """Returns a graph in which one kind of the selected work's values has a new layout.

        A layout is a dict from axes of the mesh to placements, and replicates along all other axes.
        Wherever two layouts of a value differ, Piper adds the collective that converts it. The last
        call for each `what` wins. `piper.replicate` and `piper.shard` are written with this. See
        `docs/layouts.md`.

            used:    "batch" as Shard(0); for layers of experts, "weights" as Shard(0) together with
                     "activations" as Routed()
            stored:  "optimizer" as Shard("flat"), and then "gradients" and "weights" likewise;
                     "weights" also as Varying(), along the axes of islands

        Args:
            selector: The work. If several calls select the users of one weight, the last holds for it.
            what: "batch", "optimizer", "gradients", "weights" or "activations".
            stored: The values' layout between uses.
            used: The layout in which kernels compute with them.
            per: For sharded weights or gradients: the tags, or "microbatch", by which work gets a whole
                copy of its own. That settles how long a copy lives: by default for all of the step.
            prefetch: For sharded weights: how many regions ahead a gather starts. By default 1.
            bucket_mb: For gradients: the most MiB in one collective. Larger weights are sent in chunks.
            stream: The stream on which weights, gradients or activations are converted.
            owners: For sharded optimizer state: `owners(name, shape, devices)` gives a weight, or
                ranges of its rows, to devices. Sharded gradients and weights follow it.
            beyond: For experts along an `Axis` with `of`: further axes to take devices from, on a mesh
                where the axes `of` have one device, or a number that the `Axis`'s size does not divide.

        Example:
            >>> import piper
            >>> from piper import Shard, where
            >>> graph = piper.synthetic(1, weight_bytes=1024).place(where(), on=range(4))
            >>> graph = graph.lay_out(where(), "batch", used={"dp": Shard(0)})
            >>> graph = graph.lay_out(where(), "optimizer", stored={"dp": Shard("flat")})  # ZeRO-1
            >>> [node.activity for node in graph.nodes]
            ['all_gather', 'F', 'B', 'reduce_scatter', 'update']
        """
        ir, origin = self._ir, origin_of("graph.lay_out")
        options: dict[str, Any] = {"per": per, "prefetch": prefetch, "bucket_mb": bucket_mb}
        options |= {"stream": stream, "owners": owners, "beyond": beyond}
        field, spec = layout_spec(what, stored, used, options, ir.strategy.serial + 1, origin)
        positions = self._instances(selector)
        if used and what != "batch":
            regions = (ir.strategy.regions[ir.strategy.instances[at].region] for at in positions)
            if dense := next((region for region in regions if not region.experts), None):
                raise StrategyError(
                    f"The region tagged {dense.tags or 'with nothing'} is no layer of experts, so it "
                    f"cannot compute with a part of its {what}.\nSelect nodes that have `experts`, or "
                    "use graph.partition."
                )
        is_to_blame = what == "batch" and ir.strategy.microbatches == 1
        strategy = ir.strategy.lay_out(positions, **{field: spec})
        split_by = origin if is_to_blame else ir.split_by
        return Graph(with_folds(replace(ir, strategy=strategy, split_by=split_by)))

    @_method
    def partition(
        self,
        selector: Selectable,
        axis: Axis,
        seeds: Mapping[Shard, str | Sequence[str] | None] | None = None,
        stream: str | None = None,
        *,
        sequence: Literal["between", "ring", "ulysses", "gather"] | None = None,
    ) -> "Graph":
        """Returns a graph in which the devices along an axis share the selected work on the same samples.

        Piper follows the sharding of some weights, or of the sequence, through the operations. A region
        ends wherever the devices have to exchange something, and they repeat all other work.
        `piper.shard_tensor` and `piper.shard_context` are written with this.

        Args:
            selector: The work whose weights or tokens may be sharded.
            axis: The axis with its size, such as `Axis("tp", 2)`. In a plain list of devices, the axis
                of weights is the innermost, and that of tokens the next.
            seeds: Maps `Shard("columns")` and `Shard("rows")` to the patterns of the matrices to shard
                so, or of their modules. With none, Piper finds those of attention and MLP blocks.
            stream: The stream of the collectives. By default "tensor", or "context" if only tokens are
                sharded.
            sequence: "between" also shards the tokens between the sharded matrices. "ring", "ulysses"
                and "gather" shard only the tokens, and say how attention gets the other devices' keys.

        Example:
            >>> import torch, piper
            >>> from piper import Axis, Shard, where
            >>> model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))
            >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            >>> def loss(model, x):
            ...     return model(x).square().mean()
            >>> graph = piper.capture(loss, model, torch.ones(4, 8), optimizer=optimizer)
            >>> seeds = {Shard("columns"): "0", Shard("rows"): "2"}
            >>> graph = graph.place(where(), on=[0, 1]).partition(where(), Axis("tp", 2), seeds)
            >>> [node.kind for node in graph.select(where(PASS="F"))]
            ['compute', 'all_reduce', 'compute']
        """
        positions, origin = self._instances(selector), origin_of("graph.partition")
        return Graph(
            with_folds(partitioned(self._ir, positions, axis, seeds, stream, sequence, origin))
        )

    # Rules

    @_method
    def implement(self, selector: Selectable, rule: Rule) -> "Graph":
        """Returns a graph in which a rule of your own does the selected communication.

        It takes the arguments of `piper.implement`, with `selector` for `sel`.
        """
        tracer, selector = _tracer(rule), check_selector(selector)
        if not self._ir.dag.index.find(selector, all_nodes=True):
            raise no_match(selector, self._ir.dag.index)
        rewrite = Implementation(selector, origin_of("graph.implement"), tracer)
        return self._with(rewrites=(*self._ir.rewrites, rewrite))

    @_method
    def after_update(self, selector: Selectable, rule: Rule, every: int = 1) -> "Graph":
        """Returns a graph in which a rule of your own changes the selected weights after the update.

        It takes the arguments of `piper.after_update`, with `selector` for `sel`.
        """
        strategy, tracer, every = self._ir.strategy, _tracer(rule), positive(every, "every")
        regions = {strategy.instances[position].region for position in self._instances(selector)}
        weights = {name for index in regions for name in strategy.regions[index].gradient_weights}
        if not weights:
            raise SelectionError(
                f"{selector!r} matches no work with weights that train.\nSelect work that has some."
            )
        origin, earlier = origin_of("graph.after_update"), len(self._ir.rewrites)
        said = AfterUpdate(frozenset(weights), tracer, every, origin, earlier)
        return self._with(after_updates=(*self._ir.after_updates, said))

    # When work runs

    @_method
    def split_backward(self, selector: Selectable) -> "Graph":
        """Returns a graph in which the selected backward passes are split into their two halves.

        BI computes the gradients of the inputs, which the stage before waits for. BW follows, and
        computes those of the weights, which only the update needs.

        Args:
            selector: The work.

        Example:
            >>> import piper
            >>> [node.activity for node in piper.synthetic(2).split_backward(piper.where(LAYER=1)).nodes]
            ['F', 'F', 'BI', 'BW', 'B', 'update']
        """
        return self._edit(self._ir.strategy.require(check_selector(selector)), split_backward=True)

    @_method
    def order(self, *steps: Selectable | Together) -> "Graph":
        """Returns a graph in which each of the steps finishes before the next starts.

        It takes the arguments of `piper.order`.
        """
        groups = tuple(step if isinstance(step, Together) else together(step) for step in steps)
        if not groups:
            raise StrategyError("An order needs at least one selector.")
        graph = self._naming([selector for group in groups for selector in group.members])
        order = Order(groups, origin_of("graph.order"), len(self._ir.rewrites))
        return graph._with(orders=(*self._ir.orders, order))

    @_method
    def recompute(self, selector: Selectable, keep: str | None = None) -> "Graph":
        """Returns a graph in which the selected work computes its activations again in its backward pass.

        It takes the arguments of `piper.recompute`, with `selector` for `sel`.
        """
        if keep not in (None, "matmuls"):
            raise StrategyError(f"keep is None or 'matmuls', not {keep!r}.")
        return self._edit(self._instances(selector), keeps=keep or "inputs")

    @_method
    def offload(
        self,
        selector: Selectable,
        what: str = "activations",
        to: str | int | Iterable[int] = "host",
        prefetch: int = 1,
    ) -> "Graph":
        """Returns a graph in which some of the selected work's values wait outside its devices' memory.

        It takes the arguments of `piper.offload`, with `selector` for `sel`.
        """
        spec = offload_spec(what, to, prefetch, origin_of("graph.offload"))
        strategy = offloaded(self._ir.strategy, self._instances(selector), what, spec)
        return self._with(strategy=strategy)

    @_method
    def stream(
        self, selector: Selectable, name: str, priority: int | None = None, sms: int | None = None
    ) -> "Graph":
        """Returns a graph with the selected nodes on the named stream.

        It takes the arguments of `piper.stream`, with `selector` for `sel`.
        """
        if name != COMPUTE_STREAM:
            stream_name(name, default="")
        ir, selector = self._ir, check_selector(selector)
        config = reconfigured(ir.streams.get(name, StreamConfig()), priority, sms)
        configs = {**ir.streams, name: config}
        streams = {stream: config for stream, config in configs.items() if config != StreamConfig()}
        rewrite = StreamMove(bound(selector), origin_of("graph.stream"), name)
        return self._naming([selector])._with(rewrites=(*ir.rewrites, rewrite), streams=streams)

    # The library's directives, which are written on the edits above

    @_method
    def replicate(self, /, selector: Selectable, zero: int = 0, **options: Any) -> "Graph":
        """Returns a graph with data parallelism, and optionally ZeRO, on the selected work.

        It takes the arguments of `piper.replicate`, with `selector` for `sel`.
        """
        return piper.replicate(selector, zero, **options)(self)

    @_method
    def shard(self, /, selector: Selectable, ways: int | None = None, **options: Any) -> "Graph":
        """Returns a graph with expert parallelism on the selected layers of experts.

        It takes the arguments of `piper.shard`, with `selector` for `sel`.
        """
        return piper.shard(selector, ways, **options)(self)

    @_method
    def shard_tensor(
        self,
        selector: Selectable,
        ways: int,
        columns: Any = None,
        rows: Any = None,
        stream: str | None = None,
        *,
        sequence_parallel: bool = False,
    ) -> "Graph":
        """Returns a graph with tensor parallelism on the selected work.

        It takes the arguments of `piper.shard_tensor`, with `selector` for `sel`.
        """
        options = {"sequence_parallel": sequence_parallel}
        return piper.shard_tensor(selector, ways, columns, rows, stream, **options)(self)

    @_method
    def shard_context(
        self, selector: Selectable, ways: int, attention: Any = "ring", stream: str | None = None
    ) -> "Graph":
        """Returns a graph with context parallelism on the selected work.

        It takes the arguments of `piper.shard_context`, with `selector` for `sel`.
        """
        return piper.shard_context(selector, ways, attention, stream)(self)

    @_method
    def wrap(self, selector: Selectable, codec: Codec) -> "Graph":
        """Returns a graph in which the selected transfers pass through a codec.

        It takes the arguments of `piper.wrap`, with `selector` for `sel`.
        """
        return piper.wrap(selector, codec)(self)

    def _instances(self, selector: Selectable) -> list[int]:
        return self._ir.strategy.require_whole(check_selector(selector))

    def _with(self, **changes: Any) -> "Graph":
        return Graph(replace(self._ir, **changes))

    def _edit(self, positions: Iterable[int], **changes: Any) -> "Graph":
        return self._with(strategy=self._ir.strategy.edit(positions, **changes))

    def _naming(self, selectors: Sequence[Selector]) -> "Graph":
        """Splits each backward of which a selector names a half, and requires that all then match."""
        found = [self._ir.strategy.find(selector) for selector in selectors]
        halves = [
            position
            for matched in found
            for position, passes in matched.items()
            if passes not in _WHOLE_PASSES
        ]
        graph = self._edit(halves, split_backward=True) if halves else self
        for selector, matched in zip(selectors, found, strict=True):
            if not names_tag(selector, "KIND"):
                if not matched:
                    graph._ir.strategy.require(selector)  # which explains why
            elif not graph.select(selector):
                raise no_match(selector, graph._ir.dag.index)
        return graph

    def _retag(self, changes: Mapping[int, Mapping[str, TagValue | None]]) -> "Graph":
        ir, changed = self._ir, set[str]()
        instances = list(ir.strategy.instances)
        for position, tags in changes.items():
            old = instances[position].tags
            changed.update(tag for tag in tags if old.get(tag) != tags[tag])
            new = Tags({tag: value for tag, value in {**old, **tags}.items() if value is not None})
            instances[position] = instances[position]._replace(tags=new)
        if not changed:
            return self
        users = [(rewrite.selector, rewrite.origin) for rewrite in ir.rewrites]
        for order in ir.orders:
            users += [(member, order.origin) for step in order.steps for member in step.members]
        for selector, origin in users:
            if named := sorted(tag for tag in changed if names_tag(selector, tag)):
                raise StrategyError(
                    f"This changes the tag {named[0]}, which {origin} has already selected by.\n"
                    "Put this directive before that one."
                )
        return self._with(strategy=replace(ir.strategy, instances=tuple(instances)))

    def __repr__(self) -> str:
        strategy = self._ir.strategy
        tags = [tag for tag in strategy.index.positions if tag not in RESERVED]
        parts = [
            printing.count(len(strategy.regions), "region"),
            printing.count(strategy.microbatches, "microbatch", "microbatches"),
            printing.count(len(self.devices()), "device"),
        ]
        return f"<Graph: {', '.join(parts)}; tags {', '.join(tags) or 'none'}>"

    def __str__(self) -> str:
        needs: dict[str, list[str]] = {}
        for edge in self.edges:
            mark = "" if edge.kind == "data" else " (order)"
            needs.setdefault(edge.target, []).append(edge.source + mark)
        return f"{repr(self)[1:-1]}\n{node_table(self.nodes, needs)}"


def _tracer(rule: Rule) -> Tracer:
    """Rules are torch code, so only a strategy that has one loads torch."""
    tracer: Tracer = above("frontends.rules.tracer").RuleTracer(rule)
    return tracer


def graph_for(model: Model) -> Graph:
    """The graph of `model` on one device, before any directive."""
    regions = model.whole.regions
    instances = tuple(RegionInstance(index, 0, region.tags) for index, region in enumerate(regions))
    strategy = StrategySpec(regions, instances, shares_batch=bool(model.cuts.replicas))
    return Graph(GraphIR(model, strategy))


def ir_of(graph: Graph) -> GraphIR:
    """The inside of `graph`. It is for Piper's own layers, and not public."""
    return graph._ir
