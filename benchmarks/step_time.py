"""Piper beside PyTorch's own trainers, on two workers.

python benchmarks/step_time.py [dense] [tiny] [large] [--rounds 40] [--device cuda] [--only TABLE]
"""

import functools
import itertools
import statistics
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from allocator import at_rest, peak_of_step
from rounds import DEVICE, Peers, main, race, ratio
from torch_peers import SCHEDULES, build
from workloads import MICROBATCHES, batch_of, model_of, optimizer_of

import piper
from piper import chain, recipe, replicate, where
from piper.frontends.pytorch.transformer import loss
from piper.util import printing

EACH = MICROBATCHES // 2
DP = recipe(dp=2, microbatches=EACH)
BY_LAYER = recipe(dp=2, microbatches=EACH, schedule="layer_major", over="LAYER")


@dataclass
class Torch:
    """A contestant of `torch_peers.TRAINERS`."""

    trainer: str
    compiled: bool = False
    options: dict = field(default_factory=dict)


@dataclass
class Piper:
    strategy: piper.Directive
    compiled: bool = False


class Arena:
    """Holds the contestants of one race at a time."""

    def __init__(self, workload, rounds, device):
        model, self.batch = model_of(workload), batch_of(workload)
        self.graph = piper.capture(loss, model, self.batch, optimizer=optimizer_of(model))
        self.workload, self.rounds, self.device = workload, rounds, device
        self.peers = Peers(functools.partial(build, device=device), workload, processes=2)

    def launch(self, contestant):
        plan = piper.compile(self.graph, contestant.strategy)
        return piper.launch(plan, self.device, compile_kernels=contestant.compiled)

    def race(self, contestants, overlapped=False):
        """Their times in each round, by name. With `overlapped`, Piper's also go through `run.steps`.

        That prepares the next batch within the timed call, so each call still does one step's work.
        """
        steps = {}
        with ExitStack() as stack:
            stack.callback(self.peers.ask, "clear")
            for name, each in contestants.items():
                if isinstance(each, Piper):
                    run = stack.enter_context(self.launch(each))
                    steps[name] = lambda run=run: run.step(self.batch).loss
                    if overlapped:
                        results = run.steps(itertools.repeat(self.batch))
                        steps[f"{name}, run.steps"] = lambda results=results: next(results).loss
                else:
                    self.peers.ask("add", name, each.trainer, each.compiled, each.options)
                    steps[name] = lambda name=name: sum(self.peers.ask("step", name))
            times, losses = race(steps, self.rounds)
        last = [losses[name][-1] for name, each in contestants.items() if each != Torch("alone")]
        assert max(last) - min(last) < 1e-4 * max(last), f"They train differently: {losses}"
        return times

    def peak(self, contestant):
        """The most that a step holds on either device, beyond what remains once its arrays are gone."""
        on_gpu = self.device == "cuda"
        if isinstance(contestant, Piper):
            with self.launch(contestant) as run:
                run.step(self.batch), run.step(self.batch)
                peaks = peak_of_step(run, self.batch)
                rest = run._workers.visit(lambda w: (w.release_state(), at_rest(on_gpu))[1])
            return max(peaks[device] - rest[device] for device in peaks)
        self.peers.ask("add", "it", contestant.trainer, contestant.compiled, contestant.options)
        self.peers.ask("step", "it"), self.peers.ask("step", "it")
        peaks = self.peers.ask("peak", "it")
        self.peers.ask("clear")
        return max(p - r for p, r in zip(peaks, self.peers.ask("at_rest"), strict=True))


def step_of(times):
    return printing.duration(statistics.median(times))


def ideal(plan_of):
    """A step over its compute, if F, BI and BW take equally long and all else is free."""
    costs = piper.costs.Fixed(F=1, BI=1, BW=1)
    plan = piper.compile(piper.synthetic(8), plan_of, costs)
    return 1 / (1 - piper.simulate(plan, costs).bubble)


def schedules(arena):
    """Eager kernels, beside torch's same schedule and beside each worker training half the batch."""
    yield "schedule", "step", "over torch's", "ideal", "over no communication x ideal"
    pairs = {"DP": (DP, Torch("DDP"))}
    for name, (_, places) in SCHEDULES.items():
        stages = {"microbatches": MICROBATCHES, "over": "LAYER", "chunks": len(places[0])}
        pairs[name] = recipe(2, schedule=name, **stages), Torch(name)
    for name, (strategy, peer) in pairs.items():
        times = arena.race({"Piper": Piper(strategy), "torch": peer, "alone": Torch("alone")})
        ours, bound = times["Piper"], ideal(strategy)
        limit = [each * bound for each in times["alone"]]
        yield name, step_of(ours), ratio(ours, times["torch"]), f"{bound:.3f}", ratio(ours, limit)


def zero(arena):
    yield "contestant", "step", "FSDP2 over it", "peak"
    contestants = {
        "FSDP2": Torch("FSDP2"),
        "ZeRO-3": Piper(recipe(dp=2, zero=3, microbatches=EACH)),
    }
    times = arena.race(contestants)
    for name, each in contestants.items():
        peak = printing.size(arena.peak(each))
        yield name, step_of(times[name]), ratio(times["FSDP2"], times[name]), peak


def link(arena):
    """Meant for a slow link. The second DDP shows the noise."""
    yield "contestant", "step", "DDP over it"
    early = chain(BY_LAYER, replicate(where(), bucket_mb=2))
    contestants = {"DDP": Torch("DDP"), "DDP again": Torch("DDP")}
    times = arena.race(contestants | {"DP": Piper(DP), "DP, layer by layer": Piper(early)})
    yield from ((name, step_of(own), ratio(times["DDP"], own)) for name, own in times.items())


def best_times(arena, microbatches):
    """The times of Piper's contestants and of its peers, by name. Either side may compile."""
    peers, ours = {}, {}
    for compiled in (False, True):
        count = printing.count(microbatches, "microbatch", "microbatches")
        suffix = f", {count}, compiled" if compiled else f", {count}"
        for name in ("DDP", "ZeRO-1"):
            peers[f"torch's {name}{suffix}"] = Torch(name, compiled, {"microbatches": microbatches})
        for level, name in enumerate(("DP", "ZeRO-1")):
            strategy = recipe(dp=2, zero=level, microbatches=microbatches)
            ours[name + suffix] = Piper(strategy, compiled)
    if microbatches == EACH:  # torch cannot split a compiled backward pass
        peers["torch's dualpipe_v"] = Torch("dualpipe_v")
        peers["torch's interleaved, compiled"] = Torch("interleaved", compiled=True)
    times = arena.race(peers | ours, overlapped=True)
    theirs = {name: times.pop(name) for name in peers}
    return times, theirs


def best(arena):
    """First with the usual microbatches, then with each share in one microbatch."""
    yield "contestant", "step", "the best peer over it"
    for microbatches in (EACH, 1):
        ours, theirs = best_times(arena, microbatches)
        fastest = min(theirs.values(), key=statistics.median)
        for name, own in (theirs | ours).items():
            yield name, step_of(own), ratio(fastest, own)


TABLES = {table.__name__: table for table in (schedules, zero, link, best)}


def measure(workload, rounds, device, only):
    arena = Arena(workload, rounds, device)
    with closing(arena.peers):
        for name in only or TABLES:
            print(
                printing.table([list(row) for row in TABLES[name](arena)]), end="\n\n", flush=True
            )


if __name__ == "__main__":
    main(
        measure,
        __doc__,
        ["dense", "tiny"],
        device=DEVICE,
        only={"action": "append", "choices": TABLES},
    )
