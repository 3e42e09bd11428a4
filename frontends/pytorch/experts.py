"""`piper.experts` in PyTorch: a loop over the experts, or one operator while a model is exported."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from piper.frontends.experts import check_answer, experts, not_given
from piper.frontends.pytorch.dense_experts import finding_dense_experts
from piper.frontends.pytorch.forwards import replacing_forward
from piper.frontends.util.trees import Tree
from piper.ir.tags import annotate

Expert = Callable[..., torch.Tensor]
"""Takes rows, and then one expert's weights."""

_called: ContextVar[list[Expert] | None] = ContextVar("piper experts", default=None)


@torch.library.custom_op("piper::experts", mutates_args=())
def routed(
    rows: torch.Tensor,
    counts: torch.Tensor,
    weights: list[torch.Tensor],
    expert: int,
    width: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Marks a layer of experts in an export."""
    raise NotImplementedError("It only marks a place in an export.")


routed.register_fake(
    lambda rows, _, __, ___, width, dtype: rows.new_empty(len(rows), width, dtype=dtype)
)
routed.register_autograd(lambda context, cotangent: None)  # so that autograd reaches the weights


def answers(
    function: Callable[[Any, Any], Any], weights: Tree, x: torch.Tensor, chosen: torch.Tensor
) -> torch.Tensor:
    """The chosen experts' answers to the tokens `x`, with a row for each element of `chosen`."""

    def expert(rows: torch.Tensor, *of_expert: torch.Tensor) -> torch.Tensor:
        answer = function(weights.build(of_expert), rows)
        check_answer(answer, len(rows))
        return answer  # type: ignore[no-any-return]

    ids, stacks = chosen.reshape(-1), list(weights.leaves)
    # A GPU's radix sort takes a pass for each byte of the keys.
    order = ids.to(torch.int16 if len(stacks[0]) <= 2**15 else torch.int32).argsort(stable=True)
    counts = (ids[:, None] == torch.arange(len(stacks[0]), device=ids.device)).sum(0)
    rows = x.index_select(0, order // chosen.shape[1])
    called = _called.get()
    if called is None:
        groups = zip(
            rows.split(counts.tolist()), *(stack.unbind() for stack in stacks), strict=True
        )
        result = torch.cat([expert(*group) for group in groups])
    else:
        like = expert(rows.detach(), *(stack[0].detach() for stack in stacks))
        if like.requires_grad:
            raise not_given()
        called.append(expert)
        with annotate("EP"):
            result = routed(rows, counts, stacks, len(called) - 1, like.shape[1], like.dtype)
    return torch.empty_like(result).index_copy(0, order, result)


@contextmanager
def marking_experts(model: nn.Module) -> Iterator[Sequence[Expert]]:
    """Marks the layers of experts while `model` is exported.

    Gives the functions that their numbers stand for.
    """
    layers = [module for module in model.modules() if _is_transformers_experts(module)]
    called: list[Expert] = []
    with ExitStack() as undo:
        undo.callback(_called.reset, _called.set(called))
        for module in layers:
            forward = functools.partial(_transformers_experts, module)
            undo.enter_context(replacing_forward(module, forward))
        with finding_dense_experts(model):
            yield called


def _is_transformers_experts(module: nn.Module) -> bool:
    """transformers describes every interchangeable layer of experts by these attributes."""
    described = ("has_gate", "has_bias", "is_transposed", "_apply_gate", "down_proj")
    unusual = "forward" in vars(module) or getattr(module, "has_post_expert_norm", False)
    return all(hasattr(module, name) for name in described) and not unusual


def _transformers_experts(module: Any, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:
    """The forward pass of a layer of experts from transformers, through `piper.experts`."""
    _, x, chosen, gates = inspect.signature(type(module).forward).bind(module, *args, **kwargs).args
    first = "gate_up_proj" if module.has_gate else "up_proj"
    suffixes = ("", "_bias") if module.has_bias else ("",)
    names = [name + suffix for name in (first, "down_proj") for suffix in suffixes]

    def linear(weights: Any, name: str, rows: torch.Tensor) -> torch.Tensor:
        matrix = weights[name].T if module.is_transposed else weights[name]
        return nn.functional.linear(rows, matrix, weights.get(f"{name}_bias"))

    def expert(weights: Any, rows: torch.Tensor) -> torch.Tensor:
        activation = module._apply_gate if module.has_gate else module.act_fn
        return linear(weights, "down_proj", activation(linear(weights, first, rows)))

    stacks = {name: getattr(module, name) for name in names}
    return experts(expert, stacks, x, chosen, gates).to(x.dtype)  # type: ignore[no-any-return]
