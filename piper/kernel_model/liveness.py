"""What one pass of a listing allocates at most, and what it leaves behind in which value."""

from collections import defaultdict
from typing import NamedTuple

from piper.ir.op_lists import OpList


class Holders(NamedTuple):
    """Memory that the same values hold."""

    holders: tuple[int, ...]
    """Positions among what the pass writes: its results, and last what it keeps."""
    for_weights: bool
    """Whether BW still needs it after BI."""


class Liveness(NamedTuple):
    fresh: dict[Holders, int]
    """The bytes that it allocates and leaves."""
    passed: dict[int, Holders]
    """The operands that live on in what it writes, by their positions."""
    workspace: int
    """The most that it holds beyond `fresh`."""


def holding_of(listing: OpList, pass_: str) -> Liveness:
    operators, results = listing.passes[pass_], listing.results(pass_)
    kept, for_weights = listing.kept(pass_), listing.kept("BI")
    holders: dict[int, tuple[int, ...]] = defaultdict(tuple)
    for position, block in (*enumerate(results), *((len(results), each) for each in kept)):
        holders[block] += (position,)
    # BW reads a block that BI has worked out again, if it has, and not the one that F made.
    remade = {block for each in listing.passes["BI"] for block in each.writes}
    shares = {b: Holders(own, b in for_weights and b not in remade) for b, own in holders.items()}

    last = {block: at for at, each in enumerate(operators) for block in (*each.reads, *each.writes)}
    live: set[int] = set()
    held = peak = 0
    for at, each in enumerate(operators):
        new = set(each.writes) - live
        live |= new
        held += listing.nbytes(new)
        peak = peak if each.in_place else max(peak, held)
        dead = {b for b in (*each.reads, *each.writes) if last[b] == at and b not in shares} & live
        live -= dead
        held -= listing.nbytes(dead)

    fresh: dict[Holders, int] = defaultdict(int)
    for block in live:
        fresh[shares[block]] += listing.blocks[block].nbytes
    operands = enumerate(listing.inputs) if pass_ == "F" else enumerate(listing.cotangents, 1)
    passed = {at: shares[block] for at, block in operands if block in shares and pass_ != "BW"}
    return Liveness(dict(fresh), passed, peak - held)
