"""Warns of the weights that hold several layers and could not be divided among their stages."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from piper.ir.mesh import Mesh
from piper.ir.regions import Weight
from piper.util import printing


def stack_warnings(
    weights: Mapping[str, Weight], homes: Mapping[str, tuple[Mesh, ...]]
) -> Iterator[str]:
    """A warning for each reason why stacks stay whole. `homes` has the meshes that hold each weight."""
    stages = len({mesh for meshes in homes.values() for mesh in meshes})
    by_cause = defaultdict(list)
    for name, weight in weights.items():
        cause = weight.undivided
        if cause and (stages if cause.is_on_one_stage else len(homes[name])) > 1:
            by_cause[cause].append(name)
    for cause, names in by_cause.items():
        holder = "One stage holds" if cause.is_on_one_stage else "Several stages each hold"
        yield (
            f"{holder} all layers of {printing.some(names, 8)}, with their gradients and optimizer "
            f"state, as {cause.reason}. To divide them, let each layer read only its own index of them."
        )
