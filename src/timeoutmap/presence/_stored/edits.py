"""Working out what to write after a visit: the head, the parts that changed, and the news."""

from ..._core.durations import NEVER
from ..._engine.stored_rule import Case, NewPart, Update
from ..._stores.codec import dumps
from ..._stores.protocols import FAR, REMEMBERED_MS
from .._events import MemberLeft, Status, StatusChanged, TypingStopped
from .._rules import Transition
from .layout import (
    IDLE,
    INFO,
    Head,
    Note,
    device_name,
    device_names,
    encode_news,
    hold_name,
    holds_in,
    leaves_in,
    split_value,
    typing_name,
)
from .ledger import Ledger

_DELETED = NewPart()
_DEVICES_IN_HEAD = 4


class Edits:
    """Compares what a visit has touched with what is stored.

    Each deadline that is written is set to `FAR` in the person. From then on the store keeps it,
    and any process may put it off, so a person who is kept for the next visit mustn't go by it.
    """

    def __init__(self, case: Case, change: Transition, ledger: Ledger) -> None:
        self._case, self._change, self._person, self._ledger = case, change, change.person, ledger
        self._parts: dict[str, NewPart] = {}

    def as_update(self) -> Update:
        case, person, ledger = self._case, self._person, self._ledger
        old, parts = Head.decode(case.known.state), self._changed_parts()
        items = encode_news(self._change.news, person)
        # The head outlasts the stamps of removals and of cleared info, even if nothing else does.
        if ledger.removals or INFO in ledger.stamps:
            keep_until = case.time.now + REMEMBERED_MS
        else:
            keep_until = old.keep_until if old.keep_until > case.time.now else 0
        # While there are devices, their rows have the deadlines and the head needs none.
        deadline = FAR if person.devices else min(person.next_timer(), keep_until or NEVER)
        if deadline == NEVER:
            state = ""
            parts |= dict.fromkeys([*case.known.parts, *case.rows], _DELETED)
        else:
            # A heartbeat's own row has its time, so that alone is no reason to change the head.
            seen = person.seen if items or parts or not person.devices else old.seen
            until = 0 if person.devices else person.until
            times = seen, until, person.remember, person.info_until, keep_until
            state = dumps(
                Head(person.status, *times, self._some_devices() if parts else old.devices)
            )
        note = Note(items, self._change.timed_out, self._change.gone, leaves_in(ledger.removals))
        # Healing follows only the lines that have a note, so what it needs counts as news too.
        flag_changed = any(name[0] == "d" and not part.value for name, part in parts.items())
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
                self._write_timer(name, device_name(device), deadline)
                person.devices.start(device, FAR)

    def _write_typing(self) -> None:
        typing = self._person.typing
        for room in self._ledger.typing:
            self._parts[name := typing_name(room)] = _DELETED
            if (deadline := typing.get(room)) is not None:
                self._write_timer(name, name, deadline)
                typing.start(room, FAR)

    def _write_timer(self, name: str, name_in_ledger: str, deadline: int) -> None:
        ledger = self._ledger
        if deadline == FAR:  # no call has moved it, so its row stays as it is
            del self._parts[name]
        else:
            stamp, seen = ledger.set_at(name_in_ledger), ledger.seen.get(name_in_ledger, 0)
            self._parts[name] = NewPart(str(stamp), deadline, seen)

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
