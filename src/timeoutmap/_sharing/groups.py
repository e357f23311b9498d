"""A named group: one process at a time runs its callback, from a cursor under a lease."""

import secrets
from collections import deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from .._core.errors import InvalidCall
from .._core.events import Gap
from .._runtime.bus import Callback
from .._runtime.runtime import Runtime
from .._stores.log import read
from .._stores.protocols import Entry, Record, Swap
from .stored import StoredKeys

_ATTEMPTS = 3
_READ_AHEAD = 10_000

Place = tuple[int, int]
"""A log id, and how many events the log had had by then."""

Decode = Callable[[Entry, Collection[Hashable]], list[Any]]
"""Returns an entry's events of some topics."""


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
        callback: Callback,
        runtime: Runtime[Any],
        stored: StoredKeys,
        lease_seconds: float,
        place: Place,
    ) -> None:
        self.callback = callback
        self._name, self._runtime, self._lease_seconds = name, runtime, lease_seconds
        self._keys, self._records = stored.keys, stored.link.store.records(group_space(stored.name))
        self._place = place  # where to start if the store has no record
        self.forget()

    def forget(self) -> None:
        """Hold nothing, as in a forked child."""
        self._holder = secrets.token_hex(8)
        self._tenure: _Tenure | None = None
        self._next_look = 0.0

    @property
    def is_over(self) -> bool:
        return not (self.callback.active or self._tenure)

    def keep_lease(self, may_claim: bool, eager: bool = False) -> None:
        """Save progress, and renew, claim or give up the lease."""
        tenure = self._tenure
        if tenure and not self.callback.active and not tenure.unfinished():
            self.release()
        elif tenure and tenure.broken and self.callback.active and may_claim:
            # Begin again from the first event that was skipped. The lanes keep each key in order.
            self._place = self._progress(tenure)
            self._lose()
            self._write(hold=True)
        elif tenure:
            if self._progress(tenure) != self._place or monotonic() >= self._next_look:
                self._write(hold=True)
        elif may_claim and self.callback.active and (eager or monotonic() >= self._next_look):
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
        self._next_look = asked + min(self._lease_seconds / 20, 0.25)
        if stored and stored.task != self._holder:
            self._lose()
            self._place = read_place(stored)
            if not hold or (stored.wake or 0) > now:
                return
        place = self._progress(self._tenure) if self._tenure else self._place
        # It ends a little early, so that a successor who looks now and then is within the lease.
        wake = now + int(self._lease_seconds * 900) if hold else None
        new = Record(self._name, secrets.token_hex(8), wake, self._holder, "%d %d" % place)  # noqa: UP031
        if not self._records.swap([Swap(self._name, stored.version if stored else "", new)])[0]:
            self._lose()
        elif hold:
            self._place, self._tenure = place, self._tenure or _Tenure(place)
            self._tenure.until, self._next_look = (
                asked + self._lease_seconds * 0.8,
                asked + self._lease_seconds / 4,
            )
        else:
            self._place = place

    def _lose(self) -> None:
        if self._tenure:
            self._tenure.until, self._tenure = 0, None

    def fetch(self, end: int, eager: bool, decode: Decode) -> bool:
        """Issue the next stretch of the log, if we hold the lease. Return whether there is more."""
        tenure = self._tenure
        if not tenure or tenure.broken or not self.callback.active:
            return False
        if tenure.read_to[0] == end or (tenure.unfinished() >= _READ_AHEAD and not eager):
            return False
        run, delivery = self._runtime.lock.run, self._runtime.delivery
        gap, entries, cursor, _ = read(self._keys, tenure.read_to[0])
        if gap:
            place = (entries[0].previous if entries else cursor), tenure.read_to[1]
            run(delivery.publish_fence, Gap(), self._lot(place, 1))
        for entry in entries:
            events = decode(entry, self.callback.topics)
            lot = self._lot((entry.last, entry.total), len(events))
            run(delivery.publish, iter(events), len(events), lot)
        return cursor < end

    def _lot(self, end: Place, count: int) -> tuple[Callback, ...]:
        """Note some events as issued, and return what they are to be delivered to."""
        tenure, callback, runtime = self._tenure, self.callback, self._runtime
        assert tenure
        lot, tenure.read_to = _Lot(end, [None] * count), end
        if len(tenure.lots) > 2 and _is_done(tenure.lots[-1]) and _is_done(tenure.lots[-2]):
            del tenure.lots[-2]  # behind a stuck callback they would pile up
        tenure.lots.append(lot)

        async def run(event: object) -> None:
            for attempt in range(1, _ATTEMPTS + 1):
                # Without the lease, someone else may be running this key's later events.
                if tenure.broken or monotonic() > tenure.until or not callback.active:
                    lot.skipped = tenure.broken = True
                    return
                try:
                    await runtime.delivery.settle(callback.function(event))
                    return
                except BaseException as error:
                    if attempt == _ATTEMPTS or runtime.driver.calls.is_interruption(error):
                        raise

        return Callback(run, is_ours=True), Callback(lambda _: lot.unfinished.pop())


class Groups:
    """This process's groups on one map. The link's user calls the methods."""

    def __init__(
        self, runtime: Runtime[Any], stored: StoredKeys, lease_seconds: float, decode: Decode
    ) -> None:
        self._runtime, self._stored, self._decode = runtime, stored, decode
        self._lease_seconds = lease_seconds
        self._groups: dict[str, Group] = {}

    def join(self, name: str, callback: Callback) -> None:
        runtime, stored = self._runtime, self._stored
        if (other := self._groups.get(name)) and other.callback.active:
            raise InvalidCall(f"the group {name!r} already has a callback in this process")
        if other:
            other.release()
        group = Group(name, callback, runtime, stored, self._lease_seconds, stored.log_end())
        # This stores a new group's place, so that it misses nothing from now on.
        group.keep_lease(may_claim=True)
        if not runtime.driver.can_start():
            group.release()
        self._groups[name] = group
        runtime.lock.run(runtime.keep_alive, None, True)

    def tend(self, end: int, eager: bool) -> bool:
        """Keep the leases, and issue the next events. Return whether there are more."""
        more = False
        for name, group in list(self._groups.items()):
            group.keep_lease(may_claim=not self._runtime.closed, eager=eager)
            more |= group.fetch(end, eager, self._decode)
            if group.is_over:
                del self._groups[name]
                self._runtime.lock.run(self._runtime.keep_alive, None, bool(self._groups))
        return more

    def keep_leases(self) -> None:
        for group in self._groups.values():
            group.keep_lease(may_claim=False)

    def release(self) -> None:
        for group in self._groups.values():
            group.release()

    def after_fork(self) -> None:
        for group in self._groups.values():
            group.forget()


def _is_done(lot: _Lot) -> bool:
    return not (lot.unfinished or lot.skipped)
