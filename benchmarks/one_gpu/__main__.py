"""Tests everything that one GPU can show, in two parts of under 8 minutes each.

    python benchmarks/one_gpu 1    # one device: values, cuDNN, Triton, CUPTI, NVML, SMs, time and memory
    python benchmarks/one_gpu 2    # four devices on the card under NCCL: all strategies, both frameworks

It runs from a clone, with no installation and no network, and needs pytest and transformers
beside torch and JAX. To rehearse it, add `--device cpu`, or start it by `python -m nullgpu --gpus 1`.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from items import run_command, run_tests
from report import Report

ROOT = Path(__file__).resolve().parents[2]
TESTS = {
    1: [
        *("test_one_device.py", "test_profilers.py", "test_fused_kernels.py"),
        *("test_long_runs.py", "test_masks.py", "test_batches.py"),
    ],
    2: ["test_several_devices.py", "test_tensor_parallel.py"],
}
STEPS = [
    ("llama", "piper"),
    ("llama", "plain"),
    ("llama", "compile_kernels"),
    ("llama", "torch.compile"),
    ("olmoe-layer", "piper"),
]
DESCRIBE = """
import platform, torch
from importlib import metadata
gpus = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
found = {each.name: each.version for each in metadata.distributions()}
versions = [f"{name} {found.get(name, 'missing')}" for name in ("torch", "jax", "transformers")]
print(", ".join([*(gpus or ["no GPU"]), f"Python {platform.python_version()}", *versions]))
"""


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", type=int, choices=TESTS)
    parser.add_argument(
        "--out", type=Path, default=Path("one-gpu"), help="for the report and traces"
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="the items with it in their name"
    )
    parser.add_argument(
        "--minutes", type=float, default=7.5, help="after which the rest is left out"
    )
    parser.add_argument("--item-seconds", type=float, default=150, help="the limit for one item")
    parser.add_argument("--resume", action="store_true", help="leave out what has passed")
    return parser, parser.parse_args()


def main():
    parser, arguments = parse_arguments()
    deadline, out = time.monotonic() + 60 * arguments.minutes, arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)
    paths = [ROOT, Path(__file__).resolve().parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    os.environ |= {"PIPER_TEST_DEVICE": arguments.device, "PIPER_TEST_OUT": str(out)}
    os.environ["HF_HUB_OFFLINE"] = "1"

    machine = subprocess.check_output([sys.executable, "-c", DESCRIBE], text=True).strip()
    if arguments.device == "cuda" and machine.startswith("no GPU"):
        parser.error("torch finds no GPU. To rehearse on CPUs, add --device cpu.")
    is_rehearsal = arguments.device == "cpu" or machine.startswith("Null")
    caution = " This is a rehearsal: it shows nothing of a real GPU." if is_rehearsal else ""
    report = Report(out, arguments.part, f"{machine}.{caution}")
    done = report.passed() if arguments.resume else set()

    files = [f"tests/gpu/{name}" for name in TESTS[arguments.part]]
    for outcome in run_tests(files, arguments.only, arguments.item_seconds, deadline, done):
        report.add(outcome)
    for model, trainer in STEPS if arguments.part == 1 else ():
        if arguments.only in (name := f"step of {model}: {trainer}") and name not in done:
            command = [sys.executable, "benchmarks/gpu_step.py", trainer, "--model", model]
            command += ["--device", arguments.device, *(["--small"] if is_rehearsal else [])]
            report.add(run_command(name, command, arguments.item_seconds, deadline))
    print(f"\n{report.summary()} The report is {report.path}")
    return 0 if report.passed() and report.all_passed() else 1


sys.exit(main())
