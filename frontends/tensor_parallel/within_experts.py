"""Tensor parallelism within experts: the search for cuts and the rewrite, on the tape of one expert.

A layer of experts is one region, so it can hold no collective. Each device therefore gives its own term
of every answer. Those are added up after each token's weighted sum, which has the fewest rows.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from piper.errors import StrategyError
from piper.frontends.experts import LEAST_TILE, ExpertLayer
from piper.frontends.partition.use_def import UseDef
from piper.frontends.tape import Exchanging, Operation, Tape, at_line
from piper.frontends.tensor_parallel.attempt import CutRequest, is_matrix
from piper.frontends.tensor_parallel.axes import RulesByPart, ShardingRules
from piper.frontends.tensor_parallel.expert_layers import Layer, expert_layers
from piper.frontends.tensor_parallel.search import search
from piper.frontends.tensor_parallel.sharded_op import ShardedOp
from piper.frontends.tensor_parallel.spmd_partition import SpmdPartition
from piper.frontends.util.arrays import is_float
from piper.frontends.util.slicing import ancestors
from piper.ir.regions import Array, Weight
from piper.ir.sharding import Cut, WeightCuts
from piper.util import printing

Scale = Callable[[Operation, Tape, int, float], int]
"""Adds to a tape a multiple of a value, with the tags of an operation, and returns it."""

_REPAIR = "\nLeave the experts out of columns= and rows=."


def choose_in_experts(
    tape: Tape,
    reports: Sequence[int],
    rules_by_part: RulesByPart,
    before: WeightCuts,
    request: CutRequest,
) -> WeightCuts:
    """`before`, with cuts of the experts that `request` reaches.

    Experts that cannot be cut stay whole, and `compile` warns of them. If it names them, it raises.
    """
    flow = UseDef(ancestors(tape.operations, reports), tape.values, reports)
    cuts, forced, left_whole = dict(before.experts), set(before.forced), dict(before.left_whole)
    layers = list(expert_layers(tape, flow))
    for layer in layers:
        rules = rules_by_part(tape.meta.part_of[layer.operation])
        if not rules or not set(layer.names).issubset(request.candidates):
            continue
        find = partial(_cuts_of, layer, layers, tape, flow, rules, before.ways, request)
        if request.named.intersection(layer.names):
            cuts |= find()
            forced.update(layer.names)
        elif not request.named and forced.isdisjoint(layer.names):
            try:
                cuts |= find()
            except StrategyError as error:
                left_whole |= dict.fromkeys(layer.names, str(error).partition("\n")[0])
    return replace(before, experts=cuts, forced=frozenset(forced), left_whole=left_whole)


def _cuts_of(
    layer: Layer,
    layers: Sequence[Layer],
    tape: Tape,
    flow: UseDef,
    rules: ShardingRules,
    ways: int,
    request: CutRequest,
) -> dict[str, Cut]:
    """The cuts of a layer's stacked weights. Raises if it has none."""
    _check_layer(layer, tape, flow)
    others = (other.names for other in layers if not set(other.names).isdisjoint(layer.names))
    if any(names != layer.names for names in others):
        raise StrategyError(
            f"Another layer uses only some of {printing.some(layer.names)}.{_REPAIR}"
        )
    expert, (rows, _, *stacks) = Tape(), layer.operation.inputs
    given = [
        expert.value(replace(tape.values[rows], shape=(LEAST_TILE, tape.values[rows].shape[1])))
    ]
    for name, stack in zip(layer.names, stacks, strict=True):
        given.append(expert.weight(name, Weight(_of_one(tape.values[stack]), trainable=True)))
    answer = layer.operation.payload.trace(expert, given)
    attempt, state = search(expert, [answer], lambda part: rules, ways, {}, request)
    for step in [step for step in attempt.steps if isinstance(step, ShardedOp)]:
        # An expert has no feed by which to take its part of a whole bias, so biases are cut too.
        for position, cut in step.taken.items():
            value = step.operation.inputs[position]
            if bias := expert.meta.weight_names.get(attempt.behind(value)[0]):
                attempt.cut_weight(value, cut, bias)
    cuts = attempt.weight_cuts
    named = request.named.intersection(layer.names)
    missed = [n for n in sorted(named - cuts.keys()) if is_matrix(expert.meta.weights[n].array)]
    if not cuts and not named:
        blocked = next(iter(state.reasons.values()), None)
        raise StrategyError(blocked.reason if blocked else "They have no pair of matmuls.")
    if missed or not cuts:
        raise StrategyError(
            f"{printing.some(missed or layer.names)} cannot be cut as asked.\nA matrix in columns= "
            "multiplies an expert's rows, and one in rows= multiplies what comes from those."
        )
    # This tape is thrown away. It is rewritten only so that what cannot be is refused now.
    _keep_own_term(expert, answer, rules, ways, cuts, lambda like, tape, value, factor: value)
    return {
        name: replace(cuts[name], axis=cuts[name].axis + _extra_axes(tape, views, name))
        for name, views in zip(layer.names, layer.views, strict=True)
        if name in cuts
    }


def _of_one(stack: Array) -> Array:
    """One expert's part of a stacked weight."""
    return replace(stack, shape=stack.shape[1:])


def _extra_axes(tape: Tape, views: Sequence[int], name: str) -> int:
    """How many axes a weight has before those of one expert: the experts', and that of a stack."""
    stack, weight = tape.values[views[0]].shape, tape.meta.weights[name].array.shape
    return len(weight) - len(stack) + 1


def _check_layer(layer: Layer, tape: Tape, flow: UseDef) -> None:
    """Refuses a layer whose answers or weights are used in a way that a cut would break."""
    subject = f"The experts{at_line(layer.operation)} cannot be cut, as"
    if not layer.combining:
        raise StrategyError(f"{subject} their answers go into no weighted sum.{_REPAIR}")
    for name, views in zip(layer.names, layer.views, strict=True):
        stack, weight = (tape.values[value].shape for value in (views[0], views[-1]))
        if weight[-len(stack) :] != stack:
            raise StrategyError(f"{subject} {name} is reshaped for them.{_REPAIR}")
        pending = [views[-1]]
        while pending:
            for reader in flow.readers[pending.pop()]:
                if reader.role == "reshape":
                    pending += reader.outputs
                elif not isinstance(reader.payload, ExpertLayer):
                    raise StrategyError(
                        f"{subject} {name} is also used whole{at_line(reader)}.\n"
                        "Use it in its experts alone, or leave them out of shard_tensor."
                    )


def with_experts_cut(
    given: Tape,
    reports: Sequence[int],
    rules_by_part: RulesByPart,
    scale_by_part: Callable[[int], Scale],
    cuts: WeightCuts,
) -> tuple[Tape, list[int]]:
    """The tape of one device, whose experts give terms of their answers, and its reports."""
    tape, operations = given.scratch(), ancestors(given.operations, reports)
    flow = UseDef(operations, given.values, reports)
    payloads, ends = {}, set()
    for layer in expert_layers(given, flow):
        of_expert, part = {}, tape.meta.part_of[layer.operation]
        for name, views in zip(layer.names, layer.views, strict=True):
            if cut := cuts.of(name):
                of_expert[name] = replace(cut, axis=cut.axis - _extra_axes(given, views, name))
                tape.meta.sharding.cut_weights[views[-1]] = cuts.axis
                tape.values[views[-1]] = cut.local(given.values[views[-1]], cuts.ways)
                if len(views) > 1:  # the reshapes between them are never run
                    in_stack = replace(cut, axis=of_expert[name].axis + 1)
                    tape.values[views[0]] = in_stack.local(given.values[views[0]], cuts.ways)
        if of_expert and (rules := rules_by_part(part)):
            _check_layer(layer, given, flow)
            stacks = (given.values[views[0]] for views in layer.views)
            wholes = dict(zip(layer.names, map(_of_one, stacks), strict=True))
            payload, scale = layer.operation.payload, scale_by_part(part)
            trace = partial(_trace, payload, wholes, rules, cuts.ways, of_expert, scale)
            payloads[layer.operation] = replace(payload, trace=trace)
            tape.meta.sharding.ways[cuts.axis] = cuts.ways
            ends.add(layer.combining[-1])
    tape.operations, summed = [], dict[int, int]()
    for operation in operations:
        tape.meta.part = tape.meta.part_of[operation]
        inputs = tuple(summed.get(value, value) for value in operation.inputs)
        tape.add(
            operation.with_fields(inputs=inputs, payload=payloads.get(operation, operation.payload))
        )
        if operation in ends:
            [term] = operation.outputs
            summed[term] = tape.exchange(operation, term, Exchanging("all_reduce", cuts.axis))
    return tape, [summed.get(value, value) for value in reports]


def _trace(
    whole: ExpertLayer,
    weights: Mapping[str, Array],
    rules: ShardingRules,
    ways: int,
    cuts: Mapping[str, Cut],
    scale: Scale,
    tape: Tape,
    values: Sequence[int],
) -> int:
    """Writes one device's share of one expert to a tape, as `ExpertLayer.trace` does all of it."""
    for value, (name, array) in zip(values[1:], weights.items(), strict=True):
        tape.values[value], tape.meta.weight_names[value] = array, name
    local, answer = _keep_own_term(tape, whole.trace(tape, values), rules, ways, cuts, scale)
    tape.values, tape.operations, tape.meta = local.values, local.operations, local.meta
    return answer


def _keep_own_term(
    expert: Tape,
    answer: int,
    rules: ShardingRules,
    ways: int,
    cuts: Mapping[str, Cut],
    scale: Scale,
) -> tuple[Tape, int]:
    """One device's tape of an expert, with no sums over the devices, and its term of the answer.

    What follows such a sum must be linear. Of what it adds, such as a bias, each device adds a share.
    """
    partition = SpmdPartition(expert, [answer], lambda part: rules, WeightCuts(ways, cuts))
    tape, [answer] = partition.tape, partition.reports
    operations, tape.operations = ancestors(tape.operations, [answer]), []
    terms, renamed = set[int](), dict[int, int]()
    for operation in operations:
        inputs = [renamed.get(value, value) for value in operation.inputs]
        if not _can_take(operation, inputs, terms, tape):
            raise StrategyError(
                f"The cut of {printing.some(sorted(cuts))} cannot pass through {operation.name}"
                f"{at_line(operation)}, as devices cannot exchange values within an expert.{_REPAIR}"
            )
        if isinstance(operation.payload, Exchanging):
            renamed[operation.outputs[0]] = inputs[0]
            terms.add(inputs[0])
            continue
        if not terms.isdisjoint(inputs):
            if operation.name == "add":
                inputs = [v if v in terms else scale(operation, tape, v, 1 / ways) for v in inputs]
            terms.update(operation.outputs)
        tape.add(operation.with_fields(inputs=tuple(inputs)))
    return tape, renamed.get(answer, answer)


def _can_take(
    operation: Operation, inputs: Sequence[int], terms: Collection[int], tape: Tape
) -> bool:
    """Whether an operation of one device's expert is right with no feeds, and with `terms` for sums."""
    count = sum(value in terms for value in inputs)
    if not tape.meta.sharding.feeds.keys().isdisjoint(inputs):
        return False
    if isinstance(operation.payload, Exchanging):
        return operation.payload.op == "sum" and not count
    if not count:
        return True
    if operation.name == "add":
        return len(inputs) == 2
    return is_float(tape.values[operation.outputs[0]]) and (
        operation.rearranges or (operation.name == "mul" and count == 1)
    )
