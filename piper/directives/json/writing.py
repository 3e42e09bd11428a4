"""Writes a strategy to a file, exactly or not at all."""

import json
import os
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from piper.directives.base import Configured, Directive, chain, flattened
from piper.directives.json.values import Object, as_filter
from piper.errors import StrategyError
from piper.graph import Graph, ir_of
from piper.ir import arguments
from piper.ir.selectors import Selector, _Combined, _Not, _Where, check_selector, where
from piper.passes.ordering import Together, together
from piper.util import io
from piper.util.arguments import positive
from piper.util.limits import MOST_TASKS, listed
from piper.util.source_info import blame, origin_of

Entry = dict[str, Any]
Filter = dict[str, int | str]
_BASIC = ("piper.directives.basic", "piper.directives.json.reading")


def save_strategy(
    strategy: Directive, path: str | os.PathLike[str], graph: Graph | None = None
) -> Path:
    """Writes `place`, `replicate`, `shard`, `split` and `order` in the format of `load_strategy`.

    A schedule is written as the orders that it gives, so it needs the `graph` that the strategy is
    for. What the format cannot say is refused, and the file is then left as it was.
    """
    with blame(origin_of("save_strategy")):
        entries: list[Entry] = []
        for each in flattened([chain(strategy)]):
            before, basic = (
                graph,
                isinstance(each, Configured) and each.function.__module__ in _BASIC,
            )
            with blame(each.origin if isinstance(each, Configured) else None):
                if isinstance(each, Configured) and basic:
                    entries += _entries(each.function.__name__, dict(each.arguments))
                graph = graph and chain(each)(graph)
                entries += [] if basic else _orders(each, before, graph)
        if not entries:
            raise StrategyError("The strategy is empty.")
        entries = [
            entry for entry in _with_devices(entries) if graph is None or _applies(entry, graph)
        ]
        lines = (f"  {json.dumps(entry, ensure_ascii=False)}" for entry in entries)
        return io.write(path, ("[\n" + ",\n".join(lines) + "\n]\n").encode())


def _unsayable(what: str, repair: str = "Keep this strategy as Python.") -> StrategyError:
    return StrategyError(f"The format has no way to say {what}.\n{repair}")


def _entries(name: str, given: dict[str, Any]) -> list[Entry]:
    if name == "split":
        count = positive(given["n"], "The number of microbatches")
        tag = given.get("tag", "MB")
        return [{"op": name, "filter": {}, "dim_name": tag, "num_microbatches": count}]
    if name == "order":
        return [_order(given.get("steps", ()))]
    if name == "stages":
        repair = "Apply it to the graph, and save the directives that follow it."
        raise _unsayable("stages, as it takes the tags from the model", repair)
    if name not in ("place", "shard", "shard_on", "replicate", "replicate_on"):
        raise _unsayable(name)

    options = {**given, **given.get("options", {})}
    options = {
        k: v for k, v in options.items() if v is not None and v is not False and k != "options"
    }
    filters = _filters(check_selector(options.pop("sel", None)))
    on = options.pop("on", None)
    zero = options.pop("zero", 0)
    fields: Entry = {
        "devices": None if on is None and name != "place" else list(arguments.mesh(on))
    }
    if name.startswith("replicate"):
        arguments.replication(zero, **options)
    for key in ("stream", "reduce_stream", "gather_stream", "bucket_mb"):
        if key in options:
            fields["bucket_size" if key == "bucket_mb" else key] = options.pop(key)
    if zero == 1 or options:
        raise _unsayable("zero=1" if zero == 1 else "{}={!r}".format(*options.popitem()))
    fields |= dict.fromkeys(("shard_grads", "shard_params")[: max(0, zero - 1)], True)
    return [{"op": name.removesuffix("_on"), "filter": each, **fields} for each in filters]


def _order(steps: Sequence[Selector | Together]) -> Entry:
    groups = (step if isinstance(step, Together) else together(step) for step in steps)
    return {"op": "order", "filters": [list(map(_one_filter, group.members)) for group in groups]}


def _one_filter(member: Selector) -> Filter:
    if len(filters := _filters(member)) != 1:  # several would take turns, as in `together`
        raise _unsayable(
            f"{member!r} as one step of an order", "Give each value a step of its own."
        )
    return filters[0]


def _applies(entry: Entry, graph: Graph) -> bool:
    """One directive may have become several entries, of which some mean nothing to `graph`."""
    if "devices" not in entry:
        return True
    nodes = graph.select(as_filter(Object(list(entry["filter"].items()))) & where(KIND="compute"))
    placed = (list(node.devices) == entry["devices"] for node in nodes)
    return bool(nodes) if entry["op"] == "place" else any(placed)


def _orders(each: Directive, before: Graph | None, after: Graph | None) -> list[Entry]:
    """Those that a directive added, if that is all it did."""
    name = getattr(each, "__name__", None) or repr(each)
    if before is None or after is None:
        raise StrategyError(
            f"What {name} does depends on the graph.\nGive it: save_strategy(strategy, path, graph)."
        )
    orders, replayed = ir_of(after).orders[len(ir_of(before).orders) :], before
    for order in orders:
        replayed = replayed.order(*order.steps)
    again, wanted = ir_of(replayed), ir_of(after)
    if (again.strategy.tasks, again.rewrites) != (wanted.strategy.tasks, wanted.rewrites):
        raise _unsayable(f"what {name} does beside ordering")
    return [_order(order.steps) for order in orders]


def _with_devices(entries: Sequence[Entry]) -> Iterator[Entry]:
    """`replicate` and `shard` name their devices, so one becomes an entry for each `place` it meets."""
    places = [entry for entry in entries if entry["op"] == "place"]
    for entry in entries:
        if entry.get("devices", ()) is not None:
            yield entry
            continue
        met = [(_both(entry["filter"], place["filter"]), place["devices"]) for place in places]
        met = [  # without those that a later place overrides altogether
            (both, on)
            for at, (both, on) in enumerate(met)
            if both is None
            or all(_both(both, later["filter"]) != both for later in places[at + 1 :])
        ]
        lists = {tuple(devices) for both, devices in met if both is not None}
        if not lists:
            raise StrategyError(f"A {entry['op']} names work that no place does.\nPlace it too.")
        if len(lists) == 1:
            met = [(entry["filter"], list(*lists))]
        yield from (entry | {"filter": both, "devices": on} for both, on in met if both is not None)


def _filters(selector: Selector) -> list[Filter]:
    """Filters that between them match what `selector` does."""
    match check_selector(selector):
        case _Where(conditions):
            found: list[Filter] = [{}]
            for tag, given in conditions:
                values = None if given is None else listed(given)
                named = [v for v in values or () if isinstance(v, str) and tag != "PASS"]
                if tag == "KIND" or named:
                    raise _unsayable(f"{selector!r}: a filter has only indices and PASS")
                found = _all(found, [{tag: v} for v in (["*"] if values is None else values)])
            return found
        case _Combined(first, steps):
            found = _filters(first)
            for symbol, operand in steps:
                others = _filters(~operand if symbol == "-" else operand)
                found = found + others if symbol == "|" else _all(found, others)
            return found
        case _Not(_Where([(tag, None)])):
            return [{tag: "-"}]
    raise _unsayable(f"{selector!r}: a filter can exclude only a whole tag")


def _all(left: Sequence[Filter], right: Sequence[Filter]) -> list[Filter]:
    if len(left) * len(right) > MOST_TASKS:
        raise _unsayable(f"a selector in fewer than {MOST_TASKS:,} entries")
    return [both for pair in product(left, right) if (both := _both(*pair)) is not None]


def _both(left: Filter, right: Filter) -> Filter | None:
    """What matches both, or None if nothing can."""
    both = dict(left)
    for tag, value in right.items():
        pair = {both.get(tag, value), value}
        if len(pair) > 1 and "-" not in pair:
            pair -= {"*"}
        if tag == "PASS" and pair in ({"B", "BI"}, {"B", "BW"}):
            pair -= {"B"}
        if len(pair) > 1:
            return None
        both[tag] = pair.pop()
    return both
