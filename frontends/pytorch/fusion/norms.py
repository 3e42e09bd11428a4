"""Finds the RMS norms that a model spells out. On CUDA, `rms_norm` is one kernel each way."""

from collections.abc import Iterator
from typing import Any

from piper.frontends.partition.use_def import UseDef
from piper.frontends.pytorch.fusion.matching import (
    CASTS,
    Fusion,
    Value,
    before_widening,
    dtype,
    factors,
    is_call,
    is_last_axis,
    is_number,
    made_by,
)
from piper.frontends.pytorch.ops.calls import Call, Input
from piper.frontends.tape import Operation


def fuse_norms(flow: UseDef) -> Iterator[Fusion]:
    """`x * rsqrt(mean(x ** 2, -1) + eps)`, and its product with a weight."""
    for operation in flow.operations:
        if not is_call(operation, "mul", "div"):
            continue
        result = Value(operation.outputs[0])
        if norm := _normalised(flow, result):
            yield _rms_norm(flow, operation, *norm)
        for scaled, weight in factors(flow, result):
            cast = made_by(flow, scaled, *CASTS)
            if not (norm := _normalised(flow, cast.get("self", scaled))) or weight in flow.makers:
                continue
            wide, epsilon = norm
            rows = {dtype(flow, each): each for each in (before_widening(flow, wide), wide)}
            fits = flow.values[weight].shape == flow.values[wide].shape[-1:]
            kind = dtype(flow, result)
            if (
                fits
                and dtype(flow, scaled) in rows
                and kind in rows
                and dtype(flow, weight) == kind
            ):
                yield _rms_norm(flow, operation, rows[kind], epsilon, weight)


def _rms_norm(
    flow: UseDef, replaced: Operation, rows: Value, epsilon: float, weight: Value | None = None
) -> Fusion:
    given = {
        "input": Input(0),
        "normalized_shape": list(flow.values[rows].shape[-1:]),
        "weight": None if weight is None else Input(1),
        "eps": epsilon,
    }
    call = Call("aten.rms_norm.default", given, grad=True, casts=None)
    return Fusion(replaced, call, [rows] if weight is None else [rows, weight])


def _normalised(flow: UseDef, value: Value) -> tuple[Value, float] | None:
    """The rows and the epsilon, if `value` is those rows over their root mean square."""
    candidates = [(rows, _under_inverse_root(flow, root)) for rows, root in factors(flow, value)]
    quotient = made_by(flow, value, "div")
    if quotient and not quotient.get("rounding_mode"):
        candidates.append((quotient["self"], made_by(flow, quotient["other"], "sqrt").get("self")))
    for rows, radicand in candidates:
        added = made_by(flow, radicand, "add")
        if not is_number(added.get("other")) or added["alpha"] != 1:
            continue
        wide = _mean_square_of(flow, added["self"])
        if wide is not None and before_widening(flow, wide) == before_widening(flow, rows):
            kind = dtype(flow, wide)
            if kind == dtype(flow, value) and kind.is_floating_point and kind.itemsize >= 4:
                return wide, float(added["other"])
    return None


def _under_inverse_root(flow: UseDef, value: Value) -> Any:
    return made_by(flow, value, "rsqrt").get("self", _base_of(flow, value, -0.5))


def _base_of(flow: UseDef, value: Value, exponent: float) -> Any:
    power = made_by(flow, value, "pow")
    is_wanted = is_number(power.get("exponent")) and power["exponent"] == exponent
    return power["self"] if is_wanted else None


def _mean_square_of(flow: UseDef, value: Value) -> Value | None:
    mean = made_by(flow, value, "mean")
    if not mean.get("keepdim") or mean["dtype"] or len(mean["dim"] or ()) != 1:
        return None
    squares = mean["self"]
    if not flow.values[squares].shape or not is_last_axis(flow, squares, mean["dim"][0]):
        return None
    of_product = (first for first, second in factors(flow, squares) if first == second)
    squared = made_by(flow, squares, "square").get("self", _base_of(flow, squares, 2))
    return next(of_product, squared)
