"""Schedule charts: what they show, that it is legible, and the options that change it."""

import base64
import io
import re
import sys
import xml.etree.ElementTree as ElementTree
from dataclasses import replace
from functools import cache
from itertools import combinations
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from fontTools.ttLib import TTFont
from matplotlib import image
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import TextPath

import piper
from piper.costs import Cluster, Cost, Costs, Fixed, Roofline
from piper.ir.instructions import Lane
from piper.ir.nodes import Node
from piper.ir.tags import Tags
from piper.timelines.data import Provenance, TimelineData
from piper.timelines.timeline import Timeline, data_of
from piper.timelines.tracks import Span
from piper.viz import chart, palette
from piper.viz.charts.schedule_chart import drawing_of
from support.timelines import SIZES, plan_of, recorded, with_untagged_ends

SVG = "{http://www.w3.org/2000/svg}"
MIB = 2**20
SERIF = "STIXGeneral"  # it comes with matplotlib, and so no browser knows it


class SlowLinks(Costs):
    """A layer's pass takes a second, and any communication takes `seconds`."""

    def __init__(self, seconds):
        self.seconds = seconds

    def pricing(self, graph):
        computing = {"compute": 1, "update": 0}
        return lambda node, devices: Cost(computing.get(node.kind, self.seconds))


def simulated(costs=SlowLinks(0.3), layers=8, **options):  # noqa: B008
    return piper.simulate(plan_of(piper.synthetic(layers, **SIZES), **options), costs)


def on_devices_of(memory):
    cluster = Cluster.h100()
    return simulated(Roofline(replace(cluster, device=replace(cluster.device, memory=memory))))


def traced(*events):
    """A foreign trace of one device, from each event's name, kind, stream, start and end."""
    spans = []
    for position, (name, kind, stream, start, end) in enumerate(events):
        tags = Tags(PASS="F", KIND=kind) if kind == "compute" else Tags(KIND=kind)
        node = Node(str(position), tags, ((0,),), stream, label=name, source="model.py:7")
        spans.append(Span(node, Lane(stream), start, end))
    return Timeline(TimelineData("trace", [([0], [0], spans)], Provenance(foreign=True)))


PIPELINE = simulated(schedule="one_f_one_b")
ZERO_3 = simulated(pp=1, microbatches=1, zero=3, layers=32)
TWO_STREAMS = traced(
    ("gemm", "compute", "stream 7", 0, 6),
    ("norm", "compute", "stream 9", 2, 4),
    ("softmax", "compute", "stream 9", 5, 8),
    ("ncclAllReduce", "all_reduce", "stream 20", 7, 10),
)


@cache
def crowded():
    return {
        "A title that is much too long for one line of a column, with DualPipeV": simulated(
            pp=4, microbatches=12, schedule="dualpipe_v", zero=1
        ),
        "W" * 70: simulated(pp=4, dp=16, microbatches=24),
    }


@pytest.fixture
def drawn(tmp_path):
    def draw(timelines, **options):
        return ElementTree.parse(chart(timelines, **options).save(tmp_path / "a.svg")).getroot()

    return draw


def texts(root):
    return [each.text for each in root.iter(SVG + "text")]


def labels(root):
    return [each.text for each in root.iter(SVG + "text") if each.get("data-room")]


def boxes(root, colour):
    """The x, y, width and height of the opaque boxes of one colour that stand for nodes."""
    return [
        [float(each.get(name)) for name in ("x", "y", "width", "height")]
        for each in root.iter(SVG + "rect")
        if each.get("fill") == colour and len(each)
    ]


def zoomable(timelines, **options):
    return ElementTree.fromstring(drawing_of(chart(timelines, **options)).svg(standalone=False))


def test_cells_take_any_tag_or_several_as_their_label(drawn):
    assert labels(drawn(PIPELINE, devices=[0])) == list("01021323")
    assert labels(drawn(PIPELINE, devices=[2], label="LAYER"))[:8] == list("45677654")
    both = drawn(PIPELINE, devices=[2], label=["MB", "LAYER"], width=2000)
    assert labels(both)[7:9] == ["0/4", "1/4"] and "labels: microbatch/LAYER" in texts(both)
    assert not labels(drawn(PIPELINE, label=False))
    assert "F4░" in chart(PIPELINE, label="LAYER")._text(400)


def test_with_one_microbatch_the_cells_name_their_layers(drawn):
    layers = list(map(str, range(32)))
    wide = drawn(ZERO_3, width=2000, devices=[0])
    assert labels(wide) == layers + layers[::-1] and "labels: LAYER" in texts(wide)
    assert "labels: LAYER" in chart(ZERO_3)._text(400)
    assert "F0..7░" in chart(ZERO_3)._text(80)
    narrow = labels(drawn(ZERO_3, width=240, devices=[0]))
    ends = [int(number) for label in narrow for number in label.split("..")]
    assert ends[0] == ends[-1] == 0 and max(ends) == 31 and len(set(narrow)) == len(narrow) > 3


def test_a_pass_that_stalls_has_its_label_once(drawn):
    timeline = simulated(SlowLinks(3), pp=1, microbatches=2, zero=3)
    assert timeline.communication["all_gather"].exposed > timeline.step_time / 4
    assert labels(drawn(timeline, devices=[0])) == list("0101")
    assert re.findall(r"[FB]\d", chart(timeline, devices=[0])._text(200)) == [
        "F0",
        "F1",
        "B0",
        "B1",
    ]


@pytest.mark.parametrize("width", [240, 960])
@pytest.mark.parametrize("layers", [4, 300])
def test_a_rows_area_is_divided_as_its_time_is(width, layers, tmp_path):
    """Whether or not there is room to draw each stall, the picture agrees with the figures."""
    timeline = simulated(SlowLinks(3), layers, pp=1, microbatches=1, zero=3)
    for row in data_of(timeline).rows:  # so that it also idles
        row.end = np.where(row.kinds == "compute", (row.start + row.end) / 2, row.end)
    colors = dict.fromkeys(["F", "B"], "#ff0000") | {"idle": "#0000ff"}
    colors |= dict.fromkeys(timeline.communication, "#00ff00")
    options = {"memory": False, "legend": False, "label": False, "communication": False}
    path = chart(timeline, width=width, colors=colors, **options).save(tmp_path / "a.png")
    pixels = image.imread(path)[..., :3]
    red, green, blue = (pixels - pixels.min(axis=2, keepdims=True)).sum(axis=(0, 1))
    exposed = data_of(timeline).overlap(set(timeline.communication)).exposed
    assert exposed > timeline.step_time / 4
    assert red / (red + green + blue) == pytest.approx(1 - timeline.bubble, abs=0.02)
    assert green / (red + green + blue) == pytest.approx(exposed / timeline.step_time, abs=0.02)


def test_communication_is_in_its_strip_and_where_exposed_also_in_the_row(drawn):
    root = drawn(TWO_STREAMS)
    left, top, six_seconds, height = boxes(root, palette.ACTIVITIES["F"])[0]
    second = six_seconds / 6
    exposed, strip = boxes(root, palette.ACTIVITIES["all_reduce"])
    assert exposed == pytest.approx([left + 8 * second, top, 2 * second, height], abs=0.01)
    assert strip[::2] == pytest.approx([left + 7 * second, 3 * second], abs=0.01)
    assert strip[1] >= top + height
    assert labels(root) == ["gemm", "softmax"]
    assert (
        len(boxes(drawn(TWO_STREAMS, communication=False), palette.ACTIVITIES["all_reduce"])) == 1
    )
    assert "stream 20" in texts(drawn(TWO_STREAMS, communication="stream"))


def test_each_kind_has_a_strip_of_its_own(drawn):
    root = drawn(simulated(zero=3), devices=[0], width=4000)
    kinds = "transfer", "all_gather", "reduce_scatter"
    assert len({max(box[1] for box in boxes(root, palette.ACTIVITIES[k])) for k in kinds}) == 3


# Usual sight; then protanopia, deuteranopia and tritanopia by Machado, Oliveira and Fernandes (2009).
DEFICIENCIES = [
    np.eye(3),
    [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
]


@pytest.mark.parametrize("deficiency", DEFICIENCIES)
def test_the_common_kinds_of_communication_differ_for_the_colour_blind(deficiency):
    def seen(kind):
        linear = np.array(matplotlib.colors.to_rgb(palette.ACTIVITIES[kind])) ** 2.2
        return np.clip(deficiency @ linear, 0, 1) ** (1 / 2.2)

    kinds = "transfer", "all_reduce", "reduce_scatter", "all_gather", "all_to_all"
    assert all(np.linalg.norm(seen(a) - seen(b)) > 0.2 for a, b in combinations(kinds, 2))


@pytest.mark.parametrize("capacity", [8 * MIB, 40 * MIB])
def test_memory_has_an_axis_on_which_the_peak_and_the_capacity_lie(capacity, drawn):
    timeline = on_devices_of(capacity)
    root = drawn(timeline)
    ticks = [each for each in root.iter(SVG + "text") if re.fullmatch(r"\d+ MiB", each.text)]
    places = [(float(each.get("y")) - 3.6, int(each.text.split()[0])) for each in ticks]
    mebibytes = np.poly1d(np.polyfit(*zip(*places, strict=True), 1))

    def top(hint):
        [line] = [e for e in root.iter(SVG + "polyline") if len(e) and e[0].text.startswith(hint)]
        return mebibytes(min(float(point.split(",")[1]) for point in line.get("points").split()))

    assert len(ticks) >= 2 and f"capacity, {capacity // MIB} MiB" in texts(root)
    assert top("a device has") == pytest.approx(capacity / MIB, rel=0.02)
    assert top("activations") == pytest.approx(timeline.peak_memory[0] / MIB, rel=0.02)


def test_a_capacity_far_above_the_peak_is_named_and_not_drawn(drawn):
    assert "memory of device 0; its 1 GiB are off the scale" in texts(drawn(on_devices_of(2**30)))


def test_figures_say_so_when_they_are_of_more_than_is_shown(drawn):
    options = {"devices": [2], "window": (10, 30)}
    for text in (" ".join(texts(drawn(PIPELINE, **options))), str(chart(PIPELINE, **options))):
        assert "whole step, all 4 devices: " in text and "the peak is on device 0" in text
    assert "bubble" not in str(chart(PIPELINE, summary=False))
    assert not any("bubble" in text for text in texts(drawn(PIPELINE, summary=False)))


def test_a_window_shows_a_part_of_the_step(drawn):
    timeline = simulated(Fixed(1, 1, 1))
    root = drawn(timeline, window=(6, 14), devices=[0], memory=False)
    assert labels(root) == ["1", "2", "3"] and {"6 s", "14 s"} <= set(texts(root))
    first, second, third = (box[2] for box in boxes(root, palette.ACTIVITIES["F"]))
    assert first == pytest.approx(third) == pytest.approx(second / 2)
    assert any("4 s, from 4 s" in each.text for each in root.iter(SVG + "title"))
    lines = chart(timeline, window=(6, 14), devices=[0], memory=False)._text(31).splitlines()
    assert lines[1:3] == ["device 0 |F1░░░F2░░░░░░░░F3░░░|", "         6 s               14 s"]
    ticks = [text for text in texts(drawn(timeline, window=(50, 50.0001))) if text[:3] == "50."]
    assert len(set(ticks)) == len(ticks) > 3
    shorter = simulated(Fixed(0.1, 0.1, 0.1))
    assert labels(drawn([shorter, timeline], window=(52, None), devices=[0])) == ["3"]


def assert_legible(root, family):
    """No text leaves the page or comes near another, by the outlines of its letters."""
    width, height = map(float, root.get("viewBox").split()[2:])
    extents = []
    for each in root.iter(SVG + "text"):
        size = float(each.get("font-size", root.get("font-size")))
        left, right, below, above = size * ink(each.text, family, each.get("font-weight", "normal"))
        shift = {"start": 0, "middle": 0.5, "end": 1}[each.get("text-anchor")] * (left + right)
        x, y = float(each.get("x")) - shift, float(each.get("y"))
        extents.append((x + left, x + right, y - above, y - below, each.text))
        assert size >= 5.5
        assert x + left >= 0 and x + right <= width and y - above >= 0 and y - below <= height
    for a, b in combinations(extents, 2):
        assert a[1] + 1 <= b[0] or b[1] + 1 <= a[0] or a[3] <= b[2] or b[3] <= a[2], (a, b)


@cache
def ink(text, family, weight):
    font = FontProperties(family=[family], weight=weight)
    x, y = TextPath((0, 0), text, 1, font).vertices.T
    return np.array([x.min(), x.max(), y.min(), y.max()])


@pytest.mark.parametrize("width", [240, 480, pytest.param(960, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"font": SERIF, "font_size": 9, "communication": "stream", "window": (20.001, 20.002)},
        {"label": ["MB", "LAYER"], "critical_path": True, "legend": {"F": "a long name " * 12}},
    ],
    ids=["default", "font", "labels"],
)
def test_no_two_texts_overlap_and_none_leaves_the_page(width, options, drawn):
    family = options.get("font", "DejaVu Sans")
    assert_legible(drawn(crowded(), width=width, **options), family)
    if not options:
        for timeline in (ZERO_3, TWO_STREAMS, on_devices_of(8 * MIB), recorded(plan_of())):
            assert_legible(drawn(timeline, width=width), family)


@pytest.mark.parametrize("width", [240, 660])
def test_a_searchs_plot_is_legible_and_takes_a_font(width, tmp_path):
    strategies = [piper.recipe(pp=2, microbatches=n, over="LAYER") for n in (2, 4)]
    found = piper.search(piper.synthetic(4, **SIZES), None, Fixed(1, 1, 1), strategies=strategies)
    for font in (None, SERIF):
        path = piper.viz.plot(found, width=width, font=font).save(tmp_path / "a.svg")
        root = ElementTree.parse(path).getroot()
        assert root.get("width") == f"{width}pt" and (SERIF in root.get("font-family")) == bool(
            font
        )
        assert_legible(root, font or "DejaVu Sans")


@pytest.mark.slow
@pytest.mark.parametrize(
    "font", [SERIF, Path(matplotlib.get_data_path(), "fonts/ttf/STIXGeneral.ttf")], ids=type
)
def test_the_font_is_in_every_format(font, drawn, tmp_path):
    root = drawn(PIPELINE, font=font, font_size=9, width=240)
    assert root.get("font-family").startswith(f"'{SERIF}'")
    assert {each.get("font-size") for each in root.iter()} == {"9", None}
    faces = re.findall(r"base64,([^)]*)", root.find(SVG + "style").text)
    held = {c for face in faces for c in TTFont(io.BytesIO(base64.b64decode(face))).getBestCmap()}
    assert set(map(ord, "".join(texts(root)))) <= held
    serif = chart(PIPELINE, font=font, width=240)
    pdf = serif.save(tmp_path / "a.pdf").read_bytes()
    assert SERIF.encode() in pdf and b"DejaVu" not in pdf and b"/MediaBox [ 0 0 240 " in pdf
    png = serif.save(tmp_path / "a.png").read_bytes()
    assert png != chart(PIPELINE, width=240).save(tmp_path / "a.png").read_bytes()
    with pytest.warns(UserWarning, match=f"missing from font.*{SERIF}"):
        chart({"层": PIPELINE}, font=font).save(tmp_path / "a.pdf")


def test_colours_reach_the_cells_their_labels_and_the_legend(drawn):
    colors = {"F": "navy", "all_reduce": (0, 1, 0), "activations": "#ABCDEF"}
    root = drawn(simulated(schedule="interleaved"), colors=colors, devices=[0])
    fills = [each.get("fill") for each in root.iter()]
    assert len(boxes(root, "#000080")) == len(boxes(root, palette.shaded("#000080"))) == 4
    assert fills.count("#000080") == 4 + 1 and fills.count("#abcdef") == 1 + 1
    assert boxes(root, "#00ff00") and palette.ACTIVITIES["F"] not in fills
    assert fills.count("#ffffff") == 8  # the labels on navy


def test_the_legend_can_be_left_out_chosen_and_renamed(drawn):
    def legend(given):
        without = texts(drawn(PIPELINE, legend=False))
        return [text for text in texts(drawn(PIPELINE, legend=given)) if text not in without]

    assert {"F", "B", "transfer", "all-reduce", "activations"} <= set(legend(True))
    assert "weights" not in legend(True)  # too thin to be seen
    assert legend(["B", "idle", "F", "weights"]) == ["weights", "B", "idle", "F"]
    assert legend({"F": "forward", "all_reduce": "sync"}) == ["forward", "sync"]
    assert str(chart(PIPELINE, legend={"B": "backward"})).endswith("\n▓ backward")
    assert str(chart(PIPELINE, legend=False)).endswith(" s")
    for show in (legend, lambda given: str(chart(PIPELINE, legend=given))):
        with pytest.warns(UserWarning, match="leaves out 'BW'"):
            show(["F", "BW"])


def test_text_has_strips_and_the_critical_path_if_asked_and_says_what_it_cannot_show():
    assert chart(TWO_STREAMS, communication="stream")._text(34).splitlines()[1:3] == [
        "device 0    |gemm░░░░░░░░░░░░~~~~|",
        "  stream 20 |              ~~~~~~|",
    ]
    brief = traced(("gemm", "compute", "a", 0, 20), ("ncclSend", "transfer", "b", 3.1, 3.2))
    assert "  transfer |   ·      " in chart(brief, communication="kind")._text(33)
    lines = chart(simulated(Fixed(1, 1, 1)), critical_path=True)._text(75).splitlines()
    marks = [line.split("|")[1] for line in lines if line.startswith(" ") and "|" in line]
    assert all(column.count("^") == 1 for column in zip(*marks, strict=True)) and len(marks) == 2
    assert lines[-1].endswith("^ critical path")
    with pytest.warns(UserWarning, match="cannot show font_size=, colors="):
        str(chart(PIPELINE, font_size=8, colors={"F": "#000000"}))


def test_a_notebooks_svg_tells_its_script_what_lies_on_the_time_axis():
    root = zoomable(ZERO_3, window=(0.5, 64), width=240)
    left, right = map(float, root.get("data-plot").split())
    assert list(map(float, root.get("data-seconds").split())) == [0.5, 64]
    timed, ticks = (root.find(f"{SVG}g[@class='piper-{name}']") for name in ("time", "ticks"))
    for tick in ticks.iter(SVG + "text"):
        x = left + (float(tick.text.split()[0]) - 0.5) / 63.5 * (right - left)
        assert float(tick.get("x")) == pytest.approx(x, abs=0.01)
        assert tick.get("y") == ticks.get("data-y")
    assert set(labels(root)) == set(texts(timed)) == set(map(str, range(32)))
    for label in timed.iter(SVG + "text"):
        is_hidden = float(label.get("data-needs")) > float(label.get("data-room"))
        assert (label.get("visibility") == "hidden") == is_hidden
        assert label.get("text-anchor") == "middle"
    assert not [each for each in root.findall(SVG + "rect") if len(each)]
    hints = [each.text for each in zoomable(TWO_STREAMS).iter(SVG + "title")]
    assert len(hints) == 5 and all(hint.endswith("\nmodel.py:7") for hint in hints)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [3000, 30_000])
def test_a_notebooks_svg_keeps_narrow_cells_apart_while_it_stays_small(kernels):
    ends = np.random.default_rng(0).uniform(0.1, 1, kernels) + np.arange(kernels)
    trace = traced(*((f"k{i}", "compute", "s", i, end) for i, end in enumerate(ends.tolist())))
    svg = drawing_of(chart(trace)).svg(standalone=False)
    apart = len(labels(ElementTree.fromstring(svg)))
    assert len(svg) <= 2e6 and (apart == kernels if kernels == 3000 else apart > 1000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "LAYERS"}, "(?s)the tag 'LAYERS'.*Tags present: LAYER"),
        ({"label": 3}, "label is a tag"),
        ({"window": 3}, "a start and an end"),
        ({"window": (5, 5)}, "no part of the step"),
        ({"window": (500, 600)}, "no part of the step"),
        ({"window": (0, float("nan"))}, "no part of the step"),
        ({"communication": "lane"}, "not 'lane'"),
        ({"width": 100}, "from 200"),
        ({"width": 240, "font_size": 30}, "from 4 to 12"),
        ({"font": "DejaVu Sarif"}, "(?s)'DejaVu Sarif' is not among.*'DejaVu Serif'"),
        ({"font": "absent.ttf"}, "absent.ttf cannot be read"),
        ({"font": ("serif", 8)}, "font_size"),
        ({"colors": ["red"]}, "colors is a dict"),
        ({"colors": {"forward": "red"}}, "no entry 'forward'"),
        ({"colors": {"F": "blurple"}}, "'blurple' for 'F' is unknown"),
        ({"colors": {"F": "none"}}, "not opaque"),
        ({"legend": ["forward"]}, "no entry 'forward'"),
        ({"legend": "F"}, "a list of entries"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(piper.PiperError, match=message):
        chart(PIPELINE, **options)


def test_an_svg_needs_no_matplotlib_unless_it_has_a_font_or_a_named_colour(monkeypatch, tmp_path):
    for name in ("matplotlib", "matplotlib.colors", "matplotlib.font_manager"):
        monkeypatch.setitem(sys.modules, name, None)
    plain = chart(PIPELINE, width=240, colors={"F": "#123456"})
    assert "#123456" in plain.save(tmp_path / "a.svg").read_text()
    for call in (
        lambda: plain.save(tmp_path / "a.pdf"),
        lambda: chart(PIPELINE, font="serif"),
        lambda: chart(PIPELINE, colors={"F": "red"}),
    ):
        with pytest.raises(piper.PiperError, match="needs matplotlib"):
            call()


def test_work_without_a_stage_is_part_of_the_nearest_stages_pass(drawn):
    root = drawn(with_untagged_ends(), devices=[1])
    assert labels(root) == ["0", "0", "1", "1"]
    assert len(boxes(root, palette.ACTIVITIES["F"])) == 2
    assert not boxes(root, palette.SECOND_STAGE["F"])


@pytest.mark.parametrize(
    ("devices", "wide", "narrow"),
    [
        ([0, 2], "devices 0, 2", "0, 2"),
        ([0, 1, 2], "devices 0..2", "0..2"),
        ([0, 1, 3], "device 0 and 2 others", "0 +2"),
    ],
)
def test_a_narrow_chart_shortens_the_names_of_its_rows(drawn, devices, wide, narrow):
    timeline = simulated(Fixed(1, 1, 1), pp=1, dp=4)
    assert wide in texts(drawn(timeline, devices=devices))
    assert narrow in texts(drawn(timeline, devices=devices, width=240))
