"""What a step of attention attends to, and the arrays that it takes and gives."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from piper.ir.regions import Array


class TileSpec(NamedTuple):
    """One tile of a step. The last three are places in the vector of picks that each device is fed."""

    source: int = 0
    """Which of the step's arrays of keys and values."""
    is_causal: bool = False
    mask: int | None = None
    block: int | None = None
    """If the source has several blocks along a first axis: which one."""
    queries: int | None = None
    keys: int | None = None
    """Which half of the block's tokens, as `queries` is of the queries'. None for all."""


@dataclass(frozen=True)
class StepSpec:
    """Attention to some tiles.

    It takes the queries, the output and the statistics so far, each source with its keys and values
    side by side, the masks, and the picks. It gives the first three for the next step. A step that
    `begins` takes no output or statistics, and one that `ends` gives only the output, as
    `[rows, tokens, heads, width]`.
    """

    tiles: tuple[TileSpec, ...]
    scale: float
    dropout: float
    is_causal: bool
    begins: bool = True
    ends: bool = True

    @property
    def carried(self) -> int:
        return 1 if self.begins else 3

    @property
    def sources(self) -> int:
        return 1 + max(tile.source for tile in self.tiles)

    def results(self, queries: Array, value_width: int) -> list[Array]:
        """The output between steps has room for three arrays, which its cotangent needs."""
        rows, heads, tokens, _ = queries.shape
        if self.ends:
            return [replace(queries, shape=(rows, tokens, heads, value_width))]
        width, wide = max(value_width, queries.shape[-1]), queries.accumulator
        output = replace(wide, shape=(3, rows, heads, tokens, width))
        return [queries, output, replace(wide, shape=(2, rows, heads, tokens))]


@dataclass(frozen=True)
class StepSignature:
    """A step, with the arrays of its region."""

    step: StepSpec
    inputs: tuple[Array, ...]
    operands: tuple[int, ...]
    """For each of the operation's inputs: its place among the region's."""
    outputs: tuple[Array, ...]
    varied: tuple[int, ...]
    """The operation's inputs that have gradients."""
    regathered: tuple[int, ...] = ()
