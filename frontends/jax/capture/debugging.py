"""Leaves a jaxpr's prints and checks out. They call back into the user's process, which workers cannot."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from piper.frontends.jax import internals
from piper.frontends.jax.jaxpr.equations import line_of, nested_equations
from piper.frontends.util.data_checks import DataCheck, GuardKind

_EQUINOX_CHECKS = os.path.join("equinox", "_errors.py")


def without_debugging(function: Any, checks: list[DataCheck]) -> Any:
    """The jaxpr without its checks, and without the callbacks whose results are unused.

    Each is added to `checks`.
    """
    return _Cleaner(checks).cleaned(function)


def _calls_back(equation: Any) -> bool:
    return "callback" in equation.primitive.name or equation.primitive.name == "debug_print"


def _is_error_if(equation: Any) -> bool:
    """Whether it is the `cond` in which Equinox's `error_if` raises."""
    if equation.primitive.name != "cond" or not any(map(_calls_back, nested_equations(equation))):
        return False
    return any(file.endswith(_EQUINOX_CHECKS) for file, _, _ in internals.frames(equation))


class _Cleaner:
    """Rewrites a jaxpr and those inside it. What has nothing to leave out stays the same object."""

    def __init__(self, checks: list[DataCheck]) -> None:
        self._checks = checks
        self._effects: set[Any] = set()
        """Those of the equations that were left out."""

    def cleaned(self, function: Any, callers: Sequence[Any] = ()) -> Any:
        """`callers` are the equations around `function`, from the inside out."""
        before = len(self._checks)
        if isinstance(function, internals.Jaxpr):
            operands = (atom for equation in function.eqns for atom in equation.invars)
            used = set(map(id, (*operands, *function.outvars)))
            rewritten = [self._equations(old, used, callers) for old in function.eqns]
            if len(self._checks) > before:
                equations = [new for each in rewritten for new in each]
                return function.replace(eqns=equations, effects=function.effects - self._effects)
        elif isinstance(function, internals.ClosedJaxpr):
            inner = self.cleaned(function.jaxpr, callers)
            if len(self._checks) > before:
                return function.replace(jaxpr=inner)
        elif type(function) is tuple:
            return tuple(self.cleaned(each, callers) for each in function)
        return function

    def _equations(self, equation: Any, used: set[int], callers: Sequence[Any]) -> list[Any]:
        name, sites = equation.primitive.name, (equation, *callers)
        if name == "check" or (
            _calls_back(equation) and used.isdisjoint(map(id, equation.outvars))
        ):
            self._note("assertion" if name == "check" else "log", sites)
            self._effects.update(equation.effects)
            return []
        if name in internals.CUSTOM_RULES:  # its derivative would bring back what is left out here
            if not any(map(_is_error_if, internals.body(equation).jaxpr.eqns)):
                return [equation]
            self._note("assertion", sites)
            return _as_call(equation, _without_failing(internals.body(equation)))
        before = len(self._checks)
        params = {key: self.cleaned(value, sites) for key, value in equation.params.items()}
        if len(self._checks) == before:
            return [equation]
        return [equation.replace(params=params, effects=equation.effects - self._effects)]

    def _note(self, kind: GuardKind, sites: Sequence[Any]) -> None:
        self._checks.append(DataCheck(kind, next(filter(None, map(line_of, sites)), "")))


def _without_failing(error_if: Any) -> Callable[..., Any]:
    """The body of Equinox's `error_if` as a function, in which the `cond` always passes its arrays on."""

    def passing(equation: Any) -> list[Any]:
        if not _is_error_if(equation):
            return [equation]
        branch = _function_of(internals.branches(equation)[0])
        return _as_call(equation, lambda _, *operands: branch(*operands))

    equations = [new for old in error_if.jaxpr.eqns for new in passing(old)]
    return _function_of(error_if.replace(jaxpr=error_if.jaxpr.replace(eqns=equations)))


def _function_of(closed: Any) -> Callable[..., Any]:
    return lambda *operands: jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *operands)


def _as_call(equation: Any, function: Callable[..., Any]) -> list[Any]:
    """One call of `function`, in the place of `equation`. It copies, as a result cannot be an operand."""
    likes = (
        jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype, weak_type=atom.aval.weak_type)
        for atom in equation.invars
    )
    call = jax.jit(lambda *operands: list(map(jnp.copy, function(*operands))))
    return internals.in_place_of(equation, jax.make_jaxpr(call)(*likes))
