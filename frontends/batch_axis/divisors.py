"""What the means in a result divide by, which is what a microbatch counts for in them.

Among microbatches of one length, that goes by their rows. Ready-made ones may differ in length, and a
mean over tokens then weighs each by its tokens.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from piper.frontends.batch_axis.steps import Map, Reshape, RowProgram, Step

Site = tuple[str, str, int]
"""Names a step in traces of any shape: by its name, its line, and how many like it follow on that line."""


def sites_of(program: RowProgram) -> dict[Step, Site]:
    later: Counter[tuple[str, str]] = Counter()
    sites = {}
    for step in reversed(program.steps):
        sites[step] = step.name, step.source, later[step.name, step.source]
        later[step.name, step.source] += 1
    return sites


class Averaging(NamedTuple):
    """The steps that give values which are pooled over the rows, as one pair of traces has shown."""

    pooled: frozenset[Site] = frozenset()
    by_length: frozenset[Site] = frozenset()
    """Of those, the means over rows, and those that apply the batch's length."""
    counted: frozenset[Site] = frozenset()
    """Those that apply a count of the whole batch, which is right whatever a microbatch counts for."""


class LossTerm(NamedTuple):
    """One sum or mean over a microbatch, of those that a scalar result adds up."""

    reduction: Step
    is_mean: bool
    divisor: float
    counts: tuple[tuple[int, float], ...]
    """The values of the batch that it is divided by as well, each to some power."""


class NoTerms(Exception):
    """A result is not made of sums and means, because of this step."""

    def __init__(self, step: Step) -> None:
        self.step = step


class _Path(NamedTuple):
    """A value that the walk back from a result has reached, and what it has met on the way."""

    value: int
    divisor: float = 1.0
    is_mean: bool = False
    is_term: bool = False
    """Whether the loss is linear in it, with no fed count between them."""
    reduction: str = ""
    """The line and the name of the step that pools it over the rows, if it is the input of one."""


class Divisors:
    """Walks back from the results of one microbatch's trace to their reductions."""

    def __init__(self, program: RowProgram) -> None:
        self._program, self._sites = program, sites_of(program)
        self._makers = {value: step for step in program.steps for value in step.outputs}

    def over_rows(self, value: int, averaging: Averaging, rows: int, is_loss: bool) -> list[float]:
        """The divisor of each mean behind `value`. A loss's term that shows none goes by the `rows`."""
        divisors: dict[tuple[str, float], None] = {}
        pending, seen = [_Path(value, is_term=is_loss)], set()
        while pending:
            if (path := pending.pop()) in seen:
                continue
            seen.add(path)
            step = self._makers.get(path.value)
            if step is None or self._sites[step] not in averaging.pooled:
                if path.reduction and (path.is_mean or path.is_term):
                    divisors[path.reduction, path.divisor if path.is_mean else float(rows)] = None
                continue
            site, (factor, linear) = self._sites[step], self._factor(step)
            if site in averaging.by_length and factor is None:
                factor = rows
            pools = not any(map(self._is_in(averaging.pooled), step.inputs))
            onward = path._replace(
                divisor=path.divisor * (factor or 1),
                is_mean=path.is_mean or site in averaging.by_length,
                is_term=path.is_term and site not in averaging.counted,
                reduction=step.source + step.name if pools else "",
            )
            for position, operand in enumerate(step.inputs):
                is_linear = position in linear or (pools and isinstance(step.rule, Map))
                pending.append(onward._replace(value=operand) if is_linear else _Path(operand))
        return [divisor for _, divisor in divisors]

    def _is_in(self, sites: Collection[Site]) -> Callable[[int], bool]:
        return lambda value: value in self._makers and self._sites[self._makers[value]] in sites

    def _factor(self, step: Step) -> tuple[float | None, Collection[int]]:
        """The number that a step divides by, if there is one, and the inputs in which it is linear."""
        rule = step.rule
        if not isinstance(rule, Map):
            return None, range(len(step.inputs))
        factor = float(math.prod(self._reduced(step, rule))) if rule.reduces == "mean" else None
        for number, power in zip(map(self._number, step.inputs), rule.powers, strict=False):
            if number:
                factor = (factor or 1) * abs(number) ** -power
        return factor, rule.added or [at for at, power in enumerate(rule.powers) if power == 1]

    def _reduced(self, step: Step, rule: Map) -> list[int]:
        """The sizes of the axes that a step reduces."""
        sizes: dict[Any, int] = {}
        for labels, value in zip(rule.inputs, step.inputs, strict=True):
            for label, size in zip(labels, self._program.shapes[value], strict=True):
                if label is not None and label not in rule.outputs[0]:
                    sizes[label] = max(size, sizes.get(label, 0))
        return list(sizes.values())

    def _number(self, value: int) -> float | None:
        """The one number in all elements of a value, if it is written into the trace."""
        if (literal := self._program.literals.get(value)) is not None:
            return float(literal.item()) if literal.size == 1 and np.isrealobj(literal) else None
        step = self._makers.get(value)
        if step is None or not isinstance(step.rule, Map | Reshape) or not step.inputs:
            return None
        rule = step.rule
        is_copy = isinstance(rule, Reshape) or rule.passes_on
        if isinstance(rule, Map) and rule.on_integers and not rule.powers:
            numbers = list(map(self._number, step.inputs))
            return None if None in numbers else float(rule.on_integers(*numbers))
        if isinstance(rule, Map) and rule.powers and not self._reduced(step, rule):
            pairs = [(self._number(v), p) for v, p in zip(step.inputs, rule.powers, strict=True)]
            factors = [abs(number) ** power for number, power in pairs if number]
            return math.prod(factors) if len(factors) == len(pairs) else None
        return self._number(step.inputs[0]) if is_copy and len(step.inputs) == 1 else None

    def terms(self, value: int, own: Collection[int], lengths: Collection[int]) -> list[LossTerm]:
        """The terms of a scalar, with nothing known of rows: each ends at the last reduction before it.

        `own` are the values that differ among microbatches. A sum is a mean if it is divided by one of
        those that the host can compute, by its number of elements, or by one of `lengths`.
        """
        return list(self._terms(value, own, lengths, [], ()))

    def _terms(
        self,
        value: int,
        own: Collection[int],
        lengths: Collection[int],
        divisors: list[float],
        counts: tuple[tuple[int, float], ...],
    ) -> Iterator[LossTerm]:
        step = self._makers.get(value)
        if step is None or value not in own:
            return
        rule, early = step.rule, self._program.tape.meta.known_early
        if not isinstance(rule, Map | Reshape):
            raise NoTerms(step)
        factor, linear = self._factor(step)
        divisors = [*divisors, factor] if factor else divisors
        if isinstance(rule, Map) and (sizes := self._reduced(step, rule)):
            if rule.reduces not in ("sum", "mean"):
                raise NoTerms(step)
            choices = itertools.product(*((1, size) for size in sizes))
            numbers = {*lengths, *(size for size in map(math.prod, choices) if size > 1)}
            is_mean = bool(counts) or any(
                math.isclose(each, number, rel_tol=1e-6) for each in divisors for number in numbers
            )
            is_mean = (
                is_mean or rule.reduces == "mean" or (math.prod(sizes) == 1 and bool(divisors))
            )
            yield LossTerm(step, is_mean, math.prod(divisors), counts)
            return
        varying = [at for at, operand in enumerate(step.inputs) if operand in own]
        powers = rule.powers if isinstance(rule, Map) else ()
        followed = [at for at in varying if at in linear]
        others = [at for at in varying if at not in linear]
        if not followed or (powers and len(followed) > 1):
            raise NoTerms(step)
        if any(step.inputs[at] not in early for at in others):
            raise NoTerms(step)
        counts += tuple((step.inputs[at], -powers[at]) for at in others if powers)
        for at in followed:
            yield from self._terms(step.inputs[at], own, lengths, divisors, counts)

    def sums_behind(self, count: int) -> list[int]:
        """The reductions from which a scalar follows, as `mask.sum().clip(1)` does from the sum."""
        step = self._makers.get(count)
        if step is None:
            return []
        if isinstance(step.rule, Map) and self._reduced(step, step.rule):
            return [count] if count >= 0 else []
        return [value for operand in step.inputs for value in self.sums_behind(operand)]
