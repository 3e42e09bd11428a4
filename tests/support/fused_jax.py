"""JAX models whose kernels come from cuDNN and from Triton, each beside a twin in plain XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas
from jax.experimental.pallas import triton

import piper


def model_and_batch():
    random = np.random.default_rng(0)
    weights = random.normal(size=(3, 128, 128)).astype(np.float32) / 128**0.5
    batch = random.normal(size=(4, 128, 128)).astype(np.float32)
    return dict(zip("qkv", map(jnp.asarray, weights), strict=True)), batch


def attention_loss(model, x, implementation, hides=None):
    """A row's first document ends at its last large feature. Padding or another document follows."""
    positions = jnp.arange(x.shape[1])
    lengths = 1 + jnp.max(jnp.where(x[..., 0] > 1, positions, 0), axis=1).astype(jnp.int32)
    is_first = positions < lengths[:, None]
    options = {
        None: {},
        "padding": {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths},
        "other documents": {"mask": (is_first[:, :, None] == is_first[:, None])[:, None]},
    }[hides]
    with piper.annotate("LAYER"):
        q, k, v = ((x @ model[name]).reshape(*x.shape[:2], 2, 64) for name in "qkv")
        narrow = (each.astype(jnp.bfloat16) for each in (q, k, v))
        mixed = jax.nn.dot_product_attention(
            *narrow, is_causal=True, implementation=implementation, **options
        )
    return jnp.mean(mixed.astype(jnp.float32) ** 2)


def _double_block(block, doubled):
    doubled[...] = 2 * block[...]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _doubled(x, interpret):
    rows = pallas.BlockSpec((1, *x.shape[1:]), lambda row: (row, 0, 0))
    return pallas.pallas_call(
        _double_block,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=len(x),
        in_specs=[rows],
        out_specs=rows,
        interpret=interpret,
        compiler_params=triton.CompilerParams(),
    )(x)


_doubled.defvjp(
    lambda x, interpret: (_doubled(x, interpret), None),
    lambda interpret, _, cotangent: (_doubled(cotangent, interpret),),
)


def triton_loss(model, x, interpret):
    with piper.annotate("LAYER"):
        return jnp.mean(_doubled(x @ model["q"] @ model["k"] @ model["v"], interpret) ** 2)


def _both(loss, **options):
    return [functools.partial(loss, implementation=each, **options) for each in ("cudnn", "xla")]


LOSSES = {
    "cuDNN attention": _both(attention_loss),
    "cuDNN attention, padded": _both(attention_loss, hides="padding"),
    "cuDNN attention, packed": _both(attention_loss, hides="other documents"),
    "Triton": (
        functools.partial(triton_loss, interpret=False),
        functools.partial(triton_loss, interpret=True),
    ),
}
"""The loss for a GPU, and its twin for any device."""
