"""Grouped matmuls, which multiply each group of rows by its own matrix, and their gradients.

A `Product` takes `(left, right, ends)` as `torch.nn.functional.grouped_mm` does, where `ends` says at which
row each group ends. With `left` `[rows, k]` and `right` `[groups, k, n]` it gives `[rows, n]`. With `left`
`[k, rows]` and `right` `[rows, n]` it gives `[groups, k, n]`. Rows after the last group are neither read
nor written.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from piper.frontends.util.torch_internals import GROUPED_MM

Product = Callable[[Tensor, Tensor, Tensor], Tensor]

ALIGNMENT = 16
"""The bytes to which torch's kernel needs each operand's address and the length of its rows aligned."""
MOST_GROUPS = 1023


def has_kernel(device: torch.device) -> bool:
    """Whether torch has one kernel for it on this device. Elsewhere it reads `ends` back, and loops."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device)[0] in (9, 10)


def fits_kernel(matrix: Tensor) -> bool:
    """Whether that kernel takes matrices like this one."""
    is_aligned = all(size * matrix.itemsize % ALIGNMENT == 0 for size in matrix.shape[-2:])
    return matrix.dtype == torch.bfloat16 and is_aligned


def _result_like(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    groups = (len(ends),) if right.ndim == 2 else ()
    return left.new_empty(*groups, len(left), right.shape[-1])


@torch.library.custom_op("piper::looped_mm", mutates_args=())
def looped(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """The `Product` for any type, size and device: a matmul for each group. `ends` is on the host."""
    result = _result_like(left, right, ends)
    for group, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if right.ndim == 2:
            torch.mm(left[:, start:end], right[start:end], out=result[group])
        else:
            torch.mm(left[start:end], right[group], out=result[start:end])
    return result


looped.register_fake(_result_like)

GROUPED_MATMULS = (GROUPED_MM, torch.ops.piper.looped_mm.default)


def even(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """The `Product` for groups of one size, as predictions take them to be."""

    def by_group(rows: Tensor) -> Tensor:
        return rows.view(len(ends), -1, rows.shape[1])

    if right.ndim == 2:
        return by_group(left.T).mT @ by_group(right)
    return (by_group(left) @ right).flatten(0, 1)


class _GroupedMatmul(torch.autograd.Function):
    """A grouped matmul whose backward pass is two more.

    The gradient of the matrices sums over the rows of a column-major `left` and a row-major `right`.
    That is the one form in which torch's kernel takes groups of any size.
    """

    @staticmethod
    def forward(
        context: Any, rows: Tensor, matrices: Tensor, ends: Tensor, product: Product
    ) -> Tensor:
        rows = rows.contiguous()
        matrices = matrices if matrices.mT.is_contiguous() else matrices.contiguous()
        context.save_for_backward(rows, matrices, ends)
        context.product = product
        return product(rows, matrices, ends)

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (rows, matrices, ends), product = context.saved_tensors, context.product
        cotangent = cotangent.contiguous()
        of_rows = product(cotangent, matrices.mT, ends)
        if matrices.is_contiguous():
            return of_rows, product(rows.T, cotangent, ends), None, None
        return of_rows, product(cotangent.T, rows, ends).mT, None, None  # laid out as the weight is


class _OfOwners(torch.autograd.Function):
    """Gives each row its group's part of a stack. The gradient is summed in float32 or wider."""

    @staticmethod
    def forward(context: Any, stack: Tensor, owners: Tensor) -> Tensor:
        context.save_for_backward(owners)
        context.groups = len(stack)
        return torch.cat([stack, stack[:1]]).index_select(0, owners)

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        wide = cotangent.to(torch.promote_types(cotangent.dtype, torch.float32))
        zeros = wide.new_zeros(context.groups + 1, *wide.shape[1:])
        [owners] = context.saved_tensors
        return zeros.index_add(0, owners, wide)[:-1].to(cotangent.dtype), None


grouped_matmul: Callable[[Tensor, Tensor, Tensor, Product], Tensor] = _GroupedMatmul.apply
"""`(rows, matrices, ends, product)` -> each row times the matrix of its group."""

of_owners: Callable[[Tensor, Tensor], Tensor] = _OfOwners.apply
"""`(stack, owners)` -> for each row, the part of `stack` that belongs to its group. Rows after the last
group have the owner `len(stack)`."""
