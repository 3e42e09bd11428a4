"""A model of any JAX library as named arrays, and back."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import tree_util

from piper.errors import CaptureError
from piper.frontends.jax.jaxpr.equations import is_key

NNX_MODES = ("deterministic", "use_running_average")
"""The attributes that `train()` and `eval()` set."""


def dotted(path: Sequence[Any]) -> str:
    return str(tree_util.keystr(tuple(path), simple=True, separator="."))


def library_class(module: str, name: str) -> Any:
    """A class of Flax or Equinox, for `isinstance`. If the library is not loaded, nothing is one."""
    return getattr(sys.modules.get(module), name, ())


def holds(tree: Any, kind: Any) -> bool:
    return any(
        isinstance(node, kind) for node in jax.tree.leaves(tree, lambda n: isinstance(n, kind))
    )


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return bool(leaf.dtype == bool or jnp.issubdtype(leaf.dtype, jnp.number))
    if isinstance(leaf, jax.Array):
        return not is_key(leaf)
    return isinstance(leaf, jax.ShapeDtypeStruct) and not is_key(leaf)


def _is_linen(model: Any) -> bool:
    has_params = isinstance(model, Mapping) and "params" in model
    return has_params and all(isinstance(collection, Mapping) for collection in model.values())


def _check_present(names: Iterable[str], leaves: Mapping[str, Any]) -> None:
    if missing := [name for name in names if name not in leaves]:
        raise CaptureError(f"The model has lost {missing[0]} since capture.\nCapture again.")


class Leaves:
    """A pytree: plain, the variables of a Flax linen module, or an Equinox model.

    Its weights are its arrays of numbers. Any other leaf, such as a random key, is a constant.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        named, self._structure = jax.tree.flatten_with_path(self._tree())
        self._all = {self._name(path): leaf for path, leaf in named}
        if len(self._all) < len(named):
            raise CaptureError("Two of the model's leaves have the same dotted path.\nRename one.")
        # Equinox keeps settings, such as a dropout rate, as Python floats; jax.grad trains those.
        numbers = () if holds(model, library_class("equinox", "Module")) else (float,)
        self.paths = list(self._all)
        self.constants = {
            name: leaf
            for name, leaf in self._all.items()
            if not (_is_array(leaf) or isinstance(leaf, numbers))
        }
        self.names = [name for name in self._all if name not in self.constants]

    def _tree(self) -> Any:
        return self.model

    def _name(self, path: Sequence[Any]) -> str:
        return dotted(path)

    def named(self, tree: Any) -> dict[str, Any]:
        """The leaves of a tree that has the model's structure, or a part of it from the root."""
        return {self._name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}

    def present(self) -> dict[str, Any]:
        """Those of its weights that the model still has."""
        now = self.named(self._tree())
        return {name: now[name] for name in self.names if name in now}

    def arrays(self) -> dict[str, Any]:
        present = self.present()
        _check_present(self.names, present)
        return present

    def given(self, tree: Any) -> dict[str, Any]:
        """The leaves of `tree`, which is like the model or some of it, without the model's constants."""

        def is_constant(name: str, leaf: Any) -> bool:
            if name in self.names or name not in self.paths:
                return False
            return hasattr(leaf, "dtype") or bool(leaf == self.constants.get(name))

        return {n: leaf for n, leaf in self.named(tree).items() if not is_constant(n, leaf)}

    def as_it_is_now(self) -> "Leaves":
        """New `Leaves` with the same weights, and the model's present structure and constants."""
        now = type(self)(self._in_captured_mode())
        now.model = self.model
        now.keep_weights(self.names)
        return now

    def keep_weights(self, names: list[str]) -> None:
        """Takes just these leaves for weights, and all others for constants."""
        _check_present(names, self._all)
        self.names, weights = names, set(names)
        self.constants = {name: leaf for name, leaf in self._all.items() if name not in weights}

    def _in_captured_mode(self) -> Any:
        return self.model

    def batch_statistics(self) -> set[str]:
        """The leaves that a call of the model itself changes."""
        return set()

    def declares_parameters(self) -> bool:
        """Whether the library tells parameters from state, so that one cannot become the other."""
        return _is_linen(self.model)

    def untrained(self) -> list[str]:
        """The paths of what the library does not count as a parameter."""
        model, state = self.model, library_class("equinox.nn", "State")
        if _is_linen(model):
            return [str(collection) for collection in model if collection != "params"]
        nodes = jax.tree.leaves_with_path(model, lambda node: isinstance(node, state))
        return [dotted(path) for path, node in nodes if isinstance(node, state)]

    def build(self, arrays: Mapping[str, Any]) -> Any:
        """The model, around other weights."""
        return jax.tree.unflatten(
            self._structure, [arrays.get(n, leaf) for n, leaf in self._all.items()]
        )

    def only(self, arrays: Mapping[str, Any]) -> Any:
        """What the optimizer sees: the model's structure, with None for every other leaf."""
        return jax.tree.unflatten(self._structure, [arrays.get(name) for name in self._all])

    def update(self, arrays: Mapping[str, Any]) -> Any:
        """As `build`, but in place where the library's models can change."""
        return self.build(arrays)

    def for_loss(self, arrays: Mapping[str, Any], key: Any) -> Any:
        return self.build(arrays)

    def in_evaluation(self, model: Any) -> Any:
        """`model`, which is Piper's own copy, in its mode for evaluation."""
        if holds(model, library_class("equinox", "Module")):
            return sys.modules["equinox"].nn.inference_mode(model)
        return model

    def changes(self, model: Any, updates: Iterable[Any]) -> dict[str, Any]:
        """The values that the loss left in `model`, or gave to `update_state`, by name."""
        updated = {name: leaf for tree in updates for name, leaf in self.named(tree).items()}
        for name in updated:
            if name not in self.paths:
                raise CaptureError(
                    f"update_state was given {name or 'a bare array'}, which is no leaf of the model."
                    f"\nUse the model's own paths from its root, such as {self.names[-1]}."
                )
        return {name: updated[name] for name in self._all if name in updated}


class NnxLeaves(Leaves):
    """An NNX module or `State`. It keeps its own state, and its streams start from Piper's key."""

    def __init__(self, model: Any) -> None:
        from flax import nnx

        self._nnx: Any = nnx
        self._definition, self._streams, _ = self._nnx.split(model, nnx.RngState, ...)
        self._streams = jax.tree.map(_concrete, self._streams)
        super().__init__(model)
        self.paths += self.named(self._streams)

    def _tree(self, model: Any = None) -> Any:
        return self._nnx.split(self.model if model is None else model, self._nnx.RngState, ...)[2]

    def _name(self, path: Sequence[Any]) -> str:
        in_variable = (
            path and isinstance(path[-1], tree_util.GetAttrKey) and path[-1].name == "value"
        )
        return dotted(path[:-1] if in_variable else path)

    def as_it_is_now(self) -> Leaves:
        now = super().as_it_is_now()
        assert isinstance(now, NnxLeaves)
        if now.named(now._streams).keys() == self.named(self._streams).keys():
            now._streams = self._streams  # a call of the model itself moves its own on
        return now

    def _in_captured_mode(self) -> Any:
        now = self._nnx.clone(self.model)
        captured = dict(self._nnx.iter_graph(self.build({})))
        for path, node in self._nnx.iter_graph(now):
            for name in NNX_MODES if isinstance(node, self._nnx.Module) else ():
                if hasattr(captured.get(path), name):
                    setattr(node, name, getattr(captured[path], name))
        return now

    def batch_statistics(self) -> set[str]:
        return self.filtered(self._nnx.BatchStat)

    def filtered(self, choice: Any) -> set[str]:
        return set(self.named(self._nnx.state(self.model, choice)))

    def declares_parameters(self) -> bool:
        return True

    def untrained(self) -> list[str]:
        others = set(self.names) - self.filtered(self._nnx.Param)
        if holds(self.model, self._nnx.Module):
            return sorted(others)
        # A `State` goes with `jax.grad`, which also trains the arrays beside it.
        kinds = self._nnx.State, self._nnx.Variable
        nodes = jax.tree.leaves_with_path(self.model, lambda node: isinstance(node, kinds))
        return sorted(others - {dotted(path) for path, n in nodes if not isinstance(n, kinds)})

    def build(self, arrays: Mapping[str, Any], streams: Any = None) -> Any:
        streams = self._streams if streams is None else streams
        return self._nnx.merge(self._definition, super().build(arrays), streams, copy=True)

    def only(self, arrays: Mapping[str, Any]) -> Any:
        flat = self._nnx.to_flat_state(super().only(arrays))
        return self._nnx.from_flat_state([(path, v) for path, v in flat if jax.tree.leaves(v)])

    def update(self, arrays: Mapping[str, Any]) -> Any:
        if not isinstance(self.model, self._nnx.Module):
            return self.build(arrays)
        self._nnx.update(self.model, super().build(arrays), self._streams)
        return self.model

    def in_evaluation(self, model: Any) -> Any:
        for node in jax.tree.leaves(model, lambda node: isinstance(node, self._nnx.Module)):
            if isinstance(node, self._nnx.Module):
                node.eval()
        return model

    def for_loss(self, arrays: Mapping[str, Any], key: Any) -> Any:
        leaves, structure = jax.tree.flatten(self._streams)
        for position, leaf in enumerate(leaves):
            if is_key(leaf):
                stream_key = jax.random.fold_in(key, position)
                leaves[position] = (
                    jax.random.split(stream_key, leaf.shape) if leaf.shape else stream_key
                )
        return self.build(arrays, jax.tree.unflatten(structure, leaves))

    def changes(self, model: Any, updates: Iterable[Any]) -> dict[str, Any]:
        left = self.named(self._tree(model))
        return {name: left[name] for name in self._all} | super().changes(model, updates)


def _concrete(leaf: Any) -> Any:
    """A stream's state with values.

    `nnx.eval_shape` leaves only shapes, and Piper sets the values anyway.
    """
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    if is_key(leaf):
        return jax.random.split(jax.random.key(0), leaf.shape)
    return jnp.zeros(leaf.shape, leaf.dtype)


def leaves_of(model: Any) -> Leaves:
    """The `Leaves` that suit the model's library."""
    if isinstance(model, library_class("flax.linen", "Module")):
        raise CaptureError(
            "A linen module holds no weights.\n"
            "Give its variables as the model, and call module.apply(variables, ...) in the loss."
        )
    kinds = library_class("flax.nnx", "Module"), library_class("flax.nnx", "Variable")
    return (NnxLeaves if holds(model, kinds) else Leaves)(model)
