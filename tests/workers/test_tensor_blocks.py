"""Cuts pass through unusual blocks, or leave them whole with a warning. Either way the numbers hold."""

import functools
import warnings

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import piper
from piper import recipe, shard_tensor, where
from piper.graph import ir_of
from support import jax_models, plain
from support.sequences import jax_case, torch_case

pytestmark = pytest.mark.slow

D, HEADS, HEAD = 16, 8, 4
INNER = HEADS * HEAD
MLP = {"up": (D, INNER), "down": (INNER, D)}
HEADED = {"q": (D, INNER), "down": (INNER, D)}


def heads(x):
    return x.unflatten(-1, (-1, HEAD)).transpose(1, 2)


def attend(q, k, v, w):
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2) @ w["down"]


def separate(w, x):
    return attend(*(heads(x @ w[name]) for name in "qkv"), w)


def fused_multi_query(w, x):
    return attend(*map(heads, (x @ w["qkv"]).split([INNER, HEAD, HEAD], -1)), w)


def fused_by_heads(w, x):
    return attend(*heads(x @ w["qkv"]).split([HEADS, 1, 1], 1), w)


def sliced_by_heads(w, x):
    fused = (x @ w["qkv"]).unflatten(-1, (-1, HEAD))
    parts = fused[:, :, :-2], fused[:, :, -2:-1], fused[:, :, -1:]
    return attend(*(part.transpose(1, 2) for part in parts), w)


def nested_sections(w, x):
    q, kv = (x @ w["qkv"]).split([INNER, 2 * INNER], -1)
    return attend(*map(heads, (q, *kv.chunk(2, -1))), w)


def einsum_with_ellipsis(w, x):
    q, k, v = torch.einsum("...d,dcnh->...cnh", x, w["qkv"]).transpose(1, 3).unbind(2)
    return attend(q, k, v, w)


def torchs_attention(w, x):
    """It sets queries, keys and values apart on an axis of 3, and reshapes that before it selects."""
    x, weights = x.transpose(0, 1), (w["qkv"], None, None, None, False, 0.0, w["down"], None)
    return F.multi_head_attention_forward(x, x, x, D, 4, *weights, need_weights=False)[0].transpose(
        0, 1
    )


def joined_biases(w, x):
    """As in BEiT, whose keys have none."""
    of_queries, of_values = w["bias"].chunk(2)
    bias = torch.cat([of_queries, torch.zeros_like(of_values), of_values])
    return attend(*map(heads, F.linear(x, w["qkv"], bias).chunk(3, -1)), w)


def normed(norm):
    def block(w, x):
        q, k = (norm(x @ w[name], w["scale"]) for name in "qk")
        return attend(heads(q), heads(k), heads(x @ w["v"]), w)

    return block


def between(function):
    return lambda w, x: function(x @ w["up"]) @ w["down"]


def written_in_place(hidden):
    by_head = hidden.unflatten(-1, (HEADS, HEAD)).clone()
    by_head[:, 1, :, :2] = by_head[:, 0, :, 2:] * 2
    result = by_head.new_zeros(*by_head.shape)
    result[..., 1:] += by_head[..., :-1]
    return result.flatten(2)


def depthwise(w, x):
    hidden = F.conv1d((x @ w["up"]).mT, w["kernel"], w["scale"], padding=1, groups=INNER)
    return hidden.mT.tanh() @ w["down"]


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].cos().clamp(-0.5, 0.5)


def along_other_axes(hidden):
    by_head = hidden.unflatten(-1, (HEADS, HEAD))
    by_head = F.pad(by_head.cumsum(1).flip(-1), (1, 0))[..., :-1] - by_head.max(-1, True).values
    return by_head.sort(-1).values.view_as(hidden)


def over_std_after_padding(x, scale):
    """The first token is all zeros, where a square root has no gradient but torch's `std` has one."""
    x = x * (torch.arange(x.shape[1]) > 0)[:, None]
    return x / (x.std(-1, keepdim=True) + 1) * scale


QKV = HEADED | {"k": (D, INNER), "v": (D, INNER), "scale": (INNER,)}
ONE_KEY = {"qkv": (D, INNER + 2 * HEAD), "down": (INNER, D)}
TORCH_BLOCKS = {
    "fused multi-query": (fused_multi_query, ONE_KEY),
    "fused multi-query, by heads": (fused_by_heads, ONE_KEY),
    "fused multi-query, sliced": (sliced_by_heads, ONE_KEY),
    "nested sections": (nested_sections, ONE_KEY | {"qkv": (D, 3 * INNER)}),
    "einsum": (einsum_with_ellipsis, ONE_KEY | {"qkv": (D, 3, HEADS, HEAD)}),
    "LayerNorm across heads": (normed(lambda x, s: F.layer_norm(x, [INNER], s, s)), QKV),
    "RMSNorm across heads": (normed(lambda x, s: F.rms_norm(x, [INNER], s)), QKV),
    "normalize across heads": (normed(lambda x, s: F.normalize(x, dim=-1) * s), QKV),
    "std across heads": (normed(lambda x, s: x / x.std(-1, keepdim=True) * s), QKV),
    "std of padding": (normed(over_std_after_padding), QKV),
    "interleaved gates": (
        between(lambda h: h[..., ::2] * h[..., 1::2]),
        MLP | {"up": (D, 2 * INNER)},
    ),
    "glu": (between(F.glu), MLP | {"up": (D, 2 * INNER)}),
    "narrow": (
        between(lambda h: h.narrow(-1, 0, INNER) * h.narrow(2, -INNER, INNER).narrow(1, 1, 1)),
        MLP | {"up": (D, 2 * INNER)},
    ),
    "tensor_split": (
        between(lambda h: torch.addcmul(*h.tensor_split([INNER, -INNER], -1))),
        MLP | {"up": (D, 3 * INNER)},
    ),
    "joined biases": (joined_biases, ONE_KEY | {"qkv": (3 * INNER, D), "bias": (2 * INNER,)}),
    "nn.MultiheadAttention": (torchs_attention, {"qkv": (3 * D, D), "down": (D, D)}),
    "joined": (between(lambda h: torch.cat([h.sin(), h], -1)), MLP | {"up": (D, INNER // 2)}),
    "repeated": (between(lambda h: h.repeat(1, 1, 2).sin()), MLP | {"up": (D, INNER // 2)}),
    "in place": (between(written_in_place), MLP),
    "other axes": (between(along_other_axes), MLP),
    "autograd.Function": (between(Clipped.apply), MLP),
    "depthwise": (depthwise, MLP | {"kernel": (INNER, 1, 3), "scale": (INNER,)}),
}


def in_torch(block, shapes, penalty=lambda w: 0):
    """A residual block, and then a head."""
    shapes = shapes | {"head": (D, 8)}
    model = nn.ParameterDict({name: torch.randn(*shape) / 3 for name, shape in shapes.items()})

    def loss(w, batch):
        extra = penalty(w)
        with piper.annotate("LAYER"):
            x = F.layer_norm(batch["x"] + block(w, batch["x"]), [D])
        return F.cross_entropy((x @ w["head"]).mT, batch["y"]) + extra + penalty(w)

    return torch_case(loss, model, [batch(), batch()])


def batch():
    return {"x": torch.randn(4, 4, D, dtype=torch.float64), "y": torch.randint(8, (4, 4))}


def in_jax(block, shapes, penalty=lambda w: 0):
    shapes = shapes | {"head": (D, 8)}
    model = {name: jax_models.normal(at, *shapes[name]) / 2 for at, name in enumerate(shapes)}

    def loss(w, batch):
        extra = penalty(w)
        with piper.annotate("LAYER"):
            x = jax.nn.standardize(batch["x"] + block(w, batch["x"]))
        losses = optax.softmax_cross_entropy_with_integer_labels(x @ w["head"], batch["y"])
        return losses.mean() + extra + penalty(w)

    return jax_case(loss, model, [batch(), batch()])


def assert_cuts(pool, case, strategy, whole=()):
    """It trains with no warning, and cuts every matrix but these."""
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = ir_of(strategy(case.graph)).model
    matrices = {name for name, weight in model.weights.items() if len(weight.array.shape) > 1}
    assert matrices - model.cuts.weights.keys() == matrices & {"kernel", *whole}
    case.assert_trains(pool, strategy)


TP2 = recipe(tp=2, microbatches=2)


@pytest.mark.parametrize("name", TORCH_BLOCKS)
def test_a_cut_passes_in_torch(pool, name):
    assert_cuts(pool, in_torch(*TORCH_BLOCKS[name]), TP2)


@pytest.mark.parametrize(
    "penalty",
    [
        lambda w: F.linear(w["up"], w["scale"]).square().mean(),
        lambda w: F.linear(w["scale"], w["scale"]),
        lambda w: w["up"].square().mean().sum(-1),
    ],
    ids=["linear with a vector", "linear of two vectors", "along the axis of a scalar"],
)
def test_operators_on_fewer_axes_than_usual(pool, penalty):
    assert_cuts(pool, in_torch(between(torch.tanh), MLP | {"scale": (INNER,)}, penalty), TP2)


def attend_in_jax(q, k, v, w):
    k, v = (jnp.repeat(each, HEADS // each.shape[2], 2) for each in (k, v))
    scores = jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", q, k))
    return jnp.einsum("bnts,bsnh,nhd->btd", scores, v, w["down"], optimize=[(0, 1), (0, 1)])


def gemma_attention(w, x):
    k, v = jnp.einsum("bsd,ckdh->cbskh", x, w["kv"])
    return attend_in_jax(jnp.einsum("btd,ndh->btnh", x, w["q"]), k, v, w)


def gemma_mlp(w, x):
    gate = jnp.einsum("...f,nhf->...nh", x, w["up"])
    return (jax.nn.gelu(gate[..., 0, :]) * gate[..., 1, :]) @ w["down"]


def stacked_qkv(w, x):
    return attend_in_jax(*jnp.unstack(jnp.einsum("btd,dcnh->btcnh", x, w["qkv"]), axis=2), w)


def flat_qkv(w, x):
    fused = (x @ w["qkv"]).reshape(*x.shape[:2], 3, HEADS, HEAD)
    return attend_in_jax(fused[:, :, 0], fused[:, :, 1], fused[:, :, 2], w)


def multi_query_in_jax(w, x):
    fused = (x @ w["qkv"]).reshape(*x.shape[:2], -1, HEAD)
    return attend_in_jax(*jnp.split(fused, [HEADS, HEADS + 1], 2), w)


def normed_in_jax(w, x):
    q, k = (jax.nn.standardize(jnp.einsum("btd,ndh->btnh", x, w[name]), (2, 3)) for name in "qk")
    return attend_in_jax(q, k, jnp.einsum("btd,ndh->btnh", x, w["v"]), w)


def depthwise_in_jax(w, x):
    options = {"dimension_numbers": ("NWC", "WIO", "NWC"), "feature_group_count": INNER}
    hidden = jax.lax.conv_general_dilated(x @ w["up"], w["kernel"], [1], "SAME", **options)
    return jnp.tanh(hidden) @ w["down"]


def other_axes_in_jax(hidden):
    by_head = jnp.cumsum(hidden, 1).reshape(*hidden.shape[:2], HEADS, HEAD)
    by_head = (
        jnp.pad(by_head[..., ::-1], [(0, 0)] * 3 + [(1, 0)])[..., :-1] - by_head.min(-1)[..., None]
    )
    return jnp.arctan(by_head).reshape(hidden.shape)


OUT, BY_HEAD = {"down": (HEADS, HEAD, D)}, (HEADS, D, HEAD)
JAX_BLOCKS = {
    "Gemma's attention": (gemma_attention, OUT | {"q": BY_HEAD, "kv": (2, 4, D, HEAD)}),
    "Gemma's MLP": (gemma_mlp, MLP | {"up": (2, INNER, D)}),
    "stacked": (stacked_qkv, OUT | {"qkv": (D, 3, HEADS, HEAD)}),
    "flat": (flat_qkv, OUT | {"qkv": (D, 3 * INNER)}),
    "fused multi-query": (multi_query_in_jax, OUT | {"qkv": (D, INNER + 2 * HEAD)}),
    "norm across heads": (normed_in_jax, OUT | dict.fromkeys("qkv", BY_HEAD)),
    "interleaved gates": TORCH_BLOCKS["interleaved gates"],
    "joined": (
        between(lambda h: jnp.concatenate([jnp.sin(h), h], -1)),
        MLP | {"up": (D, INNER // 2)},
    ),
    "repeated": (between(lambda h: jnp.sin(jnp.tile(h, 2))), MLP | {"up": (D, INNER // 2)}),
    "other axes": (between(other_axes_in_jax), MLP),
    "depthwise": (depthwise_in_jax, MLP | {"kernel": (3, 1, INNER)}),
}


@pytest.mark.parametrize("name", JAX_BLOCKS)
def test_a_cut_passes_in_jax(pool, x64, name):
    assert_cuts(pool, in_jax(*JAX_BLOCKS[name]), TP2)


@pytest.mark.parametrize(("key_heads", "ways"), [(1, 2), (2, 4)])
def test_fewer_heads_of_keys_than_devices_are_repeated(pool, x64, key_heads, ways):
    case = in_torch(separate, HEADED | dict.fromkeys("kv", (D, key_heads * HEAD)))
    assert_cuts(pool, case, recipe(tp=ways), whole="kv")
    case = in_jax(gemma_attention, OUT | {"q": BY_HEAD, "kv": (2, key_heads, D, HEAD)})
    assert_cuts(pool, case, recipe(tp=ways), whole=["kv"])


@pytest.mark.parametrize(
    "strategy",
    [
        recipe(tp=4),
        recipe(tp=2, dp=2, zero=3),
        recipe(tp=2, sequence_parallel=True),
        recipe(tp=2, cp=2),
        piper.chain(recipe(tp=2, schedule="zero_bubble"), piper.recompute(where())),
    ],
    ids=["tp4", "zero3", "sequence", "context", "recomputed"],
)
@pytest.mark.parametrize(
    "name", ["fused multi-query, by heads", "RMSNorm across heads", "in place"]
)
def test_with_other_strategies(pool, name, strategy):
    block, shapes = TORCH_BLOCKS[name]
    in_torch(block, shapes).assert_trains(pool, strategy)


def over_weights(term):
    return lambda w: 0.01 * sum(term(w[name]) for name in ("up", "down", "head"))


TORCH_PENALTIES = {
    "L2": over_weights(lambda p: p.square().sum()),
    "norms": over_weights(lambda p: p.norm() + p.norm(1, dim=0).mean() + torch.linalg.norm(p)),
    "largest": over_weights(lambda p: p.abs().max() + p.amax(0).sum()),
    "orthogonal": over_weights(lambda p: (p @ p.T - torch.eye(len(p))).square().mean()),
    "flattened": lambda w: torch.cat([p.flatten() for p in w.values()]).norm(3),
}
JAX_PENALTIES = {
    "L2": lambda w: 0.01 * optax.tree.norm(w),
    "largest": over_weights(lambda p: jnp.abs(p).max() + jnp.vdot(p, p)),
    "orthogonal": over_weights(lambda p: jnp.mean((p @ p.T - jnp.eye(len(p))) ** 2)),
}


@pytest.mark.parametrize("name", TORCH_PENALTIES)
def test_a_penalty_on_weights_in_torch(pool, name):
    assert_cuts(pool, in_torch(between(torch.tanh), MLP, TORCH_PENALTIES[name]), TP2)


@pytest.mark.parametrize("name", JAX_PENALTIES)
def test_a_penalty_on_weights_in_jax(pool, x64, name):
    assert_cuts(pool, in_jax(between(jnp.tanh), MLP, JAX_PENALTIES[name]), recipe(tp=2, dp=2))


def test_the_gradient_of_a_norm_is_zero_at_zero(pool):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4), nn.Linear(4, 8)).double()
    nn.init.zeros_(model[2].weight)

    def loss(model, x):
        return model(x).sin().mean() + model[2].weight.norm()

    plain.assert_trains_like_plain(pool, loss, model, [torch.randn(4, 4).double()], recipe(tp=2))


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize(
    ("width", "function", "problem"),
    [
        (INNER, lambda h: h.cumsum(-1), "cannot pass through cumsum at test_tensor_blocks"),
        (7, lambda h: h * h, "meets an axis of 7 .* does not divide among 2"),
    ],
    ids=["cumsum", "uneven"],
)
def test_a_block_stays_whole_with_a_warning_unless_it_is_named(
    pool, x64, framework, width, function, problem
):
    make = in_torch if framework == "torch" else in_jax
    case = make(between(function), {"up": (D, width), "down": (width, D)})
    with pytest.warns(UserWarning, match=f"keeps all of .*up. The cut of up {problem}"):
        case.assert_trains(pool, TP2)
    with pytest.raises(piper.errors.StrategyError, match=f"The cut of up {problem}"):
        shard_tensor(where(), 2, columns="up", rows="down")(case.graph)


@pytest.mark.parametrize("name", ["Gemma's attention", "Gemma's MLP", "stacked"])
def test_the_axis_of_a_named_weight_is_found(x64, name):
    block, shapes = JAX_BLOCKS[name]
    graph, named = in_jax(block, shapes).graph, functools.partial(shard_tensor, where("LAYER"), 2)
    by_name = named(columns=[*shapes.keys() - {"down"}], rows="down")(graph)
    assert ir_of(by_name).model.cuts.weights == ir_of(named()(graph)).model.cuts.weights


def test_a_head_stays_whole_if_a_gradient_passes_through_its_maximum(pool):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 8)).double()
    batches = [torch.randn(4, 4).double()]
    with pytest.warns(UserWarning, match="keeps all of 3.weight.*amax .* has a gradient"):
        plain.assert_trains_like_plain(
            pool, lambda model, x: model(x).amax(-1).mean(), model, batches, recipe(tp=2)
        )
