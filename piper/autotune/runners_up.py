"""Which other degrees of parallelism a search shows beside its pick, to compare it with."""

from collections.abc import Iterator

from piper.autotune.space import Arrangement

_DEGREES_SHOWN = 6
"""With time to spare, the results have the best of so many sets of degrees."""


class RunnersUp:
    """For each set of degrees, the fastest arrangement that a bound has ruled out."""

    def __init__(self) -> None:
        self._fastest: dict[str, tuple[float, Arrangement]] = {}
        """By their degrees, with the estimates of their step times."""
        self._shown: set[str] = set()

    def note_slower(self, seconds: float, arrangement: Arrangement) -> None:
        degrees = arrangement.degrees
        if degrees not in self._fastest or seconds < self._fastest[degrees][0]:
            self._fastest[degrees] = seconds, arrangement

    def note_shown(self, arrangement: Arrangement) -> None:
        self._shown.add(arrangement.degrees)

    def missing(self) -> Iterator[Arrangement]:
        """Yields those whose degrees are not shown, the fastest first, until enough are."""
        for _, arrangement in sorted(self._fastest.values(), key=lambda each: each[0]):
            if len(self._shown) < _DEGREES_SHOWN and arrangement.degrees not in self._shown:
                yield arrangement
