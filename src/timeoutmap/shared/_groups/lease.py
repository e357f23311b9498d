"""A group's own record: who holds it, and how far it has come."""

import secrets
from time import monotonic
from typing import NamedTuple

from ..._stores.protocols import Record, Swap
from .._stored import StoredKeys


class LeaseLost(Exception):
    """Another process has written what only the lease's holder may."""


class Place(NamedTuple):
    """Every event before this place in the log is finished or parked."""

    cursor: int  # the last id of the last entry that has been passed in full
    total: int  # how many events the log had had by this place
    next_id: int = 0  # the lines before this id have been passed too


class Progress(NamedTuple):
    """The record's body. Format 1 has only the first two numbers of the place."""

    place: Place
    parked: int = 0
    epoch: int = 0  # it rises with each claim
    adopted_epoch: int = 0  # the last epoch to have taken over all the parked events


def group_space(name: str) -> str:
    return f"groups:{name}"


def read_place(record: Record) -> Place:
    return _read(record).place


def count_parked(record: Record) -> int:
    """Return how many events a group had parked when its record was last saved."""
    return _read(record).parked


def _read(record: Record) -> Progress:
    numbers = list(map(int, record.body.split()))
    return Progress(Place(*numbers[:3]), *numbers[3:])


class Lease:
    """The record's `task` names the holder, and its `wake` is when the lease ends."""

    def __init__(
        self, stored: StoredKeys, group: str, holder: str, seconds: float, start: Place
    ) -> None:
        self.group = group
        self.progress = Progress(start)  # as last seen, which stands in if the store has no record
        self._records = stored.link.store.records(group_space(stored.name), durable=False)
        self._seconds = seconds
        self._clock_offset_ms = 0.0
        self.reset(holder)

    def reset(self, holder: str) -> None:
        """Hold nothing, and go by this name from now on."""
        self._holder = holder
        self.safe_until = 0.0  # no other process can hold it before this, by `monotonic`
        self._next_look = 0.0

    @property
    def is_due(self) -> bool:
        """Whether it is time to renew the lease, or to see if it is free."""
        return monotonic() >= self._next_look

    def now_ms(self) -> int:
        """Return the store's time, without a round trip."""
        return int(monotonic() * 1000 + self._clock_offset_ms)

    def claim(self) -> bool:
        """Begin a new epoch, unless another process holds the lease. Return whether we did."""
        asked, now_ms, found = self._look()
        if found:
            self.progress = _read(found)
            if found.task != self._holder and (found.wake or 0) > now_ms:
                return False
        # Epochs follow the clock, so they go on rising even if the store loses this record.
        progress = self.progress._replace(epoch=max(self.progress.epoch + 1, now_ms))
        return self._write(found, progress, asked, now_ms, hold=True)

    def save(self, progress: Progress, hold: bool = True) -> None:
        """Store the progress, and renew the lease or give it up. Raises `LeaseLost`."""
        for _ in range(2):  # a write also fails if the store has lost the record since the look
            asked, now_ms, found = self._look()
            if found and found.task != self._holder:
                break
            if self._write(found, progress, asked, now_ms, hold):
                return
        raise LeaseLost

    def renew_if_due(self) -> None:
        if self.is_due:
            self.save(self.progress)

    def _look(self) -> tuple[float, int, Record | None]:
        asked = monotonic()
        now_ms, found = self._records.get([self.group])
        self._clock_offset_ms = now_ms - monotonic() * 1000
        self._next_look = asked + min(self._seconds / 20, 0.25)
        return asked, now_ms, found[0] if found else None

    def _write(
        self, old: Record | None, progress: Progress, asked: float, now_ms: int, hold: bool
    ) -> bool:
        # It ends a little early, so that a successor who looks now and then is within the lease.
        ends_ms = now_ms + int(self._seconds * 900) if hold else None
        body = " ".join(map(str, (*progress.place, *progress[1:])))
        new = Record(self.group, secrets.token_hex(8), ends_ms, self._holder, body)
        if not self._records.swap([Swap(self.group, old.version if old else "", new)])[0]:
            return False
        self.progress = progress
        if hold:
            self.safe_until = asked + self._seconds * 0.8
            self._next_look = asked + self._seconds / 4
        return True
