"""Which stage and which pass a node belongs to, so that all views group and colour nodes alike."""

from collections.abc import Iterable
from typing import NamedTuple

from piper.ir.nodes import Node
from piper.ir.tags import Tags, TagValue


def model_tags(node: Node) -> Tags:
    """The tags that say which part of the model a node is, and not how it is run."""
    return node.tags.without("KIND", "PASS", "MB", "PP")


def tag_order(value: TagValue) -> tuple[bool, TagValue]:
    """A key that sorts the values of a tag, which may be numbers or text."""
    return isinstance(value, str), value


class PassKey(NamedTuple):
    """What the regions of one pass have in common. The update counts as a pass, of no stage."""

    activity: str
    number: str
    stage: TagValue | None


class DeviceStages:
    """The pipeline stages of one device, given its nodes.

    A region without the tag PP, as a loss often is, counts to the stage of the device's nearest
    region that has one.
    """

    def __init__(self, nodes: Iterable[Node]) -> None:
        regions = {
            (node.region or 0, node.tags.get("PP")) for node in nodes if node.kind == "compute"
        }
        staged = [(region, stage) for region, stage in regions if stage is not None]
        staged.sort(key=lambda pair: (pair[0], tag_order(pair[1])))
        self._nearest = {
            region: min(staged, key=lambda pair: abs(pair[0] - region))[1]
            for region, stage in regions
            if stage is None and staged
        }
        self.in_order = sorted({stage for _, stage in staged}, key=tag_order)
        self.darker = set(self.in_order[1::2])
        """Every other stage, whose passes have a second shade."""

    def pass_of(self, node: Node) -> PassKey:
        if node.kind == "update":
            return PassKey("update", "", None)
        stage = node.tags.get("PP", self._nearest.get(node.region or 0))
        return PassKey(node.activity, node.number, stage)
