"""A function with many results, of which each is computed alone, so that they never all exist."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

from piper.frontends.jax.jaxpr.equations import (
    Const,
    Inliner,
    Var,
    array_of,
    calls_jax_function,
    evaluate,
    plain,
    value_of,
)
from piper.frontends.jax.jaxpr.shardings import single_device
from piper.frontends.util.arrays import on_host
from piper.frontends.util.slicing import ancestors


class _Opener(Inliner):
    """An inliner that leaves JAX's own functions compiled, so that they round as in a plain call."""

    def opens(self, traced: Any) -> bool:
        return super().opens(traced) and not calls_jax_function(traced)


class LazyResults:
    """A traced function, whose results are computed one at a time."""

    def __init__(
        self, function: Callable[[Any], Mapping[str, Any]], given: Mapping[str, Any], x64: bool
    ) -> None:
        """`function` maps arrays by name, which are like those `given`, to others."""
        inliner, keys = _Opener(), list[str]()

        def flat(*arrays: Any) -> list[Any]:
            results = function(dict(zip(given, arrays, strict=True)))
            keys[:] = results
            return [plain(jnp.asarray(each)) for each in results.values()]

        self._inputs, self._x64 = {Var(like): name for name, like in given.items()}, x64
        with single_device(x64):
            results = inliner.call(flat, *self._inputs)
        self._equations, self._results = inliner.equations, dict(zip(keys, results, strict=True))
        self._makers = {var: each for each in inliner.equations for var in each.outputs}
        self.arrays = {key: array_of(atom.aval) for key, atom in self._results.items()}

    def is_zero(self, key: str) -> bool:
        atom, spreading = self._results[key], ("broadcast_in_dim", "convert_element_type")
        while (
            isinstance(atom, Var) and atom in self._makers and self._makers[atom].name in spreading
        ):
            atom = self._makers[atom].inputs[0]
        return isinstance(atom, Const) and not np.asarray(atom.value).any()

    def value(self, key: str, given: Callable[[str], Any]) -> torch.Tensor:
        result = self._results[key]
        equations = ancestors(self._equations, [result])
        read = {result, *(atom for each in equations for atom in each.inputs)}
        with single_device(self._x64):
            values = {var: given(name) for var, name in self._inputs.items() if var in read}
            evaluate(equations, values)
            return on_host(jnp.asarray(value_of(result, values), result.aval.dtype))
