"""Makes a kernel of fewer operators, which move fewer bytes. Only rounding changes.

No rule asks more of a value than whether it has a second user, and that is the same in a fused
backward pass as in its two halves. So on CPUs schedules still agree bit for bit.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from piper.frontends.util import torch_internals

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_VIEWS = (*_RESHAPES, aten.t.default, aten.transpose.int, aten.slice.Tensor, aten.expand.default)
_IN_PLACE = {
    aten.add.Tensor: aten.add_.Tensor,
    aten.add.Scalar: aten.add_.Scalar,
    aten.sub.Tensor: aten.sub_.Tensor,
    aten.mul.Tensor: aten.mul_.Tensor,
    aten.mul.Scalar: aten.mul_.Scalar,
    aten.div.Tensor: aten.div_.Tensor,
    aten.div.Scalar: aten.div_.Scalar,
    aten.addcmul.default: aten.addcmul_.default,
    aten.addmm.default: aten.addmm_.default,
    aten.scatter.src: aten.scatter_.src,
}
_FRESH = {
    *_IN_PLACE,
    *(aten.mm.default, aten.bmm.default, aten.cat.default, aten.clone.default),
    *(aten.sum.dim_IntList, aten.mean.dim, aten.pow.Tensor_Scalar, aten.rsqrt.default),
    *(aten.silu.default, aten.silu_backward.default, aten.gelu.default, aten.gelu_backward.default),
    aten._softmax.default,
}
"""Their results have memory of their own. Any other operator's might be that of an operand."""


def tidy(graph: fx.Graph) -> None:
    """Rewrites a kernel in place. Every node that makes a tensor must have its fake in `meta`."""
    for rule in (_shorter_view, _merged_sum, _shorter_view):
        _rewrite(graph, rule)
    _rewrite(graph, _joined_in_place)
    _reuse_memory(graph)


def _rewrite(graph: fx.Graph, rule: Callable[[fx.Node], fx.Node | None]) -> None:
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            other = rule(node)
            if other and _form(other) == _form(node):
                node.replace_all_uses_with(other)
    for node in reversed(list(graph.nodes)):
        if isinstance(node.target, torch_internals.OpOverload) and not node.users:
            if not torch_internals.written(node.target):
                graph.erase_node(node)


def _form(node: fx.Node) -> object:
    """A node's type, device, shape and strides, which later operators were traced for.

    The stride of an axis of one element means nothing.
    """
    fake = node.meta.get("val")
    if not isinstance(fake, torch.Tensor):
        return node
    axes = zip(fake.shape, fake.stride(), strict=True)
    return fake.dtype, fake.device, [(size, step if size > 1 else 0) for size, step in axes]


def _call(graph: fx.Graph, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    node = graph.call_function(op, args, kwargs)
    node.meta["val"] = op(*fx.node.map_arg(args, lambda each: each.meta["val"]), **kwargs)
    return node


def _shorter_view(node: fx.Node) -> fx.Node | None:
    """What a view undoes or leaves as it is, or the same view if it was taken before."""
    if node.target not in _VIEWS or "val" not in node.meta:
        return None
    source = node.all_input_nodes[0]
    if node.target is aten.t.default and source.target is aten.t.default:
        return source.all_input_nodes[0]
    if node.target in _RESHAPES and source.target in _RESHAPES:
        source = source.all_input_nodes[0]
        node.update_arg(0, source)
    if _form(source) == _form(node):
        return source
    same = (u for u in source.users if u < node and (u.target, u.args) == (node.target, node.args))
    return next((each for each in same if each.users and each.kwargs == node.kwargs), None)


def _merged_sum(node: fx.Node) -> fx.Node | None:
    """A sum and the product that it adds, as one operator."""
    if node.target not in (aten.add.Tensor, aten.sub.Tensor) or node.kwargs:
        return None
    if not node.meta["val"].is_floating_point() or not _alike(node):
        return None
    first, second = _operands(node)
    adds = node.target is aten.add.Tensor
    orders = [(first, second), (second, first)] if adds else [(first, second)]
    for total, term in orders:
        if len(term.users) > 1 or term is total:
            continue
        if term.target is aten.mul.Tensor and _alike(term):
            (x, a), (y, b) = map(_unscaled, _operands(term))
            value = a * b if adds else -a * b
            return _call(node.graph, aten.addcmul.default, total, x, y, value=value)
        product = term.all_input_nodes[0] if term.target in _RESHAPES else term
        alone = len(product.users) == len(total.users) == 1
        if adds and alone and product.target is aten.mm.default and _form(total) == _form(term):
            flat = _call(node.graph, aten.view.default, total, list(product.meta["val"].shape))
            summed = _call(node.graph, aten.addmm.default, flat, *product.args)
            return _call(node.graph, aten.view.default, summed, list(term.meta["val"].shape))
    return None


def _joined_in_place(node: fx.Node) -> fx.Node | None:
    """Sums that are only joined, each written straight to its place. A GPU casts as it writes."""
    if node.target is not aten.cat.default or not node.meta["val"].is_cuda:
        return None
    given = torch_internals.arguments(node.target, node.args, node.kwargs)
    pieces, axis, fake = given["tensors"], given["dim"], node.meta["val"]
    sums = [piece.args[0] if piece.target is torch_internals.TO_COPY else piece for piece in pieces]
    if any(each.target is not aten.addcmul.default for each in sums):
        return None
    if any(len(each.users) > 1 for each in (*pieces, *sums)) or not fake.is_floating_point():
        return None
    if any(piece.meta["val"].dtype != fake.dtype for piece in pieces):
        return None
    layout = list(fake.shape), list(fake.stride())
    joined = _call(
        node.graph, aten.new_empty_strided.default, sums[0].args[0], *layout, dtype=fake.dtype
    )
    start = 0
    for each in sums:
        end = start + each.meta["val"].shape[axis]
        place = _call(node.graph, aten.slice.Tensor, joined, axis, start, end)
        node.graph.call_function(aten.addcmul.out, each.args, {**each.kwargs, "out": place})
        start = end
    return joined


def _operands(node: fx.Node) -> list[fx.Node]:
    return [each for each in node.args if isinstance(each, fx.Node)]


def _alike(node: fx.Node) -> bool:
    """Whether it takes two tensors of its own type, on its own device."""
    kinds = [(n.meta["val"].dtype, n.meta["val"].device) for n in (node, *_operands(node))]
    return len(kinds) == 3 and len(set(kinds)) == 1


def _unscaled(node: fx.Node) -> tuple[fx.Node, float]:
    """`node` as another one times a number. One far from 1 stays, as it may guard against overflow."""
    source = node.args[0] if node.args else None
    if len(node.users) > 1 or not isinstance(source, fx.Node):
        return node, 1.0
    number = node.args[-1]
    if node.target is aten.neg.default:
        factor = -1.0
    elif node.target is aten.expand.default:
        factor = 1.0
    elif (
        node.target is operator.getitem
        or not isinstance(number, int | float)
        or source.meta["val"].dtype != node.meta["val"].dtype
    ):
        return node, 1.0
    elif node.target is aten.pow.Tensor_Scalar and number == 1:
        factor = 1.0
    elif node.target in (aten.mul.Scalar, aten.div.Scalar) and 2**-16 <= abs(number) <= 2**16:
        factor = number if node.target is aten.mul.Scalar else 1 / number
    else:
        return node, 1.0
    inner, more = _unscaled(source)
    return inner, factor * more


def _reuse_memory(graph: fx.Graph) -> None:
    """Writes a result over an operand that the kernel made, if nothing reads that afterwards."""
    memory: dict[fx.Node, set[fx.Node]] = {}
    last_reader: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        read = {owner for each in node.all_input_nodes for owner in memory[each]}
        last_reader |= dict.fromkeys(read, node)
        memory[node] = read if node.target in _VIEWS else {node}
        memory[node] |= set() if node.target in _FRESH else read
    spent = {owner for owner in last_reader if owner.target in _FRESH}

    def is_spare(node: fx.Node, operand: Any, others: list[Any]) -> bool:
        if not isinstance(operand, fx.Node) or _form(operand) != _form(node):
            return False
        owner, *more = memory[operand]
        return (
            not more
            and owner in spent
            and last_reader[owner] is node
            and owner.meta["val"].numel() == node.meta["val"].numel()
            and not any(owner in memory[each] for each in others if isinstance(each, fx.Node))
        )

    for node in graph.nodes:
        if node.target in _IN_PLACE:
            commutes = node.target in (aten.add.Tensor, aten.mul.Tensor) and not node.kwargs
            orders = [node.args, node.args[::-1]] if commutes else [node.args]
            for operand, *others in orders:
                if is_spare(node, operand, others):
                    node.target, node.args = _IN_PLACE[node.target], (operand, *others)
                    break
