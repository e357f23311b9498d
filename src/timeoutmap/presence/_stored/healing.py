"""What this process has been told itself, so that it can put back what the store drops."""

import threading
from dataclasses import dataclass, field
from typing import Any

from ..._core.durations import MILLISECOND_NS
from ..._runner import Input
from ..._stores.protocols import REMEMBERED_MS
from .._rules import Transition
from .._small import NO_HOLDS, Holds


@dataclass(slots=True)
class Heard:
    last_ns: int
    since_ns: int  # when it was first heard, or heard again after a silence
    away: bool = False
    was_silent: bool = False  # for its whole timeout, so that the store may be right to drop it
    is_closing: bool = False
    is_certain: bool = False  # a `join` or a `typing` without a device may have connected none


@dataclass(slots=True)
class Told:
    devices: dict[Any, Heard] = field(default_factory=dict)
    holds: Holds = NO_HOLDS
    joined_ns: dict[tuple[Any, Any], int] = field(default_factory=dict)
    left_ns: dict[tuple[Any, Any], int] | None = None  # the latest, in case of a rollback
    info: tuple[str, int] | None = None
    was_away: bool | None = None  # set while the user needs healing


class Memory:
    """The devices that this process hears, their joins, and the info that it has set.

    A device that the store times out while we go on hearing it was cut off from the store, not
    from us. So it is connected again, and its joins and the info are replayed with their first
    stamps, which lets any later `leave` or `set_info` win. The same goes for everyone after a gap
    in the log. What is ended anywhere is forgotten here, as soon as the log says so.
    """

    def __init__(self, timeout_ns: int) -> None:
        self._timeout_ns = timeout_ns
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._users: dict[str, Told] = {}

    def note(self, user: str, input: Input, made_ns: int) -> None:
        with self._lock:
            call, told = input[0], self._users.get(user)
            if call is Transition.heartbeat:
                self._hear(told or self._add(user), input[1], made_ns, True).away = input[2]
            elif call is Transition.activity:
                self._hear(told or self._add(user), input[1], made_ns, True).away = False
            elif call is Transition.typing or call is Transition.join:
                told, (_, room, device) = told or self._add(user), input
                self._hear(told, device, made_ns, device is not None)
                if call is Transition.join:
                    told.holds, told.joined_ns[room, device] = told.holds.add(room, device), made_ns
            elif call is Transition.set_info:
                (told or self._add(user)).info = input[1], made_ns
            elif told and call is Transition.leave:
                self._note_leave(told, input[1], input[2], made_ns)
            elif told and call is Transition.disconnect and input[1] in told.devices:
                told.devices[input[1]].is_closing = True

    def note_refreshed(self, user: str, device: Any) -> None:
        if (told := self._users.get(user)) and (heard := told.devices.get(device)):
            heard.was_silent = False  # the store has forgiven it

    def knows(self, user: str) -> bool:
        return user in self._users

    def note_gone(self, user: str, device: Any, timed_out: bool, now_ns: int) -> bool:
        """Hear that the store has dropped a device. Return whether it was wrong to."""
        with self._lock:
            if not (told := self._users.get(user)) or not (heard := told.devices.get(device)):
                return False
            is_alive = self._is_alive(heard, now_ns)
            if is_alive and timed_out and not heard.was_silent:
                heard.is_certain = True
                return True
            if device is not None:
                self._forget_joins(told, device, heard.since_ns if is_alive else now_ns)
            heard.was_silent = False
            if not is_alive:
                del told.devices[device]
            self._prune(user, told)
            return False

    def note_offline(self, user: str, now_ns: int) -> None:
        """Hear that a user has gone offline, and rightly so."""
        with self._lock:
            if told := self._users.get(user):
                told.devices = {d: h for d, h in told.devices.items() if self._is_alive(h, now_ns)}
                since_ns = min((heard.since_ns for heard in told.devices.values()), default=now_ns)
                self._forget_joins(told, None, since_ns)
                self._prune(user, told)

    def note_left(self, user: str, room: Any, holder: Any, is_before: Any) -> None:
        """Hear of a `leave`. `is_before` tells whether a reading of our clock came before it."""
        with self._lock:
            if told := self._users.get(user):
                for each in told.holds.holders_of(room) if holder is None else [holder]:
                    if (room, each) in told.joined_ns and is_before(told.joined_ns[room, each]):
                        self._forget_join(told, room, each)

    def note_info(self, user: str, is_outdated: Any) -> None:
        with self._lock:
            if (told := self._users.get(user)) and told.info and is_outdated(*told.info):
                told.info = None
                self._prune(user, told)

    def mark(self, user: str, was_away: bool) -> None:
        with self._lock:
            if told := self._users.get(user):
                told.was_away = was_away

    def users(self) -> list[str]:
        with self._lock:
            return list(self._users)

    def replay(self, user: str, now_ns: int) -> list[tuple[int, Input]]:
        """Return the inputs that heal a user, if one is marked, each after its first time."""
        with self._lock:
            if not (told := self._users.get(user)) or told.was_away is None:
                return []
            inputs: list[tuple[int, Input]] = [
                (heard.last_ns, (RECONNECT, device, heard.away, told.was_away and not heard.away))
                for device, heard in told.devices.items()
                if heard.is_certain and self._is_alive(heard, now_ns)
            ]
            if told.info:
                inputs.append((told.info[1], (Transition.set_info, told.info[0])))
            inputs += [(ns, (Transition.leave, *pair)) for pair, ns in (told.left_ns or {}).items()]
            return inputs + [(ns, (Transition.hold, *pair)) for pair, ns in told.joined_ns.items()]

    def note_healed(self, user: str) -> None:
        if told := self._users.get(user):
            told.was_away = None

    def vouch(self, user: str, device: Any) -> None:
        """Hear that a device was really there."""
        if (told := self._users.get(user)) and (heard := told.devices.get(device)):
            heard.is_certain = True

    def _add(self, user: str) -> Told:
        told = self._users[user] = Told()
        return told

    def _hear(self, told: Told, device: Any, made_ns: int, is_certain: bool) -> Heard:
        if (heard := told.devices.get(device)) is None:
            heard = told.devices[device] = Heard(made_ns, made_ns)
        elif made_ns - heard.last_ns >= self._timeout_ns:
            heard.since_ns, heard.was_silent = made_ns, True
        elif heard.is_closing:  # its `linger` may have run out
            heard.since_ns = made_ns
        heard.last_ns, heard.is_closing = made_ns, False
        heard.is_certain |= is_certain
        return heard

    def _is_alive(self, heard: Heard, now_ns: int) -> bool:
        return not heard.is_closing and now_ns - heard.last_ns < self._timeout_ns

    def _note_leave(self, told: Told, room: Any, holder: Any, made_ns: int) -> None:
        for each in told.holds.holders_of(room) if holder is None else [holder]:
            self._forget_join(told, room, each)
        left = told.left_ns = told.left_ns or {}
        left.pop((room, holder), None)
        left[room, holder] = made_ns
        while left[oldest := next(iter(left))] < made_ns - REMEMBERED_MS * MILLISECOND_NS:
            del left[oldest]

    def _forget_joins(self, told: Told, holder: Any, before_ns: int) -> None:
        for room in told.holds.rooms_of(holder):
            if told.joined_ns[room, holder] < before_ns:
                self._forget_join(told, room, holder)

    def _forget_join(self, told: Told, room: Any, holder: Any) -> None:
        told.holds = told.holds.discard(room, holder)
        told.joined_ns.pop((room, holder), None)

    def _prune(self, user: str, told: Told) -> None:
        if not (told.devices or told.info or told.joined_ns):
            del self._users[user]


RECONNECT = "reconnect"
"""An input that connects a device unless it is there: the device, `away` and `is_idle`."""
