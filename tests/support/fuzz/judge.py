"""Runs a program under its strategies, and says of each case whether Piper did right."""

import enum
import traceback
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random

import numpy as np

import piper
from piper.errors import BatchError, PiperError, PlanError, WorkerError
from support.fuzz import strategies
from support.fuzz.subjects import RATE, Step, make_batch, realised

TOLERANCE = 1e-8


class Verdict(enum.Enum):
    RIGHT = "right"
    """It equals the plain step on the whole batch."""
    WARNED = "warned"
    """It mixes rows, and Piper said that it is taken per microbatch."""
    REFUSED = "refused"
    """It mixes rows, and Piper raised a `BatchError`."""
    UNSUPPORTED = "unsupported"
    """Piper refused it for another reason, such as a layer that tensor parallelism cannot cut."""
    WRONG = "wrong"
    CRASHED = "crashed"
    FALSELY_REFUSED = "falsely refused"
    """It treats rows separately, but got the refusal or the warning of one that mixes them."""


BAD = (Verdict.WRONG, Verdict.CRASHED, Verdict.FALSELY_REFUSED)


@dataclass(frozen=True)
class Case:
    seed: int
    number: int
    strategy: str
    verdict: Verdict
    detail: str = ""

    def __str__(self):
        detail = " ".join(self.detail.split())[:400]
        return (
            f"{self.verdict.value}: seed {self.seed} case {self.number}: {detail} | {self.strategy}"
        )


def cases(program, pool, only=None):
    """Each of the program's cases, or `only` the one of that number."""
    random = Random(f"cases {program.seed}")
    chosen = strategies.choose(random, program)
    with realised(program) as subject:
        batches = _batches(random, subject)
        wanted = subject.plain_steps(batches)
        try:
            with _warnings_of_microbatches() as at_capture:
                graph = subject.capture(batches[0])
        except Exception as error:
            yield Case(program.seed, 0, "capture", *_of_error(program, error))
            return
        for number, strategy in enumerate(chosen):
            if only in (None, number):
                # The later batch may have to be traced, so only one number of pieces gets it.
                steps = 2 if number % 2 == 0 and strategy.pieces == chosen[0].pieces else 1
                pairs = list(zip(batches, wanted, strict=True))[:steps]
                verdict = _judge(subject, graph, strategy, pairs, pool, at_capture)
                yield Case(program.seed, number, strategy.source, *verdict)
                if verdict[0] is Verdict.CRASHED:
                    return  # its other cases would too, and new workers take long to start


def _batches(random, subject):
    """The batch that is captured, and a later one that may have another size."""
    program = subject.program
    rows = later = program.sizes["B"]
    if random.random() < 0.3:
        later = random.choice([2, 4, 6, 10] if program.mixing else [1, 2, 3, 7, 9])
    arrays = np.random.default_rng(program.seed)
    return [subject.batch(make_batch(arrays, program.sizes, count)) for count in (rows, later)]


@contextmanager
def _warnings_of_microbatches():
    messages = []

    def note(message, category, *_):
        if issubclass(category, UserWarning) and "microbatch" in str(message):
            messages.append(str(message))

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        yield messages


def _judge(subject, graph, strategy, pairs, pool, at_capture):
    program = subject.program
    with _warnings_of_microbatches() as said:
        said += at_capture
        try:
            run = pool.launch(piper.compile(graph, strategy.build()))
            for batch, wanted in pairs:
                differences = _differences(_step(subject, run, batch), wanted)
                if said and not program.mixing:
                    return Verdict.FALSELY_REFUSED, said[0]
                if differences and said and strategy.pieces > 1:
                    return Verdict.WARNED, said[0]
                if differences:
                    place = f"step {run.step_count}, {len(batch['m'])} rows"
                    mixing = program.mixing or "nothing"
                    return Verdict.WRONG, f"{place}: {', '.join(differences[:3])}; mixes: {mixing}"
        except Exception as error:
            return _of_error(program, error)
    return Verdict.RIGHT, ""


def _step(subject, run, batch):
    gradients, result = run.gradients(batch), run.step(batch)
    aux = {name: np.asarray(value) for name, value in (result.aux or {}).items()}
    return Step(result.loss, aux, subject.named(gradients), subject.named(run.parameters()))


def _of_error(program, error):
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, WorkerError):
        return Verdict.CRASHED, f"WorkerError: ...{str(error)[-350:]}"
    if isinstance(error, PlanError) or not isinstance(error, PiperError):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return Verdict.CRASHED, f"{frame.filename}:{frame.lineno}: {text}"
    if isinstance(error, BatchError):
        return Verdict.REFUSED if program.mixing else Verdict.FALSELY_REFUSED, text
    return Verdict.UNSUPPORTED, text


def _differences(got, wanted):
    """Gradients and updates are measured against the largest gradient, as some are only rounding."""
    largest = max(1e-3, *(np.linalg.norm(each) for each in wanted.gradients.values()))
    errors = {"the loss": _distance(got.loss, wanted.loss) / max(abs(wanted.loss), 1e-3)}
    for name, value in wanted.aux.items():
        size = max(np.linalg.norm(value), 1e-3)
        errors[f"aux {name}"] = _distance(got.aux.get(name, np.nan), value) / size
    for name, weight in wanted.weights.items():
        ours, theirs = (step.gradients.get(name, np.zeros_like(weight)) for step in (got, wanted))
        errors[f"the gradient of {name}"] = _distance(ours, theirs) / largest
        errors[f"the weight {name}"] = _distance(got.weights[name], weight) / (largest * RATE)
    return [
        f"{name} is off by {error:.1e}" for name, error in errors.items() if not error <= TOLERANCE
    ]


def _distance(got, wanted):
    if np.shape(got) != np.shape(wanted):
        return np.inf
    return np.linalg.norm(np.asarray(got, float) - np.asarray(wanted, float))
