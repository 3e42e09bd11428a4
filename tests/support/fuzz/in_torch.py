"""The names that generated PyTorch source uses."""

import torch
from torch import nn, softmax
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

xp, stop_gradient = torch, torch.detach

__all__ = ["Centred", "Counted", "F", "Normalised", "P", "Reversed", "channels_last", "checkpoint"]
__all__ += ["nn", "softmax", "stop_gradient", "torch", "xp"]


def P(*shape):
    return nn.Parameter(torch.randn(shape) / 2)


def channels_last(x):
    """An image of two channels."""
    return torch.stack([x, x.sin()], 1).contiguous(memory_format=torch.channels_last)


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(context, x, axis=None):
        context.axis = axis
        return x.clone()


class Reversed(_Identity):
    @staticmethod
    def backward(context, gradient):
        return -0.5 * gradient


class Counted(_Identity):
    @staticmethod
    def backward(context, gradient):
        return gradient / len(gradient)


class Centred(_Identity):
    @staticmethod
    def backward(context, gradient):
        return gradient - gradient.mean(context.axis, keepdim=True) / 2, None


class Normalised(_Identity):
    @staticmethod
    def backward(context, gradient):
        size = gradient.abs() + 1e-300
        return gradient * (size / size.amax(context.axis, keepdim=True)), None
