"""Who is where, built from the events alone. So a snapshot plus the events equals it."""

import json
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from .._engine import News
from .._runtime.listeners import Batch
from .._stores.codec import dumps
from ._events import (
    ALL,
    InfoChanged,
    MemberJoined,
    MemberLeft,
    RoomEvent,
    Status,
    StatusChanged,
    TypingStarted,
    TypingStopped,
    in_room,
    of_user,
    rooms_among,
    status_changed,
)

OFFLINE = Status.OFFLINE

Rooms = dict[Hashable, dict[Hashable, None]]  # each room's users, in the order of their coming


class Roster:
    """Apart from `infos`, it holds no one who is offline. It holds no empty room."""

    __slots__ = ("infos", "members", "statuses", "typists")

    def __init__(self) -> None:
        self.statuses: dict[Any, Status] = {}
        self.infos: dict[Hashable, str] = {}  # as JSON, so that no listener can change it
        self.members: Rooms = {}
        self.typists: Rooms = {}

    def __len__(self) -> int:
        return len(self.statuses)

    def is_live(self, key: Hashable) -> bool:
        return key in self.statuses

    def statuses_in(self, room: Hashable) -> dict[Any, Status]:
        statuses = self.statuses
        return {user: statuses[user] for user in self.members.get(room, ())}

    def apply(self, event: Any) -> None:
        kind = type(event)
        if kind is StatusChanged and event.status is OFFLINE:
            del self.statuses[event.user]
        elif kind is StatusChanged:
            self.statuses[event.user] = event.status
        elif kind is InfoChanged and event.info is None:
            self.infos.pop(event.user, None)
        elif kind is InfoChanged:
            self.infos[event.user] = dumps(event.info)
        elif isinstance(event, RoomEvent):
            rooms = self.members if kind is MemberJoined or kind is MemberLeft else self.typists
            if kind is MemberJoined or kind is TypingStarted:
                rooms.setdefault(event.room, {})[event.user] = None
            else:
                del rooms[event.room][event.user]
                if not rooms[event.room]:
                    del rooms[event.room]

    def describe(self, topics: tuple[Any, ...], seen_ns: Callable[[Hashable], int]) -> Batch[Any]:
        rooms: list[Hashable] | None = None
        if topics and topics[0] is ALL:
            statuses, infos = self.statuses.copy(), self.infos.copy()
        else:
            rooms = rooms_among(topics[:1])
            users = self.members.get(rooms[0], ()) if rooms else topics
            statuses = {user: self.statuses[user] for user in users if user in self.statuses}
            infos = {user: self.infos[user] for user in users if user in self.infos}
        members, typists = (
            {room: [*among.get(room, ())] for room in (among if rooms is None else rooms)}
            for among in (self.members, self.typists)
        )
        count = len(statuses) + len(infos) + sum(map(len, [*members.values(), *typists.values()]))
        sightings = list(map(seen_ns, statuses))

        def events() -> Iterator[Any]:  # which runs later, and so may use only the copies
            for (user, status), seen in zip(statuses.items(), sightings, strict=True):
                yield status_changed(user, status, OFFLINE, seen)
            for room, users in members.items():
                for user in users:
                    yield MemberJoined(room, user, status=statuses[user])
                    if rooms and user in infos:
                        yield InfoChanged(user, json.loads(infos.pop(user)))
            yield from (InfoChanged(user, json.loads(text)) for user, text in infos.items())
            for room, users in typists.items():
                yield from (TypingStarted(room, user) for user in users)

        return events(), count

    def correct(self, key: Hashable, history: list[Any]) -> News:
        for rooms in self.members, self.typists:
            for room in [room for room, users in rooms.items() if not users]:
                del rooms[room]
        right = Roster()
        for event in history:
            right.apply(event)
        old, new = (each.statuses.get(key, OFFLINE) for each in (self, right))
        member_of, typing_in = (
            [room for room, users in rooms.items() if key in users]
            for rooms in (self.members, self.typists)
        )
        ended = [TypingStopped(room, key) for room in typing_in if room not in right.typists]
        left = [MemberLeft(room, key) for room in member_of if room not in right.members]
        changed: list[Any] = [StatusChanged(key, new, old)] * (old is not new)
        if (info := right.infos.get(key)) != self.infos.get(key):
            changed.append(InfoChanged(key, info and json.loads(info)))
        came = [MemberJoined(r, key, status=new) for r in right.members if r not in member_of]
        began = [TypingStarted(room, key) for room in right.typists if room not in typing_in]
        return [
            *map(in_room, (*ended, *left)),
            *((event, of_user(key, member_of)) for event in changed),
            *map(in_room, (*came, *began)),
        ]
