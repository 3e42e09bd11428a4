"""What to try against each kind of exposed communication."""

from collections.abc import Iterator

from piper.ir.nodes import Node
from piper.timelines.findings.usage import StrategyUsage

GENERAL = ("overlap it with compute", "send fewer bytes", "keep it on faster links")
_USUAL_NODE = 8
"""The devices of a node. A timeline does not know its cluster."""
_BUCKET_MB = 32
_DIVIDED_BY = {"tp": "shard_tensor", "cp": "shard_context"}


def remedies(kind: str, of_weights: bool | None, usage: StrategyUsage) -> list[str]:
    """Clauses such as "send fewer bytes". `of_weights` is as in `Expense`."""
    return list(_remedies(kind, of_weights, usage)) or list(GENERAL)


def _remedies(kind: str, of_weights: bool | None, usage: StrategyUsage) -> Iterator[str]:
    nodes = usage.of_kind(kind, of_weights)
    if kind == "rule":
        yield "make the rule's own compute cheaper"
        yield "give it fewer values with its selector"
        return
    if usage.are_of_rules(nodes):
        yield "let its rule send fewer bytes"
        yield "keep the rule's collectives on faster links"
        return
    match kind, of_weights:
        case "all_reduce", True:
            yield from _all_reduce(nodes, usage)
        case "reduce_scatter", True:
            yield from _reduce_scatter(nodes, usage)
        case "all_gather", True:
            yield from _all_gather(nodes, usage)
        case (_, False) | ("all_to_all", _):
            yield from _of_activations(nodes, usage)
        case "transfer", _:
            if usage.stages > 1:
                yield "let `schedules.auto(costs)` find an order that leaves time for it"
            yield 'shrink the values with `wrap(where(KIND="transfer"), codec)`'
        case "shift", _:
            yield "lower the degree of `shard_context`, so that each block of attention outlasts a shift"
        case "offload" | "reload", _:
            yield "select less for `offload`"
            if all(node.weights for node in nodes):
                yield "give each device more samples to compute for each copy"
            else:
                yield "use `recompute` for some of the activations"
                yield "try a larger `prefetch`, as in `offload(..., prefetch=4)`"


def _all_reduce(nodes: list[Node], usage: StrategyUsage) -> Iterator[str]:
    if usage.microbatches > 1 and usage.stages < 2 and not usage.goes_layer_by_layer:
        yield "start it earlier with `schedules.layer_major()`"
    if any(node.nbytes > _BUCKET_MB * 2**20 for node in nodes):
        yield f"send it in smaller parts with `replicate(..., bucket_mb={_BUCKET_MB})`"
    if usage.repeats_update:
        yield "move half of it under the next forward pass with `replicate(..., zero=1)`"
    yield "halve float32 gradients with `strategies.bfloat16_all_reduce()`"


def _reduce_scatter(nodes: list[Node], usage: StrategyUsage) -> Iterator[str]:
    if usage.microbatches > 1 and any(node.microbatch is not None for node in nodes):
        yield "spend memory to reduce once a step with `replicate(..., keep_gradients=True)`"
    yield "halve float32 gradients with `strategies.bfloat16_reduce_scatter()`"


def _all_gather(nodes: list[Node], usage: StrategyUsage) -> Iterator[str]:
    if any("PASS" in node.tags for node in nodes):  # only ZeRO-3 gathers for each pass
        yield "spend memory to gather once a step with `replicate(..., keep_weights=True)`"
        yield "start earlier with a larger `prefetch`"
    spans_nodes = any(len(node.meshes[0]) > _USUAL_NODE for node in nodes)
    if spans_nodes and not usage.shards_within_groups:
        yield f"gather within a node with `replicate(..., shard_ways={_USUAL_NODE})`"
    yield "give each device more samples to compute meanwhile"


def _of_activations(nodes: list[Node], usage: StrategyUsage) -> Iterator[str]:
    axes = {node.tags.get("AXIS") for node in nodes}
    directives = [f"`{name}`" for axis, name in _DIVIDED_BY.items() if axis in axes]
    if any("EP" in node.tags and node.kind == "all_to_all" for node in nodes):
        directives.append("`shard(sel, ways)`")
    if not directives:
        return
    yield f"lower the degree of {' or '.join(directives)}"
    if any(len(node.meshes[0]) > _USUAL_NODE for node in nodes):
        yield "see that each of its groups lies within a node"
    if not usage.overlaps_microbatches:
        yield "overlap two microbatches with `order(together(a, b))`, as `schedules.dualpipe_v()` does"
