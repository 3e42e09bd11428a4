"""A schedule that torch has dumped trains like the plain model."""

import pytest

import piper
from support.torch_schedules import dump
from support.twins import text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["InterleavedZeroBubble", "DualPipeV"])
def test_a_schedule_of_torchs_trains_like_the_plain_model(pool, twin, tmp_path, name):
    loaded = piper.load_strategy(dump(name, 2, 4, tmp_path / "schedule.csv", "compute_only"))
    plan = twin.plan(piper.recipe(pp=2, dp=2, microbatches=4, over="LAYER", schedule=loaded))
    report = pool.check(plan, twin.batch(text()))
    assert report.ok, report
