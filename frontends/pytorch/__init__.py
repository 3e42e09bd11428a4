"""The PyTorch frontend: `torch.export` gives the forward pass, and its backward is traced ahead."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from piper.frontends.experts import weighted_answers
from piper.frontends.protocol import Part
from piper.frontends.state.state_dict import StateDictAdapter
from piper.frontends.util.patterns import Patterns
from piper.frontends.util.trees import Tree, Unpacked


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


def owns_array_type(kind: type) -> bool:
    return issubclass(kind, torch.Tensor)


def unpack(node: Any) -> Unpacked | None:
    if isinstance(node, torch.nn.ParameterDict):
        return dict(node.items()), lambda values: dict(zip(node.keys(), values, strict=True))
    if isinstance(node, torch.nn.ParameterList):
        return dict(enumerate(node)), list
    return None


def apply_experts(
    function: Callable[[Any, Any], Any], weights: Tree, x: Any, chosen: Any, gates: Any
) -> Any:
    from piper.frontends.pytorch.experts import answers

    return weighted_answers(functools.partial(answers, function, weights), x, chosen, gates)
