"""Finds a tape's layers of experts, each with its weights and the operations that combine its answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from piper.frontends.experts import ExpertLayer
from piper.frontends.partition.use_def import UseDef
from piper.frontends.tape import Operation, Tape

_SUMS = ("sum", "reduce_sum")


@dataclass(frozen=True)
class Layer:
    """One call of `piper.experts` on a tape."""

    operation: Operation
    names: Sequence[str]
    """The names of its stacked weights."""
    views: Sequence[Sequence[int]]
    """For each weight: the values from the one that the layer takes back to the weight itself."""
    combining: Sequence[Operation]
    """From the answers to each token's weighted sum, all linear. Empty if they are not found."""


def expert_layers(tape: Tape, flow: UseDef) -> Iterator[Layer]:
    for operation in flow.operations:
        if isinstance(operation.payload, ExpertLayer):
            views = [_back_to_weight(stack, flow) for stack in operation.inputs[2:]]
            names = [tape.meta.weight_names[values[-1]] for values in views]
            yield Layer(operation, names, views, _combining(operation, flow))


def _back_to_weight(stack: int, flow: UseDef) -> list[int]:
    values = [stack]
    while values[-1] in flow.makers:
        values.append(flow.makers[values[-1]].inputs[0])
    return values


def _combining(layer: Operation, flow: UseDef) -> list[Operation]:
    chain = [layer]
    while chain[-1].name not in _SUMS and chain[-1].role != "combine":
        value = chain[-1].outputs[0]
        readers = [reader for reader in flow.readers[value] if value in reader.read]
        if len(readers) != 1 or value in flow.results:
            return []
        chain += readers
    return chain[1:]
