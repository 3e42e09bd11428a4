"""What Piper uses of the insides of an export that is under way, and of `torch.vmap`."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._subclasses import FakeTensor

_MANY = math.factorial(8)
"""A number of entries that most sizes divide."""
ASSERTION = torch.ops.aten._assert_async
"""The operator that asserts a tensor's truth."""

FindNode = Callable[[torch.Tensor], fx.Node]
_find_node: ContextVar[FindNode | None] = ContextVar("piper nodes", default=None)


@contextmanager
def standing_for_export(find_node: FindNode | None) -> Iterator[None]:
    """Makes the block count as an export, whose nodes `find_node` gives. With None, it counts as none."""
    token = _find_node.set(find_node)
    try:
        yield
    finally:
        _find_node.reset(token)


def _tracer() -> Any:
    """None outside an export, and below an operator that it has recorded."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    return mode and mode.tracer


def node_of(tensor: torch.Tensor) -> fx.Node | None:
    """The node that made `tensor`, in the graph that the export is building."""
    from torch.fx.experimental.proxy_tensor import get_proxy_slot

    if find_node := _find_node.get():
        return find_node(tensor)
    tracer = _tracer()
    slot: Any = tracer and get_proxy_slot(tensor, tracer, None)
    return slot.proxy.node if slot else None


def is_unknown_value(error: Exception) -> bool:
    """Whether it says that Python has asked for a value which depends on the data."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return isinstance(error, GuardOnDataDependentSymNode)


def _replacing(
    owner: Any, name: str, replacement: Callable[..., Any]
) -> AbstractContextManager[Any]:
    """For what this thread exports, `replacement(original, *arguments)` stands for a function."""
    original, thread = getattr(owner, name), threading.get_ident()

    def replaced(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread and (_find_node.get() or _tracer()):
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, replaced)


@contextmanager
def replacing_truth(replacement: Callable[..., Any]) -> Iterator[None]:
    """Replaces `bool()` of traced tensors, and of comparisons of numbers that were taken from them.

    Unlike a mode, that reaches into the functions of `torch.nn.functional` too.
    """
    with (
        _replacing(FakeTensor, "__bool__", replacement),
        _replacing(torch.SymBool, "__bool__", replacement),
    ):
        yield


def _sizes(shape_env: Any) -> set[Any]:
    """The unknown numbers that are sizes of tensors, unlike those that come from `.item()`."""
    sizes: set[Any] = vars(shape_env).setdefault("size_like", set())
    return sizes


def noting_sizes() -> AbstractContextManager[Any]:
    """Keeps `_sizes` up to date, which torch 2.13 does by itself and torch 2.16 does not."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    original = ShapeEnv._constrain_range_for_size

    def constrain(shape_env: Any, symbol: Any, *args: Any, **kwargs: Any) -> None:
        original(shape_env, symbol, *args, **kwargs)
        _sizes(shape_env).add(symbol)

    return mock.patch.object(ShapeEnv, "_constrain_range_for_size", constrain)


def _for_entries(node: Any, count: int) -> bool | None:
    """A condition's value if each mask picks so many entries. None if it depends on more than that."""
    symbols = node.expr.free_symbols
    is_of_sizes = symbols <= _sizes(node.shape_env)
    return bool(node.expr.subs(dict.fromkeys(symbols, count))) if is_of_sizes else None


def if_any_entries(condition: torch.SymBool) -> bool | None:
    """The answer for a mask that picks something, if `condition` asks no more than whether it does."""
    none, one, many = (_for_entries(condition.node, count) for count in (0, 1, _MANY))
    return one if none != one == many and len(condition.node.expr.free_symbols) == 1 else None


def settled(size: int | torch.SymInt) -> int | None:
    """A size that depends on the data, if later operators have left it only one value."""
    return size if type(size) is int else size.node.maybe_as_int()  # type: ignore[union-attr]


def assuming_many_entries(applies: Callable[[], bool]) -> AbstractContextManager[Any]:
    """Where `applies`, a test of how many entries a mask has picked is answered as for very many."""
    original = torch.fx.experimental.sym_node.SymNode.guard_bool

    def guard_bool(node: Any, *place: Any) -> bool:
        try:
            return original(node, *place)
        except RuntimeError as error:
            answer = _for_entries(node, _MANY) if is_unknown_value(error) else None
            if answer is None or not applies():
                raise
            return answer

    return mock.patch.object(torch.fx.experimental.sym_node.SymNode, "guard_bool", guard_bool)


def replacing_checks(replacement: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Replaces the function of (error, condition, message) behind `torch._check` and its relatives."""
    return _replacing(torch, "_check_with", replacement)


def tensor_arguments(op: Any) -> list[str]:
    """The names of an operator's arguments that take one tensor."""
    declared = op._schema.arguments
    return [each.name for each in declared if str(each.type) in ("Tensor", "Optional[Tensor]")]


def replacing_conversions(replacement: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Replaces the method of (module, function) behind `Module.to`, `Module.float` and the like."""
    return _replacing(torch.nn.Module, "_apply", replacement)


@contextmanager
def exporting_vmap() -> Iterator[None]:
    """Mends two ways in which export loses sight of tensors under `torch.vmap`.

    `TransformGetItemToIndex` indexes with an `autograd.Function`. And where a result's batch axis is moved,
    that is recorded a second time, on a tensor from within the wrapper.
    """
    from torch._dynamo import _trace_wrapped_higher_order_op as indexing
    from torch._functorch import vmap
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    def unbatch(original: Callable[..., Any], *arguments: Any) -> Any:
        with disable_proxy_modes_tracing():
            return original(*arguments)

    with (
        _replacing(indexing, "mod_index", lambda _, x, indices: torch.ops.aten.index(x, indices)),
        _replacing(vmap, "_maybe_remove_batch_dim", unbatch),
    ):
        yield


def vmap_step(target: Any) -> str | None:
    """What a node of an exported `torch.vmap` does: "enter", "leave", "batch", "unbatch" or "prepare"."""
    steps = {
        "_vmap_increment_nesting": "enter",
        "_vmap_decrement_nesting": "leave",
        "_add_batch_dim": "batch",
        "_remove_batch_dim": "unbatch",
        "lazy_load_decompositions": "prepare",
    }
    is_own = "functorch" in (getattr(target, "__module__", None) or "")
    return steps.get(target.__name__) if is_own else None


def leave_vmap() -> None:
    torch._C._functorch._vmap_decrement_nesting()


def is_batched(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and torch._C._functorch.is_batchedtensor(tensor)
