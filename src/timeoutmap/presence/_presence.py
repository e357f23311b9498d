"""`Presence` as its users see it."""

from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from datetime import datetime, timedelta
from operator import methodcaller
from typing import TYPE_CHECKING, Any

from .._core.arguments import one_of
from .._core.clock import Clock
from .._core.durations import Duration, nanoseconds, to_datetime
from .._core.errors import InvalidType, InvalidValue
from .._core.stats import Stats
from .._runtime.engine import IndexName, Pauses
from .._runtime.face import Face
from .._runtime.listeners import Describe, Subscription
from .._runtime.service import DriverName, ErrorHandler
from .._runtime.streams import Stream
from ._events import PresenceEvent, Status
from ._local import LocalPresence
from ._rules import Timing, Turn

if TYPE_CHECKING:
    from ._shared import SharedPresence


class Presence(Face):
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
        options: dict[str, Any] = {
            "frequency": frequency,
            "driver": driver,
            "executor": executor,
            "max_keys": max_keys,
            "on_error": on_error,
        }
        self._core: LocalPresence | SharedPresence
        if store is None:
            self._core = LocalPresence(timing, index=index, pauses=pauses, clock=clock, **options)
        elif clock is not None or one_of("pauses", pauses, ("forgive", "count")) != "forgive":
            raise InvalidValue("with a store, its clock decides and pauses are forgiven")
        else:
            from . import _shared

            self._core = _shared.SharedPresence(timing, store=store, name=name, **options)

    # Writes.

    def heartbeat(self, user: Hashable, device: Hashable = None, away: bool = False) -> None:
        """Note that a device is still connected, and whether it says that its user is away."""
        if type(away) is not bool:
            raise InvalidType(f"away must be True or False, not {away!r}")
        self._core.heartbeat(user, device, away)

    def activity(self, user: Hashable, device: Hashable = None) -> None:
        """Note a heartbeat, and that the person did something."""
        self._core.write(user, Turn.activity, device)

    def disconnect(self, user: Hashable, device: Hashable = None) -> None:
        """Note a clean close. The device goes after `linger`, unless it returns."""
        self._core.write(user, Turn.disconnect, device)

    def join(self, room: Hashable, user: Hashable, device: Hashable = None) -> None:
        """Enter a room. This is activity. With a `device`, the membership ends when that goes."""
        self._core.write(user, Turn.join, _room(room), device)

    def leave(self, room: Hashable, user: Hashable, device: Hashable = None) -> None:
        """End one device's membership of a room, or without a `device`, all of the user's."""
        self._core.write(user, Turn.leave, _room(room), device)

    def typing(self, room: Hashable, user: Hashable, device: Hashable = None) -> None:
        """Note that a user is typing, member or not. This is activity."""
        self._core.write(user, Turn.typing, _room(room), device)

    def stop_typing(self, room: Hashable, user: Hashable, device: Hashable = None) -> None:
        """Note that a user has stopped typing, on whichever device."""
        self._core.write(user, Turn.stop_typing, _room(room))

    # Reads.

    def status(self, user: Hashable) -> Status:
        """Return a user's status. Someone unknown is offline."""
        core = self._core
        return core.read(lambda: [user], lambda: core.roster.statuses.get(user, Status.OFFLINE))

    def last_seen(self, user: Hashable) -> datetime | None:
        """Return when a user last gave a sign of life, in UTC, unless that has been forgotten.

        With a store, this is the one read that takes a round trip.
        """
        seen = self._core.last_seen(user)
        return None if seen is None else to_datetime(seen)

    def devices(self, user: Hashable) -> set[Any]:
        """Return a user's devices. The unnamed one is `None`."""
        return self._core.devices(user)

    def users(self) -> dict[Any, Status]:
        """Return everyone who is not offline."""
        return self._core.read(None, lambda: self._core.roster.statuses.copy())

    def members(self, room: Hashable) -> dict[Any, Status]:
        """Return a room's members."""
        core = self._core
        return core.read(
            lambda: core.roster.members.get(room, ()), lambda: core.roster.statuses_in(room)
        )

    def typists(self, room: Hashable) -> set[Any]:
        """Return who is typing in a room."""

        def typists() -> set[Any]:
            return {*self._core.roster.typists.get(room, ())}

        return self._core.read(typists, typists)

    def stats(self) -> Stats:
        """Return the counts as of now, with users for keys."""
        return self._core.stats()

    def sweep(self) -> int:
        """Fire the timers that are due. Return how many users that took offline for silence."""
        return self._core.sweep()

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
        return self._core._subscribe(callback, [room], _describer(room, initial))

    def events(
        self, initial: bool = False, max_backlog: int = 10_000, *, room: Hashable = None
    ) -> Stream[PresenceEvent]:
        """Return what `subscribe` would give, as a stream. See `TimeoutMap.events`."""
        return self._core._stream([room], _describer(room, initial), max_backlog)


def _room(room: Hashable) -> Hashable:
    if room is None:
        raise InvalidValue("room must name a room, not None")
    return room


def _describer(room: Hashable, initial: bool) -> Describe | None:
    hash(room)
    return methodcaller("_describe", room) if initial else None
