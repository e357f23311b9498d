"""Chat presence: online, away and offline, rooms, typing, and several devices per person."""

from .._core.events import name_after as _name_after
from ._events import (
    Contact,
    DeviceTimedOut,
    InfoChanged,
    MemberJoined,
    MemberLeft,
    PresenceEvent,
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

_name_after(
    __name__,
    DeviceTimedOut,
    InfoChanged,
    MemberJoined,
    MemberLeft,
    Status,
    StatusChanged,
    TypingStarted,
    TypingStopped,
)
