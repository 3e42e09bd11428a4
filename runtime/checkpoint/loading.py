"""Reads a checkpoint, for a run or for the plain model."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from piper.errors import CheckpointError
from piper.frontends.captured.model import CapturedModel, of_part
from piper.frontends.registry import frontend_for
from piper.frontends.state.state_dict import StateDictAdapter, differing
from piper.runtime.checkpoint import generations, in_flight, manifest, strategy_state
from piper.runtime.checkpoint.manifest import Manifest
from piper.runtime.checkpoint.state_source import StateSource
from piper.util import printing
from piper.util.source_info import blame, origin_of, warn


@dataclass(frozen=True)
class Progress:
    """A run's state other than its arrays."""

    step_count: int
    seed: int
    descriptions: Mapping[str, Any]
    """The settings of each part's optimizer, by the part's prefix."""


def contents(
    saved: Manifest, native: Callable[[torch.Tensor], Any]
) -> tuple[StateSource, Progress]:
    """Returns the state in a checkpoint. `native` makes arrays of the model's framework."""
    fields = saved.contents
    parts = saved.decode(fields["optimizers"], native)
    arrays = {k: a for k, a in saved.arrays.items() if not k.startswith(manifest.VALUE)}
    with manifest.interpreting(saved.folder):
        islands = [dict(saved.decode(each, native)) for each in saved.island_notes]
        notes = {prefix: dict(part["notes"]) for prefix, part in parts.items()}
        descriptions = {prefix: part["description"] for prefix, part in parts.items()}
    source = StateSource(
        arrays, lambda keys: {key: saved.stored[key] for key in keys}, notes, island_notes=islands
    )
    return source, Progress(fields["step_count"], fields["seed"], descriptions)


def extra_of(saved: Manifest, native: Callable[[torch.Tensor], Any], rank: int, ranks: int) -> Any:
    """Returns the `extra` that was saved for one of so many ranks."""
    extras = saved.contents["extra"]
    if len(extras) not in (1, ranks):
        warn(f"Each of {len(extras)} ranks saved an extra of its own. All get that of rank 0.")
    with manifest.interpreting(saved.folder):
        return saved.decode(extras[rank if len(extras) == ranks else 0], native)


def misfit(
    source: StateSource, progress: Progress, prefix: str, adapter: StateDictAdapter, optimizer: bool
) -> str | None:
    """Says why the source's part `prefix` does not fit `adapter`'s model, as the end of a sentence.

    Returns None if it fits.
    """
    if prefix not in source.notes:
        parts = [other.rstrip(".") for other in source.notes if other]
        if not parts:
            return "is of a model with no parts"
        return f"is of the parts {printing.some(parts)}"
    wanted = {prefix + shard.key: shard.whole for shard in adapter.portions().values()}
    present = {prefix + key: array for key, array in of_part(prefix, source.weights).items()}
    problem = differing(present, wanted)
    if problem or not optimizer:
        return problem
    try:
        problem = adapter.difference(progress.descriptions[prefix], source.optimizer(prefix))
    except (AttributeError, KeyError, TypeError):
        problem = "is damaged"
    return f"has an optimizer state that {problem}" if problem else None


def check_fit(model: CapturedModel, source: StateSource, progress: Progress, what: str) -> None:
    """Refuses a source that is not of `model` and its optimizers. `what` names it."""
    problems = (misfit(source, progress, p.prefix, p.part.keeper, True) for p in model.parts)
    problem = next(filter(None, problems), None)
    if not problem and len(source.notes) > len(model.parts):
        problem = "has more parts"
    if problem:
        raise CheckpointError(
            f"{what} does not fit the plan's model: it {problem}.\nNothing was changed."
        )


@dataclass(frozen=True, repr=False)
class Loaded:
    """What `piper.load_checkpoint` returns.

    Attributes:
        model: The model, with the checkpoint's weights and buffers.
        optimizer: A PyTorch optimizer or the list of them, or an optax optimizer's state. None if no
            optimizer was given.
        step_count: How many steps the run had taken.
        extra: What was given to `Run.save` as `extra`.
    """

    model: Any
    optimizer: Any
    step_count: int
    extra: Any

    def __repr__(self) -> str:
        return f"<Loaded: {type(self.model).__name__} at step {self.step_count}>"


def load_checkpoint(
    folder: str | os.PathLike[str], model: Any, optimizer: Any = None, *, part: str | None = None
) -> Loaded:
    """Loads a checkpoint of `Run.save` into a plain model, with no workers.

    PyTorch models and optimizers and Flax NNX modules change in place. For any other JAX model, and for
    optax's state, use those of the result.

    Args:
        folder: The checkpoint.
        model: A model with the weights' names, shapes and types.
        optimizer: Its optimizer, if that is to go on from the checkpoint too.
        part: For a checkpoint of `piper.compose`, the name of the part that `model` is.

    Example:
        >>> import torch, piper
        >>> model, batch = torch.nn.Linear(8, 1), torch.ones(4, 8)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        >>> def loss(model, batch):
        ...     return model(batch).square().mean()
        >>> graph = piper.capture(loss, model, batch, optimizer=optimizer)
        >>> with piper.launch(piper.compile(graph), device="cpu") as run:
        ...     result = run.step(batch)
        ...     run.save("checkpoint")
        >>> piper.load_checkpoint("checkpoint", model, optimizer).step_count
        1
        >>> loss(model, batch).item() < result.loss
        True
    """
    in_flight.wait_for(Path(folder).expanduser())
    with (
        blame(origin_of("load_checkpoint")),
        generations.reading(Path(folder).expanduser()) as saved,
    ):
        adapter = frontend_for(model, optimizer).keep(model, optimizer)
        prefix = f"{part}." if part else ""
        saved.verify(saved.files)
        source, progress = contents(saved, adapter.native)
        extra = extra_of(saved, adapter.native, 0, 1)
        if problem := misfit(source, progress, prefix, adapter, optimizer is not None):
            raise CheckpointError(f"The checkpoint in {folder} {problem}.\nNothing was loaded.")
        what = f"The checkpoint in {folder}"
        for text in strategy_state.left_by_plain_reader(what, saved.arrays, saved.islands):
            warn(text)
        model = adapter.write_back(lambda key: source.whole(prefix + key))
        if optimizer is not None:
            optimizer = adapter.restore_optimizer(
                progress.descriptions[prefix], source.optimizer(prefix)
            )
        return Loaded(model, optimizer, progress.step_count, extra)
