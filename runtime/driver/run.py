"""`Run`: a plan on live workers, from the user's process."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self, overload

import torch

from piper.costs import Measured
from piper.errors import BatchError, CheckpointError, LaunchError
from piper.frontends.captured.batches import Batch
from piper.frontends.captured.outline import SplitBatch
from piper.frontends.captured.ready_made import Microbatches
from piper.frontends.watching.snapshots import TRACING
from piper.plan import Plan
from piper.runtime.checkpoint.loading import Progress
from piper.runtime.checkpoint.state_source import StateSource
from piper.runtime.control import gpus
from piper.runtime.control.pool import START_UP_SECONDS, WorkerPool
from piper.runtime.control.requests import Request, WorkerInterface
from piper.runtime.driver import (
    background_save,
    checkpointing,
    exporting,
    set_parameters,
    switching,
)
from piper.runtime.driver.background_save import BackgroundSave
from piper.runtime.driver.calibration import calibrate
from piper.runtime.driver.consistency import StepRequest
from piper.runtime.driver.evaluation import EvaluationCache
from piper.runtime.driver.initial_weights import InitialWeights
from piper.runtime.driver.locking import RunLock
from piper.runtime.driver.preparation import Lookahead, PreparedBatch
from piper.runtime.driver.results import Evaluation, StepResult, loss_and_aux, step_result
from piper.runtime.driver.state_transfer import StateTransfer
from piper.runtime.driver.step import StepOutcome, StepRunner
from piper.runtime.driver.user_edits import UserEdits
from piper.util import printing
from piper.util.progress import working
from piper.util.source_info import blame, origin_of, warn

Folder = str | os.PathLike[str]


class Run:
    """A plan on live workers, which hold the weights and the optimizer's state.

    `piper.launch` makes one. Close it, or use it in a `with` block. The workers train copies, so your
    model stays as it was until `Run.write_back`. Under `torchrun`, all ranks call each method together.
    Threads may share a run, and their calls are served in turn.

    Example:
        The examples of the methods each go on from this one.

        >>> import torch, piper
        >>> model, batch = torch.nn.Linear(2, 1, bias=False), torch.ones(4, 2)
        >>> model.weight.data.fill_(1)
        tensor([[1., 1.]])
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
        >>> def loss(model, batch):
        ...     return model(batch).square().mean()
        >>> graph = piper.capture(loss, model, batch, optimizer=optimizer)
        >>> run = piper.launch(piper.compile(graph), device="cpu")
        >>> run
        <Run on cpu, device 0, at step 0>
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
        self._lookahead: Lookahead | None = None
        """Over the latest iterator that `steps` was given. It may hold a batch fetched early."""
        self._fetching_thread: int | None = None
        self._saving: BackgroundSave | None = None
        """The latest save in the background, until all ranks have waited for it together."""
        try:
            state = StateTransfer(plan, workers)
            self._step_count, self._seed = 0, state.model.options.seed
            initial_weights = initial_weights or InitialWeights(state.model)
            self._base_name = initial_weights.base_name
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
        # A loader that is asked for its batch a step early sees the count that a plain loop would show.
        return self._step_count + int(self._fetching_thread == threading.get_ident())

    @property
    def rank(self) -> int:
        """This process's number under `torchrun`, and 0 otherwise."""
        return self._workers.ranks.rank

    @property
    def data_ranks(self) -> int:
        """Into how many parts the batch is divided under `local=True`. It is 1 without `torchrun`."""
        return self._runner.splitter.replicas // len(self._runner.place.replicas)

    @property
    def data_rank(self) -> int:
        """Which of the `data_ranks` parts of the batch this process gives under `local=True`."""
        return self._runner.place.data_rank

    def step(
        self, batch: Any, profile: bool | Literal["kernels"] = False, local: bool = False
    ) -> StepResult:
        """Trains on one batch: the forward and backward passes, and the optimizer's update.

        Args:
            batch: The whole batch of one step, in the structure that was captured. Its sizes may
                differ.
            profile: True records the step's `Timeline`, and "kernels" also the kernels within each
                node.
            local: Under `torchrun`, True says that each rank gives only its own part of the batch: part
                `data_rank` of `data_ranks`. See `docs/clusters.md`.

        Example:
            Going on from the example of `Run`:

            >>> run.step(batch).loss
            4.0
            >>> result = run.step(batch, profile=True)
            >>> result.loss, result.timeline.step_time > 0
            (1.0, True)
        """
        self._check_profile(profile)
        with self._lock.held("step"):
            return step_result(self._train(batch, profile=profile, local=local))

    def steps(
        self,
        batches: Iterable[Any],
        profile: bool | Literal["kernels"] = False,
        local: bool = False,
    ) -> Iterator[StepResult]:
        """Trains on each of the batches in turn, and yields each `StepResult`.

        The next batch is fetched and prepared while the workers run the present one. Its step starts
        only when its result is asked for, so the body of the loop may do anything between two steps.
        The loader is therefore one batch ahead of the body, and must not depend on it.

        Args:
            batches: Any iterable of batches, such as a `DataLoader`.
            profile, local: As for `Run.step`.

        Example:
            Going on from the example of `Run`:

            >>> for result in run.steps([batch] * 3):
            ...     print(run.step_count, result.loss)
            1 4.0
            2 1.0
            3 0.25
        """
        self._check_profile(profile)
        is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        if not is_iterable or isinstance(batches, Mapping | Microbatches):
            raise BatchError(
                f"steps takes an iterable of batches, such as a DataLoader, not {type(batches).__name__}."
                "\nFor one batch, call step."
            )
        # A loop that was left early has taken one more batch from an iterator than it has trained on.
        lookahead = self._lookahead
        if not (lookahead and lookahead.source is batches):
            lookahead = Lookahead(batches)
        if lookahead.source is batches:
            self._lookahead = lookahead
        return self._steps(lookahead, profile, local)

    def _steps(self, batches: Lookahead, profile: bool | str, local: bool) -> Iterator[StepResult]:
        def fetch() -> None:
            self._fetching_thread = threading.get_ident()
            try:
                batches.fetch(self._runner.feeder, self._state.host, local)
            finally:
                self._fetching_thread = None

        for batch, ahead in batches:
            with self._lock.held("steps"):
                outcome = self._train(batch, ahead, fetch, profile=profile, local=local)
            del batch, ahead  # which frees its shared memory
            yield step_result(outcome)

    def evaluate(
        self, batch: Any, outputs: Callable[..., Any] | None = None, local: bool = False
    ) -> Evaluation:
        """Runs only the forward passes, with the model in its mode for evaluation. Nothing changes.

        Args:
            batch: A whole batch.
            outputs: A function `outputs(model, batch)` that takes the place of the loss function, and
                may return any arrays. It is traced at its first use, and its batch needs no labels.
            local: As for `Run.step`.

        Example:
            Going on from the example of `Run`:

            >>> run.evaluate(batch).loss
            4.0
            >>> run.evaluate(batch, outputs=lambda model, batch: model(batch).flatten()).outputs
            tensor([2., 2., 2., 2.])
        """
        with self._in_call("evaluate"):
            runner = self._evaluations.runner_for(batch, outputs)
            returned = self._run_plan(batch, "evaluate", runner, local=local).returned
        if outputs is None:
            return Evaluation(*loss_and_aux(returned))
        return Evaluation(outputs=returned)

    def gradients(self, batch: Any, local: bool = False) -> Any:
        """The whole gradients of the loss on a batch, before clipping. Nothing changes.

        Args:
            batch: A whole batch.
            local: As for `Run.step`.

        Returns:
            For PyTorch, a dict by the parameters' names, without those that have no gradient. For JAX,
            the model's structure with None for what is not trained.

        Example:
            Going on from the example of `Run`:

            >>> run.gradients(batch)
            {'weight': tensor([[4., 4.]])}
        """
        with self._in_call("gradients"):
            outcome = self._run_plan(batch, "gradients", local=local, gradients=True)
            return self._model.present("gradients", outcome.gradients)

    def parameters(self) -> Any:
        """Copies of the whole weights.

        Returns:
            For PyTorch, a dict with the names of `named_parameters()`. For JAX, a model of the captured
            one's type. For `piper.compose`, a dict of those by part.

        Example:
            Going on from the example of `Run`:

            >>> result = run.step(batch)
            >>> run.parameters()
            {'weight': tensor([[0.5000, 0.5000]])}
        """
        with self._in_call("parameters"):
            self._edits.note_parameters()
            return self._model.present("parameters", self._state.weights())

    def set_parameters(self, values: Any) -> None:
        """Gives new values to any of the weights and buffers, frozen ones included.

        The optimizer's state and your model stay as they are. If a name or a shape is refused, nothing
        changes.

        Args:
            values: All or some of what `Run.parameters` or `Run.buffers` returns.

        Example:
            Going on from the example of `Run`:

            >>> run.set_parameters({"weight": torch.tensor([[1.0, 2.0]])})
            >>> run.evaluate(batch).loss
            9.0
        """
        with blame(origin_of("run.set_parameters")), self._lock.held("set_parameters"):
            tensors = set_parameters.checked(self._model, values, self._workers)
            self._edits.apply(self._state, "set_parameters", ignored=tensors)
            self._state.put(sorted(tensors), tensors.__getitem__, 0, "set_parameters")
            self._edits.note_set(tensors)

    def buffers(self) -> dict[str, Any]:
        """Copies, by name, of the state that the forward pass changes, such as batch statistics.

        Example:
            Going on from the example of `Run`:

            >>> norm = torch.nn.BatchNorm1d(2)
            >>> graph = piper.capture(loss, norm, batch, optimizer=torch.optim.SGD(norm.parameters()))
            >>> with piper.launch(piper.compile(graph), device="cpu") as run:
            ...     result = run.step(batch)
            ...     print(run.buffers()["running_mean"])
            tensor([0.1000, 0.1000])
        """
        with self._lock.held("buffers"):
            if self._workers.alive and self._workers.ranks.size == 1:  # one rank may ask alone
                self._edits.apply(self._state, "buffers")
            return self._state.buffers()

    def write_back(self) -> Any:
        """Puts the trained weights and buffers into the captured model, and returns it.

        JAX models are immutable, except those of Flax NNX, so for them the result is a new model.

        Example:
            Going on from the example of `Run`:

            >>> result = run.step(batch)
            >>> model.weight.tolist()
            [[1.0, 1.0]]
            >>> run.write_back().weight.tolist()
            [[0.5, 0.5]]
        """
        with self._in_call("write_back"), TRACING:
            returned = self._state.write_back()
            self._edits.note_write_back(returned)
            return returned

    def export(self, folder: Folder) -> None:
        """Writes the weights as safetensors files, as the Hugging Face hub keeps them.

        A model of transformers loads back with `from_pretrained`. Of a PEFT model, it writes the
        adapter. The optimizer's state is left out; `Run.save` keeps that. See `docs/weights.md`.

        Args:
            folder: Where to write. An earlier export there is replaced, and other files are left alone.

        Example:
            Going on from the example of `Run`:

            >>> from safetensors.torch import load_file
            >>> run.export("weights")
            >>> load_file("weights/model.safetensors")
            {'weight': tensor([[1., 1.]])}
        """
        with blame(origin_of("run.export")), self._in_call("export"), working("exporting"):
            exporting.export(self._state, Path(folder).expanduser(), self._base_name)

    @overload
    def save(
        self, folder: Folder, extra: Any = None, *, background: Literal[False] = False
    ) -> None: ...

    @overload
    def save(
        self, folder: Folder, extra: Any = None, *, background: Literal[True]
    ) -> BackgroundSave: ...

    def save(
        self, folder: Folder, extra: Any = None, *, background: bool = False
    ) -> BackgroundSave | None:
        """Writes a checkpoint, which any strategy on any number of devices can load.

        It holds the weights, the buffers, the optimizer's state, the step count and the seed. If the
        save is interrupted, the folder has the old checkpoint or the new one. See
        `docs/checkpoints.md`.

        Args:
            folder: Where to write. An earlier checkpoint there is replaced.
            extra: Your own state, which `Run.load` returns: numbers, text and arrays in any nesting,
                such as a scheduler's `state_dict()`.
            background: True returns a `BackgroundSave` once the state has been copied to the hosts'
                memory, and writes the files while the run goes on. If that fails, its `wait` raises, or
                else the run's next `step`, `save`, `load`, `switch` or `close` does.

        Example:
            Going on from the example of `Run`:

            >>> run.save("checkpoint", extra={"epoch": 1})
            >>> piper.load_checkpoint("checkpoint", model).extra
            {'epoch': 1}
        """
        if not isinstance(background, bool):
            raise LaunchError(f"background is True or False, not {background!r}.")
        with blame(origin_of("run.save")), self._in_call("save"), working("saving"):
            self._finish_saving("save")
            save = checkpointing.save_in_background if background else checkpointing.save
            self._saving = save(self._state, Path(folder), self._progress(), extra)
            return self._saving

    def load(self, folder: Folder) -> Any:
        """Goes on from a checkpoint, and returns the `extra` that was saved with it.

        A checkpoint that is damaged or of another model raises a `CheckpointError`, and nothing
        changes.

        Args:
            folder: What `Run.save` wrote, under any strategy. It may also be a checkpoint of
                `torch.distributed.checkpoint` or of orbax that has an optimizer's state.

        Example:
            Going on from the example of `Run`:

            >>> run.save("checkpoint", extra={"epoch": 1})
            >>> result = run.step(batch)
            >>> run.load("checkpoint"), run.step_count
            ({'epoch': 1}, 0)
        """
        path = Path(folder).expanduser()
        with blame(origin_of("run.load")), self._lock.held("load"), working("loading"):
            self._finish_saving("load")
            with checkpointing.opened(self._state, path, self._seed) as (source, progress, extra):
                state = StateTransfer(self.plan, self._workers)
                state.check_fit(source, progress, f"The checkpoint in {folder}")
                for named in self._model.parts:
                    named.part.keeper.resume(progress.descriptions[named.prefix])
                self._replace_state(state, source, progress)
        return extra

    def switch(self, plan: Plan) -> None:
        """Goes on under another strategy, with the same weights, optimizer state and step count.

        The workers stay, unless the plan needs a device that has none. If the plan is refused, nothing
        changes.

        Args:
            plan: Another plan of the same model.

        Example:
            Going on from the example of `Run`:

            >>> run.step(batch).loss
            4.0
            >>> run.switch(piper.compile(graph, piper.recipe(microbatches=2)))
            >>> run.step(batch).loss
            1.0
        """
        with blame(origin_of("run.switch")), self._in_call("switch"), working("switching"):
            self._finish_saving("switch")
            old, progress = self._workers, self._progress()
            new = switching.workers_for(plan, old)
            try:
                state = StateTransfer(plan, new)
                with self._state.staged("switch", optimizer=True, on_replicas=True) as source:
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
        """Times the kernels and the links, and returns them as costs for `piper.simulate`.

        It trains on the example batch that was captured, and then puts the weights and the optimizer's
        state back as they were.

        Args:
            steps: How many steps to time, after two that warm up.

        Example:
            Going on from the example of `Run`:

            >>> costs = run.calibrate()
            >>> piper.simulate(run.plan, costs).step_time > 0
            True
        """
        if not isinstance(steps, int) or steps < 1:
            raise LaunchError(f"Calibration needs at least one step, not {steps!r}.")
        self._warn_if_sharing()

        def timeline(example: Batch) -> Any:
            return self._run_plan(example, "calibrate", update=True, profile=True).timeline

        with self._in_call("calibrate"):
            return calibrate(self.plan, self._workers, self._model.example, timeline, steps)

    def close(self) -> None:
        """Ends the workers, and with them the trained weights. Closing twice is harmless.

        It first waits for a save in the background.

        Example:
            Going on from the example of `Run`:

            >>> run.close()
            >>> run
            <Run on cpu, device 0, closed>
        """
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        awaited = self._saving

        def close() -> None:
            try:
                if self._saving is not awaited:  # another thread has begun it meanwhile
                    finish_saving()
            finally:
                self._workers.close(error)

        def finish_saving() -> None:
            try:
                background_save.finish(self._saving)
            except CheckpointError as failure:
                if error is None or isinstance(error, SystemExit):
                    raise
                warn(str(failure))  # to raise it would hide the error that ends the block

        try:
            finish_saving()
        finally:
            if self._owns_workers:
                self._lock.close(close, lambda: self._workers.ranks.interrupt())

    def __repr__(self) -> str:
        status = f"at step {self._step_count}" if self._workers.alive else "closed"
        return f"<Run on {self.device}, {printing.devices(self.plan.devices)}, {status}>"

    @contextmanager
    def _in_call(self, call: str) -> Iterator[None]:
        """Takes the run's lock, and applies the user's edits to the model since the last call."""
        with self._lock.held(call):
            self._edits.apply(self._state, call)
            yield

    def _finish_saving(self, call: str) -> None:
        """Waits for the save in the background. If one rank has yet to raise its failure, all do."""
        if saving := self._saving:
            try:
                self._workers.run_on_all_ranks(
                    call, lambda: background_save.finish(saving), START_UP_SECONDS
                )
            finally:
                if saving.done():
                    self._saving = None

    def _look_before_step(self) -> bool:
        """Raises if the save in the background has failed. Returns whether the model has been edited."""
        background_save.raise_if_failed(self._saving)
        return self._edits.look()

    def _warn_if_sharing(self) -> None:
        if self._workers.shares_gpus:
            warn(gpus.TIMES_MEAN_NOTHING)

    def _check_profile(self, profile: object) -> None:
        if profile not in (False, True, "kernels"):
            raise LaunchError(f"profile is False, True or 'kernels', not {profile!r}.")
        if profile:
            self._warn_if_sharing()

    def _request(self, name: str, **options: Any) -> StepRequest:
        self._workers.options.warn_of_changes()
        return StepRequest(name, self._seed, self._step_count, **options)

    def _run_plan(
        self, batch: Any, name: str, runner: StepRunner | None = None, **options: Any
    ) -> StepOutcome:
        runner, host = runner or self._runner, self._state.host
        step = runner.agree(batch, self._request(name, **options), host)
        assert step
        return runner.run(step, host)

    def _train(
        self,
        batch: Any,
        ahead: PreparedBatch | None = None,
        meanwhile: Callable[[], None] | None = None,
        **options: Any,
    ) -> StepOutcome:
        """Takes a step.

        To save a collective, the ranks look for the user's edits as they agree on the step. Only if
        one has found any do they apply those, and agree again.
        """
        runner, host = self._runner, self._state.host
        request = self._request("step", update=True, **options)
        try:
            step = runner.agree(batch, request, host, self._look_before_step, ahead)
        except CheckpointError:
            with suppress(CheckpointError):  # another rank may have heard of the failure first
                background_save.finish(self._saving)
            raise
        if step is None:
            self._edits.apply(self._state, "step")
            step = runner.agree(batch, request, host, ahead=ahead)
        assert step
        outcome = runner.run(step, host, meanwhile)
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


def step_with_gradients(run: Run, batch: Batch) -> tuple[SplitBatch, StepOutcome]:
    """Trains on `batch`. Returns all the step's microbatches, and an outcome with its gradients."""
    split = run._runner.splitter.split(batch, run._state.host, run._seed, run._step_count)
    return split, run._train(batch, gradients=True)


def weights_of(run: Run) -> dict[str, torch.Tensor]:
    """Returns copies of the whole weights by key, as torch tensors whatever the framework."""
    return run._state.weights()
