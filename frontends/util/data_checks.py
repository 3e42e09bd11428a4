"""A model's assertions on its data, and the other guards that a trace does not hold."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from piper.util import printing
from piper.util.source_info import warn

GuardKind = Literal["assertion", "empty", "finite", "log"]

_RARE_CASES = {"empty": "a mask that picks nothing", "finite": "numbers that are not finite"}
_LEFT_OUT: dict[GuardKind, str] = {
    "assertion": "The check at {} is left out, as the host cannot work it out before a step.",
    "finite": (
        "The branch for numbers that are not finite at {} is left out: the trace always goes on as for "
        "finite ones."
    ),
    "log": "What {} prints, logs or checks is left out, as workers run no Python code of the model.",
}


class DataCheck(NamedTuple):
    """A condition that the trace takes to hold."""

    kind: GuardKind
    place: str
    value: int | None = None
    """The tape's value for it, if the host can compute that before a step. If not, it is left out."""
    text: str = ""
    """The model's own statement, or what else says what is wanted."""

    @property
    def failure(self) -> str:
        """The message for a batch that it does not hold for."""
        place, words = self.place or "an unknown line", f"\n{self.text}" if self.text else ""
        if case := _RARE_CASES.get(self.kind):
            return (
                f"This batch takes the branch for {case} at {place}, which the trace does not have. "
                "Nothing was changed.\nSkip such batches, or write both arms with torch.where."
            )
        return f"This batch fails the check at {place}. Nothing was changed.{words}"


def warn_of_left_out(checks: Iterable[DataCheck]) -> None:
    """Gives one warning for each kind of check that nothing will run, with the lines."""
    places: dict[GuardKind, dict[str, None]] = {}
    for check in checks:
        if check.value is None:
            places.setdefault(check.kind, {})[check.place or "an unknown line"] = None
    for kind, lines in places.items():
        left_out = _LEFT_OUT[kind].format(printing.some(list(lines), 8))
        warn(f"{left_out} To watch a value, return it in aux.")
