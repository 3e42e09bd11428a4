"""Calls a loss on fake tensors under a log of its operators, in which identical layers cost little."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import fx, nn
from torch.export.graph_signature import InputKind
from torch.overrides import TorchFunctionMode

from piper.frontends.pytorch.capture.assumptions import as_draw
from piper.frontends.pytorch.capture.dropped_arguments import complete
from piper.frontends.pytorch.capture.export_internals import standing_for_export
from piper.frontends.pytorch.capture.log_program import program_of
from piper.frontends.pytorch.capture.program import LossProgram
from piper.frontends.pytorch.retracing import internals
from piper.frontends.pytorch.retracing.log_graph import LogGraph
from piper.frontends.pytorch.retracing.matching import AutogradModes, OtherPath, resize
from piper.frontends.pytorch.retracing.operator_log import (
    OperatorCall,
    OperatorLog,
    Precedents,
    changed_by,
)
from piper.frontends.util import torch_internals
from piper.frontends.util.torch_tensors import named_tensors, replacing

_NATIVE = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_OF_AUTOGRAD = (torch.Tensor.grad_fn, torch.Tensor.is_leaf)
"""The attributes that would mislead the model, as the result of a repeated call is a leaf."""
_PAST_THE_LOG = {
    "__delete__", "__set__", "_base", "_is_view", "_version", "data", "grad", "requires_grad_",
    "retain_grad",
}  # fmt: skip
"""They change a tensor with no operator, or ask what a repeated call's result does not know of itself."""


class _CallContext(NamedTuple):
    """What an export keeps of a call besides its arguments."""

    modes: AutogradModes
    annotations: dict[str, Any]

    @staticmethod
    def current() -> "_CallContext":
        return _CallContext(AutogradModes.current(), internals.annotations())


class FakeRun:
    """One call of a module on fake tensors, with the operators that an export of it would have."""

    def __init__(
        self,
        step: nn.Module,
        leaves: Sequence[torch.Tensor],
        modes: AbstractContextManager[Any],
        precedents: Precedents,
    ) -> None:
        mode = torch_internals.fake_mode(for_export=True)
        internals.stop_caching(mode)
        self._log = OperatorLog(
            internals.FakeMaker(mode), precedents, _CallContext.current, above_autograd=True
        )
        self._graph, self._is_given_up = LogGraph(self._log), False
        named = dict(named_tensors(step))
        self._replaced = set(map(id, named.values()))
        fakes = {id(tensor): self._fake(tensor) for tensor in named.values()}
        self._state = {name: fakes[id(tensor)] for name, tensor in named.items()}
        self._leaves = tuple(map(self._fake, leaves))
        with (
            replacing(step, fakes),
            mode,
            internals.as_in_export(self._run_unseen),
            standing_for_export(self._node_of_condition),
            _Repeating(self._log, list(fakes.values()), self._give_up) as self._repeating,
            modes,
        ):
            self._results = step(*self._leaves)
        if self._is_given_up:
            raise OtherPath

    def program(self) -> tuple[LossProgram, set[str]]:
        """The run's program, and the parameters that get a gradient in it.

        Raises `OtherPath` if only an export can tell.
        """
        if not self._repeating.has_seen_all:
            raise OtherPath
        return program_of(self._log, self._state, self._leaves, self._results, self._replaced)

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
            result = self._run(op, args, kwargs)
        if isinstance(result, torch.SymInt | torch.SymFloat):  # only export follows these
            self._give_up()
        return result

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs an operator. One in place needs care, as autograd has not seen the repeated calls."""
        changed = changed_by(op, args, kwargs)
        if any(each.requires_grad for each in changed):  # autograd would take it for a leaf
            return self._log.run_in_place(op, args, kwargs, changed)
        return self._log.run(op, args, kwargs)

    def resize(self, program: LossProgram) -> None:
        """Makes an earlier export's `program` that of this run, or raises `OtherPath`."""
        sources = program.sources
        given = [node for node, source in sources.items() if source.kind == InputKind.USER_INPUT]
        state = {
            source.path: node
            for node, source in sources.items()
            if source.kind in (InputKind.PARAMETER, InputKind.BUFFER)
        }
        if len(given) != len(self._leaves) or state.keys() != self._state.keys():
            raise OtherPath
        inputs = dict(zip(given, self._leaves, strict=True))
        inputs |= {state[name]: fake for name, fake in self._state.items()}
        constants = resize(program.graph, inputs, self._log.calls, self._results, _adopt)
        for node, tensor in constants.items():
            sources[node] = sources[node]._replace(constant=tensor)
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
        self.has_seen_all = True
        """Whether the log tells all that the loss has done with its tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = complete(func, args, kwargs)
        descriptor = getattr(func, "__self__", None)
        sets_flag = func is torch.Tensor.requires_grad_ or (
            descriptor is torch.Tensor.requires_grad and func.__name__ == "__set__"
        )
        if descriptor in _OF_AUTOGRAD or (sets_flag and id(args[0]) in self._state):
            self._give_up()
        name = getattr(func, "__name__", "")
        name = getattr(descriptor, "__name__", "") if name == "__get__" else name
        if name in _PAST_THE_LOG or torch.is_inference_mode_enabled():
            self.has_seen_all = False
        if not isinstance(func, _NATIVE) and not _is_torchs(func):
            return func(*args, **kwargs)
        backends = internals.annotations().get("piper.backends")
        identity = func, AutogradModes.current(), torch.get_default_dtype(), repr(backends)
        return self._log.once(identity, (args, kwargs), lambda: func(*args, **kwargs))


def _is_torchs(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").partition(".")[0] == "torch"


def as_if_on_cpu(model: nn.Module) -> AbstractContextManager[None]:
    """Inside the block, the model's tensors on `meta` are fake ones on the CPU.

    Traced on `meta`, a model would take other branches, and lose the values of any constant that it makes
    on its own device.
    """
    maker, fakes = internals.FakeMaker(torch_internals.fake_mode(for_export=True)), {}
    for _, tensor in named_tensors(model):
        if tensor.is_meta and id(tensor) not in fakes:
            fakes[id(tensor)] = fake = maker.empty(tensor.shape, tensor.dtype, tensor.stride())
            if isinstance(tensor, nn.Parameter):
                internals.mark_as_parameter(fake.requires_grad_(tensor.requires_grad))
    return replacing(model, fakes)
