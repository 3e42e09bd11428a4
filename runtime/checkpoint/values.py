"""Python values as JSON and tensors, with no pickle. They come back with the types that they had."""

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from piper.errors import CheckpointError
from piper.frontends.util.arrays import on_host

DEEPEST = 100
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = {"dict": dict, "Counter": Counter, "OrderedDict": OrderedDict}
_ARRAYS = {torch.Tensor: "torch", np.ndarray: "numpy", np.generic: "scalar"}


def encode(value: Any, where: str, keep: Callable[[torch.Tensor], str], depth: int = 0) -> Any:
    """Returns `value` as JSON. Anything but a plain JSON value or a list becomes `{type: contents}`.

    `keep` stores a tensor and returns its name. `where` names the value in errors.
    """
    kind = type(value).__name__
    if depth > DEEPEST:
        raise CheckpointError(
            f"{where[:40]}... holds itself, or is nested more than {DEEPEST} deep.\nFlatten it."
        )
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if type(value) is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if type(value) is list or type(value) is _SEQUENCES.get(kind):
        items = [encode(item, f"{where}[{i}]", keep, depth + 1) for i, item in enumerate(value)]
        return items if kind == "list" else {kind: items}
    if type(value) is _MAPPINGS.get(kind):
        pairs = [
            [encode(half, f"{where}[{key!r}]", keep, depth + 1) for half in (key, item)]
            for key, item in value.items()
        ]
        return {kind: pairs}
    if isinstance(value, torch.Tensor) and value.shape == (0,) and value.dtype == torch.float32:
        return {"torch": None}
    if isinstance(value, np.generic) or hasattr(value, "__dlpack__"):
        try:
            name = keep(on_host(value))
        except (TypeError, RuntimeError, BufferError, ValueError):
            kind = f"{kind} of {value.dtype}"
        else:
            tags = (tag for array_type, tag in _ARRAYS.items() if isinstance(value, array_type))
            return {next(tags, "array"): name}
    raise CheckpointError(
        f"{where} is of type {kind}, which a checkpoint cannot hold: loading never unpickles.\n"
        "Give numbers, text and arrays, in lists, tuples and dicts, such as a state_dict()."
    )


def decode(data: Any, read: Callable[[str], torch.Tensor], native: Callable[[Any], Any]) -> Any:
    """Reverses `encode`. `native` makes the arrays of the model's own framework."""
    if isinstance(data, list):
        return [decode(each, read, native) for each in data]
    if not isinstance(data, dict):
        return data
    [(kind, contents)] = data.items()
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(contents, read, native))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(decode(contents, read, native)))
    makers: dict[str, Callable[[Any], Any]] = {
        "float": float,
        "bytes": base64.b64decode,
        "torch": lambda name: torch.empty(0) if name is None else read(name),
        "numpy": lambda name: read(name).numpy(),
        "scalar": lambda name: read(name).numpy()[()],
        "array": lambda name: native(read(name)),
    }
    return makers[kind](contents)
