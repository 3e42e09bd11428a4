"""Piper's own operation for attention to some blocks of keys, such as one step of a ring.

Each step passes on the queries and the result so far. In the backward pass every step needs only the
final result (Dao, 2023), so the last one alone saves anything of its own, and hands that back with the
cotangent. The kernels are torch code, whatever the model's framework.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from piper.frontends.dividing.attention.footprint import footprint_of
from piper.frontends.dividing.attention.specs import StepSignature, StepSpec, TileSpec
from piper.frontends.dividing.attention.tiles import AttentionTile, Weighted, widened
from piper.frontends.protocol import Arrays, OwnRegion, Segment
from piper.frontends.util.arrays import as_tensor
from piper.ir.regions import Array, Footprint


class AttentionStep(StepSpec, OwnRegion):
    """The payload of the operation for one step of attention."""

    def code(self, segment: Segment) -> "AttentionCode":
        [operation] = segment.operations
        return AttentionCode(
            self,
            tuple(segment.values[value] for value in segment.inputs),
            tuple(map(segment.inputs.index, operation.inputs)),
            tuple(segment.values[value] for value in segment.outputs),
            tuple(map(operation.inputs.index, segment.gradient_inputs)),
        )


class AttentionCode(StepSignature):
    """The `Code` of a step, and its `Kernels` too."""

    @cached_property
    def key(self) -> str:
        return f"attention {hashlib.sha1(repr(self).encode()).hexdigest()}"

    @cached_property
    def footprint(self) -> Footprint:
        return footprint_of(self)

    def keeping_matmuls(self) -> "AttentionCode":
        return self

    def regathering(self, positions: Sequence[int]) -> "AttentionCode":
        return replace(self, regathered=tuple(positions))

    def load(self, device: torch.device) -> "AttentionCode":
        return self

    load_compiled = load

    @torch.inference_mode()
    def forward(self, inputs: Arrays, weights: Arrays, seed: int) -> tuple[Arrays, Any]:
        step, given = self.step, [inputs[at] for at in self.operands]
        queries, others = as_tensor(given[0]), given[step.carried :]
        so_far = self._nothing(queries) if step.begins else self._unpacked(*given[1:3])
        for spec, tile, picks in self._tiles(queries, others, seed):
            merged = Weighted(*(_half(x, spec.queries, picks) for x in so_far)).merge(
                tile.forward()
            )
            pairs = zip(so_far, merged, strict=True)
            so_far = Weighted(*(_with_half(x, half, spec.queries, picks) for x, half in pairs))
        statistics = torch.stack([so_far.top, so_far.total])
        if not step.ends:
            output = _padded(so_far.output, self.outputs[1]).expand(self.outputs[1].shape)
            return [queries, output, statistics], (others, seed)
        output = so_far.output.transpose(1, 2).to(queries.dtype).contiguous()
        return [output], (others, seed, queries, output, statistics)

    @torch.inference_mode()
    def backward(
        self, saved: Any, cotangents: Arrays, weights: Arrays, gradients: Arrays
    ) -> tuple[Arrays, Arrays]:
        step, (others, seed, *final) = self.step, saved
        if step.ends:
            queries, output, statistics = final
            cotangent, output = (as_tensor(x).transpose(1, 2) for x in (cotangents[0], output))
            of_queries = torch.zeros_like(queries)
            carried = None
        else:
            of_queries, carried, statistics = cotangents
            widths = of_queries.shape[-1], self._value_width, self._value_width
            parts = zip(carried, widths, strict=True)
            queries, output, cotangent = (x[..., :n].to(of_queries.dtype) for x, n in parts)
        of_sources = [torch.zeros_like(as_tensor(source)) for source in others[: step.sources]]
        for spec, tile, picks in self._tiles(queries, others, seed):
            own, *whole = (_half(x, spec.queries, picks) for x in (cotangent, output, *statistics))
            term, *of_block = tile.backward(own, Weighted(*whole))
            term += _half(of_queries, spec.queries, picks)
            of_queries = _with_half(of_queries, term, spec.queries, picks)
            _add_to_block(of_sources[spec.source], torch.cat(of_block, -1), spec, picks)
        results = [of_queries]
        if not step.begins:
            like = self.inputs[self.operands[1]]
            if carried is None:
                handed_back = queries, output, cotangent
                carried = torch.stack([_padded(x.to(statistics.dtype), like) for x in handed_back])
            results += [carried, statistics]
        return [(results + of_sources)[at].contiguous() for at in self.varied], gradients

    def backward_inputs(
        self, saved: Any, cotangents: Arrays, weights: Arrays
    ) -> tuple[Arrays, Any]:
        return self.backward(saved, cotangents, weights, ())[0], ()

    def backward_weights(self, rest: Any, gradients: Arrays) -> Arrays:
        return gradients

    @property
    def _value_width(self) -> int:
        queries, source = (self.inputs[self.operands[at]] for at in (0, self.step.carried))
        return source.shape[-1] - queries.shape[-1]

    def _nothing(self, queries: torch.Tensor) -> Weighted:
        wide = widened(queries.dtype)
        total = queries.new_zeros(queries.shape[:3], dtype=wide)
        output = total[..., None].expand(*total.shape, self._value_width)
        return Weighted(output, total + torch.finfo(wide).min, total)

    def _unpacked(self, output: torch.Tensor, statistics: torch.Tensor) -> Weighted:
        return Weighted(output[0, ..., : self._value_width], *statistics)

    def _tiles(
        self, queries: torch.Tensor, others: Arrays, seed: int
    ) -> Iterator[tuple[TileSpec, AttentionTile, torch.Tensor]]:
        step, tensors = self.step, list(map(as_tensor, others))
        picks, width = tensors[-1].long() if _has_picks(step) else tensors[0], queries.shape[-1]
        for number, spec in enumerate(step.tiles):
            block = tensors[spec.source]
            if spec.block is not None:
                block = block.index_select(0, picks[spec.block][None])[0]
            block = _half(block, spec.keys, picks)
            mask = None if spec.mask is None else tensors[step.sources + spec.mask]
            if mask is not None:
                mask = _half(_half(mask, spec.queries, picks, -2), spec.keys, picks, -1)
            tile_queries = _half(queries, spec.queries, picks)
            keys, values = block[..., :width], block[..., width:]
            options = spec.is_causal, step.scale, step.dropout, hash((seed, number)) % 2**63
            yield spec, AttentionTile(tile_queries, keys, values, mask, *options), picks


def _has_picks(step: StepSpec) -> bool:
    return any((tile.block, tile.queries, tile.keys) != (None, None, None) for tile in step.tiles)


def _padded(array: torch.Tensor, like: Array) -> torch.Tensor:
    missing = like.shape[-1] - array.shape[-1]
    return torch.nn.functional.pad(array, (0, missing)) if missing else array


def _half(
    array: torch.Tensor, place: int | None, picks: torch.Tensor, axis: int = 2
) -> torch.Tensor:
    """The half of `array` that `picks[place]` names, or all of a mask's axis that is broadcast.

    The pick is read on the device, so the host need not know which device it drives.
    """
    if place is None or array.shape[axis] == 1:
        return array
    axis %= array.ndim
    return (
        torch.unflatten(array, axis, (2, -1)).index_select(axis, picks[place][None]).squeeze(axis)
    )


def _with_half(
    array: torch.Tensor, half: torch.Tensor, place: int | None, picks: torch.Tensor
) -> torch.Tensor:
    if place is None:
        return half
    halves = torch.unflatten(array, 2, (2, -1))
    return halves.index_copy(2, picks[place][None], half.unsqueeze(2)).flatten(2, 3)


def _add_to_block(
    source: torch.Tensor, term: torch.Tensor, spec: TileSpec, picks: torch.Tensor
) -> None:
    if spec.keys is not None:
        zeros = term.new_zeros(()).expand(*term.shape[:2], 2 * term.shape[2], term.shape[3])
        term = _with_half(zeros, term, spec.keys, picks)
    if spec.block is None:
        source += term
    else:
        source.index_add_(0, picks[spec.block][None], term[None])
