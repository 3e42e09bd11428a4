"""What a named stream may take of a GPU."""

from typing import NamedTuple

LINK_SMS = 20
"""The SMs with which DeepSeek-V3's report fills its links. Fewer are taken to move less in proportion."""


class StreamConfig(NamedTuple):
    priority: int = 0
    """As in CUDA: lower is more urgent."""
    sms: int = 0
    """0 for as many as it can get."""

    def slowdown(self, communicates: bool, device_sms: int | None) -> float:
        """How many times as long a node takes. `device_sms` is None for a device that has none."""
        if not self.sms or not device_sms:
            return 1.0
        return max(1.0, (LINK_SMS if communicates else device_sms) / self.sms)
