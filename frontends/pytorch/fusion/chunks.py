"""A head and its cross-entropy, computed with their gradients a chunk of tokens at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from piper.frontends.pytorch.ops import marks
from piper.frontends.pytorch.ops.calls import Call

_NARROW_TERMS = 8
"""How many chunks' shares of the head's gradient are summed in 16 bits, before float32 takes over."""


class TokenSlice(NamedTuple):
    """A slice of the logits along another axis than the classes'. The head's input is sliced instead."""

    shape: tuple[int, ...]
    """The shape of the logits that it slices, without the classes' axis."""
    call: Call


class ReductionStep(NamedTuple):
    """A call on the way from the tokens' losses to a scalar."""

    call: Call
    inputs: Sequence[int | None]
    """Positions among the payload's inputs, and None for the result of the step before."""


@dataclass(frozen=True)
class ChunkedCrossEntropy:
    """Takes (the head's input, its matrix, the labels, ...), and gives the scalar.

    `bias` and `class_weights` are positions among those inputs.
    """

    chunk: int
    dtype: torch.dtype
    """The type of the head's matmul."""
    is_transposed: bool
    """Whether the matrix has a column for each class, and not a row."""
    bias: int | None
    rows: Sequence[TokenSlice]
    scaling: Sequence[Call]
    class_weights: int | None
    ignore_index: int
    smoothing: float
    loss_dtype: torch.dtype
    reduction: Sequence[ReductionStep]

    def run(self, inputs: Sequence[Tensor], device: torch.device) -> list[Tensor]:
        x, matrix, labels = inputs[:3]
        for shape, call in self.rows:
            [x] = call.run([x.reshape(*shape, -1)], device)
        head = [x.reshape(-1, x.shape[-1]), matrix.t() if self.is_transposed else matrix]
        head += [] if self.bias is None else [inputs[self.bias]]
        head = [each.to(self.dtype) for each in head]
        counted = labels != self.ignore_index
        labels = labels * counted

        def reduced(losses: Tensor, operands: Sequence[Tensor]) -> Tensor:
            value = losses.view(labels.shape)
            if self.class_weights is not None:
                value = value * operands[self.class_weights].detach().take(labels)
            value = torch.where(counted, value, 0).to(self.loss_dtype)
            for call, positions in self.reduction:
                given = [value if at is None else operands[at] for at in positions]
                [value] = call.run(given, device)
            return value

        shares = None
        if any(each.requires_grad for each in head):
            # The scalar is linear in the losses, so their cotangents are known before they are.
            probe = x.new_zeros(labels.numel(), dtype=_wide(self.dtype), requires_grad=True)
            [shares] = torch.autograd.grad(
                reduced(probe, [each.detach() for each in inputs]), probe
            )
        with torch.no_grad():
            losses, gradients = self._in_chunks(head, labels.reshape(-1, 1), shares)
        total = reduced(losses, inputs)
        return [_WithGradients.apply(total, gradients, *head)]  # type: ignore[no-untyped-call]

    def _in_chunks(
        self, head: Sequence[Tensor], labels: Tensor, shares: Tensor | None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Each token's loss, and the gradients for `head` of their sum as weighted by `shares`."""
        x, matrix, *bias = head
        losses, of_x = [], []
        of_matrix, of_bias = _SumOfProducts(), _SumOfProducts()
        for start in range(0, len(x), self.chunk):
            tokens = slice(start, start + self.chunk)
            logits = functional.linear(x[tokens], matrix, *bias)
            loss, of_logits = self._of_chunk(logits, labels[tokens], shares is not None)
            losses.append(loss)
            if shares is None or of_logits is None:
                continue
            # The shares scale the narrow side of each product, which spares a pass over the logits.
            share = shares[tokens, None]
            if x.requires_grad:
                of_x.append((of_logits @ matrix * share).to(self.dtype))
            if matrix.requires_grad:
                of_matrix.add(of_logits.t(), (x[tokens] * share).to(self.dtype))
            if bias and bias[0].requires_grad:
                of_bias.add(of_logits.t(), share.to(self.dtype))
        gradients = [torch.cat(of_x) if of_x else None, of_matrix.total(), of_bias.total()]
        for gradient in gradients:
            if gradient is not None:
                marks.marked(gradient, marks.EARLY)
        return torch.cat(losses), gradients[: len(head)]

    def _of_chunk(
        self, logits: Tensor, labels: Tensor, differentiates: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Each token's loss, and its gradient for that token's logits."""
        scores = logits.requires_grad_(differentiates and bool(self.scaling))
        for call in self.scaling:
            [scores] = call.run([scores], logits.device)
        logs = scores.to(torch.promote_types(scores.dtype, self.loss_dtype)).log_softmax(-1)
        picked = logs.gather(1, labels).to(_wide(logs.dtype))
        losses = -picked[:, 0]
        if self.smoothing:
            losses = losses.lerp(-logs.mean(-1, dtype=losses.dtype), self.smoothing)
        if not differentiates:
            return losses, None
        # A label's probability may be so near 1 that 16 bits could not tell the difference.
        at_label = (picked.expm1() + self.smoothing).to(scores.dtype)
        gradient = scores.softmax(-1).scatter(1, labels, at_label)
        if self.smoothing:
            gradient = gradient - self.smoothing / scores.shape[-1]
        if self.scaling:
            [gradient] = torch.autograd.grad(scores, logits, gradient)
        return losses, gradient


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class _SumOfProducts:
    """A sum whose terms are added inside their matmuls."""

    def __init__(self) -> None:
        self._earlier: Tensor | None = None
        self._latest: Tensor | None = None
        self._terms = 0

    def add(self, left: Tensor, right: Tensor) -> None:
        if self._latest is not None and left.itemsize == 2 and not self._terms % _NARROW_TERMS:
            self._earlier, self._latest = self._sum(self._latest).float(), None
        self._terms += 1
        self._latest = left @ right if self._latest is None else self._latest.addmm(left, right)

    def total(self) -> Tensor | None:
        return None if self._latest is None else self._sum(self._latest)

    def _sum(self, latest: Tensor) -> Tensor:
        return latest if self._earlier is None else self._earlier + latest


class _WithGradients(torch.autograd.Function):
    """Passes on a scalar whose gradients for some tensors are known already."""

    @staticmethod
    def forward(
        context: Any, total: Tensor, gradients: Sequence[Tensor | None], *operands: Tensor
    ) -> Tensor:
        context.gradients = list(zip(gradients, (each.shape for each in operands), strict=True))
        return total.clone()

    @staticmethod
    def backward(context: Any, *cotangents: Tensor) -> Any:
        [cotangent] = cotangents
        scaled = (
            None if gradient is None else (gradient * cotangent).view(shape)
            for gradient, shape in context.gradients
        )
        return cotangent, None, *scaled
