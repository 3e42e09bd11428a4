"""A plan's state in its workers: how it gets there, and how it is taken out again."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from piper.errors import CheckpointError
from piper.frontends.captured.model import CapturedModel
from piper.frontends.state.shard_spec import OPTIMIZER, ShardMetadata, joined
from piper.frontends.state.state_dict import Reader
from piper.graph import ir_of
from piper.plan import Plan, programs_of
from piper.runtime.checkpoint import generations, loading, locks, manifest, weight_files
from piper.runtime.checkpoint.loading import Progress
from piper.runtime.checkpoint.saving import Encoder, PendingSave, distinct, drafting, storable
from piper.runtime.checkpoint.state_source import StateSource, Value, at_hand, portion_of
from piper.runtime.checkpoint.tensors import StoredArray, writing
from piper.runtime.control.pool import START_UP_SECONDS, Request, WorkerPool
from piper.runtime.driver.worker_spec import allotments, assignment, channels

Wanted = dict[str, list[tuple[int, ShardMetadata]]]
"""By key: each device that needs some of the array, and what."""


class StateTransfer:
    def __init__(self, plan: Plan, workers: WorkerPool) -> None:
        """Only works out what each of this process's workers is to hold."""
        model = ir_of(plan.graph).model
        assert isinstance(model, CapturedModel)
        self.plan, self.model, self.workers = plan, model, workers
        self._allotments = allotments(plan, model, workers.own)
        self.witnesses = ir_of(plan.graph).dag.flow.witnesses[0]
        """Devices that own every weight once between them."""
        self.host: dict[str, torch.Tensor] = {}
        """The weights that this process computes with."""
        self._on_host = defaultdict(list)
        for name in model.on_host:
            self._on_host[model.portions[name].key].append(name)

    def _wanted_weights(self) -> Wanted:
        found: Wanted = defaultdict(list)
        for device, allotment in self._allotments.items():
            _want(found, device, allotment.bare.portions.values())
        return found

    def wanted(self, stock: StateSource) -> Wanted:
        found = self._wanted_weights()
        states = [stock.optimizer(named.prefix) for named in self.model.parts]
        for device, allotment in self._allotments.items():
            for named, holding, state in zip(
                self.model.parts, allotment.by_part, states, strict=True
            ):
                own = named.part.keeper.state_portions(holding, state)
                _want(found, device, (each.under(OPTIMIZER + named.prefix) for each in own))
        return found

    def check_fit(self, stock: StateSource, progress: Progress, what: str) -> None:
        """Refuses a stock that it cannot be filled from. `what` names that."""

        def check() -> None:
            loading.check_fit(self.model, stock, progress, what)
            self.wanted(stock)

        self.workers.together("the check of the state", check)

    def fill(self, stock: StateSource) -> None:
        """Replaces whatever the workers hold. A few arrays at a time pass through this process."""
        plan, workers, wanted = self.plan, self.workers, self.wanted(stock)
        needed = channels(plan)
        # NCCL allocates outside torch's cache, so the old plan's memory goes before new groups come.
        workers.ask(dict.fromkeys(workers.devices, ("vacate", (needed,))), START_UP_SECONDS)
        workers.connect(needed)
        requests: dict[int, Request] = {}
        for program in programs_of(plan):
            for device in set(program.devices).intersection(workers.own):
                given = (self._allotments[device].holdings, stock.notes, assignment(plan, program))
                requests[device] = ("settle", given)
        workers.tell(requests, START_UP_SECONDS)
        for keys in stock.groups(key for key in stock.arrays if key not in stock.zeros):
            self._send(keys, stock.take(keys), wanted)
        workers.together("the start of the run", lambda: None, START_UP_SECONDS)

    def put(self, keys: Sequence[str], read: Reader, rank: int, call: str) -> None:
        """Replaces these weights and nothing else, with what `read` gives on that rank."""
        workers, wanted = self.workers, self._wanted_weights()

        def take(keys: Sequence[str]) -> Mapping[str, Value]:
            def own() -> dict[str, torch.Tensor]:
                return {key: read(key) for key in keys} if workers.ranks.rank == rank else {}

            return at_hand(workers.together(call, own, START_UP_SECONDS)[rank])

        stock = StateSource(
            {each.key: each.whole for each in self.model.portions.values()}, take, {}
        )
        try:
            for group in stock.groups(keys):
                self._send(group, take(group), wanted)
        except BaseException as error:  # replicas may be left with different weights
            workers.close(error)
            raise

    def _send(self, keys: Sequence[str], values: Mapping[str, Value], wanted: Wanted) -> None:
        parcels = defaultdict(list)
        for key in keys:
            value = values[key]
            value = value if isinstance(value, StoredArray) else functools.cache(value)
            for device, portion in wanted.get(key, ()):
                sent = value if isinstance(value, StoredArray) else portion_of(value, portion)
                parcels[device].append((portion, sent))
            for name in self._on_host[key]:
                self.host[name] = portion_of(value, self.model.portions[name]).clone()
        self.workers.tell({d: ("put", (own,)) for d, own in parcels.items()}, START_UP_SECONDS)

    def descriptions(self) -> dict[str, Any]:
        return {named.prefix: named.part.keeper.describe() for named in self.model.parts}

    def _state_on_host(self) -> dict[ShardMetadata, torch.Tensor]:
        return {self.model.portions[name]: self.host[name] for name in self.model.state_names}

    @contextmanager
    def stock(self, call: str, optimizer: bool, everywhere: bool = True) -> Iterator[StateSource]:
        """The present state. It stays to be had inside the block, even if the workers are filled anew.

        Without `everywhere`, only rank 0 gets its values.
        """
        workers, state = self.workers, self._state_on_host()
        workers.together(call, lambda: None)
        try:
            shelves = workers.ask(dict.fromkeys(self.witnesses, ("shelve", (optimizer,))))
            arrays = {each.key: each.whole for each in self.model.portions.values()}
            notes: dict[str, dict[str, Any]] = {named.prefix: {} for named in self.model.parts}
            for device in self.witnesses:
                arrays |= {portion.key: portion.whole for portion in shelves[device][0]}
                for prefix, own in shelves[device][1].items():
                    notes[prefix] |= own

            def take(keys: Sequence[str]) -> Mapping[str, Value]:
                requests = dict.fromkeys(self.witnesses, ("fetch", (set(keys),)))
                answers = workers.ask(requests, START_UP_SECONDS, everywhere).values()
                own = ((portion, x.clone()) for portion, x in state.items() if portion.key in keys)
                return at_hand(joined([*own, *(each for a in answers for each in a.items())]))

            yield StateSource(arrays, take, notes)
        finally:
            if workers.alive:
                workers.tell(dict.fromkeys(self.witnesses, ("clear_shelf", ())))

    def weights(self) -> dict[str, torch.Tensor]:
        with self.stock("parameters", optimizer=False) as stock:
            return {
                k: each for keys in stock.groups(stock.arrays) for k, each in _taken(stock, keys)
            }

    def some_weights(self, keys: Sequence[str], call: str) -> Iterator[tuple[str, torch.Tensor]]:
        if keys:
            with self.stock(call, optimizer=False) as stock:
                for group in stock.groups(keys):
                    yield from _taken(stock, group)

    def buffers(self) -> dict[str, Any]:
        model = self.model
        parts = {name: model.parts[model.all_weights[name].part].part for name in model.state_names}
        return {name: part.keeper.native(self.host[name].clone()) for name, part in parts.items()}

    def write_back(self) -> Any:
        with self.stock("write_back", optimizer=False) as stock:
            return self.model.by_part(
                lambda each: each.part.keeper.write_back(lambda key: stock.whole(each.prefix + key))
            )

    def export(self, folder: Path) -> None:
        workers, parts = self.workers, self.model.parts

        def on_first(action: Any, *arguments: Any) -> None:
            def attempt() -> None:
                with writing(folder):
                    action(*arguments)

            workers.from_first("export", attempt)

        def reserve() -> None:
            """Files are replaced one by one, so other exports and launches from here must wait."""
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(locks.holding(folder, exclusive=True))

        with self.stock("export", optimizer=False, everywhere=False) as stock, ExitStack() as held:
            on_first(reserve)
            keys = [each.prefix + key for each in parts for key in each.part.keeper.file_names()]
            total = sum(stock.arrays[key].nbytes for key in keys)
            groups = list(stock.groups(keys, weight_files.file_bytes(total)))
            files = weight_files.Export(folder, groups)
            try:
                on_first(files.begin)
                for position, group in enumerate(groups):
                    taken = (each for own in stock.groups(group) for each in _taken(stock, own))
                    on_first(files.write, position, dict(taken))
                beside = parts[0].part.keeper.export if not parts[0].prefix else lambda _: None
                on_first(files.finish, total, beside)
            finally:
                if workers.ranks.rank == 0:
                    files.discard()

    def save(self, folder: Path, progress: Progress, extra: Any) -> None:
        workers = self.workers

        def checked() -> Any:
            Encoder()(extra, "extra")
            return extra

        extras = workers.together("save", checked)
        try:
            with ExitStack() as held:
                draft = workers.from_first(
                    "save", lambda: held.enter_context(drafting(folder, progress.step_count))
                )
                self._write(draft, progress, extras)
        except CheckpointError as error:
            error.args = (f"{error}\nThe run goes on, and any earlier checkpoint is whole.",)
            raise

    def _write(self, draft: PendingSave, progress: Progress, extras: Sequence[Any]) -> None:
        with self.stock("save", optimizer=True) as stock:
            names = {device: draft.file(f"device-{device}") for device in self.witnesses}
            requests = {d: ("write", (draft.root / name,)) for d, name in names.items()}
            written = self.workers.ask(requests, START_UP_SECONDS)

        def commit() -> None:
            encode, own = Encoder(), draft.file(generations.DRIVER)
            parts = {
                prefix: {"description": storable(each), "notes": stock.notes[prefix]}
                for prefix, each in progress.descriptions.items()
            }
            fields = {
                "step_count": progress.step_count,
                "seed": progress.seed,
                "extra": [encode(each, "extra") for each in distinct(extras)],
                "optimizers": encode(parts, "The optimizer's state"),
            }
            with writing(draft.target):
                contents = self._state_on_host() | encode.tensors
                files = {own: manifest.write_portions(draft.root / own, contents)}
            draft.commit(files | {names[d]: each for d, each in written.items()}, fields)

        self.workers.from_first("save", commit)


def _want(wanted: Wanted, device: int, portions: Iterable[ShardMetadata]) -> None:
    for portion in portions:
        if not portion.piece or portion.piece.elements:
            wanted[portion.key].append((device, portion))


def _taken(stock: StateSource, keys: Sequence[str]) -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in stock.take(keys).items():
        yield key, portion_of(value, ShardMetadata(key, stock.arrays[key]))
