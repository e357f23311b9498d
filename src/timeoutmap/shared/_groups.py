"""A named group: one process at a time runs its callback, from a cursor under a lease."""

import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from .._core.events import Gap
from .._runtime.listeners import Subscription, calling
from .._stores.log import read
from .._stores.protocols import Entry, Keys, Record, Records, Swap

_ATTEMPTS = 3
_READ_AHEAD = 10_000

Place = tuple[int, int]
"""A log id, and how many events the log had had by then."""


def group_space(name: str) -> str:
    return f"groups:{name}"


def read_place(record: Record) -> Place:
    cursor, total = record.body.split()
    return int(cursor), int(total)


@dataclass
class _Lot:
    """The events of one log entry."""

    end: Place
    unfinished: list[None]  # one for each event: `pop` is safe from any worker
    skipped: bool = False


@dataclass
class _Tenure:
    """One unbroken hold on the lease."""

    read_to: Place
    until: float = 0
    broken: bool = False
    lots: deque[_Lot] = field(default_factory=deque)

    def unfinished(self) -> int:
        return sum(len(lot.unfinished) for lot in self.lots)


class Group:
    """Invariant: the stored cursor passes an event only once its callback has finished.

    The record's `task` names the holder, and its `wake` is when the lease ends.
    """

    def __init__(
        self,
        name: str,
        subscription: Subscription,
        records: Records,
        keys: Keys,
        lease: float,
        place: Place,
    ) -> None:
        self.subscription = subscription
        self._name, self._records, self._keys, self._lease = name, records, keys, lease
        self._place = place  # where to start if the store has no record
        self.forget()

    def forget(self) -> None:
        """Hold nothing, as in a forked child."""
        self._holder = secrets.token_hex(8)
        self._tenure: _Tenure | None = None
        self._next_look = 0.0

    @property
    def is_over(self) -> bool:
        return not (self.subscription._active or self._tenure)

    def keep_lease(self, may_claim: bool, eager: bool = False) -> None:
        """Save progress, and renew, claim or give up the lease."""
        tenure = self._tenure
        if tenure and not self.subscription._active and not tenure.unfinished():
            self.release()
        elif tenure and tenure.broken and self.subscription._active and may_claim:
            # Begin again from the first event that was skipped. The lanes keep each key in order.
            self._place = self._progress(tenure)
            self._lose()
            self._write(hold=True)
        elif tenure:
            if self._progress(tenure) != self._place or monotonic() >= self._next_look:
                self._write(hold=True)
        elif may_claim and self.subscription._active and (eager or monotonic() >= self._next_look):
            self._write(hold=True)

    def release(self) -> None:
        if self._tenure:
            self._tenure.until = 0
            self._write(hold=False)
            self._tenure = None

    def _progress(self, tenure: _Tenure) -> Place:
        lots, place = tenure.lots, self._place
        while len(lots) > 1 and _is_done(lots[0]) and _is_done(lots[1]):
            lots.popleft()
        return lots[0].end if lots and _is_done(lots[0]) else place

    def _write(self, hold: bool) -> None:
        asked = monotonic()
        now, found = self._records.get([self._name])
        stored = found[0] if found else None
        self._next_look = asked + min(self._lease / 20, 0.25)
        if stored and stored.task != self._holder:
            self._lose()
            self._place = read_place(stored)
            if not hold or (stored.wake or 0) > now:
                return
        place = self._progress(self._tenure) if self._tenure else self._place
        # It ends a little early, so that a successor who looks now and then is within the lease.
        wake = now + int(self._lease * 900) if hold else None
        new = Record(self._name, secrets.token_hex(8), wake, self._holder, "%d %d" % place)  # noqa: UP031
        if not self._records.swap([Swap(self._name, stored.version if stored else "", new)])[0]:
            self._lose()
        elif hold:
            self._place, self._tenure = place, self._tenure or _Tenure(place)
            self._tenure.until, self._next_look = asked + self._lease * 0.8, asked + self._lease / 4
        else:
            self._place = place

    def _lose(self) -> None:
        if self._tenure:
            self._tenure.until, self._tenure = 0, None

    def fetch(
        self,
        end: int,
        eager: bool,
        decode: Callable[[Entry], list[Any]],
        issue: Callable[[list[Any], tuple[Subscription, ...]], None],
    ) -> bool:
        """Issue the next stretch of the log, if we hold the lease. Return whether there is more."""
        tenure = self._tenure
        if not tenure or tenure.broken or not self.subscription._active:
            return False
        if tenure.read_to[0] == end or (tenure.unfinished() >= _READ_AHEAD and not eager):
            return False
        gap, entries, cursor, _ = read(self._keys, tenure.read_to[0])
        if gap:
            place = (entries[0].previous if entries else cursor), tenure.read_to[1]
            issue([Gap()], self._lot(place, 1))
        for entry in entries:
            events = decode(entry)
            issue(events, self._lot((entry.last, entry.total), len(events)))
        return cursor < end

    def _lot(self, end: Place, count: int) -> tuple[Subscription, ...]:
        """Note some events as issued, and return what they are to be delivered to."""
        tenure, subscription = self._tenure, self.subscription
        assert tenure
        lot, tenure.read_to = _Lot(end, [None] * count), end
        if len(tenure.lots) > 2 and _is_done(tenure.lots[-1]) and _is_done(tenure.lots[-2]):
            del tenure.lots[-2]  # behind a stuck callback they would pile up
        tenure.lots.append(lot)

        def run(event: object) -> object:
            # Without the lease, someone else may be running this key's later events.
            if tenure.broken or monotonic() > tenure.until or not subscription._active:
                lot.skipped = tenure.broken = True
                return None
            return subscription._callback(event)

        return calling(run, _ATTEMPTS), calling(lambda _: lot.unfinished.pop())


def _is_done(lot: _Lot) -> bool:
    return not (lot.unfinished or lot.skipped)
