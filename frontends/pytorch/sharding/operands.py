"""One call of a PyTorch operator, with the means to write it down as steps."""

from collections.abc import Hashable, Iterable
from typing import Any

from piper.frontends.batch_axis.steps import Labels, Map, RowProgram, Rule, Shape, last
from piper.frontends.pytorch.ops.calls import Input, nested
from piper.frontends.tape import Operation
from piper.frontends.util import torch_internals

_SIZES = ("size", "shape", "sizes", "output_size", "repeats", "n", "m", "steps")
"""Arguments that give a result's shape, which is judged by itself."""


class Operands:
    """One call's arguments, with the means to write it down as steps.

    Arguments go by the names of the operator's schema. "self" stands for the first tensor.
    """

    def __init__(self, operation: Operation, program: RowProgram) -> None:
        self.program, self.outputs = program, list(operation.outputs)
        call, self._inputs = operation.payload, operation.inputs
        self.op = call.op
        self.name = operation.name.strip("_")
        names = torch_internals.argument_names(self.op)
        self.given: dict[str, Any] = {n: call.arguments[n] for n in names if n in call.arguments}
        leaves: list[Any] = []
        nested(leaves.append, self.given)
        self.tensors = [self.tensor(each) for each in leaves if isinstance(each, Input)]
        """The values of its tensors, in the order of the operator's schema."""
        if self.tensors and "self" not in self.given:
            self.given["self"] = next(each for each in leaves if isinstance(each, Input))
        self.result: Shape = program.shapes[self.outputs[0]] if self.outputs else ()

    def tensor(self, argument: Input) -> int:
        return self._inputs[argument.position]

    def has(self, key: str) -> bool:
        """Whether that argument is a tensor."""
        return isinstance(self.given.get(key), Input)

    def value(self, key: str) -> int:
        """The program's value for a tensor, or for a number that takes a tensor's place."""
        argument = self.given[key]
        if isinstance(argument, Input):
            return self.tensor(argument)
        return self.program.literal(argument)

    def shape(self, key: str = "self") -> Shape:
        return self.program.shapes[self.value(key)] if self.has(key) else ()

    @property
    def labels(self) -> Labels:
        """The first tensor's axes, by number."""
        return tuple(range(len(self.shape())))

    def axes(self, *keys: str) -> list[int]:
        """The first tensor's axes that these arguments name. None, or an empty list, names all."""
        named = [self.given.get(key) for key in keys]
        listed = [a for each in named for a in ([each] if isinstance(each, int) else each or ())]
        return [axis % max(len(self.labels), 1) for axis in listed] or list(range(len(self.labels)))

    def without(self, axes: Iterable[int]) -> Labels:
        """`labels`, with None for the axes that the operator acts along."""
        acted = set(axes)
        return tuple(None if axis in acted else axis for axis in self.labels)

    def settings(self, used: Iterable[str] = ()) -> Hashable:
        """All the arguments that are neither tensors, sizes nor `used` as operands."""
        left_out = {*used, *_SIZES}
        rest = {key: each for key, each in self.given.items() if key not in left_out}
        return repr(nested(lambda each: None if isinstance(each, Input) else each, rest))

    def add(self, rule: Rule, *keys: str) -> None:
        self.program.add(rule, map(self.value, keys), self.outputs)

    def map(
        self, /, out: Labels | list[Labels], traits: dict[str, Any] | None = None, **labels: Labels
    ) -> None:
        """Adds a `Map`. Labels are lined up with each argument's last axes, and any tensor that is not
        named must have no rows."""
        pairs = [(self.value(key), axes) for key, axes in labels.items() if self.has(key)]
        named = {value for value, _ in pairs}
        pairs += [(value, ()) for value in self.tensors if value not in named]
        shapes = self.program.shapes
        outputs = out if isinstance(out, list) else [out] * len(self.outputs)
        rule = Map(
            tuple(last(axes, len(shapes[value])) for value, axes in pairs),
            tuple(
                last(axes, len(shapes[value]))
                for value, axes in zip(self.outputs, outputs, strict=True)
            ),
            **traits or {},
        )
        self.program.add(rule, [value for value, _ in pairs], self.outputs, self.settings())
