"""Every schedule against the closed forms and tables that its authors published."""

import runpy
from pathlib import Path

import pytest

import piper
from piper import chain, place, recipe, schedules, split, stages, where
from piper.costs import Fixed

V_HALF = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "v_half.py"))


def predicted(schedule, p, m, costs, chunks=None):
    """`costs` are for all of a device's layers together."""
    v = chunks or (2 if schedule in ("interleaved", "zero_bubble_v", "dualpipe_v") else 1)
    costs = Fixed(costs.F / v, costs.BI / v, costs.BW / v, costs.latency)
    strategy = recipe(p, microbatches=m, schedule=schedule, over="LAYER", chunks=chunks)
    return piper.simulate(piper.compile(piper.synthetic(p * v), strategy, costs), costs)


def peak_chunks(timeline):
    """The most stage-microbatches that any device holds between F and the end of the backward."""
    held, peak = dict.fromkeys(timeline.devices, 0), 0
    for event in timeline.events:
        if event.tags["KIND"] == "compute":
            held[event.device] += {"F": 1, "B": -1, "BW": -1, "BI": 0}[event.tags["PASS"]]
            peak = max(peak, held[event.device])
    return peak


F, I, W = 1.0, 1.2, 0.7  # noqa: E741
T = F + I + W


@pytest.mark.parametrize(("p", "m"), [(2, 4), (4, 8), (6, 18)])
@pytest.mark.parametrize("c", [0, 0.01])
def test_closed_forms(p, m, c):
    costs = Fixed(F, I, W, c)
    h1, h2 = (predicted(name, p, m, costs) for name in ("zero_bubble", "zero_bubble_h2"))
    if p > 2:  # with two devices, part of the latency hides
        assert h1.step_time - m * T == pytest.approx((p - 1) * (F + I - W + 4 * c))
    assert m * T / (1 - h2.span_bubble) - m * T == pytest.approx((p - 1) * (F + I - 2 * W + 2 * c))
    assert (peak_chunks(h1), peak_chunks(h2)) == (p, 2 * p - 1)
    for v in (2, 3):
        looped = predicted("interleaved", p, m, costs, chunks=v)
        assert looped.step_time - m * T == pytest.approx((p - 1) * T / v + 2 * c * (p * v - 1))
        assert peak_chunks(looped) == v * p + p - 1


def test_equal_passes():
    names = ("one_f_one_b", "interleaved", "zero_bubble", "zero_bubble_h2", "zero_bubble_v")
    timelines = [predicted(name, 4, 8, Fixed(1, 1, 1)) for name in names]
    assert [each.step_time for each in timelines[:4]] == [33, 28.5, 27, 27]
    assert [each.span_bubble for each in timelines[3:]] == [0, 0]
    assert peak_chunks(timelines[4]) == 2 * 4


@pytest.mark.parametrize(
    ("p", "m", "costs", "v", "rates"),
    [
        (8, 24, Fixed(18.522, 18.086, 9.337, 0.601), 3, (0.2431, 0.1585, 0.1083, 0.1090)),
        (8, 64, Fixed(18.546, 18.097, 9.321, 0.762), 3, (0.1240, 0.0674, 0.0444, 0.0461)),
        (8, 24, Fixed(29.718, 29.444, 19.927, 0.527), 4, (0.2347, 0.1323, 0.0698, 0.0827)),
        (8, 64, Fixed(29.935, 29.621, 19.388, 0.535), 4, (0.1091, 0.0554, 0.0294, 0.0328)),
        (16, 48, Fixed(11.347, 11.248, 8.132, 0.377), 3, (0.2552, 0.1397, 0.0672, 0.1136)),
        *(
            pytest.param(*row, marks=pytest.mark.slow)
            for row in [
                (16, 128, Fixed(11.325, 11.308, 8.109, 0.378), 3, (0.1251, 0.0576, 0.0266, 0.0459)),
                (32, 96, Fixed(10.419, 10.207, 7.715, 0.408), 2, (0.2646, 0.1421, 0.0641, 0.1528)),
                (32, 256, Fixed(10.402, 10.248, 7.698, 0.460), 2, (0.1352, 0.0594, 0.0257, 0.0641)),
            ]
        ),
    ],
)
def test_the_published_table(p, m, costs, v, rates):
    """Qi et al., Zero Bubble Pipeline Parallelism (arXiv 2401.10241), Table 5. The interleaved
    rates are recomputed with the dependencies from the last device to the first."""
    got = [
        predicted(name, p, m, costs) for name in ("one_f_one_b", "zero_bubble", "zero_bubble_h2")
    ]
    got.append(predicted("interleaved", p, m, costs, chunks=v))
    assert [each.span_bubble for each in got] == pytest.approx(rates, abs=5e-5)


@pytest.mark.parametrize(("p", "m", "step_time"), [(2, 4, 25), (4, 10, 63), (8, 20, 127)])
def test_dualpipe(p, m, step_time):
    """DeepSeek's formula gives 26, 66 and 134 for pairs that start together; these start apart."""
    half = predicted("dualpipe_v", p, m, Fixed(2, 2, 2))
    whole = predicted("dualpipe", 2 * p, 2 * m, Fixed(1, 1, 1))
    assert half.step_time == step_time
    assert whole.step_time <= 6 * m + 2 * (p - 1)
    assert peak_chunks(half) == peak_chunks(whole) == 2 * p + 1


@pytest.mark.parametrize("schedule", schedules.NAMES)
def test_any_number_of_microbatches_and_every_pass_is_ordered(schedule):
    for p in (2, 4) if schedule == "dualpipe" else (1, 2, 3, 4):
        for m in range(1 + (schedule == "dualpipe"), 2 * p + 4):
            chunks = 3 if schedule in ("interleaved", "layer_major") and m % 2 else None
            strategy = recipe(p, microbatches=m, schedule=schedule, over="LAYER", chunks=chunks)
            graph = piper.compile(piper.synthetic(3 * p), strategy).graph
            selectors = [
                s for order in graph._ir.orders for step in order.steps for s in step.members
            ]
            ordered = [n.id for s in selectors for n in graph.select(s & where(KIND="compute"))]
            assert sorted(ordered) == sorted(n.id for n in graph.select(where(KIND="compute")))


def test_layer_major_on_one_device():
    strategy = chain(split(2), schedules.layer_major())
    events = piper.simulate(piper.compile(piper.synthetic(2), strategy), Fixed(1, 1, 1)).events
    assert [event.node for event in events[:8]] == [
        *("F.r0.m0", "F.r0.m1", "F.r1.m0", "F.r1.m1"),
        *("B.r1.m0", "B.r1.m1", "B.r0.m0", "B.r0.m1"),
    ]


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (recipe(3, microbatches=6, schedule="dualpipe", over="LAYER"), "an even number of stages"),
        (recipe(2, microbatches=1, schedule="dualpipe", over="LAYER"), "at least two microbatches"),
        (
            chain(
                stages(4),
                place(where(PP=[1, 3]), 1),
                place(where(PP=[0, 2]), 0),
                split(4),
                schedules.dualpipe_v(),
            ),
            r"in a V.*are on \[0\], \[1\], \[0\], \[1\]",
        ),
        (
            chain(
                stages(3),
                place(where(), 0),
                place(where(PP=1), 1),
                split(4),
                schedules.interleaved(),
            ),
            "equally many stages",
        ),
    ],
)
def test_a_schedule_says_what_it_needs(strategy, message):
    with pytest.raises(piper.PiperError, match=message):
        piper.compile(piper.synthetic(6), strategy)


@pytest.mark.parametrize("p", [2, 3, 4, 7, 8])
def test_the_example_v_half_halves_memory_and_the_bubble(p):
    costs = Fixed(0.5, 0.5, 0.5)
    plan = piper.compile(piper.synthetic(2 * p), V_HALF["strategy"](p, 4 * p), costs)
    timeline = piper.simulate(plan, costs)
    assert peak_chunks(timeline) <= 2 * ((p + 2) // 2)
    assert timeline.bubble < predicted("one_f_one_b", p, 4 * p, Fixed(1, 1, 1)).bubble or p == 2
