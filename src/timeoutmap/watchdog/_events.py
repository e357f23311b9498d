"""What a `Watchdog` reports. Two events are equal if they are of one kind and have one key.

An event that comes from a store's log has an `id`, which is the same in every process and repeat.
"""

from abc import ABC
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum
from types import GenericAlias
from typing import TYPE_CHECKING, Generic, TypeAlias

from .._core.events import Gap, K, K_co
from ..schedule import Schedule


class Health(StrEnum):
    """How a key is doing. One that is `NEW` is expected, and has never been heard."""

    NEW = "new"
    UP = "up"
    LATE = "late"
    DOWN = "down"


@dataclass(frozen=True, slots=True)
class Late(Generic[K_co]):
    """A key has been silent for `late_after`. `last_seen` is `None` if it was never heard."""

    key: K_co
    last_seen: datetime | None = field(default=None, compare=False, kw_only=True)
    id: int | None = field(default=None, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class Down(Generic[K_co]):
    """A key has been silent for its timeout, or has failed.

    `reason` is what `fail` was given, or `None` for silence. `reminder` is 0 for the alarm itself,
    and then counts its repeats. `started` is when a run that hasn't ended began, if there is one.
    With a store, `id` is the same in every process and on a retry.
    """

    key: K_co
    last_seen: datetime | None = field(default=None, compare=False, kw_only=True)
    reason: str | None = field(default=None, compare=False, kw_only=True)
    reminder: int = field(default=0, compare=False, kw_only=True)
    started: datetime | None = field(default=None, compare=False, kw_only=True)
    id: int | None = field(default=None, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class Recovered(Generic[K_co]):
    """A key that was `previous`ly late or down was heard, at `last_seen`, after `silent_for`.

    `down_for` is how long it was down, which is zero if it was only late.
    """

    key: K_co
    last_seen: datetime | None = field(default=None, compare=False, kw_only=True)
    previous: Health = field(default=Health.DOWN, compare=False, kw_only=True)
    silent_for: timedelta = field(default=timedelta(0), compare=False, kw_only=True)
    down_for: timedelta = field(default=timedelta(0), compare=False, kw_only=True)
    id: int | None = field(default=None, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class FeedLost:
    """No key at all has been heard for `feed_timeout`. The other fields are as on `Down`."""

    key: None = field(default=None, repr=False)
    last_seen: datetime | None = field(default=None, compare=False, kw_only=True)
    reason: None = field(default=None, repr=False, kw_only=True)
    reminder: int = field(default=0, compare=False, kw_only=True)
    id: int | None = field(default=None, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class FeedRestored:
    """Some key was heard after `FeedLost`. The other fields are as on `Recovered`."""

    key: None = field(default=None, repr=False)
    last_seen: datetime | None = field(default=None, compare=False, kw_only=True)
    silent_for: timedelta = field(default=timedelta(0), compare=False, kw_only=True)
    id: int | None = field(default=None, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class Watched(Generic[K_co]):
    """A key as it stands. Times are in UTC."""

    key: K_co
    health: Health
    since: datetime
    """When it came to have this health."""
    last_seen: datetime | None
    timeout: float
    """The seconds now in force, whether they are its own, learnt, or the watchdog's."""
    deadline: datetime | None
    """When its silence will be too long. `None` if it is down, or its schedule has ended."""
    snoozed_until: datetime | None
    reason: str | None = field(default=None, compare=False, kw_only=True)
    """What `fail` was given, if no heartbeat has come since."""
    started: datetime | None = field(default=None, compare=False, kw_only=True)
    """When its run began, if no heartbeat or `fail` has come since `start`."""
    schedule: Schedule | None = field(default=None, compare=False, kw_only=True)


if TYPE_CHECKING:
    WatchdogEvent: TypeAlias = Late[K] | Down[K] | Recovered[K] | FeedLost | FeedRestored | Gap
else:
    # A real union can take type arguments or work in `isinstance`, but not both.
    class WatchdogEvent(ABC):  # noqa: B024
        """`Late | Down | Recovered | FeedLost | FeedRestored | Gap`."""

        __class_getitem__ = classmethod(GenericAlias)

    for _kind in Late, Down, Recovered, FeedLost, FeedRestored, Gap:
        WatchdogEvent.register(_kind)
