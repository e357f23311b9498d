"""What `Presence` reports."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, TypeAlias

from .._core.events import Gap


class Status(StrEnum):
    """Whether a user is connected, and if so, whether they are paying attention."""

    ONLINE = "online"
    AWAY = "away"
    OFFLINE = "offline"


@dataclass(frozen=True, slots=True)
class StatusChanged:
    """A user's status changed."""

    user: Any
    status: Status
    previous: Status


@dataclass(frozen=True, slots=True)
class RoomEvent:
    room: Any
    user: Any


@dataclass(frozen=True, slots=True)
class MemberJoined(RoomEvent):
    """A user entered a room."""

    status: Status = field(default=Status.ONLINE, compare=False, repr=False, kw_only=True)
    """The user's status then, which the room's subscribers had no way to hear."""


@dataclass(frozen=True, slots=True)
class MemberLeft(RoomEvent):
    """A user left a room, or the device that held the membership went."""


@dataclass(frozen=True, slots=True)
class TypingStarted(RoomEvent):
    """A user began to type in a room."""


@dataclass(frozen=True, slots=True)
class TypingStopped(RoomEvent):
    """A user stopped typing in a room, or `typing_for` ran out."""


Change: TypeAlias = StatusChanged | MemberJoined | MemberLeft | TypingStarted | TypingStopped
PresenceEvent: TypeAlias = Change | Gap
