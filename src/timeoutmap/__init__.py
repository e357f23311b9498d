"""Notice silence: a mapping whose keys leave, and are reported, when their heartbeats stop.

`TimeoutMap` and `Presence` are here. `Watchdog` is in `timeoutmap.watchdog`, `SharedTimeoutMap` in
`timeoutmap.shared`, and `Scheduler` in `timeoutmap.schedule`.
"""

from ._core.errors import (
    Closed,
    DataLost,
    IncompatibleStore,
    InvalidCall,
    InvalidType,
    InvalidValue,
    MapFull,
    StoreUnavailable,
    TimeoutMapError,
)
from ._core.events import Event, Gap, Joined, Removed, Stats, TimeOut
from ._core.events import name_after as _name_after
from ._core.retry import Retry
from ._map import TimeoutMap
from ._runtime.bus import Stream, Subscription
from .presence import (
    Contact,
    DeviceTimedOut,
    InfoChanged,
    MemberJoined,
    MemberLeft,
    Presence,
    PresenceEvent,
    Status,
    StatusChanged,
    TypingStarted,
    TypingStopped,
)

__all__ = [
    "Closed",
    "Contact",
    "DataLost",
    "DeviceTimedOut",
    "Event",
    "Gap",
    "IncompatibleStore",
    "InfoChanged",
    "InvalidCall",
    "InvalidType",
    "InvalidValue",
    "Joined",
    "MapFull",
    "MemberJoined",
    "MemberLeft",
    "Presence",
    "PresenceEvent",
    "Removed",
    "Retry",
    "Stats",
    "Status",
    "StatusChanged",
    "StoreUnavailable",
    "Stream",
    "Subscription",
    "TimeOut",
    "TimeoutMap",
    "TimeoutMapError",
    "TypingStarted",
    "TypingStopped",
]

_name_after(
    __name__,
    Closed,
    DataLost,
    IncompatibleStore,
    InvalidCall,
    InvalidType,
    InvalidValue,
    MapFull,
    StoreUnavailable,
    TimeoutMapError,
    Gap,
    Joined,
    Removed,
    TimeOut,
)
