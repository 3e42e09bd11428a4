"""What Piper may assume of each operator, as the hints of an `Operation`."""

from collections.abc import Sequence
from typing import Any

import torch

from piper.frontends.pytorch import internals
from piper.frontends.pytorch.calls import Input

_REARRANGING = {
    "alias", "clone", "contiguous", "expand", "flatten", "numpy_T", "permute", "reshape", "select",
    "slice", "squeeze", "t", "to", "transpose", "unsqueeze", "view", "_to_copy",
}  # fmt: skip
_SHAPED_LIKE = {
    "empty_like", "full_like", "new_empty", "new_full", "new_ones", "new_zeros", "ones_like",
    "rand_like", "randn_like", "zeros_like",
}  # fmt: skip
_AS_OTHER = {"expand_as", "reshape_as", "type_as", "view_as"}
_LINEAR = {
    *_REARRANGING, *_AS_OTHER, "add", "chunk", "detach", "lift_fresh_copy", "mean", "neg", "rsub",
    "split", "split_with_sizes", "sub", "unbind", "unflatten",
}  # fmt: skip
_CONTRACTING = {"bmm", "dot", "einsum", "inner", "matmul", "mm", "mv", "tensordot", "vdot"}
_SWITCHES = ("train", "training", "dropout", "dropout_p")
_ADDING_UP = {"addmm", "count_nonzero", "index_add", "linear", "scatter_add", "trace"}


def traits(
    op: Any,
    arguments: dict[str, Any],
    inputs: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
    grad: bool,
) -> dict[str, Any]:
    """`arguments` have an `Input` for each tensor."""
    name = internals.name(op)
    template = "self" if name in _SHAPED_LIKE else "other" if name in _AS_OTHER else None
    return {
        "differentiable": grad and name != "detach" and name not in _SHAPED_LIKE,
        "random": _is_random(op, arguments),
        "rearranges": name in _REARRANGING and len(inputs) == 1,
        "templates": (arguments[template].position,) if template else (),
        **_linearity(name.rstrip("_"), arguments, inputs, results),
    }


def _is_random(op: Any, arguments: dict[str, Any]) -> bool:
    if internals.is_foreign(op):
        return torch.Tag.nondeterministic_seeded in op.tags
    switches = [arguments[name] for name in _SWITCHES if name in arguments]
    switches += [arguments["p"]] if "dropout" in internals.name(op) and "p" in arguments else []
    return torch.Tag.nondeterministic_seeded in op.tags and all(switches)


def _linearity(
    name: str,
    arguments: dict[str, Any],
    inputs: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
) -> dict[str, Any]:
    if "reduction" in arguments:
        return {"averages": True}
    if name in ("sum", "nansum"):
        return {"gain": inputs[0].numel() / max(results[0].numel(), 1)}
    if name in _LINEAR:
        return {"gain": 1.0}
    if name in ("cat", "stack"):
        return {"gain": 1.0, "joins": True}
    if name in _CONTRACTING:
        return {"sums": True, "scales": tuple(range(len(inputs)))}
    if name in _ADDING_UP:
        return {"sums": True}
    other = arguments.get("other")
    if name == "mul":
        return {"gain": other} if isinstance(other, int | float) else {"scales": (0, 1)}
    if name == "div" and isinstance(arguments["self"], Input):
        if arguments.get("rounding_mode") is None:
            known = isinstance(other, int | float) and other
            return {"gain": 1 / known} if known else {"scales": (0,)}
    return {}
