"""The directives that are one edit each."""

from collections.abc import Iterable, Sequence
from typing import Literal

from piper import Graph, Mesh, Selectable, Together, directive, where

_EVERYTHING = where()


@directive
def place(
    graph: Graph, sel: Selectable, on: int | Iterable[int] | Mesh, stream: str | None = None
) -> Graph:
    """Puts the selected work on one or more devices.

    Several devices form a mesh: they run the same work, and `piper.replicate`, `piper.shard_tensor` and
    the like say how they share it. The last `place` wins, also for single microbatches after
    `piper.split`. A weight lives wherever the work that uses it does, and work that no `place` selects
    joins its neighbour in trace order. Piper adds the transfers between meshes.

        before:  F.r0 [0] -> F.r1 [0]
        place(where(PP=1), on=[1])
        after:   F.r0 [0] -> send [0] > [1] -> F.r1 [1]

    Args:
        sel: The work to place, in all of its passes.
        on: A device's number, a list of them, or a `Mesh`.
        stream: The stream that carries values from this work to other devices. By default "transfer".

    Example:
        >>> import piper
        >>> from piper import where
        >>> strategy = piper.chain(piper.place(where(LAYER=0), on=0), piper.place(where(LAYER=1), on=1))
        >>> for node in strategy(piper.synthetic(2)).select(where(PASS="F")):
        ...     print(node.kind, node.devices)
        compute (0,)
        transfer (0, 1)
        compute (1,)
    """
    return graph.place(sel, on, stream)


@directive
def split(
    graph: Graph,
    n: int | Sequence[int],
    tag: str = "MB",
    sel: Selectable = _EVERYTHING,
    axis: int = 0,
) -> Graph:
    """Splits each replica's share of the batch into microbatches, whose gradients are accumulated.

        before:  F -> B -> update
        split(2)
        after:   F MB=0 -> B MB=0 -> update
                 F MB=1 -> B MB=1 ---^

    With `sel`, only that part of the model is split, and its results are joined where they leave it.

        before:  F encoder -> F loss
        split(2, "HALF", sel=where("ENCODER"))
        after:   F encoder HALF=0 -> F loss
                 F encoder HALF=1 ---^

    Args:
        n: The number of microbatches, or their sizes in proportion, such as `[3, 1]`.
        tag: The tag that numbers them. The graph must not have it yet.
        sel: The work to split. By default all of it.
        axis: 0 splits the batch's samples. 1 splits the sequences of a causal model into runs of
            tokens, each of which attends to itself and to those before it. See `docs/sequences.md`.

    Example:
        >>> import piper
        >>> piper.split(4)(piper.synthetic(2)).values("MB")
        (0, 1, 2, 3)
    """
    return graph.split(n, tag, sel, axis)


@directive
def order(graph: Graph, *steps: Selectable | Together) -> Graph:
    """Orders work: each step finishes before the next starts, on whichever devices they run.

    A selector matches only compute here, unless it names the tag KIND. Selecting `PASS="BI"` or
    `PASS="BW"` splits that backward pass into its two halves. Orders that contradict each other or the
    flow of data raise `CycleError`.

        before:  F 0 -> B 0      F 1 -> B 1
        order(where(MB=0, PASS="BI"), where(MB=1, PASS="F"), where(MB=0, PASS="BW"))
        after:   F 0 -> BI 0 -> F 1 -> BW 0, and F 1 -> B 1

    Args:
        *steps: Selectors, nodes, or results of `piper.together`, in the order in which they are to run.

    Example:
        >>> import piper
        >>> from piper import where
        >>> forwards_first = piper.order(where(PASS="F"), where(PASS="B"))
        >>> plan = piper.compile(piper.synthetic(1), piper.chain(piper.split(2), forwards_first))
        >>> [event.name for event in piper.simulate(plan, piper.costs.Fixed(1, 1, 1)).events]
        ['F 0', 'F 1', 'B 0', 'B 1', 'update']
    """
    return graph.order(*steps)


@directive
def recompute(graph: Graph, sel: Selectable, keep: Literal["matmuls"] | None = None) -> Graph:
    """Drops the selected work's activations, and computes them again in its backward pass.

    This is activation checkpointing (Chen et al., arXiv 1604.06174). Each selected region, which is a
    run of operations with the same tags, keeps only its inputs. Dropout draws the same numbers again.

        before:  F --all activations--> B
        recompute(where("LAYER"))
        after:   F --its inputs--> B, which begins with F

    Args:
        sel: The work to recompute.
        keep: "matmuls" also keeps the results of matmuls, convolutions and attention, so that only the
            cheap operations are repeated.

    Example:
        >>> import piper
        >>> from piper import where
        >>> graph = piper.synthetic(4, saved_bytes=100, boundary_bytes=1)
        >>> for strategy in (None, piper.recompute(where("LAYER"))):
        ...     timeline = piper.simulate(piper.compile(graph, strategy), piper.costs.Fixed(1, 1, 1))
        ...     print(timeline.step_time, timeline.peak_memory)
        12.0 {0: 401}
        16.0 {0: 105}
    """
    return graph.recompute(sel, keep)


@directive
def offload(
    graph: Graph,
    sel: Selectable,
    what: Literal["activations", "optimizer", "weights"] = "activations",
    to: Literal["host"] | int | Iterable[int] = "host",
    prefetch: int = 1,
) -> Graph:
    """Keeps some of the selected work's values outside its devices' memory until they are needed.

        before:  F --saved activations--> B
        offload(where("LAYER"))
        after:   F -> offload -> reload -> B

    Args:
        sel: The work, which may be that of single microbatches.
        what: "activations" are what the work saves for its backward pass. With "optimizer", the host
            keeps the optimizer's state and does the update: gradients go there, and weights come back.
            "weights" goes further, and has the weights on the device only around their uses.
        to: "host", or for activations the devices of other work. The i-th of those holds the
            activations of the work's i-th device.
        prefetch: How many kernels ahead of its use a reload starts, and for how many kernels an offload
            goes on. More hides a slow link, and 0 takes the least memory.

    Example:
        >>> import piper
        >>> from piper import where
        >>> graph = piper.synthetic(8, saved_bytes=100)
        >>> for strategy in (None, piper.offload(where("LAYER"))):
        ...     plan = piper.compile(graph, strategy)
        ...     print(piper.simulate(plan, piper.costs.Fixed(1, 1, 1)).peak_memory)
        {0: 800}
        {0: 200}
    """
    return graph.offload(sel, what, to, prefetch)


@directive
def stream(
    graph: Graph, sel: Selectable, name: str, priority: int | None = None, sms: int | None = None
) -> Graph:
    """Moves the selected nodes to a named stream.

    A stream runs its nodes in turn, and different streams overlap. Compute starts on the stream
    "compute". `priority` and `sms` belong to the stream, and so hold for everything on it.

        before:  all_gather on "gather", reduce_scatter on "reduce"
        stream(where(KIND=["all_gather", "reduce_scatter"]), "dp")
        after:   both on "dp"

    Args:
        sel: The nodes to move. As in `piper.order`, it matches only compute unless it names KIND, and
            selecting BI or BW splits that backward pass.
        name: The stream, new or existing.
        priority: The stream's priority on a GPU. As in CUDA, below 0 is more urgent.
        sms: The most of a GPU's streaming multiprocessors that the stream may use.

    Example:
        >>> import piper
        >>> from piper import where
        >>> graph = piper.recipe(dp=2, zero=3)(piper.synthetic(2, weight_bytes=1024))
        >>> collectives = where(KIND=["all_gather", "reduce_scatter"])
        >>> {node.stream for node in piper.stream(collectives, "dp")(graph).select(collectives)}
        {'dp'}
    """
    return graph.stream(sel, name, priority, sms)
