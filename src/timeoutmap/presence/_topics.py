"""Who hears what. A topic is a room, or one of these, which no room can equal."""

from collections.abc import Hashable, Iterable
from enum import Enum


class Topic(Enum):
    ALL = "every event but the timeouts of devices"
    TIMEOUTS = "the timeouts of devices"
    USER = "with a user, as a pair: their status and info"

    __hash__ = object.__hash__  # which is several times quicker than an `Enum`'s


ALL, TIMEOUTS, USER = Topic


def of_user(user: Hashable, rooms: Iterable[Hashable]) -> tuple[Hashable, ...]:
    """Return the topics that hear of a user's status and info."""
    return ALL, (USER, user), *rooms
