"""Checks the values that `run.set_parameters` is given."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from piper.errors import PiperError
from piper.frontends.captured.model import CapturedModel
from piper.frontends.util.arrays import dtype_of, is_float, on_host
from piper.ir.regions import Array
from piper.runtime.checkpoint.state_source import weight_arrays
from piper.runtime.control.pool import START_UP_SECONDS, WorkerPool
from piper.util import printing


def checked(model: CapturedModel, values: Any, workers: WorkerPool) -> dict[str, torch.Tensor]:
    """Returns `values` as tensors of the run's types, by key. If one rank refuses its own, all do."""
    arrays = weight_arrays(model)

    def read() -> tuple[dict[str, torch.Tensor], set[str]]:
        tensors: dict[str, torch.Tensor] = {}
        for key, value in _by_key(model, values):
            if key not in arrays:
                raise _refusal(
                    f"The model has no weight or buffer {key!r}",
                    f"Use the names that run.parameters() gives, such as {printing.some(list(arrays))}",
                )
            tensor = _converted(key, value, arrays[key])
            if key in tensors and not torch.equal(tensors[key], tensor):
                raise _refusal(f"{key} is given two values, under names that are tied", "Give one")
            tensors[key] = tensor
        return tensors, set(tensors)

    tensors, keys_by_rank = workers.run_and_gather("set_parameters", read, START_UP_SECONDS)
    differing = sorted(set.union(*keys_by_rank) - set.intersection(*keys_by_rank))
    if differing:
        raise _refusal(f"Only some ranks set {printing.some(differing)}", "Set the same on all")
    return tensors


def _by_key(model: CapturedModel, values: Any) -> Iterator[tuple[str, Any]]:
    """Flattens `values`. For a composed model, they may be nested by part or have dotted names."""
    adapters = {named.prefix: named.part.keeper for named in model.parts}
    if "" in adapters:
        yield from adapters[""].named(values)
        return
    if not isinstance(values, Mapping):
        raise _refusal(f"It was given {type(values).__name__}", "Give a dict by the parts' names")
    for name, given in values.items():
        part, dot, rest = str(name).partition(".")
        if adapter := adapters.get(f"{part}."):
            for key, value in adapter.named({rest: given} if dot else given):
                yield f"{part}.{key}", value
        else:
            yield name, given


def _converted(key: str, value: Any, array: Array) -> torch.Tensor:
    try:
        tensor = on_host(value if hasattr(value, "__dlpack__") else np.asarray(value))
    except (BufferError, RuntimeError, TypeError, ValueError):
        raise _refusal(
            f"{key} is given {type(value).__name__}", "Give an array of numbers"
        ) from None
    if tensor.is_meta or tensor.layout != torch.strided:
        raise _refusal(
            f"{key} is given a tensor that is sparse or has no values", "Give a dense one"
        )
    if tuple(tensor.shape) != array.shape:
        shapes = f"{list(array.shape)}, not {list(tensor.shape)}"
        raise _refusal(f"{key} has the shape {shapes}", "Give the whole array")
    dtype = dtype_of(array)
    fits = torch.can_cast(tensor.dtype, dtype)
    if fits and not is_float(array):  # a narrower integer must hold each value exactly
        fits = torch.equal(tensor.to(dtype).to(tensor), tensor)
    if not fits:
        raise _refusal(
            f"{key} is {array.dtype}, which cannot hold the values given", "Convert them"
        )
    return tensor.to(dtype)


def _refusal(problem: str, repair: str) -> PiperError:
    return PiperError(f"{problem}.\n{repair}. Nothing was changed.")
