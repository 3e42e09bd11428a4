"""A planted fault is a timeline's first finding, and the advice for it helps."""

import ast
import inspect
import json
import pickle
import re
from dataclasses import replace

import pytest
import torch

import piper
from piper import Timeline, chain, recipe, where
from piper.cli.models import transformer
from piper.costs import Cluster, Connection, Cost, Fixed, Roofline
from piper.frontends.shapes import Shape
from piper.ir.instructions import Receive
from piper.plan import programs_of
from piper.timelines.data import Details, KernelEvent, TimelineData
from piper.timelines.findings import advice, exposed
from piper.timelines.findings.kernels import bound_of
from piper.timelines.timeline import data_of
from support.timelines import plan_of, recorded

EVEN, H100 = Fixed(1, 1, 1), Roofline(Cluster.h100())
SIZES = {"boundary_bytes": 8, "weight_bytes": 1024}


def step(strategy, costs=EVEN, graph=None):
    return piper.simulate(
        piper.compile(graph or piper.synthetic(8, **SIZES), strategy, costs), costs
    )


def first_of(timeline):
    """The first finding, once all the figures are seen to agree."""
    findings = timeline.findings
    assert sum(findings.breakdown.values()) == pytest.approx(timeline.step_time)
    assert [each.seconds for each in findings] == sorted(each.seconds for each in findings)[::-1]
    for each in findings:
        assert each.seconds == findings.breakdown[each.title]
        assert each.share == pytest.approx(each.seconds / timeline.step_time)
        assert each.summary and each.advice and each.heading in str(findings)
    passes, *rest = map(
        float, re.findall(r"([\d.]+)% (?:of the step in|in the|idle)", findings.overview)
    )
    assert passes == pytest.approx(100 * (1 - timeline.bubble), abs=0.051)
    assert sum(rest) == pytest.approx(100 * timeline.bubble, abs=0.101)
    return findings[0]


class SlowLinks(Fixed):
    """Each collective takes 4 s."""

    uniform = True

    def pricing(self, graph):
        price = super().pricing(graph)
        return lambda node, devices: (
            Cost(4.0) if node.weights and node.communicates else price(node, devices)
        )


def test_a_bubble():
    finding = first_of(timeline := step(recipe(pp=4, microbatches=8, over="LAYER")))
    assert (finding.cause, finding.seconds) == ("pipeline bubble", (4 - 1) * 6)
    assert "split(16)" in finding.advice and "zero_bubble()" in finding.advice
    assert timeline.findings.breakdown == {"compute": 48, "pipeline bubble": 18}
    better = step(recipe(pp=4, microbatches=8, over="LAYER", schedule="zero_bubble"))
    assert better.findings.breakdown["pipeline bubble"] == (4 - 1) * 2
    assert "schedules.auto(costs)" in first_of(better).advice


def test_uneven_stages():
    options = {"pp": 2, "microbatches": 16, "over": "LAYER"}
    finding = first_of(step(recipe(**options, stage_sizes=[2, 6])))
    assert (finding.cause, finding.seconds) == ("uneven stages", (6 - 2) * 3 * 16 / 2)
    assert "288 s on device 1 (PP=1)" in finding.summary and "96 s on device 0" in finding.summary
    assert "stages(2, balance=costs)" in finding.advice
    assert "uneven stages" not in step(recipe(**options, balance=EVEN)).findings.breakdown


def test_exposed_communication():
    timeline = step(recipe(dp=2, zero=3), SlowLinks(1, 1, 1))
    finding = first_of(timeline)
    assert (finding.cause, finding.title) == (
        "exposed communication",
        "exposed all-gather of weights",
    )
    assert finding.seconds == timeline.idle["all_gather"] and "keep_weights=True" in finding.advice
    finding = first_of(step(recipe(dp=2), SlowLinks(1, 1, 1)))
    assert (finding.title, finding.seconds) == ("exposed all-reduce of gradients", 4)
    finding = first_of(step(recipe(pp=2, microbatches=2, over="LAYER"), Fixed(1, 1, 1, latency=20)))
    assert finding.title == "exposed transfer"


def test_a_held_launch():
    """Stage 1 posts all its receives at once, and its first gather waits for the last of those."""
    strategy = recipe(2, 2, zero=3, microbatches=6, over="LAYER", schedule="gpipe")
    costs = Fixed(4, 1, 1)
    plan = piper.compile(piper.synthetic(4, **SIZES), strategy, costs)
    first, second = programs_of(plan)
    lane = next(each.lane for each in second.instructions if isinstance(each, Receive))
    early = sorted(second.instructions, key=lambda each: getattr(each, "lane", None) != lane)
    plan = replace(plan, _programs=(first, replace(second, instructions=tuple(early))))
    timeline = piper.simulate(plan, costs)
    finding = first_of(timeline)
    assert finding.cause == "held launch" and "send.v3.m5:0>2" in finding.summary
    # Stage 1 is held for five forward passes of stage 0, which then waits as long for stage 1.
    assert (timeline.idle["held behind transfer"], finding.seconds) == (40 / 2, 40)
    assert "Of this time, 20 s is other devices' wait" in finding.summary
    mended = piper.simulate(piper.compile(plan.graph, costs=costs), costs)
    assert mended.step_time < timeline.step_time and "held" not in str(mended.findings)


def model(framework, rows, dtype="mixed", **sizes):
    shape = replace(Shape(), layers=2, **sizes)
    ids = torch.zeros(rows, shape.sequence, dtype=torch.int64)
    return transformer(shape, framework, {"tokens": ids, "targets": ids}, False, dtype)


WIDE = {"width": 16384, "hidden": 32768, "heads": 64, "sequence": 128}
frameworks = pytest.mark.parametrize(
    "framework", ["torch", pytest.param("jax", marks=pytest.mark.slow)]
)


@frameworks
def test_what_binds_the_passes(framework):
    wide = step(chain(), H100, model(framework, 256, **WIDE))
    assert first_of(wide).cause == "matmuls" and "bound mostly by matmuls" in wide.findings.overview
    narrow = step(chain(), H100, model(framework, 2**15))
    assert first_of(narrow).cause == "memory" and "by memory bandwidth" in narrow.findings.overview
    assert "float32" not in narrow.findings[0].advice
    tiny = step(chain(), H100, model(framework, 1))
    assert first_of(tiny).cause == "host" and "by the host's launches" in tiny.findings.overview


@pytest.mark.slow
@frameworks
def test_other_faults_of_a_real_model(framework):
    graph = model(framework, 256, **WIDE)
    plain = step(chain(), H100, graph)
    in_float32 = step(chain(), H100, model(framework, 256, "float32", **WIDE))
    assert first_of(in_float32).cause == "wide matmuls"
    recomputed = step(piper.recompute(where()), H100, graph)
    assert first_of(recomputed).cause == "recomputation"
    assert recomputed.findings[0].seconds == pytest.approx(
        recomputed.step_time - plain.step_time, rel=0.05
    )
    assert first_of(step(chain(), H100, model(framework, 1, **WIDE))).cause == "update"

    throttled = step(recipe(dp=4), Roofline(Cluster.h100(device_speeds={2: 0.5})), graph)
    assert first_of(throttled).cause == "uneven replicas"
    assert "on device 2, and" in throttled.findings[0].summary
    slow = Roofline(Cluster.h100(within=Connection(10e9, 1e-6)))
    assert first_of(step(recipe(tp=2), slow, graph)).title == "exposed all-reduce of activations"


def advice_on(title, timeline):
    return next(each.advice for each in timeline.findings if each.title == title)


def test_advice_on_a_bubble_can_be_followed_and_is_not_yet():
    def pipeline(schedule):
        return step(recipe(pp=4, microbatches=8, over="LAYER", schedule=schedule))

    for schedule, better in [
        ("one_f_one_b", {"zero_bubble", "interleaved"}),
        ("interleaved", {"zero_bubble"}),
        ("zero_bubble", {"zero_bubble_v"}),
        ("zero_bubble_v", set()),
        ("dualpipe", set()),
    ]:
        timeline = pipeline(schedule)
        words = set(re.findall(r"\w+", advice_on("pipeline bubble", timeline)))
        assert words & set(piper.schedules.NAMES) == better
        assert all(pipeline(name).step_time < timeline.step_time for name in better)


def test_advice_on_collectives_goes_by_the_zero_level():
    def advised(title, **options):
        replicas = chain(piper.place(where(), on=[0, 1]), piper.replicate(where(), **options))
        return advice_on(title, step(chain(replicas, piper.split(2)), SlowLinks(1, 1, 1)))

    gather, scatter = "exposed all-gather of weights", "exposed reduce-scatter of gradients"
    assert "keep_weights" in advised(gather, zero=3) and "shard_ways" not in advised(gather, zero=3)
    assert "keep_weights" not in advised(gather, zero=1)
    assert "keep_weights" not in advised(gather, zero=3, keep_weights=True)
    assert "keep_gradients" in advised(scatter, zero=2)
    assert "keep_gradients" not in advised(scatter, zero=1)
    assert "keep_gradients" not in advised(scatter, zero=2, keep_gradients=True)
    for schedule, is_advised in (("one_f_one_b", True), ("layer_major", False)):
        strategy = recipe(dp=2, microbatches=2, over="LAYER", schedule=schedule)
        words = advice_on("exposed all-reduce of gradients", step(strategy, SlowLinks(1, 1, 1)))
        assert ("layer_major" in words) == is_advised


@pytest.mark.slow
def test_advice_names_the_directive_at_fault():
    graph = model("torch", 8, **WIDE)
    slow = Roofline(Cluster.h100(within=Connection(1e9, 1e-6)))
    narrowed = step(chain(recipe(dp=2), piper.strategies.bfloat16_all_reduce()), slow, graph)
    assert "bfloat16" not in advice_on("exposed all-reduce of gradients", narrowed)
    ulysses = step(recipe(cp=2, attention="ulysses"), slow, model("torch", 2**12))
    words = advice_on("exposed all-to-all", ulysses)
    assert "shard_context" in words and "shard(" not in words
    # Only the norms' gradients are all-reduced here, and there are no replicas for ZeRO.
    sequence_parallel = step(recipe(tp=2, sequence_parallel=True), H100, graph)
    assert "zero=" not in advice_on("update", sequence_parallel)
    assert "zero=1" in advice_on("update", step(recipe(dp=2), H100, graph))
    assert "`offload`" in advice_on("update", step(recipe(offload="optimizer"), H100, graph))


def test_unequal_shares_of_the_batch_are_no_pipeline():
    places = (piper.place(where(MB=number), on=number) for number in (0, 1))
    timeline = step(chain(piper.split([3, 1]), *places))
    assert timeline.findings.breakdown == {"compute": 24, "uneven replicas": 12}


def test_contention_says_nothing_of_what_binds_the_passes():
    class Crowded(Fixed):
        def pricing(self, graph):
            return lambda node, devices: Cost(1.0, loads=(("core", 1.0),))

    timeline = step(recipe(dp=4), Crowded(1, 1, 1))
    assert first_of(timeline).cause == "contention" and "bound" not in timeline.findings.overview


def test_a_step_that_loses_nothing_is_its_own_work():
    finding = first_of(step(chain()))
    assert (finding.cause, finding.seconds) == (
        "compute",
        24,
    ) and 'profile="kernels"' in finding.advice
    free = step(chain(), Fixed(0, 0, 0)).findings
    assert (len(free), str(free), repr(free)) == (0, "The step takes no time.", "<Findings: none>")


def with_kernels(name, seconds, on_cpu=False):
    """A recording in which each pass, of 1 s or more, has two kernels that overlap."""
    data = data_of(step(chain()))
    kernels = [
        KernelEvent(name, node.id, 0, start + offset, start + offset + seconds * (end - start))
        for node, _, start, end in data.rows[0].spans
        for offset in (0, 1e-9)
    ]
    rows = [([0], [0], data.rows[0].spans)]
    origin = data.origin._replace(host_computes=on_cpu)
    return Timeline(TimelineData("actual", rows, origin, None, Details(kernels=kernels)))


@pytest.mark.parametrize(
    ("kernel", "share", "cause", "seconds"),
    [
        ("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", 0.95, "matmuls", 0.95 * 24),
        ("void at::native::vectorized_elementwise_kernel<4>", 0.95, "memory", 0.95 * 24),
        ("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", 0.25, "host", 0.75 * 24),
        ("## Call CompiledFxGraph f3k ##", 0.95, "compute", 0.95 * 24),
    ],
)
def test_a_recordings_kernels_say_what_binds(kernel, share, cause, seconds):
    finding = first_of(with_kernels(kernel, share))
    assert (finding.cause, finding.seconds) == (cause, pytest.approx(seconds))


def test_kernels_by_their_names():
    matmuls = (
        "aten::mm aten::addmm_ aten::bmm aten::_grouped_mm piper::looped_mm aten::linear "
        "dot_general.3 ynn_fusion(dot) "
        "aten::convolution_backward aten::_scaled_dot_product_flash_attention_for_cpu gemm_fusion_dot_2 "
        "ampere_sgemm_128x64_tn sm90_xmma_gemm_bf16bf16 pytorch_flash::flash_fwd_kernel triton_tem_fused_0"
    )
    others = (
        "aten::mul aten::vdot aten::_softmax aten::upsample_bilinear2d convert.7 loop_convert_fusion "
        "triton_poi_fused_addmm_relu_3 cudnn::bn_fw_tr_1C11_kernel_NCHW aten::cummax aten::gamma"
    )
    assert {bound_of(name) for name in matmuls.split()} == {"matmuls"}
    assert {bound_of(name) for name in others.split()} == {"memory"}


def test_findings_survive_a_file_and_a_pickle(tmp_path):
    graph = model("torch", 8)
    for timeline in (
        step(recipe(pp=2, dp=2, microbatches=2, over="LAYER"), H100, graph),
        recorded(plan_of()),
    ):
        path = timeline.save(tmp_path / "step.json")
        pickled = pickle.dumps(timeline)
        assert Timeline.load(path).findings == pickle.loads(pickled).findings == timeline.findings
    path.write_text(json.dumps(json.loads(path.read_text()) | {"bounds": [[0, "luck", 1.0]]}))
    with pytest.raises(piper.PiperError, match=r"damaged.*bounds"):
        Timeline.load(path)


def test_all_advice_names_real_functions_and_arguments():
    names = {name: getattr(piper, name) for name in piper.__all__} | {"run": piper.Run}
    calls = 0
    for node in ast.walk(ast.parse(inspect.getsource(advice) + inspect.getsource(exposed))):
        if isinstance(node, ast.JoinedStr):
            node = ast.Constant(
                "".join(
                    getattr(part, "value", "") if isinstance(part, ast.Constant) else "1"
                    for part in node.values
                )
            )
        for code in re.findall(r"`([^`]*\))`", str(getattr(node, "value", ""))):
            for call in ast.walk(ast.parse(code)):
                if isinstance(call, ast.Call):
                    function = eval(ast.unparse(call.func), names)
                    inspect.signature(function).bind_partial(
                        **{each.arg: 0 for each in call.keywords}
                    )
                    calls += 1
    assert calls > 25


def test_a_cost_just_under_a_millisecond_has_no_exponent():
    timeline = step(chain(), Fixed(999.7e-6, 0, 0), piper.synthetic(1))
    assert timeline.findings[0].heading.startswith("Compute: 0.9997 ms")
