"""Learns a key's timeout from the gaps between its heartbeats. All times are nanoseconds.

The timeout is the greater of two answers, one for the key's usual gaps and one for its rare ones.

The *allowance* comes from two running means. Each gap weighs as much as it is long, so the means
say how long the gap is that a random moment falls in, and a duplicate hardly moves them. The slow
mean remembers that a key sometimes misses reports. The quick one rises as soon as the period grows,
and soon falls again. Gaps are cut short before they count, so an outage leaves no lasting mark.

The *floor* is a little above a long gap that has recurred, such as each night's or each weekend's.
It stands for as long as that gap keeps its rhythm. So two outages that happen to come an hour apart
are forgotten much sooner than two weekends are.
"""

from dataclasses import dataclass
from math import ceil

from .._core.durations import SECOND_NS

_DAY_NS = 86_400.0 * SECOND_NS

# The allowance.
_GAPS_NEEDED = 4
_SLOW_MEMORY = 24.0  # in gaps of the usual length
_SLOW_MARGIN = 3.15  # a regular key may miss two reports
_QUICK_MARGIN = 1.4  # enough for the next gap to be as long as the last
_QUICK_CUT = 4.0  # in allowances; the slow mean's cut is at one
_DOUBT = 5.0  # a history of this many usual gaps doubles the allowance

# The floor.
_LONG = 0.9  # a gap is long from this share of the allowance
_ALIKE = 0.8  # a gap is like a longer one from this share of it
_FLOOR_MARGIN = 1.1
_FLOOR_LIFE = 2.5  # in intervals between the long gaps, so one of them may be left out
_LONGEST_MEMORY_NS = 15 * _DAY_NS


@dataclass(slots=True)
class Gaps:
    """What one key's gaps have taught. The order of the fields is part of the stored format.

    Once there is a timeout, it shrinks by no more than the gap. A heartbeat thus never brings the
    deadline nearer, and the timer that is already set is early enough.
    """

    count: int = 0  # it stops at `_GAPS_NEEDED`
    total: float = 0.0  # of the gaps, as they were cut for the slow mean
    quick: float = 0.0
    slow: float = 0.0
    floor: float = 0.0
    learnt: int = 0  # the timeout, or zero until enough has been heard
    allowance: float = 0.0  # zero until there have been enough gaps
    age: float = 0.0  # the sum of the whole gaps, which is the clock for the fields below
    peak: float = 0.0  # the longest of the long gaps, or a later one that is like it
    peak_at: float = 0.0
    floor_life: float = 0.0  # how long the floor stands after each recurrence
    floor_until: float = 0.0

    def learn(self, gap: int, limit: int) -> None:
        """Take a gap. No timeout is above `limit`, and a gap that reached it teaches nothing."""
        if gap <= 0 or gap >= limit:
            return
        # Every heartbeat comes here. Arithmetic on floats alone is the interpreter's quickest, and
        # a call of `min` or `max` would cost as much as several of these lines.
        span = for_quick = gap + 0.0
        quick, slow = self.quick, self.slow
        allowance = self.allowance or self.learnt  # format 2 stored only the timeout
        age = self.age = self.age + span
        if self.floor and age > self.floor_until:
            self.floor = self.floor_life = 0.0
        if span > allowance * _LONG > 0.0:
            self._note_long_gap(span)
            span, for_quick = min(span, allowance), min(span, allowance * _QUICK_CUT)

        total = self.total = self.total + span
        weight = slow * _SLOW_MEMORY + span
        quick = self.quick = quick + (for_quick - quick) * for_quick / (quick + for_quick)
        slow = self.slow = slow + (span - slow) * span / (weight if weight < total else total)
        if self.count < _GAPS_NEEDED:
            self.count += 1
            if self.count < _GAPS_NEEDED:
                return
        # A short history has yet to show the key's bad moments, so it gets a wider margin.
        by_quick, by_slow = quick * _QUICK_MARGIN, slow * _SLOW_MARGIN
        allowance = (by_quick if by_quick > by_slow else by_slow) * (1.0 + _DOUBT * slow / total)
        self.allowance, floor = allowance, self.floor

        if self.learnt or total * 10.0 >= limit:
            learnt, left = ceil(allowance if allowance > floor else floor), self.learnt - gap
            self.learnt = limit if learnt > limit else learnt if learnt > left else left

    def _note_long_gap(self, span: float) -> None:
        """As much of a gap has recurred as the peak matches, so a lone outage sets no floor."""
        interval = self.age - self.peak_at
        if interval > _LONGEST_MEMORY_NS:
            self.peak = 0.0
        floor = min(span, self.peak) * _FLOOR_MARGIN
        if floor > self.floor * _ALIKE:
            if span > self.slow * _SLOW_MARGIN * _QUICK_CUT:
                # The quick mean couldn't follow this far, so a night of such gaps has cost two
                # alarms already. The floor has to last until the next night.
                interval = max(interval, _DAY_NS)
            self.floor = max(self.floor, floor)
            self.floor_life = max(self.floor_life, min(interval * _FLOOR_LIFE, _LONGEST_MEMORY_NS))
            self.floor_until = self.age + self.floor_life
        if span > self.peak * _ALIKE:
            self.peak, self.peak_at = span, self.age
