"""Logs the operators that a function calls on fake tensors, and works out each distinct call only once.

Identical layers make the same calls on operands of the same forms. So all but the first layer cost
little more than their own Python code.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from piper.frontends.pytorch.retracing.edges import Edges, edges_to, histories
from piper.frontends.pytorch.retracing.internals import FakeMaker, TensorForm, is_plain_fake
from piper.frontends.util import torch_internals

aten = torch.ops.aten

MOST_PRECEDENTS = 2048
TRACED = (torch.Tensor, torch.SymBool)
"""The values that nodes stand for. A size or another number that depends on the data matches nothing."""
_META = torch.device("meta")
_CONSTANTS = {
    *(bool, int, str, type(None), type(...)),
    *(torch.device, torch.dtype, torch.layout, torch.memory_format),
}
_SEQUENCES = (list, tuple, torch.Size)


class OperatorCall(NamedTuple):
    """One call of an operator."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any
    context: Any
    """The log's `context` at the time."""
    edges: Edges = ()


def map_tensors(function: Callable[[Any], Any], value: Any, kinds: Any = torch.Tensor) -> Any:
    """Applies `function` to the tensors, or other `kinds`, within an operator's arguments or results."""
    if isinstance(value, _SEQUENCES):
        return type(value)(
            [x if type(x) is int else map_tensors(function, x, kinds) for x in value]
        )
    if isinstance(value, dict):
        return {name: map_tensors(function, each, kinds) for name, each in value.items()}
    return function(value) if isinstance(value, kinds) else value


def tensors_within(value: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    map_tensors(tensors.append, value)
    return tensors


def changed_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that a call changes in place."""
    if not (written := torch_internals.written(op)):
        return []
    named = torch_internals.arguments(op, args, kwargs)
    return tensors_within([named.get(name) for name in written])


@functools.cache
def is_factory(op: Any) -> bool:
    """Whether it is one such as `torch.arange`, whose caller gets a copy if anybody holds the result."""
    return "pin_memory" in torch_internals.argument_names(op) and not torch_internals.is_foreign(op)


class _Unusual(Exception):
    """A call that cannot stand for another, nor another for it."""


def _key(value: Any, operands: dict[int, torch.Tensor]) -> Hashable:
    """What an operator can tell of its arguments. Their tensors are added to `operands`, by identity."""
    kind: Any = type(value)
    if kind in _CONSTANTS:
        return kind, value
    if kind is float:
        return value.hex()  # type: ignore[no-any-return]
    if kind in _SEQUENCES:
        return kind, *[_key(each, operands) for each in value]
    if kind is dict:
        return kind, *[(name, _key(each, operands)) for name, each in value.items()]
    if kind is slice:
        return kind, _key((value.start, value.stop, value.step), operands)
    if not isinstance(value, torch.Tensor) or not is_plain_fake(value):
        raise _Unusual
    if id(value) in operands:
        return list(operands).index(id(value))
    operands[id(value)] = value
    return TensorForm.of(value)


def _memory_like(tensor: torch.Tensor) -> torch.UntypedStorage:
    return torch.UntypedStorage(tensor.untyped_storage().nbytes(), device=_META)


class _Output(NamedTuple):
    """A tensor that a precedent has made."""

    tensor: torch.Tensor
    form: TensorForm
    """As it was made: whether it requires a gradient can change."""
    base: torch.Tensor | None
    """The earlier tensor on whose memory it lies, if any."""


@dataclass(frozen=True)
class _Precedent:
    """The first call of a function on arguments of some form, with the operators that it reached."""

    operands: Sequence[torch.Tensor]
    calls: Sequence[OperatorCall]
    outputs: Sequence[_Output]
    returned: Any

    @staticmethod
    def of(
        operands: Sequence[torch.Tensor], calls: Sequence[OperatorCall], returned: Any
    ) -> "_Precedent":
        known, outputs = {id(each): each for each in operands}, []
        for call in calls:
            is_closed = all(id(each) in known for each in tensors_within((call.args, call.kwargs)))
            if torch_internals.written(call.op) or not is_closed or not tensors_within(call.result):
                raise _Unusual
            for tensor in tensors_within(call.result):
                if not is_plain_fake(tensor):
                    raise _Unusual
                if id(tensor) not in known:
                    memory = torch_internals.storage(tensor)
                    if sum(torch_internals.storage(x) == memory for x in operands) > 1:
                        raise _Unusual  # another call's operands need not share their memory
                    bases = (x for x in known.values() if torch_internals.storage(x) == memory)
                    outputs.append(_Output(tensor, TensorForm.of(tensor), next(bases, None)))
                    known[id(tensor)] = tensor
        results = returned if isinstance(returned, list | tuple) else [returned]
        if not calls or not all(id(each) in known for each in results):
            raise _Unusual
        return _Precedent(operands, calls, outputs, returned)

    @property
    def may_gain_gradient(self) -> bool:
        """Whether it takes a view that a later change to its base could give a gradient.

        Autograd would not know a repetition for a view.
        """
        return any(
            base is not None
            and not base.requires_grad
            and (base.is_floating_point() or base.is_complex())
            for _, _, base in self.outputs
        )

    def repeat(self, operands: Sequence[torch.Tensor], log: "OperatorLog") -> Any:
        """Logs the same calls on other operands, and returns their result."""
        twins = dict(zip(map(id, self.operands), operands, strict=True))

        def twin(tensor: torch.Tensor) -> torch.Tensor:
            return twins[id(tensor)]

        for tensor, form, base in self.outputs:
            memory = _memory_like(tensor) if base is None else twin(base).untyped_storage()
            twins[id(tensor)] = log.fakes.make(form, memory)
        for op, args, kwargs, result, _, edges in self.calls:
            args, kwargs = map_tensors(twin, args), kwargs and map_tensors(twin, kwargs)
            log.add(op, args, kwargs, map_tensors(twin, result), edges)
        return map_tensors(twin, self.returned)


class Precedents:
    """The first call of each kind, by what its results follow from. It holds in any fake mode."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Precedent] = {}

    def get(self, key: Hashable) -> _Precedent | None:
        return self._known.get(key)

    def add(self, key: Hashable, precedent: _Precedent) -> None:
        if len(self._known) >= MOST_PRECEDENTS:
            self._known = {}
        self._known[key] = precedent


class OperatorLog:
    """The calls of operators on the tensors of one fake mode, in order.

    `context` says what else a call is to be logged with. `above_autograd` says where the calls are taken.
    """

    def __init__(
        self,
        fakes: FakeMaker,
        precedents: Precedents,
        context: Callable[[], Any] = lambda: None,
        above_autograd: bool = False,
    ) -> None:
        self.fakes, self._precedents = fakes, precedents
        self._context, self._above_autograd = context, above_autograd
        self._calls: list[OperatorCall] = []
        self._made_last: weakref.ref[torch.Tensor] | None = None
        """The result of the last call, if that was a factory's. The call has a twin of it meanwhile."""

    @property
    def calls(self) -> list[OperatorCall]:
        """The calls so far. A factory's call gets its own result here, in the place of the twin."""
        tensor, self._made_last = self._made_last and self._made_last(), None
        if tensor is not None:
            self._calls[-1] = self._calls[-1]._replace(result=tensor)
        return self._calls

    def fake_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A fake of the same form, on memory of its own."""
        return self.fakes.make(TensorForm.of(tensor), _memory_like(tensor))

    def add(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any, edges: Edges = ()
    ) -> None:
        self.calls.append(OperatorCall(op, args, kwargs, result, self._context(), edges))

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls an operator, and logs it as `make_fx` would record it."""
        if op is aten.is_nonzero.default and args[0].numel() == 1:
            return self.run(aten.item.default, [self.run(aten.ne.Scalar, [args[0], 0], {})], {})
        if op is aten.lift_fresh.default:
            op = aten.lift_fresh_copy.default
            if type(args[0]) is torch.Tensor and args[0].numel() != 1:  # or its value is followed
                self.add(op, args, kwargs, result := self.fake_of(args[0]))
                return result
        before = histories(tensors_within((args, kwargs)))
        result = op(*args, **kwargs)
        if isinstance(result, bool | int | float | torch.device):  # only Python code reads these
            return result
        edges = edges_to(before, tensors_within(result))
        if is_factory(op) and is_plain_fake(result):
            twin = self.fakes.make(TensorForm.of(result), result.untyped_storage())
            self.add(op, args, kwargs, twin, edges)
            self._made_last = weakref.ref(result)
        else:
            self.add(op, args, kwargs, result, edges)
        return result

    def run_in_place(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], changed: Sequence[torch.Tensor]
    ) -> Any:
        """`run` for an operator that changes tensors with gradients, which autograd may take for leaves.

        It is hidden from autograd, and its edges are those of a trial on copies.
        """
        if not torch.is_grad_enabled():
            return self.run(op, args, kwargs)
        copies = {id(each): each.clone() for each in changed}
        tried = map_tensors(lambda each: copies.get(id(each), each), (args, kwargs))
        before = histories(tensors_within(tried))
        edges = edges_to(before, tensors_within(op(*tried[0], **tried[1])))
        with torch.no_grad():
            result = op(*args, **kwargs)
        self.add(op, args, kwargs, result, edges)
        return result

    def once(self, identity: Hashable, arguments: Any, call: Callable[[], Any]) -> Any:
        """The result of `call`, which is not called if there is a precedent for it.

        The operators that it reaches must follow from `identity` and from the form of `arguments`.
        """
        by_identity: dict[int, torch.Tensor] = {}
        try:
            key = identity, _key(arguments, by_identity)
        except _Unusual:
            return call()
        operands = list(by_identity.values())
        if precedent := self._precedents.get(key):
            return precedent.repeat(operands, self)
        start = len(self.calls)
        returned = call()
        reached = self.calls[start:]
        # A repetition is logged with the context of its caller.
        if reached and all(each.context == self._context() for each in reached):
            with suppress(_Unusual):
                precedent = _Precedent.of(operands, reached, returned)
                if not (self._above_autograd and precedent.may_gain_gradient):
                    self._precedents.add(key, precedent)
        return returned
