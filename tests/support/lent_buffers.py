"""A stand-in, on CPUs, for the rule by which XLA's GPU client treats buffers that torch lends it.

XLA's CPU client keeps a lent buffer until the kernels that read it have ended. The GPU client gives it
back as soon as the array is dropped. Here it does the same, and a kernel counts as still to run until
torch has taken a result of it or of a later one. Lent memory that is freed before then is a fault.
"""

import traceback
import weakref
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import torch

from piper.runtime.worker.kernels import KernelCache


class GpuClient:
    def __init__(self):
        self.faults, self.reads = [], 0
        self._launched = self._awaited = 0
        self._lent = {}
        """By the id of a live array: the tensor whose memory it is."""
        self._made_by = {}
        """By the id of a live array: the number of the kernel that computes it."""
        self._watched = []

    def install(self):
        """Until the result is closed, JAX and torch meet through this client."""
        jit, to_torch, patches = jax.jit, torch.from_dlpack, ExitStack()

        def take(array):
            self._awaited = max(self._awaited, self._made_by.get(id(array), 0))
            return to_torch(array)

        for owner, name, replacement in (
            (jax.dlpack, "from_dlpack", self._borrow),
            (jax, "jit", lambda *args, **kwargs: self._launching(jit(*args, **kwargs))),
            (jnp, "copy", self._launching(jnp.copy)),
            (torch, "from_dlpack", take),
        ):
            patches.enter_context(patch.object(owner, name, replacement))
        return patches

    def _borrow(self, tensor):
        array = jnp.asarray(np.array(tensor.numpy()))  # a copy, so that JAX itself holds nothing
        _note(self._lent, array, tensor)
        return array

    def _launching(self, function):
        def launch(*arguments):
            results = function(*arguments)
            if not jax.tree.leaves(results):  # then XLA has nothing to run
                return results
            self._launched += 1
            for array in jax.tree.leaves(arguments):
                if id(array) in self._lent:
                    self._watch(self._lent[id(array)].untyped_storage(), self._launched)
            for array in jax.tree.leaves(results):
                _note(self._made_by, array, self._launched)
            return results

        return launch

    def _watch(self, storage, kernel):
        def freed(_):
            if kernel > self._awaited:
                self.faults.append("".join(traceback.format_stack(limit=3)[:-1]))

        self.reads += 1
        self._watched.append(weakref.ref(storage, freed))


def _note(table, array, value):
    table[id(array)] = value
    weakref.finalize(array, table.pop, id(array), None)


def start(worker):
    """In a worker, before it is given a plan."""
    worker.client = GpuClient()
    worker.patches, worker.own_kernels = worker.client.install(), worker.kernels
    worker.kernels = KernelCache(worker.device.where)


def stop(worker):
    """How many lent buffers the kernels read, and where any of them was freed too early."""
    worker.patches.close()
    worker.kernels = worker.own_kernels
    return SimpleNamespace(reads=worker.client.reads, faults=worker.client.faults)
