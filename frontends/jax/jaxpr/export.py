"""JAX functions on their way to a worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax

from piper.errors import CaptureError
from piper.frontends.jax.jaxpr.equations import plain_struct
from piper.frontends.state.shard_spec import ShardMetadata

_GPU_KERNELS = (
    *(
        f"__cudnn$fmha{bias}Softmax{dropout}{backward}"
        for bias in ("", "ScaleBias")
        for dropout in ("", "Dropout")
        for backward in ("", "Backward")
    ),
    "__cudnn$fmhaSoftmaxF8",
    "__cudnn$fmhaSoftmaxBackwardF8",
    "__cudnn$blockScaledDot",
    "__cudnn$fusion",
    "__gpu$xla.gpu.triton",
    "triton_kernel_call",
    "triton_kernel_call_ffi",
)
"""The kernels of cuDNN and Triton. `jax.export` refuses them because another version of JAX may
not load them, but a worker has the same version as its driver."""


class ExportedFunction:
    """A function from flat arrays to flat arrays, as StableHLO. Jaxprs cannot be pickled."""

    def __init__(self, function: Callable[..., Sequence[Any]], arguments: Sequence[Any]) -> None:
        jitted = jax.jit(lambda *given: tuple(function(*given)))
        structs = [plain_struct(each) for each in arguments]
        allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in _GPU_KERNELS]
        failures = []
        # Some operations lower only where their platform's plug-in is installed.
        for platforms in (("cpu", "cuda"), ("cpu",), ("cuda",)):
            export = jax.export.export(jitted, platforms=platforms, disabled_checks=allowed)
            try:
                self._data = bytes(export(*structs).serialize())
                return
            except Exception as error:
                failures.append(error)
        _, for_cpus, for_gpus = failures
        raise CaptureError(
            f"jax.export refuses a kernel: {for_cpus}\nAnd for GPUs: {for_gpus}"
        ) from for_cpus

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExportedFunction) and other._data == self._data

    def __hash__(self) -> int:
        return hash(self._data)

    def __getstate__(self) -> dict[str, Any]:
        return {"_data": self._data}

    @cached_property
    def exported(self) -> jax.export.Exported:
        return jax.export.deserialize(bytearray(self._data))

    @cached_property
    def call(self) -> Callable[..., Any]:
        """To be called under `jax.jit`."""
        return self.exported.call


@dataclass(frozen=True)
class UpdateStep:
    """One exported function of an optimizer's update.

    It takes (weights, their gradients, changed state, other state, the totals so far).
    """

    function: ExportedFunction
    names: tuple[str, ...]
    changed: tuple[int, ...]
    read: tuple[int, ...]


@dataclass(frozen=True)
class ExportedUpdate:
    """One worker's update. A round returns local statistics; a step, new weights and changed state."""

    state: tuple[tuple[ShardMetadata, str | None], ...]
    """Each array of the optimizer's state, and the weight that it belongs to."""
    rounds: tuple[UpdateStep, ...]
    steps: tuple[UpdateStep, ...]
