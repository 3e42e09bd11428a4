"""What a step asks of CUDA and NCCL: launches, host waits, bytes, memory, and the streams they use."""

from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import piper
from nullgpu import figures
from piper import chain, order, recipe, shard, stream, together, where
from piper.frontends.pytorch import transformer
from piper.frontends.shapes import Shape
from piper.frontends.util.norms import squared_norm
from support import exact, models
from support.plain import adam, sgd


def figures_of(pool, graph, strategy, batch):
    """Of the second step, as the first also makes the optimizer's state."""
    run = pool.launch(piper.compile(graph, strategy))
    run.step(batch)
    with figures.of_workers(run) as step:
        assert not run.step(batch).skipped
    return step


def dense(pool, strategy):
    case = exact.case("torch")
    return figures_of(pool, case.graph, strategy, case.batches[0])


def test_a_float32_step_has_no_more_launches_than_plain_pytorch(two_workers):
    model, batch = transformer.Transformer(models.SHAPE), models.text_batch()
    graph = piper.capture(transformer.loss, model, batch, optimizer=adam(model), clip_norm=1.0)
    ours = figures_of(two_workers, graph, recipe(microbatches=4), batch)[0]
    optimizer = adam(model.cuda())

    def plain_step():
        optimizer.zero_grad()
        for rows in torch.arange(8).chunk(4):
            transformer.loss(
                model, {name: each[rows].cuda() for name, each in batch.items()}
            ).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    plain_step()
    plain = figures.of_this_process(plain_step).launches
    assert plain / 2 < ours.launches <= plain


@pytest.mark.parametrize(
    "strategy",
    [recipe(microbatches=4), recipe(pp=2, microbatches=8, over="LAYER"), recipe(dp=2, zero=3)],
    ids=["one device", "PP2", "ZeRO-3"],
)
def test_the_host_of_a_dense_step_waits_only_at_its_end(two_workers, strategy):
    """For whether the gradients are finite, for the update, and for the norm."""
    step = dense(two_workers, strategy)[0]
    assert step.host_waits == 3
    first_wait = step.calls.index(step.of_kind("host wait")[0])
    assert not any(call.kind == "nccl" for call in step.calls[first_wait:])


def test_bytes_sent_follow_the_formulas(two_workers):
    shape = models.SHAPE
    weights = sum(each.nbytes for each in exact.case("torch").wanted.weights.values())
    activations = 8 * shape.sequence * shape.width * 8
    norm = 8
    pipeline = dense(two_workers, recipe(pp=2, microbatches=4, over="LAYER"))
    assert [each.bytes_sent for each in pipeline.values()] == [activations + norm] * 2
    # With two replicas, a reduce-scatter and an all-gather each send half of the weights.
    assert dense(two_workers, recipe(dp=2))[0].bytes_sent == weights
    assert dense(two_workers, recipe(dp=2, zero=1))[0].bytes_sent == weights + norm


def test_communication_has_its_own_streams_and_each_direction_its_own_group(two_workers):
    for step in dense(two_workers, recipe(pp=2, microbatches=4, over="LAYER")).values():
        uses = defaultdict(set)
        for call in step.of_kind("nccl"):
            uses[call.communicator].add((call.name, call.stream))
        assert sorted(name for [(name, _)] in uses.values()) == [
            "ncclAllReduce",
            "ncclRecv",
            "ncclSend",
        ]
        assert len({0, *(stream for [(_, stream)] in uses.values())}) == 4
        assert not step.of_kind("connect"), "every group is made before the first step"


def test_transfers_take_few_sms_unless_their_stream_says_otherwise(two_workers):
    def budgets(*directives):
        step = dense(two_workers, chain(recipe(pp=2, microbatches=2, over="LAYER"), *directives))[0]
        return {(call.name, call.sms) for call in step.of_kind("nccl")}

    assert budgets() == {("ncclSend", 4), ("ncclRecv", 4), ("ncclAllReduce", 0)}
    wide = stream(where(KIND="transfer"), "wide", sms=16)
    assert budgets(wide) == {("ncclSend", 16), ("ncclRecv", 16), ("ncclAllReduce", 0)}


def overlapped_pair(pool, *directives):
    model = transformer.Transformer(replace(models.SHAPE, layers=1, experts=2))
    batch = models.text_batch()
    graph = piper.capture(transformer.loss, model, batch, optimizer=sgd(model))
    pair = together(where(MB=1, PASS="F"), where(MB=0, PASS="B"))
    steps = order(where(MB=0, PASS="F"), pair, where(MB=1, PASS="B"))
    strategy = chain(recipe(dp=2, microbatches=2, schedule=steps), *directives)
    return figures_of(pool, graph, strategy, batch)[0]


def test_the_host_reads_counts_only_once_the_other_half_has_work_queued(two_workers):
    calls = overlapped_pair(two_workers, shard(where("EP"))).calls
    waits = [at for at, call in enumerate(calls) if call.name == "cudaEventSynchronize"]

    def computed_since_the_counts(wait):
        counts = max(at for at in range(wait) if calls[at].name == "ncclAlltoAll")
        return any(call.kind == "kernel" and call.stream == 0 for call in calls[counts:wait])

    assert list(map(computed_since_the_counts, waits)) == [False, True]


def test_a_fixed_capacity_never_waits_and_budgets_reach_streams_and_groups(two_workers):
    step = overlapped_pair(
        two_workers,
        shard(where("EP"), capacity=2),
        stream(where(KIND="all_to_all"), "experts", priority=-1, sms=16),
        stream(where(), "compute", sms=112),
    )
    last_exchange = max(at for at, call in enumerate(step.calls) if call.name == "ncclAlltoAll")
    assert not any(call.kind == "host wait" for call in step.calls[:last_exchange])
    assert {call.sms for call in step.calls if call.name.startswith("cuBLAS")} == {112}
    budgets = {(call.name, call.priority, call.sms) for call in step.of_kind("nccl")}
    assert budgets == {("ncclAlltoAll", -1, 16), ("ncclAllReduce", 0, 0)}


@pytest.mark.parametrize("zero", [0, 3])
def test_the_predicted_peak_is_that_of_the_allocator(two_workers, zero):
    shape = Shape(vocabulary=32_000, width=2048, heads=16, hidden=8192, layers=4, sequence=2048)
    with torch.device("meta"):
        model = transformer.Transformer(shape)
    batch = models.text_batch(rows=8, length=shape.sequence)
    options = {"optimizer": adam(model), "compute_dtype": "bfloat16"}
    graph = piper.capture(transformer.loss, model, batch, **options)
    strategy = recipe(dp=2, zero=zero, microbatches=2)
    step = figures_of(two_workers, graph, strategy, batch)[0]
    costs = piper.costs.Roofline(piper.costs.Cluster.h100())
    predicted = piper.simulate(piper.compile(graph, strategy), costs).memory[0].peak
    assert step.peak_bytes > 4e9 and step.peak_bytes == pytest.approx(predicted, rel=0.05)


def test_zero_3_gathers_matrices_in_bfloat16(two_workers):
    def sent(*rules, **options):
        model, batch = transformer.Transformer(models.SHAPE), models.text_batch()
        graph = piper.capture(transformer.loss, model, batch, optimizer=sgd(model), **options)
        calls = figures_of(two_workers, graph, chain(recipe(dp=2, zero=3), *rules), batch)[0].calls
        kinds = ("ncclAllGather", "ncclReduceScatter")
        return [sum(call.bytes for call in calls if call.name == kind) for kind in kinds]

    (gathered, reduced), mixed = sent(), {"compute_dtype": "bfloat16"}
    narrow = sent(piper.strategies.bfloat16_reduce_scatter(), **mixed)
    assert gathered / 2 < narrow[0] < 0.6 * gathered  # the embedding and the norms keep float32
    assert narrow[1] == pytest.approx(reduced / 2, rel=0.02)


def test_a_step_casts_each_matrix_once_and_never_widens_its_gradient(two_workers):
    def launches(microbatches):
        model = torch.nn.Sequential(*(torch.nn.Linear(16, 16, bias=False) for _ in range(4)))
        x = torch.randn(8, 16).bfloat16()
        options = {"optimizer": adam(model), "compute_dtype": "bfloat16", "clip_norm": 1.0}
        graph = piper.capture(lambda model, x: model(x).mean(), model, x, **options)
        step = figures_of(two_workers, graph, recipe(microbatches=microbatches), x)[0]
        return [call.name for call in step.of_kind("kernel")]

    one, two = launches(1), launches(2)
    assert [sum("bfloat16_copy" in name for name in each) for each in (one, two)] == [4, 4]
    assert two.count("cuBLAS") - one.count("cuBLAS") == 11 >= len(two) - len(one) - 5
    assert sum("FusedAdam" in name for name in one) == 1


def test_a_model_chooses_its_own_attention(two_workers):
    def attention_kernels(backends, **options):
        def loss(model, batch):
            with sdpa_kernel(backends, **options):
                return transformer.loss(model, batch)

        model, batch = transformer.Transformer(models.SHAPE), models.text_batch()
        graph = piper.capture(loss, model, batch, optimizer=sgd(model))
        step = figures_of(two_workers, graph, recipe(), batch)[0]
        return [call for call in step.of_kind("kernel") if "fmha" in call.name]

    both = [SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION]
    assert attention_kernels(both) and not attention_kernels(both, set_priority=True)
    assert not attention_kernels([SDPBackend.MATH])


@pytest.mark.filterwarnings("error:Mismatch dtype")
def test_norms_of_queries_and_keys_stay_fused_in_bfloat16(two_workers):
    model = transformer.Transformer(replace(models.SHAPE, layers=1, experts=2))
    batch, options = models.text_batch(), {"compute_dtype": "bfloat16"}
    graph = piper.capture(transformer.loss, model, batch, optimizer=sgd(model), **options)
    kernels = figures_of(two_workers, graph, recipe(), batch)[0].of_kind("kernel")
    assert len([call for call in kernels if "vectorized_layer_norm_kernel" in call.name]) == 5


def test_the_norm_of_a_gradient_too_large_for_one_dot_product():
    gradient = torch.empty(2**31 + 8, device="cuda")
    with pytest.raises(RuntimeError, match="dot only supports"):
        torch.vdot(gradient, gradient)
    calls = figures.of_this_process(lambda: squared_norm([gradient])).calls
    assert [call.name for call in calls].count("cuBLAS") == 2
