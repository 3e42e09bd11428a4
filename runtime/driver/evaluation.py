"""The forward-only plans that run beside a training plan, one for each function and kind of batch."""

import inspect
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from types import CodeType
from typing import Any

from piper.costs import Fixed
from piper.errors import BatchError
from piper.evaluation import beside
from piper.frontends.captured import staleness
from piper.frontends.captured.batches import Batch
from piper.frontends.util.arrays import on_host
from piper.graph import ir_of
from piper.plan import Plan, compile, programs_of
from piper.runtime.checkpoint.tensors import fingerprint
from piper.runtime.control.pool import START_UP_SECONDS, Request, WorkerPool
from piper.runtime.driver import consistency
from piper.runtime.driver.step import StepRunner
from piper.runtime.driver.worker_spec import assignment, channels

MOST_EVALUATIONS = 8


class EvaluationCache:
    def __init__(self, training: StepRunner, workers: WorkerPool) -> None:
        self._training, self._workers, self._numbers = training, workers, itertools.count()
        self._passes: OrderedDict[Hashable, StepRunner] = OrderedDict()

    def passes(self, given: Any, outputs: Callable[..., Any] | None) -> StepRunner:
        workers, kept = self._workers, list[Any]()

        def prepare() -> bool:
            if outputs is not None and not callable(outputs):
                raise BatchError(f"outputs is a function of (model, batch), not {outputs!r}.")
            batch = self._training.model.read(given)
            key = _identity(outputs), batch.tree.names
            kept[:] = key, batch
            return key in self._passes and not staleness.is_stale(self._passes[key].model)

        known = all(workers.together("evaluate", prepare))
        key, batch = kept
        if not known:
            workers.together("evaluate", lambda: kept.append(self._plan(batch, outputs)))
            self._install(key, kept[-1])
        self._passes.move_to_end(key)
        return self._passes[key]

    def _plan(self, batch: Batch, outputs: Callable[..., Any] | None) -> Plan:
        graph, model = self._training.plan.graph, self._training.model
        if (pieces := ir_of(graph).strategy.pieces) > 1:
            batch = batch.filled(pieces) if batch.rows else model.example
        # Ranks may have batches of different shapes, by which the order must not go.
        return compile(beside(graph, model.evaluation(batch, outputs)), costs=Fixed(1, 1, 1))

    def _install(self, key: Hashable, plan: Plan) -> None:
        workers, number = self._workers, next(self._numbers)
        consistency.check_plans(plan, workers.ranks)
        workers.connect(channels(plan))
        self._passes.pop(key, None)
        while len(self._passes) >= MOST_EVALUATIONS:
            self._passes.popitem(last=False)
        alive = {each.number for each in self._passes.values()}
        requests: dict[int, Request] = {}
        for program in programs_of(plan):
            given = (number, assignment(plan, program), alive)
            requests |= dict.fromkeys(program.devices, ("add_evaluation", given))
        workers.tell(requests, START_UP_SECONDS)
        self._passes[key] = StepRunner(plan, workers, number)


def _identity(function: Callable[..., Any] | None) -> Hashable:
    """A lambda in a loop is a new object each time, but the same function if it reads the same values."""
    if not inspect.isfunction(function):
        return function if inspect.ismethod(function) else _Same(function)
    named = [function.__globals__.get(name) for name in _names(function.__code__)]
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return function.__code__, *map(_value, (*named, *cells, *defaults))


def _names(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _value(value: Any) -> Hashable:
    if isinstance(value, bool | int | float | str | None):
        return repr(value)
    if isinstance(value, list | tuple | dict) and len(value) <= 64:
        return tuple(map(_value, value.items() if isinstance(value, dict) else value))
    if hasattr(value, "__dlpack__") and math.prod(value.shape) <= 2**16:
        with suppress(RuntimeError, TypeError, BufferError):
            return fingerprint(on_host(value))
    return _Same(value)


class _Same:
    """Equal for one object, which it keeps alive so that no other gets its id."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value
