"""The rules of presence: one user's state, and how calls and time change it.

Nothing here reads a clock. Timers fire in their own order however late they are looked at, so the
events don't depend on when the polls came.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from .._core.durations import NEVER
from .._runner import News, Outcome
from .._runner.protocols import Input
from ._events import (
    Change,
    MemberJoined,
    MemberLeft,
    Status,
    StatusChanged,
    TypingStarted,
    TypingStopped,
)
from ._small import FEW, Few, Timers, minus, plus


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


@dataclass(slots=True)
class Person:
    """The device `None` is the unnamed one. As a room's holder, `None` is the user as a whole."""

    status: Status = Status.OFFLINE
    seen: int = 0
    active: int = 0
    left: int = -NEVER  # when the user went offline
    devices: Timers = field(default_factory=Timers)
    away: Few = ()  # the devices that say so
    closing: Few = ()  # those that linger after a disconnect
    rooms: dict[Hashable, Few] = field(default_factory=dict)  # each with its holders
    typing: Timers = field(default_factory=Timers)  # of rooms
    held: dict[Hashable, dict[Hashable, None]] | None = None  # each holder's rooms, if many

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
        soonest = self.devices.soonest()
        if self.typing:
            soonest = min(soonest, self.typing.soonest())
        if self.status is Status.ONLINE and timing.away_after:
            soonest = min(soonest, self.active + timing.away_after)
        return soonest

    def rooms_of(self, holder: Hashable) -> list[Hashable]:
        if self.held is None and len(self.rooms) > FEW:
            self.held = {}
            for room, holders in self.rooms.items():
                for each in holders:
                    self.held.setdefault(each, {})[room] = None
        if self.held is not None:
            return list(self.held.get(holder, ()))
        return [room for room, holders in self.rooms.items() if holder in holders]

    def history(self, user: Hashable) -> list[Change]:
        """Return the events that lead from nothing to this state."""
        if not self.devices:
            return []
        return [
            StatusChanged(user, self.status, Status.OFFLINE),
            *(MemberJoined(room, user, status=self.status) for room in self.rooms),
            *(TypingStarted(room, user) for room in self.typing),
        ]


class Transition:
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
            person.closing = plus(person.closing, device)
            person.devices.start(device, self._now + self._timing.linger)
            self._fire_timers()

    def join(self, room: Hashable, device: Hashable) -> None:
        self._act(device)
        person, is_new = self.person, room not in self.person.rooms
        person.rooms[room] = plus(person.rooms.get(room, ()), device)
        if person.held is not None:
            person.held.setdefault(device, {})[room] = None
        if is_new:
            self.news.append((MemberJoined(room, self.user, status=person.status), (room,)))

    def leave(self, room: Hashable, device: Hashable) -> None:
        self._release(room, [*self.person.rooms.get(room, ())] if device is None else [device])

    def typing(self, room: Hashable, device: Hashable) -> None:
        self._act(device)
        if room not in self.person.typing:
            self.news.append((TypingStarted(room, self.user), (room,)))
        self.person.typing.start(room, self._now + self._timing.typing_for)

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
        person.devices.start(device, self._now + self._timing.timeout)
        person.seen = self._now
        person.away = (plus if away else minus)(person.away, device)
        person.closing = minus(person.closing, device)

    def _fire_timers(self) -> None:
        person = self.person
        gone = person.devices.pop_due(self._now)
        if not person.devices:
            self._go_offline(timed_out=any(device not in person.closing for device in gone))
            return
        for room in person.typing.pop_due(self._now):
            self.news.append((TypingStopped(room, self.user), (room,)))
        for device in gone:
            person.away, person.closing = minus(person.away, device), minus(person.closing, device)
            for room in [] if device is None else person.rooms_of(device):
                self._release(room, [device])
        self._update_status()

    def _release(self, room: Hashable, holders: Iterable[Hashable]) -> None:
        person, rest = self.person, self.person.rooms.get(room, ())
        for holder in holders:
            rest = minus(rest, holder)
            if person.held and (rooms := person.held.get(holder)):
                rooms.pop(room, None)
                if not rooms:
                    del person.held[holder]
        if rest:
            person.rooms[room] = rest
            return
        self.stop_typing(room)
        if person.rooms.pop(room, None) is not None:
            self.news.append((MemberLeft(room, self.user), (room,)))

    def _go_offline(self, timed_out: bool) -> None:
        person, rooms = self.person, tuple(self.person.rooms)
        self.timed_out = timed_out
        self.news += [(TypingStopped(room, self.user), (room,)) for room in person.typing]
        self.news += [(MemberLeft(room, self.user), (room,)) for room in rooms]
        self.news.append((StatusChanged(self.user, Status.OFFLINE, person.status), rooms))
        person.status, person.left = Status.OFFLINE, self._now
        person.devices, person.typing, person.rooms, person.held = Timers(), Timers(), {}, None
        person.away = person.closing = ()

    def mend(self) -> None:
        """Make the rest of the person fit the devices, whatever change was cut short."""
        person = self.person
        devices = person.devices = Timers(person.devices)
        if not devices:
            self._go_offline(timed_out=True)
            return
        holders = {*devices, None}
        rooms = {room: holders.intersection(each) for room, each in person.rooms.items()}
        person.rooms = {room: each for room, each in rooms.items() if each}
        person.away, person.closing = devices.keys() & person.away, devices.keys() & person.closing
        person.typing, person.held = Timers(person.typing), None
        self._update_status()

    def _update_status(self) -> None:
        person, away_after = self.person, self._timing.away_after
        idle = away_after is not None and person.active + away_after <= self._now
        status = Status.AWAY if idle or len(person.away) == len(person.devices) else Status.ONLINE
        if status is not person.status:
            self.news.append((StatusChanged(self.user, status, person.status), tuple(person.rooms)))
            person.status = status


_SIGNS_OF_LIFE = Transition.heartbeat, Transition.activity, Transition.join, Transition.typing


class PresenceRule:
    """The rules as a runner wants them. An input is a method of `Transition`, and its arguments."""

    def __init__(self, timing: Timing) -> None:
        self._timing, self.shortest, self.longest = timing, timing.shortest, timing.timeout

    def step(
        self, key: Hashable, state: Person | None, input: Input | None, now: int
    ) -> Outcome[Person]:
        change = Transition(key, person := state or Person(), self._timing, now)
        if input:
            input[0](change, *input[1:])
        return Outcome(person, person.next_timer(self._timing), change.news, change.timed_out)

    def refresh(self, state: Person, input: Input, now: int) -> bool:
        is_heartbeat = input[0] is Transition.heartbeat
        return is_heartbeat and state.refresh(input[1], input[2], now, self._timing)

    def is_sign_of_life(self, input: Input) -> bool:
        return input[0] in _SIGNS_OF_LIFE

    def mend(self, key: Hashable, state: Person, now: int) -> list[Change]:
        # No timer may fire on a person who isn't whole, so the transition begins with a blank one.
        change = Transition(key, Person(), self._timing, now)
        change.person = state
        change.mend()
        return state.history(key)
