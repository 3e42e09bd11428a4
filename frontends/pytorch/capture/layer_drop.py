"""Traces LayerDrop, which skips a module if a random number says so, as a choice between two results.

    if torch.rand([]) >= p:        x = torch.where(torch.rand([]) < p, x, layer(x))
        x = layer(x)

The layer is the next module to be called after the branch. That nothing else depends on the branch is shown
by two more traces, which must agree: one takes every branch as for a drop, and one takes none, but passes
each layer's input on.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import nn

from piper.errors import CaptureError, PiperError
from piper.frontends.pytorch.capture.assumptions import Draw
from piper.frontends.watching.switches import how_to_turn_off
from piper.util.source_info import warn

Treatment = Literal["choose", "drop", "bypass"]

_current: ContextVar["LayerDrop | None"] = ContextVar("piper layer drop", default=None)


class LayerDrop:
    """Answers the branches on random numbers of one trace."""

    def __init__(self, model: nn.Module, treatment: Treatment = "choose") -> None:
        self.model, self._treatment = model, treatment
        self._hooks = ExitStack()
        self._answered: set[object] = set()
        self.place = ""
        """The model's line with the first such branch, once one has been met."""

    @staticmethod
    def current() -> "LayerDrop | None":
        return _current.get()

    @contextmanager
    def answering(self) -> Iterator["LayerDrop"]:
        token = _current.set(self)
        try:
            with self._hooks:
                yield self
        finally:
            _current.reset(token)

    def answer(self, draw: Draw, place: str) -> bool:
        """The value of a comparison with a random number, of which a small one drops the layer."""
        self.place = self.place or place
        if self._treatment == "drop":
            return draw.if_below
        if draw.node not in self._answered:  # the same flag may be tested again after the layer
            self._answered.add(draw.node)
            self._await_layer(draw.bound)
        return not draw.if_below

    def _await_layer(self, probability: float) -> None:
        """Hooks the next module that is called, so that its result is chosen or bypassed."""
        thread, layer_hook = threading.get_ident(), ExitStack()

        def enter(layer: nn.Module, args: Any) -> None:
            if threading.get_ident() == thread:
                self._hooks.close()
                # First among the layer's hooks, so that the choice lies within its tags.
                hook = layer.register_forward_hook(leave, prepend=True, with_kwargs=True)
                layer_hook.enter_context(hook)

        def leave(layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
            layer_hook.close()
            tensors = (x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
            given = next(tensors, None)
            first = output[0] if type(output) in (tuple, list) else output
            if given is None or not isinstance(first, torch.Tensor) or first.shape != given.shape:
                raise random_branch(self.place, self.model)
            if self._treatment == "choose":
                given = torch.where(torch.rand([], device=first.device) < probability, given, first)
            return given if first is output else type(output)([given, *output[1:]])

        self._hooks.close()
        self._hooks.enter_context(nn.modules.module.register_module_forward_pre_hook(enter))

    def verify(self, outline: Callable[[], Hashable]) -> None:
        """Refuses branches that do more than skip a layer. `outline` traces the model, and digests that."""
        outlines = set()
        for treatment in ("drop", "bypass"):
            try:
                with LayerDrop(self.model, treatment).answering():
                    outlines.add(outline())
            except PiperError as error:
                raise random_branch(self.place, self.model) from error
        if len(outlines) > 1:
            raise random_branch(self.place, self.model)
        warn(
            f"The LayerDrop at {self.place} is drawn for each microbatch, and saves no time: a dropped "
            "layer runs, and gets a gradient of zero where a plain loop gives it none, so that momentum "
            f"and weight decay still move it. {_repair(self.model)}"
        )


def random_branch(place: str, model: nn.Module | None) -> CaptureError:
    return CaptureError(
        f"The model branches on a random number at {place}, and a trace can hold that only where it does "
        f"nothing but skip a module.\n{_repair(model)}"
    )


def _repair(model: nn.Module | None) -> str:
    return how_to_turn_off(model) or (
        "To turn it off, set its probability to 0, as with layerdrop=0. Or run both arms, and choose with "
        "torch.where."
    )
