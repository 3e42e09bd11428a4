"""Where to look for what the user changes in a PyTorch model and its optimizer."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from piper.frontends.pytorch.optim.optimizers import own_attributes
from piper.frontends.util import torch_internals
from piper.frontends.watching.snapshots import Snapshot
from piper.frontends.watching.walk import Rules, Walk


def _rules() -> Rules:
    """The rules for walking a module. Its tables' names are private, so they are read off an empty one."""
    module = nn.Module()
    module.add_module("child", None)
    module.register_forward_hook(print)
    module.register_forward_pre_hook(print)
    attributes, tables = vars(module), torch_internals.tensor_tables(module)
    tensors = {name for name, each in attributes.items() if any(each is table for table in tables)}
    filled = {name: each for name, each in attributes.items() if isinstance(each, dict) and each}
    return Rules(
        modules=nn.Module,
        hidden=attributes.keys() - {"training", *tensors, *filled},
        tables={*tensors, *(name for name, each in filled.items() if "child" in each)},
        settled={"training", *tensors},
    )


RULES = _rules()


class _State(defaultdict[Any, Any]):
    """An optimizer's `state` that counts writes. The user's is empty while workers train, so to
    clear it, as a loop does to reset the moments, would leave no other sign."""

    writes = 0

    def __missing__(self, key: Any) -> Any:
        super().__setitem__(key, {})
        return self[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.writes += 1
        super().__setitem__(key, value)

    def pop(self, *arguments: Any) -> Any:
        self.writes += 1
        return super().pop(*arguments)

    def clear(self) -> None:
        self.writes += 1
        super().clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())


class OptimizerWatch:
    """Watches what an optimizer keeps outside its `param_groups`, which are sent with every step."""

    def __init__(self, optimizer: Optimizer, names: Mapping[int, str], label: str) -> None:
        """`names` are those of the model's parameters, by id. Messages call the optimizer `label`."""
        self._optimizer, self._names, self._label = optimizer, names, label
        self._look()

    def _look(self) -> None:
        """Records the optimizer as it is now, for the next call to compare with."""
        optimizer = self._optimizer
        if type(optimizer.state) is defaultdict:
            optimizer.state = _State(dict, optimizer.state)
        self._state, self._writes = optimizer.state, getattr(optimizer.state, "writes", 0)
        self._length = len(optimizer.state)
        states = {self._names.get(id(p), ""): own for p, own in optimizer.state.items()}
        self._filled = {name for name, own in states.items() if own}
        self._attributes = {
            name: value
            for name, value in own_attributes(optimizer).items()
            if isinstance(value, int | float | str | torch.Tensor) and not name.startswith("_")
        }
        self._snapshot = Snapshot(Walk(Rules(), data_only=True).over(states))

    def __call__(self) -> str | None:
        """The name of something that has been written to since the last call, if anything has."""
        state = self._optimizer.state
        for name, value in self._attributes.items():
            now = vars(self._optimizer).get(name)
            if now is not value and repr(now) != repr(value):
                self._look()
                return f"{self._label}.{name}"
        is_written = state is not self._state or getattr(state, "writes", 0) != self._writes
        if is_written or not self._snapshot.is_current():
            self._look()
            return f"{self._label}.state"
        if len(state) != self._length:  # to read a parameter's state makes an empty one
            before = self._filled
            self._look()
            return f"{self._label}.state" if self._filled != before else None
        return None
