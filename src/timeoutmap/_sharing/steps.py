"""A stored map's steps, with what this process has learnt of the store's time."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from .._core.durations import MILLISECOND_NS
from .._core.errors import StoreUnavailable
from .._stores.clock import StoreClock
from .._stores.protocols import (
    Applied,
    Found,
    Operation,
    Refresh,
    Revision,
    Store,
    StoreFull,
    Summary,
    Swept,
    Terms,
)
from .allowance import Allowance
from .lag import Lag

R = TypeVar("R")

_TRIES = 3
_FEW = 100
_TRIPS_BETWEEN_SWEEPS = 6


def milliseconds(span_ns: int) -> int:
    """Round up, so that nothing comes early."""
    return -(-span_ns // MILLISECOND_NS)


class Steps:
    """Only the link's user may call the store."""

    def __init__(self, store: Store, name: str, terms: Terms, shortest_ns: int, lag: Lag) -> None:
        self.label, self.keys = store.label, store.keys(name, terms)
        self.clock, self.lag = StoreClock(store.tick_us), lag
        self.allowance = Allowance()
        self._shortest_ms = milliseconds(shortest_ns)

    @property
    def max_advance_ms(self) -> int:
        """How long a step lets the map's time run on. A slow link mustn't pass for a pause."""
        usual_ms = min(max(self._shortest_ms // 4, 100), 400)
        trip_ms = self.clock.trip_ms
        # What a key loses of its timeout when a pause begins is kept to half, if the link allows.
        most_ms = max(self._shortest_ms // 2, usual_ms + 2 * trip_ms)
        return self.lag.limit(min(usual_ms + _TRIPS_BETWEEN_SWEEPS * trip_ms, most_ms), trip_ms)

    def summary(self) -> Summary | None:
        asked_ns = self.clock.read()
        if summary := self.keys.summary():
            self.clock.note(asked_ns, summary.clock_us)
        return summary

    def sweep(self) -> Swept:
        asked_ns = self.clock.read()
        swept = self.keys.sweep(self.max_advance_ms)
        self.clock.note(asked_ns, swept.clock_us)
        return swept

    def apply(self, operations: Sequence[Operation], timeout_ms: int) -> Applied | None:
        asked_ns = self.clock.read()
        applied = self.keys.apply(operations, self._sent_us(), timeout_ms, self.max_advance_ms)
        self.lag.note_delivery()
        if applied.answers is None:
            self.clock.note(asked_ns, applied.clock_us)
            return None
        if len(operations) < _FEW:  # a big batch is slow for other reasons
            self.clock.note_trip(asked_ns)
        return applied

    def refresh(self, refreshes: Sequence[Refresh]) -> set[str] | None:
        asked_ns = self.clock.read()
        clock_us, missed = self.keys.refresh(refreshes, self._sent_us(), self.max_advance_ms)
        self.lag.note_delivery()
        if missed is None:
            self.clock.note(asked_ns, clock_us)
        return missed

    def look(self, keys: Sequence[str], removals: Sequence[str]) -> Found:
        asked_ns = self.clock.read()
        found = self.keys.look(keys, removals)
        self.clock.note(asked_ns, found.time.clock_us)
        return found

    def until_in_time(self, step: Callable[[], R | None]) -> R:
        """Repeat a step that stamps its writes and sends them, while the store finds it late."""
        for _ in range(_TRIES):  # each that is too late has taught the clock
            if (result := step()) is not None:
                return result
        raise StoreUnavailable(f"{self.label} is too slow: each write comes too late")

    def _sent_us(self) -> int:
        """Without a clock to go by it is zero, which is always too late."""
        return self.clock.stamper()(self.clock.read()) if self.clock.is_known else 0

    def revise(self, revisions: Sequence[Revision]) -> list[bool]:
        return self.keys.revise(revisions, self.max_advance_ms)

    def no_room(self) -> StoreFull:
        return StoreFull(f"{self.label} is full; raise its maxmemory")
