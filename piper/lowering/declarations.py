"""Writes down what each kernel and update needs, from the model and its placement alone."""

from collections import defaultdict
from collections.abc import Iterator

from piper.ir.nodes import Devices, Node
from piper.ir.ops import Op
from piper.ir.regions import RegionGraph
from piper.ir.signatures import Accumulator, Partial, Signature, Total, Type, activation
from piper.ir.strategy import StrategySpec, neighbours
from piper.passes.insert_comms import Dataflow
from piper.util import printing


class Declarations:
    """The signatures of one graph's kernels, and the totals that its updates need."""

    def __init__(self, trace: RegionGraph, work: StrategySpec, flow: Dataflow) -> None:
        self._trace, self._work, self._flow = trace, work, flow
        self._signatures: dict[object, Signature] = {}
        self._gradient_terms: dict[int, list[str]] = defaultdict(list)
        loss, seed = trace.reports[0], trace.feeds[0]
        self._gradient_terms[loss].append(activation(seed))
        for index, region in enumerate(trace.regions):
            for value in region.gradient_inputs if region.has_backward else ():
                self._gradient_terms[value].append(_gradient(value, index))

    def signature(self, node: Node) -> Signature:
        assert node.region is not None and node.microbatch is not None
        task = self._work.tasks[node.microbatch * len(self._trace.regions) + node.region]
        mesh = node.meshes[0]
        groups = task.sharding.among(mesh, self._work.tensor) if task.sharding else ()
        routed = groups if groups and len(groups[0]) > 1 else ()
        key = node.region, str(node.tags["PASS"]), mesh, routed
        if key not in self._signatures:
            self._signatures[key] = self._declare(*key)
        return self._signatures[key]

    def _declare(
        self, index: int, pass_: str, mesh: Devices, routed: tuple[Devices, ...]
    ) -> Signature:
        region, tensor_groups = self._trace.regions[index], neighbours(mesh, self._work.tensor)
        saved = Type(frozenset([f"what region {index} saved for its backward pass"]))
        rest = Type(frozenset([f"what region {index} left for its weights' gradients"]))
        if pass_ == "BW":
            return Signature((rest,), ())

        def result(term: str, how: str | None) -> Type:
            return Type(frozenset([term]), Partial(how, tensor_groups) if how else None, routed)

        if pass_ == "F":
            combined = dict(region.combined)
            takes = [Type(frozenset([activation(v)]), None, routed) for v in region.inputs]
            gives = [result(activation(v), combined.get(v)) for v in region.outputs]
            if region.has_backward:
                gives.append(saved)
            return Signature(tuple(takes), tuple(gives))

        summed = dict.fromkeys(region.partial_gradients, "sum")
        terms = self._gradient_terms
        takes = [Type(frozenset(terms[v]), None, routed) for v in region.gradient_outputs]
        gives = [result(_gradient(v, index), summed.get(v)) for v in region.gradient_inputs]
        if pass_ == "BI":
            gives.append(rest)
        return Signature((saved, *takes), tuple(gives))

    def totals(self, update: Op) -> tuple[Total, ...]:
        """The first round takes the gradients, and each later one the statistics of the last."""
        if not update.round:
            return tuple(self._gradients(update))
        [[statistics]] = update.reads
        return (Total(Accumulator(statistics), statistics, self._flow.witnesses),)

    def _gradients(self, update: Op) -> Iterator[Total]:
        shards = {self._flow.buffers[name].bucket: name for name in update.borrows}
        for number, bucket in enumerate(self._flow.buckets):
            if not bucket.trained or update.node.meshes[0] not in bucket.meshes:
                continue
            if bucket.pieces > 1:
                description = f"the shard of the gradients of {printing.some(bucket.weights, 1)}"
                yield Total(Accumulator(shards[number]), description, bucket.contributors)
            else:
                for name in bucket.weights:
                    accumulator = Accumulator(name, is_weight=True)
                    yield Total(accumulator, f"the gradient of {name}", bucket.contributors)


def _gradient(value: int, region: int) -> str:
    return f"the gradient of v{value} from region {region}"
