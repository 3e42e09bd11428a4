"""Reads what `torch.profiler` or `jax.profiler` recorded of any program. It needs neither framework."""

from piper.profiling.traces.reading import read

__all__ = ["read"]
