"""A prediction that is over its devices' memory says so wherever it is shown."""

import pickle
from dataclasses import replace

import pytest

import piper
from piper.viz.labelled import headline
from support.perfetto import read
from support.timelines import recorded

MIB = 2**20
GRAPH = piper.synthetic(4, MIB, MIB // 2, 1024, weight_bytes=MIB)
PLAN = piper.compile(GRAPH, piper.recipe(pp=2, microbatches=4, over="LAYER"))


def costs_with(memory):
    cluster = piper.costs.Cluster.h100()
    smaller = replace(cluster, device=replace(cluster.device, memory=memory))
    return piper.costs.Roofline(smaller)


def on_devices_of(memory):
    return piper.simulate(PLAN, costs_with(memory))


def views(timeline, folder):
    chart = piper.viz.chart(timeline)
    trace = read(piper.viz.to_perfetto(timeline, folder / "a.pftrace").read_bytes())
    texts = [
        repr(timeline),
        str(timeline),
        headline(timeline),
        timeline.findings.overview,
        str(chart),
    ]
    drawn = chart.save(folder / "a.svg").read_text()
    return [*texts, drawn, timeline._repr_html_(), trace.of("step")[0].name]


def test_the_memory_left_is_that_of_the_fullest_device(tmp_path):
    peaks = on_devices_of(MIB).peak_memory
    assert peaks[0] > peaks[1]
    roomy = on_devices_of(peaks[0] + MIB)
    assert roomy.memory_left == MIB and headline(roomy).endswith(", 1 MiB left")
    just = on_devices_of(peaks[0])
    assert just.memory_left == 0 and not any("not fit" in text for text in views(just, tmp_path))
    assert on_devices_of(peaks[0] - 1).memory_left == -1


def test_costs_that_name_no_device_leave_it_unknown():
    timeline = piper.simulate(PLAN, piper.costs.Fixed(1, 1, 1))
    assert timeline.memory_left is None and timeline.tokens_per_second is None


@pytest.mark.parametrize("way", ["as it is", "saved", "pickled", "replayed"])
def test_every_view_says_that_it_does_not_fit(way, tmp_path):
    timeline = original = on_devices_of(2 * MIB)
    if way == "saved":
        timeline = piper.Timeline.load(original.save(tmp_path / "a.json"))
    elif way == "pickled":
        timeline = pickle.loads(pickle.dumps(original))
    elif way == "replayed":
        timeline = piper.simulate(PLAN, piper.costs.Replay(original))
    assert timeline.memory_left == 2 * MIB - original.peak_memory[0] < 0
    assert all("does not fit in 2 MiB" in text for text in views(timeline, tmp_path))
    assert "device 0 needs" in timeline.findings.overview


def test_a_comparison_says_so_too():
    comparison = piper.compare(on_devices_of(2 * MIB), recorded(PLAN))
    assert all("does not fit in 2 MiB" in show(comparison) for show in (repr, str))


def test_the_chart_marks_the_memory_that_is_exceeded(tmp_path):
    over, within = (piper.viz.chart(on_devices_of(size), width=300) for size in (2 * MIB, 2**30))
    assert "a device has 2 MiB" in over.save(tmp_path / "a.svg").read_text()
    assert "a device has" not in within.save(tmp_path / "a.svg").read_text()


def test_a_search_under_a_higher_limit_says_so_in_its_plot(tmp_path):
    strategies = [piper.recipe(pp=2, microbatches=n, over="LAYER") for n in (2, 4)]
    found = piper.search(GRAPH, None, costs_with(2 * MIB), 2**30, strategies=strategies)
    drawn = piper.viz.plot(found).save(tmp_path / "a.svg").read_text()
    assert drawn.count("which does not fit in 2 MiB") == 3  # the title, and each point
