"""The basic directives. Each is a few lines on the graph's public interface."""

from collections.abc import Iterable, Sequence
from typing import Literal

from piper.directives.base import directive
from piper.errors import StrategyError
from piper.graph import Graph
from piper.ir.selectors import Selector, where
from piper.passes.ordering import Together
from piper.util.arguments import positive
from piper.util.limits import listed


@directive
def place(graph: Graph, sel: Selector, on: int | Iterable[int], stream: str | None = None) -> Graph:
    """Puts work on a list of devices.

    The last `place` wins, also per microbatch after `split`. A weight lives wherever its users are,
    and work that no `place` names joins its neighbour in trace order. Values that leave the work
    for other devices travel on `stream`.

        before:  F.r0 [0] -> F.r1 [0]
        place(where(PP=1), on=[1])
        after:   F.r0 [0] -> send [0] > [1] -> F.r1 [1]
    """
    return graph.place(sel, on, stream)


@directive
def replicate(
    graph: Graph,
    sel: Selector,
    zero: int = 0,
    *,
    shard_ways: int | None = None,
    bucket_mb: float | None = None,
    prefetch: int | None = None,
    keep_weights: bool | Literal["pass"] = False,
    keep_gradients: bool = False,
    reduce_stream: str | None = None,
    gather_stream: str | None = None,
) -> Graph:
    """Data parallelism: each of the placed devices takes its own share of the batch.

        before:  F 0 -> B 0 -> update
        zero=0:  F 0 -> B 0 -> all_reduce -> update
        zero=1:  all_gather -> F 0 -> B 0 -> reduce_scatter -> update
        zero=2:  all_gather -> F 0 -> B 0 -> reduce_scatter 0 -> update
        zero=3:  all_gather 0 -> F 0 -> all_gather 0 -> B 0 -> reduce_scatter 0 -> update

    A number marks what is done for each microbatch; the rest is done once a step.

    Args:
        sel: The work. A weight that several `replicate`s reach takes the last of them.
        zero: What each replica keeps only a shard of: 1 the optimizer's state, 2 the gradients
            too, 3 the weights too.
        shard_ways: Shards within groups of this many neighbours, and replicates between the groups.
        bucket_mb: The most MiB that one collective carries, unless one weight is larger. By default
            8, or from `zero=2` on each region's weights.
        prefetch: With `zero=3`, how many regions ahead a gather starts. By default 1.
        keep_weights: With `zero=3`, True gathers once for all microbatches, and "pass" once for all
            their forward passes and once for all their backward passes.
        keep_gradients: From `zero=2` on, reduces once for all microbatches.
        reduce_stream: For the gradients' collectives. By default "reduce".
        gather_stream: For the weights'. By default "gather".
    """
    return graph.replicate(
        sel,
        zero,
        shard_ways=shard_ways,
        bucket_mb=bucket_mb,
        prefetch=prefetch,
        keep_weights=keep_weights,
        keep_gradients=keep_gradients,
        reduce_stream=reduce_stream,
        gather_stream=gather_stream,
    )


@directive
def shard(
    graph: Graph,
    sel: Selector,
    ways: int | None = None,
    stream: str | None = None,
    *,
    capacity: float | None = None,
    drop: bool = False,
) -> Graph:
    """Expert parallelism: each device holds only some experts, and tokens travel to them.

        before:  F router -> F experts [0, 1] -> F rest
        shard(where("EP"))
        after:   F router -> all_to_all -> F experts [0 | 1] -> all_to_all -> F rest

    Args:
        sel: Work that includes layers of experts. The rest of it stays as it is.
        ways: Divides the experts among this many neighbours in the device list; by default all.
            What remains is replication, as `replicate` says.
        stream: For the all-to-alls. By default "experts".
        capacity: Gives each expert room for this multiple of an even share of each microbatch.
            Shapes are then fixed, and the host never reads a count. By default nothing is fixed.
        drop: Lets a token that finds no room go without that expert. By default it is an error.
    """
    return graph.shard(sel, ways, stream=stream, capacity=capacity, drop=drop)


@directive
def shard_tensor(
    graph: Graph,
    sel: Selector,
    ways: int,
    columns: str | Sequence[str] | None = None,
    rows: str | Sequence[str] | None = None,
    stream: str | None = None,
) -> Graph:
    """Tensor parallelism: `ways` neighbours in each list of devices share the same rows' matmuls.

        before:  F attention and MLP
        shard_tensor(where(), 2)
        after:   F norm -> F half the heads -> all_reduce -> F norm -> F half the MLP -> all_reduce

    Args:
        sel: The work whose weights may be cut. Every device of a group repeats all other work.
        ways: The size of a group. What remains of a list is replication, as `replicate` says.
        columns: Patterns of the matrices to cut by their outputs, or of their modules.
        rows: And of those to cut by their inputs, or for embeddings by their entries. With neither,
            Piper finds those of attention and MLP blocks, the embedding and the head.
        stream: For the all-reduces. By default "tensor".
    """
    return graph.shard_tensor(sel, ways, columns, rows, stream)


@directive
def split(graph: Graph, n: int, tag: str = "MB") -> Graph:
    """Cuts each replica's share of the batch into `n` microbatches, numbered by `tag`.

    before:  F -> B -> update
    split(2)
    after:   F MB=0 -> B MB=0 -> update
             F MB=1 -> B MB=1 ---^
    """
    return graph.split(n, tag)


@directive
def order(graph: Graph, *steps: Selector | Together) -> Graph:
    """Each step finishes before the next starts, on whichever devices they run.

    A selector binds compute only, unless it names KIND. Naming BI or BW splits that backward.

        before:  F 0 -> B 0      F 1 -> B 1
        order(where(MB=0, PASS="BI"), where(MB=1, PASS="F"), where(MB=0, PASS="BW"))
        after:   F 0 -> BI 0 -> F 1 -> BW 0, and F 1 -> B 1
    """
    return graph.order(*steps)


@directive
def recompute(graph: Graph, sel: Selector, keep: Literal["matmuls"] | None = None) -> Graph:
    """Drops each selected region's activations, and works them out again in its backward pass.

    The region keeps its inputs, and with `keep="matmuls"` the results of its matmuls, convolutions
    and attention too. Dropout draws the same numbers again.

        before:  F --all activations--> B
        recompute(where("LAYER"))
        after:   F --its inputs--> B, which begins with F
    """
    return graph.recompute(sel, keep)


@directive
def stream(
    graph: Graph, sel: Selector, name: str, priority: int | None = None, sms: int | None = None
) -> Graph:
    """Moves nodes to the named stream. A stream runs its nodes in turn; different streams overlap.

    As in `order`, the selector binds compute unless it names KIND, and naming BI or BW splits that
    backward. Compute starts on the stream "compute".

    `priority` (as in CUDA, below 0 is more urgent) and `sms`, the most of a GPU's multiprocessors to
    use, belong to the stream, and so to all that is on it.

        before:  all_gather on "gather", reduce_scatter on "reduce"
        stream(where(KIND=["all_gather", "reduce_scatter"]), "dp")
        after:   both on "dp"
    """
    return graph.stream(sel, name, priority, sms)


@directive
def stages(graph: Graph, count_or_sizes: int | Sequence[int], over: str = "LAYER") -> Graph:
    """Groups the layers tagged `over` into pipeline stages, tagged PP.

    Give the number of stages, to share the layers out evenly, or the number of layers in each.
    Work outside the layers joins its neighbour in trace order.

        before:  embed   LAYER=0   LAYER=1   LAYER=2   head
        stages(2)
        after:   PP=0    PP=0      PP=0      PP=1      PP=1
    """
    layers = graph.values(over)
    if not layers:
        raise StrategyError(
            f"No node has the tag {over}; the graph is {graph!r}.\nName the layers' tag with "
            f"over=, or tag them with annotate({over!r}) or capture(..., tags=...)."
        )
    if isinstance(count_or_sizes, Sequence) and not isinstance(count_or_sizes, str):
        sizes = [positive(size, "A stage's size") for size in listed(count_or_sizes)]
        if sum(sizes) != len(layers):
            raise StrategyError(
                f"The sizes {sizes} add up to {sum(sizes)}, but {over} takes {len(layers)} values."
                "\nPut every layer in one stage."
            )
    else:
        count = positive(count_or_sizes, "The number of stages")
        if count > len(layers):
            raise StrategyError(
                f"{count} stages need at least {count} layers, but {over} takes only {len(layers)} "
                "values.\nUse fewer stages, or tag finer layers."
            )
        # The last stage also holds the head and the loss, so the first ones take the odd layers.
        sizes = [len(layers) // count + (stage < len(layers) % count) for stage in range(count)]

    if over != "PP":
        graph = graph.tag(where(), PP=None)
    start = 0
    for stage, size in enumerate(sizes):
        graph = graph.tag(where(**{over: layers[start : start + size]}), PP=stage)
        start += size
    return graph.spread_tag("PP")
