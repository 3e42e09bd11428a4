"""Writes calls of operators to a tape, turning those in place into pure ones.

Regions run in different processes, so no value may change once it exists. Tensors that share memory
form an alias set. A change to one member makes a new version of the set's base, and any other member
that is read afterwards is taken from that.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from piper.errors import CaptureError
from piper.frontends.pytorch.ops.calls import (
    Call,
    Definition,
    Input,
    Layout,
    ReadView,
    ThisDevice,
    WriteView,
    nested,
    tensors_in,
)
from piper.frontends.pytorch.ops.casts import casts_of
from piper.frontends.pytorch.ops.traits import traits
from piper.frontends.tape import Operation, Tape
from piper.frontends.util import torch_internals
from piper.frontends.util.arrays import array_of
from piper.frontends.util.data_checks import DataCheck, GuardKind
from piper.frontends.util.source_lines import called_from
from piper.frontends.util.torch_settings import Settings
from piper.ir.tags import Tags


@dataclass(eq=False)
class AliasSet:
    """The tensors on one piece of memory, with the tape's value for the present version of their base."""

    base: int
    fake: torch.Tensor
    fixed: str | None = None
    """What it is, if it must not change."""
    version: int = 0
    detached: list["AliasSet"] = field(default_factory=list)
    """The alias sets on the same memory that autograd keeps apart, this one included."""
    stale: bool = False
    """Whether one of those others has changed the memory since."""


@dataclass(eq=False)
class Traced:
    """A tensor of the export, with the tape's value that it had at one `version` of its alias set."""

    value: int
    fake: torch.Tensor
    aliases: AliasSet
    version: int = 0
    grad: bool = True
    """False for a view that was taken under `no_grad`."""


def _has_fixed_shape(result: Any) -> bool:
    return isinstance(result, torch.Tensor) and all(type(size) is int for size in result.shape)


class Recorder:
    """Writes calls of operators to a tape as pure operations, under the present tags and modes."""

    def __init__(self, tape: Tape, experts: Sequence[Any]) -> None:
        self.tape, self.experts = tape, experts
        self.seeded: Mapping[int, torch.Generator] = {}
        """As `Exported.seeded`."""
        self.tags, self.source = Tags(), ""
        self.caller = ""
        """If `source` is in a library's helper: the line of the model that has called it."""
        self.grad = True
        self.autocast: torch.dtype | None = None
        self.backends: Settings | None = None
        """Those that the model has chosen for attention."""
        self.default_dtype = torch.get_default_dtype()
        self.draws_otherwise = False
        """As `Exported.draws_otherwise`."""
        self.causal: dict[tuple[int, ...], bool] = {}
        """By a mask's value and the lengths of queries and keys: whether it hides just the later keys."""

    @property
    def place(self) -> str:
        return called_from(self.source, self.caller)

    @contextmanager
    def under(self, *, grad: bool, autocast: torch.dtype | None) -> Iterator[None]:
        """Records the block's calls with autograd on or off, and with autocast to this type or none."""
        outside = self.grad, self.autocast
        self.grad, self.autocast = grad, autocast
        try:
            yield
        finally:
            self.grad, self.autocast = outside

    def refuse(self, problem: str, repair: str) -> NoReturn:
        raise CaptureError(f"{problem}{f' (at {self.place})' if self.source else ''}.\n{repair}")

    def check(self, condition: Traced | None, text: str, kind: GuardKind = "assertion") -> None:
        """Notes that the trace takes `condition` to hold. The host checks that at each step, if it can."""
        value = self.read(condition) if condition and kind != "log" else None
        value = value if value in self.tape.meta.known_early else None
        if value is None and kind == "empty":
            self.refuse(
                "Python branches on whether a mask picks anything, which the host cannot work out before "
                "a step",
                "Leave the test out: work on no entries changes nothing. Divide by max(count, 1).",
            )
        self.tape.meta.checks.append(DataCheck(kind, self.place, value, text))

    def apply(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """`call`, with the arguments as the operator takes them."""
        return self.call(op, torch_internals.arguments(op, args, kwargs))

    def root(self, value: int, fake: torch.Tensor, fixed: str | None = None) -> Traced:
        """A tensor with memory of its own."""
        aliases = AliasSet(value, fake, fixed)
        aliases.detached.append(aliases)
        return Traced(value, fake, aliases)

    def emit(
        self, name: str, payload: Any, inputs: list[int], fakes: Any, **hints: Any
    ) -> list[int]:
        """Adds one operation to the tape, and returns its new values, one for each of the `fakes`."""
        outputs = [self.tape.value(array_of(fake)) for fake in fakes]
        self.tape.add(
            Operation(name, tuple(inputs), tuple(outputs), payload, self.tags, self.source, **hints)
        )
        return outputs

    def read(self, tensor: Traced) -> int:
        """The value that `tensor` has now."""
        aliases = tensor.aliases
        if aliases.stale:
            self.refuse(
                "A tensor is read after a detached alias of it was changed in place",
                "Clone it before the change.",
            )
        if tensor.version != aliases.version:
            base, view = self.layouts(tensor)
            tensor.value, tensor.version = aliases.base, aliases.version
            if view != base or not tensor.grad:
                payload = ReadView(base, view, tensor.grad)
                [tensor.value] = self.emit(
                    "view", payload, [aliases.base], [tensor.fake], differentiable=tensor.grad
                )
        return tensor.value

    def layouts(self, tensor: Traced) -> tuple[Layout, Layout]:
        """The layout of the base of `tensor`, and its own."""
        if tensor.fake.dtype != tensor.aliases.fake.dtype:
            self.refuse("Memory that is viewed as two types is changed in place", "Clone it first.")
        return Layout.of(tensor.aliases.fake), Layout.of(tensor.fake)

    def call(self, op: Any, arguments: dict[str, Any], result: Any = None) -> Any:
        """Records `op`, and returns its result with `Traced` for tensors.

        `result` is what the export saw, or None to work it out.
        """
        operands: list[Traced] = []

        def placeholder(argument: Any) -> Any:
            if isinstance(argument, Traced):
                operands.append(argument)
                return Input(len(operands) - 1)
            return ThisDevice() if isinstance(argument, torch.device) else argument

        template = nested(placeholder, arguments)
        name, changed = torch_internals.name(op) or op.name(), self.changed(op, arguments)
        on_fakes = nested(lambda each: each.fake if isinstance(each, Traced) else each, arguments)
        given = [operand.fake for operand in operands]
        for switch in ("sparse", "sparse_grad"):
            if op.namespace == "aten" and template.get(switch):
                template[switch] = False  # the same gradient, in the form that workers keep
        if name == "embedding_renorm_":
            self.refuse(
                "An embedding with max_norm changes its own weight in the forward pass",
                "Leave max_norm out, and limit the norm of the rows that it returns.",
            )
        if changed:
            result = arguments[changed].fake
        elif result is None:
            result = self.evaluate(op, on_fakes, given[0])
        fakes = tensors_in(result)
        if not all(map(_has_fixed_shape, fakes)):
            self.refuse(
                f"The result of {name}, or its shape, depends on the data",
                "Keep values in tensors of fixed shape: use torch.where or a mask.",
            )
        if any(fake.layout != torch.strided for fake in (*given, *fakes)):
            self.refuse(
                f"{name} takes or makes a sparse tensor, which workers cannot hold",
                "Use dense tensors, or index_add on the indices.",
            )

        casts = None if changed else casts_of(op, on_fakes, given, fakes, self.autocast)
        backends = self.backends if name == "scaled_dot_product_attention" else None
        definition = self.definition_of(op)
        call = Call(
            str(op), template, self.grad, casts, changed, definition, backends, self.default_dtype
        )
        values = self.emit(
            name,
            call,
            [self.read(operand) for operand in operands],
            fakes,
            **traits(op, template, given, self.grad),
        )
        if changed:
            return self.write(arguments[changed], values[0])
        pairs = zip(values, fakes, strict=True)
        made = (self.adopt(value, fake, operands, name) for value, fake in pairs)
        return nested(lambda each: None if each is None else next(made), result)

    def evaluate(self, op: Any, arguments: dict[str, Any], like: Any) -> Any:
        """The result of a call on fakes, of which `like` is one."""
        with like.fake_mode, torch.autocast(like.device.type, self.autocast, bool(self.autocast)):
            return op(**arguments)

    def changed(self, op: Any, arguments: dict[str, Any]) -> str | None:
        """The argument that `op` changes in place, if any. It refuses changes that it cannot follow."""
        written = torch_internals.written(op)
        allowed_results = 1 if op.namespace == "aten" else 0  # aten returns what it has changed
        if written and (
            len(written) > 1
            or not isinstance(arguments[written[0]], Traced)
            or torch_internals.result_count(op) > allowed_results
            or (op.namespace == "aten" and written[0] not in ("self", "out"))
        ):
            self.refuse(f"{op} changes its arguments in place", "Use an operator that does not.")
        return written[0] if written else None

    def definition_of(self, op: Any) -> Definition | None:
        """How a worker loads a custom operator. None for one that it has anyway."""
        if op.namespace in ("aten", "prims") or op is torch.ops.piper.cotangent.default:
            return None
        definition = Definition.of(op)
        if definition is None:
            self.refuse(
                f"Workers have no way to load the operator {op}",
                "Define it with torch.library.custom_op, or in a module that they can import.",
            )
        return definition

    def adopt(self, value: int, fake: torch.Tensor, operands: list[Traced], name: str) -> Traced:
        """Tracks a new result, as an alias of an operand if it shares that one's memory."""
        memory = torch_internals.storage(fake)
        parent = next(
            (each for each in operands if torch_internals.storage(each.fake) == memory), None
        )
        if parent is None or name == "lift_fresh_copy":
            return self.root(value, fake)
        if name == "detach":
            aliases = AliasSet(value, fake, parent.aliases.fixed, detached=parent.aliases.detached)
            aliases.detached.append(aliases)
            return Traced(value, fake, aliases)
        return Traced(
            value, fake, parent.aliases, parent.aliases.version, parent.grad and self.grad
        )

    def write(self, target: Traced, value: int) -> Traced:
        """Records that `target` holds `value` from now on, which makes a new version of its base."""
        aliases = target.aliases
        if aliases.fixed:
            self.refuse(
                f"The forward pass changes {aliases.fixed} in place",
                "Only buffers may change. Compute a new tensor instead.",
            )
        base, view = self.layouts(target)
        tracked = self.grad and target.grad
        if view == base and (tracked or not aliases.fake.is_floating_point()):
            aliases.base = value
        else:
            payload = WriteView(base, view, tracked)
            [aliases.base] = self.emit("write", payload, [aliases.base, value], [aliases.fake])
        aliases.version += 1
        for other in aliases.detached:
            other.stale = other is not aliases
        if tracked:
            target.value, target.version = value, aliases.version
        return target
