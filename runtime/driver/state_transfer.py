"""Moves a plan's weights and optimizer state into its workers, and out of them again."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from piper.frontends.captured.model import CapturedModel
from piper.frontends.state.shard_spec import OPTIMIZER, ShardMetadata, joined
from piper.frontends.state.state_dict import Reader
from piper.graph import ir_of
from piper.ir.mesh import coordinate
from piper.plan import Plan, programs_of
from piper.runtime.checkpoint import loading, strategy_state
from piper.runtime.checkpoint.loading import Progress
from piper.runtime.checkpoint.state_source import (
    LazyArray,
    StateSource,
    Wanted,
    in_memory,
    shard_of,
    trained_keys,
    weight_arrays,
)
from piper.runtime.checkpoint.tensors import StoredArray
from piper.runtime.control.pool import START_UP_SECONDS, WorkerPool
from piper.runtime.control.requests import Request, WorkerInterface
from piper.runtime.driver.resharding import Piece, Resharder
from piper.runtime.driver.worker_spec import assignment, process_groups, worker_specs
from piper.runtime.messages import RULES, Notes, Staging
from piper.util.source_info import warn

Destinations = dict[str, list[tuple[int, ShardMetadata]]]
"""By the key of an array: each device that holds some of it, with the shard that it holds."""


class StateTransfer:
    """The driver's access to the state that one plan keeps in its workers.

    Making one only works out what each local worker is to hold. `fill` then gives it to them. All
    ranks call its methods together; `call` is the user's call, which they must all be in.
    """

    def __init__(self, plan: Plan, workers: WorkerPool) -> None:
        ir = ir_of(plan.graph)
        assert isinstance(ir.model, CapturedModel)
        self.plan, self.model, self.workers = plan, ir.model, workers
        self._specs = worker_specs(plan, self.model, workers.local_devices)
        self._witnesses = ir.dag.flow.witnesses
        """For each island: devices that own every weight once between them."""
        self._island_of = {
            device: coordinate(mesh, device, ir.dag.flow.islands)
            for mesh in ir.strategy.meshes
            for device in mesh
        }
        self._rule_states = strategy_state.rule_states(ir)
        self.host: dict[str, torch.Tensor] = {}
        """The weights and buffers that the driver itself computes with, by name."""
        self._host_names = defaultdict(list)
        for name in self.model.on_host:
            self._host_names[self.model.portions[name].key].append(name)

    def _weight_destinations(self, devices: Collection[int]) -> Destinations:
        destinations: Destinations = defaultdict(list)
        for device in devices:
            shards = self._specs[device].without_trainers.portions.values()
            _add_destinations(destinations, device, shards)
        return destinations

    def _destinations(self, source: StateSource, devices: Collection[int]) -> Destinations:
        """Works out where the weights and the source's optimizer state go."""
        destinations, parts = self._weight_destinations(devices), self.model.parts
        states = [source.optimizer(named.prefix) for named in parts]
        for device in devices:
            for named, params, state in zip(
                parts, self._specs[device].by_part, states, strict=True
            ):
                shards = named.part.keeper.state_portions(params, state)
                prefixed = (shard.under(OPTIMIZER + named.prefix) for shard in shards)
                _add_destinations(destinations, device, prefixed)
        return destinations

    def _rule_destinations(self, source: StateSource) -> Destinations:
        """Those of the source's states of rules that the plan declares, on any rank."""
        destinations: Destinations = {}
        for key, (device, name, array) in self._rule_states.items():
            if source.arrays.get(key) == array:
                is_local = device in self._specs
                destinations[key] = (
                    [(device, ShardMetadata(RULES + name, array))] if is_local else []
                )
        return destinations

    def _by_island(self, source: StateSource) -> list[tuple[StateSource, list[int]]]:
        """The islands of `source` that the plan takes, each with the local devices that get it."""
        if source.islands != len(self._witnesses):
            return [(source.island(0), list(self._specs))]
        return [
            (source.island(number), [d for d in self._specs if self._island_of[d] == number])
            for number in range(source.islands)
        ]

    def check_fit(self, source: StateSource, progress: Progress, what: str) -> None:
        """Refuses a source that the workers cannot be filled from, and warns of all that they would
        leave behind. `what` names it."""

        def check() -> None:
            for island, devices in self._by_island(source):
                loading.check_fit(self.model, island, progress, what)
                self._destinations(island, devices)
            for text in strategy_state.left_by_plan(
                what, source.arrays, source.islands, len(self._witnesses), self._rule_states
            ):
                warn(text)

        self.workers.run_on_all_ranks("the check of the state", check)

    def fill(self, source: StateSource) -> None:
        """Replaces whatever the workers hold. A few arrays at a time pass through this process."""
        plan, workers = self.plan, self.workers
        islands, groups = self._by_island(source), process_groups(plan)
        destinations = [self._destinations(island, devices) for island, devices in islands]
        notes = {device: island.notes for island, devices in islands for device in devices}
        # NCCL allocates outside torch's cache, so the old plan's memory goes before new groups come.
        workers.ask_all(Request(WorkerInterface.release_state, groups), START_UP_SECONDS)
        workers.connect(groups)
        requests = {}
        for program in programs_of(plan):
            for device in set(program.devices).intersection(workers.local_devices):
                spec = self._specs[device].state
                requests[device] = Request(
                    WorkerInterface.init_state, spec, notes[device], assignment(plan, program)
                )
        workers.ask_local(requests, START_UP_SECONDS)
        for (island, _), own in zip(islands, destinations, strict=True):
            self._send(island, (key for key in island.arrays if key not in island.zeros), own)
        of_rules = self._rule_destinations(source)
        self._send(source, of_rules, of_rules)
        workers.barrier("the start of the run", START_UP_SECONDS)

    def put(self, keys: Sequence[str], read: Reader, rank: int, call: str) -> None:
        """Replaces these weights and nothing else, with what `read` gives on that rank."""

        def take(keys: Sequence[str]) -> Mapping[str, LazyArray]:
            return in_memory(
                self.workers.broadcast(call, lambda: {key: read(key) for key in keys}, rank)
            )

        source = StateSource(weight_arrays(self.model), take, notes={})
        destinations = self._weight_destinations(self._specs)
        try:
            self._send(source, keys, destinations)
            if ir_of(self.plan.graph).after_updates:
                restart = Request(WorkerInterface.restart_rules, keys)
                self.workers.ask_local(dict.fromkeys(self._specs, restart))
        except BaseException as error:  # replicas may be left with different weights
            self.workers.close(error)
            raise

    def _send(self, source: StateSource, keys: Iterable[str], destinations: Destinations) -> None:
        for group in source.groups(keys):
            wanted = {
                key: [
                    *(shard for _, shard in destinations.get(key, ())),
                    *(self.model.portions[name] for name in self._host_names[key]),
                ]
                for key in group
            }
            wanted = {key: shards for key, shards in wanted.items() if shards}
            self._send_group(wanted, source.take_shards(group, wanted), destinations)

    def _send_group(
        self, keys: Iterable[str], arrays: Mapping[str, LazyArray], destinations: Destinations
    ) -> None:
        """Gives each local worker its shards of these arrays. What is in files, it reads itself."""
        by_device = defaultdict(list)
        for key in keys:
            array = arrays[key]
            if not isinstance(array, StoredArray):
                array = functools.cache(array)
            for device, shard in destinations.get(key, ()):
                value = array if isinstance(array, StoredArray) else shard_of(array, shard)
                by_device[device].append((shard, value))
            for name in self._host_names[key]:
                self.host[name] = shard_of(array, self.model.portions[name]).clone()
        requests = {d: Request(WorkerInterface.put, values) for d, values in by_device.items()}
        self.workers.ask_local(requests, START_UP_SECONDS)

    def descriptions(self) -> dict[str, Any]:
        """Returns the settings of each part's optimizer, by the part's prefix."""
        return {named.prefix: named.part.keeper.describe() for named in self.model.parts}

    def host_buffers(self) -> dict[ShardMetadata, torch.Tensor]:
        """Returns the buffers that a step changes, of which the driver has the only current copy."""
        return {self.model.portions[name]: self.host[name] for name in self.model.state_names}

    def stagings(self, optimizer: bool) -> dict[int, Staging]:
        """What each device sets aside for `staged`, of those that have anything to give."""
        if not optimizer:
            return dict.fromkeys(self._witnesses[0], Staging(optimizer))
        stagings: dict[int, Staging] = {}
        frozen = frozenset(weight_arrays(self.model).keys() - trained_keys(self.model))
        for island, devices in enumerate(self._witnesses):
            prefix = strategy_state.island_prefix(island)
            omitted = frozen if island else frozenset()  # all islands have the same frozen weights
            stagings |= dict.fromkeys(devices, Staging(optimizer, prefix, omitted))
        rule_keys: dict[int, dict[str, str]] = defaultdict(dict)
        for key, state in self._rule_states.items():
            rule_keys[state.device][state.name] = key
        for device, keys in rule_keys.items():
            staging = stagings.get(device, Staging(optimizer, prefix=None))
            stagings[device] = replace(staging, rule_keys=keys)
        return stagings

    @contextmanager
    def staged(
        self, call: str, optimizer: bool, on_replicas: bool = False
    ) -> Iterator[StateSource]:
        """Gives the present state as a source, which lasts even if the workers are filled anew.

        That is the first island's weights, and with `optimizer` all the rest of the state too. With
        `on_replicas`, each rank keeps its own copy, so that it need not be sent what it has already.
        """
        workers, buffers, stagings = self.workers, self.host_buffers(), self.stagings(optimizer)

        def arrays_of(keys: Collection[str], pieces: Iterable[Piece]) -> Mapping[str, LazyArray]:
            on_host = [(shard, x.clone()) for shard, x in buffers.items() if shard.key in keys]
            return in_memory(joined([*on_host, *pieces]))

        def take(keys: Sequence[str]) -> Mapping[str, LazyArray]:
            fetch = Request(WorkerInterface.fetch_staged, set(keys))
            answers = workers.ask(dict.fromkeys(stagings, fetch), START_UP_SECONDS)
            return arrays_of(keys, (piece for own in answers.values() for piece in own.items()))

        def reshard(wanted: Wanted) -> Mapping[str, LazyArray]:
            return arrays_of(wanted, resharder.pieces(wanted))

        workers.barrier(call)
        try:
            answers = workers.ask(
                {d: Request(WorkerInterface.stage_state, each) for d, each in stagings.items()}
            )
            resharder, several_ranks = Resharder(workers, call), workers.ranks.size > 1
            if on_replicas and several_ranks:
                shards = {device: shards for device, (shards, _) in answers.items()}
                resharder = Resharder(workers, call, self._stage_on_replicas(stagings, shards))
            arrays = weight_arrays(self.model)
            for device in stagings:
                arrays |= {shard.key: shard.whole for shard in answers[device][0]}
            first, *others = (
                self._merged(answers[device][1] for device in devices)
                for devices in (self._witnesses if optimizer else self._witnesses[:1])
            )
            yield StateSource(
                arrays, take, first, island_notes=others, reshard=reshard if several_ranks else None
            )
        finally:
            if workers.alive:
                clear = Request(WorkerInterface.clear_staged)
                workers.ask_local(dict.fromkeys(self._specs, clear))

    def _stage_on_replicas(
        self, stagings: Mapping[int, Staging], staged: Mapping[int, Sequence[ShardMetadata]]
    ) -> list[int]:
        """Has this rank's device stage what any of its replicas has `staged`. Returns those replicas."""
        (device,), workers = self.workers.local_devices, self.workers
        digests = workers.ask_all(Request(WorkerInterface.digest_of_shards))
        holdings = {d: (self._island_of[d], digest) for d, digest in digests.items()}
        replicas = [d for d in sorted(holdings) if holdings[d] == holdings[device]]
        staging = replace(
            stagings.get(device, Staging(optimizer=True)),
            prefix=strategy_state.island_prefix(self._island_of[device]),
            only=frozenset(shard for d in replicas for shard in staged.get(d, ())),
        )
        workers.ask_local({device: Request(WorkerInterface.stage_state, staging)})
        return replicas

    def _merged(self, by_device: Iterable[Notes]) -> Notes:
        merged: dict[str, dict[str, Any]] = {named.prefix: {} for named in self.model.parts}
        for notes in by_device:
            for prefix, part_notes in notes.items():
                merged[prefix] |= part_notes
        return merged

    def weights(self) -> dict[str, torch.Tensor]:
        """Returns copies of all the weights, whole."""
        with self.staged("parameters", optimizer=False) as source:
            return dict(source.read(source.arrays))

    def some_weights(self, keys: Sequence[str], call: str) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields copies of these weights, fetching a few at a time."""
        if keys:
            with self.staged(call, optimizer=False) as source:
                yield from source.read(keys)

    def buffers(self) -> dict[str, Any]:
        """Returns copies of the buffers that a step changes, as arrays of the model's framework."""
        model = self.model
        parts = {name: model.parts[model.all_weights[name].part].part for name in model.state_names}
        return {name: part.keeper.native(self.host[name].clone()) for name, part in parts.items()}

    def write_back(self) -> Any:
        """Puts the weights into the user's model, and returns that."""
        with self.staged("write_back", optimizer=False) as source:
            return self.model.by_part(
                lambda named: named.part.keeper.write_back(
                    lambda key: source.whole(named.prefix + key)
                )
            )


def _add_destinations(
    destinations: Destinations, device: int, shards: Iterable[ShardMetadata]
) -> None:
    for shard in shards:
        is_empty = shard.piece and not shard.piece.elements
        if not is_empty:
            destinations[shard.key].append((device, shard))
