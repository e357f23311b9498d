"""The rules of presence: one user's state, and how calls and time change it.

Nothing here reads a clock. Timers fire in their own order however late they are looked at, so the
events don't depend on when the polls came. Each call sets its own deadlines, so a process with
other timers changes no one by looking.
"""

import json
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any, TypeAlias

from .._core.durations import NEVER
from .._engine import News
from ._events import (
    ROOM,
    TIMEOUTS,
    DeviceTimedOut,
    InfoChanged,
    MemberJoined,
    MemberLeft,
    Status,
    TypingStarted,
    TypingStopped,
    in_room,
    of_user,
    status_changed,
)

ONLINE, AWAY, OFFLINE = Status

_tie_breakers = count()  # so that a heap never compares two names
_sorted_text = json.JSONEncoder(sort_keys=True).encode


@dataclass(frozen=True, slots=True)
class Timing:
    """The timers, in the unit of the `now` that they are used with."""

    timeout: int
    away_after: int | None
    typing_for: int
    linger: int
    remember: int

    @property
    def shortest(self) -> int:
        return min(filter(None, [self.timeout, self.away_after, self.typing_for, self.linger]))


class Timers(dict[Hashable, int]):
    """Deadlines by name. A deadline may be put off by assignment; any other takes `start`.

    Among several names, `first` searches a heap, which holds each no later than its deadline.
    """

    __slots__ = ("_heap",)

    def __init__(self, deadlines: Iterable[tuple[Hashable, int]] = ()) -> None:
        super().__init__(deadlines)
        self._heap: list[tuple[int, int, Hashable]] | None = None  # made when `first` needs it

    def start(self, name: Hashable, deadline: int) -> None:
        if self._heap is not None and (name not in self or deadline < self[name]):
            heappush(self._heap, (deadline, next(_tie_breakers), name))
            if len(self._heap) > 2 * len(self):  # most of its entries are stale
                self._heap = None
        self[name] = deadline

    def first(self) -> tuple[Hashable, int]:
        """Return the name that is due first, and its deadline."""
        if len(self) <= 1:
            return next(iter(self.items()), (None, NEVER))
        if self._heap is None:
            self._heap = [(deadline, next(_tie_breakers), name) for name, deadline in self.items()]
            heapify(self._heap)
        while True:
            filed_at, _, name = self._heap[0]
            if self.get(name) == filed_at:
                return name, filed_at
            heappop(self._heap)
            if name in self:
                heappush(self._heap, (self[name], next(_tie_breakers), name))


Devices: TypeAlias = tuple[Hashable, ...] | set[Hashable]
"""A set takes 216 bytes even when it is empty, so a tuple stands for one of at most one device."""


def plus(devices: Devices, device: Hashable) -> Devices:
    if isinstance(devices, tuple):
        return {*devices, device} if devices and device not in devices else (device,)
    devices.add(device)
    return devices


def minus(devices: Devices, device: Hashable) -> Devices:
    if isinstance(devices, tuple):
        return () if device in devices else devices
    devices.discard(device)
    return devices


@dataclass(slots=True)
class Person:
    """The device `None` is the unnamed one. As a room's holder, `None` is the user as a whole."""

    status: Status = OFFLINE
    seen: int | None = None  # the last sign of life, unless that has been forgotten
    until: int = 0  # when the user becomes idle; or if offline, when `seen` is forgotten
    remember: int = 0  # as the process that last connected a device has it
    devices: Timers = field(default_factory=Timers)
    away: Devices = ()  # those that say so
    closing: Devices = ()  # those that linger after a disconnect
    rooms: dict[Hashable, Devices] = field(default_factory=dict)  # each with its holders
    # The reverse of `rooms`. It is made when `rooms_of` is first called, which most never need.
    rooms_by_holder: dict[Hashable, dict[Hashable, None]] | None = None
    typing: Timers = field(default_factory=Timers)  # by room
    info: str = ""  # JSON, or nothing
    info_until: int = 0  # which counts only while the user is offline

    def next_timer(self) -> int:
        """Return when time alone next changes this state, or `NEVER` if nothing is left of it."""
        if not self.devices:
            seen_until = NEVER if self.seen is None else self.until
            return min(seen_until, self.info_until) if self.info else seen_until
        soonest = self.devices.first()[1]
        if self.typing:
            soonest = min(soonest, self.typing.first()[1])
        return min(soonest, self.until) if self.status is ONLINE else soonest

    def holds(self, room: Hashable, holder: Hashable) -> bool:
        return holder in self.rooms.get(room, ())

    def add_hold(self, room: Hashable, holder: Hashable) -> None:
        self.rooms[room] = plus(self.rooms.get(room, ()), holder)
        if self.rooms_by_holder is not None:
            self.rooms_by_holder.setdefault(holder, {})[room] = None

    def drop_hold(self, room: Hashable, holder: Hashable) -> None:
        if not self.holds(room, holder):
            return
        self.rooms[room] = minus(self.rooms[room], holder)
        if not self.rooms[room]:
            del self.rooms[room]
        if self.rooms_by_holder is not None:
            del self.rooms_by_holder[holder][room]
            if not self.rooms_by_holder[holder]:
                del self.rooms_by_holder[holder]

    def rooms_of(self, holder: Hashable) -> list[Hashable]:
        if self.rooms_by_holder is None:
            self.rooms_by_holder = {}
            for room, holders in self.rooms.items():
                for each in holders:
                    self.rooms_by_holder.setdefault(each, {})[room] = None
        return list(self.rooms_by_holder.get(holder, ()))


class Transition:
    """Brings a person up to a time, takes any calls, and collects the `news`.

    `wall_ns` turns what is kept in `seen` into a wall time. `seen` is the time of the calls, unless
    the caller has another form for it.
    """

    def __init__(
        self, user: Hashable, person: Person, timing: Timing, wall_ns: Callable[[int], int]
    ) -> None:
        self.user, self.person, self._timing, self._wall_ns = user, person, timing, wall_ns
        self.now = self.seen = 0
        self.news: News = []
        self.gone: list[Hashable] = []  # the devices whose timers have fired
        self.timed_out = False  # whether the user went offline without saying so

    def catch_up(self, now: int) -> None:
        while (due := self.person.next_timer()) <= now:
            self.now = due
            self._fire_timers()
        self.now = self.seen = now

    # The calls.

    def heartbeat(self, device: Hashable, away: bool, is_idle: bool = False) -> None:
        person = self.person
        if not person.devices:
            person.until = self.now if is_idle else self._idle_at()
        person.devices.start(device, self.now + self._timing.timeout)
        person.away = (plus if away else minus)(person.away, device)
        person.closing = minus(person.closing, device)
        person.remember = self._timing.remember
        self._note_sign()

    def activity(self, device: Hashable) -> None:
        self.person.until = self._idle_at()
        self.heartbeat(device, away=False)

    def disconnect(self, device: Hashable, linger: int | None) -> None:
        person = self.person
        if (deadline := person.devices.get(device)) is None:
            return
        # A socket's own cleanup often repeats the call, and mustn't undo a deploy's long linger.
        if device in person.closing and (linger is None or self.now + linger >= deadline):
            return
        linger = self._timing.linger if linger is None else linger
        person.seen, person.closing = max(person.seen or 0, self.seen), plus(person.closing, device)
        person.devices.start(device, self.now + linger)
        self._fire_timers()

    def join(self, room: Hashable, device: Hashable) -> None:
        person = self.person
        if room not in person.rooms:
            self.act(device)
        elif self._is_no_device(device):
            self._note_sign()
        else:  # a reconnect, which says nothing of whether anyone is there
            is_known = device in person.devices
            self.heartbeat(device, device in person.away if is_known else person.status is AWAY)
        self.hold(room, device)

    def hold(self, room: Hashable, holder: Hashable) -> None:
        """Enter a room through a device that is connected, or with `None`, as a user who is."""
        person, is_new = self.person, room not in self.person.rooms
        person.add_hold(room, holder)
        if is_new:
            self.news.append(in_room(MemberJoined(room, self.user, status=person.status)))
            if person.info:  # the room had no way to hear it
                self.news.append((InfoChanged(self.user, json.loads(person.info)), ((ROOM, room),)))

    def leave(self, room: Hashable, device: Hashable) -> None:
        self.release(room, list(self.person.rooms.get(room, ())) if device is None else [device])

    def release(self, room: Hashable, holders: Iterable[Hashable]) -> None:
        person, was_member = self.person, room in self.person.rooms
        for holder in holders:
            person.drop_hold(room, holder)
        if room not in person.rooms:
            self.stop_typing(room)
            if was_member:
                self.news.append(in_room(MemberLeft(room, self.user)))

    def typing(self, room: Hashable, device: Hashable) -> None:
        self.act(device)
        person = self.person
        if room not in person.typing:
            self.news.append(in_room(TypingStarted(room, self.user)))
        person.typing.start(room, self.now + self._timing.typing_for)

    def stop_typing(self, room: Hashable) -> None:
        if self.person.typing.pop(room, None) is not None:
            self.news.append(in_room(TypingStopped(room, self.user)))

    def set_info(self, info: str) -> None:
        person = self.person
        person.info_until = self.now + self._timing.remember
        if not _is_same(info, person.info):
            person.info = info
            self._tell(InfoChanged(self.user, json.loads(info) if info else None))

    def act(self, device: Hashable) -> None:
        """Note the activity that a `join` or a `typing` is."""
        if self._is_no_device(device):
            self.person.until = self._idle_at()
            self._note_sign()
        else:
            self.activity(device)

    def mend(self) -> None:
        """Make the rest of the person fit the devices, whatever change was cut short."""
        person = self.person
        if not (devices := set(person.devices)):
            self._clear()
            return
        person.devices = Timers(person.devices.items())  # afresh, since a heap may be half changed
        person.typing = Timers(person.typing.items())
        holders = devices | {None}
        rooms = {room: holders.intersection(old) for room, old in person.rooms.items()}
        person.rooms = {room: left for room, left in rooms.items() if left}
        person.rooms_by_holder = None
        person.away, person.closing = devices & {*person.away}, devices & {*person.closing}
        self._note_sign()

    # What they share.

    def _is_no_device(self, device: Hashable) -> bool:
        """An unnamed device beside named ones would outlast them, as a ghost."""
        devices = self.person.devices
        return device is None and bool(devices) and None not in devices

    def _idle_at(self) -> int:
        return NEVER if self._timing.away_after is None else self.now + self._timing.away_after

    def _note_sign(self) -> None:
        self.person.seen = max(self.person.seen or 0, self.seen)
        self._update_status()

    def _tell(self, event: Any) -> None:
        self.news.append((event, of_user(self.user, self.person.rooms)))

    def _fire_timers(self) -> None:
        person, now, gone = self.person, self.now, []
        if not person.devices:
            person.seen = None if person.until <= now else person.seen
            if person.info and person.info_until <= now:
                person.info = ""
                self._tell(InfoChanged(self.user, None))
            return
        while (first := person.devices.first())[1] <= now:
            del person.devices[first[0]]
            gone.append(first[0])
        self.gone += gone
        silent = [device for device in gone if device not in person.closing]
        self.news += [(DeviceTimedOut(self.user, device), (TIMEOUTS,)) for device in silent]
        if not person.devices:
            self._go_offline(timed_out=bool(silent))
            return
        while (first := person.typing.first())[1] <= now:
            self.stop_typing(first[0])
        for device in gone:
            person.away, person.closing = minus(person.away, device), minus(person.closing, device)
            for room in [] if device is None else person.rooms_of(device):
                self.release(room, [device])
        self._update_status()

    def _go_offline(self, timed_out: bool) -> None:
        person, user, self.timed_out = self.person, self.user, timed_out
        self.news += [in_room(TypingStopped(room, user)) for room in person.typing]
        self.news += [in_room(MemberLeft(room, user)) for room in person.rooms]
        self._set_status(OFFLINE)
        self._clear()

    def _clear(self) -> None:
        person = self.person
        person.status, person.until = OFFLINE, self.now + person.remember
        person.info_until = max(person.info_until, person.until)
        person.devices, person.typing = Timers(), Timers()
        person.rooms, person.rooms_by_holder, person.away, person.closing = {}, None, (), ()

    def _update_status(self) -> None:
        person = self.person
        is_away = person.until <= self.now or len(person.away) == len(person.devices)
        self._set_status(AWAY if is_away else ONLINE)

    def _set_status(self, status: Status) -> None:
        person = self.person
        if status is not person.status:
            seen_ns = self._wall_ns(person.seen or 0)
            self._tell(status_changed(self.user, status, person.status, seen_ns))
            person.status = status


SIGNS_OF_LIFE = frozenset(
    {Transition.heartbeat, Transition.activity, Transition.join, Transition.typing}
)


def _is_same(one: str, other: str) -> bool:
    """Compare JSON, whatever its keys' order. Comparing the objects would take `1` for `true`."""
    if one == other or len(one) != len(other):
        return one == other
    return _sorted_text(json.loads(one)) == _sorted_text(json.loads(other))
