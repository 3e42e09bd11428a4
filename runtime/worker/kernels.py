"""The kernels that a worker has made, kept for later shapes and plans that need the same ones."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from cachetools import LRUCache

from piper.frontends.experts import GroupedCode, KernelsByShape
from piper.frontends.protocol import Arrays, Code, Compilable, Kernels
from piper.ir.expert_kernels import ExpertKernels
from piper.ir.recomputation import Repeated
from piper.runtime.worker.moe.tiled_experts import Tiled

MOST_KERNELS = 256
AnyCode = Code | Repeated | ExpertKernels


class KernelCache:
    """The kernels that were last loaded on a device, by their code. With `compiles`, compiled ones."""

    def __init__(self, device: torch.device, compiles: bool = False) -> None:
        self._device, self._compiles = device, compiles
        self._kernels: LRUCache[tuple[type, str], Any] = LRUCache(MOST_KERNELS)
        self.groups_experts = device.type == "cuda"
        """A CPU runs experts tile by tile: its calls cost little, and a tile stays in its cache."""

    def load(self, code: AnyCode) -> Kernels:
        if isinstance(code, ExpertKernels):
            tiles = {size: self.load(cast(Code, tile)) for size, tile in code.tiles.items()}
            return Tiled(code, tiles, self._load_grouped(cast(GroupedCode | None, code.grouped)))
        if isinstance(code, Repeated):
            return _Recomputing(self.load(cast(Code, code.inner)))
        key = type(code), code.key
        if key not in self._kernels:
            load = cast(Compilable, code).load_compiled if self._compiles else code.load
            self._kernels[key] = load(self._device)
        return cast(Kernels, self._kernels[key])

    def _load_grouped(self, code: GroupedCode | None) -> KernelsByShape | None:
        if code is None or not self.groups_experts:
            return None
        key = type(code), code.key
        if key not in self._kernels:
            by_shape = code.load(self._device, self._compiles)
            self._kernels[key] = by_shape and functools.lru_cache(MOST_KERNELS)(by_shape)
        return cast(KernelsByShape | None, self._kernels[key])

    def forget(self, codes: Iterable[AnyCode], but: Iterable[AnyCode]) -> None:
        """Drops the kernels of a shape that has gone, `but` for those that other shapes share."""
        for key in set(_keys(codes)).difference(_keys(but)):
            self._kernels.pop(key, None)


def _keys(codes: Iterable[AnyCode]) -> Iterator[tuple[type, str]]:
    """Yields the cache's keys for these codes and the codes within them."""
    for code in codes:
        if isinstance(code, ExpertKernels):
            yield from _keys(cast(Code, tile) for tile in code.tiles.values())
            if code.grouped:
                yield type(code.grouped), code.grouped.key
        elif isinstance(code, Repeated):
            yield from _keys([cast(Code, code.inner)])
        else:
            yield type(code), code.key


@dataclass(frozen=True)
class _Recomputing:
    """Kernels with activation recomputation.

    The forward pass saves only its inputs and the seed, which are enough to run it again.
    """

    inner: Kernels

    def forward(self, inputs: Arrays, weights: Arrays, seed: int) -> tuple[Arrays, Any]:
        return self.inner.forward(inputs, weights, seed)[0], (inputs, seed)

    def _recompute(self, saved: Any, weights: Arrays) -> Any:
        inputs, seed = saved
        return self.inner.forward(inputs, weights, seed)[1]

    def backward(
        self, saved: Any, cotangents: Arrays, weights: Arrays, gradients: Arrays
    ) -> tuple[Arrays, Arrays]:
        return self.inner.backward(self._recompute(saved, weights), cotangents, weights, gradients)

    def backward_inputs(
        self, saved: Any, cotangents: Arrays, weights: Arrays
    ) -> tuple[Arrays, Any]:
        return self.inner.backward_inputs(self._recompute(saved, weights), cotangents, weights)

    def backward_weights(self, rest: Any, gradients: Arrays) -> Arrays:
        return self.inner.backward_weights(rest, gradients)
