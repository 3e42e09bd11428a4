"""Decides whether a change to a Python value matters, by tracing again, and refuses one that does."""

import reprlib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from piper.errors import CaptureError, PiperError
from piper.frontends.captured.model import CapturedModel
from piper.frontends.watching.snapshots import TRACING, Change, Watch, Watched
from piper.frontends.watching.walk import ATOMS
from piper.util import printing
from piper.util.source_info import warn

MOST_HARMLESS = 8
"""How often a value that the loss names is traced again to no effect, before it is given up."""

Changes = Sequence[tuple[Watch, list[Change]]]


def refuse_changes(model: CapturedModel) -> None:
    """Raises if the model would no longer be traced as it was at capture."""
    with TRACING:
        changes = _changes(model)
        if changes and not _are_harmless(model, changes):
            raise CaptureError(_refusal([each for _, own in changes for each in own]))
        _warn_of_counters(model)


def is_stale(model: CapturedModel) -> bool:
    """Whether a model that can simply be traced again should be."""
    with TRACING:
        changes = _changes(model)
        if any(each.is_named for _, own in changes for each in own):
            return True
        return bool(changes) and not _are_harmless(model, changes)


def _watches(model: CapturedModel) -> list[Watch]:
    watches = (getattr(named.part, "watch", None) for named in model.parts)
    return [each for each in watches if isinstance(each, Watch)]


def _changes(model: CapturedModel) -> Changes:
    by_watch = ((watch, watch.changes()) for watch in _watches(model))
    return [(watch, changes) for watch, changes in by_watch if changes]


def _traces_alike(model: CapturedModel) -> bool:
    parts = []
    for named in model.parts:
        try:
            part = named.part.as_it_is_now() if isinstance(named.part, Watched) else named.part
        except PiperError:  # the model has lost a weight
            return False
        parts.append(replace(named, part=part))
    return model.traces_alike(parts)


def _warn_of_counters(model: CapturedModel) -> None:
    """Warns once of Python numbers that the loss both changes and computes with."""
    watches = [watch for watch in _watches(model) if watch.counters]
    if not watches:
        return
    labels = [counter.label for each in watches for counter in each.counters]
    with ExitStack() as stack:
        for watch in watches:
            stack.enter_context(watch.advanced())
        is_alike = _traces_alike(model)
    for watch in watches:
        watch.counters = []
    if not is_alike:
        warn(
            f"The loss changes {printing.some(labels)} and computes with it, but Python code runs "
            "only when a shape is traced, not at each step.\n"
            "Pass the number in the batch, as an array, or keep it in a buffer."
        )


def _are_harmless(model: CapturedModel, changes: Changes) -> bool:
    """Whether the changes leave the trace as it was. If so, they are accepted."""
    if not _traces_alike(model):
        return False
    for watch, of_part in changes:
        watch.harmless.update(each.path for each in of_part)
        tiresome = [c for c in of_part if c.is_named and watch.harmless[c.path] >= MOST_HARMLESS]
        watch.ignored.update(each.path for each in of_part if not each.is_named or each in tiresome)
        watch.accept()
        if tiresome:
            warn(
                f"The loss reads {printing.some([each.label for each in tiresome])}, which keeps "
                "changing. So far that has made no difference, and from now on it is not checked: "
                "steps go on as they were captured.\nIf it is meant to matter, pass it in the batch."
            )
    return True


def _refusal(changes: list[Change]) -> str:
    first, *others = sorted(changes, key=lambda change: not change.is_named)
    labels = [each.label for each in others if each.label != first.label]
    also = f", and so has {printing.some(list(dict.fromkeys(labels)))}" if labels else ""
    how = ""
    if isinstance(first.old, ATOMS) and isinstance(first.new, ATOMS):
        how = f", from {reprlib.repr(first.old)} to {reprlib.repr(first.new)}"
    return (
        f"{first.label} has changed since capture{how}{also}. The captured step holds such "
        "values as constants, and would go on with the old.\n"
        "Pass a number or an array that changes in the batch, as an array. Make a teacher part of the "
        "model, with frozen weights. For a rare change, capture again and call run.switch with the new "
        "plan, or put the value back."
    )
