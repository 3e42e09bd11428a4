import pytest

import piper
from piper.costs import Fixed


def predicted(stages, microbatches, costs, schedule="one_f_one_b", layers=1):
    strategy = piper.recipe(stages, microbatches=microbatches, over="LAYER", schedule=schedule)
    return piper.simulate(piper.compile(piper.synthetic(stages * layers), strategy, costs), costs)


@pytest.mark.parametrize("schedule", ["gpipe", "one_f_one_b"])
@pytest.mark.parametrize(("p", "m"), [(1, 3), (2, 1), (4, 2), (4, 8), (5, 7)])
def test_the_bubble_without_latency(p, m, schedule):
    timeline = predicted(p, m, Fixed(1, 2, 0.5), schedule, layers=2)
    assert timeline.step_time == pytest.approx((m + p - 1) * 7)
    assert timeline.bubble == pytest.approx((p - 1) / (m + p - 1))


@pytest.mark.parametrize(("p", "m", "c"), [(2, 4, 0.1), (4, 8, 0.3), (4, 4, 50)])
def test_what_latency_adds_to_1f1b(p, m, c):
    wanted = 3 * (m + p - 1) + 2 * c * (m + p - 2 - m / p)
    assert predicted(p, m, Fixed(1, 1, 1, latency=c)).step_time == pytest.approx(wanted)


def test_hops_do_not_queue():
    assert predicted(2, 8, Fixed(1, 1, 1, latency=50), "gpipe").step_time == pytest.approx(27 + 100)


def test_1f1b_holds_one_microbatch_for_each_later_stage():
    events = predicted(4, 12, Fixed(1, 1, 1)).events
    for device in range(4):
        held = peak = 0
        for event in events:
            if event.device == device and event.stream == "compute":
                held += {"F": 1, "B": -1}.get(event.tags.get("PASS"), 0)
                peak = max(peak, held)
        assert peak == 4 - device


def test_compare_says_where_the_error_is():
    comparison = piper.compare(predicted(2, 2, Fixed(1, 1, 1)), predicted(2, 2, Fixed(2, 1, 1)))
    assert comparison.error == pytest.approx(9 / 12 - 1)
    assert comparison.by_kind["F"] == (2, 4)
    assert comparison.by_kind["B"].error == 0
    assert comparison.by_kind["idle"] == (3, 4)
    assert comparison.by_node["F.r1.m0"].error == -0.5
    assert "-25.0%" in str(comparison)


def test_compare_refuses_what_is_no_timeline():
    with pytest.raises(piper.PiperError, match="profile=True"):
        piper.compare(predicted(2, 2, Fixed(1, 1, 1)), None)
