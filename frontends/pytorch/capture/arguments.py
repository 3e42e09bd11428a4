"""The arguments of an operator's call, in which tensors and their stand-ins may lie at any depth."""

from typing import Any

from piper.frontends.pytorch.ops.calls import nested

Arguments = dict[str, Any]
"""By name, defaults included."""


def leaves_of(arguments: Any, kind: Any) -> list[Any]:
    """The arguments that are instances of `kind`, at any depth."""
    leaves: list[Any] = []
    nested(leaves.append, arguments)
    return [leaf for leaf in leaves if isinstance(leaf, kind)]
