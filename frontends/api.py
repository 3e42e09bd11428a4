"""`capture` and `compose`: from models to a graph."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from piper.errors import CaptureError
from piper.frontends.captured.batches import LossWeight
from piper.frontends.captured.model import CapturedModel, CaptureOptions
from piper.frontends.captured.specialization import NamedPart
from piper.frontends.protocol import Part
from piper.frontends.pytorch.capture.recordings import RecordedCall, keeping_recordings
from piper.frontends.registry import frontend_for
from piper.frontends.util.patterns import Patterns, as_list
from piper.frontends.watching.frozen_draws import Draws
from piper.graph import Graph, graph_for
from piper.util.progress import working
from piper.util.source_info import blame, origin_of


def capture(
    loss: Callable[[Any, Any], Any],
    model: Any,
    batch: Any,
    *,
    optimizer: Any,
    tags: Mapping[str, Patterns] | None = None,
    clip_norm: float | None = None,
    seed: int = 0,
    loss_weight: LossWeight = None,
    unsplit: Patterns = (),
    trainable: Any = None,
    compute_dtype: Any = None,
    summed: Patterns = (),
    skip_nonfinite: bool = True,
    across_rows: Literal["microbatch", "batch"] | None = None,
) -> Graph:
    """Traces one whole training step of a PyTorch or JAX model into a `Graph`.

    It changes neither the model nor the global random state. What it cannot capture faithfully, it
    refuses with a `CaptureError`. See `docs/models.md`.

    Args:
        loss: A function `loss(model, batch)` that returns a scalar, or `(scalar, aux)`.
        model: A `torch.nn.Module`, or for JAX any pytree or a Flax or Equinox model. Its weights are
            read when a plan is launched, so it may be on `meta`.
        batch: An example of one step's whole batch: arrays in any nesting of containers, with the
            samples along their first axis, or `Microbatches`.
        optimizer: The torch.optim or optax optimizer that a plain training loop would use. For PyTorch
            also a list of several, each with its own weights.
        tags: Tags for a model that has no `piper.annotate` in it, each with a pattern of module paths
            or a list of them, as in `{"LAYER": "model.layers.*"}`. `*` is one element of a path, and
            `**` any number.
        clip_norm: Scales the gradients down to this global norm.
        seed: Keys the random numbers of dropout and the like.
        loss_weight: How the losses of microbatches and replicas combine: "mean" by their numbers of
            samples, "sum", or a function from a microbatch to its weight. By default it is "mean", and
            a loss that can be seen not to be one is refused. See `docs/losses.md`.
        unsplit: Names or patterns of the batch's arrays that every microbatch gets whole.
        trainable: Patterns of the weights to train, where that is not all of them. For JAX, also
            booleans in the model's structure, a function from the model to those or from a leaf to one,
            or an NNX filter.
        compute_dtype: "bfloat16" computes matrix products and convolutions in that type. Weights,
            gradients and optimizer state stay float32.
        summed: Names or patterns of the arrays in `aux` that are added up over the microbatches, such
            as a count of tokens.
        skip_nonfinite: Whether a step whose gradients are not finite is skipped.
        across_rows: What to do with work that mixes the batch's samples, such as a contrastive loss.
            With "microbatch" it sees one microbatch at a time. With "batch" it sees all samples, under
            any microbatches and replicas. By default it is refused, or brings a warning.

    Example:
        >>> import torch, piper
        >>> model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
        >>> batch = {"x": torch.randn(16, 8), "y": torch.randn(16, 8)}
        >>> def loss(model, batch):
        ...     return (model(batch["x"]) - batch["y"]).square().mean()
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> piper.capture(loss, model, batch, optimizer=optimizer, tags={"LAYER": "*"})
        <Graph: 5 regions, 1 microbatch, 1 device; tags LAYER>
    """
    with blame(origin_of("capture")), working("capturing"):
        options = _options(
            clip_norm, seed, loss_weight, unsplit, summed, skip_nonfinite, across_rows
        )
        whole = _Unopened(loss, model, optimizer, tags, trainable)
        return graph_for(_checked_capture({"": whole}, batch, options, compute_dtype))


def _checked_capture(
    parts: Mapping[str, "_Unopened"], batch: Any, options: CaptureOptions, dtype: Any
) -> CapturedModel:
    """Captures the parts, given by their prefixes, and refuses a trace that differs from their own code."""
    named = [NamedPart(prefix, each.open()) for prefix, each in parts.items()]

    def trace() -> tuple[CapturedModel, list[RecordedCall]]:
        with keeping_recordings() as recordings:
            return _captured(named, batch, options, dtype), recordings

    draws = Draws(*((each.function, each.model) for each in parts.values()))
    try:
        model, recordings = draws.checked(
            trace, lambda traced: traced[0].whole_specialization.outline()
        )
        if recordings:
            from piper.frontends.pytorch.trace_check.comparison import compare

            example = model.example
            compare(recordings, example, lambda rows: model.specialize(rows, example.split, 1))
    finally:
        draws.restore()
    return model


def _captured(
    parts: Sequence[NamedPart], batch: Any, options: CaptureOptions, dtype: Any
) -> CapturedModel:
    """Captures the parts, with their products in the `compute_dtype` of `capture`."""
    if dtype is None:
        return CapturedModel.of(parts, batch, options)
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name != "bfloat16":
        vanishing = " In float16, small gradients vanish unless the loss is scaled."
        reason = vanishing if name == "float16" else ""
        raise CaptureError(f"compute_dtype is 'bfloat16' or None, not {dtype!r}.{reason}")
    model = CapturedModel.of(
        [NamedPart(p.prefix, p.part.narrowed(name)) for p in parts], batch, options
    )
    for key, weight in model.weights.items():
        if weight.trainable and weight.array.dtype != "float32":
            raise CaptureError(
                f"compute_dtype keeps master weights in float32, but {key} is {weight.array.dtype}.\n"
                "Convert the weights that train to float32, as model.float() does."
            )
    return model


@dataclass(frozen=True, repr=False)
class _Unopened:
    """The arguments for one part of a model, before a frontend has opened them."""

    function: Callable[..., Any]
    model: Any
    optimizer: Any
    tags: Mapping[str, Patterns] | None
    trainable: Any

    def open(self) -> Part:
        if not callable(self.function):
            kind = type(self.function).__name__
            raise CaptureError(f"The first argument is a function of (model, batch), not {kind}.")
        if not isinstance(self.tags, Mapping | None):
            raise CaptureError(
                f"tags maps tags to patterns, as in {{'LAYER': 'blocks.*'}}, not {self.tags!r}."
            )
        frontend = frontend_for(self.model, self.optimizer)
        try:
            return frontend.open(
                self.function, self.model, self.optimizer, self.tags or {}, self.trainable
            )
        except RecursionError:
            raise CaptureError(
                "The model contains itself, or is nested hundreds of levels deep.\n"
                "Keep a reference to a parent out of the model's children, as with weakref.ref, and "
                "put layers side by side in a list."
            ) from None

    def __repr__(self) -> str:
        return f"<part: {type(self.model).__name__}>"


def part(
    function: Callable[..., Any],
    model: Any,
    *,
    optimizer: Any,
    tags: Mapping[str, Patterns] | None = None,
    trainable: Any = None,
) -> _Unopened:
    """Describes one part of a model for `piper.compose`, in any framework.

    Args:
        function: The part's forward pass. The first part's takes `(model, batch)`, and each later one's
            `(model, batch, carried)`, where `carried` is what the one before returned. The last returns
            the loss.
        model: The part's own model, as for `piper.capture`.
        optimizer: The optimizer of that model.
        tags: As for `piper.capture`, with patterns within that model.
        trainable: Likewise.

    Example:
        >>> import torch, piper
        >>> def part(function):
        ...     model = torch.nn.Linear(8, 8)
        ...     return piper.part(function, model, optimizer=torch.optim.SGD(model.parameters()))
        >>> body = part(lambda model, batch: model(batch))
        >>> head = part(lambda model, batch, hidden: model(hidden).mean())
        >>> list(piper.compose({"body": body, "head": head}, torch.ones(4, 8)).types("weights"))
        ['body.weight', 'body.bias', 'head.weight', 'head.bias']
    """
    return _Unopened(function, model, optimizer, tags, trainable)


def compose(
    parts: Mapping[str, _Unopened],
    batch: Any,
    *,
    clip_norm: float | None = None,
    seed: int = 0,
    loss_weight: LossWeight = None,
    unsplit: Patterns = (),
    compute_dtype: Any = None,
    summed: Patterns = (),
    skip_nonfinite: bool = True,
    across_rows: Literal["microbatch", "batch"] | None = None,
) -> Graph:
    """Traces one training step through several parts, each with its own framework and optimizer.

    The work is tagged PART=0, PART=1 and so on, and other tags count on from part to part. Parts cannot
    share weights that train. See `docs/jax.md`.

    Args:
        parts: Results of `piper.part` by name, in the order in which they run.
        batch: An example of one step's whole batch. Every part is given it.
        clip_norm: Scales the gradients down to this norm, taken over all parts together.
        seed, loss_weight, unsplit, compute_dtype, summed, skip_nonfinite, across_rows: As for
            `piper.capture`.

    Example:
        >>> import jax.numpy as jnp, optax, torch, piper
        >>> def encode(weights, batch):  # JAX
        ...     return jnp.tanh(batch @ weights["w"])
        >>> def decode(head, batch, hidden):  # PyTorch
        ...     return head(hidden).square().mean()
        >>> head = torch.nn.Linear(8, 1)
        >>> parts = {
        ...     "encoder": piper.part(encode, {"w": jnp.eye(8)}, optimizer=optax.sgd(0.1)),
        ...     "decoder": piper.part(decode, head, optimizer=torch.optim.SGD(head.parameters())),
        ... }
        >>> piper.compose(parts, jnp.ones((4, 8))).values("PART")
        (0, 1)
    """
    with blame(origin_of("compose")), working("capturing"):
        options = _options(
            clip_norm, seed, loss_weight, unsplit, summed, skip_nonfinite, across_rows
        )
        given = parts.items() if isinstance(parts, Mapping) else ()
        if not given or not all(
            str(k).isidentifier() and isinstance(p, _Unopened) for k, p in given
        ):
            raise CaptureError(
                "The parts are a dict from names to piper.part(...), in the order that they run, as "
                "in {'encoder': piper.part(...), 'decoder': piper.part(...)}."
            )
        prefixed = {f"{name}.": each for name, each in parts.items()}
        captured = _checked_capture(prefixed, batch, options, compute_dtype)
        _check_arrays_apart(captured.parts)  # only a trace tells which arrays change
        return graph_for(captured)


def _check_arrays_apart(parts: Sequence[NamedPart]) -> None:
    """Refuses an array that two parts hold, if a step changes it in either."""
    holders_by_array: dict[int, dict[str, bool]] = {}
    for named in parts:
        name = named.prefix.rstrip(".")
        for path, array, changes in named.model_arrays():
            holders = holders_by_array.setdefault(id(array), {})
            for holder, changes_there in holders.items():
                if holder != name and (changes or changes_there):
                    shared = f"the parameter {path}" if path else "an array"
                    raise CaptureError(
                        f"The parts {holder} and {name} share {shared}, and each would train a copy of "
                        "its own.\nPut what shares weights in one part. If they only start equal, copy "
                        "the array."
                    )
            holders[name] = changes or holders.get(name, False)


def _options(
    clip_norm: Any,
    seed: Any,
    loss_weight: Any,
    unsplit: Any,
    summed: Any,
    skip_nonfinite: Any,
    across_rows: Any,
) -> CaptureOptions:
    """Checks the arguments of `capture` that apply to all parts."""
    if clip_norm is not None and not (
        isinstance(clip_norm, int | float) and 0 < clip_norm < math.inf
    ):
        raise CaptureError(f"clip_norm is a positive number or None, not {clip_norm!r}.")
    if not isinstance(seed, int):
        raise CaptureError(f"seed is an integer, not {seed!r}.")
    if not callable(loss_weight) and loss_weight not in (None, "mean", "sum"):
        raise CaptureError(f"loss_weight is 'mean', 'sum' or a function, not {loss_weight!r}.")
    if not isinstance(skip_nonfinite, bool):
        raise CaptureError(f"skip_nonfinite is True or False, not {skip_nonfinite!r}.")
    if across_rows not in (None, "microbatch", "batch"):
        raise CaptureError(f"across_rows is 'microbatch', 'batch' or None, not {across_rows!r}.")
    patterns = tuple(as_list(unsplit, "unsplit")), tuple(as_list(summed, "summed"))
    return CaptureOptions(clip_norm, seed, loss_weight, *patterns, skip_nonfinite, across_rows)
