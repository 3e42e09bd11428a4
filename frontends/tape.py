"""The forward pass as a flat list of operations, which frontends write and Piper cuts."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from piper.ir.regions import Array, Weight
from piper.ir.tags import Tags

KEY = Array((2,), "uint32", 4)


@dataclass(frozen=True, eq=False)
class Operation:
    """A pure function from values to values. Only its frontend reads `payload`.

    `gain`, `scales`, `averages`, `sums`, `joins`, `injects` and `rowwise` tell what it does with the
    batch's rows, for a frontend that does not describe that itself.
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
    """A view or a cast of its one input. Of a weight, it is repeated wherever it is used."""
    gain: float | None = None
    """If it is linear in its inputs: an element of its output, were all of theirs 1."""
    scales: tuple[int, ...] = ()
    """If it is a product or a quotient: the positions of the inputs in which it is linear."""
    averages: bool = False
    """It is not linear, but ends by taking the mean, as most loss functions do."""
    sums: bool = False
    """It adds up over the axes that it removes, as a matrix product does."""
    joins: bool = False
    """It puts its inputs side by side."""
    templates: tuple[int, ...] = ()
    """The positions of the inputs of which it takes only the shape and type."""
    fixed: tuple[int, ...] = ()
    """The positions of the inputs to which it gives no gradient."""
    injects: tuple[int, ...] = ()
    """The positions of those to which it gives one even for a cotangent of zero."""
    inside: tuple["Operation", ...] = ()
    """If it wraps a function: that function's steps, from the same inputs to the same outputs."""
    rowwise: bool = False
    """It treats each of the batch's rows on its own."""

    @property
    def read(self) -> list[int]:
        """The inputs whose elements matter."""
        return [value for i, value in enumerate(self.inputs) if i not in self.templates]

    @property
    def varied(self) -> list[int]:
        """The inputs to which it can give a gradient."""
        return [v for i, v in enumerate(self.inputs) if self.differentiable and i not in self.fixed]

    @staticmethod
    def copy(value: int, output: int, tags: Tags) -> "Operation":
        """Piper's own operation, which no frontend is given to run."""
        return Operation("copy", (value,), (output,), None, tags, gain=1.0)


@dataclass
class TapeSharding:
    """What tensor parallelism has made of a tape."""

    cut: set[int] = field(default_factory=set)
    """The values of which each device has its own part."""
    sums: dict[int, str] = field(default_factory=dict)
    """The values that are whole only once the devices' results are combined, by "sum" or "max"."""
    phases: dict[int, int] = field(default_factory=dict)
    """For each value: the run of operations that makes it, which no region goes beyond."""
    shared: set[int] = field(default_factory=set)
    """The phases in which each device does its own share. In the others, all do the same."""


class Tape:
    """One microbatch's forward pass. Values are numbers, given out by the methods here."""

    def __init__(self) -> None:
        self.values: list[Array] = []
        self.operations: list[Operation] = []
        self._weights: dict[str, Weight] = {}
        self._prefix = ""
        self._part = 0
        self._part_of: dict[Operation, int] = {}
        self._leaves: dict[int, int] = {}
        self._names: dict[int, str] = {}
        self._keys: dict[int, int] = {}
        self._counts: set[int] = set()
        self._changes: dict[str, int] = {}
        self._known_early: set[int] = set()
        self._sharing = TapeSharding()

    def scratch(self) -> "Tape":
        """A copy to rewrite."""
        twin = Tape()
        vars(twin).update({name: copy.copy(each) for name, each in vars(self).items()})
        return twin

    @property
    def _trained(self) -> list[int]:
        return [value for value, name in self._names.items() if self._weights[name].trainable]

    def value(self, array: Array) -> int:
        """A new value, for an operation to produce."""
        self.values.append(array)
        return len(self.values) - 1

    def add(self, operation: Operation) -> None:
        self.operations.append(operation)
        self._part_of[operation] = self._part
        if not operation.random and self._known_early.issuperset(operation.read):
            self._known_early.update(operation.outputs)

    def batch(self, leaf: int, array: Array) -> int:
        """The batch's array number `leaf`. Piper casts it to `array`'s type, if no value changes."""
        value = self.value(array)
        self._leaves[value] = leaf
        self._known_early.add(value)
        return value

    def weight(self, name: str, weight: Weight) -> int:
        """A parameter or a buffer. Declare each once, used or not, and the same at every trace."""
        value = self.value(weight.array)
        self._names[value] = self._prefix + name
        self._weights[self._prefix + name] = replace(weight, part=self._part)
        if not weight.trainable and len(weight.array.shape) <= 1:  # such as weights of classes
            self._known_early.add(value)
        return value

    def key(self) -> int:
        """Two random 32-bit words, new for each step, replica and microbatch."""
        value = self.value(KEY)
        self._keys[value] = self._part
        return value

    def change(self, name: str, value: int) -> None:
        """After this microbatch, the named untrained weight holds `value`."""
        self._changes[self._prefix + name] = value

    def pooled(self, count: int) -> int:
        """What to divide by in place of `count`, for a mean over the whole batch.

        Microbatches with padding count different numbers of tokens. If the count follows from the
        batch alone, Piper works it out for all of them before the step, even under `loss_weight`.
        """
        self._counts.add(count)
        return count


def at(operation: Operation | None) -> str:
    """For a message: the user's line, if it is known."""
    return f" at {operation.source}" if operation and operation.source else ""


def descendants(operations: Iterable[Operation], values: Iterable[int]) -> set[int]:
    """`values`, and all that are computed from them."""
    found = set(values)
    for operation in operations:
        if not found.isdisjoint(operation.inputs):
            found.update(operation.outputs)
    return found


def free_values(operations: Sequence[Operation]) -> tuple[int, ...]:
    """What `operations` use but do not make, in order of first use."""
    made = {value for operation in operations for value in operation.outputs}
    used = (value for operation in operations for value in operation.inputs)
    return tuple(dict.fromkeys(value for value in used if value not in made))
