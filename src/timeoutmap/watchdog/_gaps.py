"""Learning how long to wait for a key, from the gaps between its heartbeats."""

from dataclasses import dataclass

_GAPS_NEEDED = 4
_SLOW_MEMORY = 15  # in gaps of the usual length
_MARGIN = 3


@dataclass(slots=True)
class Gaps:
    """Two running means of a key's gaps, one quick and one slow. Times are nanoseconds.

    Each gap weighs as much as it is long, so the means say how long the gap is that a random
    moment falls in. A burst of quick heartbeats takes up little time, and so hardly moves them.
    The quick mean rises as soon as the period grows, and the slow one remembers that a key
    sometimes misses reports.
    """

    count: int = 0  # it stops at `_GAPS_NEEDED`
    total: int = 0
    quick: float = 0.0
    slow: float = 0.0
    learnt: int = 0  # the timeout, or zero until enough has been heard

    def learn(self, gap: int, longest: int) -> None:
        """Take a gap. One that reached `longest` was an outage, and says nothing of the period."""
        if not 0 < gap < longest:
            return
        total = self.total = self.total + gap
        quick, slow = self.quick, self.slow
        weight = slow * _SLOW_MEMORY + gap
        quick = self.quick = quick + (gap - quick) * gap / (quick + gap)
        slow = self.slow = slow + (gap - slow) * gap / (weight if weight < total else total)
        if self.count < _GAPS_NEEDED:
            self.count += 1
        if self.count == _GAPS_NEEDED and total * 10 >= longest:
            self.learnt = int((quick if quick > slow else slow) * _MARGIN)
