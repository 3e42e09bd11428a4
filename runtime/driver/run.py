"""`Run`: a plan on live workers, from the user's process."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self

import torch

from piper.costs import Measured
from piper.errors import LaunchError
from piper.frontends.captured.batches import Batch
from piper.frontends.watching.snapshots import TRACING
from piper.graph import ir_of
from piper.plan import Plan
from piper.runtime.checkpoint import loading
from piper.runtime.checkpoint.loading import Progress
from piper.runtime.checkpoint.state_source import StateSource
from piper.runtime.control import gpus
from piper.runtime.control.pool import START_UP_SECONDS, WorkerPool
from piper.runtime.control.requests import Request, WorkerInterface
from piper.runtime.driver import checkpointing, set_parameters, switching
from piper.runtime.driver.calibration import calibrate
from piper.runtime.driver.consistency import StepRequest
from piper.runtime.driver.evaluation import EvaluationCache
from piper.runtime.driver.initial_weights import InitialWeights
from piper.runtime.driver.locking import RunLock
from piper.runtime.driver.results import Evaluation, StepResult, loss_and_aux
from piper.runtime.driver.state_transfer import StateTransfer
from piper.runtime.driver.step import StepOutcome, StepRunner
from piper.runtime.driver.user_edits import UserEdits
from piper.util import printing
from piper.util.progress import working
from piper.util.source_info import blame, origin_of, warn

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
        initial_weights: InitialWeights | None = None,
    ) -> None:
        self._workers, self._owns_workers = workers, owns_workers
        self._lock = RunLock()
        try:
            state = StateTransfer(plan, workers)
            self._step_count, self._seed = 0, state.model.options.seed
            initial_weights = initial_weights or InitialWeights(state.model)
            self._adopt(state, initial_weights.source(workers))
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def _adopt(self, state: StateTransfer, source: StateSource) -> None:
        """Fills the workers of `state` from `source`, and makes its plan this run's."""
        state.fill(source)
        self._state, self._workers = state, state.workers
        self._model, self._runner = state.model, StepRunner(state.plan, state.workers)
        self._evaluations = EvaluationCache(self._runner, state.workers)
        self._edits = UserEdits(state.model)

    @property
    def plan(self) -> Plan:
        """The plan that runs now."""
        return self._state.plan

    @property
    def device(self) -> str:
        """The kind of the workers' devices: "cuda" or "cpu"."""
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
        return (
            self._runner.coordinates(self._workers.local_devices[0])[0]
            if self.data_ranks > 1
            else 0
        )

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
        with self._in_call("step"):
            outcome = self._train(batch, profile=profile, local=local)
        loss, aux = loss_and_aux(outcome.returned)
        return StepResult(
            loss, outcome.grad_norm, aux, outcome.timeline, outcome.dropped, not outcome.updated
        )

    def evaluate(
        self, batch: Any, outputs: Callable[..., Any] | None = None, local: bool = False
    ) -> Evaluation:
        """The loss on `batch` in the model's mode for evaluation, by forward passes only.

        `outputs(model, batch)` takes the place of the loss function, and may return any arrays.
        """
        with self._in_call("evaluate"):
            runner = self._evaluations.runner_for(batch, outputs)
            returned = self._run_plan(batch, "evaluate", runner, local=local).returned
        return Evaluation(outputs=returned) if outputs else Evaluation(*loss_and_aux(returned))

    def gradients(self, batch: Any, local: bool = False) -> Any:
        """The whole gradients of the loss on `batch`, before clipping. Nothing changes."""
        with self._in_call("gradients"):
            outcome = self._run_plan(batch, "gradients", local=local, gradients=True)
            return self._model.present("gradients", outcome.gradients)

    def parameters(self) -> Any:
        """Copies of the whole weights, as `named_parameters` names them."""
        with self._in_call("parameters"):
            self._edits.note_parameters()
            return self._model.present("parameters", self._state.weights())

    def set_parameters(self, values: Any) -> None:
        """Gives new values to any of the weights and buffers, frozen ones included.

        `values` is all or some of what `parameters()` or `buffers()` returns. The optimizer's state
        and your model stay as they are. If a name or a shape is refused, nothing changes.
        """
        with blame(origin_of("run.set_parameters")), self._lock.held("set_parameters"):
            tensors = set_parameters.checked(self._model, values, self._workers)
            self._edits.apply(self._state, "set_parameters", ignored=tensors)
            self._state.put(sorted(tensors), tensors.__getitem__, 0, "set_parameters")
            self._edits.note_set(tensors)

    def buffers(self) -> dict[str, Any]:
        """Copies, by name, of the state that the forward pass changes, such as batch statistics."""
        with self._lock.held("buffers"):
            if self._workers.alive and self._workers.ranks.size == 1:  # one rank may ask alone
                self._edits.apply(self._state, "buffers")
            return self._state.buffers()

    def write_back(self) -> Any:
        """Puts the trained weights and buffers into the captured model, and returns it.

        A JAX model that cannot change, as none but NNX's can, is returned as a new one.
        """
        with self._in_call("write_back"), TRACING:
            returned = self._state.write_back()
            self._edits.note_write_back(returned)
            return returned

    def export(self, folder: Folder) -> None:
        """Writes the weights as the Hugging Face hub keeps them, one file at a time."""
        with blame(origin_of("run.export")), self._in_call("export"), working("exporting"):
            checkpointing.export(self._state, Path(folder).expanduser())

    def save(self, folder: Folder, extra: Any = None) -> None:
        """Writes a checkpoint that any strategy can load, in the place of the one in `folder`.

        `extra` is yours: numbers, text and arrays in any nesting, such as a scheduler's `state_dict()`.
        """
        with blame(origin_of("run.save")), self._in_call("save"), working("saving"):
            checkpointing.save(self._state, Path(folder), self._progress(), extra)

    def load(self, folder: Folder) -> Any:
        """Goes on from a checkpoint, and returns its `extra`. If it is refused, nothing changes."""
        with blame(origin_of("run.load")), self._lock.held("load"), working("loading"):
            ranks, native = self._workers.ranks, self._model.parts[-1].part.keeper.native
            with checkpointing.reading(Path(folder).expanduser(), ranks, "load") as saved:
                files = saved.files[ranks.rank :: ranks.size]
                self._workers.run_on_all_ranks(
                    "load", lambda: saved.verify(files), START_UP_SECONDS
                )
                source, progress = loading.contents(saved, native)
                extra = loading.extra_of(saved, native, ranks.rank, ranks.size)
                state = StateTransfer(self.plan, self._workers)
                state.check_fit(source, progress, f"The checkpoint in {folder}")
                for named in self._model.parts:
                    named.part.keeper.resume(progress.descriptions[named.prefix])
                self._replace_state(state, source, progress)
        return extra

    def switch(self, plan: Plan) -> None:
        """Goes on under another plan of the same model. If it is refused, nothing changes.

        The workers stay, unless the plan needs a device that has none.
        """
        with blame(origin_of("run.switch")), self._in_call("switch"), working("switching"):
            old, progress = self._workers, self._progress()
            new = switching.workers_for(plan, old)
            try:
                state = StateTransfer(plan, new)
                with self._state.staged("switch", optimizer=True) as source:
                    state.check_fit(source, progress, "The run")
                    if repr(state.descriptions()) != repr(progress.descriptions):
                        warn("The plan's optimizer has other settings, which now hold.")
                    if new is old:
                        self._replace_state(state, source, progress)
                    else:
                        self._hand_over(state, source, progress)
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
            return self._run_plan(example, "calibrate", update=True, profile=True).timeline

        with self._in_call("calibrate"):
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
            self._lock.close(
                lambda: self._workers.close(error), lambda: self._workers.ranks.interrupt()
            )

    def __repr__(self) -> str:
        status = f"at step {self._step_count}" if self._workers.alive else "closed"
        return f"<Run on {self.device}, {printing.devices(self.plan.devices)}, {status}>"

    @contextmanager
    def _in_call(self, call: str) -> Iterator[None]:
        """Takes the run's lock, and applies what the user has written to the model since the last
        call."""
        with self._lock.held(call):
            self._edits.apply(self._state, call)
            yield

    def _warn_if_sharing(self) -> None:
        if self._workers.shares_gpus:
            warn(gpus.TIMES_MEAN_NOTHING)

    def _run_plan(
        self, batch: Any, name: str, runner: StepRunner | None = None, **options: Any
    ) -> StepOutcome:
        self._workers.options.warn_of_changes()
        request = StepRequest(name, self._seed, self._step_count, **options)
        return (runner or self._runner).run(batch, request, self._state.host, self.data_rank)

    def _train(self, batch: Any, **options: Any) -> StepOutcome:
        outcome = self._run_plan(batch, "step", None, update=True, **options)
        if outcome.updated:
            self._state.host.update(outcome.host_state)
        self._step_count += 1
        self._edits.note_step()
        return outcome

    def _progress(self) -> Progress:
        return Progress(self._step_count, self._seed, self._state.descriptions())

    def _hand_over(self, state: StateTransfer, source: StateSource, progress: Progress) -> None:
        """Moves the state to other workers. If they fail, the old ones go on.

        The old ones free their memory first, as the new ones may be on the same GPUs.
        """
        old = self._workers
        old.ask_all(Request(WorkerInterface.release_state), START_UP_SECONDS)
        try:
            self._replace_state(state, source, progress)
        except BaseException:
            if old.alive:
                self._replace_state(StateTransfer(self.plan, old), source, progress)
            raise

    def _replace_state(self, state: StateTransfer, source: StateSource, progress: Progress) -> None:
        """Goes on from another state.

        If this is interrupted, workers are left with half of each state, and so must end.
        """
        try:
            self._adopt(state, source)
        except BaseException as error:
            state.workers.close(error)
            raise
        self._step_count, self._seed = progress.step_count, progress.seed
        self._edits.note_step()


# The inside of a run, for `check` and for tools that measure workers. These are not for users.


def workers_of(run: Run) -> WorkerPool:
    return run._workers


def step_with_gradients(run: Run, batch: Batch) -> StepOutcome:
    """Trains on `batch`, and also reports the step's microbatches and gradients."""
    return run._train(batch, gradients=True)


def weights_of(run: Run) -> dict[str, torch.Tensor]:
    """Returns copies of the whole weights by key, as torch tensors whatever the framework."""
    return run._state.weights()
