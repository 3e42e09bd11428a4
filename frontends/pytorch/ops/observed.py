"""A call of a torch function as a `TorchFunctionMode` sees it, whichever way it is spelled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch.overrides import resolve_name

_CASTS = ("bfloat16", "double", "float", "half", "to", "type_as")
_VIEWS = ("contiguous", "flatten", "reshape", "squeeze", "unflatten", "unsqueeze", "view")
_ASSIGNMENTS = ("iadd", "idiv", "ifloordiv", "imod", "imul", "ipow", "isub", "itruediv", "setitem")


@dataclass(frozen=True)
class ObservedCall:
    """One call of a torch function, with its result."""

    function: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any

    @cached_property
    def name(self) -> str:
        """As in "mul" for `torch.mul`, `Tensor.mul`, `*` and its reflection, or "T" for the property."""
        name = (resolve_name(self.function) or "").removesuffix(".__get__").rpartition(".")[2]
        name = name[2:-2] if name.startswith("__") else name
        return name[1:] if name in ("radd", "rmul") else name

    @property
    def writes(self) -> bool:
        """Whether it changes a tensor in place."""
        is_asked = self.kwargs.get("inplace") or "out" in self.kwargs
        return bool(is_asked) or self.name.endswith("_") or self.name in _ASSIGNMENTS

    @property
    def first(self) -> Any:
        return self.argument(0, "input")

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def is_view(self) -> bool:
        """Whether the result has the first argument's elements, in their order and type."""
        if self.name == "getitem":
            index = self.args[1] if isinstance(self.args[1], tuple) else (self.args[1],)
            return all(
                x is None or x is ... or (type(x) is slice and x == slice(None)) for x in index
            )
        return self.name in _VIEWS and self.result.dtype == self.first.dtype

    @property
    def swaps_last(self) -> bool:
        """Whether it exchanges the first argument's last two axes."""
        rank = self.first.ndim
        if self.name == "transpose":
            dims = {self.argument(1, "dim0") % rank, self.argument(2, "dim1") % rank}
            return dims == {rank - 2, rank - 1}
        return self.name == "mT" or (self.name in ("T", "t") and rank == 2)

    @property
    def is_cast(self) -> bool:
        return self.name in _CASTS and self.result.is_floating_point()
