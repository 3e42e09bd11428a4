"""A third frontend gets tensor parallelism, experts and optimizer costs on public names alone."""

import ast
import importlib
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import piper
from piper import frontends, recipe, where
from piper.errors import CaptureError, StrategyError
from piper.graph import ir_of
from support.plain import assert_equal

EXAMPLE = Path(__file__).parents[2] / "examples/numpy_frontend"
RANDOM = np.random.default_rng(0)
BATCH = {name: RANDOM.normal(size=(8, 4)) for name in "xy"}


@pytest.fixture
def numpy_frontends(tmp_path, monkeypatch):
    """The example's two modules, with their entry points as an installation would leave them."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    entries = (f"{k} = {v}" for k, v in project["entry-points"]["piper.frontends"].items())
    metadata = tmp_path / "example-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: example\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("\n".join(["[piper.frontends]", *entries]))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    return importlib.import_module("numpy_frontend"), importlib.import_module("numpy_parallel")


def normal(**shapes):
    return {name: RANDOM.normal(size=shape) / 2 for name, shape in shapes.items()}


def assert_trains_like(plan, model, plain_forward):
    weights = {name: torch.tensor(weight, requires_grad=True) for name, weight in model.items()}
    optimizer = torch.optim.SGD(weights.values(), lr=0.1)
    with piper.launch(plan, device="cpu") as run:
        for _ in range(2):
            output = plain_forward(weights, torch.tensor(BATCH["x"]))
            loss = (output - torch.tensor(BATCH["y"])).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            assert run.step(BATCH).loss == pytest.approx(loss.item(), rel=1e-9)
        wanted = {name: weight.detach() for name, weight in weights.items()}
        assert_equal(run.parameters(), wanted, 1e-9, "weights")


def test_the_example_imports_only_public_names():
    for path in EXAMPLE.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("piper."):
                assert node.module == "piper.frontends"
                assert {alias.name for alias in node.names} <= set(frontends.__all__)


def test_tensor_parallelism(numpy_frontends):
    base, parallel = numpy_frontends

    def loss(w, batch):
        with piper.annotate("LAYER"):
            x = parallel.linear(base.dense(batch["x"], w["up"]), w["down"])
            x = parallel.linear(x, w["down"])  # whole rows meet a cut weight, which needs `take`
        return base.squared_error(x, batch["y"])

    def plain_forward(w, x):
        return (x @ w["up"]).tanh() @ w["down"] @ w["down"]

    model = parallel.Weights(normal(up=(4, 4), down=(4, 4)))
    plan = piper.compile(piper.capture(loss, model, BATCH, optimizer=0.1), recipe(tp=2))
    cuts = ir_of(plan.graph).model.cuts.weights
    assert {name: cut.axis for name, cut in cuts.items()} == {"up": 1, "down": 0}
    assert_trains_like(plan, model, plain_forward)


@pytest.mark.filterwarnings("error")
def test_experts(numpy_frontends):
    base, parallel = numpy_frontends

    def loss(w, batch):
        with piper.annotate("LAYER"):
            x = base.dense(batch["x"], w["first"])
            chosen, gates = parallel.top_k(x, 2), base.dense(x, w["gates"])
            x = piper.experts(lambda own, rows: base.dense(rows, own), w["stack"], x, chosen, gates)
        return base.squared_error(x, batch["y"])

    def plain_forward(w, x):
        x = (x @ w["first"]).tanh()
        answers = torch.einsum("ti,tkij->tkj", x, w["stack"][x.topk(2).indices]).tanh()
        return (answers * (x @ w["gates"]).tanh()[..., None]).sum(1)

    model = parallel.Weights(normal(first=(4, 4), gates=(4, 2), stack=(4, 4, 4)))
    graph = piper.capture(loss, model, BATCH, optimizer=0.1)
    plan = piper.compile(graph, recipe(dp=2, ep=2, microbatches=2))
    assert plan.graph.select(where(KIND="all_to_all"))
    assert_trains_like(plan, model, plain_forward)


def one_layer(base, model):
    def loss(w, batch):
        return base.squared_error(base.dense(batch["x"], w["w"]), batch["y"])

    return piper.capture(loss, model, BATCH, optimizer=0.1)


def memory(graph):
    plan = piper.compile(graph, piper.split(1))
    categories = piper.simulate(plan, piper.costs.Fixed(1, 1, 1)).memory[0].categories
    return {name: nbytes.max() for name, nbytes in categories.items()}


def test_optimizer_costs_are_predicted(numpy_frontends, monkeypatch):
    base, parallel = numpy_frontends
    model = parallel.Weights(normal(w=(4, 4)))
    assert memory(one_layer(base, model))["workspace"] == 2 * model["w"].nbytes
    costs = {"w": frontends.OptimizerCost(state=1000)}
    monkeypatch.setattr(parallel.Part, "optimizer_costs", lambda self, on_gpu: costs)
    assert memory(one_layer(base, model))["optimizer"] == 1000


def test_parts_that_share_an_array_are_refused(numpy_frontends):
    base, parallel = numpy_frontends
    model = parallel.Weights(normal(w=(4, 4)))
    first = piper.part(lambda w, batch: base.dense(batch["x"], w["w"]), model, optimizer=0.1)
    second = piper.part(
        lambda w, batch, x: base.squared_error(base.dense(x, w["w"]), batch["y"]),
        model,
        optimizer=0.1,
    )
    with pytest.raises(CaptureError, match="The parts a and b share the parameter w"):
        piper.compose({"a": first, "b": second}, BATCH)


def test_a_frontend_without_the_optional_members_lacks_only_those_features(numpy_frontends):
    base, _ = numpy_frontends
    model = base.Weights(normal(w=(4, 4)))
    graph = one_layer(base, model)
    assert memory(graph)["optimizer"] == 0
    assert not ir_of(graph).model.parts[0].has_own_stream
    with pytest.raises(StrategyError, match="The frontend of w has no tensor parallelism"):
        piper.compile(graph, recipe(tp=2))
    plan = piper.compile(graph, recipe(dp=2, zero=3))
    assert_trains_like(plan, model, lambda w, x: (x @ w["w"]).tanh())


def test_each_optional_protocol_describes_its_members(numpy_frontends, monkeypatch):
    base, parallel = numpy_frontends
    monkeypatch.setattr(parallel.Part, "has_own_stream", True, raising=False)
    [named] = ir_of(one_layer(base, parallel.Weights(normal(w=(4, 4))))).model.parts
    assert named.has_own_stream
    for protocol in (
        frontends.SupportsTensorParallel,
        frontends.SupportsOptimizerCosts,
        frontends.SupportsModelArrays,
        frontends.HasOwnStream,
    ):
        assert isinstance(named.part, protocol)
        assert not isinstance(base.Part(None, {}, 0.1), protocol)
    assert isinstance(parallel, frontends.SupportsExperts)
    assert not isinstance(base, frontends.SupportsExperts)


def test_experts_name_tokens_that_no_frontend_owns():
    with pytest.raises(CaptureError, match=r"No frontend serves piper\.experts .* type list"):
        piper.experts(lambda w, rows: rows, torch.ones(2, 4), [[1.0]], [[0]], [[1.0]])


def test_wait_for_is_also_where_it_was_released():
    assert importlib.import_module("piper.frontends.arrays").wait_for is frontends.wait_for
