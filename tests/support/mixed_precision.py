"""Losses that run under the CPU's autocast, and would not under CUDA's or with CUDA's kernels."""

import torch
from torch import nn
from torch.nn import functional


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.layer_norm, self.rms_norm = nn.LayerNorm(8), nn.RMSNorm(8)
        self.group_norm = nn.GroupNorm(2, 8)
        self.cell = nn.LSTMCell(8, 8)
        self.table = nn.Parameter(torch.randn(8, 8))


@torch.library.custom_op("piper_tests::residue", mutates_args=())
def residue(x: torch.Tensor) -> torch.Tensor:
    """What bfloat16 would lose of `x`, so it must be given float32."""
    return ((x - x.bfloat16().float()) * 256).bfloat16()


residue.register_fake(lambda x: torch.empty_like(x, dtype=torch.bfloat16))
residue.register_autocast("cpu", torch.float32)


def _rows(h):
    return torch.arange(len(h), device=h.device)


def _scatter(model, h):
    values, chosen = h.topk(2)
    return torch.zeros_like(h).scatter(1, chosen, values.softmax(-1))


def _index_put(model, h):
    out = torch.zeros_like(h)
    out[_rows(h)] = h.softmax(-1)
    return out


MIDDLES = {
    "scatter": _scatter,
    "index_add": lambda m, h: torch.zeros_like(h).index_add(0, _rows(h), h * h.softmax(-1)),
    "index_put": _index_put,
    "lerp": lambda m, h: torch.lerp(h, h.tanh(), h.softmax(-1)),
    "binary_cross_entropy": lambda m, h: functional.binary_cross_entropy(
        h.sigmoid(), torch.ones_like(h), reduction="none"
    ),
    "einsum": lambda m, h: torch.einsum("ri,io->ro", h, m.table),
    "matrix_power": lambda m, h: h @ torch.linalg.matrix_power(m.table / 3, 3),
    "reflection": lambda m, h: functional.pad(h, (1, 1), "reflect")[:, :8],
    "a user's operator": lambda m, h: h @ residue(m.table.detach()),
    "layer_norm": lambda m, h: m.layer_norm(h),
    "layer_norm without weights": lambda m, h: functional.layer_norm(h, [8]),
    "group_norm": lambda m, h: m.group_norm(h),
    "rms_norm": lambda m, h: m.rms_norm(h),
}


RECURRENT = {"lstm_cell": lambda m, h: m.cell(h.float())[0]}
"""Its result has float32, and its products bfloat16."""


def loss_with(middle):
    def loss(model, x):
        return (
            model.second((MIDDLES | RECURRENT)[middle](model, model.first(x)))
            .float()
            .square()
            .mean()
        )

    return loss


def plain_gradients(loss, model, x):
    with torch.autocast("cpu", torch.bfloat16):
        value = loss(model, x)
    named = dict(model.named_parameters())
    gradients = torch.autograd.grad(value, list(named.values()), allow_unused=True)
    return {name: each for name, each in zip(named, gradients, strict=True) if each is not None}
