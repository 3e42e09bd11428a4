"""Random losses and `aux` results.

They may read the logits `z` [B, S, V], the last hidden state `h`, each token's loss `l` [B, S], the
mask `m`, the labels `y`, the same with ignored ones `yi`, targets `t` like `z`, and row weights `r`.
"""

from support.fuzz.snippets import table


def _tables(both, torch="", jax=""):
    return {"torch": table(both) + table(torch), "jax": table(both) + table(jax)}


PER_TOKEN = _tables(
    """
    ((z - t) ** 2).mean(-1)
    -(xp.log(softmax(z, -1)) * softmax(t, -1)).sum(-1)
    """,
    torch="""
    F.cross_entropy(z.mT, y, reduction='none')
    F.cross_entropy(z.flatten(0, 1), y.flatten(), reduction='none').view(y.shape)
    -z.log_softmax(-1).gather(-1, y[..., None])[..., 0]
    """,
    jax="""
    optax.softmax_cross_entropy_with_integer_labels(z, y)
    -(jax.nn.log_softmax(z) * jax.nn.one_hot(y, V)).sum(-1)
    """,
)

MEANS = _tables(
    """
    l.mean()
    l.T.mean(1).mean()
    l.sum(1).mean()
    l.mean(0).sum()
    l.reshape(-1).mean()
    l.sum() / len(l)
    l.sum() / (len(l) * S)
    (l / len(l)).sum()
    l.sum(0)[0] / len(l)
    (l.mean(0) * xp.arange(S)).sum()
    ((l * m).sum(1) / m.sum(1)).mean()
    (l * r[:, None]).mean()
    xp.amax(l, 1).mean()
    xp.stack([l.mean(), (z * z).mean()]).sum()
    l.mean() * xp.exp(scale) - scale
    """,
    torch="""
    F.cross_entropy(z.flatten(0, 1), yi.flatten())
    F.cross_entropy(z.mT, yi, weight=model.classes, label_smoothing=0.1)
    F.cross_entropy(z.transpose(0, 1).reshape(-1, V), yi.T.reshape(-1), weight=model.classes)
    F.cross_entropy(z[:, :-1].reshape(-1, V), yi[:, 1:].reshape(-1))
    F.cross_entropy(z.flatten(0, 1), t.softmax(-1).flatten(0, 1))
    F.nll_loss(z.log_softmax(-1).flatten(0, 1), yi.flatten())
    F.mse_loss(z, t)
    F.l1_loss(z, t)
    F.smooth_l1_loss(z, t, beta=0.5)
    F.binary_cross_entropy_with_logits(z, t.sigmoid(), pos_weight=model.classes)
    F.kl_div(z.log_softmax(-1), t.softmax(-1), reduction='batchmean')
    (1 - F.cosine_similarity(z, t, dim=-1)).mean()
    """,
    jax="""
    optax.huber_loss(z, t).mean()
    jax.vmap(xp.mean)(l).mean()
    """,
)

TOTALS = _tables(
    """
    (l * m).sum()
    (m * l).sum(1).sum()
    (l * m).sum(0).sum()
    xp.where(m, l, 0).sum()
    (l.reshape(-1) * m.reshape(-1)).sum()
    l.reshape(-1) @ (m * 1.0).reshape(-1)
    xp.einsum('bs,bs->', l, m * 1.0)
    """,
    torch="""
    l.masked_fill(~m, 0).sum()
    F.cross_entropy(z.flatten(0, 1), yi.flatten(), reduction='sum')
    F.cross_entropy(z.mT, yi, reduction='none').sum()
    """,
    jax="l.sum(where=m)",
)

COUNTS = _tables(
    """
    m.sum()
    m.sum(1).sum()
    m.sum(0).sum()
    (m * 1.0).sum()
    (yi != -100).sum()
    (yi >= 0).reshape(-1).sum()
    xp.count_nonzero(m)
    xp.where(m, 1.0, 0.0).sum()
    (len(m) * S - (~m).sum())
    (m * r[:, None]).sum()
    """,
    torch="m.double().sum().detach()",
    jax="m.astype(l.dtype).sum()",
)

QUOTIENTS = _tables(
    """
    {total} / {count}
    {total} / ({count} + 1e-3)
    {total} / xp.clip({count}, 1, None)
    {total} * (1 / {count})
    {total} * (1.0 * {count}) ** -1
    {total} / (2 * {count})
    -(-{total} / {count})
    (l * m / {count}).sum()
    (l * (m / {count})).sum()
    {total} / xp.where({count} > 0, {count}, 1)
    (l * m).mean() / (m * 1.0).mean()
    (l.mean(1) * r).sum() / r.sum()
    """,
    torch="""
    ({total}).div({count}.clamp(min=1))
    {total} * {count}.reciprocal()
    {total} / torch.maximum({count}, torch.tensor(1))
    """,
    jax="""
    {total} / xp.maximum({count}, 1)
    l.mean(where=m)
    xp.average(l, weights=m)
    """,
)

EXTRA_TERMS = table("""
    0.01 * scale**2
    0.1 * (h * h).mean()
    0.1 * ((h * h).sum(-1) * m).sum() / m.sum()
    1.5
""")

SUMS = table("""
    l.sum()
    (l * m).sum() / 7
    (l.mean(1) * r).sum()
    l.sum() + 0.1 * (h * h).sum()
""")

SUMS_THAT_MIX = table("""
    l.sum() + l.mean()
    l.sum() + 0.01 * (h * h).mean()
    l.sum() + 0.1 * scale**2
    l.sum() + (l * m).sum() / m.sum()
    l.sum() / len(l) ** 0.5
    l[1:].sum() + l[:, 0].sum()
""")

MIXING = _tables(
    """
    l.sum()
    l.sum() / B
    l.mean() + 1e-4 * l.sum()
    l.mean() + 1e-6 * l.sum()
    l.sum() / (len(l) * S - 0.01)
    l.sum() / (len(l) + 1)
    l.mean() * len(l) ** 0.01
    l.mean() + 1e-3 * len(l)
    l.sum() / m.sum() ** 0.99
    (l * m).sum() / m[0].sum()
    (l * m).sum() / (m.sum() + len(m) ** 2)
    ((l * m).sum(0) / m.sum(0)).mean()
    xp.nanmean(xp.where(m, l, xp.nan))
    xp.sqrt(l.mean())
    l.mean() * l.mean()
    l.mean() / stop_gradient(l.mean())
    l.max()
    l.mean() + 1e-3 * l.max()
    l.var()
    xp.median(l)
    xp.linalg.norm(l)
    (l.mean(0) ** 2).mean()
    l[0].mean()
    l[1:].mean() + l.mean()
    l[::2].mean()
    l[: len(l) // 2].mean() - 0.5 * l[len(l) // 2 :].mean()
    xp.tanh(l[: len(l) // 2] - l[len(l) // 2 :]).mean()
    xp.tanh(l[::2] - l[1::2]).mean()
    (l * xp.roll(r, 1, 0)[:, None]).mean()
    (l.mean(1) * xp.arange(len(l))).mean()
    (l.mean(1) * softmax(r, 0)).mean()
    (l.mean(1) * (r - r.mean())).mean()
    (l.mean(1) * r / r.max()).mean()
    (l * (l > l.mean())).mean()
    l.cumsum(0).mean()
    ((l[:, None] - l[None]) ** 2).mean()
    -xp.log(xp.diagonal(softmax(z[:, 0] @ t[:, 0].T / 4, 1))).mean()
    l.mean() + (softmax(z, -1).mean((0, 1)) ** 2).sum()
    l.mean() + (softmax(h, -1).mean((0, 1)) * ((h > 0) * 1.0).mean((0, 1))).sum()
    1 - 2 * (softmax(z, -1) * (t > 0)).sum() / (softmax(z, -1).sum() + (t > 0).sum())
    """,
    torch="""
    -F.logsigmoid(torch.sub(*l.sum(1).chunk(2))).mean()
    l.flatten().topk(2).values.mean()
    l.sort(0).values[-1].mean()
    l.logsumexp(0).mean()
    F.cross_entropy(z[:, 0] @ z[:, 1].T, torch.arange(len(z)))
    F.cross_entropy(z.flatten(0, 1), yi.T.flatten())
    F.cross_entropy(z.flatten(0, 1)[:-1], y.flatten()[1:])
    F.cross_entropy(z.flatten(0, 1), yi.flatten()).exp()
    torch.cdist(z[:, 0], t[:, 0]).amin(1).mean()
    """,
    jax="""
    -jax.nn.log_sigmoid(xp.subtract(*xp.split(l.sum(1), 2))).mean()
    lax.top_k(l.reshape(-1), 2)[0].mean()
    jax.nn.logsumexp(l, 0).mean()
    lax.scan(lambda total, row: (0.9 * total + row.mean(), None), 0.0, l)[0] / len(l)
    """,
)

AUX = table("""
    l.sum()
    m.sum()
    (l * m).sum(0)
    ((xp.argmax(z, -1) == y) & m).sum()
    z.max()
    l.min()
    xp.amax(abs(h), (0, 1))
    l.mean()
    h.mean((0, 1))
    (l * m).sum() / m.sum()
    ((xp.argmax(z, -1) == y) * 1.0).mean()
    xp.exp(l.mean() / 4)
    l
    l.sum(1)
    xp.argmax(z, -1)
    h.swapaxes(1, 2)
    scale * 2
""")

AUX_THAT_MIXES = table("""
    l.std()
    xp.median(l)
    l[0]
    l.cumsum(0)
    l - l.mean()
    xp.argmax(l.sum(1))
    xp.argsort(l.sum(1) + r)
    l.sum() * l.max()
    l.T
""")


def separate(random, framework):
    """A loss whose pieces give the whole batch's, and the `loss_weight` that it needs."""
    kind = random.random()
    if kind < 0.1:
        return random.choice(SUMS), "sum"
    if kind < 0.55:
        value = random.choice(MEANS[framework])
    else:
        total, count = random.choice(TOTALS[framework]), random.choice(COUNTS[framework])
        value = random.choice(QUOTIENTS[framework]).format(total=total, count=count)
    if random.random() < 0.3:
        value += f" + {random.choice(EXTRA_TERMS)}"
    return value, None


def mixing(random, framework):
    """A loss whose pieces do not give the whole batch's, and the `loss_weight` that it is given."""
    if random.random() < 0.12:
        return random.choice(SUMS_THAT_MIX), "sum"
    return random.choice(MIXING[framework]), None


def aux(random, mixes):
    """The source of a dict, in which each result is named by its own expression."""
    values = random.sample(AUX, random.choice([0, 0, 1, 2, 3]))
    if mixes:
        values.append(random.choice(AUX_THAT_MIXES))
    return "{" + ", ".join(f"{value!r}: {value}" for value in values) + "}"
