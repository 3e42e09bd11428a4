"""What a frontend provides so that its operations can be divided along rows or tokens."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from piper.frontends.batch_axis.steps import RowProgram
from piper.frontends.partition.use_def import UseDef
from piper.frontends.tape import Operation, Tape
from piper.ir.regions import Array


class Arrays(Protocol):
    """Adds a framework's own operations to a tape. Each method returns the value of its result."""

    def zeros(self, array: Array) -> int: ...

    def reshape(self, value: int, shape: Sequence[int]) -> int: ...

    def transpose(self, value: int, order: Sequence[int]) -> int: ...

    def cast(self, value: int, dtype: str) -> int: ...

    def slice(self, value: int, axis: int, part: range) -> int: ...

    def concatenate(self, values: Sequence[int], axis: int) -> int: ...

    def take(self, value: int, axis: int, indices: int) -> int: ...

    def put(self, value: int, axis: int, indices: int, size: int) -> int:
        """The transpose of `take`: adds the value to zeros that have `size` along the axis."""

    def add(self, first: int, second: int) -> int: ...

    def scale(self, value: int, factor: float) -> int: ...

    def keep(self, value: int, flags: int) -> int:
        """The value where `flags`, which has as many axes, is not 0, and else zeros."""

    def scale_gradient(self, value: int, factor: float) -> int:
        """The same value, through which a multiple of the gradient goes back."""

    def sort_rows(self, tokens: int, chosen: int, experts: int) -> tuple[int, int, int]:
        """As `piper.experts` does: the rows by expert, how many each has, and their order."""

    def unsort_rows(self, rows: int, order: int) -> int:
        """Puts the experts' answers back in the order of the tokens."""


class FusedAttention(NamedTuple):
    """A call of attention on values of the shape `[rows, heads, tokens, width]`."""

    queries: int
    keys: int
    values: int
    """Like the keys, as they were before their heads were repeated for the queries'."""
    mask: int | None
    """Either True where a query sees a key, or numbers to add to the scores."""
    is_causal: bool
    scale: float
    dropout: float
    tokens_first: bool = False
    """Whether its operands and its result are `[rows, tokens, heads, width]` instead."""


class DivisionRules(Protocol):
    """How a frontend's operations are rewritten for a share of the rows or the tokens."""

    def arrays(self, like: Operation, tape: Tape) -> Arrays:
        """Its operations get the tags and the line of `like`."""

    def resize(self, operation: Operation, tape: Tape) -> Sequence[int] | None:
        """Adds the operation for the shapes that its values have on the tape, and returns its results.

        None if it cannot take other shapes than it was traced for.
        """

    def simplify(self, operation: Operation, tape: Tape) -> Sequence[int] | None:
        """Adds simpler operations that compute the same, if there are any, and returns their results."""

    def attention(self, operation: Operation, flow: UseDef) -> FusedAttention | None: ...


@runtime_checkable
class SupportsDivision(Protocol):
    """A built-in `Part`, whose work can be divided along rows or tokens."""

    @property
    def division_rules(self) -> DivisionRules: ...

    def describe_rows(self, operation: Operation, program: RowProgram) -> None: ...
