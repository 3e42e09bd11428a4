"""Gives small operators their values, by running torch's CPU kernel on the same memory.

So a tiny model trains as it would on a GPU. A large one takes little time and memory, as its large
floating-point results stay unwritten. Integers are always computed: indices and counts steer the host.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from nullgpu.host_kernels import HOST_KERNELS
from nullgpu.library import COMPUTED_BYTES

_NOISE = torch.Generator().manual_seed(0)


def extent(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if not tensor.numel():
        return 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def on_host(argument: Any) -> Any:
    """A CPU tensor on the memory of a CUDA one, which on the null GPU is the host's."""
    if isinstance(argument, torch.device):
        return torch.device("cpu")
    if not isinstance(argument, torch.Tensor):
        return argument
    if not argument.numel():
        return torch.empty(argument.shape, dtype=argument.dtype, device="cpu")
    memory = (ctypes.c_char * extent(argument)).from_address(argument.data_ptr())
    flat = torch.frombuffer(memory, dtype=argument.dtype)
    return flat.as_strided(argument.shape, argument.stride())


def _holds_values(tensor: torch.Tensor) -> bool:
    return tensor.nbytes <= COMPUTED_BYTES or not tensor.is_floating_point()


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _make_up(tensor: torch.Tensor) -> None:
    """Noise keeps norms finite, and spreads tokens over the experts. Zero is always a valid index."""
    if tensor.is_floating_point():
        tensor.uniform_(generator=_NOISE)
    else:
        tensor.zero_()


def compute(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Any) -> Any:
    """Fills the `results` that the operator's CUDA kernels left unwritten, and returns them."""
    with torch.no_grad():
        if not all(map(_holds_values, tensors_in((args, kwargs, results)))):
            for result in filter(_holds_values, tensors_in(results)):
                _make_up(on_host(result))
            return results

        kernel = HOST_KERNELS.get(operator, operator)
        try:
            computed = kernel(*tree_map(on_host, args), **tree_map(on_host, kwargs))
        except NotImplementedError as error:
            raise NotImplementedError(
                f"The null GPU cannot compute {operator}: {str(error).partition('. ')[0]}.\n"
                "Add it to nullgpu/host_kernels.py."
            ) from None
        if isinstance(results, tuple):
            # What a host kernel leaves out is of use only to CUDA's backward kernel.
            return (*map(_fill, results, computed), *results[len(computed) :])
        if isinstance(results, list):
            return list(map(_fill, results, computed))
        return _fill(results, computed)


def _fill(result: Any, value: Any) -> Any:
    if not isinstance(result, torch.Tensor):  # a number, as that of item()
        return None if result is None else value
    if result.shape != value.shape:  # which depends on the data, as that of nonzero()
        result = result.new_empty(value.shape)
    if result.data_ptr() != value.data_ptr():  # or it was computed in place
        on_host(result).copy_(value)
    return result
