"""Whether two timelines are of one plan, and of one model."""

from piper.errors import PiperError
from piper.graph import ir_of
from piper.plan import programs_of
from piper.timelines.data import TimelineData
from piper.timelines.tracks import Row


def _row_pairs(
    first: TimelineData, second: TimelineData
) -> dict[tuple[Row | None, Row | None], int]:
    """Each pair of rows that some device has in the two, with the first such device."""
    devices = sorted({*first.row_of, *second.row_of}, reverse=True)
    return {(first.row_of.get(d), second.row_of.get(d)): d for d in devices}


def stray_node(first: TimelineData, second: TimelineData) -> str:
    """Names a node that some device runs in only one of the two. It is empty if there is none."""
    for rows, device in _row_pairs(first, second).items():
        own, other = (set(row.times if row else ()) for row in rows)
        if own != other:
            return f"{min(own ^ other)} on device {device}"
    return ""


def have_one_order(first: TimelineData, second: TimelineData) -> bool:
    """Whether two steps with the same nodes run them in the same order, on the same streams."""
    plans = first.origin.plan, second.origin.plan
    if plans[0] and plans[1]:
        own, other = ([each.instructions for each in programs_of(plan)] for plan in plans if plan)
        return own == other
    return run_same_passes(first, second)


def run_same_passes(first: TimelineData, second: TimelineData) -> bool:
    """Whether each stream of each device runs the same passes in one order, recomputed alike."""

    def passes(row: Row | None) -> list[tuple[str, str, object]]:
        nodes = [node for node in row.nodes if node.kind == "compute"] if row else []
        nodes.sort(key=lambda node: node.stream)
        return [(node.stream, node.id, node.keeps) for node in nodes]

    return all(passes(own) == passes(other) for own, other in _row_pairs(first, second))


def check_same_model(first: TimelineData, second: TimelineData) -> None:
    """Raises if their weights differ in name or, where both have their plans, in shape."""

    def weights(data: TimelineData) -> set[str]:
        passes = (node for row in data.rows for node in row.nodes if node.kind == "compute")
        return {name for names in {node.weights for node in passes} for name in names}

    if strays := weights(first) ^ weights(second):
        raise PiperError(
            f"These timelines are of different models: only one has the weight {min(strays)}.\n"
            "To compare them all the same, give names=."
        )
    if first.origin.plan and second.origin.plan:
        own, other = (ir_of(p.graph).model.weights for p in (first.origin.plan, second.origin.plan))
        for name in sorted(own.keys() & other.keys()):
            if own[name].array.shape != other[name].array.shape:
                raise PiperError(
                    f"These timelines are of different models: {name} is {own[name].array} in one, "
                    f"and {other[name].array} in the other.\n"
                    "To compare them all the same, give names=."
                )
