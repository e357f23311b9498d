"""The keys that ought to be there: which are down, and since when."""

from .._core.naming import adopt_public_names as _adopt_public_names
from ._events import Down, FeedLost, FeedRestored, Health, Late, Recovered, WatchdogEvent, Watched
from ._watchdog import Watchdog

__all__ = [
    "Down",
    "FeedLost",
    "FeedRestored",
    "Health",
    "Late",
    "Recovered",
    "Watchdog",
    "WatchdogEvent",
    "Watched",
]

_adopt_public_names(globals())
