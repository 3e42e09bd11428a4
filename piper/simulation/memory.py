"""One device's memory through a step, predicted or measured."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from piper.errors import PiperError
from piper.util import printing

CATEGORIES = ("weights", "gradients", "optimizer", "activations", "communication", "workspace")


class Memory:
    """One device's memory over a step, as `Timeline.memory` has it. Its arguments are its attributes too.

    Args:
        times: The seconds at which the memory changes, in ascending order.
        categories: For each category, the bytes that it holds from each of the `times` until the next.
            The categories are "weights", "gradients", "optimizer", "activations", "communication" and
            "workspace", and "other" where a measurement cannot tell what some bytes are for.
        host: Likewise the bytes that `piper.offload` keeps for the device on its host. They are no part
            of the total.

    Example:
        >>> import piper
        >>> memory = piper.Memory([0, 1, 2], {"weights": [8, 8, 8], "activations": [0, 4, 0]})
        >>> memory.peak, memory.peak_time, memory.at_peak
        (12, 1.0, {'weights': 8, 'activations': 4})
    """

    def __init__(
        self, times: ArrayLike, categories: Mapping[str, ArrayLike], host: ArrayLike | None = None
    ) -> None:
        self.times: NDArray[np.float64] = np.asarray(times, dtype=np.float64)
        self.categories: dict[str, NDArray[np.int64]] = {
            name: np.asarray(nbytes, dtype=np.int64) for name, nbytes in categories.items()
        }
        self.host: NDArray[np.int64] = np.asarray(
            np.zeros(self.times.shape) if host is None else host, dtype=np.int64
        )
        known = (*CATEGORIES, "other")
        if not categories or not set(categories) <= set(known):
            raise PiperError(f"The categories are some of {', '.join(known)}; not {[*categories]}.")
        shapes = {each.shape for each in (self.times, self.host, *self.categories.values())}
        if shapes != {(max(1, self.times.size),)} or (np.diff(self.times) < 0).any():
            raise PiperError(
                "A memory series needs ascending times, and for each category as many sizes."
            )

    @property
    def total(self) -> NDArray[np.int64]:
        """The bytes of all categories together, at each of the `times`."""
        return np.array(list(self.categories.values())).sum(axis=0)  # type: ignore[no-any-return]

    @property
    def peak(self) -> int:
        """The most bytes that the device holds at once."""
        return int(self.total.max())

    @property
    def peak_time(self) -> float:
        """The time in seconds at which the peak is first reached."""
        return float(self.times[self.total.argmax()])

    @property
    def at_peak(self) -> dict[str, int]:
        """The bytes of each category at the peak."""
        at = self.total.argmax()
        return {name: int(nbytes[at]) for name, nbytes in self.categories.items()}

    def __repr__(self) -> str:
        parts = ", ".join(f"{name} {printing.size(n)}" for name, n in self.at_peak.items() if n)
        peak = f"{printing.size(self.peak)} at {printing.duration(self.peak_time)}"
        host = (
            f"; up to {printing.size(int(self.host.max()))} on the host" if self.host.any() else ""
        )
        return f"<Memory: peak {peak}{': ' if parts else ''}{parts}{host}>"
