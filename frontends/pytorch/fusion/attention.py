"""Gives attention its keys and values in the form that a GPU's fused kernels take.

Flash attention takes fewer heads of keys than of queries, but no mask and no float32. The
memory-efficient kernel takes those two, but wants a head of keys for each head of queries. Given
neither's form, torch falls back to computing all the scores.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from piper.frontends.partition.use_def import UseDef
from piper.frontends.pytorch.fusion.attention_backends import (
    AttentionAsOnGpu,
    is_enabled,
    suits_flash,
)
from piper.frontends.pytorch.fusion.matching import (
    Fusion,
    Value,
    arguments,
    is_call,
    made_by,
)
from piper.frontends.pytorch.ops.calls import Call
from piper.frontends.tape import Operation

ATTENTION = "scaled_dot_product_attention"


@dataclass(frozen=True)
class GroupedAttention:
    """A call of attention whose keys and values have one head for each group of query heads."""

    call: Call

    def run(self, inputs: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        call, inputs = self.call, list(inputs)
        positions = [call.arguments[name].position for name in ("query", "key", "value")]
        if call.casts:  # before any are repeated
            for at in positions:
                inputs[at] = call.casts.operand(inputs[at])
        query, key, value = (inputs[at] for at in positions)
        stays_grouped = self._is_flash(query, key, value)
        if not stays_grouped:
            for at in positions[1:]:
                inputs[at] = inputs[at].repeat_interleave(query.shape[1] // key.shape[1], dim=1)
        given = call.arguments | {"enable_gqa": stays_grouped}
        return replace(call, arguments=given).run(inputs, device)

    def _is_flash(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
        if query.is_cuda and torch.cuda.get_device_capability(query.device) < (8, 0):
            return False
        mask, is_causal = self.call.arguments["attn_mask"], self.call.arguments["is_causal"]
        return is_enabled(self.call, "flash") and suits_flash(query, key, value, mask, is_causal)


def as_on_gpu(payload: object) -> Any:
    """The payload for a trace on a CPU that stands for a GPU's. Only attention's is another."""
    if isinstance(payload, GroupedAttention):
        return GroupedAttention(as_on_gpu(payload.call))
    if isinstance(payload, Call) and payload.target == f"aten.{ATTENTION}.default":
        return AttentionAsOnGpu(*(getattr(payload, field.name) for field in fields(payload)))
    return payload


def fuse_attention(flow: UseDef) -> Iterator[Fusion]:
    """Attention with grouped queries, whether the model repeats its keys or leaves that to torch."""
    for operation in flow.operations:
        if not is_call(operation, ATTENTION):
            continue
        query, key, value = grouped_operands(flow, operation)
        shapes = [flow.values[each].shape for each in (query, key, value)]
        if any(len(shape) != 4 for shape in shapes):
            continue
        query_heads, key_heads, value_heads = (shape[1] for shape in shapes)
        if key_heads == value_heads < query_heads and not query_heads % key_heads:
            inputs = list(operation.inputs)
            for name, grouped in (("key", key), ("value", value)):
                inputs[operation.payload.arguments[name].position] = grouped
            yield Fusion(operation, GroupedAttention(operation.payload), inputs)


def grouped_operands(flow: UseDef, attention: Operation) -> tuple[Value, Value, Value]:
    """An attention's queries, and its keys and values as they were before their heads were repeated."""
    given = arguments(attention)
    return given["query"], _unrepeated(flow, given["key"]), _unrepeated(flow, given["value"])


def _unrepeated(flow: UseDef, heads: Value) -> Value:
    """What `heads` repeats head by head, with `repeat_interleave` or an `expand`, or else `heads`."""
    shape = flow.values[heads].shape
    if len(shape) != 4:
        return heads
    repeated = made_by(flow, heads, "repeat_interleave")
    if repeated.get("dim") in (1, -3) and type(repeated["repeats"]) is int:
        return repeated["self"]  # type: ignore[no-any-return]
    expanded = made_by(flow, heads, "reshape", "flatten").get("self")
    single = made_by(flow, expanded, "expand").get("self")
    source = made_by(flow, single, "unsqueeze").get("self")
    if expanded is None or single is None or source is None or len(flow.values[source].shape) != 4:
        return heads
    rows, groups, *rest = flow.values[source].shape
    size = shape[1] // groups
    wanted = (rows, groups, 1, *rest), (rows, groups, size, *rest), (rows, groups * size, *rest)
    is_repeat = tuple(flow.values[each].shape for each in (single, expanded, heads)) == wanted
    return source if is_repeat else heads
