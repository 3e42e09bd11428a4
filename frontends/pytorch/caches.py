"""The process-wide caches that torch adds to for every shape that it traces. They have no public names."""

import linecache

import torch
from torch._subclasses import FakeTensorMode


def generated_functions() -> int:
    """How many functions `torch.fx` has generated so far."""
    return int(torch.fx.graph_module._loader.next_id)


def clear(since: int = 0) -> None:
    """Drops the results of fake operators, and the source of the generated functions from `since` on.

    The functions go on working. Only tracebacks lose their lines.
    """
    FakeTensorMode.cache_clear()
    sources = torch.fx.graph_module._loader.eval_cache
    for name in list(sources):
        number = name.removeprefix("<eval_with_key>.").partition(" ")[0]
        if number.isdigit() and int(number) >= since:
            del sources[name]
            linecache.cache.pop(name, None)
