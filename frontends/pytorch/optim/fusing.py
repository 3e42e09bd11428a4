"""Steps torch's own optimizers with their fused kernels, wherever the user's settings allow that.

The settings themselves stay as the user gave them, so they are saved and loaded unchanged.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

_WITH_FUSED_KERNELS = (Adam, AdamW, SGD)
"""Exactly these classes: a subclass may step in another way."""


def step(optimizer: Optimizer, scale: torch.Tensor | None = None) -> None:
    """One step, on the parameters' gradients times `scale`. It may change the gradients.

    A fused kernel reads and writes each array once, and scales the gradients as it reads them.
    """
    groups = [group for group in optimizer.param_groups if group["params"]]
    chosen = [group for group in groups if may_fuse(optimizer, group)]
    parameters = [p for group in groups for p in group["params"] if p.grad is not None]
    for group in chosen:
        group["fused"] = True
        _move_counters(optimizer, group)
    # The kernels take the scale in float32, which float64 gradients would notice.
    folds_scale = (
        type(optimizer) in _WITH_FUSED_KERNELS
        and all(group.get("fused") for group in groups)
        and all(parameter.dtype == torch.float32 for parameter in parameters)
    )
    try:
        if scale is not None and folds_scale:
            vars(optimizer)["grad_scale"] = scale.reciprocal().float()  # as GradScaler passes it
        elif scale is not None:
            for parameter in parameters:
                parameter.grad.mul_(scale)
        optimizer.step()
    finally:
        vars(optimizer).pop("grad_scale", None)
        for group in chosen:
            group["fused"] = None


def may_fuse(optimizer: Optimizer, group: Mapping[str, Any]) -> bool:
    """Whether the user has left the choice of kernels open, and the fused ones give the same numbers."""
    if type(optimizer) not in _WITH_FUSED_KERNELS:
        return False
    if group["fused"] is not None or group["foreach"] is not None or group["differentiable"]:
        return False
    settings = (*group.get("betas", ()), group["lr"], group["weight_decay"])
    if any(isinstance(each, torch.Tensor) for each in settings):
        return False
    trained = [parameter for parameter in group["params"] if parameter.grad is not None]
    # SGD's kernel starts the momentum of all parameters or of none.
    started = {optimizer.state.get(p, {}).get("momentum_buffer") is not None for p in trained}
    return len(started) == 1 and all(_is_fusable(p, optimizer.state.get(p, {})) for p in trained)


def _is_fusable(parameter: torch.Tensor, state: Mapping[str, Any]) -> bool:
    """Whether a fused kernel takes it. In 16 bits those round less often, and would train differently."""
    arrays = (each for key, each in state.items() if key != "step" and each is not None)
    return (
        parameter.dtype in (torch.float32, torch.float64)
        and not parameter.is_meta
        and all(each.dtype == parameter.dtype and each.is_contiguous() for each in arrays)
    )


def _move_counters(optimizer: Optimizer, group: Mapping[str, Any]) -> None:
    """The fused kernels count steps in float32 beside each parameter, and the others on the host."""
    for parameter in group["params"]:
        if "step" in (state := optimizer.state.get(parameter, {})):
            state["step"] = state["step"].to(parameter.device, torch.float32)
