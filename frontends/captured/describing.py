"""Turns a tape into the steps through which the batch's axis is followed."""

from collections.abc import Iterable, Sequence
from typing import Protocol, runtime_checkable

from piper.frontends.batch_axis.steps import Map, Opaque, Reshape, RowProgram
from piper.frontends.experts import ExpertLayer
from piper.frontends.protocol import Part
from piper.frontends.tape import Operation, Tape


@runtime_checkable
class DescribesRows(Protocol):
    """A built-in `Part`, which knows more of each operation than the hints of an `Operation` can say."""

    def describe_rows(self, operation: Operation, program: RowProgram) -> None:
        """Adds the operation's steps to `program`."""


def program_of(tape: Tape, parts: Sequence[Part]) -> RowProgram:
    """The steps of a tape, by each part's own description or else by its operations' hints."""
    program = RowProgram(tape)
    describers = [part if isinstance(part, DescribesRows) else None for part in parts]
    for operation in tape.operations:
        program.name, program.source = operation.name, operation.source
        program.operation = operation
        describer = describers[tape.meta.part_of[operation]]
        if describer and operation.payload is not None:
            describer.describe_rows(operation, program)
        else:
            _by_hints(program, [operation])
    return program


def _by_hints(program: RowProgram, operations: Iterable[Operation]) -> None:
    for operation in operations:
        program.name, program.source = operation.name, operation.source
        inputs, outputs = operation.inputs, operation.outputs
        is_unary = len(inputs) == len(outputs) == 1
        if operation.payload is None:
            program.copy(inputs[0], outputs[0])
        elif operation.role in ("dispatch", "combine") or isinstance(
            operation.payload, ExpertLayer
        ):
            _describe_experts(program, operation)
        elif operation.inside:
            program.operation = None
            _by_hints(program, operation.inside)
        elif operation.gain is not None and is_unary and not operation.joins:
            # Its gain tells a sum from a mean, as it depends on the batch's length for only the first.
            mean = program.value(program.shapes[outputs[0]])
            factors = [mean, program.literal(operation.gain)]
            program.add(Opaque(operation), inputs, [mean])
            program.add(program.elementwise(factors, outputs, powers=(1, 1)), factors, outputs)
        else:
            program.add(Opaque(operation), inputs, outputs)


def _describe_experts(program: RowProgram, operation: Operation) -> None:
    """Describes dispatch, the experts and combine as if the rows were never sorted, which is the same."""
    [output] = operation.outputs
    if operation.role == "dispatch":
        program.repeat(operation.inputs[0], output, interleaved=True)
    elif operation.role == "combine":
        answers, chosen, gates = operation.inputs
        by_token = program.value((*program.shapes[chosen], program.shapes[output][-1]))
        program.add(Reshape(), [answers], [by_token])
        labels = ("token", "k", "width"), ("token", "k"), ("token", "k")
        program.add(Map(labels, (("token", "width"),), "sum"), [by_token, chosen, gates], [output])
    else:
        rows, _, *stacks = operation.inputs
        whole = [(None,) * len(program.shapes[stack]) for stack in stacks]
        program.add(Map((("row", None), *whole), (("row", None),)), [rows, *stacks], [output])
