"""What a step's strategy already uses, so that no advice repeats it or needs what it lacks."""

from functools import cached_property

from piper.ir.nodes import Node
from piper.timelines.data import TimelineData


class StrategyUsage:
    """Facts about a strategy, read from a timeline's nodes alone: a saved timeline has no plan."""

    def __init__(self, data: TimelineData) -> None:
        self._data = data

    @cached_property
    def _nodes(self) -> list[Node]:
        return list({node.id: node for row in self._data.rows for node in row.nodes}.values())

    def of_kind(self, kind: str, of_weights: bool | None = None) -> list[Node]:
        """The nodes of a kind: those with weights, those without, or by default all."""
        return [
            node
            for node in self._nodes
            if node.kind == kind and of_weights in (None, bool(node.weights))
        ]

    @cached_property
    def microbatches(self) -> int:
        return len({node.microbatch for node in self.of_kind("compute")})

    @cached_property
    def stages(self) -> int:
        """The number of values of the tag PP."""
        return len({node.tags["PP"] for node in self._nodes if "PP" in node.tags})

    @property
    def splits_backward(self) -> bool:
        return any(node.activity == "BW" for node in self._nodes)

    @property
    def overlaps_microbatches(self) -> bool:
        return bool(self._data.analysis.pairs)

    @property
    def goes_layer_by_layer(self) -> bool:
        """Whether a microbatch's forward pass begins before that of the one before it is over."""
        order = [node.microbatch or 0 for node in self._data.rows[0].nodes if node.activity == "F"]
        return order != sorted(order)

    @property
    def updates_on_host(self) -> bool:
        return bool(self.of_kind("offload", of_weights=True))

    @property
    def repeats_update(self) -> bool:
        """Whether replicas each update most of the weights in full, as they do without ZeRO."""
        repeated = self._weights("all_reduce") - self._weights("reduce_scatter")
        return len(repeated) > len(self._weights("update")) / 2

    @property
    def shards_within_groups(self) -> bool:
        """Whether most shards of gradients are also summed between groups, as with `shard_ways`."""
        sharded = self._weights("reduce_scatter")
        return len(sharded & self._weights("all_reduce")) > len(sharded) / 2

    def are_of_rules(self, nodes: list[Node]) -> bool:
        """Whether all this communication of weights lies between steps of a rule's own compute."""
        ruled = {(node.stream, node.weights) for node in self.of_kind("rule", of_weights=True)}
        return bool(nodes) and all((node.stream, node.weights) in ruled for node in nodes)

    def _weights(self, kind: str) -> set[str]:
        return {name for names in {node.weights for node in self.of_kind(kind)} for name in names}
