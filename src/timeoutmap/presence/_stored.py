"""Running the rules on people who are kept in a store, one row each.

A row holds a person's state as JSON, with the news of the change that led to it. A writer reads
it, applies the rules, and stores the result if no one else got in first. A change that others can
see goes into the log in the same step. Rooms and devices stay encoded while the rules run.
"""

import json
import secrets
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

from .._core.errors import StoreUnavailable
from .._core.logger import log
from .._runner import News, protocols
from .._sharing.steps import Steps
from .._stores.codec import UNREADABLE, decode_key, dumps, encode_key
from .._stores.protocols import Revision, StoreFull, Swept
from ._events import (
    Change,
    MemberJoined,
    MemberLeft,
    Status,
    StatusChanged,
    TypingStarted,
    TypingStopped,
)
from ._rules import Person, Timing, Transition
from ._small import Timers

Call: TypeAlias = tuple[Callable[..., None], tuple[Any, ...]]

_ROOM_EVENTS = {kind.__name__: kind for kind in (MemberLeft, TypingStarted, TypingStopped)}


class Stored(NamedTuple):
    person: Person
    seen: int  # the person's `seen` in wall time
    news: list[list[Any]]
    timed_out: bool
    writes: list[str]  # tokens of the last few changes, so that a writer can recognise its own

    @classmethod
    def decode(cls, text: str) -> "Stored":
        data = json.loads(text)
        seen, active, left = data["times"]
        person = Person(
            Status(data["status"]),
            seen,
            active,
            left,
            devices=Timers(dict(data["devices"])),
            away=set(data["away"]),
            closing=set(data["closing"]),
            rooms={room: set(holders) for room, holders in data["rooms"].items()},
            typing=Timers(data["typing"]),
        )
        return cls(person, data["seen"], data["news"], data["timed_out"], data["writes"])

    def encode(self) -> str:
        person = self.person
        return dumps(
            {
                "status": person.status,
                "times": [person.seen, person.active, person.left],
                "devices": list(person.devices.items()),
                "away": list(person.away),
                "closing": list(person.closing),
                "rooms": {room: list(holders) for room, holders in person.rooms.items()},
                "typing": person.typing,
                "seen": self.seen,
                "news": self.news,
                "timed_out": self.timed_out,
                "writes": self.writes,
            }
        )

    def devices(self) -> set[Any]:
        return {None if device is None else _decode(device) for device in self.person.devices}

    def latest(self, user: Hashable) -> News:
        """Return the news of the last change."""
        return [
            (_decode_event(user, kind, *details), tuple(map(decode_key, rooms)))
            for kind, rooms, *details in self.news
        ]

    def history(self, user: Hashable) -> list[Change]:
        """Return events that lead from nothing to this state."""
        person = self.person
        if not person.devices:
            return []
        return [
            StatusChanged(user, person.status, Status.OFFLINE),
            *(MemberJoined(_decode(room), user) for room in person.rooms),
            *(TypingStarted(_decode(room), user) for room in person.typing),
        ]


_decode: Callable[[Any], Any] = decode_key


def _encode_event(event: Change, rooms: tuple[Hashable, ...]) -> list[Any]:
    if isinstance(event, StatusChanged):
        return [type(event).__name__, rooms, event.status, event.previous]
    status = [event.status] if isinstance(event, MemberJoined) else []
    return [type(event).__name__, rooms, event.room, *status]


def _decode_event(user: Hashable, kind: str, first: str, second: str = "") -> Change:
    if kind == "StatusChanged":
        return StatusChanged(user, Status(first), Status(second))
    if kind == "MemberJoined":
        return MemberJoined(decode_key(first), user, status=Status(second))
    return _ROOM_EVENTS[kind](decode_key(first), user)


def _perhaps_stored(change: Transition, token: str) -> None:
    """Stands in a user's calls after those of a write whose reply was lost."""


class StoredPresence:
    """The rules as a runner on a store wants them. The timers are milliseconds."""

    def __init__(self, timing_ms: Timing) -> None:
        self._timing_ms = timing_ms

    def writes(self, steps: Steps) -> "Calls":
        return Calls(steps, self._timing_ms)

    def encode_input(self, input: protocols.Input) -> list[Call]:
        call, *names = input
        flags = [names.pop()] if call is Transition.heartbeat else []
        encoded = (None if name is None else encode_key(name, "room or device") for name in names)
        return [(call, (*encoded, *flags))]

    def latest(self, key: Hashable, text: str) -> protocols.Change:
        stored = Stored.decode(text)
        return protocols.Change(stored.devices(), stored.latest(key), stored.timed_out)

    def history(self, key: Hashable, text: str) -> protocols.Change:
        stored = Stored.decode(text)
        return protocols.Change(stored.devices(), [(e, ()) for e in stored.history(key)], False)


class Calls:
    """Each user's buffered calls, in order."""

    def __init__(self, steps: Steps, timing_ms: Timing) -> None:
        self._steps, self._timing = steps, timing_ms

    def count(self, write: list[Call]) -> int:
        return len(write)

    def weigh(self, write: list[Call]) -> int:
        return 0

    def sweep(self) -> Swept:
        swept = self._steps.sweep()
        if swept.due:
            self._revise({key: [] for key in swept.due})
            return self._steps.sweep()._replace(due=swept.due)
        return swept

    def merge(self, older: list[Call], newer: list[Call]) -> list[Call]:
        for call in newer:
            # In a run of heartbeats and activity, or of any one call, a repeat replaces its like.
            for place in range(len(older) - 1, -1, -1):
                if older[place] == call:
                    del older[place]
                    break
                if not {older[place][0], call[0]} <= {Transition.heartbeat, Transition.activity}:
                    break
            older.append(call)
        return older

    def deliver(self, batch: list[tuple[str, list[Call]]]) -> None:
        writes = dict(batch)
        try:
            while writes:
                self._revise(writes)
        finally:
            batch[:] = writes.items()

    def _revise(self, writes: dict[str, list[Call]]) -> None:
        """Try once, and delete from `writes` what was stored."""
        now, wall, rows = self._steps.keys.get(list(writes))
        texts, token = {row.key: row.value for row in rows}, secrets.token_hex(4)
        revisions = [self._run(k, texts.get(k, ""), writes[k], now, wall, token) for k in writes]
        try:
            self._store(revisions, writes, token)
        except StoreFull:  # new users wait for room, and the others mustn't look silent
            if not (known := [revision for revision in revisions if revision.old]):
                raise
            self._store(known, writes, token)

    def _store(self, revisions: list[Revision], writes: dict[str, list[Call]], token: str) -> None:
        try:
            stored = self._steps.revise(revisions)
        except StoreFull:
            raise
        except StoreUnavailable:
            for revision in revisions:
                if revision.logged:
                    writes[revision.key].append((_perhaps_stored, (token,)))
            raise
        for revision, done in zip(revisions, stored, strict=True):
            if done:
                del writes[revision.key]

    def _run(
        self, key: str, old: str, calls: list[Call], now: int, wall: int, token: str
    ) -> Revision:
        person, seen, tokens = Person(), wall, list[str]()
        try:
            if old:
                person, seen, _, _, tokens = Stored.decode(old)
        except UNREADABLE:
            log.exception("the stored presence of %s is unreadable, and starts afresh", key)
        devices, last_sign = set(person.devices), person.seen
        change = Transition(None, person, self._timing, now)
        marks = [(_perhaps_stored, (each,)) for each in tokens]
        done = max((place for place, call in enumerate(calls) if call in marks), default=0)
        for call, args in calls[done:]:
            call(change, *args)
        news = [_encode_event(*item) for item in change.news]
        deadline, logged = (
            person.next_timer(self._timing),
            bool(news or devices != {*person.devices}),
        )
        seen, tokens = seen if person.seen == last_sign else wall, [*tokens, *[token] * logged][-4:]
        state = Stored(person, seen, news, change.timed_out, tokens)
        new = state.encode() if deadline > now or logged else ""
        return Revision(key, old, new, max(deadline, now), logged)
