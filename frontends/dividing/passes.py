"""The rewrites that divide a tape's work, in the order in which they apply."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from piper.errors import StrategyError
from piper.frontends.dividing.attention.context_parallel import RingAttention, Ulysses
from piper.frontends.dividing.attention.sequence_pieces import SequencePieces
from piper.frontends.dividing.context import Context, DividedTape
from piper.frontends.dividing.devices import AmongReplicas
from piper.frontends.dividing.divider import Divider
from piper.frontends.dividing.folding import AroundExperts
from piper.frontends.dividing.pieces import InPieces
from piper.frontends.dividing.sequence_parallel import SequenceParallel
from piper.frontends.experts import ExpertLayer
from piper.frontends.partition.phases import Phases
from piper.frontends.partition.regions import by_origin, gradient_flows, views_of
from piper.frontends.tape import ORIGIN, Exchanging, Operation, Tape, at_line
from piper.frontends.tensor_parallel.general_rules import rules_of
from piper.frontends.tensor_parallel.spmd_partition import SpmdPartition
from piper.frontends.tensor_parallel.within_experts import with_experts_cut
from piper.frontends.util.slicing import ancestors
from piper.ir.sharding import Cuts, TokenShards, WeightCuts
from piper.ir.tags import Tags
from piper.util.source_info import blame

_METHODS: Mapping[str | None, Callable[[DividedTape, TokenShards, Context], Divider]] = {
    None: SequenceParallel,
    "ring": RingAttention,
    "gather": RingAttention,
    "ulysses": Ulysses,
}


def divide(whole: DividedTape, cuts: Cuts, context: Context) -> DividedTape:
    """The tape that one device runs: weights are cut first, then rows, and tokens last."""
    divided = _with_origins(whole, context)
    weight_cuts = cuts.in_effect or [WeightCuts()]
    for matrices in weight_cuts:
        with blame(matrices.origin):
            divided = _with_weights_cut(divided, matrices, context)
    if cuts.replicas:
        divided = AmongReplicas(divided, cuts.replicas, context).run()
    for pieces in sorted(cuts.pieces, key=lambda pieces: pieces.axis):
        with blame(pieces.origin):
            kind = SequencePieces if pieces.axis else InPieces
            divided = _effective(kind(divided, pieces, context))
    for shards in sorted(cuts.tokens, key=lambda shards: shards.attention is None):
        with blame(shards.origin):
            _check_overlap(shards, cuts)
            method = _METHODS[shards.attention]
            divided = _effective(method(divided, shards, context))
    for fold in cuts.folds:
        divided = AroundExperts(divided, fold, context).run()
    with blame(weight_cuts[-1].origin):
        return _with_even_gradients(_with_results_copied(divided), context)


def _with_origins(whole: DividedTape, context: Context) -> DividedTape:
    """Tags each operation with its region. The views of weights, which are in none, go first."""
    tape = whole.tape.scratch()
    live = ancestors(tape.operations, whole.reports)
    weights = (value for value in tape.meta.weight_names if value not in context.state)
    views = views_of(live, weights, but=whole.reports)
    tape.operations = [each for each in live if each.outputs[0] in views]
    for origin, run in by_origin(tape, (each for each in live if each.outputs[0] not in views)):
        tags = Tags(origin.tags, **{ORIGIN: len(tape.meta.sharding.origins)})
        tape.meta.sharding.origins.append(origin)
        tape.meta.part = origin.part
        for operation in run:
            tape.add(operation.with_fields(tags=tags))
    return replace(whole, tape=tape)


def _with_weights_cut(whole: DividedTape, cuts: WeightCuts, context: Context) -> DividedTape:
    """Applies tensor parallelism, and opens the operations that wrap others for the later rewrites."""
    rules = list(map(rules_of, context.parts)).__getitem__

    def scale(part: int, like: Operation, tape: Tape, value: int, factor: float) -> int:
        frontend = context.dividing(part)
        if frontend is None:
            raise StrategyError(
                f"This frontend cannot share out what an expert adds{at_line(like)}.\n"
                "Leave the experts out of shard_tensor."
            )
        return frontend.division_rules.arrays(like, tape).scale(value, factor)

    local = SpmdPartition(whole.tape, whole.reports, rules, cuts)
    tape, reports = local.tape, local.reports
    if cuts.experts:
        tape, reports = with_experts_cut(tape, reports, rules, lambda p: partial(scale, p), cuts)
    return replace(whole, tape=tape, reports=reports)


def _effective(divider: Divider) -> DividedTape:
    """Runs a division, and refuses one that divides nothing."""
    divided = divider.run()
    if not (divider.axis or divider.finder.alongs):
        raise StrategyError(
            "A replica has only one row here, which cannot be cut into pieces.\n"
            "Give more rows, or use fewer pieces or replicas."
        )
    if not divider.parts:
        axis = "a sequence along the second axis" if divider.axis else "rows along the first axis"
        raise StrategyError(
            f"The selected work has no layer that works on {axis} of the batch's arrays, so nothing "
            "would be divided.\nSelect other work. The layers of a scan can be divided only if its "
            "body holds a tag."
        )
    return divided


def _check_overlap(shards: TokenShards, cuts: Cuts) -> None:
    for pieces in cuts.pieces if shards.attention else ():
        if pieces.axis and any(
            is_chosen and pieces.work.get(o) for o, is_chosen in shards.work.items()
        ):
            raise StrategyError(
                f"{pieces.origin} cuts the same sequences into runs of tokens, which cannot also be "
                "shared among devices.\nUse one of the two."
            )


def _with_results_copied(divided: DividedTape) -> DividedTape:
    """Copies the result of an exchange that is reported, or goes into one along another axis. A region
    then lies after the exchange, which reports it or gives the next its operand."""
    tape, copies = divided.tape, {}
    operations, tape.operations = tape.operations, []
    axis_of: dict[int, str] = {}

    def copy(value: int, like: Operation) -> int:
        tape.meta.part, result = tape.meta.part_of[like], tape.value(tape.values[value])
        tape.add(Operation.copy(value, result, like.tags))
        return result

    for operation in operations:
        if not isinstance(how := operation.payload, Exchanging):
            tape.operations.append(operation)
            continue
        [operand], [result] = operation.inputs, operation.outputs
        if axis_of.get(operand, how.axis) != how.axis:
            operand = copy(operand, operation)
        tape.meta.part, axis_of[result] = tape.meta.part_of[operation], how.axis
        tape.add(operation.with_fields(inputs=(operand,)))
        if result in divided.reports:
            copies[result] = copy(result, operation)
    return replace(divided, reports=[copies.get(value, value) for value in divided.reports])


def _with_even_gradients(divided: DividedTape, context: Context) -> DividedTape:
    """A weight's gradient is summed along every axis on which any work on it is shared. Work that the
    devices repeat, such as a penalty on the weight, therefore gives each only its share."""
    tape = divided.tape
    if not (context.trains and tape.meta.sharding.ways):
        return divided
    live = ancestors(tape.operations, divided.reports)
    views = views_of(live, tape.meta.trained, but=divided.reports)
    phases = Phases(tape, live, views_of(live, tape.meta.weight_names, but=divided.reports))
    flows = gradient_flows(tape, [[operation] for operation in live], divided.reports[0])

    def weight_behind(value: int) -> int:
        view = views[value]
        return weight_behind(view.inputs[0]) if view else value

    uses = {
        operation: [value for value in flow if value in views]
        for operation, flow in zip(live, flows, strict=True)
        if operation.outputs[0] not in views
    }
    summed: dict[int, frozenset[str]] = defaultdict(frozenset)
    for operation, values in uses.items():
        for value in values:
            summed[weight_behind(value)] |= phases.shared[operation]
    tape.operations = []
    for operation in live:
        tape.meta.part, scaled = tape.meta.part_of[operation], {}
        for value in uses.get(operation, ()):
            weight = weight_behind(value)
            if summed[weight] != phases.shared[operation]:
                axes = summed[weight] - phases.varying.get(weight, frozenset())
                devices = math.prod(tape.meta.sharding.ways[axis] for axis in axes)
                scaled[value] = _scaled(tape, operation, value, weight, devices, context)
        tape.add(operation.with_fields(inputs=tuple(scaled.get(v, v) for v in operation.inputs)))
    return divided


def _scaled(
    tape: Tape, user: Operation, value: int, weight: int, devices: int, context: Context
) -> int:
    frontend = context.dividing(tape.meta.part)
    if frontend is None or isinstance(user.payload, ExpertLayer):
        raise StrategyError(
            f"{tape.meta.weight_names[weight]} is used both on values that are cut and on whole ones.\n"
            "Select all the work that uses it, or none."
        )
    return frontend.division_rules.arrays(user, tape).scale_gradient(value, 1 / devices)
