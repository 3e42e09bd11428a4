"""Finds runs of calls that a region computes better in another way. See docs/kernels.md."""
