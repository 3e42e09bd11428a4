"""Turns dropout off and leaves all else in training mode."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from piper.frontends.pytorch.capture.dropped_arguments import complete
from piper.frontends.util import torch_internals

_ATTENTIONS = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}
"""The position of `dropout_p` among the arguments of each."""


class NoDropout(TorchFunctionMode):
    """A mode that sets the rate of every dropout to 0."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = complete(func, args, kwargs)
        if rate := _rate_argument(func, args):
            keyword, position = rate
            if position < len(args):
                args = (*args[:position], 0.0, *args[position + 1 :])
            else:
                kwargs[keyword] = 0.0
        return func(*args, **kwargs)


def _rate_argument(function: Any, args: Sequence[Any]) -> tuple[str, int] | None:
    """The name and the position of the argument that is a function's rate of dropout, if it has one."""
    name = getattr(function, "__name__", "")
    if torch_internals.is_foreign(getattr(function, "default", function)):
        return None
    if function in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
        return "dropout", [isinstance(argument, float) for argument in args].index(True)
    if name in _ATTENTIONS:
        return "dropout_p", _ATTENTIONS[name]
    return ("p", 1) if "dropout" in name else None
