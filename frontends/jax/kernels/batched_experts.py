"""The kernels of all of a device's JAX experts at once, made of batched matmuls.

`jax.lax.ragged_dot` would need no padding. But on CPUs and on CUDA, XLA makes of it a dense product of
every expert with every row, masked. So each expert is given equally many rows, and its function is mapped.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import jax
import torch

from piper.frontends.experts import KernelsByShape
from piper.frontends.jax.jaxpr.shardings import single_device
from piper.frontends.jax.kernels.code import JaxCode, JaxKernels, forward_of, joint_of, passes_of
from piper.frontends.jax.kernels.partition import ExportedKernel, JaxPasses
from piper.frontends.partition.variants import PLAIN, Variant, WithVariants
from piper.frontends.protocol import Segment
from piper.ir.regions import Footprint


class BatchedExperts(WithVariants):
    """The `GroupedCode` for JAX in the driver. It is pickled as `ExportedExperts`."""

    is_ragged = False

    def __init__(self, row: Segment, x64: bool, variant: Variant = PLAIN) -> None:
        """`row` is one expert on one row."""
        self._row, self._x64, self.variant = row, x64, variant
        self.footprint = cache(self._footprint)

    @cached_property
    def key(self) -> str:
        with single_device(self._x64):
            expert = JaxCode.of(self._row, self._x64)
        return self.variant.key_of(f"{expert.key} batched")

    def _make_variant(self, variant: Variant) -> "BatchedExperts":
        return BatchedExperts(self._row, self._x64, variant)

    def _footprint(self, experts: int, rows: int) -> Footprint | None:
        with single_device(self._x64):
            return self._passes(experts, rows).footprint() if self.kernels else None

    @cached_property
    def kernels(self) -> dict[str, ExportedKernel] | None:
        """For any number of experts and rows, as only a worker knows them."""
        try:
            with single_device(self._x64):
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
        return passes_of(joint, self.variant)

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
