"""Notes, for each call that is exported, what export itself would lose."""

import warnings
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from piper.frontends.pytorch.capture import conditions
from piper.frontends.pytorch.capture.dropped_arguments import complete
from piper.frontends.pytorch.capture.seeds import NATIVE, Seeds, could_draw
from piper.frontends.pytorch.capture.unsupported import check_call, line_of
from piper.frontends.pytorch.ops.ctc import ctc_loss
from piper.frontends.util import torch_internals, torch_settings
from piper.frontends.util.source_lines import model_caller, model_frames

_STAND_INS: dict[Any, Any] = {
    **dict.fromkeys((torch.equal, torch.Tensor.equal), conditions.equal),
    **dict.fromkeys((torch.allclose, torch.Tensor.allclose), conditions.allclose),
    torch.nn.functional.ctc_loss: ctc_loss,
}
"""What runs in the place of each function that export does not take."""


def current_line() -> str:
    return line_of(model_frames())


class Annotating(TorchFunctionMode):
    """Notes each call's line. Export's own stack traces keep only functions named `forward`.

    Export also drops the model's own changes to torch's settings, its default dtype and its seeds, so
    this notes those too.
    """

    def __init__(self, outer_settings: torch_settings.Settings, seeds: Seeds) -> None:
        super().__init__()
        self._outer_settings, self._seeds = outer_settings, seeds
        self._lines: set[str] = set()
        """The lines at which torch's settings were read. That is too slow to do at every call."""
        self.data_at = ""
        """The first line that uses `Tensor.data`, if any."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        source, caller = current_line(), model_caller(model_frames())
        check_call(func, source)
        if getattr(func, "__self__", None) is torch.Tensor.data:
            self.data_at = self.data_at or source
        kwargs = complete(func, args, kwargs)
        generator = kwargs.pop("generator", None)
        with torch_internals.annotated(
            source=source,
            caller=caller,
            backends=self._attention_backends(func, source),
            dtype=torch.get_default_dtype(),
            streams=self._seeds.streams_of(generator) if could_draw(func) else None,
        ):
            return _STAND_INS.get(func, func)(*args, **kwargs)

    def _attention_backends(self, function: Any, source: str) -> torch_settings.Settings | None:
        """The backends of attention, if the model has chosen its own. Warns of any other setting."""
        may_attend = not isinstance(function, NATIVE) or "attention" in function.__name__
        if source in self._lines and not may_attend:
            return None
        self._lines.add(source)
        changed = torch_settings.changed_since(self._outer_settings)
        if lost := [name for name in changed if name not in torch_settings.ATTENTION]:
            warnings.warn(
                f"The model changes torch.{lost[0]} as it runs, which has no effect in the workers. "
                "They keep the value that it has at launch.",
                stacklevel=1,
            )
        if changed.keys().isdisjoint(torch_settings.ATTENTION):
            return None
        return torch_settings.current(torch_settings.ATTENTION)
