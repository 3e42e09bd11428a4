"""Reads a strategy from a file of either format."""

import os

from piper.directives.base import Directive
from piper.errors import StrategyError
from piper.strategy_files import csv_schedule, json_reading
from piper.strategy_files.csv_reading import is_csv


def load_strategy(path: str | os.PathLike[str]) -> Directive:
    """Reads a strategy from a JSON file, or a pipeline schedule from a CSV file of torch's.

    The JSON format is that of the authors of the Piper paper, and is what `save_strategy` writes.
    Its entries apply by phase, whatever their order in the file: `split`, `place`, `replicate` and
    the shards, and then `order`.

    The CSV format is that of `torch.distributed.pipelining` and torchtitan: a row for each pipeline
    rank, with actions such as `0F1`, the forward pass of stage 0 on microbatch 1. The result orders
    each rank's passes as its row does. It can be the `schedule` of a `recipe`. By itself, it also
    makes the stages, placement and microbatches that the graph does not have yet.

    Args:
        path: The file. It is read as CSV if its name ends in .csv, and otherwise as JSON.

    Returns:
        A directive. Its errors name the file and the entry or cell, also when they come later.

    Example:
        >>> import pathlib, piper
        >>> rows = ["0F0,0F1,0B0,0B1", "1F0,1B0,1F1,1B1"]
        >>> _ = pathlib.Path("1f1b.csv").write_text("\\n".join(rows))
        >>> plan = piper.compile(piper.synthetic(2), piper.load_strategy("1f1b.csv"))
        >>> timeline = piper.simulate(plan, piper.costs.Fixed(1, 1, 1))
        >>> [event.name for event in timeline.events_on(1) if event.tags["KIND"] == "compute"]
        ['F 0', 'B 0', 'F 1', 'B 1']
    """
    if not isinstance(path, str | os.PathLike):
        raise StrategyError(f"load_strategy takes the path of a file, not {type(path).__name__}.")
    name = os.fspath(path)
    return csv_schedule.load(name) if is_csv(name) else json_reading.load(name)
