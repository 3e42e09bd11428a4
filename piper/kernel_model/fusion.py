"""Operators that are traced apart, but run as one kernel."""

from collections import defaultdict
from collections.abc import Iterator

from piper.ir.op_lists import Allocation, Operator, Operators, OpList

_INLINED = ("pointwise", "costly", "softmax")
"""The kinds whose results can be computed where they are read."""
_LOOPS = (*_INLINED, "reduction")
"""The kinds that can compute their operands as they go."""


def as_compiled(op_list: OpList) -> OpList:
    """The operators as XLA fuses them: a pointwise result that only loops read is computed in each."""

    def rewrite(pass_: str, operators: Operators) -> Iterator[Operator]:
        lasting = {*op_list.results(pass_), *op_list.kept(pass_)}
        readers: dict[int, list[Operator]] = defaultdict(list)
        for operator in operators:
            if operator.kind != "view":
                for block in set(operator.reads):
                    readers[block].append(operator)
        sources: dict[int, tuple[int, ...]] = {}
        for operator in operators:
            reads = tuple(dict.fromkeys(s for b in operator.reads for s in sources.get(b, (b,))))
            users = [reader for block in operator.writes for reader in readers[block]]
            if (
                operator.kind in _INLINED
                and operator.writes
                and lasting.isdisjoint(operator.writes)
                and all(user.kind in _LOOPS for user in users)
                and (operator.kind == "pointwise" or len(users) <= 1)
            ):
                sources.update(dict.fromkeys(operator.writes, reads))
            elif operator.kind in _LOOPS:
                moved = operator.moved - op_list.nbytes(set(operator.reads)) + op_list.nbytes(reads)
                yield operator._replace(reads=reads, moved=max(0, moved))
            else:
                yield operator._replace(reads=reads)

    return op_list.rewritten(op_list.blocks, rewrite)


def with_fused_dropout(op_list: OpList) -> OpList:
    """The operators with dropout as a GPU runs it: one kernel, which keeps a mask of bytes.

    On a CPU, dropout draws, scales and keeps a mask of floats.
    """
    forward = op_list.passes["F"]
    masks = {block for operator in forward if operator.kind == "mask" for block in operator.writes}
    masks |= {
        block
        for operator in forward
        if operator.kind == "pointwise" and operator.reads and masks.issuperset(operator.reads)
        for block in operator.writes
    }
    if not masks:
        return op_list

    def rewrite(pass_: str, operators: Operators) -> Iterator[Operator]:
        for operator in operators:
            if not masks.isdisjoint(operator.writes):
                yield Operator("view", operator.reads, operator.writes)
            else:
                read = [op_list.blocks[block] for block in masks.intersection(operator.reads)]
                spared = sum(block.nbytes - block.elements for block in read)
                yield operator._replace(moved=max(0, operator.moved - spared))

    blocks = [
        Allocation(block.elements, 1) if number in masks else block
        for number, block in enumerate(op_list.blocks)
    ]
    return op_list.rewritten(blocks, rewrite)
