"""Checks the values that `run.set_parameters` is given."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from piper.errors import PiperError
from piper.frontends.captured.model import CapturedModel
from piper.frontends.util.arrays import dtype_of, is_float, on_host
from piper.ir.regions import Array
from piper.runtime.control.pool import START_UP_SECONDS, WorkerPool
from piper.util import printing


def checked(model: CapturedModel, values: Any, workers: WorkerPool) -> dict[str, torch.Tensor]:
    """`values` by the keys of the run's arrays, in their types. If one rank refuses its, all do."""
    arrays = {portion.key: portion.whole for portion in model.portions.values()}
    tensors: dict[str, torch.Tensor] = {}

    def read() -> list[str]:
        for key, value in _named(model, values):
            if key not in arrays:
                raise _refusal(
                    f"The model has no weight or buffer {key!r}",
                    f"Use the names that run.parameters() gives, such as {printing.some(list(arrays))}",
                )
            tensor = _converted(key, value, arrays[key])
            if key in tensors and not torch.equal(tensors[key], tensor):
                raise _refusal(f"{key} is given two values, under names that are tied", "Give one")
            tensors[key] = tensor
        return sorted(tensors)

    first, *others = workers.together("set_parameters", read, START_UP_SECONDS)
    if differing := sorted({key for each in others for key in set(each) ^ set(first)}):
        raise _refusal(f"Only some ranks set {printing.some(differing)}", "Set the same on all")
    return tensors


def _named(model: CapturedModel, values: Any) -> Iterator[tuple[str, Any]]:
    keepers = {named.prefix: named.part.keeper for named in model.parts}
    if "" in keepers:
        yield from keepers[""].named(values)
        return
    if not isinstance(values, Mapping):
        raise _refusal(f"It was given {type(values).__name__}", "Give a dict by the parts' names")
    for name, own in values.items():
        part, dot, rest = str(name).partition(".")
        if keeper := keepers.get(f"{part}."):
            yield from ((f"{part}.{k}", v) for k, v in keeper.named({rest: own} if dot else own))
        else:
            yield name, own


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
    fits = torch.can_cast(tensor.dtype, dtype_of(array))
    if not fits or not (
        is_float(array) or torch.equal(tensor.to(dtype_of(array)).to(tensor), tensor)
    ):
        raise _refusal(
            f"{key} is {array.dtype}, which cannot hold the values given", "Convert them"
        )
    return tensor.to(dtype_of(array))


def _refusal(problem: str, repair: str) -> PiperError:
    return PiperError(f"{problem}.\n{repair}. Nothing was changed.")
