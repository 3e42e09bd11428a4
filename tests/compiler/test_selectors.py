import numpy as np
import pytest

import piper
from piper import where
from piper.errors import SelectionError

GRAPH = piper.recipe(pp=2, dp=2, microbatches=3, over="LAYER")(piper.synthetic(4))


def ids(selector):
    return {node.id for node in GRAPH.select(selector)}


def test_conditions_combine_like_sets():
    a, b = where(PP=0), where(MB=range(2), PASS="F")
    assert ids(a) == {node.id for node in GRAPH.nodes if node.tags.get("PP") == 0}
    assert ids(a & b) == ids(a) & ids(b) != set()
    assert ids(a | b) == ids(a) | ids(b)
    assert ids(a - b) == ids(a) - ids(b)
    assert ids(~a) == ids(where()) - ids(a)
    assert ids(where("MB")) == ids(where(MB=[0, 1, 2])) == ids(where(MB=np.arange(3)))


def test_b_is_the_fused_backward_or_both_halves():
    graph = GRAPH.split_backward(where(MB=0))
    assert graph.values("PASS", where(PASS="B", MB=0)) == ("BI", "BW")
    assert graph.values("PASS", where(PASS="B", MB=1)) == ("B",)
    assert not graph.select(where(PASS="BI", MB=1, KIND="compute"))


def test_the_shortcut_for_compute_finds_the_same_nodes():
    graph = GRAPH.split_backward(where(PP=1))
    for selector in (where(), where(PASS="B"), ~where(PASS="BW"), where(MB=1) - where(PASS="F")):
        slow = [node for node in graph.select(selector) if node.kind == "compute"]
        assert list(graph.select(selector & where(KIND="compute"))) == slow


@pytest.mark.parametrize(
    "text",
    [
        "where()",
        "where('EP', PP=0, PASS='F')",
        "(where(MB=range(0, 4)) | where(MB=[5, 7])) - ~where(**{'a b': 1})",
    ],
)
def test_a_selector_prints_as_python(text):
    assert repr(eval(text)) == text
    assert eval(text) == eval(text)
    assert hash(eval(text)) == hash(eval(text))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: where(PASS="forward"), "PASS is one of F, B, BI, BW"),
        (lambda: where(KIND="send"), "KIND is one of compute"),
        (lambda: where(PP=0.5), "an integer, a string"),
        (lambda: where(0), "name a tag"),
        (lambda: where(PP=0) and where(MB=1), r"with & \| - ~"),
        (lambda: where() & "PP", "Expected a selector"),
    ],
)
def test_malformed_selectors(make, message):
    with pytest.raises(SelectionError, match=message):
        make()


PIPELINE = piper.recipe(pp=2, microbatches=2, over="LAYER", schedule=piper.chain())
STAGED = PIPELINE(piper.synthetic(4, boundary_bytes=64))


def ids_of(nodes):
    return [node.id for node in nodes]


def test_nodes_select_themselves_and_combine_with_selectors():
    forward, send = STAGED["F.r1.m0"], STAGED["send.v3.m0:0>1"]
    for given in ([forward, send], {forward, send}, iter([send, forward])):
        assert ids_of(STAGED.select(given)) == [forward.id, send.id]
    assert ids_of(STAGED.select(forward)) == [forward.id]
    assert ids_of(STAGED.select([forward, send] & where(KIND="transfer"))) == [send.id]
    assert ids_of(STAGED.select(where(LAYER=1, MB=0, PASS="F") - send)) == [forward.id]
    assert STAGED.devices(STAGED.select(where(PP=1))) == (1,)
    assert STAGED.values("MB", send) == (0,)


def test_a_node_stands_for_all_its_passes_where_an_edit_cannot_tell_them_apart():
    node, tags = STAGED["F.r1.m0"], where(LAYER=1, MB=0)
    for edit in (piper.recompute, lambda sel: piper.place(sel, 1)):
        for by_node, by_tags in ((node, tags), (where() - node, where() - tags)):
            assert list(edit(by_node)(STAGED).nodes) == list(edit(by_tags)(STAGED).nodes)


def test_nodes_in_orders_streams_costs_and_pictures():
    first, second, send = STAGED["F.r0.m1"], STAGED["F.r0.m0"], STAGED["send.v3.m0:0>1"]
    plan = piper.compile(STAGED, piper.chain(piper.order(first, second), piper.stream(send, "own")))
    assert [node.id for node in plan.graph.nodes if node.stream == "own"] == [send.id]
    events = piper.simulate(plan, piper.costs.Fixed(1, 1, 1).faster(first, 4)).events
    assert next((e.node, e.end) for e in events if e.device == 0) == (first.id, 0.25)
    assert "send" in str(piper.viz.dag(STAGED, only=[second, STAGED["F.r1.m0"], send]))


def test_a_fused_backward_node_stands_for_its_halves():
    halved = STAGED.split_backward(where())
    assert ids_of(halved.select(STAGED["B.r1.m0"])) == ["BI.r1.m0", "BW.r1.m0"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda g: g.split(2, "HALF").place(g["F.r0.m1"], 1), "that id meant other work"),
        (lambda g: g.order(g["F.r0.m1"], g["F.r0.m0"]).split(2, "HALF"), "that id meant other"),
        (
            lambda g: g.stream(g.select(where(KIND="transfer")), "s").place(where(PP=1, MB=0), 0),
            "has no node send",
        ),
        (lambda g: g.place([], 1), "matches nothing"),
        (lambda g: g.place(["F.r0.m0"], 1), "or nodes of the graph"),
        (lambda g: g.place(where(KIND="update"), 2), "follow the compute that they serve"),
        (lambda g: g.tag(g["send.v3.m0:0>1"], X=1), "follow the compute that they serve"),
    ],
)
def test_nodes_that_cannot_be_meant_are_refused(edit, message):
    with pytest.raises(piper.PiperError, match=message):
        piper.compile(edit(STAGED))


def test_nodes_cannot_be_written_to_a_strategy_file(tmp_path):
    with pytest.raises(piper.PiperError, match="Select them by their tags"):
        piper.save_strategy(piper.place(STAGED["F.r0.m0"], 0), tmp_path / "strategy.json")


def test_values_sees_communication_and_tags_take_numpys_integers():
    assert STAGED.values("MB", where(KIND="transfer")) == (0, 1)
    assert STAGED.tag(where(), X=np.int64(3)).values("X") == (3,)


def test_methods_take_the_directives_names_for_arguments():
    graph = piper.synthetic(2).place(sel=where(), on=1).split(n=2)
    assert (graph.devices(), graph.values("MB", sel=where())) == ((1,), (0, 1))
    with pytest.raises(piper.PiperError, match="unexpected keyword argument 'bucket'"):
        graph.replicate(where(), zero=1, bucket=1)


def test_a_collective_is_not_taken_for_another_that_has_got_its_id():
    graph = piper.recipe(dp=2, zero=3, bucket_mb=1)(piper.synthetic(2, weight_bytes=64))
    moved = graph.stream(graph["all_gather.w0.F.m0:0"], "own")  # of both layers, and then of one
    with pytest.raises(piper.PiperError, match=r"has no node all_gather\.w0"):
        piper.compile(moved.replicate(where(), zero=3))
