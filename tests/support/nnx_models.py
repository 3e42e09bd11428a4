"""Tiny Flax NNX models with statistics, under NNX's transforms."""

import jax
import jax.numpy as jnp
from flax import nnx


def _nnx_step(block, x):
    return block(x)


def _nnx_scan(step):
    return nnx.scan(step, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)


NNX_TRANSFORMS = {
    "remat": nnx.remat(_nnx_step),
    "scan": _nnx_scan(_nnx_step),
    "scan over remat": _nnx_scan(nnx.remat(_nnx_step)),
}


class Normed(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 4, use_bias=False, param_dtype=float, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.8, param_dtype=float, rngs=rngs)
        self.norm.mean, self.norm.var = nnx.BatchStat(jnp.zeros(4)), nnx.BatchStat(jnp.ones(4))

    def __call__(self, x):
        return self.norm(jnp.tanh(self.linear(x)))


class Transformed(nnx.Module):
    def __init__(self, transform, stack):
        self.transform, self.stack = transform, stack

    def __call__(self, x):
        return NNX_TRANSFORMS[self.transform](self.stack, x)


def nnx_stack(transform):
    """Two layers with statistics under one of `NNX_TRANSFORMS`, or one layer if it is no scan."""
    blocks = [Normed(nnx.Rngs(seed)) for seed in range(2)]
    stack = jax.tree.map(lambda *rows: jnp.stack(rows), *blocks)
    return Transformed(transform, stack if "scan" in transform else blocks[0])
