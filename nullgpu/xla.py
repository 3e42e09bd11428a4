"""Compiles a plan's JAX kernels for an H100, ahead of time. XLA needs no GPU for that, only its plug-in."""

import os
from collections.abc import Iterator
from functools import cache
from typing import Any

import jax
from jax.experimental import topologies

from piper.frontends.jax.kernels.batched_experts import BatchedExperts
from piper.frontends.jax.kernels.code import JaxCode
from piper.frontends.jax.kernels.partition import ExportedKernel
from piper.graph import ir_of
from piper.plan import Plan

_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
}
"""
"""The figures are those of XLA's own description, h100_sxm.txtpb."""


@cache
def _h100() -> Any:
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.devices()  # which loads the plug-in
    topology = topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def lowered_kernels(plan: Plan) -> Iterator[jax.stages.Lowered]:
    """Each pass of each distinct region, as a worker on an H100 would hand it to XLA."""
    regions = ir_of(plan.graph).trace.regions
    codes = {
        each.kernels.key: each.kernels for each in regions if isinstance(each.kernels, JaxCode)
    }
    for code in codes.values():
        yield from map(_lowered, code.exported.kernels.values())


def lowered_experts(code: BatchedExperts, experts: int, rows: int) -> dict[str, jax.stages.Lowered]:
    """Each pass of so many experts in one call, with so many rows each."""
    assert code.kernels
    return {name: _lowered(k, experts=experts, rows=rows) for name, k in code.kernels.items()}


def _lowered(kernel: ExportedKernel, **sizes: int) -> jax.stages.Lowered:
    """`sizes` are those that were symbolic in the export."""
    arguments = [
        jax.ShapeDtypeStruct(
            [sizes.get(str(n), n) for n in each.shape], each.dtype, sharding=_h100()
        )
        for each in kernel.function.exported.in_avals
    ]
    lowered: jax.stages.Lowered = kernel.jitted().lower(*arguments)
    return lowered
