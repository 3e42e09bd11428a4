"""Compilation: a strategy and a graph become one verified program per device."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from piper.costs.base import Costs, check_costs, platform_of, pricing_of
from piper.costs.estimated import Estimated
from piper.costs.symmetry import Sites
from piper.directives.base import Directive, chain
from piper.errors import PiperError
from piper.graph import Graph, ir_of
from piper.ir.instructions import Program
from piper.ir.nodes import Node
from piper.lowering.codegen import generate
from piper.lowering.interleaving import Turns
from piper.lowering.launch_order import order_launches
from piper.lowering.list_scheduler import total_order
from piper.lowering.offloading import delay_reloads
from piper.lowering.prefetch import delay_gathers
from piper.lowering.validate import check_placement
from piper.simulation.memory_limit import check_fit
from piper.util import printing
from piper.util.arguments import check_number, positive
from piper.util.display import Displayed
from piper.util.limits import bulk
from piper.util.progress import announced
from piper.util.source_info import warn
from piper.verifier import verify


@dataclass(frozen=True, repr=False, eq=False)
class Plan(Displayed):
    """The instructions of every device for one step, verified not to deadlock or race.

    `piper.compile` makes one, for `piper.simulate` or `piper.launch`. `print(plan)` lists the
    instructions, and `docs/plans.md` is the key to that list.

    Attributes:
        graph: The final `Graph`, with the strategy applied.
    """

    graph: Graph
    _programs: tuple[Program, ...]
    _costs: Costs = field(default_factory=Estimated)
    """The costs that guided its order."""

    @property
    def devices(self) -> tuple[int, ...]:
        """The numbers of the devices that the plan uses, in ascending order."""
        return tuple(sorted(device for program in self._programs for device in program.devices))

    def at_step(self, number: int) -> "Plan":
        """The plan of one step, without the rules of `piper.after_update` that are not due in it.

        A plan itself has all those rules. Simulate this to predict the steps in between.

        Args:
            number: The step, counted from 1.

        Example:
            >>> import piper
            >>> from piper import where
            >>> def averaged(weight, comm):
            ...     return comm.all_reduce(weight) // comm.size
            >>> strategy = piper.chain(
            ...     piper.place(where(), on=[0, 1]),
            ...     piper.replicate(where(), islands=2),
            ...     piper.after_update(where(), averaged, every=8),
            ... )
            >>> plan = piper.compile(piper.synthetic(1, weight_bytes=1024), strategy)
            >>> for number in (7, 8):
            ...     print([node.activity for node in plan.at_step(number).graph.nodes])
            ['F', 'B', 'update']
            ['F', 'B', 'update', 'rule', 'all_reduce', 'rule']
        """
        number, ir = positive(number, "A step's number"), ir_of(self.graph)
        omitted = frozenset(id for id, every in ir.dag.periods.items() if number % every)
        if not omitted:
            return self
        if omitted not in self._by_omitted:
            graph = Graph(replace(ir, omitted=ir.omitted | omitted))
            programs = tuple(program.without(omitted) for program in self._programs)
            self._by_omitted[omitted] = Plan(graph, programs, self._costs)
        return self._by_omitted[omitted]

    @cached_property
    def _by_omitted(self) -> dict[frozenset[str], "Plan"]:
        return {}

    def __repr__(self) -> str:
        nodes = printing.count(len(self.graph.nodes), "node")
        return f"<Plan: {nodes} on {printing.devices(self.devices)}>"

    def __str__(self) -> str:
        return "\n\n".join(map(str, self._programs))


def programs_of(plan: Plan) -> tuple[Program, ...]:
    """The program of each cohort. Like `costs_of`, it is for Piper's own layers, and not public."""
    return plan._programs


def costs_of(plan: Plan) -> Costs:
    """The costs that guided the plan's order."""
    return plan._costs


def check_plan(plan: object) -> Plan:
    if not isinstance(plan, Plan):
        raise PiperError(
            f"Expected a Plan, not {type(plan).__name__}.\nMake one with compile(graph, strategy)."
        )
    return plan


@bulk
@announced("compiling")
def compile(
    graph: Graph,
    strategy: Directive | None = None,
    costs: Costs | None = None,
    memory_limit: float | None = None,
) -> Plan:
    """Applies a strategy to a graph, and lowers the result to a verified `Plan`.

    It starts no worker and needs no GPU. A strategy that makes no plan raises a `StrategyError`, which
    names the directive and your line.

    Args:
        graph: From `piper.capture` or `piper.synthetic`.
        strategy: A directive, such as a `piper.recipe` or a `piper.chain`. Without one, the graph is
            compiled as it stands.
        costs: A cost model, which guides the order that the directives left open. By default costs are
            estimated from the traced operations.
        memory_limit: The bytes that each device has. A plan that is predicted to need more is refused.

    Example:
        >>> import piper
        >>> strategy = piper.recipe(pp=2, dp=2, microbatches=4, over="LAYER")
        >>> piper.compile(piper.synthetic(4), strategy).devices
        (0, 1, 2, 3)
    """
    costs = check_costs(Estimated() if costs is None else costs)
    if memory_limit is not None:
        check_number("memory_limit, the bytes that each device has,", memory_limit)
    graph = (chain() if strategy is None else chain(strategy))(graph)
    ir = ir_of(graph)
    check_placement(ir)
    platform, price = platform_of(costs), pricing_of(costs, graph)
    dag, sites = ir.dag, Sites(graph, platform.topology)
    for warning in dict.fromkeys(dag.warnings):
        warn(warning)

    def seconds(node: Node) -> float:
        """One order serves all replicas, so it is chosen for the slowest."""
        return max([price(node, site).seconds for site in sites.of(node)])

    order = total_order(dag, Turns(dag, ir.trace.uncut, seconds), seconds)
    programs = generate(dag, delay_gathers(dag, delay_reloads(dag, order)))
    if not platform.host_computes:  # gloo has no launch order
        programs = order_launches(graph, programs, sites, platform, price)
    verify(programs)
    if memory_limit is not None:
        check_fit(graph, programs, platform.target, memory_limit)
    return Plan(graph, programs, costs)
