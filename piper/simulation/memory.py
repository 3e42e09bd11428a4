"""One device's memory through a step, predicted or measured."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from piper.errors import PiperError
from piper.util import printing

CATEGORIES = ("weights", "gradients", "optimizer", "activations", "communication", "workspace")


class Memory:
    """One device's memory over time. From `times[i]` until the next, each category holds
    `categories[name][i]` bytes.

    A measurement that cannot tell what some bytes are for gives them the category "other".
    """

    def __init__(self, times: ArrayLike, categories: Mapping[str, ArrayLike]) -> None:
        self.times: NDArray[np.float64] = np.asarray(times, dtype=np.float64)
        self.categories: dict[str, NDArray[np.int64]] = {
            name: np.asarray(nbytes, dtype=np.int64) for name, nbytes in categories.items()
        }
        known = (*CATEGORIES, "other")
        if not categories or not set(categories) <= set(known):
            raise PiperError(f"The categories are some of {', '.join(known)}; not {[*categories]}.")
        shapes = {self.times.shape, *(each.shape for each in self.categories.values())}
        if shapes != {(max(1, self.times.size),)} or (np.diff(self.times) < 0).any():
            raise PiperError(
                "A memory series needs ascending times, and for each category as many sizes."
            )

    @property
    def total(self) -> NDArray[np.int64]:
        return np.array(list(self.categories.values())).sum(axis=0)  # type: ignore[no-any-return]

    @property
    def peak(self) -> int:
        return int(self.total.max())

    @property
    def peak_time(self) -> float:
        return float(self.times[self.total.argmax()])

    @property
    def at_peak(self) -> dict[str, int]:
        """What the peak consists of."""
        at = self.total.argmax()
        return {name: int(nbytes[at]) for name, nbytes in self.categories.items()}

    def __repr__(self) -> str:
        parts = ", ".join(f"{name} {printing.size(n)}" for name, n in self.at_peak.items() if n)
        peak = f"{printing.size(self.peak)} at {printing.duration(self.peak_time)}"
        return f"<Memory: peak {peak}{': ' if parts else ''}{parts}>"
