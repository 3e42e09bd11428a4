"""Writes a strategy to a JSON file, exactly or not at all."""

import json
import os
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from piper.directives.base import Configured, Directive, chain, flattened
from piper.directives.data_parallel import replicate
from piper.errors import StrategyError
from piper.graph import Graph, ir_of
from piper.ir.mesh import REPLICA_AXIS, Mesh, device_list
from piper.ir.selectors import Combined, Nodes, Not, Selector, Where, check_selector, where
from piper.passes.ordering import Together, together
from piper.strategy_files.csv_reading import is_csv
from piper.strategy_files.json_values import Object, as_filter
from piper.synthetic_model import synthetic
from piper.util import io
from piper.util.arguments import positive
from piper.util.limits import MOST_TASKS, listed
from piper.util.source_info import blame, origin_of

Entry = dict[str, Any]
Filter = dict[str, int | str]
_LIBRARY = ("piper.directives.", "piper.strategy_files.json_reading")
_EVERYTHING = where()


def save_strategy(
    strategy: Directive, path: str | os.PathLike[str], graph: Graph | None = None
) -> Path:
    """Writes a strategy to a JSON file, which `load_strategy` reads back.

    The format has `split`, `place`, `replicate`, `shard`, `shard_tensor`, `shard_context` and
    `order`. What it cannot say, such as `stages` or `zero=1`, is refused, and the file is then left
    as it was.

    Args:
        strategy: A directive, or a chain of them.
        path: The file to write. Its folder is made if it is missing.
        graph: The graph that the strategy is for. It is needed to write a schedule, which is stored
            as the orders that it gives on this graph.

    Returns:
        The path of the file.

    Example:
        >>> import piper
        >>> strategy = piper.chain(piper.place(piper.where(), on=[0, 1]), piper.split(4))
        >>> print(piper.save_strategy(strategy, "strategy.json").read_text())
        [
          {"op": "place", "filter": {}, "devices": [0, 1]},
          {"op": "split", "filter": {}, "dim_name": "MB", "num_microbatches": 4}
        ]
    """
    with blame(origin_of("save_strategy")):
        if is_csv(str(io.path_of(path))):
            raise StrategyError("Strategies are saved as JSON, not as CSV.\nEnd the name in .json.")
        entries: list[Entry] = []
        for directive in flattened([chain(strategy)]):
            configured = directive if isinstance(directive, Configured) else None
            with blame(configured.origin if configured else None):
                if configured and configured.function.__module__.startswith(_LIBRARY):
                    entries += _entries(configured.function.__name__, dict(configured.arguments))
                    graph = graph and chain(directive)(graph)
                else:
                    before, graph = graph, graph and chain(directive)(graph)
                    entries += _orders(directive, before, graph)
        if not entries:
            raise StrategyError("The strategy is empty.")
        entries = [
            entry for entry in _with_devices(entries) if graph is None or _applies(entry, graph)
        ]
        lines = (f"  {json.dumps(entry, ensure_ascii=False)}" for entry in entries)
        return io.write(path, ("[\n" + ",\n".join(lines) + "\n]\n").encode())


def _inexpressible(what: str, repair: str = "Keep this strategy as Python.") -> StrategyError:
    return StrategyError(f"The format has no way to say {what}.\n{repair}")


def _entries(name: str, given: dict[str, Any]) -> list[Entry]:
    """Returns the entries for the basic directive `name` with the arguments `given`."""
    if name == "split":
        return [_split(**given)]
    if name in ("shard_tensor", "shard_context"):
        return [_partition(name, **given)]
    if name == "placed_on":  # a check, which changes nothing
        return []
    if name == "order":
        return [_order(given.get("steps", ()))]
    if name == "stages":
        repair = "Apply it to the graph, and save the directives that follow it."
        raise _inexpressible("stages, as it takes the tags from the model", repair)
    if name not in ("place", "shard", "shard_on", "replicate", "replicate_on"):
        raise _inexpressible(name)
    return _on_devices(name, given)


def _on_devices(name: str, given: dict[str, Any]) -> list[Entry]:
    """Returns the entries for a `place`, `replicate` or `shard`: one for each of its filters.

    Where the directive names no devices, theirs are None until `_with_devices` fills them in.
    """
    options = {**given, **given.get("options", {})}
    options = {
        k: v for k, v in options.items() if v is not None and v is not False and k != "options"
    }
    filters = _filters(check_selector(options.pop("sel", None)))
    on = options.pop("on", None)
    if isinstance(on, Mesh) and set(on.axes) != {REPLICA_AXIS}:
        raise _inexpressible("a mesh with named axes", "Give a plain list of devices.")
    zero = options.pop("zero", 0)
    fields: Entry = {
        "devices": None if on is None and name != "place" else list(device_list(on, "on"))
    }
    if name.startswith("replicate"):
        replicate(where(), zero, **options)(synthetic(1))  # for its checks of the options
    for key in ("stream", "reduce_stream", "gather_stream", "bucket_mb"):
        if key in options:
            fields["bucket_size" if key == "bucket_mb" else key] = options.pop(key)
    if options.get("islands") == 1:
        del options["islands"]
    if "owners" in options:
        raise _inexpressible("owners, which is a function")
    if zero == 1:
        raise _inexpressible("zero=1")
    if options:
        key, value = options.popitem()
        raise _inexpressible(f"{key}={value!r}")
    if zero >= 2:
        fields["shard_grads"] = True
    if zero >= 3:
        fields["shard_params"] = True
    return [{"op": name.removesuffix("_on"), "filter": each, **fields} for each in filters]


def _split(n: Any = None, tag: str = "MB", sel: Any = _EVERYTHING, axis: Any = 0) -> Entry:
    if isinstance(n, Sequence) and not isinstance(n, str):
        count: Any = [positive(size, "A piece's size") for size in listed(n)]
    else:
        count = positive(n, "The number of microbatches")
    entry = {"op": "split", "filter": _only_filter(sel), "dim_name": tag, "num_microbatches": count}
    return entry | {"axis": positive(axis, "axis")} if axis else entry


def _partition(name: str, sel: Any = None, ways: Any = None, **options: Any) -> Entry:
    if callable(options.get("attention")):
        raise _inexpressible("attention by a rule, which is a function")
    given = {key: value for key, value in options.items() if value not in (None, False)}
    return {"op": name, "filter": _only_filter(sel), "ways": positive(ways, "ways"), **given}


def _only_filter(selector: Any) -> Filter:
    """For work that is divided as a whole, where several entries would mean something else."""
    filters = _filters(check_selector(selector))
    if len(filters) != 1:
        raise _inexpressible(
            f"{selector!r} in one filter", "Select the work by one value of each tag."
        )
    return filters[0]


def _order(steps: Sequence[Selector | Together]) -> Entry:
    groups = (step if isinstance(step, Together) else together(step) for step in steps)
    return {"op": "order", "filters": [list(map(_one_filter, group.members)) for group in groups]}


def _one_filter(member: Selector) -> Filter:
    filters = _filters(member)
    if len(filters) != 1:  # several would alternate, as in `together`
        raise _inexpressible(
            f"{member!r} as one step of an order", "Give each value a step of its own."
        )
    return filters[0]


def _applies(entry: Entry, graph: Graph) -> bool:
    """Whether an entry matches any work of `graph`.

    One directive may have become several entries, of which some do not.
    """
    if "devices" not in entry:
        return True
    nodes = graph.select(as_filter(Object(list(entry["filter"].items()))) & where(KIND="compute"))
    placed = (list(node.devices) == entry["devices"] for node in nodes)
    return bool(nodes) if entry["op"] == "place" else any(placed)


def _orders(directive: Directive, before: Graph | None, after: Graph | None) -> list[Entry]:
    """Returns entries for the orders that a directive added. Refuses one that did more."""
    name = getattr(directive, "__name__", None) or repr(directive)
    if before is None or after is None:
        raise StrategyError(
            f"What {name} does depends on the graph.\nGive it: save_strategy(strategy, path, graph)."
        )
    orders, replayed = ir_of(after).orders[len(ir_of(before).orders) :], before
    for order in orders:
        replayed = replayed.order(*order.steps)
    again, wanted = ir_of(replayed), ir_of(after)
    if (again.strategy.instances, again.rewrites) != (wanted.strategy.instances, wanted.rewrites):
        raise _inexpressible(f"what {name} does beside ordering")
    return [_order(order.steps) for order in orders]


def _with_devices(entries: Sequence[Entry]) -> Iterator[Entry]:
    """Fills in the devices of `replicate` and `shard` entries, which the format demands.

    Such an entry becomes one for each `place` that it meets, unless all have the same devices.
    """
    places = [entry for entry in entries if entry["op"] == "place"]
    for entry in entries:
        if entry.get("devices", ()) is not None:
            yield entry
            continue
        met: list[tuple[Filter, list[int]]] = []
        for position, place in enumerate(places):
            overlap = _intersection(entry["filter"], place["filter"])
            if overlap is None:
                continue
            later = places[position + 1 :]
            is_overridden = any(_intersection(overlap, each["filter"]) == overlap for each in later)
            if not is_overridden:
                met.append((overlap, place["devices"]))
        if not met:
            raise StrategyError(f"A {entry['op']} names work that no place does.\nPlace it too.")
        _, first_devices = met[0]
        if all(devices == first_devices for _, devices in met):
            met = [(entry["filter"], first_devices)]
        yield from (entry | {"filter": overlap, "devices": devices} for overlap, devices in met)


def _filters(selector: Selector) -> list[Filter]:
    """Returns filters that between them match what `selector` does."""
    match check_selector(selector):
        case Where(conditions):
            filters: list[Filter] = [{}]
            for tag, given in conditions:
                values = None if given is None else listed(given)
                named = [v for v in values or () if isinstance(v, str) and tag != "PASS"]
                if tag == "KIND" or named:
                    raise _inexpressible(f"{selector!r}: a filter has only indices and PASS")
                filters = _intersections(
                    filters, [{tag: v} for v in (["*"] if values is None else values)]
                )
            return filters
        case Combined(first, steps):
            filters = _filters(first)
            for symbol, operand in steps:
                others = _filters(~operand if symbol == "-" else operand)
                filters = filters + others if symbol == "|" else _intersections(filters, others)
            return filters
        case Not(Where([(tag, None)])):
            return [{tag: "-"}]
        case Nodes():
            raise _inexpressible(f"the nodes {selector!r}", "Select them by their tags.")
    raise _inexpressible(f"{selector!r}: a filter can exclude only a whole tag")


def _intersections(left: Sequence[Filter], right: Sequence[Filter]) -> list[Filter]:
    if len(left) * len(right) > MOST_TASKS:
        raise _inexpressible(f"a selector in fewer than {MOST_TASKS:,} entries")
    overlaps = (_intersection(*pair) for pair in product(left, right))
    return [overlap for overlap in overlaps if overlap is not None]


def _intersection(left: Filter, right: Filter) -> Filter | None:
    """Returns the filter for what matches both, or None if nothing can."""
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
