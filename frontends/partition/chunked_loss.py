"""When a head and its loss are computed a chunk of tokens at a time, in either framework.

Each chunk's gradients are computed while its logits are at hand, so no matmul is repeated. That needs
the loss to end in a scalar, whose cotangent then only scales them (Hsu et al., 2024, "Liger Kernel").
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Protocol

from piper.frontends.partition.regions import views_of
from piper.frontends.partition.use_def import UseDef
from piper.frontends.tape import Operation, Tape
from piper.frontends.util.slicing import ancestors

FEWEST_CLASSES = 8192
CHUNK_TOKENS = 512
"""With fewer, a chunk's matmuls would wait for the head's weight to come from memory."""


class HeadAndLoss(Protocol):
    """A matmul that gives logits, and the scalar that is their only use."""

    @property
    def head(self) -> Operation: ...

    @property
    def total(self) -> Operation: ...


def is_worth_chunking(tokens: int, width: int) -> bool:
    """With few tokens, the head's gradient is larger than the logits whose place it takes."""
    return tokens > CHUNK_TOKENS and 2 * tokens >= width


def chunk_size(tokens: int) -> int:
    """The tokens in each of the fewest chunks that will do. The last may have fewer."""
    chunks = -(-tokens // CHUNK_TOKENS)
    return -(-tokens // chunks)


def keep_loss_with_head(
    tape: Tape, results: Sequence[int], find: Callable[[UseDef], Iterable[HeadAndLoss]]
) -> list[int]:
    """Gives each loss the tags of its head, so that one region has both. It returns the results.

    A loss with a tag of its own stays where it is. Nothing here depends on the size of the batch, as
    all microbatches must have the same regions.
    """
    wanted = [*results, *tape.meta.changes.values()]
    live = ancestors(tape.operations, wanted)
    weights, trained = views_of(live, tape.meta.weight_names), set(tape.meta.trained)
    position = {operation: at for at, operation in enumerate(tape.operations)}
    own = [each for each in live if tape.meta.part_of[each] == tape.meta.part]
    results = list(results)
    for loss in list(find(UseDef(own, tape.values, wanted))):
        tags = loss.head.tags
        between = live[live.index(loss.head) : live.index(loss.total) + 1]
        moved = [each for each in between if each.tags != tags]
        if weights.keys().isdisjoint(loss.head.inputs) or not all(
            each.tags.items() <= tags.items() and trained.isdisjoint(each.inputs) for each in moved
        ):
            continue
        for operation in moved:
            tape.operations[position[operation]] = retagged = replace(operation, tags=tags)
            tape.meta.part_of[retagged] = tape.meta.part
        [total] = loss.total.outputs
        if live[-1] in moved and total in results:  # a strategy may select the loss's own region
            twin = tape.value(tape.values[total])
            tape.add(Operation.copy(total, twin, loss.total.tags))
            results = [twin if value == total else value for value in results]
    return results
