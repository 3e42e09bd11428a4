"""Views whose meaning depends on memory: those taken in place, and those taken by strides."""

from typing import Any

import torch

from piper.frontends.pytorch.capture.functionalize import Recorder, Traced
from piper.frontends.pytorch.ops.calls import Layout, ReadView

aten = torch.ops.aten

_OUT_OF_PLACE = {
    aten.detach_.default: aten.detach.default,
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.swapaxes_.default: aten.swapaxes.default,
    aten.swapdims_.default: aten.swapdims.default,
    aten.t_.default: aten.t.default,
    aten.transpose_.default: aten.transpose.int,
    aten.unsqueeze_.default: aten.unsqueeze.default,
}
_BY_STRIDES = (aten.as_strided.default, aten.as_strided_.default)
VIEWS = (*_OUT_OF_PLACE, *_BY_STRIDES)


def record_view(recorder: Recorder, op: Any, arguments: dict[str, Any], result: Any) -> Any:
    """Records a view that is taken in place or by strides.

    Export gives later readers the result of a view taken in place, so a new view does as well.
    """
    source: Traced = arguments["self"]
    reshapes = op not in (aten.as_strided.default, aten.detach_.default)
    if reshapes and (name := recorder.tape.meta.weight_names.get(source.value)):
        recorder.refuse(
            f"The forward pass changes the shape or the strides of {name} in place",
            f"Call {op.overloadpacket.__name__.rstrip('_')}, which returns a new view.",
        )
    if op in _OUT_OF_PLACE:
        return recorder.call(_OUT_OF_PLACE[op], arguments, result)
    return _by_strides(recorder, source, result)


def _by_strides(recorder: Recorder, source: Traced, result: torch.Tensor) -> Traced:
    """Records `as_strided` as a view of the base.

    Strides count from the memory that export saw, and a worker's may be laid out otherwise.
    """
    aliases, grad = source.aliases, source.grad and recorder.grad
    recorder.read(source)
    payload = ReadView(recorder.layouts(source)[0], Layout.of(result), grad)
    [value] = recorder.emit("view", payload, [aliases.base], [result], differentiable=grad)
    return Traced(value, result, aliases, aliases.version, grad)
