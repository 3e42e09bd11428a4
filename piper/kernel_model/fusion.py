"""Operators that are traced apart, but run as one kernel."""

from collections import defaultdict
from collections.abc import Iterator

from piper.ir.op_lists import Allocation, Operator, Operators, OpList

_INLINED = ("pointwise", "costly", "softmax")
_HOSTS = (*_INLINED, "reduction")


def as_compiled(listing: OpList) -> OpList:
    """As XLA does: a pointwise result that only loops read is computed inside each of them."""

    def rewrite(pass_: str, operators: Operators) -> Iterator[Operator]:
        lasting = {*listing.results(pass_), *listing.kept(pass_)}
        readers: dict[int, list[Operator]] = defaultdict(list)
        for each in operators:
            for block in set(each.reads) if each.kind != "view" else ():
                readers[block].append(each)
        sources: dict[int, tuple[int, ...]] = {}
        for each in operators:
            reads = tuple(dict.fromkeys(s for b in each.reads for s in sources.get(b, (b,))))
            users = [reader for block in each.writes for reader in readers[block]]
            if (
                each.kind in _INLINED
                and each.writes
                and lasting.isdisjoint(each.writes)
                and all(user.kind in _HOSTS for user in users)
                and (each.kind == "pointwise" or len(users) <= 1)
            ):
                sources.update(dict.fromkeys(each.writes, reads))
            elif each.kind in _HOSTS:
                moved = each.moved - listing.nbytes(set(each.reads)) + listing.nbytes(reads)
                yield each._replace(reads=reads, moved=max(0, moved))
            else:
                yield each._replace(reads=reads)

    return listing.rewritten(listing.blocks, rewrite)


def with_fused_dropout(listing: OpList) -> OpList:
    """On a CPU, dropout draws, scales and keeps a mask of floats. A GPU's one kernel keeps bytes."""
    forward = listing.passes["F"]
    masks = {block for each in forward if each.kind == "mask" for block in each.writes}
    masks |= {
        block
        for each in forward
        if each.kind == "pointwise" and each.reads and masks.issuperset(each.reads)
        for block in each.writes
    }
    if not masks:
        return listing

    def rewrite(pass_: str, operators: Operators) -> Iterator[Operator]:
        for each in operators:
            if not masks.isdisjoint(each.writes):
                yield Operator("view", each.reads, each.writes)
            else:
                read = [listing.blocks[block] for block in masks.intersection(each.reads)]
                spared = sum(block.nbytes - block.elements for block in read)
                yield each._replace(moved=max(0, each.moved - spared))

    blocks = [
        Allocation(b.elements, 1) if at in masks else b for at, b in enumerate(listing.blocks)
    ]
    return listing.rewritten(blocks, rewrite)
