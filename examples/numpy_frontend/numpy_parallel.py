"""The NumPy frontend with the optional half of the protocol: tensor parallelism, experts and costs.

A model is a `Weights` dict of this module. The loss may also use `linear`, `top_k` and `piper.experts`.
"""

from dataclasses import dataclass

import numpy as np
import numpy_frontend as base

import piper
from piper.frontends import Array, Axes, ExpertLayer, Operation, OptimizerCost


class Weights(base.Weights):
    """Float64 arrays by name."""


class Linear:
    @staticmethod
    def forward(x, w):
        return x @ w

    @staticmethod
    def backward(g, output, x, w):
        return g @ w.T, x.T @ g


def linear(x, w):
    return x.tracer.record("linear", Linear, (x, w), (x.shape[0], w.shape[1]), rowwise=True)


# Tensor parallelism


@dataclass(frozen=True)
class Take:
    axis: int

    def forward(self, x, indices):
        return x.take(indices, self.axis)

    def backward(self, g, output, x, indices):
        gradient = np.zeros_like(x)
        gradient.swapaxes(0, self.axis)[indices] = g.swapaxes(0, self.axis)
        return gradient, 0


class ShardingRules:
    """No rule here is a wrapper or has `spelled_out`, so Piper never asks for `spell_out`."""

    def axes(self, operation, values):
        if operation.payload is Linear:
            return Axes([("i", "k"), ("k", "j")], [("i", "j")], "sum", "product")
        if operation.payload is base.Dense:  # its tanh needs the whole sum
            return Axes([("i", None), (None, "j")], [("i", "j")], kind="product")
        return None

    def localise(self, operation, tape, ways, label, held):
        tape.add(operation)  # no payload names a size, so each works on a shard as it is
        return operation.outputs

    def take(self, like, tape, value, axis, indices):
        shape = list(tape.values[value].shape)
        shape[axis] = tape.values[indices].size
        taken = tape.value(Array(tuple(shape), "float64", 8))
        tape.add(Operation("take", (value, indices), (taken,), Take(axis), like.tags))
        return taken


class Part(base.Part):
    sharding_rules = ShardingRules()

    def optimizer_costs(self, on_gpu):
        # Gradient descent has no state. Its two products each make a temporary array.
        return {
            name: OptimizerCost(state=0, moved=7 * weight.nbytes, scratch=2 * weight.nbytes)
            for name, weight in self.model.items()
        }

    def model_arrays(self):
        return [(name, weight, True) for name, weight in self.model.items()]


# Experts


@dataclass(frozen=True)
class TopK:
    k: int

    def forward(self, scores):
        return np.argsort(-scores, axis=1)[:, : self.k]


def top_k(scores, k):
    """The positions of each row's `k` highest scores."""
    hints = {"differentiable": False, "rowwise": True, "role": "choice"}
    return scores.tracer.record("top_k", TopK(k), [scores], (scores.shape[0], k), "int64", **hints)


@dataclass(frozen=True)
class Count:
    experts: int

    def forward(self, chosen):
        return np.bincount(chosen.ravel(), minlength=self.experts)


def _by_expert(chosen):
    return np.argsort(chosen.ravel(), kind="stable")


def _by_token(rows, chosen):
    return rows[np.argsort(_by_expert(chosen))].reshape(*chosen.shape, -1)


class Dispatch:
    @staticmethod
    def forward(x, chosen):
        return x[_by_expert(chosen) // chosen.shape[1]]

    @staticmethod
    def backward(g, output, x, chosen):
        return _by_token(g, chosen).sum(1), 0


class Combine:
    @staticmethod
    def forward(answers, chosen, gates):
        return (_by_token(answers, chosen) * gates[..., None]).sum(1)

    @staticmethod
    def backward(g, output, answers, chosen, gates):
        of_answers = (g[:, None] * gates[..., None]).reshape(answers.shape)[_by_expert(chosen)]
        return of_answers, 0, (g[:, None] * _by_token(answers, chosen)).sum(2)


def owns_array_type(kind):
    return kind is base.Symbol


def unpack(node):
    return None


def apply_experts(function, weights, x, chosen, gates):
    """For an `x` that is a matrix, and experts that keep its width."""

    def trace_expert(tape, values):
        rows, *own_weights = base.Tracer(tape).symbols(values)
        return function(weights.build(own_weights), rows).value

    record, experts = x.tracer.record, weights.leaves[0].shape[0]
    shape = (chosen.shape[0] * chosen.shape[1], x.shape[1])
    counts = record("count", Count(experts), [chosen], (experts,), "int64", differentiable=False)
    rows = record("dispatch", Dispatch, [x, chosen], shape, role="dispatch")
    with piper.annotate("EP"):
        answers = record(
            "experts", ExpertLayer(trace_expert), [rows, counts, *weights.leaves], shape
        )
    return record("combine", Combine, [answers, chosen, gates], x.shape, role="combine")


def accepts(model, optimizer):
    return type(model) is Weights


def open(function, model, optimizer, tags, trainable):
    if tags or trainable is not None:
        raise piper.PiperError("This frontend takes neither tags= nor trainable=.")
    return Part(function, model, optimizer)


keep = base.keep
