import copy
import gc
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import piper
from piper import annotate, recipe, split, where
from piper.errors import BatchError, CaptureError
from piper.graph import ir_of
from support import models
from support.models import Stack, capture_stack, pairs, squared_error
from support.plain import adam, assert_equal


def region_tags(graph):
    return [
        dict(n.tags.without("PASS", "KIND")) for n in graph.select(where(PASS="F", KIND="compute"))
    ]


def test_scopes_nest_and_count_in_trace_order_at_every_capture():
    def loss(m, b):
        x = b["x"] * 2
        for _ in range(2):
            with annotate("BLOCK"):
                x = m.layer(1, m.layer(0, x).sin())
        return x.mean()

    wanted = [{}]
    for block in range(2):
        wanted += [{"BLOCK": block, "LAYER": 2 * block}, {"BLOCK": block}]
        wanted += [{"BLOCK": block, "LAYER": 2 * block + 1}]
    for _ in range(2):
        assert region_tags(capture_stack(loss)) == [*wanted, {}]


def test_patterns_tag_a_model_that_has_no_annotations():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))).double()
    graph = capture_stack(model=model, tags={"OUTER": "**", "ACT": ["0.1", "1.1"]})
    assert region_tags(graph) == [
        {"OUTER": 0},
        {"OUTER": 0, "ACT": 0},
        {"OUTER": 1},
        {"OUTER": 1, "ACT": 1},
        {},
    ]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_untagged_work_goes_with_the_models_own_stages():
    def loss(m, b):
        x = b["x"].cos()
        for layer in m.layers:
            with annotate("PP"):
                x = layer(x)
        return x.mean()

    graph = piper.compile(capture_stack(loss), recipe(pp=2, microbatches=2)).graph
    assert [n.devices for n in graph.select(where(PASS="F", MB=0, KIND="compute"))] == [
        (0,)
    ] * 3 + [(1,)] * 3


def test_nodes_know_their_line():
    assert capture_stack().nodes[0].source.startswith("models.py:")


def test_capture_changes_neither_the_model_nor_the_rng():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).double()
    model[0].bias.requires_grad_(False)
    batch, before, rng = pairs(), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    graph = capture_stack(model=model, batch=batch)
    model.eval()
    assert piper.compile(graph, split(2)).graph._ir.model.state_names  # still traced as in training
    assert_equal(model.state_dict(), before, 0, "state")
    assert torch.equal(torch.get_rng_state(), rng)
    assert not model.training
    assert [each.requires_grad for each in model.parameters()] == [True, False, True, True]


@pytest.fixture(scope="module")
def regions():
    loss, model, make_batch, _ = models.built_in()
    return piper.capture(loss, model, make_batch(), optimizer=adam(model))._ir.trace.regions


def test_identical_layers_share_their_kernels(regions):
    assert len(regions) == 6
    assert len({id(region.kernels) for region in regions}) == 3


def test_a_split_backward_does_the_weights_matmuls_in_bw_and_none_twice(regions):
    footprint = regions[1].kernels.footprint
    matrices = 4 * 16 * 16 + 3 * 16 * 24
    assert footprint.backward_weights.flops == 2 * 64 * matrices
    kernels = regions[1].kernels._passes(torch.device("cpu"))
    counts = [
        [kernels.kernel(pass_).code.count(f"aten.{name}.") for name in ("mm", "addmm_")]
        for pass_ in ("B", "BI", "BW")
    ]
    assert counts == [[7, 7], [7, 0], [0, 7]]


@pytest.mark.parametrize("name", ["built_in", "gpt2", "llama", "t5"])
def test_kernels_follow_the_workers_device(name):
    """The meta device stands in for a GPU: an operator left on the CPU would show or fail."""
    loss, model, make_batch, tags = getattr(models, name)()
    graph = piper.capture(loss, model, make_batch(), optimizer=adam(model), tags=tags)
    for code in {region.kernels for region in ir_of(graph).trace.regions}:
        found = [node.meta.get("val") for node in code._joint(torch.device("meta")).graph.nodes]
        assert {
            each.device.type for each in found if isinstance(each, torch.Tensor) and each.ndim
        } == {"meta"}


outsider = torch.ones(4, dtype=torch.float64, requires_grad=True)


def branches_on_data(m, b):
    return m(b["x"]).mean() if b["x"].sum() > 0 else m(b["y"]).mean()


def hooks_a_tensor(m, b):
    out = m(b["x"])
    out.register_hook(lambda gradient: gradient * 2)
    return out.mean()


def changes_a_parameter(m, b):
    with torch.no_grad():
        m.layers[0].weight.clamp_(-1, 1)
    return squared_error(m, b)


def changes_a_detached_alias(m, b):
    out = m.layers[0](b["x"])
    out.detach().zero_()
    return out.mean()


def keeps_state_in_an_attribute(m, b):
    m.previous = m(b["x"] + m.previous).detach().mean(0)
    return squared_error(m, b) + m.previous.sum()


def penalises_a_gradient(m, b):
    h = m.layers[0](b["x"])
    return torch.autograd.grad(h.exp().sum(), h, create_graph=True)[0].mean()


def reenters(m, b):
    return checkpoint(m, m.layers[0](b["x"]), use_reentrant=True).mean()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (branches_on_data, r"does not export at test_torch_capture.py:\d+(.|\n)*torch.where"),
        (lambda m, b: m(b["x"][b["y"][:, 0] > 0]).median(), "depends on the data"),
        (lambda m, b: m(b["nope"]), "does not export.*KeyError"),
        (hooks_a_tensor, r"register_hook at test_torch_capture.py:\d+"),
        (changes_a_parameter, "changes the parameter layers.0.weight in place"),
        (changes_a_detached_alias, "detached alias"),
        (keeps_state_in_an_attribute, "attribute previous"),
        (penalises_a_gradient, r"torch.autograd.grad at test_torch_capture.py:\d+"),
        (reenters, "use_reentrant=False"),
        (lambda m, b: (m(b["x"]) * outsider).mean(), "no parameter of the model"),
        (lambda m, b: m(b["x"]), r"float64\[8, 4\], not a floating-point scalar"),
        (lambda m, b: {"loss": m(b["x"]).mean()}, "returned dict"),
        (lambda m, b: m(b["x"]).mean().detach(), "does not depend on any weight"),
    ],
)
def test_what_cannot_be_captured_faithfully_is_refused(loss, message):
    model = Stack()
    model.previous = torch.zeros(4, dtype=torch.float64)
    with pytest.raises(CaptureError, match=message) as caught:
        capture_stack(loss, model)
    assert str(caught.value).startswith("capture(...) at models.py:")


def test_torchs_own_branches_on_data_have_their_own_repairs():
    with pytest.raises(CaptureError, match="a momentum"):
        capture_stack(model=nn.BatchNorm1d(4, momentum=None).double())
    layer = nn.TransformerEncoderLayer(4, 2, 4)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).double()
    with pytest.raises(CaptureError, match="is_causal=True"):
        capture_stack(lambda m, b: m(b["x"], b["x"] @ b["x"].T).mean(), encoder)


def test_distributions_and_inference_mode_are_no_obstacle():
    model = nn.Linear(4, 4).double()
    with torch.inference_mode():
        graph = capture_stack(
            lambda m, b: -torch.distributions.Normal(m(b["x"]), 1).log_prob(b["y"]).mean(), model
        )
        assert piper.compile(graph, split(2)).graph.select(where(PASS="B"))
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0, -1)


def test_an_autocast_that_would_be_dropped_is_refused():
    with mock.patch("torch.cuda.is_available", return_value=True):
        on_cuda = torch.autocast("cuda", torch.float16)
    with pytest.raises(CaptureError, match=r'autocast\("cuda"\) would have no effect.*models.py'):
        capture_stack(on_cuda(squared_error))
    with torch.autocast("cpu"), pytest.raises(CaptureError, match="inside the loss"):
        capture_stack()


def starts_as_none(m, x):
    m.kept, before = x.detach(), m.kept
    return x if before is None else x + before


def queues(m, x):
    m.kept["queue"].append(x.detach())
    return x + m.kept["queue"].pop(0)


def counts(m, x):
    m.kept = torch.zeros(()) if m.kept is None else m.kept
    return x * m.kept.add_(1)


def draws_once(m, x):
    m.kept = torch.randn(4) if m.kept is None else m.kept
    return x * m.kept


def caches(m, x):
    m.kept = torch.arange(4).type_as(x) if m.kept is None else m.kept
    return x * m.kept


def logs(m, x):
    m.kept.append(x * 2)
    return m.kept[-1]


@pytest.mark.parametrize(
    ("keep", "first", "refused"),
    [
        (starts_as_none, None, "kept"),
        (queues, {"queue": [torch.zeros(4), torch.ones(4)]}, r"kept\['queue'\]\[0\]"),
        (counts, None, "kept"),
        (draws_once, None, "kept"),
        (caches, None, None),
        (logs, [], None),
    ],
)
def test_state_in_an_attribute_is_refused_if_it_is_read_again(keep, first, refused):
    model = nn.Linear(4, 4).double()
    model.kept, before = first, repr(first)
    message = rf"attribute {refused} and reads it again at test_torch_capture.py:\d+"
    with pytest.raises(CaptureError, match=message) if refused else nullcontext():
        capture_stack(lambda m, b: keep(m, m(b["x"])).mean(), model)
    assert model.kept is first and repr(first) == before


def test_a_refused_buffer_is_left_as_it_was():
    model = nn.Linear(4, 4).double()
    model.register_buffer("kept", None)
    with pytest.raises(CaptureError, match="buffer kept a new shape"):
        capture_stack(lambda m, b: starts_as_none(m, m(b["x"])).mean(), model)
    assert model.kept is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tags": {"L": "layer.*"}}, "matches no module.\nThe model has, for example, layers"),
        ({"tags": {"L": "layers"}}, r"never calls(.|\n)*'layers\.\*'"),
        ({"tags": {"PASS": "layers.*"}}, "sets the tag PASS itself"),
        ({"tags": ["layers.*"]}, "maps tags to patterns"),
        ({"optimizer": adam(Stack())}, "no parameter of this model"),
        ({"optimizer": torch.optim.Adam}, "needs a torch.optim optimizer"),
        ({"clip_norm": 0}, "positive number"),
        ({"loss_weight": "tokens"}, "'mean', 'sum' or a function"),
        ({"unsplit": "mask"}, "names nothing in the batch"),
        ({"model": "gpt2", "optimizer": None}, "No frontend takes a model of type str"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(CaptureError, match=message):
        piper.capture(
            squared_error,
            **{"model": (m := Stack()), "optimizer": adam(m)} | options,
            batch=pairs(),
        )


def test_a_batch_too_small_to_split():
    message = r"split\(...\) at test_torch_capture.py:\d+: A batch of 8 rows is too small(.|\n)*at least 10"
    with pytest.raises(BatchError, match=message):
        piper.compile(
            capture_stack(),
            piper.chain(split(5), piper.place(where(), [0, 1]), piper.replicate(where())),
        )


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda m, b: m(b["x"]).sum(), "not a mean"),
        (lambda m, b: m(b["x"]).sum(0).mean(), "not a mean"),
        (lambda m, b: squared_error(m, b) + m(b["y"]).abs().sum() / 32, "not a mean"),
        (
            lambda m, b: functional.cross_entropy(m(b["x"]), b["y"].argmax(1), reduction="sum"),
            "not a mean",
        ),
        (lambda m, b: squared_error(m, b).sqrt(), "applies sqrt"),
        (lambda m, b: (m(b["x"]) * b["y"]).sum() / (m(b["y"]) > 0).sum(), "applies div"),
        (lambda m, b: (m(b["x"]) * (b["y"] > 0)).sum() / (b["y"] > 0).sum(), None),
        (lambda m, b: (m(b["x"]) * (b["y"] > 0)).mean() / (b["y"] > 0).sum(), "not a mean"),
        (lambda m, b: (m(b["x"]).sum() / (b["y"] > 0).sum()).exp(), "applies exp"),
        (
            lambda m, b: (
                sum(x.sum() / y.sum() for x, y in zip(m(b["x"]), b["y"], strict=True)) / len(b["x"])
            ),
            None,
        ),
        (lambda m, b: m(b["x"]).sum() / len(b["x"]), None),
        (lambda m, b: m(b["x"]).sum(1).mean() * m.layers[0].bias[0].exp(), None),
    ],
)
def test_a_loss_that_is_no_mean_cannot_be_split_by_default(loss, message):
    graph = capture_stack(loss)
    piper.compile(graph)
    if message:
        with pytest.raises(BatchError, match=f"{message}(.|\n)*loss_weight"):
            piper.compile(graph, split(2))
    else:
        assert piper.compile(graph, split(2)).graph.values("MB") == (0, 1)


@pytest.mark.parametrize("width", [8, 12_288, 20_000])
def test_an_optimizer_of_ones_own_serves_stages_of_any_width(width):
    class Own(torch.optim.SGD):
        pass

    model = torch.nn.Sequential(torch.nn.LayerNorm(width), torch.nn.LayerNorm(width))
    optimizer, batch = Own(model.parameters()), torch.ones(2, width)
    graph = piper.capture(
        lambda m, x: m(x).mean(), model, batch, optimizer=optimizer, tags={"LAYER": "*"}
    )
    assert piper.compile(graph, recipe(pp=2, over="LAYER")).devices == (0, 1)


def test_an_optimizer_that_couples_parameters_is_refused_across_stages():
    class Normalised(torch.optim.SGD):
        def step(self):
            torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
            super().step()

    model = Stack()
    graph = capture_stack(model=model, optimizer=Normalised(model.parameters()))
    piper.compile(graph, recipe(dp=2))
    with pytest.raises(piper.PiperError, match="Normalised changes one parameter according to"):
        piper.compile(graph, recipe(pp=2, over="LAYER"))


@pytest.mark.slow
def test_a_retrace_that_is_given_up_leaves_no_tag_for_the_garbage_collector_to_end(monkeypatch):
    class ReadsAutograd(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.is_leaf else x

    late_errors = []
    monkeypatch.setattr("sys.unraisablehook", late_errors.append)
    graph = capture_stack(model=nn.Sequential(ReadsAutograd(4, 4)).double(), tags={"LAYER": "0"})
    piper.compile(graph, split(2))
    gc.collect()
    assert not late_errors
