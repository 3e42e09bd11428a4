"""The state of a JAX model and its optimizer, by the dotted paths of their leaves."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from piper.errors import CaptureError, CheckpointError, LaunchError
from piper.frontends.jax.jaxpr.dlpack import adopt
from piper.frontends.jax.jaxpr.equations import array_of, is_key, plain, typed
from piper.frontends.jax.jaxpr.leaves import dotted, leaves_of
from piper.frontends.jax.jaxpr.shardings import ignoring_shardings, single_device
from piper.frontends.jax.jaxpr.stacks import row_name
from piper.frontends.jax.mesh_internals import MeshContext
from piper.frontends.jax.optim.optimizers import Optimizer
from piper.frontends.jax.state import watching
from piper.frontends.jax.state.lazy import LazyResults
from piper.frontends.jax.state.saved_trees import TreeLayout, find_optimizer
from piper.frontends.state.file_layout import FileLayout
from piper.frontends.state.shard_spec import ShardMetadata
from piper.frontends.state.state_dict import (
    LocalParams,
    OptimizerState,
    Reader,
    StateDictAdapter,
    differing,
)
from piper.frontends.util import arrays as host
from piper.frontends.watching.slots import Slots
from piper.frontends.watching.walk import Walk
from piper.ir.regions import Array
from piper.util import printing


class JaxStateDict(StateDictAdapter):
    """The `StateDictAdapter` for a JAX model and an optax optimizer."""

    def __init__(self, model: Any, transformation: Any) -> None:
        super().__init__(model)
        self.transformation, self.leaves = transformation, leaves_of(model)
        self.x64 = jnp.result_type(float) == jnp.float64
        self.mesh = MeshContext.current()
        """Under which the user's functions are traced, whenever that is."""
        self.likes = {
            name: jax.ShapeDtypeStruct(np.shape(leaf), jnp.result_type(leaf))
            for name, leaf in self.leaves.arrays().items()
        }
        for name, like in self.likes.items():
            if not is_key(like) and not host.can_hold(like.dtype):
                raise CaptureError(
                    f"{name} is {like.dtype}, which cannot be sent to a worker.\n"
                    "Store it in a wider type, and cast it in the loss."
                )
        self.stacks: Mapping[str, int] | None = None
        """The axis of each leaf that is split into rows. The first trace settles this, and what trains."""
        self.optimizer: Optimizer | None = None

    def settle(self, trained: Sequence[str], stacks: Mapping[str, int]) -> None:
        """Fixes which leaves train and which are stacks, and traces the optimizer."""
        self.stacks, likes = stacks, {name: self.likes[name] for name in trained}
        self.optimizer = (
            Optimizer(self.transformation, self.leaves, likes, stacks, self.mesh) if likes else None
        )

    def native(self, tensor: torch.Tensor) -> Any:
        with single_device(self.x64 or tensor.dtype == torch.float64):
            return jnp.asarray(np.asarray(adopt(tensor)).copy())

    def on_host(self, name: str, array: Any) -> torch.Tensor:
        like = array_of(self.likes[name])
        if isinstance(array, jax.ShapeDtypeStruct):
            return torch.empty(like.shape, dtype=host.dtype_of(like), device="meta")
        tensor = host.on_host(array if isinstance(array, jax.Array) else np.asarray(array))
        return (
            tensor.to(host.dtype_of(like)) if host.is_float(like) else host.cast(name, tensor, like)
        )

    def arrays(self) -> Mapping[str, torch.Tensor]:
        return {name: self.on_host(name, leaf) for name, leaf in self.leaves.arrays().items()}

    def portions(self) -> Mapping[str, ShardMetadata]:
        shards: dict[str, ShardMetadata] = {}
        for name, like in self.likes.items():
            whole = ShardMetadata(name, array_of(like))
            if self.stacks and name in self.stacks:
                axis = self.stacks[name]
                for row in range(like.shape[axis]):
                    shards[row_name(name, row)] = whole._replace(row=row, row_axis=axis)
            else:
                shards[name] = whole
        return shards

    def initialiser(
        self, keys: Sequence[str], function: Callable[..., Any] | None, seed: int
    ) -> Reader:
        repair = "Give launch(..., weights=) the function that you gave jax.eval_shape, or files."
        if function is None:
            raise LaunchError(f"{printing.some(keys)}: only a shape, with no values.\n{repair}")
        try:
            arrays = ignoring_shardings(lambda _: leaves_of(function()).arrays(), self.mesh)
            made = LazyResults(arrays, {}, self.x64)
        except Exception as error:
            raise LaunchError(
                f"weights= fails when it is traced with no arguments: {type(error).__name__}: {error}"
                f"\n{repair}"
            ) from error
        ours = {name: array_of(like) for name, like in self.likes.items()}
        if problem := differing(made.arrays, ours):
            raise LaunchError(f"The model that weights= makes {problem}.\n{repair}")
        return lambda key: made.value(key, dict[str, Any]().__getitem__)

    def file_layout(self) -> FileLayout:
        arrays = {name: array_of(like) for name, like in self.likes.items()}
        others = [path for path in self.leaves.paths if path not in arrays]
        return TreeLayout(arrays, others, self.export)

    def write_back(self, read: Reader) -> Any:
        return self.leaves.update({name: self.native(read(name)) for name in self.likes})

    def named(self, values: Any) -> Iterable[tuple[str, Any]]:
        return self.leaves.given(values).items()

    def originals(self) -> Mapping[str, Any]:
        return self.leaves.present()

    def slots(self) -> Slots:
        return Walk(watching.rules(), data_only=True).over(self.model).slots

    def has_values(self, array: Any) -> bool:
        return not isinstance(array, jax.ShapeDtypeStruct)

    def statistics(self, written: Mapping[str, bool]) -> Collection[str]:
        """The written arrays that are a norm's statistics.

        NNX's norms replace their mean and variance together. A reset fills each with one number.
        """
        names, arrays = self.leaves.batch_statistics() & written.keys(), self.originals()
        by_module = defaultdict(list)
        for name in names:
            by_module[name.rpartition(".")[0]].append(name)
        pairs = (own for own in by_module.values() if len(own) > 1)
        return [n for own in pairs if any(np.ptp(np.asarray(arrays[n])) for n in own) for n in own]

    def optimizer_state(self, weights: Reader) -> OptimizerState:
        optimizer = self.optimizer
        if not optimizer:
            return OptimizerState()
        made = LazyResults(optimizer.initial_state, optimizer.trained, self.x64)
        return OptimizerState(
            made.arrays,
            lambda key: made.value(key, lambda name: self.native(weights(name))),
            zeros=frozenset(filter(made.is_zero, made.arrays)),
        )

    def find_optimizer(self, saved: Mapping[str, Array], what: str) -> dict[str, tuple[str, Array]]:
        """For each array of the optimizer's state: its name among the `saved`, and its type here."""
        ours = self.optimizer.arrays if self.optimizer else {}
        names, extra = find_optimizer(ours, saved)
        theirs = {name: saved[name] for name in extra}
        for key, name in names.items():
            is_convertible = host.is_float(saved[name]) == host.is_float(ours[key])
            theirs[key] = (
                replace(ours[key], shape=saved[name].shape) if is_convertible else saved[name]
            )
        if problem := differing(theirs, ours):
            raise CheckpointError(
                f"{what} {problem}.\nCapture with the optimizer that made it, and the same weights "
                "to train. Nothing was changed."
            )
        return {key: (names[key], array) for key, array in ours.items()}

    def given_optimizer(self, state: Any) -> OptimizerState:
        """The optimizer's state from one that the user's own loop has made."""
        leaves = {dotted(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
        for name, leaf in leaves.items():
            if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
                raise LaunchError(
                    f"optimizer_state has {type(leaf).__name__} at {name or 'its root'}, not an array.\n"
                    "Give the state that the optimizer's init or update has returned."
                )
        # Under its usual name, all of it counts as the optimizer's.
        root = "" if any("opt_state" in name.split(".") for name in leaves) else "opt_state."
        arrays = {root + name: array_of(jax.typeof(leaf)) for name, leaf in leaves.items()}
        found = self.find_optimizer(arrays, "optimizer_state")

        def read(key: str) -> torch.Tensor:
            name, array = found[key]
            leaf = leaves[name.removeprefix(root)]
            values = plain(leaf) if isinstance(leaf, jax.Array) else np.asarray(leaf)
            return host.on_host(values).to(host.dtype_of(array))

        return OptimizerState({key: array for key, (_, array) in found.items()}, read)

    def state_portions(
        self, holding: LocalParams, state: OptimizerState
    ) -> Iterable[ShardMetadata]:
        with single_device(self.x64):
            return [each for each, _ in self.optimizer.held(holding)] if self.optimizer else ()

    def describe(self) -> Any:
        return {"class": "optax", "trained": list(self.optimizer.trained if self.optimizer else ())}

    def difference(self, description: Any, state: OptimizerState) -> str | None:
        if description.get("class") != "optax":
            return f"is of {description.get('class')}, not of optax"
        if self.stacks is None:  # no trace has said what trains
            self.settle(description["trained"], {})
        if moved := sorted(set(description["trained"]) ^ set(self.describe()["trained"])):
            return f"differs in whether {printing.some(moved)} is trained"
        return differing(state.arrays, self.optimizer.arrays if self.optimizer else {})

    def restore_optimizer(self, description: Any, state: OptimizerState) -> Any:
        optimizer = self.optimizer
        if not optimizer:
            return None
        named = zip(optimizer.arrays, optimizer.state, strict=True)
        leaves = [typed(self.native(state.read(key)), like) for key, like in named]
        return jax.tree.unflatten(optimizer.structure, leaves)
