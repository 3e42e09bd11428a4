"""The models and batches that are timed."""

import torch

from piper.frontends.pytorch.transformer import Transformer
from piper.frontends.shapes import BUILT_IN, Shape

SHAPES = {
    **{name: BUILT_IN[name] for name in ("dense", "tiny", "small", "moe")},
    "large": Shape(vocabulary=32_000, width=2048, heads=16, hidden=5632, layers=8, sequence=1024),
    "deep": Shape(vocabulary=1024, width=256, heads=4, hidden=768, layers=32, sequence=16),
    "experts": Shape(
        vocabulary=256, width=256, heads=4, hidden=256, layers=2, sequence=128, experts=4
    ),
}
ROWS = 16
MICROBATCHES = 8


def model_of(workload):
    torch.manual_seed(0)
    return Transformer(SHAPES[workload])


def batch_of(workload, rows=ROWS):
    shape = SHAPES[workload]
    generator = torch.Generator().manual_seed(1)
    text = torch.randint(shape.vocabulary, (rows, shape.sequence + 1), generator=generator)
    return {"tokens": text[:, :-1].contiguous(), "targets": text[:, 1:].contiguous()}


def optimizer_of(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
