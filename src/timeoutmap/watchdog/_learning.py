"""Learns a key's timeout from the gaps between its heartbeats."""

from dataclasses import dataclass
from math import ceil

_GAPS_NEEDED = 4
_SLOW_MEMORY = 20.0  # in gaps of the usual length
_QUICK_MARGIN, _SLOW_MARGIN = 2.0, 1.3  # 3.3 in all, so a regular key may miss two reports
_DOUBT = 6.0  # a history of this many usual gaps doubles the margin
_FLOOR_MARGIN, _FLOOR_DECAY = 2.0, 0.99


@dataclass(slots=True)
class Gaps:
    """Two running means of a key's gaps, one quick and one slow. Times are nanoseconds.

    Each gap weighs as much as it is long, so the means say how long the gap is that a random
    moment falls in, and a duplicate hardly moves them. The quick mean rises as soon as the period
    grows, and the slow one remembers that a key sometimes misses reports. The timeout is a multiple
    of each, and more while the history is short, since that has yet to show the key's bad moments.

    A burst of quick heartbeats that lasts for several periods does pull the means down. So the
    timeout has a floor, at twice the slow mean, which sinks by only 1% a heartbeat. It takes 69
    heartbeats to bring that down to the old period.

    Once there is a timeout, it shrinks by no more than the gap. A heartbeat thus never brings the
    deadline nearer, and the timer that is already set is early enough.

    The order of the fields is part of the stored format.
    """

    count: int = 0  # it stops at `_GAPS_NEEDED`
    total: float = 0.0
    quick: float = 0.0
    slow: float = 0.0
    floor: float = 0.0
    learnt: int = 0  # the timeout, or zero until enough has been heard

    def learn(self, gap: int, longest: int) -> None:
        """Take a gap. One that reached `longest` was an outage, and says nothing of the period."""
        if gap <= 0 or gap >= longest:
            return
        # Every heartbeat comes here. Arithmetic on floats alone is the interpreter's quickest, and
        # a call of `min` or `max` would cost as much as several of these lines.
        span, quick, slow = gap + 0.0, self.quick, self.slow
        total = self.total = self.total + span
        weight = slow * _SLOW_MEMORY + span
        quick = self.quick = quick + (span - quick) * span / (quick + span)
        slow = self.slow = slow + (span - slow) * span / (weight if weight < total else total)
        old, new = self.floor * _FLOOR_DECAY, slow * _FLOOR_MARGIN
        floor = self.floor = old if old > new else new
        if not self.learnt:
            if self.count < _GAPS_NEEDED:
                self.count += 1
            if self.count < _GAPS_NEEDED or total * 10.0 < longest:
                return
        timeout = (quick * _QUICK_MARGIN + slow * _SLOW_MARGIN) * (1.0 + _DOUBT * slow / total)
        learnt, left = ceil(timeout if timeout > floor else floor), self.learnt - gap
        self.learnt = longest if learnt > longest else learnt if learnt > left else left
