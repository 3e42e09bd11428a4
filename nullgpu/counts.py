"""A step's time by count: each operator's FLOPs and bytes, priced at fixed rates for an H100.

It is arithmetic, not a measurement. It takes no account of the host, of communication or of overlap.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from nullgpu import values

MATMUL_FLOPS = 650e12
ATTENTION_FLOPS = 350e12
BANDWIDTH = 2.6e12
KERNEL_SECONDS = 2e-6

KINDS = {
    "matmul": "Matmuls",
    "attention": "Attention",
    "pointwise": "Norms, rotation, activation, casts",
    "weights": "Casting weights, widening and adding their gradients",
    "update": "Optimizer, clipping, clearing",
    "logits": "Logits and loss",
}
"""The kinds of work, each with its title."""

_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm")
_LOOKUPS = ("embedding", "gather", "index", "index_select")
"""They read only as much as they write."""
_OVERWRITING = ("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_")


class Counted(NamedTuple):
    """One call of an operator that launched kernels."""

    name: str
    shape: tuple[int, ...]
    """Of the largest tensor that it reads or writes."""
    flops: int
    bytes: int
    in_update: bool

    @property
    def seconds(self) -> float:
        rate = ATTENTION_FLOPS if "attention" in self.name else MATMUL_FLOPS
        return max(self.flops / rate, self.bytes / BANDWIDTH) + KERNEL_SECONDS


class Work(NamedTuple):
    """The sums over some operators."""

    operators: int
    flops: int
    bytes: int
    seconds: float

    @staticmethod
    def of(operators: Sequence[Counted]) -> "Work":
        return Work(
            len(operators),
            sum(each.flops for each in operators),
            sum(each.bytes for each in operators),
            sum(each.seconds for each in operators),
        )


class Counter:
    """Counts the operators of this process, between `start` and `stop`."""

    def __init__(self) -> None:
        self._operators: list[Counted] | None = None
        self._is_updating: Callable[[], bool] = bool

    def start(self, is_updating: Callable[[], bool]) -> None:
        self._operators, self._is_updating = [], is_updating

    def stop(self) -> list[Counted]:
        operators, self._operators = self._operators, None
        return operators or []

    def note(
        self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Any
    ) -> None:
        if self._operators is None:
            return
        declared = operator._schema.arguments
        given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
        read, written = _traffic(operator, given, results)
        largest = max((*written, *read), key=torch.numel, default=torch.empty(0))
        flops = _flops(operator, given, results)
        moved = _bytes(operator._opname, read, written)
        self._operators.append(
            Counted(operator._opname, tuple(largest.shape), flops, moved, self._is_updating())
        )


COUNTER = Counter()


def _traffic(
    operator: Any, given: dict[str, Any], results: Any
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The tensors on the GPU that a call reads, and those that it writes."""
    name, read, written = operator._opname, [], []
    takes_only_shape = name.endswith("_like") or name.startswith("new_")
    for argument in () if takes_only_shape else operator._schema.arguments:
        tensors = [each for each in values.tensors_in(given.get(argument.name)) if each.is_cuda]
        is_written = bool(argument.alias_info and argument.alias_info.is_write)
        if is_written:
            written += tensors
        if not is_written or not (argument.is_out or name in _OVERWRITING):
            read += tensors
    return read, written or [each for each in values.tensors_in(results) if each.is_cuda]


def _bytes(name: str, read: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> int:
    def total(tensors: Iterable[torch.Tensor]) -> int:
        return sum(min(values.extent(tensor), tensor.nbytes) for tensor in tensors)

    if name == "scatter_":  # it reads its indices and its source, and writes only the latter
        return total(read[1:]) + total(read[2:])
    if name in _LOOKUPS:
        return 2 * total(written)
    return total(written) if name.startswith("nll_loss") else total((*read, *written))


def _flops(operator: Any, given: dict[str, Any], results: Any) -> int:
    name = operator._opname.removesuffix("_")
    if name in _MATMULS:
        left = given.get("mat1", given.get("batch1", given["self"]))
        right = given["mat2" if "mat2" in given else "batch2"]
        rows = left.shape[-2:] if right.ndim == 2 else left.shape  # groups share out the columns
        return int(2 * math.prod(rows) * right.shape[-1])
    if "attention" in name and "query" in given:
        scores = given["query"].numel() * given["key"].shape[-2]
        flops = scores * (10 if "backward" in name else 4)
        return int(flops // 2 if given.get("is_causal") else flops)
    if name in ("convolution", "convolution_backward"):
        return int(flop_registry[operator.overloadpacket](*given.values(), out_val=results))
    return 0


def by_kind(
    operators: Sequence[Counted], weights: Collection[Sequence[int]], vocabulary: int
) -> dict[str, Work]:
    """The work of each of `KINDS`. An operator's kind is told by its name and its largest tensor.

    Args:
        operators: Those of a step.
        weights: The shapes of the model's weights.
        vocabulary: The number of classes.
    """
    matrices = {tuple(shape)[::order] for shape in weights if len(shape) > 1 for order in (1, -1)}

    def kind(operator: Counted) -> str:
        if operator.in_update:
            return "update"
        if operator.flops:
            return "attention" if "attention" in operator.name else "matmul"
        if operator.shape in matrices:
            return "weights"
        return "logits" if vocabulary in operator.shape else "pointwise"

    return {name: Work.of([each for each in operators if kind(each) == name]) for name in KINDS}
