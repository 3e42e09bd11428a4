"""What the user changes after capture: Python values, weights, and the optimizer's state."""

import copy
import functools
import pickle
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn

import piper
from piper import recipe
from piper.errors import CaptureError
from piper.frontends.captured import staleness
from piper.frontends.watching import probes
from piper.graph import ir_of
from support.plain import assert_equal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = np.random.default_rng(0).normal(size=(4, 3))
BETA, STEP = 1.0, 0


class Distilling(nn.Module):
    scale = 1.0

    def __init__(self, width=3):
        super().__init__()
        self.student, self.teacher = nn.Linear(3, width), nn.Linear(3, width).requires_grad_(False)
        self.norm, self.drop = nn.BatchNorm1d(width), nn.Dropout(0.0)
        self.register_buffer("shift", torch.zeros(width))
        self.beta, self.calls, self.log = 1.0, 0, []
        self.double()

    def forward(self, x):
        self.calls += 1
        self.log.append(len(x))
        error = self.drop(self.norm(self.student(x))) - self.teacher(x) + self.shift
        return self.scale * self.beta * error.square().mean()


class Averaged(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.student = nnx.Linear(3, 3, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.0, rngs=rngs)
        self.teacher, self.beta, self.calls = nnx.Variable(jnp.eye(3)), 1.0, 0

    def __call__(self, x):
        self.calls += 1
        error = self.drop(self.norm(self.student(x.astype("float32")))) - x @ self.teacher[...]
        return self.beta * (error**2).mean()


MODELS = [Distilling, pytest.param(Averaged, marks=pytest.mark.slow)]


def call(model, x):
    return model(x)


def captured(model, loss=call, optimizer=None):
    if not isinstance(model, nn.Module):
        return piper.capture(loss, model, X, optimizer=optax.sgd(0.1))
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    return piper.capture(loss, model, torch.tensor(X), optimizer=optimizer)


def plainly(model):
    if isinstance(model, nn.Module):
        return pytest.approx(copy.deepcopy(model)(torch.tensor(X)).item(), rel=1e-9)
    return pytest.approx(float(nnx.clone(model)(X)), rel=1e-6)


# Python values. These tests need no workers, as the check is the driver's.


def helper():
    return BETA


@dataclass(slots=True)
class Slotted:
    beta: float = 1.0


def sources(patch):
    """By label: a function that reads a number, and one that changes it."""
    cell, table, array = 1.0, {"kl": [1.0]}, np.ones(3)
    config, slotted, computed = SimpleNamespace(beta=1.0), Slotted(), SimpleNamespace(w0=1.0)
    settings = ModuleType("settings")
    settings.beta = 1.0

    class Schedule:
        power = 1.0

        def __init__(self):
            self._rate = 1.0

        @property
        def rate(self):
            return self._rate

        def __call__(self):
            return self.rate * self.power

    def rebind():
        nonlocal cell
        cell = 2.0

    def defaulted(*, beta=1.0):
        return beta

    schedule, partial = Schedule(), functools.partial(lambda beta: beta, beta=1.0)
    return {
        "cell": (lambda: cell, rebind),
        "BETA": (helper, lambda: patch.setitem(globals(), "BETA", 2.0)),
        "table['kl'][0]": (lambda: table["kl"][0], lambda: table["kl"].__setitem__(0, 2.0)),
        "array": (lambda: float(array.sum()), lambda: array.__setitem__(1, 2.0)),
        "config.beta": (lambda: config.beta, lambda: setattr(config, "beta", 2.0)),
        "slotted.beta": (lambda: slotted.beta, lambda: setattr(slotted, "beta", 2.0)),
        "computed.w0": (lambda: getattr(computed, f"w{0}"), lambda: setattr(computed, "w0", 2.0)),
        "settings.beta": (lambda: settings.beta, lambda: setattr(settings, "beta", 2.0)),
        "._rate": (schedule, lambda: setattr(schedule, "_rate", 2.0)),
        "Schedule.power": (schedule, lambda: setattr(Schedule, "power", 2.0)),
        "defaulted.__kwdefaults__": (defaulted, lambda: defaulted.__kwdefaults__.update(beta=2.0)),
        ".keywords['beta']": (partial, lambda: partial.keywords.update(beta=2.0)),
    }


def scaled(twin, read):
    model = twin.model({"w": np.ones(3)})
    return captured(model, lambda w, x: read() * (x @ w["w"]).mean())._ir.model


def refused(model, label):
    with pytest.raises(CaptureError, match="has changed since capture") as error:
        staleness.refuse_changes(model)
    assert label in str(error.value).partition(" has changed")[0]


@pytest.mark.parametrize("label", sources(None))
def test_a_number_that_the_loss_names_is_refused_once_it_changes(twin, monkeypatch, label):
    read, change = sources(monkeypatch)[label]
    model = scaled(twin, read)
    staleness.refuse_changes(model)
    change()
    refused(model, label)


@pytest.mark.parametrize(
    "change",
    [
        lambda teacher: teacher.weight.data.mul_(0.5),
        lambda teacher: teacher.load_state_dict(nn.Linear(3, 3).state_dict()),
        lambda teacher: setattr(teacher.weight, "data", teacher.weight + 1),
    ],
)
def test_a_teacher_outside_the_model(change):
    teacher = nn.Linear(3, 3).double().requires_grad_(False)
    model = captured(nn.Linear(3, 3).double(), lambda m, x: (m(x) * teacher(x)).mean())._ir.model
    change(teacher)
    refused(model, "teacher.weight")


@pytest.mark.usefixtures("x64")
def test_a_jax_teacher_and_a_number_in_a_backward_rule():
    teacher, alpha = Averaged().student, [1.0]
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, g: (-alpha[0] * g,))
    loss = jax.jit(lambda w, x: (reverse(x @ w) * teacher(x)).mean())
    model = captured(jnp.eye(3), loss)._ir.model
    alpha[0] = 2.0
    refused(model, "alpha[0]")
    alpha[0] = 1.0
    staleness.refuse_changes(model)
    teacher.kernel[...] *= 2
    refused(model, "teacher.kernel")


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("kind", "path"),
    [(Distilling, each) for each in ("beta", "scale", "drop.p", "norm.momentum")]
    + [(Averaged, each) for each in ("beta", "drop.rate")],
)
def test_an_attribute_of_the_model(kind, path):
    graph = captured(model := kind())
    model.eval()
    *owners, name = path.split(".")
    setattr(functools.reduce(getattr, owners, model), name, 0.5)
    refused(ir_of(graph).model, f"model.{path}")


def test_a_call_of_an_nnx_model_with_dropout_changes_nothing_that_matters():
    model = Averaged()
    model.drop.rate, model.epoch = 0.5, 0
    graph = captured(model)
    model(X)
    model.epoch = 1
    staleness.refuse_changes(ir_of(graph).model)


def test_logs_counters_and_neighbours_cost_no_trace_at_each_step(twin, monkeypatch):
    log, state = [], {"beta": 1.0, "step": 0, "calls": 0}

    def read():
        log.append(len(log))
        state["calls"] += 1
        return state["beta"]

    model, traces = scaled(twin, read), []
    for step in range(12):
        monkeypatch.setitem(globals(), "STEP", step)
        state["step"] = step
        log.clear()
        staleness.refuse_changes(model)
        traces.append(bool(log))
    assert not any(traces[2:])
    state["beta"] = 2.0
    refused(model, "state['beta']")


def test_a_number_that_matters_only_later(twin):
    epoch = 0
    model = scaled(twin, lambda: 2.0 if epoch >= 3 else 1.0)
    for epoch in range(3):  # noqa: B007
        staleness.refuse_changes(model)
    epoch = 3
    refused(model, "epoch")


def test_a_number_that_never_seems_to_matter_is_given_up_by_name(twin, monkeypatch):
    monkeypatch.setattr(staleness, "MOST_HARMLESS", 1)
    step = 0
    model = scaled(twin, lambda: 2.0 if step > 100 else 1.0)
    step = 1
    with pytest.warns(UserWarning, match="The loss reads step, which keeps changing"):
        staleness.refuse_changes(model)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("kind", [Distilling, Averaged])
def test_a_counter_that_the_loss_computes_with(kind):
    graph = captured(model := kind(), lambda m, x: m(x) * m.calls)
    with pytest.warns(UserWarning, match=r"changes model\.calls and computes with it"):
        staleness.refuse_changes(ir_of(graph).model)
    assert model.calls == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex128, torch.bool])
def test_a_write_through_data_shows_in_a_tensor_of_any_size_and_layout(dtype):
    large = torch.ones(600, 600, dtype=dtype)
    arrays = {"large": large, "transposed": large.T, "empty": large[:0], "scalar": large[0, 0]}
    arrays |= {"gaps": np.ones((4, 4))[:, ::2], "meta": large.to("meta"), "none": np.array([None])}
    watched = probes.Probes(arrays)
    assert not watched.written()
    large.data.zero_()
    arrays["gaps"][3, 1] = 0
    assert watched.written().keys() == {"large", "transposed", "scalar", "gaps"}


# With workers


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("kind", MODELS)
def test_steps_refuse_a_new_value_until_a_switch_and_evaluation_takes_it(pool, kind):
    model, x = kind(), torch.tensor(X)
    run = pool.launch(piper.compile(captured(model)))
    before = run.evaluate(x).loss
    model.beta = 3.0
    assert run.evaluate(x).loss == pytest.approx(3 * before, rel=1e-9)
    for method in (run.step, run.gradients):
        with pytest.raises(
            CaptureError, match=r"model\.beta has changed since capture, from 1.0 to 3.0"
        ):
            method(x[:3])
    run.switch(piper.compile(captured(model)))
    assert run.step(x).loss == plainly(model)


def test_an_average_of_the_student_trains_as_in_a_plain_loop(pool):
    def average(model):
        for ours, theirs in zip(
            model.teacher.parameters(), model.student.parameters(), strict=True
        ):
            ours.data.mul_(0.5).add_(theirs.data, alpha=0.5)
        with torch.no_grad():
            model.student.weight.clamp_(-0.3, 0.3)
        model.shift = model.shift + 0.1
        model.norm.reset_running_stats()

    model, x = Distilling(), torch.tensor(X)
    plain = copy.deepcopy(model)
    optimizer, run = (
        torch.optim.SGD(plain.parameters(), 0.1),
        pool.launch(piper.compile(captured(model))),
    )
    for _ in range(3):
        optimizer.zero_grad()
        (loss := plain(x)).backward()
        optimizer.step()
        assert run.step(x).loss == pytest.approx(loss.item(), rel=1e-9)
        run.write_back()
        average(model)
        average(plain)
    assert_equal(run.write_back().state_dict(), plain.state_dict(), 1e-9, "weights")


@pytest.mark.usefixtures("x64")
def test_frozen_jax_weights_take_effect(pool):
    run = pool.launch(piper.compile(captured(model := Averaged())))
    run.step(X)
    run.write_back()
    model.teacher[...] = model.student.kernel[...]
    assert run.step(X).loss == plainly(model)

    def loss(w, x):
        return ((x @ w["student"] - w["fixed"]["shift"]) ** 2).mean() * w["fixed"]["scale"]

    weights = {"student": jnp.ones(3), "fixed": {"shift": np.zeros(1), "scale": 1.0}}
    graph = piper.capture(loss, weights, X, optimizer=optax.sgd(0.0), trainable="student")
    run = pool.launch(piper.compile(graph, recipe(dp=2, zero=3)))
    weights["fixed"]["shift"] += 2
    weights["fixed"]["scale"] = 0.5
    assert run.step(X).loss == pytest.approx(float(loss(weights, X)), rel=1e-9)
    weights["student"] *= 2
    with pytest.warns(UserWarning, match="The change to student in your model does not reach"):
        run.step(X)


def test_a_write_to_what_is_out_of_date_is_warned_of(pool, tmp_path):
    model, x = Distilling(), torch.tensor(X)
    run = pool.launch(piper.compile(captured(model)))
    run.step(x)
    before = run.parameters()
    model.student.bias.data.add_(1)
    model.norm.running_mean.zero_()
    with pytest.warns(UserWarning, match="change to norm.running_mean.* student.bias") as seen:
        assert_equal(run.parameters(), before, 0, "weights")
    assert seen[0].filename == __file__
    nn.init.zeros_(model.student.weight)
    run.set_parameters({"student.weight": model.student.weight})
    assert not run.parameters()["student.weight"].any()
    run.step(x)
    model.teacher.weight.lerp_(model.student.weight.detach(), 0.5)
    with pytest.warns(UserWarning, match="teacher.weight from your model, whose trained weights"):
        run.save(tmp_path)
    run = pool.launch(piper.compile(captured(model := Distilling())), tmp_path)
    model.teacher.bias.mul_(2)
    model.shift.add_(1)
    with pytest.warns(UserWarning, match="over teacher.bias from your model, where it had other"):
        run.step(x)
    model.teacher.bias = None
    with pytest.warns(UserWarning, match="no longer has teacher.bias"):
        run.step(x)


def test_a_write_to_the_optimizer_is_warned_of(pool):
    model, x = Distilling(), torch.tensor(X)
    optimizer, weight = torch.optim.Adam(model.parameters()), model.student.weight
    fresh = copy.deepcopy(optimizer.state_dict())
    model(x).backward()
    optimizer.step()
    plan = piper.compile(captured(model, optimizer=optimizer))
    for write in (
        lambda: optimizer.state[weight]["exp_avg"].zero_(),
        lambda: optimizer.load_state_dict(fresh),
        lambda: optimizer.state.clear(),
        lambda: optimizer.state[weight].update(step=torch.tensor(5.0)),
    ):
        run = pool.launch(plan)
        write()
        with pytest.warns(UserWarning, match=r"optimizer\.state has been written to since launch"):
            run.parameters()
    assert b"piper" not in pickle.dumps(optimizer)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("kind", [Distilling, Averaged])
def test_an_ordinary_loop_raises_no_alarm(pool, tmp_path, kind):
    model, x, is_torch = kind(), torch.tensor(X), kind is Distilling
    optimizer = torch.optim.Adam(model.parameters()) if is_torch else None
    plan = piper.compile(captured(model, optimizer=optimizer))
    undisturbed = pool.launch(plan)
    wanted = [undisturbed.step(x).loss for _ in range(5)], undisturbed.buffers()
    run = pool.launch(plan)

    def by_hand():
        if is_torch:
            model.load_state_dict(run.parameters() | run.buffers(), strict=False)
            assert not optimizer.state[model.student.weight]

    def reload():
        run.save(tmp_path)
        run.load(tmp_path)

    losses = []
    for between in (model.eval, run.write_back, reload, by_hand, lambda: run.switch(plan)):
        losses.append(run.step(x).loss)
        model.train()
        model(x).backward() if is_torch else model(X)
        model.last_loss = losses[-1]
        between()
    assert losses == wanted[0]
    assert_equal(run.buffers(), wanted[1], 0, "buffers")
