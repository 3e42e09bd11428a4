"""Lets tiny models have their losses computed in chunks."""

import pytest

from piper.frontends.partition import chunked_loss
from piper.graph import ir_of

CLASSES = 32


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_loss, "FEWEST_CLASSES", CLASSES)
    monkeypatch.setattr(chunked_loss, "CHUNK_TOKENS", 5)


def is_chunked(graph):
    """Whether a region's forward pass does a head's three matmuls, so more than its backward pass."""
    footprints = (region.kernels.footprint for region in ir_of(graph).trace.regions)
    return any(
        each.forward.flops > 2 * each.effort("B").flops
        for each in footprints
        if each.effort("B").operations
    )
