"""GPT as Megatron-LM trained it in 2021 and 2022, with no fused attention."""

import contextlib
import functools
from dataclasses import dataclass
from typing import NamedTuple

import parts
import torch
from deepening import TRACED_LAYERS
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.flop_counter import register_flop_formula
from training import Synchronising

import piper
from piper import where

VOCABULARY = 51_200
"""50,257, padded so that it divides among the devices."""
DROPOUT = 0.1


@torch.library.custom_op("megatron::bias_dropout_add", mutates_args=())
def bias_dropout_add(x: Tensor, bias: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """One kernel, as TorchScript fuses it. It also returns the mask."""
    dropped, mask = torch.native_dropout(x + bias, DROPOUT, True)
    return residual + dropped, mask


def _backward(context, gradient, _):
    dropped = torch.ops.aten.native_dropout_backward(
        gradient, *context.saved_tensors, 1 / (1 - DROPOUT)
    )
    return dropped, dropped.sum((0, 1)), gradient


bias_dropout_add.register_fake(lambda x, *_: (torch.empty_like(x), torch.empty_like(x, dtype=bool)))
bias_dropout_add.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1])
)
register_flop_formula(torch.ops.megatron.bias_dropout_add)(lambda *_, **__: 0)


class Shape(NamedTuple):
    width: int
    heads: int
    sequence: int
    fuses_softmax: bool = True
    is_selective: bool = False
    """Whether it is for sequence parallelism, and has the tag CORE on what it recomputes."""


@dataclass(frozen=True, order=True)
class Settings:
    """The sizes of a run's model and batch, and its degrees of parallelism."""

    width: int
    heads: int
    sequence: int
    rows: int
    """Of a microbatch."""
    tp: int
    layers: int
    batch: int
    dp: int
    pp: int

    @property
    def microbatches(self):
        return self.batch // self.dp // self.rows


class Layer(nn.Module):
    """With the sequence as the first axis, queries, keys and values need no copies."""

    def __init__(self, shape):
        super().__init__()
        self.shape, width = shape, shape.width
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def softmax(self, scores):
        """The fused kernel scales and masks too, and moves no more bytes for that."""
        if self.shape.fuses_softmax:
            return scores.softmax(-1)
        mask = torch.ones(scores.shape[-2:], dtype=bool, device=scores.device)
        return (scores.float() * 2).masked_fill(mask, -1e4).softmax(-1).half()

    def residual(self, x, linear, inner):
        if self.shape.is_selective:  # the tokens of a custom operator cannot be cut
            return x + functional.dropout(linear(inner), DROPOUT)
        return bias_dropout_add(functional.linear(inner, linear.weight), linear.bias, x)[0]

    def forward(self, x):
        mixed = self.qkv(self.first_norm(x))
        with piper.annotate("CORE") if self.shape.is_selective else contextlib.nullcontext():
            mixed = mixed.unflatten(-1, (self.shape.heads, -1))
            q, k, v = mixed.permute(1, 2, 0, 3).chunk(3, dim=-1)
            weights = functional.dropout(self.softmax(q @ k.mT), DROPOUT)
            attended = (weights @ v).permute(2, 0, 1, 3).flatten(2)
        x = self.residual(x, self.output, attended)
        return self.residual(x, self.down, functional.gelu(self.up(self.second_norm(x))))


class GPT(nn.Module):
    def __init__(self, shape, layers):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, shape.width)
        self.positions = nn.Parameter(torch.zeros(shape.sequence, shape.width))
        self.layers = nn.ModuleList(Layer(shape) for _ in range(layers))
        self.norm = nn.LayerNorm(shape.width)

    def forward(self, tokens):
        x = functional.dropout(self.words(tokens) + self.positions, DROPOUT)
        x = parts.through(self.layers, x.transpose(0, 1).contiguous())
        x = self.norm(x.transpose(0, 1).contiguous())
        return parts.plain_loss(functional.linear(x, self.words.weight).float())


@functools.lru_cache(4)
def shallow(shape, rows):
    return parts.captured(lambda: GPT(shape, TRACED_LAYERS), rows, shape.sequence, torch.float16)


def costs(cluster, *, tp, pp, is_selective=False, **constants):
    """Roofline, with what Megatron communicates where that is not what Piper would."""
    costs = Synchronising(cluster, attention="unfused", **constants)
    if tp == 1 or is_selective:
        return costs
    # It recomputes whole layers with their all-reduces, and each device of a stage sends only a share.
    costs = costs.faster(where("LAYER", KIND="all_reduce", PASS="F"), 0.5)
    return costs.faster(where(KIND="transfer"), tp) if pp > 1 else costs
