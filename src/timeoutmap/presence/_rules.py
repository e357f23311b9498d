"""The rules of presence: one user's state, and how calls and time change it.

Nothing here reads a clock. Timers fire in their own order however late they are looked at, so the
events don't depend on when the polls came.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from .._core.durations import NEVER
from ._events import (
    Change,
    MemberJoined,
    MemberLeft,
    Status,
    StatusChanged,
    TypingStarted,
    TypingStopped,
)

News: TypeAlias = list[tuple[Change, tuple[Hashable, ...]]]
"""Events, each with the rooms that hear it."""

NO_DEVICES: frozenset[Hashable] = frozenset()


@dataclass(frozen=True, slots=True)
class Timing:
    timeout: int
    away_after: int | None
    typing_for: int
    linger: int
    remember: int

    @property
    def shortest(self) -> int:
        return min(filter(None, [self.timeout, self.away_after, self.typing_for, self.linger]))


@dataclass(slots=True)
class Person:
    """The device `None` is the unnamed one. As a room's holder, `None` is the user as a whole."""

    status: Status = Status.OFFLINE
    seen: int = 0
    active: int = 0
    left: int = -NEVER  # when the user went offline
    devices: dict[Hashable, int] = field(default_factory=dict)  # each with its deadline
    away: frozenset[Hashable] = NO_DEVICES  # the devices that say so
    closing: frozenset[Hashable] = NO_DEVICES  # those that linger after a disconnect
    rooms: dict[Hashable, tuple[Hashable, ...]] = field(default_factory=dict)  # each with holders
    typing: dict[Hashable, int] = field(default_factory=dict)  # rooms, each with its deadline

    def refresh(self, device: Hashable, away: bool, now: int, timing: Timing) -> bool:
        """Take a heartbeat if all it does is put a deadline off, and return whether that was so.

        No timer may be due.
        """
        if device in self.devices and (device in self.away) is away and device not in self.closing:
            self.devices[device] = now + timing.timeout
            self.seen = now
            return True
        return False

    def next_timer(self, timing: Timing) -> int:
        """Return when time alone next changes this state. Offline, that is when it is forgotten."""
        if not self.devices:
            return self.left + timing.remember
        soonest = min(self.devices.values())
        if self.typing:
            soonest = min(soonest, *self.typing.values())
        if self.status is Status.ONLINE and timing.away_after:
            soonest = min(soonest, self.active + timing.away_after)
        return soonest


class Turn:
    """Brings a person up to `now`, takes any calls, and collects the `news`."""

    __slots__ = ("_now", "_timing", "news", "person", "timed_out", "user")

    def __init__(self, user: Hashable, person: Person, timing: Timing, now: int) -> None:
        self.user, self.person, self._timing = user, person, timing
        self.news: News = []
        self.timed_out = False  # whether the user went offline without saying so
        while person.devices and (due := person.next_timer(timing)) <= now:
            self._now = due
            self._fire_timers()
        self._now = now

    def heartbeat(self, device: Hashable, away: bool) -> None:
        if not self.person.devices:
            self.person.active = self._now
        self._connect(device, away)
        self._update_status()

    def activity(self, device: Hashable) -> None:
        self.person.active = self._now
        self.heartbeat(device, away=False)

    def disconnect(self, device: Hashable) -> None:
        person = self.person
        if device in person.devices and device not in person.closing:
            person.seen = self._now
            person.closing |= {device}
            person.devices[device] = self._now + self._timing.linger
            self._fire_timers()

    def join(self, room: Hashable, device: Hashable) -> None:
        self._act(device)
        holders = self.person.rooms.get(room, ())
        if device not in holders:
            self.person.rooms[room] = (*holders, device)
        if not holders:
            self.news.append((MemberJoined(room, self.user, status=self.person.status), (room,)))

    def leave(self, room: Hashable, device: Hashable) -> None:
        self._release([room], {*self.person.rooms.get(room, ())} if device is None else {device})

    def typing(self, room: Hashable, device: Hashable) -> None:
        self._act(device)
        if room not in self.person.typing:
            self.news.append((TypingStarted(room, self.user), (room,)))
        self.person.typing[room] = self._now + self._timing.typing_for

    def stop_typing(self, room: Hashable) -> None:
        if self.person.typing.pop(room, None) is not None:
            self.news.append((TypingStopped(room, self.user), (room,)))

    def _act(self, device: Hashable) -> None:
        person = self.person
        if device is None and person.devices and None not in person.devices:
            # An unnamed device would outlast the real ones, as a ghost.
            person.active = person.seen = self._now
            self._update_status()
        else:
            self.activity(device)

    def _connect(self, device: Hashable, away: bool) -> None:
        person = self.person
        person.devices[device] = self._now + self._timing.timeout
        person.seen = self._now
        if (device in person.away) != away:
            person.away ^= {device}
        if device in person.closing:
            person.closing -= {device}

    def _fire_timers(self) -> None:
        person, now = self.person, self._now
        gone = {device for device, deadline in person.devices.items() if deadline <= now}
        last = len(gone) == len(person.devices)
        for room in [room for room, deadline in person.typing.items() if last or deadline <= now]:
            self.stop_typing(room)
        if last:
            self._go_offline()
            return
        if gone:
            for device in gone:
                del person.devices[device]
            person.away -= gone
            person.closing -= gone
            self._release(list(person.rooms), gone - {None})
        self._update_status()

    def _release(self, rooms: Iterable[Hashable], holders: set[Hashable]) -> None:
        memberships = self.person.rooms
        for room in rooms:
            if rest := tuple(each for each in memberships.get(room, ()) if each not in holders):
                memberships[room] = rest
                continue
            self.stop_typing(room)
            if memberships.pop(room, None):
                self.news.append((MemberLeft(room, self.user), (room,)))

    def _go_offline(self) -> None:
        person, rooms = self.person, tuple(self.person.rooms)
        self.timed_out = not person.closing.issuperset(person.devices)
        self.news += [(MemberLeft(room, self.user), (room,)) for room in rooms]
        self.news.append((StatusChanged(self.user, Status.OFFLINE, person.status), rooms))
        person.status, person.left = Status.OFFLINE, self._now
        person.away = person.closing = NO_DEVICES
        for held in person.devices, person.rooms, person.typing:
            held.clear()

    def _update_status(self) -> None:
        person, away_after = self.person, self._timing.away_after
        idle = away_after is not None and person.active + away_after <= self._now
        status = Status.AWAY if idle or len(person.away) == len(person.devices) else Status.ONLINE
        if status is not person.status:
            self.news.append((StatusChanged(self.user, status, person.status), tuple(person.rooms)))
            person.status = status
