"""`Run`: a plan on live workers, from the user's process."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self

from piper.costs import Measured
from piper.errors import LaunchError
from piper.frontends.captured.batches import Batch
from piper.frontends.watching.snapshots import TRACING
from piper.graph import ir_of
from piper.plan import Plan
from piper.runtime.checkpoint import generations, loading
from piper.runtime.checkpoint.loading import Progress
from piper.runtime.checkpoint.state_source import StateSource
from piper.runtime.control import gpus
from piper.runtime.control.pool import START_UP_SECONDS, WorkerPool
from piper.runtime.driver import set_parameters, switching
from piper.runtime.driver.calibration import calibrate
from piper.runtime.driver.evaluation import EvaluationCache
from piper.runtime.driver.initial_weights import InitialWeights
from piper.runtime.driver.locking import RunLock
from piper.runtime.driver.results import Evaluation, StepResult, loss_and_aux
from piper.runtime.driver.state_transfer import StateTransfer
from piper.runtime.driver.step import StepOutcome, StepRequest, StepRunner
from piper.runtime.driver.user_edits import UserEdits
from piper.util import printing
from piper.util.progress import working
from piper.util.source_info import blame, origin_of, warn

__all__ = ["Evaluation", "Run", "StepResult", "loss_and_aux"]

Folder = str | os.PathLike[str]


class Run:
    """A plan on live workers. `launch` makes one; close it, or use it in a `with` block.

    Under `torchrun`, all ranks call each method together. Threads take turns.
    """

    def __init__(
        self,
        plan: Plan,
        workers: WorkerPool,
        owns_workers: bool,
        origins: InitialWeights | None = None,
    ) -> None:
        self._workers, self._owns_workers = workers, owns_workers
        self._access = RunLock()
        try:
            residence = StateTransfer(plan, workers)
            self._step_count, self._seed = 0, residence.model.options.seed
            self._move_in(residence, (origins or InitialWeights(residence.model)).stock(workers))
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def _move_in(self, residence: StateTransfer, stock: StateSource) -> None:
        residence.fill(stock)
        self._residence, self._workers = residence, residence.workers
        self._model, self._passes = residence.model, StepRunner(residence.plan, residence.workers)
        self._evaluations = EvaluationCache(self._passes, residence.workers)
        self._edits = UserEdits(residence.model)

    @property
    def plan(self) -> Plan:
        return self._residence.plan

    @property
    def device(self) -> str:
        """ "cuda" or "cpu"."""
        return self._workers.kind

    @property
    def step_count(self) -> int:
        """How many steps have been taken, skipped ones included."""
        return self._step_count

    @property
    def rank(self) -> int:
        """This process's number under `torchrun`, and 0 otherwise."""
        return self._workers.ranks.rank

    @property
    def data_ranks(self) -> int:
        """How many parts make the whole batch under `local=True`. It is 1 without `torchrun`."""
        return ir_of(self.plan.graph).strategy.replicas if self._workers.ranks.size > 1 else 1

    @property
    def data_rank(self) -> int:
        """Which of those parts this process gives."""
        return self._passes.seat(self._workers.own[0])[0] if self.data_ranks > 1 else 0

    def step(
        self, batch: Any, profile: bool | Literal["kernels"] = False, local: bool = False
    ) -> StepResult:
        """Trains on one whole batch, of which with `local` each rank gives its `data_rank`'s part.

        With `profile`, the result has the step's timeline, and with "kernels" all that ran within it.
        """
        if profile not in (False, True, "kernels"):
            raise LaunchError(f"profile is False, True or 'kernels', not {profile!r}.")
        if profile:
            self._warn_if_sharing()
        with self._turn("step"):
            done = self._train(batch, profile=profile, local=local)
        loss, aux = loss_and_aux(done.returned)
        return StepResult(loss, done.grad_norm, aux, done.timeline, done.dropped, not done.updated)

    def evaluate(
        self, batch: Any, outputs: Callable[..., Any] | None = None, local: bool = False
    ) -> Evaluation:
        """The loss on `batch` in the model's mode for evaluation, by forward passes only.

        `outputs(model, batch)` takes the place of the loss function, and may return any arrays.
        """
        with self._turn("evaluate"):
            passes = self._evaluations.passes(batch, outputs)
            returned = self._pass(batch, "evaluate", passes, local=local).returned
        return Evaluation(outputs=returned) if outputs else Evaluation(*loss_and_aux(returned))

    def gradients(self, batch: Any, local: bool = False) -> Any:
        """The whole gradients of the loss on `batch`, before clipping. Nothing changes."""
        with self._turn("gradients"):
            outcome = self._pass(batch, "gradients", local=local, gradients=True)
            return self._model.present("gradients", outcome.gradients)

    def parameters(self) -> Any:
        """Copies of the whole weights, as `named_parameters` names them."""
        with self._turn("parameters"):
            self._edits.note_parameters()
            return self._model.present("parameters", self._residence.weights())

    def set_parameters(self, values: Any) -> None:
        """Gives new values to any of the weights and buffers, frozen ones included.

        `values` is all or some of what `parameters()` or `buffers()` returns. The optimizer's state
        and your model stay as they are. If a name or a shape is refused, nothing changes.
        """
        with blame(origin_of("run.set_parameters")), self._access.turn("set_parameters"):
            tensors = set_parameters.checked(self._model, values, self._workers)
            self._edits.apply(self._residence, "set_parameters", but=tensors)
            self._residence.put(sorted(tensors), tensors.__getitem__, 0, "set_parameters")
            self._edits.note_set(tensors)

    def buffers(self) -> dict[str, Any]:
        """Copies, by name, of the state that the forward pass changes, such as batch statistics."""
        with self._access.turn("buffers"):
            if self._workers.alive and self._workers.ranks.size == 1:  # one rank may ask alone
                self._edits.apply(self._residence, "buffers")
            return self._residence.buffers()

    def write_back(self) -> Any:
        """Puts the trained weights and buffers into the captured model, and returns it.

        A JAX model that cannot change, as none but NNX's can, is returned as a new one.
        """
        with self._turn("write_back"), TRACING:
            returned = self._residence.write_back()
            self._edits.note_write_back(returned)
            return returned

    def export(self, folder: Folder) -> None:
        """Writes the weights as the Hugging Face hub keeps them, one file at a time."""
        with blame(origin_of("run.export")), self._turn("export"), working("exporting"):
            self._residence.export(Path(folder).expanduser())

    def save(self, folder: Folder, extra: Any = None) -> None:
        """Writes a checkpoint that any strategy can load, in the place of the one in `folder`.

        `extra` is yours: numbers, text and arrays in any nesting, such as a scheduler's `state_dict()`.
        """
        with blame(origin_of("run.save")), self._turn("save"), working("saving"):
            self._residence.save(Path(folder), self._progress(), extra)

    def load(self, folder: Folder) -> Any:
        """Goes on from a checkpoint, and returns its `extra`. If it is refused, nothing changes."""
        with blame(origin_of("run.load")), self._access.turn("load"), working("loading"):
            ranks, native = self._workers.ranks, self._model.parts[-1].part.keeper.native
            with generations.reading_together(Path(folder).expanduser(), ranks, "load") as saved:
                own_files = saved.files[ranks.rank :: ranks.size]
                self._workers.together("load", lambda: saved.verify(own_files), START_UP_SECONDS)
                stock, progress = loading.contents(saved, native)
                extra = loading.extra_of(saved, native, ranks.rank, ranks.size)
                residence = StateTransfer(self.plan, self._workers)
                residence.check_fit(stock, progress, f"The checkpoint in {folder}")
                for named in self._model.parts:
                    named.part.keeper.resume(progress.descriptions[named.prefix])
                self._replace(residence, stock, progress)
        return extra

    def switch(self, plan: Plan) -> None:
        """Goes on under another plan of the same model. If it is refused, nothing changes.

        The workers stay, unless the plan needs a device that has none.
        """
        with blame(origin_of("run.switch")), self._turn("switch"), working("switching"):
            old, progress = self._workers, self._progress()
            new = switching.workers_for(plan, old)
            try:
                residence = StateTransfer(plan, new)
                with self._residence.stock("switch", optimizer=True) as stock:
                    residence.check_fit(stock, progress, "The run")
                    if repr(residence.descriptions()) != repr(progress.descriptions):
                        warn("The plan's optimizer has other settings, which now hold.")
                    if new is old:
                        self._replace(residence, stock, progress)
                    else:
                        self._hand_over(residence, stock, progress)
            finally:
                if new is not old and self._workers is old:
                    new.close()
            if new is not old:
                if self._owns_workers:
                    old.close()
                self._owns_workers = True

    def calibrate(self, steps: int = 3) -> Measured:
        """Times the kernels and the links, as costs for `simulate` and `compile`.

        It trains on the example batch for two steps to warm up and for `steps` more, and then puts
        the weights and the optimizer back as they were.
        """
        if not isinstance(steps, int) or steps < 1:
            raise LaunchError(f"Calibration needs at least one step, not {steps!r}.")
        self._warn_if_sharing()

        def timeline(example: Batch) -> Any:
            return self._pass(example, "calibrate", update=True, profile=True).timeline

        with self._turn("calibrate"):
            return calibrate(self.plan, self._workers, self._model.example, timeline, steps)

    def close(self) -> None:
        """Ends the workers, and with them the trained weights. Closing twice is harmless."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._owns_workers:
            self._access.close(
                lambda: self._workers.close(error), lambda: self._workers.ranks.interrupt()
            )

    def __repr__(self) -> str:
        status = f"at step {self._step_count}" if self._workers.alive else "closed"
        return f"<Run on {self.device}, {printing.devices(self.plan.devices)}, {status}>"

    @contextmanager
    def _turn(self, call: str) -> Iterator[None]:
        """This thread has the run to itself, with what the user has written to the model meanwhile."""
        with self._access.turn(call):
            self._edits.apply(self._residence, call)
            yield

    def _warn_if_sharing(self) -> None:
        if self._workers.shares_gpus:
            warn(gpus.TIMES_MEAN_NOTHING)

    def _pass(
        self, batch: Any, name: str, passes: StepRunner | None = None, **wanted: Any
    ) -> StepOutcome:
        self._workers.options.warn_of_changes()
        turn = StepRequest(name, self._seed, self._step_count, **wanted)
        return (passes or self._passes).run(batch, turn, self._residence.host, self.data_rank)

    def _train(self, batch: Any, **wanted: Any) -> StepOutcome:
        outcome = self._pass(batch, "step", None, update=True, **wanted)
        if outcome.updated:
            self._residence.host.update(outcome.state)
        self._step_count += 1
        self._edits.note_step()
        return outcome

    def _progress(self) -> Progress:
        return Progress(self._step_count, self._seed, self._residence.descriptions())

    def _hand_over(self, residence: StateTransfer, stock: StateSource, progress: Progress) -> None:
        """To other workers, which need the memory of the same GPUs. If they fail, the old ones go on."""
        old = self._workers
        old.ask(dict.fromkeys(old.devices, ("vacate", ())), START_UP_SECONDS)
        try:
            self._replace(residence, stock, progress)
        except BaseException:
            if old.alive:
                self._replace(StateTransfer(self.plan, old), stock, progress)
            raise

    def _replace(self, residence: StateTransfer, stock: StateSource, progress: Progress) -> None:
        """If this is interrupted, workers are left with half of each state, and so must end."""
        try:
            self._move_in(residence, stock)
        except BaseException as error:
            residence.workers.close(error)
            raise
        self._step_count, self._seed = progress.step_count, progress.seed
        self._edits.note_step()
