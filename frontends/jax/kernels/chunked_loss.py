"""Finds a head whose logits only go into a sum over tokens, and computes both in chunks of tokens.

Each library spells a cross-entropy in its own way. So no one spelling is looked for: any equations will
do that treat each token on its own. They are run again on one chunk, on which every array that follows
from the logits is [tokens, classes] or [tokens, 1].
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp

from piper.frontends.jax import internals
from piper.frontends.jax.jaxpr.equations import Atom, Equation, Inliner, Var
from piper.frontends.jax.jaxpr.unstacking import ELEMENTWISE
from piper.frontends.partition import chunked_loss
from piper.frontends.partition.use_def import UseDef
from piper.frontends.protocol import Segment
from piper.frontends.tape import Operation, descendants
from piper.frontends.util.arrays import is_float

_REDUCTIONS = {"reduce_max": jax.lax.reduce_max, "reduce_sum": jax.lax.reduce_sum}
_ONE_OF_EACH_ROW = jax.lax.GatherDimensionNumbers((), (1,), (1,), (0,), (0,))
_ONE_COLUMN = jax.lax.GatherDimensionNumbers((0, 1), (), (1,))


@dataclass
class LossEquations:
    """The equations from a head to the scalar that its loss ends in."""

    head: Operation
    total: Operation
    product: Equation
    """The head's, on the variables of `variables`, as are all the equations here."""
    losses: Atom
    """What `total` sums."""
    variables: dict[int, Var]
    """By the tape's values. The tape's own equations need not agree on theirs."""
    operations: list[Operation] = field(default_factory=list)
    """Those after the head, `total` included."""
    steps: list[tuple[Equation, Callable[..., Any]]] = field(default_factory=list)
    """What each of them but `total` does on a chunk."""
    slices: list[Equation] = field(default_factory=list)
    """They select among the tokens' logits. The head's input is sliced instead."""
    per_token: dict[Atom, None] = field(default_factory=dict)
    """The other operands that have one element for each token, such as labels and masks."""
    shared: dict[Atom, None] = field(default_factory=dict)
    """Those that have one element in all, or one for each class."""


def find_losses(flow: UseDef) -> Iterator[LossEquations]:
    for operation in flow.operations:
        if _is_head(operation) and (loss := _Walk(flow, operation).to_total()):
            yield loss


def _is_head(operation: Operation) -> bool:
    equation = operation.payload
    if operation.name != "dot_general" or len(equation.variables) != 2 or equation.checkpoint:
        return False
    (x, matrix), logits = (each.aval for each in equation.inputs), equation.outputs[0].aval
    (contracted, _), (batch, _) = equation.params["dimension_numbers"]
    return (
        len(x.shape) > 1
        and len(matrix.shape) == 2
        and (tuple(contracted), tuple(batch)) == ((len(x.shape) - 1,), ())
        and logits.shape[-1] >= chunked_loss.FEWEST_CLASSES
        # Gradients that the cotangent has yet to scale could overflow in float16.
        and logits.dtype in (jnp.bfloat16, jnp.float32, jnp.float64)
    )


def _size(atom: Atom) -> int:
    return math.prod(atom.aval.shape)


def _same(operand: Any) -> Any:
    return operand


def _opened(equation: Equation) -> list[Equation]:
    """The equation, or its body if it is a function of JAX's whose rule only restates its derivative."""
    if not internals.restates_derivative(equation.traced):
        return [equation]
    inliner = Inliner()
    results = inliner.jaxpr(internals.body(equation.traced), equation.inputs)
    *earlier, last = inliner.equations
    if last.outputs != results:
        return [equation]
    return [*earlier, replace(last, outputs=equation.outputs)]


class _Walk:
    """Follows a head's logits through the equations that read them."""

    def __init__(self, flow: UseDef, head: Operation) -> None:
        self._flow, self._variables = flow, dict[int, Var]()
        product = self._wired(head)
        [logits] = product.outputs
        self._loss = LossEquations(head, head, product, logits, self._variables)
        self._classes = logits.aval.shape[-1]
        self._tokens = _size(logits) // self._classes
        self._reached: set[Atom] = {logits}

    def to_total(self) -> LossEquations | None:
        loss, flow = self._loss, self._flow
        values = set(loss.head.outputs)
        for operation in flow.operations[flow.operations.index(loss.head) + 1 :]:
            if values.isdisjoint(operation.inputs):
                continue
            if not isinstance(operation.payload, Equation) or operation.payload.checkpoint:
                return None
            equation = self._wired(operation)
            loss.operations.append(operation)
            if equation.name == "reduce_sum" and not equation.outputs[0].aval.shape:
                loss.total, loss.losses = operation, equation.inputs[0]
                readers = {reader for value in values for reader in flow.readers[value]}
                is_only_use = readers <= set(loss.operations) and values.isdisjoint(flow.results)
                sums_tokens = _size(loss.losses) == self._tokens
                is_inexact = is_float(flow.values[operation.outputs[0]])
                return loss if is_only_use and sums_tokens and is_inexact else None
            is_chain = all(flow.only_reader(value) for value in values)
            for each in _opened(equation):
                is_apart = self._reached.isdisjoint(each.inputs) and _size(each.outputs[0]) > 1
                step = self._constant(each) if is_apart else self._on_chunk(each, is_chain)
                if not step:
                    return None
                loss.steps.append((each, step))
                self._reached.update(each.outputs)
            values.update(operation.outputs)
        return None

    def _wired(self, operation: Operation) -> Equation:
        equation: Equation = operation.payload
        given = iter(operation.inputs)

        def variable(value: int, like: Atom) -> Var:
            return self._variables.setdefault(value, Var(like.aval))

        inputs = [variable(next(given), a) if isinstance(a, Var) else a for a in equation.inputs]
        outputs = list(map(variable, operation.outputs, equation.outputs))
        return replace(equation, inputs=inputs, outputs=outputs)

    def _is_per_class(self, atom: Atom) -> bool:
        size = self._tokens * self._classes
        return _size(atom) == size and tuple(atom.aval.shape[-1:]) == (self._classes,)

    def _constant(self, equation: Equation) -> Callable[..., Any] | None:
        """As `_on_chunk`, for one number that is repeated for each token. It stays one number."""
        if equation.name != "broadcast_in_dim" or _size(equation.outputs[0]) != self._tokens:
            return None
        [number] = equation.inputs
        if isinstance(number, Var):
            return None
        self._loss.shared[number] = None
        return _same

    def _on_chunk(self, equation: Equation, is_chain: bool) -> Callable[..., Any] | None:
        """What the equation does to the arrays of a chunk, if it treats each token on its own."""
        name, params, operand = equation.name, equation.params, equation.inputs[0]
        result, last = equation.outputs[0], len(operand.aval.shape) - 1
        if name == "slice" and self._is_per_class(operand) and is_chain:
            if self._loss.per_token or result.aval.shape[-1] != self._classes:
                return None
            self._loss.slices.append(equation)
            self._tokens = _size(result) // self._classes
            return _same
        is_per_class = self._is_per_class(result)
        if name in ELEMENTWISE:
            return self._pointwise(equation, is_per_class)
        if not is_per_class and _size(result) != self._tokens:
            return None
        if operand not in self._reached:
            return None
        if name in ("broadcast_in_dim", "copy", "reshape", "squeeze"):
            permutes = name == "reshape" and params["dimensions"] is not None
            if _size(operand) == _size(result) and not permutes:
                return _same if self._is_per_class(operand) == is_per_class else None
            if name == "broadcast_in_dim" and is_per_class:
                kept = dict(zip(params["broadcast_dimensions"], operand.aval.shape, strict=True))
                if kept.get(len(result.aval.shape) - 1, 1) == 1:
                    return lambda x: jnp.broadcast_to(x, (len(x), self._classes))
        if name in _REDUCTIONS and not self._is_per_class(operand):
            return _same
        if name in _REDUCTIONS and tuple(params["axes"]) == (last,):
            return lambda x: _REDUCTIONS[name](x, (1,))[:, None]
        return self._gather(equation) if name == "gather" else None

    def _gather(self, equation: Equation) -> Callable[..., Any] | None:
        (operand, indices), params = equation.inputs, equation.params
        gather = functools.partial(
            jax.lax.gather, mode=params["mode"], fill_value=params["fill_value"]
        )
        if indices in self._reached:
            return None
        if self._takes_one_of_each_token(equation):
            self._loss.per_token[indices] = None
            return lambda x, at: gather(x, at[..., None], _ONE_OF_EACH_ROW, (1, 1))
        axes = params["dimension_numbers"].start_index_map
        is_whole = params["slice_sizes"] == operand.aval.shape and _size(operand) == self._tokens
        if is_whole and _size(indices) == 1 and operand.aval.shape[axes[0]] == 1:
            self._loss.shared[indices] = None  # as in `take(0)` along an axis of one element
            return lambda x, at: gather(x, at[0], _ONE_COLUMN, x.shape)
        return None

    def _pointwise(self, equation: Equation, is_per_class: bool) -> Callable[..., Any] | None:
        if not is_per_class and _size(equation.outputs[0]) not in (1, self._tokens):
            return None
        for atom in equation.inputs:
            shape = atom.aval.shape
            is_per_token = _size(atom) == self._tokens and (not is_per_class or shape[-1:] == (1,))
            if atom in self._reached:
                if not is_per_token and not self._is_per_class(atom) and _size(atom) > 1:
                    return None
            elif _size(atom) == 1 or (is_per_class and _size(atom) == shape[-1]):
                self._loss.shared[atom] = None
            elif is_per_token:
                self._loss.per_token[atom] = None
            else:
                return None
        if not self._loss.shared.keys().isdisjoint(self._loss.per_token):
            return None
        return lambda *given: internals.bind(equation.traced, jnp.broadcast_arrays(*given))[0]

    def _takes_one_of_each_token(self, gather: Equation) -> bool:
        """As `take_along_axis` does along the classes."""
        (operand, indices), numbers = gather.inputs, gather.params["dimension_numbers"]
        *leading, _ = operand.aval.shape
        batched = numbers.operand_batching_dims, numbers.start_indices_batching_dims
        return (
            self._is_per_class(operand)
            and indices not in self._loss.shared
            and _size(indices) == self._tokens
            and tuple(numbers.start_index_map) == (len(leading),)
            and set(gather.params["slice_sizes"]) == {1}
            and all(axis in batched[0] for axis, size in enumerate(leading) if size > 1)
            and all(list(axes) == sorted(axes) for axes in batched)
        )


def with_chunked_losses(segment: Segment) -> Segment:
    """The segment with one equation in the place of each head and its loss."""
    operations = list(segment.operations)
    varied = descendants(operations, [*segment.gradient_inputs, *segment.gradient_weights])
    taken: set[Operation] = set()
    for loss in find_losses(UseDef(segment.operations, segment.values, segment.outputs)):
        x, matrix = loss.product.inputs
        numbers: dict[Atom, int] = {var: value for value, var in loss.variables.items()}
        tokens, replaced = _size(loss.losses), {loss.head, *loss.operations}
        if not chunked_loss.is_worth_chunking(tokens, x.aval.shape[-1]) or taken & replaced:
            continue
        atoms = [x, *loss.per_token, matrix, *loss.shared]
        differentiated = [
            at
            for at, atom in enumerate(atoms)
            if numbers.get(atom) in varied and is_float(segment.values[numbers[atom]])
        ]
        inliner = Inliner()
        inliner.call(_ChunkedSum(loss, tokens, differentiated).function(), *atoms)
        [equation] = inliner.equations
        inputs = tuple(numbers[var] for var in equation.variables)
        operations[operations.index(loss.total)] = replace(
            loss.total, name=equation.name, inputs=inputs, payload=equation
        )
        taken |= replaced
    return replace(segment, operations=[each for each in operations if each not in taken])


class _ChunkedSum:
    """The scalar, from (the head's input, the operands per token, its matrix, the shared operands)."""

    def __init__(self, loss: LossEquations, tokens: int, differentiated: Sequence[int]) -> None:
        self._loss, self._tokens, self._differentiated = loss, tokens, differentiated
        self._chunk = chunked_loss.chunk_size(tokens)
        self._chunked = 1 + len(loss.per_token)
        """How many of the operands are cut into chunks."""

    def function(self) -> Callable[..., Any]:
        """Its forward pass computes the gradients too, which its backward pass only scales."""

        def forward(*operands: Any) -> Any:
            total, gradients = self._scan(self._differentiated, *operands)
            return total, (gradients, operands)

        def backward(saved: Any, cotangent: Any) -> Any:
            gradients, operands = saved
            results: list[Any] = [None] * len(operands)
            for at, gradient in gradients.items():
                like = jax.ShapeDtypeStruct(operands[at].shape, operands[at].dtype)
                scaled = (gradient * cotangent).astype(like.dtype)
                [results[at]] = jax.linear_transpose(functools.partial(self._laid_out, at), like)(
                    scaled
                )
            return tuple(results)

        total = jax.custom_vjp(lambda *operands: self._scan((), *operands)[0])
        total.defvjp(forward, backward)
        return total

    def _laid_out(self, position: int, operand: Any) -> Any:
        """An operand as the loop takes it: [chunks, tokens, width], or the same for all chunks."""
        if position >= self._chunked:
            return operand if position == self._chunked else operand.reshape(1, -1)
        width = operand.shape[-1] if position == 0 else 1
        for cut in self._loss.slices if position == 0 else ():
            starts, ends = cut.params["start_indices"], cut.params["limit_indices"]
            operand = operand.reshape(*cut.inputs[0].aval.shape[:-1], width)
            operand = jax.lax.slice(operand, starts, (*ends[:-1], width), cut.params["strides"])
        rows = operand.reshape(self._tokens, width)
        # The last chunk is filled up with a real token, whose loss is as finite as any.
        filling = jnp.broadcast_to(rows[-1:], (-self._tokens % self._chunk, width))
        return jnp.concatenate([rows, filling]).reshape(-1, self._chunk, width)

    def _scan(self, differentiated: Sequence[int], *given: Any) -> tuple[Any, dict[int, Any]]:
        """The scalar, and its gradients for some of the operands as they are laid out."""
        operands = [self._laid_out(at, jnp.asarray(each)) for at, each in enumerate(given)]
        chunks, shared = operands[: self._chunked], operands[self._chunked :]
        is_real = (
            jnp.arange(len(chunks[0]) * self._chunk).reshape(-1, self._chunk, 1) < self._tokens
        )

        def step(sums: dict[int, Any], chunk: Any) -> Any:
            arrays = [*chunk[1:], *shared]

            def total(varied: dict[int, Any]) -> Any:
                losses = self._losses([varied.get(at, each) for at, each in enumerate(arrays)])
                return jnp.where(chunk[0], losses, 0).sum(dtype=_wide(losses))

            value, gradients = jax.value_and_grad(total)({at: arrays[at] for at in differentiated})
            return {at: sums[at] + gradients.pop(at) for at in sums}, (value, gradients)

        summed = [at for at in differentiated if at >= self._chunked]
        zeros = {at: jnp.zeros_like(operands[at], _wide(operands[at])) for at in summed}
        sums, (values, stacked) = jax.lax.scan(step, zeros, [is_real, *chunks])
        return values.sum().astype(self._loss.losses.aval.dtype), sums | stacked

    def _losses(self, arrays: Sequence[Any]) -> Any:
        """Those of one chunk's tokens."""
        loss, head = self._loss, self._loss.product
        x, matrix = arrays[0], arrays[self._chunked]
        (_, contracted), batch = head.params["dimension_numbers"]
        numbers = {"dimension_numbers": (((1,), contracted), batch)}
        [logits] = internals.bind(
            internals.with_params(head.traced, head.params | numbers), [x, matrix]
        )
        values: dict[Atom, Any] = {head.outputs[0]: logits}
        values.update(zip(loss.per_token, arrays[1 : self._chunked], strict=True))
        values.update(zip(loss.shared, arrays[self._chunked + 1 :], strict=True))
        for equation, step in loss.steps:
            values[equation.outputs[0]] = step(*(values[atom] for atom in equation.inputs))
        return values[loss.losses]


def _wide(array: Any) -> Any:
    return jnp.promote_types(array.dtype, jnp.float32)
