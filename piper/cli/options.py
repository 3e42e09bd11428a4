"""The arguments that all commands on a model share, and how those commands report."""

import functools
import inspect
import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import piper
from piper.cli import models
from piper.costs.estimated import Estimated
from piper.util.limits import check_printable
from piper.util.progress import is_first_rank

Report = dict[str, Any]

_RECIPE = (
    "pp", "dp", "ep", "tp", "cp", "attention", "sequence_parallel", "sequence_splits", "zero", "chunks",
    "recompute",
)  # fmt: skip
STRATEGY = (*_RECIPE, "microbatches", "schedule", "strategy", "stages")


class Framework(StrEnum):
    """The choices of `--framework`."""

    torch = "torch"
    jax = "jax"


class Attention(StrEnum):
    """The choices of `--attention`."""

    ring = "ring"
    ulysses = "ulysses"
    gather = "gather"


def _model(help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Built-in models", show_default=False, **more)


def _strategy(help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Strategy", show_default=False, **more)


@dataclass(frozen=True)
class CommonOptions:
    """The options that choose a model and a strategy. Each field is one on the command line."""

    model: Annotated[
        str, typer.Argument(help=f"file.py:function, or one of {', '.join(models.NAMES)}.")
    ]
    framework: Annotated[Framework | None, _model("By default torch.")] = None
    layers: Annotated[int | None, _model("Another number of layers.", min=1)] = None
    rows: Annotated[int | None, _model("Of the whole batch. By default at least 16.", min=1)] = None
    pp: Annotated[int | None, _strategy("Device lists of the pipeline.", min=1)] = None
    dp: Annotated[int | None, _strategy("Replicas.", min=1)] = None
    ep: Annotated[int | None, _strategy("Replicas or devices for the experts.", min=1)] = None
    tp: Annotated[int | None, _strategy("Devices that divide each matrix.", min=1)] = None
    cp: Annotated[int | None, _strategy("Devices that share each sequence.", min=1)] = None
    attention: Annotated[Attention | None, _strategy("Under --cp. By default ring.")] = None
    sequence_parallel: Annotated[
        bool | None, _strategy("Under --tp, divide the tokens too.", "--sequence-parallel")
    ] = None
    sequence_splits: Annotated[
        int | None, _strategy("Runs of tokens in each microbatch.", min=1)
    ] = None
    zero: Annotated[int | None, _strategy("The ZeRO level.", min=0, max=3)] = None
    microbatches: Annotated[int | None, _strategy("For each replica.", min=1)] = None
    schedule: Annotated[str | None, _strategy("A name in piper.schedules.")] = None
    chunks: Annotated[int | None, _strategy("Stages on each device list.", min=1)] = None
    recompute: Annotated[bool | None, _strategy("Keep only inputs.", "--recompute")] = None
    over: Annotated[str | None, _strategy("The tag to group into stages. By default LAYER.")] = None
    strategy: Annotated[Path | None, _strategy("A JSON file, in the place of a recipe.")] = None
    stages: Annotated[int | None, _strategy("How many that file needs.", min=1)] = None
    memory_limit: Annotated[float | None, _strategy("GiB on each device.", min=0)] = None
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False

    def _refuse(self, names: tuple[str, ...], why: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise typer.BadParameter(why, param_hint=f"--{name.replace('_', '-')}")

    def __post_init__(self) -> None:
        check_printable(vars(self))
        if ":" in self.model:
            self._refuse(("framework", "layers", "rows"), "it is for the built-in models.")
        elif self.model not in models.NAMES:
            known = f"give file.py:function, or one of {', '.join(models.NAMES)}."
            raise typer.BadParameter(f"there is no model {self.model!r}: {known}")
        elif self.model == "synthetic":
            self._refuse(("framework", "rows"), "a synthetic graph has no model and no batch.")
        if not self.strategy:
            self._refuse(("stages",), "it goes with --strategy. A recipe has --pp.")
        else:
            self._refuse(_RECIPE, "it is for a recipe, and --strategy takes the place of that.")
            if not self.stages:
                self._refuse(("over",), "with --strategy, it goes with --stages.")
        names = (*piper.schedules.NAMES, "auto")
        if self.schedule and self.schedule not in names:
            raise typer.BadParameter(f"choose one of {', '.join(names)}.", param_hint="--schedule")

    def load_model(self, trains: bool, multiple: int = 1) -> models.ModelAndData:
        """Captures the model. Unless it `trains`, a built-in one gets no values for its weights.

        By default, its batch divides into `multiple` times as many microbatches as the options ask
        for.
        """
        if ":" in self.model:
            return models.from_file(self.model)
        multiple *= (self.dp or 1) * (self.microbatches or 1)
        rows = self.rows or multiple * math.ceil(16 / multiple)
        return models.built_in(self.model, self.framework or "torch", self.layers, rows, trains)

    @property
    def limit(self) -> float | None:
        """The memory limit in bytes."""
        return None if self.memory_limit is None else self.memory_limit * 2**30

    def directive(self, graph: "piper.Graph", costs: Any = None) -> "piper.Directive":
        """Returns the strategy that the options describe: a recipe, or a file with what it lacks."""
        schedule = None
        if self.schedule == "auto":
            schedule = piper.schedules.auto(costs or Estimated(), self.limit)
        elif self.schedule:
            schedule = getattr(piper.schedules, self.schedule)()
        if self.strategy:
            before = [piper.stages(self.stages, over=self.over or "LAYER")] if self.stages else []
            after = [piper.split(self.microbatches)] if self.microbatches else []
            if schedule:
                after.append(schedule)
            return piper.chain(*before, piper.load_strategy(self.strategy), *after)
        names = (*_RECIPE, "microbatches", "schedule", "over")
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        if self.attention:
            given["attention"] = self.attention.value
        if self.schedule == "auto":
            given["schedule"] = schedule
        if given and not graph.values("PP") and graph.values("LAYER"):
            given.setdefault("over", "LAYER")
        return piper.recipe(**given) if given else piper.chain()

    def compile(self, graph: "piper.Graph", costs: Any = None) -> "piper.Plan":
        return piper.compile(graph, self.directive(graph, costs), costs, self.limit)

    def say(self, text: object) -> None:
        """Prints for a person: on the first rank only, and not under --json."""
        if not self.json and is_first_rank():
            try:
                print(_writable(str(text)), flush=True)
            except BrokenPipeError:  # as after `| head`: files are still to be written
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _writable(text: str) -> str:
    """Replaces the characters that standard output's encoding lacks."""
    try:
        text.encode(sys.stdout.encoding)
    except UnicodeEncodeError:
        plain = text.translate(str.maketrans("░▓▒█▁▂▃▄▅▆▇", "-=:#__..ooO"))
        return plain.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding)
    return text


def command(function: Callable[..., Report], hidden: Sequence[str] = ()) -> Callable[..., None]:
    """Makes a command of a function that takes `CommonOptions` first, and returns a report for --json.

    In its signature, which typer reads, the fields that are not `hidden` take the first parameter's
    place.
    """
    shared = {
        name: parameter
        for name, parameter in inspect.signature(CommonOptions).parameters.items()
        if name not in hidden
    }
    specific = list(inspect.signature(function).parameters.values())[1:]

    @functools.wraps(function)
    def run(**given: Any) -> None:
        options = CommonOptions(**{name: given.pop(name) for name in shared})
        try:
            with _stdout_to_stderr() if options.json else nullcontext():
                report = function(options, **given)
        except BaseException as error:
            if options.json and not isinstance(error, typer.BadParameter):
                print(json.dumps({"error": type(error).__name__, "message": str(error)}))
            raise
        if options.json and is_first_rank():
            print(json.dumps(_finite(report), indent=1))

    parameters = [*shared.values(), *specific]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    del run.__wrapped__
    return run


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Sends standard output to standard error, including that of native code and of the workers."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _finite(value: Any) -> Any:
    """Replaces infinities and NaN, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
