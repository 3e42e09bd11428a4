"""Warnings that point at the user's line, from any depth."""

import contextlib
import inspect
import warnings

from piper.origin import PACKAGE


def warn(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_code.co_filename.startswith((PACKAGE, contextlib.__file__)):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
