"""`piper.experts` in JAX: tiles of rows under `lax.map`, or one primitive while a model is traced."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from piper.errors import CaptureError
from piper.frontends.experts import check_answer, not_given, weighted_answers
from piper.frontends.jax import context, internals
from piper.frontends.jax.jaxpr.equations import calling_line, jaxpr_fingerprint, struct
from piper.frontends.jax.jaxpr.shardings import ignoring_shardings
from piper.frontends.jax.mesh_internals import MeshContext
from piper.frontends.util.trees import Tree
from piper.ir.tags import annotate, is_recording


def answers(function: Callable[[Any, Any], Any], weights: Tree, x: Any, chosen: Any) -> Any:
    """A row for each element of `chosen`."""

    def expert(rows: Any, *of_expert: Any) -> Any:
        answer = function(weights.build(of_expert), rows)
        check_answer(answer, len(rows))
        return answer

    apply = _marked if is_recording() else _tiled
    return _in_order(apply, expert, x, chosen.reshape(-1), weights.leaves)


def _in_order(apply: Any, expert: Any, x: Any, ids: Any, stacks: Sequence[Any]) -> Any:
    """Sorts the rows by expert for `apply`, and puts its answers back. `x` has a row for each k `ids`."""
    rows, counts, order = sorted_by_expert(jnp.asarray(x), ids, len(stacks[0]))
    return unsorted(apply(expert, rows, counts, stacks), order)


def sorted_by_expert(x: Any, ids: Any, experts: int) -> tuple[Any, Any, Any]:
    """The rows, how many each expert has, and their order."""
    order, counts = jnp.argsort(ids), _counts(ids, experts)
    return x[order // (len(ids) // len(x))], counts, order


def unsorted(rows: Any, order: Any) -> Any:
    return rows[jnp.argsort(order)]


def of_sorted_rows(
    expert: Any, rows: Any, sizes: Any, stacks: Sequence[Any], like: Any, narrow: str | None
) -> Any:
    """A layer of experts for rows that the model has sorted itself. The answers are `like` that array.

    It has the form of `piper.experts` with one choice for each row, in which the copies stand for the
    sort and its reverse. As in `ragged_dot`, rows beyond the groups get zeros.
    """
    groups = internals.GROUPS.bind(jax.lax.stop_gradient(rows), sizes)
    is_routed, chosen = groups < len(sizes), jnp.minimum(groups, len(sizes) - 1)

    def answers(tokens: Any, chosen: Any) -> Any:
        counts = _counts(chosen.reshape(-1), len(sizes))
        params = {"width": like.shape[1], "dtype": like.dtype, "narrow": narrow}
        return jnp.copy(_bound(expert, jnp.copy(tokens), counts, stacks, **params))

    tokens, gates = jnp.where(is_routed, rows, 0), is_routed.astype(like.dtype)
    return weighted_answers(answers, tokens, chosen, gates)


def _counts(ids: Any, experts: int) -> Any:
    return (ids[:, None] == jnp.arange(experts)).sum(0)


def _owners(counts: Any, places: int) -> Any:
    """For consecutive groups of these sizes: the group of each place, or one more than the last."""
    return (jnp.arange(places)[:, None] >= jnp.cumsum(counts)).sum(1)


def _tiled(expert: Any, rows: Any, counts: Any, stacks: Sequence[Any]) -> Any:
    """Fills up each expert's rows to whole tiles, of which there is a known greatest number."""
    total, count = len(rows), len(counts)
    size = max(1, total // (4 * count))
    tiles = -(-counts // size)
    first_row, first_tile = jnp.cumsum(counts) - counts, jnp.cumsum(tiles) - tiles
    owner = jnp.minimum(_owners(tiles, total // size + count), count - 1)
    starts = first_row[owner] + (jnp.arange(len(owner)) - first_tile[owner]) * size
    padded = rows[jnp.minimum(starts[:, None] + jnp.arange(size), total - 1)]
    by_tile = jax.lax.map(
        lambda each: expert(each[0], *(jnp.asarray(stack)[each[1]] for stack in stacks)),
        (padded, owner),
    )
    of_row = _owners(counts, total)
    places = first_tile[of_row] * size + jnp.arange(total) - first_row[of_row]
    answer = by_tile.reshape(-1, by_tile.shape[-1])[places]
    return jnp.where(counts.sum() == total, answer, jnp.nan)  # as JAX marks an index out of range


class _DeferredExpert:
    """An expert's function, to be traced for other numbers of rows once the loss has returned.

    Those traces get the context of the loss's own call. The function's Python variables cannot be put
    back as they were, so it is refused if it no longer computes what it did.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._function = ignoring_shardings(function, MeshContext.current())
        self._loss, self._precision = context.current(), internals.matmul_precision()
        self._arguments, self._line, self._is_checked = arguments, calling_line(), False
        self.jaxpr = self._trace()

    def __call__(self, *arrays: Any) -> Any:
        if not self._is_checked:
            self._check()
        return self._as_called(*arrays)

    def _as_called(self, *arrays: Any) -> Any:
        with context.running(self._loss), jax.default_matmul_precision(self._precision):
            return self._function(*arrays)

    def _trace(self) -> Any:
        # A new function each time, as JAX would answer for the same one from its cache.
        return jax.make_jaxpr(lambda *arrays: self._as_called(*arrays))(*self._arguments)

    def _check(self) -> None:
        again = self._trace()
        with jax.ensure_compile_time_eval():
            is_same = jaxpr_fingerprint(again) == jaxpr_fingerprint(self.jaxpr)
        if not is_same:
            raise CaptureError(
                f"The function of the experts at {self._line or 'an unknown line'} reads something that "
                "has changed since they were called, such as the variable of a loop. Piper traces it "
                "again, for other numbers of rows.\nBind the value to the function, as with "
                "functools.partial."
            )
        self._is_checked = True


def _marked(function: Any, rows: Any, counts: Any, stacks: Sequence[Any]) -> Any:
    """Writes the primitive that stands for the layer until the model is cut."""
    of_expert = [jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype) for stack in stacks]
    expert = _DeferredExpert(function, [struct(rows), *of_expert])
    if any(isinstance(const, jax.core.Tracer) for const in expert.jaxpr.consts):
        raise not_given()
    [like] = expert.jaxpr.out_avals
    with annotate("EP"):
        return _bound(expert, rows, counts, stacks, width=like.shape[1], dtype=like.dtype)


def _bound(expert: Any, rows: Any, counts: Any, stacks: Sequence[Any], **params: Any) -> Any:
    return internals.EXPERTS.bind(rows, counts, *map(jnp.asarray, stacks), expert=expert, **params)


def _batched(operands: Sequence[Any], axes: Sequence[Any], expert: Any, **params: Any) -> Any:
    """Under `vmap`, the rows of all examples go to the experts together."""
    if any(axis is not None for axis in axes[2:]):
        raise CaptureError("The experts' weights are mapped by vmap.\nMap only the tokens.")
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    rows, counts = (
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands[:2], axes, strict=False)
    )
    ids = jax.vmap(lambda own: _owners(own, rows.shape[1]))(counts)
    merged = _in_order(
        lambda *given: _bound(*given, **params),
        expert,
        rows.reshape(-1, rows.shape[2]),
        ids.reshape(-1),
        operands[2:],
    )
    return merged.reshape(*rows.shape[:2], -1), 0


internals.set_batching_rule(internals.EXPERTS, _batched)
internals.set_lowering(
    internals.GROUPS, lambda rows, sizes: _owners(sizes, len(rows))[:, None].astype(sizes.dtype)
)
