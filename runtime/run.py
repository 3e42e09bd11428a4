"""`Run`: a plan on live workers, from the user's process."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self

from piper import printing
from piper.costs import Measured
from piper.errors import LaunchError
from piper.frontends import settings
from piper.origin import blame, origin_of
from piper.plan import Plan
from piper.progress import working
from piper.runtime import agreement, gpus, readiness
from piper.runtime.calibrating import calibrate
from piper.runtime.evaluations import Evaluations
from piper.runtime.passes import Outcome, Passes, Turn
from piper.runtime.residence import Residence
from piper.runtime.storage import generations, loading
from piper.runtime.storage.loading import Progress
from piper.runtime.storage.origins import Origins
from piper.runtime.storage.stock import Stock
from piper.runtime.workers import START_UP_SECONDS, Workers
from piper.timeline import Timeline

Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    """The global norm of the gradients, before clipping."""
    aux: Any = None
    """What the loss function returned beside the loss, for the whole batch."""
    timeline: Timeline | None = None
    """Present if the step was profiled."""
    dropped: int = 0
    """How many times a token went without one of its experts, under `shard(..., drop=True)`."""
    skipped: bool = False
    """Whether the gradients were not finite, so that no weight, buffer or optimizer state changed."""


@dataclass(frozen=True)
class Evaluation:
    """Either the loss and `aux`, or what `outputs=` returned."""

    loss: float | None = None
    aux: Any = None
    outputs: Any = None


def loss_and_aux(returned: Any) -> Sequence[Any]:
    return (returned, None) if isinstance(returned, float) else returned


class Run:
    """A plan on live workers. `launch` makes one; close it, or use it in a `with` block.

    Under `torchrun`, all ranks call each method together.
    """

    def __init__(
        self, plan: Plan, workers: Workers, owns_workers: bool, origins: Origins | None = None
    ) -> None:
        self._workers, self._owns_workers = workers, owns_workers
        try:
            residence = Residence(plan, workers)
            self._step_count, self._seed = 0, residence.model.options.seed
            self._move_in(residence, (origins or Origins(residence.model)).stock(workers))
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def _move_in(self, residence: Residence, stock: Stock) -> None:
        residence.fill(stock)
        self._residence, self._workers = residence, residence.workers
        self._model, self._passes = residence.model, Passes(residence.plan, residence.workers)
        self._evaluations = Evaluations(self._passes, residence.workers)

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
        return self.plan.graph._work.replicas if self._workers.ranks.size > 1 else 1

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
        done = self._train(batch, profile=profile, local=local)
        loss, aux = loss_and_aux(done.returned)
        return StepResult(loss, done.grad_norm, aux, done.timeline, done.dropped, not done.updated)

    def evaluate(
        self, batch: Any, outputs: Callable[..., Any] | None = None, local: bool = False
    ) -> Evaluation:
        """The loss on `batch` in the model's mode for evaluation, by forward passes only.

        `outputs(model, batch)` takes the place of the loss function, and may return any arrays.
        """
        passes = self._evaluations.passes(batch, outputs)
        returned = self._pass(batch, "evaluate", passes, local=local).returned
        return Evaluation(outputs=returned) if outputs else Evaluation(*loss_and_aux(returned))

    def gradients(self, batch: Any, local: bool = False) -> Any:
        """The whole gradients of the loss on `batch`, before clipping. Nothing changes."""
        outcome = self._pass(batch, "gradients", local=local, gradients=True)
        return self._model.present("gradients", outcome.gradients)

    def parameters(self) -> Any:
        """Copies of the whole weights, as `named_parameters` names them."""
        return self._model.present("parameters", self._residence.weights())

    def buffers(self) -> dict[str, Any]:
        """Copies, by name, of the state that the forward pass changes, such as batch statistics."""
        model, host = self._model, self._residence.host
        parts = {name: model.parts[model.all_weights[name].part].part for name in model.state_names}
        return {name: part.keeper.native(host[name].clone()) for name, part in parts.items()}

    def write_back(self) -> Any:
        """Puts the trained weights and buffers into the captured model, and returns it.

        A JAX model that cannot change, as none but NNX's can, is returned as a new one.
        """
        return self._residence.write_back()

    def export(self, folder: Folder) -> None:
        """Writes the weights as the Hugging Face hub keeps them, one file at a time."""
        with blame(origin_of("run.export")), working("exporting"):
            self._residence.export(Path(folder).expanduser())

    def save(self, folder: Folder, extra: Any = None) -> None:
        """Writes a checkpoint that any strategy can load, in the place of the one in `folder`.

        `extra` is yours: numbers, text and arrays in any nesting, such as a scheduler's `state_dict()`.
        """
        with blame(origin_of("run.save")), working("saving"):
            self._residence.save(Path(folder), self._progress(), extra)

    def load(self, folder: Folder) -> Any:
        """Goes on from a checkpoint, and returns its `extra`. If it is refused, nothing changes."""
        ranks, native = self._workers.ranks, self._model.parts[-1].part.keeper.native
        with (
            blame(origin_of("run.load")),
            working("loading"),
            generations.reading_together(Path(folder).expanduser(), ranks, "load") as saved,
        ):
            own_files = saved.files[ranks.rank :: ranks.size]
            self._workers.together("load", lambda: saved.verify(own_files), START_UP_SECONDS)
            stock, progress = loading.contents(saved, native)
            extra = loading.extra_of(saved, native, ranks.rank, ranks.size)
            residence = Residence(self.plan, self._workers)
            self._check_fit(residence, stock, progress, f"The checkpoint in {folder}")
            for named in self._model.parts:
                named.part.keeper.resume(progress.descriptions[named.prefix])
            self._replace(residence, stock, progress)
        return extra

    def switch(self, plan: Plan) -> None:
        """Goes on under another plan of the same model. If it is refused, nothing changes.

        The workers stay, unless the plan needs a device that has none.
        """
        with blame(origin_of("run.switch")), working("switching"):
            old, progress = self._workers, self._progress()
            old.together("switch", lambda: readiness.check(plan, old.kind, old.ranks, old.options))
            agreement.check_plans(plan, old.ranks)
            devices = sorted({*plan.devices, *old.devices})
            if old.ranks.size > 1 and plan.devices != old.devices:
                raise LaunchError(
                    f"Under torchrun the plan must use {printing.devices(old.devices)}."
                )
            new = old
            if len(devices) > len(old.devices):
                old.ask(dict.fromkeys(old.devices, ("empty_cache", ())))
                new = Workers(devices, old.kind, old.timeout, options=old.options)
            try:
                residence = Residence(plan, new)
                with self._residence.stock("switch", optimizer=True) as stock:
                    self._check_fit(residence, stock, progress, "The run")
                    if repr(residence.descriptions()) != repr(progress.descriptions):
                        warnings.warn(
                            "The plan's optimizer has other settings, which now hold.", stacklevel=2
                        )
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
        example, shared = self._model.example, self._workers.ranks.size > 1
        if shared:
            example = example.holding(
                self._workers.from_first("calibrate", lambda: example.tree.leaves)
            )

        def timeline() -> Any:
            return self._pass(example, "calibrate", update=True, profile=True).timeline

        return calibrate(self.plan, self._workers, timeline, steps)

    def close(self) -> None:
        """Ends the workers, and with them the trained weights. Closing twice is harmless."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._owns_workers:
            self._workers.close(error)

    def __repr__(self) -> str:
        status = f"at step {self._step_count}" if self._workers.alive else "closed"
        return f"<Run on {self.device}, {printing.devices(self.plan.devices)}, {status}>"

    def _warn_if_sharing(self) -> None:
        if self._workers.shares_gpus:
            warnings.warn(gpus.TIMES_MEAN_NOTHING, stacklevel=3)

    def _pass(self, batch: Any, name: str, passes: Passes | None = None, **wanted: Any) -> Outcome:
        since_launch = settings.changed_since(self._workers.options.settings)
        # torch itself reorders the backends of attention, when it first uses one on a GPU.
        if changed := [name for name in since_launch if name != settings.PRIORITY]:
            warnings.warn(
                f"torch.{changed[0]} has changed since launch, which does not reach the workers. "
                "Set it before launch.",
                stacklevel=4 if name == "step" else 3,
            )
        turn = Turn(name, self._seed, self._step_count, **wanted)
        return (passes or self._passes).run(batch, turn, self._residence.host, self.data_rank)

    def _train(self, batch: Any, **wanted: Any) -> Outcome:
        outcome = self._pass(batch, "step", None, update=True, **wanted)
        if outcome.updated:
            self._residence.host.update(outcome.state)
        self._step_count += 1
        return outcome

    def _progress(self) -> Progress:
        return Progress(self._step_count, self._seed, self._residence.descriptions())

    def _check_fit(self, residence: Residence, stock: Stock, progress: Progress, what: str) -> None:
        def check() -> None:
            loading.check_fit(residence.model, stock, progress, what)
            residence.wanted(stock)

        self._workers.together("the check of the state", check)

    def _hand_over(self, residence: Residence, stock: Stock, progress: Progress) -> None:
        """To other workers, which need the memory of the same GPUs. If they fail, the old ones go on."""
        old = self._workers
        old.ask(dict.fromkeys(old.devices, ("vacate", ())), START_UP_SECONDS)
        try:
            self._replace(residence, stock, progress)
        except BaseException:
            if old.alive:
                self._replace(Residence(self.plan, old), stock, progress)
            raise

    def _replace(self, residence: Residence, stock: Stock, progress: Progress) -> None:
        """If this is interrupted, workers are left with half of each state, and so must end."""
        try:
            self._move_in(residence, stock)
        except BaseException as error:
            residence.workers.close(error)
            raise
        self._step_count, self._seed = progress.step_count, progress.seed
