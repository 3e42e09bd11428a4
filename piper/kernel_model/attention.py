"""Turns attention into one fused kernel, or into matmuls around a softmax, however it was traced."""

from collections.abc import Iterator

from piper.ir.op_lists import Allocation, Operator, Operators, OpList

_WIDTH = {"float64": 8, "float32": 4, "tfloat32": 4}


def fused(listing: OpList) -> OpList:
    """The scores never reach memory, and the backward pass works them out again (Dao, 2023)."""
    scores = _scores(listing)
    if not scores:
        return listing
    # On a CPU, PyTorch widens 16-bit attention with dropout. A fused kernel does not.
    types = (each.dtype for each in listing.passes["F"] if each.kind == "matmul")
    dtype = min(types, key=lambda name: _WIDTH.get(name, 2))

    def rewrite(pass_: str, operators: Operators) -> Iterator[Operator]:
        for each in operators:
            touched = scores.intersection((*each.reads, *each.writes))
            if not touched:
                yield each
            elif each.kind == "matmul":
                yield each._replace(
                    kind="attention",
                    moved=max(0, each.moved - listing.nbytes(touched)),
                    flops=each.flops if pass_ == "F" else each.flops * 5 // 4,
                    dtype=dtype,
                    shape=None,
                )
            else:
                yield Operator("view", each.reads, each.writes)

    blocks = [Allocation(0, 0) if at in scores else each for at, each in enumerate(listing.blocks)]
    return listing.rewritten(blocks, rewrite)


def _scores(listing: OpList) -> set[int]:
    """The blocks that lie between two matmuls of activations, around a softmax, in all passes."""
    forward, constant = listing.passes["F"], set(listing.weights)
    for each in forward:
        if each.reads and constant.issuperset(each.reads):
            constant.update(each.writes)
    matmuls = [m for m in forward if m.kind == "matmul" and constant.isdisjoint(m.reads[-2:])]
    others = [each for each in (*forward, *listing.passes["B"]) if each.kind != "matmul"]
    boundary = {*listing.inputs, *listing.outputs, *listing.weights, *listing.input_gradients}
    found: set[int] = set()
    for first in matmuls:
        own, size = set(first.writes), listing.blocks[first.writes[0]].elements
        while more := {
            block
            for each in others
            if not own.isdisjoint(blocks := (*each.reads, *each.writes))
            for block in blocks
            if listing.blocks[block].elements == size and block not in own
        }:
            own |= more - boundary
            if more <= boundary:
                break
        softmax = any(each.kind == "softmax" and own.issuperset(each.writes) for each in forward)
        if softmax and any(not own.isdisjoint(second.reads) for second in matmuls):
            found |= own - boundary
    return found


def unfused(listing: OpList) -> OpList:
    """The probabilities take the place of the statistics that a fused kernel keeps."""
    blocks = list(listing.blocks)

    def spelled_out(fused: Operator, forward: bool) -> Iterator[Operator]:
        assert fused.shape
        matrices, rows, columns = fused.shape
        scores = Allocation(matrices * rows * columns, _WIDTH.get(fused.dtype, 2))
        flops = fused.flops // (2 if forward else 5)
        narrow = matrices, rows, flops // max(1, 2 * scores.elements)
        moved = scores.nbytes + fused.moved // (2 if forward else 4)

        def matmul(reads: tuple[int, ...], writes: tuple[int, ...], wide: bool) -> Operator:
            shape = fused.shape if wide else narrow
            return Operator("matmul", reads, writes, moved, flops, fused.dtype, shape)

        blocks.append(scores)
        raw = len(blocks) - 1
        yield matmul(fused.reads, (raw,), wide=True)
        if forward:
            result, kept = fused.writes[:2]
            blocks[kept] = scores
            yield Operator("softmax", (raw,), (kept,), 2 * scores.nbytes)
            yield matmul((*fused.reads, kept), (result,), wide=False)
        else:
            blocks.append(scores)
            yield Operator("reduction", (*fused.reads, raw), (raw + 1,), 3 * scores.nbytes)
            for at in range(3):
                yield matmul((*fused.reads, raw + 1), fused.writes[at : at + 1], wide=False)

    def rewrite(pass_: str, operators: Operators) -> Iterator[Operator]:
        for each in operators:
            if each.kind == "attention" and each.shape:
                yield from spelled_out(each, forward=len(each.writes) == 2)
            else:
                yield each

    passes = listing.rewritten((), rewrite)
    return passes.rewritten(blocks, lambda pass_, operators: operators)
