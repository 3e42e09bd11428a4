"""The example, with its pretrained model and real text, under PP2 x DP2 with ZeRO-3 and bfloat16."""

import os
import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "examples/finetune.py"


def test_it_takes_the_steps_of_the_plain_loop():
    command = [sys.executable, EXAMPLE, "--steps", "2", "--bfloat16", "--plain"]
    computing_all = os.environ | {"NULL_GPU_COMPUTES": str(2**30)}
    printed = subprocess.check_output(command, env=computing_all, text=True)
    assert "<Run on cuda, devices 0, 1, 2, 3" in printed
    differences = list(map(float, re.findall(r"relative difference (\S+)", printed)))
    assert len(differences) == 2 and max(differences) < 1e-2
    before, after = map(float, re.findall(r"held-out loss (\S+)", printed))
    assert after < before
