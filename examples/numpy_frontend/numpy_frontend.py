"""A whole frontend, for a toy framework on NumPy with two operations and gradients by hand.

A model is a `Weights` dict and an optimizer is a learning rate. The loss is written with `dense` and
`squared_error`, and may use `piper.annotate`. It runs on CPU workers.
"""

import functools
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

import piper
from piper import frontends
from piper.frontends import Array, Footprint, OpCounts, Operation, Tree, Weight


class Weights(dict):
    """Float64 matrices by name."""


class Dense:
    """An operation's payload: its function, and its inputs' gradients given the cotangent `g`."""

    @staticmethod
    def forward(x, w):
        return np.tanh(x @ w)

    @staticmethod
    def backward(g, output, x, w):
        g = g * (1 - output**2)
        return g @ w.T, x.T @ g


class SquaredError:
    @staticmethod
    def forward(x, y):
        return np.mean((x - y) ** 2)

    @staticmethod
    def backward(g, output, x, y):
        return g * 2 * (x - y) / x.size, g * 2 * (y - x) / x.size


class Tracer:
    """Writes operations to a tape, with the tags of the `piper.annotate` blocks around them."""

    def __init__(self, tape):
        self.tape, self.numbering = tape, frontends.Numbering()

    @contextmanager
    def scope(self, tag):
        self.numbering.enter(tag)
        yield
        self.numbering.leave()

    def symbols(self, values):
        return [Symbol(self, value, self.tape.values[value].shape) for value in values]

    def record(self, name, payload, operands, shape, dtype="float64", **hints):
        value = self.tape.value(Array(shape, dtype, 8))
        inputs = tuple(operand.value for operand in operands)
        self.tape.add(Operation(name, inputs, (value,), payload, self.numbering.tags, **hints))
        return Symbol(self, value, shape)


@dataclass
class Symbol:
    """A value of the tape. `shape` and `dtype` make Piper take it for an array."""

    tracer: Tracer
    value: int
    shape: tuple
    dtype = "float64"


def dense(x, w):
    return x.tracer.record("dense", Dense, (x, w), (x.shape[0], w.shape[1]), rowwise=True)


def squared_error(x, y):
    return x.tracer.record("squared_error", SquaredError, (x, y), (), averages=True)


def _numpy(array):
    return array if isinstance(array, np.ndarray) else frontends.as_tensor(array).numpy()


class Code:
    """Serves as its own kernels, and counts no operations."""

    footprint = Footprint(OpCounts(), OpCounts(), OpCounts(), 0, 0)

    def __init__(self, segment):
        self.segment = segment
        self.key = repr(segment)

    def keeping_matmuls(self):
        return self  # every operation here is one

    def load(self, device):
        return self

    def forward(self, inputs, weights, seed):
        s = self.segment
        values = dict(zip((*s.inputs, *s.weights), map(_numpy, (*inputs, *weights)), strict=True))
        for op in s.operations:
            values[op.outputs[0]] = np.asarray(op.payload.forward(*map(values.get, op.inputs)))
        return [values[value] for value in s.outputs], values

    def backward_inputs(self, values, cotangents, weights):
        s = self.segment
        grads = dict(zip(s.gradient_outputs, map(_numpy, cotangents), strict=True))
        for op in reversed(s.operations):
            if op.differentiable and op.outputs[0] in grads:
                arguments = map(values.get, (*op.outputs, *op.inputs))
                terms = op.payload.backward(grads[op.outputs[0]], *arguments)
                for value, term in zip(op.inputs, terms, strict=True):
                    grads[value] = grads.get(value, 0) + term
        return [grads[v] for v in s.gradient_inputs], [grads[v] for v in s.gradient_weights]

    def backward_weights(self, rest, gradients):
        pairs = zip(map(_numpy, gradients), rest, strict=True)
        return [np.add(total, new, out=total) for total, new in pairs]

    def backward(self, values, cotangents, weights, gradients):
        inputs, rest = self.backward_inputs(values, cotangents, weights)
        return inputs, self.backward_weights(rest, gradients)


class Trainer:
    def __init__(self, shapes, device, buckets, pieces):
        weights = {name: np.zeros(shape) for name, shape in shapes.items()}
        self.pieces = {name: piece.numpy() for name, piece in pieces.items()}
        self.weights, self.gradients, self.buckets = weights, {}, {}
        for names in buckets:
            sizes = [weights[name].size for name in names]
            self.buckets[names] = np.zeros(sum(sizes))
            for name, view in zip(
                names, np.split(self.buckets[names], np.cumsum(sizes)), strict=False
            ):
                self.gradients[name] = view.reshape(weights[name].shape)

    def clear(self):
        for flat in self.buckets.values():
            flat.fill(0)

    def bucket(self, names):
        return torch.from_numpy(self.buckets[names])

    def gradient(self, name):
        return self.gradients[name]

    def squared_norm(self, names):
        return np.asarray(sum(np.sum(self.gradients[name] ** 2) for name in names))

    def update(self, rate, scale, pieces):
        yield from ()  # it needs no statistics
        weights = self.weights | self.pieces
        for name, gradient in (self.gradients | pieces).items():
            weights[name] -= rate * _numpy(gradient) * (1 if scale is None else float(scale))

    def put(self, name, value):
        self.weights[name][...] = value.numpy()

    def state(self, names):
        return {}  # plain gradient descent has none

    notes = state

    def resume(self, notes):
        pass


@dataclass
class Part:
    function: object
    model: Weights
    rate: float
    clip_epsilon = 0.0

    def trace(self, tape, batch, carried):
        tracer = Tracer(tape)
        weights = [
            tape.weight(n, Weight(Array(w.shape, "float64", 8), True))
            for n, w in self.model.items()
        ]
        leaves = [
            tape.batch(i, Array(tuple(x.shape), "float64", 8)) for i, x in enumerate(batch.leaves)
        ]
        arguments = [
            dict(zip(self.model, tracer.symbols(weights), strict=True)),
            batch.build(tracer.symbols(leaves)),
        ]
        arguments += [carried.build(tracer.symbols(carried.leaves))] if carried else []
        with frontends.recording(tracer.scope):
            result = Tree.of(self.function(*arguments))
        return result.holding(symbol.value for symbol in result.leaves)

    def code(self, segment):
        return Code(segment)

    def unpack(self, node):
        return None

    @property
    def keeper(self):
        return frontends.StateDictAdapter(self.model)

    def update_rounds(self, division):
        return 0

    def trainer(self, holding):
        return functools.partial(Trainer, {name: self.model[name].shape for name in holding.whole})

    def settings(self):
        return self.rate

    def parameters(self, arrays):
        return Weights({name: self.keeper.native(array) for name, array in arrays.items()})

    gradients = parameters

    def without_dropout(self):
        return self

    def narrowed(self, dtype):
        raise piper.PiperError("This framework computes in float64 only.")

    def evaluating(self, function):
        return type(self)(function or self.function, self.model, self.rate)

    def plain(self):
        raise piper.PiperError(
            "This framework cannot run without Piper, so check has no reference."
        )


def accepts(model, optimizer):
    return type(model) is Weights


def open(function, model, optimizer, tags, trainable):
    if tags or trainable is not None:
        raise piper.PiperError("This frontend takes neither tags= nor trainable=.")
    return Part(function, model, optimizer)


def keep(model, optimizer):
    return frontends.StateDictAdapter(model)
