"""Piper: programmable distributed training.

The public names are listed in `__init__.pyi`. They load when they are first used, so `import piper`
imports neither torch nor jax.
"""

import os

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

if os.path.isfile(os.path.join(os.path.dirname(__file__), "runtime")):
    raise ImportError(
        "Piper is imported from a checkout without symbolic links, in which piper/runtime is a file.\n"
        "Install it with `pip install .`, not as editable, or clone it with core.symlinks=true."
    )
