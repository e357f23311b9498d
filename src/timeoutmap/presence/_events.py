"""What `Presence` reports, and who hears it."""

from abc import ABC
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, StrEnum
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic, TypeAlias

from typing_extensions import TypeVar

from .._core.durations import to_datetime
from .._core.events import Gap

U = TypeVar("U", default=Any)
R = TypeVar("R", default=Any)
U_co = TypeVar("U_co", default=Any, covariant=True)
R_co = TypeVar("R_co", default=Any, covariant=True)


class Status(StrEnum):
    """Whether a user is connected, and if so, whether they are paying attention."""

    ONLINE = "online"
    AWAY = "away"
    OFFLINE = "offline"


class Sighting:
    """Holds `last_seen` outside a dataclass's fields, so that `asdict` of an event stays JSON."""

    __slots__ = ("_seen_ns",)

    _seen_ns: int | None

    @property
    def last_seen(self) -> datetime | None:
        """The user's last sign of life at that time, in UTC. `None` if no `Presence` issued it."""
        seen_ns = getattr(self, "_seen_ns", None)
        return None if seen_ns is None else to_datetime(seen_ns)


@dataclass(frozen=True, slots=True)
class StatusChanged(Sighting, Generic[U_co]):
    """A user's status changed."""

    user: U_co
    status: Status
    previous: Status

    def __reduce__(self) -> tuple[Any, ...]:
        # A dataclass copies and pickles only its fields, which would lose `last_seen`.
        seen_ns = getattr(self, "_seen_ns", None)
        return status_changed, (self.user, self.status, self.previous, seen_ns)


def status_changed(
    user: U, status: Status, previous: Status, seen_ns: int | None
) -> StatusChanged[U]:
    event = StatusChanged(user, status, previous)
    object.__setattr__(event, "_seen_ns", seen_ns)
    return event


@dataclass(frozen=True, slots=True)
class InfoChanged(Generic[U_co]):
    """A user has other info. It is `None` once it has been cleared, or forgotten."""

    user: U_co
    info: Any = field(hash=False)


@dataclass(frozen=True, slots=True)
class DeviceTimedOut(Generic[U_co]):
    """A device fell silent. Only `on_timeout` hears this. The unnamed device is `None`."""

    user: U_co
    device: Any


@dataclass(frozen=True, slots=True)
class RoomEvent(Generic[U_co, R_co]):
    room: R_co
    user: U_co


@dataclass(frozen=True, slots=True)
class MemberJoined(RoomEvent[U_co, R_co]):
    """A user entered a room."""

    status: Status = field(default=Status.ONLINE, compare=False, repr=False, kw_only=True)
    """The user's status then, which the room's subscribers had no way to hear."""


@dataclass(frozen=True, slots=True)
class MemberLeft(RoomEvent[U_co, R_co]):
    """A user left a room, or the device that held the membership went."""


@dataclass(frozen=True, slots=True)
class TypingStarted(RoomEvent[U_co, R_co]):
    """A user began to type in a room."""


@dataclass(frozen=True, slots=True)
class TypingStopped(RoomEvent[U_co, R_co]):
    """A user stopped typing in a room, or `typing_for` ran out."""


@dataclass(frozen=True, slots=True)
class Contact:
    """What a contact list shows of a user. One who is unknown is offline, and has neither."""

    status: Status
    last_seen: datetime | None
    info: Any = field(hash=False)


if TYPE_CHECKING:
    PresenceEvent: TypeAlias = (
        StatusChanged[U]
        | InfoChanged[U]
        | MemberJoined[U, R]
        | MemberLeft[U, R]
        | TypingStarted[U, R]
        | TypingStopped[U, R]
        | Gap
    )
else:
    # A real union can take type arguments or work in `isinstance`, but not both.
    class PresenceEvent(ABC):  # noqa: B024
        """`StatusChanged`, `InfoChanged`, the four events of a room, or `Gap`."""

        __class_getitem__ = classmethod(GenericAlias)

    for _kind in StatusChanged, InfoChanged, RoomEvent, Gap:
        PresenceEvent.register(_kind)


class Topic(Enum):
    """What a subscriber asks for is a user, or is made of one of these, which no user can equal.

    A user is their own topic, since contact lists hold millions of them. With an object for each
    entry, one full garbage collection over 10,000 lists would stop the process for half a second.
    """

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
