"""Islands that train alone, and bring their weights together only every so many steps."""

import torch

from piper import Comm, Graph, Selectable, directive, where
from piper.errors import StrategyError

_EVERYTHING = where()


def _mean(weight: torch.Tensor, islands: Comm) -> torch.Tensor:
    if islands.size == 1:
        raise StrategyError(
            "There is only one island.\nMake several with replicate(..., islands=)."
        )
    return islands.all_reduce(weight) / islands.size


@directive
def local_sgd(graph: Graph, every: int, sel: Selectable = _EVERYTHING) -> Graph:
    """Local SGD: islands train apart, and average their weights now and then (Stich, arXiv 1805.09767).

    The islands come from `replicate(..., islands=n)`. Each keeps its own optimizer state.

        before:  update
        after:   update -> in some steps: all_reduce of the weights among the islands

    Args:
        every: The number of steps from one averaging to the next.
        sel: The work whose weights are averaged. By default all.

    Example:
        >>> import torch, piper
        >>> model = torch.nn.Linear(64, 64, bias=False)  # 16,384 bytes
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> def loss(model, x):
        ...     return model(x).mean()
        >>> graph = piper.capture(loss, model, torch.ones(8, 64), optimizer=optimizer)
        >>> islands = piper.chain(piper.recipe(dp=2), piper.replicate(piper.where(), islands=2))
        >>> plan = piper.compile(graph, piper.chain(islands, piper.strategies.local_sgd(every=3)))
        >>> [len(plan.at_step(n).graph.select(piper.where(KIND="rule"))) > 0 for n in (1, 2, 3)]
        [False, False, True]
    """

    def averaged(weight: torch.Tensor, comm: Comm) -> torch.Tensor:
        return _mean(weight, comm)

    return graph.after_update(sel, averaged, every)


@directive
def diloco(
    graph: Graph, every: int, lr: float = 0.7, momentum: float = 0.9, sel: Selectable = _EVERYTHING
) -> Graph:
    """DiLoCo: an outer optimizer steps on how far the islands moved (Douillard et al., arXiv 2311.08105).

    The mean of old minus new weights is the gradient for SGD with Nesterov momentum, and all islands go
    on from its result. The islands come from `replicate(..., islands=n)`. Each keeps its own inner
    optimizer state, and each device keeps two more copies of the weights that it updates.

        before:  update
        after:   update -> in some steps: outer step -> all_reduce among the islands

    Args:
        every: The number of inner steps for each outer one.
        lr: The outer learning rate.
        momentum: The outer momentum.
        sel: The work whose weights are brought together. By default all.

    Example:
        >>> import torch, piper
        >>> model = torch.nn.Linear(64, 64, bias=False)  # 16,384 bytes
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> def loss(model, x):
        ...     return model(x).mean()
        >>> graph = piper.capture(loss, model, torch.ones(8, 64), optimizer=optimizer)
        >>> islands = piper.chain(piper.recipe(dp=2), piper.replicate(piper.where(), islands=2))
        >>> strategy = piper.chain(islands, piper.strategies.diloco(every=30))
        >>> [(node.kind, node.every) for node in strategy(graph).nodes if node.rule and node.nbytes]
        [('all_reduce', 30)]
    """

    def outer_step(weight: torch.Tensor, comm: Comm) -> torch.Tensor:
        wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
        shared = comm.state("weights", wide)
        velocity = comm.state("momentum", torch.zeros_like(wide))
        moved = shared - wide
        velocity.mul_(momentum).add_(moved)
        # The step is linear, so the mean can come last. Islands then agree even if their states did not.
        shared.copy_(_mean(shared - lr * moved.add(velocity, alpha=momentum), comm))
        return shared.to(weight.dtype)

    return graph.after_update(sel, outer_step, every)
