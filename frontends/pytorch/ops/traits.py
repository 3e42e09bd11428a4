"""What Piper may assume of each operator, as the hints of an `Operation`."""

from collections.abc import Sequence
from typing import Any

import torch

from piper.frontends.util import torch_internals

_REARRANGING = {
    "alias", "clone", "contiguous", "expand", "flatten", "numpy_T", "permute", "reshape", "select",
    "slice", "squeeze", "t", "to", "transpose", "unsqueeze", "view", "_to_copy",
}  # fmt: skip
_SHAPED_LIKE = {
    "empty_like", "full_like", "new_empty", "new_full", "new_ones", "new_zeros", "ones_like",
    "rand_like", "randn_like", "zeros_like",
}  # fmt: skip
_AS_OTHER = {"expand_as", "reshape_as", "type_as", "view_as"}
_ROLES = {
    **dict.fromkeys(("alias", "contiguous", "reshape", "squeeze", "unsqueeze", "view"), "reshape"),
    **dict.fromkeys(("argmax", "argsort", "sort", "topk"), "choice"),
    "scaled_dot_product_attention": "attention",
}
_SWITCHES = ("train", "training", "dropout", "dropout_p")


def traits(
    op: Any,
    arguments: dict[str, Any],
    inputs: Sequence[torch.Tensor],
    grad: bool,
) -> dict[str, Any]:
    """The hints of an `Operation` for one call. `arguments` have an `Input` for each tensor."""
    name = torch_internals.name(op)
    template = None
    if name in _SHAPED_LIKE:
        template = "self"
    elif name in _AS_OTHER:
        template = "other"
    return {
        "differentiable": grad and name != "detach" and name not in _SHAPED_LIKE,
        "random": _is_random(op, arguments),
        "rearranges": name in _REARRANGING and len(inputs) == 1,
        "templates": (arguments[template].position,) if template else (),
        "role": _ROLES.get(name),
    }


def _is_random(op: Any, arguments: dict[str, Any]) -> bool:
    if torch_internals.is_foreign(op):
        return torch.Tag.nondeterministic_seeded in op.tags
    switches = [arguments[name] for name in _SWITCHES if name in arguments]
    if "dropout" in torch_internals.name(op) and "p" in arguments:
        switches.append(arguments["p"])
    return torch.Tag.nondeterministic_seeded in op.tags and all(switches)
