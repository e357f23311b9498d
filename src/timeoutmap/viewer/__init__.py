"""Look into a store. Looking creates nothing, runs no job, and moves no map's time."""

from ._records import (
    EventInfo,
    EventPage,
    GroupInfo,
    JobInfo,
    JobPage,
    JobSetInfo,
    KeyInfo,
    KeyPage,
    KeyStory,
    MapInfo,
    OutageInfo,
    Overview,
    RunInfo,
    Trouble,
)
from ._view import StoreView

__all__ = [
    "EventInfo",
    "EventPage",
    "GroupInfo",
    "JobInfo",
    "JobPage",
    "JobSetInfo",
    "KeyInfo",
    "KeyPage",
    "KeyStory",
    "MapInfo",
    "OutageInfo",
    "Overview",
    "RunInfo",
    "StoreView",
    "Trouble",
]
