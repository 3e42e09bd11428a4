"""Watches every operator of torch: which bytes it touches, on which stream, and whether that is a race.

The addresses are those of torch's real caching allocator, so memory that is reused too early counts.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nullgpu import counts, library, values

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_FAKE = torch._C._TorchDispatchModeKey.FAKE


def _unfilled_qr(matrix: torch.Tensor, mode: str = "reduced") -> tuple[torch.Tensor, ...]:
    """Results with cuSOLVER's shapes and strides, made by kernels that need none of it."""
    shapes = torch.linalg.qr(torch.empty_like(matrix, device="meta"), mode)
    return tuple(torch.zeros_like(each, device=matrix.device) + 0 for each in shapes)


_SOLVERS = {torch.ops.aten.linalg_qr.default: _unfilled_qr}
"""In the place of the operators that call cuSOLVER, for which nothing stands in."""


class RaceError(RuntimeError):
    """Two streams use the same memory, one of them to write, and neither has waited for the other."""


def check_for_race() -> None:
    """Raises the first race that has been found since the last call, if there is one."""
    if race := library.take_race():
        raise RaceError(f"A race between streams: {race.decode()}.")


class Watcher(TorchDispatchMode):
    """Gives each operator its values, counts it, and checks its memory for races."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would run everything eagerly

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_traced = types or torch._C._get_dispatch_mode(_FAKE)
        if is_traced or not isinstance(operator, torch._ops.OpOverload):
            return operator(*args, **kwargs)
        if _is_composite(operator):  # which arrives whole under inference_mode
            with self:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)

        launched = library.launches()
        library.set_in_operator(True)
        try:
            results = _SOLVERS.get(operator, operator)(*args, **kwargs)
        finally:
            library.set_in_operator(False)
        if library.launches() > launched:
            results = values.compute(operator, args, kwargs, results)
            _report_on_stream(operator, args, kwargs, results)
            counts.COUNTER.note(operator, args, kwargs, results)
        elif not operator.is_view:
            _report_on_host(operator, args, kwargs)
        check_for_race()
        return results


@functools.cache
def _is_composite(operator: Any) -> bool:
    """Whether it only calls other operators."""
    has_kernel = operator.has_kernel_for_dispatch_key
    name = operator.name()
    return (
        operator.namespace == "aten"
        and torch._C._dispatch_has_kernel(name)
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)
        and not has_kernel(torch.DispatchKey.CUDA)
    )


def _operands(
    operator: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Iterator[tuple[torch.Tensor, bool]]:
    """Each tensor whose memory the operator uses, and whether it writes to it."""
    name = operator._opname
    if name.endswith("_like") or name.startswith("new_"):  # these take only a shape and a type
        return
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    for argument in declared:
        writes = bool(argument.alias_info and argument.alias_info.is_write)
        yield from ((tensor, writes) for tensor in values.tensors_in(given.get(argument.name)))


def _report_on_stream(operator: Any, args: Sequence[Any], kwargs: Any, results: Any) -> None:
    stream, name = torch.cuda.current_stream().cuda_stream, str(operator).encode()
    made = [(tensor, True) for tensor in values.tensors_in(results)]
    for tensor, writes in (*_operands(operator, args, kwargs), *made):
        # CUDA is done with the host's ordinary memory when the call returns.
        if tensor.is_cuda or library.is_pinned(tensor.data_ptr()):
            library.access(stream, tensor.data_ptr(), values.extent(tensor), writes, name)


def _report_on_host(operator: Any, args: Sequence[Any], kwargs: Any) -> None:
    for tensor, writes in _operands(operator, args, kwargs):
        if tensor.is_cpu and torch._C._has_storage(tensor) and library.is_pinned(tensor.data_ptr()):
            name = str(operator).encode()
            library.host_access(tensor.data_ptr(), values.extent(tensor), writes, name)
