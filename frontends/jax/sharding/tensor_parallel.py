"""Which axes of each primitive's operands correspond, and its rewriting for tensor parallelism."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp

from piper.frontends.jax import internals
from piper.frontends.jax.capture.forward import Checkpoint
from piper.frontends.jax.capture.operations import record
from piper.frontends.jax.jaxpr.equations import (
    Atom,
    Const,
    Equation,
    Inliner,
    Var,
    array_of,
    slice_ranges,
    struct_of,
)
from piper.frontends.jax.jaxpr.unstacking import ELEMENTWISE
from piper.frontends.jax.sharding.primitives import product_rule
from piper.frontends.tape import Operation, Tape
from piper.frontends.tensor_parallel.axes import Axes, Labels, trailing
from piper.frontends.tensor_parallel.general_rules import Resized
from piper.frontends.tensor_parallel.sections import local_slice
from piper.ir.regions import Array

_MORE_ELEMENTWISE = ("cosh", "erf_inv", "erfc", "name", "sinh")
_OWN_RULES: dict[str, Any] = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "_logaddexp": jnp.logaddexp,
}
"""JAX's elementwise functions that have a custom derivative, which is traced for one shape only."""


def own_rule(equation: Equation) -> Any:
    return _OWN_RULES.get(internals.library_function(equation.traced) or "")


def _opens(equation: Equation) -> bool:
    """Whether its body may stand in for it."""
    return equation.name in internals.CHECKPOINTS or internals.restates_derivative(equation.traced)


class JaxShardingRules:
    """The `ShardingRules` of JAX's primitives."""

    def __init__(self, x64: bool) -> None:
        self._x64 = x64

    def axes(self, operation: Operation, values: Sequence[Array]) -> Axes | None:
        equation = operation.payload
        if not isinstance(equation, Equation) or not equation.inputs:
            return None
        if _opens(equation):
            return Axes([], [], kind="wrapper")
        inputs = [array_of(atom.aval) for atom in equation.inputs]
        axes = _axes(equation, inputs, [values[value] for value in operation.outputs])
        if axes is None:
            return None
        # A constant that spans the cut has to become a value before a part of it can be taken.
        spanned = [
            label
            for atom, labels in zip(equation.inputs, axes.inputs, strict=True)
            if isinstance(atom, Const)
            for label, size in zip(labels or (), atom.aval.shape, strict=True)
            if size > 1
        ]
        labelled = zip(equation.inputs, axes.inputs, strict=True)
        return replace(
            axes, inputs=[x for atom, x in labelled if isinstance(atom, Var)], spelled_out=spanned
        )

    def _write(
        self,
        like: Operation,
        tape: Tape,
        given: Sequence[int],
        build: Callable[..., Sequence[Atom]],
    ) -> list[int]:
        """`build(inliner, *variables)` collects the equations to add in the place of `like`."""
        inliner, equation = Inliner(), like.payload
        inliner.tags, inliner.checkpoint = like.tags, equation.checkpoint
        is_wrapper = equation.name in (*internals.CHECKPOINTS, *internals.CUSTOM_RULES)
        variables = [Var(struct_of(tape.values[value])) for value in given]
        with jax.enable_x64(self._x64), inliner.at(None if is_wrapper else equation.site):
            results = list(map(inliner.variable, build(inliner, *variables)))
            numbers = dict(zip(variables, given, strict=True))
            record(tape, inliner.equations, numbers)
        return [numbers[result] for result in results]

    def spell_out(self, operation: Operation, tape: Tape) -> Sequence[int]:
        equation = operation.payload

        def build(inliner: Inliner, *variables: Var) -> Sequence[Atom]:
            operands = operands_of(equation, variables)
            if not _opens(equation):
                lifted = list(map(inliner.variable, operands))
                # It is traced again, as an earlier cut may have changed its shapes.
                return inliner.call(lambda *xs: internals.bind(equation.traced, xs), *lifted)
            if equation.name in internals.CHECKPOINTS:
                inliner.checkpoint = inliner.checkpoint or Checkpoint(equation.params.get("policy"))
            return inliner.jaxpr(internals.body(equation.traced), operands)

        return self._write(operation, tape, operation.inputs, build)

    def localise(
        self, operation: Operation, tape: Tape, ways: int, label: Hashable, held: Callable[[], int]
    ) -> Sequence[int]:
        equation = operation.payload
        if label == "entries":
            lookup = _looking_up(equation, ways)
            return self._write(
                operation, tape, [*operation.inputs, held()],
                lambda inliner, *given: inliner.call(lookup, *operands_of(equation, given[:-1]), given[-1]),
            )  # fmt: skip
        if function := own_rule(equation):
            return self._write(
                operation, tape, operation.inputs,
                lambda inliner, *given: inliner.call(function, *operands_of(equation, given)),
            )  # fmt: skip
        inputs, outputs = (
            [Var(struct_of(tape.values[v])) for v in side]
            for side in (operation.inputs, operation.outputs)
        )
        params = equation.params | _resized(equation, inputs[0].aval.shape, outputs, ways)
        traced = internals.with_params(equation.traced, params)
        local = replace(
            equation, traced=traced, inputs=operands_of(equation, inputs), outputs=outputs
        )
        tape.add(replace(operation, payload=local))
        return operation.outputs

    def take(self, like: Operation, tape: Tape, value: int, axis: int, indices: int) -> int:
        def select(whole: Any, local: Any) -> Any:
            return jnp.take(whole, local, axis, mode="clip")

        [local] = self._write(
            like, tape, [value, indices], lambda i, *given: i.call(select, *given)
        )
        return local


def operands_of(equation: Equation, variables: Sequence[Var]) -> list[Atom]:
    """The equation's inputs, with these in the places of its variables. Keys keep their type."""
    remaining, operands = iter(variables), list[Atom]()
    for atom in equation.inputs:
        operand = next(remaining) if isinstance(atom, Var) else atom
        if operand is not atom and array_of(operand.aval) == array_of(atom.aval):
            operand.aval = atom.aval
        operands.append(operand)
    return operands


def _axes(equation: Equation, inputs: Sequence[Array], outputs: Sequence[Array]) -> Axes | None:
    """A primitive's rule, with labels for its constant operands too."""
    name, params, same = equation.name, equation.params, trailing(inputs[0])

    def marked(axes: Sequence[int], label: object = None) -> Labels:
        return tuple(label if axis in axes else axis for axis in same)

    if name in ELEMENTWISE or name in _MORE_ELEMENTWISE or own_rule(equation):
        return Axes.elementwise(inputs, outputs[0])
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return Axes([same], [trailing(outputs[0])], kind="reshape")
    if name == "transpose":
        return Axes([same], [tuple(params["permutation"])])
    if name == "broadcast_in_dim":
        return Axes([tuple(params["broadcast_dimensions"])], [trailing(outputs[0])])
    if name in ("reduce_sum", "reduce_max"):
        kept = tuple(axis for axis in same if axis not in params["axes"])
        return Axes([same], [kept], "sum" if name == "reduce_sum" else "max")
    if name == "concatenate":
        return Axes([same] * len(inputs), [same], joins=[params["dimension"]])
    if name == "tile":
        return Axes([same], [same], joins=same)
    if name == "unstack":
        labels, axis = marked([params["axis"]], "sliced"), params["axis"]
        parts = [range(at, at + 1) for at in range(len(outputs))]
        return Axes([labels], [labels[:axis] + labels[axis + 1 :]] * len(outputs), parts=parts)
    if name == "stack":
        return Axes(
            [same] * len(inputs), [(*same[: params["axis"]], None, *same[params["axis"] :])]
        )
    if name == "split":
        labels, ends = marked([params["axis"]], "sliced"), accumulate(params["sizes"], initial=0)
        return Axes(
            [labels], [labels] * len(outputs), parts=[range(*pair) for pair in pairwise(ends)]
        )
    if name == "slice":
        changed = [axis for axis in same if inputs[0].shape[axis] != outputs[0].shape[axis]]
        if len(changed) != 1:
            return Axes([marked(changed)], [marked(changed)])
        part = slice_ranges(params)[changed[0]]
        return Axes([marked(changed, "sliced")], [marked(changed, "sliced")], parts=[part])
    if name == "dot_general":
        rule = product_rule(params["dimension_numbers"], [array.shape for array in inputs])
        return Axes(rule.inputs, rule.outputs, "sum", "product")
    if name == "conv_general_dilated":
        return _depthwise(params, inputs)
    if internals.plain_cudnn_attention(equation.traced):
        heads = (None, None, Resized("heads"), None)
        return Axes([heads] * 3 + [(None,) * len(array.shape) for array in inputs[3:]], [heads])
    return _gather(params, inputs, outputs[0]) if name == "gather" else None


def _depthwise(params: dict[str, Any], inputs: Sequence[Array]) -> Axes | None:
    """The rule of a convolution, if it treats each channel on its own."""
    signal, kernel, result = params["dimension_numbers"]
    channels = inputs[0].shape[signal[1]]
    if params["feature_group_count"] != channels or params["batch_group_count"] != 1:
        return None
    given, weights, output = (
        tuple("channels" if axis == own else None for axis in range(len(signal)))
        for own in (signal[1], kernel[0], result[1])
    )
    return Axes([given, weights], [output])


def _gather(params: dict[str, Any], inputs: Sequence[Array], output: Array) -> Axes:
    """A gather's rule.

    A cut passes along an axis that is taken whole, or ends in a sum if it is the only one indexed.
    """
    numbers, (table, indices) = params["dimension_numbers"], inputs
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(table.shape)) if axis not in dropped]
    whole = {
        a: o
        for a, o in zip(kept, numbers.offset_dims, strict=True)
        if params["slice_sizes"][a] == table.shape[a]
    }
    labels: list[Hashable] = [whole.get(axis) for axis in range(len(table.shape))]
    # The start of an axis that is taken whole is clipped to 0, as for a mapped `table[index]`.
    first, *others = numbers.start_index_map or [None]
    clips = params["mode"] == jax.lax.GatherScatterMode.CLIP
    is_only = not others or (clips and whole.keys() >= set(others))
    if first is not None and is_only and params["slice_sizes"][first] == 1:
        labels[first] = "entries"
    return Axes([tuple(labels), (None,) * len(indices.shape)], [trailing(output)], "sum", "lookup")


def _resized(
    equation: Equation, local: Sequence[int], outputs: Sequence[Var], ways: int
) -> dict[str, Any]:
    """The parameters that name sizes. `local` is the shape of the first variable."""
    name, params, whole = equation.name, equation.params, equation.inputs[0].aval.shape
    if name in ("reshape", "broadcast_in_dim"):
        return {"new_sizes" if name == "reshape" else "shape": outputs[0].aval.shape}
    if name == "split":
        return {"sizes": tuple(each.aval.shape[params["axis"]] for each in outputs)}
    if name == "conv_general_dilated":
        return {"feature_group_count": params["feature_group_count"] // ways}
    is_cut = [own != size for own, size in zip(local, whole, strict=False)]
    if name == "slice":
        pairs = zip(slice_ranges(params), is_cut, strict=True)
        parts = [local_slice(part, ways) if cut else part for part, cut in pairs]
        return {
            "start_indices": tuple(part.start for part in parts),
            "limit_indices": tuple(part.stop for part in parts),
        }
    if name == "gather":
        sizes = zip(params["slice_sizes"], is_cut, strict=True)
        return {"slice_sizes": tuple(size // ways if cut else size for size, cut in sizes)}
    return {}


def _looking_up(equation: Equation, ways: int) -> Callable[..., Any]:
    """A gather from a cut table, with zeros for the entries that other devices hold.

    An index that none holds is treated as before.
    """
    params = equation.params
    fills = params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
    traced = internals.with_params(
        equation.traced, params | {"unique_indices": False, "indices_are_sorted": False}
    )

    def look_up(table: Any, indices: Any, held: Any) -> Any:
        size = len(held)
        indices = indices.astype(jnp.promote_types(indices.dtype, held.dtype))
        indices = indices if fills else jnp.clip(indices, 0, size * ways - 1)
        local = indices - held[0]
        exists = (indices >= 0) & (indices < size * ways)
        # The first device alone gives the fill value for an index that is out of range.
        elsewhere = jnp.where(exists, (local < 0) | (local >= size), held[0] != 0)
        [entries] = internals.bind(traced, [table, jnp.where(elsewhere, 0, local)])
        offsets = params["dimension_numbers"].offset_dims
        return jnp.where(jnp.expand_dims(elsewhere[..., 0], offsets), 0, entries)

    return look_up
