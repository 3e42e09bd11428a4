"""A model of XLA's GPU client, with which a plan of JAX runs on the null GPU.

XLA's CPU client computes the values. Everything else is as the GPU client does it, on a stream and in
memory of the null GPU, so that host waits are counted and races found:

- Computations run in order on one stream, which first waits until each operand is ready.
- A tensor that DLPack lends is ready once torch's current stream has got that far. It is given back as
  soon as its array is dropped.
- When DLPack gives an array to torch, torch's current stream waits for it. The host does not.
- The memory of a dropped array is used again in the order of XLA's stream.
- A donated array is written to, and it is an error if torch still has it.

A computation counts as one launch. An optimizer on the host is not modelled.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import torch

from nullgpu import figures, library, values
from nullgpu.operators import check_for_race
from piper.frontends.jax import internals
from piper.plan import Plan
from piper.runtime.control.pool import WorkerPool
from piper.runtime.driver.run import Run


@dataclass
class _Buffer:
    """Where an array would lie on the GPU."""

    memory: torch.Tensor
    ready: Any
    exports: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    """The storages through which torch has it."""


class _Client:
    def __init__(self) -> None:
        self._stream, self._buffers = torch.cuda.Stream(), dict[int, _Buffer]()
        self._to_jax, self._to_torch = jax.dlpack.from_dlpack, torch.from_dlpack

    def _note(self, array: Any, memory: torch.Tensor) -> None:
        self._buffers[id(array)] = _Buffer(memory, torch.cuda.current_stream().record_event())
        weakref.finalize(array, self._buffers.pop, id(array), None)

    def _value(self, memory: torch.Tensor) -> Any:
        return self._to_jax(values.on_host(memory).clone())

    def _define(self, array: Any) -> None:
        """Gives memory to a result of the latest computation."""
        value = self._to_torch(array)
        with torch.cuda.stream(self._stream):
            memory = torch.empty(value.shape, dtype=value.dtype, device="cuda")
            values.on_host(memory).copy_(value)
            self._access(memory, writes=True)
            self._note(array, memory)

    def _access(self, memory: torch.Tensor, writes: bool) -> None:
        stream = self._stream.cuda_stream
        library.access(stream, memory.data_ptr(), values.extent(memory), writes, b"XLA")
        check_for_race()

    def _launch(self) -> None:
        with torch.cuda.stream(self._stream):
            torch.ones(1, device="cuda")

    def borrow(self, tensor: torch.Tensor) -> Any:
        self._note(array := self._value(tensor), tensor)
        return array

    def export(self, array: Any) -> torch.Tensor:
        if not isinstance(array, jax.Array):
            return self._to_torch(array)
        if id(array) not in self._buffers:  # the result of an operator, such as a sum of two arrays
            self._launch()
            self._define(array)
        buffer = self._buffers[id(array)]
        torch.cuda.current_stream().wait_event(buffer.ready)
        tensor = self._to_torch(torch.to_dlpack(buffer.memory))
        buffer.exports.add(tensor.untyped_storage())
        return tensor

    def launching(self, function: Callable[..., Any], donated: Any = ()) -> Callable[..., Any]:
        """`function` as a computation that is given the arguments at the positions `donated`."""
        donated = (donated,) if isinstance(donated, int) else donated

        def buffers(tree: Any) -> list[_Buffer]:
            return [self._buffers[id(a)] for a in jax.tree.leaves(tree) if id(a) in self._buffers]

        def current(array: Any) -> Any:
            """torch may have written to it."""
            buffer = self._buffers.get(id(array))
            return self._value(buffer.memory) if buffer else array

        def launch(*arguments: Any) -> Any:
            results = function(*jax.tree.map(current, arguments))
            made = jax.tree.leaves(results)
            if not made or isinstance(made[0], jax.core.Tracer):
                return results
            read, written = buffers(arguments), buffers([arguments[at] for at in donated])
            if any(buffer.exports for buffer in written):
                raise RuntimeError("An array is donated while torch has it.")
            for buffer in read:
                self._stream.wait_event(buffer.ready)
            self._launch()
            for operands, writes in ((read, False), (written, True)):
                for buffer in operands:
                    self._access(buffer.memory, writes)
            for array in made:
                self._define(array)
            return results

        return launch


def install(worker: Any) -> None:
    """In a worker of the null GPU, before its first plan. It stays until the worker ends."""
    client, jit, start_backend = _Client(), jax.jit, internals.start_backend

    def launching_jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return client.launching(jit(function, **options), options.get("donate_argnums", ()))

    for owner, name, replacement in (
        (jax.dlpack, "from_dlpack", client.borrow),
        (torch, "from_dlpack", client.export),
        (jax, "jit", launching_jit),
        (jnp, "copy", client.launching(jnp.copy)),
        (internals, "start_backend", lambda _, __, settings: start_backend("cpu", None, settings)),
    ):
        setattr(owner, name, replacement)


@contextmanager
def launch(plan: Plan) -> Iterator[Run]:
    """`piper.launch` for a plan of JAX on the null GPU. XLA computes every value, so keep it small."""
    workers = WorkerPool(plan.devices, "cuda", timeout=600)
    try:
        workers.visit(install)
        yield Run(plan, workers, owns_workers=False)
    finally:
        workers.close()


def host_waits(plan: Plan, batch: Any) -> int:
    """How often the host waits for its GPU in the second step of a plan of JAX, at most."""
    with launch(plan) as run:
        run.step(batch)
        with figures.of_workers(run) as step:
            run.step(batch)
    return max(each.host_waits for each in step.values())
