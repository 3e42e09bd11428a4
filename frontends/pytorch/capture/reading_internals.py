"""The private APIs of torch that reading values during a trace takes, each behind one small function."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes


@contextmanager
def outside_tracing() -> Iterator[None]:
    """Inside the block, calls on real tensors are computed, and no trace sees them."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@contextmanager
def replacing_tolist(
    replacement: Callable[[Callable[..., Any], torch.Tensor], Any],
) -> Iterator[None]:
    """A fake tensor's `tolist` passes no mode, and traces a call for each element.

    `replacement` is given that method and the tensor.
    """
    original = FakeTensor.tolist
    with mock.patch.object(FakeTensor, "tolist", lambda tensor: replacement(original, tensor)):
        yield
