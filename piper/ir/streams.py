"""Named streams, and what each may take of a GPU."""

from typing import Any, NamedTuple

from piper.errors import StrategyError
from piper.ir.nodes import COMPUTE_STREAM
from piper.util.arguments import positive

LINK_SMS = 20
"""The SMs with which DeepSeek-V3's report fills its links. Fewer are taken to move less in proportion."""
TRANSFER_SMS = 4
"""The budget of a transfer whose stream has none. A receive holds its SMs while it waits for its data."""


class StreamConfig(NamedTuple):
    """A stream's priority, and the most of a GPU's multiprocessors that it may use."""

    priority: int = 0
    """As in CUDA: lower is more urgent."""
    sms: int = 0
    """0 for as many as it can get."""

    def for_transfers(self) -> "StreamConfig":
        """What it means for a transfer from one device to another."""
        return self._replace(sms=self.sms or TRANSFER_SMS)

    def slowdown(self, communicates: bool, device_sms: int | None) -> float:
        """How many times as long a node takes. `device_sms` is None for a device that has none."""
        if not self.sms or not device_sms:
            return 1.0
        return max(1.0, (LINK_SMS if communicates else device_sms) / self.sms)


def reconfigured(before: StreamConfig, priority: Any, sms: Any) -> StreamConfig:
    """`before` with the arguments of `stream`, where they are given."""
    if priority is not None and (type(priority) is not int or not -100 <= priority <= 0):
        raise StrategyError(
            f"As in CUDA, priority is 0, or below 0 for more urgent; not {priority!r}."
        )
    return StreamConfig(
        before.priority if priority is None else priority,
        before.sms if sms is None else positive(sms, "sms"),
    )


def stream_name(name: object, default: str) -> str:
    """The checked name of a stream for communication."""
    name = default if name is None else name
    if not isinstance(name, str) or not name or name == COMPUTE_STREAM:
        raise StrategyError(
            f"A stream's name is any text but {COMPUTE_STREAM!r}, which is kept for compute; "
            f"not {name!r}."
        )
    return name
