"""Torch's memory in the hands of XLA.

On a GPU, XLA computes on a stream of its own, and gives a lent buffer back as soon as the array is
dropped, even if kernels that read it have yet to run. Torch would hand that memory to the next tensor.
So every computation on lent memory goes through `call`, after which torch's stream is behind XLA's.

The other way round, XLA reuses the memory of a dropped array in the order of its own stream, whatever torch
has yet to do with it. So after torch has computed on XLA's memory, `follow_torch` puts XLA's stream behind.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

from piper.frontends.util.arrays import torch_follower, wait_for


def _lendable(array: Any) -> Any:
    """XLA takes only contiguous memory that is aligned to 64 bytes. Any other is copied."""
    if not isinstance(array, torch.Tensor):
        return array
    array = array.contiguous()
    return array.clone() if array.data_ptr() % 64 else array


def _lend(array: Any) -> Any:
    return jax.dlpack.from_dlpack(array) if isinstance(array, torch.Tensor) else array


def adopt(array: Any) -> Any:
    """`array` as a JAX array, on the same memory where that can be."""
    return _lend(_lendable(array))


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls one compiled `function` on pytrees whose leaves are JAX arrays or torch tensors.

    The tensors are held until torch's current stream has waited for a result. To whatever is issued
    afterwards it is as if the function had read them on that stream.
    """
    leaves, structure = jax.tree.flatten(arguments)
    if not any(isinstance(leaf, torch.Tensor) for leaf in leaves):
        return function(*arguments)  # with no wait, which on a CPU would stop the host
    held = [_lendable(leaf) for leaf in leaves]
    results = function(*jax.tree.unflatten(structure, map(_lend, held)))
    for result in jax.tree.leaves(results)[:1]:  # all are ready at once
        wait_for(result)
    return results


def follow_torch(device: torch.device) -> None:
    """Makes XLA's stream wait for torch's current one.

    Lent memory counts as ready once torch's stream has got this far, and XLA runs its computations in
    order on one stream. So all that follow one that reads it wait as well.
    """
    call(jnp.copy, torch.empty(1, dtype=torch.uint8, device=device))


torch_follower.register(jax.Array, lambda array: follow_torch)
