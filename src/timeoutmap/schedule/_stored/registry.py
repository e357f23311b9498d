"""One record that lists the processes which use a set of jobs."""

import json
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from ..._core.durations import MICROSECOND_NS, NEVER
from ..._stores.codec import UNREADABLE, dumps
from ..._stores.protocols import Record, Records, Swap
from ..._stores.races import LostRace, persist
from .._calendar.walltime import SECOND_US
from .._jobs.state import STEP_BACK_US, Hold

_ID = " "  # not valid for a job


class _Member(NamedTuple):
    """One process. The fields are stored by their position."""

    until_us: int
    serial: int  # the record's, when this was written
    digest: int  # a checksum of what it holds: 0 if it isn't started, and 1 if it holds nothing
    written_us: int = 0  # format 2 lacks it


@dataclass(slots=True)
class _RegistryBody:
    """The record's body. The fields are stored by their name."""

    born: str = ""  # random, so that a store that was emptied is told from the one before
    serial: int = 0  # counts the writes
    departures: int = 0  # counts the times that holds have ended
    pruned_us: int = 0  # the latest end of any entry that was dropped for having run out
    latest_us: int = 0  # the latest time of any write since the clock was last set back
    entries: dict[str, _Member] = field(default_factory=dict)


class Registry:
    """It tells which holders are alive, and whether the store has lost writes.

    A started process renews one entry here, however many jobs it holds. An entry that runs out is
    dropped by whoever writes next. That counts as a *departure*, as does any other end of a hold.

    Any process also writes its entry after an `add`. So a store that returns from an older snapshot
    shows an older entry than the one that we wrote, whatever others have written since.

    While any process claims or runs jobs, the record is written every quarter of a lease. So it
    also shows a clock that has been set back, even to a process that starts afterwards.

    This runs only on the link.
    """

    def __init__(
        self,
        records: Records,
        to_us: Callable[[int], int],
        clock_ns: Callable[[], int],
        lease_us: int,
    ) -> None:
        self._records, self._to_us, self._clock_ns = records, to_us, clock_ns
        # A dead holder's entry runs out, and is then seen to have, all within one lease.
        self._life_us, self._renewal_us = lease_us * 6 // 10, lease_us // 4
        self.has_added = False  # whether our entry has yet to be written for an `add`
        self.has_ended_holds = False  # whether the others have yet to be told of that
        self.refreshed_ns: int | None = None  # the reading of our clock at the last `refresh`
        self.is_ahead = False  # whether the store's clock is behind a time that it has shown
        self._latest_us = 0  # the latest such time that we know of
        self.losses = self.losses_mended = 0  # the caller sets the second
        self.intact_us = 0  # when we last looked, and found nothing lost
        self._body = _RegistryBody()
        self._own_departures = 0
        self.forget()

    def forget(self) -> None:
        """Be a process that has no entry, as in a forked child."""
        self.me = secrets.token_hex(6)
        self.joined = 0  # the serial at which we were entered as started, or 0 if we aren't
        self._entry: _Member | None = None  # as we last wrote it
        self._prunes_from_us = 0

    @property
    def departures(self) -> int:
        """Count those of the others. The end of our hold on one job changes no other job."""
        return self._body.departures - self._own_departures

    @property
    def has_lost_data(self) -> bool:
        return self.losses > self.losses_mended

    @property
    def needs_refresh(self) -> bool:
        period_ns = min(self._renewal_us, SECOND_US) * MICROSECOND_NS
        is_old = self.refreshed_ns is None or self._clock_ns() >= self.refreshed_ns + period_ns
        return is_old or self.has_ended_holds or self.has_lost_data

    @property
    def next_renewal_us(self) -> int:
        """When a manual clock must stop for us to renew our entry.

        If all the holders declare the same, it doesn't matter which of them seem to be alive. So
        the clock needn't stop, and can advance by a year in one step.
        """
        digests = {entry.digest for entry in self._body.entries.values() if entry.digest > 1}
        if not (self._entry and self.joined and len(digests) > 1):
            return NEVER
        return self._entry.written_us + self._renewal_us

    def is_live(self, hold: Hold) -> bool:
        # One who has joined since we looked isn't in our copy yet.
        entry = self._body.entries.get(hold.holder)
        return bool(entry and entry.digest) or hold.joined > self._body.serial

    def refresh(self, digest: int, seconds: float) -> None:
        """Read the record, and write our entry if that is due. Raise `LostRace` after `seconds`."""
        persist(partial(self._try_refresh, digest), seconds)
        self.refreshed_ns = self._clock_ns()
        self.has_added = self.has_ended_holds = False

    def is_whole(self) -> bool:
        """Read the record. If it shows no loss, what we have just found missing was removed."""
        self._read()
        return not self.has_lost_data

    def set_back(self, seconds: float) -> None:
        """Go back with the store's clock. An entry from ahead of it lasts its own length again."""

        def attempt() -> None:
            now_us, version, body = self._read()
            for holder, old in list(body.entries.items()):
                written_us = old.written_us or old.until_us - self._life_us
                if written_us > now_us:
                    until_us = now_us + old.until_us - written_us
                    body.entries[holder] = old._replace(until_us=until_us, written_us=now_us)
                    # Its owner knows only the old end, and mustn't take its going for a loss.
                    body.pruned_us = max(body.pruned_us, old.until_us)
            body.latest_us = now_us
            self._write(version, body)
            self.is_ahead, self._latest_us = False, now_us

        persist(attempt, seconds)

    def leave(self) -> None:
        """End our holds now, and not only when the entry runs out."""

        def attempt() -> None:
            _, version, body = self._read()
            if entry := body.entries.pop(self.me, None):
                body.departures += bool(entry.digest)
                self._write(version, body)

        if self._entry:
            self._entry = None
            with suppress(LostRace):  # closing shouldn't wait in line for what time does anyway
                persist(attempt)

    def _try_refresh(self, digest: int) -> None:
        now_us, version, body = self._read()
        if not self._must_write(body, digest, now_us):
            return
        had_joined = self.me in body.entries and self.joined
        self._prune(body, now_us)
        body.departures += self.has_ended_holds
        entry = _Member(now_us + self._life_us, body.serial + 1, digest, now_us)
        body.entries[self.me], body.latest_us = entry, max(body.latest_us, now_us)
        self._write(version, body)
        self._entry = entry
        self._own_departures += self.has_ended_holds
        if not had_joined:
            self.joined = body.serial if digest else 0

    def _must_write(self, body: _RegistryBody, digest: int, now_us: int) -> bool:
        if self.has_added or self.has_ended_holds:
            return True
        if not digest:  # a process that isn't started has only the time to note
            return now_us >= body.latest_us + self._renewal_us
        if not self._entry or self.me not in body.entries or digest != self._entry.digest:
            return True
        age_us = now_us - self._entry.written_us
        is_fresh = 0 <= age_us < self._renewal_us  # the clock may have been set back
        has_dead = any(entry.until_us <= now_us for entry in body.entries.values())
        return not is_fresh or (has_dead and now_us >= self._prunes_from_us)

    def _prune(self, body: _RegistryBody, now_us: int) -> None:
        # If our own entry has run out, the store was probably down for everyone. Give the others
        # time to come back, or the first process to do so would put its declarations over theirs.
        if self.joined and self._entry and self._entry.until_us <= now_us:
            self._prunes_from_us = now_us + self._renewal_us
        if 0 < self._prunes_from_us - now_us <= self._renewal_us:
            return
        for holder, (until_us, _, digest, _) in list(body.entries.items()):
            if until_us <= now_us and holder != self.me:
                del body.entries[holder]
                body.pruned_us = max(body.pruned_us, until_us)
                body.departures += bool(digest)

    def _read(self) -> tuple[int, str, _RegistryBody]:
        now_ms, found = self._records.get([_ID])
        version = found[0].version if found else ""
        body = _parse(found[0]) if found else _RegistryBody()
        if self._is_older(body):
            self.losses, self._entry, self.joined = self.losses + 1, None, 0
        now_us = self._to_us(now_ms)
        self._latest_us = max(self._latest_us, body.latest_us, now_us)
        self.is_ahead = self._latest_us - now_us > STEP_BACK_US
        if not self.has_lost_data:
            self.intact_us = now_us
        # Keep a copy, since the caller changes the body for a write that may fail.
        self._body = replace(body, entries=dict(body.entries))
        return now_us, version, body

    def _is_older(self, body: _RegistryBody) -> bool:
        """Return whether a body lacks something that we have seen or written."""
        if self._body.born not in ("", body.born) or body.serial < self._body.serial:
            return True
        if self._entry is None:
            return False
        if found := body.entries.get(self.me):
            return found.serial < self._entry.serial
        # Our entry is missing, which is a loss unless someone has dropped it for having run out.
        return body.pruned_us < self._entry.until_us

    def _write(self, version: str, body: _RegistryBody) -> None:
        body.born, body.serial = body.born or secrets.token_hex(8), body.serial + 1
        text = dumps({name: getattr(body, name) for name in _RegistryBody.__slots__})
        record = Record(_ID, secrets.token_hex(8), None, "", text)
        if not self._records.swap([Swap(_ID, version, record)])[0]:
            problem = "the list of schedulers is locked in the store, or others keep changing it"
            raise LostRace(problem, {_ID: version})
        self._body = body


def _parse(record: Record) -> _RegistryBody:
    try:
        body = _RegistryBody(**json.loads(record.body))
        body.entries = {holder: _Member(*each) for holder, each in dict(body.entries).items()}
    except UNREADABLE:  # format 1 left the body empty
        return _RegistryBody(record.version)
    return body
