"""JAX functions on their way to a worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax

from piper.errors import CaptureError
from piper.frontends.jax.equations import plain_struct
from piper.frontends.portions import Portion


class Shipped:
    """A function from flat arrays to flat arrays, as StableHLO. Jaxprs cannot be pickled."""

    def __init__(self, function: Callable[..., Sequence[Any]], arguments: Sequence[Any]) -> None:
        jitted = jax.jit(lambda *given: tuple(function(*given)))
        structs = [plain_struct(each) for each in arguments]
        failures = []
        # Some operations lower only where their platform's plug-in is installed.
        for platforms in (("cpu", "cuda"), ("cpu",), ("cuda",)):
            try:
                self._data = bytes(
                    jax.export.export(jitted, platforms=platforms)(*structs).serialize()
                )
                return
            except Exception as error:
                failures.append(error)
        raise CaptureError(f"jax.export refuses a kernel: {failures[1]}") from failures[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shipped) and other._data == self._data

    def __hash__(self) -> int:
        return hash(self._data)

    def __getstate__(self) -> dict[str, Any]:
        return {"_data": self._data}

    @cached_property
    def call(self) -> Callable[..., Any]:
        """To be called under `jax.jit`."""
        return jax.export.deserialize(bytearray(self._data)).call


@dataclass(frozen=True)
class Step:
    """`function` takes (weights, their gradients, changed state, other state, the totals so far)."""

    function: Shipped
    names: tuple[str, ...]
    changed: tuple[int, ...]
    read: tuple[int, ...]


@dataclass(frozen=True)
class Update:
    """One worker's update. A round returns local statistics; a step, new weights and changed state."""

    state: tuple[tuple[Portion, str | None], ...]
    """Each array of the optimizer's state, and the weight that it belongs to."""
    rounds: tuple[Step, ...]
    steps: tuple[Step, ...]
