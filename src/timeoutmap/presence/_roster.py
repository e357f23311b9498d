"""Who is where, built from the events alone. So a snapshot plus the events equals it."""

from collections.abc import Hashable, Iterator
from typing import Any

from .._runner import News
from .._runtime.bus import Batch
from ._events import (
    Change,
    MemberJoined,
    MemberLeft,
    Status,
    StatusChanged,
    TypingStarted,
    TypingStopped,
)

Rooms = dict[Hashable, dict[Hashable, None]]  # each room's users, in the order of their coming


class Roster:
    """It holds no one who is offline, and no empty room."""

    __slots__ = ("members", "statuses", "typists")

    def __init__(self) -> None:
        self.statuses: dict[Any, Status] = {}
        self.members: Rooms = {}
        self.typists: Rooms = {}

    def apply(self, event: Change) -> None:
        if isinstance(event, StatusChanged):
            if event.status is Status.OFFLINE:
                del self.statuses[event.user]
            else:
                self.statuses[event.user] = event.status
            return
        rooms = self.members if isinstance(event, MemberJoined | MemberLeft) else self.typists
        if isinstance(event, MemberJoined | TypingStarted):
            rooms.setdefault(event.room, {})[event.user] = None
        else:
            del rooms[event.room][event.user]
            if not rooms[event.room]:
                del rooms[event.room]

    def __len__(self) -> int:
        return len(self.statuses)

    def is_live(self, key: Hashable) -> bool:
        return key in self.statuses

    def correct(self, key: Hashable, history: list[Change]) -> News:
        for rooms in self.members, self.typists:
            for room in [room for room, users in rooms.items() if not users]:
                del rooms[room]
        right = Roster()
        for event in history:
            right.apply(event)
        old, new = (each.statuses.get(key, Status.OFFLINE) for each in (self, right))
        rooms_now, typing_now = (
            [room for room, users in rooms.items() if key in users]
            for rooms in (self.members, self.typists)
        )
        changed: News = [(StatusChanged(key, new, old), tuple(rooms_now))] * (old is not new)
        ends = [TypingStopped(room, key) for room in typing_now if room not in right.typists]
        left = [MemberLeft(room, key) for room in rooms_now if room not in right.members]
        came = [MemberJoined(r, key, status=new) for r in right.members if r not in rooms_now]
        began = [TypingStarted(room, key) for room in right.typists if room not in typing_now]
        return [
            *((event, (event.room,)) for event in (*ends, *left)),
            *changed,
            *((event, (event.room,)) for event in (*came, *began)),
        ]

    def statuses_in(self, room: Hashable) -> dict[Any, Status]:
        return {user: self.statuses[user] for user in self.members.get(room, ())}

    def describe(self, topics: tuple[Hashable, ...]) -> Batch[Change]:
        """Return the events that lead from nothing to a room's state, or with `None`, to all."""
        (room,) = topics
        statuses = self.statuses.copy() if room is None else self.statuses_in(room)
        members, typists = (
            {name: [*rooms.get(name, ())] for name in (rooms if room is None else [room])}
            for rooms in (self.members, self.typists)
        )
        count = len(statuses) + sum(map(len, [*members.values(), *typists.values()]))
        return _as_events(statuses, members, typists), count


def _as_events(
    statuses: dict[Any, Status],
    members: dict[Hashable, list[Hashable]],
    typists: dict[Hashable, list[Hashable]],
) -> Iterator[Change]:
    for user, status in statuses.items():
        yield StatusChanged(user, status, Status.OFFLINE)
    for room, users in members.items():
        yield from (MemberJoined(room, user, status=statuses[user]) for user in users)
    for room, users in typists.items():
        yield from (TypingStarted(room, user) for user in users)
