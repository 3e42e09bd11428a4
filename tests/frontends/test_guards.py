"""Assertions on data become checks on the host or are left out, and real branches are refused."""

import logging
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F

import piper
from piper.errors import BatchError, CaptureError
from piper.frontends.captured.checks import check_batch
from piper.frontends.captured.microbatching import BatchSplitter
from piper.frontends.pytorch.capture.branches import Guard, guard_at
from piper.graph import ir_of

HERE = r"test_guards.py:\d+"
logger = logging.getLogger(__name__)


class Condition:
    """Keeps what the first test of it is taken for."""

    def __init__(self):
        self.guards = []

    def __bool__(self):
        self.guards.append(guard_at(sys._getframe(1)))
        return bool(self.guards[0] and self.guards[0].answer)


BODIES = {
    "assert c, 'words'": Guard(True, True),
    "assert not c": Guard(False, True),
    "assert flag and c and flag": Guard(True, True),
    "assert all(each for each in [c])": Guard(True, True),
    "if flag and c:\n  logger.error('x')\n  raise ValueError(f'{x}' if x else '')": Guard(
        False, True
    ),
    "if c:\n  x += 1\nelse:\n  raise ValueError": Guard(True, True),
    "bad = not bool(c)\nif bad:\n  raise ValueError": Guard(True, True),
    "for i in range(2):\n  if any([c]):\n    raise ValueError": Guard(False, True),
    "assert c or x": Guard(True, False),
    "assert any([c])": Guard(True, False),
    "if c and not flag:\n  raise ValueError": Guard(False, False),
    "if c:\n  print(x, end='')": Guard(False, False),
    "if not c:\n  text = f'{x}'\n  logging.getLogger().info(text)\nif flag:\n  x += 1": Guard(
        True, False
    ),
    "for i in range(2):\n  if c:\n    warnings.warn('x')\nreturn x": Guard(False, False),
    "if c:\n  x += 1\nreturn x": None,
    "if c:\n  print(x)\n  return 0\nreturn x": None,
    "if c:\n  flag = False\nif flag:\n  return 1": None,
    "if c:\n  [].append(x)": None,
    "if (c and x) or flag:\n  return 1": None,
    "for i in range(2):\n  if c:\n    continue\n  x += 1": None,
    "bad = bool(c)\nif bad:\n  print(x)\nreturn bad": None,
    "return 1 if c else 2": None,
    "return c or x": None,
    "while c:\n  x += 1": None,
}


def test_a_guard_is_told_from_a_branch_with_no_source_at_hand():
    def guard_in(body):
        namespace, condition = dict(globals()), Condition()
        exec("def function(c, x=0, flag=True):\n " + body.replace("\n", "\n "), namespace)
        namespace["function"](condition)
        return condition.guards[0]

    assert {body: guard_in(body) for body in BODIES} == BODIES


def batch_of(rows=4):
    return {"x": torch.randn(rows, 2), "labels": torch.arange(rows) % 3}


def capture_with(guard):
    def loss(model, batch):
        hidden = model(batch["x"])
        guard(hidden, batch["labels"])
        return hidden.square().mean()

    model = torch.nn.Linear(2, 3)
    return piper.capture(loss, model, batch_of(), optimizer=torch.optim.SGD(model.parameters()))


def check(graph, batch, microbatches=2):
    ir = ir_of(piper.split(microbatches)(graph))
    read = ir.model.read(batch)
    drafts = BatchSplitter(ir.model, ir.trace, 1, microbatches).drafts(read, [0])
    check_batch(ir.model, read, drafts, {})


def asserts(hidden, labels):
    assert labels.min() >= 0
    assert not (labels > 2).any()


def raises(hidden, labels):
    if labels.max().item() >= 3:
        raise ValueError(f"{labels.max()} is no class")


def compares(hidden, labels):
    if not torch.equal(labels, labels % 3) or 9 in labels:
        raise ValueError


ASSERTIONS = {
    "assert": asserts,
    "raise": raises,
    "equal": compares,
    "_check": lambda h, labels: torch._check(labels.max().item() < 3),
    "_check of a size": lambda h, labels: torch._check_value(h[labels > 2].numel() == 0),
    "_check_tensor_all": lambda h, labels: torch._check_tensor_all(labels < 3),
    "_assert": lambda h, labels: torch._assert((labels < 3).all(), "no class"),
    "_assert_async": lambda h, labels: torch._assert_async((labels < 3).all()),
    "within torch": lambda h, labels: F.gaussian_nll_loss(h, h, 3.0 - labels),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ASSERTIONS)
def test_an_assertion_on_the_batch_is_checked_at_each_step(name):
    graph = capture_with(ASSERTIONS[name])
    check(graph, batch_of())
    with pytest.raises(BatchError, match=f"fails the check at {HERE}. Nothing was changed"):
        check(graph, batch_of() | {"labels": torch.tensor([0, 1, 2, 7])})


@pytest.mark.slow
def test_a_check_is_about_the_whole_batch():
    def has_a_two(hidden, labels):
        assert (labels == 2).any(), "no two"

    graph = capture_with(has_a_two)
    check(graph, batch_of())
    check(graph, batch_of(3))
    with pytest.raises(BatchError, match=r"assert \(labels == 2\).any\(\)"):
        check(graph, batch_of(2))


def asserts_on_results(hidden, labels):
    assert hidden.abs().max() < 100


def logs(hidden, labels):
    if (labels > 5).any():
        logger.warning("labels up to %s", labels.max().item())


def clamps(hidden, labels):
    if torch.isinf(hidden).any() or not torch.isfinite(hidden).all():
        hidden.clamp_(-1e30, 1e30)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guard", "words"),
    [
        (asserts_on_results, f"The check at {HERE} is left out"),
        (lambda h, labels: torch._check(labels.unique().numel() < 9), f"check at {HERE} is left"),
        (logs, f"What {HERE} prints, logs or checks is left out"),
        (clamps, f"not finite at {HERE} is left out"),
    ],
)
def test_other_guards_are_left_out_with_one_warning(guard, words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        piper.compile(capture_with(guard), piper.split(2))
    [warning] = caught
    with pytest.warns(UserWarning, match=words):
        warnings.warn(warning.message, stacklevel=1)


@pytest.mark.slow
def test_a_branch_for_a_batch_that_is_not_finite_is_never_skipped():
    def loss(model, batch):
        x = batch["x"].nan_to_num() if batch["x"].isnan().any() else batch["x"]
        return model(x).mean()

    model = torch.nn.Linear(2, 3)
    graph = piper.capture(loss, model, batch_of(), optimizer=torch.optim.SGD(model.parameters()))
    with pytest.raises(BatchError, match=f"takes the branch .* at {HERE}"):
        check(graph, batch_of() | {"x": torch.full((4, 2), torch.nan)})


@pytest.mark.slow
def test_a_branch_for_an_empty_mask_is_never_skipped():
    def doubling(mask_of):
        def guard(hidden, labels):
            if hidden[mask_of(hidden, labels)].numel():
                hidden *= 2

        return guard

    graph = capture_with(doubling(lambda hidden, labels: labels == 2))
    check(graph, batch_of())
    with pytest.raises(BatchError, match=f"a mask that picks nothing at {HERE}"):
        check(graph, batch_of(2))
    with pytest.raises(CaptureError, match=f"whether a mask picks anything.*{HERE}"):
        capture_with(doubling(lambda hidden, labels: hidden > 0))


@pytest.mark.slow
def test_a_real_branch_is_refused():
    def scales(hidden, labels):
        if hidden.sum() > 0:
            logger.info("scaling")
            hidden *= 2

    with pytest.raises(CaptureError, match=f"at {HERE}: Python needs the value"):
        capture_with(scales)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_branch_on_a_draw_is_taken_if_its_probability_is_zero():
    def dropping(probability):
        def guard(hidden, labels):
            if torch.rand([]) < probability or not torch.empty(1).uniform_().item() > probability:
                hidden *= 0

        return guard

    capture_with(dropping(0.0))
    with pytest.raises(CaptureError, match=f"random number at {HERE}(.|\n)*probability to 0"):
        capture_with(dropping(0.5))


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_insides_of_export_are_where_they_were():
    """It takes each function of `export_internals` once."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    def guard(hidden, labels):
        assert (labels < 3).all()
        torch._check(labels.sum().item() < 9)
        torch.nn.Identity().float()
        with TransformGetItemToIndex():
            hidden += torch.vmap(lambda row: labels[row].expand(3), out_dims=1)(torch.arange(4)).T
        if (picked := hidden[labels > 0]).numel():
            hidden[labels > 0] = picked * F.smooth_l1_loss(picked, -picked) / labels.max().item()
        hidden += hidden[labels > 0].view(2, 3).sum(0)

    checks = ir_of(capture_with(guard)).model.whole_specialization.traced.meta.early_checks
    assert [each.kind for each in checks] == ["assertion", "assertion", "empty", "assertion"]
