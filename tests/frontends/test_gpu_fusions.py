"""What a GPU fuses equals what the model wrote, and near misses are left as they are."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import piper
from piper.frontends.util.arrays import dtype_of
from piper.graph import ir_of
from support.plain import relative, sgd

CPU = torch.device("cpu")


class Weights(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(8, 8, dtype=dtype) / 3)
        self.scale = nn.Parameter(torch.randn(8, dtype=dtype))


def fused(function, dtype=torch.float64, tolerance=1e-12, **options):
    """The kinds of fusion in `function(x, weights)`, once they are seen to change no result."""
    model = Weights(dtype)

    def loss(model, x):
        return function(x @ model.matrix, model).sin().sum()

    x = torch.randn(2, 4, 3, 8, dtype=dtype)
    graph = piper.capture(loss, model, x, optimizer=sgd(model), **options)
    [code] = [region.kernels for region in ir_of(graph).trace.regions]
    given = [torch.randn(a.shape, dtype=dtype_of(a)) / 2 for a in (*code.given, code.outputs[0][1])]
    with torch.no_grad():
        results = code._joint(CPU, as_on_gpu=True)(*given), code._joint(CPU)(*given)
    for got, wanted in zip(*results, strict=True):
        assert relative(got, wanted) <= tolerance
    payloads = (payload for payload, _ in code.fusions.on_gpu.values())
    return sorted(getattr(payload, "target", type(payload).__name__) for payload in payloads)


def mean_square(x, axis=-1):
    return x.pow(2).mean(axis, keepdim=True)


def llama_norm(x, weights):
    wide = x.float()
    return weights.scale * (wide * torch.rsqrt(mean_square(wide) + 0.1)).to(x.dtype)


@pytest.mark.parametrize(
    ("norm", "count"),
    [
        (lambda x, w: x * (mean_square(x) + 0.1).rsqrt() * w.scale, 2),
        (lambda x, w: x / ((x * x).mean(3, True) + 1).sqrt(), 1),
        (lambda x, w: (x.square().mean(-1, True) + 0.1) ** -0.5 * x * (1 + w.scale), 1),
        (lambda x, w: x * (mean_square(x, 2) + 0.1).rsqrt(), 0),
        (lambda x, w: x * (mean_square(x.detach()) + 0.1).rsqrt(), 0),
        (lambda x, w: x * (torch.no_grad()(mean_square)(x) + 0.1).rsqrt(), 0),
        (lambda x, w: x * (mean_square(x + 1) + 0.1).rsqrt(), 0),
        (lambda x, w: x * mean_square(x).add(0.1, alpha=2).rsqrt(), 0),
        (lambda x, w: x * (x.pow(4).mean(-1, True) + 0.1).rsqrt(), 0),
    ],
)
def test_norms(norm, count):
    """One with a weight is found both without it and with it."""
    assert fused(norm) == ["aten.rms_norm.default"] * count


@pytest.mark.parametrize(
    ("dtype", "tolerance", "options"),
    [
        (torch.float32, 1e-5, {}),
        (torch.bfloat16, 3e-2, {}),
        (torch.float32, 3e-2, {"compute_dtype": "bfloat16"}),
    ],
)
def test_the_norm_of_llama(dtype, tolerance, options):
    assert fused(llama_norm, dtype, tolerance, **options) == ["aten.rms_norm.default"] * 2


def tables(x, width):
    angles = torch.arange(x.shape[-2] * width, dtype=x.dtype).view(-1, width)
    return angles.cos(), angles.sin()


def as_sum(x, weights, cut=4, sign=torch.neg, scale=1):
    x = x.transpose(1, 2)
    cos, sin = tables(x, 8)
    return x * (cos * scale) + torch.cat([sign(x[..., cut:]), x[..., :cut]], -1) * sin


def as_halves(x, weights, swap=False):
    (first, second), (cos, sin) = x.chunk(2, -1), tables(x, 4)
    other = second * sin + first * cos if swap else second * cos + first * sin
    return torch.cat([first * cos - second * sin, other], -1)


@pytest.mark.parametrize(
    ("rotate", "is_fused"),
    [
        (as_sum, True),
        (as_halves, True),
        (lambda x, w: as_sum(x, w, scale=w.scale), True),
        (lambda x, w: as_sum(x, w, cut=3), False),
        (lambda x, w: as_sum(x, w, sign=torch.abs), False),
        (lambda x, w: as_halves(x, w, swap=True), False),
    ],
)
def test_rotations(rotate, is_fused):
    assert fused(rotate) == ["Rotation"] * is_fused


def test_a_rotation_that_attention_does_not_take_can_be_viewed_as_the_model_does():
    def rotate(x, weights):
        return as_halves(x.transpose(1, 2), weights).view_as(x)

    assert fused(rotate) == ["Rotation"]


def attend(repeat, **options):
    def attention(x, weights):
        key, value = repeat(x[:, :2] * weights.scale), repeat(x[:, 2:])
        return functional.scaled_dot_product_attention(x, key, value, is_causal=True, **options)

    return attention


@pytest.mark.parametrize(
    ("attention", "is_fused"),
    [
        (attend(lambda x: x[:, :, None].expand(2, 2, 2, 3, 8).reshape(2, 4, 3, 8)), True),
        (attend(lambda x: x.repeat_interleave(2, 1)), True),
        (attend(lambda x: x, enable_gqa=True), True),
        (attend(lambda x: x[:, None].expand(2, 2, 2, 3, 8).reshape(2, 4, 3, 8)), False),
    ],
)
def test_grouped_attention(attention, is_fused):
    assert fused(attention) == ["GroupedAttention"] * is_fused
    assert fused(attention, torch.bfloat16, 3e-2) == ["GroupedAttention"] * is_fused


def test_a_gate_is_computed_again_by_the_first_half_of_the_backward_pass():
    model = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(4))

    def loss(model, x):
        x = model[0](x)
        with piper.annotate("MLP"):
            x = model[3](functional.silu(model[1](x)) * model[2](x))
        return x.sum()

    graph = piper.capture(loss, model, torch.randn(16, 8), optimizer=sgd(model))
    on_cpu = ir_of(graph).trace.regions[1].kernels.footprint.listing
    on_gpu, each = on_cpu.on_gpu, 16 * 8 * 4
    assert [ops.nbytes(ops.kept("F")) for ops in (on_cpu, on_gpu)] == [5 * each, 3 * each]
    assert on_gpu.nbytes(on_gpu.kept("BI")) == on_cpu.nbytes(on_cpu.kept("BI"))
