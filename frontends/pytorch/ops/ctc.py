"""The CTC loss as an operator whose shapes are fixed. Those inside torch's own follow the lengths."""

from collections.abc import Sequence
from typing import Any

import torch

Lengths = torch.Tensor | Sequence[int]


@torch.library.custom_op("piper::ctc_loss", mutates_args=())
def _losses(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: torch.Tensor,
    target_lengths: torch.Tensor,
    blank: int,
    zero_infinity: bool,
) -> torch.Tensor:
    """The loss of each sample."""
    given = log_probs, targets, input_lengths, target_lengths, blank
    return torch.nn.functional.ctc_loss(*given, "none", zero_infinity)


@torch.library.custom_op("piper::ctc_loss_backward", mutates_args=())
def _gradient(
    cotangent: torch.Tensor,
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: torch.Tensor,
    target_lengths: torch.Tensor,
    blank: int,
    zero_infinity: bool,
) -> torch.Tensor:
    """Runs the forward kernel again, as what that saves has a shape that follows the lengths."""
    aten: Any = torch.ops.aten
    given = log_probs, targets, input_lengths.tolist(), target_lengths.tolist()
    saved = aten._ctc_loss(*given, blank, zero_infinity)
    gradient: torch.Tensor = aten._ctc_loss_backward(
        cotangent, *given, *saved, blank, zero_infinity
    )
    return gradient.contiguous()


def _save(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings = inputs[4:]


def _backward(ctx: Any, cotangent: torch.Tensor) -> Any:
    return _gradient(cotangent, *ctx.saved_tensors, *ctx.settings), *[None] * 5


_losses.register_fake(lambda log_probs, *_: log_probs.new_empty(log_probs.shape[1]))
_gradient.register_fake(lambda _, log_probs, *__: log_probs.new_empty(log_probs.shape))
_losses.register_autograd(_backward, setup_context=_save)


def ctc_loss(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> torch.Tensor:
    """Stands for `torch.nn.functional.ctc_loss` in an export."""

    def vector(lengths: Lengths) -> torch.Tensor:
        if isinstance(lengths, torch.Tensor):
            return lengths.long().reshape(-1)
        if len(set(lengths)) == 1:  # so that it can be seen to be the same for all rows
            return torch.full([len(lengths)], lengths[0], device=log_probs.device)
        return torch.tensor(lengths, device=log_probs.device)

    is_batched, label_counts = log_probs.ndim == 3, vector(target_lengths)
    scores = log_probs if is_batched else log_probs.unsqueeze(1)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    losses: torch.Tensor = _losses(
        scores, targets.long(), vector(input_lengths), label_counts, blank, zero_infinity
    )
    if reduction == "mean":
        return (losses / label_counts.to(losses.device).clamp(min=1)).mean()
    if reduction == "sum":
        return losses.sum()
    return losses if is_batched else losses.squeeze(0)
