"""Reads a checkpoint, for a run or for the plain model."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from piper.errors import CheckpointError
from piper.frontends.captured.model import CapturedModel, of_part
from piper.frontends.registry import frontend_for
from piper.frontends.state.state_dict import StateDictAdapter, differing
from piper.runtime.checkpoint import generations, manifest
from piper.runtime.checkpoint.manifest import Manifest
from piper.runtime.checkpoint.state_source import StateSource
from piper.util import printing
from piper.util.source_info import blame, origin_of


@dataclass(frozen=True)
class Progress:
    """What a run is beside its arrays."""

    step_count: int
    seed: int
    descriptions: Mapping[str, Any]
    """Of each part's optimizer, by the part's prefix."""


def contents(
    saved: Manifest, native: Callable[[torch.Tensor], Any]
) -> tuple[StateSource, Progress]:
    fields = saved.contents
    parts = saved.decode(fields["optimizers"], native)
    arrays = {k: a for k, a in saved.arrays.items() if not k.startswith(manifest.VALUE)}
    with manifest.interpreting(saved.folder):
        notes = {prefix: dict(own["notes"]) for prefix, own in parts.items()}
        descriptions = {prefix: own["description"] for prefix, own in parts.items()}
    stock = StateSource(arrays, lambda keys: saved.stored, notes)
    return stock, Progress(fields["step_count"], fields["seed"], descriptions)


def extra_of(saved: Manifest, native: Callable[[torch.Tensor], Any], rank: int, ranks: int) -> Any:
    extras = saved.contents["extra"]
    if len(extras) not in (1, ranks):
        warnings.warn(
            f"Each of {len(extras)} ranks saved an extra of its own. All get that of rank 0.",
            stacklevel=3,
        )
    with manifest.interpreting(saved.folder):
        return saved.decode(extras[rank if len(extras) == ranks else 0], native)


def misfit(
    stock: StateSource, progress: Progress, prefix: str, keeper: StateDictAdapter, optimizer: bool
) -> str | None:
    """Why the stock's part `prefix` is not `keeper`'s, as the end of a sentence."""
    if prefix not in stock.notes:
        parts = [each.rstrip(".") for each in stock.notes if each]
        return f"is of {f'the parts {printing.some(parts)}' if parts else 'a model with no parts'}"
    ours = {prefix + portion.key: portion.whole for portion in keeper.portions().values()}
    theirs = {prefix + key: array for key, array in of_part(prefix, stock.weights).items()}
    if (problem := differing(theirs, ours)) or not optimizer:
        return problem
    try:
        problem = keeper.difference(progress.descriptions[prefix], stock.optimizer(prefix))
    except (AttributeError, KeyError, TypeError):
        problem = "is damaged"
    return problem and f"has an optimizer state that {problem}"


def check_fit(model: CapturedModel, stock: StateSource, progress: Progress, what: str) -> None:
    """Refuses a stock that is not of `model` and its optimizers. `what` names it."""
    problems = (misfit(stock, progress, p.prefix, p.part.keeper, True) for p in model.parts)
    problem = next(filter(None, problems), None)
    if not problem and len(stock.notes) > len(model.parts):
        problem = "has more parts"
    if problem:
        raise CheckpointError(
            f"{what} does not fit the plan's model: it {problem}.\nNothing was changed."
        )


@dataclass(frozen=True, repr=False)
class Loaded:
    """What `load_checkpoint` returns."""

    model: Any
    optimizer: Any
    """A PyTorch optimizer, or an optax optimizer's state."""
    step_count: int
    extra: Any

    def __repr__(self) -> str:
        return f"<Loaded: {type(self.model).__name__} at step {self.step_count}>"


def load_checkpoint(
    folder: str | os.PathLike[str], model: Any, optimizer: Any = None, *, part: str | None = None
) -> Loaded:
    """Loads what `run.save` wrote into a plain model, with no workers.

    PyTorch models and optimizers and NNX modules change in place. For any other JAX model, and for
    optax's state, use the result's. `part` names one part of a checkpoint of `compose`.
    """
    with (
        blame(origin_of("load_checkpoint")),
        generations.reading(Path(folder).expanduser()) as saved,
    ):
        keeper = frontend_for(model, optimizer).keep(model, optimizer)
        prefix = f"{part}." if part else ""
        saved.verify(saved.files)
        stock, progress = contents(saved, keeper.native)
        extra = extra_of(saved, keeper.native, 0, 1)
        if problem := misfit(stock, progress, prefix, keeper, optimizer is not None):
            raise CheckpointError(f"The checkpoint in {folder} {problem}.\nNothing was loaded.")
        model = keeper.write_back(lambda key: stock.whole(prefix + key))
        if optimizer is not None:
            optimizer = keeper.restore_optimizer(
                progress.descriptions[prefix], stock.optimizer(prefix)
            )
        return Loaded(model, optimizer, progress.step_count, extra)
