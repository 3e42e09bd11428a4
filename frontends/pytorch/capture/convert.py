"""Reads an exported program onto a tape."""

import functools
import operator
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import fx
from torch.export.graph_signature import InputKind

from piper.errors import CaptureError
from piper.frontends.pytorch.capture import export_internals
from piper.frontends.pytorch.capture.arguments import leaves_of
from piper.frontends.pytorch.capture.attributes import kept_tensors
from piper.frontends.pytorch.capture.export import Exported
from piper.frontends.pytorch.capture.export_cache import ExportCache
from piper.frontends.pytorch.capture.functionalize import Recorder, Traced
from piper.frontends.pytorch.capture.functions import check_no_cotangent_escapes, record_function
from piper.frontends.pytorch.capture.masking import dispatch as masking
from piper.frontends.pytorch.capture.masking.masker import Describe, Masker
from piper.frontends.pytorch.capture.masking.values import DataDependent, Unknown
from piper.frontends.pytorch.capture.recordings import RecordedCall, TorchRouted, keep
from piper.frontends.pytorch.capture.rewrites import record
from piper.frontends.pytorch.capture.seeds import is_draw, record_seeded
from piper.frontends.pytorch.capture.unsupported import FLEX_REPAIR, check_dense, valueless
from piper.frontends.pytorch.capture.views import VIEWS, record_view
from piper.frontends.pytorch.capture.vmaps import Vmaps
from piper.frontends.pytorch.kernels.grouped_experts import GroupedExperts
from piper.frontends.pytorch.ops.calls import Constant, nested, tensors_in
from piper.frontends.pytorch.ops.default_dtype import default_dtype
from piper.frontends.tape import Tape
from piper.frontends.util import torch_internals
from piper.frontends.util.arrays import dtype_of
from piper.frontends.util.data_checks import warn_of_left_out
from piper.frontends.util.trees import Tree
from piper.frontends.watching.snapshots import TRACING
from piper.ir.regions import Weight
from piper.ir.tags import Tags

_BLOCKS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
_NUMBERS = (torch.SymBool, torch.SymFloat, torch.SymInt, int)
"""The results of Python's arithmetic. torch 2.11 notes an `int` for a symbol with only one value."""


def convert(
    exported: Exported,
    tape: Tape,
    inputs: Sequence[int],
    names: Mapping[str, str],
    declared: Mapping[str, Weight],
    describe: Describe,
    exports: ExportCache,
) -> list[int]:
    """Writes an exported program to a tape, and returns the results' values.

    `names` gives the first name of each parameter and buffer, and `describe` what an operation does with
    each axis. `exports` makes those of the experts.
    """
    program, recorder = exported.program, Recorder(tape, exported.experts)
    recorder.seeded, recorder.draws_otherwise = exported.seeded, exported.draws_otherwise
    start = len(tape.operations)
    reached = {names[name] for name in exported.reached}
    weights: dict[str, Traced] = {}
    given = iter(inputs)
    arguments: list[Traced | _LateConstant] = []
    for node, source in program.sources.items():
        fake, path = node.meta["val"], source.path.removeprefix("model.")
        if source.kind == InputKind.USER_INPUT:
            arguments.append(recorder.root(next(given), fake))
        elif source.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            name = names[path]
            if name not in weights:
                fixed = f"the parameter {name}" if source.kind == InputKind.PARAMETER else None
                # A parameter that autograd does not reach keeps a gradient of None.
                known = Weight(declared[name].array, declared[name].trainable and name in reached)
                weights[name] = recorder.root(tape.weight(name, known), fake, fixed)
            arguments.append(weights[name])
        else:
            constant = source.constant
            if getattr(constant, "is_meta", False):  # export names no tensor within a container
                kept = kept_tensors(exported.step.model).items()
                raise valueless(next((name for name, each in kept if each is constant), path))
            arguments.append(_LateConstant(path, constant, fake))

    held = {name: weight.value for name, weight in weights.items()}
    like = next((node.meta["val"] for node in program.sources), None)
    walker = _Walker(recorder, describe, exports, like)
    with walker.vmaps.closing():
        results = walker.walk(program.graph, arguments)
    for result in leaves_of(results, DataDependent):
        masking.refuse(recorder, result)
    values = [recorder.read(result) for result in results]
    changes = {
        name: recorder.read(weight)
        for name, weight in weights.items()
        if weight.aliases.version or weight.aliases.stale
    }
    for name, value in changes.items():
        tape.change(name, value)
    check_no_cotangent_escapes(tape, [*values, *tape.meta.changes.values()])
    trained = [name for name in weights if declared[name].trainable]
    operations, is_seeded = tape.operations[start:], bool(exported.seeded)
    recorded = RecordedCall(
        exported.step, tape, operations, inputs, held, trained, values, changes, is_seeded
    )
    if not recorder.draws_otherwise:  # or the two cannot be compared
        keep(recorded)
    return values


class _LateConstant:
    """A constant tensor that is written into each region that uses it, so that it never has to travel."""

    def __init__(self, path: str, tensor: Any, fake: torch.Tensor) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise CaptureError(
                f"The model uses the script object {path}, which workers cannot load."
            )
        if tensor.requires_grad:
            raise CaptureError(
                f"The loss uses a tensor of shape {list(tensor.shape)} that requires a gradient but "
                "is no parameter of the model.\nRegister it on the model, or detach it."
            )
        check_dense(
            f"The tensor {path}" if "lifted" not in path else "A constant of the loss", tensor
        )
        self.path, self.fake = path, fake
        self.payload = Constant(tensor.cpu().clone(memory_format=torch.contiguous_format))

    def traced(self, recorder: Recorder) -> Traced:
        [value] = recorder.emit("constant", self.payload, [], [self.fake])
        return recorder.root(value, self.fake, f"the tensor {self.path}, which is no buffer,")


class _Walker:
    """Records the nodes of an exported program."""

    def __init__(
        self, recorder: Recorder, describe: Describe, exports: ExportCache, like: Any
    ) -> None:
        """`like` is any tensor of the export."""
        self._recorder, self._describe, self._exports = recorder, describe, exports
        self._masker = Masker(recorder, describe, like)
        self.vmaps = Vmaps(recorder, self._record_fixed, like)

    def walk(self, graph: fx.Graph, arguments: Sequence[Any]) -> Any:
        """Records each node of a graph, and returns its results."""
        given = iter(arguments)
        values: dict[fx.Node, Any] = {}

        def passed_on(argument: Any) -> Any:
            return values[argument] if isinstance(argument, fx.Node) else argument

        def look_up(argument: Any) -> Any:
            value = passed_on(argument)
            return value.traced(self._recorder) if isinstance(value, _LateConstant) else value

        for node in graph.nodes:
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(graph.owning_module)
            elif node.op == "output":
                return nested(look_up, node.args[0])
            elif node.target is operator.getitem:
                whole = values[node.args[0]]
                values[node] = whole if isinstance(whole, Unknown) else whole[node.args[1]]
            elif not _gives_nothing(node):
                self._adopt_annotations(node)
                # A constant is written where a block uses it, which may be in any of its regions.
                read = passed_on if getattr(node.target, "__name__", "") in _BLOCKS else look_up
                values[node] = self._node(node, *nested(read, (node.args, node.kwargs)))

    def _adopt_annotations(self, node: fx.Node) -> None:
        recorder, note = self._recorder, functools.partial(torch_internals.annotation, node)
        if isinstance(node.target, torch_internals.OpOverload) or note("source"):
            recorder.tags, recorder.backends = Tags(note("tags") or ()), note("backends")
            recorder.source, recorder.caller = note("source") or "", note("caller") or ""
            recorder.default_dtype = note("dtype") or recorder.default_dtype
        if modes := note("modes"):  # of a log's call. An export has blocks around its calls
            recorder.grad, recorder.autocast = modes

    def _node(self, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Records one call, and returns what stands for its result."""
        op: Any = node.target
        recorder, result = self._recorder, node.meta.get("val")
        is_operator = isinstance(op, torch_internals.OpOverload)
        if export_internals.vmap_step(op):
            return self.vmaps.run(op, args, kwargs)
        if not is_operator and isinstance(result, _NUMBERS):
            return masking.record_masked(self._masker, op, {"operands": args}, result)
        if not is_operator:
            return self._block(node, args)
        arguments = torch_internals.arguments(op, args, kwargs)
        if op.overloadpacket is export_internals.ASSERTION:
            condition = args[0] if isinstance(args[0], Traced) else None
            kind: Any = torch_internals.annotation(node, "check") or "assertion"
            return recorder.check(condition, arguments.get("assert_msg", ""), kind)
        takes_data_dependent = bool(leaves_of(arguments, DataDependent))
        if takes_data_dependent or not masking.has_fixed_shapes(op, arguments, result):
            return masking.record_masked(self._masker, op, arguments, result)
        if self.vmaps.depth:
            return self.vmaps.run(op, args, kwargs)
        if recorder.seeded and is_draw(op, arguments):
            streams = torch_internals.annotation(node, "streams") or {}
            if stream := recorder.seeded.get(streams.get(tensors_in(result)[0].device.type, -1)):
                return record_seeded(recorder, stream, op, arguments, result)
        return self._record_fixed(op, arguments, result)

    def _record_fixed(self, op: Any, arguments: dict[str, Any], result: Any) -> Any:
        """Records a call in which no shape depends on the data."""
        recorder = self._recorder
        if op is torch.ops.piper.experts.default:
            return _route(recorder, self._describe, self._exports, arguments, result)
        if op is torch.ops.piper.function.default:
            return record_function(recorder, op, arguments, result)
        if op in VIEWS:
            return record_view(recorder, op, arguments, result)
        return record(recorder, op, arguments, result)

    def _block(self, node: fx.Node, args: list[Any]) -> Any:
        """Opens a `no_grad` or `autocast` block, which may hold several tags."""
        recorder, name = self._recorder, getattr(node.target, "__name__", "")
        grad, autocast = recorder.grad, recorder.autocast
        if name == "wrap_with_set_grad_enabled":
            grad, body, *operands = args
        elif name == "wrap_with_autocast":
            device, dtype, enabled, _, body, *operands = args
            tensors = (each for each in operands if isinstance(each, Traced | _LateConstant))
            devices = {tensor.fake.device.type for tensor in tensors}
            if enabled and device != "cpu" and devices == {"cpu"}:
                _refuse_idle_autocast(recorder, device, body.graph)
            if device in devices or not devices:
                autocast = (dtype or torch.get_autocast_dtype(device)) if enabled else None
        else:
            _refuse_transform(recorder, node.target)
        with recorder.under(grad=grad, autocast=autocast):
            return self.walk(body.graph, operands)


def _refuse_idle_autocast(recorder: Recorder, device: str, body: fx.Graph) -> NoReturn:
    sources = (torch_internals.annotation(node, "source") for node in body.nodes)
    recorder.source = next(filter(None, sources), "")
    recorder.refuse(
        f'The model is on the CPU, so torch.autocast("{device}") would have no effect, '
        "wherever the workers run",
        'Write torch.autocast("cpu", dtype), whose casts the workers make on any device.',
    )


def _refuse_transform(recorder: Recorder, target: Any) -> NoReturn:
    """Refuses a higher-order operator, or a transform of `torch.func`."""
    name = getattr(target, "__name__", "")
    if "functorch" in getattr(target, "__module__", ""):
        name = "a transform of torch.func other than vmap"
    usual = "Write it with ordinary tensor operations, such as torch.where."
    recorder.refuse(
        f"The model uses {name or target}, which Piper cannot cut into regions",
        FLEX_REPAIR if "flex" in name else usual,
    )


def _gives_nothing(node: fx.Node) -> bool:
    """Whether a node can be skipped: one of export's assertions on sizes, or a query for a type."""
    op = node.target
    if (
        not isinstance(op, torch_internals.OpOverload)
        or op.overloadpacket is export_internals.ASSERTION
    ):
        return False
    return node.meta.get("val") is None and not node.users and not torch_internals.written(op)


def _route(
    recorder: Recorder,
    describe: Describe,
    exports: ExportCache,
    arguments: dict[str, Any],
    result: Any,
) -> Traced:
    """Records a layer of experts, with a payload that exports one expert when Piper asks."""
    expert = recorder.experts[arguments["expert"]]
    device = result.device
    casting = recorder.autocast
    source, default = recorder.source, recorder.default_dtype

    def function(_: Any, given: Sequence[torch.Tensor]) -> Any:
        with (
            torch.autocast(device.type, casting) if casting else nullcontext(),
            default_dtype(default),
        ):
            return expert(*given)

    def trace(tape: Tape, values: Sequence[int]) -> int:
        arrays = (tape.values[value] for value in values)
        with torch_internals.fake_mode(for_export=True):  # real ones are as large as the expert
            given = [torch.empty(a.shape, dtype=dtype_of(a), device=device) for a in arrays]
        try:
            with TRACING:
                exported = exports.export(function, torch.nn.Module(), [Tree.of(given)], {})
                output = convert(exported, tape, values, {}, {}, describe, exports)[0]
        except CaptureError as error:
            raise CaptureError(
                f"An expert of the layer at {source} cannot be traced on its own, with only the "
                f"weights and rows that it is given.\n{error}"
            ) from error
        warn_of_left_out(check._replace(value=None) for check in tape.meta.checks)
        return output

    operands = [arguments["rows"], arguments["counts"], *arguments["weights"]]
    inputs = list(map(recorder.read, operands))
    payload = TorchRouted(trace, lambda *given: function(None, given), group=GroupedExperts.of)
    [value] = recorder.emit("experts", payload, inputs, [result], differentiable=recorder.grad)
    return recorder.root(value, result)
