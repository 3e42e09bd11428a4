"""Which GPU each device of a plan runs on, and whether it has that GPU to itself."""

import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from piper.errors import LaunchError
from piper.runtime.control.control_plane import Ranks
from piper.util import printing
from piper.util.source_info import warn

TIMES_MEAN_NOTHING = (
    "Several devices share a GPU and take turns on it, so times mean nothing. "
    "Values are as on separate GPUs."
)


def count() -> int:
    """Counts the GPUs that this process sees."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def number_for(device: int, ranks: Ranks) -> int:
    """The GPU for a device of this process, among those that it sees.

    A rank that sees only one takes it, as under Slurm's `--gpus-per-task=1`. `check_sharing` then tells
    whether it is the rank's own.
    """
    wanted = ranks.location.local_rank if ranks.size > 1 else device
    return wanted % count()


class GpuInfo(NamedTuple):
    """A GPU, as a worker finds it before it allocates anything."""

    uuid: str
    free_bytes: int
    total_bytes: int

    @staticmethod
    def of(number: int) -> "GpuInfo":
        torch.cuda.set_device(number)
        uuid = str(torch.cuda.get_device_properties(number).uuid)
        return GpuInfo(uuid, *torch.cuda.mem_get_info(number))


def check_sharing(infos: Mapping[int, GpuInfo], allowed: bool) -> bool:
    """Whether any of these devices are on the same GPU, which is refused unless it is `allowed`."""
    by_uuid = defaultdict(list)
    for device, gpu in sorted(infos.items()):
        by_uuid[gpu.uuid].append(device)
    crowded = next((devices for devices in by_uuid.values() if len(devices) > 1), None)
    if crowded and not allowed:
        raise LaunchError(
            f"The ranks of {printing.devices(crowded)} would run on the same GPU.\n"
            "Start one rank for each GPU, or pass share_gpus=True to let them take turns on it."
        )
    if crowded:
        warn(TIMES_MEAN_NOTHING)
    return bool(crowded)


def variables_for_sharing(device: int) -> dict[str, str]:
    """Returns the environment variables of a worker that shares its GPU.

    NCCL refuses two ranks on one GPU of one host. So each claims a host of its own, and they talk
    through sockets.
    """
    return {"NCCL_HOSTID": f"piper-device-{device}", "NCCL_NET": "Socket"}


def warn_if_taken(infos: Mapping[int, GpuInfo]) -> None:
    """Says so if other processes hold more than half of a GPU, as a JAX script does by default."""
    for device, gpu in sorted(infos.items()):
        if gpu.free_bytes < gpu.total_bytes / 2:
            message = (
                f"Only {printing.size(gpu.free_bytes)} of {printing.size(gpu.total_bytes)} are "
                f"free on the GPU of device {device}. Other processes hold the rest."
            )
            if "jax" in sys.modules:
                message += (
                    " JAX in this script takes 75% of a GPU at its first array: start the script with "
                    "JAX_PLATFORMS=cpu or XLA_PYTHON_CLIENT_PREALLOCATE=false. "
                    "The workers use GPUs either way."
                )
            warn(message)
            return
