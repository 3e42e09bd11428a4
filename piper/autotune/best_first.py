"""Branch and bound over a `Space`, with the most promising strategy first.

A strategy is looked at in three steps, each far dearer than the one before:

1. Its arrangement is estimated from the profile of a similar one.
2. The arrangement is profiled, which may take a trace. That gives bounds for all of its strategies.
3. The strategy is compiled and simulated, unless a bound has ruled it out by then.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from piper.autotune.forecast import memory, step_time
from piper.autotune.forecast.family import Family, Options
from piper.autotune.profiles import LayerProfiler, Profile
from piper.autotune.ranking import Ranking
from piper.autotune.runners_up import RunnersUp
from piper.autotune.scaling import Scaling
from piper.autotune.space import Arrangement, Space, placement_of
from piper.autotune.strategy_queue import QueuedStrategy, StrategyQueue, score
from piper.autotune.trials import Trials
from piper.util.arithmetic import even_split

_SHORTLIST = 100
"""How many arrangements are estimated in full, before the best of them is profiled."""
_TYPICAL_SCHEDULES = ("one_f_one_b", "zero_bubble_v", "dualpipe_v")
"""Those by which that is done."""
_LAST_RESORTS = 3
"""How many arrangements are tried if nothing is estimated to fit."""


class _Guess(NamedTuple):
    """What the best strategy of an arrangement looks like, before that is profiled."""

    score: float
    fullness: float
    """That of its smallest strategy."""
    arrangement: Arrangement


class BestFirst:
    """One search of a space."""

    def __init__(self, space: Space, trials: Trials) -> None:
        self._space, self._trials = space, trials
        self._profiler, self._runners_up = LayerProfiler(space, trials), RunnersUp()
        self._queue = StrategyQueue(space, trials, self._runners_up)
        self._options = cache(lambda zero: Options(zero, bool(space.layers), self._profiler.rates))
        self._guess = cache(self._new_guess)
        self._smallest: list[QueuedStrategy] = []
        """Of each arrangement, for each ZeRO level and all that can be offloaded."""
        self._fastest_too_large: QueuedStrategy | None = None
        self._has_skipped = False

    def run(self) -> bool:
        """Returns whether it ran out of things to try, and not out of time."""
        if (ranking := self._start()) is None:
            return True
        while self._trials.has_time() and self._step(ranking):
            pass
        if self._trials.best == math.inf:
            self._find_any_fit(ranking)
        self._rule_out_arrangements(ranking)
        finished = not (self._has_skipped or ranking or self._queue.best())
        if finished and self._trials.best < math.inf:
            self._add_runners_up()
        self._trials.ruled_out += self._queue.count_ruled_out()
        return finished

    def _start(self) -> Ranking | None:
        """Profiles the plainest arrangement that the model takes, and ranks all others by it."""

        def plainness(each: Arrangement) -> tuple[float, ...]:
            return each.sharding.devices, each.rows, -each.ep, each.pp

        arrangements = sorted(self._space.arrangements(), key=plainness)
        if not arrangements:
            self._trials.refused.append(("any degrees", self._space.why_empty))
            return None
        ranking = Ranking(arrangements, self._trials)
        return ranking if any(self._expand(each, ranking) for each in arrangements) else None

    def _step(self, ranking: Ranking) -> bool:
        """Profiles an arrangement or simulates a strategy. Returns False if neither is left to do."""
        trials, entry = self._trials, self._queue.best()
        self._rule_out_arrangements(ranking)
        if not (entry and self._is_due(entry)):
            guesses = self._guesses(ranking.fastest(_SHORTLIST))
            guess = min(guesses, key=lambda guess: guess.score, default=None)
            if guess and (not entry or guess.score < entry.score):
                self._expand(guess.arrangement, ranking)
                return True
        if entry is None:
            return False
        self._queue.pop()
        if trials.can_afford(trials.seconds_for(entry.nodes)):
            self._queue.simulate(entry)
        else:
            self._has_skipped = True
        return True

    def _find_any_fit(self, ranking: Ranking) -> None:
        """Tries whatever is estimated to fit, however long that takes, and then the smallest."""
        trials, guesses = self._trials, []
        while trials.best == math.inf:
            if entry := self._queue.best_that_fits():
                self._queue.simulate(entry)
                continue
            shortlist = dict([*ranking.fastest(_SHORTLIST), *ranking.smallest(_SHORTLIST)])
            guesses = self._guesses(shortlist.items())
            if not (hopeful := [guess for guess in guesses if guess.fullness <= 1]):
                break
            self._expand(min(hopeful, key=lambda guess: guess.score).arrangement, ranking)
        if trials.best == math.inf:
            for guess in sorted(guesses, key=lambda guess: guess.fullness)[:_LAST_RESORTS]:
                self._expand(guess.arrangement, ranking)
            self._try_the_smallest()

    def _try_the_smallest(self) -> None:
        """Simulates the smallest strategy of a few arrangements, as its estimate may be too high."""
        simulated: set[Arrangement] = set()
        for entry in sorted(self._smallest, key=lambda entry: entry.figures.memory):
            if self._trials.best < math.inf or len(simulated) == _LAST_RESORTS:
                return
            if entry.point.arrangement not in simulated and self._queue.simulate(entry):
                simulated.add(entry.point.arrangement)

    def _is_due(self, entry: QueuedStrategy) -> bool:
        """Whether to simulate a likely gain now, though an arrangement may look better still.

        Profiles get the first third of the time, and then half of it.
        """
        trials = self._trials
        is_early = trials.has_time(2 * trials.elapsed)
        has_share = trials.simulating < trials.elapsed / 2
        return has_share and not is_early and self._queue.is_likely_gain(entry)

    # Arrangements

    def _guesses(self, shortlist: Iterable[tuple[Arrangement, Profile]]) -> list[_Guess]:
        """For those of some arrangements that there is time to profile."""
        trials, guesses = self._trials, []
        for arrangement, nearest in shortlist:
            if trials.can_afford(effort := self._profiler.seconds_for(arrangement)):
                guess = self._guess(arrangement, nearest)
                surcharge = math.log(trials.reluctance(effort))
                guesses.append(guess._replace(score=guess.score + surcharge))
        return guesses

    def _new_guess(self, arrangement: Arrangement, nearest: Profile) -> _Guess:
        profile = Scaling(nearest, arrangement).profile()
        effort = self._trials.seconds_for(profile.nodes * arrangement.microbatches)
        names = [name for name in self._space.schedules(arrangement) if name in _TYPICAL_SCHEDULES]
        scores, least_fullness = [], []
        for family in self._families(profile, names, even=False):
            fullness = self._trials.fullness(memory.estimate(family), memory.host_estimate(family))
            scores.append(score(self._trials, step_time.estimate(family), fullness, effort).min())
            least_fullness.append(fullness.min())
        return _Guess(min(scores), min(least_fullness), arrangement)

    def _families(
        self, profile: Profile, schedules: Sequence[str], even: bool = True
    ) -> Iterator[Family]:
        """With balanced stages, and if `even` also with equal numbers of layers."""
        arrangement, layers = profile.arrangement, len(profile.whole.layers)
        options = self._options(arrangement.dp > 1 and not profile.refuses_zero)
        for schedule in schedules:
            ranks = placement_of(schedule).stage_ranks(arrangement.pp)
            choices = [tuple(even_split(layers, len(ranks)))] if even else []
            for sizes in dict.fromkeys([*choices, profile.balanced(ranks)]):
                yield Family(profile, schedule, sizes, options)

    def _rule_out_arrangements(self, ranking: Ranking) -> None:
        for seconds, arrangement in ranking.remove_slower(self._trials.to_beat):
            options = self._options(arrangement.dp > 1)
            self._trials.ruled_out += len(self._space.schedules(arrangement)) * len(options.rows)
            self._runners_up.note_slower(seconds, arrangement)

    def _expand(self, arrangement: Arrangement, ranking: Ranking) -> bool:
        """Profiles an arrangement, and queues its strategies that may fit. False if it is refused."""
        ranking.remove(arrangement)
        if not (profile := self._profiler.profile(arrangement)):
            if arrangement.sharding in self._profiler.refused_shardings:
                ranking.remove_sharding(arrangement.sharding)
            return False
        ranking.learn(profile)
        smallest: dict[object, QueuedStrategy] = {}
        for entry in self._entries(profile):
            figures, fastest = entry.figures, self._fastest_too_large
            kind = entry.point.zero, *entry.point.savings.offloaded
            if figures.host_memory <= self._trials.host_limit:
                if kind not in smallest or figures.memory <= smallest[kind].figures.memory:
                    smallest[kind] = entry
            if self._trials.fullness(figures.memory_bound, figures.host_memory_bound) <= 1:
                self._queue.push(entry)
                continue
            self._trials.ruled_out += 1
            if not fastest or figures.time < fastest.figures.time:
                self._fastest_too_large = entry
        self._smallest += smallest.values()
        return True

    def _entries(self, profile: Profile) -> Iterator[QueuedStrategy]:
        families = self._families(profile, self._space.schedules(profile.arrangement))
        nodes = profile.nodes * (profile.arrangement.microbatches + 1)
        return self._queue.entries_of(families, nodes)

    # Runners-up

    def _add_runners_up(self) -> None:
        """Simulates the fastest strategy that is too large, and the best of some other degrees."""
        if self._fastest_too_large:
            self._simulate_for_show(self._fastest_too_large)
        for arrangement in self._runners_up.missing():
            if self._trials.has_time(self._profiler.seconds_for(arrangement)):
                self._runners_up.note_shown(arrangement)
                if profile := self._profiler.profile(arrangement):
                    self._simulate_for_show(min(self._entries(profile), key=self._queue.score_of))

    def _simulate_for_show(self, entry: QueuedStrategy) -> None:
        """Simulates a strategy that has been ruled out, if there is time."""
        trials = self._trials
        if not self._queue.has_tried(entry) and trials.has_time(trials.seconds_for(entry.nodes)):
            trials.ruled_out -= 1
            self._queue.simulate(entry)
