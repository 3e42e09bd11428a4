"""The directives that take a rule: torch code on one value, whatever the model's framework."""

from collections.abc import Callable
from typing import Any

from piper import Graph, Selectable, directive


@directive
def implement(graph: Graph, sel: Selectable, rule: Callable[[Any, Any], Any]) -> Graph:
    """Replaces the selected transfers or collectives by a rule: torch code of your own.

    Piper traces the rule once for each shape, whatever the model's framework. Each call on `comm`
    becomes a node, and the calls for the weights of one bucket travel together. A later rule can
    replace those nodes in turn. See `docs/rules.md`.

        before:  B -> all_reduce -> update
        implement(where(KIND="all_reduce"), in_bfloat16)
        after:   B -> rule -> all_reduce of half the bytes -> rule -> update

    Args:
        sel: The communication to replace. The directives that give rise to it must come first.
        rule: A function `rule(x, comm) -> y`, where `comm` is a `Comm`. For an all-reduce of gradients,
            `x` is this device's term of one weight's gradient, and `y` the sum. Under ZeRO, `x` is a
            whole flat bucket or its shard. For a transfer, `x` is the value on the sender, and `y` is
            made of what `comm.send` returns.

    Example:
        >>> import torch, piper
        >>> from piper import where
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> def loss(model, x):
        ...     return model(x).square().mean()
        >>> graph = piper.capture(loss, model, torch.ones(4, 8), optimizer=optimizer)
        >>> def in_bfloat16(gradient, comm):
        ...     return comm.all_reduce(gradient.bfloat16()).to(gradient.dtype)
        >>> graph, all_reduces = piper.recipe(dp=2)(graph), where(KIND="all_reduce")
        >>> for each in (graph, piper.implement(all_reduces, in_bfloat16)(graph)):
        ...     print([node.nbytes for node in each.select(all_reduces)])
        [2208]
        [1104]
    """
    return graph.implement(sel, rule)


@directive
def after_update(
    graph: Graph, sel: Selectable, rule: Callable[[Any, Any], Any], every: int = 1
) -> Graph:
    """Changes the selected weights after the optimizer's update, by a rule: torch code of your own.

    Weights that do not train stay as they are. See `docs/rules.md`.

        before:  update
        after_update(where(), averaged, every=8)
        after:   update -> in every eighth step: rule -> all_reduce -> rule

    Args:
        sel: The work whose weights change.
        rule: A function `rule(weight, comm)` that returns the weight's new value. `comm` is a `Comm`
            that spans the islands of `replicate(..., islands=n)`, and without islands one device.
        every: The rule runs after steps `every`, 2 x `every`, and so on.

    Example:
        >>> import torch, piper
        >>> from piper import where
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> def loss(model, x):
        ...     return model(x).square().mean()
        >>> graph = piper.capture(loss, model, torch.ones(4, 8), optimizer=optimizer)
        >>> def averaged(weight, comm):
        ...     return comm.all_reduce(weight) / comm.size
        >>> strategy = piper.chain(
        ...     piper.place(where(), on=[0, 1]),
        ...     piper.replicate(where(), islands=2),
        ...     piper.after_update(where(), averaged, every=8),
        ... )
        >>> [(node.kind, node.every) for node in strategy(graph).nodes if node.rule]
        [('rule', 8), ('all_reduce', 8), ('rule', 8)]
    """
    return graph.after_update(sel, rule, every)
