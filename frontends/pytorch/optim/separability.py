"""Finds what an optimizer needs of the weights: each one whole, or even all of them together.

Those of torch.optim are known. Any other is tried on a few of the model's parameters, once as a
plain loop would run it and once as a worker would.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import islice

import torch
from torch.optim import Optimizer

from piper.errors import StrategyError
from piper.frontends.pytorch.optim.combined import parameters_of
from piper.frontends.pytorch.optim.optimizers import OptimizerSpec, has_values
from piper.frontends.state.shard_spec import FlatShard

_ELEMENTWISE = (
    "ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop",
    "SGD",
)  # fmt: skip
_LARGE = 2**24
"""The most elements in the stand-in for a parameter on `meta`."""
_CORNER = 256
"""The longest side of a matrix in a quick trial. Orthogonalising a large one takes a CPU minutes."""


def _is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.split(".")[:2] == ["torch", "optim"]


def _with_values(parameter: torch.Tensor) -> torch.Tensor:
    """The parameter, or for one on `meta` a stand-in, which is cut down if it is very large."""
    if not parameter.is_meta:
        return parameter
    most = _LARGE if parameter.numel() <= _LARGE else round(_LARGE ** (1 / parameter.ndim))
    shape, generator = [min(n, most) for n in parameter.shape], torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, device="cpu").to(parameter.dtype)


def _corner(parameter: torch.Tensor) -> torch.Tensor:
    """A part of a large matrix, or any other parameter as it is, with values."""
    if parameter.ndim < 2 or parameter.numel() <= _CORNER**2:
        return _with_values(parameter)
    return _with_values(parameter.detach()[:_CORNER, :_CORNER].contiguous())


def _spec(
    optimizer: Optimizer, names: Mapping[int, str], tensors: Mapping[str, torch.Tensor]
) -> OptimizerSpec:
    """The optimizer for these stand-ins, with the state of those that are not cut down."""
    spec = OptimizerSpec.of(optimizer, names, tensors)
    shapes = {names[id(parameter)]: parameter.shape for parameter in optimizer.state}
    fitting = (name for name in spec.state if shapes[name] == tensors[name].shape)
    state = {name: spec.state[name] for name in fitting if has_values(spec.state[name])}
    return replace(spec, state=state)


def _steps_for(tensors: Mapping[str, torch.Tensor]) -> int:
    """How many steps to try. Small tensors are cheap enough to follow past a short warm-up."""
    return 128 if sum(map(torch.Tensor.numel, tensors.values())) <= 2**14 else 4


def _after_steps(
    spec: OptimizerSpec,
    tensors: Mapping[str, torch.Tensor],
    steps: int,
    cut: Callable[[torch.Tensor], torch.Tensor] = lambda whole: whole,
) -> torch.Tensor:
    """How far the first of `tensors` moves, on gradients of very different sizes."""
    copies = {
        name: torch.nn.Parameter(cut(tensor.detach()).clone()) for name, tensor in tensors.items()
    }
    trial = spec.build(copies)
    for group in trial.param_groups:
        if "lr" in group and not group["lr"]:  # as at the start of a warm-up
            group["lr"] = group.get("initial_lr") or 1e-3
    # `torch.manual_seed` would also seed every GPU that the trial neither uses nor restores.
    gpus = {tensor.get_device() for tensor in tensors.values() if tensor.is_cuda}
    generators = [torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)]
    with torch.random.fork_rng(devices=gpus):
        for step in range(steps):
            for position, (name, whole) in enumerate(tensors.items()):
                for generator in generators:
                    generator.manual_seed(step)
                slope = torch.linspace(1, 30, whole.numel()).view(whole.shape)
                gradient = torch.randn(whole.shape) * slope * 100**position
                copies[name].grad = cut(gradient).to(whole, copy=True)
            trial.step()
    first = next(iter(tensors))
    return copies[first].detach() - cut(tensors[first].detach())


def check_separable(optimizer: Optimizer, names: Mapping[int, str]) -> None:
    """Refuses an optimizer whose change to one parameter depends on the others' gradients."""
    parameters = parameters_of(optimizer)
    if _is_torchs(optimizer) or len(parameters) < 2:
        return
    pair = {names[id(p)]: _corner(p) for p in sorted(parameters, key=torch.Tensor.numel)[:2]}
    alone, steps = dict(list(pair.items())[:1]), _steps_for(pair)
    try:
        moves = (_after_steps(_spec(optimizer, names, some), some, steps) for some in (pair, alone))
        if torch.equal(*moves):
            return
        problem = "changes one parameter according to the gradients of others"
    except Exception as error:
        problem = f"fails on a part of the parameters ({error!r})"
    raise StrategyError(
        f"The optimizer {type(optimizer).__name__} {problem}, so it would be wrong on a stage or a "
        "shard alone.\nKeep the model on one list of devices, with zero=0. For clipping, use "
        "capture(..., clip_norm=)."
    )


def needed_whole(
    optimizer: Optimizer, names: Mapping[int, str], sharded: Collection[str]
) -> list[str]:
    """Those of `sharded` in which the change to one element depends on the others or on the shape."""
    if _is_torchs(optimizer) and type(optimizer).__name__ in _ELEMENTWISE:
        return []
    # An optimizer may treat groups and numbers of axes differently.
    alike: dict[tuple[int, int], list[torch.Tensor]] = defaultdict(list)
    for position, group in enumerate(optimizer.param_groups):
        for parameter in sorted(group["params"], key=torch.Tensor.numel):
            if names[id(parameter)] in sharded:
                alike[position, parameter.ndim].append(parameter)

    def is_elementwise(parameters: list[torch.Tensor]) -> bool:
        """Tries each shape, as it may also go by their sizes. The very largest count as one."""
        samples = {p.shape if p.numel() <= _LARGE else None: p for p in parameters if p.numel() > 1}
        large = (p for p in samples.values() if p.ndim > 1 and p.numel() > _CORNER**2)
        trials = [(p, _corner) for p in islice(large, 1)]
        trials += [(p, _with_values) for p in samples.values()]
        return all(_same_in_half(optimizer, names, names[id(p)], take(p)) for p, take in trials)

    return [
        names[id(parameter)]
        for parameters in alike.values()
        if _is_torchs(optimizer) or not is_elementwise(parameters)
        for parameter in parameters
    ]


def _same_in_half(
    optimizer: Optimizer, names: Mapping[int, str], name: str, parameter: torch.Tensor
) -> bool:
    """Whether half of a parameter moves alone as it does within the whole."""
    spec = _spec(optimizer, names, {name: parameter})
    half = FlatShard(0, range(parameter.numel() // 2))
    # In float64, so that rounding cannot hide a small dependence or pass for one.
    wide = {name: parameter.to(torch.promote_types(parameter.dtype, torch.float64))}
    state = spec.state.get(name, {})
    matched = {k: v.to(wide[name]) if _is_like(v, parameter) else v for k, v in state.items()}
    spec = replace(spec, state={name: matched} if state else {})
    steps = _steps_for(wide)
    try:
        piece = _after_steps(spec.in_pieces({name: half}, wide), wide, steps, half.of)
        whole = half.of(_after_steps(spec, wide, steps))
    except Exception:  # it cannot step a flat piece, and so needs the whole
        return False
    return bool((piece - whole).norm() <= 1e-9 * whole.norm())


def _is_like(value: object, parameter: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == parameter.dtype and value.ndim > 0
