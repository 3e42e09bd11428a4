"""The user's JAX function under `jax.vjp`, and optax on whole leaves, for `check`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax
import torch

from piper.frontends.jax import context, internals
from piper.frontends.jax.jaxpr.equations import is_inexact, plain
from piper.frontends.jax.jaxpr.leaves import Leaves
from piper.frontends.jax.jaxpr.shardings import ignoring_shardings, single_device
from piper.frontends.jax.state.state_dict import JaxStateDict
from piper.frontends.util.trees import Tree

Cotangents = Sequence[torch.Tensor | None]


class EagerJaxPart(Protocol):
    """What a reference run uses of a `JaxPart`."""

    x64: bool
    leaves: Leaves
    keeper: JaxStateDict
    trained: list[str]
    transformation: Any
    size_arrays: set[str]
    """The names of the batch's arrays whose values the function reads, as NumPy's."""

    def call(
        self, arrays: Mapping[str, Any], words: Any, trees: Sequence[Tree]
    ) -> tuple[Tree, dict[str, Any]]: ...

    def whole(self, arrays: Mapping[str, torch.Tensor], names: Sequence[str]) -> dict[str, Any]: ...


class JaxReference:
    """The user's function under `jax.vjp`, on its own copy of the model's leaves."""

    def __init__(self, part: EagerJaxPart) -> None:
        self.part = part
        with single_device(part.x64):
            self.arrays = part.whole(part.keeper.arrays(), list(part.keeper.likes))
            self.totals = {name: jnp.zeros_like(self.arrays[name]) for name in part.trained}

    @contextmanager
    def _exactly(self) -> Iterator[None]:
        """Runs the block with the model's own types, and on a GPU without TF32."""
        with single_device(self.part.x64), jax.default_matmul_precision("highest"):
            yield

    def run(
        self, batch: Tree, carried: Tree | None, key: torch.Tensor
    ) -> tuple[Tree, Callable[[Cotangents], Cotangents]]:
        part, seen = self.part, list[Tree]()

        def native(tensor: torch.Tensor) -> Any:
            array = part.keeper.native(tensor)
            return jnp.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))

        def function(trained: Any, passed: Any, arrays: Any) -> Any:
            trees = [batch.holding(given), *([carried.holding(passed)] if carried else [])]
            with internals.fresh_traces():  # the user's jitted functions may have seen another key
                result, changes = part.call(arrays | trained, words, trees)
            changes = {name: new for name, new in changes.items() if name in arrays}
            seen.append(result)
            outputs = [plain(jnp.asarray(leaf)) for leaf in result.leaves]
            return [each for each in outputs if is_inexact(each)], (outputs, changes)

        with self._exactly(), context.differentiating():
            given = [
                leaf.numpy() if name in part.size_arrays else native(leaf)
                for name, leaf in zip(batch.names, batch.leaves, strict=True)
            ]
            words = native(key)
            passed = list(map(native, carried.leaves)) if carried else []
            trained = {name: self.arrays[name] for name in part.trained}
            jitted = jax.jit(ignoring_shardings(function, part.keeper.mesh))
            _, vjp, (outputs, changes) = jax.vjp(
                lambda *varied: jitted(*varied, self.arrays), trained, passed, has_aux=True
            )
        self.arrays = self.arrays | changes

        def pull_back(cotangents: Cotangents) -> Cotangents:
            with self._exactly(), context.differentiating():
                pairs = [
                    pair for pair in zip(outputs, cotangents, strict=True) if is_inexact(pair[0])
                ]
                seeds = [
                    jnp.zeros_like(o) if c is None else native(c).astype(o.dtype) for o, c in pairs
                ]
                gradients, passed_back = vjp(seeds)
                self.totals = jax.tree.map(jnp.add, self.totals, gradients)
            return [g if is_inexact(p) else None for g, p in zip(passed_back, passed, strict=True)]

        return seen[0].holding(outputs), pull_back

    def gradients(self) -> Mapping[str, Any]:
        return self.totals

    def update(self, gradients: Mapping[str, torch.Tensor]) -> Mapping[str, Any]:
        part, optimizer = self.part, self.part.transformation

        def step(weights: Any, gradients: Any) -> Any:
            weights, gradients = part.leaves.only(weights), part.leaves.only(gradients)
            updates, _ = optimizer.update(gradients, optimizer.init(weights), weights)
            return jax.tree.leaves(optax.apply_updates(weights, updates))

        with self._exactly():
            trained = {name: self.arrays[name] for name in part.trained}
            jitted = jax.jit(ignoring_shardings(step, part.keeper.mesh))
            updated = jitted(trained, part.whole(gradients, part.trained)) if trained else []
        return self.arrays | dict(zip(part.trained, updated, strict=True))
