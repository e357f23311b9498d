"""`Presence` as its users see it."""

from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from datetime import datetime, timedelta
from operator import methodcaller
from typing import Any

from .._core.clock import Clock
from .._core.durations import Duration, nanoseconds, to_datetime
from .._core.errors import InvalidType, InvalidValue
from .._runtime.engine import IndexName, Pauses
from .._runtime.listeners import Subscription
from .._runtime.service import Describe, DriverName, ErrorHandler
from .._runtime.streams import Stream
from ._events import PresenceEvent, Status
from ._roster import Roster
from ._rules import Timing, Turn
from ._steps import PresenceCore


class Presence(PresenceCore):
    """Who is online, away or typing, in which rooms, and on which devices.

    Users, rooms and devices are any hashable values. Give each connection its own `device`;
    without one, a call is about the user's single unnamed device.

    Args:
        timeout: A device goes this long after its last heartbeat.
        away_after: A user is away after this long without activity, or never with `None`.
        typing_for: Typing stops this long after the last call of `typing`.
        linger: A device goes this long after `disconnect`, so a quick reconnect gives no event.
        remember: How long `last_seen` is kept after a user goes offline.

    The other options are those of `TimeoutMap`. `max_keys` counts the users who are not offline.
    """

    __slots__ = ()

    def __init__(
        self,
        timeout: Duration = 30,
        *,
        away_after: Duration | None = 300,
        typing_for: Duration = 6,
        linger: Duration = 5,
        remember: Duration = timedelta(days=1),
        frequency: Duration | None = None,
        index: IndexName = "sorted",
        driver: DriverName = "thread",
        executor: Executor | None = None,
        pauses: Pauses = "forgive",
        max_keys: int = 10_000_000,
        on_error: ErrorHandler | None = None,
        clock: Clock | None = None,
    ) -> None:
        self._timing = timing = Timing(
            nanoseconds("timeout", timeout),
            None if away_after is None else nanoseconds("away_after", away_after),
            nanoseconds("typing_for", typing_for),
            nanoseconds("linger", linger, zero=True),
            nanoseconds("remember", remember),
        )
        self._roster, self._arrivals = Roster(), 0
        # The shortest timer sets the poller's pace, so no new timer can come before the next poll.
        timers = timing.timeout, timing.away_after, timing.typing_for, timing.linger
        super().__init__(
            min(filter(None, timers)),
            frequency=frequency,
            index=index,
            driver=driver,
            executor=executor,
            pauses=pauses,
            max_keys=max_keys,
            on_error=on_error,
            clock=clock,
        )

    # Writes.

    def heartbeat(self, user: Hashable, device: Hashable = None, away: bool = False) -> None:
        """Note that a device is still connected, and whether it says that its user is away."""
        if type(away) is not bool:
            raise InvalidType(f"away must be True or False, not {away!r}")
        self._step(self._beat, (user, device, away), True)

    def activity(self, user: Hashable, device: Hashable = None) -> None:
        """Note a heartbeat, and that the person did something."""
        self._write(user, Turn.activity, device)

    def disconnect(self, user: Hashable, device: Hashable = None) -> None:
        """Note a clean close. The device goes after `linger`, unless it returns."""
        self._write(user, Turn.disconnect, device)

    def join(self, room: Hashable, user: Hashable, device: Hashable = None) -> None:
        """Enter a room. This is activity. With a `device`, the membership ends when that goes."""
        self._write(user, Turn.join, _room(room), device)

    def leave(self, room: Hashable, user: Hashable, device: Hashable = None) -> None:
        """End one device's membership of a room, or without a `device`, all of the user's."""
        self._write(user, Turn.leave, _room(room), device)

    def typing(self, room: Hashable, user: Hashable, device: Hashable = None) -> None:
        """Note that a user is typing, member or not. This is activity."""
        self._write(user, Turn.typing, _room(room), device)

    def stop_typing(self, room: Hashable, user: Hashable, device: Hashable = None) -> None:
        """Note that a user has stopped typing, on whichever device."""
        self._write(user, Turn.stop_typing, _room(room))

    def _write(self, user: Hashable, call: Callable[..., None], *args: Hashable) -> None:
        hash((user, args))  # fail now, not halfway through a rule
        self._step(self._apply, (user, call, args), True)

    # Reads.

    def status(self, user: Hashable) -> Status:
        """Return a user's status. Someone unknown is offline."""
        return self._read(lambda: [user], lambda: self._roster.statuses.get(user, Status.OFFLINE))

    def last_seen(self, user: Hashable) -> datetime | None:
        """Return when a user last gave a sign of life, in UTC, unless that has been forgotten."""
        person = self._read(lambda: [user], lambda: self._table.values.get(user))
        return to_datetime(self._time.wall(person.seen)) if person else None

    def devices(self, user: Hashable) -> set[Any]:
        """Return a user's devices. The unnamed one is `None`."""
        return self._read(
            lambda: [user], lambda: {*getattr(self._table.values.get(user), "devices", ())}
        )

    def users(self) -> dict[Any, Status]:
        """Return everyone who is not offline."""
        self._catch_up()
        return self._read(tuple, lambda: self._roster.statuses.copy())

    def members(self, room: Hashable) -> dict[Any, Status]:
        """Return a room's members, in the order of their joining."""
        return self._read(
            lambda: self._roster.members.get(room, ()), lambda: self._roster.statuses_in(room)
        )

    def typists(self, room: Hashable) -> set[Any]:
        """Return who is typing in a room."""

        def typists() -> set[Any]:
            return {*self._roster.typists.get(room, ())}

        return self._read(typists, typists)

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
        return self._subscribe(callback, [room], _describer(room, initial))

    def events(
        self, initial: bool = False, max_backlog: int = 10_000, *, room: Hashable = None
    ) -> Stream[PresenceEvent]:
        """Return what `subscribe` would give, as a stream. See `TimeoutMap.events`."""
        return self._stream([room], _describer(room, initial), max_backlog)


def _room(room: Hashable) -> Hashable:
    if room is None:
        raise InvalidValue("room must name a room, not None")
    return room


def _describer(room: Hashable, initial: bool) -> Describe | None:
    hash(room)
    return methodcaller("_describe", room) if initial else None
