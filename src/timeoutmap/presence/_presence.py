"""`Presence` as its users see it."""

import json
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Executor
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Generic, overload

from typing_extensions import TypeVar

from .._core.clock import Clock, SystemClock
from .._core.deadlines import IndexName
from .._core.durations import Duration, nanoseconds
from .._core.errors import InvalidType, InvalidValue, brief, one_of
from .._core.events import Stats
from .._core.retry import DEFAULT_RETRY, Retry
from .._engine import RuleRunner, Setup
from .._engine.local import LocalRunner
from .._map.pacer import Pauses
from .._runtime.drivers import DriverName
from .._runtime.listeners import Callback, Stream, Subscription
from .._runtime.runtime import ErrorHandler, Runtime, Service
from .._runtime.waiting import Awaiting, Blocking, run_to_end
from .._stores import StoreAddress
from .._stores.codec import encode_value
from .._stores.log import refuse_gaps
from ._events import ALL, ROOM, TIMEOUTS, Contact, DeviceTimedOut, PresenceEvent, R, Status, U
from ._in_memory import PresenceRule, connected_devices
from ._roster import Roster
from ._rules import OFFLINE, Timing, Transition

T = TypeVar("T", default=Any)
OnDeviceTimeout = Callable[[DeviceTimedOut[U]], T]

_LONGEST_INFO = 4096
_HEARTBEAT = Transition.heartbeat
_UNKNOWN = Contact(OFFLINE, None, None)

_as_typed = partial(json.dumps, ensure_ascii=False, separators=(",", ":"))


class Presence(Service, Generic[U, R]):
    """Who is online, away or typing, in which rooms, and on which devices.

        chat = Presence[str, str](timeout=30)
        chat.subscribe(print, users=["ann", "bob"], initial=True)  # a contact list
        chat.join("lobby", "ann", device="phone")
        chat.heartbeat("ann", device="phone")                      # every 10 s

    Users, rooms and devices are any hashable values. Give each connection its own `device`;
    without one, a call is about the user's single unnamed device.

    Args:
        timeout: A device goes this long after its last heartbeat.
        away_after: A user is away after this long without activity, or never with `None`.
        typing_for: Typing stops this long after the last call of `typing`.
        linger: A device goes this long after `disconnect`, so a quick reconnect gives no event.
        remember: How long `last_seen` and the info are kept after a user goes offline.
        store, name: Share it between processes, as `SharedTimeoutMap` does. Writes are then
            buffered, and reads come from a local copy; after `flush` it shows our own writes.
        lease, retry: For groups, as on `SharedTimeoutMap`.

    The other options are those of `TimeoutMap`. `max_keys` counts the users who are not offline.
    With a store it also limits the writes that wait for it.
    """

    def __init__(
        self,
        timeout: Duration = 30,
        *,
        away_after: Duration | None = 300,
        typing_for: Duration = 6,
        linger: Duration = 5,
        remember: Duration = timedelta(days=1),
        store: StoreAddress | None = None,
        name: str = "default",
        lease: Duration = 10,
        retry: Retry = DEFAULT_RETRY,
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
        one_of("pauses", pauses, ("forgive", "count"))
        setup = Setup(store, name, pauses, lease, retry, frequency, index, max_keys)
        self._runtime = runtime = Runtime[Any](
            self, _lane_of, driver=driver, executor=executor, on_error=on_error, clock=clock
        )
        self._runner: RuleRunner[Roster]
        self._devices_of: Callable[[Any], set[Any]]  # which reads a state in the runner's form
        if store is None:
            self._runner = LocalRunner(runtime, partial(PresenceRule, timing), Roster(), setup)
            self._devices_of = connected_devices
        elif pauses != "forgive":
            raise InvalidValue("a Presence with a store always forgives pauses; leave out pauses")
        else:
            # A program that has no store shouldn't pay for importing these.
            from .._engine.stored import StoredRunner
            from ._stored import StoredPresence, devices_of
            from ._stored.layout import Rewinder

            self._runner = StoredRunner(
                runtime,
                StoredPresence(timing, (runtime.clock or SystemClock()).read),
                Roster,
                setup,
                kind="presence",
                timeout_ns=timing.timeout,
                shortest_ns=timing.shortest,
                known_at=Rewinder().known_at,
            )
            self._devices_of = devices_of

    # Writes. Those that begin something raise `MapFull` while `max_keys` events await callbacks.

    def heartbeat(self, user: U, device: Hashable = None, away: bool = False) -> None:
        """Note that a device is still connected, and whether it says that its user is away."""
        if away is not False and away is not True:
            raise InvalidType(f"away must be True or False, not {away!r}")
        self._runner.heartbeat(user, (_HEARTBEAT, device, away))

    def activity(self, user: U, device: Hashable = None) -> None:
        """Note a heartbeat, and that the person did something."""
        self._runner.write(user, (Transition.activity, device))

    def disconnect(self, user: U, device: Hashable = None, linger: Duration | None = None) -> None:
        """Note a clean close. The device goes after the usual `linger`, or this one.

        Without `device`, this closes only the unnamed device.
        For a device that lingers already, only a `linger` that ends sooner has any effect.
        """
        linger_ns = None if linger is None else nanoseconds("linger", linger, zero=True)
        self._runner.write(user, (Transition.disconnect, device, linger_ns))

    def join(self, room: R, user: U, device: Hashable = None) -> None:
        """Enter a room. With a `device`, the membership ends when that goes.

        This is activity, unless the user is a member already, as after a reconnect.
        """
        self._runner.write(user, (Transition.join, _room(room), device))

    def leave(self, room: R, user: U, device: Hashable = None) -> None:
        """End one device's membership of a room, or without a `device`, all of the user's."""
        self._runner.write(user, (Transition.leave, _room(room), device))

    def typing(self, room: R, user: U, device: Hashable = None) -> None:
        """Note that a user is typing, member or not. This is activity."""
        self._runner.write(user, (Transition.typing, _room(room), device))

    def stop_typing(self, room: R, user: U, device: Hashable = None) -> None:
        """Note that a user has stopped typing, on whichever device."""
        self._runner.write(user, (Transition.stop_typing, _room(room)))

    def set_info(self, user: U, info: Any) -> None:
        """Replace what others are shown of a user, such as a name and a mood. It is no heartbeat.

        Raises:
            InvalidType, InvalidValue: `info` isn't JSON of up to 4,096 characters.
        """
        text = "" if info is None else encode_value(info, "info")
        # The stored text spells each letter beyond ASCII in six characters, which count as one.
        if len(text) > _LONGEST_INFO and (size := len(_as_typed(info))) > _LONGEST_INFO:
            raise InvalidValue(f"info is limited to 4,096 characters of JSON, and this is {size:,}")
        self._runner.write(user, (Transition.set_info, text))

    # Reads. With a store, they raise `StoreUnavailable` until it has answered once.

    def status(self, user: U) -> Status:
        """Return a user's status. Someone unknown is offline."""
        runner = self._runner
        if runner.is_calm():  # then no timer is due, and one look into a dict needs no lock
            return runner.view.statuses.get(user, OFFLINE)
        return runner.read(lambda: [user], lambda: runner.view.statuses.get(user, OFFLINE))

    def contacts(self, users: Iterable[U]) -> dict[U, Contact]:
        """Return each user's status, last sign of life and info, offline and unknown ones too.

        With a store this takes one round trip, and raises `StoreUnavailable` in an outage.
        """
        return run_to_end(self._contacts(_users(users), Blocking()))

    async def acontacts(self, users: Iterable[U]) -> dict[U, Contact]:
        """Do what `contacts` does, without blocking the event loop."""
        return await self._contacts(_users(users), Awaiting())

    async def _contacts(self, users: list[U], waiter: Blocking | Awaiting) -> dict[U, Contact]:
        found = await self._runner.look_up(users, waiter, insist=False)
        return {user: found.get(user, _UNKNOWN) for user in users}

    def last_seen(self, user: U) -> datetime | None:
        """Return when a user last gave a sign of life, in UTC, unless that has been forgotten.

        With a store, this takes a round trip.
        """
        return self.contacts([user])[user].last_seen

    def devices(self, user: U) -> set[Any]:
        """Return a user's devices. The unnamed one is `None`."""
        return self._runner.read_state(user, self._devices_of)

    def users(self) -> dict[U, Status]:
        """Return everyone who is not offline."""
        return self._runner.read(None, lambda: self._runner.view.statuses.copy())

    def members(self, room: R) -> dict[U, Status]:
        """Return a room's members."""
        runner = self._runner
        return runner.read(
            lambda: runner.view.members.get(room, ()), lambda: runner.view.statuses_in(room)
        )

    def typists(self, room: R) -> set[U]:
        """Return who is typing in a room."""

        def typists() -> set[Any]:
            return {*self._runner.view.typists.get(room, ())}

        return self._runner.read(typists, typists)

    def stats(self) -> Stats:
        """Return the counts as of now, with users for keys."""
        return self._runner.stats()

    def sweep(self) -> int:
        """Fire the timers that are due. Return how many users that took offline for silence."""
        return self._runner.sweep()

    # Events.

    @overload
    def on_timeout(
        self, callback: OnDeviceTimeout[U, T], *, group: str | None = None
    ) -> OnDeviceTimeout[U, T]: ...
    @overload
    def on_timeout(
        self, *, group: str | None = None
    ) -> Callable[[OnDeviceTimeout[U, T]], OnDeviceTimeout[U, T]]: ...
    def on_timeout(self, callback: Any = ..., *, group: str | None = None) -> Any:
        """Add a callback for each device that falls silent, and return it. It is a decorator too.

        With a store, every process hears each one, or one process of a named `group` does.
        """
        if callback is ...:
            return partial(self.on_timeout, group=group)
        function = partial(refuse_gaps, self._runtime.accept("callback", callback))
        self._add(Callback(function, (TIMEOUTS,)), group)
        return callback

    def subscribe(
        self,
        callback: Callable[[PresenceEvent[U, R]], object],
        initial: bool = False,
        *,
        room: R | None = None,
        users: Iterable[U] | None = None,
        group: str | None = None,
    ) -> Subscription:
        """Add a callback for all events, for a `room`'s, or for some `users`' status and info.

        With `initial`, it first gets the events that lead from nothing to the present state. With
        a store, every process hears each event, or one process of a named `group` does.
        """
        if initial and group is not None:
            raise InvalidValue("a group resumes where it stopped, so initial=True needs group=None")
        function = self._runtime.accept("callback", callback)
        return self._add(Callback(function, _topics(room, users), initial), group)

    def events(
        self,
        initial: bool = False,
        max_backlog: int = 10_000,
        *,
        room: R | None = None,
        users: Iterable[U] | None = None,
    ) -> Stream[PresenceEvent[U, R]]:
        """Return what `subscribe` would give, as a stream for `for` or `async for`.

        A reader that falls more than `max_backlog` events behind loses them. It gets `Gap()`,
        then a fresh snapshot if `initial`, and then the events from that moment on.
        """
        return self._runtime.stream(_topics(room, users), initial, max_backlog)

    def _add(self, callback: Callback, group: str | None) -> Subscription:
        if group is None:
            return self._runtime.subscribe(callback)
        return self._runner.join_group(group, callback)


def _room(room: object) -> object:
    if room is None:
        raise InvalidValue("room must name a room, not None")
    return room


def _users(users: Iterable[U]) -> list[U]:
    if isinstance(users, str | bytes | bytearray) or not isinstance(users, Iterable):
        raise InvalidType(f"users must be a collection of users, not the single {brief(users)}")
    return list(dict.fromkeys(users))


def _topics(room: object, users: Iterable[Any] | None) -> tuple[Hashable, ...]:
    if users is None:
        hash(room)
        return (ALL if room is None else (ROOM, room),)
    if room is not None:
        raise InvalidValue("give room= or users=, not both; make a subscription for each")
    return tuple(_users(users))


def _lane_of(event: object) -> Hashable:
    return getattr(event, "user", None)
