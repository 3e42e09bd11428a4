"""The functions that native/ has for Python."""

import ctypes
import os
from ctypes import POINTER, c_bool, c_char_p, c_int, c_long, c_size_t, c_void_p
from typing import Any

COMPUTED_BYTES = int(os.environ["NULL_GPU_COMPUTES"])
"""The size of the largest tensor that holds values."""


class Call(ctypes.Structure):
    """`Call` of native/gpu.h."""

    _fields_ = (
        ("kind", c_char_p),
        ("name", c_char_p),
        ("stream", c_int),
        ("priority", c_int),
        ("sms", c_int),
        ("communicator", c_int),
        ("bytes", c_long),
    )


_library = ctypes.CDLL("libcuda.so.1")


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((f"null_{name}", _library))


access = _function("access", None, c_void_p, c_void_p, c_size_t, c_bool, c_char_p)
host_access = _function("host_access", None, c_void_p, c_size_t, c_bool, c_char_p)
take_race = _function("take_race", c_char_p)
is_pinned = _function("is_pinned", c_bool, c_void_p)
keep_up = _function("keep_up", None, c_bool)
launches = _function("launches", c_long)
set_in_operator = _function("set_in_operator", None, c_bool)
start_recording = _function("start_recording", None)
stop_recording = _function("stop_recording", POINTER(Call), POINTER(c_size_t))
