"""The null GPU: a CUDA build of torch on a machine that has no GPU. See docs/gpus.md.

`python -m nullgpu script.py` runs a script, and every Python process that it starts, on it.
"""

import os


def is_active() -> bool:
    """Whether this process runs on the null GPU."""
    return "NULL_GPU_MAIL" in os.environ
