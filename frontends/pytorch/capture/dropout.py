"""Turns dropout off and leaves all else in training mode."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from piper.frontends.pytorch.capture.dropped_arguments import complete
from piper.frontends.util import torch_internals

_RATES = {
    "scaled_dot_product_attention": ("dropout_p", 4),
    "multi_head_attention_forward": ("dropout_p", 10),
}


class NoDropout(TorchFunctionMode):
    """A mode that sets the rate of every dropout to 0."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), complete(func, args, kwargs)
        if torch_internals.is_foreign(getattr(func, "default", func)):
            return func(*args, **kwargs)
        rate = ("p", 1) if "dropout" in name else _RATES.get(name)
        if func in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
            rate = "dropout", next(at for at, each in enumerate(args) if isinstance(each, float))
        if rate and len(args) > rate[1]:
            args = (*args[: rate[1]], 0.0, *args[rate[1] + 1 :])
        elif rate:
            kwargs[rate[0]] = 0.0
        return func(*args, **kwargs)
