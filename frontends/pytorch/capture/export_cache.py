"""Exports a loss for a new shape by running it on fake tensors, and resizing an earlier export."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from types import BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import fx, nn
from torch.export.graph_signature import InputKind
from torch.overrides import TorchFunctionMode

from piper.errors import PiperError
from piper.frontends.pytorch.capture.assumptions import as_draw
from piper.frontends.pytorch.capture.export import Exported, export
from piper.frontends.pytorch.capture.export_internals import standing_for_export
from piper.frontends.pytorch.retracing import internals
from piper.frontends.pytorch.retracing.log_graph import LogGraph
from piper.frontends.pytorch.retracing.matching import AutogradModes, OtherPath, resize
from piper.frontends.pytorch.retracing.operator_log import (
    OperatorCall,
    OperatorLog,
    tensors_within,
)
from piper.frontends.util import torch_internals
from piper.frontends.util.torch_tensors import named_tensors, replacing
from piper.frontends.util.trees import Tree

MOST_PATHS = 8
"""How many exports are kept. There is one for each path through the loss, or through an expert."""

_NATIVE = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_OF_AUTOGRAD = (torch.Tensor.grad_fn, torch.Tensor.is_leaf)
"""A repeated call gives a leaf, and so these would mislead."""


class _Path(NamedTuple):
    """A whole export, with the parameters that get a gradient in it."""

    program: torch.export.ExportedProgram
    reached: set[str]


class ExportCache:
    """The exports of one loss, from which those for other shapes are made.

    The loss's Python code runs for every shape, with real numbers for sizes, so it may branch on them as
    it likes. Only a run that calls the very operators of an earlier export is spared a new one.
    """

    def __init__(self) -> None:
        self._paths: list[_Path] = []
        """From the most recently used on."""

    def export(
        self,
        function: Callable[..., Any],
        model: nn.Module,
        trees: Sequence[Tree],
        tagged: Mapping[str, Sequence[str]],
        all_tags: bool = True,
    ) -> Exported:
        """As `export`. The result's program holds only until the next call, so hold `TRACING` meanwhile."""
        if self._paths:
            with suppress(PiperError):  # a whole export then succeeds, or says what is wrong
                resized = export(function, model, trees, tagged, all_tags, self._resized)
                return replace(resized, reached=self._paths[0].reached)
        exported = export(function, model, trees, tagged, all_tags)
        self._paths = [_Path(exported.program, exported.reached), *self._paths][:MOST_PATHS]
        return exported

    def _resized(
        self, step: nn.Module, leaves: Sequence[torch.Tensor], modes: AbstractContextManager[Any]
    ) -> torch.export.ExportedProgram:
        run = _FakeRun(step, leaves, modes)
        for position, path in enumerate(self._paths):
            with suppress(OtherPath):
                run.resize(path.program)
                self._paths.insert(0, self._paths.pop(position))
                return path.program
        raise OtherPath


class _CallContext(NamedTuple):
    """What an export keeps of a call besides its arguments."""

    modes: AutogradModes
    annotations: dict[str, Any]

    @staticmethod
    def current() -> "_CallContext":
        return _CallContext(AutogradModes.current(), internals.annotations())


class _FakeRun:
    """One call of a module on fake tensors, with the operators that an export of it would have."""

    def __init__(
        self, step: nn.Module, leaves: Sequence[torch.Tensor], modes: AbstractContextManager[Any]
    ) -> None:
        mode = torch_internals.fake_mode(for_export=True)
        internals.stop_caching(mode)
        self._log = OperatorLog(mode, _CallContext.current)
        self._graph, self._is_given_up = LogGraph(self._log), False
        named = dict(named_tensors(step))
        fakes = {id(tensor): self._fake(tensor) for tensor in named.values()}
        self._state = {name: fakes[id(tensor)] for name, tensor in named.items()}
        self._leaves = tuple(map(self._fake, leaves))
        with (
            replacing(step, fakes),
            mode,
            internals.as_in_export(self._run_unseen),
            standing_for_export(self._node_of_condition),
            _Repeating(self._log, list(fakes.values()), self._give_up),
            modes,
        ):
            self._results = step(*self._leaves)
        if self._is_given_up:
            raise OtherPath

    def _give_up(self) -> NoReturn:
        """Ends a run that may differ from an export's, even if the model catches the error."""
        self._is_given_up = True
        raise OtherPath

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        kind = type(tensor)
        is_ordinary = kind in (torch.Tensor, nn.Parameter) or torch_internals.is_fake(tensor)
        if not is_ordinary or tensor.layout != torch.strided or tensor.is_conj():
            raise OtherPath
        fake = self._log.fake_of(tensor)
        if isinstance(tensor, nn.Parameter):
            internals.mark_as_parameter(fake)
        return fake

    def _node_of_condition(self, tensor: torch.Tensor) -> fx.Node:
        node = self._graph.node_of(tensor)
        if (draw := as_draw(node)) and 0 < draw.bound < 1:
            self._give_up()  # or a later failure would leave the hooks of LayerDrop behind
        return node

    def _run_unseen(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with standing_for_export(None):
            return self._run(op, args, kwargs)

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs an operator. One in place needs care, as autograd has not seen the repeated calls."""
        if written := torch_internals.written(op):
            named = torch_internals.arguments(op, args, kwargs)
            changed = tensors_within([named.get(name) for name in written])
            if any(each.requires_grad for each in changed):  # autograd would take it for a leaf
                return self._log.run(op, args, kwargs, around=torch.no_grad)
            has_views = not self._log.viewed.isdisjoint(map(torch_internals.storage, changed))
            if has_views and any(each.requires_grad for each in tensors_within(named)):
                self._give_up()  # the views would not come to require a gradient
        return self._log.run(op, args, kwargs)

    def resize(self, program: torch.export.ExportedProgram) -> None:
        """Makes `program` the export of this run, or raises `OtherPath`."""
        placeholders = program.graph.find_nodes(op="placeholder")
        specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
        given = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
        state = {
            spec.target: node
            for node, spec in specs.items()
            if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER)
        }
        if len(given) != len(self._leaves) or state.keys() != self._state.keys():
            raise OtherPath
        inputs = dict(zip(given, self._leaves, strict=True))
        inputs |= {state[name]: fake for name, fake in self._state.items()}
        constants = resize(program.graph, inputs, self._log.calls, self._results, _adopt)
        for node, tensor in constants.items():
            program.constants[specs[node].target] = tensor
            node.meta["val"] = self._fake(tensor)


def _adopt(node: fx.Node, call: OperatorCall, modes: AutogradModes) -> None:
    if call.context.modes != modes:
        raise OtherPath
    node.meta["custom"] = call.context.annotations


class _Repeating(TorchFunctionMode):
    """Answers a call of one of torch's own functions from the log, if the same was made before."""

    def __init__(
        self, log: OperatorLog, state: Sequence[torch.Tensor], give_up: Callable[[], NoReturn]
    ) -> None:
        super().__init__()
        self._log, self._state, self._give_up = log, set(map(id, state)), give_up

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        descriptor = getattr(func, "__self__", None)
        sets_flag = func is torch.Tensor.requires_grad_ or (
            descriptor is torch.Tensor.requires_grad and func.__name__ == "__set__"
        )
        if descriptor in _OF_AUTOGRAD or (sets_flag and id(args[0]) in self._state):
            self._give_up()
        if not isinstance(func, _NATIVE) and not _is_torchs(func):
            return func(*args, **kwargs)
        backends = internals.annotations().get("piper.backends")
        identity = func, AutogradModes.current(), torch.get_default_dtype(), repr(backends)
        return self._log.once(identity, (args, kwargs), lambda: func(*args, **kwargs))


def _is_torchs(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").partition(".")[0] == "torch"
