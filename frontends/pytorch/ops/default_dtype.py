"""torch's default dtype, which a kernel takes from capture and not from the process that runs it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import fx

from piper.frontends.util import torch_internals


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Sets torch's default dtype inside the block."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def spell_out_dtypes(graph: fx.Graph) -> None:
    """Names the type of each result that was traced under another default than the present one.

    Only an operator with no floating operand looks at the default: `ones`, or `/` on integers.
    """
    for node in graph.nodes:
        op, made = node.target, node.meta.get("val")
        if not isinstance(op, torch_internals.OpOverload) or not _is_inexact(made):
            continue
        operands = node.all_input_nodes
        if made.dtype.to_real() == torch.get_default_dtype():
            continue
        if any(_is_inexact(operand.meta.get("val")) for operand in operands):
            continue
        arguments = torch_internals.arguments(op, node.args, node.kwargs)
        if "dtype" in arguments:
            if arguments["dtype"] is None:
                node.update_kwarg("dtype", made.dtype)
        elif not torch_internals.is_foreign(op):
            for operand in operands:
                _cast(node, operand, made.dtype)


def _is_inexact(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _cast(reader: fx.Node, operand: fx.Node, dtype: torch.dtype) -> None:
    with reader.graph.inserting_before(reader):
        cast = reader.graph.call_function(torch_internals.TO_COPY, (operand,), {"dtype": dtype})
    cast.meta["val"] = operand.meta["val"].to(dtype)
    reader.replace_input_with(operand, cast)
