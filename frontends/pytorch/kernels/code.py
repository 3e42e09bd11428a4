"""A region's forward calls, and the kernels that a worker traces from them for its own device."""

import copy
import hashlib
import re
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx

from piper.errors import CaptureError
from piper.frontends.partition.variants import PLAIN, Variant, WithVariants
from piper.frontends.protocol import Segment
from piper.frontends.pytorch.fusion.forward import Fusions
from piper.frontends.pytorch.kernels.accumulation import adds_mixed_types
from piper.frontends.pytorch.kernels.execution import Kernel, TorchKernels, compiled, eager
from piper.frontends.pytorch.kernels.flop_count import with_lines
from piper.frontends.pytorch.kernels.joint_graphs import JointGraphs
from piper.frontends.pytorch.kernels.partition import TorchPasses
from piper.frontends.pytorch.kernels.weight_casts import take_cast
from piper.frontends.pytorch.ops import marks
from piper.frontends.pytorch.ops.calls import Call, Constant
from piper.frontends.pytorch.ops.default_dtype import default_dtype, spell_out_dtypes
from piper.frontends.pytorch.retracing.graphs import KernelTracer
from piper.frontends.util import torch_internals
from piper.frontends.util.arrays import dtype_of
from piper.frontends.util.garbage import rare_collections
from piper.ir.op_lists import OpList
from piper.ir.regions import Array, Footprint

_RECURRENT = re.compile(r"aten\.(lstm|gru|rnn_tanh|rnn_relu)\.")
_TRACER = KernelTracer()
"""Codes come to a worker one by one, so only the process can know the calls of earlier ones."""
_STUDIED = JointGraphs()
"""The joint graphs from which predictions are made."""

KnownFusions = MutableMapping[str, tuple[Fusions, str]]
"""For the digest of a code before fusion: its fusions, and its key."""


@contextmanager
def _plain_kernels(wanted: bool) -> Iterator[None]:
    """Turns oneDNN and cuDNN off inside the block, if that is `wanted`."""
    libraries: Any = (torch.backends.mkldnn, torch.backends.cudnn) if wanted else ()
    before = [library.enabled for library in libraries]
    try:
        for library in libraries:
            library.enabled = False
        yield
    finally:
        for library, enabled in zip(libraries, before, strict=True):
            library.enabled = enabled


def fakes_of(
    arrays: Sequence[Array], device: torch.device, varied: Container[int]
) -> list[torch.Tensor]:
    """Fake tensors to trace with. Those at the positions `varied` require gradients."""
    with torch_internals.fake_mode():
        return [
            torch.empty(
                array.shape, dtype=dtype_of(array), device=device, requires_grad=position in varied
            )
            for position, array in enumerate(arrays)
        ]


class TorchCode(WithVariants):
    """A region's `Code`: its forward calls, which a worker differentiates for its own device.

    Values are numbered within the region: inputs, weights, constants, then results in order.
    """

    def __init__(self, segment: Segment, known: KnownFusions | None = None) -> None:
        """With `known`, the fusions of identical layers are looked for once."""
        constants = [op for op in segment.operations if isinstance(op.payload, Constant)]
        calls = [op for op in segment.operations if not isinstance(op.payload, Constant)]
        given = [*segment.inputs, *segment.weights, *(op.outputs[0] for op in constants)]
        made = [value for op in calls for value in op.outputs]
        number = {value: position for position, value in enumerate(given + made)}

        self.constants = [op.payload for op in constants]
        self.calls = [(op.payload, [number[value] for value in op.inputs]) for op in calls]
        self.fusions = Fusions({}, {}, {})
        self.given = [segment.values[value] for value in given]
        self.inputs = len(segment.inputs)
        self.outputs = [(number[value], segment.values[value]) for value in segment.outputs]
        self.gradient_inputs = [number[value] for value in segment.gradient_inputs]
        self.gradient_weights = [number[value] for value in segment.gradient_weights]
        self.gradient_outputs = [segment.outputs.index(value) for value in segment.gradient_outputs]
        # A user's operator, whose name has its library's, may draw numbers without saying so.
        self.random = any(op.random or "::" in op.name for op in calls)
        defaults = [op.payload.default_dtype for op in calls if isinstance(op.payload, Call)]
        self.default_dtype = defaults[0] if defaults else torch.float32
        self._mixes_defaults = len(set(defaults)) > 1
        known, unfused = {} if known is None else known, self._digest()
        if (fused := known.get(unfused)) is None:
            self.fusions = Fusions.of(segment, calls, number)
            fused = known[unfused] = self.fusions, self._digest()
        self.fusions, self.key = fused
        self._plain_key = self.key
        self.variant = PLAIN
        self._narrows = any(segment.values[value].itemsize == 2 for value in made)
        self.source = next((op.source for op in calls if op.source), "an unknown line")
        self._identity = object()
        """The key of its joint graphs, which its variants share."""
        self._lines = {op.name: op.source for op in reversed(calls)}

    def _digest(self) -> str:
        return hashlib.sha1(repr(vars(self)).encode()).hexdigest()

    @cached_property
    def footprint(self) -> Footprint:
        with self._explaining():
            return self._studied().footprint(self._gpu_op_list)

    def _gpu_op_list(self) -> OpList:
        with self._explaining():
            op_list = self._studied(as_on_gpu=True).gpu_op_list()
        return with_lines(op_list, self._lines)

    @cached_property
    def weight_casts(self) -> Mapping[int, Array]:
        weights = self.given[self.inputs : len(self.given) - len(self.constants)]
        if not self._narrows or all(weight.dtype != "float32" for weight in weights):
            return {}
        with self._explaining():
            casts = self._studied().weight_casts()
        return {at: element for at, element in casts.items() if at < len(weights)}

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            with rare_collections():
                yield
        except Exception as error:
            raise CaptureError(
                f"The backward pass of the region that starts at {self.source} cannot be traced: "
                f"{type(error).__name__}: {error}\nCheck that loss(model, batch).backward() runs."
            ) from error

    def _make_variant(self, variant: Variant) -> "TorchCode":
        code = copy.copy(self)
        for cached in ("footprint", "_variants"):
            vars(code).pop(cached, None)
        code.variant, code.key = variant, variant.key_of(self._plain_key)
        return code

    def load(self, device: torch.device) -> TorchKernels:
        return self._load(device, eager)

    def load_compiled(self, device: torch.device) -> TorchKernels:
        return self._load(device, compiled)

    def _load(self, device: torch.device, make: Callable[[fx.GraphModule], Kernel]) -> TorchKernels:
        constants = [constant.tensor.to(device) for constant in self.constants]
        random_on = device if self.random else None
        return TorchKernels(self._passes(device), constants, random_on, make, self.default_dtype)

    def _passes(self, device: torch.device) -> TorchPasses:
        module = self._joint(device)
        return self._split(module.graph, module, device)

    def _studied(self, as_on_gpu: bool = False) -> TorchPasses:
        """The passes from which predictions are made, which never run."""
        host = torch.device("cpu")
        trace = partial(self._joint, host, as_on_gpu, never_runs=as_on_gpu)
        return self._split(*_STUDIED.copy((self._identity, as_on_gpu), trace), host)

    def _split(
        self, graph: fx.Graph, constants: fx.GraphModule, device: torch.device
    ) -> TorchPasses:
        weights = graph.find_nodes(op="placeholder")[self.inputs :]
        take_cast(graph, {weights[at]: each for at, each in self.variant.casts})
        return TorchPasses(
            graph,
            constants,
            inputs=self.inputs,
            weights=len(self.given) - self.inputs,
            outputs=len(self.outputs),
            input_gradients=len(self.gradient_inputs),
            keeps_matmuls=self.variant.keeps_matmuls,
            mixes_types=adds_mixed_types(device),
            regathered=self.variant.regathered,
        )

    def _joint(
        self, device: torch.device, as_on_gpu: bool = False, never_runs: bool = False
    ) -> fx.GraphModule:
        """(given, cotangents) -> (outputs, input gradients, weight gradients) as one pure graph."""
        varied = self.gradient_inputs + self.gradient_weights
        on_gpu = as_on_gpu or device.type == "cuda"

        def joint(*tensors: torch.Tensor) -> list[torch.Tensor]:
            given = tensors[: len(self.given)]
            values = self.fusions.run(self.calls, given, device, on_gpu, never_runs)
            # What crosses a boundary is contiguous, so that one trace fits wherever it comes from.
            outputs = [values[at].to(dtype_of(array)).contiguous() for at, array in self.outputs]
            cotangents = zip(self.gradient_outputs, tensors[len(self.given) :], strict=True)
            seeds = [(outputs[at], seed) for at, seed in cotangents if outputs[at].requires_grad]
            wrt = [tensors[position] for position in varied]
            gradients: Sequence[torch.Tensor] = (
                torch.autograd.grad(
                    [o for o, _ in seeds], wrt, [s for _, s in seeds], materialize_grads=True
                )
                if seeds
                else [torch.zeros_like(tensor) for tensor in wrt]
            )
            count = len(self.gradient_inputs)
            return [
                *outputs,
                *(each.contiguous() for each in gradients[:count]),
                *gradients[count:],
            ]

        arrays = self.given + [self.outputs[position][1] for position in self.gradient_outputs]
        # oneDNN's and cuDNN's recurrent kernels keep a workspace only while autograd is recording.
        recurrent = any(_RECURRENT.match(getattr(call, "target", "")) for call, _ in self.calls)
        with torch.inference_mode(False), torch.enable_grad(), _plain_kernels(recurrent):
            fakes = fakes_of(arrays, device, varied)
            with default_dtype(self.default_dtype):
                amend = spell_out_dtypes if self._mixes_defaults else None
                module = torch_internals.trace(joint, fakes, amend, _TRACER.trace)
        marks.move_to_nodes(module.graph)
        return module
