"""The time by count, against arithmetic done by hand."""

import pytest
import torch

from nullgpu import counts, figures


def test_operators_are_priced_by_their_flops_or_their_bytes():
    x = torch.empty(4096, 2048, device="cuda", dtype=torch.bfloat16)
    weight = torch.empty(1024, 2048, device="cuda")
    step = figures.of_this_process(lambda: (x @ weight.bfloat16().T).relu(), update=weight.zero_)
    work = counts.by_kind(step.operators, [weight.shape], vocabulary=1024)
    assert {kind: each[:3] for kind, each in work.items() if each.operators} == {
        "matmul": (1, 2 * 4096 * 2048 * 1024, 2 * (4096 * 2048 + 1024 * 2048 + 4096 * 1024)),
        "weights": (1, 0, 6 * weight.numel()),
        "update": (1, 0, 4 * weight.numel()),
        "logits": (1, 0, 4 * 4096 * 1024),
    }
    streamed = 10 * weight.numel() + 4 * 4096 * 1024
    wanted = work["matmul"].flops / 650e12 + streamed / 2.6e12 + 4 * 2e-6
    assert step.seconds_by_count == pytest.approx(wanted)


def test_causal_attention_counts_half_of_the_scores():
    query = torch.empty(2, 4, 512, 64, device="cuda", dtype=torch.bfloat16)

    def flops(**options):
        attend = torch.nn.functional.scaled_dot_product_attention
        step = figures.of_this_process(lambda: attend(query, query, query, **options))
        return counts.Work.of(step.operators).flops

    assert flops() == 2 * flops(is_causal=True) == 4 * query.numel() * 512


def test_a_step_with_kernels_of_triton_has_no_count():
    call = figures.Call("kernel", "triton_poi_fused_add_0", 0, 0, 0, 0, 0)
    assert figures.Figures([call]).seconds_by_count is None
