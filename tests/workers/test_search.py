"""`search` and `auto` on captured models, and that what they find trains rightly."""

import itertools
import xml.etree.ElementTree as ElementTree

import pytest
import torch

import piper
from piper import chain, place, recipe, split, where
from piper.autotune.space import balanced_sizes
from piper.costs import Cluster, Fixed, Roofline

COSTS = Roofline(Cluster.a100())


@pytest.fixture(scope="module")
def uneven():
    """Its first layer takes as long as the other five."""
    with torch.device("meta"):
        widths = [20480, *[4096] * 5]
        layers = [
            torch.nn.Sequential(torch.nn.Linear(4096, w), torch.nn.Linear(w, 4096)) for w in widths
        ]
        model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batch = torch.zeros(4, 512, 4096)
    return piper.capture(
        lambda m, x: m(x).mean(), model, batch, optimizer=optimizer, tags={"LAYER": "*"}
    )


@pytest.fixture(scope="module")
def found(uneven):
    slow = Cluster.a100(devices_per_node=1, between=piper.costs.Connection(1e9, 1e-5))
    costs = Roofline(slow)
    return piper.search(uneven, 2, costs, 4.4 * 2**30, seconds=600), costs


def test_it_cuts_uneven_layers_where_they_balance(uneven, found):
    candidates, costs = found
    best = candidates[0]
    even = piper.simulate(
        piper.compile(uneven, recipe(2, microbatches=4, over="LAYER"), costs), costs
    )
    assert candidates.finished and best.name.startswith("PP2, 4 microbatches")
    assert best.step_time < even.step_time / 1.15
    times = [each.step_time for each in candidates]
    assert times == pytest.approx(sorted(times), rel=1e-5)
    assert (
        max(c.peak_memory for c in candidates) <= 4.4 * 2**30 < candidates.too_large[0].peak_memory
    )
    names = " ".join(each.name for each in (*candidates, *candidates.too_large))
    assert all(word in names for word in ("DP2", "TP2", "layers 1+5", "dualpipe_v", "recomputed"))
    assert any("too small to split" in why for _, why in candidates.refused)


def test_each_prints_as_python_that_makes_it(uneven, found):
    candidates, costs = found
    for each in candidates[::5]:
        exec(str(each), names := {})
        plan = piper.compile(uneven, names["strategy"], costs, candidates.memory_limit)
        assert piper.simulate(plan, costs).step_time == each.step_time


def test_the_results_show_themselves(found, tmp_path):
    candidates, _ = found
    root = ElementTree.parse(piper.viz.plot(candidates).save(tmp_path / "plot.svg"))
    hints = [each.text for each in root.iter("{http://www.w3.org/2000/svg}title")]
    assert hints[-1].startswith(candidates[0].name) and len(hints) > 5
    assert candidates[0].name in str(candidates) and "strategy = chain(" in candidates._repr_html_()
    assert "<svg" in candidates[0]._repr_html_()
    assert list(piper.viz.to_pandas(candidates).name) == [each.name for each in candidates]


def test_a_family_of_ones_own_and_a_budget():
    family = [recipe(4, microbatches=8, over="LAYER", schedule=s) for s in ("gpipe", "zero_bubble")]
    graph, costs = piper.synthetic(4), Fixed(1, 1, 1)
    found = piper.search(graph, costs=costs, strategies=[recipe(9, over="LAYER"), *family])
    assert [each.step_time for each in found] == [27, 33] and found[0].strategy is family[1]
    assert found.refused[0][0] == "strategies[0]"
    assert not piper.search(
        graph, costs=costs, strategies=itertools.cycle(family), seconds=0.1
    ).finished


def test_refusals(uneven):
    for call, message in [
        (
            lambda: piper.search(uneven, 1, COSTS, 2**30),
            r"None of \d+ strategies fits.*smallest peak is",
        ),
        (lambda: piper.search(uneven, costs=COSTS), "nothing to try"),
        (lambda: piper.search(uneven, 2), "Expected costs"),
        (lambda: piper.search(uneven, [0, 1], COSTS), "the number of them"),
        (lambda: piper.search(uneven, 2, Fixed(1, 1, 1)), "would always win"),
        (lambda: piper.search(piper.synthetic(2), 2, COSTS), "would always win"),
        (lambda: piper.search(split(2)(uneven), 2, COSTS), "already placed or split"),
        (lambda: piper.search(uneven, 2, COSTS, over="BLOCK"), "No node has the tag BLOCK"),
        (lambda: piper.search(uneven, 2, COSTS, seconds=0), "seconds is 0"),
        (lambda: piper.search(uneven, costs=COSTS, strategies=[3]), "A directive is"),
        (lambda: piper.search(uneven, costs=COSTS, strategies=[split(9)]), "No strategy compiled"),
    ]:
        with pytest.raises(piper.PiperError, match=message):
            call()


def test_it_goes_by_a_cost_model_of_ones_own(uneven):
    class SlowCollectives(Roofline):
        def pricing(self, graph):
            usual = super().pricing(graph)

            def price(node, devices):
                is_collective = node.communicates and node.kind != "transfer"
                return piper.costs.Cost(100) if is_collective else usual(node, devices)

            return price

    candidates = piper.search(uneven, 2, SlowCollectives(Cluster.a100()), seconds=600)
    assert candidates[0].name.startswith("PP2") and candidates[-1].step_time > 100


def test_balanced_stages():
    assert (
        balanced_sizes([5, 1, 1, 1, 1, 1], 2) == (1, 5)
        and balanced_sizes([1, 1, 1, 1, 1, 4], 3)[-1] == 1
    )
    assert balanced_sizes([0] * 4, 4) == (1,) * 4


def test_what_auto_orders_trains_rightly(pool, twin):
    schedule = piper.schedules.auto(COSTS)
    twin.matches(pool, recipe(2, 2, zero=3, microbatches=3, over="LAYER", schedule=schedule))


def test_what_search_picks_trains_rightly(pool, twin):
    graph = twin.plan(chain()).graph
    found = piper.search(graph, 2, COSTS, seconds=3)
    assert len(found) > 1 and found[0].timeline.devices == (0, 1)
    twin.matches(pool, found[0].strategy)


def test_auto_orders_two_towers(pool):
    class Towers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.towers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))
            self.head = torch.nn.Linear(4, 1)

    def loss(model, x):
        return model.head(model.towers[0](x) * model.towers[1](x)).square().mean()

    model, batch, costs = Towers().double(), torch.randn(8, 4).double(), Fixed(1, 1, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    graph = piper.capture(loss, model, batch, optimizer=optimizer, tags={"TOWER": "towers.*"})
    placing = [place(where(), on=2), *(place(where(TOWER=n), on=n) for n in range(2))]
    plan = piper.compile(graph, chain(*placing, split(4), piper.schedules.auto(costs)), costs)
    assert piper.simulate(plan, costs).step_time == 12 and pool.check(plan, batch).ok
