"""The manual's training script, under PP2 x DP2 with ZeRO-3 and bfloat16."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "examples/train.py"


def test_it_trains_on_gpus_and_resumes_as_on_cpus(tmp_path):
    def losses(folder, *options):
        settings = ["--dp=2", "--zero=3", "--bfloat16", "--steps=2", "--log-every=1", *options]
        command = [sys.executable, SCRIPT, "--out", tmp_path / folder, *settings]
        computing_all = os.environ | {"NULL_GPU_COMPUTES": str(2**30)}
        printed = subprocess.check_output(command, env=computing_all, text=True)
        return list(map(float, re.findall(r"\d  loss (\S+)", printed)))

    on_gpus = losses("gpus", "--device=cuda", "--stop-at=1") + losses("gpus", "--device=cuda")
    assert len(on_gpus) == 2 and on_gpus[1] < on_gpus[0]
    assert on_gpus == pytest.approx(losses("cpus", "--device=cpu"), rel=1e-2)
