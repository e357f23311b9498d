"""The rule for the feed, which is the rule for a key, told in other words."""

from typing import Any

from .._core.durations import NEVER
from ._events import Down, FeedLost, FeedRestored, Health, Recovered
from ._rules import Transition
from ._settings import Options
from ._state import Feed, Times, Watch

FEED = None
"""The feed's key, which no caller may use."""

HEARTBEAT = Transition.heartbeat, None


# The inputs that only a stored feed takes. Each has one argument.
DECLARE, DECLARE_IF_ABSENT, GREET = "declare", "declare if absent", "greet"


def new_feed(now: int, wall: int) -> Feed:
    return Feed(Watch(wall, wall, now))


def step_feed(
    feed: Feed, options: Options, times: Times, now: int, heard: list[tuple[int, int]]
) -> list[Any]:
    """Take heartbeats, each as a moment and a wall time, and go on to `now`. Return the events."""
    if not options.feed_timeout:
        feed.watch.due = NEVER
        return []
    own = Options(options.feed_timeout, remind_every=options.remind_every)
    change = Transition(FEED, feed.watch, own, None, times, now)
    for at, wall in heard:
        lost, was_down = feed.lost_at(options.feed_timeout), feed.watch.health is Health.DOWN
        change.take(HEARTBEAT, at, wall)
        if (was_down or lost <= at) and feed.watch.health is Health.UP:
            feed.add_outage(lost, now)
    change.finish()
    return [of_feed(event) for event in change.events]


def of_feed(event: Down[Any] | Recovered[Any]) -> FeedLost | FeedRestored:
    if isinstance(event, Down):
        return FeedLost(last_seen=event.last_seen, reminder=event.reminder)
    return FeedRestored(last_seen=event.last_seen, silent_for=event.silent_for)
