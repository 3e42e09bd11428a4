"""The views of plans, and of what helps to choose one: the costs of layers and a search's results."""

from piper.autotune.results import Candidate, Candidates, ranking_table
from piper.plan import Plan, costs_of, programs_of
from piper.timelines.layer_costs import LayerCosts, layer_table
from piper.timelines.simulator import simulate
from piper.util import printing
from piper.viz.charts.schedule_chart import chart
from piper.viz.notebook.charts import chart_picture, plot_view
from piper.viz.notebook.markup import folded, listing, rest, table, title
from piper.viz.notebook.timelines import timeline_view
from piper.viz.plots import plot

_MOST_PROGRAMS = 16


def plan_view(plan: Plan) -> str:
    name = type(costs_of(plan)).__name__.strip("_").lower()
    expected = chart({f"by {name} costs": simulate(plan, costs_of(plan))})
    programs = [
        folded(
            f"{printing.count(len(program.instructions), 'instruction')} "
            f"of {printing.device_group(program.devices)}",
            listing(map(str, program.instructions)),
        )
        for program in programs_of(plan)[:_MOST_PROGRAMS]
    ]
    left_out = rest(len(programs_of(plan)) - _MOST_PROGRAMS, "program")
    return title(plan) + chart_picture(expected) + "".join(programs) + left_out


def layer_costs_view(costs: LayerCosts) -> str:
    return title(costs) + table(layer_table(costs))


def candidate_view(candidate: Candidate) -> str:
    return listing(str(candidate).split("\n")) + timeline_view(candidate.timeline)


def candidates_view(candidates: Candidates) -> str:
    refusals = [["strategy", "why"], *([name, why] for name, why in candidates.refused)]
    refused = folded("Refused", table(refusals)) if candidates.refused else ""
    winner = folded("The fastest, as Python", listing(str(candidates[0]).split("\n")))
    return (
        title(candidates)
        + plot_view(plot(candidates))
        + table(ranking_table(candidates))
        + winner
        + refused
    )
