"""Finds the nodes of a CPU's trace that a GPU runs as one kernel of `rms_norm`, for predictions."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import fx

aten = torch.ops.aten


class Fused(NamedTuple):
    """A node that a GPU runs within a larger kernel. Only that kernel's last node has a cost."""

    source: fx.Node
    """The kernel's input, which it keeps in place of what its nodes would."""
    sweeps: int = 0
    """How many arrays of the input's size the kernel moves."""


def fused_norms(nodes: Iterable[fx.Node]) -> dict[fx.Node, Fused]:
    """The nodes into which a CPU takes `rms_norm` apart. On CUDA it is one kernel each way.

    A norm that the model spells out itself adds its epsilon as a tensor, and is not fused there.
    """
    fused: dict[fx.Node, Fused] = {}
    for root in (node for node in nodes if node.target is aten.rsqrt.default):
        forward = [root]
        for target in (aten.add.Scalar, aten.mean.dim, aten.pow.Tensor_Scalar):
            forward += [each for each in forward[-1].all_input_nodes[:1] if each.target is target]
        scaled = next(iter(root.users))
        if len(forward) < 4 or scaled.target is not aten.mul.Tensor:
            continue
        source = forward[-1].all_input_nodes[0]
        weighted = next((u for u in scaled.users if _is_weighting(u, scaled)), scaled)
        result, widened = weighted, _is_cast(source) and _is_cast(next(iter(weighted.users)))
        if widened:
            forward.append(source)
            source, result = source.all_input_nodes[0], next(iter(weighted.users))
        backward = _norm_backward(root, scaled, weighted is not scaled, widened)
        fused |= dict.fromkeys([*forward[1:], scaled, weighted, *backward], Fused(source))
        fused |= {result: Fused(source, 2)} | dict.fromkeys(backward[-1:], Fused(source, 3))
    return fused


def _is_cast(node: fx.Node) -> bool:
    return node.target is aten._to_copy.default


def _is_weighting(node: fx.Node, scaled: fx.Node) -> bool:
    given = [each.op for each in node.all_input_nodes if each is not scaled]
    return node.target is aten.mul.Tensor and node.args[0] is scaled and given == ["placeholder"]


def _norm_backward(root: fx.Node, scaled: fx.Node, weighted: bool, widened: bool) -> list[fx.Node]:
    """The nodes of a norm's backward pass. The last makes the input's gradient.

    That gradient has a direct term, and one through `root`.
    """
    _, *later = root.users
    direct = next((node for node in later if node.target is aten.mul.Tensor), None)
    through = [node for node in later if node.target is aten.pow.Tensor_Scalar][:1]
    if not direct or not through:
        return []
    user = next(iter(through[-1].users))
    while user.target not in (aten.add.Tensor, "output"):
        through.append(user)
        user = next(iter(user.users))
    if widened:
        through += [user, *filter(_is_cast, user.users)]
    gradient, nodes = direct.all_input_nodes[0], {direct}
    for _ in range([weighted, widened].count(True)):  # each adds a node before the direct term
        nodes.add(gradient)
        gradient = next(iter(gradient.all_input_nodes), gradient)
    nodes.discard(gradient)
    # Whatever else the last node needs of the backward pass, short of the gradient that comes in.
    pending = list(through)
    while pending:
        node = pending.pop()
        if node > gradient and node > scaled and node not in nodes:
            nodes.add(node)
            pending += node.all_input_nodes
    for_weight = list(scaled.users)[1:] if weighted else []
    return [*(nodes - {through[-1]}), *for_weight, through[-1]]
