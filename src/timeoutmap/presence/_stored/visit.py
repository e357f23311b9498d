"""One run of the rules on a stored person: put the calls in order, and work out what to write."""

from typing import Any

from ..._core.durations import MILLISECOND_NS, NEVER
from ..._runner import Input
from ..._runner.stored.protocols import SEPARATOR, Case, NewPart, Update
from ..._stores.codec import dumps
from ..._stores.protocols import FAR, REMEMBERED_MS, TRANSIT_MS
from .._events import MemberLeft, Status, StatusChanged, TypingStopped
from .._rules import Person, Timing, Transition
from .healing import RECONNECT
from .layout import (
    IDLE,
    INFO,
    Head,
    device_name,
    device_names,
    encode_news,
    hold_name,
    stored_device_name,
)


def sign_of(input: Input) -> tuple[Any] | None:
    """Return the device that an input is a sign of life from, if it is one."""
    if input[0] in (Transition.heartbeat, Transition.activity, RECONNECT):
        return (input[1],)
    return (input[2],) if input[0] in (Transition.join, Transition.typing) else None


def removal_of(room: Any, holder: Any) -> str:
    """Return the name under which a `leave` is remembered."""
    return f"l{room}" if holder is None else hold_name(room, holder)


class Visit:
    """Calls may arrive in any order, so each is first held against the stamps of what it would set.

    One that a later call has overtaken is left out. Those that end something leave their stamp as a
    removal. Only the parts that the calls and the due timers name can change, so only those are
    compared afterwards, however many the person has.
    """

    def __init__(self, case: Case, person: Person, timing_ms: Timing) -> None:
        self._case, self._known, self._person, self._timing = case, case.known, person, timing_ms
        self._change = Transition(None, person, timing_ms, MILLISECOND_NS.__mul__)
        self._skew_ms = case.time.clock_us // 1000 - case.time.wall
        self._removals: dict[str, int] = {}
        self._stamps: dict[str, int] = {}  # of what has been set, by the name of its removal
        self._seen: dict[str, int] = {}
        self._devices: dict[Any, None] = {}
        self._holds: dict[tuple[Any, Any], None] = {}
        self._typing: dict[Any, None] = {}
        self.dropped: list[Any] = []  # the devices whose calls came too late to count

    def run(self) -> Update:
        case, change = self._case, self._change
        self._load_timers()
        latest = {sign: made_us for made_us, input in case.inputs if (sign := sign_of(input))}
        for place, (made_us, input) in enumerate(case.inputs):
            seen = made_us // 1000 - self._skew_ms
            if sign := sign_of(input):
                if not self._counts(sign[0], made_us, latest[sign]):
                    continue
                seen = max(seen, self._seen_in_store(*device_names(sign[0])))
            at = case.time.now - case.time.since(seen)
            if place == 0:
                change.catch_up(at)
            change.now, change.seen = at, seen
            self._take(made_us, *input)
        change.catch_up(case.time.now)
        return self._update()

    # Taking the calls.

    def _load_timers(self) -> None:
        person, now = self._person, self._case.time.now
        for name, row in self._case.rows.items():
            if name not in self._known.parts:
                continue
            if name[0] in "da":
                person.seen = max(person.seen or 0, row.seen)
            if row.deadline >= now:
                continue
            if name == IDLE:
                person.until = row.deadline + 1
            elif name[0] == "t":
                person.typing, self._typing[name[1:]] = (
                    person.typing.start(name[1:], row.deadline + 1),
                    None,
                )
            elif name[0] == "d":
                person.devices = person.devices.start(name[2:] or None, row.deadline + 1)
                self._may_go(name[2:] or None)

    def _counts(self, device: Any, made_us: int, latest_us: int) -> bool:
        """Return whether a sign of life counts. `latest_us` is the stamp of the device's last."""
        age = self._case.time.since(latest_us // 1000 - self._skew_ms)
        is_there = self._person.devices.get(device) is not None
        if age > max(self._timing.timeout, TRANSIT_MS) and not is_there:
            self.dropped.append(device)
            return False
        is_connected = is_there and device not in self._person.closing
        return is_connected or made_us >= self._removed(device_name(device))

    def _take(self, made_us: int, call: Any, *args: Any) -> None:
        change, person = self._change, self._person
        if call is RECONNECT:
            if person.devices.get(args[0]) is None:
                change.heartbeat(*args)
                self._note_sign(args[0], made_us)
        elif call is Transition.heartbeat or call is Transition.activity:
            call(change, *args)
            self._note_sign(args[0], made_us)
        elif call is Transition.join or call is Transition.hold:
            self._join(made_us, call is Transition.hold, *args)
        elif call is Transition.typing:
            self._start_typing(made_us, *args)
        elif call is Transition.disconnect:
            self._disconnect(made_us, *args)
        elif call is Transition.leave:
            self._leave(made_us, *args)
        elif call is Transition.stop_typing:
            if (
                self._end(name := f"t{args[0]}", made_us)
                and self._seen_in_store(name) <= change.seen
            ):
                change.stop_typing(args[0])
        elif made_us >= self._stamp(INFO):
            change.set_info(args[0])
            self._stamps[INFO] = made_us

    def _join(self, made_us: int, is_replay: bool, room: Any, holder: Any) -> None:
        change, person, name = self._change, self._person, hold_name(room, holder)
        has_left = made_us < max(self._removed(name), self._removed(removal_of(room, None)))
        if is_replay:
            is_there = person.devices if holder is None else person.devices.get(holder) is not None
            if has_left or not is_there or person.holds.has(room, holder):
                return
            change.hold(room, holder)
        else:
            change.act(holder) if has_left else change.join(room, holder)
            self._note_sign(holder, made_us)
        if not has_left:
            self._stamps[name], self._holds[room, holder] = max(made_us, self._stamp(name)), None

    def _start_typing(self, made_us: int, room: Any, device: Any) -> None:
        change, name = self._change, f"t{room}"
        is_over = self._case.time.now - change.now > max(self._timing.typing_for, TRANSIT_MS)
        if is_over or made_us < max(self._removed(name), self._removed(removal_of(room, None))):
            change.act(device)
        else:
            change.typing(room, device)
            self._stamps[name], self._seen[name], self._typing[room] = made_us, change.seen, None
        self._note_sign(device, made_us)

    def _disconnect(self, made_us: int, device: Any, linger_ms: int | None) -> None:
        name, seen = device_name(device), self._change.seen
        stored = stored_device_name(self._known, device) or name
        if self._end(name, made_us, stored) and self._seen_in_store(stored) <= seen:
            self._may_go(device)
            self._change.disconnect(device, linger_ms)
            self._stamps[name], self._seen[name] = made_us, seen

    def _leave(self, made_us: int, room: Any, device: Any) -> None:
        holders = self._person.holds.holders_of(room) if device is None else [device]
        self._end(removal_of(room, device), made_us)
        earlier = [each for each in holders if self._stamp(hold_name(room, each)) <= made_us]
        self._holds |= {(room, each): None for each in earlier}
        if earlier or self._stamp(f"t{room}") <= made_us:
            self._change.release(room, earlier)

    def _note_sign(self, device: Any, made_us: int) -> None:
        name = device_name(device)
        self._stamps[name], self._seen[name], self._devices[device] = (
            made_us,
            self._change.seen,
            None,
        )

    def _may_go(self, device: Any) -> None:
        self._devices[device] = None
        if device is not None:
            self._holds |= {(room, device): None for room in self._person.holds.rooms_of(device)}

    def _end(self, name: str, made_us: int, part: str = "") -> bool:
        """Remember an end, and return whether nothing later has set what it ends."""
        if made_us > self._removed(name):
            self._removals[name] = made_us
        return self._stamps.get(name, self._stamp(part or name)) <= made_us

    def _stamp(self, name: str) -> int:
        return self._stamps.get(name) or int(self._known.parts.get(name, "0").partition(" ")[0])

    def _removed(self, name: str) -> int:
        return self._removals.get(name) or self._case.removals.get(name, 0)

    def _seen_in_store(self, *names: str) -> int:
        rows, wall = self._case.rows, self._case.time.wall
        seen = max(rows[name].seen if name in rows else 0 for name in names)
        return seen if seen <= wall else 0  # or the store's clock has been set back

    # Working out what to write.

    def _update(self) -> Update:
        person, news, now = self._person, self._change.news, self._case.time.now
        old = Head.decode(self._known.state)
        is_recent = bool(self._removals or INFO in self._stamps)
        keep_until = now + REMEMBERED_MS if is_recent else old.keep_until * (old.keep_until > now)
        parts, gone = self._parts(), [d for d in self._devices if person.devices.get(d) is None]
        deadline = FAR if person.devices else min(person.next_timer(), keep_until or NEVER)
        items, state = encode_news(news), ""
        if deadline == NEVER:
            parts |= {name: NewPart() for name in (*self._known.parts, *self._case.rows)}
        else:
            # A heartbeat's own row has its time, so that alone is no reason to change the head.
            seen = person.seen if items or parts or not person.devices else old.seen
            until = 0 if person.devices else person.until
            state = dumps(
                [person.status, seen, until, person.remember, person.info_until, keep_until]
            )
        left = {name: stamp for name, stamp in self._removals.items() if name[0] in "lm"}
        is_news = items or gone or self._removals or INFO in parts
        note = dumps([items, self._change.timed_out, gone, left]) if is_news else ""
        return Update(state, min(deadline, FAR), parts, self._removals, note)

    def _parts(self) -> dict[str, NewPart]:
        person, known, parts = self._person, self._known.parts, dict[str, NewPart]()
        for event, _ in self._change.news:
            if isinstance(event, TypingStopped):
                self._typing[event.room] = None
            elif isinstance(event, MemberLeft):
                self._holds[event.room, None] = None
            elif isinstance(event, StatusChanged) and event.status is Status.OFFLINE:
                held = (name[1:].partition(SEPARATOR) for name in known if name[0] == "m")
                self._holds |= {(room, holder or None): None for room, _, holder in held}
        for device in self._devices:
            parts |= dict.fromkeys(device_names(device), NewPart())
            if (deadline := person.devices.get(device)) is not None:
                name = device_name(device, device in person.away, device in person.closing)
                self._write_timer(parts, name, device_name(device), deadline)
                person.devices.start(device, FAR)
        for room in self._typing:
            parts[name := f"t{room}"] = NewPart()
            if (deadline := person.typing.get(room)) is not None:
                self._write_timer(parts, name, name, deadline)
                person.typing.start(room, FAR)
        for pair in self._holds:
            name = hold_name(*pair)
            parts[name] = NewPart(str(self._stamp(name))) if person.holds.has(*pair) else NewPart()
        self._write_idle_timer(parts)
        if INFO in self._stamps:
            parts[INFO] = NewPart(f"{self._stamps[INFO]} {person.info}")
        elif not person.info and known.get(INFO, "").partition(" ")[2]:
            parts[INFO] = NewPart()
        # A row that no copy knows of would stay due for good.
        strays = {name: NewPart() for name in self._case.rows if name not in known}
        changed = {
            n: p for n, p in parts.items() if p.value != known.get(n, "") or p.deadline < FAR
        }
        return strays | changed

    def _write_timer(self, parts: dict[str, NewPart], name: str, of: str, deadline: int) -> None:
        if deadline == FAR:  # no call has moved it
            del parts[name]
        else:
            parts[name] = NewPart(str(self._stamp(of)), deadline, self._seen.get(of, 0))

    def _write_idle_timer(self, parts: dict[str, NewPart]) -> None:
        person = self._person
        if not person.devices or person.until <= self._case.time.now:
            parts[IDLE] = NewPart()
        elif person.until != FAR:
            parts[IDLE] = NewPart(
                "1", min(person.until, FAR - 1), max(self._seen.values(), default=0)
            )
            person.until = FAR
