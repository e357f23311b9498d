"""The view of a watchdog: its keys by health, and which of them have an event that stands."""

from collections.abc import Callable, Hashable
from datetime import datetime
from typing import Any, NamedTuple

from .._engine import News
from .._runtime.listeners import Batch
from ._events import Down, FeedLost, FeedRestored, Health, Recovered
from ._rules import FEED, last_seen, of_feed, standing_event
from ._state import Watch

# The topics. A log of format 2 may have alarms for one group alone, on `GREETING` and its name.
ALL, ALARMS, GREETING = "all", "alarms", "greeting"
ALL_CLEARS = "all-clears"


class Standing(NamedTuple):
    """A key's health after a change. This is news for the board alone, and no listener hears it.

    It follows the change's events, so the board never counts as told what Ctrl-C has cut off.
    """

    key: Hashable
    health: Health | None = None  # as reads give it. The feed has none, nor has a forgotten key.
    told: Health | None = Health.NEW  # as the events have it, or `None` if that is unchanged
    last_seen: datetime | None = None  # only in a history, for an all-clear that was never given


def standing_of(key: Hashable, watch: Watch | None) -> Standing:
    if watch is None:
        return Standing(key)
    return Standing(key, None if key is FEED else watch.shown, watch.health)


def event_of(key: Hashable, watch: Watch) -> Any:
    """Return the event that stands for a key or for the feed, if one does."""
    event = standing_event(key, watch)
    return of_feed(event) if key is FEED and isinstance(event, Down) else event


def history_of(key: Hashable, watch: Watch) -> list[Any]:
    standing = standing_of(key, watch)._replace(last_seen=last_seen(watch))
    return [event, standing] if (event := event_of(key, watch)) else [standing]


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
        self._told: dict[Hashable, Health] = {}  # those that listeners take for late or down

    def keys(self, health: Health | None) -> list[Hashable]:
        chosen = [self.by_health[health]] if health else self.by_health.values()
        return [key for keys in chosen for key in keys]

    def counts(self) -> dict[Health, int]:
        return {health: len(keys) for health, keys in self.by_health.items()}

    def apply(self, event: Any) -> None:
        if type(event) is Standing:
            key, health, told, _ = event
            if health is None or key not in self.by_health[health]:
                self._move(key, health)
            if told is Health.LATE or told is Health.DOWN:
                self._told[key] = told
            elif told:
                self._told.pop(key, None)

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
        self, topics: tuple[Hashable, ...], event_of_key: Callable[[Hashable], Any]
    ) -> Batch[Any]:
        """A reason may change with no event, and a run hides a `Late`, so the states decide."""
        events = list(filter(None, map(event_of_key, self._told)))
        return iter(events), len(events)

    def correct(self, key: Hashable, history: list[Any]) -> News:
        self._size = sum(self.counts().values())  # a move may have been cut short
        *events, standing = history or [Standing(key)]
        told = self._told.get(key)
        if told is standing.told:
            events = []
        elif told and standing.health is Health.UP:
            events = [Recovered(key, last_seen=standing.last_seen, previous=told)]
        elif told and key is FEED:
            events = [FeedRestored(last_seen=standing.last_seen)]
        return [*as_news(events)[0], (standing, ())]
