"""Turns a tape into steps, by each part's own description or else by its operations' hints."""

from collections.abc import Iterable

from piper.frontends.batch_axis.steps import Opaque, RowProgram
from piper.frontends.tape import Operation, Tape
from piper.frontends.tensor_parallel.axes import RulesByPart


def program_of(tape: Tape, dividers: RulesByPart) -> RowProgram:
    program = RowProgram(tape)
    for operation in tape.operations:
        program.name, program.source, program.operation = (
            operation.name,
            operation.source,
            operation,
        )
        if operation.payload is not None and (divider := dividers(tape.meta.part_of[operation])):
            divider.describe(operation, program)
        else:
            _by_hints(program, [operation])
    return program


def _by_hints(program: RowProgram, operations: Iterable[Operation]) -> None:
    for operation in operations:
        program.name, program.source = operation.name, operation.source
        if operation.payload is None:
            program.copy(operation.inputs[0], operation.outputs[0])
        elif operation.inside:
            program.operation = None
            _by_hints(program, operation.inside)
        elif (
            operation.gain is not None
            and not operation.joins
            and len(operation.inputs) == len(operation.outputs) == 1
        ):
            # Its gain tells a sum from a mean, as it depends on the batch's length for only the first.
            inputs = [
                mean := program.value(program.shapes[operation.outputs[0]]),
                program.literal(operation.gain),
            ]
            program.add(Opaque(operation), operation.inputs, [mean])
            program.add(
                program.elementwise(inputs, operation.outputs, powers=(1, 1)),
                inputs,
                operation.outputs,
            )
        else:
            program.add(Opaque(operation), operation.inputs, operation.outputs)
