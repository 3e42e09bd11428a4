"""`generate(seed)`: the source of a random model and its loss, and what is known about them."""

from dataclasses import dataclass
from random import Random

from support.fuzz import jax_blocks, losses, torch_blocks, torch_layers
from support.fuzz.snippets import table

JAX_SHARE = 0.1

TORCH_SOURCE = """\
from support.fuzz.in_torch import *

{sizes}

{blocks}
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head, self.scale = nn.Embedding(V, D), nn.Linear(D, V), P()
        self.register_buffer('classes', torch.rand(V) + 0.2)
        self.blocks = nn.ModuleList([{names}])

    def forward(self, ids, x, m):
        h = e = {first}
        for block in self.blocks:
            h = block(h, e, m)
        return {head}, h

def loss(model, batch):
    ids, x, m, y, yi, t, r = (batch[key] for key in 'ids x m y yi t r'.split())
    (z, h), scale = model(ids, x, m), model.scale
    l = {per_token}
    return {value}, {aux}
"""

TORCH_BLOCK = """\
class Block{number}(nn.Module):
    def __init__(self):
        super().__init__()
        {weights}

    def forward(self, h, e, m):
        {forward}
        return h
"""

JAX_SOURCE = """\
from support.fuzz.in_jax import *

{sizes}

{blocks}
BLOCKS = [{names}]

def forward(model, ids, x, m):
    h = e = model['table'][ids] + x
    for w, block in zip(model['blocks'], BLOCKS):
        with piper.annotate('LAYER'):
            h = block(w, h * w['g'], e, m)
    return h @ model['table'].T, h

def loss(model, batch):
    ids, x, m, y, yi, t, r = (batch[key] for key in 'ids x m y yi t r'.split())
    (z, h), scale = forward(model, ids, x, m), model['scale']
    l = {per_token}
    return {value}, {aux}
"""

JAX_BLOCK = """\
def block{number}(w, h, e, m):
    {forward}
    return h
"""

FIRST_STATES = table("""
    self.table(ids) + x
    self.table(ids) * x
    self.table(ids.T).transpose(0, 1) + x
    x * self.scale.exp()
""")

HEADS = table("""
    self.head(h)
    F.linear(h, self.table.weight) / 4
    5 * torch.tanh(self.head(h) / 5)
""")


@dataclass(frozen=True)
class Program:
    seed: int
    framework: str
    source: str
    sizes: dict[str, int]
    layers: int
    mixing: str | None
    """The source of the work that mixes the batch's rows, or None if they are treated separately."""
    one_piece: bool
    """Whether it has BatchNorm, which sees one microbatch at a time and need not say so."""
    options: dict
    """For `capture`."""
    columns: list[str]
    rows: list[str]
    """With `columns`, the modules that `shard_tensor` may be told to cut."""


def generate(seed):
    random = Random(seed)
    framework = "jax" if random.random() < JAX_SHARE else "torch"
    # At most one place mixes rows, so that its refusal cannot hide another's absence.
    mixed = random.choices([None, "model", "loss", "aux"], [55, 23, 18, 4])[0]
    library = jax_blocks if framework == "jax" else torch_blocks
    plain_torch = framework == "torch" and not mixed
    divisible = plain_torch and random.random() < 0.15
    one_piece = plain_torch and not divisible and random.random() < 0.08

    make = torch_layers.divisible if divisible else library.separate
    blocks = [make(random) for _ in range(random.choice([2, 2, 2, 2, 3, 4]))]
    special = random.randrange(len(blocks))
    if one_piece:
        blocks[special] = torch_blocks.batch_norm(random)
    if mixed == "model":
        blocks[special] = library.mixing(random)
    value, loss_weight = (losses.mixing if mixed == "loss" else losses.separate)(random, framework)
    aux = losses.aux(random, mixes=mixed == "aux")

    # Work on pairs of rows needs an even number. Other axes are often as long as the batch's.
    rows = random.choice([4, 6, 8] if mixed else [4, 4, 5, 6, 6, 8])
    sizes = {"B": rows, "S": random.choice([3, 4, rows]), "D": random.choice([4, 4, 8])}
    sizes |= {"V": random.choice([8, 7, rows]), "W": 8}
    fields = {
        "sizes": f"{', '.join(sizes)} = {', '.join(map(str, sizes.values()))}",
        "per_token": random.choice(losses.PER_TOKEN[framework]),
        "value": value,
        "aux": aux,
    }
    source = _jax(blocks, fields) if framework == "jax" else _torch(random, blocks, fields)
    options = {"loss_weight": loss_weight, "clip_norm": random.choice([None, None, 0.1])}
    mixing = {"model": "; ".join(blocks[special].forward), "loss": value, "aux": aux}.get(mixed)
    named = list(enumerate(blocks)) if divisible else []
    return Program(
        seed,
        framework,
        source,
        sizes,
        len(blocks),
        mixing,
        one_piece,
        options,
        columns=[f"blocks.{number}.{name}" for number, block in named for name in block.columns],
        rows=[f"blocks.{number}.{name}" for number, block in named for name in block.rows],
    )


def _torch(random, blocks, fields):
    classes = (
        TORCH_BLOCK.format(
            number=number, weights=block.weights, forward="\n        ".join(block.forward)
        )
        for number, block in enumerate(blocks)
    )
    return TORCH_SOURCE.format(
        blocks="\n".join(classes),
        names=", ".join(f"Block{number}()" for number in range(len(blocks))),
        first=random.choice(FIRST_STATES),
        head=random.choice(HEADS),
        **fields,
    )


def _jax(blocks, fields):
    functions = (
        JAX_BLOCK.format(number=number, forward="\n    ".join(block.forward))
        for number, block in enumerate(blocks)
    )
    names = ", ".join(f"block{number}" for number in range(len(blocks)))
    return JAX_SOURCE.format(blocks="\n".join(functions), names=names, **fields)
