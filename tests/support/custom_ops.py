"""Operators that workers have to import."""

import os
import signal
import time

import torch


@torch.library.custom_op("piper_tests::reverse_gradient", mutates_args=())
def reverse_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


reverse_gradient.register_fake(torch.empty_like)
reverse_gradient.register_autograd(lambda context, gradient: -gradient)


@torch.library.custom_op("piper_tests::obey", mutates_args=())
def obey(x: torch.Tensor, command: torch.Tensor) -> torch.Tensor:
    """Passes `x` on. A positive command is a time to sleep. -1 raises, -2 kills the worker, -3 stops
    it, and -4 runs it out of memory."""
    if (number := command.item()) == -1:
        raise ValueError("told to fail")
    if number in (-2, -3):
        os.kill(os.getpid(), signal.SIGKILL if number == -2 else signal.SIGSTOP)
    if number == -4:
        torch.empty(2**60, dtype=torch.uint8)
    time.sleep(number)
    return x.clone()


obey.register_fake(lambda x, command: torch.empty_like(x))
obey.register_autograd(lambda context, gradient: (gradient, None))


def _tripling(name):
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    op = torch.library.custom_op(f"piper_tests::{name}", triple, mutates_args=())
    op.register_fake(lambda x: torch.empty_like(x))
    op.register_autograd(lambda context, gradient: gradient * 3)
    return op


NAMESAKES = [
    _tripling(name)
    for name in ("bias_dropout", "assert_finite", "detach", "zeros_like", "batch_norm", "mm")
]
"""They are named like torch's own, and do something else."""


@torch.library.custom_op("piper_tests::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x * (factors := torch.rand_like(x)), factors


jitter.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
jitter.register_autograd(
    lambda context, gradient, _: gradient * context.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)
