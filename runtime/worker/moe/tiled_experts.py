"""Runs a device's experts over their rows: all in one call, or one expert and one tile at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch

from piper.frontends.experts import KernelsByShape
from piper.frontends.protocol import Arrays, Kernels
from piper.frontends.util.arrays import as_tensor, dtype_of
from piper.ir.expert_kernels import ExpertKernels
from piper.runtime.worker.moe.tiling import Group, Tile, Tiling, batched_group, ragged_group
from piper.runtime.worker.moe.token_dispatcher import Dropless, Route, check_counts


@dataclass(frozen=True)
class _Saved:
    tiling: Tiling
    tiles: list[Any]
    no_rows: torch.Tensor
    """Of the inputs' width and type, for a device that was sent nothing."""


@dataclass(frozen=True)
class Tiled:
    """The kernels of a layer of experts, made of the kernels of its tiles."""

    code: ExpertKernels
    kernels: Mapping[int, Kernels]
    """One expert's, by the size of the tile."""
    grouped: KernelsByShape | None

    @property
    def _is_ragged(self) -> bool:
        return bool(self.code.grouped and self.code.grouped.is_ragged)

    def _group(self, counts: np.ndarray, is_steady: bool) -> Group | None:
        if not (self.grouped and counts.any()):
            return None
        return ragged_group(counts, is_steady) if self._is_ragged else batched_group(counts)

    def _kernels_of(self, tiling: Tiling, tile: Tile) -> Kernels:
        if tile.expert is not None:
            return self.kernels[tile.rows.stop - tile.rows.start]
        assert self.grouped and tiling.group
        return self.grouped(len(tiling.group.shares), tile.rows.stop)

    def _weights(self, tiling: Tiling, weights: Arrays) -> Iterator[Arrays]:
        """Those of each tile."""
        stacks = list(map(_stacked, weights, self.code.shapes))
        for expert, _ in tiling.tiles:
            yield stacks if expert is None else [stack[expert] for stack in stacks]

    def forward(self, inputs: Arrays, weights: Arrays, seed: int) -> tuple[Arrays, Any]:
        rows, route = as_tensor(inputs[0]), inputs[1]
        if isinstance(route, Route):
            counts = route.counts
        else:
            counts = as_tensor(route).cpu().numpy()[None]
            check_counts(counts, len(rows))
        group = self._group(counts.sum(0), is_steady=not isinstance(route, Dropless))
        tiling = Tiling(counts, group, sorted(self.kernels), rows.device)
        padded, answers, kept = tiling.pad(rows), [], []
        shares = [group.shares] if group and self._is_ragged else []
        for tile, own in zip(tiling.tiles, self._weights(tiling, weights), strict=True):
            given = [tiling.part(padded, tile), *shares]
            [answer], saved = self._kernels_of(tiling, tile).forward(given, own, seed)
            answers.append(as_tensor(answer))
            kept.append(saved)
        result = self.code.result
        empty = rows.new_empty(0, result.shape[1], dtype=dtype_of(result))
        return [tiling.join(answers, empty)], _Saved(tiling, kept, rows.new_empty(0, rows.shape[1]))

    def _passed_back(self, saved: _Saved, results: Sequence[Arrays]) -> Arrays:
        if not self.code.passes_back:
            return []
        return [saved.tiling.join([as_tensor(each[0]) for each in results], saved.no_rows)]

    def _add(
        self, saved: _Saved, gradients: Arrays, add: Callable[[Tile, Any, Arrays], Arrays]
    ) -> Arrays:
        """The new sums. `add(tile, what it saved, the sums so far of its weights)` gives a tile's."""
        shapes = [self.code.shapes[position] for position in self.code.trained]
        work = zip(saved.tiling.tiles, saved.tiles, strict=True)
        for expert, tiles in groupby(work, lambda pair: pair[0].expert):
            if expert is None and all(map(_is_stacked, gradients, shapes)):
                gradients = add(*next(tiles), gradients)  # XLA adds in place only to its own arrays
                continue
            stacks = list(map(_stacked, gradients, shapes))
            views = stacks if expert is None else [stack[expert] for stack in stacks]
            sums: Arrays = views
            for tile, kept in tiles:
                sums = add(tile, kept, list(sums))
            for view, total in zip(views, sums, strict=True):
                if total is not view:
                    view.copy_(as_tensor(total))
        return gradients

    def backward(
        self, saved: Any, cotangents: Arrays, weights: Arrays, gradients: Arrays
    ) -> tuple[Arrays, Arrays]:
        tiling, results = saved.tiling, []
        padded = tiling.pad_with_zeros(as_tensor(cotangents[0]))
        by_tile = self._weights(tiling, weights)

        def add(tile: Tile, kept: Any, sums: Arrays) -> Arrays:
            kernels = self._kernels_of(tiling, tile)
            passed, sums = kernels.backward(kept, [tiling.part(padded, tile)], next(by_tile), sums)
            results.append(passed)
            return sums

        gradients = self._add(saved, gradients, add)
        return self._passed_back(saved, results), gradients

    def backward_inputs(
        self, saved: Any, cotangents: Arrays, weights: Arrays
    ) -> tuple[Arrays, Any]:
        tiling = saved.tiling
        padded = tiling.pad_with_zeros(as_tensor(cotangents[0]))
        work = zip(tiling.tiles, saved.tiles, self._weights(tiling, weights), strict=True)
        results = [
            self._kernels_of(tiling, tile).backward_inputs(kept, [tiling.part(padded, tile)], own)
            for tile, kept, own in work
        ]
        rest = _Saved(tiling, [rest for _, rest in results], saved.no_rows)
        return self._passed_back(saved, [passed for passed, _ in results]), rest

    def backward_weights(self, rest: Any, gradients: Arrays) -> Arrays:
        def add(tile: Tile, kept: Any, sums: Arrays) -> Arrays:
            return self._kernels_of(rest.tiling, tile).backward_weights(kept, sums)

        return self._add(rest, gradients, add)


def _is_stacked(array: Any, shape: tuple[int, ...]) -> bool:
    return len(array.shape) > 0 and tuple(array.shape[1:]) == shape


def _stacked(array: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """`array`, which may be flat, with an axis for the experts and then the `shape` of one's part."""
    tensor = as_tensor(array)
    return tensor.view(tensor.numel() // math.prod(shape), *shape)
