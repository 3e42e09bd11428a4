"""Runs one expert's kernels over the rows of each of a device's experts, a tile at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch

from piper.frontends.protocol import Arrays, Kernels
from piper.frontends.util.arrays import as_tensor, dtype_of
from piper.ir.expert_kernels import ExpertKernels
from piper.runtime.worker.moe.token_dispatcher import Route, check_counts


def tiles_for(rows: int, sizes: Sequence[int]) -> list[int]:
    """Sizes, given in ascending order, that cover `rows` with few calls and little padding."""
    *smaller, size = sizes
    whole, rest = divmod(rows, size)
    if not rest:
        return [size] * whole
    finer = tiles_for(rest, smaller) if smaller else [size]
    overhead = sizes[0] // 2  # what a call costs, in rows
    return [size] * whole + (finer if sum(finer) + overhead * (len(finer) - 1) < size else [size])


class _Tiling:
    """Where each row lies among the tiles.

    Rows come device by device and then expert by expert. Tiles are expert by expert, and padded.
    """

    def __init__(self, counts: np.ndarray, sizes: Sequence[int], device: torch.device) -> None:
        self.tiles: list[tuple[int, slice]] = []
        starts = (counts.cumsum() - counts.ravel()).reshape(counts.shape)
        sources, places, end = [np.zeros(0, int)], np.zeros(counts.sum(), int), 0
        for expert in range(counts.shape[1]):
            pairs = zip(starts[:, expert], counts[:, expert], strict=True)
            own = np.concatenate([np.arange(start, start + count) for start, count in pairs])
            places[own] = end + np.arange(len(own))
            chosen = tiles_for(len(own), sizes)
            # Padding repeats real rows: an expert need not be finite on zeros.
            sources.append(np.resize(own, sum(chosen)))
            for size in chosen:
                self.tiles.append((expert, slice(end, end := end + size)))
        self._sources, self._places = (
            _on(device, each) for each in (np.concatenate(sources), places)
        )

    def pad(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.index_select(0, self._sources)

    def pad_with_zeros(self, rows: torch.Tensor) -> torch.Tensor:
        padded = rows.new_zeros(len(self._sources), rows.shape[1])
        return padded.index_copy_(0, self._places, rows)

    def join(self, tiles: Arrays, empty: torch.Tensor) -> torch.Tensor:
        return torch.cat([empty, *map(as_tensor, tiles)]).index_select(0, self._places)


def _on(device: torch.device, indices: np.ndarray) -> torch.Tensor:
    tensor = torch.from_numpy(indices)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


@dataclass(frozen=True)
class _Saved:
    tiling: _Tiling
    tiles: list[Any]
    no_rows: torch.Tensor
    """Of the inputs' width and type, for a device that was sent nothing."""


@dataclass(frozen=True)
class Tiled:
    """The kernels of a layer of experts, made of one expert's kernels for each size of tile."""

    code: ExpertKernels
    kernels: Mapping[int, Kernels]

    def _split(self, stacks: Arrays, positions: Sequence[int] | None = None) -> list[torch.Tensor]:
        shapes = (
            self.code.shapes if positions is None else [self.code.shapes[at] for at in positions]
        )
        tensors = zip(map(as_tensor, stacks), shapes, strict=True)
        return [each.view(each.numel() // math.prod(shape), *shape) for each, shape in tensors]

    def _each(self, tiling: _Tiling, weights: Arrays) -> Iterator[tuple[Kernels, slice, Arrays]]:
        stacks = self._split(weights)
        for expert, rows in tiling.tiles:
            yield self.kernels[rows.stop - rows.start], rows, [stack[expert] for stack in stacks]

    def forward(self, inputs: Arrays, weights: Arrays, seed: int) -> tuple[Arrays, Any]:
        rows, route = as_tensor(inputs[0]), inputs[1]
        if isinstance(route, Route):
            counts = route.counts
        else:
            counts = as_tensor(route).cpu().numpy()[None]
            check_counts(counts, len(rows))
        tiling = _Tiling(counts, sorted(self.kernels), rows.device)
        padded = tiling.pad(rows)
        results = [k.forward([padded[own]], w, seed) for k, own, w in self._each(tiling, weights)]
        result = self.code.result
        empty = rows.new_empty(0, result.shape[1], dtype=dtype_of(result))
        saved = _Saved(tiling, [saved for _, saved in results], rows.new_empty(0, rows.shape[1]))
        return [tiling.join([outputs[0] for outputs, _ in results], empty)], saved

    def _passed_back(self, saved: _Saved, results: Sequence[Arrays]) -> Arrays:
        if not self.code.passes_back:
            return []
        return [saved.tiling.join([each[0] for each in results], saved.no_rows)]

    def _adding(self, tiling: _Tiling, gradients: Arrays) -> Iterator[list[Any]]:
        """For each tile, its expert's sums so far, to be replaced in the list by the new ones."""
        stacks = self._split(gradients, self.code.trained)
        for expert, tiles in groupby(tiling.tiles, lambda tile: tile[0]):
            views = [stack[expert] for stack in stacks]
            sums = list(views)
            yield from (sums for _ in tiles)
            for view, total in zip(views, sums, strict=True):
                if total is not view:
                    view.copy_(as_tensor(total))

    def backward(
        self, saved: Any, cotangents: Arrays, weights: Arrays, gradients: Arrays
    ) -> tuple[Arrays, Arrays]:
        tiling, results = saved.tiling, []
        padded = tiling.pad_with_zeros(as_tensor(cotangents[0]))
        work = zip(
            self._adding(tiling, gradients), self._each(tiling, weights), saved.tiles, strict=True
        )
        for sums, (kernels, rows, own), kept in work:
            passed, sums[:] = kernels.backward(kept, [padded[rows]], own, list(sums))
            results.append(passed)
        return self._passed_back(saved, results), gradients

    def backward_inputs(
        self, saved: Any, cotangents: Arrays, weights: Arrays
    ) -> tuple[Arrays, Any]:
        tiling = saved.tiling
        padded = tiling.pad_with_zeros(as_tensor(cotangents[0]))
        work = zip(self._each(tiling, weights), saved.tiles, strict=True)
        results = [k.backward_inputs(kept, [padded[rows]], own) for (k, rows, own), kept in work]
        rest = _Saved(tiling, [rest for _, rest in results], saved.no_rows)
        return self._passed_back(saved, [passed for passed, _ in results]), rest

    def backward_weights(self, rest: Any, gradients: Arrays) -> Arrays:
        work = zip(self._adding(rest.tiling, gradients), rest.tiling.tiles, rest.tiles, strict=True)
        for sums, (_, rows), kept in work:
            sums[:] = self.kernels[rows.stop - rows.start].backward_weights(kept, list(sums))
        return gradients
