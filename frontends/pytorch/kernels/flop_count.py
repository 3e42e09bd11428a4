"""Counts the arithmetic and the memory of traced operators."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx

from piper.frontends.pytorch.kernels.fused_norms import Fused
from piper.frontends.pytorch.ops.calls import tensors_in
from piper.frontends.util import torch_internals, torch_settings
from piper.frontends.util.torch_formulas import needs_formula
from piper.ir.op_lists import Allocation, Kind, Operator, OpList, Unpriced
from piper.ir.regions import OpCounts
from piper.kernel_model.formulas import AttentionSizes, fft_sweeps, sort_sweeps

_FREE = ("_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_LOOKUPS = ("embedding", "gather", "index", "index_select", "nll_loss_forward")
"""They read only as much of their first operand as they return."""
_MATMULS = {
    **dict.fromkeys(("mm", "bmm", "_int_mm", "_scaled_mm", "_grouped_mm"), ("self", "mat2")),
    **dict.fromkeys(("addmm", "addmm_", "_addmm_activation"), ("mat1", "mat2")),
    **dict.fromkeys(("addbmm", "baddbmm"), ("batch1", "batch2")),
}
"""By name: the two operands that it multiplies."""
_KINDS: dict[str, Kind] = {"_softmax": "softmax", "_safe_softmax": "softmax", "bernoulli": "mask"}
_REGISTER = "Give it one with torch.utils.flop_counter.register_flop_formula."


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    return [each for each in tensors_in(node.meta.get("val")) if isinstance(each, torch.Tensor)]


def _flops(node: fx.Node, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> int:
    """The FLOPs of a matmul, a convolution or an attention, and 0 for any other operator.

    A test holds these to `torch.utils.flop_counter`. That cannot stand in for them: it has no formula
    for a CPU's attention, and counts a grouped convolution's weight gradient once for each group.
    """
    op: Any = node.target
    name = torch_internals.name(op)
    if operands := _MATMULS.get(name):
        given = torch_internals.arguments(op, node.args, node.kwargs)
        left, right = (_tensors(given[each])[0] for each in operands)
        # A grouped matmul may have groups on the left alone, whose columns it divides among them.
        has_groups_of_columns = left.ndim > right.ndim
        return 2 * left.numel() * right.shape[-1] // (len(left) if has_groups_of_columns else 1)
    if name in ("linalg_solve_triangular", "triangular_solve"):
        triangle = inputs[0] if name.startswith("linalg") else inputs[1]
        return outputs[0].numel() * triangle.shape[-1]
    if name in ("convolution", "convolution_backward"):
        if name == "convolution":
            (image, kernel, *_), result, convolutions = inputs, outputs[0], 1
        else:
            result, image, kernel = inputs
            convolutions = len([gradient for gradient in outputs if gradient.ndim > 1])
        is_transposed = torch_internals.arguments(op, node.args, node.kwargs)["transposed"]
        positions = image if is_transposed else result
        return 2 * positions.numel() * kernel[0].numel() * convolutions
    if "scaled_dot_product" in name:
        return _attention_sizes(node).flops("backward" in name)
    return 0


def _attention_sizes(node: fx.Node) -> AttentionSizes:
    op: Any = node.target
    given = torch_internals.arguments(op, node.args, node.kwargs)
    queries, keys, values = (_tensors(given[each])[0].shape for each in ("query", "key", "value"))
    return AttentionSizes(queries[:-2].numel(), queries[-2], keys[-2], keys[-1], values[-1])


def count_ops(nodes: Iterable[fx.Node]) -> OpCounts:
    """The FLOPs, bytes and operations of these nodes."""
    total = OpCounts()
    for node in nodes:
        if not isinstance(node.target, torch_internals.OpOverload):
            continue
        name = torch_internals.name(node.target)
        operands = [each for each in node.args if isinstance(each, fx.Node)]
        inputs = [tensor for each in operands for tensor in _tensors(each)]
        outputs = _tensors(node)
        free = node.target.is_view or name == "_unsafe_view"
        moved = 0 if free else sum(tensor.numel() * tensor.itemsize for tensor in inputs + outputs)
        total += OpCounts(_flops(node, inputs, outputs), moved, 1)
    return total


def held_bytes(nodes: Iterable[fx.Node]) -> int:
    """The bytes of memory behind `nodes`. What several of them view counts once."""
    tensors = (tensor for node in nodes for tensor in _tensors(node))
    return sum({torch_internals.storage(t): t.untyped_storage().nbytes() for t in tensors}.values())


class Allocations:
    """Numbers the allocations behind nodes, and describes the nodes in those terms."""

    def __init__(self, fused: Mapping[fx.Node, Fused]) -> None:
        """`fused` has nodes of the joint graph. A kernel's copy of one has it in `meta["traced"]`."""
        self._fused = fused
        self._numbers: dict[int, int] = {}
        self.all: list[Allocation] = []

    def of(self, nodes: Iterable[fx.Node]) -> tuple[int, ...]:
        return tuple(self._number(tensor) for node in nodes for tensor in _tensors(node))

    def equate(self, nodes: Iterable[fx.Node], replaced: Iterable[fx.Node]) -> None:
        """Gives `nodes` the allocations of those that they replaced, by which other passes know them."""
        for node, other in zip(nodes, replaced, strict=True):
            for tensor, number in zip(_tensors(node), self.of([other]), strict=True):
                self._numbers.setdefault(torch_internals.storage(tensor), number)

    def _number(self, tensor: torch.Tensor) -> int:
        number = self._numbers.setdefault(torch_internals.storage(tensor), len(self.all))
        if number == len(self.all):
            size = tensor.itemsize
            self.all.append(Allocation(tensor.untyped_storage().nbytes() // size, size))
        return number

    def operator(self, node: fx.Node) -> Operator:
        reads = self.of(node.all_input_nodes)
        writes = tuple(dict.fromkeys(block for block in self.of([node]) if block not in reads))
        if fused := self._fused.get(node.meta.get("traced", node)):
            source, sweeps = fused
            reads += self.of([source])
            if sweeps:
                return Operator("other", reads, writes, sweeps * _tensors(source)[0].nbytes)
            for block in writes:
                self.all[block] = Allocation(0, 0)
        if fused or not isinstance(node.target, torch_internals.OpOverload):
            return Operator("view", reads, writes)
        return _described(node, reads, writes)


def _described(node: fx.Node, reads: tuple[int, ...], writes: tuple[int, ...]) -> Operator:
    """Describes a node that is a view or a kernel of its own, as opposed to a part of a fused one."""
    op: Any = node.target
    name = torch_internals.name(op).removesuffix("_")
    if name in _FREE or not writes:
        return Operator("view", reads, writes)
    inputs = [tensor for each in node.all_input_nodes for tensor in _tensors(each)]
    outputs = _tensors(node)
    sizes = [min(t.numel() * t.itemsize, t.untyped_storage().nbytes()) for t in inputs + outputs]
    if name in _LOOKUPS:
        sizes[0] = min(sizes[0], sizes[len(inputs)])
    kind: Kind = "pointwise" if torch.Tag.pointwise in op.tags else "other"
    kind = _KINDS.get(name, kind)
    dtype = str(outputs[0].dtype).removeprefix("torch.")
    moved, in_place = sum(sizes) * _sweeps(node, name, inputs), bool(torch_internals.written(op))
    described = Operator(kind, reads, writes, moved, dtype=dtype, in_place=in_place)
    if torch_internals.is_foreign(op):
        flops = torch_internals.registered_flops(node)
        if flops is None and kind != "pointwise":
            return described._replace(unpriced=Unpriced(op.name(), repair=_REGISTER))
        return described._replace(flops=flops or 0)
    flops = count_ops([node]).flops
    if "scaled_dot_product" in name:
        attention, is_backward = _attention_sizes(node), "backward" in name
        return described._replace(
            kind="attention",
            writes=writes if is_backward else writes[:2],  # without the seeds of its dropout
            flops=flops,
            shape=attention.scores,
            causal=bool(torch_internals.arguments(op, node.args, node.kwargs).get("is_causal")),
            useful=attention.useful(is_backward),
        )
    if flops:
        result, shape = outputs[0].shape, None
        if name in _MATMULS:
            shape = result[:-2].numel(), result[-2], result[-1]
        if name in ("_int_mm", "_scaled_mm"):  # whose result is wider than what they multiply
            dtype = str(inputs[0].dtype).removeprefix("torch.")
        elif dtype == "float32" and torch_settings.uses_tf32(convolves="convolution" in name):
            dtype = "tfloat32"
        return described._replace(kind="matmul", flops=flops, dtype=dtype, shape=shape)
    if needs_formula(name) and all(tensor.numel() for tensor in inputs):
        return described._replace(unpriced=Unpriced(name.lstrip("_")))
    return described


def _sweeps(node: fx.Node, name: str, inputs: list[torch.Tensor]) -> int:
    """How often an operator reads its operands and writes its results."""
    if name != "sort" and not name.startswith("_fft_"):
        return 1
    op: Any = node.target
    axes, shape = torch_internals.arguments(op, node.args, node.kwargs)["dim"], inputs[0].shape
    if name == "sort":
        return sort_sweeps(shape[axes] if shape else 1, inputs[0].itemsize)
    return fft_sweeps([shape[axis] for axis in axes])


def with_lines(op_list: OpList, lines: Mapping[str, str]) -> OpList:
    """Gives each operator with no formula the line of the call that its name begins with."""

    def located(operator: Operator) -> Operator:
        if not (unpriced := operator.unpriced):
            return operator
        name = max(filter(unpriced.name.startswith, lines), key=len, default="")
        return operator._replace(unpriced=unpriced._replace(line=lines.get(name, "")))

    return op_list.rewritten(op_list.blocks, lambda _, operators: map(located, operators))
