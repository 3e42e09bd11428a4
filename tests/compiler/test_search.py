"""`search` on captured models: its pick, its limits and its results."""

import itertools
import math
import warnings
import xml.etree.ElementTree as ElementTree
from dataclasses import replace

import pytest
import torch

import piper
from piper import recipe, split
from piper.autotune.profiles import LayerProfiler
from piper.autotune.results import ranking_table
from piper.costs import Cluster, Connection, Fixed, Roofline
from support.planning import decoder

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
    assert all(word in names for word in ("DP2", "TP2", "layers 1+5"))
    assert candidates.ruled_out > 10 * len(candidates)


def test_each_prints_as_python_that_makes_it(uneven, found):
    candidates, costs = found
    for each in candidates[::2]:
        exec(str(each), names := {})
        plan = piper.compile(uneven, names["strategy"], costs, candidates.memory_limit)
        assert piper.simulate(plan, costs).step_time == each.step_time


def test_the_results_show_themselves(found, tmp_path):
    candidates, _ = found
    root = ElementTree.parse(piper.viz.plot(candidates).save(tmp_path / "plot.svg"))
    hints = [each.text for each in root.iter("{http://www.w3.org/2000/svg}title")]
    assert hints[-1].startswith(candidates[0].name) and len(hints) > 1
    assert candidates[0].name in str(candidates) and "strategy = chain(" in candidates._repr_html_()
    assert "<svg" in candidates[0]._repr_html_()
    assert list(piper.viz.to_pandas(candidates).name) == [each.name for each in candidates]


def test_the_table_lists_the_same_degrees_again_only_if_they_save_memory(found):
    candidates, _ = found
    best = candidates[0]
    other_degrees = next(each for each in candidates if not each.name.startswith("PP2"))

    def like_best(name, zero, share):
        point = best._point._replace(zero=zero)
        return replace(best, name=name, _point=point, peak_memory=best.peak_memory * share)

    fitting = [
        best,
        like_best("a variation", 0, 0.5),
        like_best("nearly as large", 1, 0.97),
        like_best("smaller", 2, 0.9),
        replace(other_degrees, name="other degrees", peak_memory=2 * best.peak_memory),
        replace(best, name="my own", _point=None),
    ]
    names = [row[-1] for row in ranking_table(replace(candidates, fitting=fitting))]
    assert names == ["strategy", best.name, "smaller", "other degrees", "my own"]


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
    model, rows = torch.nn.Linear(2, 2), torch.zeros(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    batch = piper.Microbatches([rows, rows])
    ready_made = piper.capture(lambda m, x: m(x).mean(), model, batch, optimizer=optimizer)
    for call, message in [
        (
            lambda: piper.search(uneven, 1, COSTS, 2**25),
            r"None of \d+ strategies fits in 32 MiB.*smallest peak is.*weights offloaded",
        ),
        (lambda: piper.search(uneven, 67, COSTS), "4 rows and 6 layers cannot be divided among 67"),
        (lambda: piper.search(ready_made, 2, COSTS), "captured on piper.Microbatches"),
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


def test_as_a_last_resort_it_takes_each_arrangement_once(uneven, monkeypatch):
    profile, profiled = LayerProfiler.profile, []

    def noted(profiler, arrangement):
        profiled.append(arrangement)
        return profile(profiler, arrangement)

    monkeypatch.setattr(LayerProfiler, "profile", noted)
    with pytest.raises(piper.PiperError, match="fits in 32 MiB"):
        piper.search(uneven, 2, COSTS, 2**25, seconds=1e-9)
    assert len(profiled) == len(set(profiled)) == 4  # the plainest, and three last resorts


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


def with_memory(nbytes):
    return Roofline(replace(COSTS.cluster, device=replace(COSTS.cluster.device, memory=nbytes)))


def test_the_limit_is_the_memory_of_the_device(uneven):
    costs = with_memory(4 * 2**30)
    found = piper.search(uneven, 1, costs)
    assert found.memory_limit == costs.device_memory == 4 * 2**30 >= found[0].peak_memory
    assert "fit in 4 GiB" in repr(found) and "does not fit" not in str(found)
    assert "offloaded" in found[0].name and "on the host" in repr(found[0])
    for limit in (math.inf, 2**40):
        over = piper.search(uneven, 1, costs, limit)
        assert over[0].peak_memory > 4 * 2**30
        assert "does not fit" in str(over) and "does not fit in 4 GiB" in str(over[0])


def test_what_is_offloaded_has_to_fit_the_host(uneven):
    roomy = with_memory(4 * 2**30)
    needed = piper.search(uneven, 1, roomy)[0].timeline.peak_host_memory
    tight = Roofline(replace(roomy.cluster, host_memory=8 * 2**20))
    assert needed > tight.host_memory == 2**20
    with pytest.raises(piper.PiperError, match="fits in 4 GiB"):
        piper.search(uneven, 1, tight)
    timeline = piper.simulate(piper.compile(uneven, recipe(offload="weights")), tight)
    assert "does not fit in a device's 1 MiB of host memory" in repr(timeline)
    assert "it offloads up to" in timeline._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_with_no_time_it_still_finds_what_fits(framework):
    graph = decoder(framework)
    frugal = recipe(dp=2, zero=3, microbatches=4, recompute=True)
    limit = max(piper.simulate(piper.compile(graph, frugal), COSTS).peak_memory.values())
    found = piper.search(graph, 2, COSTS, limit, seconds=1e-9)
    assert found[0].peak_memory <= limit and not found.finished
    assert str(found).splitlines()[1].split()[:5] == ["step", "tokens/s", "MFU", "peak", "left"]


@pytest.mark.slow
def test_with_no_time_it_finds_the_one_cut_that_fits():
    graph = decoder("torch", rows=1, sequence=2**16, layers=2)
    frugal = recipe(cp=8, recompute=True, offload=["activations", "weights"])
    limit = max(piper.simulate(piper.compile(graph, frugal), COSTS).peak_memory.values())
    assert piper.search(graph, 8, COSTS, limit, seconds=1e-9)[0].peak_memory <= limit


class Normalised(torch.optim.SGD):
    """It needs all gradients at once, and so cannot be divided."""

    @torch.no_grad()
    def step(self):
        weights = self.param_groups[0]["params"]
        norm = sum(weight.grad.square().sum() for weight in weights).sqrt()
        for weight in weights:
            weight -= weight.grad / norm


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["optimizer", "across rows", "no layers"])
def test_models_that_take_only_some_strategies(kind):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2)))
    optimizer = (Normalised if kind == "optimizer" else torch.optim.SGD)(model.parameters())
    options = {} if kind == "no layers" else {"tags": {"LAYER": "*"}}
    options |= {"across_rows": "batch"} if kind == "across rows" else {}

    def loss(model, x):
        y = model(x)
        return (y @ y.T).logsumexp(1).mean() if kind == "across rows" else y.square().mean()

    graph = piper.capture(loss, model, torch.ones(4, 8), optimizer=optimizer, **options)
    found = piper.search(graph, 2, COSTS, seconds=600)
    by_hand = piper.simulate(piper.compile(graph, recipe(dp=2), COSTS), COSTS)
    assert found.finished and found[0].step_time <= 1.02 * by_hand.step_time
    assert any("ZeRO" in name for name, _ in found.refused) == (kind == "optimizer")


def every_recipe(devices, rows):
    """Written without the search's own space."""
    names = [
        "pp",
        "dp",
        "tp",
        "cp",
        "sequence_parallel",
        "microbatches",
        "schedule",
        "zero",
        "recompute",
    ]
    degrees, schedules = [1, devices], [n for n in piper.schedules.NAMES if n != "layer_major"]
    choices = [degrees] * 4 + [[False, True], [1, 2, 4], schedules, range(4), [False, True]]
    for values in itertools.product(*choices):
        pp, dp, tp, cp, sequence_parallel, microbatches, schedule, zero, _ = values
        is_distinct = (pp > 1 or schedule == "one_f_one_b") and (dp > 1 or not zero)
        if pp * dp * tp * cp == devices and dp * microbatches <= rows and is_distinct:
            if tp > 1 or not sequence_parallel:
                yield recipe(over="LAYER", **dict(zip(names, values, strict=True)))


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("bandwidth", [3e11, 2e9])
def test_its_pick_is_within_two_percent_of_the_best_by_exhaustion(framework, bandwidth):
    graph = decoder(framework, rows=4)
    costs = Roofline(Cluster.a100(within=Connection(bandwidth, 1e-6)))
    everything = piper.search(graph, costs=costs, strategies=every_recipe(2, 4), seconds=1e4)
    peaks = sorted(each.peak_memory for each in everything)
    assert len(peaks) > 70
    for limit in (peaks[-1], peaks[len(peaks) // 3], peaks[5], peaks[0]):
        best = next(each for each in everything if each.peak_memory <= limit)
        found = piper.search(graph, 2, costs, limit, seconds=1e4)
        assert found.finished and found[0].step_time <= 1.02 * best.step_time, (found[0], best)


@pytest.mark.slow
def test_one_long_sequence_is_shared_among_the_devices():
    graph = decoder("torch", rows=1, sequence=2**15, heads=1)
    found = piper.search(graph, 4, COSTS)
    assert found[0].name.startswith("CP4, ring")


@pytest.mark.slow
def test_only_the_warnings_of_the_pick_are_given(uneven):
    def noisy(text, count):
        def strategy(graph):
            warnings.warn(text, stacklevel=1)
            return recipe(dp=count)(graph)

        return strategy

    with pytest.warns(UserWarning) as said:
        piper.search(uneven, costs=COSTS, strategies=[noisy("slow", 1), noisy("fast", 4)])
    assert [str(each.message) for each in said] == ["fast"]
