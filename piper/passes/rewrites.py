"""The edits of derived nodes: moving them to a stream, and replacing them by a user's rule."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count

from piper.errors import PiperError, StrategyError
from piper.ir.ops import CommOp, Op
from piper.ir.primitives import AllToAll, Conversion
from piper.ir.rules import Rule, apply_rule
from piper.ir.selectors import Selector
from piper.ir.streams import stream_name
from piper.ir.tags import Tags
from piper.util.source_info import line

Change = Callable[[Op, Container[str]], Sequence[Op]]
"""Gives the operations that take the place of one, with ids that are not taken. The last keeps its id."""


@dataclass(frozen=True)
class DeferredRewrite:
    """A change to nodes that may be derived, and so cannot be made until all other edits have been."""

    selector: Selector
    change: Change
    origin: str
    stream: str | None = None
    """If that is all it changes: the stream that the nodes move to."""


def to_stream(name: str) -> Change:
    def move(op: Op, taken: Container[str]) -> list[Op]:
        if op.node.communicates:
            stream_name(name, default="")
        return [replace(op, node=replace(op.node, stream=name))]

    return move


def by_rule(rule: Rule) -> Change:
    @cache
    def steps(conversion: Conversion) -> list[Conversion]:
        return apply_rule(rule, conversion)

    def expand(op: Op, taken: Container[str]) -> list[CommOp]:
        if not isinstance(op, CommOp) or not op.conversion:
            raise StrategyError(
                f"{op.node.id} is no communication, so no rule can take its place.\n"
                "Name the KIND of node, as in where(KIND='transfer')."
            )
        if isinstance(op.conversion.primitive, AllToAll) or not (op.like or op.node.weights):
            raise StrategyError(
                f"The shape of what {op.node.id} carries is known only at run time, so no rule can take "
                "its place.\nLeave it out of the selection."
            )
        try:
            return _chained(op, steps(op.conversion), taken)
        except PiperError as error:
            raise StrategyError(
                f"The rule fails for {op.node.id}{_line_of(error)}: {error}"
            ) from None

    return expand


def _line_of(error: BaseException) -> str:
    """Where in the rule it was raised, if it was."""
    frame = error.__traceback__
    while frame and frame.tb_frame.f_code is not apply_rule.__code__:
        frame = frame.tb_next
    inner = frame and frame.tb_next
    if not inner or inner.tb_frame.f_code.co_filename == apply_rule.__code__.co_filename:
        return ""
    return f", at {line(inner.tb_frame.f_code.co_filename, inner.tb_lineno)}"


def _chained(whole: CommOp, steps: Sequence[Conversion], taken: Container[str]) -> list[CommOp]:
    """An operation for each step. The first takes what `whole` did, and the last delivers its result."""
    ops: list[CommOp] = []
    names = (f"{whole.node.id}/{number}" for number in count())
    for number, conversion in enumerate(steps):
        tags = Tags(whole.node.tags, KIND=conversion.primitive.kind)
        op = replace(
            whole,
            node=replace(whole.node, tags=tags, nbytes=conversion.nbytes),
            conversion=conversion,
        )
        if ops:
            op = replace(op, needs=(ops[-1].node.id,), reads=(ops[-1].writes,))
        if number < len(steps) - 1:
            name = next(name for name in names if name not in taken)
            op = replace(op, node=replace(op.node, id=name), writes=(name,), accumulates=False)
            if op.reads:
                op = replace(op, changes=(), gradients=())
        ops.append(op)
    return ops
