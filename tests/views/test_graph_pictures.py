"""What the boxes of a graph's picture say, and how an overview lays them out."""

import copy
import inspect
import itertools
import json
import pickle
import re

import pytest

import piper
from piper import chain, recipe, replicate, strategies, where
from piper.util.source_line import SourceLine
from piper.viz import dag
from piper.viz.graphviz import pictures
from support import jax_models
from support.mixture import mixture
from support.timelines import SIZES, plan_of


def labels(picture):
    """The lines of each box, joined by bars."""
    found = re.findall(r'^\s*(?:p\d)?n\d+ \[label=("[^"]*"|\w+)', str(picture), re.MULTILINE)
    return [label.strip('"').replace("\\n", " | ") for label in found]


def forward(picture):
    return [label.partition(" | ")[2] for label in labels(picture) if label.startswith("F ")]


def test_a_deep_model_shows_its_first_layer_and_then_the_rest():
    assert forward(dag(piper.synthetic(40))) == ["LAYER=0", "LAYER=1..39"]
    assert forward(dag(piper.synthetic(4))) == [f"LAYER={layer}" for layer in range(4)]


def test_a_tag_that_begins_late_gets_a_box_of_its_own():
    graph = piper.synthetic(40).tag(where(LAYER=range(3, 40)), EP=0)
    assert forward(dag(graph)) == ["LAYER=0", "LAYER=1..2", "LAYER=3 EP=0", "LAYER=4..39 | EP=0"]


def test_a_captured_model_shows_its_tags():
    shown = forward(dag(mixture(8)))
    assert "LAYER=0 EP=0" in shown and "LAYER=1..7 | EP=1..7" in shown


def test_a_jax_model_shows_its_tags_and_source_lines():
    graph = piper.capture(
        jax_models.looped, jax_models.layers(), jax_models.pairs(), optimizer=jax_models.ADAM
    )
    assert "LAYER=1" in forward(dag(graph))
    assert (
        graph.nodes[0].source.text() == inspect.getsource(jax_models.layer).splitlines()[2].strip()
    )


def test_communication_names_its_layer():
    graph = plan_of(piper.synthetic(2, **SIZES), microbatches=1, zero=3).graph
    assert {
        "all-gather 0 | LAYER=1 | 4 KiB",
        "reduce-scatter 0 | LAYER=0 | 4 KiB",
        "send F 0 | LAYER=0 | 2 KiB",
    } <= set(labels(dag(graph)))


def test_a_bucket_names_all_of_its_layers():
    graph = recipe(dp=2)(piper.synthetic(3, **SIZES))
    [bucket] = graph.select(where(KIND="all_reduce"))
    assert "LAYER" not in bucket.tags
    assert "all-reduce | LAYER=0..2 | 12 KiB" in labels(dag(graph))


def test_a_bucket_with_part_of_a_layer_names_its_weights():
    graph = recipe(dp=2, bucket_mb=1e-4)(mixture(1))
    buckets = [node for node in graph.select(where(KIND="all_reduce")) if node.weights]
    router = next(node for node in buckets if "router" in node.weights[0])
    [label] = labels(dag(graph, [router], fold=()))
    assert "LAYER=0 | router" in label


def test_a_wide_plan_gets_an_overview_unless_its_order_is_asked_for():
    plan = plan_of(pp=4, microbatches=16)
    overview = dag(plan.graph)
    assert forward(overview) == [f"PP={pp} | LAYER={2 * pp}..{2 * pp + 1}" for pp in range(4)]
    assert "send B 0..15 | LAYER=2 | 32 KiB | in 16 calls" in labels(overview)
    assert "dashed" not in str(overview) and "overview=False" in str(overview)
    timeline = piper.simulate(plan, piper.costs.Fixed(1, 1, 1))
    for options in ({"overview": False}, {"highlight": timeline}, {"highlight": where(MB=3)}):
        assert "F 3 | PP=0 | LAYER=0..1" in labels(dag(plan.graph, **options))


def test_an_overview_folds_the_middle_of_a_long_pipeline():
    shown = labels(dag(plan_of(piper.synthetic(16), pp=16, microbatches=4).graph))
    assert "F 0..3 | PP=2..13 | LAYER=2..13 | 44 transfers" in shown
    assert sum(label.startswith("F ") for label in shown) == 5


def pipeline(**options):
    return recipe(pp=4, microbatches=8, over="LAYER", **options)


OVERVIEWS = {
    "ZeRO-3": pipeline(dp=2, zero=3),
    "DualPipeV": pipeline(dp=2, schedule="dualpipe_v"),
    "BPipe": chain(pipeline(), strategies.bpipe()),
    "DiLoCo": chain(pipeline(dp=2), replicate(where(), islands=2), strategies.diloco(5)),
}


@pytest.mark.parametrize("name", OVERVIEWS)
def test_an_overview_is_narrow_and_has_every_node_in_a_box_apart(name):
    graph = OVERVIEWS[name](piper.synthetic(8, **SIZES))
    picture = dag(graph)
    [panel] = pictures.panels_of(picture)
    assert sorted(node.id for box in panel.boxes for node in box) == sorted(
        node.id for node in graph.nodes
    )
    drawn = json.loads(pictures.render(str(picture).encode(), "json"))
    assert float(drawn["bb"].split(",")[2]) < 1400
    boxes = [each for each in drawn["objects"] if "pos" in each]
    assert len(boxes) == len(panel.boxes) and len(drawn["edges"]) == len(panel.arrows)

    def gap(one, other, axis, size):
        ends = [float(box["pos"].split(",")[axis]) for box in (one, other)]
        return abs(ends[0] - ends[1]) - 36 * (float(one[size]) + float(other[size]))

    for pair in itertools.combinations(boxes, 2):
        assert max(gap(*pair, 0, "width"), gap(*pair, 1, "height")) > 10


def test_an_overview_draws_parts_and_differences():
    before = piper.synthetic(8)
    graph = pipeline(dp=2, zero=3)(before)
    assert len(labels(dag(graph, where(KIND="update"), overview=True))) == 4
    assert len(forward(dag(graph, where(PP=1), before=before, overview=True))) == 2
    assert "LAYER=7" in forward(dag(graph, before=before, overview=True))


def test_overview_refuses_what_it_cannot_do():
    with pytest.raises(piper.PiperError, match="overview is True, False or None"):
        dag(piper.synthetic(2), overview="yes")
    with pytest.raises(piper.PiperError, match="Leave out fold="):
        dag(piper.synthetic(2), overview=True, fold="LAYER")


def test_a_source_line_is_a_string_that_can_read_its_line(tmp_path):
    path = tmp_path / "model.py"
    path.write_text("first\n    second\n")
    line = SourceLine(str(path), 2)
    for each in (line, copy.deepcopy(line), pickle.loads(pickle.dumps(line))):
        assert each == "model.py:2" and each.text() == "second"
    path.unlink()
    assert line.text() == ""
