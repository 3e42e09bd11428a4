"""What a worker measures of its links and frameworks, and tells of its hardware, for calibration."""

import platform
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from piper.costs.measured import Handover
from piper.frontends.protocol import Foreign, Trainer
from piper.frontends.util.arrays import as_tensor
from piper.profiling.calibration import Exchange
from piper.runtime.control.processes import cores
from piper.runtime.devices.base import Backend, ProcessGroupKey

_RUNS, _ARRAYS, _ELEMENTS = 9, 8, 2**17


def time_link(
    device: Backend,
    channels: Sequence[ProcessGroupKey],
    kind: str,
    elements: int,
    repeats: int,
    together: bool,
) -> Exchange:
    """The medians for one message of float32 `elements`, on each of `channels`."""
    # Each has memory of its own, as a step finds none of its messages in a cache.
    memory = torch.zeros(repeats + 1, len(channels), 2, elements, device=device.where)
    found = []
    for own_memory in memory:  # the first warms up
        buffers = dict(zip(channels, own_memory, strict=True))
        start, used = time.perf_counter(), time.process_time()
        turns = [buffers] if together else [{channel: own} for channel, own in buffers.items()]
        launch = sum(device.exchange(each, kind) for each in turns)
        found.append((time.perf_counter() - start, time.process_time() - used, launch))
    return Exchange(
        *(statistics.median(each) / len(channels) for each in zip(*found[1:], strict=True))
    )


def time_handover(device: Backend, trainer: Trainer) -> Handover:
    """In runs of a layer's length, between which as many bytes pass through the caches."""
    if not isinstance(trainer, Foreign):
        return Handover()
    memory, found = torch.zeros(_RUNS, 2, _ARRAYS, _ELEMENTS, device=device.where), []
    for lent, sums in memory:
        device.begin(profile=False)
        start = time.perf_counter()
        adopted = [trainer.adopt(each) for each in sums]
        taken = time.perf_counter()
        results = list(map(as_tensor, adopted))
        returned = time.perf_counter()
        for into, result in zip(lent, results, strict=True):
            into.copy_(result)
        device.finish()
        found.append((taken - start, returned - taken, time.perf_counter() - returned))
    taking, returning, copying = (statistics.median(t) / _ARRAYS for t in zip(*found, strict=True))
    # A sum cannot be made in place in another framework's memory, so it is written twice.
    return Handover(taking, returning, 2 * copying / (4 * _ELEMENTS))


def hardware(device: Backend) -> dict[str, Any]:
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(
            line.partition(":")[2].strip() for line in lines if line.startswith("model name")
        )
    on_gpu = device.where.type == "cuda"
    return {
        "device": device.where.type,
        "name": torch.cuda.get_device_name(device.where) if on_gpu else name,
        "sms": device.sms,
        **({"gpus": torch.cuda.device_count()} if on_gpu else {}),
        "cores": cores(),
        "threads": min(cores(), torch.get_num_threads()),
        "backend": "nccl" if on_gpu else "gloo",
        "torch": str(torch.__version__),
    }
