"""What a `StoreView` returns. None of it holds a value, a job's params or a user's info."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from .._core.events import Stats
from ..schedule import PastRun

OVERDUE_SECONDS = 2
"""What is due for longer than this isn't merely waiting for the next poll."""

LONG_CALL_SECONDS = 60
"""No run counts as stuck, and no callback as slow, until it has taken longer than this."""

JOB_STATES = (
    "scheduled",
    "running",
    "stuck",
    "paused",
    "failing",
    "retrying",
    "overdue",
    "ended",
    "unreadable",
)

TROUBLE_KINDS = (
    "feed_lost",
    "down",
    "lost",
    "stopped",
    "pausing",
    "unpolled",
    "overdue",
    "no_handler",
    "retrying",
    "slow",
    "jobs_stuck",
    "jobs_failing",
    "jobs_overdue",
    "jobs_unreadable",
    "late",
)
"""The most urgent comes first."""


@dataclass(frozen=True, slots=True)
class Trouble:
    """Something that needs attention in the map, or the set of jobs, called `name`."""

    kind: str
    """One of "feed_lost", "down", "lost", "stopped", "pausing", "unpolled", "overdue", "late",
    "no_handler", "retrying", "slow", and "jobs_" with "stuck", "failing", "overdue" or
    "unreadable"."""
    name: str
    message: str
    """What is wrong, such as "3 keys are down"."""
    count: int
    examples: tuple[Any, ...] = ()
    """A few of the keys, or of the jobs' ids."""
    since: datetime | None = None
    group: str | None = None


@dataclass(frozen=True, slots=True)
class GroupInfo:
    """A named group of a shared map."""

    name: str
    lag: int
    """How many logged events it has yet to finish, including those that wait for a retry."""
    active: bool
    """Whether a process holds its lease."""
    retrying: int = 0
    """How many events wait for a retry, or behind one that does."""
    slow_since: datetime | None = None
    """If its callback has kept events waiting for over a minute, when that began."""
    lost: int = 0
    """How many events it has given up. This goes back to 0 after a day without a loss."""
    last_lost: datetime | None = None


@dataclass(frozen=True, slots=True)
class MapInfo:
    """A stored map, whose `kind` is "map", "presence" or "watchdog"."""

    name: str
    kind: str
    pauses: str
    keys: int
    """As in `stats()`: the keys or the users who are present, or the keys that are watched."""
    joins: int
    timeouts: int
    removals: int
    stalls: int
    groups: tuple[GroupInfo, ...]
    counts: dict[str, int] = field(default_factory=dict, hash=False)
    """The keys by each `status` that `StoreView.keys` takes for this kind, zeros included."""
    stopped_since: datetime | None = None
    """If it forgives pauses and nothing polls it, when its time stopped."""
    overdue_since: datetime | None = None
    """If a deadline has passed and nothing has acted on it, when the earliest did."""
    feed_lost_since: datetime | None = None

    def stats(self) -> Stats:
        """Return the counts, with the greatest lag of a group as the backlog."""
        lag = max((group.lag for group in self.groups), default=0)
        return Stats(self.keys, self.joins, self.timeouts, self.removals, lag, 0, self.stalls)


@dataclass(frozen=True, slots=True)
class KeyInfo:
    """A key of a map, a user of a presence, or a key of a watchdog."""

    key: Any
    last_seen: datetime | None
    """`None` only for a watchdog's key that has never been heard."""
    remaining: float | None
    """The seconds that a map's key has left. They are negative if it is overdue."""
    status: str | None = None
    """A user's status, a watched key's health, "overdue", or `None` for a map's present key."""
    # The rest are for a watchdog's keys, and are as on `Watched`.
    since: datetime | None = None
    timeout: float | None = None
    deadline: datetime | None = None
    snoozed_until: datetime | None = None
    reason: str | None = None
    started: datetime | None = None
    schedule: str | None = None
    """The schedule, in words."""


@dataclass(frozen=True, slots=True)
class KeyPage:
    """Some keys. Pass `next` as the `position` for more; it is "" after the last page."""

    keys: list[KeyInfo]
    next: str


@dataclass(frozen=True, slots=True)
class EventInfo:
    """A logged event, without its value. The key of an event of a watchdog's feed is `None`."""

    event: str
    key: Any
    time: datetime
    """When it was logged, which for a timeout may be long after the key fell silent."""
    last_seen: datetime | None = None
    reason: str | None = None
    reminder: int = 0
    """As on `Down`: 0 for an alarm itself, and then the number of its repeat."""
    back: bool = False
    """For a map's timeout, whether the key is in the map again."""


@dataclass(frozen=True, slots=True)
class EventPage:
    """Some events, newest first. `next` is as on `KeyPage`."""

    events: list[EventInfo]
    next: str


@dataclass(frozen=True, slots=True)
class OutageInfo:
    """A time for which a watched key was down."""

    began: datetime
    ended: datetime | None
    """When the key was heard again, or forgotten. `None` if it is still down."""
    reason: str | None
    """The first that `fail` gave in that time, masked. `None` if there was only silence."""


@dataclass(frozen=True, slots=True)
class KeyStory:
    """One key: how it stands, a page of its own events, and a watched key's latest 100 outages."""

    key: Any
    state: KeyInfo | None
    """`None` if the map doesn't have the key now."""
    events: list[EventInfo]
    next: str
    outages: list[OutageInfo]
    settings: dict[str, float] = field(hash=False)
    """The seconds of `late_after` and `max_duration`, if a watched key has its own."""


@dataclass(frozen=True, slots=True)
class RunInfo(PastRun):
    """An entry of a job's history, with its error masked."""

    duration: float
    outcome: str
    """Either "succeeded" or "failed"."""


@dataclass(frozen=True, slots=True)
class JobInfo:
    """A stored job. Its times are in its own zone, which `zone` names."""

    id: str
    task: str
    states: tuple[str, ...]
    """Any of "paused", "running", "stuck", "failing", "retrying" and "overdue"; or else one of
    "scheduled", "ended" and "unreadable"."""
    schedule: str = ""
    zone: str = ""
    next_run: datetime | None = None
    retry_at: datetime | None = None
    """When a failed attempt is to be tried again."""
    last_run: datetime | None = None
    last_error: str | None = None
    paused: bool = False
    running: bool = False
    overdue: float = 0.0
    runs: int = 0
    missed: int = 0
    history: tuple[RunInfo, ...] = ()
    """Newest first."""


@dataclass(frozen=True, slots=True)
class JobPage:
    """Some jobs, in the order of their ids. `total` counts the matches on all the pages."""

    jobs: list[JobInfo]
    next: str
    total: int


@dataclass(frozen=True, slots=True)
class JobSetInfo:
    """The jobs of the schedulers that have one `name`."""

    name: str
    jobs: int
    counts: dict[str, int] = field(hash=False)
    """The jobs in each state, zeros included. A job may be in several."""


@dataclass(frozen=True, slots=True)
class Overview:
    """A whole store. All is well if there is no `trouble`; the most urgent comes first."""

    time: datetime
    trouble: list[Trouble]
    maps: list[MapInfo]
    job_sets: list[JobSetInfo]
