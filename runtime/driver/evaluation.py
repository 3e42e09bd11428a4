"""The forward-only plans that run beside a training plan, one for each function and kind of batch."""

import inspect
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from types import CellType, CodeType
from typing import Any

from piper.costs import Fixed
from piper.errors import BatchError
from piper.evaluation import beside
from piper.frontends.captured import staleness
from piper.frontends.captured.batches import Batch
from piper.frontends.captured.ready_made import ReadyMadeBatch
from piper.frontends.util.arrays import on_host
from piper.graph import ir_of
from piper.plan import Plan, compile, programs_of
from piper.runtime.checkpoint.tensors import fingerprint
from piper.runtime.control.pool import START_UP_SECONDS, WorkerPool
from piper.runtime.control.requests import Request, WorkerInterface
from piper.runtime.driver import consistency
from piper.runtime.driver.step import StepRunner
from piper.runtime.driver.worker_spec import assignment, process_groups

MOST_EVALUATIONS = 8


class EvaluationCache:
    """The runners of the evaluations that were used last, each of which the workers also hold."""

    def __init__(self, training: StepRunner, workers: WorkerPool) -> None:
        self._training, self._workers, self._numbers = training, workers, itertools.count()
        self._runners: OrderedDict[Hashable, StepRunner] = OrderedDict()

    def runner_for(self, given: Any, outputs: Callable[..., Any] | None) -> StepRunner:
        """Returns the runner that evaluates `outputs`, or else the loss, on batches like `given`."""

        def look_up() -> tuple[tuple[Hashable, Batch], bool]:
            if outputs is not None and not callable(outputs):
                raise BatchError(f"outputs is a function of (model, batch), not {outputs!r}.")
            batch = self._training.model.read(given)
            key = _function_key(outputs), batch.tree.names, isinstance(batch, ReadyMadeBatch)
            is_cached = key in self._runners and not staleness.is_stale(self._runners[key].model)
            return (key, batch), is_cached

        (key, batch), is_cached = self._workers.run_and_reduce("evaluate", look_up, min)
        if not is_cached:
            plan = self._workers.run_on_all_ranks("evaluate", lambda: self._compile(batch, outputs))
            self._install(key, plan)
        self._runners.move_to_end(key)
        return self._runners[key]

    def _compile(self, batch: Batch, outputs: Callable[..., Any] | None) -> Plan:
        graph, model = self._training.plan.graph, self._training.model
        if ir_of(graph).strategy.pieces > 1 and not batch.own_rows:
            batch = model.given_example
        # Ranks may have batches of different shapes, by which the order must not go.
        return compile(beside(graph, model.evaluation(batch, outputs)), costs=Fixed(1, 1, 1))

    def _install(self, key: Hashable, plan: Plan) -> None:
        """Sends the workers a plan, which takes the place of the least recently used if need be."""
        workers, number = self._workers, next(self._numbers)
        consistency.check_plans(plan, workers.ranks)
        workers.connect(process_groups(plan))
        self._runners.pop(key, None)
        while len(self._runners) >= MOST_EVALUATIONS:
            self._runners.popitem(last=False)
        keep = {runner.evaluation for runner in self._runners.values()}
        requests: dict[int, Request[None]] = {}
        for program in programs_of(plan):
            add = Request(WorkerInterface.add_evaluation, number, assignment(plan, program), keep)
            requests |= dict.fromkeys(program.devices, add)
        workers.ask_local(requests, START_UP_SECONDS)
        self._runners[key] = StepRunner(plan, workers, number, self._training.place)


def _function_key(function: Callable[..., Any] | None) -> Hashable:
    """Returns a cache key for a function: its code, and the values that it reads.

    A lambda in a loop is a new object each time, but the same function if it reads the same values.
    """
    if not inspect.isfunction(function):
        return function if inspect.ismethod(function) else _ByIdentity(function)
    globals_ = [function.__globals__.get(name) for name in _global_names(function.__code__)]
    cells = list(map(_contents, function.__closure__ or ()))
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return function.__code__, *map(_value_key, (*globals_, *cells, *defaults))


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _global_names(code: CodeType) -> list[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for inner in nested for name in _global_names(inner))]


def _value_key(value: Any) -> Hashable:
    """Returns a cache key for a value: its contents if it is small, and else its identity."""
    if isinstance(value, bool | int | float | str | None):
        return repr(value)
    if isinstance(value, list | tuple | dict) and len(value) <= 64:
        return tuple(map(_value_key, value.items() if isinstance(value, dict) else value))
    if hasattr(value, "__dlpack__") and math.prod(value.shape) <= 2**16:
        with suppress(RuntimeError, TypeError, BufferError):
            return fingerprint(on_host(value))
    return _ByIdentity(value)


class _ByIdentity:
    """A key that is equal for one object, which it keeps alive so that no other gets its id."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other._value is self._value
