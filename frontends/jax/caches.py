"""The process-wide caches that JAX adds to for every shape that it traces. They have no public names."""

from jax._src import util


def clear() -> None:
    """Drops traces and lowerings. Unlike `jax.clear_caches`, it leaves a jitted function that is still
    in use its executables."""
    util.clear_all_caches()
