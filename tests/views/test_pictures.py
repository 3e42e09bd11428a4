"""Graphviz pictures, schedule charts, frames and notebook views."""

import io
import re
import sys
import time
import xml.etree.ElementTree as ElementTree
from collections import Counter
from html.parser import HTMLParser
from types import SimpleNamespace
from urllib.parse import unquote

import pytest

import piper
from piper import where
from piper.costs import Fixed
from piper.util import progress
from piper.viz import chart, dag, to_graphviz, to_pandas
from piper.viz.graphviz import pictures
from piper.viz.notebook import markup
from support.timelines import ODD, odd_plan, plan_of, recorded

SVG = "{http://www.w3.org/2000/svg}"
PLAN = plan_of()
TIMELINE = piper.simulate(PLAN, Fixed(1, 1, 1))


def texts(path, element="text"):
    return [each.text for each in ElementTree.parse(path).iter(SVG + element)]


def marked(picture):
    boxes = re.findall(r'^\s*(\w+) \[label="?([^"\\]*)(.*)', str(picture), re.MULTILINE)
    return Counter(
        (id.rstrip("0123456789"), name) for id, name, rest in boxes if "penwidth" in rest
    )


def test_a_picture_folds_stages_and_names_devices(tmp_path):
    shown = Counter(texts(to_graphviz(PLAN.graph, tmp_path / "step.svg")))
    assert shown["devices 0, 1"] == shown["devices 2, 3"] == shown["send F 3"] == 1
    assert shown["F 3"] == shown["B 0"] == 2
    assert shown["LAYER=4..7"] == 9
    one = str(dag(PLAN.graph, device=3))
    assert "devices 2, 3" in one and "send F 3" in one and "devices 0, 1" not in one


def test_folding_by_tag_and_by_size():
    by_tag = str(dag(PLAN.graph, fold="MB"))
    assert by_tag.count('"F 0..3') == 8 and "send B 0..3" in by_tag
    many = dag(plan_of(pp=4, microbatches=64).graph, overview=False)
    assert many._boxes <= 300 and '"F 4..61' in str(many) and '"F 63' in str(many)
    deep = dag(plan_of(piper.synthetic(64), pp=64, microbatches=8).graph, overview=False)
    assert deep._boxes <= 300 and "PP=4..61" in str(deep) and "116 more devices" in str(deep)


def test_marks():
    assert marked(dag(PLAN.graph, highlight=where(PASS="F", MB=2))) == {
        ("n", "F 2"): 2,
        ("n", "send F 2"): 1,
    }
    path = dag(PLAN.graph, highlight=TIMELINE, fold=())
    assert marked(path) == Counter(("n", PLAN.graph[e.node].name) for e in TIMELINE.critical_path)
    before = piper.place(where(), on=0)(piper.synthetic(2))
    changes = marked(dag(piper.place(where(LAYER=1), on=1)(before), before=before))
    assert changes["p0n", "F 0"] == changes["p1n", "F 0"] == changes["p1n", "send F 0"] == 1


def test_a_chart_has_a_numbered_cell_for_each_pass_where_it_runs(tmp_path):
    root = ElementTree.parse(chart(TIMELINE).save(tmp_path / "chart.svg"))
    found = {
        each[0].text.split("\n")[0]: (float(each.get("x")), float(each.get("width")))
        for each in root.iter(SVG + "rect")
        if len(each)
    }
    assert len(found) == 2 * 2 * 4
    (left, width), seconds = found["F 0 on devices 0, 1"], 4
    for name, start, duration in [("F 3 on devices 2, 3", 16, 4), ("B 3 on devices 0, 1", 52, 8)]:
        wanted = left + width * start / seconds, width * duration / seconds
        assert found[name] == pytest.approx(wanted, abs=0.2)
    shown = Counter(texts(tmp_path / "chart.svg"))
    assert shown["3"] == 4 and shown["activations"] == 1
    peak = f"peak {piper.util.printing.size(TIMELINE.peak_memory[0])}"
    assert sum(peak in text for text in shown) == 1


def test_a_chart_as_text(monkeypatch):
    monkeypatch.setenv("COLUMNS", "47")
    timeline = piper.simulate(
        plan_of(piper.synthetic(2, 1024), dp=1, microbatches=2), Fixed(1, 1, 1)
    )
    assert str(chart(timeline)).splitlines() == [
        "predicted: 9 s, bubble 33.3%, peak 2 KiB",
        "device 0 |F0░░F1░░            B0▓▓▓▓▓▓B1▓▓▓▓▓▓|",
        "device 1 |    F0░░F1░░B0▓▓▓▓▓▓B1▓▓▓▓▓▓        |",
        "memory, up to 2 KiB",
        "device 0 |▄▄▄▄████████████████████████▄▄▄▄▄▄▄▄|",
        "device 1 |    ▄▄▄▄████████████▄▄▄▄▄▄▄▄        |",
        "         0                                  9 s",
        "░ F  ▓ B",
    ]


def test_pairs_are_marked_and_a_large_chart_stays_small(tmp_path):
    timeline = piper.simulate(plan_of(schedule="dualpipe_v", microbatches=6), Fixed(1, 1, 1))
    path = chart(timeline, critical_path=True).save(tmp_path / "pairs.svg")
    assert {"overlapped pair", "critical path"} <= set(texts(path))
    assert any(hint.startswith("F 4 with B 2 on devices 0, 1") for hint in texts(path, "title"))
    assert "F4+B2" in chart(timeline)._text(160)
    long = piper.simulate(plan_of(piper.synthetic(2), microbatches=600), Fixed(1, 1, 1))
    assert len(texts(chart(long).save(path), "title")) < 2 * 2 * 600
    wide = recorded(plan_of(dp=40))
    assert (
        "of 80 rows" in chart(wide)._repr_html_() and str(chart(wide, devices=[7])).count("|") == 4
    )


def test_a_slow_stage_is_not_taken_for_one_slow_device():
    timeline = piper.simulate(plan_of(piper.synthetic(5), dp=4), Fixed(1, 1, 1))
    assert "The work takes 36 s on devices 0..3 (PP=0), and only 24 s" in timeline._repr_html_()


@pytest.mark.filterwarnings("ignore:Glyph .* missing")
def test_formats(tmp_path):
    for picture in (dag(PLAN.graph, where(MB=0)), chart({ODD: TIMELINE})):
        assert picture.save(tmp_path / "a.png").read_bytes()[1:4] == b"PNG"
        assert picture.save(tmp_path / "a.PDF").read_bytes()[:4] == b"%PDF"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        assert "id" not in dict(attributes)
        self.tags.add(tag)
        if tag == "img":
            picture = Page(unquote(dict(attributes)["src"].partition(",")[2]))
            self.tags |= picture.tags
            self.text += picture.text

    def handle_data(self, data):
        self.text += data


def test_odd_names_stay_text_in_every_view(tmp_path):
    plan = odd_plan()
    timeline, strategy = recorded(plan), piper.chain(piper.place(where(ODD), on=0))
    assert any(
        f"{ODD}={ODD}" in each for each in texts(to_graphviz(plan.graph, tmp_path / "a.svg"))
    )
    assert ODD in texts(chart({ODD: timeline}).save(tmp_path / "b.svg"))
    assert ODD in str(chart({ODD: timeline})) and "\x1b" not in str(chart({"\x1b[2J": timeline}))
    things = [plan.graph, plan.graph.nodes, plan, timeline, piper.compare(timeline, timeline)]
    for thing in (*things, dag(plan.graph), chart({ODD: timeline}), strategy):
        page = Page(thing._repr_html_())
        assert "script" not in page.tags
        assert (repr(ODD) if thing is strategy else ODD) in page.text
    assert to_pandas(timeline)[ODD][0] == ODD


def test_frames():
    events = to_pandas(TIMELINE)
    assert len(events) == len(TIMELINE.events) and str(events.MB.dtype) == "Int64"
    assert events.query("device == 2 and PASS == 'F' and KIND == 'compute'").duration.sum() == 16
    compared = to_pandas(piper.compare(TIMELINE, actual := recorded(PLAN)))
    assert set(compared.query("name == 'F 1'").error) == {-0.5}
    figures = to_pandas({"ideal": TIMELINE, "real": actual})
    assert figures.step_time.to_dict() == {"ideal": 60, "real": actual.step_time}
    assert figures["waiting for transfer"].to_dict() == {
        "ideal": 0,
        "real": actual.idle["transfer"],
    }
    assert list(to_pandas(actual.kernels)) == ["name", "node", "device", "start", "end"]
    assert list(to_pandas(PLAN.graph.select(where(KIND="transfer"))).nbytes) == [2048] * 8
    results = [piper.StepResult(1.5, 2.0, {"loss": 3, "more": {"hits": 4}}, TIMELINE)]
    wanted = {"loss": 1.5, "loss_": 3, "more.hits": 4, "step_time": 60}
    assert to_pandas(results).iloc[0].to_dict().items() >= wanted.items()


def test_long_work_says_so_and_then_clears_its_line(monkeypatch):
    lines = []
    monkeypatch.setattr(progress, "_audience", lambda: SimpleNamespace(show=lines.append))
    with progress.working("quick"):
        pass
    assert not lines
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    with progress.working("calibrating"), progress.working("step 1 of 5"):
        while not any(line.startswith("Calibrating: step 1 of 5 (") for line in lines):
            time.sleep(0.01)
    assert lines[-1] == ""


def test_a_terminal_shows_the_line_and_erases_it(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("PIPER_PROGRESS", raising=False)
    with progress.working("reading [bold]"):
        deadline = time.monotonic() + 30
        while not terminal.getvalue().endswith(" s)") and time.monotonic() < deadline:
            time.sleep(0.01)
        assert "Reading [bold] (" in terminal.getvalue() and sys.stderr is terminal
    after = terminal.getvalue().rpartition(" s)")[2]
    erase_line, show_cursor = "\x1b[2K", "\x1b[?25h"
    assert erase_line in after and show_cursor in after


def test_refusals(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "can_render", lambda: False)
    assert "style=dashed" in to_graphviz(PLAN.graph, tmp_path / "a.dot").read_text()
    assert "install Graphviz" in PLAN.graph._repr_html_()
    for call, message in [
        (lambda: to_graphviz(PLAN.graph, tmp_path / "a.svg"), "needs Graphviz"),
        (lambda: to_graphviz(PLAN.graph, tmp_path / "a.jpg"), "must end in"),
        (lambda: to_graphviz(PLAN.graph, tmp_path / "a.dot" / "b.dot"), "Cannot write"),
        (lambda: dag(PLAN), "plan.graph"),
        (lambda: dag(PLAN.graph, where(MB=9)), "matches nothing"),
        (lambda: dag(PLAN.graph, highlight=where(MB=9)), "matches nothing"),
        (lambda: dag(piper.synthetic(2), highlight=TIMELINE), "another graph"),
        (lambda: dag(PLAN.graph, device=4), "Device 4 has none"),
        (lambda: dag(PLAN.graph, fold="LAYERS"), "no tag LAYERS"),
        (lambda: dag(piper.synthetic(1).split(800), fold=()), "too many"),
        (lambda: chart(PLAN), "Expected a timeline"),
        (lambda: chart(TIMELINE, devices=[9]), "no device 9"),
        (lambda: chart(TIMELINE, width=0), "width is"),
        (lambda: chart(TIMELINE).save(tmp_path / "a.jpg"), "must end in"),
        (lambda: to_pandas(PLAN), "takes a timeline"),
        (lambda: to_pandas([1]), "a row of int"),
    ]:
        with pytest.raises(piper.PiperError, match=message):
            call()


def test_a_view_says_how_much_it_leaves_out():
    graph = piper.synthetic(18)
    plan = piper.compile(graph, piper.recipe(pp=18, over="LAYER", microbatches=1))
    assert "and 2 more programs" in plan._repr_html_()
    rows = [["number"], *([str(number)] for number in range(markup.MOST_LINES + 3))]
    assert "and 3 more" in markup.table(rows) and "more" not in markup.table(rows[:-3])
