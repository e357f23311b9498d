"""Who hears what. A topic is a user, or is made of one of these, which no user can equal.

A user is their own topic, since contact lists hold millions of them. With an object for each entry,
one full garbage collection over 10,000 lists would stop the process for half a second.
"""

from collections.abc import Hashable, Iterable
from enum import Enum
from typing import Any


class Topic(Enum):
    ALL = "every event but the timeouts of devices"
    TIMEOUTS = "the timeouts of devices"
    ROOM = "with a room, as a pair: its events, and its members' status and info"

    __hash__ = object.__hash__  # which is several times quicker than an `Enum`'s


ALL, TIMEOUTS, ROOM = Topic


def of_user(user: Hashable, rooms: Iterable[Hashable]) -> tuple[Hashable, ...]:
    """Return the topics that hear of a user's status and info."""
    return ALL, user, *[(ROOM, room) for room in rooms]


def in_room(event: Any) -> tuple[Any, tuple[Hashable, ...]]:
    """Return an event of a room with the topics that hear it."""
    return event, (ALL, (ROOM, event.room))


def rooms_among(topics: Iterable[Any]) -> list[Hashable]:
    return [each[1] for each in topics if type(each) is tuple and each and each[0] is ROOM]
