"""Pieces of generated source, and the work along one axis that both frameworks can write."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Block:
    """One layer, from `h` to a new `h` of the shape [B, S, D].

    It may also read `e`, which is the first `h`, and `m`, which is a mask of the shape [B, S].
    """

    forward: list[str]
    weights: str = "pass"
    columns: tuple[str, ...] = ()
    rows: tuple[str, ...] = ()
    """With `columns`, the modules that `shard_tensor` may be told to cut."""


def table(text):
    """The lines of `text`, each of which is one choice."""
    return [line.strip() for line in text.strip().splitlines()]


# How `h` is laid out as `u`, how `u` goes back, the axis that holds the batch's rows, and the others.
LAYOUTS = [
    ("h", "u", 0, (1, 2)),
    ("h.swapaxes(0, 1)", "u.swapaxes(0, 1)", 1, (0, 2)),
    ("h.swapaxes(0, 2)", "u.swapaxes(0, 2)", 2, (0, 1)),
    ("h.reshape(-1, D)", "u.reshape(h.shape)", 0, (1,)),
    ("h.reshape(len(h), -1)", "u.reshape(h.shape)", 0, (1,)),
    ("h.reshape(-1, D).T", "u.T.reshape(h.shape)", 1, (0,)),
    ("h.swapaxes(0, 1).reshape(-1, D)", "u.reshape(S, -1, D).swapaxes(0, 1)", 0, (1,)),
    ("xp.stack([h, e])", "u[0] + u[1]", 1, (0, 2, 3)),
]

ALONG = table("""
    u + xp.roll(u, 1, {axis})
    u.cumsum({axis}) / 3
    u - u.mean({axis}, keepdims=True)
    u + u.sum({axis}, keepdims=True) / 8
    u - xp.amax(u, {axis}, keepdims=True)
    u * xp.amin(u, {axis}, keepdims=True)
    u / xp.sqrt((u * u).sum({axis}, keepdims=True) + 1)
    u * softmax(u, {axis})
    u + xp.flip(u, ({axis},)) / 2
    u / u.shape[{axis}]
    u * (xp.argsort(u, {axis}) + 1) / 4
    u + (xp.argmax(u, {axis}, keepdims=True) > 0)
    u * (1 + (u > 0).sum({axis}, keepdims=True)) / 4
    (u.swapaxes({axis}, -1) + xp.arange(u.shape[{axis}]) / 4).swapaxes({axis}, -1)
    u + u.swapaxes({axis}, 0)[:1].swapaxes({axis}, 0)
    u * u.swapaxes({axis}, 0)[-1:].swapaxes({axis}, 0)
    v = u.swapaxes({axis}, 0); xp.concatenate([v[:1], v[1:] - v[:-1]]).swapaxes({axis}, 0)
""")

SEPARATE = table("""
    h = h + h[xp.arange(len(h)), m.sum(1) - 1][:, None]
    h = xp.where(m[..., None], h, e)
    h = h + ((h * m[..., None]).sum(1) / m.sum(1)[:, None])[:, None]
    h = softmax(xp.einsum('bsd,btd->bst', h, e), -1) @ h
    h = xp.tanh(h.reshape(len(h) * S, 2, D // 2)).reshape(len(h), S, D)
    h = xp.concatenate([h[:, 1:], e[:, :1]], 1)
    h = h + xp.ones((len(h), S, 1)) * h[: len(h)]
    h = xp.stack([h, e], 1).reshape(-1, S, D).reshape(len(h), 2, S, D).mean(1)
""")

MIXING = table("""
    h = h * len(h) / 4
    h = h + xp.arange(len(h))[:, None, None] / 4
    h = h * (xp.arange(len(h)) % 2)[:, None, None] + e
    h = h + h[0]
    h = h + h.mean()
    h = h * m.sum() / 8
    h = h.reshape(S, -1, D).swapaxes(0, 1)
    h = h.swapaxes(0, 1).reshape(h.shape)
    h = h + xp.flip(h.reshape(-1, 2, S, D), (1,)).reshape(h.shape) / 2
    h = h + xp.flip(h.reshape(2, -1, S, D), (0,)).reshape(h.shape) / 2
    h = xp.concatenate([h[len(h) // 2 :], h[: len(h) // 2]])
    h = xp.concatenate([h[::2], h[1::2]])
    h = h[xp.argsort(h[:, 0, 0] + e.sum((1, 2)))]
    h = h + h[(xp.arange(len(h)) + 1) % len(h)] / 2
    h = h + h[m.sum(1) % 2] / 2
    h = xp.einsum('bcs,csd->bsd', softmax(xp.einsum('bsd,csd->bcs', h, e), 1), h)
    h = h + (xp.tril(xp.ones((len(h), len(h)))) @ h[:, 0])[:, None] / 4
    h = h * (h > h.mean())
    h = h + h * stop_gradient(h).mean(0)
    h = xp.where(m.all(0)[:, None], h, e / 2)
""")


def along_an_axis(random, own, mixes):
    """A block that works along one axis of some layout: the batch's axis if it `mixes`."""
    there, back, batch_axis, others = random.choice(LAYOUTS)
    axis = batch_axis if mixes else random.choice(others)
    *before, value = random.choice([*ALONG, *own]).format(axis=axis).split("; ")
    return Block([f"u = {there}", *before, f"u = {value}", f"h = {back}"])
