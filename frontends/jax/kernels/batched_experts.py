"""The kernels of all of a device's JAX experts at once, made of batched matmuls.

`jax.lax.ragged_dot` would need no padding. But on CPUs and on CUDA, XLA makes of it a dense product of
every expert with every row, masked. So each expert is given equally many rows, and its function is mapped.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import jax
import torch

from piper.frontends.experts import KernelsByShape
from piper.frontends.jax.kernels.code import JaxCode, JaxKernels, forward_of, joint_of
from piper.frontends.jax.kernels.partition import ExportedKernel, JaxPasses
from piper.frontends.jax.kernels.weight_casts import taking_cast
from piper.frontends.protocol import Segment
from piper.ir.regions import Array, Footprint


class BatchedExperts:
    """The `GroupedCode` for JAX in the driver. It is pickled as `ExportedExperts`."""

    is_ragged = False

    def __init__(
        self,
        row: Segment,
        x64: bool,
        keeps_matmuls: bool = False,
        casts: Mapping[int, Array] | None = None,
    ) -> None:
        """`row` is one expert on one row. `casts` are the stacks that come in a narrower type."""
        self._row, self._x64, self._keeps_matmuls, self._casts = row, x64, keeps_matmuls, casts
        self.footprint = cache(self._footprint)
        self._taking_cast: dict[tuple[int, ...], BatchedExperts] = {}

    @cached_property
    def key(self) -> str:
        with jax.enable_x64(self._x64):
            expert = JaxCode.of(self._row, self._x64)
        key = f"{expert.key} batched{' keeping matmuls' if self._keeps_matmuls else ''}"
        return f"{key} taking {list(self._casts)} cast" if self._casts else key

    def keeping_matmuls(self) -> "BatchedExperts":
        return self._keeping_matmuls

    @cached_property
    def _keeping_matmuls(self) -> "BatchedExperts":
        return BatchedExperts(self._row, self._x64, keeps_matmuls=True, casts=self._casts)

    def taking_cast(self, casts: Mapping[int, Array]) -> "BatchedExperts":
        variant = BatchedExperts(self._row, self._x64, self._keeps_matmuls, casts)
        return self._taking_cast.setdefault(tuple(casts), variant)

    def _footprint(self, experts: int, rows: int) -> Footprint | None:
        with jax.enable_x64(self._x64):
            return self._passes(experts, rows).footprint() if self.kernels else None

    @cached_property
    def kernels(self) -> dict[str, ExportedKernel] | None:
        """For any number of experts and rows, as only a worker knows them."""
        try:
            with jax.enable_x64(self._x64):
                return self._passes(*jax.export.symbolic_shape("experts, rows")).kernels()
        except Exception:  # some primitive has no rule for vmap, or for symbolic sizes
            return None

    def _passes(self, experts: Any, rows: Any) -> JaxPasses:
        row, expert = self._row, forward_of(self._row)
        values = list(row.values)
        for value in (*row.inputs, *row.outputs):
            values[value] = replace(
                row.values[value], shape=(experts, rows, row.values[value].shape[1])
            )
        for value in row.weights:
            values[value] = replace(row.values[value], shape=(experts, *row.values[value].shape))

        def on_rows(rows: Any, *weights: Any) -> list[Any]:
            return [jax.vmap(lambda row: expert(row[None], *weights)[0][0])(rows)]

        joint = joint_of(replace(row, values=values), jax.vmap(on_rows))
        joint = taking_cast(joint, self._casts) if self._casts else joint
        return JaxPasses(joint, self._keeps_matmuls)

    def load(self, device: torch.device, compiles: bool) -> KernelsByShape | None:
        return ExportedExperts(self.key, self.kernels).load(device, compiles)

    def __reduce__(self) -> tuple[Any, ...]:
        return ExportedExperts, (self.key, self.kernels)


@dataclass(frozen=True)
class ExportedExperts:
    """What a worker gets of `BatchedExperts`."""

    key: str
    kernels: dict[str, ExportedKernel] | None
    is_ragged = False

    def load(self, device: torch.device, compiles: bool) -> KernelsByShape | None:
        if self.kernels is None:
            return None
        kernels = JaxKernels(self.kernels)  # which XLA compiles for each shape that it meets
        return lambda experts, rows: kernels
