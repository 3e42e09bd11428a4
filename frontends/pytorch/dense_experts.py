"""Finds experts that a model applies to every token, as Llama 4 does, with most of their inputs zero.

    scores = full(-inf).scatter(1, top.indices, top.values).sigmoid()  # [tokens, experts]
    rows = x.repeat(experts, 1) * scores.T.reshape(-1, 1)
    y = bmm(silu(bmm(rows.view(experts, -1, width), up)), down).sum(0)

An expert that gives zero for zero adds nothing for a token that has not chosen it, nor to any gradient.
Each call is followed as the model makes it, and the last sum is replaced by `piper.experts`. Nothing
reads the dense work after that. Where any call is not understood, the model stays as it is.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from piper.frontends.experts import experts
from piper.frontends.pytorch.forwards import replacing_forward
from piper.frontends.pytorch.ops.observed import ObservedCall

_KEEPING_ZERO = ("erf", "gelu", "neg", "relu", "silu", "square", "tanh")
_ELEMENTWISE = (*_KEEPING_ZERO, "add", "clamp", "mul", "pow", "sigmoid", "sub")


@dataclass(frozen=True)
class _Filled:
    """An array of one number."""

    value: float


class _Chosen:
    """The indices of a top-k along the last axis, which differ within each row."""


@dataclass(frozen=True)
class _Scores:
    """The tokens' scores for all experts, of which those that are not `chosen` are `others`."""

    by_token: torch.Tensor
    chosen: torch.Tensor
    others: float
    is_by_expert: bool = False
    """Whether the array has the elements of the transpose of `by_token`."""


@dataclass(frozen=True)
class _Repeated:
    """All the `tokens`, some number of times one after another."""

    tokens: torch.Tensor


@dataclass(frozen=True)
class _Matrices:
    """A parameter with a matrix for each expert."""

    parameter: torch.Tensor
    is_transposed: bool = False


@dataclass(frozen=True, eq=False)
class _Routing:
    """The inputs `[tokens, k, width]` of the chosen experts, with their numbers `[tokens, k]`."""

    inputs: torch.Tensor
    chosen: torch.Tensor
    experts: int
    modes: tuple[bool, ...]


@dataclass(frozen=True, eq=False)
class _Rows:
    """A row for each expert and token, in that order. One expert's are `function(*operands)`.

    With no function, they are the experts' inputs.
    """

    routing: _Routing
    is_zero: bool = True
    """Whether it is zero where the input is."""
    function: Callable[..., torch.Tensor] | None = None
    operands: Sequence[Any] = ()


@contextmanager
def finding_dense_experts(model: nn.Module) -> Iterator[None]:
    """Follows the calls within each module that has stacked matrices, or has a child with some.

    Hooks would not do: an export calls none after an error, so the mode would stay on torch's stack.
    """
    is_following = False

    def followed(module: nn.Module) -> Callable[..., Any]:
        original = module.forward

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_following
            if is_following:  # an outer module's follower sees these calls too
                return original(*args, **kwargs)
            is_following = True
            try:
                with _Follower(module):
                    return original(*args, **kwargs)
            finally:
                is_following = False

        return forward

    with ExitStack() as undo:
        for module in model.modules():
            if any(map(_stacked_matrices, (module, *module.children()))):
                undo.enter_context(replacing_forward(module, followed(module)))
        yield


def _stacked_matrices(module: nn.Module) -> list[torch.Tensor]:
    if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
        return []
    parameters = module.parameters(recurse=False)
    return [parameter for parameter in parameters if parameter.ndim == 3 and len(parameter) > 1]


def _modes() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda"))


def _is_last(dim: Any, tensor: torch.Tensor) -> bool:
    return dim in (-1, tensor.ndim - 1)


class _Follower(TorchFunctionMode):
    """Notes what each tensor of one call of a module is, as far as that leads to its experts."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        stacks = (each for inner in module.modules() for each in _stacked_matrices(inner))
        self._parameters = {id(each): (each, _Matrices(each)) for each in stacks}
        self._known: dict[int, tuple[torch.Tensor, Any]] = dict(self._parameters)

    def _of(self, tensor: Any) -> Any:
        return self._known.get(id(tensor), (None, None))[1]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        call = ObservedCall(func, args, kwargs, result)
        if call.name == "sum" and isinstance(rows := self._of(call.first), _Rows):
            return _sparse_sum(rows, call)
        meanings = self._meanings(call)
        if call.writes:
            # Any known tensor may be a view of the one that has changed.
            self._known = dict(self._parameters)
            meanings = meanings if call.name == "scatter_" else []
        outputs = result if isinstance(result, tuple) else (result,)
        for output, meaning in zip(outputs, meanings, strict=False):
            if meaning is not None:
                self._known[id(output)] = output, meaning
        return result

    def _meanings(self, call: ObservedCall) -> Sequence[Any]:
        """What each of the call's results is. It is empty if the call is not understood."""
        name, first = call.name, self._of(call.first)
        if name in ("full", "full_like", "new_full"):
            value = call.argument(2 if name == "new_full" else 1, "fill_value")
            return [_Filled(value)] if isinstance(value, int | float) else []
        if name in ("zeros", "zeros_like", "new_zeros"):
            return [_Filled(0.0)]
        if name == "topk" and _is_last(call.argument(2, "dim", -1), call.first):
            return [None, _Chosen()]
        if (
            name in ("scatter", "scatter_")
            and isinstance(first, _Filled)
            and "reduce" not in call.kwargs
        ):
            chosen = call.argument(2, "index")
            is_top = (
                isinstance(self._of(chosen), _Chosen)
                and chosen.shape[:-1] == call.result.shape[:-1]
            )
            if is_top and _is_last(call.argument(1, "dim"), call.result):
                return [_Scores(call.result, chosen, first.value)]
        if name == "mul" and len(call.args) == 2:
            left, right = call.args
            if rows := self._routed(left, right, call) or self._routed(right, left, call):
                return [rows]
        if any(isinstance(self._of(each), _Rows) for each in call.args):
            return _follow_rows(call, [self._of(x) if torch.is_tensor(x) else x for x in call.args])
        if isinstance(first, _Scores):
            return [_follow_scores(call, first)]
        if isinstance(first, _Matrices):
            return [
                replace(first, is_transposed=not first.is_transposed) if call.swaps_last else None
            ]
        if isinstance(first, _Repeated) and call.is_view:
            return [first if call.result.shape[-1] == first.tokens.shape[-1] else None]
        if name in ("expand", "repeat") and call.first.ndim > 1:
            # Only the first axis grows.
            old = (1,) * (call.result.ndim - call.first.ndim) + tuple(call.first.shape)
            return [_Repeated(call.first) if call.result.shape[1:] == old[1:] else None]
        return []

    def _routed(self, factor: Any, tokens: Any, product: ObservedCall) -> _Rows | None:
        """The experts' inputs, if `factor` is their scores and scales a copy of `tokens` for each."""
        scores = self._of(factor)
        if not (isinstance(scores, _Scores) and scores.is_by_expert and torch.is_tensor(tokens)):
            return None
        count, width = scores.by_token.shape[-1], product.result.shape[-1]
        by_token = scores.by_token.reshape(-1, count)
        shapes = (count, len(by_token)), (count * len(by_token),)
        if scores.others or factor.shape != (*product.result.shape[:-1], 1):
            return None
        if factor.requires_grad != by_token.requires_grad:  # it was made under `no_grad`
            return None
        if isinstance(repeated := self._of(tokens), _Repeated):
            tokens = repeated.tokens
        elif tokens.shape[-2:] != (len(by_token), width):
            return None
        if product.result.shape[:-1] not in shapes or tokens.numel() != len(by_token) * width:
            return None
        chosen = scores.chosen.reshape(len(by_token), -1)
        inputs = tokens.reshape(-1, 1, width) * by_token.gather(1, chosen).unsqueeze(-1)
        return _Rows(_Routing(inputs, chosen, count, _modes()))


def _follow_scores(call: ObservedCall, scores: _Scores) -> _Scores | None:
    """What a call makes of the router's scores, if that is understood."""
    if call.is_cast:
        return replace(scores, by_token=scores.by_token.to(call.result.dtype))
    if scores.is_by_expert:
        return scores if call.is_view else None
    if call.is_view and call.result.shape[-1:] == call.first.shape[-1:]:
        return scores
    if call.first.ndim == 2 and call.swaps_last:
        return replace(scores, is_by_expert=True)
    is_softmax = call.name == "softmax" and _is_last(call.argument(1, "dim"), call.first)
    if (is_softmax or call.name == "sigmoid") and scores.others == -math.inf:
        return replace(scores, by_token=call.result, others=0.0)
    return None


def _follow_rows(call: ObservedCall, operands: Sequence[Any]) -> list[_Rows]:
    """What a call makes of the experts' rows.

    `operands` are its arguments, with a meaning or None in the place of each tensor.
    """
    name, (rows, *others) = call.name, [each for each in operands if isinstance(each, _Rows)]
    routing = rows.routing
    if routing.modes != _modes() or any(each.routing is not routing for each in others):
        return []
    if name in ("bmm", "matmul"):
        matrices, shape = operands[-1], (routing.experts, len(routing.chosen))
        if not (isinstance(matrices, _Matrices) and len(matrices.parameter) == routing.experts):
            return []
        is_by_expert = call.first.shape[:-1] == shape
        return (
            [_Rows(routing, True, torch.matmul, operands)] if is_by_expert and rows.is_zero else []
        )
    if name in _ELEMENTWISE and not any(map(torch.is_tensor, call.kwargs.values())):
        shapes = {each.shape for each in call.args if torch.is_tensor(each)}
        if len(shapes) > 1 or not all(isinstance(each, _Rows | int | float) for each in operands):
            return []
        function = functools.partial(call.function, **call.kwargs)
        # A second operand that is given by keyword is not among `operands`.
        is_zero = "other" not in call.kwargs and _stays_zero(name, operands)
        return [_Rows(routing, is_zero, function, operands)]
    if rows is not operands[0]:
        return []
    if call.is_view:
        return [rows] if call.result.shape[-1:] == call.first.shape[-1:] else []
    if call.is_cast:
        dtype = call.result.dtype
        return [_Rows(routing, rows.is_zero, torch.Tensor.to, (rows, dtype))]
    return [_Rows(routing, rows.is_zero, _columns, (rows, part)) for part in _column_slices(call)]


def _stays_zero(name: str, operands: Sequence[Any]) -> bool:
    zeros = [each.is_zero if isinstance(each, _Rows) else each == 0 for each in operands]
    if name == "mul":
        return any(zeros)
    if name == "pow":
        return zeros[0] and isinstance(operands[-1], int | float) and operands[-1] >= 1
    return all(zeros) and name in (*_KEEPING_ZERO, "add", "sub")


def _column_slices(call: ObservedCall) -> list[slice]:
    """What each result takes of the last axis, if the call does nothing else."""
    if call.name in ("chunk", "split") and _is_last(call.argument(2, "dim", 0), call.first):
        slices, start = [], 0
        for part in call.result:
            slices.append(slice(start, start + part.shape[-1]))
            start += part.shape[-1]
        return slices
    index = call.args[1] if call.name == "getitem" else None
    is_slice = (
        isinstance(index, tuple) and len(index) == 2 and index[0] is ... and type(index[1]) is slice
    )
    return [index[1]] if index and is_slice else []


def _columns(rows: torch.Tensor, part: slice) -> torch.Tensor:
    return rows[:, part]


def _sparse_sum(answers: _Rows, call: ObservedCall) -> Any:
    """The result of a sum, from the chosen experts alone if it is the one over all experts."""
    routing, parameters = answers.routing, _parameters_of(answers)
    is_over_experts = call.argument(1, "dim") == 0 and len(call.first) == routing.experts
    if not (is_over_experts and answers.is_zero and parameters and routing.modes == _modes()):
        return call.result

    def expert(matrices: Sequence[torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
        matrix_of, values = (
            dict(zip(parameters, matrices, strict=True)),
            dict[_Rows, torch.Tensor](),
        )

        def value(operand: Any) -> Any:
            if isinstance(operand, _Matrices):
                matrix = matrix_of[id(operand.parameter)]
                return matrix.T if operand.is_transposed else matrix
            if isinstance(operand, _Rows) and operand not in values:
                function = operand.function
                values[operand] = function(*map(value, operand.operands)) if function else rows
            return values[operand] if isinstance(operand, _Rows) else operand

        return cast(torch.Tensor, value(answers))

    chosen = routing.chosen.unsqueeze(-1)
    gates = torch.ones_like(chosen, dtype=call.result.dtype)
    by_choice = experts(expert, list(parameters.values()), routing.inputs, chosen, gates)
    return by_choice.sum(1).reshape(call.result.shape).to(call.result.dtype)


def _parameters_of(rows: _Rows) -> dict[int, torch.Tensor]:
    """The stacked matrices that `rows` follow from, by their identities."""
    parameters: dict[int, torch.Tensor] = {}
    for operand in rows.operands:
        if isinstance(operand, _Rows):
            parameters |= _parameters_of(operand)
        elif isinstance(operand, _Matrices):
            parameters[id(operand.parameter)] = operand.parameter
    return parameters
