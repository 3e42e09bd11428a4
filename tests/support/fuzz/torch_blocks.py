"""Random PyTorch blocks: those that treat the batch's rows separately, and those that mix them."""

from support.fuzz import snippets, torch_layers
from support.fuzz.snippets import Block, table

ALONG = table("""
    u.sort({axis}).values
    u + u.topk(1, {axis}).values
    u.cummax({axis}).values
    u.logcumsumexp({axis})
    u.log_softmax({axis})
    F.normalize(u + 1, dim={axis})
    u + u.var({axis}, keepdim=True, correction=0)
    u - u.median({axis}, keepdim=True).values
    u + u.logsumexp({axis}, keepdim=True)
    u + u.gather({axis}, (u > 0).long())
    u + u.index_select({axis}, torch.tensor([0]))
    u.index_fill({axis}, torch.tensor([0]), 0.5)
    torch.fft.fft(u, dim={axis}).real / 3
    torch.stack([t * (i + 1) / 4 for i, t in enumerate(u.unbind({axis}))], {axis})
    v = u.clone(); v.select({axis}, 0).mul_(2); v
    Centred.apply(u, {axis})
    Normalised.apply(u, {axis})
""")

# Each is a weight or a module, and what the block does with it.
SEPARATE = table("""
    nn.LayerNorm((S, D)) | h = self.n(h)
    nn.RMSNorm(D, eps=1e-3) | h = self.n(h)
    nn.GRU(D, D) | h = self.n(h.transpose(0, 1))[0].transpose(0, 1)
    nn.LSTM(D, D // 2, batch_first=True) | h = self.n(h)[0].repeat(1, 1, 2)
    nn.Linear(S, S) | h = h + self.n(h.mT).mT
    nn.utils.parametrizations.weight_norm(nn.Linear(D, D)) | h = self.n(h)
    nn.Bilinear(D, D, D) | h = self.n(h, e)
    nn.PReLU() | h = self.n(h)
    nn.MultiheadAttention(D, 2) | x = h.transpose(0, 1); h = h + self.n(x, x, x)[0].transpose(0, 1)
    nn.MultiheadAttention(D, 2, batch_first=True) | h = self.n(h, e, e, key_padding_mask=~m)[0]
    nn.TransformerEncoderLayer(D, 2, 8, 0.0, batch_first=True) | h = self.n(h, src_key_padding_mask=~m)
    nn.Linear(D, D) | h = checkpoint(self.n, h, use_reentrant=False)
    nn.Linear(D, D) | h = self.n(Reversed.apply(self.n(h)))
    P(D, D) | h = h @ (self.n @ self.n + self.n.T)
    P(S, D) | h = h + self.n.expand(len(h), S, D) * h.roll(1, 1)
    P(1, S, D) | h = h + self.n.repeat(len(h), 1, 1)
    P(1, 1, D) | h = torch.cat([self.n.expand(len(h), -1, -1), h], 1)[:, :S]
    P(D, D) | h = torch.baddbmm(h, h, self.n.expand(len(h), D, D), beta=0.5, alpha=2)
    P(D) | h = h + self.n * F.pad(h, (0, 0, 1, 0)).unfold(1, 2, 1).prod(-1)
    P(D) | h = h * self.n.detach() + self.n
    P(D) | h = (h * self.n).detach() + e
    P(D).requires_grad_(False) | h = h * self.n
    P(D) | h = h + self.n * F.one_hot(h.argmax(-1), D)
    P(D) | h = h + F.interpolate(h[:, :2].mT, size=S, mode='linear').mT * self.n
    P(2, D) | h = h + torch.cdist(h, self.n.expand(len(h), 2, D)).mean(-1, keepdim=True)
""")

MIXING = table("""
    nn.GRU(D, D) | h = self.n(h)[0]
    nn.MultiheadAttention(D, 2) | h = h + self.n(h, h, h)[0]
    nn.Conv1d(D, D, 3, padding=1) | h = self.n(h.permute(1, 2, 0)).permute(2, 0, 1)
    nn.GroupNorm(2, D) | h = self.n(h.permute(1, 2, 0)).permute(2, 0, 1)
    nn.Embedding(16, D) | h = h + self.n(torch.arange(len(h)))[:, None]
    P(16, 1, D) | h = h + self.n[: len(h)]
    P(D) | h = self.n * F.layer_norm(h, h.shape)
    P(D) | p, q = h.chunk(2); h = torch.cat([p - q, q * self.n])
    P(D) | h = h + F.pad(h, (0, 0, 0, 0, 1, 0))[:-1] * self.n
    P(D) | h = h + torch.zeros(S + 1, S, D).index_add(0, m.sum(1), h)[m.sum(1)] * self.n
    P(D) | h = h + h[::2].repeat_interleave(2, 0) * self.n
    P(D) | h = F.scaled_dot_product_attention(*[h.transpose(0, 1)] * 3).transpose(0, 1) * self.n
    P(D) | h = h + torch.einsum('bsd,bse->de', h, e) @ self.n / 8
    P(D) | h = Counted.apply(h * self.n)
""")

# Views of `h` of the shape [B, D, S] that are not contiguous.
STRIDED = table("""
    h.mT
    h.transpose(1, 2) * 2
    h.permute(2, 0, 1).contiguous().transpose(0, 1)
    h.permute(2, 1, 0).contiguous().permute(2, 0, 1)
    torch.stack([h, e], -1).mT[:, :, 0].mT
    torch.cat([h, e], 1).mT[..., ::2]
    h[:, :1].expand(-1, S, -1).mT + e.mT
    torch.cat([h.mT, e.mT], 1)[:, 1 : D + 1]
""")

ON_CHANNELS = table("""
    nn.BatchNorm1d(D).eval() | u = self.n(u)
    nn.GroupNorm(2, D) | u = self.n(u)
    nn.InstanceNorm1d(D, affine=True) | u = self.n(u)
    nn.LayerNorm(S) | u = self.n(u)
    nn.Conv1d(D, D, 3, padding=1, groups=2) | u = self.n(u)
    nn.Conv1d(D, D, 3, padding=1, padding_mode='circular') | u = self.n(u)
    nn.Conv1d(D, D, 1) | u = self.n(u[..., :1].expand(-1, -1, S)) + u
    nn.ConvTranspose1d(D, D, 2, stride=2) | u = F.avg_pool1d(self.n(u), 2)
    nn.PReLU(D) | u = F.max_pool1d(self.n(u), 3, 1, 1)
    nn.Conv2d(1, 3, 3, padding=1) | u = self.n(u[:, None]).mean(1)
    nn.Conv2d(2, 2, 3, padding=1) | u = self.n(channels_last(u)).sum(1)
    nn.Conv2d(2, 2, 1).to(memory_format=torch.channels_last) | u = self.n(channels_last(u))[:, 0]
    nn.GroupNorm(1, 2) | u = self.n(channels_last(u)).sum(1)
    nn.BatchNorm2d(2).eval() | u = self.n(channels_last(u)).flatten(1)[:, ::2].reshape(u.shape)
    nn.Conv2d(2, 4, 1) | u = F.avg_pool2d(F.pixel_shuffle(self.n(channels_last(u)), 2), 2)[:, 0]
""")

BATCH_NORMS = table("""
    nn.BatchNorm1d(D) | u = self.n(u)
    nn.BatchNorm2d(2) | u = self.n(channels_last(u)).sum(1)
""")

BACK_FROM_CHANNELS = table("""
    h = u.mT
    h = h + u.transpose(1, 2)
    h = u.mT.reshape(-1, D).tanh().view(h.shape)
    h = u.relu().mT.contiguous() + e
""")

IN_PLACE = table("""
    y[:, 0] = 0
    y[..., :2] *= 2
    y[:, 1:] += h[:, :-1]
    y.view(len(y), -1).mul_(0.5)
    y.transpose(1, 2)[:, 0].add_(1)
    y.masked_fill_(~m[..., None], 0)
    v = y[:, 0]; y.add_(self.g); h = h + v[:, None]
    y[:, -1] = self.g
    y.index_add_(1, torch.tensor([0, 0]), h[:, :2])
    y.scatter_(2, torch.zeros(len(y), S, 1, dtype=torch.long), h[..., 1:2])
    y.diagonal(dim1=1, dim2=2).zero_()
    y[torch.arange(len(y)), m.sum(1) - 1] = 1.0
    y.unsqueeze_(1); y.squeeze_(1)
    y.transpose_(1, 2); y = y.transpose(1, 2)
    z = torch.zeros_like(y); z[:, ::2] = y[:, ::2]; y = z
    y[~m] = 0.25
    y.narrow(2, 1, 2).neg_()
    y.view(-1, D)[:, 0].fill_(2)
    y.tril_()
""")

ELEMENTWISE = table("""
    {a} + {b} * {c}
    {b} * {c} - {a}
    {a} + (-{b}) * ({c} * {k})
    torch.add({a}, {b} * {c}, alpha={k})
    torch.sub({a}, {b}, alpha={k})
    torch.addcmul({a}, {b}, {c}, value={k})
    {k} - {a}
    {a} / ({b}.square() + 1)
    {a} + {b}.mean(-1, keepdim=True).expand_as({a}) * {c}
    {a}.detach() * {b} + {c}
    {a}.clone().mul_({b}).add_({c})
    {a}.mT.contiguous().mT + {b}
    {a}.flatten(1).view_as({a}) * {b}
    torch.lerp({a}, {b}, 0.3)
    {a} * torch.rsqrt({b}.pow(2).mean(-1, keepdim=True) + 1)
    F.silu({a}) * {b}
    {a} + {b}[..., :1] * {c}[:, -1:]
    {a}.sin() + {a}.cos() * {b}
""")


def _with_module(choice, before=(), after=()):
    module, forward = choice.split(" | ")
    return Block([*before, forward, *after], f"self.n = {module}")


def _on_channels(random, choices):
    before, after = [f"u = {random.choice(STRIDED)}"], [random.choice(BACK_FROM_CHANNELS)]
    return _with_module(random.choice(choices), before, after)


def _in_place(random):
    changes = random.sample(IN_PLACE, random.randint(1, 3))
    forward = ["y = self.a(h.contiguous()) + 0", *changes, "h = h + y"]
    return Block(forward, "self.a, self.g = nn.Linear(D, D), P(D)")


def _elementwise(random):
    names, forward = ["h", "e", "y"], ["y = h * self.g"]
    for step in range(random.randint(2, 4)):
        a, b, c = random.choices(names, k=3)
        value = random.choice(ELEMENTWISE).format(a=a, b=b, c=c, k=random.choice([2, 0.5, -3, 1]))
        names.append(f"t{step}")
        forward.append(f"{names[-1]} = {value}")
    return Block([*forward, f"h = torch.tanh({names[-1]} + y)"], "self.g = P(D)")


def separate(random):
    match random.randrange(9):
        case 0 | 1:
            return _on_channels(random, ON_CHANNELS)
        case 2 | 3:
            return snippets.along_an_axis(random, ALONG, mixes=False)
        case 4:
            return _with_module(random.choice(SEPARATE))
        case 5:
            return Block([random.choice(snippets.SEPARATE)])
        case 6:
            return _in_place(random)
        case 7:
            return _elementwise(random)
        case _:
            return torch_layers.divisible(random)


def mixing(random):
    match random.randrange(4):
        case 0:
            return _with_module(random.choice(MIXING))
        case 1:
            return Block([random.choice(snippets.MIXING)])
        case _:
            return snippets.along_an_axis(random, ALONG, mixes=True)


def batch_norm(random):
    """In training mode, where only one piece gives the whole batch's result."""
    return _on_channels(random, BATCH_NORMS)
