"""Finds the weights that a joint graph reads only after a cast to a narrower type."""

from collections import defaultdict
from collections.abc import Callable, Hashable

from piper.frontends.partition.passes import JointGraph, V
from piper.frontends.util.slicing import S
from piper.ir.regions import Array


def find_weight_casts(
    joint: JointGraph[S, V],
    is_view: Callable[[S], bool],
    narrows_to: Callable[[S], Array | None],
) -> dict[int, Array]:
    """By the position of each such weight: one element of that type.

    Args:
        joint: A region's two directions.
        is_view: Whether a statement only picks or arranges elements of its one operand.
        narrows_to: If a statement is a cast to fewer bits: one element of its result.
    """
    weight_behind: dict[Hashable, int] = {weight: at for at, weight in enumerate(joint.weights)}
    read_as: dict[int, set[Array | None]] = defaultdict(set)
    for statement in joint.statements:
        for position in (weight_behind[each] for each in statement.inputs if each in weight_behind):
            if is_view(statement):
                weight_behind.update(dict.fromkeys(statement.outputs, position))
            else:
                read_as[position].add(narrows_to(statement))
    for result in (*joint.outputs, *joint.input_gradients, *joint.weight_gradients):
        if result in weight_behind:
            read_as[weight_behind[result]].add(None)
    return {at: only for at, (only, *others) in sorted(read_as.items()) if only and not others}
