"""A group's own record: who holds it, and how far it has come."""

import secrets
from typing import NamedTuple

from ..._core.durations import MILLISECOND_NS, SECOND_NS
from ..._core.logger import log
from ..._stores.protocols import Entry, Record, Swap, wall_us_of
from .._stored import StoredKeys

LOSS_SHOWN_MS = 24 * 3600 * 1000


class LeaseLost(Exception):
    """Another process has written what only the lease's holder may."""


class Place(NamedTuple):
    """Every event before this place in the log is finished or parked."""

    cursor: int  # the last id of the last entry that has been passed in full
    total: int  # how many events the log had had by this place
    next_id: int = 0  # the lines before this id have been passed too

    @classmethod
    def before(cls, id: int, entry: Entry) -> "Place":
        """Return the place just before one of an entry's lines."""
        return cls(entry.previous, entry.total - (entry.last - id + 1), id)


class Progress(NamedTuple):
    """The record's body, in which the lease's length follows `adopted_epoch`.

    Format 1 has only the first two numbers, and format 2 ends before the length.
    """

    place: Place
    parked: int = 0
    epoch: int = 0  # it rises with each claim
    adopted_epoch: int = 0  # the last epoch to have taken over all the parked events
    # The rest are only for those who look into the store.
    retrying: int = 0  # the events that wait for a retry, or behind one that does
    slow_since_ms: int = 0  # since when any others have been held up, if some are
    lost: int = 0  # the events that were given up since the last day without a loss
    last_lost_ms: int = 0

    def recently_lost(self, now_ms: int) -> int:
        return self.lost if now_ms < self.last_lost_ms + LOSS_SHOWN_MS else 0

    def with_loss(self, count: int, now_ms: int) -> "Progress":
        return self._replace(lost=self.recently_lost(now_ms) + count, last_lost_ms=now_ms)

    def with_delays(self, retrying: int, is_slow: bool, now_ms: int) -> "Progress":
        slow_since_ms = (self.slow_since_ms or now_ms) if is_slow else 0
        return self._replace(retrying=retrying, slow_since_ms=slow_since_ms)


def group_space(name: str) -> str:
    return f"groups:{name}"


def as_new(record: Record) -> Record:
    """Return a group's record as if no tenure had saved any progress, but at the same place."""
    progress = read_progress(record)._replace(adopted_epoch=0)
    return record._replace(body=_as_body(progress, length_ms=0))


def _as_body(progress: Progress, length_ms: int) -> str:
    return " ".join(map(str, (*progress.place, *progress[1:4], length_ms, *progress[4:])))


def read_progress(record: Record) -> Progress:
    numbers = list(map(int, record.body.split()))
    # Format 2 doesn't say why events are parked, so they all count as waiting for a retry.
    return Progress(Place(*numbers[:3]), *numbers[3:6], *(numbers[7:] or numbers[3:4]))


class Lease:
    """The record's `task` names the holder, and its `wake` is when the lease ends.

    Times in nanoseconds are readings of our own clock, and those in milliseconds are the store's.
    """

    def __init__(
        self, stored: StoredKeys, group: str, holder: str, seconds: float, start: Place
    ) -> None:
        self.group, self.read_clock = group, stored.read_clock
        self.progress = Progress(start)  # as last seen, which stands in if the store has no record
        self._records = stored.link.store.records(group_space(stored.name), durable=False)
        self._span_ns, self._given_clock = int(seconds * SECOND_NS), stored.given_clock
        self._clock_offset_ms = 0
        self.reset(holder)

    def reset(self, holder: str) -> None:
        """Hold nothing, and go by this name from now on."""
        self._holder = holder
        self._safe_until_ns = self._next_look_ns = -1

    @property
    def is_safe(self) -> bool:
        """Whether it is sure that no other process holds it."""
        return self.read_clock() <= self._safe_until_ns

    def is_due(self, within_ns: int = 0) -> bool:
        """Return whether it is time to renew the lease, or to see if it is free."""
        return self.read_clock() + within_ns >= self._next_look_ns

    def now_ms(self) -> int:
        """Return the store's time, without a round trip."""
        return self.read_clock() // MILLISECOND_NS + self._clock_offset_ms

    def claim(self) -> bool:
        """Begin a new epoch, unless another process holds the lease. Return whether we did."""
        asked_ns, now_ms, found = self._look()
        if found:
            self.progress = read_progress(found)
            if found.task != self._holder and (found.wake or 0) > now_ms:
                self._cut_to_length(found, now_ms)
                return False
        elif lost := self.progress.parked:
            self.progress = self.progress._replace(parked=0).with_loss(lost, now_ms)
            log.error("the group %r was removed or lost, with %d parked event(s)", self.group, lost)
        # Epochs follow the clock, so they go on rising even if the store loses this record.
        progress = self.progress._replace(epoch=max(self.progress.epoch + 1, now_ms))
        return self._write(found, progress, asked_ns, now_ms, hold=True)

    def save(self, progress: Progress, hold: bool = True, longer_ns: int = 0) -> None:
        """Store the progress, and renew the lease or give it up. Raises `LeaseLost`."""
        for _ in range(2):  # a write also fails if the store has lost the record since the look
            asked_ns, now_ms, found = self._look()
            if found and found.task != self._holder:
                break
            if self._write(found, progress, asked_ns, now_ms, hold, longer_ns):
                return
        raise LeaseLost

    def renew_if_due(self, through_ns: int = 0) -> None:
        """`through_ns` is how long it must last with no further call, under a manual clock."""
        if self.is_due(through_ns):
            self.save(self.progress, longer_ns=through_ns)

    def _look(self) -> tuple[int, int, Record | None]:
        asked_ns = self.read_clock()
        now_ms, found = self._records.get([self.group])
        if self._given_clock:
            now_ms = wall_us_of(self._given_clock) // 1000
        self._clock_offset_ms = now_ms - self.read_clock() // MILLISECOND_NS
        self._next_look_ns = asked_ns + min(self._span_ns // 20, SECOND_NS // 4)
        return asked_ns, now_ms, found[0] if found else None

    def _cut_to_length(self, found: Record, now_ms: int) -> None:
        """If the store's clock has been set back, a dead holder's lease would end far ahead."""
        stored_ms = found.body.split()[6:]  # format 2 lacks it
        ends_ms = now_ms + (int(stored_ms[0]) if stored_ms else self._length_ms(0))
        if (found.wake or 0) > ends_ms:
            cut = found._replace(version=secrets.token_hex(8), wake=ends_ms)
            self._records.swap([Swap(self.group, found.version, cut)])

    def _length_ms(self, longer_ns: int) -> int:
        # It ends a little early, so that a successor who looks now and then is within the lease.
        return (self._span_ns * 9 // 10 + longer_ns) // MILLISECOND_NS

    def _write(
        self,
        old: Record | None,
        progress: Progress,
        asked_ns: int,
        now_ms: int,
        hold: bool,
        longer_ns: int = 0,
    ) -> bool:
        length_ms = self._length_ms(longer_ns)
        body = _as_body(progress, length_ms)
        ends_ms = now_ms + length_ms if hold else None
        new = Record(self.group, secrets.token_hex(8), ends_ms, self._holder, body)
        if not self._records.swap([Swap(self.group, old.version if old else "", new)])[0]:
            return False
        self.progress = progress
        if hold:
            self._safe_until_ns = asked_ns + longer_ns + self._span_ns * 8 // 10
            self._next_look_ns = asked_ns + longer_ns + self._span_ns // 3
        return True
