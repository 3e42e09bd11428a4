"""Where a schedule wants its stages, and how it tells `recipe` and `search` so."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Concatenate, ParamSpec

from piper import Configured, Directive, Graph, chain, directive
from piper.errors import StrategyError
from piper.util.arguments import positive
from piper.util.limits import listed
from piper.util.printing import brief

P = ParamSpec("P")


def _round_robin(p: int, chunks: int) -> list[int]:
    return [*range(p)] * chunks


def _down_and_up(p: int, chunks: int) -> list[int]:
    return [*range(p), *reversed(range(p))]


@dataclass(frozen=True, repr=False)
class StagePlacement:
    """Which pipeline rank has each stage. A rank is one mesh: the devices that run a stage together.

    Args:
        description: What it is, in words that follow "This schedule needs" in an error.
        ranks: A function `ranks(p, chunks)` that lists each stage's rank, from 0 to p - 1. By default
            stage s is on rank s mod p.
        chunks: The number of stages on each rank, or on the fullest.
        any_chunks: Whether `recipe(chunks=)` may ask for another number.
        bidirectional: Whether the later half of the microbatches takes rank p - 1 - r for rank r.

    Example:
        >>> from piper.schedules import StagePlacement
        >>> loop = StagePlacement("the last stage on the first rank", lambda p, v: [*range(p), 0], chunks=2)
        >>> loop.stage_ranks(3)
        [0, 1, 2, 0]
    """

    description: str
    ranks: Callable[[int, int], Sequence[int]] = _round_robin
    _: KW_ONLY
    chunks: int = 1
    any_chunks: bool = False
    bidirectional: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.description, str) or not callable(self.ranks):
            raise StrategyError(
                "StagePlacement takes a description, and then a function ranks(p, chunks); "
                f"not {brief(self.description)} and {brief(self.ranks)}."
            )
        positive(self.chunks, "chunks")

    def stage_ranks(self, p: int, chunks: int | None = None) -> list[int]:
        """The rank of each stage, checked to leave no rank empty.

        Args:
            p: The number of pipeline ranks.
            chunks: The number of stages on each. By default the placement's own.
        """
        returned = self.ranks(p, self.chunks if chunks is None else chunks)
        ranks = listed(returned) if isinstance(returned, Iterable) else []
        if any(not hasattr(rank, "__index__") for rank in ranks) or set(ranks) != set(range(p)):
            raise StrategyError(
                f"{self!r} gives the ranks {brief(returned)} for p={p}.\nList each stage's rank, "
                f"from 0 to {p - 1}, with at least one stage on each."
            )
        return [int(rank) for rank in ranks]

    def __repr__(self) -> str:
        return f"<StagePlacement: {self.description}>"


_IN_TURN = "equally many stages on each of p devices, dealt out in turn: stage s on device s mod p"

LINEAR = StagePlacement("one stage on each device")
ROUND_ROBIN = StagePlacement(_IN_TURN, any_chunks=True)
INTERLEAVED = StagePlacement(_IN_TURN, chunks=2, any_chunks=True)
V_SHAPE = StagePlacement(
    "two stages on each of p devices, in a V: stage s and stage 2p - 1 - s on device s",
    _down_and_up,
    chunks=2,
)
BIDIRECTIONAL = StagePlacement(
    "an even number of stages, one on each device, and at least two microbatches, some of them "
    "placed the other way round",
    bidirectional=True,
)


def schedule(
    placement: StagePlacement,
) -> Callable[[Callable[Concatenate[Graph, P], Graph]], Callable[P, Directive]]:
    """A decorator like `piper.directive`, for a schedule that needs its stages placed in a certain way.

    Args:
        placement: The `StagePlacement` that `piper.recipe` is to give the stages.

    Example:
        >>> import piper
        >>> from piper.schedules import V_SHAPE, auto, schedule
        >>> @schedule(V_SHAPE)
        ... def searched_v(graph, costs):
        ...     return auto(costs)(graph)
        >>> ordering = searched_v(piper.costs.Fixed(1, 1, 1))
        >>> graph = piper.recipe(pp=2, over="LAYER", schedule=ordering)(piper.synthetic(4))
        >>> [graph.devices(piper.where(PP=stage)) for stage in range(4)]
        [(0,), (1,), (1,), (0,)]
    """
    check_stage_placement(placement)

    def decorate(rewrite: Callable[Concatenate[Graph, P], Graph]) -> Callable[P, Directive]:
        configure = directive(rewrite)
        configure.stage_placement = placement  # type: ignore[attr-defined]
        return configure

    return decorate


def placement_of(strategy: Directive) -> StagePlacement:
    """The placement that a schedule asks for, or `ROUND_ROBIN` if it asks for none.

    Args:
        strategy: A schedule, or a chain with one in it. A chain whose schedules ask for different
            placements is refused. A schedule that a plain function calls is not seen.

    Example:
        >>> from piper import schedules
        >>> schedules.placement_of(schedules.zero_bubble_v()).stage_ranks(3)
        [0, 1, 2, 2, 1, 0]
    """
    asked = list(_requests(chain(strategy)))
    if not asked:
        return ROUND_ROBIN
    first_name, first = asked[0]
    for name, placement in asked:
        if placement != first:
            raise StrategyError(
                f"{first_name} needs {first.description}, but {name} needs {placement.description}."
                "\nKeep one of these schedules."
            )
    return first


def _requests(strategy: Directive) -> Iterator[tuple[str, StagePlacement]]:
    if not isinstance(strategy, Configured):
        return
    if strategy.function is chain:
        for inner in strategy.arguments["directives"]:
            yield from _requests(inner)
    elif placement := getattr(strategy.function, "stage_placement", None):
        yield strategy.function.__name__, placement


def check_stage_placement(placement: object) -> None:
    if not isinstance(placement, StagePlacement):
        raise StrategyError(
            f"Expected a StagePlacement, not {brief(placement)}.\n"
            "Give one such as schedules.V_SHAPE, as in @schedule(V_SHAPE)."
        )
