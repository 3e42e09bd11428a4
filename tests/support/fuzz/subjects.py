"""A generated program made real: its model, its batches, its graph and its plain steps."""

import copy
import functools
import linecache
import sys
import types
from contextlib import contextmanager
from dataclasses import dataclass

import jax
import numpy as np
import optax
import torch

import piper

RATE = 0.01


@dataclass(frozen=True)
class Step:
    """What one step gives. Arrays are NumPy's, by name, and `weights` are those after the update."""

    loss: float
    aux: dict
    gradients: dict
    weights: dict


def make_batch(random, sizes, rows):
    """Rows of unequal lengths, in arrays that may be transposed or strided."""
    length, classes = sizes["S"], sizes["V"]
    lengths = random.integers(1, length + 1, (rows, 1))
    lengths[random.integers(rows)] = length
    mask, (ids, labels) = (
        np.arange(length) < lengths,
        random.integers(classes, size=(2, rows, length)),
    )
    batch = {
        "ids": ids,
        "x": random.normal(size=(rows, length, sizes["D"])),
        "m": mask,
        "y": labels,
        "yi": np.where(mask, labels, -100),
        "t": random.normal(size=(rows, length, classes)),
        "r": random.uniform(0.5, 2, rows),
    }
    layouts = [np.asarray, np.asarray, np.asfortranarray, lambda x: np.repeat(x, 2, -1)[..., ::2]]
    return {key: layouts[random.integers(len(layouts))](array) for key, array in batch.items()}


class Subject:
    def __init__(self, program, module):
        self.program, self.module, self.loss = program, module, module.loss
        self.clip_norm = program.options["clip_norm"]

    def plain_steps(self, batches):
        model, steps = self.model, []
        for batch in batches:
            model, step = self.plain_step(model, batch)
            steps.append(step)
        return steps


class TorchSubject(Subject):
    @functools.cached_property
    def model(self):
        torch.manual_seed(self.program.seed)
        return self.module.Model()

    def batch(self, arrays):
        return {key: torch.from_numpy(array) for key, array in arrays.items()}

    def named(self, tensors):
        return {name: torch.as_tensor(each).detach().numpy() for name, each in tensors.items()}

    def capture(self, batch):
        optimizer, tags = torch.optim.SGD(self.model.parameters(), RATE), {"LAYER": "blocks.*"}
        options = self.program.options
        return piper.capture(
            self.loss, self.model, batch, optimizer=optimizer, tags=tags, **options
        )

    def plain_step(self, model, batch):
        model = copy.deepcopy(model)
        model.zero_grad()
        value, aux = self.loss(model, batch)
        value.backward()
        weights = dict(model.named_parameters())
        gradients = {name: p.grad.clone() for name, p in weights.items() if p.grad is not None}
        if self.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), self.clip_norm)
        torch.optim.SGD(model.parameters(), RATE).step()
        return model, Step(value.item(), *map(self.named, (aux, gradients, weights)))


class JaxSubject(Subject):
    @functools.cached_property
    def model(self):
        random = np.random.default_rng(self.program.seed)
        width, inner, classes = (self.program.sizes[name] for name in "DWV")

        def weight(*shape):
            return jax.device_put(random.normal(size=shape) / 2)

        blocks = [
            {"a": weight(width, inner), "b": weight(inner, width), "g": weight(width)}
            for _ in range(self.program.layers)
        ]
        return {"table": weight(classes, width), "scale": weight(), "blocks": blocks}

    def batch(self, arrays):
        return arrays

    def named(self, tree):
        leaves = jax.tree.leaves_with_path(tree)
        return {
            jax.tree_util.keystr(path, simple=True, separator="."): np.array(leaf)
            for path, leaf in leaves
        }

    def capture(self, batch):
        options = self.program.options
        return piper.capture(self.loss, self.model, batch, optimizer=optax.sgd(RATE), **options)

    @functools.cached_property
    def _differentiated(self):
        return jax.jit(jax.value_and_grad(self.loss, has_aux=True))

    def plain_step(self, model, batch):
        (value, aux), gradients = jax.device_get(self._differentiated(model, batch))
        if any(np.isnan(each).any() for each in jax.tree.leaves(gradients)):
            # Under jit, a minimum's backward may round its operand anew, and match no element.
            with jax.disable_jit():
                (value, aux), gradients = jax.device_get(self._differentiated(model, batch))
        rate = RATE
        if self.clip_norm:
            norm = np.sqrt(sum((each**2).sum() for each in jax.tree.leaves(gradients)))
            rate *= min(1, self.clip_norm / norm)
        model = jax.tree.map(lambda w, g: np.asarray(w) - rate * g, model, gradients)
        return model, Step(float(value), *map(self.named, (aux, gradients, model)))


@contextmanager
def realised(program):
    """The program's subject, with float64 as both frameworks' default."""
    module, path = types.ModuleType(f"fuzzed_{program.seed}"), f"fuzzed_{program.seed}.py"
    linecache.cache[path] = len(program.source), None, program.source.splitlines(True), path
    sys.modules[module.__name__], default = module, torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with jax.enable_x64(True):
            exec(compile(program.source, path, "exec"), vars(module))
            yield (JaxSubject if program.framework == "jax" else TorchSubject)(program, module)
    finally:
        torch.set_default_dtype(default)
        del sys.modules[module.__name__], linecache.cache[path]
