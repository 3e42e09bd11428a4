"""Names the line at which a JAX loss fails to trace, with a repair."""

import traceback
from pathlib import Path

import jax

from piper.errors import CaptureError
from piper.frontends.jax.jaxpr.equations import LIBRARIES
from piper.frontends.jax.jaxpr.shardings import SHARD_MAP_REPAIR
from piper.frontends.util.source_lines import model_line

_REPAIRS = {
    jax.errors.TracerBoolConversionError: (
        "Python code cannot branch on an array's values here: use jnp.where or jax.lax.cond."
    ),
    jax.errors.ConcretizationTypeError: (
        "A traced array has no value: keep it an array. To see it, return it in aux."
    ),
    jax.errors.TracerArrayConversionError: (
        "NumPy cannot be traced: use jax.numpy, also for a table that the batch indexes."
    ),
    jax.errors.NonConcreteBooleanIndexError: (
        "Shapes cannot depend on the data: multiply with a mask, or use where=."
    ),
    RecursionError: "It calls itself without end, or its modules are nested too deep.",
}


def explain(error: Exception) -> CaptureError:
    """The error for a loss that JAX fails to trace, with the user's line and a repair."""
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    source = model_line(((frame.f_code.co_filename, line) for frame, line in frames), LIBRARIES)
    message = str(error).strip().split("\n")[0]
    repairs = (repair for kind, repair in _REPAIRS.items() if isinstance(error, kind))
    repair = next(repairs, "Check that jax.jit(loss)(model, batch) runs.")
    in_cudnn = any("cudnn" in Path(frame.f_code.co_filename).parts for frame, _ in frames)
    if in_cudnn and jax.default_backend() == "cpu":
        repair = (
            "cuDNN's attention needs JAX's CUDA plug-in, and for Hopper's features it must see the GPU: "
            "start the script with XLA_PYTHON_CLIENT_PREALLOCATE=false, and not JAX_PLATFORMS=cpu."
        )
    if "shard_map" in message:
        repair = f"A shard_map is taken only where it divides nothing. {SHARD_MAP_REPAIR}"
    return CaptureError(
        f"The model does not trace{f' at {source}' if source else ''}: {type(error).__name__}: {message}\n"
        + repair
    )
