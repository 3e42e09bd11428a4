"""Gives each value in a kernel the strides for which the operators after it were traced.

Tracing takes strides from torch's fake kernels, which do not always agree with a device's own. Yet
it turns `reshape` into `view` and drops `contiguous` on their word.
"""

from typing import Any

import torch
from torch import fx


class StrideCheckedKernel:
    """A kernel that watches its first call, and from then on copies just the results that differed.

    Strides follow from those of the operands, so later calls are not watched and cost nothing more.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._run = self._watched

    def __call__(self, *arguments: Any) -> Any:
        return self._run(*arguments)

    def _watched(self, *arguments: Any) -> Any:
        watcher, graph = _Watcher(self._module), self._module.graph
        results = watcher.run(*arguments)
        for node in watcher.differing:
            readers = list(node.users)
            with graph.inserting_after(node):
                copy = graph.call_function(with_strides, (node, node.meta["val"].stride()))
            for reader in readers:
                reader.replace_input_with(node, copy)
        if watcher.differing:
            self._module.recompile()
        self._run = self._module.forward
        return results


class _Watcher(fx.Interpreter):
    """Runs a kernel, and notes and repairs the results whose strides are not those of the trace."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.differing: list[fx.Node] = []

    def run_node(self, n: fx.Node) -> Any:
        result, traced = super().run_node(n), n.meta.get("val")
        if not n.users or not _differ(result, traced):
            return result
        self.differing.append(n)
        return with_strides(result, n.meta["val"].stride())


def _differ(real: Any, traced: Any) -> bool:
    """The stride of an axis of one element means nothing, and no copy can have a stride of 0."""
    if not isinstance(real, torch.Tensor) or not isinstance(traced, torch.Tensor):
        return False
    if real.shape != traced.shape or not real.numel():
        return False
    axes = zip(real.shape, real.stride(), traced.stride(), strict=True)
    steps = [(actual, wanted) for size, actual, wanted in axes if size > 1]
    return all(wanted for _, wanted in steps) and any(actual != wanted for actual, wanted in steps)


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
