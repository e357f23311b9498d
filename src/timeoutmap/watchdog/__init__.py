"""The keys that ought to be there: which are down, and since when."""

from .._core.events import name_after as _name_after
from ._digest import Digest
from ._events import Down, FeedLost, FeedRestored, Health, Late, Recovered, WatchdogEvent, Watched
from ._watchdog import Watchdog

__all__ = [
    "Digest",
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

_name_after(__name__, Digest, Down, FeedLost, FeedRestored, Health, Late, Recovered)
