"""Running the rules on people who are kept in a store, one row each.

A row holds a person's state as JSON, with the news of the change that led to it. A writer reads
it, applies the rules, and stores the result if no one else got in first. A change that others can
see goes into the log in the same step. Rooms and devices stay encoded while the rules run.
"""

import json
import secrets
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

from .._core.errors import MapFull, StoreUnavailable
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
            devices=dict(data["devices"]),
            away=frozenset(data["away"]),
            closing=frozenset(data["closing"]),
            rooms={room: tuple(holders) for room, holders in data["rooms"].items()},
            typing=data["typing"],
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
                "rooms": person.rooms,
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


def _perhaps_stored(turn: Turn, token: str) -> None:
    """Stands in a user's calls after those of a write whose reply was lost."""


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
            # In a run of heartbeats and activity, or of any one call, a repeat replaces its like.
            for place in range(len(older) - 1, -1, -1):
                if older[place] == call:
                    del older[place]
                    break
                if not {older[place][0], call[0]} <= {Turn.heartbeat, Turn.activity}:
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
        token = secrets.token_hex(4)
        outcomes = [self._run(k, texts.get(k, ""), writes[k], now, wall, token) for k in writes]
        try:
            stored = self._keys.revise([revision for revision, _ in outcomes], self._leash)
        except StoreUnavailable:
            for revision, _ in outcomes:
                if revision.logged:
                    writes[revision.key].append((_perhaps_stored, (token,)))
            raise
        timeouts = 0
        for (revision, timed_out), done in zip(outcomes, stored, strict=True):
            if done:
                del writes[revision.key]
                timeouts += timed_out
        return timeouts

    def _run(
        self, key: str, old: str, calls: list[Call], now: int, wall: int, token: str
    ) -> tuple[Revision, bool]:
        person, seen, tokens = Person(), wall, list[str]()
        try:
            if old:
                person, seen, _, _, tokens = Stored.decode(old)
        except UNREADABLE:
            log.exception("the stored presence of %s is unreadable, and starts afresh", key)
        devices, last_sign = set(person.devices), person.seen
        turn = Turn(None, person, self._timing, now)
        marks = [(_perhaps_stored, (each,)) for each in tokens]
        done = max((place for place, call in enumerate(calls) if call in marks), default=0)
        for call, args in calls[done:]:
            call(turn, *args)
        news = [_encode_event(*item) for item in turn.news]
        deadline, logged = (
            person.next_timer(self._timing),
            bool(news or devices != {*person.devices}),
        )
        seen, tokens = seen if person.seen == last_sign else wall, [*tokens, *[token] * logged][-4:]
        state = Stored(person, seen, news, turn.timed_out, tokens)
        new = state.encode() if deadline > now or logged else ""
        return Revision(key, old, new, max(deadline, now), logged), turn.timed_out
