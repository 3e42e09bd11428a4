"""Attention of some queries to some keys, with the statistics by which such tiles are merged.

Flash attention runs where it can. Masks and dropout take matmuls around a softmax, a few queries at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from piper.frontends.util import torch_internals

_MOST_SCORES = 2**25
"""How many scores may exist at once, without flash attention."""


class Weighted(NamedTuple):
    """The values weighted by a softmax over the keys so far."""

    output: torch.Tensor
    top: torch.Tensor
    total: torch.Tensor
    """For each query, the sum of `exp(scores - top)`. As one log-sum-exp, the two would be rounded
    together where a mask has added a huge number to all the scores."""

    def merge(self, other: "Weighted") -> "Weighted":
        top = torch.maximum(self.top, other.top)
        ours, theirs = (each.total * (each.top - top).exp() for each in (self, other))
        total = ours + theirs
        share = theirs / _positive(total)
        return Weighted(torch.lerp(self.output, other.output, share[..., None]), top, total)


def _positive(total: torch.Tensor) -> torch.Tensor:
    """A query that sees no key has a total of 0, and gets zeros."""
    return total.clamp(min=torch.finfo(total.dtype).tiny)


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@dataclass(frozen=True)
class AttentionTile:
    """Attention of some queries to one block of keys, under both the mask and `is_causal`.

    Its arrays are `[rows, heads, tokens, width]`. Keys and values may have fewer heads.
    """

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    mask: torch.Tensor | None
    is_causal: bool
    scale: float
    dropout: float
    seed: int

    @property
    def _operands(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.queries, self.keys, self.values

    @property
    def _is_flash(self) -> bool:
        is_plain = self.mask is None and not self.dropout
        return is_plain and torch_internals.has_flash_attention(*self._operands, self.is_causal)

    def forward(self) -> Weighted:
        wide = widened(self.queries.dtype)
        if self._is_flash:
            output, top = torch_internals.flash_attention(
                *self._operands, self.is_causal, self.scale
            )
            return Weighted(output.to(wide), top, torch.ones_like(top))
        chunks = []
        for _, scores, kept in self._chunks():
            top = scores.amax(-1).clamp(min=torch.finfo(wide).min)
            weights = (scores - top[..., None]).exp()
            total = weights.sum(-1)
            weights = (weights * kept / _positive(total)[..., None]).to(self.values.dtype)
            chunks.append((self._times(weights, self.values).to(wide), top, total))
        return Weighted(*(torch.cat(each, 2) for each in zip(*chunks, strict=True)))

    def backward(self, cotangent: torch.Tensor, whole: Weighted) -> list[torch.Tensor]:
        """Its terms of the gradients of the queries, the keys and the values.

        `whole` is the result over all keys, which has the type of the queries.
        """
        if self._is_flash:
            results = whole.output, whole.top + whole.total.log()
            return torch_internals.flash_attention_backward(
                cotangent, *self._operands, *results, self.is_causal, self.scale
            )
        narrow, wide = self.queries.dtype, widened(self.queries.dtype)
        of_queries = []
        of_keys, of_values = (torch.zeros_like(x, dtype=wide) for x in (self.keys, self.values))
        for rows, scores, kept in self._chunks():
            own, (output, top, total) = cotangent[:, :, rows], (x[:, :, rows] for x in whole)
            weights = (scores - top[..., None]).exp() / _positive(total)[..., None]
            of_values += self._by_key((weights * kept).to(narrow), own)
            mean = (own.to(wide) * output).sum(-1, keepdim=True)
            of_weights = self._times(own, self.values.mT).to(wide) * kept
            of_scores = (weights * (of_weights - mean) * self.scale).to(narrow)
            of_queries.append(self._times(of_scores, self.keys))
            of_keys += self._by_key(of_scores, self.queries[:, :, rows])
        return [torch.cat(of_queries, 2), of_keys.to(narrow), of_values.to(narrow)]

    def _chunks(self) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor | float]]:
        """Some queries, their scores, and what dropout multiplies their weights by."""
        rows, heads, queries, _ = self.queries.shape
        device, keys = self.queries.device, self.keys.shape[2]
        size = max(1, _MOST_SCORES // (rows * heads * keys))
        generator = torch.Generator(device).manual_seed(self.seed) if self.dropout else None
        for start in range(0, queries, size):
            chunk = slice(start, start + size)
            scores = self._times(self.queries[:, :, chunk], self.keys.mT)
            scores = scores.to(widened(scores.dtype)) * self.scale
            if self.mask is not None:
                mask = self.mask[..., chunk, :] if self.mask.shape[-2] > 1 else self.mask
                scores = (
                    scores + mask if mask.is_floating_point() else scores.where(mask, -torch.inf)
                )
            if self.is_causal:
                seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=device).tril(start)
                scores = scores.where(seen, -torch.inf)
            kept: torch.Tensor | float = 1.0
            if generator:
                kept = torch.empty_like(scores).bernoulli_(1 - self.dropout, generator=generator)
                kept /= (1 - self.dropout) or 1
            yield chunk, scores, kept

    def _grouped(self, by_query: torch.Tensor) -> torch.Tensor:
        """With all the queries that share a head of keys along one axis."""
        return by_query.reshape(len(by_query), self.keys.shape[1], -1, by_query.shape[-1])

    def _times(self, by_query: torch.Tensor, by_key: torch.Tensor) -> torch.Tensor:
        return (self._grouped(by_query) @ by_key).reshape(*by_query.shape[:3], -1)

    def _by_key(self, weights: torch.Tensor, by_query: torch.Tensor) -> torch.Tensor:
        return self._grouped(weights).mT @ self._grouped(by_query)
