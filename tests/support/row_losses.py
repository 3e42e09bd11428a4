"""Losses by what they do with the batch's rows, and the means to capture one in either framework.

Each takes `z`, the [rows, 3] output of a first layer, the batch `b` and a second layer's matrix `w`. `xp`
is `torch` or `jax.numpy`. In the batch, `x` is the input, `m` a mask, `y` labels with ignored ones, `i` an
index for each row, and `n` a number.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from jax import lax
from torch.nn import functional

import piper

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(size=(2, 3, 3))


def make_batch(rows=6):
    random = np.random.default_rng(rows)
    mask = (np.arange(3) < random.integers(1, 4, (rows, 1))) * 1.0
    mask[-1] = rows < 4  # a microbatch with nothing to count
    labels = np.where(np.arange(rows) % 3 == 1, -100, random.integers(3, size=rows))
    index = random.integers(3, size=rows)
    return {
        "x": random.normal(size=(rows, 3)),
        "m": mask,
        "y": labels,
        "i": index,
        "n": np.float64(7),
    }


class InTorch:
    xp = torch

    def __init__(self, loss, **options):
        self.model = torch.nn.ParameterList(torch.tensor(each) for each in WEIGHTS)
        self.loss = lambda w, b: loss(b["x"] @ w[0], b, w[1], torch)
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.0)
        self.graph = piper.capture(
            self.loss, self.model, make_batch(), optimizer=optimizer, **options
        )

    def plain(self, batch):
        """The loss, the first layer's gradient, and aux."""
        result = self.loss(self.model, {name: torch.tensor(each) for name, each in batch.items()})
        loss, aux = result if isinstance(result, tuple) else (result, None)
        return loss.item(), torch.autograd.grad(loss, self.model[0])[0], aux

    @staticmethod
    def first(gradients):
        return gradients["0"]


class InJax:
    xp = jnp

    def __init__(self, loss, **options):
        self.model = list(map(jnp.asarray, WEIGHTS))
        self.loss = lambda w, b: loss(b["x"] @ w[0], b, w[1], jnp)
        optimizer = optax.sgd(0.0)
        self.graph = piper.capture(
            self.loss, self.model, make_batch(), optimizer=optimizer, **options
        )

    def plain(self, batch):
        def with_aux(model):
            result = self.loss(model, jax.tree.map(jnp.asarray, batch))
            return result if isinstance(result, tuple) else (result, None)

        (loss, aux), gradients = jax.jit(jax.value_and_grad(with_aux, has_aux=True))(self.model)
        return float(loss), self.first(gradients), aux

    @staticmethod
    def first(gradients):
        return np.array(gradients[0])


def cases(both, in_torch=None, in_jax=None):
    """Each as (framework, loss), with its name."""
    tables = (InTorch, both | (in_torch or {})), (InJax, both | (in_jax or {}))
    return {
        f"{framework.xp.__name__}: {name}": (framework, loss)
        for framework, table in tables
        for name, loss in table.items()
    }


def masked(z, b):
    return z**2 * b["m"]


def of_rows(z):
    return [(z[i] ** 2).mean() for i in range(len(z))]


def joined_pairs(z, b, w, xp):
    both = xp.tanh(xp.concatenate([z, b["x"]]) @ w)
    return ((both[: len(z)] - both[len(z) :]) ** 2).mean()


def sorted_and_restored(z, b, w, xp):
    order = xp.argsort(b["i"])
    return (xp.tanh(z[order] @ w)[xp.argsort(order)] * b["x"]).mean()


def in_chunks(z, b, w, xp):
    flat, mask = z.reshape(-1), b["m"].reshape(-1)
    chunks = (slice(start, start + 4) for start in range(0, len(flat), 4))
    return sum((flat[each] ** 2 * mask[each]).sum() for each in chunks) / mask.sum()


def written_row_by_row(z, b, w, xp):
    out = torch.zeros_like(z)
    for i in range(len(z)):
        out[i] = z[i].tanh() @ w
    return out.square().mean()


def changed_through_views(z, b, w, xp):
    z = z.clone()
    z[:, 0] = 0
    z.view(-1)[::3].add_(1)
    z.t()[1].mul_(2)
    z[b["m"] == 0] = 0.5
    return z.square().mean()


def with_backward(backward, xp):
    """The identity, whose backward pass is `backward(cotangent)`."""
    if xp is jnp:
        function = jax.custom_vjp(lambda x: x)
        function.defvjp(lambda x: (x, None), lambda _, cotangent: (backward(cotangent),))
        return function

    methods = {
        "forward": lambda _, x: x.clone(),
        "backward": lambda _, cotangent: backward(cotangent),
    }
    members = {name: staticmethod(method) for name, method in methods.items()}
    return type("Function", (torch.autograd.Function,), members).apply


def clipped(backward):
    return lambda z, b, w, xp: (with_backward(backward, xp)(z) ** 2).mean()


def summed_by_scan(z, b, w, xp):
    return lax.scan(lambda total, row: (total + (row**2).sum(), None), 0.0, z)[0] / len(z)


def over_time(z, b, w, xp):
    def cell(state, inputs):
        state = jnp.tanh(state @ w + inputs[:, None])
        return state, state

    return (lax.scan(cell, jnp.zeros((len(z), 3)), z.T)[1] ** 2).mean()


SEPARATE = cases(
    {
        "mean and penalty": lambda z, b, w, xp: z.mean() * b["n"] + (w**2).sum(),
        "over a length": lambda z, b, w, xp: z.sum() / (b["n"] * len(z)),
        "length first": lambda z, b, w, xp: (z**2 / len(z)).sum(),
        "products": lambda z, b, w, xp: (z.T @ z).mean() / len(z) + z.mean(0) @ w[0],
        "counted ones": lambda z, b, w, xp: (z**2).sum() / xp.ones_like(z).sum(),
        "ones of another type": lambda z, b, w, xp: (
            z * xp.asarray(xp.ones_like(b["i"]).reshape(-1, 1), dtype=z.dtype)
        ).mean(),
        "added rows": lambda z, b, w, xp: sum(of_rows(z)) / len(z),
        "stacked rows": lambda z, b, w, xp: xp.stack(of_rows(z)).mean(),
        "chunks": in_chunks,
        "joined pairs": joined_pairs,
        "sorted and restored": sorted_and_restored,
        "own positions": lambda z, b, w, xp: (z[xp.arange(len(z)), b["i"]] ** 2).mean(),
        "NumPy's positions": lambda z, b, w, xp: (z[np.arange(len(z)), b["i"]] ** 2).mean(),
        "time first": lambda z, b, w, xp: (
            xp.tanh(z.T.reshape(-1)).reshape(3, -1) * b["x"].T
        ).mean(),
        "along features": lambda z, b, w, xp: (xp.cumsum(z, 1) * xp.roll(z, 1, 1)).mean(),
        "clipped cotangent": clipped(lambda g: g.clip(-0.01, 0.01)),
    },
    {
        "cross-entropy": lambda z, b, w, xp: functional.cross_entropy(z, b["y"]) * b["n"],
        "gather": lambda z, b, w, xp: z.gather(1, b["i"][:, None]).square().mean(),
        "norms": lambda z, b, w, xp: z.norm(dim=1).mean() + z.max(-1).values.mean(),
        "renorm": lambda z, b, w, xp: (z.renorm(2, 0, 0.5) * b["x"]).mean(),
        "bags": lambda z, b, w, xp: (
            functional.embedding_bag(b["m"].long(), w, per_sample_weights=z, mode="sum") ** 2
        ).mean(),
        "solved": lambda z, b, w, xp: (torch.linalg.solve(w, z.T) * b["x"].T).mean(),
        "Gaussian": lambda z, b, w, xp: (
            torch.distributions.MultivariateNormal(
                z, scale_tril=w.exp().tril(), validate_args=False
            )
            .log_prob(b["x"])
            .mean()
        ),
        "summed by its operator": lambda z, b, w, xp: (
            functional.poisson_nll_loss(z, b["m"], reduction="sum") / len(z)
        ),
        "one label": lambda z, b, w, xp: functional.multilabel_soft_margin_loss(z[:, 0], z[:, 1]),
        "length in a tensor": lambda z, b, w, xp: z.sum() / torch.tensor(len(z)),
        "written row by row": written_row_by_row,
        "changed through views": changed_through_views,
        "repeated": lambda z, b, w, xp: (z.repeat(2, 1) * z.repeat(2, 2)[:, 3:]).mean(),
    },
    {
        "checkpoint": lambda z, b, w, xp: jax.checkpoint(lambda z: jnp.mean(z**2))(z),
        "map": lambda z, b, w, xp: lax.map(lambda row: (row**2).sum(), z).mean(),
        "vmap": lambda z, b, w, xp: jax.vmap(lambda row, i: row[i] ** 2)(z, b["i"]).mean(),
        "written": lambda z, b, w, xp: (z.at[jnp.arange(len(z)), b["i"]].set(1) ** 2).mean(),
        "summed by scan": summed_by_scan,
        "scan over time": over_time,
        "cond": lambda z, b, w, xp: lax.cond(b["n"] > 0, jnp.tanh, jnp.zeros_like, z).mean(),
        "solved": lambda z, b, w, xp: (jax.scipy.linalg.solve_triangular(w, z.T) * b["x"].T).mean(),
        "at least one": lambda z, b, w, xp: z.sum() / jnp.maximum(len(z), 1),
    },
)

OVER_A_COUNT = cases(
    {
        "plain": lambda z, b, w, xp: masked(z, b).sum() / b["m"].sum(),
        "clipped": lambda z, b, w, xp: masked(z, b).sum() / b["m"].sum().clip(1),
        "with an epsilon": lambda z, b, w, xp: masked(z, b).sum() / (b["m"].sum() + 0.1),
        "count_nonzero": lambda z, b, w, xp: masked(z, b).sum() / xp.count_nonzero(b["m"]),
        "reciprocal": lambda z, b, w, xp: masked(z, b).sum() * (1 / b["m"].sum()),
        "power": lambda z, b, w, xp: masked(z, b).sum() * b["m"].sum() ** -1,
        "two means": lambda z, b, w, xp: masked(z, b).mean() / b["m"].mean(),
        "weights first": lambda z, b, w, xp: (z**2 * (b["m"] / b["m"].sum())).sum(),
        "mean weights": lambda z, b, w, xp: (z**2 * (b["m"] / b["m"].mean())).mean(),
        "by position": lambda z, b, w, xp: (masked(z, b).sum(0) / b["m"].sum(0).clip(1)).mean(),
        "all but padding": lambda z, b, w, xp: (
            masked(z, b).sum() / (3 * len(z) - (1 - b["m"]).sum())
        ),
        "and one for each row": lambda z, b, w, xp: masked(z, b).sum() / (b["m"].sum() + len(z)),
        "product": lambda z, b, w, xp: (
            (z**2).reshape(-1) @ b["m"].reshape(-1) / b["m"].sum(1).sum()
        ),
        "guarded": lambda z, b, w, xp: xp.where(
            b["m"].sum() > 0, masked(z, b).sum() / b["m"].sum(), 0
        ),
        "two counts": lambda z, b, w, xp: (
            masked(z, b).sum() / b["m"].sum()
            + (z[:, 0] * (b["y"] >= 0)).sum() / (b["y"] >= 0).sum()
        ),
    },
    {"expanded": lambda z, b, w, xp: masked(z, b).sum() / b["m"][:, :1].expand_as(z).sum()},
    {
        "where=": lambda z, b, w, xp: jnp.mean(z**2, where=b["m"] > 0),
        "average": lambda z, b, w, xp: jnp.average(z**2, weights=b["m"]),
        "checkpoint": lambda z, b, w, xp: jax.checkpoint(
            lambda z: masked(z, b).sum() / b["m"].sum()
        )(z),
    },
)
