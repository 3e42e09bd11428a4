"""What a torch optimizer keeps and uses for each weight, learnt by running it on small stand-ins."""

import functools
import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from piper.errors import PiperError
from piper.frontends.pytorch.optim import fusing
from piper.frontends.pytorch.optim.optimizers import OptimizerSpec
from piper.frontends.util import torch_internals
from piper.frontends.util.arrays import array_of, dtype_of
from piper.frontends.util.torch_formulas import needs_formula
from piper.frontends.util.trees import Tree
from piper.ir.op_lists import Unpriced
from piper.ir.regions import Array, OptimizerCost, Weight

_SIDES = (61, 67, 3, 5, 7, 11, 13, 17)
"""The sizes of a stand-in's axes. Being distinct primes, they tell which axes a piece of state follows."""
_MATMULS = ("addmm", "addmm_", "baddbmm", "bmm", "matmul", "__matmul__", "mm")


def _tensors(nested: Any) -> list[torch.Tensor]:
    if isinstance(nested, list | tuple):
        return [tensor for each in nested for tensor in _tensors(each)]
    return [nested] if isinstance(nested, torch.Tensor) else []


class _Meter(TorchFunctionMode):
    """Counts the bytes that calls touch, the most that their results hold at once, and matmuls."""

    def __init__(self) -> None:
        self.moved = self.peak = self._held = self.flops = 0
        self.dtype = "float32"
        self.unpriced: dict[Unpriced, None] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        if name == "__get__":  # such as `grad`
            return result
        given = _tensors([args, list((kwargs or {}).values())])
        if name in _MATMULS:
            self.flops += 2 * result.numel() * given[-2].shape[-1]
            self.dtype = array_of(result).dtype
        elif needs_formula(name):
            self.unpriced[Unpriced(name)] = None
        known = set(map(torch_internals.storage, given))
        new = [each for each in _tensors(result) if torch_internals.storage(each) not in known]
        changed = _tensors(args[:1]) if name.endswith("_") and not name.endswith("__") else []
        if name.startswith("_fused"):  # it changes all but its second list, the gradients
            changed += _tensors(args[2:])
        if new or changed:
            self.moved += sum(each.nbytes for each in (*given, *new, *changed) if each.ndim)
        for tensor in (each for each in new if each.ndim):
            self._held += tensor.nbytes
            weakref.finalize(tensor, self._release, tensor.nbytes)
        self.peak = max(self.peak, self._held)
        return result

    def _release(self, nbytes: int) -> None:
        self._held -= nbytes


class _Trial(NamedTuple):
    """What one step of the optimizer kept, moved and held on stand-ins."""

    state: list[torch.Tensor]
    moved: int
    peak: int
    flops: int
    dtype: str
    unpriced: tuple[Unpriced, ...]


def _try(
    spec: OptimizerSpec, group: int, like: Array, count: int, on_gpu: bool, device: str = "cpu"
) -> _Trial:
    """Measures the second step on `count` weights, as the first one makes the state."""
    weights = {
        str(number): torch.nn.Parameter(torch.ones(like.shape, dtype=dtype_of(like), device=device))
        for number in range(count)
    }
    groups = [list(weights) if at == group else [] for at in range(len(spec.groups))]
    optimizer = replace(spec, groups=groups).build(weights)
    assert isinstance(optimizer, Optimizer)
    for weight in weights.values():
        weight.grad = torch.ones_like(weight)
    settings = optimizer.param_groups[group]
    is_open = settings.get("foreach", False) is None and settings.get("fused") is None
    if on_gpu and is_open and not fusing.may_fuse(optimizer, settings):
        settings["foreach"] = True  # torch's default there
    with torch.random.fork_rng(devices=[]):
        fusing.step(optimizer)
        with _Meter() as meter:
            fusing.step(optimizer)
    state = Tree.of(optimizer.state.get(weights["0"], {})).leaves
    counts = meter.moved, meter.peak, meter.flops
    return _Trial(_tensors(list(state)), *counts, meter.dtype, tuple(meter.unpriced))


def optimizer_costs(
    optimizer: Optimizer, names: Mapping[int, str], weights: Mapping[str, Weight], on_gpu: bool
) -> dict[str, OptimizerCost]:
    """What the optimizer needs for each weight, scaled up from steps on small stand-ins."""
    spec = replace(OptimizerSpec.of(optimizer, names, names.values()), state={})
    for settings in spec.settings:
        if "capturable" in settings:  # which a CPU refuses
            settings["capturable"] = False
    trials: dict[tuple[int, Array], list[_Trial]] = {}
    costs = {}

    @functools.cache
    def flops(group: int, array: Array, like: Array) -> int:
        """Matmuls grow faster than their weight, so they are counted on its own shape if possible."""
        scaled = trials[group, like][0].flops * array.size // like.size
        try:
            return scaled and _try(spec, group, array, 1, on_gpu, "meta").flops
        except Exception:  # it looks at values
            return scaled

    for group, members in enumerate(spec.groups):
        for name in (name for name in members if weights[name].trainable):
            array = weights[name].array
            like = replace(array, shape=(_SIDES + (1,) * len(array.shape))[: len(array.shape)])
            try:
                if (group, like) not in trials:
                    trials[group, like] = [_try(spec, group, like, n, on_gpu) for n in (1, 2, 3)]
            except Exception as error:
                raise PiperError(
                    f"The memory and time of {type(optimizer).__name__} cannot be predicted, as it "
                    f"fails on a stand-in for {name} of {like} on the CPU: {error!r}\n"
                    "To predict, capture with an optimizer that keeps the same state, such as AdamW."
                ) from error
            cost, first = _scaled(trials[group, like], like, array), trials[group, like][0]
            costs[name] = replace(
                cost, flops=flops(group, array, like), dtype=first.dtype, unpriced=first.unpriced
            )
    return costs


def _scaled(trials: list[_Trial], like: Array, array: Array) -> OptimizerCost:
    """The cost for `array`, from the trials on one, two and three stand-ins that are `like`."""
    one, two, three = trials
    sides = dict(zip(like.shape, array.shape, strict=True)) | {1: 1, like.size: array.size}
    state = sum(math.prod(sides.get(n, n) for n in t.shape) * t.itemsize for t in one.state)
    together = three.peak - two.peak
    counts = one.moved, one.peak - together, two.peak - one.peak - together, together
    moved, scratch, lingering, together = (
        max(0, count) * array.size // like.size for count in counts
    )
    return OptimizerCost(state, moved, scratch, lingering, together)
