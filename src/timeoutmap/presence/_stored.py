"""Running the rules on people who are kept in a store, one row each.

A row holds a person's state as JSON, with the news of the change that led to it. A writer reads
it, applies the rules, and stores the result if no one else got in first. A change that others can
see goes into the log in the same step. Rooms and devices stay encoded while the rules run.
"""

import json
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

from .._core.errors import MapFull
from .._runtime.delivery import log
from .._stores.codec import UNREADABLE, decode_key, dumps
from .._stores.protocols import Keys, Revision
from ..shared._outbox import Outbox
from ._events import (
    Change,
    MemberJoined,
    MemberLeft,
    Status,
    StatusChanged,
    TypingStarted,
    TypingStopped,
)
from ._rules import News, Person, Timing, Turn

Call: TypeAlias = tuple[Callable[..., None], tuple[Any, ...]]

_ROOM_EVENTS = {kind.__name__: kind for kind in (MemberLeft, TypingStarted, TypingStopped)}


class Stored(NamedTuple):
    person: Person
    seen: int  # the person's `seen` in wall time
    news: list[list[Any]]
    timed_out: bool

    @classmethod
    def decode(cls, text: str) -> "Stored":
        data = json.loads(text)
        seen, active, left = data["times"]
        person = Person(
            Status(data["status"]),
            seen,
            active,
            left,
            devices=dict(data["devices"]),
            away=frozenset(data["away"]),
            closing=frozenset(data["closing"]),
            rooms={room: tuple(holders) for room, holders in data["rooms"].items()},
            typing=data["typing"],
        )
        return cls(person, data["seen"], data["news"], data["timed_out"])

    def encode(self) -> str:
        person = self.person
        return dumps(
            {
                "status": person.status,
                "times": [person.seen, person.active, person.left],
                "devices": list(person.devices.items()),
                "away": list(person.away),
                "closing": list(person.closing),
                "rooms": person.rooms,
                "typing": person.typing,
                "seen": self.seen,
                "news": self.news,
                "timed_out": self.timed_out,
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


class Calls(Outbox[list[Call]]):
    """Each user's buffered calls, in order."""

    def __init__(self, limit: int, keys: Keys, timing: Timing, leash: int) -> None:
        super().__init__(limit)
        self._keys, self._timing, self._leash = keys, timing, leash

    def add(self, key: str, write: list[Call]) -> None:
        if len(self._waiting.get(key, ())) >= self._limit:
            raise MapFull(f"max_keys is {self._limit}, and that many calls await the store")
        super().add(key, write)

    def _merge(self, older: list[Call], newer: list[Call]) -> list[Call]:
        for call in newer:
            # In a run of heartbeats, or of any one call, only the last of each device's matters.
            for place in range(len(older) - 1, -1, -1):
                if older[place] == call:
                    del older[place]
                    break
                if not older[place][0] is call[0] is Turn.heartbeat:
                    break
            older.append(call)
        return older

    def _deliver(self, writes: dict[str, list[Call]]) -> None:
        while writes:
            self.revise(writes)

    def revise(self, writes: dict[str, list[Call]]) -> int:
        """Try once, and delete from `writes` what was stored. Return how many users timed out."""
        now, wall, rows = self._keys.get(list(writes))
        texts = {row.key: row.value for row in rows}
        outcomes = [self._run(key, texts.get(key, ""), writes[key], now, wall) for key in writes]
        stored = self._keys.revise([revision for revision, _ in outcomes], self._leash)
        timeouts = 0
        for (revision, timed_out), done in zip(outcomes, stored, strict=True):
            if done:
                del writes[revision.key]
                timeouts += timed_out
        return timeouts

    def _run(
        self, key: str, old: str, calls: list[Call], now: int, wall: int
    ) -> tuple[Revision, bool]:
        person, seen = Person(), wall
        try:
            if old:
                person, seen, _, _ = Stored.decode(old)
        except UNREADABLE:
            log.exception("the stored presence of %s is unreadable, and starts afresh", key)
        devices, last_sign = set(person.devices), person.seen
        turn = Turn(None, person, self._timing, now)
        for call, args in calls:
            call(turn, *args)
        news = [_encode_event(*item) for item in turn.news]
        deadline, logged = (
            person.next_timer(self._timing),
            bool(news or devices != {*person.devices}),
        )
        state = Stored(person, seen if person.seen == last_sign else wall, news, turn.timed_out)
        new = state.encode() if deadline > now or logged else ""
        return Revision(key, old, new, max(deadline, now), logged), turn.timed_out
