"""The types that each operator computes in, decided once at capture.

Autocast has other rules on CUDA than on the CPU. So a worker does not follow its own device's: it makes
the casts that autocast made on the device where the model was captured.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from piper.frontends.util import torch_internals

_CAST_BY_AUTOCAST = {torch.float32, torch.bfloat16, torch.float16}
_NORMS = {"group_norm", "layer_norm", "native_group_norm", "native_layer_norm", "rms_norm"}
"""On a CPU these take 16-bit rows with float32 weights. CUDA's kernels want one type."""


class CastOperands(NamedTuple):
    """Every floating operand is given `dtype`, except one in float64."""

    dtype: torch.dtype
    results: tuple[torch.dtype, ...]

    def operand(self, given: Any) -> Any:
        is_cast = isinstance(given, torch.Tensor) and given.dtype in _CAST_BY_AUTOCAST
        return given.to(self.dtype) if is_cast else given

    def context(self, device: torch.device) -> AbstractContextManager[Any]:
        return nullcontext()


class CastInside(NamedTuple):
    """Runs an operator that calls others, such as `einsum` or `gru`, under autocast.

    That narrows the products inside it, and does so alike on every device.
    """

    dtype: torch.dtype
    results: tuple[torch.dtype, ...]

    def operand(self, given: Any) -> Any:
        return given

    def context(self, device: torch.device) -> AbstractContextManager[Any]:
        return torch.autocast(device.type, self.dtype)


Casts = CastOperands | CastInside
"""Either way, the results are then given the types that they had at capture."""


def casts_of(
    op: Any,
    arguments: dict[str, Any],
    operands: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
    autocast: torch.dtype | None,
) -> Casts | None:
    """What makes a call on fake `arguments` give `results`, as it did under `autocast`, on any device."""
    given = [operand.dtype for operand in operands if operand.dtype in _CAST_BY_AUTOCAST]
    made = tuple(result.dtype for result in results)
    if torch_internals.name(op) in _NORMS:
        is_widened = len({*given, made[0]} & _CAST_BY_AUTOCAST) > 1
        return CastOperands(torch.float32, made) if is_widened else None
    if not autocast or not given:
        return None
    if torch_internals.has_autocast_rule(op, operands[0].device):
        wanted = _observed(op, arguments, operands[0], autocast) or _of_results(made)
        is_cast = wanted in _CAST_BY_AUTOCAST and set(given) != {wanted}
        return CastOperands(wanted, made) if is_cast else None
    if not torch_internals.is_composite(op):
        return None
    if len(given) > 1:  # there may be a product of them inside
        return CastInside(autocast, made)
    return None if arguments.get("dtype") else _of_one_operand(given[0], made, autocast)


def _of_one_operand(
    given: torch.dtype, made: tuple[torch.dtype, ...], autocast: torch.dtype
) -> Casts | None:
    """The casts for an operator of one operand that calls others.

    A result of another type shows what autocast did inside: it narrows a product, as in `matrix_power`,
    and widens some others, as in `pad` by reflection.
    """
    if given == torch.float32:
        return CastInside(autocast, made) if autocast in made else None
    return CastOperands(torch.float32, made) if torch.float32 in made else None


def _of_results(made: Sequence[torch.dtype]) -> torch.dtype:
    """Each of torch's own rules gives the operands the type that the result then has."""
    inexact = (dtype.to_real() for dtype in made if dtype.is_floating_point or dtype.is_complex)
    return next(inexact, torch.float32)


def _observed(
    op: Any, arguments: dict[str, Any], like: Any, autocast: torch.dtype
) -> torch.dtype | None:
    """The type that `register_autocast` gives the operands of a user's operator, whose result may have
    any other."""
    if not torch_internals.is_foreign(op):
        return None
    with like.fake_mode, torch.autocast(like.device.type, autocast, cache_enabled=False):
        operands = torch_internals.operands_below_autocast(op, arguments)
    return next((each.dtype for each in operands if each.dtype in _CAST_BY_AUTOCAST), None)
