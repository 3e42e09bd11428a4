"""Groups layers into the stages of a pipeline."""

from collections.abc import Sequence

import piper
from piper import Graph, directive, where
from piper.errors import StrategyError
from piper.util.arguments import positive
from piper.util.arithmetic import even_split
from piper.util.balancing import balanced_sizes
from piper.util.limits import listed


@directive
def stages(
    graph: Graph,
    count_or_sizes: int | Sequence[int],
    over: str = "LAYER",
    balance: "piper.costs.Costs | None" = None,
    ranks: Sequence[int] | None = None,
) -> Graph:
    """Groups a model's layers into pipeline stages, which it tags PP.

    It only sets tags: `piper.place` puts the stages on devices. Work outside the layers joins its
    neighbour in trace order.

        before:  embed   LAYER=0   LAYER=1   LAYER=2   head
        stages(2)
        after:   PP=0    PP=0      PP=0      PP=1      PP=1

    Args:
        count_or_sizes: The number of stages, among which the layers are shared evenly, or the number of
            layers in each.
        over: The tag that numbers the layers.
        balance: A cost model by which to even out the stages' predicted times, and not their numbers of
            layers. The embedding and the head count, and so do the directives that come before this
            one.
        ranks: With `balance`, if devices hold several stages: each stage's pipeline rank, such as [0,
            1, 1, 0] for a V. The times of the ranks are then evened out.

    Example:
        >>> import piper
        >>> graph = piper.stages(2)(piper.synthetic(5))
        >>> [graph.values("LAYER", piper.where(PP=stage)) for stage in graph.values("PP")]
        [(0, 1, 2), (3, 4)]
    """
    layers = graph.values(over)
    if not layers and over != "LAYER" and graph.values("LAYER"):
        raise StrategyError(
            f"No node has the tag {over}, which was to be grouped into stages.\n"
            'The model has the tag LAYER: give over="LAYER".'
        )
    if not layers:
        raise StrategyError(
            f"No node has the tag {over}; the graph is {graph!r}.\nName the layers' tag with "
            f"over=, or tag them with annotate({over!r}) or capture(..., tags=...)."
        )
    if ranks is not None and balance is None:
        raise StrategyError("ranks= has no effect without balance=.\nLeave it out, or give costs.")
    if isinstance(count_or_sizes, Sequence) and not isinstance(count_or_sizes, str):
        if balance is not None:
            raise StrategyError(
                "balance= chooses the stages' sizes, and they are given.\nGive their number instead."
            )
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
        if balance is None:
            # The last stage also holds the head and the loss, so the first ones take the odd layers.
            sizes = even_split(len(layers), count)
        else:
            owners = range(count) if ranks is None else _checked_ranks(ranks, count)
            sizes = list(balanced_sizes(piper.layer_costs(graph, balance, over).compute, owners))

    if over != "PP":
        graph = graph.tag(where(), PP=None)
    start = 0
    for stage, size in enumerate(sizes):
        graph = graph.tag(where(**{over: layers[start : start + size]}), PP=stage)
        start += size
    return graph.spread_tag("PP")


def _checked_ranks(ranks: object, count: int) -> list[int]:
    if not isinstance(ranks, Sequence) or len(ranks) != count:
        raise StrategyError(f"ranks={ranks!r} must list {count} ranks, one for each stage.")
    numbers = [positive(rank, "A rank", least=0) for rank in ranks]
    return [sorted(set(numbers)).index(rank) for rank in numbers]
