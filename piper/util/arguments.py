"""Checks of arguments that know nothing of graphs."""

import math
import operator
from typing import Any

from piper.errors import PiperError, StrategyError
from piper.util.limits import check_printable


def positive(number: Any, what: str, least: int = 1) -> int:
    """`number` as an `int`, if it is a whole number of at least `least`. `what` names it."""
    check_printable(number)
    if isinstance(number, bool) or not hasattr(number, "__index__") or number < least:
        raise StrategyError(f"{what} must be a whole number of at least {least}, not {number!r}.")
    return operator.index(number)


def check_number(what: str, value: object, may_be_zero: bool = False) -> None:
    """Refuses all but a finite number above 0. `what` names it."""
    check_printable(value, PiperError)
    if isinstance(value, int | float) and not isinstance(value, bool):
        if 0 < value < math.inf or (may_be_zero and value == 0):
            return
    wanted = "0 or more" if may_be_zero else "above 0"
    raise PiperError(f"{what} is {value!r}.\nGive a finite number that is {wanted}.")
