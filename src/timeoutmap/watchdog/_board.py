"""The view of a watchdog: its keys by health, and the events that stand."""

from collections.abc import Callable, Hashable
from datetime import datetime
from typing import Any, NamedTuple

from .._core.durations import to_datetime
from .._engine import News
from .._runtime.bus import Batch
from ._events import Down, FeedLost, FeedRestored, Health, Recovered
from ._rules import FEED, of_feed, standing_event
from ._state import Watch

# The topics. A log of format 2 may have alarms for one group alone, on `GREETING` and its name.
ALL, ALARMS, GREETING = "all", "alarms", "greeting"
ALL_CLEARS = "all-clears"


class Standing(NamedTuple):
    """How a key now stands. This is news for the board alone, and no listener hears it."""

    key: Hashable
    health: Health | None = None  # `None` once it is forgotten
    event: Any = None
    seen: int | None = None

    @property
    def last_seen(self) -> datetime | None:
        return None if self.seen is None else to_datetime(self.seen)


def standing_of(key: Hashable, watch: Watch | None) -> Standing:
    if watch is None:
        return Standing(key)
    event = standing_event(key, watch)
    if key is FEED:
        return Standing(key, None, of_feed(event) if isinstance(event, Down) else None, watch.seen)
    return Standing(key, watch.shown, event, watch.seen)


def as_news(events: list[Any]) -> tuple[News, bool]:
    """Return the events with their topics, and whether a key has gone down."""
    news: News = []
    went_down = False
    for event in events:
        kind = type(event)
        if kind is Down or kind is FeedLost:
            news.append((event, (ALL, ALARMS)))
        elif kind is FeedRestored or (kind is Recovered and event.previous is Health.DOWN):
            news.append((event, (ALL, ALL_CLEARS)))
        else:
            news.append((event, (ALL,)))
        went_down |= kind is Down and not event.reminder
    return news, went_down


class Board:
    """A key is in exactly one of `by_health`, so listing a few costs the same among many."""

    def __init__(self) -> None:
        self.by_health: dict[Health, dict[Hashable, None]] = {health: {} for health in Health}
        self._size = 0
        self._departures = dict.fromkeys(Health, 0)  # since each dict was last made
        self._standing: dict[Hashable, Any] = {}

    def keys(self, health: Health | None) -> list[Hashable]:
        chosen = [self.by_health[health]] if health else self.by_health.values()
        return [key for keys in chosen for key in keys]

    def counts(self) -> dict[Health, int]:
        return {health: len(keys) for health, keys in self.by_health.items()}

    def apply(self, event: Any) -> None:
        if type(event) is Standing:
            key, health, standing, _ = event
            if health is None or key not in self.by_health[health]:
                self._move(key, health)
            if standing is None:
                self._standing.pop(key, None)
            else:
                self._standing[key] = standing

    def _move(self, key: Hashable, health: Health | None) -> None:
        for old, keys in self.by_health.items():
            if key in keys:
                del keys[key]
                self._size -= 1
                # A dict keeps the places of the keys that have left it, and a listing walks them.
                self._departures[old] += 1
                if self._departures[old] > 4 * len(keys) + 64:
                    self.by_health[old], self._departures[old] = dict(keys), 0
                break
        if health is not None:
            self.by_health[health][key] = None
            self._size += 1

    def is_live(self, key: Hashable) -> bool:
        new, up, late, down = self.by_health.values()
        return key in up or key in down or key in new or key in late

    def __len__(self) -> int:
        return self._size

    def describe(
        self, topics: tuple[Hashable, ...], seen_ns: Callable[[Hashable], int]
    ) -> Batch[Any]:
        return iter([*self._standing.values()]), len(self._standing)

    def correct(self, key: Hashable, history: list[Any]) -> News:
        self._size = sum(self.counts().values())  # a move may have been cut short
        standing = history[0] if history else Standing(key)
        told, untold = self._standing.get(key), list[Any]()
        if told and standing.health is Health.UP:
            previous = Health.DOWN if isinstance(told, Down) else Health.LATE
            untold.append(Recovered(key, last_seen=standing.last_seen, previous=previous))
        elif told and key is FEED and not standing.event:
            untold.append(FeedRestored(last_seen=standing.last_seen))
        elif standing.event and standing.event != told:
            untold.append(standing.event)
        return [*as_news(untold)[0], (standing, ())]
