"""How far the store is behind the heartbeats that this process has heard."""

from math import inf
from time import monotonic

from .._core.durations import SECOND_NS

_LEAST_TIMEOUT_SECONDS = 0.4  # below this, ordinary jitter would pass for falling behind


class Lag:
    """While a heartbeat waits in the outbox, its key looks silent in the store.

    On a slow link or a busy server, a round of the link's work can take longer than the timeout.
    Two rules keep healthy keys alive then. Once other work has held heartbeats up for a third of
    the timeout, they go ahead of it. And this process lets the map's time run no further than three
    quarters of the timeout past its oldest unsent write, so the rest of the delay is a pause.

    Silent keys must still time out, so each send may move the time on by a third of the timeout.
    That is safe, since a key's heartbeat can be overtaken by two sends at most.
    """

    def __init__(self, timeout_ns: int) -> None:
        self._timeout_seconds = max(timeout_ns / SECOND_NS, _LEAST_TIMEOUT_SECONDS)
        self.clear()

    def clear(self) -> None:
        self._waiting_since = inf  # the oldest write that the next send will take
        self._batched_since = inf  # the oldest that this send has taken, until its last batch
        self._send_began = self._delivered_at = -inf

    def note_write(self) -> None:
        self._waiting_since = min(self._waiting_since, monotonic())

    def note_send(self) -> None:
        self._batched_since, self._waiting_since = self._waiting_since, inf
        self._send_began = monotonic()

    def note_last_batch(self) -> None:
        self._batched_since = inf

    def note_delivery(self) -> None:
        """The wait behind a step that carried heartbeats is no reason to send more at once."""
        self._delivered_at = monotonic()

    @property
    def is_pressing(self) -> bool:
        return (
            monotonic() - max(self._waiting_since, self._delivered_at) > self._timeout_seconds / 3
        )

    def limit(self, advance_ms: int, trip_ms: int) -> int:
        """Return how much of an advance of the map's time the unsent writes allow."""
        now, timeout = monotonic(), self._timeout_seconds
        oldest = min(self._waiting_since, self._batched_since)
        if oldest == inf and now > self._send_began + timeout:  # this process hears no heartbeats
            return advance_ms
        transit = trip_ms / 2000  # the advance counts from when the step reaches the store
        until = max(min(oldest, now) + timeout * 3 / 4 - transit, self._send_began + timeout / 3)
        return int(max(min(advance_ms, (until - now) * 1000), 0))
