"""Chat presence: online, away and offline, rooms, typing, and several devices per person."""

from .._core.naming import adopt_public_names as _adopt_public_names
from ._events import (
    Contact,
    DeviceTimedOut,
    InfoChanged,
    MemberJoined,
    MemberLeft,
    PresenceEvent,
    RoomEvent,
    Sighting,
    Status,
    StatusChanged,
    TypingStarted,
    TypingStopped,
)
from ._presence import Presence

__all__ = [
    "Contact",
    "DeviceTimedOut",
    "InfoChanged",
    "MemberJoined",
    "MemberLeft",
    "Presence",
    "PresenceEvent",
    "Status",
    "StatusChanged",
    "TypingStarted",
    "TypingStopped",
]

_adopt_public_names(globals(), RoomEvent, Sighting)
