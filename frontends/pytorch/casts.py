"""The types that each operator computes in, decided once at capture.

Autocast has other rules on CUDA than on the CPU. A worker therefore never runs under it: it makes the
casts that autocast made on the device where the model was captured.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from piper.frontends.pytorch import internals

_CAST_BY_AUTOCAST = {torch.float32, torch.bfloat16, torch.float16}
_NORMS = {"group_norm", "layer_norm", "native_group_norm", "native_layer_norm", "rms_norm"}
"""On a CPU these take 16-bit rows with float32 weights. CUDA's kernels want one type."""


class Casts(NamedTuple):
    operands: torch.dtype
    """The type that every floating operand is given, except one in float64."""
    results: tuple[torch.dtype, ...]

    def before(self, operand: Any) -> Any:
        is_cast = isinstance(operand, torch.Tensor) and operand.dtype in _CAST_BY_AUTOCAST
        return operand.to(self.operands) if is_cast else operand

    def after(self, results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [each.to(dtype) for each, dtype in zip(results, self.results, strict=True)]


def casts_of(
    op: Any,
    arguments: dict[str, Any],
    operands: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
    autocast: torch.dtype | None,
) -> Casts | None:
    """What makes a call on fake `arguments` give `results`, as it did under `autocast`, on any device."""
    given = {operand.dtype for operand in operands} & _CAST_BY_AUTOCAST
    made = tuple(result.dtype for result in results)
    if internals.name(op) in _NORMS and len(given) > 1:
        return Casts(torch.float32, made)
    # Whichever its rule for an operator, autocast gives the operands the type of the result.
    inexact = (dtype.to_real() for dtype in made if dtype.is_floating_point or dtype.is_complex)
    wanted = next(inexact, torch.float32)
    if not autocast or wanted not in _CAST_BY_AUTOCAST or given <= {wanted}:
        return None
    if internals.has_autocast_rule(op, operands[0].device):
        return Casts(wanted, made)
    if internals.is_composite(op) and _casts_inside(op, arguments, operands[0], autocast):
        return Casts(wanted, made)
    return None


def _casts_inside(op: Any, arguments: dict[str, Any], like: Any, autocast: torch.dtype) -> bool:
    """Whether autocast acts on an operator that this one calls, as on the product inside `einsum`."""

    def conversions(enabled: bool) -> int:
        with like.fake_mode, torch.autocast(like.device.type, autocast, enabled, False):
            called = internals.operators_called(lambda: op(**arguments))
        return called.count(torch.ops.aten._to_copy.default)

    try:
        return conversions(enabled=True) != conversions(enabled=False)
    except RuntimeError:  # without autocast, the types of its operands do not fit
        return True
