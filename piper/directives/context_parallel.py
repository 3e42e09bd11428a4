"""Context parallelism: each device has a share of every sequence.

All work but attention treats each token on its own. For attention, keys and values go round a ring (Liu
et al., arXiv 2310.01889), or are gathered, or tokens are traded for heads (DeepSpeed-Ulysses, Jacobs et
al., arXiv 2309.14509).
"""

from collections.abc import Callable
from typing import Any, Literal

from piper import Axis, Graph, Selectable, directive, where
from piper.errors import StrategyError


@directive
def shard_context(
    graph: Graph,
    sel: Selectable,
    ways: int,
    attention: Literal["ring", "ulysses", "gather"] | Callable[..., Any] = "ring",
    stream: str | None = None,
) -> Graph:
    """Context parallelism: groups of devices share the tokens of each sequence.

    Only attention needs the other devices' tokens. It gets them as in Ring Attention (Liu et al., arXiv
    2310.01889), as in DeepSpeed-Ulysses (Jacobs et al., arXiv 2309.14509), or by an all-gather. The
    tokens are the second axis of the batch's arrays. See `docs/sequences.md`.

        before:  F projections, attention and MLP
        shard_context(where(), 2)
        after:   F projections -> F attention to its own keys -> F attention to the next -> F MLP
                              `-> shift of keys and values -----^

    Args:
        sel: The work to share. Every device of a group repeats all other work, on all tokens.
        ways: The degree: how many neighbouring devices of a mesh form a group. The groups are replicas,
            as `piper.replicate` says. Work on other meshes may have another degree, or none.
        attention: With "ring", keys and values go from neighbour to neighbour while attention runs.
            "gather" brings them all at once. "ulysses" gives each device all tokens of some heads. A
            rule, as for `piper.implement`, takes the place of the all-gathers of "gather".
        stream: The stream of the collectives. By default "context".

    Example:
        >>> import torch, piper
        >>> from piper import where
        >>> def loss(model, x):
        ...     heads = model(x).unflatten(-1, (2, 4)).transpose(1, 2)
        ...     attend = torch.nn.functional.scaled_dot_product_attention
        ...     return attend(heads, heads, heads, is_causal=True).mean()
        >>> model = torch.nn.Linear(8, 8)
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> graph = piper.capture(loss, model, torch.ones(2, 16, 8), optimizer=optimizer)
        >>> strategy = piper.chain(piper.place(where(), on=range(4)), piper.shard_context(where(), 4))
        >>> [node.kind for node in strategy(graph).select(where(AXIS="cp", PASS="F"))]
        ['shift', 'shift', 'shift', 'all_reduce']
    """
    axis = Axis("cp", ways, argument="ways")
    if not callable(attention):
        if attention not in ("ring", "ulysses", "gather"):
            raise StrategyError(
                f"attention is 'ring', 'ulysses', 'gather' or a rule, not {attention!r}."
            )
        return graph.partition(sel, axis, stream=stream, sequence=attention)
    graph = graph.partition(sel, axis, stream=stream, sequence="gather")
    return (
        graph.implement(where(KIND="all_gather", AXIS="cp") & sel, attention) if ways > 1 else graph
    )
