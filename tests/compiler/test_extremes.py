"""Deep, huge or damaged input works, or gets a `PiperError`."""

import functools
import gzip
import itertools
import json
import operator
from contextlib import suppress

import pytest

import piper
from piper import PiperError, chain, place, recipe, where
from piper.cli import models
from piper.costs import Cluster, Fixed, Measured, Roofline
from piper.costs.measured import LinearFit, Timing
from support.timelines import plan_of, recorded

GRAPH = piper.synthetic(4, 10, 10, 10, 10)
COSTS = Fixed(1, 1, 1)


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), [])


def layers(selector):
    return GRAPH.values("LAYER", selector)


def test_selectors_that_are_built_in_a_loop_work(tmp_path):
    parts = [where(LAYER=i % 3) for i in range(2000)]
    leftwards = functools.reduce(operator.or_, parts)
    rightwards = functools.reduce(lambda whole, part: part | whole, parts)
    mixed = functools.reduce(lambda whole, part: (whole | part) - where(LAYER=1), parts)
    assert layers(leftwards) == layers(rightwards) == (0, 1, 2)
    assert layers(mixed) == (0, 2)
    assert layers(~leftwards) == (3,)
    assert repr(leftwards) == " | ".join(map(repr, parts))
    path = piper.save_strategy(place(leftwards, on=1), tmp_path / "strategy.json")
    assert len(json.loads(path.read_text())) == len(parts)


@pytest.mark.parametrize("grow", [operator.invert, lambda selector: selector | selector])
def test_a_selector_that_is_too_deep_or_too_long_is_refused(grow):
    with pytest.raises(PiperError, match="A selector joins at most"):
        functools.reduce(lambda selector, _: grow(selector), range(200), where())


def test_a_vast_range_selects_what_lies_in_it():
    assert layers(where(LAYER=range(1, 10**30, 2))) == (1, 3)


def test_chains_and_costs_that_are_built_in_a_loop_work():
    strategy = functools.reduce(chain, [place(where(), on=device) for device in range(1100)])
    plan = piper.compile(GRAPH, strategy)
    assert plan.devices == (1099,)
    assert repr(strategy).count("place(") == 1100
    costs = functools.reduce(lambda c, times: c.faster(where(), times), [2, 0.5] * 600 + [2], COSTS)
    assert piper.simulate(plan, costs).step_time == piper.simulate(plan, COSTS).step_time / 2


def timeline(costs=COSTS, graph=GRAPH):
    return piper.simulate(piper.compile(graph, recipe(pp=2, microbatches=4, over="LAYER")), costs)


REFUSED = {
    "an endless tag": lambda: where(LAYER=itertools.count()),
    "a deep tag": lambda: where(LAYER=nested(5000)),
    "endless devices": lambda: place(where(), on=itertools.count()),
    "a vast range of devices": lambda: place(where(), on=range(10**30))(GRAPH),
    "a vast range of stages": lambda: piper.stages(range(1, 10**10))(GRAPH),
    "5,000 digits": lambda: piper.split(10**5000)(GRAPH),
    "a deep directive": lambda: chain(nested(5000)),
    "a chain that doubles": lambda: functools.reduce(lambda c, _: chain(c, c), range(99), recipe()),
    "a number as the layout": lambda: recipe(layout=3),
    "too many bytes": lambda: timeline(graph=piper.synthetic(4, *[2**62] * 4)).peak_memory,
    "too many seconds": lambda: timeline(Fixed(1e308, 1e308, 1e308)),
    "too slow a device": lambda: timeline(Roofline(Cluster.h100(device_speeds={0: 1e-320}))),
    "too long for a trace": lambda: piper.viz.to_perfetto(timeline(Fixed(1e12, 1, 1)), "t.pftrace"),
    "deep timelines": lambda: piper.viz.chart(nested(5000)),
    "endless devices in a chart": lambda: piper.viz.chart(timeline(), devices=itertools.count()),
    "a null in a path": lambda: piper.Timeline.load("a\0b"),
    "too long a path": lambda: piper.Timeline.from_trace("x" * 5000),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_work_is_refused(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PiperError) as refusal:
        REFUSED[case]()
    assert len(str(refusal.value)) < 6000


def test_a_file_that_unpacks_without_end_is_refused(tmp_path):
    (path := tmp_path / "step.json.gz").write_bytes(gzip.compress(b" " * 2**22) * 100)
    with pytest.raises(PiperError, match="unpacks to over"):
        piper.Timeline.load(path)


def test_a_model_file_that_is_not_python_is_refused(tmp_path):
    (path := tmp_path / "model.py").write_text("def graph(:")
    with pytest.raises(PiperError, match=r"model.py cannot be read as Python.*line 1"):
        models.from_file(f"{path}:graph")


def damaged(contents, values):
    """Copies of JSON in which one value is replaced. Of each list, only the first item is."""
    if isinstance(contents, dict):
        for key, item in contents.items():
            yield from (contents | {key: each} for each in (*values, *damaged(item, values)))
    elif isinstance(contents, list) and contents:
        yield from ([each, *contents[1:]] for each in (*values, *damaged(contents[0], values)))


def test_a_timeline_that_loads_can_be_shown(tmp_path):
    whole = recorded(plan_of(piper.synthetic(2, 10, 10, 10), dp=1, microbatches=1))
    path = whole.save(tmp_path / "step.json")
    for contents in damaged(json.loads(path.read_text()), [None, -1, 1, 10**400, "x", []]):
        path.write_text(json.dumps(contents))
        with suppress(PiperError):
            loaded = piper.Timeline.load(path)
            piper.viz.to_perfetto(loaded, tmp_path / "step.pftrace")
            assert repr(loaded) and str(piper.viz.chart(loaded)) and loaded.events


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hardware": {"device": "CPU"}}, "hardware.device is 'CPU', not one of 'cpu', 'cuda'"),
        ({"hosts": [[], [0]]}, "a host with no device"),
        ({"hosts": [[0], [0]]}, "a device twice"),
        ({"dispatch": 10**400}, "dispatch is 1000"),
    ],
)
def test_damaged_costs_are_refused_by_place(tmp_path, change, message):
    hardware = {"device": "cpu", "name": "a CPU", "sms": None, "cores": 2, "threads": 1}
    links, families = {"transfer": LinearFit(*[1.0] * 6)}, {"F": Timing(1.0, 1.0)}
    costs = Measured(hardware, "", {"F": 1.0}, families, (1.0, 1.0), 0.0, 0.0, links, (), 0.0)
    path = costs.save(tmp_path / "costs.json")
    assert Measured.load(path) == costs
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(PiperError, match=f"costs.json is damaged.*{message}"):
        Measured.load(path)
