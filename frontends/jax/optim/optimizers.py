"""An optax optimizer as a flat function of named arrays, and each stage's share of it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import optax

from piper.errors import CaptureError
from piper.frontends.jax.jaxpr.equations import array_of, plain, struct, typed
from piper.frontends.jax.jaxpr.export import ExportedFunction, ExportedUpdate, UpdateStep
from piper.frontends.jax.jaxpr.leaves import Leaves, dotted
from piper.frontends.jax.jaxpr.shardings import ignoring_shardings, unsharded_jaxpr
from piper.frontends.jax.jaxpr.stacks import row_name, stack_of
from piper.frontends.jax.mesh_internals import MeshContext
from piper.frontends.jax.optim import masks
from piper.frontends.jax.optim.equations import OptimizerEquations
from piper.frontends.jax.optim.partition import OptimizerPartition
from piper.frontends.jax.optim.stages import LocalUpdate
from piper.frontends.state.shard_spec import ShardMetadata
from piper.frontends.state.state_dict import LocalParams
from piper.ir.regions import ParamPartition


def check_optimizer(optimizer: Any) -> None:
    """Refuses an optimizer that is no optax transformation."""
    if not all(callable(getattr(optimizer, method, None)) for method in ("init", "update")):
        if isinstance(optimizer, list | tuple):
            raise CaptureError(
                "An optax transformation has no weights of its own, so a list of them does not say "
                "which trains what.\nJoin them with optax.partition({'matrices': first, 'rest': "
                "second}, labels), or with optax.chain to apply one after another."
            )
        kind = type(optimizer).__name__
        repair = (
            "\nGive the transformation itself: optimizer.tx." if hasattr(optimizer, "tx") else ""
        )
        raise CaptureError(
            f"A JAX model needs an optax optimizer, such as optax.adamw(1e-3), not {kind}.{repair}"
        )


class Optimizer:
    """An optax transformation, traced once on the shapes of the trained leaves."""

    def __init__(
        self,
        transformation: Any,
        leaves: Leaves,
        trained: Mapping[str, Any],
        stacks: Mapping[str, int],
        mesh: MeshContext,
    ) -> None:
        """`trained` has the shape and type of each whole leaf, and `stacks` the axis of each stack."""
        self.transformation, self.leaves, self.trained = transformation, leaves, dict(trained)
        self.stacks = stacks
        self.rows = {
            name: [row_name(name, row) for row in range(like.shape[stacks[name]])]
            if name in stacks
            else [name]
            for name, like in trained.items()
        }
        self.init = ignoring_shardings(
            lambda arrays: transformation.init(leaves.only(arrays)), mesh
        )
        """From the trained leaves by name to the first state."""
        self._partition: tuple[Mapping[str, int], OptimizerPartition] | None = None
        is_linen = isinstance(leaves.model, Mapping) and "params" in leaves.model
        try:
            state = jax.eval_shape(self.init, self.trained)
            self.state, self.structure = jax.tree.flatten(state)
            paths = [dotted(path) for path, _ in jax.tree.leaves_with_path(state)]
            self.arrays = dict(zip(paths, map(array_of, self.state), strict=True))
            self.arguments = [*map(struct, [*trained.values(), *trained.values(), *self.state])]
            self.jaxpr = unsharded_jaxpr(self._step, mesh, *self.arguments)
        except Exception as error:
            raise CaptureError(
                f"The optimizer fails on this model: {type(error).__name__}: {error}\nIt is given the "
                "model's structure with None for what is not trained, and no extra arguments."
                + (f" {masks.REPAIR}" if is_linen else "")
            ) from error
        if is_linen:
            masks.warn_of_unused_labels(transformation, leaves.only(self.trained))

    def _step(self, *arrays: Any) -> list[Any]:
        """(weights, gradients, state) -> (weights, state), on whole leaves."""
        count, names = len(self.trained), list(self.trained)
        weights, gradients = (
            self.leaves.only(dict(zip(names, arrays[start : start + count], strict=True)))
            for start in (0, count)
        )
        state = jax.tree.unflatten(self.structure, arrays[2 * count :])
        updates, state = self.transformation.update(gradients, state, weights)
        results = jax.tree.leaves((optax.apply_updates(weights, updates), state))
        likes = [*self.trained.values(), *self.state]
        for result, like in zip(results, likes, strict=True):
            if result.shape != like.shape or jnp.result_type(result) != like.dtype:
                raise TypeError(f"it turns {struct(like)} into {jax.typeof(result)}")
        return results

    def initial_state(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        leaves = jax.tree.leaves(self.init(arrays))
        return dict(zip(self.arrays, leaves, strict=True))

    @cached_property
    def equations(self) -> OptimizerEquations:
        return OptimizerEquations(self.jaxpr, self.rows, self.stacks)

    def partition(self, ways: Mapping[str, int]) -> OptimizerPartition:
        """The optimizer's equations, divided for weights that have so many shards each."""
        if self._partition is None or self._partition[0] != ways:
            self._partition = ways, OptimizerPartition(self.equations, ways)
        return self._partition[1]

    def held(self, holding: LocalParams) -> list[tuple[ShardMetadata, str | None]]:
        """A worker's state, each array with the weight that it belongs to."""
        wholes = [ShardMetadata(*each) for each in self.arrays.items()]
        if holding.division == ParamPartition():
            return [(shard, None) for shard in wholes]
        return LocalUpdate(self.partition(holding.division.ways), holding).shards(wholes)

    def update(self, holding: LocalParams) -> ExportedUpdate:
        state = tuple(self.held(holding))
        if holding.division == ParamPartition():
            return ExportedUpdate(state, (), (self._on_all(),))
        return ExportedUpdate(
            state, *LocalUpdate(self.partition(holding.division.ways), holding).steps()
        )

    def _on_all(self) -> UpdateStep:
        """The update of a worker that holds every weight, and so can run any optimizer as it is."""
        names = [row for rows in self.rows.values() for row in rows]

        def function(*given: Any) -> list[Any]:
            remaining = iter(given)
            leaves = [
                stack_of([next(remaining) for _ in rows], self.stacks[name])
                if name in self.stacks
                else next(remaining)
                for name, rows in [*self.rows.items()] * 2
            ]
            state = [typed(next(remaining), like) for like in self.state]
            results = jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *leaves, *state)
            weights = self._parted(results[: len(self.rows)])
            return [*weights, *map(plain, results[len(self.rows) :])]

        likes = jax.eval_shape(self._parted, list(self.trained.values()))
        exported = ExportedFunction(function, [*likes, *likes, *self.state])
        return UpdateStep(exported, tuple(names), tuple(range(len(self.state))), ())

    def _parted(self, leaves: Sequence[Any]) -> list[Any]:
        """The trained leaves, with each stack's rows in its place."""
        weights = []
        for name, leaf in zip(self.rows, leaves, strict=True):
            if name in self.stacks:
                weights += jnp.split(jnp.moveaxis(leaf, self.stacks[name], 0), len(self.rows[name]))
            else:
                weights.append(leaf)
        return weights
