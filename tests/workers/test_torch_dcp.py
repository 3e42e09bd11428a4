"""A folder of `torch.distributed.checkpoint` starts a run, which goes on as the plain loop would."""

import copy
import os
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import piper
from piper import recipe
from piper.errors import CheckpointError
from support.plain import assert_equal

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]

BATCH = torch.randn(8, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
SHARDED = recipe(dp=2, tp=2, zero=3)


def build(width=10):
    model = nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 6)).double()
    model.register_buffer("scale", torch.tensor(3.0), persistent=False)
    return model


def adamw(model, lr=0.05):
    matrices, others = ([p for p in model.parameters() if p.ndim == rank] for rank in (2, 1))
    return torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0.0}], lr=lr)


def loss(model, batch):
    return (model(batch) * model.scale - batch).square().mean()


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model, BATCH).backward()
        optimizer.step()


def plan_of(model, optimizer, strategy=SHARDED):
    return piper.compile(piper.capture(loss, model, BATCH, optimizer=optimizer), strategy)


def nested(model, optimizer):
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))


def like_torchtitan(model, optimizer):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    weights, state = get_state_dict(model, optimizer, options=options)
    return weights | {"optimizer": state}


LAYOUTS = {
    "nested": nested,
    "app": lambda *both: {"app": nested(*both), "ema": build().state_dict()},
    "torchtitan": like_torchtitan,
    "by position": lambda model, optimizer: {
        "net": model.state_dict(),
        "opt": optimizer.state_dict(),
    },
}


def assert_goes_on(pool, folder, model, optimizer):
    fresh = build()
    run = pool.launch(plan_of(fresh, own := adamw(fresh, lr=1.0)), folder)
    assert_equal(run.parameters(), dict(model.named_parameters()), 1e-12, "the weights alone")
    run.step(BATCH)
    extra = run.load(folder)
    assert run.step_count == 2 and own.param_groups[0]["lr"] == 0.05
    run.step(BATCH), run.step(BATCH)
    train(model, optimizer, 2)
    assert_equal(run.parameters(), dict(model.named_parameters()), 1e-9, "weights")
    return extra


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_goes_on_from_each_layout(pool, tmp_path, layout):
    model = build()
    train(model, optimizer := adamw(model), 2)
    own = {"scheduler": {"base_lrs": [0.05, 0.05], "inner": [{"a": torch.ones(())}]}}
    dcp.save(LAYOUTS[layout](model, optimizer) | own, checkpoint_id=tmp_path, no_dist=True)
    assert assert_goes_on(pool, tmp_path, model, optimizer)["scheduler"] == own["scheduler"]


def test_a_run_goes_on_from_fsdp2(pool, tmp_path):
    arguments = [sys.executable, __file__, tmp_path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [subprocess.Popen([*arguments, str(rank)], env=environment) for rank in range(2)]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    torch.manual_seed(0)
    model = build()
    train(model, optimizer := adamw(model), 2)
    assert assert_goes_on(pool, tmp_path / "saved", model, optimizer) is None


def test_what_does_not_fit_is_refused_and_changes_nothing(pool, tmp_path):
    model = build()
    run = pool.launch(plan_of(model, adamw(model)))
    run.step(BATCH)
    before = run.parameters()

    def saved(name, make=adamw, width=10, change=lambda state: None):
        other = build(width)
        train(other, optimizer := make(other), 1)
        change(state := copy.deepcopy(nested(other, optimizer)))
        dcp.save(state, checkpoint_id=tmp_path / name, no_dist=True)
        return tmp_path / name

    (file,) = saved("cut").glob("*.distcp")
    file.write_bytes(file.read_bytes()[:-200])
    for folder, message in [
        (saved("wide", width=12), r"has 0\.weight as floats of shape \[12, 6\]"),
        (saved("sgd", lambda m: torch.optim.SGD(m.parameters(), 0.1)), "is not of AdamW"),
        (saved("adam", lambda m: torch.optim.Adam(m.parameters())), "is not of AdamW"),
        (saved("less", change=lambda state: state["model"].pop("2.bias")), r"lacks 2\.bias"),
        (saved("more", change=lambda state: state["model"].update(head=BATCH)), "also has head"),
        (
            saved("moment", change=lambda s: s["optim"]["state"]["0.bias"].pop("exp_avg")),
            "lacks exp_avg",
        ),
        (saved("weights", change=lambda state: state.pop("optim")), r"launch\(weights=\)"),
        (tmp_path / "cut", "cannot read"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            run.load(folder)
    assert run.step_count == 1
    assert_equal(run.parameters(), before, 0, "weights")


def test_launch_refuses_weights_that_lack_a_shard(tmp_path):
    """Only the worker that reads the shard finds out."""
    model = build()
    dcp.save(model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    metadata = dcp.FileSystemReader(tmp_path).read_metadata()
    metadata.state_dict_metadata["2.weight"].chunks[0].sizes = torch.Size([3, 10])
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    plan = plan_of(model, adamw(model), recipe())
    with pytest.raises(CheckpointError, match=r"lacks a shard of 2\.weight"):
        piper.launch(plan, device="cpu", weights=tmp_path).close()


if __name__ == "__main__":
    from torch.distributed.fsdp import fully_shard

    folder, rank = sys.argv[1], int(sys.argv[2])
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    torch.manual_seed(0)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    sharded = fully_shard(build(), mesh=mesh)
    train(sharded, its_optimizer := adamw(sharded), 2)
    dcp.save({"app": nested(sharded, its_optimizer)}, checkpoint_id=f"{folder}/saved")
    torch.distributed.destroy_process_group()
