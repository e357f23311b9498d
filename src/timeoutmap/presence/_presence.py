"""`Presence` as its users see it."""

from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from dataclasses import astuple
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, cast

from .._core.arguments import one_of
from .._core.clock import Clock, check_clock
from .._core.durations import MILLISECOND_NS, Duration, nanoseconds, to_datetime
from .._core.errors import InvalidType, InvalidValue
from .._core.index import IndexName
from .._core.stats import Stats
from .._memory.pacer import Pauses
from .._runner.local import LocalRunner
from .._runtime.bus import Callback, Stream, Subscription
from .._runtime.drivers import DriverName
from .._runtime.runtime import ErrorHandler, Runtime
from .._runtime.service import Service
from ._events import PresenceEvent, Status
from ._roster import Roster
from ._rules import Person, PresenceRule, Timing, Transition

if TYPE_CHECKING:
    from .._runner.stored import StoredRunner


class Presence(Service):
    """Who is online, away or typing, in which rooms, and on which devices.

    Users, rooms and devices are any hashable values. Give each connection its own `device`;
    without one, a call is about the user's single unnamed device.

    Args:
        timeout: A device goes this long after its last heartbeat.
        away_after: A user is away after this long without activity, or never with `None`.
        typing_for: Typing stops this long after the last call of `typing`.
        linger: A device goes this long after `disconnect`, so a quick reconnect gives no event.
        remember: How long `last_seen` is kept after a user goes offline.
        store, name: Share it between processes, as `SharedTimeoutMap` does. Writes are then
            buffered, and reads come from a local copy; after `flush` it shows our own writes.

    The other options are those of `TimeoutMap`. `max_keys` counts the users who are not offline.
    """

    def __init__(
        self,
        timeout: Duration = 30,
        *,
        away_after: Duration | None = 300,
        typing_for: Duration = 6,
        linger: Duration = 5,
        remember: Duration = timedelta(days=1),
        store: object = None,
        name: str = "default",
        frequency: Duration | None = None,
        index: IndexName = "sorted",
        driver: DriverName = "thread",
        executor: Executor | None = None,
        pauses: Pauses = "forgive",
        max_keys: int = 10_000_000,
        on_error: ErrorHandler | None = None,
        clock: Clock | None = None,
    ) -> None:
        timing = Timing(
            nanoseconds("timeout", timeout),
            None if away_after is None else nanoseconds("away_after", away_after),
            nanoseconds("typing_for", typing_for),
            nanoseconds("linger", linger, zero=True),
            nanoseconds("remember", remember),
        )
        check_clock(clock)
        self._runtime = runtime = Runtime[PresenceEvent](
            self,
            _lane_of,
            driver=driver,
            executor=executor,
            on_error=on_error,
            by_clock=bool(clock and clock.manual),
        )
        self._runner: LocalRunner[Person] | StoredRunner
        if store is None:
            self._runner = LocalRunner(
                runtime,
                PresenceRule(timing),
                Roster(),
                frequency=frequency,
                index=index,
                pauses=pauses,
                max_keys=max_keys,
                clock=clock,
            )
        elif clock is not None or one_of("pauses", pauses, ("forgive", "count")) != "forgive":
            raise InvalidValue("with a store, its clock decides and pauses are forgiven")
        else:
            self._runner = _run_on_store(runtime, timing, store, name, frequency, max_keys)

    # Writes.

    def heartbeat(self, user: Hashable, device: Hashable = None, away: bool = False) -> None:
        """Note that a device is still connected, and whether it says that its user is away."""
        if type(away) is not bool:
            raise InvalidType(f"away must be True or False, not {away!r}")
        self._runner.heartbeat(user, (Transition.heartbeat, device, away))

    def activity(self, user: Hashable, device: Hashable = None) -> None:
        """Note a heartbeat, and that the person did something."""
        self._runner.write(user, (Transition.activity, device))

    def disconnect(self, user: Hashable, device: Hashable = None) -> None:
        """Note a clean close. The device goes after `linger`, unless it returns."""
        self._runner.write(user, (Transition.disconnect, device))

    def join(self, room: Hashable, user: Hashable, device: Hashable = None) -> None:
        """Enter a room. This is activity. With a `device`, the membership ends when that goes."""
        self._runner.write(user, (Transition.join, _room(room), device))

    def leave(self, room: Hashable, user: Hashable, device: Hashable = None) -> None:
        """End one device's membership of a room, or without a `device`, all of the user's."""
        self._runner.write(user, (Transition.leave, _room(room), device))

    def typing(self, room: Hashable, user: Hashable, device: Hashable = None) -> None:
        """Note that a user is typing, member or not. This is activity."""
        self._runner.write(user, (Transition.typing, _room(room), device))

    def stop_typing(self, room: Hashable, user: Hashable, device: Hashable = None) -> None:
        """Note that a user has stopped typing, on whichever device."""
        self._runner.write(user, (Transition.stop_typing, _room(room)))

    # Reads.

    @property
    def _roster(self) -> Roster:
        return cast(Roster, self._runner.view)

    def status(self, user: Hashable) -> Status:
        """Return a user's status. Someone unknown is offline."""
        return self._runner.read(
            lambda: [user], lambda: self._roster.statuses.get(user, Status.OFFLINE)
        )

    def last_seen(self, user: Hashable) -> datetime | None:
        """Return when a user last gave a sign of life, in UTC, unless that has been forgotten.

        With a store, this is the one read that takes a round trip.
        """
        runner = self._runner
        if isinstance(runner, LocalRunner):
            person = runner.read_state(user, lambda person: person)
            return to_datetime(runner.wall_ns(person.seen)) if person else None
        from ._stored import Stored

        text = runner.fetch(user)
        return to_datetime(Stored.decode(text).seen * MILLISECOND_NS) if text else None

    def devices(self, user: Hashable) -> set[Any]:
        """Return a user's devices. The unnamed one is `None`."""
        if isinstance(self._runner, LocalRunner):
            return self._runner.read_state(
                user, lambda person: {*(person.devices if person else ())}
            )
        return self._runner.read_details(user, lambda devices: {*(devices or ())})

    def users(self) -> dict[Any, Status]:
        """Return everyone who is not offline."""
        return self._runner.read(None, lambda: self._roster.statuses.copy())

    def members(self, room: Hashable) -> dict[Any, Status]:
        """Return a room's members."""
        return self._runner.read(
            lambda: self._roster.members.get(room, ()), lambda: self._roster.statuses_in(room)
        )

    def typists(self, room: Hashable) -> set[Any]:
        """Return who is typing in a room."""

        def typists() -> set[Any]:
            return {*self._roster.typists.get(room, ())}

        return self._runner.read(typists, typists)

    def stats(self) -> Stats:
        """Return the counts as of now, with users for keys."""
        return self._runner.stats()

    def sweep(self) -> int:
        """Fire the timers that are due. Return how many users that took offline for silence."""
        return self._runner.sweep()

    # Events.

    def subscribe(
        self,
        callback: Callable[[PresenceEvent], object],
        initial: bool = False,
        *,
        room: Hashable = None,
    ) -> Subscription:
        """Add a callback for all events, or for a `room`'s and its members' `StatusChanged`.

        With `initial`, it first gets the events that lead from nothing to the present state.
        """
        function = self._runtime.accept("callback", callback)
        return self._runtime.subscribe(Callback(function, _topics(room), initial))

    def events(
        self, initial: bool = False, max_backlog: int = 10_000, *, room: Hashable = None
    ) -> Stream[PresenceEvent]:
        """Return what `subscribe` would give, as a stream. See `TimeoutMap.events`."""
        return self._runtime.stream(_topics(room), initial, max_backlog)


def _room(room: Hashable) -> Hashable:
    if room is None:
        raise InvalidValue("room must name a room, not None")
    return room


def _topics(room: Hashable) -> tuple[Hashable]:
    hash(room)
    return (room,)


def _lane_of(event: object) -> Hashable:
    return getattr(event, "user", None)


def _run_on_store(
    runtime: Runtime[Any],
    timing: Timing,
    store: object,
    name: str,
    frequency: Duration | None,
    max_keys: int,
) -> "StoredRunner":
    # A program that has no store shouldn't pay for importing these.
    from .._runner.stored import StoredRunner
    from .._sharing.steps import milliseconds
    from .._stores.protocols import Terms
    from ._stored import StoredPresence

    timing_ms = Timing(*(span_ns and milliseconds(span_ns) for span_ns in astuple(timing)))
    return StoredRunner(
        runtime,
        StoredPresence(timing_ms),
        Roster,
        store=store,
        name=name,
        terms=Terms("presence", "forgive"),
        key_name="user",
        shortest_ns=timing.shortest,
        frequency=frequency,
        max_keys=max_keys,
    )
