"""How much one step may carry."""

from math import inf
from time import monotonic

_SLOW_SECONDS = 1
_DOUBLING_SECONDS = 10
_DOUBLINGS = 10  # from the least share, at which a batch is a single write


class Allowance:
    """The store refuses a batch that takes too long to arrive. On a narrow link, sending the same
    batch again would fail for good, and hold up all later writes.

    So each step that fails slowly cuts the size of a batch to a quarter. The size then grows back
    with time, since the cause may as well have been an outage.
    """

    def __init__(self) -> None:
        self._halvings, self._cut_at = 0.0, -inf

    def of(self, most: int) -> int:
        """Return how much of a limit may be used now."""
        return max(int(most / 2 ** self._halvings_now()), 1)

    def note_failure(self, began: float) -> None:
        """`began` is the `monotonic` time of the work that failed. One failure counts only once."""
        if self._cut_at < began < monotonic() - _SLOW_SECONDS:
            self._halvings, self._cut_at = min(self._halvings_now() + 2, _DOUBLINGS), monotonic()

    def _halvings_now(self) -> float:
        return max(self._halvings - (monotonic() - self._cut_at) / _DOUBLING_SECONDS, 0)
