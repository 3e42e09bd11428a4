"""Events and results as pandas frames."""

import dataclasses
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from piper.errors import PiperError
from piper.ir.nodes import Node
from piper.timelines.comparison import Comparison, has_same_nodes, is_foreign
from piper.timelines.timeline import Event, Timeline, data_of
from piper.util.limits import listed
from piper.util.printing import brief
from piper.viz.labelled import flattened, numbered
from piper.viz.wording import waiting

Record = dict[str, Any]


def to_pandas(things: Any) -> Any:
    """Returns a pandas `DataFrame`, with a column for each tag. Times are seconds, and sizes bytes.

    Args:
        things: A timeline gives a row for each event, and a comparison of one plan the same with
            `predicted`, `actual` and `error`. A dict or list of timelines, or a comparison of two
            plans, gives a row of figures for each timeline. Any other sequence gives a row for each
            item: a selection, `timeline.findings`, `timeline.kernels`, or a list of `StepResult`s.

    Example:
        >>> import piper
        >>> plan = piper.compile(piper.synthetic(2), piper.recipe(pp=2, over="LAYER"))
        >>> frame = piper.viz.to_pandas(piper.simulate(plan, piper.costs.Fixed(1, 1, 1)))
        >>> frame[frame.KIND == "compute"].groupby("PASS").duration.sum().to_dict()
        {'B': 4.0, 'F': 2.0}
    """
    try:
        import pandas
    except ImportError:
        raise PiperError(
            "to_pandas needs pandas.\nInstall it, or Piper's extra 'notebooks'."
        ) from None
    if isinstance(things, Timeline):
        return _frame(pandas, map(_record, things.events))
    if isinstance(things, Comparison) and things.names and not has_same_nodes(things):
        return to_pandas([things])
    if isinstance(things, Comparison):
        return _frame(pandas, _compared(things))
    if isinstance(things, str) or not isinstance(things, Iterable):
        raise PiperError(
            f"to_pandas takes a timeline, a comparison or a sequence, not {brief(things)}."
        )
    items: Any = things
    if not isinstance(things, Mapping):
        is_lazy = isinstance(things, Iterator | range)
        items = listed(things, PiperError) if is_lazy else list(things)
    if isinstance(items, Mapping) or any(isinstance(each, Timeline | Comparison) for each in items):
        shown = numbered(flattened(items))
        frame = pandas.DataFrame([_figures(e.timeline) for e in shown], [e.label for e in shown])
        prefixes = ("waiting", "held", "overhead", "exposed", "hidden")
        times = [name for name in frame if name.startswith(prefixes)]
        return frame.fillna(dict.fromkeys(times, 0.0))
    return _frame(pandas, map(_record, items))


def _frame(pandas: Any, records: Iterable[Record]) -> Any:
    """Makes a frame in which whole numbers stay so, though some rows lack them, as with tags."""
    rows = list(records)
    frame = pandas.DataFrame(rows)
    for name in frame.columns[frame.isna().any()]:
        if all(type(row.get(name, 0)) is int for row in rows):
            frame[name] = pandas.array([row.get(name) for row in rows], dtype="Int64")
    return frame


def _figures(timeline: Timeline) -> Record:
    record: Record = {"devices": len(timeline.devices), "step_time": timeline.step_time}
    record |= {"bubble": timeline.bubble, "span_bubble": timeline.span_bubble, "mfu": timeline.mfu}
    record["peak_memory"] = max(timeline.peak_memory.values(), default=None)
    record |= {"memory_left": timeline.memory_left, "tokens_per_second": timeline.tokens_per_second}
    record |= {waiting(cause): seconds for cause, seconds in timeline.idle.items()}
    return record | data_of(timeline).overlap({*timeline.communication})._asdict()


def _compared(comparison: Comparison) -> Iterator[Record]:
    if is_foreign(comparison):
        raise PiperError("Another program's trace has no nodes to match.\nConvert each timeline.")
    predicted = {(each.device, each.node): each.duration for each in comparison.predicted.events}
    for event in comparison.actual.events:
        guess, actual = predicted[event.device, event.node], event.duration
        error = guess / actual - 1 if actual else None
        yield _record(event, predicted=guess, actual=actual, error=error)


def _record(item: Any, **more: Any) -> Record:
    """Returns the row for one item: its fields, then its tags and the leaves of its `aux`."""
    if isinstance(item, Event):
        names = ["name", "node", "device", "stream", "start", "end", "duration"]
        names += ["waited", "held", "held_behind"]
    elif isinstance(item, Node):
        names = ["id", "name", "devices", "stream", "nbytes", "source"]
    elif dataclasses.is_dataclass(item):
        names = [field.name for field in dataclasses.fields(item)]
    elif getattr(item, "_fields", ()):
        names = list(item._fields)
    else:
        raise PiperError(f"to_pandas cannot make a row of {type(item).__name__}.")
    record = {name: getattr(item, name) for name in names} | more
    timeline = record.pop("timeline", None)
    if isinstance(timeline, Timeline):
        record["step_time"] = timeline.step_time
    aux = record.pop("aux", None)
    extra = {
        **getattr(item, "tags", {}),
        **dict(_metrics(aux, "" if isinstance(aux, Mapping) else "aux")),
    }
    return record | {f"{name}_" if name in record else name: value for name, value in extra.items()}


def _metrics(aux: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yields the leaves of `aux` under their dotted paths."""
    if isinstance(aux, Mapping | list | tuple):
        for key, value in aux.items() if isinstance(aux, Mapping) else enumerate(aux):
            yield from _metrics(value, f"{path}.{key}" if path else str(key))
    elif aux is not None:
        is_scalar = not isinstance(aux, numbers.Number) and getattr(aux, "ndim", None) == 0
        yield path, aux.item() if is_scalar else aux
