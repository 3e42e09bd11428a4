"""Answers Python's questions about traced tensors, which have no values.

| The condition | Is |
|---|---|
| Is the same for any draw, as `torch.rand([]) < 0` | Answered |
| Belongs to an assertion | Taken to hold, and recorded as a check |
| Only decides whether something is logged | Left out |
| Asks whether some numbers are not finite | Answered for finite ones, and recorded as a check |
| Asks whether `x[mask]` is empty | Answered with no, and recorded as a check |
| Skips a layer at random | Traced as `layer_drop` says |
| Any other | Refused |
"""

import inspect
import itertools
import linecache
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from piper.frontends.pytorch.capture import assumptions, export_internals
from piper.frontends.pytorch.capture.branches import guard_at
from piper.frontends.pytorch.capture.layer_drop import LayerDrop, random_branch
from piper.frontends.pytorch.capture.unsupported import is_torch_file, place_of
from piper.frontends.util import torch_internals
from piper.frontends.util.data_checks import GuardKind
from piper.frontends.util.source_lines import is_model_file

_PLUMBING = ("__contains__", "__torch_function__", "handle_torch_function")


@contextmanager
def answering_conditions() -> Iterator[None]:
    """Goes around an export."""
    with (
        export_internals.replacing_truth(_truth),
        export_internals.replacing_checks(_checked),
        export_internals.noting_sizes(),
        export_internals.assuming_many_entries(_is_within_torch),
    ):
        yield


def equal(input: torch.Tensor, other: torch.Tensor) -> bool:
    """Stands for `torch.equal`, whose answer export would need."""
    return input.shape == other.shape and bool((input == other).all())


def allclose(*args: Any, **kwargs: Any) -> bool:
    """Stands for `torch.allclose`."""
    return bool(torch.isclose(*args, **kwargs).all())


def _truth(original: Callable[[Any], bool], asked: torch.Tensor | torch.SymBool) -> bool:
    try:
        return original(asked)
    except RuntimeError as error:
        answer = _answer(asked) if export_internals.is_unknown_value(error) else None
        if answer is None:
            raise
        return answer


def _answer(asked: torch.Tensor | torch.SymBool) -> bool | None:
    condition = _as_tensor(asked)
    node, frame = export_internals.node_of(condition), next(_frames())
    if node is None:
        return None
    draw = assumptions.as_draw(node)
    if draw and not 0 < draw.bound < 1:
        return draw.if_below == (draw.bound >= 1)
    if guard := guard_at(frame):
        _record(condition, guard.answer, "assertion" if guard.is_assertion else "log")
        return guard.answer
    if (answer := assumptions.if_all_finite(node)) is not None:
        _record(condition, answer, "finite")
        return answer
    if isinstance(asked, torch.SymBool):
        if (answer := export_internals.if_any_entries(asked)) is not None:
            _record(condition, answer, "empty")
            return answer
    if draw or assumptions.is_drawn(node):
        place, layer_drop = place_of([(f, f.f_lineno) for f in _frames()]), LayerDrop.current()
        if not draw or not layer_drop:
            raise random_branch(place, layer_drop.model if layer_drop else None)
        return layer_drop.answer(draw, place)
    return None


def _checked(original: Callable[..., None], error: type, condition: Any, message: Any) -> None:
    """Records a `torch._check` on data. Export also learns from it what sizes can be."""
    if isinstance(condition, torch.SymBool) and not _is_torchs_own_check():
        _record(_as_tensor(condition), True, "assertion")
    original(error, condition, message)


def _is_within_torch() -> bool:
    """Whether one of torch's functions is asking. Its shortcuts for no entries change no result."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
    inner = itertools.takewhile(lambda code: not is_model_file(code.co_filename), codes)
    return any(code.co_name in _PLUMBING for code in inner)


def _is_torchs_own_check() -> bool:
    """Whether torch calls it on its operands' sizes, and not the model through one of its public forms."""
    callers = (frame for frame in _frames() if not frame.f_code.co_name.startswith("_check"))
    return is_torch_file(next(callers).f_code.co_filename)


def _as_tensor(condition: torch.Tensor | torch.SymBool) -> torch.Tensor:
    if isinstance(condition, torch.Tensor):
        return condition
    return torch.scalar_tensor(condition, dtype=torch.bool)  # type: ignore[arg-type]


def _frames() -> Iterator[FrameType]:
    """The stack from the inside out, without what only passes the question on."""
    own = (__file__, export_internals.__file__)
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_filename not in own and frame.f_code.co_name not in _PLUMBING:
            yield frame


def _record(condition: torch.Tensor, answer: bool, kind: GuardKind) -> None:
    """Writes into the export that `condition` is taken to be `answer`."""
    holds = condition.bool() if answer else condition.logical_not()
    with torch_internals.annotated(check=kind):
        export_internals.ASSERTION.msg(holds, _statement())


def _statement() -> str:
    """The model's own words for what is under way, if its source is at hand."""
    frames = (frame for frame in _frames() if is_model_file(frame.f_code.co_filename))
    frame = next(frames, None)
    span = frame and inspect.getframeinfo(frame, context=0).positions
    if not frame or not span or not span.lineno or not span.end_lineno:
        return ""
    numbers = range(span.lineno, span.end_lineno + 1)
    lines = (linecache.getline(frame.f_code.co_filename, number) for number in numbers)
    return textwrap.shorten(" ".join(lines), 240, placeholder=" ...")
