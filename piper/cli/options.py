"""The options that choose a model and a strategy, which all commands on a model share."""

import math
import os
import sys
import warnings
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import piper
from piper.cli import hugging_face, models
from piper.cli.flags import refuse_given
from piper.costs.estimated import Estimated
from piper.strategy_files.csv_reading import is_csv, read_table
from piper.util.limits import check_printable
from piper.util.progress import is_first_rank

_MODEL = ("layers", "rows", "sequence", "dtype", "attention_kernel")
_RECIPE = (
    "pp", "dp", "ep", "tp", "cp", "attention", "sequence_parallel", "sequence_splits", "zero", "chunks",
    "balance", "recompute", "offload",
)  # fmt: skip
STRATEGY = (*_RECIPE, "microbatches", "schedule", "strategy", "stages")


class Framework(StrEnum):
    """The choices of `--framework`."""

    torch = "torch"
    jax = "jax"


class Dtype(StrEnum):
    """The choices of `--dtype`."""

    mixed = "mixed"
    bfloat16 = "bfloat16"
    float32 = "float32"


class AttentionKernel(StrEnum):
    """The choices of `--attention-kernel`."""

    fused = "fused"
    eager = "eager"


class Offload(StrEnum):
    """The choices of `--offload`."""

    activations = "activations"
    optimizer = "optimizer"
    weights = "weights"


_EXCHANGES = ("ring", "ulysses", "gather")
"""The choices of `--attention`."""


def _model(help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Model and batch", show_default=False, **more)


def _strategy(help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Strategy", show_default=False, **more)


@dataclass(frozen=True)
class CommonOptions:
    """The options that choose a model and a strategy. Each field is one on the command line."""

    model: Annotated[
        str,
        typer.Argument(
            help=f"file.py:function, or one of {', '.join(models.NAMES)}. For plan, simulate and "
            "search also a Hugging Face name, or a folder with a config.json."
        ),
    ]
    framework: Annotated[
        Framework | None, _model("The framework of a built-in model. By default torch.")
    ] = None
    layers: Annotated[int | None, _model("Another number of layers.", min=1)] = None
    rows: Annotated[int | None, _model("Sequences in the whole batch of a step.", min=1)] = None
    sequence: Annotated[
        int | None,
        _model("Tokens in each sequence. For Hugging Face by default up to 4,096.", min=2),
    ] = None
    dtype: Annotated[
        Dtype | None,
        _model(
            "mixed computes in bfloat16, with float32 weights and optimizer state. By default mixed "
            "for Hugging Face, and else float32."
        ),
    ] = None
    attention_kernel: Annotated[
        AttentionKernel | None,
        _model(
            "For Hugging Face. By default fused, such as flash attention. eager stores all scores."
        ),
    ] = None
    pp: Annotated[int | None, _strategy("Pipeline-parallel degree.", min=1)] = None
    dp: Annotated[int | None, _strategy("Data-parallel degree.", min=1)] = None
    ep: Annotated[int | None, _strategy("Expert-parallel degree.", min=1)] = None
    tp: Annotated[int | None, _strategy("Tensor-parallel degree.", min=1)] = None
    cp: Annotated[int | None, _strategy("Context-parallel degree.", min=1)] = None
    attention: Annotated[
        str | None,
        _strategy("The method of --cp. By default ring.", metavar=f"<{'|'.join(_EXCHANGES)}>"),
    ] = None
    sequence_parallel: Annotated[
        bool | None, _strategy("Under --tp, divide the tokens too.", "--sequence-parallel")
    ] = None
    sequence_splits: Annotated[
        int | None, _strategy("Splits each microbatch along the sequence.", min=1)
    ] = None
    zero: Annotated[int | None, _strategy("The ZeRO level.", min=0, max=3)] = None
    microbatches: Annotated[int | None, _strategy("Microbatches on each replica.", min=1)] = None
    schedule: Annotated[str | None, _strategy("A name in piper.schedules.")] = None
    chunks: Annotated[int | None, _strategy("Stages on each pipeline rank.", min=1)] = None
    balance: Annotated[
        bool | None, _strategy("Even out the stages' predicted times.", "--balance")
    ] = None
    recompute: Annotated[bool | None, _strategy("Checkpoint the activations.", "--recompute")] = (
        None
    )
    offload: Annotated[
        list[Offload] | None, _strategy("What to keep in the host's memory. Repeatable.")
    ] = None
    over: Annotated[str | None, _strategy("The tag to group into stages. By default LAYER.")] = None
    strategy: Annotated[
        Path | None,
        _strategy("A strategy as JSON, or a schedule as torch's CSV."),
    ] = None
    stages: Annotated[
        int | None, _strategy("Groups the layers into so many stages, for --strategy.", min=1)
    ] = None
    memory_limit: Annotated[
        float | None, _strategy("Refuses a plan that needs more GiB on a device.", min=0)
    ] = None
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False

    def __post_init__(self) -> None:
        check_printable(vars(self))
        self._check_model()
        if self.strategy and is_csv(str(self.strategy)):
            refuse_given(self, ["schedule", "stages", "chunks"], "the CSV file says that.")
            with warnings.catch_warnings(action="ignore"):  # it warns again when it is loaded
                table = read_table(str(self.strategy))
            object.__setattr__(self, "pp", self.pp or len(table.ranks))
            object.__setattr__(self, "microbatches", self.microbatches or table.microbatches)
        elif not self.strategy:
            refuse_given(self, ["stages"], "it goes with --strategy. A recipe has --pp.")
        else:
            refuse_given(
                self, _RECIPE, "it is for a recipe, and --strategy takes the place of that."
            )
            if not self.stages:
                refuse_given(self, ["over"], "with --strategy, it goes with --stages.")
        names = (*piper.schedules.NAMES, "auto")
        if self.schedule and self.schedule not in names:
            raise typer.BadParameter(f"choose one of {', '.join(names)}.", param_hint="--schedule")
        if self.attention not in _EXCHANGES:
            why = f"it is for --cp: one of {', '.join(_EXCHANGES)}. For the kernel, see --attention-kernel."
            refuse_given(self, ["attention"], why)

    def _check_model(self) -> None:
        if self.model == "synthetic":
            others = [name for name in ("framework", *_MODEL) if name != "layers"]
            refuse_given(self, others, "a synthetic graph has no model and no batch.")
        elif self.model in models.NAMES:
            refuse_given(self, ["attention_kernel"], "it is for the models of Hugging Face.")
        elif self.is_hugging_face:
            refuse_given(self, ["framework"], "it is for the built-in models.")
            if self.rows and self.rows < self._microbatches_in_all:
                why = f"--dp and --microbatches need at least {self._microbatches_in_all}."
                refuse_given(self, ["rows"], why)
        elif ":" in self.model:
            why = "it is for the built-in models and Hugging Face's. Your function makes its own."
            refuse_given(self, ("framework", *_MODEL), why)
        else:
            raise typer.BadParameter(
                f"there is no model {self.model!r}: give file.py:function, a Hugging Face name as "
                f"owner/name, a folder with a config.json, or one of {', '.join(models.NAMES)}."
            )

    @property
    def is_hugging_face(self) -> bool:
        """Whether the model is given by its configuration: on the Hub, in a folder or as a file."""
        if self.model in models.NAMES or self.model.endswith(".py"):
            return False
        if os.path.exists(self.model) or self.model.startswith(hugging_face.HUB):
            return True
        return "/" in self.model and ":" not in self.model

    @property
    def _microbatches_in_all(self) -> int:
        return (self.dp or 1) * (self.microbatches or 1)

    def load_model(self, trains: bool, multiple: int = 1) -> models.ModelAndData:
        """Captures the model. Unless it `trains`, a built-in one gets no values for its weights.

        By default, its batch divides into `multiple` times as many microbatches as the options ask
        for. Each has one row for Hugging Face, and a built-in model has at least 16 rows in all.
        """
        multiple *= self._microbatches_in_all
        at_least_16 = multiple * math.ceil(16 / multiple)
        if self.model in models.NAMES:
            return models.built_in(
                self.model,
                self.framework or "torch",
                self.rows or at_least_16,
                trains,
                layers=self.layers,
                sequence=self.sequence,
                dtype=self.dtype or "float32",
            )
        if not self.is_hugging_face:
            return models.from_file(self.model)
        if trains:
            raise typer.BadParameter(
                f"{self.model} gives a model's shape, which is enough for plan, simulate and search. "
                "Training takes weights and data: give file.py:function, or write a script such as "
                "examples/finetune.py."
            )
        rows = self.rows or (at_least_16 if self.strategy else multiple)
        dtype: Any = self.dtype or "mixed"
        kernels: Any = {"fused": "sdpa", "eager": "eager", None: None}
        return models.ModelAndData(
            hugging_face.capture_config(
                self.model, rows, self.sequence, dtype, kernels[self.attention_kernel], self.layers
            )
        )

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
        if self.strategy and is_csv(str(self.strategy)):
            schedule = piper.load_strategy(self.strategy)
        elif self.strategy:
            before = [piper.stages(self.stages, over=self.over or "LAYER")] if self.stages else []
            after = [piper.split(self.microbatches)] if self.microbatches else []
            if schedule:
                after.append(schedule)
            return piper.chain(*before, piper.load_strategy(self.strategy), *after)
        names = (*_RECIPE, "microbatches", "schedule", "over")
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        if self.balance:
            given["balance"] = costs or Estimated()
        if self.offload:
            given["offload"] = [each.value for each in dict.fromkeys(self.offload)]
        if self.schedule == "auto" or self.strategy:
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
