"""Codecs: values are encoded to leave a device, and decoded where they arrive."""

from typing import Any

import piper
from piper import Array, Codec, Graph, Selectable, directive, where
from piper.errors import SelectionError, StrategyError


@directive
def wrap(graph: Graph, sel: Selectable, codec: Codec) -> Graph:
    """Encodes the values of the selected transfers before they are sent, and decodes them on arrival.

    The backward pass treats a codec as the identity. A second codec on the same transfer goes inside
    the first. For collectives, use `piper.implement`.

        before:  F.r0 -> send -> F.r1
        wrap(where(PASS="F"), codec)
        after:   F.r0 -> encode, send, decode -> F.r1

    Args:
        sel: The transfers. A transfer has the tags of the work that produces its value.
        codec: Any object with the methods of `Codec`.

    Example:
        >>> import torch, piper
        >>> class Bfloat16:
        ...     def describe(self, array):
        ...         return piper.Array(array.shape, "bfloat16", 2)
        ...     def encode(self, value):
        ...         return value.bfloat16()
        ...     def decode(self, wire, array):
        ...         return wire
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
        >>> graph = piper.capture(
        ...     lambda model, x: model(x).mean(), model, torch.ones(4, 8),
        ...     optimizer=torch.optim.SGD(model.parameters()), tags={"PP": "*"},
        ... )
        >>> strategy = piper.chain(piper.recipe(pp=2), piper.wrap(piper.where(PASS="F"), Bfloat16()))
        >>> [(node.name, node.nbytes) for node in strategy(graph).select(piper.where(KIND="transfer"))]
        [('send F 0', 64), ('send B 0', 128)]
    """
    if isinstance(codec, type) or not isinstance(codec, Codec):
        raise StrategyError(
            f"A codec is an object with the methods describe, encode and decode, not {codec!r}."
        )
    kinds = set(graph.values("KIND", sel))
    if "compute" not in kinds and kinds - {"transfer"}:
        raise SelectionError(
            f"{sel!r} matches nodes of KIND {min(kinds - {'transfer'})}, but a codec is for transfers "
            "only.\nSelect those, or give a collective a rule with implement."
        )
    if "transfer" not in kinds:
        raise SelectionError(
            f"{sel!r} matches no transfer.\n"
            "Place the work on several lists of devices first, and select what leaves one."
        )

    def codec_rule(x: Any, comm: Any) -> Any:
        dtype = x.dtype
        array = Array(tuple(x.shape), str(dtype).removeprefix("torch."), x.itemsize)

        def decode(wire: Any) -> Any:
            return piper.frontends.as_tensor(codec.decode(wire, array)).to(dtype)

        wire = comm.untraced(codec.encode, x, codec.describe(array))
        return comm.untraced(decode, comm.send(wire), array)

    codec_rule.__name__ = type(codec).__name__
    return graph.implement(where(KIND="transfer") & sel, codec_rule)
