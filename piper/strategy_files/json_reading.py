"""Reads a strategy from a JSON file, as people save them, and ignores nothing in it."""

import difflib
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from piper.directives.base import Directive, chain, directive
from piper.directives.basic import order, place, split
from piper.directives.context_parallel import shard_context
from piper.directives.data_parallel import REPLICAS, replicate
from piper.directives.expert_parallel import shard
from piper.directives.tensor_parallel import shard_tensor
from piper.errors import PiperError, StrategyError
from piper.graph import Graph
from piper.ir.selectors import Selector, where
from piper.ir.tags import check_tag
from piper.ir.types import Shard
from piper.strategy_files import json_values as values
from piper.util import io, printing
from piper.util.limits import check_printable
from piper.util.source_info import blame

KEYS = {
    "split": (("dim_name", "num_microbatches"), ("filter", "axis")),
    "place": (("filter", "devices"), ("stream",)),
    "replicate": (
        ("filter", "devices"),
        ("reduce_stream", "gather_stream", "bucket_size", "shard_grads", "shard_params"),
    ),
    "shard": (("filter", "devices"), ("stream",)),
    "shard_tensor": (
        ("filter",),
        ("devices", "ways", "stream", "columns", "rows", "sequence_parallel"),
    ),
    "shard_context": (("filter",), ("devices", "ways", "stream", "attention")),
    "order": (("filters",), ()),
}
"""Each operation's required and optional keys."""

_PHASES = {"split": 0, "place": 1, "order": 3}
"""The phase of all other operations is 2."""


def load(path: str) -> Directive:
    """Returns the entries of a JSON file as a chain. As in the authors' compiler, they go by phase."""
    with blame(path):
        entries = _parse(Path(path))
    by_phase: list[tuple[int, Directive]] = []
    for number, given in enumerate(entries, 1):
        with blame(f"{path}, entry {number}"):
            entry = _Entry(given)
            by_phase.append((_PHASES.get(entry.op, 2), entry.to_directive()))
    by_phase.sort(key=lambda pair: pair[0])
    return chain(*(each for _, each in by_phase))


@directive
def replicate_on(graph: Graph, /, sel: Selector, on: list[int], **options: Any) -> Graph:
    """`replicate` as the format has it, which repeats the devices that the work was placed on."""
    replicated = replicate(sel, **options)(graph)
    _check_placed(graph, sel, on, "replicates")
    return replicated


@directive
def shard_on(graph: Graph, sel: Selector, on: list[int], stream: str | None = None) -> Graph:
    """`shard` as the format has it, which repeats the devices that the work was placed on.

    Those divide the batch for all of the work, as a file has no `replicate` for a list of experts.
    """
    sharded = shard(sel, stream=stream)(graph).lay_out(sel, "batch", used={REPLICAS: Shard(0)})
    _check_placed(graph, sel, on, "shards")
    return sharded


@directive
def placed_on(graph: Graph, sel: Selector, on: list[int]) -> Graph:
    """The check of an entry that repeats the devices that its work was placed on."""
    _check_placed(graph, sel, on, "shards")
    return graph


def _check_placed(graph: Graph, sel: Selector, on: list[int], verb: str) -> None:
    placements = dict.fromkeys(node.devices for node in graph.select(sel & where(KIND="compute")))
    if sorted(on) not in map(sorted, placements):
        raise StrategyError(
            f"This {verb} on {on}, but {sel!r} is on {printing.some(list(map(list, placements)))}.\n"
            'Give the work a "place" entry with the same devices.'
        )


def _parse(path: Path) -> list[Any]:
    try:
        data = io.read(path)
    except PiperError as error:
        raise StrategyError(str(error)) from None
    try:
        if not data.strip(b" \t\r\n\xef\xbb\xbf"):
            raise StrategyError("The file is empty.\nA strategy is a JSON array of entries.")
        # Given bytes, it tells UTF-8, -16 and -32 apart.
        entries = json.loads(data, object_pairs_hook=values.Object)
    except json.JSONDecodeError as error:
        raise StrategyError(
            f"This is not JSON. At line {error.lineno}, column {error.colno}: {error.msg}.\n"
            "JSON has double quotes, no comments, and no comma before a closing bracket. "
            "The name of a schedule of torch's must end in .csv."
        ) from None
    except UnicodeDecodeError as error:
        raise StrategyError(
            f"This is not UTF-8 text, at byte {error.start}.\nSave it as UTF-8."
        ) from None
    except (ValueError, RecursionError) as error:
        raise StrategyError(f"This JSON cannot be read: {error}.") from None
    check_printable(entries)
    if not isinstance(entries, list) or not entries:
        raise StrategyError(
            f"A strategy is an array of one or more entries, not {values.shown(entries)}.\n"
            'For example: [{"op": "place", "filter": {}, "devices": [0]}]'
        )
    return entries


def _choices(wrong: str, known: Collection[str]) -> str:
    alike = difflib.get_close_matches(wrong.strip().lower(), known, n=1)
    return f'Did you mean "{alike[0]}"?' if alike else f"Choose among {', '.join(known)}."


class _Entry:
    """One entry of the file, with its keys checked. Each operation has a method that makes its
    directive."""

    def __init__(self, given: Any) -> None:
        self.fields = fields = dict(values.as_object(given, "An entry"))
        if "op" not in fields:
            raise StrategyError(f'"op" is missing.\nChoose among {", ".join(KEYS)}.')
        op = fields.pop("op")
        self.op = op.strip().lower() if isinstance(op, str) else ""
        if self.op not in KEYS:
            raise StrategyError(f'There is no "op" {values.shown(op)}.\n{_choices(self.op, KEYS)}')
        required, optional = KEYS[self.op]
        known = (*required, *optional)
        if "device" in fields and "devices" in known:
            if "devices" in fields:
                raise StrategyError('"device" and "devices" are the same key.\nGive one of them.')
            fields["devices"] = fields.pop("device")
        for key in fields:
            if key not in known:
                raise StrategyError(
                    f"{self.op} has no key {values.shown(key)}.\n{_choices(key, known)}"
                )
        for key in required:
            if key not in fields:
                raise StrategyError(f'{self.op} needs the key "{key}".')

    def read(self, key: str, convert: Callable[[Any], Any]) -> Any:
        """Returns the converted value of `key`, or None if it is optional, and absent or null."""
        _, optional = KEYS[self.op]
        if key in optional and self.fields.get(key) is None:
            return None
        with values.within(f'"{key}"'):
            return convert(self.fields[key])

    def options(self, **converters: Callable[[Any], Any]) -> dict[str, Any]:
        """Returns the converted values of those optional keys that are given."""
        read = {key: self.read(key, convert) for key, convert in converters.items()}
        return {key: value for key, value in read.items() if value is not None}

    def to_directive(self) -> Directive:
        makers = {
            "split": self.split,
            "place": self.place,
            "replicate": self.replicate,
            "shard": self.shard,
            "shard_tensor": self.shard_tensor,
            "shard_context": self.shard_context,
            "order": self.order,
        }
        return makers[self.op]()

    def split(self) -> Directive:
        count = self.read("num_microbatches", values.as_counts)
        tag = self.read("dim_name", values.as_text)
        check_tag(tag, StrategyError)
        options = self.options(axis=values.as_number)
        if (sel := self.read("filter", values.as_filter)) not in (None, where()):
            options["sel"] = sel
        return split(count, tag=tag, **options)

    def place(self) -> Directive:
        sel, on = self.read("filter", values.as_filter), self.read("devices", values.as_devices)
        return place(sel, on=on, **self.options(stream=values.as_stream))

    def shard(self) -> Directive:
        sel, on = self.read("filter", values.as_filter), self.read("devices", values.as_devices)
        return shard_on(sel, on=on, **self.options(stream=values.as_stream))

    def shard_tensor(self) -> Directive:
        patterns = {"columns": values.as_patterns, "rows": values.as_patterns}
        return self._partition(shard_tensor, sequence_parallel=values.as_flag, **patterns)

    def shard_context(self) -> Directive:
        return self._partition(shard_context, attention=values.as_text)

    def _partition(
        self, make: Callable[..., Directive], **converters: Callable[[Any], Any]
    ) -> Directive:
        """Without "ways", all of the "devices" share the work."""
        sel, on = self.read("filter", values.as_filter), self.read("devices", values.as_devices)
        ways = self.read("ways", values.as_count) or len(on or ())
        if not ways:
            raise StrategyError(f'{self.op} needs the key "ways" or "devices".')
        partition = make(sel, ways, **self.options(stream=values.as_stream, **converters))
        return chain(placed_on(sel, on), partition) if on else partition

    def replicate(self) -> Directive:
        sel, on = self.read("filter", values.as_filter), self.read("devices", values.as_devices)
        gradients = self.read("shard_grads", values.as_flag)
        weights = self.read("shard_params", values.as_flag)
        options = {"zero": 0}
        if weights:
            options["zero"] = 3
        elif gradients:
            options["zero"] = 2
        options |= self.options(
            reduce_stream=values.as_stream,
            gather_stream=values.as_stream,
            bucket_size=values.as_size,
        )
        if "bucket_size" in options:
            options["bucket_mb"] = options.pop("bucket_size")
        if weights and gradients is False:
            raise StrategyError(
                'Sharded weights have sharded gradients.\nSet "shard_grads" to true, or leave it out.'
            )
        if "gather_stream" in options and not options["zero"]:
            raise StrategyError(
                'Nothing is gathered without "shard_grads" or "shard_params".\n'
                'Set one of them, or leave "gather_stream" out.'
            )
        return replicate_on(sel, on=on, **options)

    def order(self) -> Directive:
        return order(*self.read("filters", values.as_groups))
