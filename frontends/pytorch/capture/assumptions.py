"""Answers some conditions by the way they were computed, in the graph that an export is building."""

from typing import Any, NamedTuple

import torch
from torch import fx

from piper.frontends.util import torch_internals

_PASSING = {
    "all", "any", "clone", "detach", "_is_all_true", "_is_any_true", "item", "reshape", "scalar_tensor",
    "select", "squeeze", "to", "view",
}  # fmt: skip
"""Given elements that are all alike, they give that element."""
_NEGATING = {"__invert__", "bitwise_not", "logical_not", "sym_not"}
_EITHER = {"__or__", "bitwise_or", "logical_or"}
_BOTH = {"__and__", "bitwise_and", "logical_and"}
_OF_FINITE = {
    "isfinite": True,
    "isinf": False,
    "isnan": False,
    "isneginf": False,
    "isposinf": False,
}


def if_all_finite(condition: Any) -> bool | None:
    """The answer for finite numbers, if `condition` asks nothing but whether some are not."""
    name = _name(condition)
    if name in _OF_FINITE:
        return _OF_FINITE[name]
    if name in _EITHER | _BOTH:
        answers = list(map(if_all_finite, condition.args))
        return None if None in answers else (any if name in _EITHER else all)(answers)
    is_count = name == "sum" or (name in ("gt", "ne") and condition.args[1] == 0)
    inner = if_all_finite(condition.args[0]) if is_count or name in _PASSING | _NEGATING else None
    return None if inner is None else inner != (name in _NEGATING)


class Draw(NamedTuple):
    """A comparison of one uniform random number with a constant."""

    node: fx.Node
    bound: float
    if_below: bool
    """Its value for a number below `bound`."""


def as_draw(condition: fx.Node) -> Draw | None:
    comparison = _behind_copies(condition)
    if _name(comparison) not in ("ge", "gt", "le", "lt"):
        return None
    number, bound = _behind_copies(comparison.args[0]), comparison.args[1]
    is_uniform = _name(number) in ("rand", "rand_like") or (
        _name(number) == "uniform_" and number.args[1:] == (0, 1)[: len(number.args) - 1]
    )
    if not is_uniform or number.meta["val"].numel() != 1 or not isinstance(bound, int | float):
        return None
    return Draw(number, bound, _name(comparison) in ("le", "lt"))


def is_drawn(condition: fx.Node) -> bool:
    """Whether it follows from random numbers, and from no data."""
    seen, pending = set[fx.Node](), [condition]
    while pending:
        node = pending.pop()
        if node.op == "placeholder":
            return False
        if node not in seen:
            seen.add(node)
            pending += node.all_input_nodes
    return any(
        torch.Tag.nondeterministic_seeded in getattr(each.target, "tags", ()) for each in seen
    )


def _behind_copies(node: Any) -> Any:
    """Goes back to where the numbers were made."""
    while _name(node) in _PASSING - {"to"}:
        node = node.args[0]
    return node


def _name(node: Any) -> str:
    target = node.target if isinstance(node, fx.Node) else None
    if isinstance(target, torch_internals.OpOverload):
        return torch_internals.name(target)
    return getattr(target, "__name__", "")
