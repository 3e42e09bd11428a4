"""Flattens the loss's jaxpr, opening whatever holds tags or experts, and refuses what cannot be cut."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from piper.errors import CaptureError
from piper.frontends.jax import internals
from piper.frontends.jax.capture import markers
from piper.frontends.jax.jaxpr.equations import (
    Atom,
    Equation,
    Inliner,
    Var,
    line_of,
    nested_equations,
    renumbered,
    with_first_readers,
)
from piper.frontends.jax.jaxpr.forwarding import forwarded
from piper.frontends.util.slicing import ancestors
from piper.ir.tags import Numbering


@dataclass(eq=False)
class Checkpoint:
    """One call of `jax.checkpoint` that was opened, by which its equations are closed again."""

    policy: Any


def _refuse(traced: Any, problem: str, repair: str) -> NoReturn:
    raise CaptureError(f"{problem} at {line_of(traced) or 'an unknown line'}.\n{repair}")


class Forward(Inliner):
    """Flattens a loss's jaxpr, and gives each equation the tags of the markers around it."""

    def __init__(
        self, weights: Mapping[str, Var], state: Iterable[Var] = (), wrappers: Iterable[Any] = ()
    ) -> None:
        """It also opens `wrappers`, and the scans and checkpoints whose operands follow from `state`."""
        super().__init__()
        self.entered: set[str] = set()
        self._numbering = Numbering()
        self._transposed: dict[Atom, tuple[Atom, Sequence[int]]] = {}
        self._counted: list[bool] = []
        self._floating: set[Equation] = set()
        self._origins: dict[Atom, markers.Origin] = {var: name for name, var in weights.items()}
        self._stateful: set[Atom] = set(state)
        self._wrappers = set(wrappers)

    def equation(self, traced: Any, operands: list[Atom]) -> Sequence[Atom]:
        if traced.primitive is internals.MARKER:
            self._mark(traced, operands)
            return []
        _check(traced)
        if traced.primitive.name == "transpose":
            return [self._transpose(traced, *operands)]
        if traced.primitive.name in internals.CALLS:
            return super().equation(traced, operands)
        results = zip(self._open_or_keep(traced, operands), forwarded(traced), strict=True)
        return [result if at is None else operands[at] for result, at in results]

    def _open_or_keep(self, traced: Any, operands: list[Atom]) -> Sequence[Atom]:
        name = traced.primitive.name
        nested = list(nested_equations(traced))
        for inner in nested:
            _check(inner)
        scopes = list(markers.opened_within(traced, self._origins_of(operands)))
        has_regions = scopes or any(map(internals.ragged_contraction, nested))
        wanted = has_regions or traced in self._wrappers or not self._stateful.isdisjoint(operands)
        if wanted and name == "scan":
            return self.unrolled(traced, operands)
        # A scalar may be a mean over tokens, whose count is fed from outside the checkpoint.
        has_scalar = any(not result.aval.shape for result in traced.outvars)
        if (wanted or has_scalar) and name in internals.CHECKPOINTS:
            outside = self.checkpoint
            self.checkpoint = outside or Checkpoint(traced.params.get("policy"))
            results = self.jaxpr(internals.body(traced), operands)
            self.checkpoint = outside
            return results
        if not scopes:
            return self._keep(traced, operands)
        tag = scopes[-1].params["tag"]
        if name in internals.CUSTOM_RULES and len(scopes) == 1:
            # Its rule is for the whole function, so the whole of it takes the tag.
            self._enter(tag)
            results = self._keep(traced, operands)
            self._numbering.leave()
            return results
        inside = {"while": "while_loop"}.get(name, name.removesuffix("_call"))
        _refuse(
            scopes[-1],
            f"A {inside} cannot be cut into regions, but it holds the tag {tag}",
            f"Put annotate around the whole {inside}; for layers, use scan or a Python loop.",
        )

    def _keep(self, traced: Any, operands: list[Atom]) -> list[Atom]:
        self.tags = self._numbering.tags
        results = list(super().equation(traced, operands))
        origin = markers.origin_of_results(self._origins_of(operands))
        self._origins.update(dict.fromkeys(results, origin))
        if not self._stateful.isdisjoint(operands):
            self._stateful.update(results)
        return results

    def _origins_of(self, atoms: Sequence[Atom]) -> list[markers.Origin]:
        return [self._origins.get(atom) for atom in atoms]

    def _mark(self, marker: Any, operands: list[Atom]) -> None:
        if tag := marker.params["tag"]:
            origins = self._origins_of(operands)
            self._counted.append(markers.opens(marker, origins, self._numbering.tags))
            if self._counted[-1]:
                self._enter(tag)
        elif self._counted.pop():
            self._numbering.leave()

    def _enter(self, tag: str) -> None:
        self._numbering.enter(tag)
        self.entered.add(tag)

    def _transpose(self, traced: Any, operand: Atom) -> Atom:
        """NNX moves a scanned axis to the front, and back again whether or not anything changed."""
        axes = traced.params["permutation"]
        source, before = self._transposed.get(operand, (None, ()))
        if source and [before[axis] for axis in axes] == sorted(axes):
            return source
        [result] = self._keep(traced, [operand])
        self._transposed[result] = operand, axes
        return result

    def slices(self, turn: int, stacks: Sequence[Atom]) -> list[Atom]:
        """Their equations float to the layer that reads them, and take its tags."""
        start = len(self.equations)
        slices = super().slices(turn, stacks)
        self._floating.update(self.equations[start:])
        return slices

    def finish(self, results: Sequence[Atom]) -> list[Equation]:
        """The equations that `results` need, with each tag counting only the scopes among them.

        Libraries trace some functions twice, and leave the first trace's scopes behind, empty.
        """
        live = with_first_readers(ancestors(self.equations, results), self._floating, results)
        return renumbered(live)


def _check(traced: Any) -> None:
    name = traced.primitive.name
    if "callback" in name or name == "debug_print":
        _refuse(
            traced,
            f"Workers cannot call back into this process, as the host callback {name} does",
            "Remove it. To see a value, return it in aux.",
        )
