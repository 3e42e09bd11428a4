"""Tells whether arrays have been written to, without reading all of them."""

import operator
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch

from piper.frontends.util import torch_internals

WHOLE_BYTES = 2**18
"""The smallest arrays are compared in full, up to so many bytes between them."""
SAMPLES = 16
"""How many elements of a larger array are compared."""
_TO_BYTES = operator.methodcaller("tobytes")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_mutable_array(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _is_readable(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return not array.dtype.hasobject
    is_plain = type(array) in (torch.Tensor, torch.nn.Parameter) and array.layout == torch.strided
    return is_plain and not (array.is_meta or array.is_quantized or array.is_nested)


def _elements(array: Any, order: list[int], stride: int) -> Any:
    """Every `stride`th element, with the axes in that `order`."""
    if isinstance(array, np.ndarray):
        return np.asarray(array).transpose(order).reshape(-1)[::stride]
    flat = array.data.permute(order).reshape(-1)
    if flat.is_complex():
        flat = torch.view_as_real(flat.resolve_conj()).reshape(-1)
    return flat.view(_INTEGERS[flat.itemsize])[::stride]  # NumPy lacks some floats


class _Probe:
    """Some of one array's elements."""

    def __init__(self, array: Any, whole: bool) -> None:
        is_numpy = isinstance(array, np.ndarray)
        strides, size = (array.strides, array.size) if is_numpy else (array.stride(), array.numel())
        self.order = sorted(range(array.ndim), key=lambda axis: -strides[axis])
        self.stride = 1 if whole else (size // SAMPLES) | 1  # odd, so as not to keep to a column
        self.elements: Any
        if is_numpy:
            self.elements = _Flat(array.transpose(self.order), self.stride)
            return
        self.elements = _elements(array, self.order, self.stride)
        if not array.data.permute(self.order).is_contiguous():  # it has gaps, so this is a copy
            self.elements = self.elements.clone()
        if array.is_cpu:
            self.elements = np.from_dlpack(self.elements)  # `numpy()` would forbid `resize_`


class _Flat:
    """Every `stride`th element of a NumPy array in any layout."""

    def __init__(self, array: np.ndarray, stride: int) -> None:
        self._array, self._stride = np.asarray(array), stride

    def tobytes(self) -> bytes:
        if self._stride == 1:
            return self._array.tobytes()
        return self._array.flat[:: self._stride].tobytes()


class Probes:
    """Tells which of some arrays have been written to since it was made.

    Torch counts the writes to a tensor, but not those through `.data` or NumPy. These show in the
    elements that are compared, unless they change only a few of a large array's.
    """

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        """`arrays` are torch's or NumPy's."""
        readable = {name: each for name, each in arrays.items() if _is_readable(each)}
        self._tensors = {n: x for n, x in readable.items() if isinstance(x, torch.Tensor)}
        self._probes: dict[str, _Probe] = {}
        self._on_host: dict[str, Any] = {}
        self._on_devices: dict[object, dict[str, torch.Tensor]] = defaultdict(dict)
        room = WHOLE_BYTES
        for name, array in sorted(readable.items(), key=lambda pair: pair[1].nbytes):
            room -= array.nbytes
            self._probes[name] = _Probe(array, whole=room >= 0)
            elements = self._probes[name].elements
            if isinstance(elements, torch.Tensor):
                self._on_devices[elements.device, elements.dtype][name] = elements
            else:
                self._on_host[name] = elements
        self._devices = {name: each.device for name, each in self._tensors.items()}
        self._marks, self._samples = self._read_marks(), self._read_samples()
        self._host_samples = list(self._samples.values())[: len(self._on_host)]

    def _read_host(self) -> list[bytes]:
        """The samples that are in the host's memory, by a loop that runs in C."""
        return list(map(_TO_BYTES, self._on_host.values()))

    def _read_marks(self) -> tuple[list[int], list[int]]:
        """The version and the address of each tensor, one of which every write through torch changes."""
        tensors = self._tensors.values()
        versions = list(map(torch_internals.version, tensors))
        return versions, list(map(torch.Tensor.data_ptr, tensors))

    def _read_samples(self, but: Container[str] = ()) -> dict[str, bytes]:
        samples = {n: each.tobytes() for n, each in self._on_host.items() if n not in but}
        for group in self._on_devices.values():  # one transfer for each, not one for each array
            if views := {name: view for name, view in group.items() if name not in but}:
                pieces = torch.cat([*views.values()]).cpu().split([*map(len, views.values())])
                samples.update(zip(views, (each.numpy().tobytes() for each in pieces), strict=True))
        return samples

    def written(self) -> dict[str, bool]:
        """The arrays that have been written to, each with whether torch has a record of that."""
        written: dict[str, bool] = {}
        marks = self._read_marks()
        if marks != self._marks:
            now, before = zip(*marks, strict=True), zip(*self._marks, strict=True)
            by_name = zip(self._tensors, now, before, strict=True)
            written = {name: True for name, new, old in by_name if new != old}
        elif not self._on_devices and self._read_host() == self._host_samples:
            return written
        # The memory behind a view may be gone once the tensor has been given other memory.
        samples = self._read_samples(but=written)
        if samples != self._samples:
            written |= {
                name: False for name, each in samples.items() if each != self._samples[name]
            }
        return written

    def could_be(self, name: str, value: Any) -> bool:
        """Whether the array was like `value` in the elements that are compared."""
        probe = self._probes.get(name)
        if probe is None:
            return True
        if value.ndim != len(probe.order):
            return False
        elements = _elements(value, probe.order, probe.stride)
        host = elements.cpu().numpy() if isinstance(elements, torch.Tensor) else elements
        return bool(host.tobytes() == self._samples[name])

    def has_only_moved(self, name: str, value: Any) -> bool:
        """Whether `value` is the tensor that was, on another device."""
        if name not in self._devices or not isinstance(value, torch.Tensor) or value.is_meta:
            return False
        return value.device != self._devices[name] and self.could_be(name, value)
