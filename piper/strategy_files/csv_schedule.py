"""Makes a directive of a pipeline schedule that has been read from a CSV file."""

from collections import Counter

from piper.directives.base import Directive
from piper.directives.stages import stages
from piper.errors import StrategyError
from piper.graph import Graph
from piper.ir.selectors import where
from piper.schedules.pipeline import Chunk, Pipeline, Step, misplaced, order_devices, pipelines
from piper.schedules.placement import StagePlacement, schedule
from piper.strategy_files.csv_reading import ScheduleTable, read_table
from piper.util import printing
from piper.util.source_info import blame


def load(path: str) -> Directive:
    """Returns the schedule in this file, which tells `recipe` where it wants its stages."""
    table = read_table(path)

    def stage_ranks(p: int, chunks: int) -> list[int]:
        if p != len(table.ranks):
            raise StrategyError(
                f"{path} has {printing.count(len(table.ranks), 'row')}, one for each pipeline rank, "
                f"but pp is {p}.\nGive pp={len(table.ranks)}."
            )
        return list(table.stage_ranks)

    placement = StagePlacement(
        f"its stages on the pipeline ranks {table.stage_ranks}, each rank with devices of its own",
        stage_ranks,
        chunks=max(Counter(table.stage_ranks).values()),
    )

    # It has this name so that it prints as it was written.
    @schedule(placement)
    def load_strategy(graph: Graph, path: str) -> Graph:
        return _ordered(_completed(graph, table), table, placement)

    with blame(path):
        return load_strategy(path)


def _completed(graph: Graph, table: ScheduleTable) -> Graph:
    """Gives a graph those of the table's stages, devices and microbatches that it lacks."""
    count = len(table.stage_ranks)
    if not graph.values("PP") and count > 1:
        graph = stages(count)(graph)
    numbers = graph.values("PP")
    if max(len(numbers), 1) != count:
        raise StrategyError(
            f"The file has {printing.count(count, 'stage')}, but the graph has {len(numbers)}.\n"
            f"Put stages({count}, over=...) before this directive."
        )
    if len(table.ranks) > 1 and graph.devices() == (0,):
        for number, rank in zip(numbers, table.stage_ranks, strict=True):
            graph = graph.place(where(PP=number), [rank])
    if not graph.values("MB"):
        graph = graph.split(table.microbatches)
    if (given := len(graph.values("MB"))) != table.microbatches:
        raise StrategyError(
            f"The file has {printing.count(table.microbatches, 'microbatch', 'microbatches')}, but "
            f"the graph has {given}.\nUse split({table.microbatches}), or "
            f"recipe(microbatches={table.microbatches})."
        )
    return graph


def _ordered(graph: Graph, table: ScheduleTable, placement: StagePlacement) -> Graph:
    graph, [pipeline, *others] = pipelines(graph)
    pairs = set(zip(table.stage_ranks, pipeline.route, strict=True))
    if others or not len(pairs) == len(table.ranks) == len(set(pipeline.route)):
        raise misplaced(pipeline, placement)
    return order_devices(graph, (_steps(table, rank, pipeline) for rank in range(len(table.ranks))))


def _steps(
    table: ScheduleTable, rank: int, pipeline: Pipeline
) -> tuple[list[Chunk], list[list[Step]]]:
    """Returns one rank's chunks and steps, for `order_devices`.

    That takes a chunk's microbatches in turn, and a file may name them in any order. So each
    microbatch of each stage is a chunk of its own.
    """
    numbers: dict[tuple[int, int], int] = {}
    steps = [
        [
            (action.pass_, numbers.setdefault((action.stage, action.microbatch), len(numbers)))
            for action in step
        ]
        for step in table.ranks[rank]
    ]
    return [[pipeline.stages[stage][microbatch]] for stage, microbatch in numbers], steps
