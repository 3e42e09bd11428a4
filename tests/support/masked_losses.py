"""Losses that index with masks, use `vmap`, or take numbers from tensors, in the ways that scripts do."""

import torch
import torch.nn.functional as F
from torch import nn

ROWS, LENGTH, WIDTH, CLASSES = 4, 6, 3, 5


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.norm, self.table = nn.LayerNorm(WIDTH), nn.Embedding(CLASSES, WIDTH)
        self.vector = nn.Parameter(torch.randn(WIDTH))
        self.double()


def tagged_batch(seed, empty_rows=0):
    """Outside the mask, the labels are no classes and the targets are not finite."""
    generator = torch.Generator().manual_seed(seed)
    x, target = torch.randn(2, ROWS, LENGTH, WIDTH, generator=generator, dtype=torch.float64)
    mask = torch.rand(ROWS, LENGTH, generator=generator) < 0.5
    mask[:, 1], mask[:, 2], mask[:empty_rows] = True, False, False
    labels = torch.randint(1, CLASSES, (ROWS, LENGTH), generator=generator).masked_fill(~mask, -7)
    target[~mask] = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=torch.float64)
    return {"x": x, "mask": mask, "labels": labels, "target": target}


def as_loss(function):
    """`function` takes the model, its hidden states, the mask and the batch."""
    return lambda model, batch: function(model, model.body(batch["x"]), batch["mask"], batch)


def squares(x):
    return x.square().mean()


def assigns_vector(m, h, mask, b):
    h[mask] = m.vector
    h[~mask, 0] = 2.0
    return squares(h)


def assigns_results(m, h, mask, b):
    out = torch.zeros_like(h)
    out[mask] = m.norm(h[mask] * b["target"][mask])
    out[~mask] += m.vector
    out[mask] *= h[mask].exp()
    return squares(out)


def assigns_along_later_axes(m, h, mask, b):
    h = h.permute(2, 0, 1).clone()
    h[:, mask] = m.vector[:, None]
    h[:, ~mask] = h[:, ~mask].sin()
    h[h > 0.5] = 0.5
    return squares(h)


def changes_the_selection(m, h, mask, b):
    picked = h[mask]
    picked[:, 0] = 1
    picked /= m.vector
    picked[picked < 0] = 0
    return squares(picked)


def assigns_by_indices(m, h, mask, b):
    rows, columns = torch.where(mask)
    out = h.clone()
    out[rows, columns] = h[rows, columns].tanh() * m.vector
    return squares(out)


def routes(m, h, mask, b):
    tokens = h.flatten(0, 1)
    gates, chosen = m.head(tokens).softmax(-1).topk(2)
    out = torch.zeros_like(tokens)
    for expert, layer in enumerate([m.norm, m.body]):
        token, slot = torch.where(chosen == expert)
        out[token] += layer(tokens[token]) * gates[token, slot, None]
    return squares(out)


def routes_with_index_add(m, h, mask, b):
    tokens = h.flatten(0, 1)
    gates, chosen = m.head(tokens).softmax(-1).topk(2)
    out, by_expert = torch.zeros_like(tokens), F.one_hot(chosen, CLASSES).permute(2, 1, 0)
    for expert, layer in enumerate([m.norm, m.body]):
        slot, token = torch.where(by_expert[expert])
        out.index_add_(
            0, token, layer(tokens[None, token].reshape(-1, WIDTH)) * gates[token, slot, None]
        )
    return squares(out)


def reads_by_nonzero(m, h, mask, b):
    at = mask.flatten().nonzero().squeeze(-1)
    scores = m.head(h.flatten(0, 1).index_select(0, at))
    return F.cross_entropy(scores, b["labels"].flatten()[at])


def reads_columns_of_nonzero(m, h, mask, b):
    at = mask.nonzero()
    return squares(h[at[:, 0], at[:, 1]]) + squares(h[at[:, 0], (at[:, 1] - 1).clamp(min=0)])


def picks_its_labels(m, h, mask, b):
    logs, labels = m.head(h[mask]).log_softmax(-1), b["labels"][mask]
    gathered = logs.gather(1, labels[:, None]).mean()
    return -gathered - logs[torch.arange(labels.shape[0]), labels].mean()


def ctc(m, h, mask, b):
    logs = m.head(torch.cat([h, -h], 1)).log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(
        logs, b["labels"].masked_select(mask), torch.full([len(h)], 2 * LENGTH), mask.sum(1)
    )


def ends_of_rows(m, h, mask, b):
    two = (mask.cumsum(1) == 1) & mask
    two[:, -1] = True
    picked = h[two, :]
    torch._check(picked.shape[0] // len(h) >= 1)
    by_row = picked.view(len(h), -1, WIDTH)
    return squares(by_row[:, -1, :] - by_row[:, 0])


def skips_if_empty(m, h, mask, b):
    labels = b["labels"][:, 1]
    at = (labels >= 0).nonzero()
    if at.size(0) == 0:
        return h.sum() * 0
    scores = torch.gather(m.head(h[:, 0]), 0, at.expand(at.size(0), CLASSES))
    return F.cross_entropy(scores.view(-1, CLASSES), torch.gather(labels, 0, at.view(-1)))


def picks_two_in_each_row(m, h, mask, b):
    lowest = b["x"][..., 0].argsort(1).argsort(1) < 2
    pairs = h[lowest].tanh().view(len(h), 2, WIDTH)
    return squares(pairs @ pairs.mT)


def has_a_target_with_no_gradient(m, h, mask, b):
    with torch.no_grad():
        target = h[mask]
    return target.mean() + squares(h[mask] - target / 2) + m.vector.type_as(target).sum()


def converts_a_module(m, h, mask, b):
    return squares(m.norm.to(h.dtype)(h))


def masks_under_vmap(m, h, mask, b):
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    def allowed(row, query, key):
        return (key <= query) | (mask[row, query] & mask[row, key])

    for axes in ((None, None, 0), (None, 0, None), (0, None, None)):
        allowed = torch.vmap(allowed, axes)
    with TransformGetItemToIndex():
        pairs = allowed(torch.arange(len(h)), torch.arange(LENGTH), torch.arange(LENGTH))
    return squares(F.scaled_dot_product_attention(h, h, h, pairs))


BY_ROWS = {
    "mean": lambda m, h, mask, b: squares(h[mask]),
    "not finite outside": lambda m, h, mask, b: F.mse_loss(h[mask], b["target"][mask]),
    "not finite from a layer": lambda m, h, mask, b: (
        m.head((h.square() * mask[..., None])[mask].log() * m.vector).abs().sqrt().mean()
    ),
    "not finite from the filler": lambda m, h, mask, b: squares(
        m.head(1 / (h[mask] - 1) / m.vector)
    ),
    "cross-entropy": lambda m, h, mask, b: F.cross_entropy(m.head(h)[mask], b["labels"][mask]),
    "mask made twice": lambda m, h, mask, b: F.cross_entropy(
        m.head(m.norm(h[b["labels"] > 0])),
        b["labels"].view(-1)[(b["labels"] > 0).view(-1)],
        torch.arange(1.0, 1 + CLASSES, dtype=h.dtype),
        label_smoothing=0.1,
    ),
    "other losses": lambda m, h, mask, b: (
        F.binary_cross_entropy(h[mask].sigmoid(), b["target"][mask].sigmoid())
        + F.smooth_l1_loss(h[b["labels"] > 0], b["target"][b["labels"] > 0])
        + F.kl_div(h[mask].log_softmax(1), b["target"][mask].softmax(1), reduction="batchmean")
        + F.cosine_similarity(h[mask], m.table(b["labels"][mask])).mean()
        + F.cross_entropy(h[mask], b["target"][mask].softmax(-1))
    ),
    "equal masks": lambda m, h, mask, b: F.cross_entropy(
        m.head(h).view(-1, CLASSES)[mask.view(-1) == 1], b["labels"][b["labels"] >= 0]
    ),
    "numel": lambda m, h, mask, b: h[mask].exp().sum() / max(h[mask].numel(), 1),
    "item": lambda m, h, mask, b: (h * mask[..., None]).sum() / (mask.sum().item() + 1e-3),
    "masked_select": lambda m, h, mask, b: (
        squares(m.head(h.masked_select(mask[..., None]).view(-1, WIDTH)))
        + (h[mask.unsqueeze(-1).expand_as(h)] - b["target"][mask].flatten()).abs().mean()
    ),
    "masked_scatter": lambda m, h, mask, b: squares(
        h.masked_scatter(mask[..., None], m.body(b["target"][mask]))
    ),
    "twice": lambda m, h, mask, b: squares(h[mask][b["labels"][mask] != 2]),
    "mixed indices": lambda m, h, mask, b: squares(m.head(h)[mask, b["labels"][mask]]),
    "made to size": lambda m, h, mask, b: (
        F.mse_loss(h[mask], torch.ones(h[mask].shape, dtype=h.dtype))
        + F.mse_loss(h[mask], m.vector.expand(h[mask].shape[0], -1))
        + F.mse_loss(h[mask], torch.zeros_like(h[mask]).type_as(h[mask]))
    ),
    "joined": lambda m, h, mask, b: squares(torch.cat([h[mask], h[mask].sin()], 1)),
    "vmap": lambda m, h, mask, b: squares(
        torch.vmap(lambda row, own: (m.head(m.norm(row)).tanh() * own[:, None]).sum(0), out_dims=1)(
            h, mask
        )
    ),
    **{
        function.__name__: function
        for function in (
            *(assigns_vector, assigns_results, assigns_along_later_axes, changes_the_selection),
            *(assigns_by_indices, routes, routes_with_index_add, reads_by_nonzero),
            *(reads_columns_of_nonzero, picks_its_labels, ctc, ends_of_rows, masks_under_vmap),
            *(skips_if_empty, picks_two_in_each_row, converts_a_module),
            has_a_target_with_no_gradient,
        )
    },
}
"""Microbatches give the whole batch's result for these."""


def fills_in_order(m, h, mask, b):
    h[mask.cumsum(1).eq(1) & mask] = m.norm(h.mean(1))
    return squares(h)


def moves_entries(m, h, mask, b):
    out = h.clone()
    out[mask.flip(1)] = h[mask] * b["target"][mask]
    return squares(out)


ACROSS_ROWS = {
    "moved": moves_entries,
    "sum": lambda m, h, mask, b: h[mask].sum(0).square().sum(),
    "extremes": lambda m, h, mask, b: (
        h[mask].max() + h[mask].amin(0).sum() + h[mask].logsumexp(0).sum()
    ),
    "whitened": lambda m, h, mask, b: (
        ((h[mask] - h[mask].mean(0)) / h[mask].std(0) * m.vector).pow(3).mean() + h[mask].var(False)
    ),
    "softmax": lambda m, h, mask, b: (h[mask].log_softmax(0) * b["target"][mask].cumsum(0)).norm(),
    "mask from the model": lambda m, h, mask, b: h[h > 0].log().mean(),
    "end to end": lambda m, h, mask, b: squares(torch.cat([h[mask], h[~mask] * 2, h[:, 0]])),
    "another mask's rows": lambda m, h, mask, b: squares(
        h.masked_scatter(mask.flip(1)[..., None], m.body(b["target"][mask]))
    ),
    "as many labels": lambda m, h, mask, b: F.cross_entropy(
        m.head(h[mask.cumsum(1).eq(1) & mask]), b["labels"][:, 1]
    ),
    "in order": fills_in_order,
}
