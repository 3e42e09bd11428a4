"""Tiny JAX models in the styles of public code.

Each function in `STYLES` returns (loss, model, batch, tags). A model has two layers or more that get the
tag LAYER, a batch has four rows, and all heads and widths divide by 2. Weights are float64 if 64-bit
types are on. Every model is a pytree of floats, so `jax.value_and_grad(loss)` is its plain run.
"""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import piper

ROWS, TOKENS, VOCABULARY = 4, 6, 32
WIDTH, HEADS, HEAD, HIDDEN, LAYERS, EXPERTS = 16, 4, 8, 24, 2, 4


def text(seed=0, rows=ROWS):
    ids = np.random.default_rng(seed).integers(VOCABULARY, size=(rows, TOKENS + 1), dtype=np.int32)
    return {"tokens": jnp.asarray(ids[:, :-1]), "targets": jnp.asarray(ids[:, 1:])}


def named(tree):
    """The arrays of a model or of its gradients, under names that are the same for both."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.array(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _drawn(shapes):
    """A tree of shapes filled with numbers. None is zero or one, which could hide a wrong gradient."""
    generator = np.random.default_rng(0)
    return jax.tree.map(
        lambda like: jnp.asarray(generator.normal(size=like.shape) / 4, float), shapes
    )


def _shape(*sizes):
    return jax.ShapeDtypeStruct(sizes, jnp.result_type(float))


def _variables(module, *inputs):
    return _drawn(jax.eval_shape(module.init, jax.random.key(0), *inputs))


def _cross_entropy(logits, targets):
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def _language_model(module):
    def loss(variables, batch):
        return _cross_entropy(module.apply(variables, batch["tokens"]), batch["targets"])

    return loss, _variables(module, text()["tokens"]), text()


def _rms_norm(x, scale):
    return x * jax.lax.rsqrt(jnp.mean(jnp.square(x), -1, keepdims=True) + 1e-6) * (1 + scale)


def _rotated(x):
    """Rotary embeddings for `[batch, tokens, heads, head]`."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] / 100 ** (jnp.arange(half) / half)
    first, second = jnp.split(x, 2, axis=-1)
    sin, cos = jnp.sin(angles), jnp.cos(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _causal_softmax(scores):
    visible = jnp.tril(jnp.ones(scores.shape[-2:], bool))
    return jax.nn.softmax(jnp.where(visible, scores, -1e30), axis=-1)


def _attend(q, k, v):
    """Causal attention for `[batch, tokens, heads, head]`."""
    scores = jnp.einsum("btnh,bsnh->bnts", q, k) * q.shape[-1] ** -0.5
    return jnp.einsum("bnts,bsnh->btnh", _causal_softmax(scores), v)


class Einsum(nn.Module):
    shape: tuple

    @nn.compact
    def __call__(self, equation, x):
        return jnp.einsum(equation, x, self.param("w", nn.initializers.normal(), self.shape))


class GemmaNorm(nn.Module):
    @nn.compact
    def __call__(self, x):
        return _rms_norm(x, self.param("scale", nn.initializers.zeros, x.shape[-1:]))


class GemmaBlock(nn.Module):
    key_heads: int

    @nn.compact
    def __call__(self, x):
        normed = GemmaNorm(name="pre_attention_norm")(x)
        q = Einsum((HEADS, WIDTH, HEAD), name="q_einsum")("BTD,NDH->BTNH", normed)
        k, v = Einsum((2, self.key_heads, WIDTH, HEAD), name="kv_einsum")("BSD,CKDH->CBSKH", normed)
        groups = (_rotated(q) * HEAD**-0.5).reshape(*q.shape[:2], self.key_heads, -1, HEAD)
        scores = jnp.tanh(jnp.einsum("BTKGH,BSKH->BKGTS", groups, _rotated(k)) / 50) * 50
        mixed = jnp.einsum("BKGTS,BSKH->BTKGH", _causal_softmax(scores), v).reshape(q.shape)
        x = x + Einsum((HEADS, HEAD, WIDTH), name="attn_vec_einsum")("BTNH,NHD->BTD", mixed)

        normed = GemmaNorm(name="pre_ffw_norm")(x)
        gate = Einsum((2, HIDDEN, WIDTH), name="gating_einsum")("...F,NHF->...NH", normed)
        hidden = nn.gelu(gate[..., 0, :]) * gate[..., 1, :]
        return x + Einsum((HIDDEN, WIDTH), name="linear")("...H,HF->...F", hidden)


class Gemma(nn.Module):
    key_heads: int

    @nn.compact
    def __call__(self, tokens):
        table = self.param("input_embedding", nn.initializers.normal(), (VOCABULARY, WIDTH))
        x = table[(tokens,)] * WIDTH**0.5
        for layer in range(LAYERS):
            x = GemmaBlock(self.key_heads, name=f"layer_{layer}")(x)
        return jnp.dot(GemmaNorm(name="final_norm")(x), table.T)


def gemma(key_heads=1):
    """Linen with fused einsums and a tied head. One head of keys makes it multi-query attention."""
    return *_language_model(Gemma(key_heads)), {"LAYER": "layer_*"}


class LogicalDense(nn.Module):
    """Contracts the last `inputs` axes with a kernel whose axes have logical names."""

    features: tuple
    names: tuple
    inputs: int = 1

    @nn.compact
    def __call__(self, x):
        initialiser = nn.with_logical_partitioning(nn.initializers.normal(), self.names)
        kernel = self.param("kernel", initialiser, (*x.shape[-self.inputs :], *self.features))
        summed = tuple(range(x.ndim - self.inputs, x.ndim)), tuple(range(self.inputs))
        return jax.lax.dot_general(x, kernel, (summed, ((), ())))


class MaxTextLayer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = nn.with_logical_constraint(x, ("batch", "length", "embed"))
        fused = LogicalDense((3, HEADS, HEAD), ("embed", "qkv", "heads", "kv"), name="qkv_proj")
        qkv = jax.ad_checkpoint.checkpoint_name(fused(GemmaNorm()(x)), "qkv_proj")
        q, k, v = (
            nn.with_logical_constraint(qkv[:, :, part, ...], ("batch", "length", "heads", "kv"))
            for part in range(3)
        )
        out = LogicalDense((WIDTH,), ("heads", "kv", "embed"), inputs=2, name="out")
        x = x + out(_attend(_rotated(q), _rotated(k), v))

        wi = LogicalDense((2, HIDDEN), ("embed", "activations", "mlp"), name="wi")(GemmaNorm()(x))
        hidden = nn.silu(wi[:, :, 0, ...]) * wi[:, :, 1, ...]
        hidden = nn.with_logical_constraint(hidden, ("batch", "length", "mlp"))
        return x + LogicalDense((WIDTH,), ("mlp", "embed"), name="wo")(hidden), None


class MaxText(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        initialiser = nn.with_logical_partitioning(nn.initializers.normal(), ("vocab", "embed"))
        x = nn.Embed(VOCABULARY, WIDTH, dtype=float, embedding_init=initialiser)(tokens)
        policy = jax.checkpoint_policies.save_only_these_names("qkv_proj")
        layers = nn.scan(
            nn.remat(MaxTextLayer, prevent_cse=False, policy=policy),
            variable_axes={"params": 1},
            split_rngs={"params": True},
            length=LAYERS,
            metadata_params={nn.PARTITION_NAME: "layers"},
        )
        x, _ = layers(name="layers")(x, None)
        return LogicalDense((VOCABULARY,), ("embed", "vocab"), name="logits_dense")(GemmaNorm()(x))


def maxtext():
    """Linen with logical partitioning, fused projections, and a scan over remat that stacks on axis 1."""
    return *_language_model(MaxText()), {"LAYER": "layers"}


def sparse_mlp(w, x, choices=2):
    """Gated experts on the tokens `[batch, tokens, width]`, which are sorted for `ragged_dot`."""
    scores, chosen = jax.lax.top_k(x @ w["gate"], choices)
    gates = jax.nn.softmax(scores, axis=-1)
    order = jnp.argsort(chosen.ravel())
    rows = jnp.take(x.reshape(-1, x.shape[-1]), order // choices, axis=0)
    sizes = jnp.bincount(chosen.ravel(), length=len(w["wo"])).astype(jnp.int32)
    hidden = nn.silu(jax.lax.ragged_dot(rows, w["wi_0"], sizes))
    hidden *= jax.lax.ragged_dot(rows, w["wi_1"], sizes)
    answers = jnp.take(jax.lax.ragged_dot(hidden, w["wo"], sizes), jnp.argsort(order), axis=0)
    answers = answers.reshape(-1, choices, x.shape[-1])
    return jnp.einsum("BKE,BK->BE", answers, gates.reshape(-1, choices)).reshape(x.shape)


def ragged_moe():
    """A plain pytree whose MLPs are experts under `ragged_dot`, with no tag on them."""

    def loss(model, batch):
        x = model["embedding"][batch["tokens"]]
        for w in model["layers"]:
            with piper.annotate("LAYER"):
                normed = _rms_norm(x, w["attention_norm"])
                q, k, v = (jnp.einsum("btd,dnh->btnh", normed, w[name]) for name in "qkv")
                x = x + jnp.einsum("btnh,nhd->btd", _attend(q, k, v), w["out"])
                x = x + sparse_mlp(w["moe"], _rms_norm(x, w["moe_norm"]))
        return _cross_entropy(x @ model["head"], batch["targets"])

    layer = {
        **dict.fromkeys("qkv", _shape(WIDTH, HEADS, HEAD)),
        **dict.fromkeys(("attention_norm", "moe_norm"), _shape(WIDTH)),
        "out": _shape(HEADS, HEAD, WIDTH),
        "moe": {
            **dict.fromkeys(("wi_0", "wi_1"), _shape(EXPERTS, WIDTH, HIDDEN)),
            "wo": _shape(EXPERTS, HIDDEN, WIDTH),
            "gate": _shape(WIDTH, EXPERTS),
        },
    }
    ends = {"embedding": _shape(VOCABULARY, WIDTH), "head": _shape(WIDTH, VOCABULARY)}
    return loss, _drawn(ends | {"layers": [layer] * LAYERS}), text(), {}


def _partitioned(*names):
    return nnx.with_partitioning(nnx.initializers.normal(), names, eager_sharding=False)


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        def linear(inputs, outputs, *names, bias=False):
            initialiser = _partitioned(*names)
            return nnx.Linear(inputs, outputs, use_bias=bias, kernel_init=initialiser, rngs=rngs)

        self.attention_norm, self.mlp_norm = (nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.q, self.k, self.v = (linear(WIDTH, HEADS * HEAD, None, "model") for _ in range(3))
        self.out = linear(HEADS * HEAD, WIDTH, "model", None)
        self.up = linear(WIDTH, HIDDEN, None, "model", bias=True)
        self.down = linear(HIDDEN, WIDTH, "model", None, bias=True)

    def __call__(self, x):
        normed = self.attention_norm(x)
        q, k, v = (
            each(normed).reshape(*x.shape[:2], HEADS, HEAD) for each in (self.q, self.k, self.v)
        )
        x = x + self.out(_attend(q, k, v).reshape(*x.shape[:2], -1))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class NnxTransformer(nnx.Module):
    def __init__(self, rngs):
        initialiser = _partitioned("model", None)
        self.embed = nnx.Embed(
            VOCABULARY, WIDTH, dtype=float, embedding_init=initialiser, rngs=rngs
        )
        self.layers = nnx.List([NnxBlock(rngs) for _ in range(LAYERS)])
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.embed.attend(self.norm(x))


def nnx_transformer():
    """An NNX module whose variables carry sharding metadata."""

    def loss(model, batch):
        return _cross_entropy(model(batch["tokens"]), batch["targets"])

    model = _drawn(nnx.eval_shape(lambda: NnxTransformer(nnx.Rngs(0))))
    return loss, model, text(), {"LAYER": "layers.*"}


class EquinoxBlock(eqx.Module):
    norms: list
    qkv: list
    out: eqx.nn.Linear
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, key):
        linear = functools.partial(eqx.nn.Linear, key=key)
        self.norms = [eqx.nn.LayerNorm(WIDTH) for _ in range(2)]
        self.qkv = [linear(WIDTH, HEADS * HEAD, use_bias=False) for _ in range(3)]
        self.out = linear(HEADS * HEAD, WIDTH)
        self.up, self.down = linear(WIDTH, HIDDEN), linear(HIDDEN, WIDTH)

    def __call__(self, x):
        normed = jax.vmap(self.norms[0])(x)
        q, k, v = (jax.vmap(each)(normed).reshape(len(x), HEADS, HEAD) for each in self.qkv)
        causal = jnp.tril(jnp.ones((len(x), len(x)), bool))

        def head(q, k, v):
            return jax.nn.softmax(jnp.where(causal, q @ k.T / HEAD**0.5, -1e30)) @ v

        mixed = jax.vmap(head, in_axes=1, out_axes=1)(q, k, v)
        x = x + jax.vmap(self.out)(mixed.reshape(len(x), -1))
        return x + jax.vmap(lambda row: self.down(jax.nn.gelu(self.up(self.norms[1](row)))))(x)


class EquinoxTransformer(eqx.Module):
    embedding: eqx.nn.Embedding
    blocks: list
    head: eqx.nn.Linear

    def __init__(self, key):
        self.embedding = eqx.nn.Embedding(VOCABULARY, WIDTH, key=key)
        self.blocks = [EquinoxBlock(key) for _ in range(LAYERS)]
        self.head = eqx.nn.Linear(WIDTH, VOCABULARY, key=key)

    def __call__(self, tokens):
        x = jax.vmap(self.embedding)(tokens)
        for block in self.blocks:
            x = block(x)
        return jax.vmap(self.head)(x)


def equinox():
    """An Equinox model, written for one sequence and mapped over the batch, the tokens and the heads."""

    def loss(model, batch):
        return _cross_entropy(jax.vmap(model)(batch["tokens"]), batch["targets"])

    model = _drawn(eqx.filter_eval_shape(EquinoxTransformer, jax.random.key(0)))
    return loss, model, text(), {"LAYER": "blocks.*"}


class EncoderBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        # Without biases: that of the keys has no gradient but for rounding.
        attention = nn.MultiHeadDotProductAttention(
            HEADS, qkv_features=HEADS * HEAD, use_bias=False
        )
        x = x + attention(nn.LayerNorm()(x))
        hidden = nn.gelu(nn.Dense(HIDDEN)(nn.LayerNorm()(x)))
        return x + nn.Dense(WIDTH)(hidden)


class VisionTransformer(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Conv(WIDTH, (4, 4), strides=(4, 4), padding="VALID", name="embedding")(images)
        x = x.reshape(len(x), -1, WIDTH)
        token = self.param("cls", nn.initializers.zeros, (1, 1, WIDTH))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1)
        x = x + self.param("pos_embedding", nn.initializers.normal(), (1, *x.shape[1:]))
        for layer in range(LAYERS):
            x = EncoderBlock(name=f"encoderblock_{layer}")(x)
        return nn.Dense(10, name="head")(nn.LayerNorm(name="encoder_norm")(x)[:, 0])


def vit():
    """A linen vision transformer with a class token, made of Flax's own layers."""
    module, images = VisionTransformer(), _drawn(_shape(ROWS, 8, 8, 3))

    def loss(variables, batch):
        return _cross_entropy(module.apply(variables, batch["images"]), batch["labels"])

    batch = {"images": images, "labels": jnp.arange(ROWS, dtype=jnp.int32)}
    return loss, _variables(module, images), batch, {"LAYER": "encoderblock_*"}


def nanogpt():
    """A plain pytree in GPT-2's layout, with one matrix for queries, keys and values, under a scan."""

    def norm(w, x):
        return jax.nn.standardize(x, epsilon=1e-5) * w["g"] + w["b"]

    def block(x, w):
        with piper.annotate("LAYER"):
            qkv = jnp.split(norm(w["ln_1"], x) @ w["c_attn"]["w"] + w["c_attn"]["b"], 3, axis=-1)
            mixed = _attend(*(each.reshape(*x.shape[:2], HEADS, -1) for each in qkv))
            x = x + mixed.reshape(x.shape) @ w["c_proj"]["w"] + w["c_proj"]["b"]
            hidden = jax.nn.gelu(norm(w["ln_2"], x) @ w["c_fc"]["w"] + w["c_fc"]["b"])
            return x + hidden @ w["c_out"]["w"] + w["c_out"]["b"], None

    def loss(model, batch):
        tokens = batch["tokens"]
        x = model["wte"][tokens] + model["wpe"][: tokens.shape[1]]
        x, _ = jax.lax.scan(block, x, model["blocks"])
        return _cross_entropy(norm(model["ln_f"], x) @ model["wte"].T, batch["targets"])

    def linear(inputs, outputs):
        return {"w": _shape(LAYERS, inputs, outputs), "b": _shape(LAYERS, outputs)}

    blocks = {
        **dict.fromkeys(("ln_1", "ln_2"), dict.fromkeys("gb", _shape(LAYERS, WIDTH))),
        "c_attn": linear(WIDTH, 3 * WIDTH),
        "c_proj": linear(WIDTH, WIDTH),
        "c_fc": linear(WIDTH, HIDDEN),
        "c_out": linear(HIDDEN, WIDTH),
    }
    tables = {"wte": _shape(VOCABULARY, WIDTH), "wpe": _shape(2 * TOKENS, WIDTH)}
    model = _drawn(tables | {"blocks": blocks, "ln_f": dict.fromkeys("gb", _shape(WIDTH))})
    return loss, model, text(), {}


STYLES = {
    "Gemma, multi-query (linen)": gemma,
    "Gemma, grouped queries (linen)": functools.partial(gemma, key_heads=2),
    "MaxText (linen)": maxtext,
    "ragged_dot MoE (pytree)": ragged_moe,
    "Transformer (NNX)": nnx_transformer,
    "Transformer (Equinox)": equinox,
    "ViT (linen)": vit,
    "nanoGPT (pytree)": nanogpt,
}
