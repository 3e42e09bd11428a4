"""A directive of your own: activations travel between stages in bfloat16, in either framework.

It halves their bytes, and rounds them: the result is no longer exactly that of one device.
"""

import dataclasses

import torch

import piper
from piper import where


class BFloat16:
    """A codec. Whatever the model's framework, values cross between devices as torch tensors."""

    def describe(self, array):
        wide = array.dtype in ("float32", "float64")
        return dataclasses.replace(array, dtype="bfloat16", itemsize=2) if wide else array

    def encode(self, value):
        return value.bfloat16() if value.dtype in (torch.float32, torch.float64) else value

    def decode(self, wire, array):
        return wire  # Piper casts it back


@piper.directive
def bf16_on_the_wire(graph, gradients=False, least_bytes=0):
    """Narrows the transfers of the forward pass, and with `gradients` those of the backward too."""
    passes = where(KIND="transfer", PASS=["F", "B"] if gradients else "F")
    large = [node for node in graph.select(passes) if node.nbytes >= least_bytes]
    return graph.wrap(large, BFloat16()) if large else graph


if __name__ == "__main__":
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(2)))
    batch, optimizer = torch.randn(32, 64), torch.optim.AdamW(model.parameters())
    graph = piper.capture(
        lambda model, x: model(x).square().mean(),
        model,
        batch,
        optimizer=optimizer,
        tags={"PP": "*"},
    )
    plan = piper.compile(graph, piper.chain(piper.recipe(pp=2), bf16_on_the_wire()))
    print(plan.graph.select(where(KIND="transfer")))
    print(piper.check(plan, batch, device="cpu", tolerance=1e-2))
