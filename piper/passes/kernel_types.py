"""Gives every kernel its signature, from the model and its layouts alone."""

from collections import defaultdict
from collections.abc import Sequence

from piper.ir.mesh import Mesh, SubAxes, size_of
from piper.ir.regions import Array, Exchange, Region, RegionGraph
from piper.ir.signatures import Declared, Signature, activation, shifted
from piper.ir.strategy import Routing, StrategySpec
from piper.ir.types import FLAT, OPAQUE, Partial, Replicate, Type, Varying, placing, type_of
from piper.passes.buckets import Bucket

_REDUCTIONS = ("all_reduce", "reduce_scatter")


class KernelTypes:
    """The types of one step's values, as its kernels take and give them."""

    def __init__(
        self, trace: RegionGraph, strategy: StrategySpec, buckets: Sequence[Bucket]
    ) -> None:
        self._trace, self._strategy = trace, strategy
        self._bucket_of = {name: bucket for bucket in buckets for name in bucket.weights}
        self._own_gradient_terms: dict[int, list[str]] = defaultdict(list)
        loss, seed = trace.reports[0], trace.feeds[0]
        self._own_gradient_terms[loss].append(activation(seed))
        for index, region in enumerate(trace.regions):
            for value in region.gradient_inputs if region.has_backward else ():
                self._own_gradient_terms[value].append(_gradient(value, index))
        self.giving = {exchange.result: exchange for exchange in trace.exchanges}
        """The exchanges, by their results."""
        self._taking = {exchange.operand: exchange for exchange in trace.exchanges}
        self._holding: dict[tuple[str, ...], list[Bucket]] = {}
        self._between: dict[tuple[int, Mesh], Type] = {}
        self._signatures: dict[object, Signature] = {}

    def buckets_of(self, weights: tuple[str, ...]) -> list[Bucket]:
        """The buckets that hold any of `weights`, each once."""
        if weights not in self._holding:
            buckets = (self._bucket_of[name] for name in weights if name in self._bucket_of)
            self._holding[weights] = list({bucket.number: bucket for bucket in buckets}.values())
        return self._holding[weights]

    def axes_of(self, exchange: Exchange, mesh: Mesh) -> SubAxes:
        return self._strategy.shared_axes(mesh, {exchange.axis})

    def between_kernels(self, value: int, mesh: Mesh) -> Type:
        """The type in which a value of the trace, or its gradient, is complete and can travel."""
        if (value, mesh) not in self._between:
            varying = self._strategy.varying_axes(mesh, self._trace.varying.get(value, ()))
            type_ = self._varying(self._trace.values[value], mesh, varying)
            taking, giving = self._taking.get(value), self.giving.get(value)
            if taking and taking.kind in _REDUCTIONS:
                type_ = placing(type_, self.axes_of(taking, mesh), Replicate())
            if taking and taking.kind == "all_gather":
                type_ = placing(type_, self.axes_of(taking, mesh), FLAT)
            if giving and giving.kind == "reduce_scatter":
                type_ = placing(type_, self.axes_of(giving, mesh), FLAT)
            self._between[value, mesh] = type_
        return self._between[value, mesh]

    def _varying(self, array: Array, mesh: Mesh, axes: SubAxes) -> Type:
        type_ = type_of(array, mesh, (axes, Varying()))
        return type_._replace(pieces=self._strategy.pieces_on(mesh))

    def partial_axes(self, region: Region, value: int, mesh: Mesh) -> SubAxes:
        """The axes along which each device has its own term of an input's gradient.

        Along those, the devices read the same input and do their own shares of the region.
        """
        return self._strategy.shared_axes(
            mesh, region.shared.difference(self._trace.varying.get(value, ()))
        )

    def signature(self, position: int, pass_: str) -> Signature:
        """The signature of one pass of the region instance at `position`."""
        strategy = self._strategy
        region, mesh = strategy.instances[position].region, strategy.placed[position].mesh
        key = region, pass_, mesh, strategy.routing(position)
        if key not in self._signatures:
            self._signatures[key] = self._signature(*key)
        return self._signatures[key]

    def _signature(self, index: int, pass_: str, mesh: Mesh, routing: Routing | None) -> Signature:
        region = self._trace.regions[index]

        def typed(value: int, partial: SubAxes = (), op: str = "sum") -> Type:
            type_ = self.between_kernels(value, mesh)
            type_ = placing(type_, partial, Partial(op)) if partial else type_
            return placing(type_, *routing) if routing else type_

        def taken(value: int) -> Declared:
            return Declared(self._terms(value, mesh), typed(value))

        def given(value: int) -> Declared:
            exchange = self._taking.get(value)
            if not exchange or exchange.kind not in _REDUCTIONS:
                return taken(value)
            return Declared.of(
                activation(value), typed(value, self.axes_of(exchange, mesh), exchange.op)
            )

        bundle = self._varying(OPAQUE, mesh, self._strategy.varying_axes(mesh, region.shared))
        saved = Declared.of(f"what region {index} saved for its backward pass", bundle)
        rest = Declared.of(f"what region {index} left for its weights' gradients", bundle)
        divided = (bucket for bucket in self.buckets_of(region.weights) if bucket.is_flat)
        weights = tuple(bucket.weights_as(bucket.used) for bucket in divided)
        gradients = tuple(
            declared
            for bucket in self.buckets_of(region.gradient_weights)
            for declared in bucket.gradients_as(bucket.term, region.gradient_weights)
        )
        if pass_ == "BW":
            return Signature((rest,), adds_to=gradients)
        if pass_ == "F":
            gives = [*map(given, region.outputs), *([saved] if region.has_backward else [])]
            return Signature(tuple(map(taken, region.inputs)), tuple(gives), weights)
        cotangents = (
            Declared(self._gradient_terms(v, mesh), typed(v)) for v in region.gradient_outputs
        )
        takes = (saved, *cotangents, *map(taken, region.regathered))
        gives = [
            Declared.of(_gradient(v, index), typed(v, self.partial_axes(region, v, mesh)))
            for v in region.gradient_inputs
        ]
        if pass_ == "BI":
            return Signature(takes, (*gives, rest), weights)
        return Signature(takes, tuple(gives), weights, gradients)

    def _terms(self, value: int, mesh: Mesh) -> frozenset[str]:
        """What a value of the forward pass is. An exchange only moves its operand, or adds it up."""
        shifts, members = 0, 1
        while exchange := self.giving.get(value):
            if exchange.kind == "shift":
                shifts, members = shifts + 1, size_of(self.axes_of(exchange, mesh))
            value = exchange.operand
        return shifted([activation(value)], shifts, members)

    def _gradient_terms(self, value: int, mesh: Mesh) -> frozenset[str]:
        """A term from each region that reads the value, or what exchanges have made of it."""
        terms, shifts, members = frozenset(self._own_gradient_terms[value]), 0, 1
        while exchange := self._taking.get(value):
            if exchange.kind == "shift":
                shifts, members = shifts + 1, size_of(self.axes_of(exchange, mesh))
            value = exchange.result
            terms |= shifted(self._own_gradient_terms[value], -shifts, members)
        return terms


def _gradient(value: int, region: int) -> str:
    return f"the gradient of v{value} from region {region}"
