"""A watchdog's keys in memory."""

from collections.abc import Hashable, Sequence
from typing import Any

from .._core.clock import Timeline
from .._core.durations import LONGEST_NS, MILLISECOND_NS
from .._engine import Input
from .._engine.local import Outcome
from ._board import as_news, event_of, history_of, standing_of
from ._events import Watched
from ._rules import FEED, HEARTBEAT, SIGNS_OF_LIFE, WatchChange, new_feed, step_feed
from ._settings import Options
from ._state import CAREFUL, LEARNING, UNDATED, Watch

_SHORTEST_PACED_NS = 100 * MILLISECOND_NS  # a learnt timeout mustn't make the poller spin


class WatchdogRule:
    """An input is a call of `WatchChange`, and its arguments. The feed's watch is a key's too."""

    signs_of_life = beginnings = SIGNS_OF_LIFE

    def __init__(self, options: Options, timeline: Timeline) -> None:
        self.shortest_ns, self.longest_ns = options.shortest, options.timeout
        self._options, self._timeline = options, timeline
        self._timeout, self._feed_timeout = options.timeout, options.feed_timeout
        now = timeline.now()
        self._feed = new_feed(now, timeline.wall(now))
        self._restored_at = self._feed.restored_at
        self._held: set[Hashable] = set()

    def step(
        self, key: Hashable, state: Watch | None, input: Input | None, now: int
    ) -> Outcome[Watch]:
        if key is FEED:
            events = self._step_feed(input, now)
            return _outcome(FEED, self._feed.watch, events, now, [*self._held] if input else ())
        change = self._transition(key, state, now)
        if input:
            change.take(input, now, self._timeline.wall(now))
        change.finish()
        watch, events, affected = change.watch, change.events, []
        if change.is_watched and watch.is_held:
            self._held.add(key)
        else:
            self._held.discard(key)
        if not change.is_watched:
            return _outcome(key, None, events, now)
        # The feed comes second. Its return releases the alarms that it held, and the key that
        # has just been heard mustn't be among them.
        is_heard = input and input[0] is WatchChange.heartbeat
        if is_heard and self._feed_timeout and (feed_events := self._step_feed(HEARTBEAT, now)):
            events, affected = feed_events + events, [FEED, *self._held]
        self.longest_ns = max(self.longest_ns, watch.settings.timeout)
        if change.span < self.shortest_ns:
            self.shortest_ns = min(self.shortest_ns, max(change.span, _SHORTEST_PACED_NS))
        return _outcome(key, watch, events, now, affected)

    def _step_feed(self, input: Input | None, now: int) -> list[Any]:
        feed, timeline = self._feed, self._timeline
        calls = [(input, now, timeline.wall(now))] if input else []
        events = step_feed(feed, self._options, timeline, now, calls)
        # A gap teaches nothing if it spans a lost feed, or a snooze of all keys.
        self._restored_at = max(feed.restored_at, feed.watch.snooze_ends(timeline, now))
        return events

    def refresh(self, state: Watch, heartbeat: Input, now: int) -> bool:
        if not (kind := state.heartbeat_kind):
            return False
        if self._feed_timeout:
            feed = self._feed.watch
            if now >= feed.heard + self._feed_timeout or not feed.heartbeat_kind:
                return False
            feed.heard, feed.seen = now, UNDATED
        heard, seen_at = state.heard, heartbeat[1]
        if seen_at is None or seen_at >= self._timeline.wall(now):
            state.heard, state.seen = now, UNDATED
        elif (now := self._timeline.moment(seen_at, now)) > heard:
            state.heard, state.seen = now, seen_at
        else:
            return False
        gaps = state.gaps
        if kind == LEARNING and gaps and self._timeline.paused_at < heard >= self._restored_at:
            before = gaps.learnt
            gaps.learn(now - heard, self._timeout)
            if not before and gaps.learnt:
                # Only the first learnt timeout can end before the runner would look at the key
                # again. The whole rule has to take this heartbeat, and set an earlier timer.
                state.heartbeat_kind = CAREFUL
                return False
        return True

    def held(self) -> list[Hashable]:
        return [FEED, *self._held] if self._feed.watch.is_held else [*self._held]

    def snapshot_detail(self, key: Hashable, state: Watch) -> Any:
        return event_of(key, state)

    def mend(self, key: Hashable, state: Watch, now: int) -> list[Any]:
        return history_of(key, self._transition(key, state, now).watch)

    def describe(self, key: Hashable, state: Watch) -> Watched[Any]:
        return self._transition(key, state, self._timeline.now()).describe()

    def _transition(self, key: Hashable, state: Watch | None, now: int) -> WatchChange:
        return WatchChange(key, state, self._options, self._feed, self._timeline, now)


def _outcome(
    key: Hashable,
    watch: Watch | None,
    events: list[Any],
    now: int,
    affected: Sequence[Hashable] = (),
) -> Outcome[Watch]:
    news, went_down = as_news(events)
    news.append((standing_of(key, watch), ()))
    due = min(watch.due, now + LONGEST_NS) if watch else 0
    return Outcome(watch, due, news, went_down, affected)
