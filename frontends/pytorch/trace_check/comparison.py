"""Refuses a trace that gives other results or gradients than the user's own code."""

import math
import re
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from piper.errors import CaptureError, PiperError
from piper.frontends.captured.batches import Batch
from piper.frontends.pytorch.capture.recordings import RecordedCall, keeping_recordings
from piper.frontends.pytorch.capture.unsupported import line_of
from piper.frontends.pytorch.trace_check.divergence import first_difference
from piper.frontends.pytorch.trace_check.resizing import Resizing
from piper.frontends.pytorch.trace_check.trials import GRADIENT, Outcome, Trial
from piper.frontends.util.arrays import dtype_of, is_float
from piper.frontends.util.torch_tensors import tensor_at
from piper.frontends.util.trees import Tree
from piper.util.source_info import warn

# Seconds on one core, as `_seconds` estimates them. Tracing takes some 7 ms for each operation.
_UNNOTICED = 0.02
_UNNOTICED_PER_OPERATION = 0.0004
_MOST = 0.5
_MOST_PER_OPERATION = 0.001

_TOLERANCES = {"float64": 1e-9, "complex128": 1e-9, "float32": 1e-4, "complex64": 1e-4}
_NARROW_TOLERANCE = 3e-2
_PRODUCTS = {
    "addmm", "baddbmm", "bmm", "einsum", "experts", "gru", "linear", "lstm", "matmul", "mm",
    "scaled_dot_product_attention",
}  # fmt: skip

_REPAIR = (
    "Write that step another way. It must not depend on whether it is traced, on the strides of the "
    "batch, or on having been called before."
)


class _Difference(NamedTuple):
    """An array that differs between the two runs, and by what fraction of its norm."""

    label: str
    relative: float


def compare(
    recordings: Sequence[RecordedCall], batch: Batch, trace: Callable[[Tree], object]
) -> None:
    """Refuses a recorded call that gives other numbers than its function.

    `recordings` are of the whole `batch`, and `trace` records the model for some of its rows.
    """
    experts = set[object]()
    is_on_meta = any(weight.is_meta for each in recordings for weight in each.step.parameters())
    for position, recording in enumerate(recordings):
        if not recording.weights:  # an expert is recorded for several sizes, in every layer
            outline = tuple(each.source for each in recording.operations)
            if outline in experts or is_on_meta:
                continue
            experts.add(outline)

        def record_again(rows: Tree, position: int = position) -> RecordedCall | None:
            with keeping_recordings() as again:
                trace(rows)
            return again[position] if position < len(again) else None

        _compare(recording, batch, record_again)


def _compare(
    recording: RecordedCall, batch: Batch, record_again: Callable[[Tree], RecordedCall | None]
) -> None:
    """Compares one recorded call with its function, on as few rows as keeps that cheap."""
    count = len(recording.operations)
    unnoticed = max(_UNNOTICED, _UNNOTICED_PER_OPERATION * count)
    most = max(_MOST, _MOST_PER_OPERATION * count)
    rows = _rows(recording, batch)
    if _seconds(recording, 1 / max(rows, 1)) > most:  # before any weights are made up for it
        return
    whole = _trial(recording, batch.tree)
    if whole is None:
        return
    whole_seconds = _seconds(recording, 1)
    if rows > 1 and whole_seconds > unnoticed:
        sizes = (1, 2, 4) if _seconds(recording, 2 / rows) > unnoticed else (2, 4)
        for few in (n for n in sizes if n < rows and _seconds(recording, n / rows) <= most):
            piece = batch.select(slice(few))
            small = _trial(recording, piece, Resizing(rows, few))
            wanted = _attempt(small.of_code) if small else None
            if small is None or wanted is None:
                continue  # the loss needs more rows
            if _agrees_when_resized(small, wanted):
                return
            if whole_seconds <= _MOST_PER_OPERATION * count:  # less than an export takes
                break
            try:
                again = record_again(piece)
            except PiperError:
                continue
            if again and (trial := _trial(again, piece)):
                _judge(trial)
            return
    if whole_seconds <= most:
        _judge(whole)


def _agrees_when_resized(trial: Trial, wanted: Outcome) -> bool:
    """Whether some guess at the recording for fewer rows gives what the function does."""
    assert trial.resizing
    tolerance = _tolerance(trial.recording)
    for guess in trial.resizing.guesses(trial.recording.needed):
        got = _attempt(replace(trial, resizing=guess).of_recording)
        if got is not None and _difference(got, wanted, tolerance) is None:
            return True
    return False


def _judge(trial: Trial) -> None:
    """Runs both sides of a trial, and refuses a difference that rounding does not explain."""
    try:
        got = trial.of_recording()
    except (MemoryError, torch.OutOfMemoryError):
        return
    except Exception as error:
        _report_failure(trial, error)
        return
    wanted = _attempt(trial.of_code)
    if wanted is None:
        return
    tolerance = _tolerance(trial.recording)
    difference = _difference(got, wanted, tolerance)
    if difference is None:
        return
    if _difference(_attempt(trial.of_code) or {}, wanted, tolerance):
        warn(
            f"The loss function gives another value for {difference.label} at each call, for a reason "
            "that the trace does not hold, such as a counter or a clock. Every step will use the "
            "value that was traced. Pass what changes in the batch, as a 0-d array."
        )
        return
    # Some functions magnify rounding, as a choice among nearly equal scores does.
    rounding = 2**-7 if tolerance == _NARROW_TOLERANCE else tolerance / 100
    nudged = _attempt(trial.nudged(rounding).of_code)
    difference = _difference(got, wanted, tolerance, nudged)
    if difference is None:
        return
    raise CaptureError(
        f"The trace is not the program: {difference.label} differs from that of the function itself "
        f"by {difference.relative:.2g} of its size. {first_difference(trial, difference.label, tolerance)}"
        f"\n{_REPAIR}"
    )


def _report_failure(trial: Trial, of_recording: Exception) -> None:
    """Explains a recording that fails to run, by whether the function itself runs.

    If both fail, only a wrong type is refused, which tracing does not always check. Any other failure may
    be due to the placeholders in an example batch.
    """
    try:
        trial.of_code()
    except Exception as error:
        message = str(error).strip().split("\n")[0]
        if re.search("dtype|scalar type", message):
            source = line_of(list(traceback.walk_tb(error.__traceback__))[::-1])
            raise CaptureError(
                f"The loss fails on this batch at {source or 'an unknown line'}, also without Piper: "
                f"{message}\nConvert the batch or the model, so that loss(model, batch) runs."
            ) from error
    else:
        raise CaptureError(
            "The trace is not the program: the function runs on this batch, but its trace fails with "
            f"{type(of_recording).__name__}: {of_recording}\n{_REPAIR}"
        ) from of_recording


def _attempt(run: Callable[[], Outcome]) -> Outcome | None:
    """The outcome of a run, or None if it fails or has no values to compare."""
    try:
        outcome = run()
    except Exception:
        return None
    has_values = all(type(each) is torch.Tensor and not each.is_meta for each in outcome.values())
    return outcome if has_values else None  # a cache may still hold a tensor of the export


def _difference(
    got: Outcome, wanted: Outcome, tolerance: float, nudged: Outcome | None = None
) -> _Difference | None:
    """The first array that differs by more than rounding explains."""
    norms = {label: _norm(each) for label, each in wanted.items()}
    gradients = [n for label, n in norms.items() if label.startswith(GRADIENT) and math.isfinite(n)]
    for label in (label for label in wanted if label in got and math.isfinite(norms[label])):
        # What is 0 in theory, as the gradient of a bias before a norm, is all rounding.
        floor = max(*gradients, 0.01) / 100 if label.startswith(GRADIENT) else 0.01
        scale, error = max(norms[label], floor), _distance(got[label], wanted[label])
        allowed = tolerance * scale
        if nudged and label in nudged:
            allowed += 4 * _distance(nudged[label], wanted[label])
        if error > allowed:
            return _Difference(label, error / (norms[label] or scale))
    return None


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    is_wide = tensor.itemsize >= 4 and (tensor.is_floating_point() or tensor.is_complex())
    return tensor.detach() if is_wide else tensor.detach().double()


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(_wide(tensor)))


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    if first.shape != second.shape:
        return math.inf
    distance = _norm(_wide(first) - _wide(second).to(first.device))
    return math.inf if math.isnan(distance) else distance


def _tolerance(recording: RecordedCall) -> float:
    arrays = (recording.tape.values[v] for each in recording.operations for v in each.outputs)
    types = {array.dtype for array in arrays if is_float(array)}
    return max((_TOLERANCES.get(name, _NARROW_TOLERANCE) for name in types), default=1e-9)


def _trial(recording: RecordedCall, batch: Tree, resizing: Resizing | None = None) -> Trial | None:
    """The values on which to run both sides, or None if the model or the batch has none.

    What is not of the batch is made up.
    """
    tape, generator = recording.tape, torch.Generator().manual_seed(0)
    weights = {name: tensor_at(recording.step.model, name) for name in recording.weights}
    if any(each.is_meta for each in (*weights.values(), *batch.leaves)):
        return None

    def given(value: int) -> torch.Tensor:
        if value in tape.meta.batch_leaves:
            leaf: torch.Tensor = batch.leaves[tape.meta.batch_leaves[value]]
            return leaf
        array = tape.values[value]
        shape = list(array.shape)
        if resizing and shape[:1] == [resizing.recorded_rows]:
            shape[0] = resizing.rows
        if not is_float(array):
            return torch.ones(shape, dtype=dtype_of(array), device="cpu")
        made = torch.randn(shape, generator=generator, device="cpu")
        return made.to(dtype_of(array)).requires_grad_()

    leaves = (leaf for tree in recording.step.trees for leaf in tree.leaves)
    device = next((each.device for each in (*weights.values(), *leaves)), torch.device("cpu"))
    with torch.inference_mode(False):
        inputs = list(map(given, recording.inputs))
    # An earlier part of a composed model rarely returns a scalar first. If so, fewer gradients are checked.
    has_loss = bool(recording.results) and tape.values[recording.results[0]].size == 1
    return Trial(recording, inputs, weights, device, has_loss, resizing)


def _rows(recording: RecordedCall, batch: Batch) -> int:
    """How many rows the batch has, or 1 if it cannot be made smaller."""
    lengths = {len(leaf) for leaf, cut in zip(batch.tree.leaves, batch.split, strict=True) if cut}
    return lengths.pop() if len(lengths) == 1 and recording.weights else 1


def _seconds(recording: RecordedCall, share: float) -> float:
    """Roughly how long both runs take on this share of the batch."""
    values, products, elements = recording.tape.values, 0.0, 0
    for operation in recording.operations:
        if operation.rearranges or not operation.outputs:
            continue
        made = values[operation.outputs[0]]
        elements += made.size
        shapes = [values[value].shape for value in operation.inputs]
        if operation.name in _PRODUCTS:
            products += made.size * max(shape[-1] for shape in shapes[:2] if shape)
        elif operation.name.startswith("conv") and len(shapes) > 1:
            products += made.size * math.prod(shapes[1][1:])
    held = sum(values[value].size for value in recording.weights.values())
    return share * (products * 2.5e-10 + elements * 6e-9) + held * 1.2e-8
