"""One rank's script under torchrun: `job.py SCENARIO FOLDER`. It checks what it sees itself."""

import os
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from unittest import mock

import jax
import pytest
import torch

import piper
from piper import chain, recipe, where
from piper.errors import BatchError, CheckpointError, LaunchError, WorkerError
from piper.runtime.control.pool import WorkerPool
from support.custom_ops import obey
from support.islands import as_one, copies, islands
from support.models import Stack, capture_stack, pairs
from support.plain import assert_equal
from support.pool import Pool
from support.sequences import built_in
from support.slow_disk import SlowDisk, until
from support.twins import TWINS, arrays, text

RANK, SIZE, FOLDER = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(sys.argv[2])
STRATEGY = recipe(pp=SIZE // 2, dp=2, zero=3, microbatches=2, over="LAYER")
PIPELINE = recipe(pp=SIZE, microbatches=4, over="LAYER")


def part(batch, run):
    rows = slice(0, 3) if run.data_rank == 0 else slice(3, None)
    return {name: each[rows] for name, each in batch.items()}


def training(twin):
    with pytest.raises(LaunchError, match=r"Ranks 0 and 1 compiled different plans: their instr"):
        piper.launch(twin.plan(PIPELINE if RANK else STRATEGY), "cpu")
    batches = [twin.batch(text(i, rows=rows)) for i, rows in enumerate((8, 8, 2, 8))]
    model = twin.model(arrays(seed=RANK))  # as a script that forgot to seed
    optimizer = twin.adam(model)
    plan = twin.plan(STRATEGY, twin.tied, None, model, optimizer, clip_norm=0.5)
    with piper.launch(plan, "cpu") as run:
        assert (run.rank, run.data_ranks) == (RANK, 2)
        losses = [run.step(batches[0]).loss]
        with pytest.raises(BatchError, match=r"Ranks 0 and 1 should hold the same data, .* tokens"):
            run.step(twin.batch(text(RANK)))
        with pytest.raises(BatchError, match="holds the arrays"):
            run.step({"tokens": batches[0]["tokens"]} if RANK else batches[0])
        if twin.name == "torch":
            optimizer.param_groups[0]["lr"] *= 2**RANK
            with pytest.raises(BatchError, match="different optimizer settings"):
                run.step(batches[0])
            optimizer.param_groups[0]["lr"] /= 2**RANK
        evaluated = run.evaluate(part(batches[1], run), local=True).loss
        losses += [run.step(part(batch, run), local=True).loss for batch in batches[1:3]]
        assert evaluated == pytest.approx(losses[1], rel=1e-12)
        run.save(FOLDER / "saved", extra={"position": RANK})
        run.step(batches[0])
        assert run.load(FOLDER / "saved") == {"position": RANK}
        run.switch(piper.compile(twin.plan(None, twin.tied, clip_norm=0.5).graph, PIPELINE))
        with pytest.raises(BatchError, match="Both have the data_rank 0"):
            run.step(twin.batch(text(RANK)), local=True)
        assert piper.simulate(run.plan, run.calibrate(steps=1)).step_time > 0
        losses.append(run.step(batches[3]).loss)
        run.export(FOLDER / "exported")
        wanted = twin.plain(twin.tied, batches, clip_norm=0.5)
        assert losses == pytest.approx(wanted.losses, rel=1e-9)
        assert_equal(twin.named(run.parameters()), wanted.weights, 1e-9, "weights")
        with pytest.raises(piper.PiperError, match="Only some ranks set head"):
            run.set_parameters({"head": arrays()["head"]} if RANK else {})
        run.set_parameters(arrays(seed=RANK))
        assert_equal(twin.named(run.parameters()), arrays(seed=0), 0, "weights")
        with pytest.raises(WorkerError, match="Rank 0 is in save, but rank 1 is in step"):
            run.step(batches[0]) if RANK else run.save(FOLDER / "saved")


def in_torch():
    training(TWINS["torch"])


def in_jax():
    torch.distributed.init_process_group("gloo")  # as some scripts have done already
    with jax.enable_x64(True):
        training(TWINS["jax"])
    torch.distributed.destroy_process_group()


def in_islands():
    """Two islands, whose replicas bring 3 rows and 2, and 1 and 4."""
    twin, edges = TWINS["torch"], (0, 3, 5, 6, 10)
    batches = [twin.batch(text(i, rows=10)) for i in range(4)]
    wanted = as_one(copies(lambda own: twin.plain(twin.loss, own), 2, batches), batches)
    plan = twin.plan(islands(2, zero=3))

    def own(batch):
        return {name: each[edges[RANK] : edges[RANK + 1]] for name, each in batch.items()}

    with piper.launch(plan, "cpu") as run:
        losses = [run.step(own(batch), local=True).loss for batch in batches[:2]]
        evaluated = twin.loss(run.parameters(), batches[2]).item()
        assert run.evaluate(own(batches[2]), local=True).loss == pytest.approx(evaluated, rel=1e-9)
        run.save(FOLDER / "saved")
        run.step(batches[0])
        run.load(FOLDER / "saved")
        losses.append(run.step(batches[2]).loss)
        run.switch(piper.compile(twin.plan(None).graph, islands(2, pp=2, dp=2)))
        losses.append(run.step(batches[3]).loss)
        assert losses == pytest.approx(wanted.losses, rel=1e-9)
        assert_equal(twin.named(run.parameters()), wanted.weights, 1e-9, "weights")


def results():
    """What ranks reduce between them: counts, weights, every kind of `aux`, and changing buffers."""

    def loss(m, b):
        out = m(m.norm(b["x"]))
        right, counts = (out.argmax(1) == b["labels"]).sum(), (b["labels"] >= 0).sum()
        aux = {"out": out, "mean": out.mean(0), "most": out.max(), "accuracy": right / counts}
        return torch.nn.functional.cross_entropy(out, b["labels"]), aux

    def batch(rows):
        labels = torch.randint(4, (rows,))
        return {"x": pairs(rows)["x"], "labels": labels.where(torch.arange(rows) % 3 > 0, -100)}

    torch.manual_seed(0)
    model, batches = Stack(), [batch(rows) for rows in (12, 9, 12)]
    model.norm = torch.nn.BatchNorm1d(4, affine=False).double()
    graph = capture_stack(loss, model, batches[0], across_rows="microbatch")
    plan = piper.compile(graph, recipe(pp=SIZE // 2, dp=2, microbatches=2, over="LAYER"))

    def train(run):
        found = list(run.steps(batches))
        aux = {
            f"{i} {k}": torch.as_tensor(v) for i, r in enumerate(found) for k, v in r.aux.items()
        }
        norms = torch.tensor([[r.loss, r.grad_norm] for r in found], dtype=torch.float64)
        return aux | run.buffers() | run.gradients(batches[1]) | {"losses and norms": norms}

    with piper.launch(plan, "cpu") as run:
        found = train(run)
        steps = run.steps([batches[0], batch(0) if RANK == SIZE - 1 else batches[0]], local=True)
        assert next(steps).aux["out"].shape == (24, 4)
        with pytest.raises(BatchError, match="should hold the same data"):
            next(steps)
        run.write_back()
        if RANK == 1:
            model.layers[0].bias.data.fill_(7.0)
        run.step(batches[0])
        assert run.parameters()["layers.0.bias"].min() > 6
    if RANK == 0:  # one driver of all the devices, which has every microbatch itself
        torch.manual_seed(0)
        model.load_state_dict(Stack().state_dict(), strict=False)
        model.norm.reset_running_stats()
        with closing(Pool(SIZE)) as pool:
            assert_equal(found, train(pool.launch(plan)), 1e-12, "results")


def switching():
    """Counts the elements that this rank's driver sends and receives."""
    twin, moved, exchange = TWINS["torch"], Counter(), WorkerPool.all_to_all

    def counting(workers, label, outgoing):
        received = exchange(workers, label, outgoing)
        own = outgoing.get(RANK)
        for way, lists in (("sent", outgoing.values()), ("received", received)):
            moved[way] += sum(x.numel() for pieces in lists if pieces is not own for _, x in pieces)
        return received

    def switch(strategy):
        moved.clear()
        ask = WorkerPool.ask

        def checking(workers, requests, *rest):
            assert all(request.name != "fetch_staged" for request in requests.values())
            return ask(workers, requests, *rest)

        with mock.patch.multiple(WorkerPool, all_to_all=counting, ask=checking):
            run.switch(piper.compile(graph, strategy))
        losses.append(run.step(batches[len(losses)]).loss)
        return moved["sent"], moved["received"]

    graph, batches = twin.plan(None).graph, [twin.batch(text(i)) for i in range(8)]
    elements = 3 * sum(array.size for array in arrays().values())  # with Adam's two moments
    with piper.launch(piper.compile(graph, recipe(dp=SIZE)), "cpu") as run:
        losses = [run.step(batches[0]).loss]
        assert switch(recipe(dp=SIZE, microbatches=2)) == (0, 0)
        assert switch(recipe(dp=SIZE, zero=3))[1] <= len(arrays()) * SIZE  # Adam's counts of steps
        assert max(switch(PIPELINE)) < elements / 2
        switch(recipe(dp=2, tp=2, zero=1))
        switch(recipe(pp=2, tp=2, microbatches=2, over="LAYER"))
        switch(STRATEGY)
        switch(recipe(dp=SIZE))
        wanted = twin.plain(twin.loss, batches)
        assert losses == pytest.approx(wanted.losses, rel=1e-9)
        assert_equal(twin.named(run.parameters()), wanted.weights, 1e-9, "weights")


def unlike_meshes():
    """A rank feeds several pieces, and two ranks have the same data wherever a device needs both's."""
    twin = TWINS["torch"]

    def staged(first, second):
        lists = piper.place(where(PP=0), first), piper.place(where(PP=1), second)
        return chain(piper.stages(2), *lists, piper.replicate(where()), piper.split(2))

    batches = [twin.batch(text(i, rows=rows)) for i, rows in enumerate((8, 11, 8, 3))]
    plan = twin.plan(staged([0, 2], [0, 1, 2, 3]), twin.tied, clip_norm=0.5)
    with piper.launch(plan, "cpu") as run:
        assert (run.data_ranks, run.data_rank) == (2, RANK // 2)
        losses = [run.step(batches[0]).loss]
        evaluated = run.evaluate(part(batches[1], run), local=True).loss
        losses.append(run.step(part(batches[1], run), local=True).loss)
        assert evaluated == pytest.approx(losses[1], rel=1e-12)
        graph = twin.plan(None, twin.tied, clip_norm=0.5).graph
        for lists, batch in zip(
            [([0], [1, 2, 3]), ([0, 1], [0, 1, 2, 3])], batches[2:], strict=True
        ):
            run.switch(piper.compile(graph, staged(*lists)))
            assert (run.data_ranks, run.data_rank) == (1, 0)
            losses.append(run.step(batch, local=True).loss)
        wanted = twin.plain(twin.tied, batches, clip_norm=0.5)
        assert losses == pytest.approx(wanted.losses, rel=1e-9)
        assert_equal(twin.named(run.parameters()), wanted.weights, 1e-9, "weights")


def divided_work():
    """Ranks that share a replica's tokens, or one batch's rows, have to give the same data."""
    case = built_in("torch")
    with piper.launch(piper.compile(case.graph, recipe(dp=2, cp=2, zero=3)), "cpu") as run:
        assert (run.data_ranks, run.data_rank) == (2, RANK // 2)
        whole = run.evaluate(case.batches[0]).loss
        assert run.evaluate(part(case.batches[0], run), local=True).loss == pytest.approx(whole)
        case.assert_right(run)
    case = built_in("torch", across_rows="batch")
    with piper.launch(piper.compile(case.graph, recipe(dp=SIZE)), "cpu") as run:
        own = {name: each.chunk(SIZE)[RANK] for name, each in case.batches[0].items()}
        with pytest.raises(BatchError, match="Both have the data_rank 0"):
            run.step(own, local=True)
        case.assert_right(run)


def sixteen():
    twin = TWINS["torch"]
    batches = [twin.batch(text(i, rows=16)) for i in range(4)]
    graph = twin.plan(None, batch=batches[0], clip_norm=0.5).graph

    def own(batch):
        return {name: each.chunk(run.data_ranks)[run.data_rank] for name, each in batch.items()}

    with piper.launch(
        piper.compile(graph, recipe(4, dp=4, microbatches=4, over="LAYER")), "cpu"
    ) as run:
        losses = [result.loss for result in run.steps(map(own, batches[:2]), local=True)]
        with pytest.raises(BatchError, match="Ranks 0 and 13 should hold the same data"):
            run.step(batches[int(RANK == 13)])
        run.switch(piper.compile(graph, recipe(dp=16, zero=3)))
        losses += [result.loss for result in run.steps(batches[2:])]
        wanted = twin.plain(twin.loss, batches, clip_norm=0.5)
        assert losses == pytest.approx(wanted.losses, rel=1e-9)
        assert_equal(twin.named(run.parameters()), wanted.weights, 1e-9, "weights")
        with pytest.raises(WorkerError, match="Rank 0 is in step, but rank 11 is in evaluate"):
            (run.evaluate if RANK == 11 else run.step)(batches[0])


def commanded():
    twin = TWINS["torch"]

    def loss(w, batch):
        logits = obey(twin.hidden(w, batch), batch["command"]) @ w["head"].T
        return twin.cross_entropy(logits, batch["labels"])

    def batch(step, command=0.0):
        return twin.batch(text(step)) | {"command": torch.tensor(command)}

    return twin.plan(PIPELINE, loss, batch(0)), batch, twin.plain(loss, map(batch, range(4)))


def restarts():
    plan, batch, wanted = commanded()
    with piper.launch(plan, "cpu") as run:
        if resumed := (FOLDER / "saved").exists():
            run.load(FOLDER / "saved")
            assert run.step_count == 2
        for step in range(run.step_count, 4):
            run.step(batch(step, -2.0 if step == 2 and not resumed else 0.0))
            run.save(FOLDER / "saved")
        assert_equal(run.parameters(), wanted.weights, 1e-9, "weights")


def faults():
    plan, batch, _ = commanded()
    last = f"device {SIZE - 1}"
    for command, message in [
        (-1.0, f"{last} raised(.|\n)*told to fail"),
        (-2.0, f"{last} was ended by SIGKILL"),
        (600.0, f"device 0  waiting for device 1(.|\n)*{last}  running F of microbatch 0"),
    ]:
        run = piper.launch(plan, "cpu", timeout=3 if command > 0 else 120)
        with pytest.raises(WorkerError, match=message):
            run.step(batch(0, command))


def saving_in_the_background():
    twin, folder = TWINS["torch"], FOLDER / "saved"
    batch, devices = twin.batch(text()), range(SIZE)

    def step_in_folder():
        return piper.load_checkpoint(folder, twin.model()).step_count

    with piper.launch(twin.plan(STRATEGY), "cpu") as run:
        run.step(batch)
        disk = SlowDisk(run, FOLDER / "first", devices)
        save = run.save(folder, {"position": RANK}, background=True)
        losses = [run.step(batch).loss for _ in range(2)]
        assert not save.done()
        run.gradients(batch)  # so that no rank opens the gate before all have looked
        disk.go_on()
        if RANK == SIZE - 1:  # alone, while the others wait for it in `load`
            save.wait()
        assert run.load(folder) == {"position": RANK}
        assert [run.step(batch).loss for _ in range(2)] == losses

        disk = SlowDisk(run, FOLDER / "second", devices)
        save = run.save(folder, background=True)
        disk.fill_up()
        if RANK == SIZE - 1:
            until(save.done)
        with pytest.raises(CheckpointError, match="No space left"):
            run.step(batch)
        run.step(batch)
        assert step_in_folder() == 1
        run.save(folder, background=True)
    assert step_in_folder() == 4 and len(list(folder.iterdir())) == 2

    with piper.launch(twin.plan(STRATEGY), "cpu") as run:
        SlowDisk(run, FOLDER / "third", [SIZE - 1])
        save = run.save(folder, background=True)
        if RANK == SIZE - 1:
            run._workers.ranks.processes.children[RANK].process.kill()
        with pytest.raises(CheckpointError, match="ended before it had written"):
            save.wait()
    assert step_in_folder() == 4


def stopped_drivers():
    """With no torchrun to end the others: Ctrl-C on rank 1, and then SIGKILL for the rank in VICTIM."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    plan, batch, _ = commanded()
    for victim, number, message in [
        (1, signal.SIGINT, "Rank 1 stopped with KeyboardInterrupt"),
        (int(os.environ["VICTIM"]), signal.SIGKILL, f"Rank {os.environ['VICTIM']} has gone"),
    ]:
        run = piper.launch(plan, "cpu")
        run.step(batch(0))
        expected, start = pytest.raises(WorkerError, match=message), time.monotonic()
        if victim == RANK:
            threading.Timer(0.5, os.kill, (os.getpid(), number)).start()
            expected = pytest.raises(KeyboardInterrupt)
        with expected:
            run.step(batch(0, 600.0))
        assert "closed" in repr(run) and time.monotonic() - start < 30


def hosts(after_the_cut=lambda run, batch: run.step(batch(0))):
    plan, batch, wanted = commanded()
    with piper.launch(plan, "cpu", timeout=8) as run:
        losses = [run.step(batch(step)).loss for step in range(3)]
        start = time.perf_counter()
        result = run.step(batch(3), profile=True)
        assert [*losses, result.loss] == pytest.approx(wanted.losses, rel=1e-9)
        assert result.timeline.step_time < time.perf_counter() - start
        forward = [e for e in result.timeline.events if e.name == "F 0"]
        on = [[e for e in forward if e.device == device] for device in (0, 1)]
        assert max(e.end for e in on[0]) < min(e.start for e in on[1]) + 1e-3
        assert "transfer between hosts" in repr(run.calibrate(steps=1))
        piper.viz.to_perfetto(result.timeline, FOLDER / f"rank {RANK}.pftrace")
        (FOLDER / f"trained {RANK}").write_text(str(time.perf_counter()))
        with pytest.raises(WorkerError, match=f"rank {1 - RANK} .* cannot be reached"):
            while True:
                after_the_cut(run, batch)


def ready_made():
    """Each rank has microbatches of its own shapes, whose traces read their lengths."""
    twin = TWINS["torch"]

    def loss(w, batch):
        sequences = twin.hidden(w, batch)[0].split(batch["lengths"].tolist())
        centred = torch.cat([each - each.mean(0) for each in sequences])
        return twin.cross_entropy((centred @ w["head"].T)[None], batch["labels"])

    def packed(seed, *lengths):
        return twin.batch(text(seed, 1, sum(lengths))) | {"lengths": torch.tensor(lengths)}

    pieces = [packed(0, 2, 3), packed(1, 4), packed(2, 3, 2)]
    whole = {name: torch.cat([each[name] for each in pieces], -1) for name in pieces[0]}
    with piper.launch(twin.plan(STRATEGY, loss, pieces[0]), "cpu") as run:
        own = piper.Microbatches(pieces[2:] if run.data_rank else pieces[:2])
        losses = [run.step(own, local=True).loss, run.step(piper.Microbatches(pieces)).loss]
        with pytest.raises(BatchError, match="should hold the same data"):
            run.step(own)
        wanted = twin.plain(loss, [whole, whole])
        assert losses == pytest.approx(wanted.losses, rel=1e-9)
        assert_equal(twin.named(run.parameters()), wanted.weights, 1e-9, "weights")


def hosts_that_load():
    """Ranks wait for each other much longer in `load` than in a step."""

    def load(run, batch):
        with suppress(CheckpointError):
            run.load(FOLDER / "absent")

    hosts(load)


globals()[sys.argv[1]]()
(FOLDER / f"done {RANK}").touch()
