"""Says when a device may change from one piece of work to another, where orders leave a choice.

Communication that takes no time is no reason to change, and so leaves the order of compute as it
would be without experts on other devices or tensor parallelism.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from piper.ir.nodes import Node
from piper.ir.ops import CommOp
from piper.passes.dag import Dag

Turn = tuple[float, int]
"""How far through its member of a `together` a node is, and which member. The least goes first."""


class Turns:
    """Each node's turn within its `together`, and which nodes continue one another.

    `uncut` is `RegionGraph.uncut`: equal for the regions that tensor parallelism has made of one.
    """

    def __init__(self, dag: Dag, uncut: Sequence[int], seconds: Callable[[Node], float]) -> None:
        self._ops, self._uncut = dag.ops, uncut
        self._exchanges = {
            id
            for id, op in (dag.ops.items() if dag.constraints.interleaved else ())
            if isinstance(op, CommOp) and op.like and op.conversion and op.conversion.groups
            if seconds(op.node)
        }
        """The collectives of activations that take any time."""
        self.turn: dict[str, Turn] = {}
        for members in dag.constraints.interleaved:
            for member, nodes in enumerate(members):
                self._take_turns(member, nodes)
        pieces: dict[object, list[str]] = defaultdict(list)
        for node in dag.nodes if len(set(uncut)) < len(uncut) else ():
            pieces[self._whole(node)].append(node.id)
        self.next_piece = {id: then for ids in pieces.values() for id, then in pairwise(ids)}
        """By node: the one that goes on with the same pass of the same uncut region."""

    def _whole(self, node: Node) -> object:
        """Equal for the pieces of one pass of one uncut region."""
        if node.region is None:
            return node.id
        return self._uncut[node.region], node.microbatch, node.tags["PASS"]

    def _take_turns(self, member: int, nodes: Sequence[Node]) -> None:
        """Numbers the turns of one member.

        A turn is one region or, if the member waits for collectives, all between two of those.
        """
        resumes = [not self._exchanges.isdisjoint(self._ops[node.id].needs) for node in nodes]
        if any(resumes):
            turns = list(accumulate(1 if waits else 0 for waits in resumes))
            # A backward pass starts with little compute, so it goes first and is hidden sooner.
            member = 0 if nodes[0].tags.get("PASS") == "F" else -1
        else:
            numbers: dict[object, int] = {}
            turns = [numbers.setdefault(self._whole(node), len(numbers)) for node in nodes]
        count = max(turns) + 1
        for node, turn in zip(nodes, turns, strict=True):
            self.turn[node.id] = (turn / count, member)
