"""The forward pass as a flat list of operations, which frontends write and Piper cuts."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch

from piper.frontends.util.data_checks import DataCheck
from piper.ir.regions import Array, ExchangeKind, Origin, Weight
from piper.ir.tags import Tags

KEY = Array((2,), "uint32", 4)

Role = Literal["reshape", "choice", "loop", "attention", "dispatch", "combine"]


@dataclass(frozen=True, eq=False)
class Operation:
    """One step on a `Tape`: a pure function from values to values.

    `gain`, `scales`, `averages`, `sums`, `joins`, `injects` and `rowwise` are hints of what it does
    with the batch's samples. From them Piper decides whether microbatches give the whole batch's loss.

    Args:
        name: What errors call it.
        inputs: The values that it takes.
        outputs: The values that it makes, from `Tape.value`.
        payload: Whatever its frontend needs to run it. Only Piper's own operations have None.
        tags: The tags of the `piper.annotate` scopes around it.
        source: The file and line of the user's code.
        differentiable: Whether it can give its inputs gradients.
        random: Whether it draws random numbers.
        rearranges: Whether it is a view or a cast of its one input. Of a weight, it is repeated
            wherever it is used.
        gain: If it is linear in its inputs, the value of an element of its output, were all of theirs
            1.
        scales: If it is a product or a quotient, the positions of the inputs in which it is linear.
        averages: Whether it is not linear, but ends by taking the mean, as most loss functions do.
        sums: Whether it adds up over the axes that it removes, as a matrix product does.
        joins: Whether it puts its inputs side by side.
        templates: The positions of the inputs of which it takes only the shape and type.
        fixed: The positions of the inputs to which it gives no gradient.
        injects: The positions of those to which it gives one even for a cotangent of zero.
        inside: If it wraps a function, that function's steps, from the same inputs to the same outputs.
        rowwise: Whether it treats each of the batch's samples on its own.
    """

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    payload: Any
    tags: Tags
    source: str = ""
    differentiable: bool = True
    random: bool = False
    rearranges: bool = False
    gain: float | None = None
    scales: tuple[int, ...] = ()
    averages: bool = False
    sums: bool = False
    joins: bool = False
    templates: tuple[int, ...] = ()
    fixed: tuple[int, ...] = ()
    injects: tuple[int, ...] = ()
    inside: tuple["Operation", ...] = ()
    rowwise: bool = False
    role: Role | None = None
    """What kind of operation it is, where Piper treats that kind specially.

    - "reshape" keeps the elements of its one input, in their order and type.
    - "choice" ranks elements, as argmax, sort and top-k do in a router.
    - "loop" runs a body that the tape does not show.
    - "attention" is a fused attention.
    - "dispatch" takes (tokens `[n, width]`, chosen experts `[n, k]`), and gives the `n * k` rows sorted by
      expert. Only the operation of an `ExpertLayer` may read those.
    - "combine" takes (that operation's result, chosen experts, gates), and gives each token's weighted sum.
    """

    @property
    def read(self) -> list[int]:
        """The inputs whose elements matter."""
        return [value for i, value in enumerate(self.inputs) if i not in self.templates]

    @property
    def varied(self) -> list[int]:
        """The inputs to which it can give a gradient."""
        return [v for i, v in enumerate(self.inputs) if self.differentiable and i not in self.fixed]

    def with_fields(self, **changes: Any) -> "Operation":
        """A copy with other fields. It is a quicker `dataclasses.replace`, for rewrites of a whole tape.

        Args:
            **changes: The new values, by the fields' names.
        """
        operation = object.__new__(type(self))
        vars(operation).update(vars(self), **changes)
        return operation

    @staticmethod
    def copy(value: int, output: int, tags: Tags) -> "Operation":
        """Piper's own operation that copies a value, which no frontend is given to run.

        Args:
            value: The value to copy.
            output: The copy.
            tags: The operation's tags.
        """
        return Operation("copy", (value,), (output,), None, tags, gain=1.0)


@dataclass(frozen=True)
class Exchanging:
    """The payload of Piper's own operation for a collective. It becomes an `Exchange` between regions."""

    kind: ExchangeKind
    axis: str
    op: str = "sum"


class DeviceFeed(NamedTuple):
    """A feed of which each device along `axis` gets the indices in its own row of `table`.

    It gets the indices themselves, or with a `dim` that part of one of the batch's arrays. With no
    axis, the table has one row for all devices.
    """

    axis: str | None
    table: torch.Tensor
    dim: int | None = None


ORIGIN = "Piper's origin"
"""A hidden tag, through which every rewritten operation inherits its number in `TapeSharding.origins`."""


@dataclass
class TapeSharding:
    """What the rewrites that divide a tape's work have recorded."""

    origins: list[Origin] = field(default_factory=list)
    """The regions of the tape as it was captured."""
    ways: dict[str, int] = field(default_factory=dict)
    """The size of each axis along which devices share work."""
    fractions: dict[tuple[str, int], float] = field(default_factory=dict)
    """By its tag and number: each piece's share of the work."""
    written_attention: set[str] = field(default_factory=set)
    """The lines of the attention that is written out as matmuls, and has been divided."""
    feeds: dict[int, DeviceFeed] = field(default_factory=dict)
    cut_weights: dict[int, str] = field(default_factory=dict)
    """The weights of which each device has a part, with the axis along which they are cut."""


@dataclass
class ValueReads:
    """The batch's arrays whose values a trace may read in Python, and has read, by their positions."""

    readable: frozenset[int]
    """Those that could count as part of the batch's shape."""
    allowed: frozenset[int]
    """Those that the model is known not to trace without."""
    read: set[int] = field(default_factory=set)
    refused: list[frozenset[int]] = field(default_factory=list)
    """For each value that the trace has had to do without: the arrays that it follows from."""

    def grants(self, leaves: frozenset[int], at_once: bool) -> bool:
        """Notes that the trace asks for a value of these arrays, and says whether it gets it."""
        if at_once or leaves <= self.allowed:
            self.read |= leaves
            return True
        self.refused.append(leaves)
        return False


@dataclass
class TapeMetadata:
    """What a tape has been told besides its operations. Piper reads it; a frontend need not."""

    weights: dict[str, Weight] = field(default_factory=dict)
    """The declared weights, by their names in the whole model."""
    weight_names: dict[int, str] = field(default_factory=dict)
    """The name of each value that is a weight."""
    batch_leaves: dict[int, int] = field(default_factory=dict)
    """For each value that is an array of the batch: its position among the batch's leaves."""
    key_parts: dict[int, int] = field(default_factory=dict)
    """For each value that is a random key: the part that asked for it."""
    changes: dict[str, int] = field(default_factory=dict)
    """The new value of each buffer that the forward pass changes."""
    pooled_counts: set[int] = field(default_factory=set)
    """The values that were given to `Tape.pooled`."""
    checks: list[DataCheck] = field(default_factory=list)
    """The model's assertions, and its other guards."""
    known_early: set[int] = field(default_factory=set)
    """The values that the host can compute before the step, from the batch and small constants."""
    reads: ValueReads | None = None
    """None unless the model has failed to trace with no values."""
    part_of: dict[Operation, int] = field(default_factory=dict)
    """The part of a composed model that each operation belongs to."""
    part: int = 0
    """The part that is being written."""
    prefix: str = ""
    """What goes before the names of that part's weights."""
    sharding: TapeSharding = field(default_factory=TapeSharding)

    @property
    def early_checks(self) -> list[DataCheck]:
        """Those that the host runs before each step."""
        return [check for check in self.checks if check.value is not None]

    @property
    def trained(self) -> list[int]:
        """The values that are trainable weights."""
        return [value for value, name in self.weight_names.items() if self.weights[name].trainable]


class Tape:
    """The record of one microbatch's forward pass, which `Part.trace` writes.

    A value is a number, given out by the methods here.

    Attributes:
        values: The shape and type of each value, by its number.
        operations: The operations so far, in order.
        meta: Piper's own record of the declarations.
    """

    def __init__(self) -> None:
        self.values: list[Array] = []
        self.operations: list[Operation] = []
        self.meta = TapeMetadata()

    def scratch(self) -> "Tape":
        """A copy of the tape, to rewrite."""
        tape = Tape()
        tape.values, tape.operations = list(self.values), list(self.operations)
        tape.meta = TapeMetadata(**{name: copy.copy(x) for name, x in vars(self.meta).items()})
        sharding = vars(self.meta.sharding).items()
        tape.meta.sharding = TapeSharding(**{name: copy.copy(x) for name, x in sharding})
        return tape

    def value(self, array: Array) -> int:
        """Declares a new value, for an operation to produce, and returns it.

        Args:
            array: Its shape and type.
        """
        self.values.append(array)
        return len(self.values) - 1

    def add(self, operation: Operation) -> None:
        """Appends an operation.

        Args:
            operation: Its outputs come from `Tape.value`.
        """
        self.operations.append(operation)
        self.meta.part_of[operation] = self.meta.part
        if not operation.random and self.meta.known_early.issuperset(operation.read):
            self.meta.known_early.update(operation.outputs)

    def batch(self, leaf: int, array: Array) -> int:
        """Declares one of the batch's arrays, and returns its value.

        Args:
            leaf: Its position among the batch's leaves.
            array: Its shape and type. Piper casts it to this type, if that changes no element.
        """
        value = self.value(array)
        self.meta.batch_leaves[value] = leaf
        self.meta.known_early.add(value)
        return value

    def weight(self, name: str, weight: Weight) -> int:
        """Declares a parameter or a buffer, and returns its value.

        Declare each once, used or not, and the same at every trace.

        Args:
            name: Its name within the part.
            weight: Its shape and type, and whether it trains.
        """
        value = self.value(weight.array)
        self.meta.weight_names[value] = self.meta.prefix + name
        self.meta.weights[self.meta.prefix + name] = replace(weight, part=self.meta.part)
        if not weight.trainable and len(weight.array.shape) <= 1:  # such as weights of classes
            self.meta.known_early.add(value)
        return value

    def key(self) -> int:
        """Declares a random key and returns its value: two 32-bit words, new for each step and microbatch.

        Each replica has its own.
        """
        value = self.value(KEY)
        self.meta.key_parts[value] = self.meta.part
        return value

    def change(self, name: str, value: int) -> None:
        """Says that the forward pass changes a weight that does not train, such as a batch statistic.

        Args:
            name: The weight.
            value: What it holds after this microbatch.
        """
        self.meta.changes[self.meta.prefix + name] = value

    def indices(self, table: torch.Tensor, axis: str | None = None) -> int:
        """For Piper's own rewrites: declares a vector of integers that the host feeds to each device.

        Args:
            table: A row for each place along the axis.
            axis: The axis of the mesh by which a device's row is chosen.
        """
        value = self.value(Array((table.shape[1],), "int32", 4))
        self.meta.sharding.feeds[value] = DeviceFeed(axis, table.int())
        self.meta.known_early.add(value)
        return value

    def exchange(self, like: Operation, value: int, how: Exchanging) -> int:
        """For Piper's own rewrites: adds a collective, and returns its result.

        Args:
            like: The operation whose tags and source line it takes.
            value: Its operand.
            how: The kind of collective, and the axis of the mesh.
        """
        array, ways = self.values[value], self.meta.sharding.ways[how.axis]
        if how.kind in ("all_gather", "reduce_scatter"):
            rows = array.shape[0] * ways if how.kind == "all_gather" else array.shape[0] // ways
            array = replace(array, shape=(rows, *array.shape[1:]))
        result = self.value(array)
        self.add(Operation(how.kind, (value,), (result,), how, like.tags, like.source))
        self.meta.known_early.discard(result)
        return result

    def pooled(self, count: int) -> int:
        """Marks a count by which the loss divides, and returns what to divide by for a whole batch's mean.

        Microbatches with padding count different numbers of tokens. If the count follows from the batch
        alone, Piper works it out for all of them before the step, even under `loss_weight`.

        Args:
            count: The value that holds this microbatch's count.
        """
        self.meta.pooled_counts.add(count)
        return count


def at_line(operation: Operation | None) -> str:
    """The words " at file:line" for a message, or nothing if the user's line is unknown."""
    return f" at {operation.source}" if operation and operation.source else ""


def descendants(operations: Iterable[Operation], values: Iterable[int]) -> set[int]:
    """`values`, and all that are computed from them."""
    reached = set(values)
    for operation in operations:
        if not reached.isdisjoint(operation.inputs):
            reached.update(operation.outputs)
    return reached


def free_values(operations: Sequence[Operation]) -> tuple[int, ...]:
    """What `operations` use but do not make, in order of first use."""
    made = {value for operation in operations for value in operation.outputs}
    used = (value for operation in operations for value in operation.inputs)
    return tuple(dict.fromkeys(value for value in used if value not in made))
