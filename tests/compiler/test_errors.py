"""Bad strategies: each error names the directive, the user's line, and a repair."""

import inspect

import pytest

import piper
from piper import chain, order, place, recipe, replicate, schedules, split, stages, where
from piper.errors import CycleError, SelectionError

TWO = chain(stages(2), place(where(PP=0), 0), place(where(PP=1), 1))


def compiled(*directives):
    return piper.compile(piper.synthetic(4), chain(*directives))


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def test_a_selector_that_matches_nothing():
    line = next_line()
    bad = order(where(PP=0, MB=1), where(PP=1))
    with pytest.raises(SelectionError) as caught:
        compiled(TWO, bad)
    assert str(caught.value) == (
        f"order(...) at test_errors.py:{line}: where(PP=0, MB=1) matches nothing.\n"
        "No node has the tag MB yet. Tags present: LAYER 0..3, PP 0..1, PASS F/B/BI/BW.\n"
        "Put split(n) before this directive."
    )


def test_a_cycle_through_another_device():
    line = next_line()
    first = order(where(PP=0, MB=0), where(PP=0, MB=1))
    second = order(where(PP=1, MB=1), where(PP=1, MB=0))
    with pytest.raises(CycleError) as caught:
        compiled(TWO, split(2), first, second)
    message = str(caught.value)
    assert message.startswith(f"order(...) at test_errors.py:{line + 1}: This order closes a cycle")
    assert f"MB=0 on device 0, which order(...) at test_errors.py:{line} puts before" in message
    assert f"MB=1 on device 1, which order(...) at test_errors.py:{line + 1} puts before" in message
    assert message.endswith("Drop or turn round one of these orders.")


CASES = [
    ("order", lambda: [order(where(PASS="B"), where(PASS="F"))], "closes a cycle"),
    ("order", lambda: [TWO, order(where(PP=1, PASS="F"), where(PP=0, PASS="F"))], "closes a cycle"),
    ("order", lambda: [order(where(LAYER=0), where(PASS="B"))], "both match B.r0.m0"),
    ("order", lambda: [order(where(KIND="transfer"), where(PASS="B"))], "matches nothing"),
    ("order", lambda: [order([where(), where()])], "Expected a selector"),
    (
        "order",
        lambda: [TWO, order(where(KIND="transfer"), where(KIND="update")), place(where(), 0)],
        "move it after",
    ),
    ("place", lambda: [place(where(LAYER=9), 0)], "LAYER is 0..3 here"),
    ("place", lambda: [place(where(), [0, 0])], "distinct numbers"),
    ("place", lambda: [place(where(), "cuda:0")], "no list of devices"),
    ("place", lambda: [place(where())], "missing a required argument: 'on'"),
    ("place", lambda: [place(where(), 0, stream="compute")], "any text but"),
    ("place", lambda: [place(where(PASS="F"), 1)], "Leave PASS out"),
    ("place", lambda: [place(where(), [0, 1])], r"Add replicate\(where\(\)\)"),
    (
        "place",
        lambda: [
            place(where(), [0, 1]),
            place(where(LAYER=3), [1, 2]),
            replicate(where(), islands=2),
        ],
        "Islands need meshes that all have the same axes and share no device",
    ),
    ("replicate", lambda: [replicate(where(), zero=4)], "zero=4"),
    ("replicate", lambda: [replicate(where(), bucket_mb=0)], "positive size"),
    ("split", lambda: [split(0)], "at least 1"),
    ("split", lambda: [split(2.5)], "whole number"),
    ("split", lambda: [split(2), split(2)], "already has the tag MB"),
    ("stages", lambda: [stages(5)], "Use fewer stages"),
    ("stages", lambda: [stages([1, 1])], "add up to 2"),
    ("stages", lambda: [stages(2, over="BLOCK")], "No node has the tag BLOCK"),
    ("stages", lambda: [split(2), schedules.gpipe(), stages(2)], "Put this directive before"),
    ("gpipe", lambda: [TWO, schedules.gpipe()], r"Put split\(n\) before"),
    ("gpipe", lambda: [schedules.gpipe], "Call it first"),
    ("recipe", lambda: [recipe(pp=2)], "over="),
    ("recipe", lambda: [recipe(schedule="1f1b")], "one_f_one_b"),
    ("recipe", lambda: [recipe(layout=["pp"])], "once each"),
    ("chain", lambda: [[split(2)]], "Unpack it"),
]


@pytest.mark.parametrize(("name", "make", "message"), CASES)
def test_refused(name, make, message):
    with pytest.raises(piper.PiperError, match=message) as caught:
        compiled(*make())
    assert str(caught.value).startswith(f"{name}(...) at test_errors.py:")


def test_a_directive_that_returns_nothing():
    def forgetful(graph):
        graph.split(2)

    with pytest.raises(piper.PiperError, match="forgetful returned NoneType"):
        compiled(forgetful)


def test_the_wrong_kind_of_argument():
    graph = piper.synthetic(1)
    for call, message in [
        (lambda: piper.compile(split(2), graph), "function from Graph to Graph"),
        (lambda: piper.simulate(graph, piper.costs.Fixed(1, 1, 1)), "Expected a Plan"),
        (lambda: piper.simulate(piper.compile(graph), {"F": 1}), "Expected costs"),
        (lambda: piper.costs.Fixed(-1, 1, 1), "0 or more seconds"),
        (lambda: piper.launch(piper.compile(graph)), "synthetic graph has no kernels"),
    ]:
        with pytest.raises(piper.PiperError, match=message):
            call()


@pytest.mark.parametrize(
    ("options", "repair"),
    [
        ({}, 'give over="LAYER"'),
        ({"over": "LAYER", "schedule": "dualpipe"}, "Give it at least two microbatches"),
        ({"over": "LAYER", "schedule": "gpipe", "chunks": 2}, "gpipe needs chunks=1"),
    ],
)
def test_a_recipes_first_mistakes(options, repair):
    with pytest.raises(piper.errors.StrategyError, match=repair):
        compiled(recipe(pp=2, **options))
