"""Notice silence: a mapping whose keys leave, and are reported, when their heartbeats stop.

`TimeoutMap` and `Presence` are here. `Watchdog` is in `timeoutmap.watchdog`, `SharedTimeoutMap` in
`timeoutmap.shared`, and `Scheduler` in `timeoutmap.schedule`.
"""

from typing import TYPE_CHECKING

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
from ._map import TimeoutMap
from ._runtime.listeners import Stream, Subscription

if TYPE_CHECKING:
    from ._core.retry import Retry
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
else:  # hidden from type checkers, which would otherwise accept any name

    def __getattr__(name: str) -> object:
        """Import what a map doesn't need at its first use, in a way that PyInstaller can follow."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "Retry":
            from ._core import retry as home
        else:
            from . import presence as home
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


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
