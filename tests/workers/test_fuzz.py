"""Random models, losses and strategies equal the plain step on the whole batch, or Piper says why not."""

import dataclasses

import numpy as np
import pytest

from support.fuzz import judge, programs, subjects

QUICK = range(8)
SLOW = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(len(QUICK), 60)]


@pytest.mark.parametrize("seed", [*QUICK, *SLOW])
def test_no_case_is_wrong_crashes_or_is_falsely_refused(pool, seed):
    cases = list(judge.cases(programs.generate(seed), pool))
    assert cases
    assert not [str(case) for case in cases if case.verdict in judge.BAD]


def test_the_judge_sees_a_difference_and_a_false_refusal(pool):
    program = next(
        each
        for each in map(programs.generate, range(1000))
        if (each.framework, each.mixing, each.options["loss_weight"]) == ("torch", "l.sum()", None)
    )

    def verdict(**changes):
        [case] = judge.cases(dataclasses.replace(program, **changes), pool, only=0)
        return case.verdict

    assert verdict() is judge.Verdict.REFUSED
    assert verdict(mixing=None) is judge.Verdict.FALSELY_REFUSED
    averaged = program.options | {"loss_weight": "mean", "across_rows": "microbatch"}
    assert verdict(options=averaged) is judge.Verdict.WRONG


def test_models_that_are_said_to_treat_rows_separately_do():
    for program in map(programs.generate, range(200)):
        if program.framework == "torch" and not program.mixing and not program.one_piece:
            with subjects.realised(program) as subject:
                arrays = subjects.make_batch(np.random.default_rng(0), program.sizes, 3)
                inputs = [subject.batch(arrays)[key] for key in ("ids", "x", "m")]
                for row, logits in enumerate(subject.model(*inputs)[0]):
                    alone, _ = subject.model(*(each[row : row + 1] for each in inputs))
                    assert logits.allclose(alone[0]), program.source
