"""The PyTorch frontend: `torch.export` gives the forward pass, and its backward is traced ahead."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from piper.frontends.protocol import Part
from piper.frontends.state.state_dict import StateDictAdapter
from piper.frontends.util.patterns import Patterns


def accepts(model: Any, optimizer: Any) -> bool:
    return isinstance(model, torch.nn.Module)


def open(
    function: Callable[..., Any],
    model: Any,
    optimizer: Any,
    tags: Mapping[str, Patterns],
    trainable: Any,
) -> Part:
    from piper.frontends.pytorch.adapter import TorchPart

    return TorchPart(function, model, optimizer, tags, trainable)


def keep(model: Any, optimizer: Any) -> StateDictAdapter:
    from piper.frontends.pytorch.state.state_dict import TorchStateDict

    return TorchStateDict(model, optimizer)
