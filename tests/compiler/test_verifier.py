"""Every reduction, gather and transfer that is taken out of a plan is missed, by name."""

import re
from dataclasses import replace

import pytest
import torch

import piper
from piper import chain, order, recipe, replicate, where
from piper.errors import PlanError
from piper.frontends.pytorch.transformer import Transformer, loss
from piper.frontends.shapes import Shape
from piper.ir.instructions import (
    Collective,
    Communication,
    Free,
    Receive,
    Record,
    Send,
    Update,
    Wait,
)
from piper.ir.mesh import resolve
from piper.ir.primitives import AllGather, AllReduce, AllToAll, ReduceScatter
from piper.passes.exchanges import ExchangeBuilder
from piper.passes.param_comms import ParamComms
from piper.plan import programs_of
from piper.verifier import verify
from support.instructions import is_a, kind_of
from support.mixture import mixture


def staged(*args, **options):
    return recipe(*args, **{"microbatches": 2, "over": "LAYER"} | options)


def built_in():
    with torch.device("meta"):
        model = Transformer(Shape(32, 16, heads=2, hidden=16, layers=2, sequence=4, experts=2))
    text = torch.zeros(4, 4, dtype=torch.int64)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = {"tokens": text, "targets": text}
    return piper.capture(loss, model, batch, optimizer=optimizer, clip_norm=1.0)


def untied():
    return mixture(2)


def tied():
    return mixture(2, tied=True)


PLANS = {
    "DP": (untied, recipe(dp=2, microbatches=2)),
    "ZeRO-1": (untied, staged(2, 2, zero=1)),
    "ZeRO-2": (untied, staged(2, 2, zero=2)),
    "ZeRO-3": (untied, staged(2, 2, zero=3)),
    "shard_ways": (tied, chain(staged(2, 4, microbatches=1), replicate(where(), 3, shard_ways=2))),
    "TP": (untied, staged(2, 2, tp=2)),
    "experts": (untied, staged(2, 4, ep=2)),
    "experts with ZeRO": (untied, staged(1, 4, ep=2, zero=2)),
    "tied across stages": (tied, staged(2)),
    "tied with ZeRO": (tied, staged(2, 2, zero=1)),
    "bidirectional": (untied, staged(2, 2, ep=2, schedule="dualpipe")),
    "split backward": (lambda: mixture(3), staged(3, 2, ep=2, tp=2, schedule="zero_bubble")),
    "signals": (untied, chain(staged(2), order(where(PP=1, MB=0, PASS="F"), where(PP=0, MB=1)))),
    "a captured model": (built_in, staged(2, 2, ep=2, tp=2, microbatches=1)),
}
COMBINE = "an all-reduce of activations"
CAUSES = {
    AllReduce: "lacks the terms of devices? .*no all-reduce adds them",
    COMBINE: "only its own term, as no all-reduce combines them",
    AllGather: "no all-gather fills it",
    ReduceScatter: "no reduce-scatter",
    AllToAll: "no all-to-all",
    Send: "no transfer brings it from device",
    Receive: "no transfer brings it from device",
}
UNMATCHED = "waits for a partner that never comes|would be matched, but carry different data"


@pytest.fixture(scope="module", params=PLANS)
def programs(request):
    graph, strategy = PLANS[request.param]
    return piper.compile(graph(), strategy)._programs


def launches(programs):
    """By node: its instruction in each program that takes part."""
    found = {}
    for program in programs:
        for each in program.instructions:
            if isinstance(each, Communication):
                found.setdefault(each.node, []).append(each)
    assert found
    return found


def kind(launch):
    return COMBINE if is_a(launch, AllReduce) and launch.like else kind_of(launch)


def cause(launch):
    if launch.node.startswith("signal"):
        return f"order.* puts it after {re.escape(launch.node)}, which has not been issued"
    return CAUSES[kind(launch)]


def edited(programs, edit):
    """`edit` gives each instruction's replacement, or None."""
    return [
        replace(each, instructions=tuple(filter(None, map(edit, each.instructions))))
        for each in programs
    ]


def without(programs, removed):
    return edited(programs, lambda each: None if any(each is r for r in removed) else each)


def without_a_trace(programs, parts, bypass=False):
    """The launches go with their events and with the frees of their results. With `bypass`, those
    who read a result read the launch's input in its place."""
    node = parts[0].node
    results = [value for part in parts for value in getattr(part, "writes", ())]
    is_local = isinstance(parts[0], Collective)
    inputs = dict(zip(results, parts[0].reads, strict=False)) if is_local else {}

    def rewired(operand):
        terms = (inputs.get(term, ()) if term in results else (term,) for term in operand)
        return tuple(term for each in terms for term in each)

    def edit(each):
        if isinstance(each, Record | Wait):
            return None if each.event == node else each
        if isinstance(each, Free):
            return replace(each, values=tuple(v for v in each.values if v not in results))
        if bypass and hasattr(each, "reads"):
            return replace(each, reads=tuple(map(rewired, each.reads)))
        return each

    return edited(without(programs, parts), edit)


def test_a_launch_that_one_program_lacks_is_refused(programs):
    for parts in launches(programs).values():
        for part in parts:
            with pytest.raises(PlanError, match=UNMATCHED if len(parts) > 1 else cause(part)):
                verify(without(programs, [part]))


def test_a_launch_that_all_programs_lack_is_refused(programs):
    for parts in launches(programs).values():
        if len(parts) > 1:
            with pytest.raises(PlanError, match=cause(parts[0])):
                verify(without(programs, parts))


@pytest.mark.parametrize("bypass", [False, True])
def test_a_launch_that_left_no_trace_is_refused(programs, bypass):
    for parts in launches(programs).values():
        with pytest.raises(PlanError, match=cause(parts[0])):
            verify(without_a_trace(programs, parts, bypass))


def test_the_plans_have_every_kind_of_launch():
    graphs = {name: each for name, each in PLANS.items() if each[0] is not built_in}
    plans = [piper.compile(graph(), strategy) for graph, strategy in graphs.values()]
    found = [
        each for plan in plans for parts in launches(programs_of(plan)).values() for each in parts
    ]
    assert set(map(kind, found)) == set(CAUSES)
    assert any(each.node.startswith("signal") for each in found)


def gradient_all_reduce(programs):
    instructions = programs[0].instructions
    return next(each for each in instructions if is_a(each, AllReduce) and each.gradients)


@pytest.mark.parametrize(
    ("axes", "groups", "message"),
    [
        ("tp", ((0, 1), (2, 3)), "the gradient of head on device . lacks the terms of device"),
        (
            ("dp", "tp"),
            ((0, 1, 2, 3),),
            "the gradient of head on device . has terms of devices 1, 3, which do not",
        ),
    ],
)
def test_a_reduction_among_the_wrong_devices_is_refused(axes, groups, message):
    programs = piper.compile(untied(), recipe(dp=2, tp=2))._programs
    right = gradient_all_reduce(programs)
    primitive = AllReduce(resolve(programs[0].devices, axes))
    wrong = replace(right, conversion=replace(right.conversion, primitive=primitive))
    assert (right.groups, wrong.groups) == (((0, 2), (1, 3)), groups)
    with pytest.raises(PlanError, match=message):
        verify(edited(programs, lambda each: wrong if each is right else each))


def test_a_reduction_that_is_done_twice_is_refused():
    [program] = piper.compile(untied(), recipe(dp=2))._programs
    instructions, reduction = list(program.instructions), gradient_all_reduce([program])
    instructions.insert(instructions.index(reduction), replace(reduction))
    with pytest.raises(PlanError, match="the gradient of head is reduced twice"):
        verify([replace(program, instructions=tuple(instructions))])


def test_a_compiler_that_derives_no_reduction_is_caught(monkeypatch):
    monkeypatch.setattr(ParamComms, "reductions", lambda self: iter(()))
    with pytest.raises(PlanError, match=CAUSES[AllReduce]):
        piper.compile(untied(), recipe(dp=2))


def test_a_compiler_that_derives_no_gather_is_caught(monkeypatch):
    monkeypatch.setattr(ParamComms, "borrow", lambda self, node: ((), ()))
    with pytest.raises(PlanError, match=CAUSES[AllGather]):
        piper.compile(untied(), recipe(dp=2, zero=3))


def test_a_compiler_that_takes_a_partial_sum_for_the_whole_is_caught(monkeypatch):
    monkeypatch.setattr(ExchangeBuilder, "_add_up", lambda self, terms, like: tuple(terms))
    with pytest.raises(PlanError, match=f"the gradient of v.*{CAUSES[COMBINE]}"):
        piper.compile(untied(), recipe(tp=2))


def test_an_order_that_no_event_keeps_is_refused():
    aside = piper.stream(where(MB=1), "aside")
    strategy = chain(piper.split(2), aside, order(where(MB=0, PASS="F"), where(MB=1, PASS="F")))
    [program] = piper.compile(piper.synthetic(1), strategy)._programs
    wait = next(each for each in program.instructions if isinstance(each, Wait))
    with pytest.raises(PlanError, match=r"order.* puts it after .*F.r0.m0.*no event orders"):
        verify(without([program], [wait]))


def test_an_update_that_does_not_wait_for_a_reader_of_its_weights_is_refused():
    model = torch.nn.ModuleList([torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)])

    def loss_with_a_detached_use(model, x):
        with piper.annotate("FIRST"):
            x = model[0](x)
        with piper.annotate("DETACHED"):  # it adds to no gradient, which would order it
            x = x @ model[1].weight.detach()
        return model[1](x).mean()

    optimizer = torch.optim.SGD(model.parameters())
    graph = piper.capture(loss_with_a_detached_use, model, torch.ones(2, 4), optimizer=optimizer)
    graph = graph.place(where(), on=1).place(where("FIRST"), on=0)
    first, second = piper.compile(graph.stream(where("DETACHED"), "aside"))._programs
    instructions = list(second.instructions)
    update = next(each for each in instructions if isinstance(each, Update))
    wait = instructions.pop(instructions.index(update) - 1)
    assert str(wait) == "wait B.r1.m0"
    instructions.insert(instructions.index(update) + 1, wait)
    with pytest.raises(PlanError, match=r"update.*races for the weights with .*B.r1.m0"):
        verify([first, replace(second, instructions=tuple(instructions))])


def test_freeing_what_a_device_keeps_is_refused():
    [program] = piper.compile(piper.synthetic(1, weight_bytes=64), recipe(dp=2, zero=1))._programs
    first, *rest = program.instructions
    damaged = replace(program, instructions=(first, Free(first.lane, ("p0",)), *rest))
    with pytest.raises(PlanError, match="p0 has to last from step to step"):
        verify([damaged])
