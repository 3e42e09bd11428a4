"""The driver's side of a step: splits the batch, has the workers run, and joins their results."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from piper.errors import BatchError
from piper.frontends.captured import batches, islands, results, staleness
from piper.frontends.captured.batches import Batch, Microbatch, Tensors
from piper.frontends.captured.microbatching import BatchSplitter
from piper.frontends.captured.model import MOST_SPECIALIZATIONS, CapturedModel
from piper.frontends.state.shard_spec import joined
from piper.graph import ir_of
from piper.ir.instructions import Load
from piper.ir.mesh import coordinate, groups
from piper.passes.graph_ir import GraphIR
from piper.plan import Plan, programs_of
from piper.profiling.recording import timeline_of
from piper.runtime.control.pool import START_UP_SECONDS, WorkerPool
from piper.runtime.control.requests import Request, WorkerInterface
from piper.runtime.driver.consistency import StepRequest, StepSummary, check_step
from piper.runtime.driver.worker_spec import binding, bundles_for
from piper.runtime.messages import StepInput, StepOutput
from piper.timelines.timeline import Timeline
from piper.util import printing
from piper.util.progress import working

Settings = Sequence[Any] | None
"""The settings of each part's optimizer, such as its learning rate. None for no update."""
Reports = list[dict[int, torch.Tensor]]
"""For each microbatch: the values that the workers reported, such as its loss."""
Feeds = dict[int, dict[int, torch.Tensor]]
"""By the position of a microbatch: what the host gives it."""
Turn = Mapping[int, int]
"""For each device that takes part in one run of a plan: the device whose microbatches it runs."""


@dataclass(frozen=True)
class StepOutcome:
    """All that the driver learns from one run of a plan."""

    microbatches: Sequence[Microbatch]
    returned: Any
    """What the user's function returns, for the whole batch."""
    grad_norm: float
    updated: bool
    dropped: int
    timeline: Timeline | None
    gradients: dict[str, torch.Tensor]
    host_state: Tensors
    """The buffers that the driver keeps, as they would be after the step."""


class StepRunner:
    """Runs one plan on live workers, a batch at a time.

    `evaluation` is the number by which the workers know a forward-only plan, or None for training.
    """

    def __init__(self, plan: Plan, workers: WorkerPool, evaluation: int | None = None) -> None:
        ir = ir_of(plan.graph)
        assert isinstance(ir.model, CapturedModel)
        self.plan, self.model, self.evaluation = plan, ir.model, evaluation
        self._workers = workers
        self._splitter = splitter_of(ir)
        self._strategy = ir.strategy
        self._witnesses = ir.dag.flow.witnesses[0]
        """Devices that own every weight of the first island once between them."""
        self._periods = ir.dag.periods
        self._bound: list[int] = []
        """The specializations that the workers have kernels for, from the least recently used on."""
        programs = programs_of(plan)
        self._programs = {device: program for program in programs for device in program.devices}
        self._local_devices = [d for d in workers.local_devices if d in self._programs]
        self._turns = _turns(ir)
        self._loads = {
            program.devices: [each.slot for each in program.instructions if isinstance(each, Load)]
            for program in programs
        }

    def coordinates(self, device: int) -> tuple[int, int]:
        """Returns the device's replica, and its place among the devices that share that replica's work."""
        mesh, strategy = self._programs[device].devices, self._strategy
        replica = coordinate(mesh, device, strategy.batch_axes(mesh))
        return replica, coordinate(mesh, device, strategy.partition_axes(mesh))

    def run(self, batch: Any, request: StepRequest, host: Tensors, data_rank: int) -> StepOutcome:
        """Runs the plan on `batch`. `host` has the weights that the driver itself computes with."""
        trains = self.evaluation is None
        microbatches, settings = self._split(batch, request, host, data_rank, own_data=not trains)
        runs_twice = trains and self._needs_run_for_aux(microbatches)
        if runs_twice:
            for_aux, _ = self._split(batch, request, host, data_rank, own_data=True)
            no_update = StepRequest(request.name, request.seed, request.step)
            _, reports = self._execute(for_aux, no_update, host, None)
            returned = self._result(for_aux, reports, host)

        offsets = self._workers.clock_offsets() if request.profile else {}
        outputs, reports = self._execute(microbatches, request, host, settings)
        if not runs_twice:
            returned = self._result(microbatches, reports, host)
        timeline = None
        if request.profile:
            recordings = {d: output.recording for d, output in outputs.items() if output.recording}
            plan = self.plan.at_step(self._number(request))
            timeline = timeline_of(plan, recordings, offsets, self._workers.kind)
        of_owners = [outputs[device] for device in self._witnesses]
        return StepOutcome(
            microbatches=microbatches,
            returned=returned,
            grad_norm=math.sqrt(sum(output.squared_norm for output in of_owners)),
            updated=of_owners[0].updated,
            dropped=of_owners[0].faults.dropped,
            timeline=timeline,
            gradients=joined(shard for output in of_owners for shard in output.gradients.items()),
            host_state=results.next_state(microbatches, reports, host),
        )

    def _number(self, request: StepRequest) -> int:
        """The number by which rules after the update are due. Calibration times them all."""
        if request.name == "calibrate":
            return math.lcm(*self._periods.values())
        return request.step + 1

    def _omitted(self, request: StepRequest) -> frozenset[str]:
        if not request.update:
            return frozenset(self._periods)
        return frozenset(id for id, every in self._periods.items() if self._number(request) % every)

    def _result(self, microbatches: Sequence[Microbatch], reports: Reports, host: Tensors) -> Any:
        """What the user's function returns for the whole batch."""
        is_sum = self.model.options.loss_weight == "sum"
        return self.model.result(islands.as_one_batch(microbatches, host, is_sum), reports)

    def _needs_run_for_aux(self, microbatches: Sequence[Microbatch]) -> bool:
        """Whether `aux` takes a run of its own, with no update.

        A microbatch with no share of the loss trains on another's data, as its own could spoil the
        gradients. Its rows of `aux` are wanted all the same.
        """
        has_stand_ins = any(not each.share and not each.empty for each in microbatches)
        return has_stand_ins and any(
            combination != "weighted" for combination in self.model.combinations[len(microbatches)]
        )

    def _split(
        self, given: Any, request: StepRequest, host: Tensors, data_rank: int, own_data: bool
    ) -> tuple[list[Microbatch], Settings]:
        """Splits a batch into the microbatches of all replicas, and reads the optimizers' settings.

        No worker starts the step until every rank has found nothing wrong with its batch.
        """
        splitter, several_ranks = self._splitter, self._workers.ranks.size > 1
        local = request.local and several_ranks

        def prepare() -> tuple[tuple[list[Microbatch], Settings], StepSummary | None]:
            if self.evaluation is None:
                staleness.refuse_changes(self.model)
            batch = given if isinstance(given, Batch) else self.model.read(given)
            drafts = splitter.drafts(batch, 1 if local else splitter.replicas, own_data)
            settings, summary = None, None
            if request.update:
                settings = [named.part.settings() for named in self.model.parts]
            if several_ranks:
                outlines = splitter.outlines(drafts, host)  # so that a bad label fails on all ranks
                shared = outlines if local else ()
                summary = StepSummary.of(batch, request, settings, data_rank, shared)
            return (drafts, settings), summary

        prepared, by_rank = self._workers.run_and_gather(request.name, prepare)
        drafts, settings = prepared
        summaries = [summary for summary in by_rank if summary]
        if several_ranks:
            check_step(summaries)
        if local:
            outlines = {summary.data_rank: summary.outlines for summary in summaries}
            drafts = splitter.with_others(drafts, data_rank, outlines)
        results.check_shapes(drafts, self.model.combinations[len(drafts)])
        return splitter.settled(drafts, request.seed, request.step), settings

    def _indices(self, device: int) -> range:
        """Returns the positions of the device's microbatches among those of all replicas."""
        replica, _ = self.coordinates(device)
        count = self._splitter.microbatches
        return range(replica * count, (replica + 1) * count)

    def _bind(self, microbatches: Sequence[Microbatch]) -> None:
        """Has the workers make the kernels for new shapes, before they start the step."""
        used = {each.specialization.serial: each.specialization.trace for each in microbatches}
        new = {serial: trace for serial, trace in used.items() if serial not in self._bound}
        unused = [serial for serial in self._bound if serial not in used]
        if new:
            bundles = {serial: bundles_for(self.plan, trace) for serial, trace in new.items()}
            excess = max(0, len(unused) + len(used) - MOST_SPECIALIZATIONS)
            dropped, unused = unused[:excess], unused[excess:]
            requests: dict[int, Request[None]] = {}
            for program in programs_of(self.plan):
                devices = set(program.devices).intersection(self._local_devices)
                if devices:
                    bindings = {
                        s: binding(self.plan, trace, program, bundles[s])
                        for s, trace in new.items()
                    }
                    bind = Request(WorkerInterface.bind, bindings, dropped, self.evaluation)
                    requests |= dict.fromkeys(devices, bind)
            self._bound = [serial for serial in self._bound if serial not in dropped]
            with working("making the kernels for a new shape"):
                self._workers.ask_local(requests, START_UP_SECONDS)
        self._bound = [*unused, *used]  # only now, as Ctrl-C before this leaves the run open

    def _execute(
        self,
        microbatches: Sequence[Microbatch],
        request: StepRequest,
        host: Tensors,
        settings: Settings,
    ) -> tuple[dict[int, StepOutput], Reports]:
        """Sends each worker its inputs. Returns the outputs by device, and all their reports."""
        self._bind(microbatches)
        feeds = self._feeds(microbatches, request, host)
        reports: Reports = [{} for _ in microbatches]
        for turn in self._turns:
            outputs = self._take_turn(turn, microbatches, feeds, request, settings)
            for device, output in sorted(outputs.items()):
                for slot, tensor in output.reports.items():
                    reports[self._indices(turn[device])[slot.microbatch]][slot.value] = tensor
        return outputs, reports

    def _feeds(
        self, microbatches: Sequence[Microbatch], request: StepRequest, host: Tensors
    ) -> Feeds:
        """Computes the feeds of this rank's microbatches, and gets those that it runs for others."""
        workers = self._workers
        wanted = {index for device in self._local_devices for index in self._indices(device)}

        def compute() -> Feeds:
            return batches.feeds(microbatches, host, wanted)

        # Time spent on a new shape, by any rank, does not count against the step's.
        if len(self._turns) == 1:
            return workers.run_on_all_ranks(request.name, compute, START_UP_SECONDS)
        by_rank = workers.all_gather(request.name, compute, START_UP_SECONDS)
        return {index: fed for feeds in by_rank for index, fed in feeds.items()}

    def _take_turn(
        self,
        turn: Turn,
        microbatches: Sequence[Microbatch],
        feeds: Feeds,
        request: StepRequest,
        settings: Settings,
    ) -> dict[int, StepOutput]:
        largest = max(microbatches, key=lambda each: sum(x.numel() for x in each.data.leaves))
        requests, omitted = {}, self._omitted(request)
        for device in filter(turn.__contains__, self._local_devices):
            indices = self._indices(turn[device])
            _, rank = self.coordinates(device)
            device_feeds = {}
            for slot in self._loads[self._programs[device].devices]:
                index = indices[slot.microbatch]
                whole = feeds[index][slot.value]
                device_feeds[slot] = microbatches[index].for_rank(rank, slot.value, whole)
            step_input = StepInput(
                bindings=[microbatches[index].specialization.serial for index in indices],
                largest=largest.specialization.serial,
                seeds=[microbatches[index].seed for index in indices],
                feeds=device_feeds,
                settings=settings,
                report_gradients=request.gradients and device in self._witnesses,
                profile=request.profile,
                seed=hash((request.seed, request.step)),
                omitted=omitted,
                times_rules=request.name == "calibrate",
            )
            requests[device] = Request(WorkerInterface.step, step_input, self.evaluation)
        outputs = self._workers.ask(requests)
        _check_faults(outputs[self._witnesses[0]])
        return outputs


def splitter_of(ir: GraphIR) -> BatchSplitter:
    """Splits batches for the graph of a captured model."""
    assert isinstance(ir.model, CapturedModel)
    strategy, mesh = ir.strategy, ir.strategy.meshes[0]
    axes, replicas = strategy.island_axes(mesh), groups(mesh, strategy.batch_axes(mesh))[0]
    by_replica = [coordinate(mesh, device, axes) for device in replicas] if axes else []
    return BatchSplitter(ir.model, ir.trace, strategy.replicas, strategy.microbatches, by_replica)


def _turns(ir: GraphIR) -> list[Turn]:
    """The runs that make one step. An evaluation uses the first island's weights, so that island runs
    the microbatches of each in turn."""
    flow = ir.dag.flow
    axes = () if flow.trains else flow.islands
    peers = [group for mesh in ir.strategy.meshes for group in groups(mesh, axes)]
    return [{group[0]: group[turn] for group in peers} for turn in range(len(peers[0]))]


def _check_faults(output: StepOutput) -> None:
    """Raises if the workers refused the step, because tokens could not reach their experts."""
    faults = output.faults
    if not faults.refused:
        return
    if faults.strays:
        raise BatchError(
            f"{faults.strays} of the chosen experts do not exist. Nothing was changed."
        )
    raise BatchError(
        f"{printing.count(faults.overflowed, 'token')} found no room at their experts, so "
        "nothing was changed.\nRaise shard's capacity, leave it out, or allow it with drop=True."
    )
