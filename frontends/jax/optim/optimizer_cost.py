"""What an optax optimizer keeps for each weight, read from the shapes of its state."""

import jax

from piper.frontends.jax.jaxpr.equations import array_of
from piper.frontends.jax.optim.optimizers import Optimizer
from piper.ir.regions import OptimizerCost


def optimizer_costs(optimizer: Optimizer) -> dict[str, OptimizerCost]:
    """What the optimizer keeps and moves for each weight.

    Its state holds copies of the model's structure, so a leaf's path ends in its weight's.
    """
    leaves, trained = optimizer.leaves, optimizer.trained
    named = jax.tree.leaves_with_path(leaves.only({name: name for name in trained}))
    owners = {tuple(path): name for path, name in named}
    state = jax.eval_shape(
        lambda state_bytes: optimizer.transformation.init(leaves.only(state_bytes)), trained
    )
    held: dict[str | None, int] = dict.fromkeys([None, *trained], 0)
    for path, leaf in jax.tree.leaves_with_path(state):
        ends = (tuple(path[start:]) for start in range(len(path) + 1))
        held[next((owners[end] for end in ends if end in owners), None)] += array_of(leaf).nbytes

    sizes = {name: array_of(like).nbytes for name, like in trained.items()}
    total = max(1, sum(sizes.values()))
    costs: dict[str, OptimizerCost] = {}
    for name, rows in optimizer.rows.items():
        nbytes = sizes[name] // len(rows)
        state_bytes = held[name] // len(rows) + held[None] * nbytes // total
        # XLA fuses the update into one sweep, and writes over the old weights and state.
        costs |= dict.fromkeys(rows, OptimizerCost(state_bytes, moved=3 * nbytes + 2 * state_bytes))
    return costs
