"""`Watchdog` as its users see it."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor
from datetime import datetime
from functools import partial
from typing import Any, Generic, overload

from typing_extensions import TypeVar

from .._core.clock import Clock, SystemClock
from .._core.deadlines import IndexName
from .._core.durations import Duration, nanoseconds, timestamp, to_datetime
from .._core.errors import InvalidType, InvalidValue, brief, one_of
from .._core.events import K, Stats
from .._core.logger import PASSWORDS
from .._core.retry import DEFAULT_RETRY, Retry
from .._engine import RuleRunner, Setup
from .._engine.local import LocalRunner
from .._map.mapping import KEEP, Unset, in_chunks
from .._map.pacer import Pauses
from .._runtime.drivers import DriverName
from .._runtime.listeners import Callback, Stream, Subscription
from .._runtime.runtime import ErrorHandler, Runtime, Service
from .._runtime.waiting import Awaiting, Blocking, Waiter, run_to_end, weakly
from .._runtime.windows import Gathering
from .._stores import StoreAddress
from .._stores.log import refuse_gaps
from ..schedule import Schedule
from ._board import ALARMS, ALL, ALL_CLEARS, GREETING, Board
from ._digest import Digest, lane_of
from ._events import Down, FeedLost, Health, WatchdogEvent, Watched
from ._in_memory import WatchdogRule
from ._rules import DECLARE, FEED, HEARTBEAT, WatchChange
from ._settings import IfNew, Options, check_changes, check_options, check_settings

T = TypeVar("T", default=Any)
OnAlarm = Callable[[Down[K] | FeedLost], T]
OnDigest = Callable[[Digest[K]], T]

LONGEST_REASON = 4096

_NOT_GIVEN: Any = ...


class Watchdog(Service, Generic[K]):
    """Watches keys that ought to be there, and keeps those that fall silent.

        fleet = Watchdog[str](timeout=3600)
        fleet.on_alarm(page)                  # it gets Down("pump")
        fleet.expect("pump", timeout=180)     # an alarm comes even if it never reports
        fleet.heartbeat("pump")
        fleet.watched(Health.DOWN)

    A key is any hashable value but `None`.

    Args:
        timeout: A key is down after this much silence. To join a stored watchdog, leave it out;
            this call then waits for the store, even on an event loop.
        late_after: A key is late after this much silence. For a key with another timeout, this
            scales in proportion.
        learn: Give each key without a timeout or schedule a shorter timeout, from its own gaps.
        remind_every: Repeat `Down` and `FeedLost` this often while they last.
        feed_timeout: If no key at all is heard for this long, blame the feed and not the keys.
        pauses: As on `TimeoutMap`. It is "forgive" for a new watchdog.
        store, name: Share it between processes, and let it outlive them. Writes are then
            buffered. The options above are stored too, and hold for all processes: one that is
            left out stays as it is, and `None` turns one off.
        lease, retry: For groups, as on `SharedTimeoutMap`.

    The other options are those of `TimeoutMap`.

    Raises:
        InvalidValue: There is no `timeout`, and no stored watchdog to join.
        StoreUnavailable: There is no `timeout`, and the store is down.
    """

    def __init__(
        self,
        timeout: Duration | Unset = KEEP,
        *,
        late_after: Duration | Unset | None = KEEP,
        learn: bool | Unset | None = KEEP,
        remind_every: Duration | Unset | None = KEEP,
        feed_timeout: Duration | Unset | None = KEEP,
        pauses: Pauses | None = None,
        store: StoreAddress | None = None,
        name: str = "default",
        lease: Duration = 10,
        retry: Retry = DEFAULT_RETRY,
        frequency: Duration | None = None,
        index: IndexName = "sorted",
        driver: DriverName = "thread",
        executor: Executor | None = None,
        max_keys: int = 10_000_000,
        on_error: ErrorHandler | None = None,
        clock: Clock | None = None,
    ) -> None:
        said_pauses = KEEP if pauses is None else pauses
        values = timeout, late_after, learn, remind_every, feed_timeout, said_pauses
        given: dict[str, Any] = dict(zip(Options._fields, values, strict=True))
        changes = check_changes(given)
        if timeout is not KEEP:
            options = check_options(Options(**changes))
        elif store is None:
            raise InvalidValue("a watchdog needs a timeout, unless it joins one in a store")
        else:
            from ._stored.finding import stored_options

            options = stored_options(store, name)._replace(**changes)
            if "late_after" in changes:
                check_options(options)
        setup = Setup(store, name, options.pauses, lease, retry, frequency, index, max_keys)
        self._runtime = runtime = Runtime[Any](
            self, lane_of, driver=driver, executor=executor, on_error=on_error, clock=clock
        )
        self._is_stored = store is not None
        self._options: Callable[[], Options] = lambda: options
        self._runner: RuleRunner[Board]
        if store is None:
            self._runner = local = LocalRunner(
                runtime, partial(WatchdogRule, options), Board(), setup
            )
            if options.feed_timeout:
                local.begin_with(FEED)
        else:
            # A program that has no store shouldn't pay for importing these.
            from .._engine.stored import StoredRunner
            from ._stored import KIND, StoredWatchdog
            from ._stored.layout import restate_alarm

            rule = StoredWatchdog(options, name)
            self._options = lambda: rule.options
            declared = (pair for pair in changes.items() if type(given[pair[0]]) is not IfNew)
            self._runner = StoredRunner(
                runtime,
                rule,
                Board,
                setup,
                kind=KIND,
                timeout_ns=options.shortest,  # a lost feed or a late key is an alarm too
                shortest_ns=options.shortest,
                first=(DECLARE, tuple(declared)),
                restate=restate_alarm,
            )

    # Writes. Those that may add a key raise `MapFull` at `max_keys`.

    def heartbeat(self, key: K, seen_at: datetime | None = None) -> None:
        """Note that a key is up. One that is unknown is watched from now on.

        `seen_at` dates a heartbeat that was queued. It revives nothing if it is before the key's
        last heartbeat or failure, or so old that the key would be down again.
        """
        if key is None:
            _check(key)
        if seen_at is None:
            self._runner.heartbeat(key, HEARTBEAT)
        else:
            self._runner.heartbeat(key, (WatchChange.heartbeat, timestamp("seen_at", seen_at)))

    def expect(
        self,
        key: K,
        *,
        timeout: Duration | None = None,
        late_after: Duration | None = None,
        schedule: Schedule | None = None,
        max_duration: Duration | None = None,
    ) -> None:
        """Watch a key, so that an alarm comes even if it never reports.

        With a `schedule`, silence counts from the first slot after the last heartbeat. After a
        `start` the key has `max_duration` instead, which defaults to its timeout. Calling this
        again replaces the settings, and a key that is down stays down.

        Raises:
            InvalidValue: `late_after` isn't below the timeout, or a stored schedule has no zone.
        """
        settings = check_settings(
            timeout, late_after, schedule, max_duration, self._options(), self._is_stored
        )
        self._runner.write(_check(key), (WatchChange.expect, settings))

    def start(self, key: K) -> None:
        """Note that a run has begun. A heartbeat or `fail` must end it within `max_duration`.

        This is no heartbeat. It ignores a key that is unknown, down, or running already.
        """
        self._runner.write(_check(key), (WatchChange.start,))

    def fail(self, key: K, reason: str) -> None:
        """Take a key down at once, or if it is down, change its reason.

        The last 4,096 characters of the reason are kept.
        """
        if not isinstance(reason, str):
            raise InvalidType(f"reason must be a str, not {brief(reason)}")
        if (cut := len(reason) - LONGEST_REASON) > 0:
            # What a cut leaves of a password couldn't be masked, so the cut comes after it.
            near = PASSWORDS.finditer(reason, max(cut - LONGEST_REASON, 0))
            ends = (each.end() for each in near if each.start() < cut < each.end() < len(reason))
            reason = reason[next(ends, cut) :]
        self._runner.write(_check(key), (WatchChange.fail, reason))

    def snooze(self, key: K, duration: Duration) -> None:
        """Hold back a watched key's alarms for a while, after which any that is due comes.

        Heartbeats don't end a snooze. A `duration` of zero does.
        """
        span = nanoseconds("duration", duration, zero=True)
        self._runner.write(_check(key), (WatchChange.snooze, span))

    def snooze_all(self, duration: Duration) -> None:
        """Snooze every key, present and future, and the feed. A key's own snooze runs beside it."""
        span = nanoseconds("duration", duration, zero=True)
        self._runner.write(FEED, (WatchChange.snooze, span))

    def forget(self, key: K) -> None:
        """Stop watching a key, with no event. Its next heartbeat would begin anew."""
        self._runner.write(_check(key), (WatchChange.forget,))

    # Reads. With a store they come after our own writes, and raise `StoreUnavailable` in an outage.

    def get(self, key: K) -> Watched[K] | None:
        """Return how a key stands, or `None` if it isn't watched. A store costs a round trip."""
        return run_to_end(self._get(key, Blocking()))

    async def aget(self, key: K) -> Watched[K] | None:
        """Do what `get` does, without blocking the event loop."""
        return await self._get(key, Awaiting())

    def watched(self, health: Health | str | None = None) -> dict[K, Watched[K]]:
        """Return the keys that have some health, or all. A store costs a few round trips."""
        return run_to_end(self._watched(_health(health), Blocking()))

    async def awatched(self, health: Health | str | None = None) -> dict[K, Watched[K]]:
        """Do what `watched` does, without blocking the event loop."""
        return await self._watched(_health(health), Awaiting())

    async def _get(self, key: K, waiter: Waiter) -> Watched[K] | None:
        return (await self._runner.look_up([_check(key)], waiter, insist=True)).get(key)

    async def _watched(self, health: Health | None, waiter: Waiter) -> dict[K, Watched[K]]:
        runner, found = self._runner, dict[K, Watched[K]]()
        await runner.catch_up(waiter)
        keys = runner.read(None, lambda: runner.view.keys(health))
        # In memory, a long step would hold heartbeats up. On a store, each is a round trip.
        for chunk in in_chunks(keys, 1000 if self._is_stored else 200):
            found |= await runner.look_up(chunk, waiter, insist=True)
        return {key: each for key, each in found.items() if health in (None, each.health)}

    def stats(self) -> Stats:
        """Return the counts as of now. `timeouts` is how often a key has gone down."""
        return self._runner.stats()

    def sweep(self) -> int:
        """Issue the events that are due, and return how many keys that took down."""
        return self._runner.sweep()

    # Events.

    @overload
    def on_alarm(self, callback: OnAlarm[K, T], *, group: str | None = ...) -> OnAlarm[K, T]: ...
    @overload
    def on_alarm(self, *, group: str | None = ...) -> Callable[[OnAlarm[K, T]], OnAlarm[K, T]]: ...
    def on_alarm(self, callback: Any = _NOT_GIVEN, *, group: str | None = _NOT_GIVEN) -> Any:
        """Add a callback for `Down` and `FeedLost`, and return it. It is a decorator too.

        With a store, `group` is required. One process of a named group handles each alarm, at
        least once. A group that is new, or has missed events, first gets the alarms that stand.
        With `group=None`, this process hears them all.
        """
        if callback is _NOT_GIVEN:
            return partial(self.on_alarm, group=group)
        function = partial(refuse_gaps, self._runtime.accept("callback", callback))
        if (group := self._check_group(group)) is None:
            self._add(Callback(function, (ALARMS,)), group=None)
        else:
            member = Callback(function, (ALARMS, (GREETING, group)))
            self._runner.join_group(group, member, catches_up=True)
        return callback

    @overload
    def on_digest(
        self, callback: OnDigest[K, T], *, wait: Duration = ..., group: str | None = ...
    ) -> OnDigest[K, T]: ...
    @overload
    def on_digest(
        self, *, wait: Duration = ..., group: str | None = ...
    ) -> Callable[[OnDigest[K, T]], OnDigest[K, T]]: ...
    def on_digest(
        self, callback: Any = _NOT_GIVEN, *, wait: Duration = 10, group: str | None = _NOT_GIVEN
    ) -> Any:
        """Add a callback that gets one `Digest` for a burst, and return it. It is a decorator too.

        An alarm or an all-clear opens a window of `wait`, which only `close` cuts short. Calls
        don't overlap. `group` is as for `on_alarm`, but a group's call is retried until it
        succeeds, and later events join it meanwhile.
        """
        if callback is _NOT_GIVEN:
            return partial(self.on_digest, wait=wait, group=group)
        wait_ns, group = nanoseconds("wait", wait, zero=True), self._check_group(group)
        function = partial(refuse_gaps, self._runtime.accept("callback", callback, ("digest",)))
        member = Callback(function, (ALARMS, ALL_CLEARS))
        lane = f"on_digest {group or hex(id(member))}"
        gathering = Gathering(wait_ns, partial(weakly(self._make_digest), lane))
        if group is None:
            self._runtime.gather(member, gathering)
            self._mind_the_feed()
        else:
            self._runner.join_group(group, member, catches_up=True, gathering=gathering)
        return callback

    def _make_digest(self, lane: str, events: Sequence[Any]) -> Digest[K]:
        clock = self._runtime.clock or SystemClock()
        down = self._runtime.lock.read(lambda: self._runner.view.counts()[Health.DOWN])
        made = to_datetime(clock.origin() + clock.read())
        return Digest(tuple(events), down, made=made, _lane=lane)

    def subscribe(
        self,
        callback: Callable[[WatchdogEvent[K]], object],
        initial: bool = False,
        *,
        group: str | None = _NOT_GIVEN,
    ) -> Subscription:
        """Add a callback for all events. With a store, `group` is required, as for `on_alarm`.

        With `initial`, it first hears of each key that is late or down already, and of a lost feed.
        """
        if (group := self._check_group(group)) is not None and initial:
            raise InvalidValue("a group resumes where it stopped, so initial=True needs group=None")
        return self._add(
            Callback(self._runtime.accept("callback", callback), (ALL,), initial), group
        )

    def events(self, initial: bool = False, max_backlog: int = 10_000) -> Stream[WatchdogEvent[K]]:
        """Return what `subscribe` would give, as a stream for `for` or `async for`.

        A reader that falls more than `max_backlog` events behind loses them. It gets `Gap()`,
        then a fresh snapshot if `initial`, and then the events from that moment on.
        """
        stream = self._runtime.stream((ALL,), initial, max_backlog)
        self._mind_the_feed()
        return stream

    def _add(self, callback: Callback, group: str | None) -> Subscription:
        if group is not None:
            return self._runner.join_group(group, callback)
        subscription = self._runtime.subscribe(callback)
        self._mind_the_feed()
        return subscription

    def _mind_the_feed(self) -> None:
        if self._options().feed_timeout:  # it may never come up, and then no write would start us
            self._runtime.start_if_possible()

    def _check_group(self, group: str | None) -> str | None:
        if group is _NOT_GIVEN and self._is_stored:
            raise InvalidType(
                'with a store, pass group="a name" to have one process handle each event, '
                "or group=None to hear them all in this one"
            )
        return None if group is _NOT_GIVEN else group


def count_by_health(watchdog: Watchdog[Any]) -> dict[Health, int]:
    """Return what a scrape of metrics wants, without describing each key."""
    runner = watchdog._runner  # noqa: SLF001
    return runner.read(None, lambda: runner.view.counts())


def subscribe_from_alarms(
    watchdog: Watchdog[Any], callback: Callable[[Any], object], group: str
) -> None:
    """Give a group all events, but begin, as `on_alarm` does, with the alarms that stand."""
    member = Callback(callback, (ALL, (GREETING, group)))
    watchdog._runner.join_group(group, member, catches_up=True)  # noqa: SLF001


def _check(key: Hashable) -> Hashable:
    if key is None:
        raise InvalidValue("a watchdog's key can't be None, which stands for the feed in events")
    return key


def _health(health: Health | str | None) -> Health | None:
    return None if health is None else Health(one_of("health", health, [h.value for h in Health]))
