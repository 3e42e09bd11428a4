"""The built-in transformer in PyTorch. It is an ordinary model, with two lines for Piper."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from piper.frontends.experts import experts
from piper.frontends.shapes import Shape
from piper.ir.tags import annotate


class Experts(nn.Module):
    """A mixture of SwiGLU experts, with their weights stacked."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate, self.up = (
            nn.Parameter(torch.empty(shape.experts, shape.hidden, shape.width)) for _ in range(2)
        )
        self.down = nn.Parameter(torch.empty(shape.experts, shape.width, shape.hidden))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for stack in (self.gate, self.up, self.down):
            stack.uniform_(-1, 1).div_(stack.shape[-1] ** 0.5)

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, gates: torch.Tensor) -> Any:
        return experts(_swiglu, (self.gate, self.up, self.down), x, chosen, gates)


def _swiglu(weights: Sequence[torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    gate, up, down = weights
    return functional.linear(
        functional.silu(functional.linear(x, gate)) * functional.linear(x, up), down
    )


class Block(nn.Module):
    """One decoder layer: attention and then an MLP, each with its norm and a residual."""

    cos: torch.Tensor
    sin: torch.Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.attention_norm = nn.RMSNorm(shape.width, eps=1e-6)
        self.query, self.key, self.value, self.output = (
            nn.Linear(shape.width, outputs, bias=False)
            for outputs in (shape.width, shape.kv_width, shape.kv_width, shape.width)
        )
        self.mlp_norm = nn.RMSNorm(shape.width, eps=1e-6)
        if shape.experts:
            self.query_norm, self.key_norm = (
                nn.RMSNorm(shape.head_size, eps=1e-6) for _ in range(2)
            )
            self.router = nn.Linear(shape.width, shape.experts, bias=False)
            self.experts = Experts(shape)
        else:
            self.gate = nn.Linear(shape.width, shape.hidden, bias=False)
            self.up = nn.Linear(shape.width, shape.hidden, bias=False)
            self.down = nn.Linear(shape.hidden, shape.width, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        shape = self.shape
        pairs = shape.head_size // 2
        angles = torch.outer(torch.arange(shape.sequence), 1e4 ** -(torch.arange(pairs) / pairs))
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def rotate(self, x: torch.Tensor) -> torch.Tensor:
        cos, sin = self.cos[: x.shape[2]], self.sin[: x.shape[2]]
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    def forward(self, x: torch.Tensor) -> Any:
        shape, h = self.shape, self.attention_norm(x)
        q, k, v = (
            project(h).unflatten(-1, (-1, shape.head_size)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        if shape.experts:
            # Under autocast q and k have 16 bits, and the fused norm wants its weight's type.
            q, k = self.query_norm(q.to(x.dtype)), self.key_norm(k.to(x.dtype))
        h = functional.scaled_dot_product_attention(
            self.rotate(q),
            self.rotate(k),
            v,
            is_causal=True,
            enable_gqa=shape.kv_width < shape.width,
        )
        x = x + self.output(h.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        if not shape.experts:
            return x + _swiglu((self.gate.weight, self.up.weight, self.down.weight), h)
        gates, chosen = self.router(h).softmax(-1).topk(shape.chosen)
        return x + self.experts(h, chosen, gates / gates.sum(-1, keepdim=True))


class Transformer(nn.Module):
    """A Llama-style decoder of the given `Shape`, which maps tokens to logits."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, eps=1e-6)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            with annotate("LAYER"):
                x = block(x)
        return self.head(self.norm(x))  # type: ignore[no-any-return]


def loss(model: Transformer, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """The mean cross-entropy of `batch["targets"]` given `batch["tokens"]`."""
    return functional.cross_entropy(
        model(batch["tokens"]).flatten(0, 1), batch["targets"].flatten()
    )
