"""Groups layers into the stages of a pipeline."""

from collections.abc import Sequence

from piper import Graph, directive, where
from piper.errors import StrategyError
from piper.util.arguments import positive
from piper.util.arithmetic import even_split
from piper.util.limits import listed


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
        sizes = even_split(len(layers), count)

    if over != "PP":
        graph = graph.tag(where(), PP=None)
    start = 0
    for stage, size in enumerate(sizes):
        graph = graph.tag(where(**{over: layers[start : start + size]}), PP=stage)
        start += size
    return graph.spread_tag("PP")
