"""`check`: a plan beside the plain single-device step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from piper.errors import PiperError
from piper.frontends.captured.batches import Microbatch
from piper.frontends.captured.microbatching import BatchSplitter
from piper.frontends.captured.model import CapturedModel, of_part
from piper.frontends.protocol import Reference
from piper.frontends.util.arrays import on_host
from piper.frontends.util.torch_settings import full_precision
from piper.frontends.util.trees import Tree
from piper.graph import Graph, ir_of
from piper.plan import Plan, check_plan, compile
from piper.runtime.control import gpus
from piper.runtime.driver.launch import launch
from piper.runtime.driver.run import Run, loss_and_aux
from piper.util import printing
from piper.util.progress import working
from piper.util.source_info import blame, origin_of

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True, repr=False)
class Check:
    """Relative errors: the norm of the difference over the norm of the plain value, per tensor."""

    loss: float
    gradients: Mapping[str, float]
    weights: Mapping[str, float]
    tolerance: float
    _reference: str = "the plain step"

    @property
    def ok(self) -> bool:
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
        return (
            f"The plan {verdict} {self._reference}, to {self.tolerance:g}:\n{printing.table(rows)}"
        )


def check(
    plan: Plan,
    batch: Any,
    *,
    device: str = "auto",
    tolerance: float | None = None,
    compile_kernels: bool = False,
    share_gpus: bool = False,
) -> Check:
    """Runs one step of `plan`, and one of the plain model, both with dropout off, and compares them.

    The plain step takes the whole batch at once. It is a loop over the plan's microbatches if the model
    was captured with `across_rows="microbatch"`, or if all that depends on them is BatchNorm, changing
    buffers or `piper.rng()`; in that loop each microbatch counts its own tokens, on both sides. The plain
    optimizer is given the plan's gradients, since Adam turns rounding noise in a gradient into a whole
    step. The model and the optimizer stay as they are.

    The default `tolerance` is 1e-9 for a model in float64, 1e-6 if it computes a part in float32,
    1e-5 for one in float32, and 5e-2 if it uses 16 bits. TF32 is off on both sides. `device`,
    `compile_kernels` and `share_gpus` are as for `launch`.
    """
    with blame(origin_of("check")), working("checking"), full_precision():
        plan = without_dropout(plan, batch)
        if device != "cpu" and gpus.count():
            plan = in_full_precision(plan)
        with launch(plan, device, compile_kernels=compile_kernels, share_gpus=share_gpus) as run:
            return check_run(run, batch, tolerance)


def without_dropout(plan: Plan, batch: Any) -> Plan:
    model = ir_of(check_plan(plan).graph).model
    if not isinstance(model, CapturedModel):
        return plan
    if empty := [key for key, array in model.arrays().items() if array.is_meta]:
        raise PiperError(
            f"The plain step needs the whole model, but it has no values for {printing.some(empty)}.\n"
            "Check a smaller model of the same kind."
        )
    work = ir_of(plan.graph).strategy
    BatchSplitter(model, ir_of(plan.graph).trace, work.replicas, work.microbatches).split(
        model.read(batch)
    )
    if not model.whole_specialization.random:
        return plan
    calm = model.without_dropout()
    if operation := calm.whole_specialization.random:
        raise PiperError(
            f"The model draws random numbers with {operation.name} at {operation.source}, so no two "
            "steps are alike.\nPass them in with the batch to check it."
        )
    return _for_model(plan, calm)


def in_full_precision(plan: Plan) -> Plan:
    model = ir_of(plan.graph).model
    return _for_model(plan, model.in_full_precision()) if isinstance(model, CapturedModel) else plan


def _for_model(plan: Plan, model: CapturedModel) -> Plan:
    """`plan` for a variation of its model. It is compiled again only if the regions are wired anew."""
    graph = Graph(replace(ir_of(plan.graph), model=model))
    if model.divided(ir_of(plan.graph).strategy.pieces).wiring == ir_of(plan.graph).trace.wiring:
        return replace(plan, graph=graph)
    return compile(graph)


def check_run(run: Run, batch: Any, tolerance: float | None = None) -> Check:
    """For a run that has taken no step."""
    model = run._model
    data = model.read(batch)
    data.counts_alone = in_pieces = _is_defined_by_pieces(
        model, ir_of(run.plan.graph).strategy.pieces
    )
    result = run._train(data, gradients=True)
    pieces = [piece for piece in result.pieces if piece.share]
    if not in_pieces:
        pieces = [replace(pieces[0], data=data.tree, share=1.0)]

    plains = [named.part.plain() for named in model.parts]
    loss = sum(_plain_pass(plains, each) for each in pieces)
    scale = 1.0
    if (limit := model.options.clip_norm) is not None:
        norm = math.hypot(*(each.double().norm().item() for each in result.gradients.values()))
        scale = min(1.0, limit / max(norm + model.clip_epsilon, 1e-300))
    clipped = {name: each * scale for name, each in result.gradients.items()}
    gradients: dict[str, torch.Tensor] = {}
    weights: dict[str, torch.Tensor] = {}
    for named, plain in zip(model.parts, plains, strict=True):
        gradients |= {named.prefix + n: on_host(a).clone() for n, a in plain.gradients().items()}
        updated = plain.update(of_part(named.prefix, clipped))
        weights |= {named.prefix + name: on_host(array) for name, array in updated.items()}

    tolerance = _tolerance(model) if tolerance is None else tolerance
    return Check(
        _relative(abs(loss_and_aux(result.returned)[0] - loss), abs(loss)),
        _errors(result.gradients, gradients, negligible=min(tolerance, 1e-6)),
        _errors(run._residence.weights(), weights, negligible=0),
        tolerance,
        "a plain loop over its microbatches" if in_pieces else "the plain step",
    )


def _is_defined_by_pieces(model: CapturedModel, pieces: int) -> bool:
    verdict, variant = model.splitting.verdict(pieces), model.whole_specialization
    follows_pieces = verdict.has_batch_norm or bool(variant.changes) or variant.uses_key
    is_asked = model.options.across_rows == "microbatch"
    return pieces > 1 and (is_asked or (follows_pieces and not verdict.departs))


def _plain_pass(plains: Sequence[Reference], piece: Microbatch) -> float:
    result: Tree | None = None
    pull_backs = []
    for part, plain in enumerate(plains):
        result, pull_back = plain.run(piece.data, result, piece.key(part))
        result = result.holding(map(on_host, result.leaves))
        pull_backs.append(pull_back)
    assert result is not None
    loss, *others = result.leaves
    cotangents: Sequence[Any] = [torch.full_like(loss, piece.share), *(None for _ in others)]
    for pull_back in reversed(pull_backs):
        cotangents = [None if each is None else on_host(each) for each in pull_back(cotangents)]
    return float(loss) * piece.share


def _tolerance(model: CapturedModel) -> float:
    used = model.whole_specialization.float_types
    if used - {"float32", "float64", "complex64", "complex128"}:
        return 5e-2
    if any(
        w.trainable and w.array.dtype in ("float32", "complex64") for w in model.weights.values()
    ):
        return 1e-5
    return 1e-6 if used & {"float32", "complex64"} else 1e-9


def _errors(ours: Tensors, plain: Tensors, negligible: float) -> dict[str, float]:
    """A tensor that is `negligible` beside the largest is zero but for rounding, as the gradient of
    attention's key bias is. Its error is measured against the largest."""

    def norm(tensor: torch.Tensor) -> float:
        return float(tensor.abs().double().norm())

    largest = max(map(norm, plain.values()), default=0.0)
    errors = {}
    for name, either in {**plain, **ours}.items():
        wide = torch.promote_types(either.dtype, torch.float64)
        got, wanted = (side.get(name, torch.zeros(())).to(wide) for side in (ours, plain))
        difference = norm(torch.where(got == wanted, 0, got - wanted))
        size = largest if norm(wanted) < negligible * largest else norm(wanted)
        errors[name] = _relative(difference, size)
    return errors


def _relative(difference: float, size: float) -> float:
    if difference == 0:
        return 0.0
    return difference / size if size > 0 and math.isfinite(difference) else math.inf
