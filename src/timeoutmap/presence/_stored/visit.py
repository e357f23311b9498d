"""One run of the rules on a stored person, with calls that may have arrived in any order."""

from collections.abc import Callable
from typing import Any, ClassVar

from ..._core.durations import MILLISECOND_NS
from ..._engine.stored_rule import Case
from ..._stores.protocols import FAR, TRANSIT_MS
from .._rules import Person, Timing, Transition
from .calls import RECONNECT, latest_signs, sign_of
from .layout import (
    IDLE,
    INFO,
    device_name,
    device_names,
    device_of,
    hold_name,
    removal_of,
    stored_device_name,
    typing_name,
)
from .ledger import Ledger


class Visit:
    """Takes a case's calls and due timers, and leaves the result in `change` and `ledger`.

    Another process may already have stored a call that was made after ours. So each call is first
    held against the stamps of what it would set or end, and is left out if it has been overtaken.
    A call that ends something leaves its stamp as a removal, for the calls that are yet to arrive.
    """

    def __init__(self, case: Case, person: Person, timing_ms: Timing) -> None:
        self._case, self._person, self._timing = case, person, timing_ms
        self.change = Transition(None, person, timing_ms, MILLISECOND_NS.__mul__)
        self.ledger = Ledger(case)

    def run(self) -> None:
        case, change = self._case, self.change
        self._load_timers()
        latest = latest_signs(case.inputs)
        is_first = True
        for made_us, input in case.inputs:
            seen = self._as_wall(made_us)
            if sign := sign_of(input):
                if not self._counts(sign[0], made_us, latest[sign[0]]):
                    continue
                # A sign of life never brings a deadline forward. The store may have a later one
                # already, and so may this visit, since healing goes before the calls that waited.
                stored = self.ledger.seen_in_store(*device_names(sign[0]))
                seen = max(seen, stored, self.ledger.seen.get(device_name(sign[0]), 0))
            at = case.time.now - case.time.since(seen)
            # Timers don't fire between the calls. Repeats have been merged on their way here, so
            # a gap between two calls doesn't show that the device was silent.
            if is_first:
                change.catch_up(at)
            change.now, change.seen, is_first = at, seen, False
            self._take(made_us, *input)
        change.catch_up(case.time.now)

    def _as_wall(self, made_us: int) -> int:
        time = self._case.time
        return made_us // 1000 - (time.clock_us // 1000 - time.wall)

    def _load_timers(self) -> None:
        """Give the person the deadlines that have passed. The others stay far off."""
        person = self._person
        for name, row in self._case.rows.items():
            if name not in self._case.known.parts:
                continue
            if name == IDLE or name[0] == "d":
                person.seen = max(person.seen or 0, row.seen)
            if row.deadline >= self._case.time.now:
                continue
            # A row lives through the millisecond of its deadline, and a timer fires on its own.
            due = row.deadline + 1
            if name == IDLE:
                person.until = due
            elif name[0] == "t":
                person.typing.start(name[1:], due)
                self.ledger.typing[name[1:]] = None
            elif name[0] == "d":
                person.devices.start(device_of(name), due)
                self._may_go(device_of(name))

    def _counts(self, device: Any, made_us: int, latest_us: int) -> bool:
        """Return whether a sign of life counts. `latest_us` is the stamp of the device's last."""
        age = self._case.time.since(self._as_wall(latest_us))
        if age > max(self._timing.timeout, TRANSIT_MS) and device not in self._person.devices:
            return False  # it would connect the device only to time it out
        return self._is_connected(device) or made_us >= self.ledger.ended_at(device_name(device))

    def _take(self, made_us: int, call: Any, *args: Any) -> None:
        if call is RECONNECT:
            if not self._is_connected(args[0]):
                self.change.heartbeat(*args)
                self._note_sign(args[0], made_us)
        elif call is Transition.heartbeat or call is Transition.activity:
            call(self.change, *args)
            self._note_sign(args[0], made_us)
        else:
            self._TAKERS[call](self, made_us, *args)

    def _join(self, made_us: int, room: Any, holder: Any) -> None:
        if self._has_left(made_us, room, hold_name(room, holder)):
            self.change.act(holder)  # the membership is over, but it was a sign of life
        else:
            self.change.join(room, holder)
            self._note_hold(room, holder, made_us)
        self._note_sign(holder, made_us)

    def _hold(self, made_us: int, room: Any, holder: Any) -> None:
        """Replay a `join`. That is no sign of life, so its holder must be there already."""
        is_there = bool(self._person.devices) if holder is None else holder in self._person.devices
        has_left = self._has_left(made_us, room, hold_name(room, holder))
        if is_there and not has_left and not self._person.holds(room, holder):
            self.change.hold(room, holder)
            self._note_hold(room, holder, made_us)

    def _leave(self, made_us: int, room: Any, device: Any) -> None:
        ledger = self.ledger
        ledger.note_end(removal_of(room, device), made_us)
        holders = self._person.rooms.get(room, ()) if device is None else [device]
        earlier = [each for each in holders if ledger.set_at(hold_name(room, each)) <= made_us]
        ledger.holds |= {(room, each): None for each in earlier}
        # Leaving stops typing too, even that of someone who is no member.
        if earlier or ledger.set_at(typing_name(room)) <= made_us:
            self.change.release(room, earlier)

    def _typing(self, made_us: int, room: Any, device: Any) -> None:
        change, name = self.change, typing_name(room)
        is_over = self._case.time.now - change.now > max(self._timing.typing_for, TRANSIT_MS)
        if is_over or self._has_left(made_us, room, name):
            change.act(device)  # the typing is over, but it was a sign of life
        else:
            change.typing(room, device)
            self.ledger.note_timer(name, made_us, change.seen)
            self.ledger.typing[room] = None
        self._note_sign(device, made_us)

    def _stop_typing(self, made_us: int, room: Any) -> None:
        if self._end_timer(name := typing_name(room), name, made_us):
            self.change.stop_typing(room)

    def _disconnect(self, made_us: int, device: Any, linger_ms: int | None) -> None:
        name = device_name(device)
        stored_name = stored_device_name(self._case.known, device) or name
        if self._end_timer(name, stored_name, made_us):
            # Only the row knows when an earlier linger ends, and this one may only shorten that.
            is_lingering = (
                device in self._person.closing and self._person.devices.get(device) == FAR
            )
            row = self._case.rows.get(stored_name)
            if is_lingering and row and self.change.now + (linger_ms or 0) >= row.deadline:
                linger_ms = None
            self._may_go(device)
            self.change.disconnect(device, linger_ms)
            self.ledger.note_timer(name, made_us, self.change.seen)

    def _set_info(self, made_us: int, info: str) -> None:
        person = self._person
        if made_us >= self.ledger.set_at(INFO):
            self.change.set_info(info)
            self.ledger.stamps[INFO] = made_us
            if not person.devices:  # the user may have gone offline since the call was made
                person.info_until = max(person.info_until, person.until)

    def _is_connected(self, device: Any) -> bool:
        return device in self._person.devices and device not in self._person.closing

    def _has_left(self, made_us: int, room: Any, name: str) -> bool:
        """Return whether a later call has ended a part, or all that the user does in its room."""
        return made_us < self.ledger.ended_at(name, removal_of(room, None))

    def _end_timer(self, name: str, stored_name: str, made_us: int) -> bool:
        """Remember an end. Return whether it stands: nothing later has set or refreshed it."""
        ledger = self.ledger
        ledger.note_end(name, made_us)
        set_us = ledger.stamps.get(name, ledger.set_at(stored_name))
        return set_us <= made_us and ledger.seen_in_store(stored_name) <= self.change.seen

    def _note_sign(self, device: Any, made_us: int) -> None:
        self.ledger.note_timer(device_name(device), made_us, self.change.seen)
        self.ledger.devices[device] = None

    def _note_hold(self, room: Any, holder: Any, made_us: int) -> None:
        ledger, name = self.ledger, hold_name(room, holder)
        ledger.stamps[name] = max(made_us, ledger.set_at(name))
        ledger.holds[room, holder] = None

    def _may_go(self, device: Any) -> None:
        """List a device's memberships now, since the person won't have them once it has gone."""
        self.ledger.devices[device] = None
        if device is not None:
            rooms = self._person.rooms_of(device)
            self.ledger.holds |= {(room, device): None for room in rooms}

    _TAKERS: ClassVar[dict[Any, Callable[..., None]]] = {
        Transition.join: _join,
        Transition.hold: _hold,
        Transition.leave: _leave,
        Transition.typing: _typing,
        Transition.stop_typing: _stop_typing,
        Transition.disconnect: _disconnect,
        Transition.set_info: _set_info,
    }
