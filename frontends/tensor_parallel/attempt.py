"""One attempt to cut weights as they come, given what the earlier ones have shown."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from piper.frontends.tape import Operation, Tape
from piper.frontends.tensor_parallel.axes import Axes, RulesByPart, reshaped
from piper.frontends.tensor_parallel.propagation import Blocked, CutPropagation
from piper.frontends.tensor_parallel.sections import with_bounds
from piper.frontends.tensor_parallel.sharded_op import ShardedOp
from piper.ir.regions import Array
from piper.ir.sharding import Cut


@dataclass(frozen=True)
class CutRequest:
    """The weights that `shard_tensor` may cut, and those that the user has named."""

    candidates: Collection[str]
    columns: Collection[str] | None
    rows: Collection[str] | None
    """Both are None if the weights are to be found."""

    @property
    def named(self) -> set[str]:
        return {*(self.columns or ()), *(self.rows or ())}

    def without(self, names: Collection[str]) -> "CutRequest":
        """The same, but that it names none of these."""
        if self.columns is None or self.rows is None:
            return self
        return CutRequest(self.candidates, {*self.columns} - {*names}, {*self.rows} - {*names})


def is_matrix(array: Array) -> bool:
    return sum(size > 1 for size in array.shape) > 1


class SearchState:
    """What the earlier attempts have shown. `given` are the cuts of an earlier directive."""

    def __init__(self, given: Mapping[str, Cut]) -> None:
        self.given = given
        self.early: dict[str, Cut] = {}
        """Cut from the start, as they are used before the matmul that says how."""
        self.bounds: dict[str, set[int]] = defaultdict(set)
        """Where the sections of each fused matrix begin."""
        self.failed_axes = Counter[str]()
        """For each matrix: along how many of its outputs' axes a cut has been blocked."""
        self.reasons: dict[str, Blocked] = {}
        """For each weight whose cut was given up: where it was blocked."""
        self.not_by_columns: set[str] = set()
        self.not_by_rows: set[str] = set()
        self.established: set[str] | None = None
        """The weights that are cut without sums in norms, once those are being tried."""
        self.narrow: set[str] = set()
        """The matrices that are meant to stay whole, such as routers' and low-rank adapters'."""
        self.head = ""
        """The last matrix. Its cut may end in any sum or maximum, as in a cross-entropy."""
        self.vocabulary = 0
        """The size of the head's cut axis, or 0. Tables of embeddings of that size are cut too."""
        self.axes: dict[Operation, Axes] = {}
        """The rules that have been worked out, which takes most of an attempt's time."""


class CutAttempt(CutPropagation):
    """One pass over the tape, which cuts each weight as it comes to it."""

    def __init__(
        self,
        tape: Tape,
        rules_by_part: RulesByPart,
        ways: int,
        request: CutRequest,
        state: SearchState,
    ) -> None:
        super().__init__(tape, rules_by_part, ways, {**state.given, **state.early})
        self._request, self._state = request, state
        self.finds = request.columns is None
        """Whether it chooses the weights itself, as the user has named none."""
        self.chosen: dict[str, Cut] = {}
        """The cuts that this attempt has made."""
        self.columns: set[str] = set()
        """The matrices that it has tried to cut by columns."""
        self.used_whole: set[str] = set()
        """The matrices that were still whole after one of their matmuls or lookups."""
        self.last = ""
        """The last matrix to multiply something that depends on the batch."""
        self.narrowing: set[str] = set()
        """The matrices with fewer outputs than inputs."""
        self.in_layers: set[str] = set()
        """The matrices whose matmuls have a tag."""
        self.multiplied: set[str] = set()
        """The matrices that go into a matmul or a loop, as they are or not."""
        self._readers: dict[int, frozenset[str]] = defaultdict(frozenset)
        """For each value: the matrices that multiply it."""
        self._made_of = {
            value: {name} if is_matrix(tape.values[value]) else set[str]()
            for value, name in tape.meta.weight_names.items()
        }
        """For each value that is computed from weights alone: the matrices among those."""
        self._results: dict[int, str] = {}
        """The values that are products with a matrix, each with its name."""
        self._free_axes: dict[str, int] = {}
        """For each matrix that was cut by columns: the number of axes that its outputs have."""

    def has_other_axis(self, name: str) -> bool:
        """Whether a matrix can be cut along another axis, as one of the shape `[3, heads, ...]` can."""
        return self._state.failed_axes[name] + 1 < self._free_axes.get(name, 0)

    def shared_by_heads(self) -> set[str]:
        """The whole matrices whose results go into cut work, each beside a larger one that is cut.

        Such are those of the keys and values in multi-query attention.
        """
        behind: dict[int, set[str]] = defaultdict(set)
        serving = set[str]()
        for step in self.steps:
            names = set[str]().union(*(behind[value] for value in step.inputs))
            if step.outputs[0] in self._results:
                names = {self._results[step.outputs[0]]}
            elif isinstance(step, ShardedOp) and not any(map(self._matrix, step.inputs)):
                serving |= names
            behind.update(dict.fromkeys(step.outputs, names))
        cuts, smaller = self.weight_cuts, set[str]()
        for readers in self._readers.values():
            largest = max((self.sizes[name] for name in readers if name in cuts), default=0)
            smaller |= {name for name in readers if self.sizes[name] < largest}
        return serving & smaller

    def axes(self, operation: Operation) -> Axes | None:
        known = self._state.axes
        if operation not in known and (axes := super().axes(operation)):
            known[operation] = axes
        return known.get(operation)

    def visit(self, operation: Operation) -> None:
        known = [self._made_of.get(value) for value in operation.inputs]
        matrices = set[str]().union(*filter(None, known))
        if None not in known and operation.role != "loop":
            self._made_of.update(dict.fromkeys(operation.outputs, matrices))
        elif matrices and (operation.role == "loop" or self._is_product(operation)):
            self.multiplied |= matrices
        super().visit(operation)
        for value in operation.outputs:
            if value in self._results and value in self.renamed:
                self._results[self.renamed[value]] = self._results[value]

    def _is_product(self, operation: Operation) -> bool:
        axes = self.axes(operation)
        return axes is not None and axes.kind == "product"

    def may_reduce(self, operation: Operation, axes: Axes, weights: frozenset[str]) -> bool:
        state, cut = self._state, [value for value in operation.inputs if value in self.cuts]
        if self.of_weights.issuperset(operation.inputs):  # as in a penalty
            return True
        if axes.kind in ("product", "lookup") and any(map(self._is_weight, cut)):
            return True
        whole = (value for value in operation.inputs if value not in self.cuts)
        if axes.kind == "product" and any(self._matrix(v) or self._made_of.get(v) for v in whole):
            return False  # it would work on a whole copy of that matrix
        if state.established is not None and axes.kind == "plain" and axes.reduces == "sum":
            return True
        return not self.finds or weights <= {state.head, *state.given}

    def _matrix(self, value: int) -> str | None:
        """The name of the matrix that `value` is, or is a view or a cast of."""
        name = self.tape.meta.weight_names.get(self.behind(value)[0])
        return name if name and is_matrix(self.tape.meta.weights[name].array) else None

    def before(self, operation: Operation, axes: Axes) -> None:
        if axes.kind not in ("product", "lookup"):
            return
        is_product = axes.kind == "product"
        # As in a penalty on W @ W.T, which says nothing of how W is used.
        is_of_matrices = self.finds and is_product and all(map(self._matrix, operation.inputs))
        for position, value in enumerate(operation.inputs if is_product else operation.inputs[:1]):
            if name := self._matrix(value):
                if is_product and not is_of_matrices:
                    self._note_product(name, position, operation, axes)
                if self.behind(value)[0] in self.cuts:
                    continue
                allowed = name in self._request.candidates and not is_of_matrices
                wanted = self._wanted(name, position, operation, axes) if allowed else None
                if not wanted or not self.cut_weight(value, wanted, name):
                    self.used_whole.add(name)

    def _note_product(self, name: str, position: int, operation: Operation, axes: Axes) -> None:
        """Notes a matrix that narrows its input. With one that at once widens again, it is an adapter."""
        array = self.tape.values[operation.inputs[position]]
        sizes = zip(axes.inputs[position] or (), array.shape, strict=True)
        inputs = math.prod(size for label, size in sizes if label not in axes.outputs[0])
        self._results[operation.outputs[0]] = name
        if not self.of_weights.issuperset(operation.inputs):
            self.last = name
        if operation.tags.without("PART"):
            self.in_layers.add(name)
        if array.size < inputs**2:
            self.narrowing.add(name)
        for source in (self.behind(value)[0] for value in operation.inputs):
            self._readers[source] |= {name}
            if self._results.get(source) in self.narrowing and array.size > inputs**2:
                first = self._results[source]
                self._state.narrow |= {first, name}
                if self.finds and source in self.cuts and first not in self._state.not_by_columns:
                    raise Blocked(frozenset([first]), "is that of an adapter")

    def _wanted(self, name: str, position: int, operation: Operation, axes: Axes) -> Cut | None:
        """The cut that this use of a matrix asks for, if any."""
        request, state = self._request, self._state
        labels, array = axes.inputs[position] or (), self.tape.values[operation.inputs[position]]
        sizes = {x: n for x, n in zip(labels, array.shape, strict=True) if x is not None and n > 1}
        summed = [label for label in sizes if label not in axes.outputs[0]]
        if axes.kind == "lookup":
            if not summed:
                return None
            is_tied = name == state.head
            is_vocabulary = sizes[summed[0]] == state.vocabulary
            is_vocabulary &= is_tied or name not in state.not_by_rows
            if not (is_vocabulary if self.finds else name in (request.rows or ())):
                return None
            if is_tied:
                self.columns.add(name)
            return Cut(labels.index(summed[0]), (sizes[summed[0]],))
        others = list(zip(operation.inputs, axes.inputs, strict=True))
        del others[position]
        for value, other_labels in others:
            if other_labels and (cut := self.cuts.get(value)):
                by_rows = (
                    name not in state.not_by_rows if self.finds else name in (request.rows or ())
                )
                fits = by_rows and other_labels[cut.axis] in summed
                return Cut(labels.index(other_labels[cut.axis]), cut.sections) if fits else None
        shared = {
            x
            for value, other_labels in others
            if not self._is_weight(value) and not self._is_bias(value)
            for x in other_labels or ()
        }
        free = [label for label in sizes if label not in summed and label not in shared]
        by_columns = (
            name not in state.not_by_columns if self.finds else name in (request.columns or ())
        )
        if not by_columns or len(free) <= state.failed_axes[name]:
            return None
        self.columns.add(name)
        self._free_axes[name], label = len(free), free[state.failed_axes[name]]
        return Cut(labels.index(label), (sizes[label],))

    def _is_weight(self, value: int) -> bool:
        return self.behind(value)[0] in self.tape.meta.weight_names

    def _is_bias(self, value: int) -> bool:
        """Whether it is a vector made of weights alone, as one that is sliced or joined from biases is."""
        return value in self.of_weights and not is_matrix(self.tape.values[value])

    def cut_weight(self, value: int, wanted: Cut, name: str) -> bool:
        """Cuts the weight so that its view `value` is cut as `wanted`."""
        weight, chain = self.behind(value)
        cut: Cut | None = wanted
        for view in reversed(chain):
            cut = cut and self._back_through(view, cut)
        if cut is None:
            return False
        self.chosen[name] = self.cuts[weight] = with_bounds(cut, self._state.bounds[name])
        self.origins[weight] = frozenset([name])
        self.may_gather = False
        for view in chain:
            self.visit(view)
        self.may_gather = True
        return True

    def _back_through(self, view: Operation, cut: Cut) -> Cut | None:
        """The cut of a view's source that gives its result this one, if there is any."""
        axes = self.axes(view)
        if axes is None:
            return None
        source, result = (self.tape.values[each[0]].shape for each in (view.inputs, view.outputs))
        if axes.kind == "reshape":
            return reshaped(cut, result, source)
        label, labels = axes.outputs[0][cut.axis], axes.inputs[0] or ()
        if label is None or label not in labels or source[labels.index(label)] != result[cut.axis]:
            return None
        return Cut(labels.index(label), cut.sections)
