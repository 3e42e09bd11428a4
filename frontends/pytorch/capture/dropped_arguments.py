"""Puts back the arguments that a function of torch leaves out when it hands a call to a mode.

`l1_loss` does that with its `weight`. Every export runs under a mode, and so would lose it.
"""

import inspect
from collections.abc import Sequence
from typing import Any


def complete(function: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """`kwargs`, with the missing arguments of `function` as its own caller gave them.

    Call it from a mode's `__torch_function__`. Each mode before it has called `function` anew, so
    the outermost of those frames is the one that has them all.
    """
    kwargs = dict(kwargs or {})
    if not inspect.isfunction(function):
        return kwargs
    code = function.__code__
    positional = code.co_varnames[len(args) : code.co_argcount]
    by_name = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
    missing = [name for name in (*positional, *by_name) if name not in kwargs]
    if not missing:
        return kwargs
    frame, outermost = inspect.currentframe(), None
    while frame:
        if frame.f_code is code:
            outermost = frame
        frame = frame.f_back
    if outermost:
        given = outermost.f_locals
        kwargs.update({name: given[name] for name in missing if name in given})
    return kwargs
