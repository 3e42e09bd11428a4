"""The split into F, BI and BW, on a joint graph of no framework."""

from typing import NamedTuple

import pytest

from piper.frontends.partition.passes import JointGraph, PassSignature, split_passes


class Line(NamedTuple):
    outputs: str
    inputs: str


# y = tanh(x @ w.T). Each letter is a value, and "1" is a constant.
VIEW, MATMUL, TANH = Line("t", "w"), Line("h", "xt"), Line("y", "h")
THROUGH_TANH, FOR_INPUT, FOR_WEIGHT = Line("d", "gy1"), Line("X", "dt"), Line("W", "dx")
JOINT = JointGraph(
    [VIEW, MATMUL, TANH, THROUGH_TANH, FOR_INPUT, FOR_WEIGHT],
    inputs=["x"],
    weights=["w"],
    cotangents=["g"],
    outputs=["y"],
    input_gradients=["X"],
    weight_gradients=["W"],
)


def test_each_statement_goes_to_the_first_pass_that_needs_it_and_a_view_to_all():
    passes = split_passes(JOINT, {VIEW}, lambda line: True)
    assert passes.bodies == {
        "F": [VIEW, MATMUL, TANH],
        "BI": [VIEW, THROUGH_TANH, FOR_INPUT],
        "BW": [FOR_WEIGHT],
        "B": [VIEW, THROUGH_TANH, FOR_INPUT, FOR_WEIGHT],
    }


@pytest.mark.parametrize(
    ("pass_", "signature"),
    [
        ("F", PassSignature(["x", "w"], ["y"], kept=["y", "x"])),
        ("B", PassSignature(["y", "x", "g", "w"], ["X"], accumulated=["W"])),
        ("BI", PassSignature(["y", "x", "g", "w"], ["X"], kept=["d", "x"])),
        ("BW", PassSignature(["d", "x"], accumulated=["W"])),
    ],
)
def test_signatures(pass_, signature):
    assert split_passes(JOINT, {VIEW}, lambda line: True).signature(pass_) == signature


def test_what_is_not_saved_is_computed_again():
    passes = split_passes(JOINT, {VIEW}, lambda line: line == MATMUL)
    assert passes.saved == ["h", "x"]
    assert passes.bodies["BI"] == [VIEW, TANH, THROUGH_TANH, FOR_INPUT]
