"""`search`: the fastest strategy that fits."""

import math
from collections.abc import Iterable

import piper
from piper import Directive, Graph
from piper.autotune.best_first import BestFirst
from piper.autotune.results import Candidates
from piper.autotune.space import Space
from piper.autotune.trials import Trials
from piper.costs import Costs, Fixed
from piper.errors import PiperError, StrategyError
from piper.util import printing
from piper.util.arguments import check_number, positive
from piper.util.limits import check_devices
from piper.util.progress import working
from piper.util.source_info import blame, origin_of


def search(
    graph: Graph,
    devices: int | None = None,
    costs: Costs | None = None,
    memory_limit: float | None = None,
    *,
    seconds: float = 60.0,
    over: str = "LAYER",
    strategies: Iterable[Directive] = (),
) -> Candidates:
    """Simulates strategies for a graph, and returns those that fit in memory, the fastest first.

    It varies the degrees of pipeline, data, tensor, sequence, context and expert parallelism, the
    stages' sizes, the schedule, the microbatches, the ZeRO level, recomputation, offloading, buckets
    and streams. Bounds on time and memory rule out most strategies, and the most promising are
    simulated first. If none fits, a `StrategyError` names the one with the smallest peak. See
    `docs/search.md`.

    Args:
        graph: As `piper.capture` returns it.
        devices: How many devices to use. Without it, only `strategies` are tried.
        costs: The cost model, which is required. Give `piper.compile` the same.
        memory_limit: The bytes that each device has. By default those of the device that `costs`
            describe, if they do. `math.inf` is no limit.
        seconds: The time to search for. Once a strategy fits, it starts nothing that is likely to end
            later.
        over: The tag of the layers to group into stages.
        strategies: Strategies of your own, which are tried first. A synthetic graph or `Fixed` costs
            can be searched only with these, and without `devices`.

    Example:
        >>> import piper
        >>> names = ("gpipe", "one_f_one_b", "zero_bubble")
        >>> family = [piper.recipe(pp=4, microbatches=8, over="LAYER", schedule=name) for name in names]
        >>> graph, costs = piper.synthetic(4, saved_bytes=2**20), piper.costs.Fixed(1, 1, 1)
        >>> found = piper.search(graph, costs=costs, memory_limit=5 * 2**20, strategies=family)
        >>> [candidate.step_time for candidate in found], len(found.too_large)
        ([27.0, 33.0], 1)
    """
    with blame(origin_of("search")):
        if not isinstance(graph, Graph):
            raise StrategyError(
                f"Expected a Graph, as capture returns, not {type(graph).__name__}."
            )
        check_number("seconds", seconds)
        if memory_limit is not None and memory_limit != math.inf:
            check_number("memory_limit, the bytes that each device has,", memory_limit)
        if not isinstance(strategies, Iterable):
            raise StrategyError("strategies is a list of directives.\nPut this one in brackets.")
        if devices is None and not strategies:
            raise StrategyError("There is nothing to try.\nGive devices=, strategies= or both.")
        if devices is not None:
            check_devices(positive(devices, "devices, the number of them,"))
            _check_searchable(graph, costs, over)
        if not isinstance(costs, Costs):
            raise PiperError(
                "Expected costs such as costs.Roofline(cluster) or run.calibrate(), not "
                f"{printing.brief(costs)}."
            )
        limit = memory_limit or costs.device_memory or math.inf
        trials = Trials(graph, devices, costs, limit, seconds)
        with working("searching"):
            finished = _try_each(strategies, trials)
            if devices and (finished or trials.best == math.inf):
                finished &= BestFirst(Space(graph, devices, over), trials).run()
        return trials.results(finished)


def _check_searchable(graph: Graph, costs: object, over: str) -> None:
    if graph.values("MB") or graph.devices() != (0,):
        raise StrategyError("This graph is already placed or split.\nGive it as captured.")
    if isinstance(costs, Fixed) or piper.is_synthetic(graph):
        raise StrategyError(
            "With Fixed costs or a synthetic graph, a smaller microbatch takes no less time, so "
            "one microbatch would always win.\nCapture a model and use Roofline or measured "
            "costs, or leave out devices= and give strategies=."
        )
    if graph.batch_size is None:
        raise StrategyError(
            "This graph was captured on piper.Microbatches, so its step has as many microbatches as a "
            "plan has places for, and plans cannot be compared.\nCapture it on one whole batch, or "
            "leave out devices= and give strategies=."
        )
    if over != "LAYER" and not graph.values(over):
        raise StrategyError(f"No node has the tag {over}; the graph is {graph!r}.")


def _try_each(strategies: Iterable[Directive], trials: Trials) -> bool:
    """Tries the user's own strategies, and returns whether there was time for all."""
    for number, strategy in enumerate(strategies):
        if trials.candidates and not trials.has_time(trials.longest):
            return False
        piper.chain(strategy)  # what is no directive is an error, and no mere refusal
        trials.attempt(getattr(strategy, "__name__", f"strategies[{number}]"), strategy)
    return True
