"""The traces of one model, kept by the shape of the microbatch and by how its work is divided."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cached_property, partial

import torch
from cachetools import LRUCache

from piper.errors import BatchError, CaptureError
from piper.frontends.batch_axis.reductions import NO_POOLING, Pooling
from piper.frontends.captured.size_arrays import SizeArrays
from piper.frontends.captured.specialization import NamedPart, Specialization, TraceOptions
from piper.frontends.dividing.following import keeps_rows_apart
from piper.frontends.partition.division_rules import SupportsDivision
from piper.frontends.protocol import Code, Segment
from piper.frontends.tensor_parallel.attempt import CutRequest
from piper.frontends.tensor_parallel.auto_plan import Choice
from piper.frontends.util.arrays import array_of
from piper.frontends.util.trees import Tree
from piper.ir.sharding import Cuts, WeightCuts

MOST_SPECIALIZATIONS = 32
"""How many shapes of microbatch stay traced, in the driver and in each worker."""
MOST_DIVIDED = 128
"""How many traces are kept under cuts, of all shapes and cuts together. They hold no tape of their own."""
MOST_CHOICES = 16
"""How many of tensor parallelism's choices of weights to cut are kept."""

Arrays = Callable[[], Mapping[str, torch.Tensor]]


class Division:
    """Cuts, with a key that is equal for those that differ only in the directives behind them."""

    def __init__(self, cuts: Cuts) -> None:
        self.cuts = cuts

    @cached_property
    def key(self) -> Hashable:
        return _without_origins(self.cuts)


class Traces:
    """Traces a model for each new shape of microbatch and each new cut, and keeps the most recently used.

    All graphs that come from one capture share it, so a directive that is applied again costs no trace.
    """

    def __init__(
        self,
        parts: Sequence[NamedPart],
        arrays: Arrays,
        has_loss: bool,
        state: tuple[str, ...] | None,
        dtypes: Mapping[str, tuple[str, str]],
    ) -> None:
        """`arrays` gives the model's own. `state` and `dtypes` are training's, for an evaluation."""
        self._parts, self._arrays = parts, arrays
        self._options = TraceOptions(self._code, self._is_rowwise, has_loss, state)
        self.dtypes = dtypes
        """Each of the batch's arrays with its type at capture, and the one that it has in the trace."""
        self._size_arrays = SizeArrays()
        self._codes: dict[tuple[int, str], Code] = {}
        self._undivided: LRUCache[Hashable, Specialization] = LRUCache(MOST_SPECIALIZATIONS)
        self._divided: LRUCache[Hashable, Specialization] = LRUCache(MOST_DIVIDED)
        self._choices: LRUCache[Hashable, Choice] = LRUCache(MOST_CHOICES)

    def of_example(self, data: Tree, split: Sequence[bool]) -> Specialization:
        """The first trace, whose types later batches must have."""
        specialization = self.undivided(data, split)
        self.dtypes = {**_dtypes(data, specialization), **self.dtypes}
        return specialization

    def undivided(
        self, data: Tree, split: Sequence[bool], pooling: Pooling = NO_POOLING
    ) -> Specialization:
        """The trace for a microbatch like `data`. `split` says which of its arrays have rows."""
        key = self._key(data, pooling)
        if key not in self._undivided:
            if pooling != NO_POOLING:
                specialization = self.undivided(data, split).pooled(pooling)
            else:
                specialization = self._trace(data, split)
            key = self._key(data, pooling)  # the trace may have read more of the values
            self._keep(self._undivided, key, specialization)
        return self._undivided[key]

    def divided(
        self, data: Tree, split: Sequence[bool], pooling: Pooling, division: Division
    ) -> Specialization:
        """The same with the regions that one device runs under some cuts."""
        if not division.cuts:
            return self.undivided(data, split, pooling)
        shape = self._key(data, pooling)
        for key in ((shape, division.key), (shape, division)):
            if key in self._divided:
                return self._divided[key]
        reads_arrays = False

        def arrays() -> Mapping[str, torch.Tensor]:
            nonlocal reads_arrays
            reads_arrays = True
            return self._arrays()

        undivided = self.undivided(data, split, pooling)
        specialization = undivided.under(division.cuts, self._parts, arrays)
        # A warning names its directive, and the model's masks may have changed by the next one.
        owner = division if specialization.warnings or reads_arrays else division.key
        self._keep(self._divided, (self._key(data, pooling), owner), specialization)
        return specialization

    def choose_cuts(self, whole: Specialization, before: WeightCuts, request: CutRequest) -> Choice:
        """`before`, with the cuts that `request` adds to the trace `whole`."""
        key = whole.serial, _without_origins(before), _without_origins(request)
        if key not in self._choices:
            rules = [named.sharding_rules for named in self._parts]
            self._choices[key] = whole.choose_cuts(rules.__getitem__, before, request)
        cuts, warnings = self._choices[key]
        return Choice(replace(cuts, origin=before.origin), warnings)

    def trace_parts(
        self, parts: Sequence[NamedPart], data: Tree, split: Sequence[bool]
    ) -> Specialization:
        """A new trace of these parts, which is not kept."""
        trace = partial(Specialization.of, parts, data, split, self._options)
        return self._size_arrays.traced(trace, data)

    def _keep(
        self, kept: LRUCache[Hashable, Specialization], key: Hashable, new: Specialization
    ) -> None:
        if len(kept) == kept.maxsize:  # one is about to be evicted
            self._codes.clear()
        kept[key] = new

    def _key(self, data: Tree, pooling: Pooling) -> Hashable:
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in data.leaves)
        return data.structure, data.containers, shapes, self._size_arrays.key(data), pooling

    def _trace(self, data: Tree, split: Sequence[bool]) -> Specialization:
        """Traces the model.

        It refuses an array of another type than at capture, unless the framework narrows it.
        """
        captured = self.dtypes
        others = {
            name: dtype
            for name, dtype in zip(data.names, map(_dtype, data.leaves), strict=True)
            if name in captured and dtype not in captured[name]
        }
        for name, dtype in others.items():
            if dtype.replace("64", "32") != captured[name][1]:  # which JAX may narrow
                raise _other_dtype(name, dtype, captured[name][0])
        try:
            specialization = self.trace_parts(self._parts, data, split)
        except CaptureError as error:
            if not others:
                raise
            name, dtype = next(iter(others.items()))
            raise _other_dtype(name, dtype, captured[name][0]) from error
        for name, (dtype, traced) in _dtypes(data, specialization).items():
            if name in others and traced != captured[name][1]:
                raise _other_dtype(name, dtype, captured[name][0])
        return specialization

    def _code(self, part: int, segment: Segment) -> Code:
        """Identical layers share one code, and so one trace of their backward pass."""
        code = self._parts[part].part.code(segment)
        return self._codes.setdefault((part, code.key), code)

    def _is_rowwise(self, part: int, segment: Segment) -> bool:
        frontend = self._parts[part].part
        return isinstance(frontend, SupportsDivision) and keeps_rows_apart(segment, frontend)


def _without_origins(said: object) -> Hashable:
    """What directives have said, as a key. Their origins only serve messages, and are left out."""
    if is_dataclass(said):
        kept = (getattr(said, field.name) for field in fields(said) if field.name != "origin")
        return type(said).__name__, *map(_without_origins, kept)
    if isinstance(said, Mapping):
        return tuple((key, _without_origins(each)) for key, each in said.items())
    if isinstance(said, tuple):
        return tuple(map(_without_origins, said))
    return frozenset(said) if isinstance(said, set) else said


def _dtype(leaf: torch.Tensor) -> str:
    return array_of(leaf).dtype


def _dtypes(data: Tree, specialization: Specialization) -> dict[str, tuple[str, str]]:
    """Each of the batch's arrays with its own type, and the one that it has in the trace."""
    return {
        data.names[leaf]: (_dtype(data.leaves[leaf]), specialization.values[value].dtype)
        for value, leaf in reversed(specialization.leaves.items())
    }


def _other_dtype(name: str, dtype: str, captured: str) -> BatchError:
    subject = f"The array {name!r}" if name else "The batch"
    return BatchError(
        f"{subject} is {dtype}, but was {captured} at capture. "
        "Nothing was changed.\nConvert it to that type."
    )
