"""What Piper uses of JAX's meshes and sharding types that has no promise of stability."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
from jax._src import config, core, pjit, sharding_impls
from jax._src import mesh as meshes
from jax.extend import linear_util


class MeshContext(NamedTuple):
    """The meshes to which a bare `PartitionSpec` can refer."""

    abstract: Any
    concrete: Any
    resources: Any
    """What `with mesh:` sets, which is the older form of `jax.set_mesh`."""

    @staticmethod
    def current() -> "MeshContext":
        return MeshContext(
            jax.sharding.get_abstract_mesh(),
            meshes.get_concrete_mesh(),
            meshes.thread_resources.env,
        )

    def around(self, equation: Any) -> "MeshContext":
        """The context of one equation, which `shard_map` or `auto_axes` may have changed."""
        return self._replace(abstract=mesh_around(equation))

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Makes these the current meshes. Unlike `jax.set_mesh`, it also works inside a trace."""
        resources, abstract = meshes.thread_resources, self.abstract
        before, resources.env = resources.env, self.resources
        resources.stack.append(self.resources)
        try:
            with (
                without_mesh(),  # a mesh may not take the place of one of another size
                jax.sharding.use_abstract_mesh(abstract),
                sharding_impls._internal_use_concrete_mesh(self.concrete),
                core.extend_axis_env_nd([(a, abstract.shape[a]) for a in abstract.manual_axes]),
            ):
                yield
        finally:
            resources.stack.pop()
            resources.env = before


@contextmanager
def without_mesh() -> Iterator[None]:
    """Hides the user's `jax.set_mesh`, under which Piper's own arrays and kernels would span it."""
    with (
        jax.sharding.use_abstract_mesh(meshes.empty_abstract_mesh),
        sharding_impls._internal_use_concrete_mesh(meshes.empty_concrete_mesh),
    ):
        yield


_replicates: ContextVar[bool] = ContextVar("piper replicated types", default=False)


@contextmanager
def replicated_types() -> Iterator[None]:
    """In this thread, gives every traced array the type of a replicated one, whatever is asked for.

    A microbatch's rows then need not divide among the user's mesh, and arrays that arrive with no
    sharding meet those that have one. The setting is part of the keys of JAX's caches, which keeps
    these types out of the user's own traces.
    """
    _divert_type_checks()
    token = _replicates.set(True)
    try:
        with config.remove_size_one_mesh_axis_from_type(True):
            yield
    finally:
        _replicates.reset(token)


@functools.cache
def _divert_type_checks() -> None:
    """Gives three of JAX's functions a replicated sharding while `replicated_types` holds."""

    def replicated(argument: Any) -> Any:
        is_named = isinstance(argument, jax.NamedSharding)
        return argument.update(spec=jax.P()) if is_named else argument

    def divert(owner: Any, name: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def diverted(*arguments: Any, **options: Any) -> Any:
            return original(
                *(map(replicated, arguments) if _replicates.get() else arguments), **options
            )

        setattr(owner, name, diverted)

    divert(core, "get_sharding")
    divert(pjit, "assert_shardings_equal")
    divert(jax.NamedSharding, "shard_shape")


def mesh_around(equation: Any) -> Any:
    """The abstract mesh under which it was traced."""
    with equation.ctx.manager:
        return jax.sharding.get_abstract_mesh()


def knows_mesh(equation: Any) -> bool:
    """Whether it was traced under a mesh, or is a `jit` with shardings."""
    given = (*equation.params.get("in_shardings", ()), *equation.params.get("out_shardings", ()))
    has_shardings = any(isinstance(each, jax.sharding.Sharding) for each in given)
    return has_shardings or not mesh_around(equation).empty


def unplaced_jit(params: dict[str, Any]) -> dict[str, Any]:
    """The parameters of a `jit`, with no mesh, shardings or layouts."""
    unplaced: dict[str, Any] = {"ctx_mesh": meshes.empty_concrete_mesh}
    for side in ("in", "out"):
        count = len(params[f"{side}_shardings"])
        unplaced[f"{side}_shardings"] = (sharding_impls.UNSPECIFIED,) * count
        unplaced[f"{side}_layouts"] = (None,) * count
    return params | unplaced


def manual_devices(shard_map: Any) -> int:
    """Among how many devices the equation of a `shard_map` divides its work."""
    params = shard_map.params
    axes = params.get("newly_manual_axes", params.get("manual_axes"))
    return int(math.prod(params["mesh"].shape[axis] for axis in axes))


def bind_without_mesh(equation: Any, params: dict[str, Any], operands: list[Any]) -> list[Any]:
    """Applies the equation's primitive with other parameters."""
    primitive = equation.primitive
    with equation.ctx.manager, without_mesh():
        results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def named_like(closed: Any, original: Any) -> Any:
    """A closed jaxpr with the function's name and line that the open jaxpr `original` has."""
    return closed.replace(jaxpr=closed.jaxpr.replace(debug_info=original.debug_info))


def with_rules_wrapped(
    params: dict[str, Any],
    of_thunk: Callable[[Callable[..., Any]], Callable[..., Any]],
    of_function: Callable[[Callable[..., Any]], Callable[..., Any]],
) -> dict[str, Any]:
    """The parameters of a `custom_jvp` or `custom_vjp`, whose rules are traced only when needed.

    A thunk returns (a jaxpr, its constants, ...). The backward rule is a function of arrays.
    """
    wrappers = {"jvp_jaxpr_fun": of_thunk, "fwd_jaxpr_thunk": of_thunk, "bwd": of_function}
    return params | {
        name: linear_util.wrap_init(wrap(rule.call_wrapped), debug_info=rule.debug_info)
        for name, wrap in wrappers.items()
        if (rule := params.get(name)) is not None
    }
