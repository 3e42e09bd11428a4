"""Random JAX blocks. Each may use `w['a']` [D, W], `w['b']` [W, D] and `w['g']` [D]."""

from support.fuzz import snippets
from support.fuzz.snippets import Block, table

ALONG = table("""
    xp.sort(u, {axis})
    lax.cummax(u, {axis})
    lax.associative_scan(xp.add, u, axis={axis}) / 3
    jax.nn.standardize(u, {axis}, epsilon=0.1)
    u + jax.nn.logsumexp(u, {axis}, keepdims=True)
    u + xp.take_along_axis(u, (u > 0).astype(int), {axis})
    u + lax.dynamic_slice_in_dim(u, 0, 1, {axis})
    u + lax.top_k(u.swapaxes({axis}, -1), 1)[0].swapaxes({axis}, -1)
    u.swapaxes({axis}, 0).at[0].multiply(2).swapaxes({axis}, 0)
    recurrence(u.swapaxes({axis}, 0)).swapaxes({axis}, 0)
    centred(u, {axis})
    normalised(u, {axis})
""")

SEPARATE = table("""
    h = h + jax.nn.gelu(h @ w['a']) @ w['b']
    h = h + xp.einsum('bsw,wd->bsd', xp.tanh(xp.einsum('bsd,dw->bsw', h, w['a'])), w['b'])
    h = jax.vmap(lambda row: row - row.mean(0) * w['g'])(h)
    h = jax.vmap(lambda row, count: row + row[count - 1])(h, m.sum(1))
    h = lax.map(lambda row: xp.tanh(row * w['g']), h)
    h = jax.checkpoint(lambda x: xp.tanh(x @ w['a']) @ w['b'])(h)
    h = jax.jit(lambda x: x * jax.nn.sigmoid(x * w['g']))(h)
    h = lax.fori_loop(0, 2, lambda i, x: xp.tanh(x * w['g']), h)
    h = lax.cond(w['g'][0] > 0, xp.sin, xp.cos, h)
    h = h.at[xp.arange(len(h)), m.sum(1) - 1].set(w['g'])
    h = lax.conv(h.swapaxes(1, 2), (w['a'] @ w['b'])[..., None], (1,), 'SAME').swapaxes(1, 2)
    h = h + xp.broadcast_to(w['g'], h.shape) * xp.tile(w['g'], (len(h), S, 1))
""")

MIXING = table("""
    h = jax.vmap(lambda column: column - column.mean(0), 1, 1)(h)
    h = jax.vmap(lambda row, i: row * (i + 1) / 4)(h, xp.arange(len(h)))
    h = jax.vmap(lambda row: row - lax.pmean(row, 'rows'), axis_name='rows')(h)
    h = lax.fori_loop(0, len(h), lambda i, x: xp.tanh(x + w['g']), h)
    h = lax.cond(h[:, 0, 0].sum() > 0, xp.sin, xp.cos, h)
    h = h + jax.ops.segment_sum(h, m.sum(1), S + 1)[m.sum(1)] / 2
    h = h + xp.pad(h, ((1, 0), (0, 0), (0, 0)))[:-1] / 2
    h = jax.checkpoint(lambda x: x + x[::-1] / 2)(h)
    h = h + jax.random.normal(jax.random.key(0), h.shape)
""")


def separate(random):
    if random.random() < 0.4:
        return snippets.along_an_axis(random, ALONG, mixes=False)
    return Block([random.choice([*SEPARATE, *snippets.SEPARATE])])


def mixing(random):
    if random.random() < 0.5:
        return snippets.along_an_axis(random, ALONG, mixes=True)
    return Block([random.choice([*MIXING, *snippets.MIXING])])
