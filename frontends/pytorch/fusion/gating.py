"""Finds gated activations such as SwiGLU, which are computed again rather than saved.

The backward pass needs both of their operands in any case. So this halves what they save, for two
pointwise kernels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from piper.frontends.partition.use_def import UseDef
from piper.frontends.pytorch.fusion.matching import Fusion, Value, factors, is_call
from piper.frontends.pytorch.ops import marks
from piper.frontends.pytorch.ops.calls import Call


@dataclass(frozen=True)
class RematerialisedCall:
    """A call that the backward pass makes again."""

    call: Call

    def run(self, inputs: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        return [marks.marked(each, marks.REPEATED) for each in self.call.run(inputs, device)]


def fuse_gates(flow: UseDef) -> Iterator[Fusion]:
    """`silu(gate) * up`, and the same with `gelu`."""
    for product in flow.operations:
        if not is_call(product, "mul"):
            continue
        for activated, up in factors(flow, Value(product.outputs[0])):
            activation = flow.makers.get(activated)
            is_gate = is_call(activation, "silu", "gelu") and flow.only_reader(activated)
            if activation and is_gate and flow.values[activated] == flow.values[up]:
                for repeated in (activation, product):
                    yield Fusion(repeated, RematerialisedCall(repeated.payload), repeated.inputs)
