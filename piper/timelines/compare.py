"""`compare`, which tells a prediction and its recording from two strategies."""

from collections.abc import Sequence

from piper.errors import PiperError
from piper.timelines.comparison import Comparison
from piper.timelines.data import Provenance
from piper.timelines.matching import check_same_model, have_one_order, run_same_passes, stray_node
from piper.timelines.timeline import Timeline, data_of
from piper.util import printing
from piper.util.source_info import warn

_UNNAMED = ("first", "second")


def compare(
    predicted: Timeline, actual: Timeline, *, names: Sequence[str] | None = None
) -> Comparison:
    """Sets two timelines side by side: a prediction and a recording, or two strategies of one model.

    For a prediction and a recording of one plan, the result says where the error comes from. For two
    predictions or two recordings of different plans, it says where the time went.

    Args:
        predicted: The prediction, or the timeline of the first strategy.
        actual: The recording, or the timeline of the second strategy. Either of the two may be
            another program's, from `Timeline.from_trace`.
        names: What to call two strategies, by default "first" and "second". With names, any two
            timelines are compared as strategies: also a prediction with a recording of another plan.

    Example:
        >>> import piper
        >>> def step(schedule):
        ...     strategy = piper.recipe(pp=4, microbatches=8, over="LAYER", schedule=schedule)
        ...     plan = piper.compile(piper.synthetic(4), strategy)
        ...     return piper.simulate(plan, piper.costs.Fixed(1, 1, 1))
        >>> both = piper.compare(step("one_f_one_b"), step("zero_bubble"), names=["1F1B", "ZB-H1"])
        >>> both
        <Comparison: 1F1B 33 s, ZB-H1 27 s, speedup 1.22>
        >>> both.by_cause["pipeline bubble"].change
        -6.0
    """
    for timeline in (predicted, actual):
        if not isinstance(timeline, Timeline):
            raise PiperError(
                f"compare takes two timelines, not {type(timeline).__name__}.\n"
                "They come from simulate(plan, costs) and run.step(batch, profile=True).timeline."
            )
    if names is not None:
        return Comparison(predicted, actual, _checked(names))
    first, second = data_of(predicted), data_of(actual)
    if second.label == "predicted" and first.label != "predicted":
        raise PiperError(
            "compare has a recording as its prediction, and a prediction as its recording.\n"
            "Swap them: compare(predicted, actual)."
        )
    if first.origin.foreign or second.origin.foreign:
        return Comparison(predicted, actual, None if first.label == "predicted" else _UNNAMED)
    stray = stray_node(first, second)
    if first.label == second.label and (stray or not have_one_order(first, second)):
        check_same_model(first, second)
        return Comparison(predicted, actual, _UNNAMED)
    if stray:
        raise PiperError(
            f"This prediction and this recording are of different plans: only one has {stray}.\n"
            "Simulate the plan that was launched, or with after_update its plan.at_step(n). To "
            "compare two strategies, simulate both or record both, or give names=."
        )
    if first.label != second.label and not run_same_passes(first, second):
        warn(
            "This prediction and this recording differ in the order of their passes, or in what they "
            "recompute, so the error is not only that of the costs. Simulate the plan that was "
            "launched, or give names= to compare two strategies."
        )
    return Comparison(_completed(predicted, second.origin), _completed(actual, first.origin))


def _checked(names: object) -> tuple[str, str]:
    match names:
        case [str(first), str(second)] if first and second and first != second:
            return first, second
    raise PiperError(
        f"names takes two different names, not {printing.brief(names)}.\n"
        'Give one for each timeline, as in names=["1F1B", "ZB-V"].'
    )


def _completed(timeline: Timeline, other: Provenance) -> Timeline:
    data = data_of(timeline).completed_by(other)
    return timeline if data is data_of(timeline) else Timeline(data)
