"""The kernels of all of a device's PyTorch experts at once, made of grouped matmuls."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import torch

from piper.frontends.experts import KernelsByShape
from piper.frontends.partition.variants import PLAIN, Variant, WithVariants
from piper.frontends.protocol import Arrays, Kernels, Segment
from piper.frontends.pytorch.kernels.code import TorchCode, fakes_of
from piper.frontends.pytorch.kernels.expert_graph import CannotGroupError, ExpertGraph
from piper.frontends.pytorch.ops import grouped_matmul
from piper.frontends.pytorch.ops.calls import Call
from piper.frontends.pytorch.ops.default_dtype import default_dtype
from piper.frontends.pytorch.ops.grouped_matmul import Product
from piper.frontends.tape import Operation, Tape
from piper.frontends.util import torch_internals
from piper.frontends.util.arrays import as_tensor, dtype_of, to_device
from piper.ir.expert_kernels import with_looped_matmuls
from piper.ir.regions import Array, Footprint
from piper.ir.tags import Tags

_HOST = torch.device("cpu")


class GroupedExperts(WithVariants):
    """The `GroupedCode` for PyTorch. A worker traces it anew for each number of rows."""

    is_ragged = True

    def __init__(self, expert: TorchCode, variant: Variant = PLAIN) -> None:
        """`expert` is one expert on one row."""
        self._expert, self.variant = expert, variant
        self.key = variant.key_of(f"{expert.key} grouped")
        self.footprint = cache(self._footprint)

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupedExperts, (self._expert, self.variant)

    @staticmethod
    def of(row: Segment) -> "GroupedExperts":
        return GroupedExperts(TorchCode(row))

    def _make_variant(self, variant: Variant) -> "GroupedExperts":
        return GroupedExperts(self._expert, variant)

    def _footprint(self, experts: int, rows: int) -> Footprint | None:
        if (graph := self._graph(_HOST)) is None:
            return None
        footprint = self._code(graph, experts, experts * rows, grouped_matmul.even).footprint
        if _fits_kernel(graph, experts):
            return footprint
        assert footprint.listing and footprint.listing.on_gpu
        return replace(footprint, listing=with_looped_matmuls(footprint.listing.on_gpu, experts))

    def load(self, device: torch.device, compiles: bool) -> KernelsByShape | None:
        if (graph := self._graph(device)) is None:
            return None

        def kernels(experts: int, rows: int) -> Kernels:
            is_fused = grouped_matmul.has_kernel(device) and _fits_kernel(graph, experts)
            product = torch_internals.GROUPED_MM if is_fused else grouped_matmul.looped
            code = self._code(graph, experts, rows, product)
            inner = code.load_compiled(device) if compiles else code.load(device)
            return _GroupedKernels(inner, device, ends_on=device if is_fused else _HOST)

        return kernels

    def _graph(self, device: torch.device) -> ExpertGraph | None:
        """The expert's operators on `device`, if they can be grouped there."""
        try:
            graph = ExpertGraph(_traced(self._expert, device), self._weights)
            self._code(graph, 2, 4, grouped_matmul.even).load(device)
        except Exception:  # a `CannotGroupError`, or one of the many ways in which vmap refuses
            return None
        return graph

    @property
    def _weights(self) -> int:
        """How many weights an expert has."""
        return len(self._expert.given) - 1 - len(self._expert.constants)

    def _code(self, graph: ExpertGraph, experts: int, rows: int, product: Product) -> TorchCode:
        """A region with the inputs (rows, where each expert's rows end, each row's expert)."""
        expert, tape = self._expert, Tape()
        [row, *others], [(_, answer)] = expert.given, expert.outputs
        indices = Array((experts,), "int32", 4), Array((rows,), "int32", 4)
        arrays = replace(row, shape=(rows, row.shape[1])), *indices
        inputs = tuple(map(tape.value, arrays))
        stacks = [replace(each, shape=(experts, *each.shape)) for each in others[: self._weights]]
        weights = tuple(map(tape.value, stacks))
        constants = tuple(map(tape.value, others[self._weights :]))
        for value, constant in zip(constants, expert.constants, strict=True):
            tape.add(Operation("constant", (), (value,), constant, Tags()))
        outputs = (tape.value(replace(answer, shape=(rows, answer.shape[1]))),)
        payload = _AllExperts(self.key, graph, product)
        tape.add(Operation("experts", inputs + weights + constants, outputs, payload, Tags()))
        code = TorchCode(
            Segment(
                tape.values,
                tape.operations,
                inputs,
                weights,
                outputs,
                inputs[:1] if expert.gradient_inputs else (),
                tuple(weights[number - 1] for number in expert.gradient_weights),
                outputs if expert.gradient_outputs else (),
            )
        )
        code.default_dtype, code.source = expert.default_dtype, expert.source
        return code.as_variant(self.variant)


def _traced(expert: TorchCode, device: torch.device) -> torch.fx.GraphModule:
    """Traces an expert's forward pass alone, and so refuses one with a backward pass of its own."""
    for call, _ in expert.calls:
        is_plain = isinstance(call, Call) and call.target.startswith("aten.")
        if not is_plain or call.default_dtype != expert.default_dtype:
            raise CannotGroupError(f"The expert has {call}.")
    [(position, answer)], varied = expert.outputs, expert.gradient_inputs + expert.gradient_weights

    def forward(*tensors: torch.Tensor) -> torch.Tensor:
        values = list(tensors)
        for call, inputs in expert.calls:
            results = call.run([values[number] for number in inputs], device)
            values += results if call.grad else [each.detach() for each in results]
        return values[position].to(dtype_of(answer))

    with torch.inference_mode(False), torch.enable_grad(), default_dtype(expert.default_dtype):
        return torch_internals.trace(forward, fakes_of(expert.given, device, varied))


def _fits_kernel(graph: ExpertGraph, experts: int) -> bool:
    fits = all(map(grouped_matmul.fits_kernel, graph.matrices))
    return fits and experts <= grouped_matmul.MOST_GROUPS


@dataclass(frozen=True)
class _AllExperts:
    """The payload of the one operation of a region of grouped experts."""

    key: str
    graph: ExpertGraph = field(repr=False)
    product: Product = field(repr=False)

    def run(self, inputs: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        rows, ends, owners, *others = inputs
        return [self.graph.run(rows, others, ends, owners, self.product)]


@dataclass(frozen=True)
class _GroupedKernels:
    """Gives a region of grouped experts its indices, and operands that torch's kernel accepts."""

    inner: Kernels
    device: torch.device
    ends_on: torch.device

    def forward(self, inputs: Arrays, weights: Arrays, seed: int) -> tuple[Arrays, Any]:
        rows, counts = inputs
        sizes = np.append(counts, len(rows) - counts.sum())
        owners = to_device(np.arange(len(sizes), dtype=np.int32).repeat(sizes), self.device)
        ends = to_device(counts.cumsum(dtype=np.int32), self.ends_on)
        return self.inner.forward([*_aligned([rows]), ends, owners], _aligned(weights), seed)

    def backward(
        self, saved: Any, cotangents: Arrays, weights: Arrays, gradients: Arrays
    ) -> tuple[Arrays, Arrays]:
        return self.inner.backward(saved, _aligned(cotangents), _aligned(weights), gradients)

    def backward_inputs(
        self, saved: Any, cotangents: Arrays, weights: Arrays
    ) -> tuple[Arrays, Any]:
        return self.inner.backward_inputs(saved, _aligned(cotangents), _aligned(weights))

    def backward_weights(self, rest: Any, gradients: Arrays) -> Arrays:
        return self.inner.backward_weights(rest, gradients)


def _aligned(arrays: Arrays) -> list[torch.Tensor]:
    """The arrays, with a copy of any whose address the grouped kernel would refuse.

    A weight may lie anywhere in a flat buffer. One in float32 is cast, and so copied, in any case.
    """

    def is_misplaced(tensor: torch.Tensor) -> bool:
        return tensor.dtype == torch.bfloat16 and tensor.data_ptr() % grouped_matmul.ALIGNMENT > 0

    return [each.clone() if is_misplaced(each) else each for each in map(as_tensor, arrays)]
