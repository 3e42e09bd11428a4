"""What the driver works out before it asks anything of a worker."""

import pytest

from piper.errors import BatchError
from piper.runtime.driver.consistency import StepRequest, StepSummary, check_step
from piper.runtime.driver.evaluation import _function_key


@pytest.mark.parametrize("order", [1, -1])
def test_an_array_that_only_some_ranks_have_is_named(order):
    request = StepRequest("evaluate", seed=0, step=0)
    by_rank = [{"x": 1, "mask": 2}, {"x": 1}][::order]
    with pytest.raises(BatchError, match="should hold the same data, but differ in mask"):
        check_step([StepSummary(request, 0, 0, arrays) for arrays in by_rank])


def test_outputs_may_close_over_a_variable_that_has_no_value_yet():
    def outputs(model, batch):
        return model(batch) * scale if "scaled" in batch else model(batch)

    before = _function_key(outputs)
    assert _function_key(outputs) == before
    scale = 2
    assert _function_key(outputs) != before
