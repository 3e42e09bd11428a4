"""The errors of predictions, and how many pairs of runs they put in the right order."""

from itertools import permutations
from statistics import fmean, median
from typing import NamedTuple

from training import Run


class Prediction(NamedTuple):
    """A run, with the relative errors of what is predicted for it."""

    run: Run
    error: float
    error_of_presets: float | None = None
    """With the presets alone, where the run's attention kernel or network amends those."""
    memory_error: float | None = None

    def __str__(self):
        memory = "" if self.memory_error is None else f", memory {self.memory_error:+.1%}"
        return f"{self.run.settings}: {self.error:+.1%}{memory}"


def predict(run, training):
    error = training.seconds(training.amended_costs()) / run.seconds - 1
    of_presets = of_memory = None
    if training.amends_presets:
        of_presets = training.seconds(training.costs(training.cluster)) / run.seconds - 1
    if run.peak_bytes:
        of_memory = training.peak_bytes() / run.peak_bytes - 1
    return Prediction(run, error, of_presets, of_memory)


def ranked(runs, errors, spread):
    """Of the pairs in one job that differ by more than `spread`: those in the right order, and all."""
    right = pairs = 0
    for (slow, slow_error), (fast, fast_error) in permutations(zip(runs, errors, strict=True), 2):
        ratio = slow.seconds / slow.tokens / (fast.seconds / fast.tokens)
        if slow.job == fast.job and ratio > 1 + spread:
            pairs += 1
            right += ratio * (1 + slow_error) > 1 + fast_error
    return right, pairs


def _errors(errors):
    sizes = list(map(abs, errors))
    return (
        f"median {median(sizes):.1%}, mean {fmean(sizes):.1%}, bias {fmean(errors):+.1%}, "
        f"worst {max(errors, key=abs):+.1%}"
    )


def summary(predictions, spread):
    """Lines on the predictions of one table."""
    runs, errors, of_presets, of_memory = zip(*predictions, strict=True)
    for label, own in (("time", errors), ("time by the presets alone", of_presets)):
        if None not in own:
            right, pairs = ranked(runs, own, spread)
            yield f"  {label}: {_errors(own)}; {right} of {pairs} pairs in the right order"
    if None not in of_memory:
        yield f"  memory: {_errors(of_memory)}"
