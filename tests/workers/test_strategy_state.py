"""The state of islands and of rules comes back exactly, or is left behind with a warning."""

import json

import pytest
import torch

import piper
from piper import Array, chain, place, recipe, replicate, split, stages, where
from piper.passes.dag import Dag
from piper.runtime.driver.run import workers_of
from support import plain
from support.islands import as_one, copies, islands
from support.twins import TWINS, text

TORCH = TWINS["torch"]
BATCHES = [TORCH.batch(text(seed)) for seed in range(3)]

pytestmark = pytest.mark.filterwarnings("error:.*left behind")


@pytest.mark.parametrize("name", ["torch", pytest.param("jax", marks=pytest.mark.slow)])
def test_every_island_goes_on_under_other_strategies_with_as_many(pool, x64, tmp_path, name):
    twin = TWINS[name]
    batches, graph = [twin.batch(text(i)) for i in range(4)], twin.plan(None, twin.tied).graph
    run = pool.launch(piper.compile(graph, islands(2, zero=3)))
    gradients, losses = twin.named(run.gradients(batches[0])), [run.step(batches[0]).loss]
    run.save(tmp_path)
    run = pool.launch(piper.compile(graph, islands(2, pp=2, dp=2)))
    run.load(tmp_path)
    losses.append(run.step(batches[1]).loss)
    run.switch(piper.compile(graph, chain(place(where(), [3, 1]), replicate(where(), islands=2))))
    losses += [run.step(batch).loss for batch in batches[2:]]
    wanted = as_one(copies(lambda own: twin.plain(twin.tied, own), 2, batches), batches)
    plain.Outcome(losses, gradients, twin.named(run.parameters())).assert_equals(wanted, 1e-9)


@pytest.fixture(scope="module")
def graph():
    model = TORCH.model()
    model["table"].requires_grad_(False)
    return TORCH.plan(None, model=model).graph


@pytest.fixture
def saved(pool, graph, tmp_path):
    run = pool.launch(piper.compile(graph, islands(4)))
    run.step(BATCHES[0])
    run.save(tmp_path)
    return run, tmp_path, run.parameters()


def assert_all_islands_have(run, weights):
    assert run.step(BATCHES[1]).loss == pytest.approx(
        TORCH.loss(weights, BATCHES[1]).item(), rel=1e-9
    )


def test_frozen_weights_are_saved_once(saved):
    manifest = json.loads((saved[1] / "checkpoint.json").read_text())
    assert (manifest["version"], len(manifest["islands"])) == (3, 3)
    assert [key for key in manifest["arrays"] if key.endswith("table")] == ["table"]
    assert "strategy/islands/3/head" in manifest["arrays"]


def test_another_number_of_islands_starts_from_the_first_with_a_warning(pool, graph, saved):
    run, folder, first = saved
    fewer = piper.compile(graph, islands(2))
    with pytest.raises(UserWarning, match="left behind"):  # as an error, it changes nothing
        run.switch(fewer)
    assert run.plan is not fewer
    with pytest.warns(
        UserWarning, match="The run has 4 islands.* 1 to 3 are left behind.\n.* 2 islands"
    ):
        run.switch(fewer)
    assert_all_islands_have(run, first)
    with pytest.warns(UserWarning, match="has 4 islands.*\n.*Give it islands=4 to keep all"):
        run.load(folder)
    assert_all_islands_have(run, first)


def test_a_run_without_islands_gives_its_state_to_each(pool, graph):
    run = pool.launch(piper.compile(graph, recipe(dp=2)))
    run.step(BATCHES[0])
    weights = run.parameters()
    run.switch(piper.compile(graph, islands(2)))
    assert_all_islands_have(run, weights)


def test_readers_of_weights_take_the_first_island_and_say_so(pool, graph, saved):
    _, folder, first = saved
    model = TORCH.model()
    with pytest.warns(UserWarning, match="islands 1 to 3 are left behind"):
        piper.load_checkpoint(folder, model)
    plain.assert_equal(TORCH.named(model), first, 0, "weights")
    with pytest.warns(UserWarning, match="islands 1 to 3 are left behind") as caught:
        run = pool.launch(piper.compile(graph, islands(4)), weights=folder)
    assert len(caught) == 1
    assert_all_islands_have(run, first)


@pytest.mark.slow
def test_calibration_leaves_every_island_and_rule_as_it_was(pool, declared):
    declared["kept"] = Array((2,), "float32", 4)
    run = pool.launch(TORCH.plan(islands(2, dp=2)))
    losses = [run.step(BATCHES[0]).loss]
    before = fill(run, {"kept": 2})
    workers_of(run).visit(lambda w: w.device.index < 2 and w.snapshot())
    fill(run, {"kept": 2, "new": 3}, offset=10)
    workers_of(run).visit(lambda w: w.device.index < 2 and w.restore())
    run.calibrate(steps=1)
    assert held(run) == before
    losses += [run.step(batch).loss for batch in BATCHES[1:]]
    wanted = as_one(copies(lambda own: TORCH.plain(TORCH.loss, own), 2, BATCHES), BATCHES)
    assert losses == pytest.approx(wanted.losses, rel=1e-9)


@pytest.fixture
def declared(monkeypatch):
    """The states of rules that every mesh of every plan declares."""
    arrays = {}
    monkeypatch.setattr(Dag, "rule_states", lambda dag, mesh: dict(arrays))
    return arrays


def fill(run, sizes, offset=0):
    """Gives each device states that hold its number."""
    devices = run.plan.devices

    def on_worker(worker):
        if (index := worker.device.index) in devices:
            for name, size in sizes.items():
                state = torch.full((size,), float(index + offset), device=worker.device.where)
                worker.executor.state.rule_states[name] = state

    workers_of(run).visit(on_worker)
    return held(run)


def held(run):
    devices = run.plan.devices

    def on_worker(worker):
        states = worker.executor.state.rule_states if worker.device.index in devices else {}
        return {name: state.tolist() for name, state in states.items()}

    answers = workers_of(run).visit(on_worker)
    return {device: answers[device] for device in devices}


def two_stages(first, second):
    placed = place(where(PP=0), first), place(where(PP=1), second)
    return chain(stages(2), split(2), *placed, replicate(where()))


def test_every_devices_rule_states_follow_its_place_in_the_mesh(pool, graph, declared, tmp_path):
    declared |= {"error of a/b": Array((2,), "float32", 4), "unused": Array((1,), "float32", 4)}
    run = pool.launch(piper.compile(graph, two_stages([0, 1], [2, 3])))
    before = fill(run, {"error of a/b": 2})
    lasting = workers_of(run).visit(lambda w: len(w.executor.state.lasting()["communication"]))
    assert set(lasting.values()) == {1}
    run.save(tmp_path)
    fill(run, {"error of a/b": 2, "unused": 1}, offset=10)
    run.load(tmp_path)
    assert held(run) == before
    run.switch(piper.compile(graph, two_stages([3, 2], [1, 0])))
    assert held(run) == {3 - device: states for device, states in before.items()}


def test_rule_states_that_a_plan_has_no_place_for_are_named_once(pool, graph, declared, tmp_path):
    declared |= dict.fromkeys(["gone", "grown", "kept"], Array((2,), "float32", 4))
    plan = piper.compile(graph, recipe(dp=2))
    run = pool.launch(plan)
    fill(run, dict.fromkeys(declared, 2))
    run.save(tmp_path)
    with pytest.warns(UserWarning, match="left behind: gone, grown, kept.\n.*starts afresh"):
        piper.load_checkpoint(tmp_path, TORCH.model())
    with pytest.warns(UserWarning, match="The run has .* left behind: gone, grown, kept"):
        run.switch(piper.compile(graph, recipe(dp=4)))
    assert not any(held(run).values())
    del declared["gone"]
    declared["grown"] = Array((3,), "float32", 4)
    run = pool.launch(plan)
    with pytest.warns(UserWarning, match="left behind: gone, grown.\n.*starts afresh") as caught:
        run.load(tmp_path)
    assert len(caught) == 1 and held(run) == {0: {"kept": [0, 0]}, 1: {"kept": [1, 1]}}
