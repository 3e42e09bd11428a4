"""Arrays cross between frameworks, and between processes, as torch tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, singledispatch
from typing import Any, NamedTuple

import numpy as np
import torch

from piper.errors import BatchError
from piper.ir.regions import Array

_NARROW_FLOATS = ("bfloat16", "float8")
"""NumPy has these only as extensions, which torch does not read."""

FollowTorch = Callable[[torch.device], None]
"""Makes all that a framework later runs on a GPU wait for torch's current stream. The host does not."""


class Imported(NamedTuple):
    """Another framework's array in torch's hands."""

    tensor: torch.Tensor
    follow_torch: FollowTorch | None


_imported: ContextVar[list[Imported] | None] = ContextVar("piper imports", default=None)


@singledispatch
def torch_follower(array: Any) -> FollowTorch | None:
    """The `FollowTorch` of the framework of `array`, if its frontend has registered one."""
    return None


def as_tensor(array: Any) -> torch.Tensor:
    """Views an array of any framework as a torch tensor, on the same memory.

    Args:
        array: A tensor, or anything that supports DLPack.

    Example:
        >>> import numpy, piper
        >>> piper.frontends.as_tensor(numpy.arange(3))
        tensor([0, 1, 2])
    """
    if isinstance(array, torch.Tensor):
        return array
    tensor = torch.from_dlpack(array)
    imported = _imported.get()
    if imported is not None:
        imported.append(Imported(tensor, torch_follower(array) if tensor.is_cuda else None))
    return tensor


def wait_for(array: Any) -> None:
    """Makes torch's current stream wait for the work that computes an array of any framework.

    DLPack has the array's framework see to that, so on a GPU the host does not wait. The exception is
    JAX's types that torch lacks, such as int4, which DLPack cannot bring.

    Args:
        array: A result of kernels that may run on another stream.

    Example:
        >>> import jax.numpy as jnp, piper
        >>> piper.frontends.wait_for(jnp.ones(8) * 2)
    """
    if isinstance(array, torch.Tensor):
        return
    dtype = getattr(array, "dtype", None)
    if isinstance(dtype, np.dtype) and not can_hold(dtype):
        array.block_until_ready()
    else:
        torch.from_dlpack(array)


@contextmanager
def keeping_imports() -> Iterator[list[Imported]]:
    """Collects, and so keeps alive, the other frameworks' arrays that torch takes inside the block."""
    imported: list[Imported] = []
    token = _imported.set(imported)
    try:
        yield imported
    finally:
        _imported.reset(token)


def on_host(array: Any) -> torch.Tensor:
    """`array` as a CPU tensor with no history. It is a copy only where it has to be."""
    if len(getattr(getattr(array, "sharding", None), "device_set", ())) > 1:
        array = np.asarray(array)  # DLPack cannot bring one of JAX's that lies on several devices
    if isinstance(array, np.ndarray | np.generic):
        array = np.require(array, requirements=["C", "W"])
        if array.dtype.name.startswith(_NARROW_FLOATS):
            bits = torch.from_numpy(array.view(f"uint{8 * array.itemsize}"))
            return bits.view(getattr(torch, array.dtype.name))
        return torch.from_numpy(array)
    tensor = as_tensor(array).detach()
    return tensor if tensor.is_meta else tensor.cpu()


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """`array` as a tensor on `device`. The host does not wait for the copy."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


@cache
def can_hold(dtype: np.dtype[Any]) -> bool:
    """Whether `on_host` takes NumPy arrays of this type."""
    is_known = issubclass(dtype.type, np.number | np.bool_) or dtype.name.startswith(_NARROW_FLOATS)
    return is_known and hasattr(torch, dtype.name)


def array_of(tensor: torch.Tensor) -> Array:
    """The shape and element type of a tensor, as an `Array`.

    Args:
        tensor: A torch tensor. For another framework's array, call `piper.frontends.as_tensor` first.

    Example:
        >>> import torch, piper
        >>> piper.frontends.array_of(torch.ones(2, 3))
        Array(shape=(2, 3), dtype='float32', itemsize=4)
    """
    return Array(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), tensor.itemsize)


def dtype_of(array: Array) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, array.dtype)
    return dtype


def cast_like(array: Any, like: Array) -> Any:
    """`array` in the element type of `like`, made by its own framework."""
    return array.to(dtype_of(like)) if isinstance(array, torch.Tensor) else array.astype(like.dtype)


def is_float(array: Array) -> bool:
    return array.dtype.startswith(("float", "bfloat", "complex"))


def cast(name: str, tensor: torch.Tensor, array: Array) -> torch.Tensor:
    """`tensor` in the type of `array`, provided that no value changes."""
    narrow = tensor.to(dtype_of(array))
    if narrow is not tensor:
        back = narrow.to(tensor.dtype)
        changed = (back != tensor) & ~tensor.isnan()
        if changed.any():
            raise BatchError(
                f"{f'The array {name!r}' if name else 'The batch'} is {array_of(tensor).dtype}, which "
                f"the framework narrows to {array.dtype}: {tensor[changed][0].item()} would become "
                f"{back[changed][0].item()}.\n"
                f"Convert it to {array.dtype} yourself, or turn on 64-bit types in the framework."
            )
    return narrow
