"""One run of the rules on a stored person: take in the calls, and work out what to write.

An input is a method of `Transition` and its arguments, or is one of the two that healing adds.
"""

from collections.abc import Iterable
from typing import Any

from ..._core.durations import MILLISECOND_NS, NEVER
from ..._engine import Input
from ..._engine.stored_rule import Case, NewPart, Update
from ..._stores.codec import dumps
from ..._stores.protocols import FAR, REMEMBERED_MS, TRANSIT_MS
from .._events import MemberLeft, Status, StatusChanged, TypingStopped
from .._rules import SIGNS_OF_LIFE, Person, Timing, Transition
from .layout import (
    DEVICE,
    IDLE,
    INFO,
    TYPING,
    Head,
    Note,
    device_name,
    device_names,
    device_of,
    encode_news,
    hold_name,
    holds_in,
    leaves_in,
    removal_of,
    split_value,
    stored_device_name,
    typing_name,
)

RECONNECT = "reconnect"
"""Connects a device unless it is connected. Its arguments: the device, `away` and `is_idle`."""

REPLAY = "replay"
"""Wraps an input that has been stored before. Its arguments: the stamp it had, and the input."""

_DELETED = NewPart()
_DEVICES_IN_HEAD = 4


def is_sign(input: Input) -> bool:
    """Return whether an input is a sign of life."""
    return input[0] in SIGNS_OF_LIFE or input[0] is RECONNECT


def device_in(input: Input) -> Any:
    """Return the device that a sign of life, or a `disconnect`, comes from."""
    return input[2] if input[0] in (Transition.join, Transition.typing) else input[1]


def latest_signs(inputs: Iterable[tuple[int, Input]]) -> dict[Any, int]:
    """Return the stamp of each device's latest sign of life."""
    latest: dict[Any, int] = {}
    for made_us, input in inputs:
        if is_sign(input):
            device = device_in(input)
            latest[device] = max(made_us, latest.get(device, 0))
    return latest


class Ledger:
    """The stamps that the store has, overlaid with those of the calls that a run has taken.

    It also lists what those calls and the due timers have touched. Nothing else can have changed,
    so nothing else is compared afterwards, however many rooms and devices the person has.

    A device has several part names, one for each flag. Here it goes by the plain one.
    """

    def __init__(self, case: Case) -> None:
        self._case = case
        self.stamps: dict[str, int] = {}  # of the parts that this run has set
        self.removals: dict[str, int] = {}  # of the ends that this run has taken
        self.seen: dict[str, int] = {}  # the wall times of the timers that it has started
        # What has been touched, as sets that keep their order.
        self.devices: dict[Any, None] = {}
        self.holds: dict[tuple[Any, Any], None] = {}
        self.typing: dict[Any, None] = {}

    def set_at(self, name: str) -> int:
        return self.stamps.get(name) or split_value(self._case.known.parts.get(name, "0"))[0]

    def ended_at(self, *names: str) -> int:
        """Return the stamp of the latest removal that has one of these names."""
        return max(self.removals.get(name) or self._case.removals.get(name, 0) for name in names)

    def seen_in_store(self, *names: str) -> int:
        """Return the wall time of the latest refresh of these parts. A refresh leaves no stamp."""
        rows = self._case.rows
        seen = max(rows[name].seen if name in rows else 0 for name in names)
        return seen if seen <= self._case.time.wall else 0  # or the store's clock was set back

    def note_timer(self, name: str, made_us: int, seen: int) -> None:
        self.stamps[name], self.seen[name] = made_us, seen

    def note_end(self, name: str, made_us: int) -> None:
        if made_us > self.ended_at(name):
            self.removals[name] = made_us


class Intake:
    """Takes a case's calls and due timers, and leaves the result in `change` and `ledger`.

    Another process may already have stored a call that was made after ours. So each call is first
    held against the stamps of what it would set or end, and is left out if it has been overtaken.
    A call that ends something leaves its stamp as a removal, for the calls that are yet to arrive.
    """

    def __init__(self, case: Case, person: Person, timing_ms: Timing) -> None:
        self._case, self._person, self._timing = case, person, timing_ms
        self.change = Transition(None, person, timing_ms, lambda ms: ms * MILLISECOND_NS)
        self.ledger = Ledger(case)

    def run(self) -> None:
        case, change = self._case, self.change
        self._load_timers()
        latest = latest_signs(case.inputs)
        is_first = True
        for made_us, input in case.inputs:
            seen = self._as_wall(made_us)
            if is_sign(input):
                device = device_in(input)
                # A join that names no device is the user's, so any device of theirs keeps it fresh.
                is_users = input[0] is Transition.join and device is None and self._person.devices
                latest_us = max(latest.values()) if is_users else latest[device]
                if not self._counts(device, made_us, latest_us):
                    continue
                # A sign of life never brings a deadline forward. The store may have a later one
                # already, and so may this run, since healing goes before the calls that waited.
                stored = self.ledger.seen_in_store(*device_names(device))
                seen = max(seen, stored, self.ledger.seen.get(device_name(device), 0))
            at = case.time.now - case.time.since(seen)
            # Timers don't fire between the calls. Repeats have been merged on their way here, so
            # a gap between two calls doesn't show that the device was silent.
            if is_first:
                change.catch_up(at)
            change.now, change.seen, is_first = at, seen, False
            self._take(made_us, input)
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
            if name == IDLE or name[0] == DEVICE:
                person.seen = max(person.seen or 0, row.seen)
            if (due := self._case.time.due_at(row.deadline)) > self._case.time.now:
                continue
            if name == IDLE:
                person.until = due
            elif name[0] == TYPING:
                person.typing.start(name[1:], due)
                self.ledger.typing[name[1:]] = None
            elif name[0] == DEVICE:
                person.devices.start(device_of(name), due)
                self._may_go(device_of(name))

    def _counts(self, device: Any, made_us: int, latest_us: int) -> bool:
        """Return whether a sign of life counts. `latest_us` is the stamp of the device's last."""
        age = self._case.time.since(self._as_wall(latest_us))
        if age > max(self._timing.timeout, TRANSIT_MS) and device not in self._person.devices:
            return False  # it would connect the device only to time it out
        return self._is_connected(device) or made_us >= self.ledger.ended_at(device_name(device))

    def _take(self, made_us: int, input: Input) -> None:
        call, *args = input
        match call:
            case Transition.heartbeat | Transition.activity:
                call(self.change, *args)
            case Transition.join:
                self._join(made_us, *args)
            case Transition.hold:
                self._hold(made_us, *args)
            case Transition.leave:
                self._leave(made_us, *args)
            case Transition.typing:
                self._typing(made_us, *args)
            case Transition.stop_typing:
                self._stop_typing(made_us, *args)
            case Transition.disconnect:
                self._disconnect(made_us, *args)
            case Transition.set_info:
                self._set_info(made_us, *args)
            case _:  # `RECONNECT`
                if self._is_connected(device_in(input)):
                    return
                self.change.heartbeat(*args)
        if is_sign(input):
            device = device_in(input)
            self.ledger.note_timer(device_name(device), made_us, self.change.seen)
            self.ledger.devices[device] = None

    def _join(self, made_us: int, room: Any, holder: Any) -> None:
        if self._has_left(made_us, room, hold_name(room, holder)):
            self.change.act(holder)  # the membership is over, but it was a sign of life
        else:
            self.change.join(room, holder)
            self._note_hold(room, holder, made_us)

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
        person, set_us = self._person, self.ledger.set_at(INFO)
        if made_us < set_us or (made_us, info) == (set_us, person.info):  # many processes replay it
            return
        self.change.set_info(info)
        self.ledger.stamps[INFO] = made_us
        # A replayed call may be older than `remember`, so that counts from now.
        person.info_until = self._case.time.now + self._timing.remember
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


class Edits:
    """Compares what a run has touched with what is stored.

    Each deadline that is written is set to `FAR` in the person. From then on the store keeps it,
    and any process may put it off, so a person who is kept for the next run mustn't go by it.
    """

    def __init__(self, case: Case, change: Transition, ledger: Ledger, timing_ms: Timing) -> None:
        self._case, self._change, self._person, self._ledger = case, change, change.person, ledger
        self._timing = timing_ms
        self._parts: dict[str, NewPart] = {}

    def as_update(self) -> Update:
        case, person, ledger = self._case, self._person, self._ledger
        old, parts = Head.decode(case.known.state), self._changed_parts()
        items = encode_news(self._change.news, person)
        # The head outlasts the stamps of removals and of cleared info, even if nothing else does.
        # A clearing lasts as long as info does, or a worker with an old copy could undo it.
        keep_until = old.keep_until if old.keep_until > case.time.now else 0
        if ledger.removals or INFO in ledger.stamps:
            keep_until = max(keep_until, case.time.now + REMEMBERED_MS, person.info_until)
        # While there are devices, their rows have the deadlines and the head needs none.
        deadline = FAR if person.devices else min(person.next_timer(), keep_until or NEVER)
        if deadline == NEVER:
            state = ""
            parts |= dict.fromkeys([*case.known.parts, *case.rows], _DELETED)
        else:
            # A heartbeat's own row has its time, so that alone is no reason to change the head.
            seen = person.seen if items or parts or not person.devices else old.seen
            until = 0 if person.devices else person.until
            devices = self._some_devices() if parts else old.devices
            head = Head(
                person.status, seen, until, person.remember, person.info_until, keep_until, devices
            )
            state = dumps(head)
        note = Note(items, self._change.timed_out, self._change.gone, leaves_in(ledger.removals))
        # Healing follows only the lines that have a note, so what it needs counts as news too.
        # A device's part is deleted when its flag changes, since the flag is in its name.
        flag_changed = any(name[0] == DEVICE and not part.value for name, part in parts.items())
        is_news = note.items or note.gone or ledger.removals or INFO in parts or flag_changed
        text = dumps(note) if is_news else ""
        return Update(state, min(deadline, FAR), parts, ledger.removals, text)

    def _some_devices(self) -> list[str]:
        person = self._person
        named = filter(None, list(person.devices)[-_DEVICES_IN_HEAD:])
        return [device_name(each, each in person.away, each in person.closing) for each in named]

    def _changed_parts(self) -> dict[str, NewPart]:
        self._list_side_effects()
        self._write_devices()
        self._write_typing()
        self._write_holds()
        self._write_idle_timer()
        self._write_info()
        known = self._case.known.parts
        # A row that no copy knows of would stay due for good.
        strays = {name: _DELETED for name in self._case.rows if name not in known}
        return strays | {
            name: part
            for name, part in self._parts.items()
            if part.value != known.get(name, "") or part.deadline < FAR
        }

    def _list_side_effects(self) -> None:
        """Add to the ledger what has ended although no call or timer named it."""
        ledger = self._ledger
        for event, _ in self._change.news:
            if isinstance(event, TypingStopped):
                ledger.typing[event.room] = None
            elif isinstance(event, MemberLeft):
                ledger.holds[event.room, None] = None
            elif isinstance(event, StatusChanged) and event.status is Status.OFFLINE:
                ledger.holds |= dict.fromkeys(holds_in(self._case.known.parts))

    def _write_devices(self) -> None:
        person = self._person
        for device in self._ledger.devices:
            self._parts |= dict.fromkeys(device_names(device), _DELETED)
            if (deadline := person.devices.get(device)) is not None:
                name = device_name(device, device in person.away, device in person.closing)
                self._write_timer(name, device_name(device), deadline, self._timing.timeout)
                person.devices.start(device, FAR)

    def _write_typing(self) -> None:
        typing = self._person.typing
        for room in self._ledger.typing:
            self._parts[name := typing_name(room)] = _DELETED
            if (deadline := typing.get(room)) is not None:
                self._write_timer(name, name, deadline, self._timing.typing_for)
                typing.start(room, FAR)

    def _write_timer(self, name: str, name_in_ledger: str, deadline: int, span: int) -> None:
        ledger = self._ledger
        if deadline == FAR:  # no call has moved it, so its row stays as it is
            del self._parts[name]
        else:
            stamp, seen = ledger.set_at(name_in_ledger), ledger.seen.get(name_in_ledger, 0)
            # Another process may refresh the row before this is stored, and that must stand.
            row = self._case.rows.get(name)
            race = (span, row.seen) if row else ()
            self._parts[name] = NewPart(str(stamp), deadline, seen, *race)

    def _write_holds(self) -> None:
        for pair in self._ledger.holds:
            name, is_held = hold_name(*pair), self._person.holds(*pair)
            self._parts[name] = NewPart(str(self._ledger.set_at(name))) if is_held else _DELETED

    def _write_idle_timer(self) -> None:
        person = self._person
        if not person.devices or person.until <= self._case.time.now:
            self._parts[IDLE] = _DELETED
        elif person.until != FAR:
            # The row has the time of the activity, which may have come through no device's row.
            seen = max(self._ledger.seen.values(), default=0)
            self._parts[IDLE] = NewPart("1", min(person.until, FAR - 1), seen)
            person.until = FAR

    def _write_info(self) -> None:
        if INFO in self._ledger.stamps:
            self._parts[INFO] = NewPart(f"{self._ledger.stamps[INFO]} {self._person.info}")
        elif not self._person.info and split_value(self._case.known.parts.get(INFO, "0"))[1]:
            self._parts[INFO] = _DELETED  # it has been forgotten
