"""Finds the attention masks that only say "causal". A GPU's flash attention takes no mask."""

import torch

from piper.frontends.pytorch.ops.calls import Call, Constant, ReadView, WriteView
from piper.frontends.tape import Operation, Tape
from piper.frontends.util.arrays import dtype_of

_MOST_SCORES = 2**30
_BROADCASTING = {
    "__and__", "__or__", "add", "bitwise_and", "bitwise_not", "bitwise_or", "eq", "ge", "gt", "le",
    "logical_and", "logical_not", "logical_or", "lt", "masked_fill", "mul", "ne", "sub", "to", "where",
}  # fmt: skip
_CPU = torch.device("cpu")


def is_causal(tape: Tape, mask: int, queries: int, keys: int) -> bool:
    """Whether the value `mask` follows from shapes alone, and hides just the later keys."""
    if tape.values[mask].shape[-2:] != (queries, keys) or queries * keys > _MOST_SCORES:
        return False
    makers = {value: operation for operation in tape.operations for value in operation.outputs}
    needed, pending = set[Operation](), [mask]
    while pending:
        maker = makers.get(pending.pop())
        if maker is None or not _is_plain(maker):
            return False
        if maker not in needed:
            pending += maker.read
            needed.add(maker)

    known: dict[int, torch.Tensor] = {}
    for operation in (each for each in tape.operations if each in needed):
        _evaluate(tape, operation, known)
    first_row = _one_row(known[mask])
    earlier = torch.ones(queries, keys, dtype=torch.bool, device=_CPU).tril()
    if first_row.is_floating_point():  # it is added to the scores
        return bool(torch.where(earlier, first_row == 0, first_row == -torch.inf).all())
    return bool((first_row == earlier).all())


def _is_plain(operation: Operation) -> bool:
    payload = operation.payload
    if isinstance(payload, Call):
        return payload.target.startswith("aten.") and not operation.random
    return isinstance(payload, Constant | ReadView | WriteView)


def _evaluate(tape: Tape, operation: Operation, known: dict[int, torch.Tensor]) -> None:
    if isinstance(operation.payload, Constant):
        known[operation.outputs[0]] = operation.payload.tensor
        return

    def operand(value: int) -> torch.Tensor:
        if value in known:
            return _one_row(known[value]) if operation.name in _BROADCASTING else known[value]
        template = tape.values[value]
        return torch.zeros((), dtype=dtype_of(template), device=_CPU).expand(template.shape)

    results = operation.payload.run(list(map(operand, operation.inputs)), _CPU)
    for value, result in zip(operation.outputs, results, strict=True):
        known[value] = result.expand(tape.values[value].shape)


def _one_row(tensor: torch.Tensor) -> torch.Tensor:
    """If all rows are the same. A mask for each row of the whole batch could fill the memory."""
    same = tensor.ndim > 2 and (not tensor.stride(0) or bool((tensor == tensor[:1]).all()))
    return tensor[:1] if same else tensor
