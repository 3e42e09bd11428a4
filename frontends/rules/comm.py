"""`Comm`: what a rule communicates with, and where it keeps its state."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from piper.errors import StrategyError
from piper.frontends.rules.recorder import RuleRecorder
from piper.frontends.rules.steps import (
    Deliver,
    RunUntraced,
    SendOperand,
    TakeRank,
    TakeResult,
    TakeState,
)
from piper.frontends.util.arrays import array_of
from piper.ir.mesh import SubAxes, size_of, within, without
from piper.ir.primitives import (
    AllGather,
    AllReduce,
    EvenAllToAll,
    Primitive,
    ReduceScatter,
    Shift,
    Transfer,
)
from piper.ir.regions import Array
from piper.ir.traced_rules import CommCall
from piper.util import printing
from piper.util.arguments import positive

_ORDERED = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64")
_REDUCIBLE = {"sum": (*_ORDERED, "complex64", "complex128"), "max": _ORDERED}
"""The types that both NCCL and gloo can reduce."""


class Comm:
    """The group of devices among which a rule communicates. Piper makes it, and gives it to the rule.

    Each collective or `send` becomes a node, which is ordered, verified, priced and drawn like any
    other. Collectives work along axis 0, and return new tensors. The methods' examples run on
    `piper.synthetic`, whose arrays are vectors of bytes. `piper.implement`, `piper.after_update` and
    `docs/rules.md` have examples on real models.
    """

    def __init__(
        self, recorder: RuleRecorder, name: str, axes: SubAxes, transfer: Transfer | None
    ) -> None:
        self._recorder, self._name, self._axes, self._transfer = recorder, name, axes, transfer

    @property
    def size(self) -> int:
        """The number of devices in the group. It is 1 in a rule for a transfer."""
        return size_of(self._axes)

    @property
    def rank(self) -> torch.Tensor:
        """This device's place in the group, as a 0-d tensor. All devices run the same trace."""
        return self._recorder.make(TakeRank(self._axes), Array((), "int64", 8))

    @property
    def name(self) -> str:
        """The name of the weight or the value. A flat bucket has that of its first weight."""
        self._recorder.tape.reads_name = True
        return self._name

    def within(self, count: int) -> "Comm":
        """The `Comm` of this device and its nearest neighbours in the group.

        Args:
            count: How many devices that has. Of 8 members, `within(4)` makes 0 to 3 a group, and 4 to
                7.

        Example:
            >>> import piper
            >>> def by_nodes(x, comm):
            ...     print(comm, comm.within(4))
            ...     return comm.across(4).all_reduce(comm.within(4).all_reduce(x))
            >>> graph = piper.recipe(dp=8)(piper.synthetic(1, weight_bytes=1024))
            >>> graph = piper.implement(piper.where(KIND="all_reduce"), by_nodes)(graph)
            >>> [(node.kind, node.nbytes) for node in graph.nodes if node.nbytes]
            <Comm of 8 devices> <Comm of 4 devices>
            [('all_reduce', 1024), ('all_reduce', 1024)]
        """
        axes = within(self._axes, positive(count, "The number of neighbours"))
        return Comm(self._recorder, self._name, axes, None)

    def across(self, count: int) -> "Comm":
        """The `Comm` of the devices that have this device's place in each `within(count)`.

        Args:
            count: As for `Comm.within`. Of 8 members, `across(4)` makes 0 and 4 a group, 1 and 5, and
                so on.

        Example:
            >>> import piper
            >>> def in_two_levels(x, comm):
            ...     shard = comm.within(4).reduce_scatter(x)
            ...     return comm.within(4).all_gather(comm.across(4).all_reduce(shard))
            >>> graph = piper.recipe(dp=8)(piper.synthetic(1, weight_bytes=1024))
            >>> graph = piper.implement(piper.where(KIND="all_reduce"), in_two_levels)(graph)
            >>> [(node.kind, node.nbytes) for node in graph.nodes if node.nbytes]
            [('reduce_scatter', 1024), ('all_reduce', 256), ('all_gather', 1024)]
        """
        return Comm(self._recorder, self._name, without(self._axes, self.within(count)._axes), None)

    def all_reduce(self, x: torch.Tensor, op: str = "sum") -> torch.Tensor:
        """The sum, or the maximum, of every member's tensor.

        Args:
            x: This member's term.
            op: "sum" or "max".

        Example:
            >>> import piper
            >>> def normalised(x, comm):
            ...     largest = comm.all_reduce(x.amax(), op="max")
            ...     return comm.all_reduce(x // largest)
            >>> graph = piper.recipe(dp=4)(piper.synthetic(1, weight_bytes=1024))
            >>> graph = piper.implement(piper.where(KIND="all_reduce"), normalised)(graph)
            >>> [(node.kind, node.nbytes) for node in graph.nodes if node.nbytes]
            [('all_reduce', 1), ('all_reduce', 1024)]
        """
        if op not in ("sum", "max"):
            raise StrategyError(f"op is 'sum' or 'max', not {printing.brief(op)}.")
        return self._collective(AllReduce(self._axes, op), _reducible(x, op))

    def reduce_scatter(self, x: torch.Tensor) -> torch.Tensor:
        """This member's share of the sum of every member's tensor.

        Args:
            x: This member's term. Its first axis is divided into `size` equal shares.

        Example:
            >>> import piper
            >>> def in_two_halves(x, comm):
            ...     return comm.all_gather(comm.reduce_scatter(x))
            >>> graph = piper.recipe(dp=4)(piper.synthetic(1, weight_bytes=1024))
            >>> graph = piper.implement(piper.where(KIND="all_reduce"), in_two_halves)(graph)
            >>> [(node.kind, node.nbytes) for node in graph.nodes if node.nbytes]
            [('reduce_scatter', 1024), ('all_gather', 1024)]
        """
        return self._collective(ReduceScatter(self._axes), _reducible(x, "sum"))

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        """Every member's tensor, joined along the first axis in the order of their ranks.

        Args:
            x: This member's tensor.

        Example:
            >>> import piper
            >>> def summed_by_each(x, comm):
            ...     return comm.all_gather(x[None]).sum(0, dtype=x.dtype)
            >>> graph = piper.recipe(dp=4)(piper.synthetic(1, weight_bytes=1024))
            >>> graph = piper.implement(piper.where(KIND="all_reduce"), summed_by_each)(graph)
            >>> [(node.kind, node.nbytes) for node in graph.nodes if node.nbytes]
            [('all_gather', 4096)]
        """
        return self._collective(AllGather(self._axes), x)

    def all_to_all(self, x: torch.Tensor) -> torch.Tensor:
        """Sends one part of a tensor to each member, and joins the parts that arrive.

        Args:
            x: Its first axis is divided into `size` equal parts, of which the i-th goes to member i.

        Example:
            >>> import piper
            >>> def summed_by_owners(x, comm):
            ...     terms = comm.all_to_all(x).view(comm.size, -1)
            ...     return comm.all_gather(terms.sum(0, dtype=x.dtype))
            >>> graph = piper.recipe(dp=4)(piper.synthetic(1, weight_bytes=1024))
            >>> graph = piper.implement(piper.where(KIND="all_reduce"), summed_by_owners)(graph)
            >>> [(node.kind, node.nbytes) for node in graph.nodes if node.nbytes]
            [('all_to_all', 1024), ('all_gather', 1024)]
        """
        return self._collective(EvenAllToAll(self._axes), x)

    def shift(self, x: torch.Tensor, by: int = 1) -> torch.Tensor:
        """Passes a tensor round the group: member i gets that of member (i - by) mod `size`.

        Args:
            x: This member's tensor.
            by: How many places it moves, as a Python integer.

        Example:
            >>> import piper
            >>> def in_a_ring(x, comm):
            ...     total = x
            ...     for _ in range(comm.size - 1):
            ...         total = comm.shift(total) + x
            ...     return total
            >>> graph = piper.recipe(dp=4)(piper.synthetic(1, weight_bytes=1024))
            >>> graph = piper.implement(piper.where(KIND="all_reduce"), in_a_ring)(graph)
            >>> [(node.kind, node.nbytes) for node in graph.nodes if node.nbytes]
            [('shift', 1024), ('shift', 1024), ('shift', 1024)]
        """
        if isinstance(by, torch.Tensor) or not hasattr(by, "__index__"):
            raise StrategyError(f"by is a Python integer, not {type(by).__name__}.")
        places = operator.index(by) % self.size
        return self._collective(Shift(self._axes if places else (), places), x)

    def send(self, x: torch.Tensor) -> torch.Tensor:
        """In a rule for a transfer, sends a tensor, and returns it as the receiver has it.

        Args:
            x: A tensor on the sender.

        Example:
            >>> import piper
            >>> def every_other(x, comm):
            ...     return comm.send(x[::2]).repeat_interleave(2)
            >>> graph = piper.recipe(pp=2, over="LAYER")(piper.synthetic(2, boundary_bytes=1024))
            >>> graph = piper.implement(piper.where(KIND="transfer"), every_other)(graph)
            >>> [(node.kind, node.nbytes) for node in graph.nodes if node.nbytes]
            [('transfer', 512), ('transfer', 512)]
        """
        if self._transfer is None:
            raise StrategyError("comm.send is for a rule in the place of a transfer.")
        return self._call(self._transfer, _tensor(x))

    def state(self, name: str, initial: torch.Tensor) -> torch.Tensor:
        """A tensor that lasts from step to step, for this value on this device. Change it in place.

        Args:
            name: Tells it from the rule's other states.
            initial: The state starts as a copy of this. It may depend on the rule's argument, which is
                then the first that the rule is given; after the update, that is the weight as it was
                before the run's first step.

        Example:
            >>> import torch, piper
            >>> def one_step_late(x, comm):
            ...     earlier = comm.state("earlier", torch.zeros_like(x))
            ...     total = comm.all_reduce(earlier)
            ...     earlier.copy_(x)
            ...     return total
            >>> graph = piper.recipe(dp=4)(piper.synthetic(1, weight_bytes=1024))
            >>> graph = piper.implement(piper.where(KIND="all_reduce"), one_step_late)(graph)
            >>> [(node.kind, node.nbytes) for node in graph.nodes if node.nbytes]
            [('all_reduce', 1024)]
        """
        recorder, tape = self._recorder, self._recorder.tape
        if not isinstance(name, str) or not name:
            raise StrategyError(f"A state's name is a string, not {printing.brief(name)}.")
        array = array_of(_tensor(initial))
        if name not in tape.states:
            delivery = recorder.step(Deliver(), [initial])
            tape.initial[name] = len(tape.steps), delivery
            tape.states[name] = recorder.number(recorder.make(TakeState(name), array))
        state = tape.tensors[tape.states[name]]
        if array_of(state) != array:
            raise StrategyError(
                f"The state {name!r} is {array_of(state)}, and then {array}.\nGive each its own name."
            )
        return state

    def untraced(
        self, function: Callable[[torch.Tensor], Any], x: torch.Tensor, result: Array
    ) -> torch.Tensor:
        """Calls a function that cannot be traced, and returns its result.

        Args:
            function: It is pickled to the workers. It must not communicate, or change `x` in place.
            x: The function's argument.
            result: The shape and type of what the function returns.

        Example:
            >>> import piper
            >>> def without_outliers(x):  # it takes a Python number from the data
            ...     return x.clamp(max=int(x.float().quantile(0.99)))
            >>> def clipped(x, comm):
            ...     like_x = piper.Array(tuple(x.shape), "uint8", 1)
            ...     return comm.all_reduce(comm.untraced(without_outliers, x, like_x))
            >>> graph = piper.recipe(dp=4)(piper.synthetic(1, weight_bytes=1024))
            >>> graph = piper.implement(piper.where(KIND="all_reduce"), clipped)(graph)
            >>> [(node.kind, node.nbytes) for node in graph.nodes if node.nbytes]
            [('all_reduce', 1024)]
        """
        if not callable(function):
            raise StrategyError(f"comm.untraced takes a function, not {printing.brief(function)}.")
        name = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
        if not isinstance(result, Array):
            raise StrategyError(
                f"The result of {name} is declared as {printing.brief(result)}.\n"
                "Give a piper.Array: its shape and type."
            )
        return self._recorder.make(RunUntraced(function, name, result), result, [_tensor(x)])

    def _collective(self, primitive: Primitive, x: torch.Tensor) -> torch.Tensor:
        primitive.describe(array_of(_tensor(x)))  # refuses the same shapes in a group of any size
        if not isinstance(primitive, Transfer) and not primitive.axes:
            return x.clone(memory_format=torch.contiguous_format)
        return self._call(primitive, x)

    def _call(self, primitive: Primitive, x: torch.Tensor) -> torch.Tensor:
        recorder, calls = self._recorder, self._recorder.tape.calls
        recorder.add(SendOperand(len(calls)), [x])
        calls.append(CommCall(primitive, array_of(x)))
        return recorder.make(TakeResult(len(calls) - 1), primitive.describe(array_of(x)))

    def __repr__(self) -> str:
        return f"<Comm of {printing.count(self.size, 'device')}>"


def _tensor(x: object) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        raise StrategyError(f"The methods of comm take a torch tensor, not {printing.brief(x)}.")
    return x


def _reducible(x: torch.Tensor, op: str) -> torch.Tensor:
    if (dtype := array_of(_tensor(x)).dtype) not in _REDUCIBLE[op]:
        raise StrategyError(
            f"No collective takes the {op} of {dtype}.\nCast it to another type, or exchange it with "
            "all_to_all or all_gather and reduce it after that."
        )
    return x
