"""A stored map's steps, with what this process has learnt of the store's time."""

from collections.abc import Sequence

from .._core.durations import MILLISECOND_NS
from .._stores.clock import StoreClock
from .._stores.protocols import (
    Applied,
    Operation,
    Revision,
    Store,
    StoreFull,
    Summary,
    Swept,
    Terms,
)

_TRIPS_BETWEEN_SWEEPS = 6


def milliseconds(span_ns: int) -> int:
    """Round up, so that nothing comes early."""
    return -(-span_ns // MILLISECOND_NS)


class Steps:
    """Only the link's user may call the store."""

    def __init__(self, store: Store, name: str, terms: Terms, shortest_ns: int) -> None:
        self.label, self.keys = store.label, store.keys(name, terms)
        self.clock = StoreClock(store.tick_us)
        self._shortest_ms = milliseconds(shortest_ns)

    @property
    def max_advance_ms(self) -> int:
        """How long a step lets the map's time run on. A slow link mustn't pass for a pause."""
        usual_ms = min(max(self._shortest_ms // 4, 100), 400)
        trip_ms = self.clock.trip_ms
        # What a key loses of its timeout when a pause begins is kept to half, if the link allows.
        most_ms = max(self._shortest_ms // 2, usual_ms + 2 * trip_ms)
        return min(usual_ms + _TRIPS_BETWEEN_SWEEPS * trip_ms, most_ms)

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

    def apply(self, operations: Sequence[Operation], timeout_ms: int) -> Applied:
        clock, asked_ns = self.clock, self.clock.read()
        sent_us = clock.stamper()(asked_ns) if clock.is_known else 0  # which is always too late
        applied = self.keys.apply(operations, sent_us, timeout_ms, self.max_advance_ms)
        if applied.answers is None:
            clock.note(asked_ns, applied.clock_us)
        return applied

    def revise(self, revisions: Sequence[Revision]) -> list[bool]:
        return self.keys.revise(revisions, self.max_advance_ms)

    def no_room(self) -> StoreFull:
        return StoreFull(f"{self.label} is full; raise its maxmemory")
