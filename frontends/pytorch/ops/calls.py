"""What a PyTorch operation carries: a call that can be pickled, hashed and replayed on any device."""

import hashlib
import importlib
import operator
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle
import torch

from piper.frontends.pytorch.ops.casts import Casts
from piper.frontends.pytorch.ops.default_dtype import default_dtype
from piper.frontends.util import torch_internals, torch_settings


@dataclass(frozen=True)
class Input:
    """The operation's input at this position."""

    position: int


@dataclass(frozen=True)
class ThisDevice:
    """Stands where the export named the device that it was made on."""


class Layout(NamedTuple):
    """Where a tensor's elements lie in its memory."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def nested(function: Callable[[Any], Any], argument: Any) -> Any:
    """Applies `function` to every leaf of an operator's arguments."""
    if isinstance(argument, (list, tuple)):  # a union would be made anew at each call
        return [nested(function, each) for each in argument]
    if isinstance(argument, dict):
        return {key: nested(function, each) for key, each in argument.items()}
    return function(argument)


def tensors_in(result: Any) -> list[Any]:
    """An operator's one or several results as a list, without any that are None."""
    if isinstance(result, torch.Tensor):
        return [result]
    results = result if isinstance(result, list | tuple) else [result]
    return [each for each in results if each is not None]


_defined: set[bytes] = set()


@dataclass(frozen=True)
class Definition:
    """How a worker gets a custom operator: by an import or, from a script or a notebook, by value."""

    source: str
    """A module's name, or a digest of the code."""
    pickled: bytes = field(default=b"", repr=False)
    process: int = field(default_factory=os.getpid, repr=False)

    @staticmethod
    def of(op: Any) -> "Definition | None":
        module = torch_internals.defining_module(op)
        if module in sys.modules and module != "__main__":
            return Definition(module)
        pieces = torch_internals.custom_op_pieces(op)
        if pieces is None:
            return None
        codes = [(c.co_code, c.co_names, c.co_consts) for c in map(_code_of, pieces.functions) if c]
        digest = hashlib.sha1(re.sub(" at 0x[0-9a-f]+", "", repr(codes)).encode()).hexdigest()
        return Definition(digest, cloudpickle.dumps(pieces))

    def load(self) -> None:
        if not self.pickled:
            importlib.import_module(self.source)
        elif self.process != os.getpid() and self.pickled not in _defined:
            cloudpickle.loads(self.pickled).register()
            _defined.add(self.pickled)


def _code_of(function: Any) -> Any:
    return getattr(function, "__code__", None)


@dataclass(frozen=True)
class Call:
    """The payload of most operations: an operator, its arguments, and the modes that it ran in."""

    target: str
    """The operator's name, such as "aten.linear.default"."""
    arguments: dict[str, Any]
    grad: bool
    casts: Casts | None
    changes: str | None = None
    """The argument that it changes in place. It is given a copy, which is then its result."""
    definition: Definition | None = None
    backends: torch_settings.Settings | None = None
    """Attention's backends, if the model chose them with `sdpa_kernel`."""
    default_dtype: torch.dtype = torch.float32
    """torch's default dtype when the model made the call."""

    @property
    def op(self) -> Any:
        if self.definition:
            self.definition.load()
        return operator.attrgetter(self.target)(torch.ops)

    def run(self, inputs: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        def bind(argument: Any) -> Any:
            if isinstance(argument, Input):
                return inputs[argument.position]
            return device if isinstance(argument, ThisDevice) else argument

        op, arguments = self.op, nested(bind, self.arguments)
        with (
            torch.set_grad_enabled(self.grad),
            default_dtype(self.default_dtype),
            self.with_backends(device),
        ):
            if self.changes:
                changed = arguments[self.changes] = arguments[self.changes].clone()
                op(**arguments)
                return [changed]
            if not self.casts:
                return tensors_in(op(**arguments))
            with self.casts.context(device):
                results = tensors_in(op(**nested(self.casts.operand, arguments)))
            return [each.to(dtype) for each, dtype in zip(results, self.casts.results, strict=True)]

    def with_backends(self, device: torch.device) -> AbstractContextManager[None]:
        """Sets the model's backends of attention on a GPU. A CPU lacks most, and makes its own choice."""
        if self.backends and device.type == "cuda":
            return torch_settings.temporarily(self.backends)
        return nullcontext()


def _view(base: torch.Tensor, layout: Layout, view: Layout) -> tuple[torch.Tensor, torch.Tensor]:
    """A copy of `base` laid out as it was in the export, and that view of the copy."""
    copy = base.new_empty_strided(layout.size, layout.stride).copy_(base)
    return copy, copy.as_strided(view.size, view.stride, view.offset - layout.offset)


@dataclass(frozen=True)
class ReadView:
    """A view, taken anew because its base has changed."""

    base: Layout
    view: Layout
    grad: bool

    def run(self, inputs: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        with torch.set_grad_enabled(self.grad):
            return [_view(inputs[0], self.base, self.view)[1]]


@dataclass(frozen=True)
class WriteView:
    """The base, after a view of it was changed in place. Without `grad`, autograd misses that."""

    base: Layout
    view: Layout
    grad: bool

    def run(self, inputs: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        copy, view = _view(inputs[0], self.base, self.view)
        (view if self.grad else view.detach()).copy_(inputs[1] if self.grad else inputs[1].detach())
        return [copy]


@dataclass(frozen=True, repr=False, eq=False)
class Constant:
    """A tensor that is neither a parameter nor a buffer."""

    tensor: torch.Tensor

    def __repr__(self) -> str:
        data = self.tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
        return (
            f"Constant({self.tensor.dtype}, {self.tensor.shape}, {hashlib.sha1(data).hexdigest()})"
        )
