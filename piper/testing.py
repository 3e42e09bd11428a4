"""`check`: compares a step of a plan with the plain single-device step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from piper.errors import PiperError
from piper.frontends.captured.batches import Batch, Microbatch, by_island
from piper.frontends.captured.feeds import recount
from piper.frontends.captured.islands import as_one_batch
from piper.frontends.captured.microbatching import BatchSplitter
from piper.frontends.captured.model import CapturedModel, of_part
from piper.frontends.captured.outline import SplitBatch
from piper.frontends.captured.ready_made import ReadyMadeBatch
from piper.frontends.protocol import Reference
from piper.frontends.util.arrays import on_host
from piper.frontends.util.torch_settings import full_precision
from piper.frontends.util.trees import Tree
from piper.graph import Graph, ir_of
from piper.plan import Plan, check_plan, compile
from piper.runtime.control import gpus
from piper.runtime.driver.launch import launch
from piper.runtime.driver.results import loss_and_aux
from piper.runtime.driver.run import Run, step_with_gradients, weights_of
from piper.runtime.driver.step import splitter_of
from piper.util import printing
from piper.util.progress import working
from piper.util.source_info import blame, origin_of

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True, repr=False)
class Check:
    """What `piper.check` returns: how far a plan's step is from the plain model's. It is true if `ok`.

    Each error is relative: the norm of the difference over the norm of the plain value.

    Attributes:
        loss: The error of the loss.
        gradients: The error of each gradient, by the weight's name.
        weights: The error of each weight after the update.
        tolerance: The largest error that is `ok`.
    """

    loss: float
    gradients: Mapping[str, float]
    weights: Mapping[str, float]
    tolerance: float
    _reference: str = "the plain step"
    _rules: tuple[str, ...] = ()
    """The names of the rules that ran in the step."""

    @property
    def ok(self) -> bool:
        """Whether every error is within the tolerance."""
        errors = (self.loss, *self.gradients.values(), *self.weights.values())
        return all(error <= self.tolerance for error in errors)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        rows = [["  loss", f"{self.loss:.1e}", ""]]
        for kind, errors in (("gradients", self.gradients), ("weights", self.weights)):
            worst = max(errors, key=errors.__getitem__)
            rows.append([f"  {kind}", f"{errors[worst]:.1e}", f"at worst, in {worst}"])
        verdict = "equals" if self.ok else "DIFFERS from"
        lines = [
            f"The plan {verdict} {self._reference}, to {self.tolerance:g}:",
            printing.table(rows),
        ]
        if self._rules and not self.ok:
            lines.append(f"Its rules may be meant to differ: {printing.some(self._rules)}.")
        return "\n".join(lines)


def check(
    plan: Plan,
    batch: Any,
    *,
    device: str = "auto",
    tolerance: float | None = None,
    compile_kernels: bool = False,
    share_gpus: bool = False,
) -> Check:
    """Runs one step of a plan and one of the plain model, and compares loss, gradients and weights.

    Dropout and TF32 are off on both sides, and your model and optimizer stay as they are. The plain
    optimizer is given the plan's gradients, since Adam turns rounding noise in a gradient into a whole
    step.

    The plain step takes the whole batch at once, with these exceptions:

    - It loops over the plan's microbatches if the model was captured with `across_rows="microbatch"`,
      or if all that depends on them is BatchNorm, changing buffers or `piper.rng()`. In that loop each
      microbatch counts its own tokens, on both sides.
    - With islands, it takes the first island's samples, and is compared with that island.
    - `Microbatches` that differ only in their numbers of samples are joined. Of others, it adds up the
      losses, each weighted by its tokens.

    Args:
        plan: From `piper.compile`.
        batch: The batch of the step.
        device, compile_kernels, share_gpus: As for `piper.launch`.
        tolerance: The largest relative error that passes. By default it is 1e-9 for a model in float64,
            1e-6 if that computes a part in float32, 1e-5 for one in float32, and 5e-2 if it uses 16
            bits.

    Example:
        >>> import torch, piper
        >>> model, batch = torch.nn.Linear(8, 1), torch.ones(4, 8)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        >>> def loss(model, batch):
        ...     return model(batch).square().mean()
        >>> graph = piper.capture(loss, model, batch, optimizer=optimizer)
        >>> plan = piper.compile(graph, piper.recipe(microbatches=2, recompute=True))
        >>> piper.check(plan, batch, device="cpu").ok
        True
    """
    with blame(origin_of("check")), working("checking"), full_precision():
        plan = without_dropout(plan, batch)
        if device != "cpu" and gpus.count():
            plan = in_full_precision(plan)
        with launch(plan, device, compile_kernels=compile_kernels, share_gpus=share_gpus) as run:
            return check_run(run, batch, tolerance)


def without_dropout(plan: Plan, batch: Any) -> Plan:
    """Returns `plan` for its model with dropout off. Refuses what `check` cannot compare."""
    ir = ir_of(check_plan(plan).graph)
    model = ir.model
    if not isinstance(model, CapturedModel):
        return plan
    if empty := [key for key, array in model.arrays().items() if array.is_meta]:
        raise PiperError(
            f"The plain step needs the whole model, but it has no values for {printing.some(empty)}.\n"
            "Check a smaller model of the same kind."
        )
    splitter_of(ir).split(model.read(batch))  # refuses a bad batch before any worker starts
    if not model.whole_specialization.random:
        return plan
    deterministic = model.without_dropout()
    if operation := deterministic.whole_specialization.random:
        raise PiperError(
            f"The model draws random numbers with {operation.name} at {operation.source}, so no two "
            "steps are alike.\nPass them in with the batch to check it."
        )
    return _for_model(plan, deterministic)


def in_full_precision(plan: Plan) -> Plan:
    """Returns `plan` for its model with matrix products in full precision."""
    model = ir_of(plan.graph).model
    return _for_model(plan, model.in_full_precision()) if isinstance(model, CapturedModel) else plan


def _for_model(plan: Plan, model: CapturedModel) -> Plan:
    """Returns `plan` for a variation of its model, compiled again only if the regions are wired anew."""
    ir = ir_of(plan.graph)
    graph = Graph(replace(ir, model=model))
    if model.divided(ir.strategy.pieces).wiring == ir.trace.wiring:
        return replace(plan, graph=graph)
    return compile(graph)


def check_run(run: Run, batch: Any, tolerance: float | None = None) -> Check:
    """As `check`, on a run that has taken no step yet."""
    ir = ir_of(run.plan.graph)
    model = ir.model
    assert isinstance(model, CapturedModel)
    data = model.read(batch)
    as_loop = _is_defined_by_microbatches(model, data, ir.strategy.pieces)
    data.counts_alone = as_loop
    split, outcome = step_with_gradients(run, data)
    loss, references = _plain_passes(splitter_of(ir), data, split, as_loop)
    scale = 1.0
    limit = model.options.clip_norm
    if limit is not None:
        norm = math.hypot(
            *(gradient.double().norm().item() for gradient in outcome.gradients.values())
        )
        scale = min(1.0, limit / max(norm + model.clip_epsilon, 1e-300))
    clipped = {name: gradient * scale for name, gradient in outcome.gradients.items()}
    gradients: dict[str, torch.Tensor] = {}
    weights: dict[str, torch.Tensor] = {}
    for named, reference in zip(model.parts, references, strict=True):
        gradients |= {
            named.prefix + n: on_host(a).clone() for n, a in reference.gradients().items()
        }
        updated = reference.update(of_part(named.prefix, clipped))
        weights |= {named.prefix + name: on_host(array) for name, array in updated.items()}

    tolerance = _tolerance(model) if tolerance is None else tolerance
    return Check(
        _relative(abs(loss_and_aux(outcome.returned)[0] - loss), abs(loss)),
        _errors(outcome.gradients, gradients, negligible=min(tolerance, 1e-6)),
        _errors(weights_of(run), weights, negligible=0),
        tolerance,
        "a plain loop over its microbatches" if as_loop else "the plain step",
        tuple(dict.fromkeys(n.rule for n in ir.dag.nodes if n.rule and n.every in (None, 1))),
    )


def _is_defined_by_microbatches(model: CapturedModel, data: Batch, count: int) -> bool:
    """Whether the plain step is a loop over `count` microbatches, in place of the whole batch."""
    verdict, specialization = model.splitting.verdict(count), model.whole_specialization
    depends_on_split = (
        verdict.has_batch_norm or bool(specialization.changes) or specialization.uses_key
    )
    is_asked = model.options.across_rows == "microbatch"
    if isinstance(data, ReadyMadeBatch) and not _joined(model, data, slice(None), count):
        counts = sum(bool(each.power) for each in verdict.pooling.counts)
        is_asked |= counts + verdict.pooling.has_uncounted_terms > 1  # no one weight serves them
    return count > 1 and (is_asked or (depends_on_split and not verdict.departs))


def _joined(model: CapturedModel, data: ReadyMadeBatch, rows: slice, count: int) -> Tree | None:
    """Ready-made microbatches as one batch, if the model can take them so."""
    return data.joined(rows) if model.splitting.verdict(count).averaging is not None else None


def _plain_passes(
    splitter: BatchSplitter, data: Batch, split: SplitBatch, as_loop: bool
) -> tuple[float, list[Reference]]:
    """Returns the plain loss of the batch, and copies of the parts with the first island's gradients."""
    model, microbatches = splitter.model, split.microbatches
    whole, islands, loss = as_one_batch(split, model.arrays()), by_island(microbatches), 0.0
    if isinstance(data, ReadyMadeBatch):  # as the user gave them, with no spare entries
        cuts = splitter.cuts(data, range(splitter.replicas), local=False)
        microbatches = [
            replace(
                each,
                data=data.select(rows),
                share=each.share * recount(split, each, model.arrays()),
            )
            if each.share
            else each
            for each, rows in zip(microbatches, cuts, strict=True)
        ]
    for number, island in reversed(list(enumerate(islands))):
        pieces = [microbatches[at] for at in island if microbatches[at].share]
        first = next(at for at in island if split.microbatches[at].share)
        weight = whole[first].share * whole[first].recount / split.microbatches[first].share
        if not as_loop and (own := _of_island(splitter, data, number, len(islands))):
            pieces = [replace(pieces[0], data=own, share=1.0)]
        references = [named.part.plain() for named in model.parts]
        own_loss = sum(_plain_pass(references, piece) for piece in pieces)
        loss += weight * own_loss if weight else 0.0
    return loss, references


def _of_island(splitter: BatchSplitter, data: Batch, number: int, islands: int) -> Tree | None:
    """One island's rows as one batch, unless they come in microbatches that cannot be joined."""
    if isinstance(data, ReadyMadeBatch):
        count = splitter.replicas * splitter.microbatches
        return _joined(splitter.model, data, data.cuts(islands, 1)[number], count)
    if islands == 1:
        return data.tree
    arranged = splitter.arranged(data, splitter.replicas)
    return arranged.select(arranged.cuts(islands, 1)[number])


def _plain_pass(references: Sequence[Reference], microbatch: Microbatch) -> float:
    """Runs the parts' plain forward and backward passes, and returns the microbatch's share of the
    loss."""
    result: Tree | None = None
    pull_backs = []
    for part, reference in enumerate(references):
        result, pull_back = reference.run(microbatch.data, result, microbatch.key(part))
        result = result.holding(map(on_host, result.leaves))
        pull_backs.append(pull_back)
    assert result is not None
    loss, *others = result.leaves
    cotangents: Sequence[Any] = [torch.full_like(loss, microbatch.share), *(None for _ in others)]
    for pull_back in reversed(pull_backs):
        cotangents = [None if each is None else on_host(each) for each in pull_back(cotangents)]
    return float(loss) * microbatch.share


def _tolerance(model: CapturedModel) -> float:
    """Returns the default tolerance, by the narrowest type that the model computes in."""
    used = model.whole_specialization.float_types
    if used - {"float32", "float64", "complex64", "complex128"}:
        return 5e-2
    if any(
        w.trainable and w.array.dtype in ("float32", "complex64") for w in model.weights.values()
    ):
        return 1e-5
    return 1e-6 if used & {"float32", "complex64"} else 1e-9


def _errors(actual: Tensors, plain: Tensors, negligible: float) -> dict[str, float]:
    """Returns the relative error of each tensor.

    A tensor that is `negligible` beside the largest is zero but for rounding, as the gradient of
    attention's key bias is. Its error is measured against the largest.
    """

    def norm(tensor: torch.Tensor) -> float:
        return float(tensor.abs().double().norm())

    largest = max(map(norm, plain.values()), default=0.0)
    errors = {}
    for name, tensor in {**plain, **actual}.items():
        wide = torch.promote_types(tensor.dtype, torch.float64)
        got, wanted = (side.get(name, torch.zeros(())).to(wide) for side in (actual, plain))
        difference = norm(torch.where(got == wanted, 0, got - wanted))
        size = largest if norm(wanted) < negligible * largest else norm(wanted)
        errors[name] = _relative(difference, size)
    return errors


def _relative(difference: float, size: float) -> float:
    if difference == 0:
        return 0.0
    return difference / size if size > 0 and math.isfinite(difference) else math.inf
