"""What one pass of an `OpList` allocates at most, and what it leaves behind in which value."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from piper.ir.op_lists import OpList


class Holders(NamedTuple):
    """The values that keep a block alive."""

    holders: tuple[int, ...]
    """Positions among what the pass writes: its results, and last what it keeps."""
    for_weights: bool
    """Whether BW still needs it after BI."""


class Liveness(NamedTuple):
    """The memory of one pass: what outlives it, and what it needs only while it runs."""

    fresh: dict[Holders, int]
    """The bytes that it allocates and leaves."""
    passed: dict[int, Holders]
    """The operands that live on in what it writes, by their positions."""
    workspace: int
    """The most that it holds beyond `fresh`."""


def liveness_of(op_list: OpList, pass_: str) -> Liveness:
    """Runs through a pass, freeing each block after its last use unless the pass leaves it behind."""
    operators, holders = op_list.passes[pass_], _holders(op_list, pass_)
    last_use: dict[int, int] = {}
    for position, operator in enumerate(operators):
        last_use.update(dict.fromkeys((*operator.reads, *operator.writes), position))
    live: set[int] = set()
    held = peak = 0
    for position, operator in enumerate(operators):
        new = set(operator.writes) - live
        live |= new
        held += op_list.nbytes(new)
        if not operator.in_place:
            peak = max(peak, held)
        used = live.intersection((*operator.reads, *operator.writes))
        dead = {block for block in used if last_use[block] == position and block not in holders}
        live -= dead
        held -= op_list.nbytes(dead)

    fresh: dict[Holders, int] = defaultdict(int)
    for block in live:
        fresh[holders[block]] += op_list.blocks[block].nbytes
    passed = {
        position: holders[block]
        for position, block in _operands(op_list, pass_)
        if block in holders
    }
    return Liveness(dict(fresh), passed, peak - held)


def _holders(op_list: OpList, pass_: str) -> dict[int, Holders]:
    """By block, for those that the pass leaves behind."""
    results = op_list.results(pass_)
    positions: dict[int, tuple[int, ...]] = defaultdict(tuple)
    for position, block in enumerate(results):
        positions[block] += (position,)
    for block in op_list.kept(pass_):
        positions[block] += (len(results),)
    # BW reads a block that BI has worked out again, if it has, and not the one that F made.
    remade = {block for operator in op_list.passes["BI"] for block in operator.writes}
    for_weights = op_list.kept("BI") - remade
    return {block: Holders(positions[block], block in for_weights) for block in positions}


def _operands(op_list: OpList, pass_: str) -> Iterable[tuple[int, int]]:
    """The blocks that a pass is given, by position. A backward pass's first is what F saved."""
    if pass_ == "BW":
        return ()
    return enumerate(op_list.inputs) if pass_ == "F" else enumerate(op_list.cotangents, 1)
