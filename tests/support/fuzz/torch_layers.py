"""The PyTorch blocks that tensor parallelism can cut: perceptrons, gated units and attention."""

from support.fuzz.snippets import Block, table

ACTIVATIONS = table("""
    u = F.gelu(u)
    u = F.gelu(u, approximate='tanh')
    u = F.silu(u * 2, inplace=True)
    u = F.relu(u).square()
    u = F.softplus(u)
    u = u.clamp(-0.5, 0.5)
""")

BETWEEN_MATRICES = ACTIVATIONS + table("""
    u = u * self.g
    u = u.masked_fill(~m[..., None], 0.0)
    u = u - u.mean(1, keepdim=True)
    u = u.transpose(0, 1).contiguous().transpose(0, 1)
    u = u * u.detach().sigmoid()
    u = u.clone(); u[:, 0] = 0
    u = F.layer_norm(u.unflatten(-1, (2, -1)), (W // 2,)).flatten(2)
    u = torch.stack([-u[..., 1::2], u[..., ::2]], -1).flatten(2)
    u = u * torch.arange(W) / W
    u = u.softmax(-1)
    u = u - u.amax(-1, keepdim=True)
    u = u * torch.rsqrt(u.square().mean(-1, keepdim=True) + 1)
    u = torch.einsum('bsw,btw->bst', u, u).softmax(-1) @ u
    u = u.permute(2, 0, 1).tanh().permute(1, 2, 0)
    u = u.reshape(-1, W).tanh().view(u.shape)
    u = u + u[:, :1].expand(-1, S, -1)
    u = u.reshape(len(u), S, 2, 2, -1).transpose(2, 3).reshape(u.shape)
""")

FIRST_MATRIX = table("""
    u = self.a(h)
    u = h @ self.a.weight.T
    u = torch.einsum('bsd,wd->bsw', h, self.a.weight)
    u = self.a(h.transpose(0, 1)).transpose(0, 1)
    u = torch.addmm(self.g, h.reshape(-1, D), self.a.weight.t()).view(len(h), S, W)
    u = self.a(h) + self.a(e)
""")

SECOND_MATRIX = table("""
    h = h + self.b(u)
    h = self.b(u)
    h = h + u @ self.b.weight.t()
    h = h + self.b(u) * self.b(u.tanh())
    h = self.b(u).add_(h)
""")

HALVES = table("""
    p, q = u.chunk(2, -1)
    p, q = u[..., :W], u[..., W:]
    p, q = u.unflatten(-1, (2, W)).unbind(2)
    p, q = u.unflatten(-1, (W, 2)).unbind(3)
""")

MASKS = table("""
    None
    causal
    causal.triu(-1)
    torch.full((S, S), -torch.inf).triu(1)
    (torch.arange(S)[:, None] >= torch.arange(S)).expand(len(h), 1, S, S)
    m[:, None, None, :]
    m[:, None, None, :] & causal
    self.bias + torch.zeros(S, S).masked_fill_(~causal, -torch.inf)
""")

REPEATS = table("""
    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    k, v = (t[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for t in (k, v))
""")


def perceptron(random):
    bias = random.choice([True, False])
    weights = f"self.a, self.b, self.g = nn.Linear(D, W, {bias}), nn.Linear(W, D), P(W)"
    between = random.sample(BETWEEN_MATRICES, random.randint(1, 2))
    forward = [random.choice(FIRST_MATRIX), *between, random.choice(SECOND_MATRIX)]
    return Block(forward, weights, ("a",), ("b",))


def gated_unit(random):
    weights = "self.a, self.b, self.g = nn.Linear(D, 2 * W), nn.Linear(W, D), P(W)"
    gate = ["u = self.a(h)", random.choice(HALVES), "u = F.silu(p) * q"]
    forward = [*gate, random.choice(BETWEEN_MATRICES), "h = h + self.b(u)"]
    return Block(forward, weights, ("a",), ("b",))


def attention(random):
    """Four heads of two features each, with as many heads of keys or half as many."""
    keys = random.choice([8, 4])
    weights = (
        f"self.a, self.b, self.bias = nn.Linear(D, {8 + 2 * keys}), nn.Linear(8, D), P(4, S, S)"
    )
    forward = [
        f"parts = self.a(h).split([8, {keys}, {keys}], -1)",
        "q, k, v = (t.unflatten(-1, (-1, 2)).transpose(1, 2) for t in parts)",
        "causal = torch.ones(S, S, dtype=torch.bool).tril()",
    ]
    grouped = keys == 4 and random.random() < 0.4
    if keys == 4 and not grouped:
        forward.append(random.choice(REPEATS))
    if grouped or random.random() < 0.7:
        options = f"{random.choice(MASKS)}, enable_gqa={grouped}"
        forward.append(f"o = F.scaled_dot_product_attention(q, k, v, {options})")
    else:
        forward.append("o = (q @ k.mT).masked_fill(~causal, -torch.inf).softmax(-1) @ v")
    forward.append("h = h + self.b(o.transpose(1, 2).flatten(2))")
    return Block(forward, weights, ("a",), ("b",))


def divisible(random):
    return random.choice([perceptron, perceptron, gated_unit, attention])(random)
