"""Sees through the modules that torch and PEFT put around others, and that files know nothing of."""

import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

_TORCH_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
"""The children of the wrappers of `torch.compile` and of activation checkpointing."""
_IN_NAMES = re.compile(rf"(?<![^.])({'|'.join(_TORCH_WRAPPERS)})(\.|$)")


def _is_instance(module: nn.Module, library: str, kind: str) -> bool:
    """As `isinstance`, but never imports a library that the user has not."""
    return library in sys.modules and isinstance(module, getattr(sys.modules[library], kind))


def is_pretrained(module: nn.Module) -> bool:
    return _is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_peft_model(module: nn.Module) -> bool:
    return _is_instance(module, "peft.peft_model", "PeftModel")


def has_adapters(module: nn.Module) -> bool:
    """Whether it is from `get_peft_model`, or has had adapters added in place."""
    return is_peft_model(module) or "peft_config" in vars(module)


def is_adapted_layer(module: nn.Module) -> bool:
    return _is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def is_copied_module(module: nn.Module) -> bool:
    """Whether it is one of `modules_to_save`, of which PEFT trains a copy."""
    return _is_instance(module, "peft.utils.other", "ModulesToSaveWrapper")


def without_torch_wrappers(name: str) -> str:
    return _IN_NAMES.sub("", name).removesuffix(".")


def _wrapped_by(module: Any) -> Any:
    children = dict(module.named_children())
    for name in _TORCH_WRAPPERS:
        if name in children:
            return children[name]
    if is_peft_model(module):
        return module.get_base_model()
    if is_adapted_layer(module):
        return module.base_layer
    if _is_instance(module, "peft.utils.other", "AuxiliaryTrainingWrapper"):
        return module.original_module
    return None


def unwrapped(module: nn.Module) -> nn.Module:
    """A shallow copy as it was before anything in it was wrapped. It has the same tensors."""
    while (inner := _wrapped_by(module)) is not None:
        module = inner
    plain = object.__new__(type(module))  # a parametrised module refuses `copy.copy`
    children = {name: each for name, each in vars(module)["_modules"].items() if each is not None}
    vars(plain).update(vars(module), _modules={n: unwrapped(each) for n, each in children.items()})
    vars(plain).pop("peft_config", None)
    return plain


def outermost(
    module: nn.Module, is_wanted: Callable[[nn.Module], bool], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """The wanted modules that lie in no other such, each with the prefix of its tensors' names."""
    if is_wanted(module):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from outermost(child, is_wanted, f"{prefix}{name}.")
