"""A worker's JAX weights, gradient accumulators and optimizer state."""

import functools
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from piper.frontends.jax import caches, internals
from piper.frontends.jax.jaxpr import dlpack
from piper.frontends.jax.jaxpr.equations import struct_of
from piper.frontends.jax.jaxpr.export import ExportedFunction, ExportedUpdate, UpdateStep
from piper.frontends.state.shard_spec import ShardMetadata
from piper.frontends.util.arrays import as_tensor, dtype_of
from piper.frontends.util.norms import squared_norm
from piper.ir.regions import Array

_started: set[torch.device] = set()


def _scaling(function: ExportedFunction) -> Any:
    def call(weights: Any, changed: Any, read: Any, gradients: Any, scale: Any, totals: Any) -> Any:
        if scale is not None:
            gradients = [each * scale.astype(each.dtype) for each in gradients]
        gradients = [g.astype(w.dtype) for g, w in zip(gradients, weights, strict=True)]
        return function.call(*weights, *gradients, *changed, *read, *totals)

    return call


class JaxTrainer:
    """The `Trainer` for JAX.

    Arrays stay XLA's own, so that it can reuse their memory. Only a packed bucket crosses to torch.

    The pieces of sharded weights are torch's, and get a copy of their new values.
    """

    uses_xla = True
    """On a CPU, `torch.profiler` does not see XLA's kernels, so a worker runs `jax.profiler` too."""

    def __init__(
        self,
        arrays: Mapping[str, Array],
        update: ExportedUpdate,
        settings: Mapping[str, Any],
        device: torch.device,
        buckets: Sequence[tuple[str, ...]],
        pieces: Mapping[str, torch.Tensor],
    ) -> None:
        if not _started:  # a trainer on the host comes after its GPU's
            internals.start_backend(device.type, device.index, settings)
            _started.add(device)
        self._device, self._pieces = device, dict(pieces)
        self.weights = {name: self._blank(array.shape, array) for name, array in arrays.items()}
        self._state = [self._blank(shard.shape, shard.whole) for shard, _ in update.state]
        self._held = update.state
        self._positions = {p: at for at, (p, _) in enumerate(update.state)}
        self._names = [name for names in buckets for name in names]
        self._likes = {name: struct_of(array.accumulator) for name, array in arrays.items()}
        self._packed: dict[tuple[str, ...], torch.Tensor] = {}
        self.gradients: dict[str, Any] = {}

        def zeros() -> dict[str, Any]:
            return {n: jnp.zeros(self._likes[n].shape, self._likes[n].dtype) for n in self._names}

        self._zeros = jax.jit(
            zeros, out_shardings=jax.sharding.SingleDeviceSharding(jax.devices()[0])
        )
        self._pack = jax.jit(lambda parts: jnp.concatenate([part.reshape(-1) for part in parts]))
        self._rounds = [(each, jax.jit(self._on_all(each))) for each in update.rounds]
        # Equal layers give equal functions, which are compiled once.
        on_pieces = functools.cache(lambda exported: jax.jit(_scaling(exported), donate_argnums=1))
        self._steps = [
            (step, on_pieces(step.function))
            if self._only_pieces(step)
            else (step, jax.jit(self._on_all(step), donate_argnums=(0, 1)))
            for step in update.steps
        ]

    adopt = staticmethod(dlpack.adopt)
    clear_caches = staticmethod(caches.clear)

    def _only_pieces(self, step: UpdateStep) -> bool:
        return all(name in self._pieces for name in step.names)

    def _own(self, tensor: torch.Tensor) -> Any:
        return dlpack.call(jnp.copy, tensor.to(self._device))

    def _blank(self, shape: tuple[int, ...], like: Array) -> Any:
        return self._own(torch.zeros(shape, dtype=dtype_of(like)))

    def _unpack(
        self, loose: Mapping[str, Any], packed: Mapping[tuple[str, ...], Any]
    ) -> dict[str, Any]:
        gradients = dict(loose)
        for names, flat in packed.items():
            start = 0
            for name in names:
                like = self._likes[name]
                gradients[name] = flat[start : start + like.size].reshape(like.shape)
                start += like.size
        return gradients

    def _on_all(self, step: UpdateStep) -> Any:
        """Finds the gradients by name, inside the compiled function, where slices are not copied."""

        def call(weights: Any, changed: Any, read: Any, gradients: Any, *rest: Any) -> Any:
            by_name = self._unpack(*gradients)
            # As with jax.grad, a weight that the loss does not reach has a gradient of zero.
            given = [
                by_name.get(n, jnp.zeros_like(w)) for n, w in zip(step.names, weights, strict=True)
            ]
            return _scaling(step.function)(weights, changed, read, given, *rest)

        return call

    def clear(self) -> None:
        self._packed, self.gradients = {}, {}
        self.gradients = self._zeros()

    def bucket(self, names: tuple[str, ...]) -> torch.Tensor:
        self._packed[names] = as_tensor(self._pack([self.gradients.pop(name) for name in names]))
        return self._packed[names]

    def gradient(self, name: str) -> Any:
        for names, flat in self._packed.items():
            if name in names:
                rows = flat.split([self._likes[each].size for each in names])
                return rows[names.index(name)].view(self._likes[name].shape)
        return self.gradients[name]

    def squared_norm(self, names: Sequence[str]) -> Any:
        # XLA would square all the gradients into new memory before it sums any.
        wanted = set(names)  # a bucket's weights are all owned by the same device
        packed = [flat for own, flat in self._packed.items() if own[0] in wanted]
        return squared_norm(
            packed + [as_tensor(g) for n, g in self.gradients.items() if n in wanted]
        )

    def update(
        self, settings: Any, scale: torch.Tensor | None, pieces: Mapping[str, torch.Tensor]
    ) -> Generator[Any, Any, None]:
        totals: list[torch.Tensor] = []

        def arguments(step: UpdateStep, in_order: bool) -> tuple[Any, ...]:
            lent = [name for name in step.names if name in pieces]
            weights = self.weights | {name: self._pieces[name].view(-1) for name in lent}
            gradients = {name: pieces[name].view(-1) for name in lent}
            state = ([self._state[at] for at in some] for some in (step.changed, step.read))
            all_gradients: Any = list(gradients.values())
            if not in_order:
                # Lending a bucket back to XLA makes it wait for the collective that wrote it.
                all_gradients = self.gradients | gradients, self._packed
            return [weights[name] for name in step.names], *state, all_gradients, scale, totals

        for step, statistics in self._rounds:
            totals.append((yield dlpack.call(statistics, *arguments(step, in_order=False))[0]))
        for step, apply in self._steps:
            results = list(dlpack.call(apply, *arguments(step, self._only_pieces(step))))
            for name in step.names:
                if name in pieces:
                    self._pieces[name].view(-1).copy_(as_tensor(results.pop(0)))
                else:
                    self.weights[name] = results.pop(0)
            for position in step.changed:
                if isinstance(self._state[position], torch.Tensor):
                    self._state[position].copy_(as_tensor(results.pop(0)))
                else:
                    self._state[position] = results.pop(0)

    def lend(self, pieces: Mapping[str, torch.Tensor]) -> None:
        self._pieces.update(pieces)

    def put(self, name: str, value: torch.Tensor) -> None:
        self.weights[name] = self._own(value)

    def state(self, names: Collection[str]) -> Mapping[ShardMetadata, Any]:
        held = zip(self._held, self._state, strict=True)
        return {shard: array for (shard, name), array in held if name is None or name in names}

    def notes(self, names: Collection[str]) -> Mapping[str, Any]:
        return {}

    def resume(self, notes: Mapping[str, Any]) -> None:
        """All of optax's state is arrays."""

    def lend_state(self, portion: ShardMetadata, memory: torch.Tensor) -> None:
        self._state[self._positions[portion]] = memory.view(portion.shape)

    def put_state(self, portion: ShardMetadata, value: torch.Tensor) -> None:
        if portion in self._positions:  # or else it is that of the worker's other trainer
            self._state[self._positions[portion]] = self._own(value.reshape(portion.shape))
