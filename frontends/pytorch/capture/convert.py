"""Reads an exported program onto a tape."""

import operator
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind

from piper.errors import CaptureError
from piper.frontends.pytorch.capture.export import Exported, export
from piper.frontends.pytorch.capture.functionalize import Recorder, Traced
from piper.frontends.pytorch.capture.functions import check_no_cotangent_escapes, record_function
from piper.frontends.pytorch.capture.recordings import RecordedCall, TorchRouted, keep
from piper.frontends.pytorch.capture.rewrites import record
from piper.frontends.pytorch.capture.seeds import is_draw, record_seeded
from piper.frontends.pytorch.capture.unsupported import check_dense, valueless
from piper.frontends.pytorch.capture.views import VIEWS, record_view
from piper.frontends.pytorch.kernels.grouped_experts import GroupedExperts
from piper.frontends.pytorch.ops.calls import Constant, nested, tensors_in
from piper.frontends.pytorch.ops.default_dtype import default_dtype
from piper.frontends.tape import Tape
from piper.frontends.util import torch_internals
from piper.frontends.util.arrays import dtype_of
from piper.frontends.util.trees import Tree
from piper.ir.regions import Weight
from piper.ir.tags import Tags


def convert(
    exported: Exported,
    tape: Tape,
    inputs: Sequence[int],
    names: Mapping[str, str],
    declared: Mapping[str, Weight],
) -> list[int]:
    """Writes an exported program to a tape, and returns the results' values.

    `names` gives the first name of each parameter and buffer.
    """
    program, recorder = exported.program, Recorder(tape, exported.experts)
    recorder.seeded = exported.seeded
    start = len(tape.operations)
    reached = {names[name] for name in exported.reached}
    weights: dict[str, Traced] = {}
    given = iter(inputs)
    arguments: list[Traced | _LateConstant] = []
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        fake, path = node.meta["val"], (spec.target or "").removeprefix("model.")
        if spec.kind == InputKind.USER_INPUT:
            arguments.append(recorder.root(next(given), fake))
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            name = names[path]
            if name not in weights:
                fixed = f"the parameter {name}" if spec.kind == InputKind.PARAMETER else None
                # A parameter that autograd does not reach keeps a gradient of None.
                known = Weight(declared[name].array, declared[name].trainable and name in reached)
                weights[name] = recorder.root(tape.weight(name, known), fake, fixed)
            arguments.append(weights[name])
        else:
            arguments.append(_LateConstant(path, program.constants.get(spec.target), fake))

    held = {name: weight.value for name, weight in weights.items()}
    results = _walk(program.graph_module, arguments, recorder)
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
    keep(
        RecordedCall(
            exported.step, tape, operations, inputs, held, trained, values, changes, is_seeded
        )
    )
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
        if tensor.is_meta:
            raise valueless(path)
        self.path, self.fake = path, fake
        self.payload = Constant(tensor.cpu().clone(memory_format=torch.contiguous_format))

    def traced(self, recorder: Recorder) -> Traced:
        [value] = recorder.emit("constant", self.payload, [], [self.fake])
        return recorder.root(value, self.fake, f"the tensor {self.path}, which is no buffer,")


def _walk(module: fx.GraphModule, arguments: Sequence[Any], recorder: Recorder) -> Any:
    """Records each node of an exported graph, and returns its results."""
    given = iter(arguments)
    values: dict[fx.Node, Any] = {}

    def look_up(argument: Any) -> Any:
        value = values[argument] if isinstance(argument, fx.Node) else argument
        return value.traced(recorder) if isinstance(value, _LateConstant) else value

    for node in module.graph.nodes:
        if node.op == "placeholder":
            values[node] = next(given)
        elif node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(module)
        elif node.op == "output":
            return nested(look_up, node.args[0])
        elif node.target is operator.getitem:
            values[node] = values[node.args[0]][node.args[1]]
        elif not isinstance(node.target, torch_internals.OpOverload):
            values[node] = _block(node, nested(look_up, node.args), recorder)
        elif "assert" not in torch_internals.name(node.target):
            recorder.tags = Tags(torch_internals.annotation(node, "tags") or ())
            recorder.source = torch_internals.annotation(node, "source") or ""
            recorder.backends = torch_internals.annotation(node, "backends")
            named = torch_internals.arguments(node.target, node.args, node.kwargs)
            recorder.default_dtype = (
                torch_internals.annotation(node, "dtype") or recorder.default_dtype
            )
            values[node] = _record(recorder, node, nested(look_up, named))


def _record(recorder: Recorder, node: fx.Node, arguments: dict[str, Any]) -> Any:
    op, result = node.target, node.meta.get("val")
    if recorder.seeded and is_draw(op, arguments):
        streams = torch_internals.annotation(node, "streams") or {}
        if stream := recorder.seeded.get(streams.get(tensors_in(result)[0].device.type, -1)):
            return record_seeded(recorder, stream, op, arguments, result)
    if op is torch.ops.piper.experts.default:
        return _route(recorder, arguments, result)
    if op is torch.ops.piper.function.default:
        return record_function(recorder, op, arguments, result)
    if op in VIEWS:
        return record_view(recorder, op, arguments, result)
    return record(recorder, op, arguments, result)


def _route(recorder: Recorder, arguments: dict[str, Any], result: Any) -> Traced:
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
        given = [torch.empty(a.shape, dtype=dtype_of(a), device=device) for a in arrays]
        try:
            return convert(
                export(function, torch.nn.Module(), [Tree.of(given)], {}), tape, values, {}, {}
            )[0]
        except CaptureError as error:
            raise CaptureError(
                f"An expert of the layer at {source} cannot be traced on its own, with only the "
                f"weights and rows that it is given.\n{error}"
            ) from error

    operands = [arguments["rows"], arguments["counts"], *arguments["weights"]]
    inputs = list(map(recorder.read, operands))
    payload = TorchRouted(trace, lambda *given: function(None, given), group=GroupedExperts.of)
    [value] = recorder.emit("experts", payload, inputs, [result], differentiable=recorder.grad)
    return recorder.root(value, result)


def _block(node: fx.Node, args: list[Any], recorder: Recorder) -> Any:
    """Opens a `no_grad` or `autocast` block, which may hold several tags."""
    name, outside = getattr(node.target, "__name__", ""), (recorder.grad, recorder.autocast)
    if name == "wrap_with_set_grad_enabled":
        recorder.grad, body, *operands = args
    elif name == "wrap_with_autocast":
        device, dtype, enabled, _, body, *operands = args
        places = {each.fake.device.type for each in operands if isinstance(each, Traced)}
        if enabled and device != "cpu" and places == {"cpu"}:
            sources = (torch_internals.annotation(each, "source") for each in body.graph.nodes)
            recorder.source = next(filter(None, sources), "")
            recorder.refuse(
                f'The model is on the CPU, so torch.autocast("{device}") would have no effect, '
                "wherever the workers run",
                'Write torch.autocast("cpu", dtype), whose casts the workers make on any device.',
            )
        if device in places or not places:
            recorder.autocast = (dtype or torch.get_autocast_dtype(device)) if enabled else None
    else:
        recorder.source = torch_internals.annotation(node, "source") or recorder.source
        if "functorch" in getattr(node.target, "__module__", ""):
            name = "torch.vmap or another transform of torch.func"
        recorder.refuse(
            f"The model uses {name or node.target}, which Piper cannot cut into regions",
            "Write it with ordinary tensor operations, such as torch.where.",
        )
    results = _walk(body, operands, recorder)
    recorder.grad, recorder.autocast = outside
    return results
