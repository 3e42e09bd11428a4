"""Traces the user's functions without their sharding annotations.

The strategy says where values live. A function is traced under the user's mesh, and its jaxpr is then
traced once more, without the equations and the parameters that only place values.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from piper.errors import CaptureError
from piper.frontends.jax import internals, mesh_internals
from piper.frontends.jax.jaxpr.equations import is_key, line_of, plain, typed
from piper.frontends.jax.mesh_internals import MeshContext

_PLACEMENTS = (
    "device_put", "layout_constraint", "mesh_cast", "reshard", "shard_alike", "sharding_constraint",
)  # fmt: skip
_COLLECTIVES = (
    "all_gather", "all_gather_invariant", "all_gather_reduced", "all_to_all", "pbroadcast", "preduced",
    "psum_invariant", "pvary", "reduce_scatter", "reduced_vary_cast_p", "unreduced_psum",
    "unreduced_reduce_scatter", "vary_unreduced_cast_p",
)  # fmt: skip
"""Among one device, these at most add or remove an axis of size 1."""
_REDUCTIONS = {"psum": jax.lax.reduce_sum, "pmax": jax.lax.reduce_max, "pmin": jax.lax.reduce_min}

SHARD_MAP_REPAIR = (
    "Give it a mesh of one device, or call its function directly, and let the strategy divide."
)


@contextmanager
def single_device(x64: bool) -> Iterator[None]:
    """The context of Piper's own work in the user's process: 64-bit types as given, and no mesh."""
    with jax.enable_x64(x64), mesh_internals.without_mesh():
        yield


def unsharded_jaxpr(function: Callable[..., Any], mesh: MeshContext, *likes: Any) -> Any:
    """`jax.make_jaxpr(function)(*likes)` under `mesh`, with no annotation left in it."""
    with mesh.entered(), mesh_internals.replicated_types():
        traced = jax.make_jaxpr(function)(*likes)
    return _unsharded(traced, mesh)


def ignoring_shardings(function: Callable[..., Any], mesh: MeshContext) -> Callable[..., Any]:
    """`function` without its annotations, for use in a trace. It takes and returns pytrees."""

    def unsharded(*arguments: Any) -> Any:
        arrays, rebuild_arguments = _arrays_of(arguments)
        rebuilders = []

        def flat(*given: Any) -> list[Any]:
            results, rebuild = _arrays_of(function(*rebuild_arguments(given)))
            rebuilders.append(rebuild)
            return results

        closed = unsharded_jaxpr(flat, mesh, *(_like(jax.typeof(array)) for array in arrays))
        return rebuilders[0](jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *arrays))

    return unsharded


def _arrays_of(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The arrays in a pytree, and a function that puts others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]

    def rebuild(arrays: Sequence[Any]) -> Any:
        new = dict(zip(places, arrays, strict=True))
        return jax.tree.unflatten(structure, [new.get(at, x) for at, x in enumerate(leaves)])

    return [leaves[at] for at in places], rebuild


def _like(aval: Any) -> Any:
    if not isinstance(aval, jax.core.ShapedArray):
        return aval
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _is_on_mesh(atom: Any) -> bool:
    return isinstance(atom.aval, jax.core.ShapedArray) and not atom.aval.sharding.mesh.empty


def _is_annotated(jaxpr: Any) -> bool:
    """Whether it has an annotation, or a rule of the user's, which could have one."""
    return any(map(_is_on_mesh, jaxpr.constvars)) or any(
        traced.primitive.name in (*_PLACEMENTS, "shard_map")
        or mesh_internals.knows_mesh(traced)
        or any(map(_is_on_mesh, traced.outvars))
        or (
            traced.primitive.name in internals.CUSTOM_RULES
            and not internals.library_function(traced)
        )
        or any(map(_is_annotated, internals.inner_jaxprs(traced)))
        for traced in jaxpr.eqns
    )


def _unsharded(closed: Any, mesh: MeshContext) -> Any:
    return _traced_again(closed, mesh) if _is_annotated(closed.jaxpr) else closed


def _traced_again(closed: Any, mesh: MeshContext) -> Any:
    with mesh_internals.without_mesh():
        consts = list(map(_gathered, closed.consts))
        function = functools.partial(_evaluate, closed.jaxpr, consts, mesh)
        again = jax.make_jaxpr(function)(*map(_like, closed.in_avals))
    return mesh_internals.named_like(again, closed.jaxpr)


def _gathered(const: Any) -> Any:
    """An array that the function closes over, on no mesh."""
    if isinstance(const, jax.core.Tracer) or not isinstance(const, jax.Array):
        return const
    with jax.ensure_compile_time_eval():
        return typed(np.asarray(plain(const)), const) if is_key(const) else np.asarray(const)


def _evaluate(jaxpr: Any, consts: Sequence[Any], mesh: MeshContext, *arguments: Any) -> list[Any]:
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *arguments), strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, internals.Literal) else values[atom]

    for traced in jaxpr.eqns:
        with internals.at_line_of(traced):
            results = _apply(traced, list(map(read, traced.invars)), mesh)
        values.update(zip(traced.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(traced: Any, operands: list[Any], mesh: MeshContext) -> Sequence[Any]:
    """What the equation computes on one device."""
    name, params = traced.primitive.name, traced.params
    if name in _PLACEMENTS:
        return operands
    if name == "shard_map":
        if (devices := mesh_internals.manual_devices(traced)) > 1:
            raise CaptureError(
                f"The shard_map at {line_of(traced) or 'an unknown line'} gives each of {devices} "
                f"devices a part of its operands, so its result depends on the mesh.\n{SHARD_MAP_REPAIR}"
            )
        return _evaluate(internals.body(traced), (), mesh, *operands)
    if mesh_internals.mesh_around(traced).manual_axes and (results := _among_one(traced, operands)):
        return results
    params = {key: _parameter(value, mesh) for key, value in params.items()}
    if name == "jit":
        params = mesh_internals.unplaced_jit(params)
    elif name in internals.CUSTOM_RULES:
        inside = mesh.around(traced)
        params = mesh_internals.with_rules_wrapped(
            params,
            functools.partial(_unsharded_thunk, mesh=inside),
            functools.partial(ignoring_shardings, mesh=inside),
        )
    return mesh_internals.bind_without_mesh(traced, params, operands)


def _among_one(traced: Any, operands: list[Any]) -> list[Any] | None:
    """The results of a collective in a `shard_map` of one device. None for other equations."""
    name, params, likes = traced.primitive.name, traced.params, [v.aval for v in traced.outvars]
    if name == "axis_index" or (name == "ppermute" and not params["perm"]):
        return [jnp.zeros(like.shape, like.dtype) for like in likes]
    if name in (*_COLLECTIVES, "ppermute"):
        return [jnp.reshape(x, like.shape) for x, like in zip(operands, likes, strict=True)]
    if name in _REDUCTIONS:  # `vmap` may have turned some of its names into axes of the array
        axes = [axis for axis in params["axes"] if isinstance(axis, int)]
        return [_REDUCTIONS[name](x, axes) if axes else x for x in operands]
    if "axis_name" in params:
        raise CaptureError(
            f"A shard_map holds {name} at {line_of(traced) or 'an unknown line'}, which cannot run "
            "without its mesh.\nCall the function directly, and leave the collective out."
        )
    return None


def _parameter(value: Any, mesh: MeshContext) -> Any:
    if isinstance(value, jax.sharding.Sharding):
        return None
    if isinstance(value, internals.ClosedJaxpr):
        return _traced_again(value, mesh)
    if isinstance(value, internals.Jaxpr):
        return _traced_again(internals.ClosedJaxpr(value, ()), mesh).jaxpr
    if type(value) is tuple:
        return tuple(_parameter(each, mesh) for each in value)
    return value


def _unsharded_thunk(thunk: Callable[..., Any], mesh: MeshContext) -> Callable[..., Any]:
    def unsharded(*zeros: bool) -> tuple[Any, ...]:
        with mesh.entered(), mesh_internals.replicated_types():
            jaxpr, consts, *rest = thunk(*zeros)
        closed = _traced_again(internals.ClosedJaxpr(jaxpr, consts), mesh)
        return closed.jaxpr, closed.consts, *rest

    return unsharded
