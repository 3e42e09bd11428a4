"""The device layer: two implementations of lanes, events and communication."""

from piper.runtime.devices.base import Backend, Membership
from piper.runtime.devices.cpu import CpuBackend
from piper.runtime.devices.cuda import CudaBackend


def open_device(kind: str, member: Membership) -> Backend:
    return {"cpu": CpuBackend, "cuda": CudaBackend}[kind](member)
