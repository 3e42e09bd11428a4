"""Checks of arguments that know nothing of graphs."""

import operator
from typing import Any

from piper.errors import StrategyError
from piper.util.limits import check_printable


def positive(number: Any, what: str, least: int = 1) -> int:
    check_printable(number)
    if isinstance(number, bool) or not hasattr(number, "__index__") or number < least:
        raise StrategyError(f"{what} must be a whole number of at least {least}, not {number!r}.")
    return operator.index(number)
