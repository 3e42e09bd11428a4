"""One step, with what is known of its inputs, as the rules see it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from piper.frontends.batch_axis.kinds import (
    Cause,
    Columns,
    Filling,
    Fragment,
    Index,
    Kind,
    Mixed,
    Objection,
    Pooled,
    Trail,
)
from piper.frontends.batch_axis.steps import Shape, Step


@dataclass
class Visit:
    """One step with the facts of its inputs, and the objections that a rule notes on it."""

    step: Step
    rows: int
    """The size of the whole batch."""
    kinds: list[Kind]
    trails: list[Trail]
    forms: list[Hashable]
    """As in `Fact`."""
    shapes: Sequence[Shape]
    output_shapes: Sequence[Shape]
    updates_state: bool
    objections: list[Objection] = field(default_factory=list)

    def objection(
        self, cause: Cause, text: str, step: Step | None = None, layers: int = 0
    ) -> Objection:
        """Makes an objection. `text` has {} for the step's name and line."""
        step = step or self.step
        spoils = Trail.of(self.trails).uses
        return Objection(cause, step, text.format(step.name + step.at), spoils, layers)

    def note(self, cause: Cause, text: str, step: Step | None = None) -> None:
        self.objections.append(self.objection(cause, text, step))

    def give_up(self, cause: Cause, text: str, step: Step | None = None) -> list[Kind]:
        """The outputs' kinds, where this objection leaves nothing known of them."""
        self.note(cause, text, step)
        return self.all(Mixed())

    def mixes(self, verb: str, step: Step | None = None) -> list[Kind]:
        return self.give_up(Cause.MIXES, f"{verb} the batch's rows, with {{}}", step)

    def uses_length(self) -> list[Kind]:
        return self.give_up(Cause.LENGTH, "uses the batch's length as a value, in {}")

    def uses_positions(self, step: Step | None = None) -> list[Kind]:
        return self.give_up(Cause.LENGTH, "uses the positions of rows as values, from {}", step)

    def all(self, kind: Kind) -> list[Kind]:
        return [kind] * len(self.output_shapes)

    def as_value(self, kind: Kind) -> Kind:
        """`kind`, where it is not used to index."""
        match kind:
            case Index(blocks=None):
                self.uses_positions(kind.origin)
            case Index():
                self.mixes("sorts", kind.origin)
            case Filling():
                self.mixes("slices", kind.origin)
            case Columns(columns):
                for column in columns:
                    self.as_value(column)
            case _:
                return kind
        return Mixed()

    def absorb(self) -> None:
        """Notes what is wrong with the other inputs, where one is mixed already."""
        for kind in self.kinds:
            if isinstance(kind, Pooled):
                self.objections += kind.bends
            elif isinstance(kind, Fragment):
                self.mixes("slices", kind.origin)
