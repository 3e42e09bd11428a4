"""Tensors that a model keeps in plain attributes, whose changes torch.export does not see."""

import dataclasses
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from piper.errors import CaptureError
from piper.frontends.pytorch.capture.arguments import leaves_of
from piper.frontends.util import torch_internals
from piper.util.source_info import warn

_ATOMS = frozenset({bool, float, int, str, set, type(None)})
"""The types that are not searched. Most of a module's attributes have one of them."""
_CONTAINERS = (dict, list, deque, tuple)


def _contents(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """All that `model` holds, by path, down through containers."""
    pending: deque[tuple[str, Any]] = deque([("", model)])
    seen: set[int] = set()
    while pending:
        path, node = pending.popleft()
        if isinstance(node, torch.Tensor):
            yield path, node
        elif id(node) not in seen:
            seen.add(id(node))
            if type(node) in (dict, OrderedDict) and not node:  # as most tables of hooks are
                yield path, node
            elif isinstance(node, nn.Module | SimpleNamespace) or (
                dataclasses.is_dataclass(node) and isinstance(getattr(node, "__dict__", None), dict)
            ):
                yield path, vars(node)
                children = node.named_children() if isinstance(node, nn.Module) else ()
                held = (item for item in vars(node).items() if type(item[1]) not in _ATOMS)
                named = (*children, *held)
                pending += ((f"{path}.{name}".lstrip("."), each) for name, each in named)
            elif isinstance(node, _CONTAINERS):
                yield path, node
                items = node.items() if isinstance(node, dict) else enumerate(node)
                pending += ((f"{path}[{key!r}]", each) for key, each in items)


def kept_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The tensors that the model holds outside its parameters and buffers, by path."""
    registered = {id(each) for each in (*model.parameters(), *model.buffers())}
    return {
        path: node
        for path, node in _contents(model)
        if isinstance(node, torch.Tensor) and id(node) not in registered
    }


def differing(before: dict[str, torch.Tensor], after: dict[str, torch.Tensor]) -> list[str]:
    """The paths at which a tensor was added, removed or replaced."""
    return [path for path in before | after if before.get(path) is not after.get(path)]


@contextmanager
def restoring(model: nn.Module) -> Iterator[None]:
    """Undoes what the block does to attributes, Python values too: a cache may have its length in one."""
    saved = [
        (node, dict(node) if isinstance(node, dict) else list(node))
        for _, node in _contents(model)
        if isinstance(node, (dict, list, deque))
    ]
    try:
        yield
    finally:
        for node, before in saved:
            if (node or before) and _identities(node) != _identities(before):
                node.clear()
                (node.update if isinstance(node, dict) else node.extend)(before)


def keep_as_it_is(_: Any, module: nn.Module, convert: Callable[..., Any], **options: Any) -> Any:
    """Stands for `module.to(...)` in a forward pass, and refuses one that would change a tensor."""
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        converted = convert(tensor)
        if (converted.dtype, converted.device) != (tensor.dtype, tensor.device):
            raise RuntimeError(
                f"The forward pass converts the {name} of a {type(module).__name__} to {converted.dtype} "
                f"on {converted.device}. Convert that module before capture."
            )
    return module


def _identities(container: Any) -> list[int]:
    values = container.values() if isinstance(container, dict) else ()
    return [id(each) for each in (*container, *values)]


class _Reads(TorchFunctionMode):
    """Notes where each tensor is first read, and which ones would differ at another step."""

    def __init__(self, changing: Iterable[torch.Tensor], line: Callable[[], str]) -> None:
        super().__init__()
        self.changing = set(changing)
        self.lines: dict[torch.Tensor, str] = {}
        self._line = line

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        made = leaves_of(args[0] if name == "__setitem__" else result, torch.Tensor)
        read = leaves_of((args, kwargs), torch.Tensor) if made else []
        if name in ("to", "type_as"):
            read = read[:1]
        elif name.startswith("new_") or name.endswith("_like"):
            read = read[1:]
        self.lines.update({each: self._line() for each in read if each not in self.lines})
        if torch_internals.may_draw(name) or not self.changing.isdisjoint(read):
            self.changing.update(made)
        return result


def check_no_state(
    model: nn.Module,
    call: Callable[..., Any],
    leaves: Sequence[torch.Tensor],
    line: Callable[[], str],
) -> None:
    """Calls the loss twice, and refuses an attribute that carries something from step to step.

    One that is only written is a log, and one that is filled once from constants is a cache. A branch on
    one that follows from shapes alone, as dynamic RoPE's longest length does, is warned of.
    """
    trained = (parameter for parameter in model.parameters() if parameter.requires_grad)
    reads, assigned = _Reads(trained, line), list[str]()
    for _ in range(2):
        given = [leaf.clone() for leaf in leaves]
        before = kept_tensors(model)
        versions = {path: torch_internals.version(tensor) for path, tensor in before.items()}
        reads.lines.clear()
        reads.changing.update(given)
        try:
            with reads:
                call(*given)
        except CaptureError:
            read = [
                path
                for path, tensor in before.items()
                if tensor in reads.lines and path in assigned
            ]
            if not read or any(before[path] in reads.changing for path in read):
                raise
            warn(
                f"The forward pass keeps {read[0]} from call to call, and branches on it at "
                f"{reads.lines[before[read[0]]]}. Each shape of batch is traced as the model's first "
                "call, whatever came before it."
            )
            return
        assigned = differing(before, kept_tensors(model))
        for path, tensor in before.items():
            changes = path in assigned or torch_internals.version(tensor) != versions[path]
            if tensor in reads.lines and (changes or tensor in reads.changing):
                raise CaptureError(
                    f"The forward pass keeps a tensor in the attribute {path} and reads it again at "
                    f"{reads.lines[tensor] or 'the next call'}, but torch.export carries no attribute "
                    "from step to step.\nMake it a buffer with a first value, with register_buffer."
                )
