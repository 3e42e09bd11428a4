"""Gives a loss that is being traced the values of its integer arrays, where Python needs them.

Traced tensors have no values. So the calls on the batch's integer arrays are noted, and are repeated
on the real arrays once the loss asks for a number, or for a shape that depends on them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from piper.frontends.pytorch.capture.reading_internals import outside_tracing, replacing_tolist
from piper.frontends.tape import ValueReads
from piper.frontends.util import torch_internals
from piper.frontends.util.trees import Tree

_MOST_ELEMENTS = 2**22
"""A larger result, such as a mask for a long sequence, is not followed."""
_GIVE_NUMBERS = {
    "__array__", "__bool__", "__contains__", "__float__", "__index__", "__int__", "allclose", "equal",
    "is_nonzero", "item", "numpy", "tolist",
}  # fmt: skip
_ASSIGNMENTS = {
    "__iadd__", "__iand__", "__idiv__", "__ifloordiv__", "__ilshift__", "__imod__", "__imul__", "__ior__",
    "__ipow__", "__irshift__", "__isub__", "__itruediv__", "__ixor__", "__set__", "__setitem__",
}  # fmt: skip
_SIZED_BY_VALUES = {"argwhere", "bincount", "nonzero", "unique", "unique_consecutive"}
_FACTORIES = {
    "arange", "empty", "eye", "full", "linspace", "ones", "rand", "randint", "randn", "randperm",
    "zeros",
}  # fmt: skip
_TAKE_SIZES = {
    "__getitem__", "__setitem__", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "as_tensor",
    "broadcast_to", "chunk", "expand", "interpolate", "narrow", "new_empty", "new_full", "new_ones",
    "new_tensor", "new_zeros", "one_hot", "pad", "repeat", "reshape", "roll", "select", "split",
    "split_with_sizes", "tensor", "tensor_split", "tile", "topk", "unflatten", "unfold", "view",
}  # fmt: skip
"""They take a tensor with one element for a number, anywhere but as their first argument."""


def reading(function: Callable[..., Any], batch: Tree, reads: ValueReads) -> Callable[..., Any]:
    """`function(model, batch, ...)`, with the values of `batch` as far as `reads` allows."""

    def with_values(model: Any, traced_batch: Any, *carried: Any) -> Any:
        traced = Tree.of(traced_batch, torch_internals.unpack)
        mode = _Reading(traced.leaves, batch.leaves, reads)
        with mode, replacing_tolist(mode.tolist):
            return function(model, traced_batch, *carried)

    return with_values


def _mapped(function: Callable[[torch.Tensor], Any], argument: Any) -> Any:
    """`argument` with `function` of each tensor in it. Tuples stay tuples, as indexing tells them apart."""
    if isinstance(argument, torch.Tensor):
        return function(argument)
    if isinstance(argument, slice):
        return slice(*_mapped(function, (argument.start, argument.stop, argument.step)))
    if isinstance(argument, dict):
        return {key: _mapped(function, each) for key, each in argument.items()}
    if isinstance(argument, list | tuple) and not isinstance(argument, torch.Size):
        mapped = [_mapped(function, each) for each in argument]
        return mapped if isinstance(argument, list) else tuple(mapped)
    return argument


def _tensors(argument: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    _mapped(tensors.append, argument)
    return tensors


def _has_symbols(argument: Any) -> bool:
    """Whether it holds a number that was taken from a tensor with no value."""
    if isinstance(argument, slice):
        argument = argument.start, argument.stop, argument.step
    if isinstance(argument, dict):
        argument = list(argument.values())
    if isinstance(argument, list | tuple):
        return any(map(_has_symbols, argument))
    return isinstance(argument, torch.SymInt | torch.SymFloat | torch.SymBool)


def _on_cpu(argument: Any) -> Any:
    """The CPU in the place of a device."""
    is_name = isinstance(argument, str) and argument.startswith("cuda")
    return "cpu" if is_name or isinstance(argument, torch.device) else argument


def _changed(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that a call changes in place."""
    name = function.__name__.partition(".")[0]
    is_in_place = name.endswith("_") and not name.endswith("__")
    if is_in_place or name in _ASSIGNMENTS or kwargs.get("inplace"):
        return _tensors(args[:1])
    return _tensors(kwargs.get("out"))


class _Call(NamedTuple):
    """A traced call that can be repeated on real tensors."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: Sequence[torch.Tensor]


class _Reading(TorchFunctionMode):
    """Follows what is computed from the batch's integer arrays and from constants alone."""

    def __init__(
        self, traced: Sequence[torch.Tensor], real: Sequence[torch.Tensor], reads: ValueReads
    ) -> None:
        super().__init__()
        self._reads = reads
        self._followed: dict[int, torch.Tensor] = {}
        """The traced tensors whose values can be had, by their ids."""
        self._leaves: dict[int, frozenset[int]] = {}
        """By their memory, which views share: the batch's arrays that they follow from."""
        self._real: dict[int, torch.Tensor] = {}
        """The values that are known so far, by the ids of the traced tensors."""
        self._pending: list[_Call] = []
        for leaf in reads.readable:
            self._follow(traced[leaf], frozenset([leaf]))
            with outside_tracing():
                self._real[id(traced[leaf])] = real[leaf].clone()

    def tolist(self, traced: Callable[..., Any], tensor: torch.Tensor) -> Any:
        has_values = self._sources(tensor) is not None
        return torch.Tensor.tolist(tensor) if has_values else traced(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in _GIVE_NUMBERS:
            # A truth value may be only an assertion's, which a trace can do without.
            is_test = args[0].dtype == torch.bool and name != "tolist"
            if self._grants((args, kwargs), at_once=not is_test):
                return self._evaluate(func, args, kwargs)
            return func(*args, **kwargs)
        if name in _SIZED_BY_VALUES or (name == "where" and len(args) + len(kwargs) == 1):
            if self._grants((args, kwargs)):
                return self._constants(self._evaluate(func, args, kwargs), args[0].device)
        elif name == "repeat_interleave":
            if (repeated := self._repeated(*args, **kwargs)) is not None:
                return repeated
        elif name == "masked_select" and len(args) == 2 and self._grants(args[1]):
            tensor, mask = self._call(torch.broadcast_tensors, args, {})
            return self._call(torch.Tensor.__getitem__, (tensor, self._positions(mask)), {})
        elif name == "__getitem__" or (name == "__setitem__" and self._writes_known(args)):
            args = args[0], self._without_masks(args[1]), *args[2:]
        if name in _FACTORIES or name in _TAKE_SIZES:
            kept = 1 if name in _TAKE_SIZES and isinstance(args[0], torch.Tensor) else 0
            end = 2 if name == "__setitem__" else len(args)
            args = (*args[:kept], *_mapped(self._as_size, args[kept:end]), *args[end:])
            kwargs = _mapped(self._as_size, kwargs)
        return self._call(func, args, kwargs)

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Traces a call, and notes it if the values of all its operands can be had."""
        result = function(*args, **kwargs)
        results = _tensors(result)
        changed = [each for each in _changed(function, args, kwargs) if id(each) in self._followed]
        if not results and not changed:
            return result
        leaves = self._sources((args, kwargs))
        is_large = any(
            type(each.numel()) is int and each.numel() > _MOST_ELEMENTS for each in results
        )
        if leaves is None or is_large or torch_internals.may_draw(function.__name__):
            for each in changed:
                self._leaves.pop(torch_internals.storage(each), None)
        else:
            self._pending.append(_Call(function, args, kwargs, results))
            for each in (*results, *changed):
                self._follow(each, leaves)
        return result

    def _follow(self, tensor: torch.Tensor, leaves: frozenset[int]) -> None:
        if torch_internals.is_fake(tensor):
            memory = torch_internals.storage(tensor)
            self._followed[id(tensor)] = tensor
            self._leaves[memory] = leaves.union(self._leaves.get(memory, ()))

    def _sources(self, argument: Any) -> frozenset[int] | None:
        """The batch's arrays from which the tensors in `argument` follow. None if one needs more."""
        leaves: set[int] = set()
        for tensor in _tensors(argument):
            if id(tensor) not in self._followed:
                return None
            if (of_tensor := self._leaves.get(torch_internals.storage(tensor))) is None:
                return None
            leaves |= of_tensor
        return None if _has_symbols(argument) else frozenset(leaves)

    def _grants(self, argument: Any, at_once: bool = False) -> bool:
        """Whether the loss gets the values of the tensors in `argument`.

        Unless that is `at_once`, it first has to fail without them: a mask may do for a shape.
        """
        leaves = self._sources(argument)
        return leaves is not None and self._reads.grants(leaves, at_once)

    def _evaluate(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls `function` on real tensors on the CPU, after all the calls that were noted before."""

        def run(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            args, kwargs = _mapped(lambda tensor: self._real[id(tensor)], (args, kwargs))
            if function is torch.Tensor.cuda:
                return args[0]
            on_cpu = {key: _on_cpu(each) for key, each in kwargs.items()}
            return function(*map(_on_cpu, args), **on_cpu)

        with outside_tracing():
            for call in self._pending:
                made = run(call.function, call.args, call.kwargs)
                self._real.update(zip(map(id, call.results), _tensors(made), strict=True))
            self._pending.clear()
            return run(function, args, kwargs)

    def _constants(self, result: Any, device: torch.device) -> Any:
        """`result`, with traced constants in the place of its real tensors."""

        def constant(tensor: torch.Tensor) -> Any:
            with outside_tracing():
                numbers, shape, dtype = tensor.flatten().tolist(), tensor.shape, tensor.dtype
            flat = self._call(torch.tensor, (numbers,), {"dtype": dtype, "device": device})
            return flat if len(shape) == 1 else self._call(torch.reshape, (flat, shape), {})

        return _mapped(constant, result)

    def _as_size(self, tensor: torch.Tensor) -> Any:
        """The number in a tensor that stands for one, if it can be had."""
        is_integer = not tensor.is_floating_point() and tensor.dtype != torch.bool
        if tensor.ndim == 0 and is_integer and self._grants(tensor, at_once=True):
            return self._evaluate(torch.Tensor.item, (tensor,), {})
        return tensor

    def _writes_known(self, args: Sequence[Any]) -> bool:
        """Whether an assignment puts several numbers into an array, and the values of both can be had."""
        destination, _, source = args
        is_array = isinstance(source, torch.Tensor) and source.ndim > 0
        return is_array and self._sources((destination, source)) is not None

    def _positions(self, mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
        indices = self._evaluate(torch.nonzero, (mask,), {"as_tuple": True})
        return tuple(self._constants(indices, mask.device))

    def _without_masks(self, index: Any) -> Any:
        """An index with constant positions in the place of the masks whose values can be had."""
        items: list[Any] = []
        for item in index if isinstance(index, tuple) else [index]:
            is_mask = isinstance(item, torch.Tensor) and item.dtype == torch.bool and item.ndim
            items += self._positions(item) if is_mask and self._grants(item) else [item]
        return tuple(items) if isinstance(index, tuple) or len(items) > 1 else items[0]

    def _repeated(
        self, input: Any = None, repeats: Any = None, dim: Any = None, output_size: Any = None
    ) -> Any:
        """The result of `repeat_interleave` by a lookup, or None if it needs no values or has none."""
        is_alone = input is None or repeats is None  # it then repeats the positions
        counts = input if repeats is None else repeats
        if not isinstance(counts, torch.Tensor) or output_size or not self._grants(counts):
            return None
        if not is_alone and dim is None:
            input, dim = self._call(torch.flatten, (input,), {}), 0
        length = len(counts) if is_alone else input.shape[dim]
        positions = self._evaluate(
            lambda n: torch.repeat_interleave(n.expand(length)), (counts,), {}
        )
        index = self._constants(positions, counts.device)
        return index if is_alone else self._call(torch.index_select, (input, dim, index), {})
