"""Walks through one plan on live workers: deals out a batch, and puts the results together."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from piper.errors import BatchError
from piper.frontends.captured import batches, results, staleness
from piper.frontends.captured.batches import Batch, Microbatch, Tensors
from piper.frontends.captured.microbatching import BatchSplitter
from piper.frontends.captured.model import MOST_SPECIALIZATIONS, CapturedModel
from piper.frontends.state.shard_spec import joined
from piper.graph import ir_of
from piper.ir.instructions import Load
from piper.plan import Plan, programs_of
from piper.profiling.recording import timeline_of
from piper.runtime.control.pool import START_UP_SECONDS, Request, WorkerPool
from piper.runtime.driver import consistency
from piper.runtime.driver.worker_spec import binding
from piper.runtime.messages import StepInput, StepOutput
from piper.timelines.timeline import Timeline
from piper.util import printing
from piper.util.progress import working


@dataclass(frozen=True)
class StepRequest:
    """What one pass is asked for."""

    name: str
    """The user's call, which all ranks must be in."""
    seed: int
    step: int
    local: bool = False
    update: bool = False
    gradients: bool = False
    profile: bool | str = False


@dataclass(frozen=True)
class Outcome:
    pieces: Sequence[Microbatch]
    returned: Any
    """By the user's function, for the whole batch."""
    grad_norm: float
    updated: bool
    dropped: int
    timeline: Timeline | None
    gradients: dict[str, torch.Tensor]
    state: Tensors
    """The weights on the host, as they would be afterwards."""


class StepRunner:
    def __init__(self, plan: Plan, workers: WorkerPool, number: int | None = None) -> None:
        """`number` is that of an evaluation in the workers."""
        graph, model = plan.graph, ir_of(plan.graph).model
        assert isinstance(model, CapturedModel)
        self.plan, self.model, self.number, self._workers = plan, model, number, workers
        self._dealer = BatchSplitter(
            model,
            ir_of(graph).trace,
            ir_of(graph).strategy.replicas,
            ir_of(graph).strategy.microbatches,
        )
        self._bound: OrderedDict[int, None] = OrderedDict()
        self._programs = {device: each for each in programs_of(plan) for device in each.devices}
        self._own = [device for device in workers.own if device in self._programs]
        self._loads = {
            program.devices: [each.slot for each in program.instructions if isinstance(each, Load)]
            for program in programs_of(plan)
        }

    def seat(self, device: int) -> tuple[int, int]:
        """Its replica, and its place in that replica's tensor-parallel group."""
        return divmod(
            self._programs[device].devices.index(device), ir_of(self.plan.graph).strategy.tensor
        )

    def run(self, batch: Any, turn: StepRequest, host: Tensors, data_rank: int) -> Outcome:
        trains = self.number is None
        pieces, settings = self._deal(batch, turn, host, data_rank, own_data=not trains)
        metrics = None
        if trains and any(not piece.share and not piece.empty for piece in pieces):
            if any(each != "weighted" for each in self.model.combinations[len(pieces)]):
                # Their rows of `aux` are wanted, but their own data could spoil the gradients.
                metrics, _ = self._deal(batch, turn, host, data_rank, own_data=True)
        if metrics:
            outputs = self._walk(metrics, StepRequest(turn.name, turn.seed, turn.step), host, None)
            returned = self.model.result(metrics, self._reports(metrics, outputs))
        offsets = self._workers.clock_offsets() if turn.profile else {}
        outputs = self._walk(pieces, turn, host, settings)
        reports = self._reports(pieces, outputs)
        counted = [outputs[device] for device in ir_of(self.plan.graph).dag.flow.witnesses[0]]
        recordings = {d: o.recording for d, o in outputs.items() if o.recording}
        return Outcome(
            pieces,
            returned if metrics else self.model.result(pieces, reports),
            math.sqrt(sum(output.squared_norm for output in counted)),
            counted[0].updated,
            counted[0].faults.dropped,
            timeline_of(self.plan, recordings, offsets, self._workers.kind)
            if turn.profile
            else None,
            joined(each for output in counted for each in output.gradients.items()),
            results.next_state(pieces, reports, host),
        )

    def _deal(
        self, given: Any, turn: StepRequest, host: Tensors, data_rank: int, own_data: bool
    ) -> tuple[list[Microbatch], Sequence[Any] | None]:
        """No worker starts the step until every rank has found nothing wrong with its batch."""
        dealer, workers, kept = self._dealer, self._workers, list[Any]()
        several = workers.ranks.size > 1
        local = turn.local and several

        def prepare() -> consistency.Offer | None:
            if self.number is None:
                staleness.refuse_changes(self.model)
            batch = given if isinstance(given, Batch) else self.model.read(given)
            drafts = dealer.drafts(batch, 1 if local else dealer.replicas, own_data)
            settings = (
                [named.part.settings() for named in self.model.parts] if turn.update else None
            )
            kept[:] = drafts, settings
            if not several:
                return None
            outlines = dealer.outlines(drafts, host)  # so that a bad label is everybody's error
            return consistency.Offer.of(batch, turn, settings, data_rank, outlines if local else ())

        offers = workers.together(turn.name, prepare)
        drafts, settings = kept
        if several:
            outlines = consistency.check_offers(offers)
            drafts = dealer.with_others(drafts, data_rank, outlines) if local else drafts
        results.check_shapes(drafts, self.model.combinations[len(drafts)])
        return dealer.settled(drafts, turn.seed, turn.step), settings

    def _indices(self, device: int) -> range:
        """Of the device's pieces."""
        first = self.seat(device)[0] * self._dealer.microbatches
        return range(first, first + self._dealer.microbatches)

    def _bind(self, pieces: Sequence[Microbatch]) -> None:
        """Workers make the kernels for a new shape before they start the step."""
        used = {piece.specialization.serial: piece.specialization.trace for piece in pieces}
        new = {serial: trace for serial, trace in used.items() if serial not in self._bound}
        if new:
            spare = [serial for serial in self._bound if serial not in used]
            dropped = spare[: max(0, len(spare) + len(used) - MOST_SPECIALIZATIONS)]
            requests: dict[int, Request] = {}
            for program in programs_of(self.plan):
                if own := set(program.devices).intersection(self._own):
                    bindings = {serial: binding(trace, program) for serial, trace in new.items()}
                    requests |= dict.fromkeys(own, ("bind", (bindings, dropped, self.number)))
            for serial in dropped:
                del self._bound[serial]
            with working("making the kernels for a new shape"):
                self._workers.tell(requests, START_UP_SECONDS)
        for serial in used:  # only now, as Ctrl-C before this leaves the run open
            self._bound[serial] = None
            self._bound.move_to_end(serial)

    def _walk(
        self,
        pieces: Sequence[Microbatch],
        turn: StepRequest,
        host: Tensors,
        settings: Sequence[Any] | None,
    ) -> dict[int, StepOutput]:
        self._bind(pieces)
        wanted, feeds = {i for d in self._own for i in self._indices(d)}, dict[int, Any]()
        # Time spent on a new shape, by any rank, does not count against the step's.
        self._workers.together(
            turn.name, lambda: feeds.update(batches.feeds(pieces, host, wanted)), START_UP_SECONDS
        )
        largest = max(
            pieces, key=lambda p: sum(x.numel() for x in p.data.leaves)
        ).specialization.serial
        witnesses, requests = ir_of(self.plan.graph).dag.flow.witnesses[0], {}
        for device in self._own:
            indices, rank = self._indices(device), self.seat(device)[1]
            own = [pieces[index] for index in indices]
            given = StepInput(
                variants=[piece.specialization.serial for piece in own],
                largest=largest,
                seeds=[piece.seed for piece in own],
                rank=rank,
                feeds={
                    slot: own[at].for_rank(rank, value, feeds[indices[at]][value])
                    for slot in self._loads[self._programs[device].devices]
                    for value, at in [slot]
                },
                settings=settings,
                report_gradients=turn.gradients and device in witnesses,
                profile=turn.profile,
            )
            requests[device] = ("step", (given, self.number))
        outputs: dict[int, StepOutput] = self._workers.ask(requests)
        if (faults := outputs[witnesses[0]].faults).refused:
            raise BatchError(
                f"{faults.strays} of the chosen experts do not exist. Nothing was changed."
                if faults.strays
                else f"{printing.count(faults.overflowed, 'token')} found no room at their experts, so "
                "nothing was changed.\nRaise shard's capacity, leave it out, or allow it with drop=True."
            )
        return outputs

    def _reports(
        self, pieces: Sequence[Microbatch], outputs: dict[int, StepOutput]
    ) -> list[dict[int, torch.Tensor]]:
        reports: list[dict[int, torch.Tensor]] = [{} for _ in pieces]
        for device, output in sorted(outputs.items()):
            for slot, tensor in output.reports.items():
                reports[self._indices(device)[slot.microbatch]][slot.value] = tensor
        return reports
