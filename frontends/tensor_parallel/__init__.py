"""Tensor parallelism: cuts weights, follows the cuts through a tape, and rewrites it for one device."""
