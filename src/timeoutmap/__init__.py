"""Notice silence: a mapping whose keys leave, and are reported, when their heartbeats stop.

`TimeoutMap` and `Presence` are here. `Watchdog` is in `timeoutmap.watchdog`, `SharedTimeoutMap` in
`timeoutmap.shared`, and `Scheduler` in `timeoutmap.schedule`.
"""

from ._core.clock import Clock, Follower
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
from ._core.events import Event, Gap, Joined, KeyEvent, Removed, Stats, TimeOut
from ._core.naming import adopt_public_names as _adopt_public_names
from ._core.retry import Retry
from ._map import TimeoutMap
from ._map.mapping import ExpiringMapping, Unset
from ._runtime.bus import Inbox, Stream, Subscription
from ._runtime.service import HasRuntime, Service
from ._stores import RedisClient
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

_adopt_public_names(
    globals(),
    Clock,
    ExpiringMapping,
    Follower,
    HasRuntime,
    Inbox,
    KeyEvent,
    RedisClient,
    Service,
    Unset,
)
