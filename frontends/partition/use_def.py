"""Which operation makes each value of a run of operations, and which ones read it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from piper.frontends.tape import Operation
from piper.ir.regions import Array


class UseDef:
    """Some operations, indexed to find patterns in them. `results` are used beyond them."""

    def __init__(
        self, operations: Sequence[Operation], values: Sequence[Array], results: Iterable[int]
    ) -> None:
        self.operations, self.values, self.results = operations, values, set(results)
        self.makers = {value: each for each in operations for value in each.outputs}
        self.readers: dict[int, list[Operation]] = defaultdict(list)
        for operation in operations:
            for value in operation.inputs:
                self.readers[value].append(operation)

    def only_reader(self, value: int) -> Operation | None:
        """The operation that reads `value`, if it does so once and the value has no other use."""
        readers = self.readers[value]
        return readers[0] if len(readers) == 1 and value not in self.results else None
