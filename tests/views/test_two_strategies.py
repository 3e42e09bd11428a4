"""`compare` takes two strategies of one model, and says where the time went."""

import pickle

import pytest

import piper
from piper import PiperError, Timeline, compare, viz
from piper.costs import Fixed
from piper.timelines.data import Details, KernelEvent, TimelineData
from piper.timelines.timeline import data_of
from support.timelines import SIZES, plan_of, recorded

COSTS = Fixed(1, 1, 1)


def step(layers=8, **options):
    options = {"pp": 4, "dp": 1, "microbatches": 8, "schedule": "one_f_one_b"} | options
    return piper.simulate(plan_of(piper.synthetic(layers, **SIZES), **options), COSTS)


def test_it_says_where_the_time_went():
    both = compare(step(), step(schedule="zero_bubble", recompute=True), names=["1F1B", "ZB"])
    changes = {title: each.change for title, each in both.by_cause.items()}
    assert changes == {"recomputation": 16, "pipeline bubble": -6, "compute": 0}
    assert sum(changes.values()) == both.actual.step_time - both.predicted.step_time
    assert both.speedup == pytest.approx(66 / 76) and not both.by_node
    assert repr(both) == "<Comparison: 1F1B 66 s, ZB 76 s, speedup 0.87>"
    text = " ".join(str(both).split())
    assert (
        "step 66 s 76 s +10 s recomputation 0 s 16 s +16 s pipeline bubble 18 s 12 s -6 s" in text
    )
    assert text.endswith(
        "1F1B is 1.15 times as fast as ZB. It saves most on recomputation (16 s), and loses most on "
        "pipeline bubble (6 s)."
    )


@pytest.mark.parametrize("stored", [False, True])
def test_two_orders_of_the_same_nodes_are_two_strategies(stored):
    one, other = step(), step(schedule="gpipe")
    same = piper.simulate(data_of(one).origin.plan, Fixed(2, 1, 1))
    if stored:
        one, other, same = pickle.loads(pickle.dumps([one, other, same]))
    both = compare(one, other)
    assert both.names == ("first", "second") and "equally fast" in str(both)
    assert "MiB +8 MiB" in " ".join(str(both).split())
    assert both.error == 0 and both.by_node["F.r0.m0"] == (1, 1)
    assert compare(one, same).names is None


def test_every_view_takes_it(tmp_path):
    both = compare(step(), step(pp=2, dp=4), names=["deep", "wide"])
    assert "devices 4 8" in " ".join(str(both).split())
    for text in (str(viz.chart(both)), both._repr_html_()):
        assert "deep" in text.lower() and "wide" in text.lower() and "actual" not in text
    assert b"wide" in viz.to_perfetto(both, tmp_path / "step.pftrace").read_bytes()
    assert viz.to_pandas(both).step_time.to_dict() == {"deep": 66, "wide": both.actual.step_time}


def test_recordings_too_but_a_prediction_beside_another_plans_recording_only_by_name():
    gpipe, zero_bubble = recorded(plan_of()), recorded(plan_of(schedule="zero_bubble"))
    assert compare(gpipe, zero_bubble).speedup > 1
    with pytest.raises(PiperError, match=r"(?s)different plans.*names="):
        compare(step(), gpipe)
    assert "Only one of them is a prediction" in " ".join(
        str(compare(step(), gpipe, names=("a", "b"))).split()
    )


def test_different_batches_are_compared_by_their_tokens():
    def with_tokens(timeline, tokens):
        data = data_of(timeline)
        rows = [(row.devices, row.replicas, row.spans) for row in data.rows]
        return Timeline(TimelineData(data.label, rows, data.origin._replace(tokens=tokens)))

    both = compare(with_tokens(step(), 8), with_tokens(step(microbatches=16), 16))
    assert both.speedup == pytest.approx(2 * 66 / 114)
    assert "second is 1.16 times as fast as first by tokens per second" in str(both)


def test_refusals():
    with pytest.raises(PiperError, match="different models: only one has the weight layer4"):
        compare(step(), step(layers=4))
    for names in ("ab", ["a"], ["a", "a"], ["a", ""], [1, 2], {"a", "b"}):
        with pytest.raises(PiperError, match="two different names"):
            compare(step(), step(), names=names)


def test_the_same_names_with_other_shapes_are_another_model():
    small, large = (piper.synthetic(2, weight_bytes=size) for size in (1024, 2048))
    with pytest.raises(PiperError, match="different models: layer0 is"):
        compare(*(piper.simulate(plan_of(graph), COSTS) for graph in (small, large)))


def test_saved_steps_that_differ_only_in_recomputation_are_two_strategies():
    one, other = pickle.loads(pickle.dumps([step(), step(recompute=True)]))
    assert compare(one, other).names == ("first", "second")


def test_a_prediction_of_another_order_is_warned_of(recwarn):
    actual = recorded(plan_of())
    compare(piper.simulate(plan_of(), COSTS), actual)
    assert not recwarn
    with pytest.warns(UserWarning, match="order of their passes"):
        compare(piper.simulate(plan_of(schedule="one_f_one_b"), COSTS), actual)


def test_what_only_one_side_tells_apart_is_no_saving():
    """A recording's kernels do not tell small matmuls from large, nor a file without its plan what
    an all-reduce carries."""
    costs = piper.costs.Roofline(piper.costs.Cluster.h100())
    data = data_of(piper.simulate(plan_of(pp=1, microbatches=1), costs))
    rows = [(row.devices, row.replicas, list(row.spans)) for row in data.rows]
    bounds = {0: {"matmuls": 1.0, "small matmuls": 1.0}}
    detailed = TimelineData("predicted", rows, data.origin, bounds=bounds)
    kernels = [KernelEvent("gemm", span.node.id, 0, span.start, span.end) for span in rows[0][2]]
    plain = TimelineData("actual", rows, details=Details(kernels=kernels))
    causes = compare(Timeline(detailed), Timeline(plain), names=["a", "b"]).by_cause
    assert {"matmuls", "exposed all-reduce"} <= set(causes)
    assert all(both.change == pytest.approx(0, abs=1e-12) for both in causes.values())
